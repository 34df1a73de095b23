"""Deeply-supervised Network-in-Network on CIFAR-10, CIFAR-100 and SVHN.

As in the authors' code, the last two use the softmax loss.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

from haltwise.data.imagesets import ImageSet, Transform, Zca, global_contrast, local_contrast, pad_crop_flip
from haltwise.models.networks import NetworkInNetwork
from haltwise.papers.experiments import recognition
from haltwise.papers.experiments.datasets import read_cifar, read_svhn
from haltwise.papers.experiments.recognition import Data, Method, best_rate, compare, placed, sweep, synthetic
from haltwise.papers.experiments.workspace import Json, Table, Workspace
from haltwise.training.losses import Loss, cross_entropy, hinge
from haltwise.training.muon import muon_recipe, triangle
from haltwise.training.objectives import DeepSupervision, linear_decay
from haltwise.training.recipe import Recipe

PUBLISHED_CIFAR10: Table = {
    "cnn": {"error": 10.41},
    "dsn": {"error": 9.69, "variance_ratio": 4.55},
    "layerwise": {"error": 9.92},
    "cnn-augmented": {"error": 8.81},
    "dsn-augmented": {"error": 7.97},
}
PUBLISHED_CIFAR100: Table = {"cnn": {"error": 35.68}, "dsn": {"error": 34.57}}
PUBLISHED_SVHN: Table = {"cnn": {"error": 2.35}, "dsn": {"error": 1.92}}


class Preset(NamedTuple):
    width: float
    recipe: Recipe
    companions: DeepSupervision
    seeds: int
    #: The rates to try, each for this share of the steps.
    rates: tuple[float, ...] = ()
    trial: float = 1 / 16


def _phases(optimizer: Optimizer, steps: int) -> LambdaLR:
    return LambdaLR(optimizer, lambda step: 1 if step < 0.75 * steps else 0.05 if step < 0.85 * steps else 0.004)


PRESETS = {
    "smoke": Preset(0.03, muon_recipe(2, 0.01, 8), DeepSupervision(), 2, (0.01, 0.02)),
    "cpu": Preset(0.25, muon_recipe(5000, 0.03, 64), DeepSupervision(3.0, schedule=linear_decay), 2, (0.015, 0.03)),
    "gpu": Preset(
        1.0,
        Recipe(steps=10_000, batch_size=128, optimizer=recognition.sgd, schedule=triangle, clip=5, precision="bf16"),
        DeepSupervision(3.0, schedule=linear_decay),
        3,
        (0.01, 0.03, 0.1),
        1 / 4,
    ),
    # The authors' code removes the companions after a quarter of the steps.
    "paper": Preset(
        1.0,
        Recipe(steps=200_000, batch_size=100, lr=0.025, optimizer=recognition.sgd, schedule=_phases, clip=5, every=500),
        DeepSupervision(schedule=lambda progress: progress < 0.25),
        3,
    ),
}


#: With a hundred classes the companions are ten times as large, and three seeds must fit into the same time.
CIFAR100_PRESETS = PRESETS | {"cpu": PRESETS["cpu"]._replace(recipe=muon_recipe(1500, 0.03, 64), seeds=3, rates=())}


def cifar10(workspace: Workspace) -> Table:
    if workspace.preset in ("cpu", "gpu"):
        methods = _methods(workspace, cross_entropy)
    else:
        methods = _methods(workspace, partial(hinge, one_vs_rest=True))
        methods |= {f"{name}-augmented": method for name, method in methods.items()}
        methods["layerwise"] = methods["cnn"]._replace(layerwise=True)
    return _cifar(workspace, PRESETS[workspace.preset], methods, 10)


def cifar100(workspace: Workspace) -> Table:
    return _cifar(workspace, CIFAR100_PRESETS[workspace.preset], _methods(workspace, cross_entropy), 100)


def _cifar(workspace: Workspace, preset: Preset, methods: Mapping[str, Method], classes: int) -> Table:
    if workspace.is_smoke:
        everything, test, is_jpeg = *synthetic(min(classes, 20), 5, 3, 8), False
    else:
        everything, test, is_jpeg = read_cifar(workspace.data, classes)
    everything, test = placed(workspace, everything, test)
    training, validation = (everything, everything) if workspace.is_paper else everything.hold_out(2000 // classes)
    table = _rows(workspace, preset, methods, Data(training, test, _whitening(training)), validation)
    return {name: row | {"jpeg_copy": float(is_jpeg)} for name, row in table.items()}


def svhn(workspace: Workspace) -> Table:
    if workspace.is_smoke:
        everything, test = synthetic(10, 6, 3, 8)
        training, validation = everything.hold_out(1)
    else:
        training, validation, test = placed(workspace, *read_svhn(workspace.data))
    data = Data(training, test, lambda images: local_contrast(global_contrast(images, 1)))
    return _rows(workspace, PRESETS[workspace.preset], _methods(workspace, cross_entropy), data, validation)


def _methods(workspace: Workspace, loss: Loss) -> dict[str, Method]:
    return {"cnn": Method(loss), "dsn": Method(loss, PRESETS[workspace.preset].companions)}


def _whitening(training: ImageSet) -> Transform:
    """Fit the paper's preprocessing to the `training` images: global contrast normalisation, then ZCA."""
    zca = Zca(images for images, _ in training.batches(global_contrast, 1000))
    return lambda images: zca(global_contrast(images))


def _rows(
    workspace: Workspace, preset: Preset, methods: Mapping[str, Method], data: Data, validation: ImageSet
) -> Table:
    """Compare the `methods`, each at its best rate. A row whose name ends in -augmented trains on crops and flips."""

    def augment(images: Tensor) -> Tensor:
        return pad_crop_flip(data.prepare(images))

    def fit(name: str, is_trial: bool, rate: float, seed: int, folder: Path) -> Json:
        steps = math.ceil((preset.recipe.steps or 1) * (preset.trial if is_trial else 1))
        every = math.ceil(steps / (2 if is_trial else 20))
        recipe = replace(preset.recipe, steps=steps, lr=rate, seed=seed, every=every)
        scored = validation if is_trial else data.scored
        own = data._replace(scored=scored, augment=augment if name.endswith("-augmented") else None)
        network = recognition.build(NetworkInNetwork, own, preset.width, seed)
        return recognition.train_row(network, methods[name], own, recipe, folder)

    errors = sweep(workspace, fit, methods, preset.rates)
    rates = {name: best_rate(errors[name]) if preset.rates else preset.recipe.lr for name in methods}
    controls = {name: name.replace("dsn", "cnn") for name in methods if name.startswith("dsn")}
    table, runs = compare(workspace, fit, rates, controls, preset.seeds)
    for name, columns in table.items():
        columns["gradient_variance"] = float(f"{fmean(run['variance'] for run in runs[name]):.3g}")
    table["dsn"]["variance_ratio"] = round(table["dsn"]["gradient_variance"] / table["cnn"]["gradient_variance"], 2)
    return table
