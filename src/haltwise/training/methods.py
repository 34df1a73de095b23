"""The papers' training procedures for a staged model, each a few lines around the trainer.

Batches are (inputs, targets). `loss` is per sample. `recipe`, `validate` and `folder` are the trainer's.
"""

from collections.abc import Sequence
from itertools import islice
from pathlib import Path

import torch
from torch import Tensor, nn

from haltwise.core.modules import in_mode
from haltwise.core.processes import Processes
from haltwise.core.staged import Nest, Staged, Subset, unroll
from haltwise.core.trace import Trace, losses_and_features
from haltwise.inference.errors import HaltwiseError
from haltwise.stopping.learned import LearnedPolicy
from haltwise.stopping.stoptime import log_oracle
from haltwise.training import objectives
from haltwise.training.batches import Data
from haltwise.training.losses import Loss, per_exit
from haltwise.training.objectives import Objective, PolicyObjective
from haltwise.training.recipe import Recipe
from haltwise.training.state import Report
from haltwise.training.trainer import Validate, train

__all__ = ["imitate", "prune", "train_exits", "train_jointly", "train_layerwise", "train_policy"]

_NEED_A_POLICY = (objectives.BestExit, objectives.ForwardKL, objectives.ReverseKL, objectives.Joint)
_NEED_NONE = (
    objectives.DeepSupervision,
    objectives.FinalOnly,
    objectives.MeanOverExits,
    objectives.Oracle,
    objectives.RampedWeights,
    objectives.SampledOracle,
)


def train_exits(
    model: Staged,
    objective: Objective,
    loss: Loss,
    data: Data,
    recipe: Recipe,
    *,
    validate: Validate | None = None,
    folder: str | Path | None = None,
) -> list[Report]:
    """Train the model on all its exits: deep supervision, its baselines, or with an oracle objective, Stage I."""
    _refuse(objective, _NEED_A_POLICY, "DeepSupervision or Oracle")

    def batch_loss(batch: Nest, progress: float) -> Tensor:
        inputs, targets = _pair(batch)
        return objective(per_exit(model(inputs), targets, loss), progress)

    return train(model, batch_loss, data, recipe, validate=validate, folder=folder)


def train_layerwise(
    model: Staged, loss: Loss, data: Data, recipe: Recipe, *, folder: str | Path | None = None
) -> list[list[Report]]:
    """Pre-train greedily: run `recipe` for each exit in turn, with all that earlier runs trained held fixed."""
    free = [parameter for parameter in model.parameters() if parameter.requires_grad]
    processes = Processes.join(recipe.device, recipe.local)
    model.to(processes.device)
    processes.broadcast_tensors(model.parameters())  # Or the trainer's own broadcast would look like training.
    histories = []
    try:
        for t in range(model.exits):

            def batch_loss(batch: Nest, progress: float, t: int = t) -> Tensor:
                inputs, targets = _pair(batch)
                *_, reading = islice(unroll(model, inputs), t + 1)
                return per_exit([reading.output], targets, loss).mean()

            # A staged model does not say which weights belong to which stage, but training shows it.
            before = [parameter.detach().clone() for parameter in free]
            phase = None if folder is None else Path(folder) / f"exit-{t}"
            histories.append(train(model, batch_loss, data, recipe, folder=phase))
            for parameter, old in zip(free, before, strict=True):
                if not torch.equal(parameter, old):
                    parameter.requires_grad_(False)
    finally:
        for parameter in free:
            parameter.requires_grad_(True)
    return histories


def prune(
    model: Staged, trace: Trace, beta: float, prior: Tensor | None = None, *, share: float = 0.001
) -> tuple[Subset, Trace]:
    """Keep only the exits of a model and its trace where the oracle stops more than `share` of the time.

    The model's `kept` lists them. The last one kept becomes the forced stop.
    """
    if trace.exits != model.exits:
        raise HaltwiseError(f"Expected a trace of the model's {model.exits} exits, but it has {trace.exits}.")
    usage = log_oracle(trace.losses, beta, prior).exp().mean(0)
    kept = (usage > share).nonzero()[:, 0].tolist()
    if not kept:
        raise HaltwiseError(f"No exit has more than {share} of the oracle's stops: {usage.tolist()}. Lower `share`.")
    return Subset(model, kept), trace.subset(kept)


