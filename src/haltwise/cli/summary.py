"""Closing summaries that a person can read at a glance."""

from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from haltwise.deploy.fitted import Fitted
from haltwise.deploy.folder import REPORT
from haltwise.deploy.wording import VERDICTS, caveats, figure, guarantee, metric_name
from haltwise.inference.progress import log
from haltwise.runtimes.timing import hardware

Report = dict[str, Any]


def of_fit(fitted: Fitted, out: Path | None) -> Report:
    """What was decided and, given test data, everything that `evaluate` reports."""
    settings = fitted.plan.settings()
    return {
        "out": out and str(out),
        "verdict": fitted.verdict,
        "exits": fitted.exit_names,
        "exit_shares": list(fitted.plan.exit_shares),
        "policy": settings["policy"],
        "certificate": settings["certificate"],
        "calibration_timing": {"batch_size": fitted.plan.batch_size, **fitted.plan.timing},
        "report": out and str(out / REPORT),
        "hardware": hardware(fitted.device),
        **(fitted.evaluation or {}),
    }


def print_fit(report: Report) -> None:
    lines = Table.grid(padding=(0, 2))
    lines.add_column(style="bold")
    lines.add_row("Verdict", VERDICTS[report["verdict"]])
    if timing := report.get("timing") or ([report["calibration_timing"]] if report["verdict"] != "keep" else []):
        speeds = ", ".join(f"{row['speedup']:.2f}x at batch {row['batch_size']}" for row in timing)
        lines.add_row("Speed", speeds if "p50_ms" in timing[0] else f"{speeds}, estimated: evaluate measures it")
    if quality := report.get("quality"):
        lines.add_row("Quality", _quality(quality, report["samples"]))
    lines.add_row("Certificate", guarantee(report["certificate"]))
    for caveat in caveats(report["certificate"]):
        lines.add_row("Caveat", caveat)
    shares = [f"{share:6.1%}  {name}" for name, share in zip(report["exits"], report["exit_shares"], strict=True)]
    lines.add_row("Leave after", "\n".join(shares))
    if report["verdict"] == "exits" and "policy" in report:
        lines.add_row("Policy", report["policy"]["kind"])
    if quality:
        lines.add_row("Truncation", f"{_figure(quality, 'truncated')} at best, cut at {report['truncation']}")
    lines.add_row("Hardware", report["hardware"])
    if report.get("out"):
        lines.add_row("Saved in", report["out"])
    if report.get("report"):
        lines.add_row("Report", report["report"])
    console = Console(markup=False, highlight=False)
    console.print("", lines)
    if "timing" in report:
        console.print(_timing_table(report["timing"]))


def _figure(quality: Report, key: str) -> str:
    return f"{figure(quality['metric'], quality[key])} {metric_name(quality['metric'])}"


def _quality(quality: Report, samples: int) -> str:
    against = (
        f"{_figure(quality, 'adaptive')}, against the reference's {figure(quality['metric'], quality['reference'])}"
    )
    if quality["metric"] == "nmse":
        return f"{against}; {quality['steps']:.1f} steps on average over {samples:,} signals"
    if "tasks" in quality:
        return f"{against}; {quality['steps']:.1f} steps on average over {samples:,} tasks of {quality['tasks']}"
    if quality["metric"] == "psnr":
        return f"{against}; the {samples:,} noisy images have {quality['noisy']:.2f}"
    changed = f"{quality['changed']:.2%} of {samples:,} answers changed"
    return f"{against}; {changed}" if quality["metric"] == "accuracy" else changed


def _timing_table(rows: list[Report]) -> Table:
    ratios = {"speed-up": "speedup", "ceiling": "ceiling", "truncated": "truncated_speedup"}
    times = {"p50 ms": "p50_ms", "p95 ms": "p95_ms", "ref. ms": "reference_mean_ms"}
    table = Table("runtime", box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for name in ("batch", *ratios, *times):
        table.add_column(name, justify="right")
    for row in rows:
        figures = [f"{row[key]:.2f}x" for key in ratios.values()] + [f"{row[key]:.2f}" for key in times.values()]
        table.add_row(row["runtime"], str(row["batch_size"]), *figures)
    return table


def print_prediction(report: Report) -> None:
    # To standard error, since standard output may hold the table itself.
    where = f" into {report['out']}" if report["out"] else ""
    steps = f" ({report['mean_steps']:.1f} steps on average)" if "mean_steps" in report else ""
    count = report["samples"]
    done = (f"Denoised {count:,} image" if "images" in report else f"Predicted {count:,} row") + "s" * (count != 1)
    log.info("%s%s, at %.3g%% of the reference's cost%s.", done, where, 100 * report["cost"], steps)
    if audit := report.get("audit"):
        outcome = f"{len(audit['alarms'])} alarms" if audit["alarms"] else "no alarm"
        log.info(
            "Audit: %d of %d early answers that were checked changed; %s.", audit["changed"], audit["audited"], outcome
        )
    if failed := report.get("failed"):
        log.warning("Error: %d could not be done: %s.", len(failed), ", ".join(row["file"] for row in failed))


def print_export(report: Report) -> None:
    size, check = f"{report['bytes'] / 1e6:.1f} MB, {report['precision']}", "checked against PyTorch"
    print(f"Wrote {report['onnx']} ({size}; {check}), and its preprocessing into {report['preprocessor']}.")
    print(f"Certificate: {guarantee(report['certificate'])}")


def print_experiment(report: Report) -> None:
    console = Console(markup=False, highlight=False)
    columns = list(dict.fromkeys(column for row in report["table"].values() for column in row))
    table = Table("", *columns, box=box.SIMPLE_HEAD)
    for name, row in report["table"].items():
        table.add_row(name, *(f"{row[column]:.4g}" if column in row else "" for column in columns))
    console.width = max(console.width, console.measure(table, options=console.options.update_width(999)).maximum)
    console.print(table, f"{report['seconds']:.0f} s on {report['hardware']}")
