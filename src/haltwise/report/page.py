"""Fills the report's template from a model's record, and from an evaluation if there is one."""

from collections.abc import Sequence
from dataclasses import replace
from importlib.resources import files
from pathlib import Path

import jinja2
import torch

from haltwise.inference.certificate import Json, decisions_in_words, guarantee
from haltwise.inference.files import replacing
from haltwise.inference.metrics import DIFFERENCE, METRICS
from haltwise.report import charts
from haltwise.report.breakdown import Breakdown
from haltwise.report.charts import Chart, Line, Point
from haltwise.storage.folder import REPORT_MARK, check_report
from haltwise.storage.records import Record

HEADLINES = {
    "exits": "Ship it",
    "truncate": "Ship it, cut short",
    "static": "Ship it, whole",
    "keep": "Keep the original",
}
VERDICTS = {
    "exits": "exits pay",
    "truncate": "truncate, since no policy clearly beats cutting the model short",
    "static": "static, since no exit clearly beats the whole reference in a faster runtime or precision",
    "keep": "keep the reference, since nothing certified is clearly a tenth faster",
}


def write_page(
    path: Path,
    record: Record,
    names: Sequence[str],
    lines: Sequence[Line],
    costs: Sequence[float],
    runtime: str,
    breakdown: Breakdown | None,
    evaluation: Json | None,
    gains: Sequence[Json],
    statics: Sequence[Json],
    shortened: str | None,
) -> None:
    """Write the report, on the test data of an `evaluation` or else on the calibration data.

    `names` are of all exits, which `lines` group by model. `costs` are of the kept exits.
    """
    check_report(path)
    decision = record.decision
    certificate = decision.certificate
    figures = evaluation or _calibration_figures(record)
    breakdown = breakdown or _saved_breakdown(record)
    # The batch size that it was fitted for leads.
    timing = min(figures["timing"], key=lambda row: abs(row["batch_size"] - record.shortlist.batch_size))
    doubts = figures["doubts"]
    metric = METRICS[figures["quality"]["metric"]]
    points = _points(record, names, lines, statics, breakdown, timing["speedup"])

    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    page = environment.from_string(files(__package__).joinpath("template.html").read_text(encoding="utf-8")).render(
        mark=REPORT_MARK,
        verdict=decision.verdict,
        verdict_text=VERDICTS[decision.verdict],
        shortened=shortened,
        headline="Look before you ship" if doubts and decision.rule else HEADLINES[decision.verdict],
        doubts=doubts,
        certificate=certificate,
        guarantee=guarantee(certificate),
        decisions=certificate.changed_decisions and decisions_in_words(certificate.changed_decisions),
        quality=figures["quality"],
        metric=metric,
        is_relative=metric.is_agreement or metric == DIFFERENCE,
        samples=figures["samples"],
        data="test" if evaluation else "calibration",
        runtime=runtime,
        timing=timing,
        timings=[row for row in figures["timing"] if "p50_ms" in row],
        hardware=figures["hardware"],
        exit_names=[names[exit] for exit in decision.rule.kept] if decision.rule else names[-1:],
        costs=costs,
        gains=gains,
        statics=statics,
        shares=figures["exit_shares"],
        chart=Chart(points, lines, certificate.tolerance),
        loss=breakdown.loss,
        certified_loss=record.calibration.loss,
        shows_tolerance=breakdown.loss == record.calibration.loss,
        tradeoff=record.tradeoff(),
        breakdown=breakdown,
        charts=charts,
    )
    with replacing(path) as scratch:
        scratch.write_text(page, encoding="utf-8", errors="replace")


def _calibration_figures(record: Record) -> Json:
    """Gather the calibration data's figures in the form that `evaluate` gives those of test data."""
    decision = record.decision
    calibration = record.calibration
    # Where only some rows have labels, the loss is one of accuracy while the quality is agreement.
    is_partial = calibration.metric.is_agreement and calibration.loss.by_labels
    lost = decision.changed if is_partial else decision.certificate.uncapped_risk
    adaptive = calibration.metric.worsened(calibration.reference, lost)
    return {
        "samples": decision.certificate.samples,
        "quality": {"metric": calibration.metric.name, "adaptive": adaptive, "reference": calibration.reference},
        "timing": [decision.speedup.to_json() | {"batch_size": record.shortlist.batch_size}],
        "hardware": decision.speedup.times.get("hardware"),
        "exit_shares": decision.exit_shares,
        "doubts": decision.doubts,
    }


def _saved_breakdown(record: Record) -> Breakdown:
    calibration = record.calibration
    fixed = torch.stack([calibration.tallies[candidate.rule].losses for candidate in record.shortlist.fixed])
    lost = record.decision.certificate.uncapped_risk
    return Breakdown(calibration.loss, fixed[:, : calibration.design.distinct], lost)


def _points(
    record: Record,
    names: Sequence[str],
    lines: Sequence[Line],
    statics: Sequence[Json],
    breakdown: Breakdown,
    speedup: float,
) -> list[Point]:
    """Make a point for each exit, one for the rule, and one for each unit at the cheapest of its best exits."""
    fixed = record.shortlist.fixed
    times = torch.tensor([candidate.cost for candidate in fixed])
    static_exits = [exit for exit, candidate in enumerate(fixed) if candidate.rule.is_static]
    static = dict(zip(reversed(static_exits), statics, strict=False))
    for line in lines:
        # A static plan is drawn at its time by the clock, as the rule is, and the exits before it in proportion.
        for exit in static.keys() & line.exits:
            times[list(line.exits)] /= float(times[exit]) * static[exit]["speedup"]
    points = list(map(Point, names, times.tolist(), breakdown.fixed.double().mean(1).tolist()))
    for exit, row in static.items():
        points[exit] = replace(points[exit], name=row["plan"], kind="static")
    if record.decision.rule:
        points.append(Point("This plan", 1 / speedup, breakdown.lost, "chosen"))
    times, order = times.sort()
    least, best = breakdown.fixed[order].min(0)
    return [*points, Point("Ceiling", float(times[best].mean()), float(least.double().mean()), "ceiling")]
