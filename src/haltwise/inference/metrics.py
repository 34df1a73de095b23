"""How quality is measured, and which loss of it a certificate bounds. Summaries and reports ask these for words."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Metric:
    """A measure of quality. `name` stands for it in JSON, and `title` in sentences."""

    name: str
    title: str
    #: A format string for one value, with its unit.
    template: str
    higher_is_better: bool = True

    def format(self, value: float) -> str:
        return self.template.format(value)

    def worsened(self, value: float, loss: float) -> float:
        return value - loss if self.higher_is_better else value + loss


@dataclass(frozen=True)
class CertifiedLoss:
    """What a sample loses against the reference. It counts up to `cap`, and a `binary` one is 0 or 1.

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
    #: How to read a tolerance.
    hint: str = "It is a fraction: 0.01 is one point of accuracy."

    def number(self, value: float) -> str:
        """A measured value in `unit`, without it."""
        digits = 2 if self.factor > 1 else 3
        return f"{self.factor * value + 0.0:.{digits}f}"

    def format(self, value: float) -> str:
        return self.number(value) + self.unit

    def format_tolerance(self, value: float) -> str:
        text = f"{self.factor * value:.3g}{self.unit}"
        return "1 point" if text == "1 points" else text


ACCURACY = Metric("accuracy", "accuracy", "{:.2%}")
AGREEMENT = Metric("agreement", "agreement", "{:.2%}")
ERROR = Metric("error", "mean absolute error", "{:.2%} of the range", higher_is_better=False)
DIFFERENCE = Metric("difference", "mean difference", "{:.2%} of the range", higher_is_better=False)
NMSE = Metric("nmse", "NMSE", "{:.2f} dB", higher_is_better=False)
MEAN_NMSE = Metric("mean nmse", "mean NMSE", "{:.2f} dB", higher_is_better=False)
PSNR = Metric("psnr", "PSNR", "{:.2f} dB")
METRICS = {metric.name: metric for metric in (ACCURACY, AGREEMENT, ERROR, DIFFERENCE, NMSE, MEAN_NMSE, PSNR)}

ACCURACY_DROP = CertifiedLoss("accuracy drop", "accuracy falls by at most {}", " points", "points of accuracy", 100)
CHANGED = CertifiedLoss(
    "share of changed answers", "at most {} of the answers change", "%", "% of answers changed", 100, binary=True
)
ERROR_RISE = CertifiedLoss(
    "rise in absolute error, as a share of the range",
    "the mean absolute error rises by at most {}",
    "% of the range",
    "% of the scores' range",
    100,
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
LOSSES = {loss.name: loss for loss in (ACCURACY_DROP, CHANGED, ERROR_RISE, SCORE_SHIFT, DECIBEL_GAP)}
