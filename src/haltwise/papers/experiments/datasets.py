"""Readers for the public image data sets, packed or unpacked, in their published layouts."""

import gzip
import io
import tarfile
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path, PurePosixPath
from typing import IO, NamedTuple, TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageOps
from scipy.io import loadmat
from torch import Tensor

from haltwise.data.archives import PACKED, entries, is_hidden
from haltwise.data.arrays import Array, load_arrays, parse_idx, read_plain_pickle
from haltwise.data.imagesets import ImageArray, ImageSet
from haltwise.inference.errors import HaltwiseError, first_line, warn
from haltwise.inference.images import Packed, open_image

T = TypeVar("T")
#: The training and the test set.
Sets = tuple[ImageSet, ImageSet]


class PublicDataset(NamedTuple):
    """A data set that is a folder or an archive under one of `names`, and can be had from `home`."""

    title: str
    names: Sequence[str]
    home: str

    def find(self, folder: Path | None) -> Path:
        for name, suffix in product(self.names, ("", *PACKED)):
            if folder and (folder / f"{name}{suffix}").exists():
                return folder / f"{name}{suffix}"
        where = f"in {folder}, but it is not there" if folder else "in the folder that --data names, but got none"
        raise HaltwiseError(
            f"Expected {self.title} {where}. Get it from {self.home}, and put it into the --data folder as "
            f"{self.names[0]}, packed or unpacked."
        )


def members(source: Path, wanted: Callable[[PurePosixPath], bool]) -> Iterator[tuple[PurePosixPath, bytes]]:
    """Yield the name and content of each `wanted` file in a folder or an archive.

    A tar file is read once, in its order.
    """
    if source.is_dir():
        names = (PurePosixPath(path.relative_to(source)) for path in sorted(source.rglob("*")) if path.is_file())
        yield from ((name, (source / name).read_bytes()) for name in names if wanted(name) and not is_hidden(name))
        return
    with entries(source) as found:
        for name, _, opener in found:
            file = opener() if opener and wanted(name) else None
            if file:
                yield name, file.read()


def noisy_copies(patterns: Tensor, side: int) -> Tensor:
    """Make 8-bit images for a run without data, by enlarging `patterns` (rows, channels, 4, 4) and adding noise."""
    images = F.interpolate(patterns, side)
    return (200 * images + 55 * torch.rand_like(images)).byte()


MNIST = PublicDataset("MNIST's four IDX files", ("mnist", "MNIST"), "yann.lecun.com/exdb/mnist")
FASHION = PublicDataset(
    "Fashion-MNIST's four IDX files", ("fashion-mnist",), "github.com/zalandoresearch/fashion-mnist"
)
CIFAR_HOME = "cs.toronto.edu/~kriz/cifar.html"
CIFAR = {
    10: PublicDataset(
        "CIFAR-10", ("cifar-10-python", "cifar-10-batches-py", "cifar10-jpeg", "cifar10-jpeg-full"), CIFAR_HOME
    ),
    100: PublicDataset("CIFAR-100", ("cifar-100-python", "cifar100-jpeg", "cifar100-jpeg-full"), CIFAR_HOME),
}
SVHN = PublicDataset("SVHN's three _32x32.mat files", ("svhn", "SVHN"), "ufldl.stanford.edu/housenumbers")
TINY = PublicDataset("Tiny ImageNet", ("tiny-imagenet-200",), "cs231n.stanford.edu/tiny-imagenet-200.zip")
IMAGENET_TRAIN = PublicDataset("ImageNet's ILSVRC2012_img_train", ("ILSVRC2012_img_train", "train"), "image-net.org")
IMAGENET_VALIDATION = PublicDataset("ImageNet's ILSVRC2012_img_val", ("ILSVRC2012_img_val", "val"), "image-net.org")
IMAGENET_DEVKIT = PublicDataset("ImageNet's ILSVRC2012_devkit_t12", ("ILSVRC2012_devkit_t12",), "image-net.org")
DEBIAN_FASHION = Path("/usr/share/datasets/fashion-mnist")


