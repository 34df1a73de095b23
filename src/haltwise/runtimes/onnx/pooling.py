"""Adaptive average pooling as one matrix product. The exporter's own translation gathers every window, slowly."""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor
from torch.overrides import TorchFunctionMode

POOLS = (F.adaptive_avg_pool1d, F.adaptive_avg_pool2d, F.adaptive_avg_pool3d)


class PoolingByProduct(TorchFunctionMode):
    """Within this context, pooling a map of fixed size to a grid is a matrix product."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func in POOLS and len(args) == 2 and isinstance(args[1], tuple):
            features, grid = args
            if all(isinstance(size, int) for size in features.shape[2:]):
                return _pool(features, grid)
        return func(*args, **(kwargs or {}))


def _pool(features: Tensor, grid: tuple[int, ...]) -> Tensor:
    windows = map(_windows, features.shape[2:], grid)
    matrix = torch.tensor(reduce(np.kron, windows), dtype=features.dtype)
    # With the constant on the left, this is not taken for a linear layer and rounded to int8.
    cells = matrix @ features.flatten(2).transpose(1, 2)
    return torch.unflatten(cells.transpose(1, 2), 2, grid)


def _windows(size: int, cells: int) -> NDArray[Any]:
    """The weight (cells, size) of each position in each cell."""
    weights = np.zeros((cells, size))
    for cell, row in enumerate(weights):
        window = row[cell * size // cells : math.ceil((cell + 1) * size / cells)]
        window[:] = 1 / len(window)
    return weights
