"""Searching tuning data for stop rules worth testing."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from haltwise.core.loop import Policy
from haltwise.core.trace import Trace
from haltwise.runtimes.profile import Floats, LatencyProfile
from haltwise.selection.bounds import Budget
from haltwise.selection.shortlist import Candidate, Shortlist
from haltwise.stopping.cost_aware import CostAware
from haltwise.stopping.rules import Confidence, Entropy, Fixed, Patience, Rule, normalised_entropy, top_probability

#: Thresholds are tried at which these shares of the samples leave early.
SHARES = torch.cat([torch.linspace(0.05, 0.7, 27), torch.linspace(0.71, 0.995, 39)])
#: Exits are chosen once for each: the share of the reference's time that spending the whole tolerance must save.
THRIFT = (0.1, 0.3, 0.6, 1.2)
#: In a search, one more exit must win this factor in time on tuning data. Smaller gains are noise.
PER_EXIT = 1.03


def best_truncation(trace: Trace, tolerance: float) -> int:
    """The first exit whose mean loss is within `tolerance`, or else the last."""
    within = (trace.losses.mean(0) <= tolerance).nonzero()
    return int(within[0]) if len(within) else trace.exits - 1


def search(trace: Trace, profile: LatencyProfile, budget: Budget, samples: int, more: Sequence[Rule] = ()) -> Shortlist:
    """A classifier's rules that are worth testing on `samples` calibration units.

    `trace` holds tuning data up to the reference's exit, with logits as features and losses counted from the
    reference's. `more` rules, made elsewhere, compete with those that the search finds.
    """
    found = _Search(trace, profile, budget, samples)
    families = [found.given(more)]
    for kept in sorted({found.best_exits(thrift / budget.tolerance) for thrift in THRIFT}):
        if len(kept) > 1:
            families += found.families(kept)
    return Shortlist(found.fixed(), families, PER_EXIT).thinned(budget, samples)


def rank(
    trace: Trace, profile: LatencyProfile, budget: Budget, samples: int, families: Sequence[Sequence[Rule]]
) -> Shortlist:
    """Like `search`, for features of any kind: the fixed exits and the most promising of the given `families`."""
    found = _Search(trace, profile, budget, samples)
    return Shortlist(found.fixed(), list(map(found.given, families))).thinned(budget, samples)


class _Search:
    def __init__(self, trace: Trace, profile: LatencyProfile, budget: Budget, samples: int) -> None:
        self.trace = replace(trace, losses=trace.losses.clamp(max=budget.bound))
        self.profile, self.budget, self.samples, self.whole = profile, budget, samples, profile.fixed(trace.exits - 1)

    @cached_property
    def confidence(self) -> Tensor:
        return torch.stack([top_probability(logits) for logits in self.trace.features], 1).nan_to_num(0)

    def given(self, rules: Sequence[Rule]) -> list[Candidate]:
        exits = (rule.replay(self.trace)[0][None] for rule in rules)
        return [c for rule, at in zip(rules, exits, strict=True) for c in self.candidates(rule.kept, [rule.policy], at)]

    def fixed(self) -> list[Candidate]:
        return [
            Candidate(Rule((exit,), Fixed()), self.profile.fixed(exit) / self.whole, float(risk), float(variance))
            for exit, (risk, variance) in enumerate(zip(*self._estimates(self.trace.losses.T), strict=True))
        ]

    def best_exits(self, cost_per_loss: float) -> tuple[int, ...]:
        """Add or drop one exit at a time while that pays, judging by the confidence rule at its best threshold."""

        def cost(kept: tuple[int, ...]) -> float:
            _, exits = _sweep(self.confidence[:, kept[:-1]])
            losses, costs = self._outcomes(kept, Confidence, exits)
            mean, variance = self._estimates(losses)
            return float((costs + cost_per_loss * (mean + np.sqrt(variance / self.samples))).min())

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
        entropies = torch.stack([normalised_entropy(logits) for logits in subset.features[:-1]], 1)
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
        losses, costs = self._outcomes(kept, type(policies[0]), exits)
        for policy, *figures in zip(policies, costs, *self._estimates(losses), strict=True):
            yield Candidate(Rule(kept, policy), *map(float, figures))

    def _outcomes(self, kept: tuple[int, ...], policy: type[Policy], exits: Tensor) -> tuple[Tensor, Floats]:
        """Losses (settings, samples) and costs (settings,) for `exits` (settings, samples)."""
        reaching = torch.stack([(exits >= k).sum(1) for k in range(len(kept))], 1).double() / exits.shape[1]
        costs = self.profile.seconds(kept, policy, reaching.numpy()) / self.whole
        return self.trace.losses[:, kept].T.gather(0, exits), costs

    def _estimates(self, losses: Tensor) -> tuple[Floats, Floats]:
        """A cautious mean and variance for each row of `losses`."""
        variance = losses.var(1).nan_to_num(0).double().numpy() + self.budget.bound**2 / len(self.trace)
        # The best of many rules looks better on tuning data than it is, and most so when its losses vary.
        mean = losses.mean(1).double().clamp(min=0).numpy() + np.sqrt(variance / len(self.trace))
        return mean, variance


def _sweep(scores: Tensor) -> tuple[Tensor, Tensor]:
    """Thresholds for "stop once `scores` (samples, exits - 1) reaches it", and the exits (thresholds, samples)."""
    best_so_far = scores.nan_to_num(-math.inf).cummax(1).values
    first, last = best_so_far[:, 0], best_so_far[:, -1]
    levels = torch.cat([last.quantile(1 - SHARES), first.quantile(1 - SHARES[::2])]).unique()
    return levels, torch.searchsorted(best_so_far, levels.expand(len(scores), -1).contiguous()).T
