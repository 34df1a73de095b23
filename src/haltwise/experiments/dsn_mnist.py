"""Deeply-supervised nets on MNIST: both losses, with and without companions, from 500 samples to all."""

import math
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch
from torch.optim import AdamW
from torch.optim.lr_scheduler import CosineAnnealingLR

from haltwise.experiments import recognition
from haltwise.experiments.datasets import read_mnist
from haltwise.experiments.recognition import Data, Method, Run, best_rate, spread
from haltwise.experiments.workspace import Table, Workspace
from haltwise.inference.errors import require
from haltwise.models.networks import MnistCnn
from haltwise.training.losses import cross_entropy, hinge
from haltwise.training.muon import triangle
from haltwise.training.objectives import DeepSupervision, linear_decay
from haltwise.training.recipe import Recipe

PUBLISHED: Table = {
    "cnn-softmax": {"60000": 0.53},
    "dsn-l2svm": {"60000": 0.39, "gain_at_fewest": 26},
    "layerwise": {"60000": 0.43},
}
#: The paper gives neither. `linear_decay` starts at a tenth, so under it alpha starts from ALPHA too.
ALPHA, GAMMA = 0.3, 0.1
DECAYING = DeepSupervision(10 * ALPHA, schedule=linear_decay)
METHODS = {
    "cnn-softmax": Method(cross_entropy),
    "cnn-l2svm": Method(hinge),
    "dsn-softmax": Method(cross_entropy, DECAYING),
    "dsn-l2svm": Method(hinge, DECAYING),
    "layerwise": Method(cross_entropy, layerwise=True),
}
GATED = Method(hinge, DeepSupervision(ALPHA, gamma=GAMMA))


@dataclass(frozen=True)
class Preset:
    #: The steps for each number of samples. The last is all of them, and rates are tried at the one before.
    steps: dict[int, int]
    seeds: int
    full_seeds: int
    rates: tuple[float, ...]
    recipe: Recipe
    width: float = 1.0


# Clipping keeps the squared hinge, whose first gradients are large, from diverging.
PUBLISHED_RECIPE = Recipe(steps=1, batch_size=128, optimizer=recognition.sgd, schedule=CosineAnnealingLR, clip=2.0)
#: In few steps, this gets further on validation images.
QUICK_RECIPE = Recipe(steps=1, optimizer=partial(AdamW, weight_decay=0.1, fused=True), schedule=triangle, clip=1.0)
PRESETS = {
    "smoke": Preset({10: 2, 20: 2, 60: 2}, 2, 1, (0.001, 0.003), QUICK_RECIPE, 0.1),
    "cpu": Preset({500: 400, 1000: 500, 5000: 900, 60_000: 18_000}, 5, 1, (0.0005, 0.0015, 0.005, 0.015), QUICK_RECIPE),
    "paper": Preset(
        {500: 4000, 1000: 5000, 5000: 10_000, 60_000: 100_000}, 5, 5, (0.003, 0.01, 0.03, 0.1, 0.3), PUBLISHED_RECIPE
    ),
}


def run(workspace: Workspace) -> Table:
    require("matplotlib", "The plot", "plots")
    preset = PRESETS[workspace.preset]
    everything, test = (
        recognition.synthetic(10, 8, 1, 16) if workspace.preset == "smoke" else read_mnist(workspace.data)
    )
    (pool, validation), (*few, full) = everything.hold_out(500), preset.steps

    def fit(method: Method, size: int, seed: int, is_trial: bool, rate: float, folder: Path) -> Run:
        training = everything if size == full else pool.hold_out(size // 10, seed)[1]
        data = Data(training, validation if is_trial else test, lambda images: (images - 0.13) / 0.31)
        network, steps = recognition.build(MnistCnn, data, preset.width, seed), preset.steps[size]
        every = -(-steps // (10 if size == full else 1))
        recipe = replace(preset.recipe, steps=steps, lr=rate, seed=seed, every=every)

        def curves() -> dict[str, float]:
            """The score is NaN, so that no checkpoint is chosen by these."""
            sets = {"train": training.take(torch.arange(min(len(training), 5000))), "test": test}
            return {"score": math.nan} | {name: recognition.error(network, data, each) for name, each in sets.items()}

        return recognition.train_row(network, method, data, recipe, folder, curves if size == full else None)

    def runs(name: str, method: Method, size: int, rate: float) -> list[Run]:
        seeds = range(preset.full_seeds if size == full else preset.seeds)
        return [
            workspace.once(f"{name}-{size}-{seed}", partial(fit, method, size, seed, False, rate)) for seed in seeds
        ]

    table: Table = {}
    panels: dict[str, dict[str, dict[float, float]]] = {"Training images": {}, "Test images": {}}
    for name, method in (METHODS | {"dsn-l2svm-gate": GATED}).items():
        rate = best_rate(workspace, name, preset.rates, partial(fit, method, few[-1], 0, True))
        table[name] = {}
        for size in preset.steps if name in METHODS else few[-1:]:
            found = runs(name, method, size, rate)
            table[name] |= spread(str(size), [each["error"] for each in found])
        table[name]["lr"] = rate
        for panel, part in zip(panels.values(), ("train", "test"), strict=True) if name in METHODS else ():
            reports = found[0]["reports"]
            greedy = preset.steps[full] - reports[-1]["step"]
            panel[name] = {greedy + report["step"]: report[f"validation/{part}"] for report in reports}

    # The trials are the sweep: the validation error at each rate, with and without companions.
    for name in list(METHODS)[:4]:
        trial = partial(fit, METHODS[name], few[-1], 0, True)
        errors = {rate: workspace.once(f"{name}-trial-{rate}", partial(trial, rate))["error"] for rate in preset.rates}
        table[f"{name}-sweep"] = {f"lr={rate}": value for rate, value in errors.items()}
    plain, supervised = (table[name][str(few[0])] for name in ("cnn-softmax", "dsn-l2svm"))
    table["dsn-l2svm"]["gain_at_fewest"] = round(100 * (1 - supervised / max(plain, 1e-9)), 1)
    if workspace.processes.is_main:
        recognition.plot_curves(workspace.out / f"{workspace.name}.png", panels, "Step")
    return table
