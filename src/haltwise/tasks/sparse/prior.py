"""What one entry of a signal looks like: a mixture of Gaussians, of which the narrowest is the spike at zero."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

LEAST_VARIANCE = 1e-12
MAX_COMPONENTS, MAX_VALUES, EM_STEPS = 5, 60_000, 40
#: Every component costs time at each step, so it must add this many nats per entry.
WORTH = 0.004


class Prior(nn.Module):
    means: Tensor

    def __init__(self, log_weights: Tensor, means: Tensor, log_variances: Tensor) -> None:
        """Each is (components,). Training leaves the means alone: a spike moved off zero would spoil clean problems."""
        super().__init__()
        self.log_weights, self.log_variances = nn.Parameter(log_weights), nn.Parameter(log_variances)
        self.register_buffer("means", means)

    def forward(self, noisy: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """The posterior mean and variance (rows, n) of entries seen through `noise`, a variance (rows, 1 or n)."""
        means, variances = self.means[:, None, None], self.log_variances.exp()[:, None, None]
        precisions = (variances + noise).reciprocal()
        # Given its component, an entry's mean is linear in `noisy`. So is the logarithm of the component's odds against
        # the first, but for a square. The coefficients are per row, which leaves few passes over the entries.
        gains, shifts = variances * precisions, means * noise * precisions
        constants = self.log_weights[:, None, None] + (precisions.log() - means.square() * precisions) / 2
        square, linear, constant = (part - part[0] for part in (-precisions / 2, means * precisions, constants))

        # Sums are taken in place where gradients allow it: a fresh array costs as much as the arithmetic.
        mean, variance, so_far = (noisy * gains[0]).add_(shifts[0]), gains[0] * noise, None
        for k in range(1, len(means)):  # Each component is mixed into those before it.
            odds = ((noisy * square[k]).add_(linear[k]) * noisy).add_(constant[k])
            # Without the floor, small chances would be denormal numbers, on which processors crawl.
            chance = (odds if so_far is None else odds - so_far).clamp(-30, 30).sigmoid_()
            apart = (noisy * gains[k]).add_(shifts[k]).sub_(mean)
            moved = chance * apart
            mean = mean.add_(moved)
            variance = (chance * (gains[k] * noise - variance)).add_(variance).addcmul_(moved, apart - moved)
            if k < len(means) - 1:
                so_far = F.softplus(odds) if so_far is None else so_far.logaddexp(odds)
        return mean, variance


def learn_prior(entries: Tensor) -> Prior:
    """By expectation maximisation on `entries`, of any shape, with as few components as describe them."""
    values = entries.flatten()[:MAX_VALUES].double().cpu()
    large = values[values.abs() > 0.3 * values.square().mean().sqrt()]
    quiet = values.square().quantile(0.25)[None]
    fits = []
    # Beside the spike, components may differ in place, as for signals of one sign, or in width, as for heavy tails.
    for ordered in (large.sort().values, large[large.abs().argsort()]):
        for count in range(1, min(MAX_COMPONENTS, len(large) + 1)):
            groups = ordered.tensor_split(count)
            means = torch.cat([quiet * 0, torch.stack([group.mean() for group in groups])])
            variances = torch.cat([quiet, torch.stack([group.var(correction=0) for group in groups])])
            fits.append(_maximise(values, means, variances + LEAST_VARIANCE))
    _, parts = max(fits, key=lambda fit: fit[0] - WORTH * len(fit[1][0]))
    return Prior(*(part.float() for part in parts))


def _maximise(values: Tensor, means: Tensor, variances: Tensor) -> tuple[float, tuple[Tensor, ...]]:
    """The mean log-likelihood, and the arguments of a `Prior`."""
    log_weights = torch.zeros_like(means)
    for _ in range(EM_STEPS):
        scores = log_weights - (variances.log() + (values[:, None] - means).square() / variances) / 2
        shares = scores.softmax(1)
        counts = shares.sum(0) + 1e-9
        log_weights, means = (counts / len(values)).log(), values @ shares / counts
        variances = (shares * (values[:, None] - means).square()).sum(0) / counts + LEAST_VARIANCE
    return float(scores.logsumexp(1).mean()), (log_weights, means, variances.log())
