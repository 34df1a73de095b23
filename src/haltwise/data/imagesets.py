"""Labelled images of one size that stay on disk until a batch needs them."""

import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from haltwise.inference.errors import HaltwiseError

Pixels = NDArray[np.uint8]
Transform = Callable[[Tensor], Tensor]


@dataclass(frozen=True, eq=False)
class ImageSet(Dataset[Any]):
    """`fetch(place)` gives the image (height, width, channels) at each of the `places`, whose classes are `labels`."""

    fetch: Callable[[int], Pixels]
    places: Tensor
    labels: Tensor

    @classmethod
    def spooled(cls, images: Iterable[tuple[Pixels, int]], source: object) -> "ImageSet":
        """Decoded once into a temporary file, which goes when the set does."""
        labels, shape = list[int](), None
        with tempfile.TemporaryFile() as file:
            for pixels, label in images:
                if (shape := shape or np.atleast_3d(pixels).shape) != np.atleast_3d(pixels).shape:
                    raise HaltwiseError(f"Expected images of {shape} in {source}, but one is {pixels.shape}.")
                file.write(pixels.tobytes())
                labels.append(label)
            if shape is None:
                raise HaltwiseError(f"Expected images in {source}, but found none. Is it the right archive?")
            file.flush()
            stored = np.memmap(file, np.uint8, "r", shape=(len(labels), *shape))
        return cls(stored.__getitem__, torch.arange(len(labels)), torch.tensor(labels))

    def __len__(self) -> int:
        return len(self.places)

    def __getitems__(self, indices: Sequence[int]) -> tuple[Tensor, Tensor]:
        """Images (rows, channels, height, width) from 0 to 1, and their labels."""
        pixels = np.stack([self.fetch(place) for place in self.places[indices].tolist()])
        return torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255, self.labels[indices]

    @property
    def classes(self) -> int:
        return int(self.labels.max()) + 1

    def take(self, indices: Tensor) -> "ImageSet":
        return replace(self, places=self.places[indices], labels=self.labels[indices])

    def hold_out(self, each: int, seed: int = 0, among: Tensor | None = None) -> tuple["ImageSet", "ImageSet"]:
        """The rest, and `each` random images of every class, but at most half of it. `among` masks the candidates."""
        order = torch.randperm(len(self), generator=torch.Generator().manual_seed(seed))
        order = order if among is None else order[among[order]]
        members = (order[self.labels[order] == label] for label in range(self.classes))
        held = torch.cat([rows[: min(each, len(rows) // 2)] for rows in members])
        return self.take(~torch.isin(torch.arange(len(self)), held)), self.take(order[torch.isin(order, held)])

    def batches(self, transform: Transform, size: int = 250) -> Iterator[tuple[Tensor, Tensor]]:
        for indices in torch.arange(len(self)).split(size):
            images, labels = self.__getitems__(indices.tolist())
            yield transform(images), labels

    def shuffled(self, transform: Transform, size: int, workers: int = 0) -> DataLoader[Any]:
        """Full batches, for the trainer."""

        def collate(batch: Any) -> tuple[Tensor, Tensor]:
            return transform(batch[0]), batch[1]

        size = min(size, len(self))
        return DataLoader(self, size, shuffle=True, drop_last=True, collate_fn=collate, num_workers=workers)
