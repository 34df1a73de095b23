"""MAML (Finn, Abbeel and Levine, 2017) as a staged model: a row is a task, and a step is one gradient update."""

from collections.abc import Callable
from itertools import groupby
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from haltwise.core.staged import Staged, State, take_rows
from haltwise.inference.errors import HaltwiseError
from haltwise.papers.fewshot.episodes import Episodes

BLOCKS = 4
Weights = list[Tensor]


class Adapted(NamedTuple):
    """MAML's state, with one row per task. All but the `weights` are from before the last update."""

    episodes: Episodes
    weights: Weights
    #: The support set's pooled features, its loss (rows, 1), and its scores (rows, examples, ways).
    pooled: Tensor
    loss: Tensor
    scores: Tensor


class Maml(Staged):
    """Four blocks of convolution, batch normalisation, ReLU and pooling, and a linear head for up to `ways` classes.

    Each task has its own weights and batch statistics. The scale and shift of the normalisation do not adapt. Queries
    are normalised by their own statistics if `transductive`, as published, and otherwise by the support set's.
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

    def embed(self, images: Tensor, weights: Weights, support: int | None = None) -> Tensor:
        """Embed `images` (tasks, n, ...) as features (tasks, n, d), by each task's own `weights`.

        A task's first `support` images, or else all, give its batch statistics.
        """
        tasks = len(images)
        hidden = images.transpose(0, 1).flatten(1, 2)  # Each task is a group of channels.
        layers = zip(weights[:BLOCKS], self.scales.repeat(1, tasks), self.shifts.repeat(1, tasks), strict=True)
        for kernels, scale, shift in layers:
            hidden = F.conv2d(hidden, kernels.flatten(0, 1), padding=1, groups=tasks)
            # Channels last, since pooling is then several times as fast. `torch.func` allows no `memory_format`.
            hidden = hidden.movedim(1, 3).contiguous().movedim(3, 1)
            if support is None:
                hidden = F.batch_norm(hidden, None, None, scale, shift, training=True)
            else:
                variance, mean = torch.var_mean(hidden[:support], (0, 2, 3), correction=0, keepdim=True)
                hidden = (hidden - mean) * (scale[:, None, None] / (variance + 1e-5).sqrt()) + shift[:, None, None]
            hidden = F.max_pool2d(hidden, 2).relu()
        return hidden.reshape(len(hidden), tasks, -1).transpose(0, 1)

    def embed_unadapted(self, images: Tensor) -> Tensor:
        """Embed `images` as features (n, d), by the weights from before any adaptation."""
        return self.embed(images[None], [kernel[None] for kernel in self.blocks])[0]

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
        differentiate = torch.func.grad(self._loss, has_aux=True)

        def update(tasks: Episodes, weights: Weights) -> list[Tensor]:
            # With first order, the update is a constant, through which no gradient goes back.
            with torch.set_grad_enabled(torch.is_grad_enabled() and not self.first_order):
                gradients, (features, losses, scores) = differentiate(weights, tasks.support, tasks.labels)
            updated = [torch.sub(*pair, alpha=self.rate) for pair in zip(weights, gradients, strict=True)]
            padded = F.pad(scores, (0, 0, 0, old.episodes.labels.shape[1] - scores.shape[1]))
            return [*updated, self._pooled(features.detach()), losses.detach(), padded.detach()]

        *weights, pooled, losses, scores = _by_group(update, old)
        return State(Adapted(old.episodes, weights, pooled, losses, scores))

    def read(self, t: int, state: State) -> Tensor:
        """Score the queries (rows, ways, queries) by each task's adapted weights."""
        return _scores(self._queries(state.rows), state.rows.weights).mT

    @torch.no_grad()
    def observe(self, t: int, state: State, output: Tensor) -> Tensor:
        """Show the policy the pooled support and query features, the support loss, and the number of examples."""
        now: Adapted = state.rows
        examples = (now.episodes.labels >= 0).sum(1, keepdim=True)
        return torch.cat([now.pooled, self._pooled(self._queries(now)), (now.loss + 1e-6).log(), examples.log()], 1)

    def _loss(self, weights: Weights, support: Tensor, labels: Tensor) -> tuple[Tensor, tuple[Tensor, Tensor, Tensor]]:
        """Sum the tasks' losses, so that the gradient in each task's weights is that task's own."""
        features = self.embed(support, weights)
        scores = _scores(features, weights)
        losses = F.cross_entropy(scores.mT, labels, reduction="none").mean(1, keepdim=True)
        return losses.sum(), (features, losses, scores)

    def _queries(self, now: Adapted) -> Tensor:
        def features(tasks: Episodes, weights: Weights) -> list[Tensor]:
            if self.transductive:
                return [self.embed(tasks.queries, weights)]
            examples = tasks.labels.shape[1]
            # Recomputed for the backward pass, or the graphs of all exits would be held at once.
            both = torch.cat([tasks.support, tasks.queries], 1)
            return [checkpoint(self.embed, both, weights, examples, use_reentrant=False)[:, examples:]]

        return _by_group(features, now)[0]

    def _pooled(self, features: Tensor) -> Tensor:
        return F.softplus(features).reshape(len(features), -1, self.width).mean(1)


def _scores(features: Tensor, weights: Weights) -> Tensor:
    head, bias = weights[BLOCKS:]
    return torch.baddbmm(bias[:, None], features, head.mT)


def _by_group(compute: Callable[[Episodes, Weights], list[Tensor]], now: Adapted) -> list[Tensor]:
    """Run `compute` on each task, without its padding.

    An accelerator takes all tasks of one size at once. A processor is quicker with one, which fits its cache.
    """
    sizes, order = (now.episodes.labels >= 0).sum(1).sort()
    runs = [(size, len(list(same))) for size, same in groupby(sizes.tolist())]
    if order.is_cpu:
        runs = [(size, 1) for size in sizes.tolist()]
    results = []
    for (size, _), rows in zip(runs, order.split([count for _, count in runs]), strict=True):
        (support, labels, queries), weights = take_rows((now.episodes, now.weights), rows)
        results.append(compute(Episodes(support[:, :size], labels[:, :size], queries), weights))
    return [torch.cat(parts)[order.argsort()] for parts in zip(*results, strict=True)]


class PublishedMaml(Maml):
    """A MAML that shows its policy what `Scorer` reads: the scores and labels of up to `examples` examples."""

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
