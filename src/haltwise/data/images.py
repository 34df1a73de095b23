"""Finding and checking image files."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from haltwise.data.archives import is_hidden
from haltwise.data.samples import ROLES, Data
from haltwise.inference.errors import HaltwiseError, warn
from haltwise.inference.images import open_image, opened
from haltwise.inference.progress import track

EXTENSIONS = {".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif", ".ppm", ".pgm"}
# Listed though Pillow may lack a decoder: better a refusal by name than a photo silently left out.
EXTENSIONS |= {".heic", ".heif", ".jp2", ".pbm"}


def is_grey(items: Iterable[Data]) -> bool:
    channels = (open_image(item, "RGB").split() for item in items)
    return all(red.tobytes() == green.tobytes() == blue.tobytes() for red, green, blue in channels)


def check_images(paths: Sequence[Path]) -> None:
    """Refuse the first file that is no image. Only headers are read."""
    for path in track(paths, "Checking images") if len(paths) > 1000 else paths:
        with opened(path):
            pass


def list_images(folder: Path, *, by_class: bool) -> tuple[list[Path], list[str] | None]:
    """List the images under `folder` in order of name and, if asked `by_class`, the subfolder that holds each."""
    paths = list(_walk(folder))
    if not paths:
        tables = [path.name for path in visible(folder) if path.suffix.lower() in (".csv", ".tsv", ".jsonl", ".npz")]
        fix = f"Pass one of its files: {', '.join(tables[:5])}." if tables else "Pass a folder of images, or a file."
        raise HaltwiseError(f"Expected images in {folder}, but found none. {fix}")
    return paths, classes_of(folder, paths) if by_class else None


def classes_of(folder: Path, paths: list[Path]) -> list[str] | None:
    """Name the subfolder of `folder` that holds each file, if there are subfolders."""
    classes = [path.relative_to(folder).parts[0] for path in paths if path.parent != folder]
    if not classes:
        return None
    _refuse_splits(folder, sorted(set(classes)), paths)
    if loose := [path for path in paths if path.parent == folder]:
        raise HaltwiseError(
            f"Expected every image of {folder} in a class's subfolder, but {len(loose)} lie outside them, "
            f"such as {loose[0].name}. Move or remove them."
        )
    if empty := sorted({path.name for path in visible(folder) if path.is_dir()} - set(classes)):
        warn(f"These subfolders of {folder} hold no samples and are not classes: {', '.join(empty)}.")
    return classes


def _refuse_splits(folder: Path, names: list[str], paths: list[Path]) -> None:
    splits = [name for name in names if name.lower() in ROLES]
    nested = {
        path.relative_to(folder).parts[0] for path in paths if path.parent.parent != folder and path.parent != folder
    }
    # A lone "train" among "bus" and "car" is a vehicle.
    if len(splits) > 1 or nested.intersection(splits) or (len(names) == 1 and nested):
        choices = " or ".join(str(folder / name) for name in splits or names)
        raise HaltwiseError(
            f"Expected a subfolder per class in {folder}, but {', '.join(splits or names)} "
            f"{'are splits' if len(splits) > 1 else 'holds folders itself'}. Pass {choices}."
        )


def visible(folder: Path) -> list[Path]:
    try:
        return sorted(path for path in folder.iterdir() if not is_hidden(Path(path.name)))
    except OSError as error:
        raise HaltwiseError(f"Could not list {folder}: {error.strerror}. Check its permissions.") from error


def _walk(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Yield the images under a folder. Unlike `rglob` this follows links, but never in a circle."""
    real = folder.resolve()
    if real in above:
        return
    for path in visible(folder):
        if path.is_dir():
            yield from _walk(path, (*above, real))
        elif path.suffix.lower() in EXTENSIONS:
            yield path
