"""Trying stop rules on tasks drawn from a few-shot learner's held-out classes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice

import torch
from torch.utils._pytree import tree_map

from haltwise.core.seeding import generators_restored, reseed
from haltwise.core.staged import take_rows
from haltwise.core.trace import Trace
from haltwise.deploy.trial import Example, Findings, Outcome, Race, Trial, binned
from haltwise.inference.images import open_image
from haltwise.inference.progress import track
from haltwise.stopping.rules import Rule
from haltwise.tasks.fewshot.episodes import Batch, Pool, Shape, mistakes
from haltwise.tasks.fewshot.folders import ImagesByClass, keys_of
from haltwise.tasks.fewshot.learner import Learner, Network
from haltwise.tasks.fewshot.maml import Maml

BATCH, TIMED_BATCHES, SHOWN_CLASSES = 16, 12, 5


def draws(
    pool: Pool, shape: Shape, tasks: int, device: torch.device, *place: object, size: int = BATCH
) -> Iterator[Batch]:
    """That many tasks in batches of `size`: the same ones for the same `place`."""
    for start in track(range(0, tasks, size), "Adapting"):
        with generators_restored(torch.device("cpu")):
            reseed(*place, start)
            batch = pool.draw(min(size, tasks - start), shape)
        yield tree_map(lambda part: part.to(device), batch)


@dataclass(eq=False, kw_only=True)
class Tasks(Trial):
    model: Learner
    classes: ImagesByClass
    shape: Shape
    count: int
    seed: tuple[object, ...]

    @classmethod
    def to_calibrate(cls, learner: Learner, classes: ImagesByClass, shape: Shape, count: int) -> "Tasks":
        pool = f"{len(classes)} classes and {sum(map(len, classes.values())):,} images"
        caveats = [f"The tasks had {shape}, and were all drawn from one pool of {pool}."]
        if not isinstance(learner.original, Maml):
            caveats.append("Times are of the adaptation alone, not of embedding the images.")
        seed = learner.certificate.seed, "calibration"
        return cls(model=learner, caveats=tuple(caveats), classes=classes, shape=shape, count=count, seed=seed)

    @cached_property
    def pool(self) -> Pool:
        return self.model.embedder.pool(self.classes)

    def batches(self, pool: Pool | None = None) -> Iterator[Batch]:
        return draws(pool or self.pool, self.shape, self.count, self.model.device, *self.seed)

    def keys(self) -> list[bytes]:
        return keys_of(self.classes)

    def run(self, rules: Sequence[Rule]) -> Findings:
        learner, last = self.model, self.model.plan.reference

        def traced(network: Network) -> Trace:
            return Trace.record(network, self.batches(), mistakes)

        reference = traced(learner.original)
        trace = (reference if learner.exiting is learner.original else traced(learner.exiting)).against(reference, last)
        return Findings(
            {rule: Outcome.replayed(rule, trace) for rule in rules},
            "accuracy",
            1 - float(reference.losses[:, last].mean()),
            "examples in the task",
            binned(torch.cat([(episodes.labels >= 0).sum(1) for episodes, _ in self.batches(self._places)])),
        )

    def benchmark(self, batch_size: int) -> Race:
        batches = draws(self.pool, self.shape, TIMED_BATCHES * batch_size, self.model.device, "race", size=batch_size)
        return self.model.runner(full=True), [episodes for episodes, _ in batches]

    def example(self, unit: int, rule: Rule) -> Example:
        (episodes, targets), (places, _) = (self._task(pool, unit) for pool in (self.pool, self._places))
        runners = self.model.following(rule).runner(), self.model.runner(full=True)
        ours, full = (1 - float(mistakes(runner(episodes).output, targets)) for runner in runners)
        images = [image for members in self.classes.values() for image in members]
        members = (places.support[places.labels == label] for label in range(min(self.shape.ways, SHOWN_CLASSES)))
        return Example(
            f"Right on {ours:.0%} of the queries; the reference on {full:.0%}.",
            pictures=[(f"1 of {len(each)}", open_image(images[int(each[0])], "RGB")) for each in members],
        )

    @cached_property
    def _places(self) -> Pool:
        """A pool that gives the same tasks, with each image's place among all as its one feature."""
        return replace(self.pool, items=torch.arange(sum(self.pool.sizes)).float()[None, :, None])

    def _task(self, pool: Pool, unit: int) -> Batch:
        batch = next(islice(self.batches(pool), unit // BATCH, None))
        task: Batch = take_rows(batch, batch[1].new_tensor([unit % BATCH]))
        return task
