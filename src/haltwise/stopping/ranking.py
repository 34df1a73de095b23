"""Searching tuning data for stop rules worth testing, and putting them in the order in which to test them."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.special import ndtr
from torch import Tensor

from haltwise.core.running import Policy
from haltwise.core.trace import Trace
from haltwise.stopping.certificate import Budget
from haltwise.stopping.cost_aware import CostAware
from haltwise.stopping.rules import Confidence, Entropy, Fixed, Patience, relative_entropy, top_probability

#: A policy must beat a fixed exit by this factor in time, and either must beat the reference by it.
WORTHWHILE = 1.1
#: Thresholds are tried at which these shares of the samples leave early.
SHARES = torch.cat([torch.linspace(0.05, 0.7, 27), torch.linspace(0.71, 0.995, 39)])
#: Exits are chosen once for each: the share of the reference's time that spending the whole tolerance must save.
THRIFT = (0.1, 0.3, 0.6, 1.2)
#: Every test is a chance to end the sequence, so candidates are kept this many standard errors apart, or more.
SPACING, HOPELESS = 0.1, -4.0

#: In a search, one more exit must win this factor in time on tuning data. Smaller gains are noise.
PER_EXIT = 1.03

Floats = NDArray[np.float64]


@dataclass(frozen=True)
class Rule:
    """Which of a model's exits to keep, and the policy that chooses among those."""

    kept: tuple[int, ...]
    policy: Policy

    def replay(self, trace: Trace) -> tuple[Tensor, Tensor]:
        """Each sample's exit, counting the kept ones, and its loss there."""
        subset = trace.subset(self.kept)
        exits = subset.replay(self.policy)
        return exits, subset.loss_at(exits)


@dataclass(frozen=True)
class Prices:
    """Measured seconds for each part of a run, at each of the rising numbers of `rows`. The last is the batch size."""

    rows: Sequence[int]
    #: (exits, len(rows)) each. `leaving` is the cost of dropping rows from the state.
    stages: Floats
    heads: Floats
    leaving: Floats
    #: (len(rows),) for each kind of policy. Any other kind is priced like `CostAware`.
    policies: Mapping[type[Policy], Floats]

    def fixed(self, exit: int) -> float:
        return float(self.stages[: exit + 1, -1].sum() + self.heads[exit, -1])

    def shares(self, reference: int) -> list[float]:
        """The time to reach each exit, as a share of the `reference` exit's, and at most all of it."""
        return [min(self.fixed(exit) / self.fixed(reference), 1.0) for exit in range(len(self.stages))]

    def seconds(self, kept: Sequence[int], policy: type[Policy], reaching: Floats) -> Floats:
        """The mean time of a batch, when the shares `reaching` (..., len(kept)) of its rows get to the kept exits."""
        batch, total = self.rows[-1], np.zeros(reaching.shape[:-1])
        for k, exit in enumerate(kept):
            curve = self.stages[kept[k - 1] + 1 if k else 0 : exit + 1].sum(0) + self.heads[exit]
            if exit != kept[-1]:
                curve = curve + self.policies[policy if policy in self.policies else CostAware] + self.leaving[exit]
            # A stage that one row reaches costs far more than that row's share, and one that none reaches nothing.
            runs = 1 - (1 - reaching[..., k]) ** batch
            total += runs * np.interp(batch * reaching[..., k] / np.maximum(runs, 1e-12), self.rows, curve)
        return total


@dataclass(frozen=True)
class Candidate:
    rule: Rule
    seconds: float
    #: By how many standard errors it is expected to pass its test.
    margin: float

    @property
    def effective_seconds(self) -> float:
        return self.seconds * (WORTHWHILE if len(self.rule.kept) > 1 else 1)


def best_truncation(trace: Trace, tolerance: float) -> int:
    """The first exit whose mean loss is within `tolerance`, or else the last."""
    within = (trace.losses.mean(0) <= tolerance).nonzero()
    return int(within[0]) if len(within) else trace.exits - 1


