"""A learned policy for logits: go on only when the expected change of the answer is worth what it costs."""

import copy
import math
from collections.abc import Callable, Sequence
from typing import Any, Self, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from haltwise.core.loop import Policy
from haltwise.core.modules import child, own_weights
from haltwise.core.staged import Nest
from haltwise.core.trace import Trace
from haltwise.stopping.rules import PerExit, tempered

#: The number of cues at the first exit and at later ones, and the width of the networks that read them.
FIRST_CUES = 3
CUES = 5
HIDDEN = 8
#: The chance that a row that nearly stopped at one exit goes on past the next.
GOING_ON = 0.3
FLOOR = -12.0  # Log-probabilities below this say nothing more.
SMALL = 1e-4
NEVER = 1e9

#: What the last exit gave, and the sum of what all exits so far gave.
Memory = tuple[Tensor, ...] | None


class CostAware(Policy):
    """Stops at exit t when P(the last exit's class differs) < `price` * `remaining[t]`, the cost still ahead.

    A small network per exit estimates that chance from the two top probabilities, the entropy, and the probability
    that the exit before, and all exits before on average, gave this exit's class. Make one with `CostAware.fit`.
    Logits are first divided by `temperature`: one number, or one per exit.
    """

    def __init__(self, price: float, remaining: Sequence[float], temperature: PerExit = 1.0) -> None:
        super().__init__()
        self.temperature = temperature
        self.price = price
        self.remaining = list(remaining)
        seeded = torch.Generator().manual_seed(0)
        self.networks = nn.ModuleList(_Network(CUES if t else FIRST_CUES, seeded) for t in range(len(remaining)))

    @classmethod
    def fit(cls, trace: Trace, price: float = 0.1, changes: Tensor | None = None, **settings: Any) -> Self:
        """Learn from a trace of logits on samples that the heads were not trained on. No labels are used.

        `changes` (samples, exits), from 0 to 1, say how far each answer is from the last exit's, if not by its class.
        """
        policy = cls(price, (trace.costs[-1] - trace.costs[:-1]).tolist(), **settings).to(trace.losses.device)
        networks = cast(Sequence[_Network], list(policy.networks))
        wanted = policy._changes(trace) if changes is None else changes[:, :-1].T.clamp(0, 1)
        cues = policy._all_cues(trace)
        standardised = [(seen - seen.mean(0)) / policy._scale(seen) for seen in cues]
        solver = torch.optim.LBFGS(policy.parameters(), max_iter=60, line_search_fn="strong_wolfe")

        def objective() -> Tensor:
            solver.zero_grad()
            odds = torch.stack([network(seen) for network, seen in zip(networks, standardised, strict=True)])
            prior = sum(network.first.square().sum() + network.second.square().sum() for network in networks)
            loss = (F.binary_cross_entropy_with_logits(odds, wanted, reduction="sum") + prior) / len(trace)
            loss.backward()
            return loss

        with torch.enable_grad():
            solver.step(objective)
        policy.requires_grad_(False)
        for network, seen in zip(networks, cues, strict=True):
            network.first.div_(policy._scale(seen)[:, None])
            network.first_bias.sub_(seen.mean(0) @ network.first)
        return policy

    def at_price(self, price: float) -> Self:
        """Return a policy with the same networks at another price: the higher, the sooner rows stop."""
        other = copy.copy(self)
        other.price = price
        return other

    def expecting_exits(self) -> Self:
        """Return a policy with the same networks that weighs the cost likely to lie ahead, not all that could."""
        remaining = list(self.remaining)
        for t in reversed(range(len(remaining) - 1)):
            remaining[t] = self.remaining[t] - self.remaining[t + 1] + GOING_ON * remaining[t + 1]
        other = copy.copy(self)
        other.remaining = remaining
        return other

    def break_even(self, trace: Trace) -> Tensor:
        """Compute the price (samples, exits - 1) above which each sample would stop at each exit."""
        prices = []
        for network, cues, remaining in zip(self.networks, self._all_cues(trace), self.remaining, strict=True):
            prices.append(network(cues).sigmoid() / max(remaining, 1e-9))
        return torch.stack(prices, 1)

    def forward(self, t: int, features: Tensor, memory: Memory) -> tuple[Tensor, Memory]:
        cues, memory = self._cues(t, features, memory)
        return self._is_settled(t, cues), memory

    def _is_settled(self, t: int, cues: Tensor) -> Tensor:
        limit = min(max(self.price * self.remaining[t], 1e-12), 1 - 1e-12)
        odds: Tensor = child(self, "networks", str(t)).forward(cues)
        return odds < math.log(limit / (1 - limit))

    def _changes(self, trace: Trace) -> Tensor:
        """Measure how much the last exit would change each early one's answer (exits - 1, samples), from 0 to 1."""
        final = trace.features[-1].argmax(1)
        return torch.stack([logits.argmax(1) != final for logits in trace.features[:-1]]).float()

    def _cues(self, t: int, logits: Tensor, memory: Memory) -> tuple[Tensor, Memory]:
        """Compute the cues that the networks read (rows, up to CUES), and the next memory."""
        log_p = tempered(logits, self.temperature, t).log_softmax(1, dtype=torch.float32).clamp(min=FLOOR)
        top, classes = log_p.topk(2)
        entropy = (log_p.exp() * log_p).sum(1, keepdim=True)
        if memory is None:
            return torch.cat([top, entropy], 1), (log_p, log_p)
        previous, total = memory
        answer = classes.narrow(1, 0, 1)
        cues = torch.cat([top, entropy, previous.gather(1, answer), total.gather(1, answer) / t], 1)
        return cues, (log_p, total + log_p)

    def _scale(self, cues: Tensor) -> Tensor:
        return cues.std(0) + 0.1

    def _all_cues(self, trace: Trace) -> list[Tensor]:
        cues = []
        memory = None
        for t, logits in enumerate(trace.features[:-1]):
            seen, memory = self._cues(t, logits, memory)
            cues.append(seen.nan_to_num())
        return cues


