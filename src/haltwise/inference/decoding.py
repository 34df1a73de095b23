"""What a run gives, and the decoder of each kind of output, from logits to answers."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import TYPE_CHECKING, ClassVar, Generic

import numpy as np
from numpy.typing import NDArray
from typing_extensions import TypeVar

from haltwise.inference.certificate import Json

if TYPE_CHECKING:
    from torch import Tensor

#: A tensor or, where there is no torch, a NumPy array.
Array = TypeVar("Array", default="Tensor")
Label = str | int | float
Logits = NDArray[np.float32]
Columns = dict[str, Sequence[object]]

#: A score has changed if it has moved by more than this share of its range.
NOTICEABLE = 0.05


@dataclass(frozen=True)
class Result(Generic[Array]):
    """Each row's answer (rows, ...), the exit that gave it (rows,), and that exit's cost (rows,), in input order."""

    output: Array
    exit: Array
    cost: Array


@dataclass(frozen=True)
class Labels(Result[Array]):
    """A `Result` whose `output` is logits (rows, classes), with each row's class and its probability (rows,)."""

    label: list[Label]
    confidence: Array


@dataclass(frozen=True)
class Scores(Result[Array]):
    """A `Result` whose `output` is one logit (rows, 1), with each row's `score` (rows,) in the labels' units.

    If the labels were two classes, the score is the probability of the second, and `label` is the likelier class.
    """

    score: Array
    label: list[Label] | None


class Decoder(ABC):
    kind: ClassVar[str]

    @property
    @abstractmethod
    def width(self) -> int:
        """The number of logits."""

    @abstractmethod
    def decode(self, result: Result[np.ndarray]) -> Result[np.ndarray]:
        """`result`, with the answers that its logits stand for."""

    @abstractmethod
    def columns(self, logits: Logits) -> Columns:
        """The answers as `predict` writes them, `prediction` first."""

    @abstractmethod
    def changed(self, logits: Logits, reference: Logits) -> NDArray[np.bool_]:
        """Whether each row's answer differs from that of the `reference` logits."""

    @abstractmethod
    def metadata(self) -> Json:
        """What the reader of an exported file needs to make sense of its logits."""


@dataclass(frozen=True)
class LabelDecoder(Decoder):
    """The class of the greatest logit. Logits that share a name are one class."""

    names: Sequence[Label]
    kind = "single-label"

    @property
    def width(self) -> int:
        return len(self.names)

    @cached_property
    def classes(self) -> NDArray[np.int64]:
        """For each logit, the first one of the same name."""
        first: dict[Label, int] = {}
        return np.array([first.setdefault(name, index) for index, name in enumerate(self.names)], np.int64)

    def decode(self, result: Result[np.ndarray]) -> Labels[np.ndarray]:
        logits = result.output
        return Labels(logits, result.exit, result.cost, self._labels(logits), _top_probability(logits))

    def columns(self, logits: Logits) -> Columns:
        return {"prediction": self._labels(logits), "confidence": _rounded(_top_probability(logits))}

    def changed(self, logits: Logits, reference: Logits) -> NDArray[np.bool_]:
        return np.asarray(self.classes[logits.argmax(1)] != self.classes[reference.argmax(1)])

    def metadata(self) -> Json:
        return {"classes": list(self.names)}

    def _labels(self, logits: Logits) -> list[Label]:
        return [self.names[index] for index in logits.argmax(1).tolist()]


@dataclass(frozen=True)
class ScoreDecoder(Decoder):
    """score = `scale` * logit + `offset`, with a `sigmoid` on the logit or without. Scores span about `range`.

    With two `names`, the score is the probability of the second.
    """

    sigmoid: bool = False
    scale: float = 1.0
    offset: float = 0.0
    range: float = 1.0
    names: Sequence[Label] = ()
    kind = "score"

    @property
    def width(self) -> int:
        return 1

    def scores(self, logits: Logits) -> Logits:
        logit = logits[:, 0]
        values = 0.5 + 0.5 * np.tanh(logit / 2) if self.sigmoid else logit  # Unlike exp, tanh cannot overflow.
        scores = np.asarray(self.scale * values + self.offset, np.float32)
        return scores.clip(0, 1) if self.names else scores

    def decode(self, result: Result[np.ndarray]) -> Scores[np.ndarray]:
        scores = self.scores(result.output)
        return Scores(result.output, result.exit, result.cost, scores, self._labels(scores) if self.names else None)

    def columns(self, logits: Logits) -> Columns:
        scores = self.scores(logits)
        columns: Columns = {"prediction": [float(f"{score:.7g}") for score in scores.tolist()]}
        if self.names:
            columns["class"] = self._labels(scores)
        return columns

    def changed(self, logits: Logits, reference: Logits) -> NDArray[np.bool_]:
        ours = self.scores(logits)
        theirs = self.scores(reference)
        if self.names:
            return np.asarray((ours > 0.5) != (theirs > 0.5))
        return ~np.isclose(ours, theirs, rtol=0, atol=NOTICEABLE * self.range)

    def metadata(self) -> Json:
        return {"score": asdict(self)}

    def _labels(self, scores: Logits) -> list[Label]:
        return [self.names[score > 0.5] for score in scores.tolist()]


def _top_probability(logits: Logits) -> Logits:
    with np.errstate(invalid="ignore"):  # An infinite logit gives NaN, of which `Predictor` warns.
        probability: Logits = 1 / np.exp(logits - logits.max(1, keepdims=True)).sum(1)
    return probability


def _rounded(values: Logits) -> list[float]:
    return [round(value, 6) for value in values.tolist()]
