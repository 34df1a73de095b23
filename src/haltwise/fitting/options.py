"""The options of `fit` for a model that the user brings."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from numbers import Integral, Real
from pathlib import Path
from typing import ClassVar

from haltwise.inference.errors import HaltwiseError
from haltwise.inference.metrics import F1_DROP
from haltwise.outputs.kinds import check_choice
from haltwise.runtimes.base import check_runtime
from haltwise.selection.bounds import RiskLimit
from haltwise.tasks.base import Options, as_numbers


@dataclass(frozen=True, kw_only=True)
class PretrainedOptions(Options):
    methods: ClassVar[tuple[str, ...]] = ("heads", "joint", "oracle")
    #: Until the output is known. No other loss needs more calibration samples.
    loss = F1_DROP

    tolerance: float = 0.01
    train: str = "heads"
    per_class: bool = False
    threshold: float | Sequence[float] = ()
    no_labels: bool = False
    output: str | None = None
    top_k: int | None = None
    runtime: str = "auto"
    precision: str = "no"
    blocks: Sequence[str] | None = None
    text: Sequence[str | int] = ()
    label: str | int | Sequence[str | int] | None = None
    encoding: str | None = None
    group: str | None = None
    tokenizer: object = None
    image_size: int | None = None
    student: str | Path = "auto"
    unlabelled: object = None
    time_limit: float = 10
    labels: object = None
    #: None tries int8 wherever ONNX Runtime serves. True insists on a runtime that has it.
    int8: bool | None = None
    from_: str | Path | None = None
    #: The device that was asked for. Students may learn there although ONNX Runtime serves on the CPU.
    device: str = "auto"

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_positive(Integral, "image_size", "top_k")
        self.check_positive(Real, "time_limit")
        self.check_student()
        check_choice(self.output)
        check_runtime(self.runtime, self.precision)
        if self.int8 and (self.runtime == "torch" or self.precision != "no"):
            raise HaltwiseError("Only ONNX Runtime runs int8, but --runtime or --precision asks for torch. Drop one.")

    @property
    def insists_on_onnx(self) -> bool:
        return self.runtime == "onnx" or bool(self.int8)

    def check_student(self) -> None:
        if self.train != "heads" and self.student not in ("auto", "none"):
            raise HaltwiseError(f"--train {self.train} tunes a copy of the model, and builds no student. Drop one.")

    def limit(self) -> RiskLimit:
        thresholds = as_numbers(self.threshold)
        is_empty = isinstance(self.threshold, list | tuple) and not self.threshold
        if not (thresholds or is_empty) or not all(0 < each < 1 for each in thresholds):
            raise HaltwiseError(
                f"Expected each --threshold above 0 and below 1, such as 0.95, but got {self.threshold!r}."
            )
        return replace(super().limit(), per_class=self.per_class, thresholds=tuple(sorted(set(thresholds))))
