"""What the experiments on deeply-supervised nets share: one way to train a row, and to sum up its seeds."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean, stdev
from typing import NamedTuple

import torch
from scipy import stats
from torch import Tensor, nn
from torch.optim import SGD, Optimizer

from haltwise.core.seeding import reseed
from haltwise.data.imagesets import ImageSet, Transform
from haltwise.models.networks import Recogniser
from haltwise.papers.experiments.datasets import noisy_copies
from haltwise.papers.experiments.workspace import Json, Table, Workspace
from haltwise.training import diagnostics
from haltwise.training.losses import Loss, cross_entropy, per_exit, self_distilled
from haltwise.training.methods import train_layerwise
from haltwise.training.objectives import Objective
from haltwise.training.recipe import Recipe
from haltwise.training.trainer import Diverged, Validate, train

#: `fit(row, is_trial, rate, seed, folder)` trains a row and gives its `error`: on validation images for a trial, and
#: otherwise on test images.
Fit = Callable[[str, bool, float, int, Path], Json]


class Method(NamedTuple):
    """How a row of the table is trained: plainly if it has no `companions`, after greedy pre-training if `layerwise`.

    Companions that are `distilled` learn from the last classifier's answers as well as from the labels.
    """

    loss: Loss = cross_entropy
    companions: Objective | None = None
    layerwise: bool = False
    distilled: bool = False

    def batch_loss(self, model: nn.Module, batch: tuple[Tensor, Tensor], progress: float) -> Tensor:
        images, labels = batch
        if self.companions is None:
            return self.loss(model(images), labels).mean()
        losses = self_distilled if self.distilled else per_exit
        return self.companions(losses(model(images), labels, self.loss), progress)


class Data(NamedTuple):
    """A row's images to train and to score on. `prepare` transforms them, or in training `augment` if given."""

    training: ImageSet
    scored: ImageSet
    prepare: Transform
    augment: Transform | None = None
    workers: int = 0

    def batches(self, images: ImageSet, device: torch.device) -> Iterator[tuple[Tensor, Tensor]]:
        return ((inputs.to(device), labels.to(device)) for inputs, labels in images.batches(self.prepare))


def placed(workspace: Workspace, *sets: ImageSet) -> list[ImageSet]:
    """Move the `sets` of images to the device, if the preset is `gpu`."""
    return [images.to(workspace.device) if workspace.is_gpu else images for images in sets]


def sgd(named: Sequence[tuple[str, nn.Parameter]], lr: float, decay: float = 5e-4) -> Optimizer:
    """Make the paper's optimiser: SGD with momentum 0.9, and decay on the weights but not on the biases."""
    weights = [parameter for _, parameter in named if parameter.ndim > 1]
    biases = [parameter for _, parameter in named if parameter.ndim <= 1]
    return SGD([{"params": weights, "weight_decay": decay}, {"params": biases, "weight_decay": 0.0}], lr, momentum=0.9)


def build(kind: type[Recogniser], data: Data, width: float, seed: int) -> Recogniser:
    """Build a network for `data`. The same seed gives every method the same first weights."""
    reseed("network", seed)
    _, channels, side, _ = next(data.training.batches(data.prepare, 1))[0].shape
    network = kind(list(map(str, range(data.training.classes))), channels, side, width)
    network.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    return network


def train_row(
    network: Recogniser, method: Method, data: Data, recipe: Recipe, folder: Path, validate: Validate | None = None
) -> Json:
    """Train `network`, and return its error on `data.scored`, its first layer's gradient variance and the reports."""
    loader = data.training.shuffled(data.augment or data.prepare, recipe.batch_size, data.workers, recipe.seed)
    if method.layerwise:  # It takes half of the steps, so that every method has one budget.
        steps = recipe.steps or math.ceil((recipe.epochs or 1) * len(loader))
        exits = len(network.tapped) + 1
        greedy = replace(recipe, steps=math.ceil(steps / (2 * exits)), epochs=None, every=None)
        train_layerwise(network.supervised(), method.loss, loader, greedy, folder=folder / "greedy")
        recipe = replace(recipe, steps=math.ceil(steps / 2), epochs=None)
    model = network.supervised() if method.companions else network
    history = train(model, partial(method.batch_loss, model), loader, recipe, validate=validate, folder=folder)
    first = next(iter(diagnostics.gradients(history).values()))
    variance = fmean(size**2 for size in first.values())
    reports = [{name: report[name] for name in report if not name.startswith("gradient/")} for report in history]
    return {"error": error(network, data, data.scored), "variance": variance, "reports": reports}


