"""What every reader returns: inputs of one kind, with their labels and the columns to write back."""

import ast
import hashlib
import json
import math
import re
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, SupportsIndex

import numpy as np
from PIL import Image

from haltwise.inference.errors import HaltwiseError
from haltwise.inference.images import Packed

#: One input, or a collection of inputs, in any of the forms in which a user's code may give it.
Data = Any
Kind = Literal["text", "image", "tensor"]
#: All names or all numbers, or a tuple of those for each row; and None for a row that is not labelled.
Labels = Sequence[Any]
#: How many rows must have a label: all; all, unless nothing may be one; at least one; any number; all or none; or they
#: are not read.
Need = Literal["required", "expected", "partial", "any", "optional", "ignored"]
Role = Literal["train", "validation", "test"]

#: The names that people give to the splits of a data set.
ROLES: dict[str, Role] = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}


TAG = re.compile(r"O|[BIMESLU]-\S+")
QUOTED = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\""""


class Tags(tuple[str, ...]):
    """A label that has a tag for each word of a text."""


class Lazy(Sequence[Data]):
    """`fetch(i)` for each of `indices`, worked out when asked for and never kept."""

    def __init__(self, fetch: Callable[[int], Data], indices: Sequence[int]) -> None:
        self.fetch = fetch
        self.indices = indices

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: int | slice) -> Data:
        if isinstance(index, slice):
            return Lazy(self.fetch, self.indices[index])
        return self.fetch(self.indices[index])

    def __iter__(self) -> Iterator[Data]:
        # The inherited loop would take an IndexError inside `fetch` for the end of the data.
        return map(self.fetch, self.indices)


@dataclass(frozen=True)
class Samples:
    """Inputs in their source's order.

    An item is a text, a pair of texts or a `Query`; an image's path or a PIL image; or one row, with no batch axis, as
    a tensor, a tuple of tensors (positional inputs) or a dict of tensors (keyword inputs). Rows may differ in length.
    """

    kind: Kind
    items: Sequence[Data]
    labels: Labels | None = None
    columns: Mapping[str, Sequence[Data]] = field(default_factory=dict)
    #: Kept once they are known, since those of images take reading every file.
    _hashes: list[bytes] = field(default_factory=list, init=False, repr=False, compare=False)

    def __len__(self) -> int:
        return len(self.items)

    def take(self, indices: Iterable[SupportsIndex]) -> "Samples":
        """Select the samples at `indices`, in that order. No input is loaded or copied."""
        chosen = [int(index) for index in indices]

        def pick(values: Sequence[Data]) -> list[Data]:
            return [values[index] for index in chosen]

        labels = None if self.labels is None else pick(self.labels)
        columns = {name: pick(values) for name, values in self.columns.items()}
        taken = Samples(self.kind, Lazy(self.items.__getitem__, chosen), labels, columns)
        if self._hashes:
            taken._hashes.extend(pick(self._hashes))
        return taken

    @property
    def is_labelled(self) -> bool:
        """Whether every sample has a label."""
        return self.labels is not None and None not in self.labels

    def hashes(self) -> list[bytes]:
        """Hash each item's content, so that duplicates are equal."""
        if not self._hashes:
            self._hashes[:] = map(_hash, self.items)
        return list(self._hashes)


def _hash(item: Data) -> bytes:
    if isinstance(item, str):
        content = item.encode(errors="surrogatepass")
    elif isinstance(item, Path | Packed):
        content = item.content if isinstance(item, Packed) else item.read_bytes()
    elif isinstance(item, Image.Image):
        content = f"{item.mode}{item.size}{item.getpalette()}".encode() + item.tobytes()
    elif isinstance(item, np.ndarray):
        content = f"{item.dtype}{item.shape}".encode() + item.tobytes()
    elif item is None or isinstance(item, float):
        content = repr(item).encode()
    elif hasattr(item, "detach"):
        import torch  # Texts and images are read without it.

        # Bytes, as NumPy has no bfloat16; a fresh tensor, as viewing bytes needs a stride of 1.
        raw = torch.empty(item.numel(), dtype=item.dtype).copy_(item.detach().flatten()).view(torch.uint8)
        content = f"{item.dtype}{item.shape}".encode() + raw.numpy().tobytes()
    else:
        content = b"".join(map(_hash, sorted(item.items()) if isinstance(item, Mapping) else item))
    return hashlib.blake2b(content, digest_size=16).digest()


