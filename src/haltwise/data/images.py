"""Finding image files, and opening any of them as 8-bit colour or grey."""

import io
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from PIL import Image, ImageOps

from haltwise.core.errors import HaltwiseError, first_line, warn
from haltwise.core.progress import track
from haltwise.data.archives import is_hidden
from haltwise.data.roles import ROLES

EXTENSIONS = {".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif", ".ppm", ".pgm"}
# Listed though Pillow may lack a decoder: better a refusal by name than a photo silently left out.
EXTENSIONS |= {".heic", ".heif", ".jp2", ".pbm"}


@dataclass(frozen=True)
class Packed:
    """An image file's content, as it came out of an archive."""

    name: str
    content: bytes = field(repr=False)


def open_image(item: Any, mode: Literal["RGB", "L"]) -> Image.Image:
    """A file, a PIL image or a uint8 row (HW, HWC or CHW) as a person sees it: upright, and on white if transparent."""
    if isinstance(item, str | Path | Packed):
        with opened(item) as image:
            return _flatten(image, mode)
    return _flatten(item if isinstance(item, Image.Image) else _from_pixels(item), mode)


@contextmanager
def opened(file: str | Path | Packed) -> Iterator[Image.Image]:
    path = file.name if isinstance(file, Packed) else file
    try:
        with Image.open(io.BytesIO(file.content) if isinstance(file, Packed) else file) as image:
            yield image
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise HaltwiseError(f"Could not read the image {path} ({first_line(error)}). Replace or remove it.") from error


def _flatten(image: Image.Image, mode: str) -> Image.Image:
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):
        image = _to_8_bits(image)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert(mode)


def _to_8_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips at 255, which turns a 16-bit image white."""
    pixels = np.asarray(image, dtype=np.float32)
    # 32-bit modes state no range, so take the smallest usual one that fits.
    ranges = {"F": (1, 255), "I": (255,)}.get(image.mode, ())
    white = next((top for top in ranges if pixels.max() <= top), 65535)
    return Image.fromarray((pixels * (255 / white)).round().clip(0, 255).astype(np.uint8))


def _from_pixels(row: Any) -> Image.Image:
    pixels = row.numpy(force=True) if isinstance(row, torch.Tensor) else np.asarray(row)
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


def is_grey(items: Iterable[Any]) -> bool:
    channels = (open_image(item, "RGB").split() for item in items)
    return all(red.tobytes() == green.tobytes() == blue.tobytes() for red, green, blue in channels)


def check_images(paths: Sequence[Path]) -> None:
    """Refuse the first file that is no image. Only headers are read."""
    for path in track(paths, "Checking images") if len(paths) > 1000 else paths:
        with opened(path):
            pass


def list_images(folder: Path, *, by_class: bool) -> tuple[list[Path], list[str] | None]:
    """The images under `folder` in order of name and, if asked `by_class`, the subfolder that holds each."""
    paths = list(_walk(folder))
    if not paths:
        tables = [path.name for path in visible(folder) if path.suffix.lower() in (".csv", ".tsv", ".jsonl", ".npz")]
        fix = f"Pass one of its files: {', '.join(tables[:5])}." if tables else "Pass a folder of images, or a file."
        raise HaltwiseError(f"Expected images in {folder}, but found none. {fix}")
    if not by_class:
        return paths, None
    classes = [path.relative_to(folder).parts[0] for path in paths if path.parent != folder]
    if not classes:
        return paths, None
    _refuse_splits(folder, sorted(set(classes)), paths)
    if loose := [path for path in paths if path.parent == folder]:
        raise HaltwiseError(
            f"Expected every image of {folder} in a class's subfolder, but {len(loose)} lie outside them, "
            f"such as {loose[0].name}. Move or remove them."
        )
    if empty := sorted({path.name for path in visible(folder) if path.is_dir()} - set(classes)):
        warn(f"These subfolders of {folder} hold no images and are not classes: {', '.join(empty)}.")
    return paths, classes


def _refuse_splits(folder: Path, names: list[str], paths: list[Path]) -> None:
    splits = [name for name in names if name.lower() in ROLES]
    nested = {parts[0] for path in paths if len(parts := path.relative_to(folder).parts) > 2}
    # A lone "train" among "bus" and "car" is a vehicle.
    if len(splits) > 1 or nested.intersection(splits) or (len(names) == 1 and nested):
        choices = " or ".join(str(folder / name) for name in splits or names)
        raise HaltwiseError(
            f"Expected a subfolder per class in {folder}, but {', '.join(splits or names)} "
            f"{'are splits' if len(splits) > 1 else 'holds folders itself'}. Pass {choices}."
        )


def visible(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if not is_hidden(Path(path.name)))


def _walk(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Unlike `rglob` this follows links, of which data sets are often made, but never in a circle."""
    if (real := folder.resolve()) in above:
        return
    for path in visible(folder):
        if path.is_dir():
            yield from _walk(path, (*above, real))
        elif path.suffix.lower() in EXTENSIONS:
            yield path
