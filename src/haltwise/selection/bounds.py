"""Choosing a stop rule with a finite-sample guarantee.

The method is Learn-then-Test (Angelopoulos et al.) over a fixed sequence of candidates. Losses of 0 or 1 get an exact
binomial test, and signed or continuous ones the betting test of Waudby-Smith and Ramdas.
"""

import math
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.stats import binom
from torch import Tensor

from haltwise.core.loop import Policy
from haltwise.core.trace import Trace
from haltwise.inference.errors import HaltwiseError

Losses = NDArray[np.float64]

#: The share of its wealth that a bet may lose, and the most samples that advice ever asks for.
MAX_STAKE, MAX_SAMPLES = 0.9, 1_000_000
ACCURACY_DROP, CHANGED, DECIBEL_GAP = "accuracy drop", "share of changed answers", "gap in dB (capped at 1 per sample)"


@dataclass(frozen=True, kw_only=True)
class Certificate:
    """If `certified`: with probability `confidence`, the mean `loss` on data like the calibration data is at most
    `tolerance`. `risk` is that mean on the `samples` calibration units. Otherwise `advice` says what would do.
    """

    certified: bool
    loss: str
    tolerance: float
    confidence: float
    samples: int
    risk: float
    #: Seeds the shuffle of the calibration losses. Trying several and keeping the best would void the guarantee.
    seed: int = 0
    advice: str = ""
    #: Reasons, known when it was issued, to doubt that the calibration data stand for future data.
    caveats: tuple[str, ...] = ()
    #: `risk`, had no sample's loss been capped. Nothing is promised about it.
    uncapped_risk: float = 0.0
    #: How often these calibration data have been tried, and the confidence left to one who picks among the attempts.
    attempts: int = 1
    overall_confidence: float
    #: The share of the reference's time that was allowed, if that chose the rule. `tolerance` is then the bound found.
    budget: float | None = None


@dataclass(frozen=True)
class Budget:
    """The loss that may be spent, and how sure to be. `binary` losses are 0 or 1, and others at most `bound`."""

    tolerance: float
    confidence: float = 0.9
    loss: str = "loss"
    binary: bool = False
    bound: float = 1.0

    def __post_init__(self) -> None:
        if not 0 < self.tolerance < self.bound:
            unit = "in dB" if self.loss == DECIBEL_GAP else "a fraction: 0.01 is one point of accuracy"
            raise HaltwiseError(
                f"Expected a tolerance above 0 and below {self.bound:g}, but got {self.tolerance:g}. It is {unit}."
            )
        if not 0 < self.confidence < 1:
            raise HaltwiseError(f"Expected a confidence above 0 and below 1, such as 0.9, but got {self.confidence:g}.")

    @classmethod
    def of(cls, loss: str, tolerance: float, confidence: float) -> "Budget":
        """For one of the losses that the tasks certify."""
        return cls(tolerance, confidence, loss, binary=loss == CHANGED)

    def passes(self, losses: Losses) -> bool:
        delta = 1 - self.confidence
        if self.binary:
            return binomial_p_value(round(losses.sum()), len(losses), self.tolerance) <= delta
        return betting_p_value(losses, self.tolerance, delta, self.bound) <= delta

    @property
    def fewest_samples(self) -> int:
        """With fewer, not even a rule that loses nothing can pass."""
        plenty = math.ceil(min(20 - 20 * math.log(1 - self.confidence) * self.bound / self.tolerance, MAX_SAMPLES))
        return bisect_left(range(plenty), True, lo=1, key=lambda samples: self.passes(np.zeros(samples)))

    def too_few(self, samples: int) -> str:
        return (
            f"{samples} calibration samples cannot certify a tolerance of {self.tolerance:g}: that takes at least "
            f"{self.fewest_samples:,} (a third of the data, unless --calibration gives them)."
        )

    def test(self, candidates: Iterable[ArrayLike], samples: int, seed: int = 0) -> tuple[list[Losses], str]:
        """The losses of the candidates that pass before the first failure, and advice if none does."""
        # The betting test is fooled by sorted data, and files are often sorted by class.
        order = np.random.default_rng(seed).permutation(samples)
        passed: list[Losses] = []
        for candidate in candidates:
            losses = np.asarray(candidate, dtype=np.float64)[order]
            if not (np.isin(losses, (0, 1)) if self.binary else np.isfinite(losses) & (losses <= self.bound)).all():
                expected = "0 or 1" if self.binary else f"finite and at most {self.bound:g}"
                raise HaltwiseError(f"Expected losses that are {expected}, but got {losses.min()} to {losses.max()}.")
            if not self.passes(losses):
                return passed, "" if passed else self._advice(losses)
            passed.append(losses)
        return passed, ""

    def least_tolerance(self, losses: ArrayLike, seed: int = 0) -> float | None:
        """An upper confidence bound on the mean, of three digits. A test passes the more easily the wider it is."""
        shuffled = np.random.default_rng(seed).permutation(np.asarray(losses, dtype=np.float64))
        levels = [self.bound * digits / 10**power for power in range(6, 2, -1) for digits in range(100, 1000)]
        first = bisect_left(levels, True, key=lambda level: replace(self, tolerance=level).passes(shuffled))
        return levels[first] if first < len(levels) else None

    def certificate(self, losses: Losses | None, samples: int, seed: int, advice: str = "") -> Certificate:
        """For the chosen candidate's `losses`, or for none having been chosen."""
        risk = 0.0 if losses is None else float(losses.mean())
        return Certificate(
            certified=losses is not None,
            loss=self.loss,
            tolerance=self.tolerance,
            confidence=self.confidence,
            samples=samples,
            risk=risk,
            seed=seed,
            advice=advice,
            uncapped_risk=risk,
            overall_confidence=self.confidence,
        )

    def _advice(self, safest: Losses) -> str:
        chance = np.random.default_rng(0)
        more = (int(_two_digits(n)) for n in np.geomspace(1.5 * len(safest), MAX_SAMPLES, 40))
        # Enough that most calibration sets like this one would pass.
        enough = (n for n in more if sum(self.passes(chance.choice(safest, n)) for _ in range(10)) >= 9)
        samples = next(enough, None) if safest.mean() < self.tolerance else None
        wider = map(_two_digits, np.geomspace(self.tolerance, self.bound, 200))
        tolerance = next((t for t in wider if t < self.bound and replace(self, tolerance=t).passes(safest)), None)
        remedies = [f"about {samples:,} calibration samples"] if samples else []
        remedies += [f"a tolerance of {tolerance:g}"] if tolerance else []
        remedy = " or ".join(remedies) or f"at least {self.fewest_samples:,} calibration samples and better exits"
        return (
            f"The safest rule had a mean {self.loss} of {safest.mean():.2g} on {len(safest):,} samples, which does not "
            f"prove a tolerance of {self.tolerance:g}. It would take {remedy}."
        )


