"""Turning any training data into an endless stream of batches that can start at any step."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import count, islice

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_map, tree_unflatten
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset, TensorDataset

from haltwise.core.processes import Processes
from haltwise.core.seeding import reseed
from haltwise.core.staged import Nest
from haltwise.inference.errors import HaltwiseError

#: A Dataset, a tuple of tensors, a DataLoader or other iterable of batches, or a function from a step to its batch.
Data = Dataset[Nest] | Iterable[Nest] | Callable[[int], Nest]


class Batches:
    """The batches of `data` as one process sees them. A batch depends only on the seed and the step."""

    def __init__(self, data: Data, batch_size: int, seed: int, processes: Processes) -> None:
        self.data = _batched(data, batch_size)
        self.seed = seed
        self.processes = processes
        #: Steps in one pass over the data; None if that is not known.
        self.per_epoch = _length(self.data)

    def starting_at(self, step: int) -> Iterator[tuple[Nest, float]]:
        """Yield this process's part of each batch, on its device, and the share of the batch's rows in that part."""
        if isinstance(self.data, DataLoader) and _has_indices(self.data):
            parts = self._loaded(self.data, step)
        else:
            parts = map(self._split, self._whole(step))
        for batch, share in parts:
            yield tree_map(self._moved, batch), share

    def _moved(self, leaf: Nest) -> Nest:
        # Duck-typed, so that a tokenizer's BatchEncoding moves too.
        return leaf.to(self.processes.device) if hasattr(leaf, "to") else leaf

    def _loaded(self, loader: DataLoader[Nest], start: int) -> Iterator[tuple[Nest, float]]:
        """Load the batches from step `start` on. It skips and splits indices, so no row is loaded in vain."""

        def orders() -> Iterator[list[int]]:
            for epoch in count():
                reseed(self.seed, "order", epoch)
                yield from list(loader.batch_sampler or ())

        yield from DataLoader(
            _Fetcher(loader, self.seed, self.processes),
            sampler=islice(enumerate(orders()), start, None),
            batch_size=None,
            collate_fn=_unchanged,
            num_workers=loader.num_workers,
            pin_memory=loader.pin_memory,
            prefetch_factor=loader.prefetch_factor,
            worker_init_fn=loader.worker_init_fn,
            multiprocessing_context=loader.multiprocessing_context,
        )

    def _whole(self, start: int) -> Iterator[Nest]:
        if isinstance(self.data, Iterable):
            yield from islice(self._passes(self.data), start, None)  # An iterable can only be skipped by reading it.
        else:
            for step in count(start):
                reseed(self.seed, "batch", step, device=self.processes.device)
                yield self.data(step)

    def _passes(self, data: Iterable[Nest]) -> Iterator[Nest]:
        step = 0
        while True:
            first = step
            reseed(self.seed, "batch", step, device=self.processes.device)
            for batch in data:
                yield batch
                step += 1
                reseed(self.seed, "batch", step, device=self.processes.device)
            if step == first:
                raise HaltwiseError(
                    f"The training data ran out after {step} batches. Pass data that can be read again, such as a "
                    "list or a DataLoader, or train for fewer steps."
                )

    def _split(self, batch: Nest) -> tuple[Nest, float]:
        if self.processes.size == 1:
            return batch, 1.0
        # A tokenizer's BatchEncoding is a mapping that the tree functions would not look into.
        opened = tree_map(lambda leaf: dict(leaf) if isinstance(leaf, Mapping) else leaf, batch)
        leaves, nest = tree_flatten(opened, is_leaf=_has_rows)
        lengths = {len(leaf) for leaf in leaves if _has_rows(leaf)}
        if len(lengths) != 1:
            raise HaltwiseError(
                f"To share a batch among processes, its tensors must all have one row per sample, but their lengths "
                f"are {sorted(lengths)}. Keep shared tensors out of the batch, or pass a Dataset."
            )
        rows, share = self.processes.rows(lengths.pop())
        return tree_unflatten([leaf[rows] if _has_rows(leaf) else leaf for leaf in leaves], nest), share


@dataclass
class _Fetcher(Dataset[tuple[Nest, float]]):
    """Loads one step's rows under that step's seed, so augmentation is the same whichever worker does it."""

    loader: DataLoader[Nest]
    seed: int
    processes: Processes

    def __getitem__(self, order: tuple[int, list[int]]) -> tuple[Nest, float]:
        step, indices = order
        rows, share = self.processes.rows(len(indices))
        dataset = self.loader.dataset
        own = indices[rows]
        if type(dataset) is TensorDataset and self.loader.collate_fn is torch.utils.data.default_collate:
            return list(dataset[torch.as_tensor(own)]), share
        reseed(self.seed, "batch", step, self.processes.rank)
        samples = dataset.__getitems__(own) if hasattr(dataset, "__getitems__") else [dataset[i] for i in own]
        return self.loader.collate_fn(samples), share


def _batched(data: Nest, batch_size: int) -> Iterable[Nest] | Callable[[int], Nest]:
    if isinstance(data, tuple) and data and all(isinstance(part, Tensor) for part in data):
        if len({len(part) for part in data}) > 1:
            raise HaltwiseError(f"Expected tensors with one row per sample, but got {[len(p) for p in data]} rows.")
        data = TensorDataset(*data)
    if _length(data) == 0:
        raise HaltwiseError("Expected training data, but it is empty. If it drops its last batch, use smaller ones.")
    if isinstance(data, Dataset) or hasattr(data, "__getitems__"):
        if isinstance(data, IterableDataset):
            return DataLoader(data, batch_size)
        # A last batch of one row would break batch normalisation.
        rows = len(data)
        return DataLoader(data, batch_size, shuffle=True, drop_last=rows > batch_size and rows % batch_size == 1)
    if isinstance(getattr(data, "sampler", None), DistributedSampler):
        raise HaltwiseError("The trainer shares each batch among the processes itself. Remove the DistributedSampler.")
    if isinstance(data, Tensor | str | dict) or not (isinstance(data, Iterable) or callable(data)):
        raise HaltwiseError(
            f"Expected a Dataset, a tuple of tensors, an iterable of batches or a function from a step to a batch, "
            f"but got a {type(data).__name__}. For one tensor, pass (tensor,)."
        )
    batches: Iterable[Nest] | Callable[[int], Nest] = data
    return batches


def _length(data: Nest) -> int | None:
    try:
        return len(data)
    except TypeError:
        return None


def _has_indices(loader: DataLoader[Nest]) -> bool:
    """Check whether `loader` can be rebuilt from its parts. A subclass may do more than its parts say."""
    indexed = loader.batch_sampler is not None and not isinstance(loader.dataset, IterableDataset)
    return indexed and type(loader) is DataLoader and _length(loader) is not None


def _has_rows(node: Nest) -> bool:
    is_texts = isinstance(node, list | tuple) and len(node) > 0 and all(isinstance(item, str) for item in node)
    return is_texts or getattr(node, "ndim", 0) > 0


def _unchanged(batch: Nest) -> Nest:
    return batch
