"""Closing summaries that a person can read at a glance."""

import shlex
from dataclasses import asdict
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table

from haltwise.inference.certificate import Certificate, Json, decisions_in_words, guarantee
from haltwise.inference.metrics import LOSSES, METRICS
from haltwise.report.page import VERDICTS
from haltwise.runtimes.timing import hardware
from haltwise.stopping.rules import Fixed
from haltwise.storage.folder import REPORT
from haltwise.storage.records import policy_settings
from haltwise.tasks.fitted import Fitted


def of_fit(fitted: Fitted, out: Path | None) -> Json:
    """Gather what was decided and, given test data, everything that `evaluate` reports."""
    decision = fitted.record.decision
    return {
        "out": out and str(out),
        "verdict": fitted.verdict,
        "shortened": fitted.model.shortened(),
        "borrowed": fitted.model.borrowed(),
        "exits": fitted.exit_names,
        "exit_shares": list(decision.exit_shares),
        "exit_costs": fitted.exit_costs,
        "policy": policy_settings(fitted.rule.policy if fitted.rule else Fixed()),
        "certificate": asdict(fitted.certificate),
        "doubts": list(decision.doubts),
        "calibration_timing": fitted.timing,
        "runtime": fitted.model.runtime_name(fitted.rule),
        "statics": fitted.statics(),
        "tradeoff": fitted.record.tradeoff(),
        "gains": fitted.gains(),
        "report": str(out / REPORT) if out and (out / REPORT).exists() else None,
        "hardware": hardware(fitted.device),
        **(fitted.evaluation or {}),
    }


def next_command(fitted: Fitted, folder: Path, model: str | None, is_evaluated: bool) -> str:
    """Suggest the command to run next. `model` names the user's own code, if the folder needs it."""
    tail = f" --model {shlex.quote(model)}" if model else ""
    name = shlex.quote(str(folder))
    if fitted.verdict != "keep":
        return f"haltwise predict {name} INPUT{tail}" if is_evaluated else f"haltwise evaluate {name} TEST_DATA{tail}"
    if wider := fitted.record.wider():
        return f"haltwise calibrate {name} --tolerance {wider['tolerance']:g}{tail}"
    return f"haltwise calibrate {name} MORE_DATA{tail}"


def print_fit(report: Json) -> None:
    certificate = Certificate.from_json(report["certificate"])
    quality = report.get("quality")
    lines = Table.grid(padding=(0, 2))
    lines.add_column(style="bold")
    verdict = VERDICTS[report["verdict"]]
    lines.add_row("Verdict", f"{verdict}, but look at the doubts before you ship" if report["doubts"] else verdict)
    if report.get("shortened"):
        lines.add_row("Reference", report["shortened"])
    if "timing" in report or report["verdict"] != "keep":
        lines.add_row("Speed", "\n".join(map(_speed, report.get("timing") or [report["calibration_timing"]])))
    if statics := report.get("statics"):
        lines.add_row("Plans", "\n".join(_plan(row, certificate) for row in statics))
    if quality:
        metric = METRICS[quality["metric"]]
        ours = f"{metric.title} {metric.format(quality['adaptive'])}"
        theirs = "" if metric.is_agreement else f", against the reference's {metric.format(quality['reference'])}"
        lines.add_row("Quality", f"{ours}{theirs}; {quality['note']}")
        truncated = f"{metric.title} {metric.format(quality['truncated'])}"
        lines.add_row("Truncation", f"{truncated} at best, cut at {report['truncation']}")
    lines.add_row("Certificate", guarantee(certificate))
    if certificate.changed_decisions:
        lines.add_row("Decisions", _decisions(certificate))
    if certificate.certified and certificate.advice:
        lines.add_row("No faster", certificate.advice)
    for doubt in report["doubts"]:
        lines.add_row("Doubt", doubt)
    for caveat in certificate.caveats:
        if caveat not in report["doubts"]:
            lines.add_row("Caveat", caveat)
    exits = zip(report["exits"], report["exit_shares"], report["exit_costs"], strict=True)
    shares = [
        f"{share:6.1%}  {name}, at {100 * cost:.{1 if cost < 0.1 else 0}f}% of the reference's time"
        for name, share, cost in exits
    ]
    lines.add_row("Leave after", "\n".join(shares))
    if report["verdict"] == "exits" and "policy" in report:
        lines.add_row("Policy", report["policy"]["kind"])
    if borrowed := report.get("borrowed"):
        lines.add_row("Weights from", "\n".join(borrowed))
    if "tradeoff" in report:
        loss = LOSSES[certificate.loss]
        rows = [f"{row['speedup']:5.2f}x  at {loss.format_tolerance(row['tolerance'])}" for row in report["tradeoff"]]
        lines.add_row("Tolerances", "\n".join([*rows, "as tuning data expect, which costs no attempt"]))
    if gains := report.get("gains"):
        rows = [f"{row['speedup']:5.2f}x  with " if row["speedup"] else "    ?   with " for row in gains]
        lines.add_row("To gain more", "\n".join(row + gain["change"] for row, gain in zip(rows, gains, strict=True)))
    for title, key in (("Hardware", "hardware"), ("Saved in", "out"), ("Report", "report")):
        if report.get(key):
            lines.add_row(title, report[key])

    console = Console(markup=False, highlight=False)
    console.print("", lines)
    if timed := [row for row in report.get("timing", ()) if "p50_ms" in row]:
        console.print(_timing_table(timed))
    print_next(report)