def _two_digits(value: float) -> float:
    return float(f"{value:.2g}")


def binomial_p_value(count: int, samples: int, tolerance: float) -> float:
    """Evidence against "the rate is above `tolerance`", having seen `count` losses of 1."""
    return float(binom.cdf(count, samples, tolerance))


def betting_p_value(losses: Losses, tolerance: float, delta: float, bound: float = 1.0) -> float:
    """Evidence against "the mean is above `tolerance`", for `losses` of at most `bound` in random order."""
    counts = np.arange(2, len(losses) + 2)
    prior = bound**2 / 4
    variances = (prior + np.cumsum((losses - np.cumsum(losses) / counts) ** 2)) / counts
    known = np.concatenate([[prior], variances[:-1]])  # A bet may depend on earlier samples only.
    bets = np.minimum(MAX_STAKE / (bound - tolerance), np.sqrt(2 * math.log(1 / delta) / (len(losses) * known)))
    return math.exp(-np.cumsum(np.log1p(bets * (tolerance - losses))).max(initial=0))


def certify(
    trace: Trace,
    policies: Sequence[Policy],
    tolerance: float,
    confidence: float = 0.9,
    *,
    reference: Tensor | None = None,
    bound: float = 1.0,
    seed: int = 0,
) -> tuple[Policy | None, Certificate]:
    """The cheapest of `policies` proven to lose at most `tolerance` against the reference; None if there is none.

    `trace` must be of samples that nothing was trained or tuned on, and `policies` listed from safest to cheapest
    without looking at it. `reference` is the reference's loss on each sample, by default the last exit's. What is
    certified is the mean of each sample's extra loss, capped at `bound`.
    """
    budget = Budget(tolerance, confidence, f"extra loss (capped at {bound:g})", bound=bound)
    baseline = trace.losses[:, -1] if reference is None else reference
    if baseline.shape != (len(trace),):
        raise HaltwiseError(
            f"Expected one reference loss per sample, ({len(trace)},), but got {tuple(baseline.shape)}."
        )
    exits = [trace.replay(policy) for policy in policies]
    gaps = [(trace.loss_at(at).double() - baseline.double()).cpu().numpy() for at in exits]
    passed, advice = budget.test((gap.clip(max=bound) for gap in gaps), len(trace), seed)
    if not passed:
        return None, budget.certificate(None, len(trace), seed, advice)
    best = min(range(len(passed)), key=lambda k: float(trace.costs[exits[k]].mean()))
    certificate = budget.certificate(passed[best], len(trace), seed)
    return policies[best], replace(certificate, uncapped_risk=float(gaps[best].mean()))
