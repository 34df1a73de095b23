"""What a run gives, and the decoder of each kind of output, from logits to answers."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, Generic

import numpy as np
from numpy.typing import NDArray
from typing_extensions import TypeVar

from haltwise.inference.certificate import Json
from haltwise.inference.ragged import Indices, PerSample, Ragged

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

    def drawn_exits(self) -> Array:
        """An exit for each row, independent of the other rows'."""
        return self.exit


@dataclass(frozen=True)
class Composed(Result[Array]):
    """Of inputs with several positions, each of which has its own answer in `output[i]` and its exit in `exits[i]`.

    `exit` is the deepest of those, and `cost` their mean.
    """

    output: Any
    exits: Ragged

    @staticmethod
    def parts(result: Result[Any]) -> tuple[Ragged, Any, Any, Ragged]:
        """The fields, from a `result` whose own are all `Ragged`."""
        exits: Ragged = result.exit
        cost = exits.sums(result.cost.values) / exits.sizes.clip(min=1)
        return result.output, exits.greatest(exits.values), cost.astype(np.float32), exits

    def drawn_exits(self) -> Any:
        """That of one position of each input, at random. An empty input counts as leaving first."""
        exits = self.exits
        drawn = exits.starts[:-1] + np.random.default_rng().integers(exits.sizes.clip(min=1))
        return np.append(exits.values, 0)[drawn] * (exits.sizes > 0)


@dataclass(frozen=True)
class Labels(Result[Array]):
    """A `Result` whose `output` is logits (rows, classes), with each row's class and its probability (rows,)."""

    label: list[Label]
    confidence: Array


@dataclass(frozen=True)
class LabelSets(Result[Array]):
    """A `Result` whose `output` is logits (rows, labels), with each row's `labels`, from the likeliest.

    `probabilities` (rows, labels) are those of all the `names`.
    """

    labels: list[list[Label]]
    probabilities: Array
    names: Sequence[Label]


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
    def decode(self, result: Result[np.ndarray], items: Sequence[Any] = ()) -> Result[np.ndarray]:
        """`result`, with the answers that its logits stand for. `items` are the inputs, prepared."""

    @abstractmethod
    def columns(self, result: Any) -> Columns:
        """The answers of a decoded `result` as `predict` writes them, `prediction` first."""

    def in_words(self, result: Any, item: Any) -> str:
        """The answer of a decoded `result` for one `item`, for a person."""
        [answer] = self.columns(result)["prediction"]
        if isinstance(answer, list):
            return ", ".join(map(str, answer)) or "none"
        return f"{answer:.4g}" if isinstance(answer, float) else str(answer)

    def settled(self, logits: Ragged, exits: Indices) -> Ragged:
        """The `logits` that are served, where the positions of an input left at different `exits` (positions,)."""
        return logits

    @abstractmethod
    def changed(self, logits: PerSample, reference: PerSample) -> NDArray[np.bool_]:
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

    def decode(self, result: Result[np.ndarray], items: Sequence[Any] = ()) -> Labels[np.ndarray]:
        logits = result.output
        return Labels(logits, result.exit, result.cost, self._labels(logits), _top_probability(logits))

    def columns(self, result: Labels[np.ndarray]) -> Columns:
        """A row that no model answered has no confidence."""
        confidence = [None if np.isnan(value) else value for value in _rounded(result.confidence)]
        return {"prediction": result.label, "confidence": confidence}

    def changed(self, logits: Logits, reference: Logits) -> NDArray[np.bool_]:
        return np.asarray(self.classes[logits.argmax(1)] != self.classes[reference.argmax(1)])

    def metadata(self) -> Json:
        return {"classes": list(self.names)}

    def _labels(self, logits: Logits) -> list[Label]:
        return [self.names[index] for index in logits.argmax(1).tolist()]


@dataclass(frozen=True)
class LabelSetDecoder(Decoder):
    """Every label whose probability is over the `threshold`. That is the `sigmoid` of its output, or the output."""

    names: Sequence[Label]
    sigmoid: bool = True
    threshold: float = 0.5
    kind = "multi-label"

    @property
    def width(self) -> int:
        return len(self.names)

    @property
    def boundary(self) -> float:
        """The output at which the probability is the threshold."""
        return math.log(self.threshold / (1 - self.threshold)) if self.sigmoid else self.threshold

    def probabilities(self, logits: Logits) -> Logits:
        return sigmoid(logits) if self.sigmoid else logits.clip(0, 1)

    def decode(self, result: Result[np.ndarray], items: Sequence[Any] = ()) -> LabelSets[np.ndarray]:
        logits = result.output
        counts = (logits > self.boundary).sum(1)
        order = (-logits).argsort(1, kind="stable")
        labels = [[self.names[index] for index in row[:count]] for row, count in zip(order, counts, strict=True)]
        return LabelSets(logits, result.exit, result.cost, labels, self.probabilities(logits), self.names)

    def columns(self, result: LabelSets[np.ndarray]) -> Columns:
        highest = -np.sort(-result.probabilities, axis=1)
        confidence = [_rounded(row[: len(labels)]) for row, labels in zip(highest, result.labels, strict=True)]
        return {"prediction": result.labels, "confidence": confidence}

    def changed(self, logits: Logits, reference: Logits) -> NDArray[np.bool_]:
        return np.asarray(((logits > self.boundary) != (reference > self.boundary)).any(1))

    def metadata(self) -> Json:
        return {"labels": asdict(self)}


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
        values = sigmoid(logit) if self.sigmoid else logit
        scores = np.asarray(self.scale * values + self.offset, np.float32)
        return scores.clip(0, 1) if self.names else scores

    def decode(self, result: Result[np.ndarray], items: Sequence[Any] = ()) -> Scores[np.ndarray]:
        scores = self.scores(result.output)
        return Scores(result.output, result.exit, result.cost, scores, self._labels(scores) if self.names else None)

    def columns(self, result: Scores[np.ndarray]) -> Columns:
        columns: Columns = {"prediction": [float(f"{score:.7g}") for score in result.score.tolist()]}
        if result.label is not None:
            columns["class"] = result.label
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


def sigmoid(logits: Logits) -> Logits:
    return np.asarray(np.exp(-np.logaddexp(0, -logits)), np.float32)


def softmax(logits: Logits) -> Logits:
    with np.errstate(invalid="ignore"):
        powers = np.exp(logits - logits.max(1, keepdims=True))
    return np.asarray(powers / powers.sum(1, keepdims=True))


def _top_probability(logits: Logits) -> Logits:
    with np.errstate(invalid="ignore"):  # An infinite logit gives NaN, of which `Predictor` warns.
        probability: Logits = 1 / np.exp(logits - logits.max(1, keepdims=True)).sum(1)
    return probability


def _rounded(values: Logits) -> list[float]:
    return [round(value, 6) for value in values.tolist()]
