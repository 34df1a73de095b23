"""Objectives turn losses l (samples, exits) into one number, a mean over the samples.

Those that train a model are called as `objective(losses, progress)`, where `progress` runs from 0 to 1 over training
and may be left out. Those that involve a policy are called as `objective(losses, log_q)`, where `log_q`
(samples, exits) is the logarithm of the policy's stop-time distribution q.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor

from haltwise.inference.errors import HaltwiseError
from haltwise.stopping.stoptime import (
    check_beta,
    check_losses,
    check_stop_time,
    cost_prior,
    geometric_prior,
    joint_loss,
    log_oracle,
    log_stop_time,
    oracle_loss,
    widen,
)

__all__ = [
    "BestExit",
    "DeepSupervision",
    "FinalOnly",
    "ForwardKL",
    "Joint",
    "MeanOverExits",
    "Oracle",
    "RampedWeights",
    "ReverseKL",
    "SampledOracle",
    "cost_prior",
    "geometric_prior",
    "linear_decay",
    "log_oracle",
    "log_stop_time",
]

Objective = Callable[[Tensor, float], Tensor]
PolicyObjective = Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class FinalOnly:
    """Ordinary training: the last exit's loss."""

    def __call__(self, losses: Tensor, progress: float = 0.0) -> Tensor:
        return check_losses(losses)[:, -1].mean()


@dataclass(frozen=True)
class MeanOverExits:
    """Every exit counts the same: sum_t l_t / T."""

    def __call__(self, losses: Tensor, progress: float = 0.0) -> Tensor:
        return check_losses(losses).mean()


def linear_decay(progress: float) -> float:
    """Give the factor on the first alpha that the paper on deeply-supervised nets uses, 0.1 (1 - progress)."""
    return 0.1 * (1 - progress)


@dataclass(frozen=True, eq=False)
class DeepSupervision:
    """Deeply-supervised nets (Lee, Xie, Gallagher, Zhang and Tu, 2015).

        F = P_T + schedule(progress) sum_{m<T} alpha_m max(0, P_m - gamma),    P_m = l_m + margin ||w_m||^2

    `alpha` is one weight for all companions, or one each. The gate `gamma` acts on each sample: at or below it, a
    companion gives that sample no gradient. `classifiers` holds the weight matrix w of every exit, the last included.
    """

    alpha: float | Sequence[float] = 1.0
    gamma: float | None = None
    schedule: Callable[[float], float] | None = None
    margin: float = 0.0
    classifiers: Sequence[Tensor] = ()

    def __call__(self, losses: Tensor, progress: float = 0.0) -> Tensor:
        terms = check_losses(losses)
        if self.margin:
            _check_count(len(self.classifiers), terms.shape[1], "classifiers for the margin term, one per exit")
            terms = terms + self.margin * torch.stack([widen(weight).square().sum() for weight in self.classifiers])
        gated = terms[:, :-1] if self.gamma is None else (terms[:, :-1] - self.gamma).relu()
        companions = gated.mean(0)
        if isinstance(self.alpha, int | float):
            weighted = self.alpha * companions
        else:
            _check_count(len(self.alpha), len(companions), "values of alpha, one per early exit")
            weighted = torch.stack([a * each for a, each in zip(self.alpha, companions, strict=True)] or [companions])
        return terms[:, -1].mean() + (self.schedule(progress) if self.schedule else 1.0) * weighted.sum()


@dataclass(frozen=True)
class RampedWeights:
    """Shallow-Deep Networks (Kaya, Hong and Dumitras, 2019): l_T + sum_{m<T} min(c_m, 0.01 + c_m progress) l_m.

    `costs` c has every exit's share of the whole model's cost, like `Staged.costs`.
    """

    costs: Sequence[float]

    def __call__(self, losses: Tensor, progress: float = 0.0) -> Tensor:
        _check_count(len(self.costs), check_losses(losses).shape[1], "costs, one per exit")
        # In a captured step `progress` is a tensor, whose value `min` would have to read.
        least = cast(Callable[[float, float], float], torch.clamp_max if isinstance(progress, Tensor) else min)
        return DeepSupervision([least(0.01 + cost * progress, cost) for cost in self.costs[:-1]])(losses)