class CostAwareScore(CostAware):
    """`CostAware` for a model with one logit. It reads the logit, and how far that is from the earlier exits'.

    The losses of the trace that it is fitted on say how much each answer changes, from 0 to 1.
    """

    def _changes(self, trace: Trace) -> Tensor:
        return trace.losses[:, :-1].T.clamp(0, 1)

    def _cues(self, t: int, logits: Tensor, memory: Memory) -> tuple[Tensor, Memory]:
        logit = logits.float()
        own = [logit, logit.abs(), logit.square()]
        if memory is None:
            return torch.cat(own, 1), (logit, logit)
        previous, total = memory
        cues = torch.cat([*own, (logit - previous).abs(), (logit - total / t).abs()], 1)
        return cues, (logit, total + logit)

    def _scale(self, cues: Tensor) -> Tensor:
        # A score may be in any unit, so only a constant cue gets a fixed scale.
        spread = cues.std(0)
        return torch.where(spread > 1e-6 * cues.abs().mean(0), spread, 1.0)


class CostAwareSet(CostAwareScore):
    """`CostAware` for labels that each have a logit. It reads their nearness to the `boundary`, and their movement."""

    def __init__(
        self, price: float, remaining: Sequence[float], boundary: float = 0.0, temperature: PerExit = 1.0
    ) -> None:
        super().__init__(price, remaining, temperature)
        self.boundary = boundary

    def _cues(self, t: int, logits: Tensor, memory: Memory) -> tuple[Tensor, Memory]:
        p = tempered(logits.float() - self.boundary, self.temperature, t).sigmoid()
        doubt = torch.minimum(p, 1 - p)
        own = [(doubt.sum(1) + SMALL).log(), doubt.amax(1), p.amax(1)]
        if memory is None:
            return torch.stack(own, 1), (p, p)
        previous, total = memory
        return torch.stack([*own, (p - previous).abs().amax(1), (p - total / t).abs().amax(1)], 1), (p, total + p)


class CostAwareTags(CostAwareScore):
    """`CostAware` for a row of words. It reads three sums over them (rows, 3), and how two of those have moved."""

    def _cues(self, t: int, sums: Tensor, memory: Memory) -> tuple[Tensor, Memory]:
        if memory is None:
            return sums, (sums,)
        moved = sums - memory[0]
        return torch.cat([sums, moved[:, :1], moved[:, 2:].abs()], 1), (sums,)


