"""Time and peak memory of `haltwise predict` on 30,000 and 300,000 rows: python benchmarks/bulk.py DIR TABLE"""

import argparse
import csv
import random
import tempfile
from pathlib import Path

from cases import haltwise, record

from haltwise.data.sources import read_samples


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="A saved text model.")
    parser.add_argument("table", type=Path, help="Texts, which are drawn with replacement.")
    options = parser.parse_args()
    texts = read_samples(options.table, labels="ignored").items
    table = {}
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "in.csv")
        out = Path(folder, "out.csv")
        for rows in (1, 30_000, 300_000):  # One row shows the time that starting takes.
            with source.open("w", newline="", encoding="utf-8") as file:
                csv.writer(file).writerows([text] for text in ["text", *random.Random(0).choices(texts, k=rows)])
            report = haltwise("predict", options.model, source, "--out", out)
            table[report["samples"]] = {"seconds": report["seconds"], "peak_mb": report["peak_mb"]}
    record("bulk", "python benchmarks/bulk.py DIR test.csv", table)


if __name__ == "__main__":
    main()
