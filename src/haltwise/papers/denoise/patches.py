"""A user's clean photos, or noisy and clean pairs, and the patches that are drawn from them."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from haltwise.data.images import list_images, visible
from haltwise.data.photos import WHITE, Photo, to_unit
from haltwise.data.samples import Samples
from haltwise.data.splits import locate
from haltwise.inference.errors import HaltwiseError
from haltwise.inference.progress import track
from haltwise.papers.denoise.noise import Noise, Noisy, contrast, noise_level

#: Noisy images with their noise level; then the clean ones, and the true size of each row's noise.
Batch = tuple[Noisy, tuple[Tensor, Tensor]]

#: Training keeps at most this many pixels in memory, in pieces of this side if the photos have more.
KEPT_PIXELS = 2**27
PIECE = 256
#: A subfolder of such a name shows that not all images are clean.
PAIR_NAMES = {"noisy", "noise", "clean", "gt", "ground_truth", "target", "targets"}
LUMA = (0.299, 0.587, 0.114)


def as_pixels(item: object, name: str = "an image") -> Tensor:
    """Read pixels (channels, height, width) from a file, a PIL image, an array (HW or HWC) or a tensor (HW or CHW)."""
    if isinstance(item, str | os.PathLike):
        pixels = Photo.read(Path(item)).pixels
        name = str(item)
    elif isinstance(item, Tensor):
        pixels = item[None] if item.ndim == 2 else item
    else:
        if isinstance(item, Image.Image) and not item.mode.startswith(("I;16", "F")):
            item = item.convert({"1": "L", "L": "L", "LA": "L", "I": "I;16"}.get(item.mode, "RGB"))
        array = np.asarray(item)
        if array.dtype.kind not in "uif" or array.ndim not in (2, 3):
            raise HaltwiseError(f"Expected an image, but got {array.dtype} of shape {array.shape}. Pass its pixels.")
        pixels = torch.from_numpy(np.atleast_3d(array).astype(array.dtype.newbyteorder("="))).permute(2, 0, 1)
    if pixels.ndim != 3 or not 1 <= len(pixels) <= 4 or not pixels.numel():
        raise HaltwiseError(
            f"Expected {name} with up to 4 channels, but got {len(pixels)} channels of {tuple(pixels.shape[1:])}. "
            "Arrays are (height, width, channels) and tensors (channels, height, width); put several in a list."
        )
    if not (pixels.dtype in WHITE or (pixels.is_floating_point() and pixels.abs().max() < 8)):
        found = f" up to {pixels.abs().max():.3g}" if pixels.is_floating_point() else ""
        raise HaltwiseError(
            f"Expected {name} as uint8, uint16 or finite floats from 0 to 1, but got {pixels.dtype}{found}. Rescale it."
        )
    return pixels


def without_alpha(item: object) -> Tensor:
    """Read pixels without an array's or a tensor's alpha channel. A file's pixels have none, but may be CMYK."""
    pixels = as_pixels(item)
    return pixels if isinstance(item, Path) else pixels[: 3 if len(pixels) > 2 else 1]


def is_one_channel(pixels: Tensor) -> bool:
    """Tell whether all channels are equal. Grey saved as colour has one noise in all of them, unlike a colour photo."""
    return all(torch.equal(channel, pixels[0]) for channel in pixels[1:])


@dataclass(frozen=True)
class PhotoSet:
    """Clean photos, as anything that `as_pixels` takes, and their `noisy` partners unless noise is simulated."""

    clean: Sequence[object]
    noisy: Sequence[object] | None = None

    def __len__(self) -> int:
        return len(self.clean)

    def take(self, indices: Sequence[int]) -> "PhotoSet":
        return PhotoSet([self.clean[i] for i in indices], self.noisy and [self.noisy[i] for i in indices])

    def hashes(self) -> list[bytes]:
        """Hash each clean image, so that its copies are equal however their noise differs."""
        return Samples("image", [item if isinstance(item, Path) else as_pixels(item) for item in self.clean]).hashes()

    def pixels(self, index: int) -> list[Tensor]:
        """Read the clean image, and the noisy one if there is one."""
        sides = [without_alpha(side[index]) for side in (self.clean, self.noisy) if side]
        if sides[0].shape != sides[-1].shape:
            name = self.clean[index] if isinstance(self.clean[index], Path) else f"image {index}"
            raise HaltwiseError(
                f"Expected a noisy image of the same shape as {name}, {tuple(sides[0].shape)}, but got "
                f"{tuple(sides[1].shape)}. Pairs must match pixel for pixel."
            )
        return [side[:1] for side in sides] if all(map(is_one_channel, sides)) else sides


def noised(pixels: list[Tensor], noise: Noise, side: int | None = None) -> tuple[Tensor, Tensor]:
    """Make the noisy and the clean image (1, channels, height, width), cut at random to at most `side`."""
    clean, *noisy = [to_unit(part)[None] for part in _cropped(pixels, side)]
    return noisy[0] if noisy else noise(clean), clean


