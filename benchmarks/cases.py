"""The benchmark's models and data, and one `haltwise fit` of each, with exits alone."""

import json
import os
import random
import shutil
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from haltwise.experiments.reproduce import commit
from haltwise.runtimes.timing import hardware

DATA_HELP = "A folder that holds banking_data/, SST-2/ and flower_photos/: see docs/speed.md."


@dataclass(frozen=True)
class Case:
    model: str
    data: str
    tolerance: float
    options: tuple[str, ...]
    #: The cheaper model that a user might take instead, and the options of the `fit` that gives it a head.
    smaller: tuple[str, ...]
    #: How many test samples are timed. Quality is measured on all of them.
    timed: int


MINILM_L6 = ("sentence-transformers/all-MiniLM-L6-v2", "--blocks", "encoder.layer.4")
SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
DINOV2 = "facebook/dinov2-small"
RESNET = "microsoft/resnet-50"
CASES = {
    "banking77": Case("sentence-transformers/all-MiniLM-L12-v2", "banking77", 0.01, (), MINILM_L6, timed=1024),
    "sst2": Case(SST2, "sst2", 0.02, ("--no-labels",), MINILM_L6, timed=256),
    # For photos, the usual way to a cheaper model is fewer pixels.
    "flowers-dinov2": Case(
        DINOV2,
        "flowers",
        0.02,
        ("--image-size", "112"),
        (DINOV2, "--image-size", "84", "--blocks", "encoder.layer.10"),
        timed=160,
    ),
    "flowers-resnet50": Case(
        RESNET,
        "flowers",
        0.02,
        ("--image-size", "160"),
        (RESNET, "--image-size", "128", "--blocks", "resnet.encoder.stages.3.layers.2"),
        timed=96,
    ),
}


def splits(name, data, work):
    """Paths by role: `train`, `test` and perhaps `calibration`. Every split is the same for every seed."""
    if name == "banking77":
        return {role: data / "banking_data" / f"{role}.csv" for role in ("train", "test")}
    if name == "sst2":
        # Most rows of train.tsv are fragments of a few words, while the model is to serve whole sentences.
        header, *rows = (data / "SST-2/train.tsv").read_text(encoding="utf-8").splitlines()
        chosen = random.Random(0).sample([row for row in rows if len(row.split()) > 10], 5000)
        (work / "sst2.tsv").write_text("\n".join([header, *chosen]), encoding="utf-8")
        return {
            "train": work / "sst2.tsv",
            "calibration": data / "SST-2/dev.tsv",
            "test": data / "SST-2/test_labeled.tsv",
        }
    for folder in sorted(path for path in (data / "flower_photos").iterdir() if path.is_dir()):
        photos = sorted(folder.glob("*.jpg"))
        random.Random(0).shuffle(photos)
        for role, part in (("test", photos[:100]), ("train", photos[100:])):
            (work / "flowers" / role / folder.name).mkdir(parents=True, exist_ok=True)
            for photo in part:
                shutil.copy(photo, work / "flowers" / role / folder.name)
    return {role: work / "flowers" / role for role in ("train", "test")}


def haltwise(*arguments):
    """Run a command in a process of its own. Returns its report, with the `seconds` and `peak_mb` that it took."""
    start = time.monotonic()
    command = [sys.executable, "-m", "haltwise", *map(str, arguments), "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        report = json.loads(process.stdout.read())
        _, _, usage = os.wait4(process.pid, 0)
    if "error" in report:
        raise SystemExit(report["error"])
    return report | {"seconds": time.monotonic() - start, "peak_mb": usage.ru_maxrss / 1024}


def once(path: Path, compute):
    """What `compute()` gives, kept in the JSON file `path` so that an interrupted benchmark resumes."""
    if not path.exists():
        path.write_text(json.dumps(compute(), indent=2))
    return json.loads(path.read_text())


def fit(case, paths, seed, out, smaller=False):
    model, *options = case.smaller if smaller else (case.model, *case.options)
    options += ["--student", "none", "--tolerance", case.tolerance, "--seed", seed, "--out", out]
    options += ["--calibration", paths["calibration"]] if "calibration" in paths else []
    return once(out.with_suffix(".json"), lambda: haltwise("fit", model, paths["train"], *options))


def rounded(result, digits=3):
    return json.loads(json.dumps(result), parse_float=lambda text: round(float(text), digits))


def record(name, command, table, device="cpu"):
    """Write results/`name`.json, with the conditions beside the figures."""
    result = rounded({"command": command, "commit": commit(), "hardware": hardware(device), "table": table})
    Path("results", f"{name}.json").write_text(json.dumps(result, indent=1) + "\n")
    print(json.dumps(result, indent=1))
