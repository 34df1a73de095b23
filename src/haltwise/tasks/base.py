"""The interface through which `fit`, `calibrate`, `evaluate` and `export` reach a task."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, fields
from numbers import Integral, Real
from pathlib import Path
from typing import Any, ClassVar, Generic, NamedTuple, Self, TypeVar

import torch
from torch import Tensor

from haltwise.core.processes import Processes
from haltwise.data.samples import Role
from haltwise.data.splits import choose_split, validation_split
from haltwise.inference.certificate import Json
from haltwise.inference.errors import HaltwiseError, suggest
from haltwise.inference.metrics import CertifiedLoss, Metric
from haltwise.selection.bounds import RiskLimit
from haltwise.selection.calibration import Ledger
from haltwise.selection.shortlist import Shortlist
from haltwise.storage.formats import Saved
from haltwise.tasks.fitted import Fitted, Model, ModelSource
from haltwise.tasks.held_out import HeldOut


@dataclass(frozen=True, kw_only=True)
class Options:
    """The options of `haltwise.fit` that every task has, checked before any work. Each task adds its own."""

    #: The values that `train` may take, and the loss that is certified unless the data call for another.
    methods: ClassVar[tuple[str, ...]]
    loss: ClassVar[CertifiedLoss]

    tolerance: float
    train: str
    confidence: float = 0.9
    batch_size: int = 32
    seed: int = 0
    out: Path | None = None
    epochs: float | None = None
    learning_rate: float | None = None
    #: As it was asked for. It is not printed, so that a checkpoint that is named by the options resumes on any device.
    device: str = field(default="auto", repr=False)

    def __post_init__(self) -> None:
        self.check_positive(Integral, "batch_size")
        self.check_positive(Real, "epochs", "learning_rate")
        self._check_number(Real, "tolerance")
        self._check_number(Real, "confidence")
        self._check_number(Integral, "seed")
        if self.seed < 0:
            raise HaltwiseError(f"Expected a seed of 0 or more, but got {self.seed}.")
        if self.train not in self.methods:
            raise HaltwiseError(
                f"Expected --train among {self.methods}, but got {self.train!r}.{suggest(self.train, self.methods)}"
            )
        self.limit()

    def limit(self) -> RiskLimit:
        return RiskLimit(self.loss, self.tolerance, self.confidence)

    def check_positive(self, kind: type, *names: str) -> None:
        for name in names:
            value = getattr(self, name)
            if value is not None:
                self._check_number(kind, name)
                if not value > 0:
                    raise HaltwiseError(f"Expected a positive {name.replace('_', ' ')}, but got {value}.")

    def _check_number(self, kind: type, name: str) -> None:
        value = getattr(self, name)
        if not (isinstance(value, kind) and abs(getattr(self, name)) < 2**32):
            number = "a whole number below 2^32" if kind is Integral else "a number"
            raise HaltwiseError(f"Expected {number} for {name}, but got {value!r}.")


O = TypeVar("O", bound=Options)  # noqa: E741
Data = TypeVar("Data")
F = TypeVar("F", bound=Fitted[Any])


@dataclass(frozen=True)
class Splits(Generic[Data]):
    """The data that `fit` was given. Without `calibration` data, a task sets some aside."""

    data: Data
    calibration: Data | None
    test: Data | None

    def given(self) -> list[Data]:
        return [part for part in (self.data, self.calibration, self.test) if part is not None]


class Trained(NamedTuple):
    """Holds what training yields: the model with its calibration data, its stop rules and its ledger."""

    held_out: HeldOut[Model]
    shortlist: Shortlist
    ledger: Ledger
    limit: RiskLimit


@dataclass(frozen=True)
class Quality:
    """The quality of the served model, of the reference and of the best truncation on some test data."""

    metric: Metric
    adaptive: float
    reference: float
    truncated: float
    #: The share of the samples whose answer changed, and the exit of every row.
    changed: float
    exits: Tensor
    samples: int
    #: The mean loss, capped as in the certificate. Without labels it may be another `loss`, which bounds that one.
    gap: float
    loss: CertifiedLoss
    #: The task's own figures, and a sentence that sums them up.
    figures: Json
    note: str
    #: The classes that lose far more than the tolerance, and what speaks against the reference.
    harm: str | None = None
    doubts: Sequence[str] = ()


class Task(ABC, Generic[O, Data, F]):
    """Says how one family of models reads data, trains and is evaluated. An instance serves one call."""

    options_type: type[O]
    fitted_type: type[F]

    def __init__(self, options: O) -> None:
        self.options = options
        #: What `train` opens that has to last until the model is saved. `fit` closes it.
        self.resources = ExitStack()

    @classmethod
    def with_options(cls, given: Mapping[str, object]) -> Self:
        allowed = [each.name for each in fields(cls.options_type)]
        return cls(cls.options_type(**cls.fitted_type.refuse_foreign(given, allowed)))

    def expect(self, model: ModelSource | F) -> None:
        """Take note of the model, fitted or not, that the data will be for."""

    def read_splits(self, data: object, calibration: object, test: object) -> Splits[Data]:
        training = self.read(self.choose_split(data, "train"))
        unseen = validation_split(data) if calibration is None else self.choose_split(calibration, "validation")
        return Splits(
            training,
            None if unseen is None else self.read_calibration(unseen, training),
            None if test is None else self.read_test(self.choose_split(test, "test"), training),
        )

    def choose_split(self, source: object, *roles: Role) -> object:
        return choose_split(source, *roles)

    @abstractmethod
    def read(self, source: object) -> Data:
        """Read and check the training data."""

    def read_calibration(self, source: object, training: Data) -> Data:
        return self.read(source)

    def read_test(self, source: object, training: Data) -> Data:
        return self.read_calibration(source, training)

    @abstractmethod
    def train(self, model: ModelSource, splits: Splits[Data], processes: Processes) -> Trained:
        """Check the input, set calibration data aside, train, and rank stop rules on tuning data."""

    @abstractmethod
    def hold_out(self, fitted: F, source: object, limit: RiskLimit) -> HeldOut[Model]:
        """Read new calibration data: the independent units in `source` that the model has not learned from."""

    @abstractmethod
    def evaluate(self, fitted: F, source: object) -> tuple[Quality, HeldOut[Model]]:
        """Score `fitted` on the test data in `source`, which may also be what `test_data` gave."""

    def to_label(self, fitted: F, source: object, limit: RiskLimit, path: Path) -> int:
        """Write the rows of `source` whose labels would decide a certificate, and count them."""
        raise HaltwiseError(f"--to-label does not apply to {fitted.noun}. Leave it out.")

    def test_data(self, fitted: F, test: Data) -> Data:
        """Prepare the `test` data of `fit` for `evaluate`, now that the model is known."""
        return test

    def check_saved(self, fitted: F, saved: Saved, splits: Splits[Data]) -> None:
        """Refuse what was `saved` if it does not answer as `fitted` does."""

    def export(self, fitted: F, path: Path, int8: bool, calibration: object) -> Json:
        raise HaltwiseError(
            f"Expected a model that you brought to export, but got {fitted.noun}. Run it with `predict` or `load`."
        )


def as_numbers(value: Any) -> list[float]:
    """Read one number or several as a list. The list is empty for anything else."""
    try:
        return torch.as_tensor(value, dtype=torch.float64).flatten().tolist()
    except (TypeError, ValueError, RuntimeError):
        return []
