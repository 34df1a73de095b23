"""The frozen backbone's pooled features, computed once and kept on disk when they are large."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

#: Features are computed and stored this many bytes at a time, so memory does not grow with the data.
SHARD_BYTES = 384 * 2**20
MAX_SHARD_ROWS = 8192


class Features:
    """A table of `rows` samples, in shards. Column t holds a (rows, widths[t]) matrix for exit t."""

    def __init__(self, rows: int, widths: Sequence[int]) -> None:
        size = max(1, min(MAX_SHARD_ROWS, SHARD_BYTES // (4 * sum(widths))))
        self.widths = list(widths)
        self.shards = [range(start, min(start + size, rows)) for start in range(0, rows, size)]
        self.folder = tempfile.TemporaryDirectory(prefix="haltwise-") if len(self.shards) > 1 else None
        self.held: Sequence[Tensor] = ()

    def put(self, shard: int, columns: Sequence[Tensor]) -> None:
        if self.folder is None:
            self.held = columns
        else:
            for t, column in enumerate(columns):
                np.save(self._path(shard, t), column.numpy())

    def get(self, shard: int, t: int) -> Tensor:
        return self.held[t] if self.folder is None else torch.from_numpy(np.load(self._path(shard, t)))

    def close(self) -> None:
        self.held = ()
        if self.folder is not None:
            self.folder.cleanup()

    def _path(self, shard: int, t: int) -> Path:
        assert self.folder is not None
        return Path(self.folder.name) / f"{shard}-{t % len(self.widths)}.npy"
