"""The stop rules that tuning data put forward, and the order in which a given tolerance tests them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np
from scipy.special import ndtr, ndtri

from haltwise.inference.errors import HaltwiseError
from haltwise.selection.bounds import RiskLimit
from haltwise.stopping.rules import Rule

#: A policy must beat a fixed exit by this factor in time, and either must beat the reference by it.
WORTHWHILE = 1.1
#: Every test is a chance to end the sequence, so candidates are kept this many standard errors apart, or more.
SPACING = 0.1
#: Closer candidates stay if this factor apart in time, since few tuning rows give many thresholds the same risk.
CLEARLY_FASTER = 1.03
#: With this margin a candidate is all but sure to pass.
SURE = 3.0
#: A candidate with a margin below this is not worth a test, unless it loses at most `OVERSTATED` tolerances.
HOPELESS = -4.0
#: Tuning data may overstate a loss this many times: if they have no labels, or if the reference was trained on them.
OVERSTATED = 5
#: A family is kept if it is the best at any of these multiples of the tolerance, for `calibrate` to turn to.
WIDER = (1, 3, 10)


@dataclass(frozen=True)
class Candidate:
    """A stop rule with its time as a share of the reference's, and a cautious mean and variance of its loss.

    All are from tuning data.
    """

    rule: Rule
    cost: float
    risk: float = 0.0
    variance: float = 0.0

    @property
    def is_fixed(self) -> bool:
        return len(self.rule.kept) == 1

    @property
    def is_exact(self) -> bool:
        """Whether the rule is the reference itself in a faster runtime, which loses nothing and so needs no test."""
        return self.rule.is_static and not self.variance

    @property
    def effective_cost(self) -> float:
        return self.cost if self.is_fixed else self.cost * WORTHWHILE

    def margin(self, limit: RiskLimit, samples: int) -> float:
        """Estimate by how many standard errors the rule will pass its test."""
        if self.is_exact:
            return math.inf
        error = math.sqrt(self.variance / samples)
        if self.risk >= limit.tolerance:  # A noisy rule must not seem the safer when neither is expected to pass.
            error = min(error, math.sqrt(2 * limit.tolerance * limit.loss.cap / samples))
        return (limit.tolerance - self.risk) / error

    def beats(self, other: "Candidate") -> bool:
        return self.cost < other.cost and self.risk <= other.risk and self.variance <= other.variance


@dataclass(frozen=True)
class Shortlist:
    """The candidate rules: every `fixed` exit, and `families` that are each one policy at many thresholds.

    No calibration data have a part in choosing them.
    """

    fixed: Sequence[Candidate]
    families: Sequence[Sequence[Candidate]]
    #: The best fixed exit of the original model, for comparison.
    truncation: int
    #: At which the costs were measured.
    batch_size: int
    #: The factor in time that a family must win for each exit that it keeps.
    per_exit: float = 1.0

    @property
    def candidates(self) -> list[Candidate]:
        return [*self.fixed, *(candidate for family in self.families for candidate in family)]

    @property
    def rules(self) -> list[Rule]:
        return [candidate.rule for candidate in self.candidates]

    def sequence(self, limit: RiskLimit, samples: int) -> list[Candidate]:
        """List the rules that beat the reference, from the likeliest to pass to the fastest.

        The test is to be on `samples` calibration units.
        """
        return _frontier([*self.fixed, *self._best_family(limit, samples)], limit, samples)

    def safest_within(self, budget: float) -> Candidate:
        """Find the safest candidate that takes at most this share of the reference's time."""
        affordable = [candidate for candidate in self.candidates if candidate.cost <= budget]
        if not affordable:
            least = min(candidate.cost for candidate in self.candidates)
            raise HaltwiseError(
                f"Expected a budget of at least {least + 0.005:.2f}, the share of the reference's time that the "
                f"fastest rule takes, but got {budget:g}. Raise it, or try a smaller model."
            )
        return min(affordable, key=lambda candidate: (candidate.risk, candidate.cost))

    def expected_speedup(self, limit: RiskLimit, samples: int) -> float:
        """Estimate the speed-up of the fastest rule that tuning data expect to pass.

        The risks are cautious already, so a rule needs only half of the margin that its test demands.
        """
        demanded = float(ndtri(limit.confidence)) / 2 if samples >= limit.fewest_samples else math.inf
        likely = [each.cost for each in self.sequence(limit, samples) if each.margin(limit, samples) >= demanded]
        return 1 / min(likely, default=1)

    def discounted(self, share: float) -> "Shortlist":
        """Make the shortlist that there would be if every rule had only the given share of its risk."""

        def lighter(candidates: Sequence[Candidate]) -> list[Candidate]:
            return [replace(each, risk=share * each.risk) for each in candidates]

        return replace(self, fixed=lighter(self.fixed), families=list(map(lighter, self.families)))

    def using(self, exits: set[int]) -> "Shortlist":
        """Keep only the rules that have one of these `exits`."""
        fixed = [each for each in self.fixed if exits.intersection(each.rule.kept)]
        families = [family for family in self.families if any(exits.intersection(each.rule.kept) for each in family)]
        return replace(self, fixed=fixed, families=families)

    def used_exits(self, limit: RiskLimit, samples: int) -> set[int]:
        """Collect the exits of every policy on the list, and the fixed ones that are expected to pass."""
        fixed = [each for each in self.sequence(limit, samples) if each.margin(limit, samples) > 0]
        return {exit for each in chain(fixed, *self.families) for exit in each.rule.kept}

    def only(self, exits: Sequence[int]) -> "Shortlist":
        """Renumber the list for a model that has only these `exits`, among which are all that the families use."""

        def renumbered(each: Candidate) -> Candidate:
            return replace(each, rule=replace(each.rule, kept=tuple(map(exits.index, each.rule.kept))))

        fixed = [renumbered(self.fixed[exit]) for exit in exits]
        families = [list(map(renumbered, family)) for family in self.families]
        return replace(self, fixed=fixed, families=families, truncation=exits.index(self.truncation))

    def thinned(self, limit: RiskLimit, samples: int) -> "Shortlist":
        """Drop the families and thresholds that no tolerance near this one would test."""
        best = {}
        for tolerance in (factor * limit.tolerance for factor in WIDER):
            if tolerance < limit.loss.cap:
                family = self._best_family(replace(limit, tolerance=tolerance), samples)
                best[id(family)] = family
        return replace(self, families=[_unbeaten(family) for family in best.values() if family])

    def _best_family(self, limit: RiskLimit, samples: int) -> Sequence[Candidate]:
        """Choose one family to test. Its rules err on nested sets of samples, so luck rarely ends its list early."""

        def expected_cost(family: Sequence[Candidate]) -> float:
            sequence = _frontier([*self.fixed, *family], limit, samples)
            exits = max((len(candidate.rule.kept) for candidate in sequence), default=0)
            return _expected_cost(sequence, limit, samples) * self.per_exit**exits

        # Where no fixed exit is likely to pass, the list must start with a policy, whose safest rule is far safer.
        suffices = any(
            each.margin(limit, samples) > 0 and not each.is_exact for each in _frontier(self.fixed, limit, samples)
        )
        return min([(), *self.families] if suffices else self.families, key=expected_cost, default=())