def read_mnist(folder: Path | None, published: PublicDataset = MNIST) -> Sets:
    """Read MNIST, or a set in its layout. The four files may also lie in `folder` itself."""
    source = folder if folder and any(folder.glob("train-images*idx3*")) else published.find(folder)
    found = members(source, lambda name: "-ubyte" in name.name and not (source == folder and name.parent.name))
    files = {name.name.removesuffix(".gz").replace(".", "-"): (source / name, content) for name, content in found}

    def array(name: str) -> Array:
        path, content = _required(files, name, source)
        try:
            return parse_idx(gzip.decompress(content) if content.startswith(b"\x1f\x8b") else content, path)
        except (OSError, EOFError, zlib.error) as error:
            raise HaltwiseError(f"Could not read {path} ({first_line(error)}). Fetch it again.") from error

    def image_set(part: str) -> ImageSet:
        images = _labelled(array(f"{part}-images-idx3-ubyte"), array(f"{part}-labels-idx1-ubyte"), (28, 28), source)
        return ImageSet.spooled(images, source)

    return image_set("train"), image_set("t10k")


def read_fashion_mnist(folder: Path | None) -> Sets:
    """Read Fashion-MNIST. Without a `folder`, it comes from Debian's dataset-fashion-mnist if that is installed."""
    return read_mnist(folder or (DEBIAN_FASHION if DEBIAN_FASHION.is_dir() else None), FASHION)


def read_cifar(folder: Path | None, classes: int) -> tuple[ImageSet, ImageSet, bool]:
    """Read CIFAR's two sets, and say whether they are a JPEG copy, with class folders under train/ and test/."""
    published = CIFAR[classes]
    source = published.find(folder)
    if "jpeg" not in source.name:
        return *read_cifar_batches(source, classes), False
    warn(f"{source.name} is a JPEG copy of {published.title}, so errors on it cannot be compared with published ones.")
    return *_from_folders(source), True


def read_cifar_batches(source: Path, classes: int) -> Sets:
    """Read CIFAR from the pickled batches of its Python version."""
    train = [f"data_batch_{k}" for k in range(1, 6)] if classes == 10 else ["train"]
    test = ["test_batch"] if classes == 10 else ["test"]
    label_key = "labels" if classes == 10 else "fine_labels"
    found = members(source, lambda name: name.name in train + test)
    files = {name.name: read_plain_pickle(content, source / name) for name, content in found}

    def joined(names: list[str]) -> ImageSet:
        batches = [_required(files, name, source) for name in names]
        rows = np.concatenate([_required(batch, "data", source) for batch in batches])
        labels = np.concatenate([_required(batch, label_key, source) for batch in batches])
        images = rows.reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1) if rows.shape[1:] == (3072,) else rows
        return ImageSet.spooled(_labelled(images, labels, (32, 32, 3), source), source)

    return joined(train), joined(test)


def read_svhn(folder: Path | None) -> tuple[ImageSet, ImageSet, ImageSet]:
    """Read SVHN's training, validation and test sets.

    As in the paper, 400 images of each class of train and 200 of extra validate.
    """
    source = folder if folder and (folder / "train_32x32.mat").exists() else SVHN.find(folder)
    sizes = []

    def images(*parts: str) -> Iterator[tuple[ImageArray, int]]:
        for path in (source / f"{part}_32x32.mat" for part in parts):
            arrays = load_arrays(path)
            assert isinstance(arrays, dict)  # A MATLAB file names its arrays.
            pixels = np.moveaxis(_required(arrays, "X", path), -1, 0)
            labels = _required(arrays, "y", path).ravel() % 10  # The digit 0 has the label 10.
            sizes.append(labels.size)
            yield from _labelled(pixels, labels, (32, 32, 3), path)

    both = ImageSet.spooled(images("train", "extra"), source)
    rest, easy = both.hold_out(200, among=both.places >= sizes[0])
    rest, hard = rest.hold_out(400, among=rest.places < sizes[0])
    return rest, both.take(torch.cat([hard.places, easy.places])), ImageSet.spooled(images("test"), source)


