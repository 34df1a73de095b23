"""The frozen backbone's pooled features, computed once and kept on disk when they are large."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from haltwise.inference.files import replacing

#: Features are computed and stored this many bytes at a time, so memory does not grow with the data.
SHARD_BYTES = 384 * 2**20
MAX_SHARD_ROWS = 8192


class Features:
    """A table of `rows` samples, in shards. Column t holds a (rows, widths[t]) matrix for exit t."""

    def __init__(self, rows: int, widths: Sequence[int], folder: Path | None = None) -> None:
        """Shards in `folder` outlive this object, so that an interrupted fit finds them."""
        size = max(1, min(MAX_SHARD_ROWS, SHARD_BYTES // (4 * sum(widths))))
        self.widths = list(widths)
        self.shards = [range(start, min(start + size, rows)) for start in range(0, rows, size)]
        self.scratch = tempfile.TemporaryDirectory(prefix="haltwise-") if len(self.shards) > 1 and not folder else None
        self.folder = Path(self.scratch.name) if self.scratch else folder
        self.held: Sequence[Tensor] = ()

    def has(self, shard: int) -> bool:
        return self.folder is not None and self._path(shard, -1).exists()

    def put(self, shard: int, columns: Sequence[Tensor]) -> None:
        self.held = columns if len(self.shards) == 1 else ()
        for t, column in enumerate(columns if self.folder else ()):
            with replacing(self._path(shard, t)) as scratch:
                np.save(scratch, column.numpy())

    def get(self, shard: int, t: int) -> Tensor:
        return self.held[t] if self.held else torch.from_numpy(np.load(self._path(shard, t)))

    def close(self) -> None:
        self.held = ()
        if self.scratch is not None:
            self.scratch.cleanup()

    def _path(self, shard: int, t: int) -> Path:
        assert self.folder is not None
        return self.folder / f"{self.shards[shard].start}-{self.shards[shard].stop}-{t % len(self.widths)}.npy"
