"""The settings of one `fit`, checked before any work."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from pathlib import Path
from typing import Any

from haltwise.core.errors import HaltwiseError, suggest
from haltwise.deploy.runtimes import check_runtime
from haltwise.stopping.certificate import Budget

METHODS = ("heads", "joint", "oracle")


@dataclass(frozen=True, kw_only=True)
class Options:
    """See `haltwise.fit`."""

    tolerance: float
    confidence: float
    batch_size: int
    seed: int
    runtime: str
    precision: str
    blocks: Sequence[str] | None
    group: str | None
    tokenizer: Any
    image_size: int | None
    train: str
    epochs: float
    learning_rate: float
    out: Path | None

    def __post_init__(self) -> None:
        kinds: dict[str, type] = dict.fromkeys(("batch_size", "image_size", "seed"), Integral)
        for name, kind in (kinds | dict.fromkeys(("tolerance", "confidence", "epochs", "learning_rate"), Real)).items():
            value: Any = getattr(self, name)
            if value is not None and not (isinstance(value, kind) and abs(getattr(self, name)) < 2**32):
                number = "a whole number below 2^32" if kind is Integral else "a number"
                raise HaltwiseError(f"Expected {number} for {name}, but got {value!r}.")
        self.budget(labelled=True)
        for name in ("batch_size", "image_size", "epochs", "learning_rate"):
            if (value := getattr(self, name)) is not None and not value > 0:
                raise HaltwiseError(f"Expected a positive {name.replace('_', ' ')}, but got {value}.")
        if self.seed < 0:
            raise HaltwiseError(f"Expected a seed of 0 or more, but got {self.seed}.")
        if self.train not in METHODS:
            raise HaltwiseError(
                f"Expected --train among {METHODS}, but got {self.train!r}.{suggest(self.train, METHODS)}"
            )
        check_runtime(self.runtime, self.precision)

    def budget(self, labelled: bool) -> Budget:
        return classifier_budget(self.tolerance, self.confidence, labelled)


ACCURACY_DROP, CHANGED = "accuracy drop", "share of changed answers"


def classifier_budget(tolerance: float, confidence: float, labelled: bool) -> Budget:
    return Budget(tolerance, confidence, ACCURACY_DROP if labelled else CHANGED, binary=not labelled)
