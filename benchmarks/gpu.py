"""MiniLM-L12 on Banking77, fitted and timed on a GPU: python benchmarks/gpu.py --data DIR"""

import argparse
import time
from pathlib import Path
from statistics import median

from cases import CASES, DATA_HELP, record, splits

import haltwise as hw

FITTED_FOR = 1024
BATCH_SIZES = (1, 32, 256, 1024)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help=DATA_HELP)
    parser.add_argument("--model", default=CASES["banking77"].model, help="A local copy, on a machine with no network.")
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    paths = splits("banking77", options.data, None)
    table = {}
    for precision in ("no", "bf16"):
        rows = []
        for seed in range(options.seeds):
            start = time.monotonic()
            settings = {"device": "cuda", "precision": precision, "batch_size": FITTED_FOR, "seed": seed}
            fitted = hw.fit(options.model, paths["train"], **settings)
            row = {"fit_seconds": time.monotonic() - start}
            report = hw.evaluate(fitted, paths["test"], batch_size=BATCH_SIZES)
            row |= {f"{name}_accuracy": 100 * report["quality"][name] for name in ("adaptive", "reference")}
            for timing in report["timing"]:
                row |= {f"{key}_{timing['batch_size']}": timing[key] for key in ("speedup", "reference_mean_ms")}
            rows.append(row)
            table[f"precision-{precision}-seed-{seed}"] = {"verdict": report["verdict"], "exits": report["exits"]} | row
        table[f"precision-{precision}-median"] = {column: median(row[column] for row in rows) for column in rows[0]}
        record("gpu", f"python benchmarks/gpu.py --data DIR --seeds {options.seeds}", table, "cuda")


if __name__ == "__main__":
    main()
