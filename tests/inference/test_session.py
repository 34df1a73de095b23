import subprocess
import sys

import numpy as np
import onnx.parser
import pytest

from haltwise.inference.errors import HaltwiseError
from haltwise.inference.session import Session

DOUBLING = onnx.parser.parse_model("""
    <ir_version: 10, opset_import: ["": 20]>
    doubling (int64[rows] ids) => (int64[rows] twice) { twice = Add(ids, ids) }
""").SerializeToString()


def test_a_file_runs_without_torch_and_onnx(tmp_path):
    (tmp_path / "model.onnx").write_bytes(DOUBLING)
    code = """
import sys, pathlib, numpy, haltwise
from haltwise.inference.session import Session
print(Session(pathlib.Path(sys.argv[1]), threads=1)({"ids": numpy.arange(3)})[0], {"torch", "onnx"} & set(sys.modules))
"""
    printed = subprocess.check_output([sys.executable, "-c", code, tmp_path / "model.onnx"], text=True)
    assert printed.strip() == "[0 2 4] set()"


def test_narrow_integers_are_widened_and_floats_are_refused():
    session = Session(DOUBLING, threads=1)
    assert session({"ids": np.array([2**30], np.int32)})[0].tolist() == [2**31]
    with pytest.raises(HaltwiseError, match=r"takes .*int64.* failed on .*float32"):
        session({"ids": np.array([1.5], np.float32)})


def test_a_damaged_file_is_refused():
    with pytest.raises(HaltwiseError, match="cannot load the model"):
        Session(DOUBLING[:20])
