"""Estimating from a student's learning curve what twice the time would gain."""

from collections.abc import Mapping

import numpy as np
from scipy.stats import linregress

#: A curve needs so many points, and must fall by so many standard errors.
FEWEST_POINTS = 6
CLEARLY = 3.0
#: One whose last loss is this factor above its least has begun to rise again.
RISEN = 1.05


def errors_after_doubling(curve: Mapping[float, float]) -> float | None:
    """Estimate the share of a student's errors that twice the steps would leave, or give None if nothing can be said.

    The `curve` has the held-out loss, beyond that of a perfect student, at some steps. It is taken to follow a power
    law. That loss goes as the square of the error in the logits, and the changed answers as that error itself.
    """
    losses = np.array(list(curve.values()))
    if len(losses) < FEWEST_POINTS or not (losses > 0).all() or losses[-1] > RISEN * losses.min():
        return None
    line = linregress(np.log(list(curve)), np.log(losses))
    return float(2 ** (line.slope / 2)) if line.slope + CLEARLY * line.stderr < 0 else None


def cost_after(cost: float, student: float, errors_left: float) -> float:
    """Estimate the `cost` of a plan if its student, which costs so much alone, had only that share of its errors.

    The band of inputs that it has to pass on narrows as its errors do, and so the cost of all that follows it.
    """
    return cost - (1 - errors_left) * max(cost - student, 0)
