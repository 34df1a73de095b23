"""Optimal stopping by backward induction, with a regression for the value of going on (Longstaff and Schwartz)."""

import torch
from torch import Tensor, nn

from haltwise.core.trace import Trace
from haltwise.inference.errors import HaltwiseError
from haltwise.stopping.learned import LearnedPolicy, Standardise, flat

ROWS_AT_ONCE = 16384


@torch.no_grad()
def backward_induction(
    trace: Trace, price: float = 0.0, *, width: int = 64, ridge: float = 1.0, seed: int = 0
) -> LearnedPolicy:
    """A policy that aims at the least mean of loss + `price` * cost.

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
    ahead, scorers = payments[:, -1], []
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
        self.standardise, size = Standardise(sample), flat(sample).shape[1]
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
