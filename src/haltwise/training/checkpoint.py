"""A nest of tensors and plain values as one safetensors file, with no pickle."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, contiguous_format

from haltwise.inference.errors import HaltwiseError, first_line
from haltwise.inference.files import replacing

FORMAT = "haltwise-checkpoint-1"


def write_checkpoint(path: Path, state: Mapping[str, Any]) -> None:
    tensors: dict[str, Tensor] = {}
    nest = json.dumps(_encode(state, tensors))
    with replacing(path) as scratch:
        save_file(tensors, scratch, metadata={FORMAT: nest})


def read_checkpoint(path: Path) -> dict[str, Any]:
    try:
        with safe_open(path, framework="pt") as file:
            return dict(_decode(json.loads((file.metadata() or {})[FORMAT]), file))
    except (SafetensorError, OSError, KeyError, ValueError) as error:
        raise HaltwiseError(
            f"Expected a checkpoint of format {FORMAT} in {path}, but could not read one ({first_line(error)}). "
            "Delete the file to start again, or use another folder."
        ) from error


def _encode(node: Any, tensors: dict[str, Tensor]) -> Any:
    """JSON that keeps what optimisers rely on: tuples, and dictionaries with whole numbers for keys."""
    if isinstance(node, Tensor):
        name = str(len(tensors))
        tensors[name] = node.detach().to("cpu", copy=True, memory_format=contiguous_format)
        return {"tensor": name}
    if isinstance(node, Mapping):
        return {"dict": [[key, _encode(value, tensors)] for key, value in node.items()]}
    if isinstance(node, list | tuple):
        return {"list" if isinstance(node, list) else "tuple": [_encode(item, tensors) for item in node]}
    if isinstance(node, np.generic):
        return node.item()
    if node is None or isinstance(node, int | float | str):
        return node
    raise HaltwiseError(
        f"A checkpoint holds tensors, numbers and texts, but the training state has a {type(node).__name__}. "
        "Leave it out of the `state_dict` of your model, optimiser or scheduler."
    )


def _decode(node: Any, file: Any) -> Any:
    match node:
        case {"tensor": name}:
            return file.get_tensor(name).clone()
        case {"dict": pairs}:
            return {key: _decode(value, file) for key, value in pairs}
        case {"list": items}:
            return [_decode(item, file) for item in items]
        case {"tuple": items}:
            return tuple(_decode(item, file) for item in items)
    return node
