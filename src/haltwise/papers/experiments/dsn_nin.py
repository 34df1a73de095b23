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

import torch.nn.functional as F
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

from haltwise.data.imagesets import CONTRAST, ImageSet, Transform, Zca, global_contrast, local_contrast, pad_crop_flip
from haltwise.models.networks import NetworkInNetwork
from haltwise.papers.experiments import recognition
from haltwise.papers.experiments.datasets import read_cifar, read_svhn
from haltwise.papers.experiments.recognition import Data, Method, best_rate, compare, placed, rate_columns, synthetic
from haltwise.papers.experiments.workspace import Json, Table, Workspace
from haltwise.training.losses import Loss, cross_entropy, hinge
from haltwise.training.muon import muon_and_adam, muon_recipe
from haltwise.training.objectives import DeepSupervision, linear_decay
from haltwise.training.recipe import Recipe

PUBLISHED_AUGMENTED: Table = {"cnn-augmented": {"error": 8.81}, "dsn-augmented": {"error": 7.97}}
PUBLISHED_CIFAR10: Table = {
    "cnn": {"error": 10.41},
    "dsn": {"error": 9.69, "variance_ratio": 4.55},
    "layerwise": {"error": 9.92},
    **PUBLISHED_AUGMENTED,
}
PUBLISHED_CIFAR100: Table = {"cnn": {"error": 35.68}, "dsn": {"error": 34.57}}
PUBLISHED_SVHN: Table = {"cnn": {"error": 2.35}, "dsn": {"error": 1.92}}


class Preset(NamedTuple):
    width: float
    recipe: Recipe
    companions: DeepSupervision
    seeds: int
    #: The first rates to try, each for this share of the steps.
    rates: tuple[float, ...] = ()
    trial: float = 1 / 16


def _phases(optimizer: Optimizer, steps: int) -> LambdaLR:
    return LambdaLR(optimizer, lambda step: 1 if step < 0.75 * steps else 0.05 if step < 0.85 * steps else 0.004)


COMPANIONS = DeepSupervision(3.0, schedule=linear_decay)
#: Its decay is a third of `dsn-recipes`' middle one, since an epoch here has three times the steps.
GPU_RECIPE = replace(
    muon_recipe(12_000, 0.025, 256), optimizer=partial(muon_and_adam, decay=0.07), precision="bf16", captured=True
)
PRESETS = {
    "smoke": Preset(0.03, muon_recipe(2, 0.01, 8), DeepSupervision(), 2, (0.01, 0.02)),
    "cpu": Preset(0.25, muon_recipe(5000, 0.03, 64), COMPANIONS, 2, (0.015, 0.03)),
    "gpu": Preset(1.0, GPU_RECIPE, COMPANIONS, 3, (0.0125, 0.025, 0.05), 1 / 6),
    # The authors' code removes the companions after a quarter of the steps.
    "paper": Preset(
        1.0,
        Recipe(steps=200_000, batch_size=100, lr=0.025, optimizer=recognition.sgd, schedule=_phases, clip=5, every=500),
        DeepSupervision(schedule=lambda progress: progress < 0.25),
        3,
    ),
}

#: The presets that give CIFAR-10 the authors' hinge loss, and all of the paper's rows at once.
AS_PUBLISHED = ("smoke", "paper")
#: With a hundred classes the companions are ten times as large, and three seeds must fit into the same time.
CIFAR100_PRESETS = PRESETS | {"cpu": PRESETS["cpu"]._replace(recipe=muon_recipe(1500, 0.03, 64), seeds=3, rates=())}


def cifar10(workspace: Workspace) -> Table:
    methods = _cifar10_methods(workspace)
    if workspace.preset in AS_PUBLISHED:
        methods |= _augmented(methods) | {"layerwise": methods["cnn"]._replace(layerwise=True)}
    return _cifar(workspace, PRESETS[workspace.preset], methods, 10)


def cifar10_augmented(workspace: Workspace) -> Table:
    return _cifar(workspace, PRESETS[workspace.preset], _augmented(_cifar10_methods(workspace)), 10)


def _cifar10_methods(workspace: Workspace) -> dict[str, Method]:
    return _methods(workspace, partial(hinge, one_vs_rest=True) if workspace.preset in AS_PUBLISHED else cross_entropy)


def _augmented(methods: Mapping[str, Method]) -> dict[str, Method]:
    return {f"{name}-augmented": method for name, method in methods.items()}


def cifar100(workspace: Workspace) -> Table:
    return _cifar(workspace, CIFAR100_PRESETS[workspace.preset], _methods(workspace, cross_entropy), 100)


def _cifar(workspace: Workspace, preset: Preset, methods: Mapping[str, Method], classes: int) -> Table:
    everything, test, is_jpeg = cifar_sets(workspace, classes)
    everything, test = placed(workspace, everything, test)
    training, validation = (everything, everything) if workspace.is_paper else everything.hold_out(2000 // classes)
    table = _rows(workspace, preset, methods, Data(training, test, whitening(training)), validation)
    return {name: row | {"jpeg_copy": float(is_jpeg)} for name, row in table.items()}


def cifar_sets(workspace: Workspace, classes: int) -> tuple[ImageSet, ImageSet, bool]:
    """Read CIFAR's two sets and whether they are a JPEG copy. A smoke run gets made-up ones."""
    if workspace.is_smoke:
        return *synthetic(min(classes, 20), 5, 3, 8), False
    return read_cifar(workspace.data, classes)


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


def whitening(training: ImageSet, shrink: int = 1) -> Transform:
    """Fit the paper's preprocessing to the `training` images: global contrast normalisation, then ZCA.

    The images' side is first divided by `shrink`.
    """

    def normalised(images: Tensor) -> Tensor:
        return global_contrast(F.avg_pool2d(images, shrink), CONTRAST / shrink)

    zca = Zca(images for images, _ in training.batches(normalised, 1000))
    return lambda images: zca(normalised(images))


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

    errors = recognition.widened_sweep(workspace, fit, methods, preset.rates) if preset.rates else {}
    rates = {name: best_rate(errors[name]) if errors else preset.recipe.lr for name in methods}
    controls = {name: name.replace("dsn", "cnn") for name in methods if name.startswith("dsn")}
    table, runs = compare(workspace, fit, rates, controls, preset.seeds)
    for name, columns in table.items():
        columns["gradient_variance"] = float(f"{fmean(run['variance'] for run in runs[name]):.3g}")
        columns |= rate_columns(errors.get(name, {}))
    for name, control in controls.items():
        table[name]["variance_ratio"] = round(table[name]["gradient_variance"] / table[control]["gradient_variance"], 2)
    return table
