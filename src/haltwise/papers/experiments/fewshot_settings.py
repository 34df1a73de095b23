"""The settings of the few-shot experiments, and their classes of images."""

import random
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import torch

from haltwise.inference.errors import HaltwiseError
from haltwise.inference.images import Packed
from haltwise.papers.experiments.datasets import CIFAR_HOME, PublicDataset, members, noisy_copies
from haltwise.papers.experiments.workspace import Table
from haltwise.papers.fewshot.backbones import Embedder, pixels_for
from haltwise.papers.fewshot.episodes import Pool, Shape
from haltwise.papers.fewshot.folders import ImagesByClass, mini_imagenet, read_classes

OMNIGLOT = [
    PublicDataset(f"Omniglot's {name}", (name, f"omniglot/{name}"), "github.com/brendenlake/omniglot")
    for name in ("images_background", "images_evaluation")
]
MINI = PublicDataset("mini-ImageNet", ("mini-imagenet", "miniImageNet"), "github.com/renmengye/few-shot-ssl-public")
CIFAR_FS = PublicDataset(
    "CIFAR-100 as image files, with CIFAR-FS's lists of classes",
    ("cifar100-jpeg", "cifar100-jpeg-full", "cifar100"),
    f"{CIFAR_HOME} and github.com/bertinetto/r2d2",
)
SIDES = {"omniglot": 28, "mini": 84, "cifar-fs": 32}
SPLITS = ("train", "val", "test")


class Setting(NamedTuple):
    data: str
    shape: Shape
    #: MAML's most steps and their rate; Stage I's temperature; and the tasks in, and the rate of, an outer step.
    steps: int
    rate: float
    beta: float
    tasks: int
    outer_rate: float
    #: The published accuracies of MAML and of MAML-stop.
    accuracies: tuple[float, float]
    #: Whether Stage I draws a step, or sums over all as the authors' code does.
    sampled: bool = True

    @property
    def published(self) -> Table:
        return {row: {"accuracy": value} for row, value in zip(("maml", "maml-stop"), self.accuracies, strict=True)}


def _shape(ways: int, low: int, high: int, queries: int) -> Shape:
    return Shape(ways, (low, high), "task", queries)


#: The paper's rows, of which the first is the default. MAML's 99.9 is as its own paper has it.
SETTINGS = {
    "omniglot": Setting("omniglot", _shape(20, 1, 5, 1), 10, 0.1, 0.01, 10, 1e-3, (97.96, 98.45)),
    "omniglot-5way-1shot": Setting("omniglot", _shape(5, 1, 1, 1), 3, 0.05, 0.001, 32, 1e-3, (98.7, 99.62), False),
    "omniglot-5way-5shot": Setting("omniglot", _shape(5, 5, 5, 5), 3, 0.05, 0.001, 32, 1e-3, (99.9, 99.68), False),
    "omniglot-20way-1shot": Setting("omniglot", _shape(20, 1, 1, 1), 5, 0.1, 0.1, 10, 1e-3, (95.8, 96.05)),
    "omniglot-20way-5shot": Setting("omniglot", _shape(20, 5, 5, 5), 7, 0.1, 0.01, 10, 1e-3, (98.9, 98.94)),
    "mini": Setting("mini", _shape(5, 1, 10, 5), 10, 0.01, 0.01, 1, 1e-4, (57.20, 60.67)),
    "mini-5way-1shot": Setting("mini", _shape(5, 1, 1, 15), 14, 0.01, 0.001, 4, 1e-3, (48.70, 49.56)),
    "mini-5way-5shot": Setting("mini", _shape(5, 5, 5, 15), 10, 0.01, 0.001, 2, 1e-3, (63.11, 63.41)),
}
#: The paper's row for mini-ImageNet with 1 to 10 shots, on smaller images.
MIXED = SETTINGS["mini"]._replace(data="cifar-fs")


def read_pools(setting: Setting, folder: Path | None) -> list[Pool]:
    """Read the training, validation and test classes. A quarter turn is another class, but CIFAR-FS tests upright."""
    parts = {"omniglot": _omniglot, "mini": _mini, "cifar-fs": _cifar_fs}[setting.data](folder)
    pixels = Embedder(pixels_for(parts[0], SIDES[setting.data]), None, torch.device("cpu"))
    for split, part in zip(SPLITS, parts, strict=True):
        setting.shape.check(list(part), [len(images) for images in part.values()], f"in the {split} split")
    held_out_views = 1 if setting.data == "cifar-fs" else 4
    return [pixels.pool(parts[0], 4), *(pixels.pool(part, held_out_views) for part in parts[1:])]


def synthetic_pools(setting: Setting) -> list[Pool]:
    """Make training, validation and test classes of random patterns, for a run without data."""
    size = setting.shape.shots[1] + setting.shape.queries
    patterns = torch.rand(18, 1 if setting.data == "omniglot" else 3, 4, 4).repeat_interleave(size, 0)
    return [Pool(part, [size] * 6, 4) for part in noisy_copies(patterns, 16).chunk(3)]


def _omniglot(folder: Path | None) -> list[ImagesByClass]:
    """Divide Omniglot into the paper's 1,100, 100 and 423 characters, but by a shuffle of our own."""
    classes = {name: images for part in OMNIGLOT for name, images in read_classes(part.find(folder)).items()}
    names = random.Random(0).sample(sorted(classes), len(classes))
    first = len(names) * 1100 // 1623
    second = len(names) * 1200 // 1623
    return [{name: classes[name] for name in part} for part in (names[:first], names[first:second], names[second:])]


def _mini(folder: Path | None) -> list[ImagesByClass]:
    source = MINI.find(folder)
    if (source / "train").is_dir():
        return [read_classes(source / split) for split in SPLITS]
    files = members(source, lambda name: name.suffix == ".pkl")
    found = {name.stem.rpartition("-")[2]: mini_imagenet(content, source / name) for name, content in files}
    if missing := [split for split in SPLITS if split not in found]:
        raise HaltwiseError(f"Expected mini-imagenet-cache-{missing[0]}.pkl in {source}, but it is not there.")
    return [found[split] for split in SPLITS]


def _cifar_fs(folder: Path | None) -> list[ImagesByClass]:
    """Read CIFAR-FS from a folder for each class, and the lists of classes train.txt, val.txt and test.txt."""
    source = CIFAR_FS.find(folder)
    images = defaultdict(list)
    names = {}
    for path, content in sorted(members(source, lambda name: name.suffix in (".jpg", ".png", ".txt"))):
        if path.suffix == ".txt":
            names[path.stem] = content.decode().split()
        else:
            images[path.parent.name].append(Packed(str(source / path), content))
    if missing := [split for split in SPLITS if split not in names]:
        raise HaltwiseError(f"Expected CIFAR-FS's {missing[0]}.txt in {source}, but it is not there.")
    if missing := [name for split in SPLITS for name in names[split] if name not in images]:
        raise HaltwiseError(f"Expected a folder of images for the class {missing[0]} in {source}, but found none.")
    return [{name: images[name] for name in names[split]} for split in SPLITS]
