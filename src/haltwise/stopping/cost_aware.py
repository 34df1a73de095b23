"""A learned policy for classifiers: go on only when the chance of a different answer is worth what it costs."""

import copy
import math
from collections.abc import Sequence
from typing import Any, Self, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from haltwise.core.loop import Policy
from haltwise.core.modules import child, own_weights
from haltwise.core.trace import Trace

FIRST_CUES, CUES, HIDDEN = 3, 5, 8
FLOOR = -12.0  # Log-probabilities below this say nothing more.


class CostAware(Policy):
    """Stops at exit t when P(the last exit's class differs) < `price` * `remaining[t]`, the cost still ahead.

    A small network per exit estimates that chance from the two top probabilities, the entropy, and the probability
    that the exit before, and all exits before on average, gave this exit's class. Make one with `CostAware.fit`.
    """

    def __init__(self, price: float, remaining: Sequence[float]) -> None:
        super().__init__()
        self.price, self.remaining = price, list(remaining)
        seeded = torch.Generator().manual_seed(0)
        self.networks = nn.ModuleList(_Network(CUES if t else FIRST_CUES, seeded) for t in range(len(remaining)))

    @classmethod
    def fit(cls, trace: Trace, price: float = 0.1) -> Self:
        """Learn from a trace of logits on samples that the heads were not trained on. No labels are used."""
        policy = cls(price, (trace.costs[-1] - trace.costs[:-1]).tolist()).to(trace.losses.device)
        cues, networks = _all_cues(trace), cast(Sequence[_Network], list(policy.networks))
        changed = torch.stack([logits.argmax(1) != trace.features[-1].argmax(1) for logits in trace.features[:-1]])
        standard = [(seen - seen.mean(0)) / _scale(seen) for seen in cues]
        solver = torch.optim.LBFGS(policy.parameters(), max_iter=60, line_search_fn="strong_wolfe")

        def objective() -> Tensor:
            solver.zero_grad()
            odds = torch.stack([network(seen) for network, seen in zip(networks, standard, strict=True)])
            prior = sum(network.first.square().sum() + network.second.square().sum() for network in networks)
            loss = (F.binary_cross_entropy_with_logits(odds, changed.float(), reduction="sum") + prior) / len(trace)
            loss.backward()
            return loss

        with torch.enable_grad():
            solver.step(objective)
        policy.requires_grad_(False)
        for network, seen in zip(networks, cues, strict=True):
            network.first.div_(_scale(seen)[:, None])
            network.first_bias.sub_(seen.mean(0) @ network.first)
        return policy

    def at_price(self, price: float) -> Self:
        """The same networks at another price: the higher, the sooner rows stop."""
        other = copy.copy(self)
        other.price = price
        return other

    def break_even(self, trace: Trace) -> Tensor:
        """The price (samples, exits - 1) above which each sample would stop at each exit."""
        chances = [network(cues).sigmoid() for network, cues in zip(self.networks, _all_cues(trace), strict=True)]
        return torch.stack([chance / max(left, 1e-9) for chance, left in zip(chances, self.remaining, strict=True)], 1)

    def forward(self, t: int, features: Tensor, memory: Any) -> tuple[Tensor, Any]:
        cues, memory = _cues(t, features, memory)
        limit = min(max(self.price * self.remaining[t], 1e-12), 1 - 1e-12)
        return child(self, "networks", str(t)).forward(cues) < math.log(limit / (1 - limit)), memory


class _Network(nn.Module):
    """From cues (rows, `cues`) to the log odds (rows,) that going on changes the answer."""

    def __init__(self, cues: int, seeded: torch.Generator) -> None:
        super().__init__()
        self.first = nn.Parameter(torch.randn(cues, HIDDEN, generator=seeded) / CUES)
        self.first_bias = nn.Parameter(torch.zeros(HIDDEN))
        self.second = nn.Parameter(torch.randn(HIDDEN, generator=seeded) / HIDDEN)
        self.second_bias = nn.Parameter(torch.zeros(1))

    def forward(self, cues: Tensor) -> Tensor:
        first, first_bias, second, second_bias = own_weights(self)
        return torch.addmv(second_bias, torch.addmm(first_bias, cues, first).tanh(), second)


def _scale(cues: Tensor) -> Tensor:
    return cues.std(0) + 0.1


def _cues(t: int, logits: Tensor, memory: Any) -> tuple[Tensor, Any]:
    """What the networks read (rows, up to CUES), and the memory: the last log-probabilities, and the sum of all."""
    log_p = logits.log_softmax(1, dtype=torch.float32).clamp(min=FLOOR)
    top, classes = log_p.topk(2)
    entropy = (log_p.exp() * log_p).sum(1, keepdim=True)
    if memory is None:
        return torch.cat([top, entropy], 1), (log_p, log_p)
    previous, total = memory
    answer = classes.narrow(1, 0, 1)
    cues = torch.cat([top, entropy, previous.gather(1, answer), total.gather(1, answer) / t], 1)
    return cues, (log_p, total + log_p)


def _all_cues(trace: Trace) -> list[Tensor]:
    cues, memory = [], None
    for t, logits in enumerate(trace.features[:-1]):
        seen, memory = _cues(t, logits, memory)
        cues.append(seen.nan_to_num())
    return cues