def as_labels(values: object, count: int, partial: bool = False) -> Labels:
    """Give one label for each sample: all names, all ints if every number is whole, all floats, or all tuples.

    If they may be `partial`, a missing one is None.
    """
    listed = values.tolist() if hasattr(values, "tolist") else values
    if isinstance(listed, str | Mapping) or not isinstance(listed, Collection):
        raise HaltwiseError(f"Expected a label for each sample, but got {values!r:.60}. Pass (inputs, labels).")
    if len(listed) != count:
        raise HaltwiseError(f"Expected {count} labels, one for each input, but got {len(listed)}. Check the pairing.")
    if partial and any(map(is_missing, listed)):
        present = [value for value in listed if not is_missing(value)]
        checked = iter(as_labels(present, len(present)))
        return [None if is_missing(value) else next(checked) for value in listed]
    listed = [value.tolist() if hasattr(value, "tolist") else value for value in listed]
    if any(isinstance(value, list | tuple | set) and len(value) != 1 for value in listed):
        return _several(listed)
    labels = [_label(value, row) for row, value in enumerate(listed)]
    names = [label for label in labels if isinstance(label, str)]
    numbers = [label for label in labels if not isinstance(label, str)]
    if names and numbers:
        raise HaltwiseError("Expected labels that are all names or all numbers, but got both. Use one kind.")
    if names:
        return names
    if any(number % 1 for number in numbers):
        return [float(number) for number in numbers]
    return [int(number) for number in numbers]


def _several(listed: Sequence[Data]) -> Labels:
    labels: list[object] = []
    for row, value in enumerate(listed):
        parts = sorted(value, key=str) if isinstance(value, set) else value
        labels.append(
            tuple(_label(part, row) for part in parts) if isinstance(parts, list | tuple) else _label(parts, row)
        )
    return as_tags(labels) or labels


def as_tags(labels: Labels) -> Labels | None:
    """Give `labels` as `Tags` if they list or join nothing but tags, and some row has several."""
    rows = {label: Tags(map(str, parts_of(label, None))) for label in set(labels) - {None}}
    tags = {tag for row in rows.values() for tag in row}
    are_tags = "O" in tags and all(map(TAG.fullmatch, tags)) and max(map(len, rows.values())) > 1
    return [rows.get(label) for label in labels] if are_tags else None


def parts_of(label: Data, separators: str | None = ",;|") -> Sequence[Data]:
    """Split a label into what it lists or joins. Spaces part numbers and, with no `separators`, anything."""
    if not isinstance(label, str):
        return label if isinstance(label, tuple) else [label]
    if (listed := as_list(label)) is not None:
        return listed
    text = label.strip().removeprefix("[").removesuffix("]")
    by_spaces = separators is None or re.fullmatch(r"[\d.\s]+", text)
    parts = re.split(r"[\s,]+" if by_spaces else f"[{separators}]", text)
    return [name for part in parts if (name := part.strip("'\" "))]


def as_list(cell: Data) -> list[Data] | None:
    """Read a cell's list, also if JSON, Python or NumPy wrote it as a text. Give None if it holds none."""
    if isinstance(cell, str) and re.match(r"""\[\s*(["'{\d-]|]$)""", cell):
        # NumPy writes no commas, and Python would join neighbouring texts into one.
        cell = re.sub(rf"""({QUOTED}|[\d.]+)(\s+(?=["'\d-]))?""", lambda item: item[1] + ", " * bool(item[2]), cell)
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, TypeError, SyntaxError, RecursionError), warnings.catch_warnings(action="ignore"):
                cell = parse(cell) if isinstance(cell, str) else cell
    return list(cell) if isinstance(cell, list | tuple | np.ndarray) else None


def check_commas(numbers: Iterable[object], name: str) -> None:
    """Refuse numbers whose commas could all mark thousands. Otherwise a comma is a decimal one."""
    commas = [each for each in numbers if isinstance(each, str) and "," in each]
    if commas and all(re.search(r"^\D*[1-9]\d{0,2},\d{3}(?!\d)", each) for each in commas):
        raise HaltwiseError(f"The comma in the {name} {commas[0]} may mark thousands or decimals. Write plain numbers.")


def is_missing(value: object) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return value is None or (isinstance(value, float) and math.isnan(value))


def _label(value: object, row: int) -> str | float:
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list | tuple | set) and len(value) == 1:
        return _label(next(iter(value)), row)
    if isinstance(value, str) and value.strip():
        return value.strip()
    if isinstance(value, int | float) and math.isfinite(value):
        return value
    if value is None or isinstance(value, str) or value != value:
        fix = "Fill in the missing label or remove the row."
    else:
        fix = "Pass class names or finite numbers."
    raise HaltwiseError(f"Expected one label for row {row} (counting from 0), but got {value!r:.60}. {fix}")
