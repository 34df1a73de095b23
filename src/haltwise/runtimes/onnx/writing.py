"""Writing an ONNX graph out of single operators and whole converted models."""

from collections.abc import Iterator, Sequence
from itertools import count
from typing import Any

import numpy as np
import onnx
from onnx import GraphProto, ModelProto, ValueInfoProto, helper, numpy_helper

from haltwise.runtimes.onnx.converting import CONTRIB, OPSET

IR_VERSION = 10


def new_model() -> ModelProto:
    opsets = [helper.make_opsetid("", OPSET), helper.make_opsetid(CONTRIB, 1)]
    return ModelProto(ir_version=IR_VERSION, opset_import=opsets, producer_name="haltwise")


class Writer:
    """Appends to `graph` in place, since protocol buffers copy whatever is handed to them, weights included."""

    def __init__(self, graph: GraphProto, name: str, numbers: Iterator[int] | None = None) -> None:
        self.graph, self.numbers = graph, numbers or count()
        graph.name = self.name = name

    def op(self, kind: str, *inputs: str | np.ndarray[Any, Any], **attributes: Any) -> str:
        """Add one operator, and return the name of its output. Arrays become constants."""
        name = self._fresh(kind)
        names = [value if isinstance(value, str) else self.constant(value) for value in inputs]
        self.graph.node.append(helper.make_node(kind, names, [name], name, **attributes))
        return name

    def constant(self, value: np.ndarray[Any, Any]) -> str:
        name = self._fresh("constant")
        self.graph.initializer.append(numpy_helper.from_array(value, name))
        return name

    def branch(self, condition: str, outputs: int) -> tuple[list[str], "Writer", "Writer"]:
        """Add an If, and return its outputs and its two empty branches."""
        name, empty = self._fresh("If"), GraphProto()
        names = [f"{name}.{index}" for index in range(outputs)]
        self.graph.node.append(helper.make_node("If", [condition], names, name, then_branch=empty, else_branch=empty))
        graphs = {attribute.name: attribute.g for attribute in self.graph.node[-1].attribute}
        then, otherwise = (Writer(graphs[key], self.name, self.numbers) for key in ("then_branch", "else_branch"))
        return names, then, otherwise

    def inline(self, model: ModelProto, inputs: Sequence[str], prefix: str) -> list[str]:
        """Add all of `model`, weights included, under names that begin with `prefix`. Returns its outputs."""
        given = {value.name: name for value, name in zip(model.graph.input, inputs, strict=True)}
        part = GraphProto()
        part.CopyFrom(model.graph)
        _rename(part, given, f"{prefix}/")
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
            self.graph.output.append(output)
            name = self.graph.output[-1].name = output.name or self._fresh("result")
            self.graph.node.append(helper.make_node("Identity", [value], [name], self._fresh("Identity")))

    def _fresh(self, kind: str) -> str:
        return f"{self.name}/{kind}_{next(self.numbers)}"


def _rename(graph: GraphProto, given: dict[str, str], prefix: str) -> None:
    def renamed(name: str) -> str:
        return name and given.get(name, prefix + name)

    for tensor in graph.initializer:
        tensor.name = renamed(tensor.name)
    for value in (*graph.input, *graph.output, *graph.value_info):
        value.name = renamed(value.name)
        # The runtime shares memory between shapes that are spelled alike, and rows leave between two parts.
        for size in value.type.tensor_type.shape.dim:
            if size.dim_param:
                size.dim_param = prefix + size.dim_param
    for node in graph.node:
        node.name = node.name and prefix + node.name
        node.input[:], node.output[:] = map(renamed, node.input), map(renamed, node.output)
        node.ClearField("metadata_props")  # Stack traces, with the paths of the machine that exported.
        for attribute in node.attribute:
            if attribute.type == onnx.AttributeProto.GRAPH:
                _rename(attribute.g, given, prefix)
