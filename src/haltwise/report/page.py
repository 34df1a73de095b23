"""Putting the report together."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2
import torch
from torch import Tensor

from haltwise.deploy import wording
from haltwise.deploy.fitted import Fitted
from haltwise.deploy.folder import REPORT_MARK, is_foreign_report
from haltwise.deploy.trial import Findings, Trial
from haltwise.inference.errors import HaltwiseError
from haltwise.inference.files import replacing
from haltwise.report import drawing
from haltwise.report.breakdown import break_down
from haltwise.report.drawing import Chart, Point
from haltwise.selection.bounds import ACCURACY_DROP
from haltwise.selection.shortlist import WORTHWHILE

HEADLINES = {"exits": "Ship it", "truncate": "Ship it, cut short", "keep": "Keep the original"}


def check_report(path: Path) -> None:
    if is_foreign_report(path):
        raise HaltwiseError(f"{path} is not a report of haltwise's, so it is not replaced. Move it, or name another.")


def write_report(
    path: Path,
    model: Fitted,
    trial: Trial | None = None,
    findings: Findings | None = None,
    evaluation: Mapping[str, Any] | None = None,
) -> None:
    """On the test data of an `evaluation`, or else on the calibration data. A breakdown needs their `trial`."""
    check_report(path)
    plan, certificate = model.plan, asdict(model.certificate)
    fixed = [candidate.rule for candidate in plan.shortlist.fixed]
    if trial and not findings:
        findings = trial.run([*fixed, plan.rule] if plan.rule else fixed)
    breakdown = (
        break_down(trial, findings, plan.rule, plan.certificate.tolerance) if trial and findings and plan.rule else None
    )
    _, unit, factor = wording.LOSSES[trial.loss if trial else plan.certificate.loss]

    at_exits, lost = plan.evidence.losses[: len(fixed)], plan.certificate.uncapped_risk
    if findings:
        at_exits = torch.stack([findings.outcomes[rule].losses for rule in fixed])
        lost = float(findings.outcomes[plan.rule].losses.double().mean()) if plan.rule else 0.0
    # The batch size that it was fitted for leads.
    timings = evaluation["timing"] if evaluation else [{**plan.timing, "batch_size": plan.batch_size}]
    timing = min(timings, key=lambda row: abs(row["batch_size"] - plan.batch_size))
    points = _points(model, at_exits, lost, timing["speedup"])
    doubts = [*_doubts(model, evaluation, timings), *(breakdown.concerns if breakdown else ())] if plan.rule else []

    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    page = environment.from_string(files(__package__).joinpath("template.html").read_text(encoding="utf-8")).render(
        mark=REPORT_MARK,
        model=model,
        headline="Look before you ship" if doubts else HEADLINES[model.verdict],
        doubts=doubts,
        certificate=certificate,
        quality=evaluation["quality"] if evaluation else _quality(model),
        samples=(evaluation or certificate)["samples"],
        tried=at_exits.shape[1],
        data="test" if evaluation else "calibration",
        timing=timing,
        timings=[row for row in timings if "p50_ms" in row],
        hardware=(evaluation or plan.timing).get("hardware"),
        shares=evaluation["exit_shares"] if evaluation else plan.exit_shares,
        chart=Chart(points, plan.certificate.tolerance),
        shows_tolerance=trial is None or trial.loss == plan.certificate.loss,
        unit=unit,
        factor=factor,
        breakdown=breakdown,
        wording=wording,
        drawing=drawing,
    )
    with replacing(path) as scratch:
        scratch.write_text(page, encoding="utf-8", errors="replace")


def _quality(model: Fitted) -> dict[str, Any]:
    evidence, lost = model.plan.evidence, model.certificate.uncapped_risk
    adaptive = evidence.reference + (lost if "nmse" in evidence.metric else -lost)
    return {"metric": evidence.metric, "adaptive": adaptive, "reference": evidence.reference}


def _points(model: Fitted, at_exits: Tensor, lost: float, speedup: float) -> list[Point]:
    """The fixed exits, of losses `at_exits` (exits, units); the rule; and each unit at the first of its best exits."""
    costs = torch.tensor([candidate.cost for candidate in model.plan.shortlist.fixed])
    means, (least, best) = at_exits.double().mean(1).tolist(), at_exits.min(0)
    return [
        *(Point(model.exit_name(exit), float(costs[exit]), loss) for exit, loss in enumerate(means)),
        *[Point("This model", 1 / speedup, lost, "chosen")] * (model.verdict != "keep"),
        Point("Ceiling", float(costs[best].mean()), float(least.double().mean()), "ceiling"),
    ]


def _doubts(model: Fitted, evaluation: Mapping[str, Any] | None, timings: Sequence[Mapping[str, Any]]) -> list[str]:
    """What speaks against the verdict."""
    certificate = model.certificate
    doubts = [
        f"At batch size {row['batch_size']} it is not a tenth faster: {row['speedup']:.2f}x."
        for row in timings
        if row["speedup"] < WORTHWHILE
    ]
    if certificate.overall_confidence < min(certificate.confidence, 0.5):
        doubts.append("After so many attempts the certificate says little. Run calibrate on new data.")
    if evaluation is None:
        return doubts
    quality, (_, unit, factor) = evaluation["quality"], wording.LOSSES[certificate.loss]
    is_accuracy = certificate.loss == ACCURACY_DROP and quality["metric"] == "accuracy"
    lost = quality["reference"] - quality["adaptive"] if is_accuracy else quality.get("gap", quality["changed"])
    if lost > certificate.tolerance:
        over = f"over the tolerance of {factor * certificate.tolerance:.3g}"
        doubts.append(
            f"{lost:.2%} of the answers changed. Without labels, a loss {over} cannot be ruled out."
            if certificate.loss == ACCURACY_DROP and not is_accuracy
            else f"These {evaluation['samples']:,} samples lose {factor * lost:.2f} ({unit}), {over}."
        )
    return doubts + wording.familiar(evaluation["seen_before"])
