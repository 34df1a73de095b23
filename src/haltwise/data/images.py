"""Finding and checking image files."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from haltwise.data.archives import is_hidden
from haltwise.data.samples import ROLES
from haltwise.inference.errors import HaltwiseError, warn
from haltwise.inference.images import open_image, opened
from haltwise.inference.progress import track

EXTENSIONS = {".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif", ".ppm", ".pgm"}
# Listed though Pillow may lack a decoder: better a refusal by name than a photo silently left out.
EXTENSIONS |= {".heic", ".heif", ".jp2", ".pbm"}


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