@torch.no_grad()
def error(network: nn.Module, data: Data, images: ImageSet, top: int = 1) -> float:
    """Compute the percentage of `images` whose class is not among the network's `top` answers."""
    wrong = 0
    for inputs, labels in data.batches(images, next(network.eval().parameters()).device):
        scores = network(inputs)
        answers = scores.topk(min(top, scores.shape[1])).indices
        wrong += int((answers != labels[:, None]).all(1).sum())
    return 100 * wrong / len(images)


def sweep(
    workspace: Workspace, fit: Fit, rows: Collection[str], rates: Sequence[float]
) -> dict[str, dict[float, float]]:
    """Measure each row's validation error at each rate.

    Every row tries the same rates, and one that diverges is all wrong.
    """

    def tried(name: str, rate: float, folder: Path) -> float:
        try:
            return float(fit(name, True, rate, 0, folder)["error"])
        except Diverged:
            return 100.0

    errors = workspace.each({f"{name}-trial-{rate}": partial(tried, name, rate) for name in rows for rate in rates})
    return {name: {rate: errors[f"{name}-trial-{rate}"] for rate in rates} for name in rows}


def widened_sweep(
    workspace: Workspace, fit: Fit, rows: Collection[str], rates: Sequence[float]
) -> dict[str, dict[float, float]]:
    """Sweep the `rates`, and go on doubling or halving a row's best one for as long as it is the highest or lowest."""
    errors = sweep(workspace, fit, rows, rates)
    for name, tried in errors.items():
        while (best := best_rate(tried)) in (min(tried), max(tried)):
            tried |= sweep(workspace, fit, [name], [2 * best if best == max(tried) else best / 2])[name]
    return errors


def rate_columns(errors: Mapping[float, float]) -> dict[str, float]:
    return {f"lr={rate}": round(errors[rate], 3) for rate in sorted(errors)}


def best_rate(errors: Mapping[float, float]) -> float:
    return min(errors, key=errors.__getitem__)


def repeated(
    workspace: Workspace, runs: Mapping[str, Callable[[int, Path], Json]], seeds: int
) -> dict[str, list[Json]]:
    """Run each row at each seed. A seed gives every row the same first weights and the same batches."""
    found = workspace.each({f"{name}-{seed}": partial(runs[name], seed) for name in runs for seed in range(seeds)})
    return {name: [found[f"{name}-{seed}"] for seed in range(seeds)] for name in runs}


def compare(
    workspace: Workspace, fit: Fit, rates: Mapping[str, float], controls: Mapping[str, str], seeds: int
) -> tuple[Table, dict[str, list[Json]]]:
    """Train each row at its rate for every seed, and return the table of test errors and the runs behind it.

    A row that `controls` pairs with another also gets its gain over that one.
    """
    runs = repeated(workspace, {name: partial(fit, name, False, rate) for name, rate in rates.items()}, seeds)
    errors = {name: [run["error"] for run in own] for name, own in runs.items()}
    table = {name: spread("error", errors[name]) | {"lr": rate} for name, rate in rates.items()}
    for name, control in controls.items():
        table[name] |= _gain([theirs - ours for ours, theirs in zip(errors[name], errors[control], strict=True)])
    return table, runs


def _gain(gains: Sequence[float]) -> dict[str, float]:
    """Compute the mean of the seeds' `gains` and, if there are several, half the width of its 95% interval."""
    if len(gains) == 1:
        return {"gain": round(gains[0], 3)}
    half = stats.t.ppf(0.975, len(gains) - 1) * stats.sem(gains)
    return {"gain": round(fmean(gains), 3), "gain_interval": round(float(half), 3)}


def spread(name: str, values: Sequence[float]) -> dict[str, float]:
    """Compute the mean of `values` over the seeds and, if there are several, their standard deviation."""
    if len(values) == 1:
        return {name: round(fmean(values), 3)}
    return {name: round(fmean(values), 3), f"{name}_std": round(stdev(values), 3)}


def synthetic(classes: int, each: int, channels: int, side: int) -> tuple[ImageSet, ImageSet]:
    """Make images of random patterns, for a run without data: a set to train on, and a fifth as many to test on."""
    reseed("made up")
    labels = torch.arange(classes * each) % classes
    pixels = noisy_copies(torch.rand(classes, channels, 4, 4)[labels], side).permute(0, 2, 3, 1).numpy()
    images = ImageSet.spooled(zip(pixels, labels.tolist(), strict=True), "the synthetic data")
    return images.hold_out(math.ceil(each / 6))