def _expected_cost(sequence: Sequence[Candidate], limit: RiskLimit, samples: int) -> float:
    """Estimate the share of the reference's time after testing the `sequence`, given each rule's chance to pass."""
    costs = np.array([1, *(candidate.effective_cost for candidate in sequence)])
    passing = ndtr(np.array([candidate.margin(limit, samples) for candidate in sequence]))
    return float(1 + passing @ np.diff(costs))


def _unbeaten(family: Sequence[Candidate]) -> list[Candidate]:
    worthwhile = [candidate for candidate in family if candidate.cost * WORTHWHILE <= 1]
    return [candidate for candidate in worthwhile if not any(other.beats(candidate) for other in family)]


def _frontier(candidates: Sequence[Candidate], limit: RiskLimit, samples: int) -> list[Candidate]:
    """List the candidates that no other beats on both safety and time, from the safest."""
    margins = {each: each.margin(limit, samples) for each in candidates if each.cost * WORTHWHILE <= 1}
    frontier: list[Candidate] = []
    for candidate in sorted(margins, key=lambda each: (-margins[each], each.effective_cost)):
        if frontier:
            margin = margins[candidate]
            apart = margins[frontier[-1]] - margin >= SPACING * max(margin / 2, 1)
            apart |= candidate.cost * CLEARLY_FASTER <= frontier[-1].cost
            faster = candidate.effective_cost < frontier[-1].effective_cost
            has_a_chance = margin > HOPELESS or candidate.risk <= OVERSTATED * limit.tolerance
            if not (faster and has_a_chance and (apart or candidate.is_fixed)):
                continue
        frontier.append(candidate)
    # A fixed exit errs on other samples than its neighbours do, so testing it risks the list. That is not worth it
    # where a faster rule is all but sure to pass.
    sure = min((each.effective_cost for each in frontier if margins[each] >= SURE), default=math.inf)
    return [each for each in frontier if not each.is_fixed or each.is_exact or each.effective_cost <= sure]
