"""Watching a model in production, by tests that may be looked at after every batch, for ever.

Each test bets that a rate has left the range that the calibration data allow it. While it has not, the wealth is a
non-negative supermartingale, so by Ville's inequality it ever reaches 1 / level with probability at most level.
"""

import math
import threading
from collections.abc import Sequence
from numbers import Real

import numpy as np
from numpy.typing import ArrayLike, NDArray

from haltwise.inference.certificate import Json
from haltwise.inference.errors import HaltwiseError, warn

#: The chance of ever warning on data like the calibration data, counting the draw of those too.
FALSE_ALARMS = 0.05
#: The rises in log-odds that are bet on.
RISES = np.geomspace(0.05, 6, 12)
_lock = threading.Lock()


def upper_bound(events: int, trials: int, level: float) -> float:
    """Compute Clopper and Pearson's upper bound: the rate at which so few `events` have the chance `level`."""
    if events >= trials:
        return 1.0
    counts = np.arange(events + 1)
    log_choices = np.concatenate([[0], np.log((trials - counts[:-1]) / counts[1:]).cumsum()])
    low = 0.0
    high = 1.0
    for _ in range(50):
        rate = (low + high) / 2
        log_chance = np.logaddexp.reduce(log_choices + counts * math.log(rate) + (trials - counts) * math.log1p(-rate))
        low, high = (rate, high) if log_chance > math.log(level) else (low, rate)
    return high


class RateTest:
    """Tests that a rate is at most `limit`.

    A new bet starts at every update, with a share of the capital that shrinks as 1 / k^2. So a rise after a long calm
    is noticed almost as soon as one at the start.
    """

    def __init__(self, limit: float, level: float) -> None:
        self.limit = limit
        self.level = level
        self.updates = 0
        self.fired = False
        self.log_wealth = np.full(len(RISES), -np.inf)

    @classmethod
    def after(cls, events: int, trials: int, level: float, rules: int) -> "RateTest":
        """Make a test against an upper bound that holds for all `rules`. Each of the two takes half of `level`."""
        return cls(upper_bound(events, trials, level / 2 / rules), level / 2)

    def update(self, events: int, trials: int) -> bool:
        """Add observations to the test, and tell whether they are the ones that raise the alarm."""
        if self.fired or not trials or self.limit >= 1:
            return False
        self.updates += 1
        rates = 1 / (1 + (1 / self.limit - 1) * np.exp(-RISES))
        stake = 1 / (self.updates * (self.updates + 1) * len(RISES))
        gain = events * np.log(rates / self.limit) + (trials - events) * (np.log1p(-rates) - math.log1p(-self.limit))
        self.log_wealth = np.logaddexp(self.log_wealth, math.log(stake)) + gain
        self.fired = bool(np.logaddexp.reduce(self.log_wealth) >= -math.log(self.level))
        return self.fired


class Audit:
    """The calibration data had `counts` rows at the exits of these `names`, and `changed` answers.

    Exits below `early` are not the reference. The rule was chosen on those data among `rules`, so the limits hold for
    all of them at once.
    """

    def __init__(self, names: Sequence[str], counts: Sequence[int], changed: int, early: int, rules: int) -> None:
        total = sum(counts)
        self.names = names
        self.early = early
        self.calibrated = [count / total for count in counts]
        self.counts = np.zeros(len(counts), np.int64)
        self.audited = 0
        self.changed = 0
        self.alarms: list[str] = []
        self.answers = RateTest.after(changed, sum(counts[:early]), FALSE_ALARMS / 2, rules)

        # Of two exits, one's share falls just when the other's rises.
        directions = (True, False)[: len(counts) - 1]
        self.shares: dict[tuple[int, bool], RateTest] = {}
        for exit, count in enumerate(counts):
            for rises in directions:
                level = FALSE_ALARMS / 2 / (len(counts) * len(directions))
                self.shares[exit, rises] = RateTest.after(count if rises else total - count, total, level, rules)

    def choose(self, exits: NDArray[np.int64], share: float) -> list[int]:
        """Draw a random `share` of the rows that left early. No seed of the user's reaches the draw."""
        drawn = np.random.default_rng().random(len(exits)) < share
        chosen: list[int] = np.flatnonzero(drawn & (exits < self.early)).tolist()
        return chosen

    def update(self, exits: ArrayLike, changed: ArrayLike) -> None:
        """Take in a batch's `exits`, and whether the answer of each chosen row `changed`. Each alarm warns once."""
        counts = np.bincount(np.asarray(exits, np.int64), minlength=len(self.counts))
        flags = np.asarray(changed, bool)
        alarms = []
        with _lock:
            self.counts += counts
            self.audited += len(flags)
            self.changed += int(flags.sum())
            if self.answers.update(int(flags.sum()), len(flags)):
                alarms.append(self._quality())
            was_calm = not any(test.fired for test in self.shares.values())
            shifts = self._shifts(counts)
            if shifts and was_calm:
                alarms.append(f"The inputs have moved. {shifts[0]} {self._quality()}")
            self.alarms += alarms
        for alarm in alarms:
            warn(f"{alarm} The certificate may not hold for these data. Run calibrate on a sample of them.")

    def summary(self) -> Json:
        return {
            "alarms": list(self.alarms),
            "samples": int(self.counts.sum()),
            "exit_shares": (self.counts / max(self.counts.sum(), 1)).tolist(),
            "calibrated_exit_shares": self.calibrated,
            "audited": self.audited,
            "changed": self.changed,
            "changed_limit": self.answers.limit,
        }

    def _shifts(self, counts: NDArray[np.int64]) -> list[str]:
        rows = int(counts.sum())
        shifts = []
        for (exit, rises), test in self.shares.items():
            count = int(counts[exit])
            if test.update(count if rises else rows - count, rows):
                shifts.append(
                    f"{'More' if rises else 'Fewer'} inputs leave after {self.names[exit]} than the "
                    f"{self.calibrated[exit]:.1%} of calibration: {count:,} of the last {rows:,}."
                )
        return shifts

    def _quality(self) -> str:
        allowed = f"the {self.answers.limit:.1%} that calibration allows"
        seen = f"{self.changed:,} of the {self.audited:,} checked so far"
        if self.answers.fired:
            return f"Quality has fallen. More early answers differ from the reference's than {allowed}: {seen}."
        return f"No loss of quality is proven yet: of the early answers, {seen} have changed, against {allowed}."


def check_share(share: object, full: bool) -> None:
    if share is None:
        return
    if isinstance(share, bool) or not (isinstance(share, Real) and 0 < float(share) <= 1):
        raise HaltwiseError(f"Expected --audit as a share above 0 and at most 1, such as 0.02, but got {share!r}.")
    if full:
        raise HaltwiseError("Expected early answers to audit, but --full switches the exits off. Leave one out.")
