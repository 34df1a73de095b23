"""Adding noise, estimating it, and scoring its removal. Images are (rows, channels, height, width), from 0 to 1."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

#: Dense where small steps matter, with clean images among them.
ANY_SIGMA = (0, 0, 2, 3, 4, 5, 6, 8, 10, 12, 15, 18, 21, 25, 28, 32, 36, 40, 45, 50, 55, 60, 65, 70, 75)
#: The squared error at 50 dB. Errors below it are invisible, and count as equal.
INVISIBLE = 1e-5
#: Added to a size whose logarithm is taken.
LEAST = 1e-4
#: The level of a large photo is estimated on bands of this many lines, and at most this many pixels in all.
BAND = 64
ENOUGH = 2**21
#: A photo whose calm blocks of this side have no more than `GRAIN` is clean, and changes by `UNSEEN`, or 46 dB.
BLOCK = 15
GRAIN = 2.8 / 255
UNSEEN = 1.25 / 255


class Noisy(NamedTuple):
    """A denoiser's input: `images`, with the noise `level` and the `contrast` of the photos that they are from.

    Both are (rows, 1, 1, 1). Only a policy reads the contrast.
    """

    images: Tensor
    level: Tensor
    contrast: Tensor

    @classmethod
    def of(cls, images: Tensor) -> "Noisy":
        return cls(images, noise_level(images), contrast(images))


@dataclass(frozen=True)
class Noise:
    """White Gaussian noise at one of the `sigmas`, in units of 1/255. `stored` clips and rounds it, as a file does."""

    sigmas: Sequence[float] = ANY_SIGMA
    stored: bool = True

    def __call__(self, clean: Tensor) -> Tensor:
        sigmas = clean.new_tensor(self.sigmas)[torch.randint(len(self.sigmas), (len(clean), 1, 1, 1))]
        noisy = clean + sigmas / 255 * torch.randn_like(clean)
        return noisy.mul_(255).round_().clamp_(0, 255).div_(255) if self.stored else noisy

    @property
    def span(self) -> str:
        return " to ".join(f"{sigma:g}" for sigma in sorted({min(self.sigmas), max(self.sigmas)}))

    def at_one_level(self) -> "Noise":
        return Noise([self.sigmas[int(torch.randint(len(self.sigmas), ()))]], self.stored)


def noise_level(images: Tensor) -> Tensor:
    """Estimate the standard deviation (rows, 1, 1, 1) of white noise.

    This goes by third differences, which photos hardly have.
    """
    if min(images.shape[2:]) < 4:
        return images.new_zeros(len(images), 1, 1, 1)
    return torch.cat([_roughness(band) for band in _bands(images)], 2).mean((1, 2, 3), keepdim=True)


def contrast(images: Tensor) -> Tensor:
    """Measure the mean step (rows, 1, 1, 1) between neighbouring cells of 4 x 4 pixels.

    Within a cell, noise has mostly cancelled.
    """
    cells = F.avg_pool2d(images, 4) if min(images.shape[2:]) >= 4 else images
    return cells.diff(dim=3).abs().mean((1, 2, 3), keepdim=True).nan_to_num(0) + LEAST


def greatest_change(images: Tensor) -> Tensor:
    """Find the root mean square (rows, 1, 1, 1) by which images may change: next to nothing, if they look clean.

    Noise is everywhere and texture is not, so this goes by the calmest quarter of an image's blocks. Flat and clipped
    ones say nothing of the noise, and do not count.
    """
    blocks = [images.new_full((len(images), 1), torch.nan)]
    for band in _bands(images):
        if min(band.shape[2:]) < BLOCK + 3:
            continue
        rough = F.avg_pool2d(_roughness(band).mean(1, keepdim=True), BLOCK)
        clipped = F.avg_pool2d(((band == 0) | (band == 1))[:, :, 3:, 3:].to(band.dtype).mean(1, keepdim=True), BLOCK)
        blocks.append(rough.masked_fill((rough < 0.1 / 255) | (clipped > 0.1), torch.nan).flatten(1))
    calm = torch.cat(blocks, 1).nanquantile(0.25, dim=1).nan_to_num(torch.inf)
    return (UNSEEN + 4 * (calm - GRAIN).relu()).view(-1, 1, 1, 1)


def _bands(images: Tensor) -> list[Tensor]:
    bands = [band for band in images.split(BAND, 2) if band.shape[2] >= 4]
    return bands[:: math.ceil(images[0].numel() / ENOUGH)]


def _roughness(images: Tensor) -> Tensor:
    return images.diff(3, 2).diff(3, 3).abs_().mul_(math.sqrt(math.pi / 2) / 20)


def error(output: Tensor, clean: Tensor) -> Tensor:
    """Compute each row's mean squared error, with the output clipped but not rounded."""
    return (output.clamp(0, 1) - clean).square().mean((1, 2, 3))


def psnr(output: Tensor, clean: Tensor) -> Tensor:
    return -10 * error(output, clean).clamp(min=1e-10).log10()


def decibels(errors: Tensor) -> Tensor:
    """Convert squared errors to decibels, the scale of the tolerance."""
    return 10 * errors.clamp(min=INVISIBLE).log10()
