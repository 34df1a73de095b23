"""Measuring a fitted model against its reference and the best truncation, and reporting. Nothing is chosen here."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from torch.utils._pytree import tree_leaves

from haltwise.inference.certificate import Json
from haltwise.inference.errors import warn
from haltwise.models.cascade import Cascade, Member
from haltwise.report.charts import Line
from haltwise.report.page import write_page
from haltwise.runtimes.timing import hardware
from haltwise.selection.calibration import HARM
from haltwise.selection.speedup import NONE, Speedup, measure_speedups
from haltwise.students.networks import Student
from haltwise.tasks.base import Quality
from haltwise.tasks.fitted import Fitted, Model
from haltwise.tasks.held_out import Findings, HeldOut

#: A few repeats occur in any real set. Past this share of known inputs, test data flatter a model.
FAMILIAR = 0.05


def evaluation(fitted: Fitted, quality: Quality, held_out: HeldOut[Model], batch_sizes: Sequence[int]) -> Json:
    """Time the model, warn of any doubts, and gather the figures that `evaluate` returns."""
    counts = quality.exits.bincount(minlength=len(fitted.kept))
    shares = (counts.double() / counts.sum()).tolist()
    warn_of_shares(fitted, shares)
    timing = [_timing(fitted, held_out, min(size, quality.samples), shares) for size in batch_sizes]
    seen_before = float(fitted.record.ledger.has_seen(held_out.hashes()).double().mean())
    doubts = list(quality.doubts)
    if quality.harm:
        doubts.append(harm_on_test_data(fitted, quality.harm))
    if seen_before > FAMILIAR:
        doubts.append(f"{seen_before:.0%} of these data were trained or calibrated on, so they flatter the model.")
    for doubt in doubts:
        warn(doubt)
    if fitted.rule:
        doubts += _doubts(fitted, quality, timing)
    compared = {name: getattr(quality, name) for name in ("adaptive", "reference", "truncated", "changed", "gap")}
    return {
        "samples": quality.samples,
        "quality": {"metric": quality.metric.name, **compared, **quality.figures, "note": quality.note},
        "verdict": fitted.verdict,
        "exits": fitted.exit_names,
        "exit_shares": shares,
        "exit_costs": fitted.exit_costs,
        "truncation": fitted.model.exit_name(fitted.record.shortlist.truncation),
        "timing": timing,
        "hardware": hardware(fitted.device),
        "certificate": asdict(fitted.certificate),
        "seen_before": seen_before,
        "doubts": list(dict.fromkeys([*fitted.record.decision.doubts, *doubts])),
    }


def harm_on_test_data(fitted: Fitted, harm: str) -> str:
    limit = fitted.record.limit
    return (
        f"{HARM.format(harm)} That was on test data, at a tolerance of {limit.loss.format_tolerance(limit.tolerance)}."
    )


def write_report(
    path: Path, fitted: Fitted, held_out: HeldOut[Model] | None, findings: Findings | None, figures: Json | None = None
) -> None:
    """Write the HTML report, on the test data of these `figures` or, without those, on the calibration data."""
    fixed = [candidate.rule for candidate in fitted.record.shortlist.fixed]
    breakdown = None
    if held_out is not None:
        findings = findings or held_out.trace([*fixed, fitted.rule] if fitted.rule else fixed)
        breakdown = held_out.breakdown(findings, fixed, fitted.rule)
    names = [fitted.model.exit_name(exit) for exit in range(fitted.model.reference + 1)]
    write_page(
        path,
        fitted.record,
        names,
        _lines(fitted.model, range(len(fixed))),
        fitted.exit_costs,
        fitted.model.runtime_name(fitted.rule),
        breakdown,
        figures,
        fitted.gains(),
        fitted.statics(),
        fitted.model.shortened(),
    )


def warn_of_decision(fitted: Fitted) -> None:
    decision = fitted.record.decision
    for doubt in decision.doubts:
        warn(doubt)
    warn_of_shares(fitted, decision.exit_shares)
    if decision.verdict == "keep":
        warn(f"No input leaves early: the reference model is kept. {decision.certificate.advice}")
    if decision.verdict == "truncate" and fitted.early_exits:
        warn(f"Every input leaves after {fitted.exit_names[0]}: no policy beats cutting the model there.")


def warn_of_shares(fitted: Fitted, shares: Sequence[float]) -> None:
    """Warn if the `shares` of inputs at the kept exits show that the first or the last exits go unused."""
    if len(shares) > 1 and shares[-1] == 1:
        warn("No input left early, so the exits only cost time. These data may be unlike those that were fitted on.")
    elif len(shares) > 1 and shares[-1] == 0 and not (shares[-2] and fitted.model.is_whole(fitted.kept[-2])):
        warn("Every input left early: none reached the last exit. A shorter model may serve these data as well.")


def _lines(model: Model, exits: range) -> list[Line]:
    """Group these `exits` by the model, and the precision, that they belong to."""
    network = model.exiting
    # A function's exit comes after all of the networks', which are then students.
    last = "Student" if model.reference == network.exits else "The model"
    lines = [Line(last, exits[: network.exits])]
    if isinstance(network, Cascade):
        lines = [
            Line(_student_name(member) or last, exits[start : start + member.exits], member.int8)
            for start, member in zip(network.starts, network.members, strict=True)
        ]
    return [line for line in (*lines, Line("The reference", exits[network.exits :])) if line.exits]


def _student_name(member: Member) -> str | None:
    network = member.model.model
    return f"Student: {network.kind}" if isinstance(network, Student) else None


def _timing(fitted: Fitted, held_out: HeldOut[Model], batch_size: int, shares: Sequence[float]) -> Json:
    runtime = fitted.model.runtime_name(fitted.rule)
    if not fitted.model.can_be_timed:
        cost = sum(share * cost for share, cost in zip(shares, fitted.exit_costs, strict=True))
        return {"runtime": runtime, "batch_size": batch_size, **Speedup.estimated(1 / cost).to_json()}
    reference, batches = held_out.batches(batch_size)
    runners = [held_out.timed(fitted.runner(), fitted.rule)]
    if truncated := fitted.truncated_runner():
        runners.append(held_out.timed(truncated, None))
    speedup, *others = measure_speedups(runners, reference, batches, fitted.device)
    return {
        "runtime": runtime,
        "batch_size": batch_size,
        "samples": sum(len(tree_leaves(batch)[0]) for batch in batches),
        **speedup.to_json(),
        "ceiling": speedup.value / held_out.stage_share(fitted.rule, batches),
        "truncated_speedup": others[0].value if others else 1.0,
    }


def _doubts(fitted: Fitted, quality: Quality, timing: Sequence[Json]) -> list[str]:
    """List what the quality and the times on test data say against the verdict."""
    doubts = []
    for row in timing:
        if not Speedup.from_json(row).beats(NONE):
            interval = f"{row['speedup']:.2f}x ({row['speedup_low']:.2f}x to {row['speedup_high']:.2f}x)"
            doubts.append(f"At batch size {row['batch_size']} it is not clearly a tenth faster: {interval}.")
    limit = fitted.record.limit
    if quality.gap > limit.tolerance:
        lost = quality.loss.format(quality.gap)
        over = f"over the tolerance of {limit.loss.format_tolerance(limit.tolerance)}"
        if quality.loss == limit.loss:
            doubts.append(f"These {quality.samples:,} samples lose {lost}, {over}.")
        else:
            doubts.append(f"The {quality.loss.name} is {lost}. Without labels, a loss {over} cannot be ruled out.")
    return doubts
