"""Preprocessing and augmentation, for batches of images (rows, channels, height, width) from 0 to 1."""

from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor


def global_contrast(images: Tensor, scale: float = 55.0) -> Tensor:
    """Each image less its own mean, at the length `scale`. A flat image becomes zero."""
    centred = images - images.mean((1, 2, 3), keepdim=True)
    length = centred.square().sum((1, 2, 3), keepdim=True).sqrt()
    return scale * centred / torch.where(length < 1e-4, torch.inf, length)


def local_contrast(images: Tensor) -> Tensor:
    """Each channel less its 7 x 7 Gaussian blur, over its local size or else the mean size, as for maxout on SVHN."""
    bell = (-torch.arange(-3, 4).square() / 8).exp().to(images)
    kernel = (bell[:, None] * bell / bell.sum() ** 2).expand(images.shape[1], 1, 7, 7)
    blurred, squares = (F.conv2d(each, kernel, padding=3, groups=len(kernel)) for each in (images, images.square()))
    size = squares.sqrt()
    return (images - blurred) / size.maximum(size.mean((2, 3), keepdim=True)).clamp(min=1e-4)


class Zca:
    """Whitening by (covariance + `bias` I)^(-1/2), fitted on `batches`, which are read once."""

    def __init__(self, batches: Iterable[Tensor], bias: float = 0.1) -> None:
        count, total, products = 0, torch.zeros(()), torch.zeros(())
        for rows in (batch.flatten(1) for batch in batches):
            count, total, products = count + len(rows), total + rows.sum(0), products + rows.T @ rows
        self.mean = total / count
        values, vectors = torch.linalg.eigh(products / count - self.mean.outer(self.mean))
        self.matrix: Tensor = vectors * (values.clamp(min=0) + bias).rsqrt() @ vectors.T

    def __call__(self, images: Tensor) -> Tensor:
        return ((images.flatten(1) - self.mean) @ self.matrix).view(images.shape)


def pad_crop_flip(images: Tensor, pad: int = 4, flip: bool = True, side: int | None = None) -> Tensor:
    """A random crop of each image, padded with zeros: of `side`, or else of the old size. Half are mirrored."""
    padded, (height, width) = F.pad(images, (pad,) * 4), (side, side) if side else images.shape[2:]
    tops, lefts = (
        torch.randint(size - kept + 1, (len(images),))
        for size, kept in zip(padded.shape[2:], (height, width), strict=True)
    )
    places = zip(padded, tops.tolist(), lefts.tolist(), strict=True)
    crops = torch.stack([image[:, top : top + height, left : left + width] for image, top, left in places])
    return torch.where(torch.rand(len(crops), 1, 1, 1) < 0.5, crops.flip(3), crops) if flip else crops


def colour_jitter(images: Tensor) -> Tensor:
    """Brightness, contrast and saturation, each scaled by a factor from 0.8 to 1.2."""
    brightness, contrast, saturation = 0.8 + 0.4 * torch.rand(3, len(images), 1, 1, 1)
    images = brightness * images
    images = images.mean((1, 2, 3), keepdim=True).lerp(images, contrast)
    return images.mean(1, keepdim=True).lerp(images, saturation).clamp(0, 1)
