"""ImageNet (ILSVRC 2012), read image by image from its folders or straight from its tar files."""

import io
import tarfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import torch
from PIL import Image, ImageOps
from scipy.io import loadmat

from haltwise.data.imagesets import ImageArray, ImageSet
from haltwise.experiments.published import Published, members
from haltwise.inference.errors import HaltwiseError, first_line
from haltwise.inference.images import Packed, open_image

TRAIN, VALIDATION, DEVKIT = (
    Published(f"ImageNet's {names[0]}", names, "image-net.org")
    for names in (("ILSVRC2012_img_train", "train"), ("ILSVRC2012_img_val", "val"), ("ILSVRC2012_devkit_t12",))
)


class Place(NamedTuple):
    """Where an image's bytes lie; and its class, if its folder or its inner archive says that."""

    file: str
    start: int
    size: int
    name: str
    wnid: str


def read_imagenet(folder: Path | None, side: int = 256) -> tuple[ImageSet, ImageSet]:
    """The training and the validation set, each image's central square at `side`."""
    folder = folder / "imagenet" if folder and (folder / "imagenet").is_dir() else folder
    train, validation = (_places(part.find(folder)) for part in (TRAIN, VALIDATION))
    classes = {wnid: k for k, wnid in enumerate(sorted({place.wnid for place in train}))}
    if any(place.wnid not in classes for place in validation):
        truth = _ground_truth(DEVKIT.find(folder))
        validation = [place._replace(wnid=truth.get(Path(place.name).stem[-8:], "")) for place in validation]
    if stray := next((place for place in validation if place.wnid not in classes), None):
        raise HaltwiseError(f"Expected a training class for {stray.name} in {stray.file}, but found none.")

    def image_set(places: list[Place]) -> ImageSet:
        def fetch(index: int) -> ImageArray:
            place = places[index]
            with Path(place.file).open("rb") as file:
                file.seek(place.start)
                image = open_image(Packed(f"{place.name} in {place.file}", file.read(place.size)), "RGB")
            return np.asarray(ImageOps.fit(image, (side, side), Image.Resampling.BILINEAR))

        return ImageSet(fetch, torch.arange(len(places)), torch.tensor([classes[place.wnid] for place in places]))

    return image_set(train), image_set(validation)


def _places(source: Path) -> list[Place]:
    try:
        if source.is_dir():
            places = [Place(str(path), 0, -1, path.name, path.parent.name) for path in sorted(source.rglob("*.JPEG"))]
        else:
            with source.open("rb") as file:
                places = list(_in_tar(str(source), file, 0, ""))
    except (OSError, tarfile.TarError) as error:
        raise HaltwiseError(f"Could not read {source} ({first_line(error)}). Fetch it again, uncompressed.") from error
    if not places:
        raise HaltwiseError(f"Expected .JPEG files in {source}, but found none. Is it the right archive?")
    return places


def _in_tar(path: str, file: IO[bytes], start: int, wnid: str) -> Iterator[Place]:
    """The training archive holds an archive for each class. Only the headers are read."""
    with tarfile.open(fileobj=file, mode="r:") as archive:
        for member in archive:
            if member.name.endswith(".tar") and not wnid and (inner := archive.extractfile(member)):
                yield from _in_tar(path, inner, member.offset_data, Path(member.name).stem)
            elif member.name.endswith(".JPEG"):
                yield Place(
                    path, start + member.offset_data, member.size, member.name, wnid or Path(member.name).parent.name
                )


def _ground_truth(devkit: Path) -> dict[str, str]:
    """The class of each validation image, by the eight digits in its name."""
    files = {
        name.suffix: content
        for name, content in members(devkit, lambda name: name.stem.endswith(("meta", "ground_truth")))
    }
    try:
        meta: Any = io.BytesIO(files[".mat"])
        wnids = {int(row[0]): str(row[1]) for row in loadmat(meta, squeeze_me=True)["synsets"]}
        return {f"{number:08}": wnids[int(line)] for number, line in enumerate(files[".txt"].split(), 1)}
    except Exception as error:  # A damaged MATLAB file raises almost any kind.
        raise HaltwiseError(f"Expected meta.mat and the ground truth in {devkit} ({first_line(error)}).") from error
