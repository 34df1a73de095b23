"""What a user who has logs and no labels gets: python benchmarks/from_logs.py --data DIR --cases NAME ...

`to-label` calibrates the fits of speed.py's case ag-news, and makes those that the folder --work lacks.
"""

import argparse
import csv
import json
import shutil
import tempfile
from functools import partial
from pathlib import Path

import speed
from cases import haltwise, once, record
from speed_cases import ag_news, lines

SEEDS = range(3)
CHOICE = ("verdict", "exits", "policy")


def logged(data, work):
    """Banking77's labels stand for the answers of a model that cannot be run."""
    train, test = (data / "banking_data" / f"{name}.csv" for name in ("train", "test"))
    table = {}
    for seed in SEEDS:
        out = work / f"logged-{seed}"
        options = ["--label", "category", "--tolerance", 0.04, "--seed", seed, "--test", test, "--out", out]
        report = once(out.with_suffix(".json"), partial(haltwise, "fit", "logged", train, *options))
        quality = report["quality"]
        table[seed] = {"answered": 1 - quality["deferred"], "changed": quality["changed"]}
    return table


def to_label(data, work):
    """The calibration rows lose their labels, and only those that are asked for get them back."""
    paths = ag_news(data, work)
    rows = list(map(json.loads, lines(paths["calibration"])))
    table = {}
    for seed in SEEDS:
        fit = speed.fit("ag-news", paths, seed, work)
        with tempfile.TemporaryDirectory() as scratch:
            logs, asked, labelled = (Path(scratch, name) for name in ("logs.jsonl", "asked.jsonl", "labelled.csv"))
            logs.write_text("".join(json.dumps({"text": row["text"]}) + "\n" for row in rows))
            copy = shutil.copytree(fit["out"], Path(scratch, "run"))
            haltwise("calibrate", copy, logs, "--to-label", asked)
            numbers = [json.loads(line)["row"] for line in lines(asked)]
            with labelled.open("w", newline="") as file:
                csv.writer(file).writerows([("row", "label"), *((row, rows[row - 1]["label"]) for row in numbers)])
            partly = haltwise("calibrate", copy, logs, "--labels", labelled)
        table[seed] = {
            "share_asked": len(numbers) / len(rows),
            "same_rule": all(partly[key] == fit[key] for key in CHOICE),
            "risk": partly["certificate"]["risk"],
            "risk_with_every_label": fit["certificate"]["risk"],
        }
    return table


CASES = {"logged": logged, "to-label": to_label}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="The folder that docs/speed.md describes.")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--work", type=Path, default=Path("build/speed"))
    options = parser.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)
    for name in options.cases:
        command = f"python benchmarks/from_logs.py --data DIR --cases {name}"
        record(name, command, CASES[name](options.data, options.work))
