"""Opening any image as 8-bit colour or grey."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import numpy as np
from PIL import Image, ImageOps

from haltwise.inference.errors import HaltwiseError, first_line

#: An image is converted in strips of about this many pixels, since each step makes a copy.
STRIP = 2**20


@dataclass(frozen=True)
class Packed:
    """An image file's content, as it came out of an archive."""

    name: str
    content: bytes = field(repr=False)


def open_image(item: object, mode: Literal["RGB", "L"]) -> Image.Image:
    """Open a file, a PIL image or a uint8 row (HW, HWC or CHW) upright, and on white if it is transparent."""
    if isinstance(item, str | Path | Packed):
        with opened(item) as image:
            image.load()
            ImageOps.exif_transpose(image, in_place=True)
            return _flatten(image, mode)
    return _flatten(ImageOps.exif_transpose(item if isinstance(item, Image.Image) else _from_pixels(item)), mode)


@contextmanager
def opened(file: str | Path | Packed) -> Iterator[Image.Image]:
    path = file.name if isinstance(file, Packed) else file
    try:
        with Image.open(io.BytesIO(file.content) if isinstance(file, Packed) else file) as image:
            yield image
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise HaltwiseError(f"Could not read the image {path} ({first_line(error)}). Replace or remove it.") from error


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
