import csv

import numpy as np
import pytest

from haltwise.inference.decoding import Result
from haltwise.prediction.tables import PredictOptions, write_answers


def window(texts, predictions):
    rows = len(predictions)
    return {"text": texts}, {"prediction": predictions}, Result(np.zeros((rows, 2)), np.zeros(rows, int), np.ones(rows))


def test_windows_are_written_in_their_order(tmp_path):
    parts = (window([f"text {row}"], [row]) for row in range(200))
    write_answers(parts, 1, PredictOptions(out=tmp_path / "out.csv"), is_main=True)
    rows = list(csv.reader((tmp_path / "out.csv").read_text().splitlines()))
    assert rows == [["text", "prediction", "exit"], *([f"text {row}", str(row), "0"] for row in range(200))]


@pytest.mark.parametrize("place", [0, 2])
def test_a_failure_of_the_writing_thread_is_raised_and_leaves_no_file(place, tmp_path):
    parts = [window(["a", "b"] if at == place else ["a"], [1]) for at in range(3)]
    with pytest.raises(ValueError, match="zip"):
        write_answers(parts, 1, PredictOptions(out=tmp_path / "out.csv"), is_main=True)
    assert not list(tmp_path.iterdir())
