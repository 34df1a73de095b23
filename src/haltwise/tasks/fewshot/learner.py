"""A fitted few-shot learner."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from haltwise.data.samples import Samples
from haltwise.data.sources import stream_samples
from haltwise.deploy.fitted import Fitted
from haltwise.inference.decoding import Result
from haltwise.inference.errors import HaltwiseError
from haltwise.inference.progress import log
from haltwise.tasks.fewshot.adapter import Adapter
from haltwise.tasks.fewshot.backbones import Embedder
from haltwise.tasks.fewshot.episodes import Episodes, Shape
from haltwise.tasks.fewshot.folders import read_classes
from haltwise.tasks.fewshot.maml import Maml

Network = Adapter | Maml

#: Queries are answered this many at a time.
WINDOW = 512


@dataclass(frozen=True)
class Answers(Result):
    """A `Result` with a row for each query: `output` is its scores (rows, classes), in the order of `classes`."""

    label: list[Any]
    confidence: Tensor
    steps: Tensor
    classes: list[Any]


@dataclass(eq=False, repr=False, kw_only=True)
class Learner(Fitted):
    """`predict` classifies queries by a few examples of each class."""

    task = "fewshot"

    original: Network
    exiting: Network
    embedder: Embedder
    #: Of the tasks that it was fitted on.
    shape: Shape

    @property
    def device(self) -> torch.device:
        return self.embedder.device

    def exit_name(self, exit: int) -> str:
        steps = exit + self.original.first_step
        return f"{steps} step{'s' * (steps != 1)}"

    def __repr__(self) -> str:
        return f"Learner({type(self.original).__name__}, verdict={self.verdict!r})"

    def __call__(self, queries: Any, support: Any) -> Answers:
        return self.predict(queries, support=support)

    def predict(self, inputs: Any, *, support: Any = None, full: bool = False) -> Answers:
        """Classify the images `inputs`. `support` is a folder for each class, `(images, labels)`, or a mapping from a
        class to its images.
        """
        if isinstance(inputs, list):
            inputs = [Path(item) if isinstance(item, str) else item for item in inputs]
        parts = [answers for _, answers in self.stream(stream_samples(inputs, WINDOW), support, full)]
        joined: dict[str, Any] = {
            name: torch.cat([getattr(part, name) for part in parts])
            for name in ("output", "exit", "cost", "confidence", "steps")
        }
        return Answers(**joined, label=[label for part in parts for label in part.label], classes=parts[0].classes)

    def stream(self, windows: Iterable[Samples], support: Any, full: bool) -> Iterator[tuple[Samples, Answers]]:
        if support is None:
            raise HaltwiseError(
                "Expected examples of the classes, but got none. Pass --support, or support=..., with a folder of "
                "images for each class."
            )
        classes = read_classes(support)
        names, examples = list(classes), self.embedder([image for images in classes.values() for image in images])
        labels = torch.arange(len(names)).repeat_interleave(torch.tensor([len(images) for images in classes.values()]))
        shots, (low, high) = labels.bincount(), self.shape.shots
        if self.plan.rule and not full and (len(names) != self.shape.ways or shots.min() < low or shots.max() > high):
            log.info("The stop is certified for tasks of %s, unlike this one. --full switches it off.", self.shape)
        for window in windows:
            if window.kind == "text":
                raise HaltwiseError("Expected images as queries, but got texts. Pass image files, or their folder.")
            parts = examples, labels, self.embedder(window.items)
            result = self.runner(full)(Episodes(*(part[None].to(self.device) for part in parts)))
            scores = result.output[0].T.cpu()
            confidence, best = scores.softmax(1).max(1)
            each = (
                part.cpu().repeat(len(scores)) for part in (result.exit, result.cost, self.steps(result.exit, full))
            )
            exit, cost, steps = each
            yield window, Answers(scores, exit, cost, [names[k] for k in best.tolist()], confidence, steps, names)

    def steps(self, exits: Tensor, full: bool = False) -> Tensor:
        """How many steps lead to each of `exits`, which count the kept ones."""
        taken = torch.full_like(exits, self.plan.reference) if full else exits.new_tensor(self.plan.kept)[exits]
        return taken + self.original.first_step

    def save(self, folder: str | Path) -> None:
        from haltwise.tasks.fewshot.storage import save

        save(self, Path(folder))
