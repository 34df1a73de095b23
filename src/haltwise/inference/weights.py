"""Keeping an ONNX model's large weights in a file of their own, so that the runtime maps them into memory.

Left inside the graph, they are copied once for each branch around them, and those copies stay.
"""

import mmap
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

GRAPH = "model.onnx"
#: The ONNX external data of the graph beside it.
WEIGHTS = "model.weights"
#: A file of fewer bytes is opened as it is. Tensors from `LARGE` bytes on are set apart.
SMALL = 2**22
LARGE = 2**16
ALIGNMENT = 64
#: Windows cannot delete a file that is mapped, so there the weights stay inside the graph.
CAN_MAP = os.name == "posix"
EXTERNAL = 1
#: The fields of onnx.proto that lead to weights, since haltwise-serve lacks the package onnx. A parser keeps the rest.
SCHEMA = {
    "Model": [("graph", 7, "optional", "Graph")],
    "Graph": [("node", 1, "repeated", "Node"), ("initializer", 5, "repeated", "Tensor")],
    "Node": [("attribute", 5, "repeated", "Attribute")],
    "Attribute": [("g", 6, "optional", "Graph")],
    "Tensor": [
        ("raw_data", 9, "optional", "bytes"),
        ("external_data", 13, "repeated", "Entry"),
        ("data_location", 14, "optional", "int32"),
    ],
    "Entry": [("key", 1, "optional", "string"), ("value", 2, "optional", "string")],
}


def tensors_in(graph: Any) -> Iterator[Any]:
    """Yield the weights of a graph and of all its branches."""
    yield from graph.initializer
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from tensors_in(attribute.g)


def write_apart(model: Any, folder: Path) -> Path:
    """Move the large weights of `model` into `WEIGHTS` in `folder`, write the rest as `GRAPH`, and return its path."""
    for tensor in tensors_in(model.graph) if CAN_MAP else ():
        if len(data := tensor.raw_data) >= LARGE:
            with (folder / WEIGHTS).open("ab") as weights:
                weights.write(bytes(-weights.tell() % ALIGNMENT))
                for key, value in {"location": WEIGHTS, "offset": weights.tell(), "length": len(data)}.items():
                    tensor.external_data.add(key=key, value=str(value))
                weights.write(data)
            tensor.data_location = EXTERNAL
            tensor.ClearField("raw_data")
    (folder / GRAPH).write_bytes(model.SerializeToString())
    return folder / GRAPH


def copy_graph(graph: Path, folder: Path) -> Path:
    """Copy a graph into `folder`, with any weights that lie beside it, and return the copy's path."""
    if graph.with_name(WEIGHTS).exists():
        shutil.copyfile(graph.with_name(WEIGHTS), folder / WEIGHTS)
    return shutil.copyfile(graph, folder / GRAPH)


@contextmanager
def mappable(model: bytes | Path) -> Iterator[bytes | Path]:
    """Yield a model in the form that opens in the least memory, which may be a temporary copy with its weights apart.

    Where no copy can be written, as in a read-only container, it is yielded with its weights inside.
    """
    with ExitStack() as stack:
        if isinstance(model, Path) and (is_linked := _is_linked(model)) | _is_large(model):
            copy = None
            with suppress(OSError):
                if CAN_MAP:
                    folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="haltwise-")))
                    copy = copy_graph(model, folder) if is_linked else _split(model, folder)
            model = copy or (_joined(model) if is_linked else model)
        yield model


def _is_linked(graph: Path) -> bool:
    """Tell whether a graph's weights are behind a symbolic or a hard link. The runtime refuses both kinds."""
    weights = graph.with_name(WEIGHTS)
    return graph.name == GRAPH and weights.exists() and (weights.is_symlink() or weights.stat().st_nlink > 1)


def _is_large(graph: Path) -> bool:
    return graph.stat().st_size >= SMALL


def _split(graph: Path, folder: Path) -> Path:
    """Write a file into `folder` with its weights apart, unless it has external data already."""
    model = _parsed(graph)
    return graph if any(each.data_location for each in tensors_in(model.graph)) else write_apart(model, folder)


def _joined(graph: Path) -> bytes:
    """Serialise what `write_apart` wrote, with the weights inside again."""
    model = _parsed(graph)
    with graph.with_name(WEIGHTS).open("rb") as weights:
        for tensor in tensors_in(model.graph):
            if place := {each.key: each.value for each in tensor.external_data}:
                weights.seek(int(place["offset"]))
                tensor.raw_data = weights.read(int(place["length"]))
                tensor.ClearField("data_location")
    return bytes(model.SerializeToString())


def _parsed(graph: Path) -> Any:
    with graph.open("rb") as file:
        return _model_type().FromString(memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)))


@cache
def _model_type() -> Any:
    """Make the message class of `SCHEMA`. The import is late, so that a saved folder starts without it."""
    from google.protobuf import descriptor_pb2, message_factory

    file = descriptor_pb2.FileDescriptorProto(name="weights.proto")
    for message, fields in SCHEMA.items():
        own = file.message_type.add(name=message).field
        for name, number, label, kind in fields:
            typed = {"type_name": kind} if kind in SCHEMA else {"type": f"TYPE_{kind.upper()}"}
            own.add(name=name, number=number, label=f"LABEL_{label.upper()}", **typed)
    return message_factory.GetMessages([file])["Model"]
