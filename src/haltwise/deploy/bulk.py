"""Running many rows: full batches at every depth, and reading that overlaps with computing."""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten

from haltwise.core.staged import State, Subset

T = TypeVar("T")

#: Rows are sorted by length within a window.
WINDOW = 4096
#: A pool shares the survivors of this many batches, or of fewer if their inputs are large.
POOL_BATCHES, POOL_BYTES = 8, 2**26


def pool_size(batch_size: int, row_bytes: int) -> int:
    return batch_size * min(max(POOL_BYTES // (batch_size * row_bytes), 1), POOL_BATCHES)


class Pooled(Subset):
    """Takes a pool of several batches at once, and gives each stage at most `batch_size` of the rows still there.

    Deep stages so run on full batches of survivors, where batch by batch they would get a row or two each time.
    """

    def __init__(self, subset: Subset, batch_size: int) -> None:
        super().__init__(subset.model, subset.kept)
        self.costs, self.batch_size = subset.costs, batch_size

    def step(self, t: int, state: State) -> State:
        leaves, nest = tree_flatten(state.rows)
        rows = len(next(leaf for leaf in leaves if isinstance(leaf, Tensor)))
        if rows <= self.batch_size:
            return super().step(t, state)
        parts, stepped = -(-rows // self.batch_size), []
        for piece in zip(*(_split(leaf, parts) for leaf in leaves), strict=True):
            stepped.append(super().step(t, state._replace(rows=tree_unflatten(piece, nest))))
        pieces, nests = zip(*(tree_flatten(each.rows) for each in stepped), strict=True)
        joined = [torch.cat(part) if isinstance(part[0], Tensor) else part[0] for part in zip(*pieces, strict=True)]
        return stepped[0]._replace(rows=tree_unflatten(joined, nests[0]))


def _split(leaf: Any, parts: int) -> Iterable[Any]:
    return leaf.tensor_split(parts) if isinstance(leaf, Tensor) else [leaf] * parts


def read_ahead(items: Iterable[T]) -> Iterator[T]:
    """Yield `items`, while a thread fetches the next one."""
    iterator, end = iter(items), object()
    with ThreadPoolExecutor(1) as reader:
        coming: Any = reader.submit(next, iterator, end)
        while (item := coming.result()) is not end:
            coming = reader.submit(next, iterator, end)
            yield item
