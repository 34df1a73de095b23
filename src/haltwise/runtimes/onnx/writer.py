"""Writing an ONNX graph out of single operators and whole converted models."""

import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch
from onnx import (
    GraphProto,
    ModelProto,
    NodeProto,
    StringStringEntryProto,
    TensorProto,
    ValueInfoProto,
    compose,
    helper,
    numpy_helper,
)

from haltwise.inference.session import FOOTER, MAPPED, OUTLINED, Array, Session

OPSET = 20
CONTRIB = "com.microsoft"
IR_VERSION = 10
#: The fields that lead from a model to the weights of its branches.
HOLDING_WEIGHTS = ("graph", "node", "attribute", "g", "initializer")
#: A model of fewer bytes gets no outline. In one that does, tensors from `LARGE` bytes on are mapped from the file.
SMALL = 2**22
LARGE = 2**16
ALIGNMENT = 64
#: ONNX has no field of this number, so its readers skip the outline.
OUTLINE_FIELD = 2000


def new_model() -> ModelProto:
    opsets = [helper.make_opsetid("", OPSET), helper.make_opsetid(CONTRIB, 1)]
    return ModelProto(ir_version=IR_VERSION, opset_import=opsets, producer_name="haltwise")


def open_session(model: ModelProto | Path, shares_arena: bool = False) -> Session:
    """A session with as many threads as torch has."""
    if isinstance(model, Path):
        return Session(model, torch.get_num_threads(), shares_arena)
    if model.ByteSize() >= SMALL:
        with suppress(OSError), tempfile.TemporaryDirectory(prefix="haltwise-") as folder:
            write_model(model, Path(folder, MAPPED))
            return open_session(Path(folder, MAPPED), shares_arena)
    return Session(model.SerializeToString(), torch.get_num_threads(), shares_arena)


def write_model(model: ModelProto, path: Path) -> None:
    """Write `model` as one ordinary ONNX file that, if it is large, ends in the outline that a `Session` opens.

    It is written one tensor at a time, since serialising it whole would take several times its size in memory.
    """
    with path.open("wb") as file:
        outline = _write(model, file)
        if file.tell() >= max(SMALL, 2 * len(outline)):
            file.write(_header(OUTLINE_FIELD, len(outline) + FOOTER.size))
            file.write(outline + FOOTER.pack(file.tell(), len(outline), OUTLINED))


def _write(message: Any, file: BinaryIO) -> bytes:
    """Write a message, and return it with offsets in place of its large weights. Each field is encoded by itself."""
    outline = []
    for field, value in message.ListFields():
        if field.name == "raw_data" and len(value) >= LARGE:
            # Of a field that is repeated the last counts, so the first is free to align the second.
            padding = -(file.tell() + 2 * len(_header(field.number, 0))) % ALIGNMENT
            file.write(_header(field.number, padding) + bytes(padding) + _header(field.number, len(value)))
            place = {"location": MAPPED, "offset": file.tell(), "length": len(value)}
            file.write(value)
            entries = [StringStringEntryProto(key=key, value=str(each)) for key, each in place.items()]
            outline.append(TensorProto(external_data=entries, data_location=TensorProto.EXTERNAL).SerializeToString())
        elif field.name in HOLDING_WEIGHTS:
            for each in [value] if isinstance(value, GraphProto) else value:
                outline.append(_write_within(field.number, each, file))
        elif field.name != "data_location" or value:  # It may spell out the default, which would count last.
            outline.append(type(message)(**{field.name: value}).SerializeToString())
            file.write(outline[-1])
    return b"".join(outline)


def _write_within(number: int, message: Any, file: BinaryIO) -> bytes:
    """Write a message as the field of that `number`, whose size is filled in afterwards. Returns as `_write` does."""
    if isinstance(message, NodeProto) and not any(each.HasField("g") for each in message.attribute):
        encoded: bytes = message.SerializeToString()
        file.write(whole := _header(number, len(encoded)) + encoded)
        return whole
    start = file.tell()
    opening = file.write(_header(number, 0))
    outline = _write(message, file)
    size = file.tell() - start - opening
    file.seek(start)
    file.write(_header(number, size))
    file.seek(0, os.SEEK_END)
    return _header(number, len(outline)) + outline


def _header(number: int, size: int) -> bytes:
    """Encode the tag of a field of variable size, and that `size` in five bytes whatever it is."""
    tag = number << 3 | 2
    return _varint(tag, -(-tag.bit_length() // 7)) + _varint(size, 5)


def _varint(value: int, width: int) -> bytes:
    return bytes(value >> 7 * place & 127 | 128 * (place < width - 1) for place in range(width))


def int64(value: int) -> Array:
    """An axis, index or length (1,). ONNX takes no other type, and NumPy 1 on Windows would choose int32."""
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
