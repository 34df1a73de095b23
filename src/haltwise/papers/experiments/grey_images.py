"""The images of the denoising experiments: Train400 trains, Set12 chooses, and BSD68 is only scored."""

from collections.abc import Callable, Collection, Iterable, Sequence
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from haltwise.core.seeding import reseed
from haltwise.data.imagesets import pad_crop_flip
from haltwise.data.photos import from_unit, to_unit
from haltwise.inference.errors import HaltwiseError
from haltwise.inference.images import Packed, open_image
from haltwise.papers.denoise.noise import Noisy
from haltwise.papers.denoise.patches import Batch
from haltwise.papers.denoise.photos import Pair
from haltwise.papers.experiments.datasets import PublicDataset, members
from haltwise.papers.experiments.workspace import Workspace

HOME = "github.com/cszn/DnCNN"
SETS = [PublicDataset(names[0], names, HOME) for names in (["Train400"], ["Set12"], ["BSD68", "Set68"])]
SCALES = (1, 0.9, 0.8, 0.7)
#: From clean images (rows, 1, height, width) to their noise's size, in units of 1/255, broadcast over them.
Sigmas = Callable[[Tensor], Tensor | float]


def read_sets(workspace: Workspace) -> list[list[Tensor]]:
    """Read the training, validation and test images. A smoke run gets smooth random ones."""
    if workspace.is_smoke:
        reseed("blobs")
        blobs = F.interpolate(torch.rand(10, 1, 4, 4), 24, mode="bicubic")
        return [list(part) for part in from_unit(blobs, torch.uint8).split([6, 2, 2])]
    sets = [read_set(published, workspace.data) for published in SETS]
    shapes = sorted({tuple(image.shape[1:]) for image in sets[0]})
    if len(shapes) > 1:
        raise HaltwiseError(f"Expected the images of Train400 in one size, but got {shapes[:4]}. Get it again.")
    return sets


def read_set(published: PublicDataset, folder: Path | None) -> list[Tensor]:
    """Read a set's 8-bit grey images (1, height, width), in the order of their names."""
    source = published.find(folder)
    files = dict(members(source, lambda name: name.suffix.lower() == ".png"))
    if not files:
        raise HaltwiseError(f"Expected the PNG files of {published.title} in {source}, but found none. Get it again.")
    images = (open_image(Packed(str(source / name), files[name]), "L") for name in sorted(files))
    return [torch.from_numpy(np.array(image))[None] for image in images]


def with_noise(clean: Tensor, sigmas: Sigmas) -> Tensor:
    """Add white noise to `clean` images. As in the paper, it is neither clipped nor rounded."""
    return clean + sigmas(clean) / 255 * torch.randn_like(clean)


def noised(images: Iterable[Tensor], kinds: Collection[Sigmas], role: str, device: torch.device) -> list[Pair]:
    """Every image under each of the `kinds` of noise in turn. All rows of a table see the same noise."""
    pairs = []
    for number, image in enumerate(images):
        clean = to_unit(image)[None]
        for kind, sigmas in enumerate(kinds):
            reseed(role, number, kind)
            pairs.append((with_noise(clean, sigmas).to(device), clean.to(device)))
    return pairs


class Crops:
    """Endless batches of square patches, flipped and turned, from `images` of one size that stay on the `device`."""

    def __init__(
        self,
        images: Sequence[Tensor],
        sigmas: Sigmas,
        side: int,
        device: torch.device,
        scales: Sequence[float] = SCALES,
    ) -> None:
        units = to_unit(torch.stack(list(images))).to(device)
        self.scaled = [F.interpolate(units, scale_factor=scale, mode="bicubic").clamp(0, 1) for scale in scales]
        self.sigmas = sigmas
        self.side = min(side, *self.scaled[-1].shape[2:])

    def draw(self, rows: int) -> Batch:
        """Draw a batch of noisy and clean patches. The noise level is that of the whole image, as it is in use."""
        images = self.scaled[int(torch.randint(len(self.scaled), ()))]
        clean = images[torch.randint(len(images), (rows,), device=images.device)]
        whole = Noisy.of(with_noise(clean, self.sigmas))
        both = pad_crop_flip(torch.cat([whole.images, clean], 1), pad=0, side=self.side)
        noisy, clean = both.rot90(int(torch.randint(4, ())), (2, 3)).split(1, 1)
        size = (noisy - clean).square().mean((1, 2, 3)).sqrt()
        return whole._replace(images=noisy.contiguous()), (clean, size)
