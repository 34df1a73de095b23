"""How much faster than the reference a rule is, and how sure that is."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np
import torch
from numpy.typing import ArrayLike
from scipy.special import stdtrit

from haltwise.inference.certificate import Json
from haltwise.runtimes.timing import benchmark
from haltwise.selection.shortlist import WORTHWHILE

Batch = TypeVar("Batch")

#: A speed-up that was not measured is taken to be right within this factor, as is usual from run to run.
NOISE = 1.1
#: An interval needs this many batches. Fewer are run again.
MIN_BATCHES = 8
#: A timing that took more seconds than this is not repeated, as no time limit could allow for that.
MOST_REPEATED = 15.0


@dataclass(frozen=True)
class Speedup:
    """Holds the reference's time over a rule's, with its 95% interval and any `times` that were measured."""

    value: float
    low: float
    high: float
    times: Json = field(default_factory=dict)

    @classmethod
    def estimated(cls, value: float) -> "Speedup":
        return cls(value, value / NOISE, value * NOISE)

    @classmethod
    def measured(cls, seconds: ArrayLike, reference: ArrayLike) -> "Speedup":
        """Compute a speed-up from the seconds that a rule and the reference took on the same batches.

        The interval is the delta method's, for a ratio of means.
        """
        own = 1000 * np.asarray(seconds)
        full = 1000 * np.asarray(reference)
        value = float(full.sum() / own.sum())
        error = float(np.std(full / full.mean() - own / own.mean(), ddof=1)) / math.sqrt(len(own))
        spread = math.exp(stdtrit(len(own) - 1, 0.975) * error)
        times: Json = {}
        for prefix, each in (("", own), ("reference_", full)):
            times[f"{prefix}mean_ms"] = float(each.mean())
            times[f"{prefix}p50_ms"], times[f"{prefix}p95_ms"] = np.percentile(each, [50, 95]).tolist()
        return cls(value, value / spread, value * spread, times)

    def beats(self, other: "Speedup") -> bool:
        """Say whether this is faster than `other` by enough to matter, and by more than noise."""
        return self.value >= WORTHWHILE * other.value and self.low > other.high

    def to_json(self) -> Json:
        return {"speedup": self.value, "speedup_low": self.low, "speedup_high": self.high, **self.times}

    @classmethod
    def from_json(cls, fields: Json) -> "Speedup":
        times = dict(fields)
        return cls(times.pop("speedup"), times.pop("speedup_low"), times.pop("speedup_high"), times)


#: That of the reference over itself.
NONE = Speedup(1.0, 1.0, 1.0)


def measure_speedups(
    runners: Sequence[Callable[[Batch], object]],
    reference: Callable[[Batch], object],
    batches: Sequence[Batch],
    device: torch.device,
) -> list[Speedup]:
    """Time each of the `runners` against the `reference`, taking turns on the same batches.

    If the times are noisy and were quick to take, all batches run twice more, and each counts at its median.
    """
    contenders: Mapping[int, Callable[[Batch], object]] = dict(enumerate([reference, *runners]))
    # An interval needs several times, so a few batches run again. It then covers the clock's noise alone.
    batches = list(batches) * math.ceil(MIN_BATCHES / len(batches))

    def seconds() -> list[list[float]]:
        return list(benchmark(contenders, batches, device).values())

    def speedups(table: ArrayLike) -> list[Speedup]:
        full, *others = np.asarray(table)
        return [Speedup.measured(own, full) for own in others]

    first = seconds()
    found = speedups(first)
    if np.sum(first) > MOST_REPEATED or all(each.high <= 1.25 * each.value for each in found):
        return found
    return speedups(np.median([first, seconds(), seconds()], axis=0))
