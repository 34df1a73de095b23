"""What the experiments on deeply-supervised nets share: one way to train a row, and to sum up its seeds."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import SGD, Optimizer

from haltwise.core.seeding import reseed
from haltwise.data.imagesets import ImageSet, Transform
from haltwise.experiments.workspace import Workspace, drawing
from haltwise.models.networks import Recogniser
from haltwise.training import diagnostics
from haltwise.training.losses import Loss, cross_entropy, per_exit
from haltwise.training.methods import train_layerwise
from haltwise.training.objectives import FinalOnly, Objective
from haltwise.training.recipe import Recipe
from haltwise.training.trainer import Validate, train

Run = dict[str, Any]


@dataclass(frozen=True)
class Method:
    """Without `companions`, the network is trained plainly: after greedy pre-training, if `layerwise`."""

    loss: Loss = cross_entropy
    companions: Objective | None = None
    layerwise: bool = False


@dataclass(frozen=True)
class Data:
    """`prepare` is for every image, and `augment` takes its place in training."""

    training: ImageSet
    scored: ImageSet
    prepare: Transform
    augment: Transform | None = None
    workers: int = field(default=0, kw_only=True)

    def batches(self, images: ImageSet, device: torch.device) -> Iterator[tuple[Tensor, Tensor]]:
        return ((inputs.to(device), labels.to(device)) for inputs, labels in images.batches(self.prepare))


def sgd(named: Sequence[tuple[str, nn.Parameter]], lr: float) -> Optimizer:
    """The paper's: momentum 0.9, and decay on the weights but not on the biases."""
    groups = [
        {"params": [weight for _, weight in named if (weight.ndim > 1) == decays], "weight_decay": 5e-4 * decays}
        for decays in (True, False)
    ]
    return SGD(groups, lr, momentum=0.9)


def build(kind: type[Recogniser], data: Data, width: float, seed: int) -> Recogniser:
    """The same seed gives every method the same first weights."""
    reseed("network", seed)
    _, channels, side, _ = next(data.training.batches(data.prepare, 1))[0].shape
    network = kind(list(map(str, range(data.training.classes))), channels, side, width)
    network.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    return network


def train_row(
    network: Recogniser, method: Method, data: Data, recipe: Recipe, folder: Path, validate: Validate | None = None
) -> Run:
    """The error in percent on `data.scored`, the first layer's gradient variance, and the trainer's reports."""
    loader = data.training.shuffled(data.augment or data.prepare, recipe.batch_size, data.workers)
    if method.layerwise:  # It takes half of the steps, so that every method has one budget.
        steps, exits = recipe.steps or math.ceil((recipe.epochs or 1) * len(loader)), len(network.tapped) + 1
        greedy = replace(recipe, steps=-(-steps // (2 * exits)), epochs=None, every=None)
        train_layerwise(network.supervised(), method.loss, loader, greedy, folder=folder / "greedy")
        recipe = replace(recipe, steps=-(-steps // 2), epochs=None)
    model, objective = (network.supervised(), method.companions) if method.companions else (network, FinalOnly())

    def loss(batch: tuple[Tensor, Tensor], progress: float) -> Tensor:
        outputs = [network(batch[0])] if model is network else model(batch[0])
        return objective(per_exit(outputs, batch[1], method.loss), progress)

    history = train(model, loss, loader, recipe, validate=validate, folder=folder)
    first = next(iter(diagnostics.gradients(history).values()))
    reports = [
        {name: value for name, value in report.items() if not name.startswith("gradient/")} for report in history
    ]
    return {
        "error": error(network, data, data.scored),
        "variance": fmean(size**2 for size in first.values()),
        "reports": reports,
    }


@torch.no_grad()
def error(network: Recogniser, data: Data, images: ImageSet, top: int = 1) -> float:
    """In percent."""
    batches, wrong = data.batches(images, next(network.eval().parameters()).device), 0
    for inputs, labels in batches:
        wrong += int((network(inputs).topk(min(top, len(network.class_names))).indices != labels[:, None]).all(1).sum())
    return 100 * wrong / len(images)


def best_rate(workspace: Workspace, name: str, rates: Sequence[float], trial: Callable[[float, Path], Run]) -> float:
    """Every method tries the same number of rates, on validation images."""
    if len(rates) == 1:
        return rates[0]
    return min(rates, key=lambda rate: workspace.once(f"{name}-trial-{rate}", partial(trial, rate))["error"])


def spread(name: str, values: Sequence[float]) -> dict[str, float]:
    """The mean over the seeds and, if there are several, their standard deviation."""
    return {name: round(fmean(values), 3)} | ({f"{name}_std": round(stdev(values), 3)} if len(values) > 1 else {})


def synthetic(classes: int, each: int, channels: int, side: int) -> tuple[ImageSet, ImageSet]:
    """Noisy copies of random patterns, for a run without data: a set to train on, and a fifth as many to test on."""
    reseed("made up")
    labels = torch.arange(classes * each) % classes
    patterns = F.interpolate(torch.rand(classes, channels, 4, 4), side)[labels]
    pixels = (200 * patterns + 55 * torch.rand_like(patterns)).byte().permute(0, 2, 3, 1).numpy()
    return ImageSet.spooled(zip(pixels, labels.tolist(), strict=True), "the made-up data").hold_out(-(-each // 6))


def plot_curves(path: Path, panels: Mapping[str, Mapping[str, Mapping[Any, float]]], along: str) -> None:
    """A panel for each title, with a line for each name."""
    with drawing(path, 4.5 * len(panels), 3.5) as figure:
        for panel, (title, lines) in zip(
            figure.subplots(1, len(panels), squeeze=False)[0], panels.items(), strict=True
        ):
            for name, points in lines.items():
                panel.plot(list(map(float, points)), list(points.values()), marker=".", label=name)
            panel.set_yscale("symlog", linthresh=0.1)
            panel.set(title=title, xlabel=along, ylabel="Error, percent")
            panel.locator_params("x", nbins=5)
            panel.legend()
