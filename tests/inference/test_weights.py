"""A graph's large weights are mapped into memory, whether they lie beside it or in it."""

import os
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import TensorProto, helper, numpy_helper

from haltwise import HaltwiseError
from haltwise.inference.session import Session
from haltwise.inference.weights import ALIGNMENT, GRAPH, LARGE, SMALL, WEIGHTS, mappable, tensors_in, write_apart
from haltwise.runtimes.onnx.writer import open_session, weight_bytes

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


def is_mapped(folder):
    return any(str(folder) in line and WEIGHTS in line for line in Path("/proc/self/maps").read_text().splitlines())


@pytest.fixture
def scratch(tmp_path_factory, monkeypatch):
    """The temporary folder."""
    monkeypatch.setattr(tempfile, "tempdir", str(folder := tmp_path_factory.mktemp("scratch")))
    return folder


@pytest.fixture
def file(tmp_path):
    """One whole file, as any version of `export` and any other tool writes it."""
    onnx.save(nested(SIZES), tmp_path / "fast.onnx")
    return tmp_path / "fast.onnx"


@settings(derandomize=True, deadline=None, max_examples=20)
@given(st.lists(st.integers(1, LARGE // 2), max_size=3), st.integers(0, 3))
def test_a_file_is_split_into_the_same_model(tmp_path_factory, sizes, place):
    model = nested([*sizes[:place], SIZES[0], *sizes[place:]])
    model.metadata_props.add(key="exits", value="[]")
    onnx.save(model, path := tmp_path_factory.mktemp("written") / GRAPH)
    with mappable(path) as split:
        assert onnx.load(split) == model
        lean = onnx.load(split, load_external_data=False)
    offsets = [int(each.external_data[1].value) for each in tensors_in(lean.graph) if each.external_data]
    assert [each % ALIGNMENT for each in offsets] == [0] * (1 + sum(4 * size >= LARGE for size in sizes))


@pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")
def test_weights_beside_a_graph_are_mapped_where_they_lie_and_others_from_a_copy(file, scratch):
    sessions = [Session(write_apart(nested(SIZES), file.parent))]
    assert (is_mapped(file.parent), is_mapped(scratch)) == (True, False)
    (file.parent / WEIGHTS).unlink()  # As when a new fit is saved into the folder.
    sessions.append(Session(file))
    assert is_mapped(scratch)
    assert [session(DEEPER)[0] for session in sessions] == [sum(SIZES)] * 2


@pytest.mark.parametrize("can_copy", [True, False])
@pytest.mark.parametrize("way", ["symlink", "hardlink", "linked folder", "relative"])
def test_a_graph_with_its_weights_opens_anywhere(way, can_copy, scratch, tmp_path, tmp_path_factory, monkeypatch):
    if not can_copy:
        scratch.rmdir()
    write_apart(nested(SIZES), tmp_path)
    folder = tmp_path_factory.mktemp("other")
    if way == "linked folder":
        (folder := folder / "link").symlink_to(tmp_path)
    elif way == "relative":
        monkeypatch.chdir(tmp_path)
        folder = Path()
    else:
        for name in (GRAPH, WEIGHTS):
            {"symlink": os.symlink, "hardlink": os.link}[way](tmp_path / name, folder / name)
    assert Session(folder / GRAPH)(DEEPER)[0] == sum(SIZES)


@pytest.mark.parametrize("is_missing", [False, True])
def test_a_file_may_be_overwritten_and_nothing_is_left_whether_or_not_it_can_be_copied(file, scratch, is_missing):
    if is_missing:
        scratch.rmdir()
    sessions = [Session(file), open_session(nested(SIZES))]
    file.write_bytes(b"")
    assert [session(DEEPER)[0] for session in sessions] == [sum(SIZES)] * 2
    assert not list(scratch.glob("*"))


def test_a_file_keeps_the_external_data_that_another_tool_gave_it(file):
    sizes = [SIZES[0], 2 * SIZES[0]]
    onnx.save(nested(sizes), file, save_as_external_data=True, size_threshold=6 * SIZES[0])
    assert SMALL < file.stat().st_size < 2 * SMALL
    assert Session(file)(DEEPER)[0] == sum(sizes)


def test_a_model_is_neither_changed_by_opening_it_nor_serialised_to_learn_its_size(monkeypatch):
    model = nested(SIZES)
    monkeypatch.setattr(onnx.ModelProto, "ByteSize", None)
    assert (weight_bytes(model), open_session(model)(DEEPER)[0]) == (4 * sum(SIZES), sum(SIZES))
    assert model == nested(SIZES)


@pytest.mark.parametrize("damage", [lambda data: data[:-1000], lambda data: data[1000:], bytes.swapcase])
def test_a_damaged_large_file_is_refused(file, damage):
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(HaltwiseError, match="cannot load the model"):
        Session(file)
