"""This code against an earlier release on Banking77: python benchmarks/against_release.py RELEASE DATA

RELEASE is a checkout of that release, and DATA holds banking_data/. Each fits, evaluates and exports with its own code.
The two int8 files then run in turn on the test queries.
"""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import torch
from cases import once, record

import haltwise as hw
from haltwise.data.sources import read_samples
from haltwise.runtimes.onnx.runtime import TensorSession
from haltwise.runtimes.timing import benchmark

MODEL = "sentence-transformers/all-MiniLM-L12-v2"
WORK = Path("build/release")


def run(checkout, *arguments):
    start = time.monotonic()
    command = [sys.executable, "-m", "haltwise", *map(str, arguments), "--json"]
    environment = os.environ | {"PYTHONPATH": str(checkout / "src")}
    done = subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True)
    return json.loads(done.stdout) | {"seconds": time.monotonic() - start}


def measure(name, checkout, train, test):
    folder = WORK / name
    file = folder.with_suffix(".onnx")
    commands = {
        "fit": ["fit", MODEL, train, "--out", folder, *(["--student", "none"] if name == "present" else [])],
        "evaluate": ["evaluate", folder, test, "--batch-size", 1, "--batch-size", 32],
        "export": ["export", folder, "--onnx", file, "--int8", "--calibration", train],
    }
    reports = {verb: once(WORK / f"{name}-{verb}.json", lambda a=a: run(checkout, *a)) for verb, a in commands.items()}
    quality = reports["evaluate"]["quality"]
    return {
        "exits": reports["fit"]["exits"],
        "accuracy": 100 * quality["adaptive"],
        "reference_accuracy": 100 * quality["reference"],
        **{f"speedup_{row['batch_size']}": row["speedup"] for row in reports["evaluate"]["timing"]},
        **{f"{verb}_seconds": report["seconds"] for verb, report in reports.items()},
    }


def int8_figures(names, test):
    """Each file's accuracy, and its milliseconds for a batch of 32. Both have the same classes and tokenizer."""
    model = hw.load(WORK / names[0], device="cpu").model
    samples = read_samples(test, labels="required")
    rows, batches = zip(*model.backbone.feed.batches(samples, 32), strict=True)
    truth = model.output.targets(samples.labels)[[row for batch in rows for row in batch]]
    sessions = {name: TensorSession((WORK / name).with_suffix(".onnx")) for name in names}
    times = benchmark(sessions, batches, torch.device("cpu"))
    figures = {}
    for name, session in sessions.items():
        logits = torch.cat([session(batch)[0] for batch in batches])
        milliseconds = 1000 * sum(times[name]) / len(batches)
        figures[name] = {"int8_accuracy": 100 * model.output.quality(logits, truth), "int8_ms_32": milliseconds}
    return figures


def main(release, data):
    WORK.mkdir(parents=True, exist_ok=True)
    train, test = (data / "banking_data" / f"{role}.csv" for role in ("train", "test"))
    checkouts = {"release": release, "present": Path(__file__).parents[1]}
    table = {name: measure(name, checkout, train, test) for name, checkout in checkouts.items()}
    for name, figures in int8_figures(list(table), test).items():
        table[name] |= figures
    record("release", "python benchmarks/against_release.py RELEASE DATA", table)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
