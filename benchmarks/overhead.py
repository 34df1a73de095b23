"""What `predict` adds to tokenising and the model, for one short text: python benchmarks/overhead.py RUN

RUN is a folder that was fitted on texts for ONNX Runtime.
Both ways run in turn, and the figure is the median of their differences.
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
    preprocessor = fitted.preprocessor
    tokens = preprocessor.alone(TEXT)
    session = fitted.runner().on_arrays.session

    def bare():
        # Making arrays of the tokens counts against `predict`.
        preprocessor.tokenising([(TEXT,)], preprocessor.max_length)
        session(tokens)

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
