"""Watching a classifier in production, by tests that may be looked at after every batch, for ever.

Each test bets that a rate has left the range that the calibration data allow it. While it has not, the wealth is a
non-negative supermartingale, so by Ville's inequality it ever reaches 1 / level with probability at most level.
"""

import math
import threading
from collections.abc import Sequence
from numbers import Real
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from scipy.special import expit, logit
from scipy.stats import beta
from torch import Tensor

from haltwise.inference.errors import HaltwiseError, warn

#: The chance of ever warning on data like the calibration data, counting the draw of those too.
FALSE_ALARMS = 0.05
#: The rises in log-odds that are bet on.
RISES = np.geomspace(0.05, 6, 12)
_lock = threading.Lock()


class Watch:
    """Tests that a rate is at most `limit`.

    A new bet starts at every update, with a share of the capital that shrinks as 1 / k^2. So a rise after a long calm
    is noticed almost as soon as one at the start.
    """

    def __init__(self, limit: float, level: float) -> None:
        self.limit, self.level, self.updates, self.fired = limit, level, 0, False
        self.log_wealth = np.full(len(RISES), -np.inf)

    def update(self, events: int, trials: int) -> bool:
        """Whether these observations are the ones that raise the alarm."""
        if self.fired or not trials or self.limit >= 1:
            return False
        self.updates += 1
        rates, stake = expit(logit(self.limit) + RISES), 1 / (self.updates * (self.updates + 1) * len(RISES))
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
        self.names, self.early, self.calibrated = names, early, [count / sum(counts) for count in counts]
        self.counts, self.audited, self.changed = np.zeros(len(counts), int), 0, 0
        self.alarms: list[str] = []

        def watch(events: int, trials: int, level: float) -> Watch:
            """Half of `level` is for the exact upper confidence bound, and half for the bets against it."""
            limit = beta.isf(level / 2 / rules, events + 1, trials - events) if events < trials else 1.0
            return Watch(float(limit), level / 2)

        # Of two exits, one's share falls just when the other's rises.
        sides = [(exit, rises) for exit in range(len(counts)) for rises in (True, False)[: min(len(counts) - 1, 2)]]
        total, level = sum(counts), FALSE_ALARMS / 2
        self.answers = watch(changed, sum(counts[:early]), level)
        self.shares = {
            (exit, rises): watch(counts[exit] if rises else total - counts[exit], total, level / len(sides))
            for exit, rises in sides
        }

    def choose(self, exits: Tensor, share: float) -> Tensor:
        """A random `share` of the rows that left early. No seed of the user's reaches the draw."""
        drawn = torch.from_numpy(np.random.default_rng().random(len(exits)) < share)
        return (drawn & (exits < self.early)).nonzero()[:, 0]

    def update(self, exits: ArrayLike, changed: ArrayLike) -> None:
        """Take in a batch's `exits`, and whether the answer of each chosen row `changed`. Each alarm warns once."""
        counts, flags = np.bincount(np.asarray(exits, int), minlength=len(self.counts)), np.asarray(changed, bool)
        rows, alarms = int(counts.sum()), []
        with _lock:
            self.counts += counts
            self.audited, self.changed = self.audited + len(flags), self.changed + int(flags.sum())
            if self.answers.update(int(flags.sum()), len(flags)):
                alarms.append(
                    f"More early answers differ from the reference's than the {self.answers.limit:.1%} that "
                    f"calibration allows: {self.changed:,} of the {self.audited:,} checked so far."
                )
            was_calm = not any(watch.fired for watch in self.shares.values())
            shifted = [
                f"{'More' if rises else 'Fewer'} inputs leave after {self.names[exit]} than the "
                f"{self.calibrated[exit]:.1%} of calibration: {counts[exit]:,} of the last {rows:,}."
                for (exit, rises), watch in self.shares.items()
                if watch.update(int(counts[exit] if rises else rows - counts[exit]), rows)
            ]
            alarms += shifted[:was_calm]
            self.alarms += alarms
        for alarm in alarms:
            warn(f"{alarm} The certificate may not hold for these data. Run calibrate on a sample of them.")

    def summary(self) -> dict[str, Any]:
        return {
            "alarms": list(self.alarms),
            "samples": int(self.counts.sum()),
            "exit_shares": (self.counts / max(self.counts.sum(), 1)).tolist(),
            "calibrated_exit_shares": self.calibrated,
            "audited": self.audited,
            "changed": self.changed,
            "changed_limit": self.answers.limit,
        }


def check_share(share: Any, full: bool) -> None:
    if share is None:
        return
    if isinstance(share, bool) or not (isinstance(share, Real) and 0 < float(share) <= 1):
        raise HaltwiseError(f"Expected --audit as a share above 0 and at most 1, such as 0.02, but got {share!r}.")
    if full:
        raise HaltwiseError("Expected early answers to audit, but --full switches the exits off. Leave one out.")
