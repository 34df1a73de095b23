"""What the benchmarks share: some models' names, running a command, and recording a result."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

from haltwise.papers.experiments.reproduce import commit
from haltwise.runtimes.timing import hardware

#: With the option that gives it a single head, after five layers.
MINILM_L6 = ("sentence-transformers/all-MiniLM-L6-v2", "--blocks", "encoder.layer.4")
SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
DINOV2 = "facebook/dinov2-small"


def haltwise(*arguments, **variables):
    """Run a command in a process of its own. Returns its report, with the `seconds` and `peak_mb` that it took."""
    start = time.monotonic()
    command = [sys.executable, "-m", "haltwise", *map(str, arguments), "--json"]
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) as process:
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


def rounded(result, digits=3):
    return json.loads(json.dumps(result), parse_float=lambda text: round(float(text), digits))


def record(name, command, table, device="cpu"):
    """Write results/`name`.json, with the conditions beside the figures."""
    result = rounded({"command": command, "commit": commit(), "hardware": hardware(device), "table": table})
    Path("results", f"{name}.json").write_text(json.dumps(result, indent=1) + "\n")
    print(json.dumps(result, indent=1))
