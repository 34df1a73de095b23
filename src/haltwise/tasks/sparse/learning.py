"""Training a solver and its stopping policy. Losses are each signal's error in dB, so clean problems count too."""

import copy
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor
from torch.optim.lr_scheduler import CosineAnnealingLR

from haltwise.core.staged import Staged
from haltwise.core.trace import Trace
from haltwise.stopping.rules import Rule
from haltwise.tasks.sparse.lista import Lista
from haltwise.tasks.sparse.options import Options
from haltwise.tasks.sparse.problems import Sensing, decibels, scored
from haltwise.tasks.sparse.solver import Network
from haltwise.tasks.sparse.vamp import Vamp
from haltwise.training.ladders import learn_to_stop
from haltwise.training.methods import train_exits
from haltwise.training.objectives import DeepSupervision, Objective, Oracle, cost_prior
from haltwise.training.recipe import Recipe

#: Measurements (rows, m) and their signals (rows, n); and a source of that many training rows.
Pairs = tuple[Tensor, Tensor]
Draw = Callable[[int], Pairs]

#: What running every step costs, in units of the tolerance; and the oracle's temperature in dB, in Stages I and II.
PRICE, TRAINING_BETA, POLICY_BETA = 10.0, 0.5, 0.05


def train_solver(name: str, sensing: Sensing, draw: Draw, options: Options, folder: Path | None = None) -> Network:
    """With deep supervision, so that every step gives an answer."""
    network = Vamp.for_examples(sensing, *draw(500), options.steps) if name == "vamp" else Lista(sensing, options.steps)
    return _trained(network, DeepSupervision(alpha=4 / options.steps), draw, options, folder)


def tune_by_oracle(network: Network, draw: Draw, options: Options, folder: Path | None = None) -> Network:
    """Stage I on a copy, under a prior that charges for each step."""
    prior = cost_prior(network.costs, PRICE * options.tolerance, TRAINING_BETA)
    tuned = copy.deepcopy(network, {id(network.sensing): network.sensing}).requires_grad_()
    return _trained(tuned, Oracle(TRAINING_BETA, prior), draw, options, folder and folder / "oracle")


def stop_rules(trace: Trace, options: Options) -> list[Rule]:
    return learn_to_stop(trace, PRICE * options.tolerance, POLICY_BETA, options.batches, options.seed)


def record(model: Staged, pairs: Pairs, loss: Callable[[Tensor, Tensor], Tensor] = scored) -> Trace:
    return Trace.record(model, zip(*(part.split(256) for part in pairs), strict=True), loss)


def gaps(model: Staged, reference: Staged, last: int, pairs: Pairs) -> Trace:
    """The trace of `model` up to exit `last`, with losses counted from those of `reference` at that exit."""
    trace = record(model, pairs)
    return trace.against(trace if model is reference else record(reference, pairs), last)


def _trained(network: Network, objective: Objective, draw: Draw, options: Options, folder: Path | None) -> Network:
    train_exits(
        network, objective, decibels, lambda _: draw(64), _recipe(options, network.sensing.matrix.device), folder=folder
    )
    return network.eval().requires_grad_(False)


def _recipe(options: Options, device: torch.device) -> Recipe:
    return Recipe(
        steps=options.batches,
        lr=options.learning_rate,
        schedule=CosineAnnealingLR,
        clip=1.0,
        seed=options.seed,
        device=device,
        precision="no",
    )
