"""Deeply-supervised nets on MNIST: both losses, with and without companions, from 500 samples to all."""

import math
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch.optim import AdamW
from torch.optim.lr_scheduler import CosineAnnealingLR

from haltwise.experiments import recognition
from haltwise.experiments.datasets import read_mnist
from haltwise.experiments.recognition import Data, Method, spread, sweep
from haltwise.experiments.workspace import Json, Table, Workspace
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
ALPHA = 0.3
GAMMA = 0.1
DECAYING = DeepSupervision(10 * ALPHA, schedule=linear_decay)
METHODS = {
    "cnn-softmax": Method(cross_entropy),
    "cnn-l2svm": Method(hinge),
    "dsn-softmax": Method(cross_entropy, DECAYING),
    "dsn-l2svm": Method(hinge, DECAYING),
    "layerwise": Method(cross_entropy, layerwise=True),
}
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
    preset = PRESETS[workspace.preset]
    everything, test = recognition.synthetic(10, 8, 1, 16) if workspace.is_smoke else read_mnist(workspace.data)
    pool, validation = everything.hold_out(500)
    *few, full = preset.steps

    def fit(method: Method, size: int, seed: int, is_sweep: bool, rate: float, folder: Path) -> Json:
        training = everything if size == full else pool.hold_out(size // 10, seed)[1]
        data = Data(training, validation if is_sweep else test, lambda images: (images - 0.13) / 0.31)
        network = recognition.build(MnistCnn, data, preset.width, seed)
        steps = preset.steps[size]
        every = math.ceil(steps / 10) if size == full else steps
        recipe = replace(preset.recipe, steps=steps, lr=rate, seed=seed, every=every)

        def curves() -> dict[str, float]:
            """The score is NaN, so that no checkpoint is chosen by these."""
            sets = {"train": training.take(torch.arange(min(len(training), 5000))), "test": test}
            return {"score": math.nan} | {name: recognition.error(network, data, each) for name, each in sets.items()}

        return recognition.train_row(network, method, data, recipe, folder, curves if size == full else None)

    table: Table = {}
    sweeps: Table = {}
    reports = {}
    for name, method in (METHODS | {"dsn-l2svm-gate": GATED}).items():
        errors = sweep(workspace, name, preset.rates, partial(fit, method, few[-1], 0, True))
        rate = min(errors, key=errors.__getitem__)
        if name in METHODS and not method.layerwise:
            sweeps[f"{name}-sweep"] = {f"lr={lr}": error for lr, error in errors.items()}
        table[name] = {}
        for size in preset.steps if name in METHODS else few[-1:]:
            seeds = range(preset.full_seeds if size == full else preset.seeds)
            runs = [workspace.once(f"{name}-{size}-{k}", partial(fit, method, size, k, False, rate)) for k in seeds]
            table[name] |= spread(str(size), [each["error"] for each in runs])
            if size == full:
                reports[name] = runs[0]["reports"]
        table[name]["lr"] = rate
    ratio = table["dsn-l2svm"][str(few[0])] / max(table["cnn-softmax"][str(few[0])], 1e-9)
    table["dsn-l2svm"]["gain_at_fewest"] = round(100 * (1 - ratio), 1)
    _plot(workspace, reports, preset.steps[full])
    return table | sweeps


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
