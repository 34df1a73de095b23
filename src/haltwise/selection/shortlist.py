"""The stop rules that tuning data put forward, and the order in which a given tolerance tests them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise

import numpy as np
from scipy.special import ndtr

from haltwise.selection.bounds import Budget
from haltwise.stopping.rules import Rule

#: A policy must beat a fixed exit by this factor in time, and either must beat the reference by it.
WORTHWHILE = 1.1
#: Every test is a chance to end the sequence, so candidates are kept this many standard errors apart, or more.
SPACING, HOPELESS = 0.1, -4.0
#: A family is kept if it is the best at any of these multiples of the tolerance, for `calibrate` to turn to.
WIDER = (1, 3, 10)


@dataclass(frozen=True)
class Candidate:
    """On tuning data: a rule's time as a share of the reference's, and a cautious mean and variance of its loss."""

    rule: Rule
    cost: float
    risk: float
    variance: float

    @property
    def effective_cost(self) -> float:
        return self.cost * (WORTHWHILE if len(self.rule.kept) > 1 else 1)

    def margin(self, budget: Budget, samples: int) -> float:
        """By how many standard errors it is expected to pass its test."""
        error = math.sqrt(self.variance / samples)
        if self.risk >= budget.tolerance:  # A noisy rule must not seem the safer when neither is expected to pass.
            error = min(error, math.sqrt(2 * budget.tolerance * budget.bound / samples))
        return (budget.tolerance - self.risk) / error

    def beats(self, other: "Candidate") -> bool:
        return self.cost < other.cost and self.risk <= other.risk and self.variance <= other.variance


@dataclass(frozen=True)
class Shortlist:
    """Every `fixed` exit, and `families`: each one policy at many thresholds. No calibration data have a part in it."""

    fixed: Sequence[Candidate] = ()
    families: Sequence[Sequence[Candidate]] = ()
    #: The factor in time that a family must win for each exit that it keeps.
    per_exit: float = 1.0

    @property
    def candidates(self) -> list[Candidate]:
        return [*self.fixed, *(candidate for family in self.families for candidate in family)]

    @property
    def rules(self) -> list[Rule]:
        return [candidate.rule for candidate in self.candidates]

    @classmethod
    def of(cls, candidates: Sequence[Candidate], sizes: Sequence[int], per_exit: float) -> "Shortlist":
        """The list with these `candidates`: as many fixed ones, and as many in each family, as `sizes` says."""
        fixed, *families = (candidates[start:end] for start, end in pairwise([0, *accumulate(sizes)]))
        return cls(fixed, families, per_exit)

    def ladder(self, budget: Budget, samples: int) -> list[Candidate]:
        """Rules that beat the reference, from the likeliest to pass on `samples` calibration units to the fastest."""
        return _ladder([*self.fixed, *self._best_family(budget, samples)], budget, samples)

    def thinned(self, budget: Budget, samples: int) -> "Shortlist":
        """Without the families and thresholds that no tolerance near this one would test."""
        wider = [replace(budget, tolerance=t) for k in WIDER if (t := k * budget.tolerance) < budget.bound]
        best = {id(family): family for family in (self._best_family(each, samples) for each in wider) if family}
        families = [
            [one for one in family if one.cost * WORTHWHILE <= 1 and not any(other.beats(one) for other in family)]
            for family in best.values()
        ]
        return replace(self, families=families)

    def _best_family(self, budget: Budget, samples: int) -> Sequence[Candidate]:
        """One policy at ever bolder thresholds errs on nested sets of samples, so luck rarely ends its list early."""

        def expected_cost(family: Sequence[Candidate]) -> float:
            ladder = _ladder([*self.fixed, *family], budget, samples)
            costs = np.array([1, *(candidate.effective_cost for candidate in ladder)])
            # Out-of-fold heads are weaker than the final ones, which about makes up for the margin that a test demands.
            passing = ndtr(np.array([candidate.margin(budget, samples) for candidate in ladder]))
            exits = max((len(candidate.rule.kept) for candidate in ladder), default=0)
            return float(1 + passing @ np.diff(costs)) * self.per_exit**exits

        return min([(), *self.families], key=expected_cost)


def _ladder(candidates: Sequence[Candidate], budget: Budget, samples: int) -> list[Candidate]:
    """The candidates that no other beats on both safety and time, from the safest."""
    margins = {each: each.margin(budget, samples) for each in candidates if each.cost * WORTHWHILE <= 1}
    rungs: list[Candidate] = []
    for candidate in sorted(margins, key=lambda each: (-margins[each], each.effective_cost)):
        if rungs:
            margin = margins[candidate]
            apart = margins[rungs[-1]] - margin >= SPACING * max(margin / 2, 1)
            faster = candidate.effective_cost < rungs[-1].effective_cost
            if not (faster and margin > HOPELESS and (apart or len(candidate.rule.kept) == 1)):
                continue
        rungs.append(candidate)
    return rungs