@dataclass(frozen=True, eq=False)
class _Tempered:
    """The oracle's settings: q*(t) is proportional to p(t) exp(-l_t / beta), and `prior` is log p (exits,)."""

    beta: float = 1.0
    prior: Tensor | None = None

    def __post_init__(self) -> None:
        check_beta(self.beta)
        if self.prior is not None and not (self.prior.isfinite().all() and abs(self.prior.logsumexp(-1)).max() < 1e-3):
            raise HaltwiseError(
                f"Expected a prior of finite log-probabilities, but got {self.prior.tolist()}. "
                "Pass the logarithm of positive numbers that sum to 1, and prune exits that must never be taken."
            )

    def _log_oracle(self, losses: Tensor) -> Tensor:
        return log_oracle(check_losses(losses).detach(), self.beta, self.prior)


@dataclass(frozen=True, eq=False)
class Oracle(_Tempered):
    """Stage I, exact: -beta log sum_t p(t) exp(-l_t / beta), whose gradient is sum_t q*(t) grad l_t.

    With `entropy=False` it is sum_t q*(t) l_t, differentiated through q*, as in the authors' code for images.
    That form pushes an exit to get worse when its loss is more than beta above the oracle's mean.
    """

    entropy: bool = True

    def __call__(self, losses: Tensor, progress: float = 0.0) -> Tensor:
        if self.entropy:
            return oracle_loss(losses, self.beta, self.prior).mean()
        return (log_oracle(losses, self.beta, self.prior).exp() * losses).sum(1).mean()


class SampledOracle(_Tempered):
    """Stage I, sampled: each sample's loss at one exit drawn from q*. In expectation it has `Oracle`'s gradient."""

    def draw(self, losses: Tensor) -> Tensor:
        """Draw an exit (samples,) for each sample. To save memory, do so without gradients and recompute that exit."""
        log_q = self._log_oracle(losses)
        # Unlike multinomial, the Gumbel-max trick lets a NaN through to the trainer, which can say what went wrong.
        return (log_q - torch.empty_like(log_q).exponential_().log()).argmax(1)

    def __call__(self, losses: Tensor, progress: float = 0.0) -> Tensor:
        return check_losses(losses).gather(1, self.draw(losses)[:, None]).mean()


class ForwardKL(_Tempered):
    """Stage II by imitation: -sum_t q*(t) log q(t), which is KL(q* || q) plus a constant. Trains only the policy."""

    def __call__(self, losses: Tensor, log_q: Tensor) -> Tensor:
        target = self._log_oracle(losses).exp()
        check_stop_time(log_q, losses)
        return -(target * log_q).sum(1).mean()


class BestExit(_Tempered):
    """Stage II with the MAP target: -log q(argmax_t q*(t)). Trains only the policy."""

    def __call__(self, losses: Tensor, log_q: Tensor) -> Tensor:
        best = self._log_oracle(losses).argmax(1, keepdim=True)
        check_stop_time(log_q, losses)
        return -log_q.gather(1, best).mean()


class ReverseKL(_Tempered):
    """Stage II as maximum-entropy RL with the reward -l_t / beta: KL(q || q*). Trains only the policy."""

    def __call__(self, losses: Tensor, log_q: Tensor) -> Tensor:
        target = self._log_oracle(losses)
        check_stop_time(log_q, losses)
        return (log_q.exp() * (log_q - target)).sum(1).mean()


class Joint(_Tempered):
    """sum_t q(t) l_t + beta KL(q || p), or - beta H(q) without a prior. Trains the model and the policy together.

    After Stages I and II this is Stage III. From scratch it is the AEVB baseline.
    """

    def __call__(self, losses: Tensor, log_q: Tensor) -> Tensor:
        return joint_loss(losses, log_q, self.beta, self.prior).mean()


def _check_count(got: int, expected: int, what: str) -> None:
    if got != expected:
        raise HaltwiseError(f"Expected {expected} {what}, but got {got}.")
