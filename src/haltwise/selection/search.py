"""Searching tuning data for stop rules worth testing."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor
from torch.optim.lr_scheduler import CosineAnnealingLR

from haltwise.core.loop import Policy
from haltwise.core.trace import Trace
from haltwise.models.cascade import costs_along
from haltwise.outputs.base import Output
from haltwise.runtimes.profile import Floats, LatencyProfile
from haltwise.selection.bounds import RiskLimit
from haltwise.selection.shortlist import WIDER, Candidate, Shortlist
from haltwise.stopping.learned import LearnedPolicy
from haltwise.stopping.rules import Fixed, Rule
from haltwise.training.methods import imitate
from haltwise.training.objectives import ForwardKL, ReverseKL, cost_prior, log_oracle
from haltwise.training.recipe import Recipe

#: Thresholds are tried at which these shares of the samples leave early.
SHARES = torch.cat([torch.linspace(0.05, 0.7, 27), torch.linspace(0.71, 0.995, 39)])
#: Exits are chosen once for each of these multiples of the tolerance, since tuning data only estimate a loss.
ALLOWANCES = (0.7, 1.5, *WIDER)
#: In a search, one more exit must win this factor in time on tuning data. Smaller gains are noise.
PER_EXIT = 1.03
#: The thresholds of a learned policy, from the safest to the boldest.
THRESHOLDS = torch.linspace(6, -5, 34).sigmoid().tolist()


def learn_to_stop(
    trace: Trace,
    price: float,
    beta: float,
    steps: int,
    seed: int,
    rare: float = 0.01,
    kind: type[ReverseKL | ForwardKL] = ReverseKL,
) -> list[Rule]:
    """Learn a policy by Stage II, and return its rule at each of the `THRESHOLDS`, or no rules.

    The prior charges `price` for the whole model.

    Exits at which the oracle stops no more than the share `rare` are not worth asking the policy at, and are dropped.
    Reverse KL minimises the expected loss itself, and so minds a costly mistake more than a cheap one.
    """
    stops = log_oracle(trace.losses, beta, cost_prior(trace.costs, price, beta)).exp().mean(0)
    kept = (*(t for t in range(trace.exits - 1) if stops[t] > rare), trace.exits - 1)
    if len(kept) == 1:
        return []
    trace = replace(trace, features=[seen.nan_to_num(0, 0, 0) for seen in trace.features]).subset(kept)
    policy = LearnedPolicy.for_trace(trace)
    recipe = Recipe(
        steps=steps, batch_size=256, lr=3e-3, schedule=CosineAnnealingLR, clip=1.0, seed=seed, precision="no"
    )
    imitate(policy, kind(beta, cost_prior(trace.costs, price, beta)), trace, replace(recipe, device="cpu", local=True))
    policy.requires_grad_(False)
    return [Rule(kept, policy.using("cumulative", threshold)) for threshold in THRESHOLDS]


def blank_policy(trace: Trace) -> LearnedPolicy:
    """Make an untrained policy for every exit, like those of `learn_to_stop`, so that it can be timed."""
    features = [seen[:8].nan_to_num(0, 0, 0) for seen in trace.features]
    return LearnedPolicy.for_trace(Trace(trace.losses[:8], features, trace.costs)).using("cumulative")


@dataclass(frozen=True)
class Search:
    """A search on tuning data for the stop rules that are worth testing.

    `trace` goes up to the reference's exit, with losses counted from the reference's.

    The rules are for a test on `samples` calibration units.
    """

    trace: Trace
    profile: LatencyProfile
    limit: RiskLimit
    samples: int
    #: The exits at which the whole reference answers, in any precision.
    static: Sequence[int] = ()
    #: The seconds that the reference takes for a batch, if not those of the last exit, and that preparing one takes.
    whole: float | None = None
    preparing: float = 0.0
    #: Whether the runtime can serve these exits together.
    can_serve: Callable[[Sequence[int]], bool] = bool
    #: Whether the last exit, if it is static, gives the reference's own logits, and so needs no test.
    ends_exactly: bool = True
    #: Whether a close call loses next to nothing, so that rounding the reference cannot lose a whole unit unseen.
    is_graded: bool = False
    #: Where an exit (samples, exits) changes a decision on a probability, if the answers have probabilities.
    upsets: Tensor | None = None

    def shortlist(self, families: Sequence[Sequence[Rule]], original: Trace, output: Output | None = None) -> Shortlist:
        """Shortlist the fixed exits and the most promising of the `families`, including those of any `output`.

        `original` is like `trace`, but of the original model where a copy was tuned.
        """
        ranked = [self._given(rules) for rules in families if rules]
        if output is not None and self.trace.exits > 1:
            ranked += self._families_of(output)
        first = self.profile.starts[-1]
        within = (original.losses[:, first:].mean(0) <= self.limit.tolerance).nonzero()
        truncation = first + int(within[0]) if len(within) else original.exits - 1
        per_exit = 1.0 if output is None else PER_EXIT
        shortlist = Shortlist(self._fixed(), ranked, truncation, self.profile.rows[-1], per_exit)
        return shortlist.thinned(self.limit, self.samples)

    def _may_lose_all(self, exit: int) -> bool:
        """Tell whether that exit may lose a whole unit on data other than the tuning rows."""
        return not (self.is_graded and exit in self.static)

    def _fixed(self) -> list[Candidate]:
        unseen = np.array([self._may_lose_all(exit) for exit in range(self.trace.exits)], float)
        risks, variances = self._estimates(self.trace.losses.T, unseen)
        if self.ends_exactly and self.trace.exits - 1 in self.static:
            risks[-1] = variances[-1] = 0
        candidates = []
        for exit in range(self.trace.exits):
            rule = Rule((exit,), Fixed(), is_static=exit in self.static)
            cost = float(self._share(self.profile.fixed(exit)))
            candidates.append(Candidate(rule, cost, float(risks[exit]), float(variances[exit])))
        return candidates

    def _given(self, rules: Sequence[Rule]) -> list[Candidate]:
        exits = torch.stack([rule.replay(self.trace)[0] for rule in rules])
        return self._candidates(rules[0].kept, [rule.policy for rule in rules], exits)

    def _families_of(self, output: Output) -> list[list[Candidate]]:
        subsets = set()
        frontier = cache(partial(self._frontier, self._certainty(output)))
        for last in self._last_exits():
            for factor in ALLOWANCES:
                subsets.add(_best_exits(frontier, last, factor * self.limit.tolerance, self.can_serve))
        families = []
        for kept in sorted(kept for kept in subsets if len(kept) > 1):
            for family in output.families(self._subset(kept)):
                thresholds, exits = _sweep(family.scores)
                families.append(self._candidates(kept, list(map(family.policy, thresholds.tolist())), exits))
        return families + self._paired(families)

    def _certainty(self, output: Output) -> Tensor:
        """Score how safe it looks (rows, exits - 1) to stop at each early exit.

        Each model is judged alone, as the others may not be kept.
        """
        last = self.trace.exits - 1
        models = [range(start, end) for start, end in pairwise([*self.profile.starts, last])]
        return torch.cat([output.certainty(self._subset([*exits, last])) for exits in models if exits], 1)

    def _paired(self, families: Sequence[list[Candidate]]) -> list[list[Candidate]]:
        """Prefix each family that ends short of the reference, whose rules may all fail, with another's safe end.

        Two families err on different samples, so a list that went back and forth between them would end early.
        """
        last = self.trace.exits - 1
        backed = [family for family in families if family[0].rule.kept[-1] == last]
        alone = [family for family in families if family[0].rule.kept[-1] != last]
        least = [min(each.risk for each in family) for family in alone]
        return [
            [each for each in safer if each.risk < risk] + faster
            for safer in backed
            for faster, risk in zip(alone, least, strict=True)
        ]

    def _last_exits(self) -> list[int]:
        """List where a rule may end: at the reference, or at the end of a model that may be good enough alone."""
        ends = [start - 1 for start in self.profile.starts if start > 1]
        good = [end for end in ends if self.trace.losses[:, end].mean() <= WIDER[1] * self.limit.tolerance]
        return [*good, self.trace.exits - 1]

    def _subset(self, kept: Sequence[int]) -> Trace:
        costs = costs_along(kept, self.trace.costs.tolist(), self.profile.starts)
        return replace(self.trace.subset(kept), costs=torch.tensor(costs))

    def _frontier(self, certainty: Tensor, kept: tuple[int, ...]) -> tuple[Floats, Floats]:
        """Give the cost and a cautious loss of the exits `kept`, at each threshold on `certainty`.

        No certificate covers changed decisions by default, so an exit has to save 1% of the time for each 1% of those.
        """
        _, exits = _sweep(certainty[:, kept[:-1]])
        losses, costs = self._outcomes(kept, next(iter(self.profile.policies)), exits)
        mean, variance = self._estimates(losses)
        if self.upsets is not None:
            costs = costs * (1 + self.upsets[:, kept].T.gather(0, exits).double().mean(1).numpy())
        return costs, mean + np.sqrt(variance / self.samples)

    def _candidates(self, kept: tuple[int, ...], policies: Sequence[Policy], exits: Tensor) -> list[Candidate]:
        losses, costs = self._outcomes(kept, type(policies[0]), exits)
        # Of rules that lose alike on tuning data, the one that lets fewer leave early is the safer.
        early = (exits < len(kept) - 1).double().mean(1).numpy()
        at_end = self._may_lose_all(kept[-1]) if kept[-1] < self.trace.exits - 1 else 0
        risks, variances = self._estimates(losses, early + at_end)
        return [
            Candidate(Rule(kept, policy), float(costs[k]), float(risks[k]), float(variances[k]))
            for k, policy in enumerate(policies)
        ]

    def _outcomes(self, kept: tuple[int, ...], policy: type[Policy], exits: Tensor) -> tuple[Tensor, Floats]:
        """Compute the losses (settings, samples) and costs (settings,) of stopping at `exits` (settings, samples)."""
        reaching = torch.stack([(exits >= k).sum(1) for k in range(len(kept))], 1).double() / exits.shape[1]
        costs = self._share(self.profile.seconds(kept, policy, reaching.numpy()))
        return self.trace.subset(kept).loss_at(exits), costs

    def _estimates(self, losses: Tensor, unseen: Floats | float = 1.0) -> tuple[Floats, Floats]:
        """Estimate a cautious mean and variance for each row of `losses`, allowing for so many `unseen` full losses."""
        cap = self.limit.loss.cap
        losses = losses.nan_to_num(cap).clamp(max=cap)
        spread = losses.var(1, correction=min(len(self.trace) - 1, 1))  # One unit has no variance to correct.
        variance = spread.nan_to_num(0).double().numpy() + np.maximum(unseen, SHARES[0].item()) * cap**2 / len(
            self.trace
        )
        # The best of many rules looks better on tuning data than it is, and most so when its losses vary.
        mean = losses.mean(1).double().clamp(min=0).numpy() + np.sqrt(variance / len(self.trace))
        return mean, variance

    def _share(self, seconds: Floats | float) -> Floats:
        """Convert the model's `seconds` to the time from raw inputs to answers, as a share of the reference's."""
        whole = self.whole or self.profile.fixed(self.trace.exits - 1)
        return np.asarray((seconds + self.preparing) / (whole + self.preparing))


def _best_exits(
    frontier: Callable[[tuple[int, ...]], tuple[Floats, Floats]],
    last: int,
    allowed: float,
    can_serve: Callable[[Sequence[int]], bool],
) -> tuple[int, ...]:
    """Choose the exits before the `last` whose `frontier` has the cheapest point that loses no more than `allowed`.

    It adds or drops one exit at a time while that pays, and otherwise tries one in the place of another.
    """

    def cost(kept: tuple[int, ...]) -> float:
        if len(kept) == 1 or not can_serve(kept):
            return math.inf
        costs, losses = frontier(kept)
        # A point that loses too much counts as slower than the reference, and the more so the more it loses.
        return float(np.where(losses <= allowed, costs, 1 + losses / allowed).min()) * PER_EXIT ** len(kept)

    def toggled(*exits: int) -> tuple[int, ...]:
        return tuple(sorted({*kept} ^ {*exits}))

    kept: tuple[int, ...] = (last,)
    while True:
        best = min(map(toggled, range(last)), key=cost)
        if not cost(best) < cost(kept):
            best = min((toggled(old, new) for old in kept[:-1] for new in range(last)), key=cost, default=kept)
            if not cost(best) * PER_EXIT < cost(kept):
                return kept
        kept = best


def _sweep(scores: Tensor) -> tuple[Tensor, Tensor]:
    """Choose thresholds for "stop once `scores` (samples, exits - 1) reaches it", and find the exits that they give.

    The exits are (thresholds, samples).
    """
    best_so_far = scores.nan_to_num(-math.inf).cummax(1).values
    at_first = best_so_far[:, 0].quantile(1 - SHARES[::2])
    by_last = best_so_far[:, -1].quantile(1 - SHARES)
    thresholds = torch.cat([by_last, at_first]).unique()
    return thresholds, torch.searchsorted(best_so_far, thresholds.expand(len(scores), -1).contiguous()).T