def shortlist(
    trace: Trace, prices: Prices, budget: Budget, samples: int, reference_seconds: float, more: Sequence[Rule] = ()
) -> list[Candidate]:
    """Rules that beat the reference, from the likeliest to pass on `samples` calibration units to the fastest.

    `trace` holds tuning data, with logits as features and losses counted from the reference's. `more` rules, made
    elsewhere, compete with those that the search finds.
    """
    search = _Search(trace, prices, budget, samples)
    families = [search.given(more)]
    for kept in sorted({search.best_exits(thrift * reference_seconds / budget.tolerance) for thrift in THRIFT}):
        if len(kept) > 1:
            families += search.families(kept)
    return _best_ladder(search, families, reference_seconds, PER_EXIT)


def rank(
    trace: Trace,
    prices: Prices,
    budget: Budget,
    samples: int,
    reference_seconds: float,
    families: Sequence[Sequence[Rule]],
) -> list[Candidate]:
    """Like `shortlist`, for features of any kind: the fixed exits and the most promising of the given `families`."""
    search = _Search(trace, prices, budget, samples)
    return _best_ladder(search, [[], *map(search.given, families)], reference_seconds, 1.0)


def _best_ladder(
    search: "_Search", families: Sequence[list[Candidate]], reference_seconds: float, per_exit: float
) -> list[Candidate]:
    fixed = [search.fixed(exit) for exit in range(search.trace.exits)]
    # One policy at ever bolder thresholds errs on nested sets of samples, so bad luck rarely ends its list early.
    ladders = [_ladder([*fixed, *family], reference_seconds) for family in families]
    return min(ladders, key=lambda ladder: _expected_seconds(ladder, reference_seconds, per_exit))


def _ladder(candidates: Sequence[Candidate], reference_seconds: float) -> list[Candidate]:
    """The candidates that no other beats on both safety and time, from the safest."""
    rungs: list[Candidate] = []
    for candidate in sorted(candidates, key=lambda c: (-c.margin, c.effective_seconds)):
        if candidate.seconds * WORTHWHILE > reference_seconds:
            continue
        if rungs:
            apart = rungs[-1].margin - candidate.margin >= SPACING * max(candidate.margin / 2, 1)
            faster = candidate.effective_seconds < rungs[-1].effective_seconds
            if not (faster and candidate.margin > HOPELESS and (apart or len(candidate.rule.kept) == 1)):
                continue
        rungs.append(candidate)
    return rungs


def _expected_seconds(ladder: Sequence[Candidate], reference_seconds: float, per_exit: float) -> float:
    """The time of the rule that the test will end on, if each passes with the chance that its margin suggests."""
    seconds = np.array([reference_seconds, *(candidate.effective_seconds for candidate in ladder)])
    # Out-of-fold heads are weaker than the final ones, which about makes up for the margin that the test demands.
    passing = ndtr(np.array([candidate.margin for candidate in ladder]))
    exits = max((len(candidate.rule.kept) for candidate in ladder), default=0)
    return float(reference_seconds + passing @ np.diff(seconds)) * per_exit**exits


