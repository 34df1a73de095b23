"""Companion heads, sized by the features they read."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from haltwise.core.modules import child, own_weights
from haltwise.models.blocks import Tap

#: Early maps hold their information in where things are, so they are pooled to a grid rather than to a point.
MAX_GRID = 7
MAX_POOLED = 3200
POOLS: dict[int, Callable[..., Tensor]] = {1: F.adaptive_avg_pool1d, 2: F.adaptive_avg_pool2d, 3: F.adaptive_avg_pool3d}


class Head(nn.Module):
    """Pools features of any kind to (rows, width), and maps them to (rows, outputs) through its layers.

    With no pooling, it maps each token: (rows, length, outputs).
    """

    def __init__(self, tap: Tap, outputs: int, hidden: int = 0) -> None:
        super().__init__()
        self.kind = tap.kind
        self.pooling = tap.pooling
        self.grid = _grid(tap.shape) if tap.kind == "map" else ()
        self.width = pooled_width(tap)
        self.hidden = nn.Linear(self.width, hidden) if hidden else None
        self.classifier = nn.Linear(hidden or self.width, outputs)

    def forward(self, features: Tensor, mask: Tensor | None = None) -> Tensor:
        return self.score(self.pool(features, mask))

    def pool(self, features: Tensor, mask: Tensor | None = None) -> Tensor:
        """Vectors as they are; maps averaged over a grid; sequences by the tap's pooling and their mean."""
        weight, _ = own_weights(child(self, "classifier"))
        if features.dtype != weight.dtype:
            features = features.to(weight.dtype)
        if self.kind == "map":
            if features.is_mps:
                return pool_by_slices(features, self.grid).flatten(1)
            return POOLS[len(self.grid)](features, self.grid).flatten(1)
        if self.kind == "vector" or self.pooling == "none":
            return features
        if mask is None or mask.shape[1] != features.shape[1]:
            if self.pooling == "first":
                return torch.cat([features.select(1, 0), features.mean(1)], dim=1)
            mask = torch.ones_like(features[..., 0], dtype=torch.bool)
        # Both as one weighted sum, over the real tokens, wherever the padding is.
        real = mask.to(features.dtype)
        seen = mask.long().cumsum(1)
        mean = real / seen[:, -1:].clamp(min=1)
        if self.pooling == "max":
            largest = features.where(mask[..., None], features.amin(1, keepdim=True)).amax(1)
            return torch.cat([largest, (mean[..., None] * features).sum(1)], dim=1)
        if self.pooling == "weighted":
            chosen = mean * 2 * seen / (seen[:, -1:] + 1)
        else:
            chosen = real * (seen == (1 if self.pooling == "first" else seen[:, -1:]))
        return torch.bmm(torch.stack([chosen, mean], dim=1), features).flatten(1)

    @torch.no_grad()
    def rescale(self, factor: float, shift: float = 0.0) -> None:
        """Change the weights so that every logit is multiplied by `factor`, and then moved by `shift`."""
        self.classifier.weight.mul_(factor)
        self.classifier.bias.mul_(factor).add_(shift)

    def score(self, pooled: Tensor) -> Tensor:
        if (hidden := child(self, "hidden")) is not None:
            pooled = F.linear(pooled, *own_weights(hidden)).relu()
        return F.linear(pooled, *own_weights(child(self, "classifier")))


class DenseHead(nn.Module):
    """One answer per position: (rows, outputs, *space) for a map, and (rows, length, outputs) for a sequence."""

    def __init__(self, tap: Tap, outputs: int) -> None:
        super().__init__()
        self.classifier: nn.Module
        if tap.kind == "map":
            convolution = {2: nn.Conv1d, 3: nn.Conv2d, 4: nn.Conv3d}[len(tap.shape)]
            self.classifier = convolution(tap.shape[0], outputs, 3, padding=1)
        else:
            self.classifier = nn.Linear(tap.shape[-1], outputs)

    def forward(self, features: Tensor, mask: Tensor | None = None) -> Tensor:
        output: Tensor = self.classifier(features)
        return output


def pool_by_slices(features: Tensor, grid: tuple[int, ...]) -> Tensor:
    """Pool features to a grid on Apple's GPUs, whose own pooling needs each side to be a multiple of the grid's."""
    for axis, cells in enumerate(grid, start=2):
        size = features.shape[axis]
        means = []
        for cell in range(cells):
            start = cell * size // cells
            stop = math.ceil((cell + 1) * size / cells)
            means.append(features.narrow(axis, start, stop - start).mean(axis))
        features = torch.stack(means, dim=axis)
    return features


def pooled_width(tap: Tap) -> int:
    if tap.kind == "map":
        return tap.shape[0] * math.prod(_grid(tap.shape))
    return tap.shape[-1] * (2 if tap.kind == "tokens" and tap.pooling != "none" else 1)


def _grid(shape: tuple[int, ...]) -> tuple[int, ...]:
    channels, *space = shape
    grids = [tuple(min(side, size) for size in space) for side in range(MAX_GRID, 0, -1)]
    return next((grid for grid in grids if channels * math.prod(grid) <= MAX_POOLED), grids[-1])
