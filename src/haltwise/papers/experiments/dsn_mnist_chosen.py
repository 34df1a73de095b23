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
from haltwise.papers.experiments.recognition import Data, compare, sweep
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
    """The MNIST net with a dropout on each side of its dense layer. The paper has two, and does not place them."""

    def layers(self, channels: int, side: int, classes: int) -> dict[str, list[nn.Module]]:
        layers = super().layers(channels, side, classes)
        layers["dense"].insert(1, nn.Dropout(0.5))
        return layers


def run(workspace: Workspace) -> Table:
    preset = PRESETS[workspace.preset]
    sets = recognition.synthetic(10, 8, 1, 16) if workspace.is_smoke else read_mnist(workspace.data)
    everything, test = (images.to(workspace.device) for images in sets)
    training, validation = everything.hold_out(1000)
    published = replace(PUBLISHED_RECIPE, precision="bf16" if workspace.is_gpu else None, captured=True)
    # The loss and the weight decay of each trial and, once they are chosen, of each row.
    settings = {f"{name}-{decay}": (name, decay) for name, decay in product(LOSSES, preset.decays)}

    def fit(row: str, is_trial: bool, rate: float, seed: int, folder: Path) -> Json:
        name, decay = settings[row]
        steps = preset.trial_steps if is_trial else preset.steps
        recipe = replace(published, steps=steps, lr=rate, optimizer=partial(recognition.sgd, decay=decay), seed=seed)
        data = Data(training, validation, scaled) if is_trial else Data(everything, test, scaled)
        network = recognition.build(TwoDropouts, data, preset.width, seed)
        return recognition.train_row(network, LOSSES[name], data, recipe, folder)

    errors = sweep(workspace, fit, settings, preset.rates)
    rates = {}
    for row in PUBLISHED:
        tried = product([trial for trial in errors if trial.startswith(row)], preset.rates)
        best, rates[row] = min(tried, key=lambda each: errors[each[0]][each[1]])
        settings[row] = settings[best]
    table, _ = compare(workspace, fit, rates, {"dsn": "cnn"}, preset.seeds)
    for row, columns in table.items():
        name, columns["decay"] = settings[row]
        columns["l2svm"] = int(name.endswith("l2svm"))
    return table
