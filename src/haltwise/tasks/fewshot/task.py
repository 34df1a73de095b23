"""The verbs, for few-shot learners."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from haltwise.core.processes import Processes
from haltwise.core.seeding import generators_restored, reseed
from haltwise.data.sources import stream_samples
from haltwise.data.splits import choose_split, validation_split
from haltwise.deploy.answers import Columns, answer_columns, write_answers
from haltwise.deploy.evaluation import evaluation, truncated_runner
from haltwise.deploy.task import Task
from haltwise.inference.errors import HaltwiseError
from haltwise.inference.progress import log
from haltwise.selection.bounds import Budget
from haltwise.tasks.fewshot.backbones import Pretrained
from haltwise.tasks.fewshot.episodes import Shape, interval, mistakes
from haltwise.tasks.fewshot.folders import ImagesByClass, keys_of, read_classes
from haltwise.tasks.fewshot.learner import WINDOW, Learner
from haltwise.tasks.fewshot.options import USUAL, Options, shape_for
from haltwise.tasks.fewshot.recipe import CALIBRATION, draft_learner, thinned
from haltwise.tasks.fewshot.storage import restore
from haltwise.tasks.fewshot.trial import Tasks

EVALUATED_TASKS = 600


def fit(name: str, data: Any, calibration: Any, test: Any, options: Options, processes: Processes) -> tuple[Tasks, Any]:
    foreign: dict[str, Any] = {"--backbone": options.backbone}
    if name == "fewshot":
        foreign = {"--first-order": options.first_order, f"--train {options.train}": options.train != "joint"}
        foreign["--learning-rate with --backbone"] = options.backbone and options.learning_rate
    for option in filter(foreign.get, foreign):
        raise HaltwiseError(f"{option} does not apply to {name}. Leave it out, or fit the other few-shot learner.")
    classes = read_classes(choose_split(data, "train"))
    split = validation_split(data) if calibration is None else choose_split(calibration, "validation")
    unseen = None if split is None else read_classes(split)
    if calibration is None and unseen and unseen.keys() & classes.keys():
        log.info("The validation split is not used, since it has the classes of the training split.")
        unseen = None
    held_back = None if test is None else read_classes(choose_split(test, "test"))
    for option, other, known in (("calibration", unseen, classes), ("test", held_back, classes | (unseen or {}))):
        if shared := [str(name) for name in other or () if name in known]:
            raise HaltwiseError(
                f"Expected new classes in --{option}, but {len(shared)} are fitted on too: {', '.join(shared[:5])}. "
                "Remove them from one or, if only their names are alike, rename them."
            )
    if held_back:
        shape_for({"to test on": held_back}, options.ways, options.shots, options.vary, USUAL)
    return draft_learner(name, classes, unseen, options, processes), held_back


def calibration(
    learner: Learner,
    data: Any,
    budget: Budget,
    *,
    ways: int | None = None,
    shots: int | Sequence[int] | None = None,
    vary: str | None = None,
) -> Tasks:
    classes, ledger = read_classes(choose_split(data, "validation")), learner.plan.ledger
    new = {name: images for name, images in classes.items() if not ledger.knows(keys_of({name: images})).any()}
    if len(new) < 2:
        raise HaltwiseError(
            f"Expected at least 2 classes to certify on, but fit learned from {len(classes) - len(new)} of these "
            f"{len(classes)}. Pass new classes."
        )
    if len(new) < len(classes):
        log.info("Left out %d classes that fit learned from.", len(classes) - len(new))
    shape = shape_for({CALIBRATION: new}, ways, shots, vary, learner.shape)
    tasks = max(learner.certificate.samples, 3 * budget.fewest_samples)
    return Tasks.to_calibrate(replace(learner, shape=shape), _thinned(learner, new, shape), shape, tasks)


def predict_file(
    learner: Learner, source: Path, out: Path | None, inline: bool, *, full: bool = False, support: Path | None = None
) -> dict[str, Any]:
    facts: dict[str, Any] = {}

    def parts() -> Iterator[tuple[Columns, Columns, float]]:
        steps, rows = 0, 0
        for window, answers in learner.stream(stream_samples(source, WINDOW), support, full):
            steps, rows = steps + int(answers.steps.sum()), rows + len(window)
            facts.update(classes=answers.classes, mean_steps=steps / rows)
            yield window.columns, answer_columns(answers) | {"steps": answers.steps.tolist()}, float(answers.cost.sum())

    return write_answers(learner, parts(), out, inline) | facts


def evaluate(
    learner: Learner,
    data: Any,
    batch_sizes: Sequence[int],
    *,
    ways: int | None = None,
    shots: int | Sequence[int] | None = None,
    vary: str | None = None,
) -> tuple[dict[str, Any], Tasks]:
    """A sample is a task, drawn from the classes of `data`."""
    classes = read_classes(choose_split(data, "test", "validation"))
    shape = shape_for({"to test on": classes}, ways, shots, vary, learner.shape)
    with generators_restored(torch.device("cpu")):
        reseed("evaluation")
        classes = _thinned(learner, classes, shape)
    trial = Tasks(model=learner, classes=classes, shape=shape, count=EVALUATED_TASKS, seed=("evaluation",))
    cut, figures, exits = truncated_runner(learner), [], []
    for episodes, targets in trial.batches():
        adaptive, full = learner.runner()(episodes), learner.runner(full=True)(episodes).output
        outputs = adaptive.output, full, cut(episodes).output if cut else full
        changed = mistakes(adaptive.output, full.argmax(1))
        figures.append(torch.stack([*(1 - mistakes(output, targets) for output in outputs), changed]).cpu())
        exits.append(adaptive.exit.cpu())
    table = torch.cat(figures, 1)
    quality = {
        "metric": "accuracy",
        **dict(zip(("adaptive", "reference", "truncated", "changed"), table.mean(1).tolist(), strict=True)),
        "interval": interval(table[0]),
        "steps": float(learner.steps(torch.cat(exits)).double().mean()),
        "tasks": str(shape),
    }
    return evaluation(trial, quality, torch.cat(exits), cut, batch_sizes), trial


def _thinned(learner: Learner, classes: ImagesByClass, shape: Shape) -> ImagesByClass:
    embedder = learner.embedder
    return thinned(classes, shape, isinstance(embedder.backbone, Pretrained), getattr(embedder.encoder, "height", None))


TASK = Task("a few-shot learner", Options, fit, calibration, restore, predict_file, evaluate)