class _Search:
    def __init__(self, trace: Trace, prices: Prices, budget: Budget, samples: int) -> None:
        self.trace = replace(trace, losses=trace.losses.clamp(max=budget.bound))
        self.prices, self.budget, self.samples = prices, budget, samples

    @cached_property
    def confidence(self) -> Tensor:
        return torch.stack([top_probability(logits) for logits in self.trace.features], 1).nan_to_num(0)

    def given(self, rules: Sequence[Rule]) -> list[Candidate]:
        exits = (rule.replay(self.trace)[0][None] for rule in rules)
        return [c for rule, at in zip(rules, exits, strict=True) for c in self.candidates(rule.kept, [rule.policy], at)]

    def fixed(self, exit: int) -> Candidate:
        margin = self._margins(self.trace.losses[None, :, exit])[0]
        return Candidate(Rule((exit,), Fixed()), self.prices.fixed(exit), float(margin))

    def best_exits(self, seconds_per_loss: float) -> tuple[int, ...]:
        """Add or drop one exit at a time while that pays, judging by the confidence rule at its best threshold."""

        def cost(kept: tuple[int, ...]) -> float:
            _, exits = _sweep(self.confidence[:, kept[:-1]])
            losses, seconds = self._outcomes(kept, Confidence, exits)
            mean, error = self._estimates(losses)
            return float((seconds + seconds_per_loss * (mean + error)).min())

        last = self.trace.exits - 1
        kept, least = (last,), math.inf
        while options := [other for exit in range(last) if len(other := tuple(sorted({*kept} ^ {exit}))) > 1]:
            value, best = min((cost(option), option) for option in options)
            if value * PER_EXIT > least:
                break
            kept, least = best, value  # type: ignore[assignment]
        return kept

    def families(self, kept: tuple[int, ...]) -> Iterator[list[Candidate]]:
        """Each kind of policy on the exits `kept`, over its range of thresholds."""
        subset = self.trace.subset(kept)
        learned = CostAware.fit(subset)
        entropies = torch.stack([relative_entropy(logits) for logits in subset.features[:-1]], 1)
        families: list[tuple[Tensor, Callable[[float], Policy]]] = [
            (self.confidence[:, kept[:-1]], Confidence),
            (-entropies, lambda level: Entropy(-level)),
            (-learned.break_even(subset), lambda level: learned.at_price(-level)),
        ]
        for scores, make in families:
            levels, exits = _sweep(scores)
            yield list(self.candidates(kept, [make(level) for level in levels.tolist()], exits))
        if patient := [Patience(patience) for patience in range(2, len(kept))]:
            yield list(self.candidates(kept, patient, torch.stack([subset.replay(policy) for policy in patient])))

    def candidates(self, kept: tuple[int, ...], policies: Sequence[Policy], exits: Tensor) -> Iterator[Candidate]:
        losses, seconds = self._outcomes(kept, type(policies[0]), exits)
        for policy, time, margin in zip(policies, seconds, self._margins(losses), strict=True):
            yield Candidate(Rule(kept, policy), float(time), float(margin))

    def _outcomes(self, kept: tuple[int, ...], policy: type[Policy], exits: Tensor) -> tuple[Tensor, Floats]:
        """Losses (settings, samples) and seconds (settings,) for `exits` (settings, samples)."""
        reaching = torch.stack([(exits >= k).sum(1) for k in range(len(kept))], 1).double() / exits.shape[1]
        return self.trace.losses[:, kept].T.gather(0, exits), self.prices.seconds(kept, policy, reaching.numpy())

    def _estimates(self, losses: Tensor) -> tuple[Floats, Floats]:
        """A cautious mean for each row of `losses`, and the standard error it will have on the calibration data."""
        variance = losses.var(1).double().numpy() + self.budget.bound**2 / len(self.trace)
        # The best of many rules looks better on tuning data than it is, and most so when its losses vary.
        mean = losses.mean(1).double().clamp(min=0).numpy() + np.sqrt(variance / len(self.trace))
        return mean, np.sqrt(variance / self.samples)

    def _margins(self, losses: Tensor) -> Floats:
        mean, error = self._estimates(losses)
        # A noisy rule must not seem the safer for being noisy when neither is expected to pass.
        typical = math.sqrt(2 * self.budget.tolerance * self.budget.bound / self.samples)
        return (self.budget.tolerance - mean) / np.where(mean < self.budget.tolerance, error, error.clip(max=typical))


def _sweep(scores: Tensor) -> tuple[Tensor, Tensor]:
    """Thresholds for "stop once `scores` (samples, exits - 1) reaches it", and the exits (thresholds, samples)."""
    best_so_far = scores.nan_to_num(-math.inf).cummax(1).values
    first, last = best_so_far[:, 0], best_so_far[:, -1]
    levels = torch.cat([last.quantile(1 - SHARES), first.quantile(1 - SHARES[::2])]).unique()
    return levels, torch.searchsorted(best_so_far, levels.expand(len(scores), -1).contiguous()).T