class CostAwareRanking(CostAwareScore):
    """Drops a candidate whose chance to matter is not worth its cost, and stops the best once it has no rival left.

    Features (rows, 2) are a candidate's score and the number of its query, whose rows must be side by side. It reads
    how far the score is below the best and the `top_k`-th of those that are still there.
    """

    def __init__(self, price: float, remaining: Sequence[float], top_k: int = 10) -> None:
        super().__init__(price, remaining)
        self.top_k = top_k

    def forward(self, t: int, features: Tensor, memory: Memory) -> tuple[Tensor, Memory]:
        # A replay keeps the rows that a run drops, so it has to know them.
        is_there = torch.ones_like(features[:, 0], dtype=torch.bool) if memory is None else memory[2]
        standing = _Standing(features, is_there, self.top_k)
        cues, memory = self._relative_cues(t, standing, memory)
        is_rival = is_there & ~standing.leads & ~self._is_settled(t, cues)
        # A lone candidate goes to the end: its score is all that there is to learn.
        goes_on = is_rival | (standing.leads & ((standing.total(is_rival) > 0) | (standing.count == 1)))
        return ~goes_on, (*memory, goes_on)

    def break_even(self, trace: Trace) -> Tensor:
        """Compute the price above which each row would stop at each exit, as if those that left kept their ranks."""
        prices = super().break_even(trace)
        so_far = prices.cummin(1).values
        for t, features in enumerate(trace.features[:-1]):
            standing = _Standing(features, torch.ones(len(features), dtype=torch.bool), self.top_k)
            rivals = so_far[:, t].masked_fill(standing.leads, 0)
            last = torch.zeros_like(rivals).scatter_reduce(0, standing.query, rivals, "amax")[standing.query]
            prices[:, t] = prices[:, t].where(~standing.leads, last.masked_fill(standing.count == 1, NEVER))
        return prices

    def _cues(self, t: int, features: Tensor, memory: Memory) -> tuple[Tensor, Memory]:
        standing = _Standing(features, torch.ones_like(features[:, 0], dtype=torch.bool), self.top_k)
        return self._relative_cues(t, standing, memory)

    def _relative_cues(self, t: int, standing: "_Standing", memory: Memory) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        behind = standing.best - standing.score
        own = [behind, (standing.kth - standing.score).relu(), standing.score]
        if memory is None:
            return torch.stack(own, 1), (behind, behind)
        return torch.stack([*own, memory[0], memory[1] / t], 1), (behind, memory[1] + behind)


class _Standing:
    """Says how each row (rows,) stands among the candidates of its query that are still there."""

    def __init__(self, features: Tensor, is_there: Tensor, top_k: int) -> None:
        self.score = features[:, 0]
        numbers = features[:, 1]
        places = torch.ones_like(numbers, dtype=torch.long).cumsum(0) - 1
        self.query = (numbers != numbers[(places - 1).clamp(min=0)]).long().cumsum(0)
        self.count = self.total(is_there)
        sizes = torch.zeros_like(places).scatter_add(0, self.query, torch.ones_like(places))
        first = (sizes.cumsum(0) - sizes)[self.query]
        # One sort orders every query, in whole numbers since not every device has float64.
        steps = (1e4 * self.score).clamp(-NEVER, NEVER).where(is_there, -2 * NEVER).long()
        order = (self.query * 2**32 - steps).argsort()
        self.leads = is_there & (order[first] == places)
        self.best = self.score[order[first]]
        self.kth = self.score[order[first + self.count.clamp(1, top_k) - 1]]

    def total(self, flags: Tensor) -> Tensor:
        """Count, for each row, the rows of its query that have their flag set."""
        return torch.zeros_like(self.query).scatter_add(0, self.query, flags.long())[self.query]


class Observing(Policy):
    """Runs a `policy` that was fitted on `observe(logits, context)`, where `context` is one of the model's inputs."""

    def __init__(self, policy: Policy, observe: Callable[[Tensor, Tensor], Tensor], context: str) -> None:
        super().__init__()
        self.policy = policy
        self.observe = observe
        self.context = context

    def forward(self, t: int, features: Tensor, memory: Nest) -> tuple[Tensor, Nest]:
        context, inner = (memory, None) if t == 0 else memory
        stop, inner = self.policy.forward(t, self.observe(features, context), inner)
        return stop, (context, inner)


class _Network(nn.Module):
    """Maps cues (rows, `cues`) to the log odds (rows,) that going on changes the answer."""

    def __init__(self, cues: int, seeded: torch.Generator) -> None:
        super().__init__()
        self.first = nn.Parameter(torch.randn(cues, HIDDEN, generator=seeded) / CUES)
        self.first_bias = nn.Parameter(torch.zeros(HIDDEN))
        self.second = nn.Parameter(torch.randn(HIDDEN, generator=seeded) / HIDDEN)
        self.second_bias = nn.Parameter(torch.zeros(1))

    def forward(self, cues: Tensor) -> Tensor:
        first, first_bias, second, second_bias = own_weights(self)
        return torch.addmv(second_bias, torch.addmm(first_bias, cues, first).tanh(), second)
