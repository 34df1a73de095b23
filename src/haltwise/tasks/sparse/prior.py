"""What one entry of a signal looks like: a mixture of Gaussians, of which the narrowest is the spike at zero."""

import torch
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
        log_weights, means, variances = (
            p[:, None, None] for p in (self.log_weights, self.means, self.log_variances.exp())
        )
        total, offsets = variances + noise, noisy - means
        # Without the floor, the chances of distant components would be denormal numbers, on which processors crawl.
        scores = torch.addcmul(log_weights - total.log() / 2, offsets.square(), -0.5 / total)
        chances = (scores - scores.detach().amax(0)).clamp(min=-30).exp()
        chances = chances / chances.sum(0)
        gains = variances / total
        estimates = torch.addcmul(means, gains, offsets)
        mean = (chances * estimates).sum(0)
        return mean, (chances * ((estimates - mean).square() + gains * noise)).sum(0)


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
