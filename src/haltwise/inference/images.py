"""Opening any image as 8-bit colour or grey, and many files at once."""

import io
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray
from PIL import Image, ImageOps

from haltwise.inference.cores import usable_cores
from haltwise.inference.errors import HaltwiseError, first_line

T = TypeVar("T")

#: An image is converted in strips of about this many pixels, since each step makes a copy.
STRIP = 2**20
#: Each thread holds one image at its full size. Those of over `HUGE` pixels are left to the calling thread.
MOST_THREADS = 8
HUGE = 2**24
#: Under this many pixels, an image takes less time than handing it to a thread does.
TINY = 2**14


@dataclass(frozen=True)
class Packed:
    """An image file's content, as it came out of an archive."""

    name: str
    content: bytes = field(repr=False)


def open_image(item: object, mode: Literal["RGB", "L"]) -> Image.Image:
    """Open a file, a PIL image or a uint8 row (HW, HWC or CHW) upright, and on white if it is transparent."""
    if isinstance(item, str | Path | Packed):
        with opened(item) as image:
            return _decoded(image, mode)
    return _flatten(ImageOps.exif_transpose(item if isinstance(item, Image.Image) else _from_pixels(item)), mode)


def map_images(shrink: Callable[[Image.Image], T], items: Sequence[Any], mode: Literal["RGB", "L"]) -> list[T]:
    """Open the `items` as `open_image` does, and keep only what `shrink` makes of each. Files get several cores."""
    threads = min(len(items), usable_cores(), MOST_THREADS)
    if threads < 2 or not _suit_threads(items):
        return [shrink(open_image(item, mode)) for item in items]

    def unless_huge(file: str | Path | Packed) -> T | None:
        with opened(file) as image:
            if image.width * image.height > HUGE:
                return None
            decoded = _decoded(image, mode)
        return shrink(decoded)

    with ThreadPoolExecutor(threads) as pool:
        shrunk = list(pool.map(unless_huge, items))
    # A lock would not bound the memory of huge images, since the allocator keeps what each thread has freed.
    return [shrink(open_image(item, mode)) if each is None else each for item, each in zip(items, shrunk, strict=True)]


def _suit_threads(items: Sequence[Any]) -> bool:
    # A caller's own PIL images may be one object, or be read from one stream, which is not safe in threads.
    if not all(isinstance(item, str | Path | Packed) for item in items):
        return False
    with opened(items[0]) as first:
        return first.width * first.height >= TINY


def normalised(images: ArrayLike, mean: ArrayLike, std: ArrayLike, white: float = 255) -> NDArray[np.float32]:
    """Make pixels (..., height, width, channels) shares of `white`, and standardise them, with the channels first."""
    pixels = np.moveaxis(np.asarray(images), -1, -3).astype(np.float32, order="C")
    pixels /= white
    pixels -= np.array(mean, np.float32).reshape(-1, 1, 1)
    pixels /= np.array(std, np.float32).reshape(-1, 1, 1)
    return pixels


@contextmanager
def opened(file: str | Path | Packed) -> Iterator[Image.Image]:
    path = file.name if isinstance(file, Packed) else file
    try:
        with Image.open(io.BytesIO(file.content) if isinstance(file, Packed) else file) as image:
            yield image
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise HaltwiseError(f"Could not read the image {path} ({first_line(error)}). Replace or remove it.") from error


def _decoded(image: Image.Image, mode: str) -> Image.Image:
    image.load()
    ImageOps.exif_transpose(image, in_place=True)
    return _flatten(image, mode)


def _flatten(image: Image.Image, mode: str) -> Image.Image:
    if image.mode == mode and not image.has_transparency_data:
        return image
    white = _white(image)
    flat = Image.new(mode, image.size, None)
    rows = max(STRIP // max(image.width, 1), 1)
    for top in range(0, image.height, rows):
        strip = image.crop((0, top, image.width, min(top + rows, image.height)))
        if white:  # Pillow's own conversion clips at 255, which turns a 16-bit image white.
            strip = Image.fromarray(
                (np.asarray(strip, np.float32) * (255 / white)).round().clip(0, 255).astype(np.uint8)
            )
        if strip.has_transparency_data:
            strip = Image.alpha_composite(Image.new("RGBA", strip.size, "white"), strip.convert("RGBA"))
        flat.paste(strip.convert(mode), (0, top))
    return flat


def _white(image: Image.Image) -> int | None:
    """Find the value of white in an image of over 8 bits."""
    if not image.mode.startswith(("I", "F")):
        return None
    # 32-bit modes state no range, so take the smallest usual one that fits.
    ranges = {"F": (1, 255), "I": (255,)}.get(image.mode, ())
    return next((top for top in ranges if np.max(image.getextrema()) <= top), 65535)


def _from_pixels(row: object) -> Image.Image:
    pixels = row.numpy(force=True) if hasattr(row, "numpy") else np.asarray(row)
    shape = pixels.shape
    if pixels.ndim == 3 and shape[0] in (1, 3, 4) and shape[2] not in (1, 3, 4):
        pixels = pixels.transpose(1, 2, 0)
    if pixels.ndim == 3 and pixels.shape[2] == 1:
        pixels = pixels[..., 0]
    if pixels.dtype != np.uint8 or pixels.ndim < 2 or pixels.shape[2:] not in ((), (3,), (4,)):
        raise HaltwiseError(
            f"Expected an image as uint8 pixels in HW, HWC or CHW order, but got {pixels.dtype} of shape {shape}. "
            "Pass pixels from 0 to 255 as uint8, or image files."
        )
    return Image.fromarray(np.ascontiguousarray(pixels))
