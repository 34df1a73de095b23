"""MAML (Finn, Abbeel and Levine, 2017) as a staged model: a row is a task, and a step is one gradient update."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from haltwise.core.staged import Staged, State
from haltwise.inference.errors import HaltwiseError
from haltwise.tasks.fewshot.episodes import Episodes

BLOCKS = 4
Weights = list[Tensor]


class Adapted(NamedTuple):
    """One row per task. All but the `weights` are from before the last update."""

    episodes: Episodes
    weights: Weights
    #: The support set's pooled features, its loss (rows, 1), and its scores (rows, examples, ways).
    pooled: Tensor
    loss: Tensor
    scores: Tensor


class Maml(Staged):
    """Four blocks of convolution, batch normalisation, ReLU and pooling, and a linear head for up to `ways` classes.

    Tasks run one by one, since each has its own weights and batch statistics. The scale and shift of the normalisation
    do not adapt. Queries are normalised by their own statistics if `transductive`, as published, and otherwise by the
    support set's.
    """

    first_step = 1

    def __init__(
        self,
        ways: int,
        channels: int,
        side: int,
        steps: int,
        rate: float,
        width: int = 64,
        first_order: bool = False,
        transductive: bool = False,
    ) -> None:
        super().__init__(steps)
        self.settings = {"ways": ways, "channels": channels, "side": side, "steps": steps, "rate": rate, "width": width}
        self.rate = rate
        self.width = width
        self.first_order = first_order
        self.transductive = transductive
        # A bias would be removed by the normalisation that follows it.
        sizes = [channels] + [width] * (BLOCKS - 1)
        self.blocks = nn.ParameterList(nn.Conv2d(size, width, 3, bias=False).weight for size in sizes)
        self.scales = nn.Parameter(torch.ones(BLOCKS, width))
        self.shifts = nn.Parameter(torch.zeros(BLOCKS, width))
        self.head = nn.Parameter(torch.zeros(ways, width * (side // 2**BLOCKS) ** 2))
        self.bias = nn.Parameter(torch.zeros(ways))
        self.features = 2 * width + 2

    def embed(self, images: Tensor, weights: Weights | None = None, support: int | None = None) -> Tensor:
        """Features (n, d). The first `support` images, or else all, give the batch statistics."""
        hidden = images
        for kernel, scale, shift in zip((weights or list(self.blocks))[:BLOCKS], self.scales, self.shifts, strict=True):
            # Channels last, since pooling is then several times as fast. `torch.func` allows no `memory_format`.
            hidden = F.conv2d(hidden, kernel, padding=1).movedim(1, 3).contiguous().movedim(3, 1)
            if support is None:
                hidden = F.batch_norm(hidden, None, None, scale, shift, training=True)
            else:
                variance, mean = torch.var_mean(hidden[:support], (0, 2, 3), correction=0, keepdim=True)
                hidden = (hidden - mean) * (scale[:, None, None] / (variance + 1e-5).sqrt()) + shift[:, None, None]
            hidden = F.max_pool2d(hidden, 2).relu()
        return hidden.flatten(1)

    def start(self, inputs: Episodes) -> State:
        rows = len(inputs.labels)
        ways = int(inputs.labels.max()) + 1
        if ways > len(self.bias):
            raise HaltwiseError(
                f"This maml was fitted for at most {len(self.bias)} classes, but got {ways}. Raise --ways, "
                "or use fewshot, which takes any number."
            )
        initial = [*self.blocks, self.head[:ways], self.bias[:ways]]
        nothing = inputs.support.new_zeros(rows, 0)
        return State(Adapted(inputs, [each.expand(rows, *each.shape) for each in initial], nothing, nothing, nothing))

    def step(self, t: int, state: State) -> State:
        old: Adapted = state.rows
        differentiate = torch.func.grad_and_value(self._loss, has_aux=True)
        updated = []
        seen = []
        for support, labels, _, weights in self._tasks(old):
            # With first order, the update is a constant, through which no gradient goes back.
            with torch.set_grad_enabled(torch.is_grad_enabled() and not self.first_order):
                gradients, (loss, (features, scores)) = differentiate(weights, support, labels)
            updated.append([torch.sub(*pair, alpha=self.rate) for pair in zip(weights, gradients, strict=True)])
            padded = F.pad(scores, (0, 0, 0, old.episodes.labels.shape[1] - len(scores)))
            seen.append([each.detach() for each in (self._pooled(features), loss[None], padded)])
        stacked = [torch.stack(each) for each in zip(*updated, strict=True)]
        return State(Adapted(old.episodes, stacked, *map(torch.stack, zip(*seen, strict=True))))

    def read(self, t: int, state: State) -> Tensor:
        """Scores (rows, ways, queries)."""
        return torch.stack([F.linear(features, *head).T for features, head in self._queries(state.rows)])

    @torch.no_grad()
    def observe(self, t: int, state: State, output: Tensor) -> Tensor:
        """The pooled features of the support set and of the queries, the support loss, and the number of examples."""
        now: Adapted = state.rows
        queries = torch.stack([self._pooled(features) for features, _ in self._queries(now)])
        examples = (now.episodes.labels >= 0).sum(1, keepdim=True)
        return torch.cat([now.pooled, queries, (now.loss + 1e-6).log(), examples.log()], 1)

    def _loss(self, weights: Weights, support: Tensor, labels: Tensor) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        features = self.embed(support, weights)
        scores = F.linear(features, *weights[BLOCKS:])
        return F.cross_entropy(scores, labels), (features, scores)

    def _queries(self, now: Adapted) -> Iterator[tuple[Tensor, Weights]]:
        for support, _, queries, weights in self._tasks(now):
            if self.transductive:
                yield self.embed(queries, weights), weights[BLOCKS:]
            else:
                # Recomputed for the backward pass, or the graphs of all exits would be held at once.
                both = checkpoint(self.embed, torch.cat([support, queries]), weights, len(support), use_reentrant=False)
                yield both[len(support) :], weights[BLOCKS:]

    def _tasks(self, now: Adapted) -> Iterator[tuple[Tensor, Tensor, Tensor, Weights]]:
        for support, labels, queries, *weights in zip(*now.episodes, *now.weights, strict=True):
            yield support[labels >= 0], labels[labels >= 0], queries, weights

    def _pooled(self, features: Tensor) -> Tensor:
        return F.softplus(features).reshape(-1, self.width).mean(0)


class PublishedMaml(Maml):
    """Shows its policy what `Scorer` reads: the support set's scores and labels, for up to `examples` of them."""

    examples = 100

    def observe(self, t: int, state: State, output: Tensor) -> Tensor:
        now: Adapted = state.rows
        each = torch.cat([now.scores, now.episodes.labels[..., None]], 2)
        padded = F.pad(each, (0, 0, 0, self.examples - each.shape[1]), value=-1)
        return torch.cat([super().observe(t, state, output)[:, :-2], now.loss, padded.flatten(1)], 1)


class Scorer(nn.Module):
    """The stopping network of Learning to Stop for `PublishedMaml`, shared by all steps. It sees no query's label."""

    def __init__(self, ways: int, width: int) -> None:
        super().__init__()
        self.ways = ways
        self.width = width
        self.pool = nn.Linear(width, 64)
        self.pool_errors = nn.Linear(64, 64)
        self.encode = nn.Sequential(nn.Linear(ways, 64), nn.ELU(), nn.Linear(64, 64))
        self.head = nn.Sequential(nn.Linear(193, 128), nn.ELU(), nn.Linear(128, 1))

    def forward(self, seen: Tensor) -> Tensor:
        support, queries, loss, rest = seen.tensor_split((self.width, 2 * self.width, 2 * self.width + 1), 1)
        scores, labels = rest.unflatten(1, (-1, self.ways + 1)).split(self.ways, 2)
        truth = (labels == torch.arange(self.ways, device=seen.device)).to(seen.dtype)
        real = labels >= 0
        errors = (F.softplus(self.encode(scores) - self.encode(truth)) * real).sum(1) / real.sum(1)
        joined = torch.cat([self.pool(support), self.pool(queries), self.pool_errors(errors), loss], 1)
        logit: Tensor = self.head(joined)
        return logit
