"""A policy that asks a network at each exit for the chance of stopping, and a way to fit one by backward induction."""

import math
from collections.abc import Sequence
from typing import Literal, get_args

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from haltwise.core.loop import Policy, flat
from haltwise.core.staged import Nest
from haltwise.core.trace import Trace
from haltwise.inference.errors import HaltwiseError
from haltwise.stopping.stoptime import log_stop_time, widen

RuleName = Literal["threshold", "cumulative", "draw"]
ROWS_AT_ONCE = 16384


class LearnedPolicy(Policy):
    """Stops at exit t, having come that far, with the chance pi_t = sigmoid(scorer(features at exit t)).

    Args:
        scorer: One network for all exits, or a list with one for each early exit. It maps features (rows, ...) to a
            logit (rows,) or (rows, 1).
        rule: "threshold" stops where pi_t reaches `threshold`. "cumulative" stops where the chance of having stopped
            by now, sum_{s<=t} q(s), reaches it. "draw" samples the stop time from q.
        seed: Starts the draws. The n-th row that the policy meets gets the n-th draw, however the rows are batched.
        position: Flatten the features and append (sin t, cos t), which tells a shared scorer where it is.
    """

    def __init__(
        self,
        scorer: nn.Module | Sequence[nn.Module],
        rule: RuleName = "threshold",
        threshold: float = 0.5,
        *,
        seed: int = 0,
        position: bool = False,
    ) -> None:
        super().__init__()
        if rule not in get_args(RuleName):
            raise HaltwiseError(f"Expected a rule among {list(get_args(RuleName))}, but got {rule!r}.")
        if not 0 < threshold < 1:
            raise HaltwiseError(f"Expected a threshold strictly between 0 and 1, but got {threshold}.")
        self.scorer = scorer if isinstance(scorer, nn.Module) else nn.ModuleList(scorer)
        self.rule = rule
        self.threshold = threshold
        self.position = position
        self._draws = np.random.default_rng(seed)

    @classmethod
    def for_trace(cls, trace: Trace, *, shared: bool = False, width: int = 64) -> "LearnedPolicy":
        """Make an untrained policy for the features of `trace`: perceptrons with two hidden layers of `width`."""
        early = [flat(features) for features in trace.features[:-1]]
        if not shared or not early:
            return cls([_perceptron(features, width) for features in early])
        sizes = [features.shape[1] for features in early]
        if len(set(sizes)) > 1:
            raise HaltwiseError(
                f"A shared scorer needs features of one size, but the exits have {sizes}. Use shared=False."
            )
        sample = torch.cat([_with_position(t, features) for t, features in enumerate(early)])
        return cls(_perceptron(sample, width), position=True)

    def using(self, rule: RuleName, threshold: float = 0.5, *, seed: int = 0) -> "LearnedPolicy":
        """Return a policy that shares this one's networks but stops by `rule`, with its draws started afresh."""
        other = LearnedPolicy(self.scorer, rule, threshold, seed=seed, position=self.position)
        other.training = self.training
        return other

    def logit(self, t: int, features: Tensor) -> Tensor:
        """Compute the logit (rows,) of pi_t, the chance of stopping at exit `t`."""
        scorer = self.scorer
        if isinstance(scorer, nn.ModuleList):
            if t >= len(scorer):
                raise HaltwiseError(
                    f"The policy has scorers for {len(scorer)} early exits, but was asked about exit {t}. "
                    "Use it with the model it was made for, pruned in the same way."
                )
            scorer = scorer[t]
        logit: Tensor = scorer(_with_position(t, features) if self.position else features)
        if logit.shape not in ((len(features),), (len(features), 1)):
            raise HaltwiseError(
                f"Expected one logit for each of {len(features)} rows, but the scorer gave {tuple(logit.shape)}. "
                "End it with a layer that has one output."
            )
        return widen(logit).flatten()

    def log_stop_time(self, features: Sequence[Tensor]) -> Tensor:
        """Compute log q (rows, exits), differentiably, from every exit's features. The last exit's are not read."""
        logits = [self.logit(t, seen) for t, seen in enumerate(features[:-1])]
        return log_stop_time(torch.stack(logits, dim=1) if logits else features[0].new_zeros(len(features[0]), 0))

    def forward(self, t: int, features: Tensor, memory: Nest) -> tuple[Tensor, Nest]:
        logit = self.logit(t, features)
        if self.rule == "threshold":
            return logit >= math.log(self.threshold / (1 - self.threshold)), None
        # The memory is how far the log of the chance of going on may still fall. A draw from q is the cumulative rule
        # with a uniform threshold.
        if memory is None and self.rule == "draw":
            memory = -torch.from_numpy(np.log1p(-self._draws.random(len(logit)))).to(logit)
        elif memory is None:
            memory = -math.log1p(-self.threshold)
        slack = memory + F.logsigmoid(-logit)
        return slack <= 0, slack


