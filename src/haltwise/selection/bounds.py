"""Testing that a mean loss is within a tolerance, with a finite-sample guarantee.

Losses of 0 or 1, and of -1, 0 or 1, get exact tests. Continuous ones get the betting test of Waudby-Smith and Ramdas.
"""

import math
from bisect import bisect_left
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import bdtr, bdtrc, betaincinv

from haltwise.inference.errors import HaltwiseError, warn
from haltwise.inference.metrics import CertifiedLoss

Losses = NDArray[np.float64]

#: The share of its wealth that a bet may lose.
MAX_STAKE = 0.9
#: The most samples that advice ever asks for.
MAX_SAMPLES = 1_000_000
#: The rate of -1 is sought at this many points of an interval, which may miss it with this share of the test's level.
GAIN_RATES = 32
INTERVAL_SHARE = 0.01
#: The z-score of that test's rough bound. Any number is valid, and this one is the normal quantile for 90%.
Z = 1.3


@dataclass(frozen=True)
class RiskLimit:
    """Says how much mean `loss` may be spent, overall or `per_class`, and with what confidence."""

    loss: CertifiedLoss
    tolerance: float
    confidence: float = 0.9
    per_class: bool = False
    #: The probabilities at which decisions count in the loss. The output sees to that, and the certificate names them.
    thresholds: tuple[float, ...] = ()

    def __post_init__(self) -> None:
        if not 0 < self.tolerance < self.loss.cap:
            raise HaltwiseError(
                f"Expected a tolerance above 0 and below {self.loss.cap:g}, but got {self.tolerance:g}. "
                f"{self.loss.hint}"
            )
        if not 0 < self.confidence < 1:
            raise HaltwiseError(f"Expected a confidence above 0 and below 1, such as 0.9, but got {self.confidence:g}.")

    def shuffled(self, losses: ArrayLike, seed: int) -> Losses:
        """Cap, check and shuffle the losses.

        The betting test is fooled by sorted data, and files are often sorted by class.
        """
        values = np.asarray(losses, dtype=np.float64).clip(max=self.loss.cap)
        expected = "finite"
        valid = np.isfinite(values)
        if self.loss.binary or self.loss.ternary:
            allowed = (0, 1) if self.loss.binary else (-1, 0, 1)
            expected = " or ".join(map(str, allowed))
            valid = np.isin(values, allowed)
        if not valid.all():
            raise HaltwiseError(f"Expected losses that are {expected}, but got {values.min()} to {values.max()}.")
        return np.random.default_rng(seed).permutation(values)

    def passes(self, losses: Losses) -> bool:
        """Test whether these `shuffled` losses prove the tolerance."""
        delta = 1 - self.confidence
        if self.loss.binary:
            return binomial_p_value(round(losses.sum()), len(losses), self.tolerance) <= delta
        if self.loss.ternary:
            worse, better = int((losses > 0).sum()), int((losses < 0).sum())
            return trinomial_p_value(worse, better, len(losses), self.tolerance, INTERVAL_SHARE * delta) <= delta
        return betting_p_value(losses, self.tolerance, delta, self.loss.cap) <= delta

    def least_tolerance(self, losses: Losses) -> float | None:
        """Find the least tolerance that these losses prove, to three digits: an upper confidence bound on their mean.

        A test passes the more easily the wider its tolerance is.
        """
        levels = [self.loss.cap * digits / 10**power for power in range(6, 2, -1) for digits in range(100, 1000)]
        first = bisect_left(levels, True, key=lambda level: replace(self, tolerance=level).passes(losses))
        return levels[first] if first < len(levels) else None

    @property
    def fewest_samples(self) -> int:
        """The fewest calibration samples on which a rule that loses nothing can pass."""
        plenty = 20 - 20 * math.log(1 - self.confidence) * self.loss.cap / self.tolerance
        sizes = range(math.ceil(min(plenty, MAX_SAMPLES)))
        return bisect_left(sizes, True, lo=1, key=lambda samples: self.passes(np.zeros(samples)))

    def too_few(self, samples: int) -> str:
        return (
            f"{samples} calibration samples cannot certify a tolerance of {self.tolerance:g}: that takes at least "
            f"{self.fewest_samples:,} (a third of the data, unless --calibration gives them)."
        )

    def warn_if_too_few(self, samples: int) -> None:
        if samples < self.fewest_samples:
            warn(self.too_few(samples))

    def check_enough(self, samples: int) -> None:
        if samples < self.fewest_samples:
            raise HaltwiseError(
                f"Expected at least {self.fewest_samples:,} new samples, without which no rule can pass a tolerance of "
                f"{self.tolerance:g}, but got {samples:,}. Pass more, or widen it."
            )

    def advice(self, losses: Losses, units: str = "samples") -> str:
        """Say what it would take for the safest rule, which failed with these `losses`, to pass."""
        remedies = []
        if samples := self._enough_samples(losses):
            remedies.append(f"about {samples:,} calibration {units}")
        if tolerance := self.least_tolerance(losses):
            remedies.append(f"a tolerance of {tolerance:g}")
        remedy = " or ".join(remedies) or f"at least {self.fewest_samples:,} calibration {units} and better exits"
        return (
            f"The safest rule lost {self.loss.format(losses.mean())} on {len(losses):,} {units}, which does not prove "
            f"a tolerance of {self.loss.format_tolerance(self.tolerance)}. It would take {remedy}."
        )

    def _enough_samples(self, losses: Losses) -> int | None:
        """Estimate the number of samples at which most calibration sets like this one would pass."""
        if losses.mean() >= self.tolerance:
            return None
        chance = np.random.default_rng(0)
        for size in np.geomspace(1.5 * len(losses), MAX_SAMPLES, 40):
            samples = int(float(f"{size:.2g}"))
            failures = (draw for draw in range(10) if not self.passes(chance.choice(losses, samples)))
            if len(list(islice(failures, 2))) < 2:
                return samples
        return None


