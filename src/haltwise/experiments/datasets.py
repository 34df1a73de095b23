"""Readers for the small-image benchmarks, in their published layouts. Each gives the training and the test set."""

import gzip
import zlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import torch

from haltwise.data.arrays import load_arrays, parse_idx, read_plain_pickle
from haltwise.data.imagesets import ImageArray, ImageSet
from haltwise.experiments.published import Published, members
from haltwise.inference.errors import HaltwiseError, first_line
from haltwise.inference.images import Packed, open_image

Sets = tuple[ImageSet, ImageSet]

MNIST = Published("MNIST's four IDX files", ("mnist", "MNIST"), "yann.lecun.com/exdb/mnist")
FASHION = Published("Fashion-MNIST's four IDX files", ("fashion-mnist",), "github.com/zalandoresearch/fashion-mnist")
CIFAR_HOME = "cs.toronto.edu/~kriz/cifar.html"
CIFAR10 = Published(
    "CIFAR-10", ("cifar-10-python", "cifar-10-batches-py", "cifar10-jpeg", "cifar10-jpeg-full"), CIFAR_HOME
)
CIFAR100 = Published("CIFAR-100", ("cifar-100-python",), CIFAR_HOME)
SVHN = Published("SVHN's three _32x32.mat files", ("svhn", "SVHN"), "ufldl.stanford.edu/housenumbers")
TINY = Published("Tiny ImageNet", ("tiny-imagenet-200",), "cs231n.stanford.edu/tiny-imagenet-200.zip")
DEBIAN_FASHION = Path("/usr/share/datasets/fashion-mnist")


def read_mnist(folder: Path | None, published: Published = MNIST) -> Sets:
    """The four files may also lie in `folder` itself."""
    source = folder if folder and any(folder.glob("train-images*idx3*")) else published.find(folder)
    found = members(source, lambda name: "-ubyte" in name.name and not (source == folder and name.parent.name))
    files = {name.name.removesuffix(".gz").replace(".", "-"): (source / name, content) for name, content in found}

    def array(name: str) -> Any:
        path, content = _required(files, name, source)
        try:
            return parse_idx(gzip.decompress(content) if content.startswith(b"\x1f\x8b") else content, path)
        except (OSError, EOFError, zlib.error) as error:
            raise HaltwiseError(f"Could not read {path} ({first_line(error)}). Fetch it again.") from error

    train, test = (
        _from_arrays(array(f"{part}-images-idx3-ubyte"), array(f"{part}-labels-idx1-ubyte"), (28, 28), source)
        for part in ("train", "t10k")
    )
    return train, test


def read_fashion_mnist(folder: Path | None) -> Sets:
    """Without a `folder`, from Debian's dataset-fashion-mnist if that is installed."""
    return read_mnist(folder or (DEBIAN_FASHION if DEBIAN_FASHION.is_dir() else None), FASHION)


def read_cifar(source: Path, classes: int) -> Sets:
    """The Python version or, for CIFAR-10, a copy with a folder for each class under train/ and test/."""
    if "jpeg" in source.name:
        return _from_folders(source)
    parts = ([f"data_batch_{k}" for k in range(1, 6)], ["test_batch"]) if classes == 10 else (["train"], ["test"])
    found = members(source, lambda name: name.name in parts[0] + parts[1])
    files = {name.name: read_plain_pickle(content, source / name) for name, content in found}

    def joined(names: list[str]) -> ImageSet:
        batches = [_required(files, name, source) for name in names]
        rows = np.concatenate([_required(batch, "data", source) for batch in batches])
        labels = np.concatenate(
            [_required(batch, "labels" if classes == 10 else "fine_labels", source) for batch in batches]
        )
        images = rows.reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1) if rows.shape[1:] == (3072,) else rows
        return _from_arrays(images, labels, (32, 32, 3), source)

    return joined(parts[0]), joined(parts[1])


def read_svhn(folder: Path | None) -> tuple[ImageSet, ImageSet, ImageSet]:
    """Training, validation and test sets. As in the paper, 400 of each class of train and 200 of extra validate."""
    source = folder if folder and (folder / "train_32x32.mat").exists() else SVHN.find(folder)
    sizes = []

    def images(*parts: str) -> Iterator[tuple[ImageArray, int]]:
        for path in (source / f"{part}_32x32.mat" for part in parts):
            arrays = load_arrays(path)
            pixels, labels = (_required(arrays, name, path) for name in "Xy")
            _check(np.moveaxis(pixels, -1, 0), labels.ravel(), (32, 32, 3), path)
            sizes.append(labels.size)
            # The digit 0 has the label 10.
            yield from zip(np.moveaxis(pixels, -1, 0), (labels.ravel() % 10).tolist(), strict=True)

    both = ImageSet.spooled(images("train", "extra"), source)
    rest, easy = both.hold_out(200, among=both.places >= sizes[0])
    rest, hard = rest.hold_out(400, among=rest.places < sizes[0])
    return rest, both.take(torch.cat([hard.places, easy.places])), ImageSet.spooled(images("test"), source)


def read_tiny_imagenet(source: Path) -> Sets:
    """Its test images have no labels, so the second set is the published validation set."""
    notes = {
        name.name: text.decode().split("\n")
        for name, text in members(source, lambda name: name.stem in ("wnids", "val_annotations"))
    }
    classes = {
        name: k for k, name in enumerate(sorted(filter(None, map(str.strip, _required(notes, "wnids.txt", source)))))
    }
    named = dict(line.split("\t")[:2] for line in _required(notes, "val_annotations.txt", source) if "\t" in line)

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
    classes = {name: k for k, name in enumerate(sorted({name.parent.name for name in names}))}
    every = replace(every, labels=torch.tensor([classes[name.parent.name] for name in names]))
    is_test = torch.tensor([name.parts[-3] == "test" for name in names])
    if is_test.all() or not is_test.any():
        raise HaltwiseError(f"Expected both train/ and test/ in {source}, but one is missing. Fetch it again.")
    return every.take(~is_test), every.take(is_test)


def _decoded(path: Path, content: bytes) -> ImageArray:
    return np.asarray(open_image(Packed(str(path), content), "RGB"))


def _from_arrays(images: Any, labels: Any, shape: tuple[int, ...], source: Path) -> ImageSet:
    _check(images, labels, shape, source)
    return ImageSet.spooled(zip(images, labels.tolist(), strict=True), source)


def _check(images: Any, labels: Any, shape: tuple[int, ...], source: Path) -> None:
    if images.shape != (*labels.shape, *shape) or images.dtype != np.uint8:
        raise HaltwiseError(
            f"Expected 8-bit images of {shape} and a label for each in {source}, but it holds {images.dtype} "
            f"{images.shape} and labels {labels.shape}. Fetch it again."
        )


def _required(found: Any, name: str, source: Path) -> Any:
    if name not in found:
        raise HaltwiseError(f"Expected {name} in {source}, but it is not there. Is it the right archive, and whole?")
    return found[name]
