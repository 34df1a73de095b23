"""Values for samples that each have several positions: the words of a text, or the candidates of a query."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int64]
#: A tensor or an array with a row for each sample, or else a `Ragged`.
PerSample: TypeAlias = Any


@dataclass(frozen=True, eq=False)
class Ragged:
    """`values` (positions, ...), a tensor or an array, of which each sample in turn has `sizes` (samples,).

    It is indexed by samples. The model reads a sample in one or more rows, such as the windows of a long text, and
    `opens` (positions,) marks the first position of each.
    """

    values: Any
    sizes: Indices
    opens: NDArray[np.bool_]

    @classmethod
    def of_rows(cls, samples: Sequence[Sequence[int]]) -> "Ragged":
        """Make a `Ragged` of zeros for samples that have so many positions in each of their rows."""
        rows = np.array([size for sample in samples for size in sample], np.int64)
        opens = np.zeros(rows.sum(), bool)
        opens[rows.cumsum() - rows] = True
        return cls(np.zeros(len(opens), np.int8), np.array([sum(sample) for sample in samples], np.int64), opens)

    def __len__(self) -> int:
        return len(self.sizes)

    def __getitem__(self, samples: Any) -> Any:
        """Get one sample's values, or a `Ragged` of several."""
        if isinstance(samples, int | np.integer):
            sample = range(len(self))[samples]
            return self.values[self.starts[sample] : self.starts[sample + 1]]
        places = self.places(samples)
        return Ragged(self.values[places], self.sizes[_index(samples)], self.opens[places])

    def __setitem__(self, samples: Any, other: "Ragged") -> None:
        self.values[self.places(samples)] = other.values

    def holding(self, values: Any) -> "Ragged":
        return Ragged(values, self.sizes, self.opens)

    def numpy(self) -> "Ragged":
        return self.holding(self.values.numpy())

    def places(self, samples: Any) -> Indices:
        """List the positions of these samples."""
        sizes = self.sizes[_index(samples)]
        shifts = self.starts[:-1][_index(samples)] - (sizes.cumsum() - sizes)
        places: Indices = np.arange(sizes.sum()) + shifts.repeat(sizes)
        return places

    @cached_property
    def starts(self) -> Indices:
        """Each sample's first position, and the end of the last: (samples + 1,)."""
        return np.concatenate([[0], self.sizes.cumsum()])

    @cached_property
    def owners(self) -> Indices:
        """Each position's sample."""
        return np.arange(len(self)).repeat(self.sizes)

    @cached_property
    def rows(self) -> Indices:
        """Each position's row."""
        return np.asarray(self.opens.cumsum() - 1)

    def sums(self, values: Any) -> NDArray[np.float64]:
        """Sum `values` (positions,) within each sample."""
        return np.bincount(self.owners, values, len(self)).astype(np.float64)

    def greatest(self, values: Indices) -> Indices:
        """Find each sample's greatest of `values` (positions,), which are 0 or more. An empty sample gives 0."""
        found = np.zeros(len(self), np.int64)
        np.maximum.at(found, self.owners, values)
        return found


def _index(samples: Any) -> Any:
    return samples if isinstance(samples, slice) else np.asarray(samples, np.int64)


def values_of(data: PerSample) -> Any:
    """Give the values of `data`, with a row for each position."""
    return data.values if isinstance(data, Ragged) else data


def laid_out(values: Any, like: PerSample | None) -> PerSample:
    """Group `values`, which have a row for each position, into samples as in `like`."""
    return like.holding(values) if isinstance(like, Ragged) else values