def binomial_p_value(count: int, samples: int, tolerance: float) -> float:
    """Compute the p-value against "the rate is above `tolerance`", having seen `count` losses of 1."""
    return float(bdtr(count, samples, tolerance))


def trinomial_p_value(worse: int, better: int, samples: int, tolerance: float, miss: float) -> float:
    """Compute the p-value against "the mean is above `tolerance`", having seen so many losses of 1 and of -1.

    It is the chance of a result at least as good if the mean is the tolerance. That depends on the rate of -1, so the
    greatest over a confidence interval is taken, plus the chance to `miss` that rate (Berger and Boos, 1994).
    """
    if not samples:
        return 1.0
    low = betaincinv(better, samples - better + 1, miss / 2) if better else 0
    high = betaincinv(better + 1, samples - better, 1 - miss / 2) if better < samples else 1
    rates = np.linspace(low, high, GAIN_RATES).clip(max=(1 - tolerance) / 2)[:, None]

    # Counts of -1 beyond these are all but impossible, and are taken for good results.
    reach = 6 * math.sqrt(samples * rates.max()) + 6
    first = max(math.floor(samples * rates.min() - reach), 0)
    last = min(math.ceil(samples * rates.max() + reach), samples)
    counts = np.arange(first, last + 1)
    chances = np.diff(bdtr(counts, samples, rates), prepend=bdtr(first - 1, samples, rates) if first else 0)

    # Results are ordered by a rough upper bound on their net loss. It ignores the tolerance, so widening never hurts.
    standard_error = Z / 2 + math.sqrt(Z**2 / 4 + worse + better)
    bound = worse - better + Z * standard_error
    variances = (bound + 2 * counts).clip(min=0)
    most_worse = np.floor(bound + counts - Z * np.sqrt(variances) + 1e-6).astype(int)
    others = samples - counts
    exceeds = bdtrc(most_worse.clip(-1, others), others, ((rates + tolerance) / (1 - rates)).clip(max=1))
    return miss + 1 - float((chances * exceeds).sum(1).min())


def betting_p_value(losses: Losses, tolerance: float, delta: float, bound: float = 1.0) -> float:
    """Compute the p-value against "the mean is above `tolerance`", for shuffled `losses` of at most `bound`."""
    counts = np.arange(2, len(losses) + 2)
    prior = bound**2 / 4
    variances = (prior + np.cumsum((losses - np.cumsum(losses) / counts) ** 2)) / counts
    known = np.concatenate([[prior], variances[:-1]])  # A bet may depend on earlier samples only.
    bets = np.minimum(MAX_STAKE / (bound - tolerance), np.sqrt(2 * math.log(1 / delta) / (len(losses) * known)))
    return math.exp(-np.cumsum(np.log1p(bets * (tolerance - losses))).max(initial=0))