def imitate(
    policy: LearnedPolicy,
    objective: PolicyObjective,
    trace: Trace,
    recipe: Recipe,
    *,
    validate: Validate | None = None,
    folder: str | Path | None = None,
) -> list[Report]:
    """Run Stage II on a recorded trace. The policy ends in eval mode, on the trace's device, ready to replay."""
    _refuse(objective, _NEED_NONE, "ForwardKL, BestExit or ReverseKL")
    if trace.exits == 1:
        return []

    def batch_loss(batch: Sequence[Tensor], progress: float) -> Tensor:
        return objective(batch[0], policy.log_stop_time(batch[1:]))

    history = train(policy, batch_loss, (trace.losses, *trace.features), recipe, validate=validate, folder=folder)
    policy.eval().to(trace.losses.device)
    return history


def train_policy(
    model: Staged,
    policy: LearnedPolicy,
    objective: PolicyObjective,
    loss: Loss,
    data: Data,
    recipe: Recipe,
    *,
    validate: Validate | None = None,
    folder: str | Path | None = None,
) -> list[Report]:
    """Run Stage II beside the frozen model, for endless data or features too large for a trace."""
    _refuse(objective, _NEED_NONE, "ForwardKL, BestExit or ReverseKL")
    if model.exits == 1:
        return []

    def batch_loss(batch: Nest, progress: float) -> Tensor:
        with torch.no_grad():
            losses, features = _unrolled(model, batch, loss)
        return objective(losses, policy.log_stop_time(features))

    with in_mode(model.to(Processes.join(recipe.device, recipe.local).device), training=False):
        history = train(policy, batch_loss, data, recipe, validate=validate, folder=folder)
    policy.eval()
    return history


def train_jointly(
    model: Staged,
    policy: LearnedPolicy,
    objective: PolicyObjective,
    loss: Loss,
    data: Data,
    recipe: Recipe,
    *,
    detach_features: bool = False,
    validate: Validate | None = None,
    folder: str | Path | None = None,
) -> list[Report]:
    """Train the model and the policy together. With `Joint`, this is Stage III or, from scratch, the AEVB baseline.

    With `detach_features`, no gradient reaches the model through what the policy sees.
    """
    _refuse(objective, _NEED_NONE, "Joint")

    def batch_loss(batch: Nest, progress: float) -> Tensor:
        losses, features = _unrolled(model, batch, loss)
        if detach_features:
            features = [seen.detach() for seen in features]
        return objective(losses, policy.log_stop_time(features))

    both = nn.ModuleDict({"model": model, "policy": policy})
    history = train(both, batch_loss, data, recipe, validate=validate, folder=folder)
    policy.eval()
    return history


def _unrolled(model: Staged, batch: Nest, loss: Loss) -> tuple[Tensor, list[Tensor]]:
    inputs, targets = _pair(batch)
    return losses_and_features(model, inputs, targets, lambda output, _: per_exit([output], targets, loss)[:, 0])


def _pair(batch: Nest) -> tuple[Nest, Nest]:
    if not isinstance(batch, tuple | list) or len(batch) != 2:
        got = f"{len(batch)} parts" if isinstance(batch, tuple | list) else f"a {type(batch).__name__}"
        raise HaltwiseError(f"Expected each batch to be (inputs, targets), but got {got}. Nest the inputs in one part.")
    return batch[0], batch[1]


def _refuse(objective: object, kinds: tuple[type, ...], fitting: str) -> None:
    if isinstance(objective, kinds):
        raise HaltwiseError(f"Expected an objective such as {fitting} here, but got {type(objective).__name__}.")