def read_tiny_imagenet(source: Path) -> Sets:
    """Read Tiny ImageNet's training and validation sets. Its test images have no labels."""
    found = members(source, lambda name: name.stem in ("wnids", "val_annotations"))
    notes = {name.name: content.decode() for name, content in found}
    classes = _numbered(_required(notes, "wnids.txt", source).split())
    annotations = _required(notes, "val_annotations.txt", source).splitlines()
    named = dict(line.split("\t")[:2] for line in annotations if "\t" in line)

    def images(part: str) -> Iterator[tuple[ImageArray, int]]:
        for name, content in members(source, lambda name: name.suffix == ".JPEG" and part in name.parts):
            wnid = name.parts[-3] if part == "train" else _required(named, name.name, source)
            yield _decoded(source / name, content), _required(classes, wnid, source)

    return ImageSet.spooled(images("train"), source), ImageSet.spooled(images("val"), source)


def _from_folders(source: Path) -> Sets:
    names = list[PurePosixPath]()

    def images() -> Iterator[tuple[ImageArray, int]]:
        for name, content in members(source, lambda name: name.suffix in (".jpg", ".png") and len(name.parts) > 2):
            names.append(name)
            yield _decoded(source / name, content), 0

    every = ImageSet.spooled(images(), source)
    classes = _numbered([name.parent.name for name in names])
    every = replace(every, labels=torch.tensor([classes[name.parent.name] for name in names]))
    is_test = torch.tensor([name.parts[-3] == "test" for name in names])
    if is_test.all() or not is_test.any():
        raise HaltwiseError(f"Expected both train/ and test/ in {source}, but one is missing. Fetch it again.")
    return every.take(~is_test), every.take(is_test)


def _decoded(path: Path, content: bytes) -> ImageArray:
    return np.asarray(open_image(Packed(str(path), content), "RGB"))


def _numbered(names: Sequence[str]) -> dict[str, int]:
    return {name: number for number, name in enumerate(sorted(set(names)))}


def _labelled(images: Array, labels: Array, shape: tuple[int, ...], source: Path) -> Iterator[tuple[ImageArray, int]]:
    if images.shape != (*labels.shape, *shape) or images.dtype != np.uint8:
        raise HaltwiseError(
            f"Expected 8-bit images of {shape} and a label for each in {source}, but it holds {images.dtype} "
            f"{images.shape} and labels {labels.shape}. Fetch it again."
        )
    return zip(images, labels.tolist(), strict=True)


def _required(found: Mapping[str, T], name: str, source: Path) -> T:
    if name not in found:
        raise HaltwiseError(f"Expected {name} in {source}, but it is not there. Is it the right archive, and whole?")
    return found[name]


class Place(NamedTuple):
    """The place of an image's bytes, and its class if its folder or its inner archive says that."""

    file: str
    start: int
    size: int
    name: str
    wnid: str


def read_imagenet(folder: Path | None, side: int = 256) -> Sets:
    """Open ImageNet's training and validation sets, which read each image's central square at `side` when needed."""
    folder = folder / "imagenet" if folder and (folder / "imagenet").is_dir() else folder
    train = _places(IMAGENET_TRAIN.find(folder))
    validation = _places(IMAGENET_VALIDATION.find(folder))
    classes = _numbered([place.wnid for place in train])
    if any(place.wnid not in classes for place in validation):
        truth = _ground_truth(IMAGENET_DEVKIT.find(folder))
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
    """List the images in a tar file, and in the tar file of each class inside it, from the headers alone."""
    with tarfile.open(fileobj=file, mode="r:") as archive:
        for member in archive:
            name = Path(member.name)
            inner = archive.extractfile(member) if name.suffix == ".tar" and not wnid else None
            if inner:
                yield from _in_tar(path, inner, member.offset_data, name.stem)
            elif name.suffix == ".JPEG":
                yield Place(path, start + member.offset_data, member.size, member.name, wnid or name.parent.name)


def _ground_truth(devkit: Path) -> dict[str, str]:
    """Read the class of each validation image, by the eight digits in its name."""
    found = members(devkit, lambda name: name.stem.endswith(("meta", "ground_truth")))
    files = {name.suffix: content for name, content in found}
    try:
        meta = loadmat(io.BytesIO(files[".mat"]), squeeze_me=True)  # type: ignore[arg-type]
        wnids = {int(row[0]): str(row[1]) for row in meta["synsets"]}
        return {f"{number:08}": wnids[int(line)] for number, line in enumerate(files[".txt"].split(), 1)}
    except Exception as error:  # A damaged MATLAB file raises almost any kind.
        raise HaltwiseError(f"Expected meta.mat and the ground truth in {devkit} ({first_line(error)}).") from error
