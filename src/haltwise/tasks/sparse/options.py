"""The settings of a sparse solver's `fit`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral, Real

from haltwise.deploy.options import SharedOptions, as_numbers
from haltwise.inference.errors import HaltwiseError
from haltwise.selection.bounds import DECIBEL_GAP, Budget

#: Noise this many dB below the signal is lost in single precision.
SILENT = 200.0
BATCHES_PER_EPOCH = 64


@dataclass(frozen=True, kw_only=True)
class Options(SharedOptions):
    methods = ("joint", "oracle")

    tolerance: float = 0.1
    train: str = "joint"
    snr: float | Sequence[float] | None = None
    steps: int = 20
    epochs: float = 5
    learning_rate: float = 0.05

    def __post_init__(self) -> None:
        super().__post_init__()
        self.budget()
        self.check_positive(Integral, "steps")
        self.check_positive(Real, "epochs", "learning_rate")
        if self.steps < 2:
            raise HaltwiseError(f"Expected at least 2 steps, to have a choice of where to stop, but got {self.steps}.")
        noise_levels(self.snr)

    @property
    def batches(self) -> int:
        """An epoch is a number of batches, since noise is drawn afresh and examples are often few."""
        return math.ceil(BATCHES_PER_EPOCH * self.epochs)

    def budget(self) -> Budget:
        return Budget(self.tolerance, self.confidence, DECIBEL_GAP)


def noise_levels(snr: float | Sequence[float] | None) -> list[float] | None:
    if snr is None:
        return None
    levels = [min(level, SILENT) for level in as_numbers(snr)]
    if not levels or not all(level > -30 for level in levels):
        raise HaltwiseError(f"Expected --snr in dB, above -30, such as 30 or inf for no noise, but got {snr!r}.")
    return levels
