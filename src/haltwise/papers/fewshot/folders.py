"""Images by class, from folders, archives or Python objects."""

import os
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from PIL import Image

from haltwise.data.archives import is_hidden
from haltwise.data.arrays import read_plain_pickle
from haltwise.data.images import check_images, list_images
from haltwise.data.samples import ROLES, Samples
from haltwise.data.sources import read_samples
from haltwise.data.splits import locate
from haltwise.inference.errors import HaltwiseError

#: Each class's name and its images, as anything that `open_image` takes.
ImagesByClass = dict[Any, list[Any]]


def read_classes(source: object) -> ImagesByClass:
    """Read two or more classes, none of them empty. In a folder or an archive, a class is a folder of images."""
    where = source if isinstance(source, str | os.PathLike) else "the data"
    if isinstance(source, str | os.PathLike):
        source = locate(source)
    if isinstance(source, Mapping):
        one = (str, os.PathLike, Image.Image)
        classes = {name: [images] if isinstance(images, one) else list(images) for name, images in source.items()}
    elif isinstance(source, Path) and source.is_dir():
        classes = _from_folder(source)
    elif isinstance(source, Path) and source.suffix == ".pkl":
        classes = mini_imagenet(source.read_bytes(), source)
    else:
        samples = read_samples(source, labels="required")
        classes = defaultdict(list)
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


def hashes_of(classes: ImagesByClass) -> list[bytes]:
    images = [Path(image) if isinstance(image, str) else image for members in classes.values() for image in members]
    return Samples("image", images).hashes()


def _from_folder(source: Path) -> ImagesByClass:
    """Read a class from each outermost folder that holds images, with all below it, named by its path in `source`."""
    paths, _ = list_images(source, by_class=False)
    check_images(paths)
    images = {path.relative_to(source): path for path in paths}
    holders = {name.parent for name in images}
    if loose := [name for name in images if len(name.parts) == 1]:
        raise HaltwiseError(
            f"Expected a subfolder for each class in {source}, but {len(loose)} images lie outside any, such as "
            f"{loose[0]}. Move them into their classes' folders."
        )
    splits = sorted({name.parts[0] for name in holders if len(name.parts) > 1} & ROLES.keys())
    if len(splits) > 1:
        raise HaltwiseError(f"Expected classes in {source}, but {', '.join(splits)} are splits. Pass one of them.")
    found: ImagesByClass = defaultdict(list)
    for name, image in images.items():
        outermost = next(above for above in reversed(name.parents) if above in holders)
        found[outermost.as_posix()].append(image)
    filled = {above for name in images for above in name.parents}
    for name in [path.relative_to(source) for path in source.rglob("*") if path.is_dir()]:
        if name not in filled and not is_hidden(name) and holders.isdisjoint(name.parents):
            found[name.as_posix()] = []
    return found


def mini_imagenet(content: bytes, name: object) -> ImagesByClass:
    """Read the classes in one of the three mini-ImageNet files of Ren et al."""
    cache = read_plain_pickle(content, name)
    try:
        return {label: [cache["image_data"][row] for row in rows] for label, rows in cache["class_dict"].items()}
    except (KeyError, IndexError, TypeError, AttributeError) as error:
        raise HaltwiseError(f"Expected mini-ImageNet's image_data and class_dict in {name}. Fetch it again.") from error