def print_next(report: Json) -> None:
    print(f"Next: {report['next']}")


def _speed(timing: Json) -> str:
    speed = f"{timing['speedup']:.2f}x at batch {timing['batch_size']}"
    if "p50_ms" not in timing:
        return f"{speed}, estimated from the times of the stages"
    if timing["speedup_low"] == timing["speedup_high"]:
        return speed
    return f"{speed} (95% interval: {timing['speedup_low']:.2f}x to {timing['speedup_high']:.2f}x)"


def _decisions(certificate: Certificate) -> str:
    hint = "" if certificate.thresholds else " To bound that, fit with --threshold."
    return f"On the calibration data, {decisions_in_words(certificate.changed_decisions)}.{hint}"


def _plan(row: Json, certificate: Certificate) -> str:
    lost = LOSSES[certificate.loss].format(row["risk"])
    return f"{row['speedup']:5.2f}x  {row['plan']}, losing {lost}{'' if row['timed'] else ' (timed by stage)'}"


def _timing_table(rows: list[Json]) -> Table:
    ratios = {"speed-up": "speedup", "ceiling": "ceiling", "truncated": "truncated_speedup"}
    times = {"p50 ms": "p50_ms", "p95 ms": "p95_ms", "ref. ms": "reference_mean_ms"}
    table = Table("runtime", box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for name in ("batch", *ratios, *times):
        table.add_column(name, justify="right")
    for row in rows:
        figures = [f"{row[key]:.2f}x" for key in ratios.values()] + [f"{row[key]:.2f}" for key in times.values()]
        table.add_row(row["runtime"], str(row["batch_size"]), *figures)
    return table


def print_export(report: Json) -> None:
    details = f"{report['bytes'] / 1e6:.1f} MB, {report['precision']}; checked against PyTorch"
    print(f"Wrote {report['onnx']} ({details}), and its preprocessing into {report['preprocessor']}.")
    if not report["standalone"]:
        print("Its preprocessing is unusual, so transformers is needed to open it.")
    if "calibration_timing" in report:
        print(f"Speed over the float reference: {_speed(report['calibration_timing'])}.")
    certificate = Certificate.from_json(report["certificate"])
    print(f"Certificate: {guarantee(certificate)}")
    if certificate.changed_decisions:
        print(f"Decisions: {_decisions(certificate)}")
    for caveat in certificate.caveats:
        print(f"Caveat: {caveat}")


def print_experiment(report: Json) -> None:
    console = Console(markup=False, highlight=False)
    columns = list(dict.fromkeys(column for row in report["table"].values() for column in row))
    table = Table("", *columns, box=box.SIMPLE_HEAD)
    for name, row in report["table"].items():
        table.add_row(name, *(f"{row[column]:.4g}" if column in row else "" for column in columns))
    console.width = max(console.width, console.measure(table, options=console.options.update_width(999)).maximum)
    console.print(table, f"{report['seconds']:.0f} s on {report['hardware']}")
