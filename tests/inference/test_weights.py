import tempfile

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx import TensorProto, helper, numpy_helper

from haltwise import HaltwiseError
from haltwise.inference.session import SMALL, Session
from haltwise.inference.weights import LARGE, with_weights_apart


def nested(sizes):
    """It sums a table of each size, each in a branch within the last one's."""
    total = helper.make_tensor_value_info("", TensorProto.FLOAT, [])

    def graph(name, nodes, inputs=(), tables=()):
        return helper.make_graph(nodes, name, inputs, [helper.make_value_info(name, total.type)], tables)

    def zero(name):
        return graph(name, [helper.make_node("Constant", [], [name], value_float=0.0)])

    inner = zero("last")
    for depth, size in enumerate(sizes):
        table = numpy_helper.from_array(np.arange(size, dtype=np.float32) % 3, f"table{depth}")
        table.data_location = TensorProto.DEFAULT
        nodes = [
            helper.make_node("If", ["deeper"], [f"rest{depth}"], then_branch=inner, else_branch=zero(f"zero{depth}")),
            helper.make_node("ReduceSum", [table.name], [f"sum{depth}"], keepdims=0),
            helper.make_node("Add", [f"rest{depth}", f"sum{depth}"], [f"total{depth}"]),
        ]
        inner = graph(f"total{depth}", nodes, tables=[table])
    inner.input.append(helper.make_tensor_value_info("deeper", TensorProto.BOOL, []))
    return helper.make_model(inner, ir_version=10, opset_imports=[helper.make_opsetid("", 18)])


@given(st.lists(st.integers(1, LARGE // 2), min_size=1, max_size=4))
def test_onnx_reads_the_same_model_back(tmp_path_factory, sizes):
    model = nested(sizes)
    path = with_weights_apart(model.SerializeToString(), tmp_path_factory.mktemp("apart"))
    assert path.stat().st_size < sum(4 * size for size in sizes if 4 * size < LARGE) + 2000

    def tables(graph):
        branches = [each.g for node in graph.node for each in node.attribute if each.HasField("g")]
        return [numpy_helper.to_array(each).tobytes() for each in graph.initializer], list(map(tables, branches))

    assert tables(onnx.load(path).graph) == tables(model.graph)


@pytest.mark.parametrize("scratch", ["there", "missing"])
def test_a_large_model_answers_and_leaves_nothing_behind_whether_or_not_it_can_write(tmp_path, monkeypatch, scratch):
    (tmp_path / "there").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / scratch))
    onnx.save(nested([SMALL // 4 // 3 * 3, 30_000]), tmp_path / "model.onnx")
    session = Session(tmp_path / "model.onnx")
    (tmp_path / "model.onnx").write_bytes(b"")
    assert session({"deeper": np.array(True)})[0] == SMALL // 4 // 3 * 3 + 30_000
    assert not list((tmp_path / "there").iterdir())


@pytest.mark.parametrize("damage", [lambda data: data[:-1000], lambda data: bytes(len(data)), bytes.swapcase])
def test_a_damaged_large_file_is_refused(damage):
    with pytest.raises(HaltwiseError, match="cannot load the model"):
        Session(damage(nested([SMALL // 2]).SerializeToString()))
