"""Labelled images of one size, on disk until a batch needs them or else on a device, and transforms of their batches.

A batch is (rows, channels, height, width), from 0 to 1.
"""

import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from haltwise.inference.errors import HaltwiseError

ImageArray = NDArray[np.uint8]
Transform = Callable[[Tensor], Tensor]


@dataclass(frozen=True, eq=False)
class ImageSet(Dataset[Any]):
    """`fetch(place)` gives the image (height, width, channels) at each of the `places`, whose classes are `labels`."""

    fetch: Callable[[int], ImageArray]
    places: Tensor
    labels: Tensor
    #: After `to`, the images (places, height, width, channels) on their device.
    resident: Tensor | None = None

    @classmethod
    def spooled(cls, images: Iterable[tuple[ImageArray, int]], source: object) -> "ImageSet":
        """Decode images once into a temporary file, which goes when the set does."""
        labels = []
        shape = None
        with tempfile.TemporaryFile() as file:
            for pixels, label in images:
                shape = shape or np.atleast_3d(pixels).shape
                if shape != np.atleast_3d(pixels).shape:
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
        """Get images (rows, channels, height, width) from 0 to 1, and their labels."""
        return _unit(self._pixels(self.places[indices])), self.labels[indices]

    def _pixels(self, places: Tensor) -> Tensor:
        if self.resident is not None:
            return self.resident.index_select(0, places.to(self.resident.device))
        return torch.from_numpy(np.stack([self.fetch(place) for place in places.tolist()]))

    def to(self, device: torch.device) -> "ImageSet":
        """Copy all images into the memory of `device`, where their batches are then made."""
        resident = self._pixels(self.places).to(device)
        return replace(self, places=torch.arange(len(self)), resident=resident)

    @property
    def classes(self) -> int:
        return int(self.labels.max()) + 1

    def take(self, indices: Tensor) -> "ImageSet":
        return replace(self, places=self.places[indices], labels=self.labels[indices])

    def hold_out(self, each: int, seed: int = 0, among: Tensor | None = None) -> tuple["ImageSet", "ImageSet"]:
        """Give the rest, and `each` random images of every class but at most half of it. `among` masks candidates."""
        order = torch.randperm(len(self), generator=torch.Generator().manual_seed(seed))
        order = order if among is None else order[among[order]]
        members = (order[self.labels[order] == label] for label in range(self.classes))
        held = torch.cat([rows[: min(each, len(rows) // 2)] for rows in members])
        return self.take(~torch.isin(torch.arange(len(self)), held)), self.take(order[torch.isin(order, held)])

    def batches(self, transform: Transform, size: int = 250) -> Iterator[tuple[Tensor, Tensor]]:
        for indices in torch.arange(len(self)).split(size):
            images, labels = self.__getitems__(indices.tolist())
            yield transform(images), labels

    def shuffled(self, transform: Transform, size: int, workers: int = 0, seed: int = 0) -> "DataLoader[Any] | Epochs":
        """Give shuffled, full batches for the trainer. That seeds a loader itself, and `seed` orders a resident set."""

        def collate(batch: Any) -> tuple[Tensor, Tensor]:
            return transform(batch[0]), batch[1]

        size = min(size, len(self))
        if self.resident is not None:
            return Epochs(self._pixels(self.places), self.labels, transform, size, seed)
        return DataLoader(self, size, shuffle=True, drop_last=True, collate_fn=collate, num_workers=workers)


class Epochs:
    """A function from a step to its batch, which waits for the device of the `pixels` only once in an epoch."""

    def __init__(self, pixels: Tensor, labels: Tensor, transform: Transform, size: int, seed: int) -> None:
        self.pixels = pixels
        self.labels = labels.to(pixels.device)
        self.transform = transform
        self.size = size
        self.seed = seed
        self.orders: dict[int, Tensor] = {}

    def __len__(self) -> int:
        return len(self.pixels) // self.size

    def __call__(self, step: int) -> tuple[Tensor, Tensor]:
        epoch, batch = divmod(step, len(self))
        if epoch not in self.orders:
            order = np.random.default_rng([self.seed, epoch]).permutation(len(self.pixels))
            self.orders = {epoch: torch.from_numpy(order).to(self.pixels.device)}
        rows = self.orders[epoch][batch * self.size : (batch + 1) * self.size]
        return self.transform(_unit(self.pixels.index_select(0, rows))), self.labels[rows]


def _unit(pixels: Tensor) -> Tensor:
    return pixels.permute(0, 3, 1, 2) / 255


#: The length of an image of 32 pixels after contrast normalisation, which gives its entries a variance of about 1.
CONTRAST = 55.0


def global_contrast(images: Tensor, scale: float = CONTRAST) -> Tensor:
    """Subtract each image's mean, and scale it to the length `scale`. A flat image becomes zero."""
    centred = images - images.mean((1, 2, 3), keepdim=True)
    length = centred.square().sum((1, 2, 3), keepdim=True).sqrt()
    return scale * centred / torch.where(length < 1e-4, torch.inf, length)


def local_contrast(images: Tensor) -> Tensor:
    """Subtract a 7 x 7 Gaussian blur and divide by the local or else the mean size, as for maxout on SVHN."""
    bell = (-torch.arange(-3, 4, dtype=images.dtype, device=images.device).square() / 8).exp()
    kernel = (bell[:, None] * bell / bell.sum() ** 2).expand(images.shape[1], 1, 7, 7)
    blurred = F.conv2d(images, kernel, padding=3, groups=len(kernel))
    size = F.conv2d(images.square(), kernel, padding=3, groups=len(kernel)).sqrt()
    return (images - blurred) / size.maximum(size.mean((2, 3), keepdim=True)).clamp(min=1e-4)


class Zca:
    """Whitening by (covariance + `bias` I)^(-1/2), fitted on `batches`, which are read once."""

    def __init__(self, batches: Iterable[Tensor], bias: float = 0.1) -> None:
        count = 0
        total = torch.zeros(())
        products = torch.zeros(())
        for rows in (batch.flatten(1) for batch in batches):
            count += len(rows)
            total = total + rows.sum(0)
            products = products + rows.T @ rows
        self.mean = total / count
        values, vectors = torch.linalg.eigh(products / count - self.mean.outer(self.mean))
        self.matrix: Tensor = vectors * (values.clamp(min=0) + bias).rsqrt() @ vectors.T

    def __call__(self, images: Tensor) -> Tensor:
        return ((images.flatten(1) - self.mean) @ self.matrix).view(images.shape)


def pad_crop_flip(images: Tensor, pad: int = 4, flip: bool = True, side: int | None = None) -> Tensor:
    """Pad each image with zeros and crop it at random, to `side` or else the old size. Half are mirrored."""
    padded = F.pad(images, (pad,) * 4)
    height, width = (side, side) if side else images.shape[2:]
    rows = len(images)
    tops = torch.randint(padded.shape[2] - height + 1, (rows,), device=images.device)
    lefts = torch.randint(padded.shape[3] - width + 1, (rows,), device=images.device)
    windows = padded.unfold(2, height, 1).unfold(3, width, 1)
    crops = windows[torch.arange(rows, device=images.device), :, tops, lefts]
    if not flip:
        return crops
    return torch.where(torch.rand(rows, 1, 1, 1, device=images.device) < 0.5, crops.flip(3), crops)


def colour_jitter(images: Tensor) -> Tensor:
    """Scale brightness, contrast and saturation, each by a factor from 0.8 to 1.2."""
    brightness, contrast, saturation = 0.8 + 0.4 * torch.rand(3, len(images), 1, 1, 1, device=images.device)
    images = brightness * images
    images = images.mean((1, 2, 3), keepdim=True).lerp(images, contrast)
    return images.mean(1, keepdim=True).lerp(images, saturation).clamp(0, 1)
