"""Checking numeric inputs and labels, and viewing tensors row by row."""

import math
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch import Tensor

from haltwise.data.samples import Labels, Lazy
from haltwise.inference.errors import HaltwiseError, first_line

VALUES_PER_CHECK = 1 << 22


def each(function: Callable[[Any], Any], inputs: Any) -> Any:
    """Apply `function` to a model's one input, or to each of its positional or keyword inputs."""
    if isinstance(inputs, Mapping):
        return {name: function(value) for name, value in inputs.items()}
    return tuple(map(function, inputs)) if isinstance(inputs, tuple) else function(inputs)


def _parts(inputs: Any) -> list[Tensor]:
    return list(inputs.values() if isinstance(inputs, Mapping) else inputs if isinstance(inputs, tuple) else [inputs])


def is_array(value: Any) -> bool:
    return hasattr(value, "__array__") and hasattr(value, "shape")


def is_number(value: Any) -> bool:
    return isinstance(value, Number) or (is_array(value) and not value.shape)


def is_numeric(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return len(value) > 0 and is_numeric(value[0])
    return isinstance(value, Number) or is_array(value)


def holds_objects(value: Any) -> bool:
    return is_array(value) and not isinstance(value, Tensor) and np.asarray(value).dtype.kind in "OUT"


def as_tensor(values: Any) -> Tensor:
    """`values` as a tensor, sharing their memory where torch can."""
    if isinstance(values, Tensor):
        return values.detach()
    try:
        array = np.asarray(values)
    except ValueError as error:
        raise HaltwiseError(f"Expected rows of one length ({first_line(error)}). Pad them.") from error
    if array.dtype.kind not in "biuf":
        raise HaltwiseError(
            f"Expected numbers, texts or images as inputs, but got {type(values).__name__} holding {array.dtype}. "
            "Pass a numeric tensor or array, a list of texts or images, a Dataset, a DataLoader or a path."
        )
    if array.dtype.kind == "u" and array.itemsize > 1:  # torch can hold these but hardly compute with them
        array = array.astype(np.int64)
    elif not array.dtype.isnative or any(stride < 0 for stride in array.strides):
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")  # rows are only read
        return torch.from_numpy(array)


def as_row(values: Any) -> Tensor:
    tensor = as_tensor(values)
    return (tensor.float() if tensor.dtype == torch.float64 else tensor).contiguous()


def rows_of(inputs: Any) -> Sequence[Any]:
    """A lazy view of the rows of a tensor or array, or of a tuple or mapping of them."""
    tensors = each(as_tensor, inputs)
    parts = _parts(tensors)
    if len({part.shape[:1] for part in parts}) != 1 or parts[0].ndim == 0:
        raise HaltwiseError(
            "Expected inputs with the same number of rows along their first axis, but got shapes "
            f"{each(lambda part: list(part.shape), tensors)}. Give each input one row per sample."
        )
    for part in parts:
        step = max(1, VALUES_PER_CHECK // max(1, part[:1].numel()))
        for start in range(0, len(part), step):
            _check_finite(as_row(part[start : start + step]), start)
    return Lazy(partial(_row, tensors), range(len(parts[0])))


def _row(tensors: Any, index: int) -> Any:
    return each(lambda tensor: as_row(tensor[index]), tensors)


def check_row(row: Any, index: int) -> None:
    for part in _parts(row):
        _check_finite(part[None], index)


def _check_finite(rows: Tensor, start: int) -> None:
    if rows.is_floating_point() and not (finite := rows.isfinite()).all():
        place = (~finite).nonzero()[0].tolist()
        raise HaltwiseError(
            f"Expected finite inputs, but row {start + place[0]} (counting from 0) holds "
            f"{'NaN' if rows[tuple(place)].isnan() else 'inf'}. Mend or remove that row."
        )


def as_labels(values: object, count: int) -> Labels:
    """One label per sample: all names, all ints if every number is whole, or else all floats."""
    listed = values.tolist() if hasattr(values, "tolist") else values
    if isinstance(listed, str | Mapping) or not isinstance(listed, Collection):
        raise HaltwiseError(f"Expected a label for each sample, but got {values!r:.60}. Pass (inputs, labels).")
    if len(listed) != count:
        raise HaltwiseError(f"Expected {count} labels, one for each input, but got {len(listed)}. Check the pairing.")
    labels = [_label(value, row) for row, value in enumerate(listed)]
    names = [label for label in labels if isinstance(label, str)]
    numbers = [label for label in labels if not isinstance(label, str)]
    if names and numbers:
        raise HaltwiseError("Expected labels that are all names or all numbers, but got both. Use one kind.")
    if names:
        return names
    if any(number % 1 for number in numbers):
        return [float(number) for number in numbers]
    if numbers and min(numbers) < 0:
        raise HaltwiseError(
            f"Expected classes numbered from 0, but row {numbers.index(min(numbers))} (counting from 0) has the "
            f"negative label {min(numbers)}. Renumber the classes, and remove unlabelled rows."
        )
    return [int(number) for number in numbers]


def _label(value: object, row: int) -> str | float:
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list | tuple) and len(value) == 1:
        return _label(value[0], row)
    if isinstance(value, str) and value.strip():
        return value.strip()
    if isinstance(value, int | float) and math.isfinite(value):
        return value
    if isinstance(value, list | tuple):
        fix = "For one-hot labels pass labels.argmax(-1); multi-label data are not supported."
    elif value is None or isinstance(value, str) or value != value:
        fix = "Fill in the missing label or remove the row."
    else:
        fix = "Pass class names or finite numbers."
    raise HaltwiseError(f"Expected one label for row {row} (counting from 0), but got {value!r:.60}. {fix}")
