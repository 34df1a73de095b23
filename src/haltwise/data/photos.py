"""Image files whose pixels are replaced while all else stays: bit depth, alpha, orientation and colour profile.

libvips does this, since Pillow reads 16-bit colour as 8-bit.
"""

import io
import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyvips
import torch
from PIL import Image
from PIL.PpmImagePlugin import PpmImageFile
from torch import Tensor

from haltwise.inference.errors import HaltwiseError, first_line
from haltwise.inference.files import replacing
from haltwise.inference.images import opened

_JPEG = {"Q": 95, "subsample_mode": "off"}
_TIFF = {"compression": "deflate"}
#: The settings with which each format is written.
WRITERS: dict[str, Mapping[str, object]] = {
    ".png": {"compression": 3},
    ".tif": _TIFF,
    ".tiff": _TIFF,
    ".webp": {"lossless": True, "exact": True},
    ".jpg": _JPEG,
    ".jpeg": _JPEG,
}
LOADERS = {b"\x89PNG": "png", b"\xff\xd8": "jpeg", b"II": "tiff", b"MM": "tiff", b"RIFF": "webp", b"GIF8": "gif"}
WHITE = {torch.uint8: 255, torch.uint16: 65535}
#: They describe how the old file was packed, and would make a writer reduce the new pixels to match.
_STALE = ("palette", "palette-bit-depth", "bits-per-sample", "gif-palette")


@dataclass(frozen=True)
class Photo:
    """`pixels` (channels, height, width) as stored, not turned upright, and without alpha."""

    pixels: Tensor
    source: pyvips.Image

    @classmethod
    def read(cls, path: Path) -> "Photo":
        try:
            image = _decoded(path)
        except (OSError, pyvips.Error) as error:
            reason = " ".join(str(error).split())[:200]
            raise HaltwiseError(f"Could not read the image {path} ({reason}). Replace or remove it.") from error
        colours = image[: image.bands - 1] if image.hasalpha() else image
        return cls(torch.from_numpy(np.atleast_3d(colours.numpy())).permute(2, 0, 1), image)

    def write(self, path: Path, pixels: Tensor) -> None:
        """Write this photo with other `pixels`, of the same type and shape."""
        self.check_fits(path)
        source = self.source
        image = pyvips.Image.new_from_array(pixels.permute(1, 2, 0).contiguous().numpy())
        if source.hasalpha():
            image = image.bandjoin(source[source.bands - 1])
        image = image.copy(interpretation=source.interpretation, xres=source.xres, yres=source.yres)
        for name in set(source.get_fields()) - {*image.get_fields(), *_STALE}:
            image.set_type(source.get_typeof(name), name, source.get(name))
        write_image(path, image)

    def check_fits(self, path: Path) -> None:
        """Refuse a format that would lose part of this photo."""
        suffix = check_format(path)
        source = self.source
        holders = {
            "floating-point values": (source.format == "float", (".tif", ".tiff")),
            "CMYK colours": (source.interpretation == "cmyk", (".tif", ".tiff", ".jpg", ".jpeg")),
            "16 bits": (source.format == "ushort", (".png", ".tif", ".tiff")),
            "alpha channel": (source.hasalpha(), (".png", ".tif", ".tiff", ".webp")),
        }
        for what, (present, suffixes) in holders.items():
            if present and suffix not in suffixes:
                raise HaltwiseError(f"{path} cannot hold the input's {what}. End its name in {suffixes[0]}.")

    def write_beside(self, path: Path, picture: Tensor) -> None:
        """Write the 8-bit `picture` (3, height, width), which is to be shown the same way up as this photo."""
        image = pyvips.Image.new_from_array(picture.permute(1, 2, 0).contiguous().numpy(), interpretation="srgb").copy()
        if self.source.get_typeof("orientation"):
            image.set_type(pyvips.GValue.gint_type, "orientation", self.source.get("orientation"))
        write_image(path, image)


def check_format(path: Path) -> str:
    suffix = path.suffix.lower()
    if suffix not in WRITERS:
        raise HaltwiseError(f"Expected an image's name to end in one of {list(WRITERS)}, but got {path}. Rename it.")
    return suffix


def write_image(path: Path, image: pyvips.Image) -> None:
    suffix = check_format(path)
    try:
        packed = image.write_to_buffer(suffix, **WRITERS[suffix])
    except pyvips.Error as error:
        raise HaltwiseError(f"Could not encode {path} ({first_line(error)}). Try a .png or .tif file.") from error
    with replacing(path) as scratch:
        scratch.write_bytes(packed)


def to_unit(pixels: Tensor) -> Tensor:
    """Convert pixels to single precision, with black at 0 and white at 1."""
    return pixels.float().div_(WHITE[pixels.dtype]) if pixels.dtype in WHITE else pixels.float()


def from_unit(values: Tensor, dtype: torch.dtype) -> Tensor:
    return values.mul(WHITE[dtype]).round_().clamp_(0, WHITE[dtype]).to(dtype) if dtype in WHITE else values.to(dtype)


def _decoded(path: Path) -> pyvips.Image:
    """Decode an image with a named loader, since libvips would also render drawings that have an image's name."""
    packed = path.read_bytes()
    kind = next((kind for start, kind in LOADERS.items() if packed.startswith(start)), None)
    if kind is None:
        kind = "png"
        packed = _as_png(path)
    load = getattr(pyvips.Image, f"{kind}load_buffer")
    # libjpeg only warns when a part of the picture is missing.
    image = load(packed, fail_on="warning" if kind == "jpeg" else "error")
    limit = 2 * (Image.MAX_IMAGE_PIXELS or 2**62)
    if image.width * image.height > limit:
        raise HaltwiseError(
            f"Expected at most {limit:,} pixels, but {path} has {image.width} x {image.height}. Cut it into parts."
        )
    is_animated = kind == "png" and b"acTL" in packed[: packed.find(b"IDAT")]
    if is_animated or (image.get_typeof("n-pages") and image.get("n-pages") > 1):
        raise HaltwiseError(f"Expected one image in {path}, but it holds several. Save each as a file of its own.")
    if image.format not in ("uchar", "ushort", "float"):
        raise HaltwiseError(f"Expected 8 bits, 16 bits or floats in {path}, but got {image.format}. Convert it.")
    return image.copy_memory()


def _as_png(path: Path) -> bytes:
    """Convert an image in a format that only Pillow reads to PNG."""
    with opened(path) as image, io.BytesIO() as buffer:
        if isinstance(image, PpmImageFile) and image.mode == "RGB" and image.tile[0][0] != "raw":
            raise HaltwiseError(f"{path} is a PPM file whose depth would be lost. Save it as TIFF or PNG.")
        still = image.convert("I;16") if image.mode == "I" else image
        still.save(buffer, "png", compress_level=0, exif=image.getexif(), save_all=getattr(image, "n_frames", 1) > 1)
        return buffer.getvalue()


pyvips.cache_set_max(0)  # Or the last hundred photos would stay in memory.
logging.getLogger("pyvips").setLevel(logging.WARNING)  # It notes every thread that it starts.
