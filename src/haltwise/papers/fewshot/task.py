"""`fit`, `calibrate` and `evaluate` for few-shot learners."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice

import torch

from haltwise.core.processes import Processes
from haltwise.core.seeding import seeded_at
from haltwise.core.staged import Staged, take_rows
from haltwise.core.trace import Trace
from haltwise.inference.errors import HaltwiseError
from haltwise.inference.images import open_image
from haltwise.inference.metrics import ACCURACY, TASK_ACCURACY_DROP
from haltwise.inference.progress import log
from haltwise.outputs.base import Groups
from haltwise.papers.fewshot.backbones import Pretrained
from haltwise.papers.fewshot.episodes import Batch, Episodes, Pool, Shape, interval, mistakes
from haltwise.papers.fewshot.folders import ImagesByClass, hashes_of, read_classes
from haltwise.papers.fewshot.learner import FewShotModel, Learner
from haltwise.papers.fewshot.maml import Maml
from haltwise.papers.fewshot.options import CALIBRATION, DEFAULT_SHAPE, TRAINING, TUNING, FewShotOptions, thinned
from haltwise.papers.fewshot.training import BATCH, draws, fit_adapter, fit_maml, stop_rules
from haltwise.papers.task import PaperTask
from haltwise.report.breakdown import Example
from haltwise.runtimes.base import Runner, Torch
from haltwise.selection.bounds import RiskLimit
from haltwise.stopping.rules import Rule
from haltwise.tasks.base import Quality, Splits, Trained
from haltwise.tasks.fitted import ModelSource
from haltwise.tasks.held_out import Findings, HeldOut

EVALUATED_TASKS = 600
TIMED_BATCHES = 12
SHOWN_CLASSES = 5


@dataclass(eq=False, kw_only=True)
class HeldOutTasks(HeldOut[FewShotModel]):
    """Held-out data of `count` few-shot tasks, drawn from some `classes`."""

    classes: ImagesByClass
    shape: Shape
    count: int
    seed: tuple[object, ...]

    @classmethod
    def of(cls, model: FewShotModel, classes: ImagesByClass, count: int, seed: int) -> "HeldOutTasks":
        pool = f"{len(classes)} classes and {sum(map(len, classes.values())):,} images"
        caveats = [f"The tasks had {model.shape}, and were all drawn from one pool of {pool}."]
        if not isinstance(model.original, Maml):
            caveats.append("Times are of the adaptation alone, not of embedding the images.")
        place = (seed, "calibration")
        return cls(model=model, caveats=tuple(caveats), classes=classes, shape=model.shape, count=count, seed=place)

    @cached_property
    def pool(self) -> Pool:
        return self.model.embedder.pool(self.classes)

    def tasks(self, pool: Pool) -> Iterator[Batch]:
        return draws(pool, self.shape, self.count, self.model.device, *self.seed)

    def hashes(self) -> list[bytes]:
        return hashes_of(self.classes)

    def trace(self, rules: Sequence[Rule]) -> Findings:
        outcomes, error = self.replay(rules, lambda network: Trace.record(network, self.tasks(self.pool), mistakes))
        sizes = torch.cat([(episodes.labels >= 0).sum(1) for episodes, _ in self.tasks(self._places)])
        return Findings(
            outcomes, TASK_ACCURACY_DROP, ACCURACY, 1 - error, Groups.quartiles("examples in the task", sizes)
        )

    def batches(self, size: int) -> tuple[Runner, list[Episodes]]:
        batches = draws(self.pool, self.shape, TIMED_BATCHES * size, self.model.device, "timing", size=size)
        return self.model.runner(None), [episodes for episodes, _ in batches]

    def example(self, unit: int, rule: Rule) -> Example:
        episodes, targets = self._task(self.pool, unit)
        ours = 1 - float(mistakes(self.model.runner(rule)(episodes).output, targets))
        full = 1 - float(mistakes(self.model.runner(None)(episodes).output, targets))
        places, _ = self._task(self._places, unit)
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
        batch = next(islice(self.tasks(pool), unit // BATCH, None))
        task: Batch = take_rows(batch, batch[1].new_tensor([unit % BATCH]))
        return task


class FewShotTask(PaperTask[FewShotOptions, ImagesByClass, Learner]):
    options_type = FewShotOptions
    fitted_type = Learner

    def read(self, source: object) -> ImagesByClass:
        return read_classes(source)

    def read_splits(self, data: object, calibration: object, test: object) -> Splits[ImagesByClass]:
        splits = super().read_splits(data, calibration, test)
        if calibration is None and splits.calibration and splits.calibration.keys() & splits.data.keys():
            log.info("The validation split is not used, since it has the classes of the training split.")
            splits = replace(splits, calibration=None)
        _refuse_known("calibration", splits.calibration or {}, splits.data)
        _refuse_known("test", splits.test or {}, splits.data | (splits.calibration or {}))
        return splits

    def train(self, model: ModelSource, splits: Splits[ImagesByClass], processes: Processes) -> Trained:
        options = self.options
        options.check_applies_to(str(model))
        if splits.test:
            options.shape({"to test on": splits.test}, DEFAULT_SHAPE)
        parts = _set_aside(splits.data, splits.calibration, options)
        shape = options.shape(parts, DEFAULT_SHAPE)
        sizes = ", ".join(f"{len(part)} {role}" for role, part in parts.items())
        log.info("Classes: %s. Tasks have %s.", sizes, shape)
        is_costly = options.backbone is not None
        parts = {role: thinned(part, shape, is_costly, options.image_size) for role, part in parts.items()}
        device = processes.device
        fit = fit_maml if model == "maml" else fit_adapter
        embedder, network, exiting, tuning = fit(parts, shape, options, device)

        # A task costs MAML a hundred times as much.
        tasks = max(options.batches(0.15 if model == "maml" else 1), 8)
        samples = max(2 * tasks, round(1.2 * options.limit().fewest_samples))

        def traced(network: Staged, role: str) -> Trace:
            return Trace.record(network, draws(tuning, shape, tasks, device, options.seed, role), mistakes)

        plain = traced(network, "tuning")
        last = int(plain.losses.mean(0).argmin())

        def gaps(reference: Trace, role: str) -> Trace:
            return (reference if exiting is network else traced(exiting, role)).against(reference, last)

        policy_trace = gaps(traced(network, "policy"), "policy")
        families = stop_rules(policy_trace, options.tolerance, min(tasks, 300), options.seed)
        runtime = Torch(device, differentiates=True)
        size = options.batch_size
        batches = [episodes for episodes, _ in draws(tuning, shape, 2 * size, device, size=size)]
        shortlist, costs = self.rank(families, network, plain, gaps(plain, "tuning"), runtime, batches, samples)
        trained = FewShotModel(
            original=network,
            exiting=exiting,
            reference=last,
            costs=costs,
            runtime=runtime,
            embedder=embedder,
            shape=shape,
        )
        held_out = HeldOutTasks.of(trained, parts[CALIBRATION], samples, options.seed)
        return self.trained(held_out, shortlist, hashes_of(parts.get(TRAINING, {}) | parts[TUNING]))

    def hold_out(self, fitted: Learner, source: object, limit: RiskLimit) -> HeldOutTasks:
        classes = read_classes(source)
        ledger = fitted.record.ledger
        new = {name: images for name, images in classes.items() if not ledger.knows(hashes_of({name: images})).any()}
        if len(new) < 2:
            raise HaltwiseError(
                f"Expected at least 2 classes to certify on, but fit learned from {len(classes) - len(new)} of these "
                f"{len(classes)}. Pass new classes."
            )
        if len(new) < len(classes):
            log.info("Left out %d classes that fit learned from.", len(classes) - len(new))
        model = replace(fitted.model, shape=self.options.shape({CALIBRATION: new}, fitted.model.shape))
        tasks = max(fitted.certificate.samples, 3 * limit.fewest_samples)
        return HeldOutTasks.of(model, _thinned(model, new, model.shape), tasks, fitted.certificate.seed)

    def evaluate(self, fitted: Learner, source: object) -> tuple[Quality, HeldOutTasks]:
        """Score the learner on tasks drawn from the classes in `source`. Each task is one sample."""
        model = fitted.model
        classes = read_classes(source)
        shape = self.options.shape({"to test on": classes}, model.shape)
        with seeded_at("evaluation"):
            classes = _thinned(model, classes, shape)
        held_out = HeldOutTasks(model=model, classes=classes, shape=shape, count=EVALUATED_TASKS, seed=("evaluation",))
        cut = fitted.truncated_runner()
        figures = []
        exits = []
        for episodes, targets in held_out.tasks(held_out.pool):
            served = fitted.runner()(episodes)
            full = fitted.runner(full=True)(episodes).output
            outputs = [served.output, full, cut(episodes).output if cut else full]
            accuracies = [1 - mistakes(output, targets) for output in outputs]
            figures.append(torch.stack([*accuracies, mistakes(served.output, full.argmax(1))]).cpu())
            exits.append(served.exit.cpu())
        table = torch.cat(figures, 1)
        adaptive, reference, truncated, changed = table.mean(1).tolist()
        steps = float(fitted.steps(torch.cat(exits)).double().mean())
        quality = Quality(
            metric=ACCURACY,
            adaptive=adaptive,
            reference=reference,
            truncated=truncated,
            changed=changed,
            exits=torch.cat(exits),
            samples=EVALUATED_TASKS,
            gap=reference - adaptive,
            loss=TASK_ACCURACY_DROP,
            figures={"interval": interval(table[0]), "steps": steps, "tasks": str(shape)},
            note=f"{steps:.1f} steps on average over {EVALUATED_TASKS:,} tasks of {shape}",
        )
        return quality, held_out


def _refuse_known(option: str, given: ImagesByClass, known: ImagesByClass) -> None:
    if shared := [str(name) for name in given if name in known]:
        raise HaltwiseError(
            f"Expected new classes in --{option}, but {len(shared)} are fitted on too: {', '.join(shared[:5])}. "
            "Remove them from one or, if only their names are alike, rename them."
        )


def _set_aside(data: ImagesByClass, unseen: ImagesByClass | None, options: FewShotOptions) -> dict[str, ImagesByClass]:
    """Give each class one role: training, tuning or calibration. A pretrained backbone needs none to train on."""
    roles = [TUNING]
    if unseen is None:
        roles.insert(0, CALIBRATION)
    if options.backbone is None:
        roles.append(TRAINING)
    known = list(data)
    names = [known[index] for index in torch.randperm(len(data))]
    ways = options.ways if isinstance(options.ways, int) else 2
    if len(names) < ways * len(roles):
        listed = ", ".join(map(str, names[:8])) + (", ..." if len(names) > 8 else "")
        raise HaltwiseError(
            f"Expected at least {ways * len(roles)} classes, {ways} each {', '.join(reversed(roles))}, but got "
            f"{len(names)}: {listed}. Add classes, lower --ways"
            f"{'' if options.backbone else ', or fit fewshot with a pretrained --backbone'}."
        )
    even = len(names) // len(roles)
    size = even if options.backbone else min(max(len(names) // 8, options.ways or DEFAULT_SHAPE.ways), even)
    ends = [*range(0, size * len(roles), size), len(names)]
    parts = {role: {name: data[name] for name in names[ends[k] : ends[k + 1]]} for k, role in enumerate(roles)}
    return dict(reversed(parts.items())) | ({CALIBRATION: unseen} if unseen else {})


def _thinned(model: FewShotModel, classes: ImagesByClass, shape: Shape) -> ImagesByClass:
    embedder = model.embedder
    side = getattr(embedder.preprocessor, "height", None)
    return thinned(classes, shape, isinstance(embedder.backbone, Pretrained), side)
