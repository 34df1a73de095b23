"""The settings of a denoiser's `fit`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral, Real

from haltwise.deploy.options import SharedOptions, as_numbers
from haltwise.inference.errors import HaltwiseError
from haltwise.selection.bounds import DECIBEL_GAP, Budget
from haltwise.tasks.denoise.tiles import HALO, Tiled

BATCHES_PER_EPOCH = 500


@dataclass(frozen=True, kw_only=True)
class Options(SharedOptions):
    methods = ("joint", "oracle")

    tolerance: float = 0.1
    train: str = "joint"
    batch_size: int = 1
    sigma: float | Sequence[float] | None = None
    tile: int = Tiled.tile
    epochs: float = 2
    learning_rate: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.budget()
        self.check_positive(Integral, "tile")
        self.check_positive(Real, "epochs", "learning_rate")
        if self.tile < 8 * HALO:
            raise HaltwiseError(f"Expected --tile of {8 * HALO} or more, as tiles overlap, but got {self.tile}.")
        sigmas(self.sigma)

    @property
    def batches(self) -> int:
        """An epoch is a number of batches, since patches and noise are drawn afresh."""
        return math.ceil(BATCHES_PER_EPOCH * self.epochs)

    def budget(self) -> Budget:
        return Budget(self.tolerance, self.confidence, DECIBEL_GAP)


def sigmas(sigma: float | Sequence[float] | None) -> list[float] | None:
    if sigma is None:
        return None
    levels = as_numbers(sigma)
    if not (levels and all(0 <= level <= 255 for level in levels)) or 0 < max(levels) < 0.5:
        raise HaltwiseError(f"Expected --sigma in 8-bit steps, from 0 to 255, such as 25, but got {sigma!r}.")
    return levels