def read_photos(data: object) -> PhotoSet:
    """Read clean images, a folder of them, a folder with noisy/ and clean/, or (noisy images, clean images)."""
    if isinstance(data, PhotoSet):
        return data
    folder = locate(data) if isinstance(data, str | os.PathLike) else None
    if folder and folder.is_dir():
        inner = {path.name.lower(): path for path in visible(folder) if path.is_dir()}
        if inner.keys() >= {"noisy", "clean"}:
            return _paired(inner["noisy"], inner["clean"])
        if inner.keys() & PAIR_NAMES:
            raise HaltwiseError(
                f"Expected clean images in {data}, or pairs in its subfolders noisy and clean, but it has "
                f"{', '.join(path.name for path in inner.values())}. Rename them, or pass the folder of clean images."
            )
    if isinstance(data, Mapping) and set(data) == {"noisy", "clean"}:
        data = data["noisy"], data["clean"]
    if isinstance(data, tuple) and len(data) == 2:
        noisy, clean = map(listed, data)
        if len(noisy) != len(clean):
            raise HaltwiseError(f"Expected (noisy, clean) images in pairs, but got {len(noisy)} and {len(clean)}.")
        return PhotoSet(clean, noisy)
    return PhotoSet(listed(data))


def listed(images: Any) -> list[Any]:
    """List the images in a folder, a list or a batch. One image gives a list of one."""
    if isinstance(images, str | os.PathLike):
        path = locate(images)
        return list(list_images(path, by_class=False)[0]) if path.is_dir() else [path]
    if not isinstance(images, list | tuple) and getattr(images, "ndim", 0) != 4:
        return [images]
    if not len(images):
        raise HaltwiseError("Expected at least one image, but got none.")
    return [Path(item) if isinstance(item, str) else item for item in images]


def _paired(noisy_folder: Path, clean_folder: Path) -> PhotoSet:
    def by_name(folder: Path) -> dict[Path, Path]:
        found: dict[Path, Path] = {}
        for path in listed(folder):
            twin = found.setdefault(path.relative_to(folder).with_suffix(""), path)
            if twin != path:
                raise HaltwiseError(f"Expected one image of each name, but got {twin} and {path}. Rename one.")
        return found

    noisy = by_name(noisy_folder)
    clean = by_name(clean_folder)
    if lonely := sorted(noisy.keys() ^ clean.keys()):
        raise HaltwiseError(
            f"Expected the same names in {noisy_folder} and {clean_folder}, but {len(lonely)} images have no "
            f"partner, such as {(noisy | clean)[lonely[0]]}. Rename or remove them."
        )
    return PhotoSet(list(clean.values()), [noisy[name] for name in clean])


class Patches:
    """Endless training batches of square patches, flipped and turned, with fresh noise or with a pair's own."""

    def __init__(self, photos: PhotoSet, noise: Noise, side: int) -> None:
        self.noise = noise
        self.pieces: list[list[Tensor]] = []
        share = KEPT_PIXELS // len(photos)
        for index in track(range(len(photos)), "Reading photos"):
            whole = photos.pixels(index)
            if whole[0][0].numel() <= share:
                self.pieces.append(whole)
            else:
                for _ in range(max(share // PIECE**2, 1)):
                    self.pieces.append([part.clone() for part in _cropped(whole, min(PIECE, int(share**0.5)))])
        self.side = min(side, int(np.median([min(piece[0].shape[1:]) for piece in self.pieces])))
        self.pieces = [piece for piece in self.pieces if min(piece[0].shape[1:]) >= self.side]
        self.areas = torch.tensor([float(piece[0][0].numel()) for piece in self.pieces])
        self.coloured = self.areas * torch.tensor([len(piece[0]) == 3 for piece in self.pieces])

    @property
    def has_colour(self) -> bool:
        return bool(self.coloured.any())

    def draw(self, rows: int, colour: bool = False) -> Batch:
        chosen = (self.coloured if colour else self.areas).multinomial(rows, replacement=True).tolist()
        patches = [self._patch(self.pieces[index], colour) for index in chosen]
        noisy, clean, level = map(torch.cat, zip(*patches, strict=True))
        return Noisy(noisy, level, contrast(noisy)), (clean, (noisy - clean).square().mean((1, 2, 3)).sqrt())

    def _patch(self, piece: list[Tensor], colour: bool) -> tuple[Tensor, Tensor, Tensor]:
        noise = self.noise.at_one_level()
        channel = int(torch.randint(len(piece[0]), ())) if len(piece) > 1 else 0

        def window(side: int) -> tuple[Tensor, Tensor]:
            if len(piece) > 1:  # Mixing the channels would change a pair's noise.
                return noised(piece if colour else [part[channel, None] for part in piece], noise, side)
            clean = to_unit(_cropped(piece, side)[0])[None]
            clean = clean if colour else grey(clean)
            return noise(clean), clean

        turns, flipped = divmod(int(torch.randint(8, ())), 2)
        noisy, clean = [(part.flip(3) if flipped else part).rot90(turns, (2, 3)) for part in window(self.side)]
        # The level is that of another part of the photo, as in use it is that of the whole.
        return noisy, clean, noise_level(window(2 * self.side)[0])


def grey(images: Tensor) -> Tensor:
    if images.shape[1] != 3:
        return images[:, :1]
    return (images * images.new_tensor(LUMA)[:, None, None]).sum(1, keepdim=True)


def _cropped(parts: list[Tensor], side: int | None) -> list[Tensor]:
    """Cut the same random square out of each of the `parts`, or as much of it as they have."""
    if side is None:
        return parts
    top, left = [int(torch.randint(max(size - side, 0) + 1, ())) for size in parts[0].shape[1:]]
    return [part[:, top : top + side, left : left + side] for part in parts]
