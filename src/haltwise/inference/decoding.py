"""What a run gives, and the decoder of each kind of output, from logits to answers."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, Generic

import numpy as np
from numpy.typing import NDArray
from typing_extensions import TypeVar

from haltwise.inference.certificate import Json
from haltwise.inference.ragged import Indices, PerSample, Ragged, values_of

if TYPE_CHECKING:
    from torch import Tensor

#: A tensor or, where there is no torch, a NumPy array.
Array = TypeVar("Array", default="Tensor")
T = TypeVar("T")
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
        """Give one exit for each row, independent of the other rows'."""
        return self.exit

    def failures(self) -> int:
        """Count the inputs that were to be answered and were not, as their logits are not finite."""
        logits: Any = self.output
        return int(np.count_nonzero(is_void(logits)))


@dataclass(frozen=True)
class Composed(Result[Array]):
    """Of inputs with several positions, each of which has its own answer in `output[i]` and its exit in `exits[i]`.

    `exit` is the deepest of those, and `cost` their mean.
    """

    output: Any
    exits: Ragged

    @staticmethod
    def parts(result: Result[Any]) -> tuple[Ragged, Any, Any, Ragged]:
        """Compute this result's fields from a `result` whose fields are all `Ragged`."""
        exits: Ragged = result.exit
        cost = exits.sums(result.cost.values) / exits.sizes.clip(min=1)
        return result.output, exits.greatest(exits.values), cost.astype(np.float32), exits

    def drawn_exits(self) -> Any:
        """Draw the exit of one random position of each input. An empty input counts as leaving first."""
        exits = self.exits
        drawn = exits.starts[:-1] + np.random.default_rng().integers(exits.sizes.clip(min=1))
        return np.append(exits.values, 0)[drawn] * (exits.sizes > 0)


@dataclass(frozen=True)
class Labels(Result[Array]):
    """A `Result` whose `output` is logits (rows, classes), with each row's class and its probability (rows,).

    A row without an answer has the label None, and one without a probability the confidence NaN.
    """

    label: list[Label | None]
    confidence: Array


@dataclass(frozen=True)
class Deferred(Labels[Array]):
    """`Labels` of which some are a function's. `asked` has those rows, each with the labels and scores that it gave."""

    asked: Mapping[int, Mapping[Label, float | None]]

    def failures(self) -> int:
        return super().failures() + sum(self.label[row] is None for row in self.asked)


@dataclass(frozen=True)
class LabelSets(Result[Array]):
    """A `Result` whose `output` is logits (rows, labels), with each row's `labels`, from the likeliest.

    `probabilities` (rows, labels) are those of all the `names`. A row without an answer has None.
    """

    labels: list[list[Label] | None]
    probabilities: Array
    names: Sequence[Label]


@dataclass(frozen=True)
class Scores(Result[Array]):
    """A `Result` whose `output` is one logit (rows, 1), with each row's `score` (rows,) in the labels' units.

    If the labels were two classes, the score is the probability of the second, and `label` is the likelier class.
    """

    score: Array
    label: list[Label | None] | None


class Decoder(ABC):
    kind: ClassVar[str]

    @property
    @abstractmethod
    def width(self) -> int:
        """The number of logits."""

    @abstractmethod
    def decode(self, result: Result[np.ndarray], items: Sequence[Any] = ()) -> Result[np.ndarray]:
        """Add to `result` the answers that its logits stand for. `items` are the prepared inputs."""

    @abstractmethod
    def columns(self, result: Any) -> Columns:
        """Give the answers of a decoded `result` as `predict` writes them, `prediction` first."""

    def in_words(self, result: Any, item: Any) -> str:
        """Describe the answer of a decoded `result` for one `item` to a person."""
        [answer] = self.columns(result)["prediction"]
        if isinstance(answer, list):
            return ", ".join(map(str, answer)) or "none"
        return f"{answer:.4g}" if isinstance(answer, float) else str(answer)

    @property
    def has_probabilities(self) -> bool:
        """Whether each input gets a probability for every label, which `probabilities` then gives."""
        return False

    def probabilities(self, logits: Logits) -> Logits:
        """Turn logits into each label's probability (rows, labels)."""
        raise NotImplementedError

    def settled(self, logits: Ragged, exits: Indices) -> Ragged:
        """Adjust the `logits` of inputs whose positions left at different `exits` (positions,) for serving."""
        return logits

    @abstractmethod
    def changed(self, logits: PerSample, reference: PerSample) -> NDArray[np.bool_]:
        """Tell whether each row's answer differs from that of the `reference` logits."""

    @abstractmethod
    def metadata(self) -> Json:
        """List what the reader of an exported file needs to make sense of its logits."""


