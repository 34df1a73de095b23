"""The verbs, for few-shot learners."""

from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch

from haltwise.core.errors import HaltwiseError
from haltwise.data.reading import stream_samples
from haltwise.data.tables import write_table
from haltwise.deploy.evaluation import report, truncated_runner
from haltwise.deploy.task import Task
from haltwise.tasks.fewshot.backbones import Pretrained
from haltwise.tasks.fewshot.classes import read_classes
from haltwise.tasks.fewshot.episodes import interval, mistakes
from haltwise.tasks.fewshot.learner import WINDOW, Learner
from haltwise.tasks.fewshot.options import USUAL, Options, shape_for
from haltwise.tasks.fewshot.recipe import draws, fit_learner, set_up_race, thinned
from haltwise.tasks.fewshot.storage import restore
from haltwise.training.seeding import generators_restored, reseed
from haltwise.training.team import Team

EVALUATED_TASKS = 600


def fit(name: str, data: Any, calibration: Any, test: Any, options: Options, team: Team) -> tuple[Learner, Any]:
    foreign: dict[str, Any] = {"--backbone": options.backbone}
    if name == "fewshot":
        foreign = {"--first-order": options.first_order, f"--train {options.train}": options.train != "joint"}
    for option in filter(foreign.get, foreign):
        raise HaltwiseError(f"{option} does not apply to {name}. Leave it out, or fit the other few-shot learner.")
    classes = read_classes(data)
    unseen, held_back = (None if each is None else read_classes(each) for each in (calibration, test))
    for option, other, known in (("calibration", unseen, classes), ("test", held_back, classes | (unseen or {}))):
        if shared := [str(name) for name in other or () if name in known]:
            raise HaltwiseError(
                f"Expected new classes in --{option}, but {len(shared)} are fitted on too: {', '.join(shared[:5])}. "
                "Remove them from one or, if only their names are alike, rename them."
            )
    if held_back:
        shape_for({"to test on": held_back}, options.ways, options.shots, options.vary, USUAL)
    return fit_learner(name, classes, unseen, options, team), held_back


def predict_file(
    learner: Learner, source: Path, out: Path | None, inline: bool, *, full: bool = False, support: Path | None = None
) -> dict[str, Any]:
    exits, costs, steps, rows = list[int](), list[float](), list[int](), list[dict[str, Any]]()
    writes = Team.join(learner.device).leads and (out or not inline)
    with write_table(out) if writes else nullcontext() as write:
        for window, answers in learner.stream(stream_samples(source, WINDOW), support, full):
            columns = {
                **window.columns,
                "prediction": answers.label,
                "confidence": [round(value, 6) for value in answers.confidence.tolist()],
                "exit": answers.exit.tolist(),
                "steps": answers.steps.tolist(),
            }
            exits += answers.exit.tolist()
            costs += answers.cost.tolist()
            steps += answers.steps.tolist()
            if write:
                write(columns)
            else:
                rows += [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    return {
        "samples": len(exits),
        "out": out and str(out),
        "classes": answers.classes,
        "exit_shares": (torch.tensor(exits).bincount(minlength=len(learner.plan.kept)) / len(exits)).tolist(),
        "cost": sum(costs) / len(exits),
        "mean_steps": sum(steps) / len(exits),
    } | ({"rows": rows} if inline and not out else {})


def evaluate(
    learner: Learner,
    data: Any,
    batch_sizes: Sequence[int],
    *,
    ways: int | None = None,
    shots: int | Sequence[int] | None = None,
    vary: str | None = None,
) -> dict[str, Any]:
    """A sample is a task, drawn from the classes of `data`."""
    classes = read_classes(data)
    shape = shape_for({"to test on": classes}, ways, shots, vary, learner.shape)
    with generators_restored(torch.device("cpu")):
        reseed("evaluation")
        embedder = learner.embedder
        side = getattr(embedder.encoder, "height", None)
        pool = embedder.pool(thinned(classes, shape, isinstance(embedder.backbone, Pretrained), side))
    cut, figures, exits = truncated_runner(learner), [], []
    for episodes, targets in draws(pool, shape, EVALUATED_TASKS, learner.device, "evaluation"):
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
    return report(learner, quality, torch.cat(exits), cut, batch_sizes, partial(set_up_race, learner, pool, shape))


TASK = Task("a few-shot learner", Options, fit, restore, predict_file, evaluate)
