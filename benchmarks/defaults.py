"""`fit` with its defaults, which serve in torch: python benchmarks/defaults.py --data DIR --cases NAME ...

The cases are those of race.py, except that SST-2 has all of train.tsv and no further texts. Finished steps are kept,
and so are the recorded rows of other cases.
"""

import argparse
import json
from functools import partial
from pathlib import Path

from cases import haltwise, once, record
from race_cases import CASES

from haltwise.papers.experiments.reproduce import commit

NAMES = ("sst2-cascade", "ag-news", "banking77-cascade", "flowers-cascade")


def paths_of(name, data, work):
    paths = CASES[name].paths(data, work)
    if name == "sst2-cascade":  # The file as it comes, though most of its rows are fragments of sentences.
        paths["train"] = data / "SST-2/train.tsv"
    return paths


def fit(name, paths, work):
    case = CASES[name]
    out = work / name / "defaults"
    out.parent.mkdir(exist_ok=True)
    options = [*case.options, "--tolerance", case.tolerance, "--calibration", paths["calibration"], "--out", out]
    options += [] if case.has_labels else ["--no-labels"]
    model = case.source(paths, work)
    conditions = {"commit": commit()}
    return once(out.with_suffix(".json"), lambda: haltwise("fit", model, paths["train"], *options) | conditions)


def row_of(report, test):
    evaluation = haltwise("evaluate", report["out"], test, "--batch-size", 1, "--batch-size", 32)
    row = {key: report[key] for key in ("commit", "verdict", "exits", "seconds", "peak_mb")}
    row["fit_hardware"] = report["hardware"]
    return row | {key: evaluation[key] for key in ("exit_shares", "quality", "timing")}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="The folder that docs/speed.md describes.")
    parser.add_argument("--cases", nargs="+", choices=NAMES, default=NAMES)
    parser.add_argument("--untimed", action="store_true", help="Only fit, which may share the machine.")
    parser.add_argument("--work", type=Path, default=Path("build/race"))
    options = parser.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)
    table = json.loads(Path("results/defaults.json").read_text())["table"]
    for name in options.cases:
        paths = paths_of(name, options.data, options.work)
        report = fit(name, paths, options.work)
        if not options.untimed:
            kept = options.work / name / "defaults-row.json"
            table[name] = once(kept, partial(row_of, report, paths["test"]))
            record("defaults", "python benchmarks/defaults.py --data DIR", table)