@dataclass(frozen=True)
class LabelDecoder(Decoder):
    """The class of the greatest logit. Logits that share a name are one class."""

    names: Sequence[Label]
    kind = "single-label"
    has_probabilities = True

    @property
    def width(self) -> int:
        return len(self.names)

    @cached_property
    def classes(self) -> NDArray[np.int64]:
        """For each logit, the first one of the same name."""
        first: dict[Label, int] = {}
        return np.array([first.setdefault(name, index) for index, name in enumerate(self.names)], np.int64)

    def probabilities(self, logits: Logits) -> Logits:
        return softmax(logits)

    def decode(self, result: Result[np.ndarray], items: Sequence[Any] = ()) -> Labels[np.ndarray]:
        logits = result.output
        labels = unless_void([self.names[index] for index in logits.argmax(1).tolist()], logits)
        return Labels(logits, result.exit, result.cost, labels, _top_probability(logits))

    def columns(self, result: Labels[np.ndarray]) -> Columns:
        """Give the label and its confidence, which is None if nothing answered or a function gave no scores."""
        confidence = [None if math.isnan(value) else value for value in _rounded(result.confidence)]
        return {"prediction": result.label, "confidence": confidence}

    def changed(self, logits: Logits, reference: Logits) -> NDArray[np.bool_]:
        return np.asarray(self.classes[logits.argmax(1)] != self.classes[reference.argmax(1)])

    def metadata(self) -> Json:
        return {"classes": list(self.names)}


@dataclass(frozen=True)
class LabelSetDecoder(Decoder):
    """Every label whose probability is over the `threshold`. That is the `sigmoid` of its output, or the output."""

    names: Sequence[Label]
    sigmoid: bool = True
    threshold: float = 0.5
    kind = "multi-label"
    has_probabilities = True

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
        answers = unless_void(labels, logits)
        return LabelSets(logits, result.exit, result.cost, answers, self.probabilities(logits), self.names)

    def columns(self, result: LabelSets[np.ndarray]) -> Columns:
        highest = -np.sort(-result.probabilities, axis=1)
        rows = zip(highest, result.labels, strict=True)
        confidence = [None if labels is None else _rounded(row[: len(labels)]) for row, labels in rows]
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

    @property
    def has_probabilities(self) -> bool:
        return bool(self.names)

    def probabilities(self, logits: Logits) -> Logits:
        scores = self.scores(logits)
        return np.stack([1 - scores, scores], 1)

    def decode(self, result: Result[np.ndarray], items: Sequence[Any] = ()) -> Scores[np.ndarray]:
        logits = result.output
        scores = np.where(is_void(logits), np.float32("nan"), self.scores(logits))
        labels = unless_void([self.names[score > 0.5] for score in scores.tolist()], logits) if self.names else None
        return Scores(logits, result.exit, result.cost, scores, labels)

    def columns(self, result: Scores[np.ndarray]) -> Columns:
        scores = [float(f"{score:.7g}") for score in result.score.tolist()]
        columns: Columns = {"prediction": unless_void(scores, result.output)}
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


def is_void(logits: Logits | Ragged) -> NDArray[np.bool_]:
    """Find the inputs whose logits stand for no answer. Minus infinity alone is how a model rules a class out."""
    void = ~np.isfinite(np.asarray(values_of(logits)).max(1))
    return np.asarray(logits.sums(void) > 0 if isinstance(logits, Ragged) else void)


def unless_void(answers: Sequence[T], logits: Logits | Ragged) -> list[T | None]:
    """Put None in place of the answer of each input whose logits stand for none."""
    return [None if void else answer for answer, void in zip(answers, is_void(logits).tolist(), strict=True)]


def sigmoid(logits: Logits) -> Logits:
    with np.errstate(invalid="ignore"):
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
