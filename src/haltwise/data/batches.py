"""Taking collated batches apart into rows."""

from collections.abc import Mapping
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader

from haltwise.data.tensors import is_array, is_number
from haltwise.inference.errors import HaltwiseError
from haltwise.inference.progress import track


def loader_rows(loader: DataLoader[Any]) -> list[Any]:
    """Every sample of one pass over `loader`."""
    rows: list[Any] = []
    for batch in track(chain(loader), "Reading batches"):  # chain hides `len`, which some loaders raise from
        found = [batch] if loader.batch_sampler is None else unbatch(batch)
        if loader.batch_size is not None and len(found) > loader.batch_size:
            raise HaltwiseError(
                f"Expected batches of at most {loader.batch_size} rows along the first axis, but found {len(found)}. "
                "Make collate_fn stack the samples along that axis, or pass the dataset itself."
            )
        rows += found
    return rows


def unbatch(batch: Any, size: int | None = None) -> list[Any]:
    """The rows of a collated batch. `size` is their number, where a sibling has shown it."""
    if is_array(batch) and batch.shape:
        # A copy, as a worker's batch holds a file descriptor and a collate function may reuse its buffer.
        return list(batch.detach().to("cpu", copy=True) if isinstance(batch, Tensor) else np.array(batch))
    if isinstance(batch, Mapping):
        columns = [list(value) if isinstance(value, list | tuple) else unbatch(value) for value in batch.values()]
        return [dict(zip(batch, row, strict=True)) for row in _zipped(columns)]
    if not isinstance(batch, tuple | list):
        raise HaltwiseError(f"Expected a value for each sample of a batch, but got {batch!r:.60}. Leave it out.")
    if not batch or any(isinstance(part, str | Path | Image.Image) or is_number(part) for part in batch):
        return list(batch)
    last = unbatch(batch[-1])
    if size == len(batch) and any(isinstance(part, Mapping) or len(part) != size for part in batch):
        return list(batch)  # rows of different lengths, which the collate function left in a list
    return _zipped([*(unbatch(part, len(last)) for part in batch[:-1]), last])


def _zipped(columns: list[list[Any]]) -> list[Any]:
    if len(set(sizes := [len(column) for column in columns])) > 1:
        raise HaltwiseError(
            f"Expected as many rows in each part of the data, but got {sizes}. Put the batch axis first."
        )
    return list(zip(*columns, strict=True))
