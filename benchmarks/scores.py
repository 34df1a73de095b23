"""Scores on STS-B, with a model's own head and with a new one: python benchmarks/scores.py DATA

DATA holds stsb/, with train.csv, dev.csv and test.csv: two sentences and a score from 0 to 5, and no header.
"""

import sys
from pathlib import Path

from cases import haltwise, once, record

MODELS = {"own-head": "cross-encoder/stsb-distilroberta-base", "new-head": "sentence-transformers/all-MiniLM-L6-v2"}
WORK = Path("build/scores")


def main(data):
    WORK.mkdir(parents=True, exist_ok=True)
    train, dev, test = (data / "stsb" / f"{name}.csv" for name in ("train", "dev", "test"))
    table = {}
    for name, model in MODELS.items():
        command = ["fit", model, train, "--output", "score", "--calibration", dev, "--test", test, "--out", WORK / name]
        command += ["--runtime", "torch"]
        command += ["--student", "none"]
        report = once(WORK / f"{name}.json", lambda command=command: haltwise(*command))
        [timing] = report["timing"]
        table[name] = {
            "model": model,
            **{key: report[key] for key in ("verdict", "exits", "exit_shares", "seconds")},
            **{key: value for key, value in report["quality"].items() if key.endswith(("mae", "pearson", "spearman"))},
            **{key: timing[key] for key in ("speedup", "speedup_low", "speedup_high")},
        }
    record("scores", "python benchmarks/scores.py DATA", table)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
