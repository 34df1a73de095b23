"""The settings of a few-shot learner's `fit`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from pathlib import Path

import numpy as np

from haltwise.deploy.options import SharedOptions
from haltwise.inference.errors import HaltwiseError
from haltwise.selection.bounds import ACCURACY_DROP, Budget
from haltwise.tasks.fewshot.episodes import Shape
from haltwise.tasks.fewshot.folders import ImagesByClass

BATCHES_PER_EPOCH = 500
USUAL = Shape(5, (1, 5), "class", queries=5)


@dataclass(frozen=True, kw_only=True)
class Options(SharedOptions):
    methods = ("joint", "oracle", "sampled")

    tolerance: float = 0.01
    train: str = "joint"
    batch_size: int = 1
    ways: int | None = None
    shots: int | Sequence[int] | None = None
    vary: str | None = None
    steps: int = 10
    backbone: str | Path | None = None
    first_order: bool = False
    image_size: int | None = None
    epochs: float = 2
    learning_rate: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.budget()
        self.check_positive(Integral, "steps", "image_size")
        self.check_positive(Real, "epochs", "learning_rate")
        if self.steps < 2:
            raise HaltwiseError(f"Expected at least 2 steps, to have a choice of where to stop, but got {self.steps}.")
        if self.image_size and self.image_size < 16:
            raise HaltwiseError(f"Expected --image-size of 16 or more, for four poolings, but got {self.image_size}.")

    def batches(self, share: float = 1) -> int:
        """An epoch is a number of batches, since tasks are drawn afresh."""
        return math.ceil(BATCHES_PER_EPOCH * self.epochs * share)

    def budget(self) -> Budget:
        return Budget.of(ACCURACY_DROP, self.tolerance, self.confidence)


def shape_for(
    parts: dict[str, ImagesByClass], ways: int | None, shots: int | Sequence[int] | None, vary: str | None, usual: Shape
) -> Shape:
    """Tasks that each of the `parts`, named by their role, can give. What is not asked for is `usual`, or smaller."""
    counts = [] if shots is None else np.ravel(shots).tolist()
    if len(counts) > 2 or not all(isinstance(count, int) and count > 0 for count in counts):
        raise HaltwiseError(f"Expected --shots as one whole number from 1, or two for a range, but got {shots}.")
    if not (ways is None or (isinstance(ways, Integral) and ways > 1)):
        raise HaltwiseError(f"Expected --ways as a whole number from 2, but got {ways!r}.")
    if vary not in (None, "class", "task"):
        raise HaltwiseError(f"Expected shots that --vary by class or by task, but got {vary!r}.")
    smallest = min(len(images) for classes in parts.values() for images in classes.values())
    counts = counts or [max(min(count, smallest - 1), 1) for count in usual.shots]
    shape = Shape(
        ways or min(usual.ways, *map(len, parts.values())),
        (min(counts), max(counts)),
        vary or usual.vary,
        max(min(usual.queries, smallest - max(counts)), 1),
    )
    for role, classes in parts.items():
        shape.check(list(classes), [len(images) for images in classes.values()], role)
    return shape
