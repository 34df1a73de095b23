"""The settings of a classifier's `fit`."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

from haltwise.deploy.options import SharedOptions
from haltwise.runtimes.base import check_runtime
from haltwise.selection.bounds import ACCURACY_DROP, CHANGED, Budget


@dataclass(frozen=True, kw_only=True)
class Options(SharedOptions):
    methods = ("heads", "joint", "oracle")

    tolerance: float = 0.01
    train: str = "heads"
    no_labels: bool = False
    runtime: str = "torch"
    precision: str = "no"
    blocks: Sequence[str] | None = None
    text: Sequence[str] = ()
    label: str | None = None
    group: str | None = None
    tokenizer: Any = None
    image_size: int | None = None
    epochs: float | None = None
    learning_rate: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.budget(labelled=True)
        self.check_positive(Integral, "image_size")
        self.check_positive(Real, "epochs", "learning_rate")
        check_runtime(self.runtime, self.precision)

    def budget(self, labelled: bool) -> Budget:
        return Budget.of(ACCURACY_DROP if labelled else CHANGED, self.tolerance, self.confidence)
