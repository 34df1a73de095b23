"""The settings of a few-shot learner's `fit`, and the tasks that they ask for."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path

import numpy as np
import torch

from haltwise.inference.errors import HaltwiseError
from haltwise.inference.metrics import TASK_ACCURACY_DROP
from haltwise.papers.fewshot.episodes import Shape
from haltwise.papers.fewshot.folders import ImagesByClass
from haltwise.papers.task import PaperOptions

#: The roles of classes, as messages name them.
TRAINING = "to train on"
TUNING = "to tune on"
CALIBRATION = "to calibrate on"

DEFAULT_SHAPE = Shape(5, (1, 5), "class", queries=5)
#: At most this many images of one role are kept, or a tenth as many for a pretrained backbone; and this many bytes.
KEPT_IMAGES = 30_000
KEPT_BYTES = 2**29


@dataclass(frozen=True, kw_only=True)
class FewShotOptions(PaperOptions):
    methods = ("joint", "oracle", "sampled")
    loss = TASK_ACCURACY_DROP

    tolerance: float = 0.01
    batch_size: int = 1
    ways: int | None = None
    shots: int | Sequence[int] | None = None
    vary: str | None = None
    steps: int = 10
    backbone: str | Path | None = None
    first_order: bool = False
    image_size: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_steps(self.steps)
        self.check_positive(Integral, "image_size")
        if self.image_size and self.image_size < 16:
            raise HaltwiseError(f"Expected --image-size of 16 or more, for four poolings, but got {self.image_size}.")

    def check_applies_to(self, name: str) -> None:
        foreign: dict[str, object] = {"--backbone": self.backbone}
        if name == "fewshot":
            foreign = {
                "--first-order": self.first_order,
                f"--train {self.train}": self.train != "joint",
                "--learning-rate with --backbone": self.backbone and self.learning_rate,
            }
        for option, is_given in foreign.items():
            if is_given:
                raise HaltwiseError(
                    f"{option} does not apply to {name}. Leave it out, or fit the other few-shot learner."
                )

    def shape(self, parts: dict[str, ImagesByClass], default: Shape) -> Shape:
        """Choose a shape of task that all `parts` can give. Options left out are `default`, or as the data allow."""
        counts = [] if self.shots is None else np.ravel(self.shots).tolist()
        if len(counts) > 2 or not all(isinstance(count, int) and count > 0 for count in counts):
            raise HaltwiseError(
                f"Expected --shots as one whole number from 1, or two for a range, but got {self.shots}."
            )
        if not (self.ways is None or (isinstance(self.ways, Integral) and self.ways > 1)):
            raise HaltwiseError(f"Expected --ways as a whole number from 2, but got {self.ways!r}.")
        if self.vary not in (None, "class", "task"):
            raise HaltwiseError(f"Expected shots that --vary by class or by task, but got {self.vary!r}.")
        smallest = min(len(images) for classes in parts.values() for images in classes.values())
        counts = counts or [max(min(count, smallest - 1), 1) for count in default.shots]
        shape = Shape(
            self.ways or min(default.ways, *map(len, parts.values())),
            (min(counts), max(counts)),
            self.vary or default.vary,
            max(min(default.queries, smallest - max(counts)), 1),
        )
        for role, classes in parts.items():
            shape.check(list(classes), [len(images) for images in classes.values()], role)
        return shape


def thinned(classes: ImagesByClass, shape: Shape, is_costly: bool, side: int | None) -> ImagesByClass:
    """Keep a random part of each class, where all of it would take too much memory or time."""
    kept = KEPT_IMAGES // 10 if is_costly else min(KEPT_IMAGES, KEPT_BYTES // (3 * (side or 1) ** 2))
    each = max(kept // len(classes), shape.shots[1] + shape.queries)
    return {name: [images[i] for i in torch.randperm(len(images))[:each]] for name, images in classes.items()}
