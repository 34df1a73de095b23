"""What padding and the host add to a model's own time: python benchmarks/waste.py --case NAME RUN TABLE ...

RUN is a folder that was fitted on texts for ONNX Runtime, and TABLE holds texts for it. Opening the model is not timed.
"""

import argparse
import csv
import tempfile
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
import torch
from cases import record

from haltwise.inference.session import FIRST_EXIT
from haltwise.prediction.exported import BATCH, Exported
from haltwise.prediction.tables import PredictOptions
from haltwise.runtimes.timing import benchmark

CPU = torch.device("cpu")
SHORT_WORDS = 12
REPEATS = 9


def seconds(calls):
    """The median time of each of the `calls`, which take turns."""
    times = benchmark({name: lambda _, call=call: call() for name, call in calls.items()}, range(REPEATS), CPU)
    return {name: median(each) for name, each in times.items()}


def mixed_batch(model, texts):
    """One text of the model's greatest length and 31 short ones, padded as one batch, against the two parts apart."""
    long = [" ".join(texts[: model.preprocessor.max_length])]
    short = [" ".join(text.split()[:SHORT_WORDS]) for text in texts[: BATCH - 1]]
    # Every row runs to the last exit, so that the figure does not depend on where the long text leaves.
    steering = {FIRST_EXIT: np.array(len(model.exit_names), np.int64)} if model.can_halt else {}
    calls = {}
    for name, part in {"mixed": long + short, "long": long, "short": short}.items():
        [(_, inputs)] = model.preprocessor.batches(part, BATCH)
        calls[name] = partial(model.session, inputs | steering, by_rows=True)
    times = seconds(calls)
    row = {f"{name}_ms": 1000 * each for name, each in times.items()}
    return row | {"mixed_over_apart": times["mixed"] / (times["long"] + times["short"])}


def file_to_file(model, texts):
    """`haltwise predict` from one CSV file to another, against its graph alone on batches that are ready."""
    batches = [inputs for _, inputs in model.preprocessor.pooled(texts, BATCH)]
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "in.csv")
        with source.open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([text] for text in ["text", *texts])

        def from_file():
            if memory := model.preprocessor.tokenizer.encode.memory:  # It would know every word from the last pass.
                memory.forget()
            model.predict_file(source, PredictOptions(out=Path(folder, "out.csv")))

        times = seconds({"model": lambda: [model.session(each, by_rows=True) for each in batches], "file": from_file})
    row = {f"{name}_rows_per_second": len(texts) / each for name, each in times.items()}
    return row | {"share_of_model_rate": times["model"] / times["file"]}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--case", nargs=3, action="append", required=True, metavar=("NAME", "RUN", "TABLE"))
    options = parser.parse_args()
    table = {}
    for name, run, source in options.case:
        model = Exported.in_folder(Path(run))
        texts = list(model.read(source).items)
        table[name] = {"exits": model.exit_names, "rows": len(texts)}
        table[name] |= mixed_batch(model, texts) | file_to_file(model, texts)
    cases = " ".join(f"--case {name} RUN TABLE" for name in table)
    record("waste", f"python benchmarks/waste.py {cases}", table)


if __name__ == "__main__":
    main()
