"""Vector approximate message passing (Rangan, Schniter and Fletcher), unrolled, and the prior that it learns."""

from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.linalg import vector_norm

from haltwise.core.staged import Staged, State
from haltwise.papers.sparse.problems import POWER, Sensing, divide, log_power

LEAST_VARIANCE = 1e-12
MAX_COMPONENTS = 5
MAX_VALUES = 60_000
EM_STEPS = 40
#: Every component costs time at each step, so it must add this many nats per entry.
MIN_GAIN = 0.004
#: Variances stay above what single precision can tell from zero.
LEAST = 1e-11
FIRST_NOISE = 0.1  # As a share of a signal's power.


class Prior(nn.Module):
    means: Tensor

    def __init__(self, log_weights: Tensor, means: Tensor, log_variances: Tensor) -> None:
        """Make a Gaussian mixture from three tensors (components,).

        Training leaves the means alone: a spike moved off zero would spoil clean problems.
        """
        super().__init__()
        self.log_weights = nn.Parameter(log_weights)
        self.log_variances = nn.Parameter(log_variances)
        self.register_buffer("means", means)

    def forward(self, noisy: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """Compute the posterior mean and variance (rows, n) of entries with `noise` of that variance (rows, 1 or n)."""
        means = self.means[:, None, None]
        variances = self.log_variances.exp()[:, None, None]
        precisions = (variances + noise).reciprocal()
        # Given its component, an entry's mean is linear in `noisy`. So is the logarithm of the component's odds against
        # the first, but for a square. The coefficients are per row, which leaves few passes over the entries.
        gains = variances * precisions
        shifts = means * noise * precisions
        constants = self.log_weights[:, None, None] + (precisions.log() - means.square() * precisions) / 2
        square, linear, constant = [part - part[0] for part in (-precisions / 2, means * precisions, constants)]

        # Sums are taken in place where gradients allow it: a fresh array costs as much as the arithmetic.
        mean = (noisy * gains[0]).add_(shifts[0])
        variance = gains[0] * noise
        so_far = None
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
    """Fit a Gaussian mixture to `entries` by expectation maximisation, with as few components as describe them."""
    values = entries.flatten()[:MAX_VALUES].double().cpu()
    large = values[values.abs() > 0.3 * values.square().mean().sqrt()]
    quiet = values.square().quantile(0.25)[None]
    distinct, repeats = values.unique(return_counts=True)  # Most entries of sparse signals are the same zero.
    fits = []
    # Beside the spike, components may differ in place, as for signals of one sign, or in width, as for heavy tails.
    for ordered in (large.sort().values, large[large.abs().argsort()]):
        for count in range(1, min(MAX_COMPONENTS, len(large) + 1)):
            groups = ordered.tensor_split(count)
            means = torch.cat([quiet * 0, torch.stack([group.mean() for group in groups])])
            variances = torch.cat([quiet, torch.stack([group.var(correction=0) for group in groups])])
            fits.append(_maximise(distinct, repeats, means, variances + LEAST_VARIANCE))
    _, parts = max(fits, key=lambda fit: fit[0] - MIN_GAIN * len(fit[1][0]))
    return Prior(*(part.float() for part in parts))


def _maximise(values: Tensor, repeats: Tensor, means: Tensor, variances: Tensor) -> tuple[float, tuple[Tensor, ...]]:
    """Fit a mixture to `values` that occur `repeats` times each. Give its mean log-likelihood and its parameters."""
    log_weights = torch.zeros_like(means)
    for _ in range(EM_STEPS):
        distances = (values - means[:, None]).square() / variances[:, None]
        scores = (log_weights - variances.log() / 2)[:, None] - distances / 2
        shares = scores.softmax(0) * repeats
        counts = shares.sum(1) + 1e-9
        log_weights = (counts / repeats.sum()).log()
        means = shares @ values / counts
        variances = (shares * (values - means[:, None]).square()).sum(1) / counts + LEAST_VARIANCE
    return float((scores.logsumexp(0) * repeats).sum() / repeats.sum()), (log_weights, means, variances.log())


class Beliefs(NamedTuple):
    """VAMP's state, with one row per problem, in the units of `Sensing`. Variances are (rows, 1)."""

    y: Tensor
    scale: Tensor
    #: With more measurements than unknowns, the energy of b that no signal can explain.
    unexplained: Tensor
    noise: Tensor
    #: What the prior tells the measurements, and its variance.
    message: Tensor
    variance: Tensor
    estimate: Tensor
    previous: Tensor
    #: For the policy: the estimate's expected squared error, how the noise moved, and the residual over that expected.
    ratios: Tensor


class Vamp(Staged):
    """Unrolled VAMP, whose every step asks what the measurements add to the last message, and then the prior.

    Learned: the prior and, for each step, the damping and corrections to the variances, which theory gives only for
    endlessly large random matrices.
    """

    features = 6

    def __init__(self, sensing: Sensing, prior: Prior, steps: int) -> None:
        super().__init__(steps)
        self.sensing = sensing
        self.prior = prior
        self.damping = nn.Parameter(torch.full((steps,), 2.5))
        self.noise_gain = nn.Parameter(torch.zeros(steps))
        self.doubt_gain = nn.Parameter(torch.zeros(steps))
        self.heed = nn.Parameter(torch.full((steps,), 0.5))

    @classmethod
    def for_examples(cls, sensing: Sensing, b: Tensor, signals: Tensor, steps: int) -> Self:
        entries = divide(signals * sensing.norms.mean(), sensing.project(b)[1])
        return cls(sensing, learn_prior(entries), steps)

    def start(self, inputs: Tensor) -> State:
        y, scale = self.sensing.project(inputs)
        zeros = y.new_zeros(len(y), self.sensing.right.shape[1])
        ones = torch.ones_like(scale)
        unexplained = 0 * ones
        if inputs.shape[1] > y.shape[1]:
            unexplained = (divide(inputs, scale) - y @ self.sensing.left.T).square().sum(1, keepdim=True)
        noise = FIRST_NOISE * POWER * ones
        return State(Beliefs(y, scale, unexplained, noise, zeros, POWER * ones, zeros, zeros, ones))

    def step(self, t: int, state: State) -> State:
        old: Beliefs = state.rows
        values = self.sensing.values
        right = self.sensing.right
        norms = self.sensing.norms
        m, n = self.sensing.matrix.shape
        rank = len(values)
        residual = old.y.addcmul(old.message @ right.T, values, value=-1) if t else old.y
        from_message = values.square() * old.variance

        # The noise is what the linear step would leave of the residual, per degree of freedom left (MacKay's rule).
        noise = old.noise
        for _ in range(2):
            left = noise / (from_message + noise)
            energy = vector_norm(residual * left, dim=1, keepdim=True).square()
            noise = (energy + old.unexplained) / (_total(left) + (m - rank)) + LEAST
        assumed = noise * self.noise_gain[t].exp()
        inverse = (from_message + assumed).reciprocal_()
        seen = (inverse @ values.square())[:, None] * old.variance
        weighed = residual * inverse
        surprise = (residual * weighed).mean(1, keepdim=True).clamp(0.01, 1e4)
        noisy = torch.addmm(old.message, weighed * values * (n * old.variance / seen), right)
        variance = old.variance * (n - rank + assumed * _total(inverse)) / seen
        variance = variance * (self.doubt_gain[t] + self.heed[t] * surprise.log()).exp() + LEAST

        if len(norms) == 1:
            estimate, spread = self.prior(noisy, variance)
        else:  # The prior is of x, where columns have their own norms.
            lengths = norms / norms.mean()
            estimate, spread = self.prior(noisy / lengths, variance / lengths.square())
            estimate = estimate * lengths
            spread = spread * lengths.square()
        error = spread.mean(1, keepdim=True)
        echo = (error / variance).clamp(1e-4, 0.95)  # How much of `noisy` is in the estimate, and must not go back.
        fresh = self.damping[t].sigmoid()
        gain = fresh / (1 - echo)
        message = (estimate * gain).addcmul_(noisy, -echo * gain).addcmul_(old.message, 1 - fresh)
        damped = old.variance.sqrt().lerp((variance * echo / (1 - echo)).sqrt(), fresh).square()
        ratios = torch.cat([error + LEAST, noise / old.noise, damped / old.variance, surprise], 1)
        return State(Beliefs(old.y, old.scale, old.unexplained, noise, message, damped, estimate, old.estimate, ratios))

    def read(self, t: int, state: State) -> Tensor:
        return self.sensing.signals(state.rows.estimate, state.rows.scale)

    def observe(self, t: int, state: State, output: Tensor) -> Tensor:
        now: Beliefs = state.rows
        logs = torch.cat([now.ratios, now.noise], 1).log()
        return torch.cat([logs, log_power(now.estimate - now.previous) - logs[:, :1]], 1)


def _total(values: Tensor) -> Tensor:
    return values.sum(1, keepdim=True)
