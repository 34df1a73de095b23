"""Bringing batches to a few fixed shapes, since a graph holds for one shape only."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from haltwise.inference.preprocessing import of_like_length
from haltwise.models.feed import SPARE_ON_ACCELERATOR
from haltwise.models.inputs import Inputs

Integers = NDArray[np.int64]

#: One graph takes at most so many tokens, padding included, or so many rows of anything else.
MOST_TOKENS = 2**16
MOST_ROWS = 256


def bucket(size: int, least: int, steps: int) -> int:
    """Round `size` up to a multiple of `least`, and to one of so many `steps` for each doubling."""
    step = max(least, (1 << size.bit_length()) // (2 * steps))
    return -(-size // step) * step


class Group(NamedTuple):
    """The `rows` of a batch that run together. They come first in `values`, and repeat until the bucket is full."""

    rows: Integers
    values: Sequence[Tensor]


@dataclass(frozen=True)
class Buckets:
    """The shapes in which one model runs. If it `packs`, padding is cheap, so only its tokens need fine steps."""

    #: What pads each input that has a length, and the least and the greatest length to which it may be padded.
    fill: Mapping[str, int] = field(default_factory=dict)
    shortest: int = 1
    longest: int = 1
    packs: bool = False

    def split(self, inputs: Inputs, lengths: Integers, rows: Integers) -> Iterator[Group]:
        """Put these `rows` of the `inputs` into groups of like length."""
        size = max(MOST_TOKENS // self._length(lengths[rows]), 1) if self.fill else MOST_ROWS
        spare = MOST_TOKENS if self.packs else SPARE_ON_ACCELERATOR
        for places in of_like_length(lengths[rows].tolist(), size, spare):
            own = rows[places]
            length = self._length(lengths[own])
            values = dict(zip(inputs, self._taken(list(inputs.values()), own), strict=True))
            for name, fill in self.fill.items():
                values[name] = F.pad(values[name], (0, length - values[name].shape[1]), value=fill)
            yield Group(own, list(values.values()))

    def survivors(self, groups: Sequence[Group], rows: Integers) -> Iterator[Group]:
        """Keep only these `rows` in each group."""
        for group in groups:
            if len(places := np.flatnonzero(np.isin(group.rows, rows))):
                yield Group(group.rows[places], self._taken(group.values, places))

    def tokens(self, lengths: Integers) -> int:
        """Count the tokens that rows of these `lengths` are packed into."""
        return bucket(int(lengths.sum()), 64, 8) if self.packs else 0

    def _length(self, lengths: Integers) -> int:
        needed = int(lengths.max())
        length = bucket(needed, 128, 1) if self.packs else bucket(needed, 16, 4)
        return max(min(length, self.longest), self.shortest, needed)

    def _taken(self, values: Sequence[Tensor], places: Integers) -> list[Tensor]:
        rows = bucket(len(places), 8, 1) if self.packs else bucket(len(places), 1, 4)
        index = torch.from_numpy(places[np.arange(rows) % len(places)])
        return [value.index_select(0, index.to(value.device, non_blocking=True)) for value in values]
