"""What students add to exits alone: python benchmarks/students.py DATA [CASE ...]

DATA is as for speed.py. Each case is fitted with defaults, and with `--student none`. The two models and their
reference then take turns on the same test samples, in torch.
"""

import json
import random
import sys
from pathlib import Path

import torch
import variants
from cases import CASES, haltwise, once, record, splits
from speed import BATCH_SIZES, answers, milliseconds, quality

import haltwise as hw
from haltwise.data.sources import read_samples
from haltwise.experiments.reproduce import commit

WORK = Path("build/students")
RESULTS = Path("results/students.json")


def fit(name, paths, student):
    case = CASES[name]
    out = WORK / f"{name}-{student}"
    options = [*case.options, "--student", student, "--tolerance", case.tolerance, "--out", out]
    options += ["--calibration", paths["calibration"]] if "calibration" in paths else []
    options += ["--unlabelled", paths["unlabelled"]] if "unlabelled" in paths and student != "none" else []
    return once(out.with_suffix(".json"), lambda: haltwise("fit", case.model, paths["train"], *options))


def relabelled(report, paths):
    """The same model, certified on the calibration data's labels in place of changed answers."""
    out = Path(f"{report['out']}-labels")
    command = ["calibrate", report["out"], paths["calibration"], "--label", "label", "--out", out]
    return once(out.with_suffix(".json"), lambda: haltwise(*command))


@torch.no_grad()
def measure(name, reports, test):
    fits = {way: hw.load(report["out"], device="cpu") for way, report in reports.items()}
    compared = {}
    for way, fitted in fits.items():
        compared[way] = variants.served(fitted.model, fitted.model.runtime, *fitted.model.staged(fitted.rule))
    model = fits["exits"].model
    eager = torch.inference_mode()(variants.Eager(model))
    compared["stages"] = variants.served(model, model.runtime, *model.staged(None))
    compared["eager"] = variants.Variant(model.backbone.feed, lambda inputs: eager(**inputs))
    timed = test.take(random.Random(0).sample(range(len(test)), CASES[name].timed))
    times = {size: milliseconds(compared, timed, size) for size in BATCH_SIZES}

    labels = model.output.targets(test.labels)
    reference = answers(compared["stages"], test)
    rows = {}
    for way, report in reports.items():
        speedups = {f"speedup_{size}": min(ms["stages"], ms["eager"]) / ms[way] for size, ms in times.items()}
        facts = {key: report[key] for key in ("verdict", "exits", "exit_shares", "seconds", "peak_mb")}
        rows[way] = {**facts, **quality(answers(compared[way], test), reference, labels), **speedups}
    return {"commit": commit(), **rows}


def main(data, *names):
    WORK.mkdir(parents=True, exist_ok=True)
    table = json.loads(RESULTS.read_text())["table"] if RESULTS.exists() else {}
    for name in names or ("banking77", "sst2", "flowers-dinov2"):
        paths = splits(CASES[name].data, Path(data), WORK)
        if name == "sst2":
            paths["unlabelled"] = Path(data, "SST-2/train.tsv")
        reports = {"exits": fit(name, paths, "none"), "students": fit(name, paths, "auto")}
        if "--no-labels" in CASES[name].options:
            reports |= {f"{way}, labels": relabelled(report, paths) for way, report in reports.items()}
        table[name] = measure(name, reports, read_samples(paths["test"], labels="required"))
        record("students", "python benchmarks/students.py DATA", table)


if __name__ == "__main__":
    main(*sys.argv[1:])
