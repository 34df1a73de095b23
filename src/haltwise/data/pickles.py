"""Reading the pickles in which CIFAR and mini-ImageNet are published, without running anything that they name."""

import codecs
import io
import pickle
from typing import Any

import numpy as np

from haltwise.inference.errors import HaltwiseError, first_line


class _Record:
    """Stands in for a NumPy array or type: it only keeps the plain values that would have built one."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments, self.state = arguments, ()

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _Inert(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "numpy" and name in ("_reconstruct", "_frombuffer", "ndarray", "dtype"):
            return _Record
        if (module, name) == ("_codecs", "encode"):  # How Python 3 writes bytes for Python 2.
            return lambda text, _: codecs.latin_1_encode(text)[0]
        raise pickle.UnpicklingError(f"it names {module}.{name}, and code is never run")


def read_plain_pickle(content: bytes, name: object) -> dict[str, Any]:
    """A dictionary of numbers, texts, lists, dictionaries and 8-bit arrays."""
    try:
        return dict(_plain(_Inert(io.BytesIO(content), encoding="bytes").load()))
    except Exception as error:  # A damaged pickle raises almost any kind.
        raise HaltwiseError(f"Expected plain data in {name} ({first_line(error)}). Fetch it again.") from error


def _plain(node: Any) -> Any:
    if isinstance(node, _Record):
        if node.state:
            _, shape, kind, by_column, content = node.state
        else:
            (content, kind, shape), by_column = node.arguments[:3], node.arguments[3] == "F"
        if _plain(kind.arguments[0]) != "u1":
            raise ValueError(f"an array is of type {_plain(kind.arguments[0])}, not of bytes")
        return np.frombuffer(content, np.uint8).reshape(shape, order="F" if by_column else "C")
    if isinstance(node, dict):
        return {_plain(key): _plain(value) for key, value in node.items()}
    if isinstance(node, list | tuple):
        return [_plain(item) for item in node]
    return node.decode("latin-1") if isinstance(node, bytes) else node
