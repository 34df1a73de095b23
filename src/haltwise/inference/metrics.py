"""How quality is measured, and which loss of it a certificate bounds. Summaries and reports ask these for words."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Generic, TypeVar


@dataclass(frozen=True)
class Metric:
    """A measure of quality. `name` stands for it in JSON, and `title` in sentences."""

    name: str
    title: str
    #: A format string for one value, with its unit.
    template: str
    higher_is_better: bool = True
    #: Whether the reference's answers take the place of labels.
    is_agreement: bool = False

    def format(self, value: float) -> str:
        return self.template.format(value)

    def worsened(self, value: float, loss: float) -> float:
        return value - loss if self.higher_is_better else value + loss


@dataclass(frozen=True)
class CertifiedLoss:
    """What a sample loses against the reference. It counts up to `cap`. A `binary` one is 0 or 1, and a `ternary`
    one may also be -1.

    `name` is part of the saved format.
    """

    name: str
    #: What a certificate says of it, with a place for the tolerance.
    promise: str = "the mean loss is at most {}"
    #: People read it in `unit`, which is `factor` times as large. `axis` is the unit when it stands alone.
    unit: str = ""
    axis: str = ""
    factor: float = 1.0
    cap: float = 1.0
    binary: bool = False
    #: It only picks the test. A loss that was saved without it is still the same loss.
    ternary: bool = field(default=False, compare=False)
    by_labels: bool = False
    #: How to read a tolerance.
    hint: str = "It is a fraction: 0.01 is one point of accuracy."

    def number(self, value: float) -> str:
        """Format a measured value in `unit`, without the unit's name."""
        digits = 2 if self.factor > 1 else 3
        return f"{self.factor * value + 0.0:.{digits}f}"

    def format(self, value: float) -> str:
        return self.number(value) + self.unit

    def format_tolerance(self, value: float) -> str:
        text = f"{self.factor * value:.3g}{self.unit}"
        return "1 point" if text == "1 points" else text


Measure = TypeVar("Measure", Metric, CertifiedLoss)


class _Named(Generic[Measure]):
    """Measures by name. Those of a ranking exist for every k, with which their names end."""

    def __init__(self, fixed: Iterable[Measure], at_k: Callable[[int], Iterable[Measure]]) -> None:
        self.fixed: list[Measure] = list(fixed)
        self.at_k: Callable[[int], Iterable[Measure]] = at_k

    def __getitem__(self, name: str) -> Measure:
        k = name.rpartition("@")[2]
        return {each.name: each for each in (self.at_k(int(k)) if k.isdecimal() else self.fixed)}[name]


def ndcg_metrics(k: int) -> tuple[Metric, Metric]:
    """Make the metrics of nDCG@`k` with labels and without."""
    agreement = Metric(f"agreement by ndcg@{k}", f"agreement by nDCG@{k}", "{:.4f}", is_agreement=True)
    return Metric(f"ndcg@{k}", f"nDCG@{k}", "{:.4f}"), agreement


def ndcg_losses(k: int) -> tuple[CertifiedLoss, CertifiedLoss]:
    """Make the certified losses of nDCG@`k` with labels and without."""
    hint = "It is a fraction: 0.01 is one point of nDCG."
    drop = f"nDCG@{k} falls by at most {{}}"
    gap = f"nDCG@{k}, with the reference's probabilities as gains, is at most {{}} under 1"
    return (
        CertifiedLoss(f"drop in nDCG@{k}", drop, " points", f"points of nDCG@{k}", 100, by_labels=True, hint=hint),
        CertifiedLoss(f"gap to the reference's nDCG@{k}", gap, " points", f"points of nDCG@{k}", 100, hint=hint),
    )


ACCURACY = Metric("accuracy", "accuracy", "{:.2%}")
AGREEMENT = Metric("agreement", "agreement", "{:.2%}", is_agreement=True)
F1 = Metric("f1", "mean F1", "{:.2%}")
F1_AGREEMENT = Metric("agreement by f1", "agreement by F1", "{:.2%}", is_agreement=True)
ERROR = Metric("error", "mean absolute error", "{:.2%} of the range", higher_is_better=False)
DIFFERENCE = Metric("difference", "mean difference", "{:.2%} of the range", higher_is_better=False)
NMSE = Metric("nmse", "NMSE", "{:.2f} dB", higher_is_better=False)
MEAN_NMSE = Metric("mean nmse", "mean NMSE", "{:.2f} dB", higher_is_better=False)
PSNR = Metric("psnr", "PSNR", "{:.2f} dB")
METRICS = _Named((ACCURACY, AGREEMENT, F1, F1_AGREEMENT, ERROR, DIFFERENCE, NMSE, MEAN_NMSE, PSNR), ndcg_metrics)

ACCURACY_DROP = CertifiedLoss(
    "accuracy drop", "accuracy falls by at most {}", " points", "points of accuracy", 100, ternary=True, by_labels=True
)
#: Of a few-shot task, which has several answers.
TASK_ACCURACY_DROP = replace(ACCURACY_DROP, ternary=False)
CHANGED = CertifiedLoss(
    "share of changed answers", "at most {} of the answers change", "%", "% of answers changed", 100, binary=True
)
F1_DROP = CertifiedLoss(
    "drop in F1", "the mean F1 of an input falls by at most {}", " points", "points of F1", 100, by_labels=True
)
F1_GAP = CertifiedLoss(
    "gap to the reference's F1",
    "the mean F1 against the reference's answers is at most {} under 1",
    " points",
    "points of F1",
    100,
)
ERROR_RISE = CertifiedLoss(
    "rise in absolute error, as a share of the range",
    "the mean absolute error rises by at most {}",
    "% of the range",
    "% of the scores' range",
    100,
    by_labels=True,
)
SCORE_SHIFT = CertifiedLoss(
    "absolute difference, as a share of the range",
    "the scores move on average by at most {}",
    "% of the range",
    "% of the scores' range",
    100,
)
DECIBEL_GAP = CertifiedLoss(
    "gap in dB (capped at 1 per sample)",
    "the mean loss, counting up to 1 dB a sample, is at most {}",
    " dB",
    "dB, uncapped",
    hint="It is in dB.",
)
LOSSES = _Named((ACCURACY_DROP, CHANGED, F1_DROP, F1_GAP, ERROR_RISE, SCORE_SHIFT, DECIBEL_GAP), ndcg_losses)
