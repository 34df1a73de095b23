"""The images of the denoising experiment, and the paper's way to score them."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from haltwise.core.seeding import reseed
from haltwise.data.photos import from_unit, to_unit
from haltwise.experiments.published import Published, members
from haltwise.inference.errors import HaltwiseError
from haltwise.inference.images import Packed, open_image
from haltwise.tasks.denoise.noise import Noise
from haltwise.tasks.denoise.tracing import Pair

HOME = "github.com/cszn/DnCNN"
SETS = [Published(name, (name, *aliases), HOME) for name, *aliases in (("Train400",), ("Set12",), ("BSD68", "Set68"))]
SCALES = (1, 0.9, 0.8, 0.7)


def read_set(published: Published, folder: Path | None) -> list[Tensor]:
    """Its 8-bit images (1, height, width)."""
    source = published.find(folder)
    files = dict(members(source, lambda name: name.suffix.lower() == ".png"))
    if not files:
        raise HaltwiseError(f"Expected the PNG files of {published.title} in {source}, but found none. Get it again.")
    images = (open_image(Packed(str(source / name), files[name]), "L") for name in sorted(files))
    return [torch.from_numpy(np.array(image))[None] for image in images]


def blobs(count: int, side: int) -> list[Tensor]:
    """Smooth random images, for a run without data."""
    return list(from_unit(F.interpolate(torch.rand(count, 1, 4, 4), side, mode="bicubic"), torch.uint8))


def rescaled(images: Sequence[Tensor]) -> list[Tensor]:
    """Each image at all of the paper's `SCALES`."""
    units = [to_unit(image)[None] for image in images]
    resized = (F.interpolate(unit, scale_factor=scale, mode="bicubic") for scale in SCALES for unit in units)
    return [from_unit(image[0], torch.uint8) for image in resized]


def noised(images: Iterable[Tensor], sigmas: Sequence[float], role: str, device: torch.device) -> list[Pair]:
    """Every image at every sigma, neither clipped nor rounded. All rows of the table see the same noise."""
    pairs = []
    for number, image in enumerate(images):
        for sigma in sigmas:
            reseed(role, number, sigma)
            clean = to_unit(image)[None]
            pairs.append((Noise([sigma], stored=False)(clean).to(device), clean.to(device)))
    return pairs
