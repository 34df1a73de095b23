"""One ONNX file that any reader takes, and whose weights haltwise maps into memory."""

import os
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import TensorProto, helper, numpy_helper

from haltwise import HaltwiseError
from haltwise.inference.session import Session, _outline
from haltwise.runtimes.onnx.writer import ALIGNMENT, LARGE, SMALL, open_session, write_model

SIZES = [SMALL // 4 // 3 * 3 + 3, 30_000]
DEEPER = {"deeper": np.array(True)}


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
            # This keeps the runtime from summing the table in advance, and then dropping it.
            helper.make_node("Cast", ["deeper"], [f"one{depth}"], to=TensorProto.FLOAT),
            helper.make_node("Mul", [table.name, f"one{depth}"], [f"same{depth}"]),
            helper.make_node("ReduceSum", [f"same{depth}"], [f"sum{depth}"], keepdims=0),
            helper.make_node("Add", [f"rest{depth}", f"sum{depth}"], [f"total{depth}"]),
        ]
        inner = graph(f"total{depth}", nodes, tables=[table])
    inner.input.append(helper.make_tensor_value_info("deeper", TensorProto.BOOL, []))
    return helper.make_model(inner, ir_version=10, opset_imports=[helper.make_opsetid("", 18)])


def tables(graph):
    branches = [each.g for node in graph.node for each in node.attribute if each.HasField("g")]
    return [*graph.initializer, *(table for branch in branches for table in tables(branch))]


@pytest.fixture
def file(tmp_path):
    write_model(nested(SIZES), tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


@settings(derandomize=True, deadline=None, max_examples=20)
@given(st.lists(st.integers(1, LARGE // 2), max_size=3), st.integers(0, 3))
def test_the_file_and_its_outline_both_hold_the_model(tmp_path_factory, sizes, place):
    model = nested([*sizes[:place], SIZES[0], *sizes[place:]])
    write_model(model, path := tmp_path_factory.mktemp("written") / "model.onnx")
    expected = [table.raw_data for table in tables(model.graph)]
    assert [table.raw_data for table in tables(onnx.load(path).graph)] == expected
    content = path.read_bytes()
    for table, data in zip(tables(onnx.load_from_string(_outline(path)).graph), expected, strict=True):
        if len(data) >= LARGE:
            _, offset, length = (each.value for each in table.external_data)
            assert (content[int(offset) :][: int(length)], int(offset) % ALIGNMENT, table.raw_data) == (data, 0, b"")
        else:
            assert table.raw_data == data


def test_a_stock_session_runs_it_under_any_name_and_from_its_bytes(file):
    for source in (file.read_bytes(), file.rename(file.with_name("other.onnx"))):
        assert onnxruntime.InferenceSession(source).run(None, DEEPER)[0] == sum(SIZES)


@pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")
def test_the_weights_are_mapped_where_they_lie(file, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(file.parent / "missing"))
    session = Session(file)
    assert str(file) in Path("/proc/self/maps").read_text()
    file.unlink()  # As when a new fit is saved into the folder.
    assert session(DEEPER)[0] == sum(SIZES)


@pytest.mark.parametrize("way", ["renamed", "symlink", "hardlink", "linked folder", "relative"])
def test_it_opens_wherever_it_is_put(file, way, tmp_path_factory, monkeypatch):
    path = tmp_path_factory.mktemp("other") / file.name
    if way == "renamed":
        path = file.rename(file.with_name("fast.onnx"))
        file.write_bytes(bytes(path.stat().st_size))
    elif way == "linked folder":
        path.symlink_to(file.parent)
        path /= file.name
    elif way == "relative":
        monkeypatch.chdir(file.parent)
        path = Path(file.name)
    else:
        {"symlink": os.symlink, "hardlink": os.link}[way](file, path)
    assert Session(path)(DEEPER)[0] == sum(SIZES)


@pytest.mark.parametrize("scratch", ["there", "missing"])
def test_a_file_may_be_overwritten_and_nothing_is_left_whether_or_not_it_can_be_copied(file, monkeypatch, scratch):
    (file.parent / "there").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(file.parent / scratch))
    sessions = [Session(file, may_change=True), open_session(nested(SIZES))]
    file.write_bytes(b"")
    assert [session(DEEPER)[0] for session in sessions] == [sum(SIZES)] * 2
    assert not list((file.parent / "there").iterdir())


def test_a_file_that_another_tool_has_changed_runs_as_changed(file):
    model = onnx.load(file)
    tables(model.graph)[0].raw_data = bytes(4 * SIZES[1])
    onnx.save(model, file)
    assert Session(file)(DEEPER)[0] == SIZES[0]


@pytest.mark.parametrize("damage", [lambda data: data[:-1000], lambda data: data[1000:], bytes.swapcase])
def test_a_damaged_large_file_is_refused(file, damage):
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(HaltwiseError, match="cannot load the model"):
        Session(file)
