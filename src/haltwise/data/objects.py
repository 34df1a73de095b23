"""Samples from Python objects: tensors, lists, Datasets and DataLoaders."""

from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass, replace
from functools import partial
from math import prod
from numbers import Number
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from torch.utils.data import DataLoader, IterableDataset

from haltwise.data.batches import loader_rows, unbatch
from haltwise.data.columns import choose_columns, guess_label
from haltwise.data.images import check_images
from haltwise.data.samples import Kind, Lazy, Need, Samples
from haltwise.data.tables import Table
from haltwise.data.tensors import (
    as_labels,
    as_row,
    as_tensor,
    check_row,
    each,
    holds_objects,
    is_array,
    is_number,
    is_numeric,
    rows_of,
)
from haltwise.data.texts import text_windows
from haltwise.inference.errors import HaltwiseError, suggest
from haltwise.inference.progress import log, track

LABEL_KEYS = ("labels", "label")


@dataclass
class ObjectReader:
    """Reads one source. `text` and `label` name keys, where samples are mappings."""

    need: Need
    text: Sequence[str] = ()
    label: str | None = None

    def read(self, source: Any) -> Samples:
        if isinstance(source, tuple) and source and not all(isinstance(part, str) for part in source):
            # Where labels are not asked for, a last part that could not be any is an input, such as a mask.
            is_input = self.need == "ignored" and is_array(last := source[-1]) and prod(last.shape[1:]) > 1
            inputs, labels = (source, None) if is_input and len(source) > 1 else _split(source)
            reader = self if labels is None else replace(self, need="ignored")
            return self._labelled(reader._inputs(inputs), labels)
        if is_array(source) and len(source.shape) == 1 and not holds_objects(source):
            source = as_tensor(source)[None] if len(source) else []  # a single vector is one sample
        return self._inputs(source)

    def _labelled(self, samples: Samples, labels: Any) -> Samples:
        if labels is None or self.need == "ignored":
            return samples
        return replace(samples, labels=as_labels(labels, len(samples)))

    def _inputs(self, source: Any) -> Samples:
        if isinstance(source, Samples):
            return source
        if isinstance(source, Mapping):
            inputs, labels = self._split_mapping(source)
            if all(is_array(value) and not holds_objects(value) for value in inputs.values()):
                return self._labelled(Samples("tensor", rows_of(inputs)), labels)
            return self._records(unbatch(source))
        if is_array(source) and hasattr(source, "columns"):
            return self._frame(source)
        if holds_objects(source):
            source = np.asarray(source).tolist()
        if is_array(source) or (isinstance(source, tuple) and all(map(is_array, source))):
            return Samples("tensor", rows_of(source))
        if isinstance(source, list | tuple):
            return self._list(source)
        if isinstance(source, DataLoader):
            return self._records(loader_rows(source))
        if not isinstance(source, IterableDataset) and hasattr(source, "__getitem__") and isinstance(source, Sized):
            return self._records(source)
        if isinstance(source, Iterable):
            return self._list(list(source), labelled=isinstance(source, IterableDataset))
        raise HaltwiseError(
            "Expected a path, a Dataset with a length, a DataLoader, (inputs, labels) or inputs alone as data, "
            f"but got {type(source).__name__}. Pass one of those."
        )

    def _frame(self, frame: Any) -> Samples:
        """A data frame with text is read like a file's table. In one without, a row of numbers is a sample."""
        columns = {str(name): np.asarray(frame[name]) for name in getattr(frame, "column_names", frame.columns)}
        features, labels = self._split_mapping(columns, guess=True)
        if features and not self.text and not any(map(holds_objects, features.values())):
            return self._labelled(Samples("tensor", rows_of(np.stack(list(features.values()), 1))), labels)
        rows = unbatch({name: values.tolist() for name, values in columns.items()})
        table = Table(Path("the data"), list(columns), lambda: enumerate(rows), "row")
        return next(text_windows(table, None, self.need, self.text, self.label))

    def _list(self, values: Sequence[Any], *, labelled: bool = False) -> Samples:
        """A list holds inputs, unless they are mappings or end in a class number."""
        first = values[0] if values else None
        ends_in_label = _has_parts(first) and is_number(values[0][-1])
        if labelled or isinstance(first, Mapping) or ends_in_label:
            return self._records(values)
        return _checked([_item(value) for value in values])

    def _records(self, records: Any) -> Samples:
        """One pass checks the inputs and gathers the labels. The inputs themselves are fetched again when needed."""
        labels = []

        def items() -> Iterator[Any]:
            for index in track(range(len(records)), "Checking samples"):
                item, label = self._record(records[index])
                labels.append(label.tolist() if hasattr(label, "tolist") else label)
                yield item

        samples = _checked(Lazy(partial(self._input_at, records), range(len(records))), items())
        return self._labelled(samples, None if all(label is None for label in labels) else labels)

    def _input_at(self, records: Any, index: int) -> Any:
        return self._record(records[index])[0]

    def _record(self, record: Any) -> tuple[Any, Any]:
        label = None
        if _has_parts(record):
            record, label = _split(record)
        if isinstance(record, Mapping):
            has_text = any(isinstance(value, str) for value in record.values())
            fields, own = self._split_mapping(record, guess=has_text and label is None and self.need != "ignored")
            record, label = self._from_fields(fields), label if own is None else own
        return _item(record), label

    def _split_mapping(self, fields: Mapping[str, Any], guess: bool = False) -> tuple[dict[str, Any], Any]:
        """With `guess`, the label may have any name that is usual in a table. Tensors of such names may be inputs."""
        if self.label is not None and self.label not in fields and self.need != "ignored":
            raise HaltwiseError(
                f"Expected a key {self.label!r} in the data, but its keys are {', '.join(map(repr, fields))}."
                + suggest(self.label, fields)
            )
        key = next((key for key in (self.label, *LABEL_KEYS) if key in fields), None)
        if key is None and guess:
            key = guess_label({name: () for name in map(str, fields) if name not in self.text}, "optional", "the data")
            if key and self.need != "ignored":
                log.info("Reading labels from %r.", key)
                self.label = key
        return {name: fields[name] for name in fields if name != key}, None if key is None else fields[key]

    def _from_fields(self, fields: dict[str, Any]) -> Any:
        """A mapping's tensors if it has any, or else its image, or else its text."""
        numeric = {name: value for name, value in fields.items() if is_numeric(value)}
        if not self.text and (len(numeric) == len(fields) or not all(map(is_number, numeric.values()))):
            return numeric
        images = [value for value in fields.values() if isinstance(value, Path | Image.Image)]
        if not self.text and len(images) == 1:
            return images[0]
        if not self.text or any(name not in fields for name in self.text):
            head = {name: [value] for name, value in fields.items()}
            self.text, _ = choose_columns(head, "the data", "ignored", self.text, None)
        return _split([*(fields[name] for name in self.text), None])[0]


