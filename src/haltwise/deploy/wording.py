"""Results in plain words, the same in the terminal and in the report."""

from collections.abc import Mapping
from typing import Any

from haltwise.selection.bounds import ACCURACY_DROP, CHANGED, DECIBEL_GAP

VERDICTS = {
    "exits": "exits pay",
    "truncate": "truncate, since cutting the model short is as good as any policy",
    "keep": "keep the reference, since nothing certified is a tenth faster",
}
#: For each loss: what is promised of it, and its unit, with the factor that leads there.
LOSSES = {
    ACCURACY_DROP: ("accuracy falls by at most {} points", "points of accuracy", 100),
    CHANGED: ("at most {}% of the answers change", "% of answers changed", 100),
    DECIBEL_GAP: ("the mean loss, counting up to 1 dB a sample, is at most {} dB", "dB", 1),
}


def guarantee(certificate: Mapping[str, Any]) -> str:
    if not certificate["certified"]:
        return f"Nothing is certified. {certificate['advice']}"
    promise, _, factor = LOSSES[certificate["loss"]]
    tolerance, risk, uncapped = (factor * certificate[key] for key in ("tolerance", "risk", "uncapped_risk"))
    measured = f"{risk:.2f}" if factor > 1 else f"{risk:.3f}, or {uncapped:.3f} uncapped"
    promise = promise.format(f"{tolerance:.3g}").replace(" 1 points", " 1 point")
    return (
        f"With {100 * certificate['confidence']:g}% confidence, {promise} on data like the "
        f"{certificate['samples']:,} calibration samples. On those it was {measured}."
    )


def caveats(certificate: Mapping[str, Any]) -> list[str]:
    retried = (
        f"These calibration data have been tried {certificate['attempts']} times. If you pick among the results, the "
        f"confidence is {100 * certificate['overall_confidence']:g}%."
    )
    return [*certificate["caveats"], *[retried] * (certificate["attempts"] > 1)]


def familiar(share: float) -> list[str]:
    """Of test data, that `share` of which was trained or calibrated on. A few repeats occur in any real set."""
    return [f"{share:.0%} of these data were trained or calibrated on, so they flatter the model."] * (share > 0.05)


def figure(metric: str, value: float) -> str:
    return f"{value:.2%}" if metric in ("accuracy", "agreement") else f"{value:.2f} dB"


def metric_name(metric: str) -> str:
    return metric.replace("nmse", "NMSE").replace("psnr", "PSNR")
