"""The record of what was certified, and that record in words."""

from dataclasses import dataclass
from typing import Any

from haltwise.inference.metrics import LOSSES

#: An object as JSON holds it.
Json = dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class Certificate:
    """If `certified`: with probability `confidence`, the mean `loss` on data like the calibration data is at most
    `tolerance`. `risk` is that mean on the `samples` distinct calibration units. Otherwise `advice` says what would do.
    """

    certified: bool
    loss: str
    tolerance: float
    confidence: float
    samples: int
    risk: float
    #: Seeds the shuffle of the calibration losses. Trying several and keeping the best would void the guarantee.
    seed: int = 0
    advice: str = ""
    #: Everything that was known to limit it when it was issued.
    caveats: tuple[str, ...] = ()
    #: `risk`, had no sample's loss been capped. Nothing is promised about it.
    uncapped_risk: float = 0.0
    #: How often these calibration data have been tried, and the confidence left to one who picks among the attempts.
    attempts: int = 1
    overall_confidence: float
    #: The share of the reference's time that was allowed, if that chose the rule. `tolerance` is then the bound found.
    budget: float | None = None
    #: If inputs repeat, the number of rows, repeats kept, on which it was tested as well.
    rows: int | None = None
    #: Whether the tolerance holds within every class.
    per_class: bool = False

    @classmethod
    def from_json(cls, fields: Json) -> "Certificate":
        return cls(**{**fields, "caveats": tuple(fields["caveats"])})


def guarantee(certificate: Certificate) -> str:
    if not certificate.certified:
        return f"Nothing is certified. {certificate.advice}"
    loss = LOSSES[certificate.loss]
    promise = loss.promise.format(loss.format_tolerance(certificate.tolerance))
    if certificate.per_class:
        promise += ", within every class,"
    measured = loss.format(certificate.risk)
    if loss.number(certificate.uncapped_risk) != loss.number(certificate.risk):
        measured += f", or {loss.format(certificate.uncapped_risk)} uncapped"
    # After several attempts only the overall confidence holds for a result that was picked among them.
    text = (
        f"With {100 * certificate.overall_confidence:g}% confidence, {promise} on data like the "
        f"{certificate.samples:,} calibration samples. On those it was {measured}."
    )
    if certificate.rows:
        text += f" It also passed on {certificate.rows:,} rows with their repeats kept."
    if certificate.attempts > 1:
        text += f" The confidence allows for these data having been tried {certificate.attempts} times."
    return text