class Standardise(nn.Module):
    """Flattens each row and scales it to the mean 0 and variance 1 that `sample` (rows, ...) would have."""

    mean: Tensor
    scale: Tensor

    def __init__(self, sample: Tensor) -> None:
        super().__init__()
        if not sample.isfinite().all():
            raise HaltwiseError("Expected finite features, but the trace has NaN or infinity. Drop those samples.")
        spread, mean = torch.std_mean(flat(sample).float(), dim=0, correction=0)
        self.register_buffer("mean", mean)
        self.register_buffer("scale", torch.where(spread > 1e-6 * mean.abs(), spread, 1.0))

    def forward(self, features: Tensor) -> Tensor:
        return (flat(features).to(self.mean.dtype) - self.mean) / self.scale


def _with_position(t: int, features: Tensor) -> Tensor:
    features = widen(flat(features))
    return torch.cat([features, features.new_tensor([math.sin(t), math.cos(t)]).expand(len(features), 2)], dim=1)


def _perceptron(sample: Tensor, width: int) -> nn.Module:
    hidden = (nn.Linear(sample.shape[1], width), nn.ReLU(), nn.Linear(width, width), nn.ReLU())
    return nn.Sequential(Standardise(sample), *hidden, nn.Linear(width, 1)).to(sample.device)


@torch.no_grad()
def backward_induction(
    trace: Trace, price: float = 0.0, *, width: int = 64, ridge: float = 1.0, seed: int = 0
) -> LearnedPolicy:
    """Fit a policy that aims at the least mean of loss + `price` * cost, by the method of Longstaff and Schwartz.

    From the last early exit back to the first, it regresses on the features what a sample pays by going on under the
    later exits' rules, less what it pays by stopping. The policy stops where that estimate is not negative.

    The regression is linear in the features and in `width` random rectified projections of them. `ridge` is the
    penalty on its squared weights, against the summed squared error.
    """
    if len(trace) == 0 or not trace.losses.isfinite().all():
        raise HaltwiseError("Expected a trace with samples and finite losses. Drop the samples with NaN or infinity.")
    if width < 0 or ridge <= 0:
        raise HaltwiseError(f"Expected a width of 0 or more and a positive ridge, but got {width} and {ridge}.")
    generator = torch.Generator().manual_seed(seed)
    payments = trace.losses.float() + price * trace.costs.to(trace.losses.device)
    ahead = payments[:, -1]
    scorers = []
    for t in reversed(range(trace.exits - 1)):
        scorer = _Regression(trace.features[t], width, generator)
        scorer.fit(trace.features[t], ahead - payments[:, t], ridge)
        regret = torch.cat([scorer(rows) for rows in trace.features[t].split(ROWS_AT_ONCE)])
        # Realised payments, not estimates, are carried back, so the regressions' errors do not add up.
        ahead = torch.where(regret >= 0, payments[:, t], ahead)
        scorers.append(scorer)
    return LearnedPolicy(scorers[::-1]).eval()


class _Regression(nn.Module):
    directions: Tensor
    offsets: Tensor
    weights: Tensor

    def __init__(self, sample: Tensor, width: int, generator: torch.Generator) -> None:
        super().__init__()
        size = flat(sample).shape[1]
        self.standardise = Standardise(sample)
        self.register_buffer("directions", torch.randn(size, width, generator=generator) / size**0.5)
        self.register_buffer("offsets", torch.randn(width, generator=generator))
        self.register_buffer("weights", torch.zeros(1 + size + width))
        self.to(sample.device)

    def basis(self, features: Tensor) -> Tensor:
        x = self.standardise(features)
        return torch.cat([x.new_ones(len(x), 1), x, torch.addmm(self.offsets, x, self.directions).relu()], dim=1)

    def fit(self, features: Tensor, targets: Tensor, ridge: float) -> None:
        gram = ridge * torch.eye(len(self.weights), dtype=torch.float64, device=targets.device)
        gram[0, 0] = 0  # The intercept is not penalised.
        moments = gram.new_zeros(len(gram))
        for rows, values in zip(features.split(ROWS_AT_ONCE), targets.split(ROWS_AT_ONCE), strict=True):
            basis = self.basis(rows).double()
            gram += basis.T @ basis
            moments += basis.T @ values.double()
        self.weights.copy_(torch.linalg.solve(gram, moments))

    def forward(self, features: Tensor) -> Tensor:
        return self.basis(features) @ self.weights
