"""Time and peak memory of `fit` and `predict` at a usual size and at ten times it.

python benchmarks/scaling.py DATA, where DATA holds SST-2/train.tsv.
"""

import random
import sys
import tempfile
from pathlib import Path

from cases import MINILM_L6, haltwise, record

USUAL = 6000

if __name__ == "__main__":
    header, *rows = Path(sys.argv[1], "SST-2/train.tsv").read_text(encoding="utf-8").splitlines()
    table = {}
    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder)
        for size in (USUAL, 10 * USUAL):
            data = work / f"{size}.tsv"
            data.write_text("\n".join([header, *random.Random(0).sample(rows, size)]), encoding="utf-8")
            reports = {"fit": haltwise("fit", MINILM_L6[0], data, "--runtime", "torch", "--out", work / f"run-{size}")}
            # One model predicts both sizes, since more data certify a faster one.
            reports["predict"] = haltwise("predict", work / f"run-{USUAL}", data, "--out", work / "answers.csv")
            for verb, report in reports.items():
                table[f"{verb}-{size}"] = {name: report[name] for name in ("seconds", "peak_mb")}
    for verb in ("fit", "predict"):
        small = table[f"{verb}-{USUAL}"]
        large = table[f"{verb}-{10 * USUAL}"]
        table[f"{verb}-ratio"] = {name: large[name] / small[name] for name in small}
    record("scaling", "python benchmarks/scaling.py DATA", table)
