"""Which optimiser, rate and weight decay train a deeply-supervised Network-in-Network best.

They are chosen on CIFAR-10's validation images at half the side, which is cheap, and tested on both CIFAR sets at the
full side. The network learns from a part of the training images, so that even a short run sees each many times.
"""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from torch.optim import Optimizer

from haltwise.models.networks import NetworkInNetwork
from haltwise.papers.experiments import recognition
from haltwise.papers.experiments.dsn_nin import COMPANIONS, cifar_sets, whitening
from haltwise.papers.experiments.recognition import Data, Method, compare, rate_columns, widened_sweep
from haltwise.papers.experiments.workspace import Json, Table, Workspace
from haltwise.training.muon import muon_and_adam, triangle
from haltwise.training.recipe import Recipe


class Preset(NamedTuple):
    width: float
    steps: int
    #: The images to train on, and those to validate on.
    training: int
    validation: int
    seeds: int = 3


PRESETS = {
    "smoke": Preset(0.03, 1, 100, 10, 1),
    "cpu": Preset(0.25, 620, 8000, 5000),
    "gpu": Preset(1.0, 3000, 20_000, 5000),
    "paper": Preset(1.0, 20_000, 20_000, 5000),
}


class Candidate(NamedTuple):
    """An optimiser with its clip, the first rates to try, and the weight decays."""

    optimizer: Callable[..., Optimizer | Sequence[Optimizer]]
    clip: float
    rates: tuple[float, ...]
    decays: tuple[float, ...]


CANDIDATES = {
    "sgd": Candidate(recognition.sgd, 5.0, (0.1, 0.2), (1.25e-4, 5e-4, 2e-3)),
    "muon": Candidate(muon_and_adam, 1.0, (0.025, 0.05), (0.05, 0.2, 0.8)),
}


class Choice(NamedTuple):
    candidate: str
    decay: float
    rate: float


def run(workspace: Workspace) -> Table:
    preset = PRESETS[workspace.preset]
    table: Table = {}
    choices = {}
    for classes in (10, 100):
        everything, test, is_jpeg = cifar_sets(workspace, classes)
        rest, training = everything.hold_out(preset.training // classes)
        training = training.to(workspace.device)
        if classes == 10:
            _, validation = rest.hold_out(preset.validation // classes)
            halved = Data(training, validation.to(workspace.device), whitening(training, shrink=2))
            for name in CANDIDATES:
                choices[name], trials = _chosen(workspace, name, halved)
                table |= trials
        data = Data(training, test.to(workspace.device), whitening(training))
        rows = _compared(workspace, f"cifar{classes}", choices, data)
        table |= {name: row | {"jpeg_copy": float(is_jpeg)} for name, row in rows.items()}
    return table


def _chosen(workspace: Workspace, name: str, data: Data) -> tuple[Choice, Table]:
    """Choose the decay and the rate of one candidate, and return them with the validation errors of all trials."""
    decays = {f"{name}-{decay}": decay for decay in CANDIDATES[name].decays}

    def fit(row: str, _: bool, rate: float, seed: int, folder: Path) -> Json:
        return _trained(workspace, Choice(name, decays[row], rate), data, seed, folder)

    errors = widened_sweep(workspace, fit, decays, CANDIDATES[name].rates)
    _, decay, rate = min((errors[row][rate], decays[row], rate) for row in errors for rate in errors[row])
    return Choice(name, decay, rate), {row: rate_columns(errors[row]) for row in errors}


def _compared(workspace: Workspace, title: str, choices: dict[str, Choice], data: Data) -> Table:
    """Test every choice on the same seeds. Muon gets its gain over SGD."""
    rows = {f"{title}-{name}": choice for name, choice in choices.items()}

    def fit(row: str, _: bool, rate: float, seed: int, folder: Path) -> Json:
        return _trained(workspace, rows[row], data, seed, folder)

    rates = {row: choice.rate for row, choice in rows.items()}
    controls = {f"{title}-muon": f"{title}-sgd"}
    table, _ = compare(workspace, fit, rates, controls, PRESETS[workspace.preset].seeds)
    return {row: columns | {"decay": rows[row].decay} for row, columns in table.items()}


def _trained(workspace: Workspace, choice: Choice, data: Data, seed: int, folder: Path) -> Json:
    preset = PRESETS[workspace.preset]
    candidate = CANDIDATES[choice.candidate]
    recipe = Recipe(
        steps=preset.steps,
        batch_size=128,
        lr=choice.rate,
        optimizer=partial(candidate.optimizer, decay=choice.decay),
        schedule=triangle,
        clip=candidate.clip,
        seed=seed,
        precision=workspace.precision,
        captured=True,
    )
    network = recognition.build(NetworkInNetwork, data, preset.width, seed)
    return recognition.train_row(network, Method(companions=COMPANIONS), data, recipe, folder)
