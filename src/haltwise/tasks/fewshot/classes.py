"""Images by class, from folders, archives or Python objects."""

import os
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from haltwise.core.errors import HaltwiseError
from haltwise.data.benchmarks import PACKED, members
from haltwise.data.images import EXTENSIONS, Packed, check_images, list_images, visible
from haltwise.data.pickles import read_plain_pickle
from haltwise.data.reading import read_samples

#: Each class's name and its images, as anything that `open_image` takes.
Classes = dict[Any, list[Any]]


def read_classes(source: Any) -> Classes:
    """At least two classes, none of them empty. In a folder or an archive, a class is a folder that holds images."""
    where = source if isinstance(source, str | os.PathLike) else "the data"
    if isinstance(source, Mapping) and all(isinstance(images, list | tuple) for images in source.values()):
        classes = {name: list(images) for name, images in source.items()}
    elif where is source and Path(source).is_dir():
        classes = _from_folder(Path(source))
    elif where is source and Path(source).is_file() and str(source).endswith((*PACKED, ".pkl")):
        classes = _from_file(Path(source))
    else:
        samples, classes = read_samples(source, labels="required"), defaultdict(list)
        if samples.kind == "text":
            raise HaltwiseError(f"Expected images in {where}, but got texts. Few-shot learners take images only.")
        for image, label in zip(samples.items, samples.labels or (), strict=True):
            classes[label].append(image)
    if empty := [str(name) for name, images in classes.items() if not images]:
        raise HaltwiseError(
            f"Expected at least 1 image of every class in {where}, but {', '.join(empty[:10])} "
            f"{'has' if len(empty) == 1 else 'have'} 0. Add an image, or remove the folder."
        )
    if len(classes) < 2:
        found = "".join(f": {name}, with {len(images)} images" for name, images in classes.items())
        raise HaltwiseError(f"Expected at least 2 classes in {where}, but got {len(classes)}{found}. Add a class.")
    return dict(classes)


def _from_folder(folder: Path) -> Classes:
    def leaves(path: Path) -> list[Path]:
        inner = [each for each in visible(path) if each.is_dir() and not each.is_symlink()]
        return [leaf for each in inner for leaf in leaves(each)] or [path]

    paths, _ = list_images(folder, by_class=False)
    if loose := [path for path in paths if path.parent == folder]:
        raise HaltwiseError(
            f"Expected a subfolder for each class in {folder}, but {len(loose)} images lie outside any, such as "
            f"{loose[0].name}. Move them into their classes' folders."
        )
    check_images(paths)
    found = defaultdict(list)
    for path in paths:
        found[path.parent].append(path)
    filled = {above for path in found for above in (path, *path.parents)}
    empty: dict[Path, list[Path]] = {
        leaf: [] for leaf in leaves(folder) if leaf not in filled and leaf.parent not in found
    }
    return {path.relative_to(folder).as_posix(): images for path, images in (found | empty).items()}


def _from_file(path: Path) -> Classes:
    if path.suffix == ".pkl":
        return mini_imagenet(path.read_bytes(), path)
    classes: Classes = defaultdict(list)
    for name, content in sorted(members(path, lambda name: name.suffix.lower() in EXTENSIONS)):
        classes[str(name.parent)].append(Packed(str(path / name), content))
    root = os.path.commonpath(list(classes)) if len(classes) > 1 else ""
    return {name.removeprefix(f"{root}/"): images for name, images in classes.items()}


def mini_imagenet(content: bytes, name: object) -> Classes:
    """One of the three files in the archive of Ren et al."""
    cache = read_plain_pickle(content, name)
    try:
        return {label: [cache["image_data"][row] for row in rows] for label, rows in cache["class_dict"].items()}
    except (KeyError, IndexError, TypeError, AttributeError) as error:
        raise HaltwiseError(f"Expected mini-ImageNet's image_data and class_dict in {name}. Fetch it again.") from error
