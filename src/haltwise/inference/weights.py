"""Setting an ONNX model's large weights apart, so that the runtime maps them into memory.

Left inside, they are copied once for each branch around them, and those copies stay. An exported model is one file all
the same, and is opened without the package onnx. So this reads protocol buffers as far as it must.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

#: Tensors of at least this many bytes are set apart, each at a multiple of it.
LARGE = 2**16
WEIGHTS = "weights"
#: From onnx.proto: by the kind of message, the fields that lead to weights, with the kinds that they hold.
NESTED = {"model": {7: "graph"}, "graph": {1: "node", 5: "tensor"}, "node": {5: "attribute"}, "attribute": {6: "graph"}}
RAW_DATA, EXTERNAL_DATA, DATA_LOCATION = 9, 13, 14
EXTERNAL = 1
#: The wire types: two of variable size, and the bytes that the others take.
VARINT, SIZED = 0, 2
FIXED = {1: 8, 5: 4}


def with_weights_apart(model: bytes | NDArray[np.uint8], folder: Path) -> Path:
    """Write the serialised `model` into `folder`, as a graph and its external data, and return the graph's path."""
    with (folder / WEIGHTS).open("wb") as weights:
        graph = _rewritten(np.frombuffer(model, np.uint8).data, "model", weights)
    path = folder / "graph.onnx"
    path.write_bytes(graph)
    return path


def _rewritten(message: memoryview, kind: str, weights: BinaryIO) -> bytes:
    parts: list[bytes | memoryview] = []
    for number, whole, content in _fields(message):
        inner = NESTED.get(kind, {}).get(number)
        if len(content) >= LARGE and inner:
            parts.append(_sized(number, _rewritten(content, inner, weights)))
        elif len(content) >= LARGE and (kind, number) == ("tensor", RAW_DATA):
            parts.append(_set_apart(content, weights))
        elif (kind, number) != ("tensor", DATA_LOCATION):  # It may spell out the default, which would count last.
            parts.append(whole)
    return b"".join(parts)


def _set_apart(data: memoryview, weights: BinaryIO) -> bytes:
    """The fields that stand for `data`, once it is in `weights`."""
    offset = weights.seek(-weights.tell() % LARGE, 1)
    weights.write(data)
    entries = {"location": WEIGHTS, "offset": str(offset), "length": str(len(data))}
    fields = [_sized(EXTERNAL_DATA, _sized(1, key.encode()) + _sized(2, entries[key].encode())) for key in entries]
    return b"".join(fields) + _varint(DATA_LOCATION << 3 | VARINT) + _varint(EXTERNAL)


def _fields(message: memoryview) -> Iterator[tuple[int, memoryview, memoryview]]:
    """Each field's number, all its bytes, and those of its content."""
    start = 0
    while start < len(message):
        tag, at = _read_varint(message, start)
        number, wire_type = divmod(tag, 8)
        if wire_type == SIZED:
            size, at = _read_varint(message, at)
        elif wire_type == VARINT:
            size = _read_varint(message, at)[1] - at
        else:
            size = FIXED.get(wire_type, len(message))
        if not number or at + size > len(message):
            raise ValueError("it is cut short, or no ONNX file")
        yield number, message[start : at + size], message[at : at + size]
        start = at + size


def _read_varint(message: memoryview, start: int) -> tuple[int, int]:
    """Its value, and where it ends."""
    value = 0
    for place, byte in enumerate(message[start : start + 10]):
        value |= (byte & 127) << 7 * place
        if byte < 128:
            return value, start + place + 1
    raise ValueError("it is cut short, or no ONNX file")


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + _varint(value >> 7)


def header(number: int, size: int) -> bytes:
    """Encode what precedes the content of the field with that `number` and `size`."""
    return _varint(number << 3 | SIZED) + _varint(size)


def _sized(number: int, content: bytes) -> bytes:
    return header(number, len(content)) + content
