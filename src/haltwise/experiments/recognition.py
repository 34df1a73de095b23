"""What the experiments on deeply-supervised nets share: one way to train a row, and to sum up its seeds."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean, stdev
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import SGD, Optimizer

from haltwise.core.seeding import reseed
from haltwise.data.imagesets import ImageSet, Transform
from haltwise.experiments.workspace import Json, Workspace
from haltwise.models.networks import Recogniser
from haltwise.training import diagnostics
from haltwise.training.losses import Loss, cross_entropy, per_exit
from haltwise.training.methods import train_layerwise
from haltwise.training.objectives import Objective
from haltwise.training.recipe import Recipe
from haltwise.training.trainer import Validate, train


class Method(NamedTuple):
    """Without `companions`, the network is trained plainly: after greedy pre-training, if `layerwise`."""

    loss: Loss = cross_entropy
    companions: Objective | None = None
    layerwise: bool = False

    def batch_loss(self, model: nn.Module, batch: tuple[Tensor, Tensor], progress: float) -> Tensor:
        images, labels = batch
        if self.companions is None:
            return self.loss(model(images), labels).mean()
        return self.companions(per_exit(model(images), labels, self.loss), progress)


class Data(NamedTuple):
    """`prepare` is for every image, and `augment` takes its place in training."""

    training: ImageSet
    scored: ImageSet
    prepare: Transform
    augment: Transform | None = None
    workers: int = 0

    def batches(self, images: ImageSet, device: torch.device) -> Iterator[tuple[Tensor, Tensor]]:
        return ((inputs.to(device), labels.to(device)) for inputs, labels in images.batches(self.prepare))


def sgd(named: Sequence[tuple[str, nn.Parameter]], lr: float) -> Optimizer:
    """The paper's: momentum 0.9, and decay on the weights but not on the biases."""
    weights = [parameter for _, parameter in named if parameter.ndim > 1]
    biases = [parameter for _, parameter in named if parameter.ndim <= 1]
    return SGD([{"params": weights, "weight_decay": 5e-4}, {"params": biases, "weight_decay": 0.0}], lr, momentum=0.9)


def build(kind: type[Recogniser], data: Data, width: float, seed: int) -> Recogniser:
    """The same seed gives every method the same first weights."""
    reseed("network", seed)
    _, channels, side, _ = next(data.training.batches(data.prepare, 1))[0].shape
    network = kind(list(map(str, range(data.training.classes))), channels, side, width)
    network.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    return network


def train_row(
    network: Recogniser, method: Method, data: Data, recipe: Recipe, folder: Path, validate: Validate | None = None
) -> Json:
    """The error in percent on `data.scored`, the first layer's gradient variance, and the trainer's reports."""
    loader = data.training.shuffled(data.augment or data.prepare, recipe.batch_size, data.workers)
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
def error(network: Recogniser, data: Data, images: ImageSet, top: int = 1) -> float:
    """In percent."""
    wrong = 0
    for inputs, labels in data.batches(images, next(network.eval().parameters()).device):
        answers = network(inputs).topk(min(top, len(network.class_names))).indices
        wrong += int((answers != labels[:, None]).all(1).sum())
    return 100 * wrong / len(images)


def sweep(
    workspace: Workspace, name: str, rates: Sequence[float], fit: Callable[[float, Path], Json]
) -> dict[float, float]:
    """The validation error at each rate. Every method tries the same rates."""
    return {rate: workspace.once(f"{name}-trial-{rate}", partial(fit, rate))["error"] for rate in rates}


def spread(name: str, values: Sequence[float]) -> dict[str, float]:
    """The mean over the seeds and, if there are several, their standard deviation."""
    if len(values) == 1:
        return {name: round(fmean(values), 3)}
    return {name: round(fmean(values), 3), f"{name}_std": round(stdev(values), 3)}


def synthetic(classes: int, each: int, channels: int, side: int) -> tuple[ImageSet, ImageSet]:
    """Noisy copies of random patterns, for a run without data: a set to train on, and a fifth as many to test on."""
    reseed("made up")
    labels = torch.arange(classes * each) % classes
    patterns = F.interpolate(torch.rand(classes, channels, 4, 4), side)[labels]
    pixels = (200 * patterns + 55 * torch.rand_like(patterns)).byte().permute(0, 2, 3, 1).numpy()
    images = ImageSet.spooled(zip(pixels, labels.tolist(), strict=True), "the synthetic data")
    return images.hold_out(math.ceil(each / 6))
