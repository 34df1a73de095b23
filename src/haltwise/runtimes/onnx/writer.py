"""Writing an ONNX graph out of single operators and whole converted models."""

import math
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from copy import deepcopy
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import torch
from onnx import GraphProto, ModelProto, ValueInfoProto, compose, helper, numpy_helper

from haltwise.inference.session import Array, Session
from haltwise.inference.weights import SMALL, tensors_in, write_apart

OPSET = 20
CONTRIB = "com.microsoft"
IR_VERSION = 10


def new_model() -> ModelProto:
    opsets = [helper.make_opsetid("", OPSET), helper.make_opsetid(CONTRIB, 1)]
    return ModelProto(ir_version=IR_VERSION, opset_import=opsets, producer_name="haltwise")


def open_session(model: ModelProto | Path, shares_arena: bool = False) -> Session:
    """Open a session with as many threads as torch has."""
    if isinstance(model, Path):
        return Session(model, torch.get_num_threads(), shares_arena)
    if weight_bytes(model) >= SMALL:
        with suppress(OSError), tempfile.TemporaryDirectory(prefix="haltwise-") as folder:
            return open_session(write_apart(deepcopy(model), Path(folder)), shares_arena)
    return Session(model.SerializeToString(), torch.get_num_threads(), shares_arena)


def weight_bytes(model: ModelProto) -> int:
    """Count the bytes of a model's weights from their shapes, since `ByteSize` serialises a copy of them all."""
    tensors = tensors_in(model.graph)
    return int(sum(math.prod(each.dims) * helper.tensor_dtype_to_np_dtype(each.data_type).itemsize for each in tensors))


def write_model(model: ModelProto, path: Path) -> None:
    path.write_bytes(model.SerializeToString())


def int64(value: int) -> Array:
    """Make an axis, index or length (1,) in int64, which ONNX needs and NumPy 1 on Windows would not choose."""
    return np.array([value], np.int64)


class Writer:
    """Appends to `graph` in place, since protocol buffers copy whatever is handed to them, weights included."""

    def __init__(self, graph: GraphProto, name: str, numbers: Iterator[int] | None = None) -> None:
        graph.name = name
        self.graph = graph
        self.numbers = numbers or count()

    def op(self, kind: str, *inputs: str | Array, **attributes: Any) -> str:
        """Add one operator, and return the name of its output. Arrays become constants."""
        name = self._fresh(kind)
        names = [value if isinstance(value, str) else self._constant(value) for value in inputs]
        self.graph.node.append(helper.make_node(kind, names, [name], name, **attributes))
        return name

    def branch(self, condition: str, outputs: int) -> tuple[list[str], "Writer", "Writer"]:
        """Add an If, and return its outputs and its two empty branches."""
        name = self._fresh("If")
        names = [f"{name}.{index}" for index in range(outputs)]
        node = helper.make_node("If", [condition], names, name, then_branch=GraphProto(), else_branch=GraphProto())
        self.graph.node.append(node)
        branches = {each.name: Writer(each.g, self.graph.name, self.numbers) for each in self.graph.node[-1].attribute}
        return names, branches["then_branch"], branches["else_branch"]

    def inline(self, model: ModelProto, inputs: Sequence[str], prefix: str) -> list[str]:
        """Add all of `model`, weights included, under names that begin with `prefix`. Returns its outputs."""
        names = {value.name: name for value, name in zip(model.graph.input, inputs, strict=True)}
        # Left to itself, onnx renames the weights only after the branches that read them.
        names |= {tensor.name: prefix + tensor.name for tensor in model.graph.initializer}
        part = compose.add_prefix_graph(
            model.graph, prefix, rename_inputs=False, rename_value_infos=False, name_map=names
        )
        _tidy(part, prefix)
        self.graph.node.extend(part.node)
        self.graph.initializer.extend(part.initializer)
        # The runtime's fusions need the shapes. Values that are described already keep their description.
        known = {value.name for value in (*self.graph.input, *self.graph.value_info)}
        described = {value.name: value for value in (*part.value_info, *part.input, *part.output)}
        self.graph.value_info.extend(value for name, value in described.items() if name not in known)
        return [value.name for value in part.output]

    def finish(self, values: Sequence[str], outputs: Sequence[ValueInfoProto]) -> None:
        """Give `values` as the graph's `outputs`. Those that have no name get one."""
        for value, output in zip(values, outputs, strict=True):
            name = output.name or self._fresh("result")
            self.graph.output.add(name=name, type=output.type)
            self.graph.node.append(helper.make_node("Identity", [value], [name], self._fresh("Identity")))

    def _constant(self, value: Array) -> str:
        name = self._fresh("constant")
        self.graph.initializer.append(numpy_helper.from_array(value, name))
        return name

    def _fresh(self, kind: str) -> str:
        return f"{self.graph.name}/{kind}_{next(self.numbers)}"


def _tidy(graph: GraphProto, prefix: str) -> None:
    # The runtime shares memory between shapes that are spelled alike, and rows leave between two parts.
    for value in (*graph.input, *graph.output, *graph.value_info):
        for size in value.type.tensor_type.shape.dim:
            if size.dim_param:
                size.dim_param = prefix + size.dim_param
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                _tidy(attribute.g, prefix)
