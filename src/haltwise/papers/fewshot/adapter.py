"""A head on fixed features that starts from the class prototypes, and improves by learned gradient steps."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from haltwise.core.staged import Staged, State
from haltwise.papers.fewshot.episodes import Episodes


class Adaptation(NamedTuple):
    """The adapter's state, with one row per task. Features are centred and of unit length."""

    support: Tensor
    queries: Tensor
    #: (rows, ways, examples): 1 / shots where the example is of the class, and else 0.
    shares: Tensor
    #: (rows, ways, d)
    prototypes: Tensor
    weights: Tensor
    #: (rows, ways, 1): a prototype of few examples is off centre, which lowers every cosine with it.
    bias: Tensor


class Adapter(Staged):
    """A head whose exit t follows t steps. It takes any number of classes and features, and weighs classes alike.

    A query meets only the finished head, so neither the steps nor the stop depend on the queries.
    """

    first_step = 0
    features = 6

    def __init__(self, steps: int) -> None:
        super().__init__(steps + 1)
        self.settings = {"steps": steps}
        self.centring = nn.Parameter(torch.tensor(0.5))
        self.scarcity = nn.Parameter(torch.tensor(0.0))
        self.log_rates = nn.Parameter(torch.full((steps,), -1.5))
        self.pulls = nn.Parameter(torch.zeros(steps))
        #: The log sharpness of the softmax that the steps descend, and of the answer at each exit.
        self.log_inner = nn.Parameter(torch.tensor(math.log(6.0)))
        self.log_sharpness = nn.Parameter(torch.full((steps + 1,), math.log(15.0)))

    def start(self, inputs: Episodes) -> State:
        members = _members(inputs.labels)
        shots = members.sum(2, keepdim=True).clamp(min=1)
        shares = members / shots
        support = F.normalize(inputs.support, dim=2)
        queries = F.normalize(inputs.queries, dim=2)
        centre = self.centring * (shares @ support).mean(1, keepdim=True)
        support = F.normalize(support - centre, dim=2)
        queries = F.normalize(queries - centre, dim=2)
        prototypes = F.normalize(shares @ support, dim=2)
        return State(Adaptation(support, queries, shares, prototypes, prototypes, self.scarcity / (10 * shots)))

    def step(self, t: int, state: State) -> State:
        if t == 0:
            return state
        head: Adaptation = state.rows
        gradient = torch.func.grad(lambda weights: self._losses(head, weights).sum())(head.weights)
        pull = self.pulls[t - 1] * (head.weights - head.prototypes)
        return State(head._replace(weights=head.weights - self.log_rates[t - 1].exp() * gradient - pull))

    def read(self, t: int, state: State) -> Tensor:
        """Score the queries (rows, ways, queries) by the head after `t` steps."""
        head: Adaptation = state.rows
        return self.log_sharpness[t].exp() * torch.baddbmm(head.bias, head.weights, head.queries.mT)

    def observe(self, t: int, state: State, output: Tensor) -> Tensor:
        """Show the policy the support loss, least and mean shots, ways, how near classes lie, and the head's move."""
        head: Adaptation = state.rows
        shots = (head.shares > 0).sum(2).clamp(min=1).log()
        ways = head.shares.shape[1]
        nearest = (head.prototypes @ head.prototypes.mT).topk(2).values[..., 1].mean(1)
        moved = (head.weights - head.prototypes).square().sum(2).mean(1)
        loss = self._losses(head, head.weights).mean(1)
        return torch.stack([loss, shots.amin(1), shots.mean(1), loss * 0 + math.log(ways), nearest, moved], 1)

    def _losses(self, head: Adaptation, weights: Tensor) -> Tensor:
        """Compute each class's mean cross-entropy (rows, ways) on the support set, over its softmax's sharpness."""
        sharpness = self.log_inner.exp()
        return -(head.shares * (sharpness * weights @ head.support.mT).log_softmax(1)).sum(2) / sharpness


def nearest_prototype(episodes: Episodes) -> Tensor:
    """Score queries (rows, ways, queries) with no adaptation, by the cosine between each and each class's mean."""
    prototypes = _members(episodes.labels).to(episodes.support) @ F.normalize(episodes.support, dim=2)
    return F.normalize(prototypes, dim=2) @ F.normalize(episodes.queries, dim=2).mT


def _members(labels: Tensor) -> Tensor:
    """Mark whether each example is of each class, as (rows, ways, examples)."""
    return labels[:, None] == torch.arange(int(labels.max()) + 1).to(labels)[:, None]