def _has_parts(record: Any) -> bool:
    """Whether a sample is a sequence of inputs and a label, rather than one vector of numbers."""
    return isinstance(record, tuple | list) and len(record) > 0 and not isinstance(record[0], Number)


def _split(parts: Sequence[Any]) -> tuple[Any, Any]:
    """The inputs and the label in (x,), (x, y) or (x1, x2, y)."""
    if len(parts) == 1:
        return parts[0], None
    return parts[0] if len(parts) == 2 else tuple(parts[:-1]), parts[-1]


def _item(value: Any) -> Any:
    if isinstance(value, str | Path | Image.Image):
        return value
    if isinstance(value, tuple | list) and value:
        if all(isinstance(part, str) for part in value) and len(value) <= 2:
            return tuple(value) if len(value) == 2 else value[0]
        if all(map(is_array, value)):
            return tuple(map(as_row, value))
    return each(as_row, value) if isinstance(value, Mapping) else as_row(value)


def _checked(items: Sequence[Any], one_pass: Iterable[Any] | None = None) -> Samples:
    kind: Kind = "tensor"
    form, files = "", []
    for index, item in enumerate(items if one_pass is None else one_pass):
        if index == 0:
            kind, form = _describe(item)
        elif (other := _describe(item)[1]) != form:
            raise HaltwiseError(f"Expected {form} in every row, but row {index} holds {other}. Pass one kind of input.")
        if kind == "tensor":
            check_row(item, index)
        elif isinstance(item, Path):
            check_images([item])
        if kind == "image":
            files.append(str(item if isinstance(item, Path) else getattr(item, "filename", "")))
    return Samples(kind, items, None, {"file": files} if files else {})


def _describe(item: Any) -> tuple[Kind, str]:
    if isinstance(item, str):
        return "text", "a text"
    if isinstance(item, Path | Image.Image):
        return "image", "an image"
    if isinstance(item, tuple):
        return ("text", "a pair of texts") if isinstance(item[0], str) else ("tensor", f"{len(item)} tensors")
    return "tensor", f"the keys {sorted(item)}" if isinstance(item, Mapping) else "a tensor"
