"""Training a solver and its stopping policy. Losses are each signal's error in dB, so clean problems count too."""

import copy
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor
from torch.optim.lr_scheduler import CosineAnnealingLR

from haltwise.core.staged import Staged
from haltwise.core.trace import Trace
from haltwise.stopping.learned import LearnedPolicy
from haltwise.stopping.ranking import Rule
from haltwise.tasks.sparse.lista import Lista
from haltwise.tasks.sparse.options import Options
from haltwise.tasks.sparse.problems import decibels, scored
from haltwise.tasks.sparse.sensing import Sensing
from haltwise.tasks.sparse.solver import Network
from haltwise.tasks.sparse.vamp import Vamp
from haltwise.training.methods import imitate, train_exits
from haltwise.training.objectives import DeepSupervision, Objective, Oracle, ReverseKL, cost_prior, log_oracle
from haltwise.training.recipe import Recipe

#: Measurements (rows, m) and their signals (rows, n); and a source of that many training rows.
Pairs = tuple[Tensor, Tensor]
Draw = Callable[[int], Pairs]

#: What running every step costs, in units of the tolerance; and the oracle's temperature in dB, in Stages I and II.
PRICE, TRAINING_BETA, POLICY_BETA = 10.0, 0.5, 0.05
#: From the safest to the boldest.
THRESHOLDS = torch.linspace(6, -5, 34).sigmoid().tolist()
#: An exit at which the oracle stops less often than this is not worth asking the policy at.
RARE = 0.01


def train_solver(name: str, sensing: Sensing, draw: Draw, options: Options) -> Network:
    """With deep supervision, so that every step gives an answer."""
    network = Vamp.for_examples(sensing, *draw(500), options.steps) if name == "vamp" else Lista(sensing, options.steps)
    return _trained(network, DeepSupervision(alpha=4 / options.steps), draw, options)


def tune_by_oracle(network: Network, draw: Draw, options: Options) -> Network:
    """Stage I on a copy, under a prior that charges for each step."""
    prior = cost_prior(network.costs, PRICE * options.tolerance, TRAINING_BETA)
    tuned = copy.deepcopy(network, {id(network.sensing): network.sensing}).requires_grad_()
    return _trained(tuned, Oracle(TRAINING_BETA, prior), draw, options)


def learn_to_stop(trace: Trace, options: Options, device: torch.device) -> list[Rule]:
    """Stage II under a prior that charges for each step: one policy at each of the `THRESHOLDS`, or none."""
    price = PRICE * options.tolerance
    stops = log_oracle(trace.losses, POLICY_BETA, cost_prior(trace.costs, price, POLICY_BETA)).exp().mean(0)
    kept = (*(t for t in range(trace.exits - 1) if stops[t] > RARE), trace.exits - 1)
    if len(kept) == 1:
        return []
    trace = replace(trace, features=[seen.nan_to_num(0, 0, 0) for seen in trace.features]).subset(kept)
    policy, objective = (
        LearnedPolicy.for_trace(trace),
        ReverseKL(POLICY_BETA, cost_prior(trace.costs, price, POLICY_BETA)),
    )
    imitate(policy, objective, trace, replace(_recipe(options, device), batch_size=256, lr=3e-3))
    policy.requires_grad_(False)
    return [Rule(kept, policy.using("cumulative", threshold)) for threshold in THRESHOLDS]


def record(model: Staged, pairs: Pairs, loss: Callable[[Tensor, Tensor], Tensor] = scored) -> Trace:
    return Trace.record(model, zip(*(part.split(256) for part in pairs), strict=True), loss)


def gaps(model: Staged, reference: Staged, last: int, pairs: Pairs) -> Trace:
    """The trace of `model` up to exit `last`, with losses counted from those of `reference` at that exit."""
    trace = record(model, pairs).subset(range(last + 1))
    baseline = (trace if model is reference else record(reference, pairs)).losses[:, last, None]
    return Trace(trace.losses - baseline, trace.features, trace.costs / trace.costs[-1])


def _trained(network: Network, objective: Objective, draw: Draw, options: Options) -> Network:
    train_exits(network, objective, decibels, lambda _: draw(64), _recipe(options, network.sensing.matrix.device))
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
