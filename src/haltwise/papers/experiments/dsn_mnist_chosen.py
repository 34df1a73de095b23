"""All of MNIST by the published recipe, with companions and without, each at the settings that validate best."""

from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import NamedTuple

from torch import nn

from haltwise.models.networks import MnistCnn
from haltwise.papers.experiments import recognition
from haltwise.papers.experiments.datasets import read_mnist
from haltwise.papers.experiments.dsn_mnist import LOSSES, PUBLISHED_RECIPE, scaled
from haltwise.papers.experiments.recognition import Data, gain, least, repeated, spread, sweep
from haltwise.papers.experiments.workspace import Json, Table, Workspace

PUBLISHED: Table = {"cnn": {"error": 0.53}, "dsn": {"error": 0.39}}


class Preset(NamedTuple):
    trial_steps: int
    steps: int
    seeds: int
    rates: tuple[float, ...] = (0.03, 0.1)
    decays: tuple[float, ...] = (5e-4,)
    width: float = 1.0


PRESETS = {
    "smoke": Preset(1, 2, 2, (0.03,), width=0.1),
    "cpu": Preset(400, 15_000, 1),
    "gpu": Preset(5000, 50_000, 3, decays=(5e-4, 1.5e-3)),
    "paper": Preset(50_000, 100_000, 5, (0.01, 0.03, 0.1), (2e-4, 5e-4, 1.5e-3)),
}


class TwoDropouts(MnistCnn):
    """The paper speaks of two dropout layers, and does not place them. Here the dense layer has one on each side."""

    def layers(self, channels: int, side: int, classes: int) -> dict[str, list[nn.Module]]:
        layers = super().layers(channels, side, classes)
        layers["dense"].insert(1, nn.Dropout(0.5))
        return layers


def run(workspace: Workspace) -> Table:
    preset = PRESETS[workspace.preset]
    sets = recognition.synthetic(10, 8, 1, 16) if workspace.is_smoke else read_mnist(workspace.data)
    everything, test = (images.to(workspace.device) for images in sets)
    training, validation = everything.hold_out(1000)
    published = replace(PUBLISHED_RECIPE, precision="bf16" if workspace.is_gpu else None)

    def fit(name: str, decay: float, is_trial: bool, rate: float, seed: int, folder: Path) -> Json:
        steps = preset.trial_steps if is_trial else preset.steps
        recipe = replace(published, steps=steps, lr=rate, optimizer=partial(recognition.sgd, decay=decay), seed=seed)
        data = Data(training, validation, scaled) if is_trial else Data(everything, test, scaled)
        network = recognition.build(TwoDropouts, data, preset.width, seed)
        return recognition.train_row(network, LOSSES[name], data, recipe, folder)

    def trial(name: str, decay: float, rate: float, folder: Path) -> Json:
        return fit(name, decay, True, rate, 0, folder)

    trials = {f"{name}-{decay}": partial(trial, name, decay) for name, decay in product(LOSSES, preset.decays)}
    errors = sweep(workspace, trials, preset.rates)
    table: Table = {}
    fits = {}
    for kind in ("cnn", "dsn"):
        settings = product([name for name in LOSSES if name.startswith(kind)], preset.decays, preset.rates)
        name, decay, rate = least({each: errors[f"{each[0]}-{each[1]}"][each[2]] for each in settings})
        table[kind] = {"l2svm": int(name.endswith("l2svm")), "lr": rate, "decay": decay}
        fits[kind] = partial(fit, name, decay, False, rate)
    runs = repeated(workspace, fits, preset.seeds)
    table["dsn"] |= gain(runs["dsn"], runs["cnn"])
    return {kind: spread("error", [run["error"] for run in runs[kind]]) | table[kind] for kind in table}
