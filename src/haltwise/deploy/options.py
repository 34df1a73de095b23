"""The settings that every `fit` has, checked before any work. Each task adds its own."""

from dataclasses import dataclass
from numbers import Integral, Real
from pathlib import Path
from typing import Any, ClassVar

import torch

from haltwise.inference.errors import HaltwiseError, suggest


@dataclass(frozen=True, kw_only=True)
class SharedOptions:
    """See `haltwise.fit`."""

    #: The values that `train` may take.
    methods: ClassVar[tuple[str, ...]]

    tolerance: float
    train: str
    confidence: float = 0.9
    batch_size: int = 32
    seed: int = 0
    out: Path | None = None

    def __post_init__(self) -> None:
        self.check_positive(Integral, "batch_size")
        for name in ("tolerance", "confidence"):
            self._check_number(Real, name)
        self._check_number(Integral, "seed")
        if self.seed < 0:
            raise HaltwiseError(f"Expected a seed of 0 or more, but got {self.seed}.")
        if self.train not in self.methods:
            raise HaltwiseError(
                f"Expected --train among {self.methods}, but got {self.train!r}.{suggest(self.train, self.methods)}"
            )

    def check_positive(self, kind: type, *names: str) -> None:
        for name in names:
            if (value := getattr(self, name)) is not None:
                self._check_number(kind, name)
                if not value > 0:
                    raise HaltwiseError(f"Expected a positive {name.replace('_', ' ')}, but got {value}.")

    def _check_number(self, kind: type, name: str) -> None:
        value: Any = getattr(self, name)
        if not (isinstance(value, kind) and abs(getattr(self, name)) < 2**32):
            number = "a whole number below 2^32" if kind is Integral else "a number"
            raise HaltwiseError(f"Expected {number} for {name}, but got {value!r}.")


def as_numbers(value: Any) -> list[float]:
    """One number or several, as a list. It is empty for anything else."""
    try:
        numbers: list[float] = torch.as_tensor(value, dtype=torch.float64).flatten().tolist()
    except (TypeError, ValueError, RuntimeError):
        return []
    return numbers
