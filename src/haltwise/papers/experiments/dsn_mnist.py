"""Deeply-supervised nets on MNIST: both losses, with and without companions, from 500 samples to all."""

import math
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim import AdamW
from torch.optim.lr_scheduler import CosineAnnealingLR

from haltwise.models.networks import MnistCnn
from haltwise.papers.experiments import recognition
from haltwise.papers.experiments.datasets import read_mnist
from haltwise.papers.experiments.recognition import Data, Method, best_rate, repeated, spread, sweep
from haltwise.papers.experiments.workspace import Json, Table, Workspace
from haltwise.training.losses import cross_entropy, hinge
from haltwise.training.muon import triangle
from haltwise.training.objectives import DeepSupervision, linear_decay
from haltwise.training.recipe import Recipe

PUBLISHED: Table = {
    "cnn-softmax": {"60000": 0.53},
    "dsn-l2svm": {"60000": 0.39, "gain_at_fewest": 26},
    "layerwise": {"60000": 0.43},
}
#: The companions' weight and gate, which the paper does not give. `linear_decay` starts at a tenth of its alpha.
ALPHA = 0.3
GAMMA = 0.1
DECAYING = DeepSupervision(10 * ALPHA, schedule=linear_decay)
LOSSES = {
    "cnn-softmax": Method(cross_entropy),
    "cnn-l2svm": Method(hinge),
    "dsn-softmax": Method(cross_entropy, DECAYING),
    "dsn-l2svm": Method(hinge, DECAYING),
}
METHODS = LOSSES | {"layerwise": Method(cross_entropy, layerwise=True)}
GATED = Method(hinge, DeepSupervision(ALPHA, gamma=GAMMA))


class Preset(NamedTuple):
    #: The steps for each number of samples. The last is all of them, and rates are tried at the one before.
    steps: dict[int, int]
    seeds: int
    full_seeds: int
    rates: tuple[float, ...]
    recipe: Recipe
    width: float = 1.0


# Clipping keeps the squared hinge, whose first gradients are large, from diverging.
PUBLISHED_RECIPE = Recipe(steps=1, batch_size=128, optimizer=recognition.sgd, schedule=CosineAnnealingLR, clip=2.0)
#: In few steps, AdamW gets further on validation images than the published recipe.
QUICK_RECIPE = Recipe(steps=1, optimizer=partial(AdamW, weight_decay=0.1, fused=True), schedule=triangle, clip=1.0)
QUICK_RATES = (0.0005, 0.0015, 0.005, 0.015)
QUICK_STEPS = {500: 400, 1000: 500, 5000: 900, 60_000: 18_000}
PRESETS = {
    "smoke": Preset({10: 2, 20: 2, 60: 2}, 2, 1, (0.001, 0.003), QUICK_RECIPE, 0.1),
    "cpu": Preset(QUICK_STEPS, 5, 1, QUICK_RATES, QUICK_RECIPE),
    "gpu": Preset(QUICK_STEPS, 5, 1, QUICK_RATES, replace(QUICK_RECIPE, precision="bf16")),
    "paper": Preset(
        {500: 4000, 1000: 5000, 5000: 10_000, 60_000: 100_000},
        5,
        5,
        (0.003, 0.01, 0.03, 0.1, 0.3),
        PUBLISHED_RECIPE,
    ),
}


def run(workspace: Workspace) -> Table:
    """Train every method on every number of samples. The table also has the sweeps that chose the methods' rates."""
    preset = PRESETS[workspace.preset]
    sets = recognition.synthetic(10, 8, 1, 16) if workspace.is_smoke else read_mnist(workspace.data)
    everything, test = recognition.placed(workspace, *sets)
    pool, validation = everything.hold_out(500)
    *few, full = preset.steps
    methods = METHODS | {"dsn-l2svm-gate": GATED}

    def fit(size: int, name: str, is_trial: bool, rate: float, seed: int, folder: Path) -> Json:
        training = everything if size == full else pool.hold_out(size // 10, seed)[1]
        data = Data(training, validation if is_trial else test, scaled)
        network = recognition.build(MnistCnn, data, preset.width, seed)
        steps = preset.steps[size]
        every = math.ceil(steps / 10) if size == full else steps
        recipe = replace(preset.recipe, steps=steps, lr=rate, seed=seed, every=every, captured=True)

        def curves() -> dict[str, float]:
            """Measure the errors to plot. The score is NaN, so that test images choose no checkpoint."""
            sets = {"train": training.take(torch.arange(min(len(training), 5000))), "test": test}
            return {"score": math.nan} | {part: recognition.error(network, data, each) for part, each in sets.items()}

        return recognition.train_row(network, methods[name], data, recipe, folder, curves if size == full else None)

    errors = sweep(workspace, partial(fit, few[-1]), methods, preset.rates)

    def runs(cells: Iterable[tuple[str, int]], seeds: int) -> dict[str, list[Json]]:
        fits = {f"{name}-{size}": partial(fit, size, name, False, best_rate(errors[name])) for name, size in cells}
        return repeated(workspace, fits, seeds)

    found = runs(product(METHODS, [full]), preset.full_seeds)
    found |= runs([*product(METHODS, few[:-1]), *product(methods, few[-1:])], preset.seeds)
    table: Table = {name: {} for name in methods}
    for name, row in table.items():
        for size in preset.steps if name in METHODS else few[-1:]:
            row |= spread(str(size), [each["error"] for each in found[f"{name}-{size}"]])
        row["lr"] = best_rate(errors[name])
    ratio = table["dsn-l2svm"][str(few[0])] / max(table["cnn-softmax"][str(few[0])], 1e-9)
    table["dsn-l2svm"]["gain_at_fewest"] = round(100 * (1 - ratio), 1)
    _plot(workspace, {name: found[f"{name}-{full}"][0]["reports"] for name in METHODS}, preset.steps[full])
    return table | {f"{name}-sweep": recognition.rate_columns(errors[name]) for name in LOSSES}


def scaled(images: Tensor) -> Tensor:
    return (images - 0.13) / 0.31


def _plot(workspace: Workspace, reports: dict[str, list[Json]], total_steps: int) -> None:
    with workspace.figure(9, 3.5) as figure:
        for panel, part, title in zip(figure.subplots(1, 2), ("train", "test"), ("Training", "Test"), strict=True):
            for name, history in reports.items():
                greedy_steps = total_steps - history[-1]["step"]
                steps = [greedy_steps + report["step"] for report in history]
                panel.plot(steps, [report[f"validation/{part}"] for report in history], marker=".", label=name)
            panel.set_yscale("symlog", linthresh=0.1)
            panel.set(title=f"{title} images", xlabel="Step", ylabel="Error, percent")
            panel.locator_params("x", nbins=5)
            panel.legend()
