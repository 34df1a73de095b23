"""Stop rules with nothing to learn. All but `Fixed` read class scores (rows, classes) as logits."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from scipy.optimize import minimize_scalar
from torch import Tensor

from haltwise.core.loop import Policy
from haltwise.core.staged import Nest
from haltwise.core.trace import Trace

PerExit = float | Sequence[float]
#: The least and the greatest temperature that is fitted.
TEMPERATURES = (0.2, 7.5)


@dataclass(frozen=True)
class Rule:
    """Names the exits of a model to keep, and the policy that chooses among those."""

    kept: tuple[int, ...]
    policy: Policy
    #: Whether it is the whole reference, only in a faster runtime or precision.
    is_static: bool = False

    def replay(self, trace: Trace) -> tuple[Tensor, Tensor]:
        """Find each sample's exit in a trace, counting the kept ones, and its loss there."""
        subset = trace.subset(self.kept)
        exits = subset.replay(self.policy)
        return exits, subset.loss_at(exits)


def _plain(value: PerExit) -> PerExit:
    """Turn a tensor of one number per exit into a list, or it would be taken for one number per row."""
    return value.tolist() if hasattr(value, "tolist") else value


def _at(value: PerExit, t: int) -> float:
    return value[t] if isinstance(value, Sequence) else value


def tempered(logits: Tensor, temperature: PerExit, t: int) -> Tensor:
    """Divide the logits of exit `t` by its temperature."""
    return logits if _at(temperature, t) == 1 else logits / _at(temperature, t)


class Fixed(Policy):
    """Stops every row at `exit`. With no exit, it never stops early."""

    def __init__(self, exit: int | None = None) -> None:
        super().__init__()
        self.exit = exit

    def forward(self, t: int, features: Tensor, memory: Nest) -> tuple[Tensor, Nest]:
        return torch.full(features.shape[:1], t == self.exit, device=features.device), None


class Confidence(Policy):
    """Stops when the top probability reaches `threshold`. It and `temperature` are one number, or one per exit."""

    def __init__(self, threshold: PerExit, temperature: PerExit = 1.0) -> None:
        super().__init__()
        self.threshold = _plain(threshold)
        self.temperature = _plain(temperature)

    def forward(self, t: int, features: Tensor, memory: Nest) -> tuple[Tensor, Nest]:
        return top_probability(tempered(features, self.temperature, t)) >= _at(self.threshold, t), None


class Entropy(Policy):
    """Stops when the entropy, as a share of its maximum, falls to `threshold`.

    It and `temperature` are one number, or one per exit.
    """

    def __init__(self, threshold: PerExit, temperature: PerExit = 1.0) -> None:
        super().__init__()
        self.threshold = _plain(threshold)
        self.temperature = _plain(temperature)

    def forward(self, t: int, features: Tensor, memory: Nest) -> tuple[Tensor, Nest]:
        return normalised_entropy(tempered(features, self.temperature, t)) <= _at(self.threshold, t), None


class Patience(Policy):
    """Stops when `patience` exits in a row have given the same class."""

    def __init__(self, patience: int) -> None:
        super().__init__()
        self.patience = patience

    def forward(self, t: int, features: Tensor, memory: Nest) -> tuple[Tensor, Nest]:
        answer = features.argmax(1)
        if memory is None:
            streak = torch.ones_like(answer)
        else:
            previous, streak = memory
            streak = streak * (answer == previous) + 1
        return streak >= self.patience, (answer, streak)


def top_probability(logits: Tensor) -> Tensor:
    return logits.softmax(1, dtype=torch.float32).amax(1)


def normalised_entropy(logits: Tensor) -> Tensor:
    log_probabilities = logits.log_softmax(1, dtype=torch.float32)
    return (log_probabilities.exp() * log_probabilities).sum(1) / -math.log(logits.shape[1])


def fit_temperature(logits: Tensor, targets: Tensor) -> float:
    """Find the divisor of held-out `logits` (samples, classes) that makes `targets` (samples,) most likely."""
    return best_factor(lambda each: float(F.cross_entropy(logits / each, targets)), *TEMPERATURES)


def best_factor(loss: Callable[[float], float], least: float, most: float) -> float:
    """Find the factor on logits, within about a hundredth, at which `loss` is lowest."""
    bounds = (math.log(least), math.log(most))
    best = minimize_scalar(lambda log: loss(math.exp(log)), bounds=bounds, method="bounded", options={"xatol": 0.01})
    return math.exp(best.x)
