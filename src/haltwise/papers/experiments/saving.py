"""What stopping saves: the cost of the cheapest fixed depth that is as good, over a stop rule's own.

A unit is a problem, an image or a task. A depth between two others is a lottery among them.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

from haltwise.core.staged import Nest, Staged, Subset
from haltwise.inference.progress import log
from haltwise.runtimes.base import Runner, Torch
from haltwise.runtimes.timing import benchmark
from haltwise.stopping.rules import Fixed, Rule

T = TypeVar("T")

RESAMPLES = 2000
#: The stop rule's name among the depths that are timed.
OWN = -1


class Account(NamedTuple):
    """Each unit's loss and cost: (units,) under a stop rule, or (units, depths) at every fixed depth."""

    losses: Tensor
    costs: Tensor

    def mean(self) -> "Account":
        return Account(self.losses.double().mean(0), self.costs.double().mean(0))

    def take(self, units: Tensor | slice) -> "Account":
        return Account(self.losses[units], self.costs[units])

    def at(self, exits: Tensor) -> "Account":
        """Pick each unit's loss and cost at its own one of the fixed depths, which `exits` (units,) counts from 0."""
        return Account(*(part.gather(1, exits[:, None])[:, 0] for part in self))


@torch.no_grad()
def work(model: Staged, rule: Rule, example: Nest) -> Tensor:
    """Count the multiply-adds (kept exits,) up to each exit, with the heads and the policy on the way.

    `example` is one row. Only matrix products and convolutions count; the clock sees the rest.
    """
    subset = Subset(model, rule.kept)
    totals = []
    memory = None
    weights = list(rule.policy.state_dict().values())
    with FlopCounterMode(display=False) as counter:
        state = subset.start(example)
        for t in range(subset.exits):
            state = subset.step(t, state)
            output = subset.read(t, state)
            if t < subset.exits - 1:
                seen = subset.observe(t, state, output)
                _, memory = rule.policy.goes_on(t, seen.to(weights[0].device) if weights else seen, memory)
            totals.append(counter.get_total_flops() / 2)
    return torch.tensor(totals)


def runner(runtime: Torch, model: Staged, rule: Rule) -> Runner:
    return runtime.runner(Subset(model, rule.kept), rule.policy)


def fixed_rules(model: Staged) -> list[Rule]:
    return [Rule((exit,), Fixed()) for exit in range(model.exits)]


def fixed_work(model: Staged, example: Nest) -> Tensor:
    """Count the multiply-adds (exits,) of each fixed depth, which reads no other exit and asks no policy."""
    return torch.cat([work(model, rule, example) for rule in fixed_rules(model)])


def cheapest_within(allowed: float, candidates: Sequence[T], account: Callable[[T], Account], fixed: Account) -> T:
    """Choose the cheapest candidate that loses at most `allowed` against the best fixed depth, or else the best."""
    limit = float(fixed.mean().losses.min()) + allowed

    def rank(candidate: T) -> tuple[float, float]:
        loss, cost = account(candidate).mean()
        return max(float(loss), limit), float(cost)

    return min(candidates, key=rank)


def as_good(loss: Tensor, fixed: Account) -> Tensor:
    """Find the cheapest random mix of depths whose mean loss is at most `loss`, or else the best depth.

    The result is each depth's probability (depths,).

    `fixed` holds means (depths,).
    """
    losses, costs = fixed
    loss = loss.maximum(losses.min())
    # Row i, column j: the least chance of depth j, beside depth i, that reaches the loss.
    excess = (losses - loss).clamp(min=0)[:, None]
    chance = (excess / (losses[:, None] - losses)).nan_to_num(0)
    paid = costs[:, None] + chance * (costs - costs[:, None])
    first, second = divmod(int(paid.masked_fill(losses > loss, torch.inf).argmin()), len(losses))
    chances = torch.zeros_like(losses)
    chances[first] += 1 - chance[first, second]
    chances[second] += chance[first, second]
    return chances


def as_costly(own: Account, fixed: Account) -> Account:
    """Mix the two depths around the mean cost of `own` so as to cost the same, or else take the deepest."""
    costs = fixed.mean().costs
    chances = torch.tensor([np.interp(own.mean().costs, costs, depth) for depth in np.eye(len(costs))])
    return Account(fixed.losses.double() @ chances, fixed.costs.double() @ chances)


def saving(own: Account, fixed: Account) -> float:
    loss, cost = own.mean()
    means = fixed.mean()
    return float(as_good(loss, means) @ means.costs / cost)


def figures(own: Account, fixed: Account) -> dict[str, float]:
    """Compute a rule's `saving`, its 95% interval's low end by a paired bootstrap, and its lead over the best depth."""
    units = len(own.losses)
    draws = torch.randint(units, (RESAMPLES, units), generator=torch.Generator().manual_seed(0))
    resampled = torch.tensor([saving(own.take(drawn), fixed.take(drawn)) for drawn in draws])
    found = {
        "saving": saving(own, fixed),
        "saving_low": float(resampled.quantile(0.025)),
        "over_best_depth": float(fixed.mean().losses.min() - own.mean().losses),
    }
    return {name: round(value, 3) for name, value in found.items()}


def clock(
    runner: Callable[[Rule], Runner],
    rule: Rule,
    own: Account,
    fixed: Account,
    batches: Sequence[Nest],
    device: torch.device,
) -> float:
    """Measure the `saving` of `rule` by the clock, on `batches`."""
    chances = as_good(own.mean().losses, fixed.mean())
    depths = chances.nonzero()[:, 0].tolist()
    runners = {depth: runner(Rule((depth,), Fixed())) for depth in depths}
    log.info("Timing the rule. Nothing else should run meanwhile.")
    seconds = benchmark(runners | {OWN: runner(rule)}, batches, device)
    lottery = sum(float(chances[depth]) * sum(seconds[depth]) for depth in depths)
    ratio = round(lottery / sum(seconds[OWN]), 3)
    log.info("By the clock it saves %.2fx.", ratio)
    return ratio
