"""What `predict` adds to tokenising and the model, for one short text: python benchmarks/overhead.py RUN

RUN is a saved model for texts. Both ways run in turn, and the figure is the median of their differences.
"""

import sys
import time

import numpy as np
from cases import record

import haltwise as hw

TEXT = "my card is lost"
CALLS = 3000


def milliseconds(call):
    start = time.perf_counter()
    call()
    return 1000 * (time.perf_counter() - start)


def main(folder):
    fitted = hw.load(folder, device="cpu")
    tokenizer = fitted.model.backbone.feed.preprocessor.tokenizer
    tokens = dict(tokenizer([TEXT], return_tensors="pt"))
    runner = fitted.runner()

    def bare():
        # Lists are the tokenizer's cheapest output, so making tensors of them counts against `predict`.
        tokenizer([TEXT], truncation=True)
        runner(tokens)

    def predict():
        fitted.predict([TEXT])

    times = np.array([(milliseconds(bare), milliseconds(predict)) for _ in range(CALLS)])[CALLS // 10 :]
    table = {
        "exit": fitted.exit_names[int(fitted.predict([TEXT]).exit)],
        "tokenising_and_model_ms": np.median(times[:, 0]),
        "predict_ms": np.median(times[:, 1]),
        "added_ms": np.median(times[:, 1] - times[:, 0]),
    }
    record("overhead", "python benchmarks/overhead.py RUN", table)


if __name__ == "__main__":
    main(sys.argv[1])
