"""The record of what was certified, and that record in words."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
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
    #: An input counts as wholly lost if any of its probabilities is above one of these in just one of the two models.
    thresholds: tuple[float, ...] = ()
    #: By threshold, such as "0.9", the share of the calibration data on which that is so. It is measured, not promised.
    changed_decisions: dict[str, float] = field(default_factory=dict, hash=False)

    @classmethod
    def from_json(cls, fields: Json) -> "Certificate":
        tuples: Json = {name: tuple(fields.get(name, ())) for name in ("caveats", "thresholds")}
        return cls(**fields | tuples)


def guarantee(certificate: Certificate) -> str:
    if not certificate.certified:
        return f"Nothing is certified. {certificate.advice}"
    loss = LOSSES[certificate.loss]
    promise = loss.promise.format(loss.format_tolerance(certificate.tolerance))
    terms = ["within every class"] if certificate.per_class else []
    if certificate.thresholds:
        levels = _listed(map(str, certificate.thresholds), "or")
        terms.append(f"counting as lost any input on which a probability moves across {levels}")
    if terms:
        promise += f", {' and '.join(terms)},"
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


def decisions_in_words(changed: Mapping[str, float]) -> str:
    """Say how often decisions changed, from the share at each threshold."""
    shares = _listed((f"{share:.2%}" for share in changed.values()), "and")
    return f"whether a probability is above {_listed(changed, 'and')} changed for {shares} of the inputs"


def _listed(words: Iterable[str], conjunction: str) -> str:
    *first, last = words
    return f"{', '.join(first)} {conjunction} {last}" if first else last
