"""Samples from Python objects: tensors, lists, Datasets and DataLoaders."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from math import prod
from numbers import Number
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from haltwise.data.arrays import check_finite
from haltwise.data.columns import by_number, choose_columns, usual_label
from haltwise.data.images import check_images
from haltwise.data.samples import Data, Kind, Lazy, Need, Samples, as_labels
from haltwise.data.tables import Table
from haltwise.inference.errors import HaltwiseError, first_line, suggest
from haltwise.inference.progress import log, track

LABEL_KEYS = ("labels", "label")
VALUES_PER_CHECK = 1 << 22


@dataclass
class ObjectReader:
    """Reads one source. `text` and `label` name keys, where samples are mappings. `read_table` reads a data frame."""

    need: Need
    read_table: Callable[[Table], Samples]
    text: Sequence[str] = ()
    label: str | None = None

    def read(self, source: Data) -> Samples:
        if isinstance(source, tuple) and source and not all(isinstance(part, str) for part in source):
            # Where labels are not asked for, a last part that could not be any is an input, such as a mask.
            is_input = self.need == "ignored" and _is_array(source[-1]) and prod(source[-1].shape[1:]) > 1
            inputs, labels = (source, None) if is_input and len(source) > 1 else _split(source)
            reader = self if labels is None else replace(self, need="ignored")
            return self._labelled(reader._inputs(inputs), labels)
        if _is_array(source) and len(source.shape) == 1 and not _holds_objects(source):
            source = _as_tensor(source)[None] if len(source) else []  # a single vector is one sample
        return self._inputs(source)

    def _labelled(self, samples: Samples, labels: Data) -> Samples:
        if labels is None or self.need == "ignored":
            return samples
        return replace(samples, labels=as_labels(labels, len(samples), self.need in ("partial", "any")))

    def _inputs(self, source: Data) -> Samples:
        if isinstance(source, Samples):
            return source
        if isinstance(source, Mapping):
            inputs, labels = self._split_mapping(source)
            if all(_is_array(value) and not _holds_objects(value) for value in inputs.values()):
                return self._labelled(Samples("tensor", _rows_of(inputs)), labels)
            return self._records(_unbatch(source))
        if _is_array(source) and hasattr(source, "columns"):
            return self._frame(source)
        if _holds_objects(source):
            source = np.asarray(source).tolist()
        if _is_array(source) or (isinstance(source, tuple) and all(map(_is_array, source))):
            return Samples("tensor", _rows_of(source))
        if isinstance(source, list | tuple):
            return self._list(source)
        if isinstance(source, DataLoader):
            return self._records(_loader_rows(source))
        if not isinstance(source, IterableDataset) and hasattr(source, "__getitem__") and isinstance(source, Sized):
            return self._records(source)
        if isinstance(source, Iterable):
            return self._list(list(source), labelled=isinstance(source, IterableDataset))
        raise HaltwiseError(
            "Expected a path, a Dataset with a length, a DataLoader, (inputs, labels) or inputs alone as data, "
            f"but got {type(source).__name__}. Pass one of those."
        )

    def _frame(self, frame: Data) -> Samples:
        """Read a data frame with text like a file's table, and one without as a row of numbers for each sample."""
        columns = {str(name): np.asarray(frame[name]) for name in getattr(frame, "column_names", frame.columns)}
        # Among numbers, a column such as "rating" is more likely a feature than the label.
        scores = self.need in ("required", "expected", "partial")
        features, labels = self._split_mapping(columns, guess=True, scores=scores)
        if features and not self.text and not any(map(_holds_objects, features.values())):
            return self._labelled(Samples("tensor", _rows_of(np.stack(list(features.values()), 1))), labels)
        rows = _unbatch({name: values.tolist() for name, values in columns.items()})
        table = Table(Path("the data"), list(columns), lambda: enumerate(rows), "row")
        return self.read_table(table)

    def _list(self, values: Sequence[Data], *, labelled: bool = False) -> Samples:
        """Read a list as inputs alone, unless its items are mappings or end in a class number."""
        first = values[0] if values else None
        ends_in_label = _has_parts(first) and _is_number(values[0][-1])
        if labelled or isinstance(first, Mapping) or ends_in_label:
            return self._records(values)
        return _checked([_item(value) for value in values])

    def _records(self, records: Data) -> Samples:
        """Check the inputs and gather the labels in one pass. The inputs are fetched again when they are needed."""
        labels = []

        def items() -> Iterator[Data]:
            for index in track(range(len(records)), "Checking samples"):
                item, label = self._record(records[index])
                labels.append(label.tolist() if hasattr(label, "tolist") else label)
                yield item

        samples = _checked(Lazy(partial(self._input_at, records), range(len(records))), items())
        return self._labelled(samples, None if all(label is None for label in labels) else labels)

    def _input_at(self, records: Data, index: int) -> Data:
        return self._record(records[index])[0]

    def _record(self, record: Data) -> tuple[Data, Data]:
        label = None
        if _has_parts(record):
            record, label = _split(record)
        if isinstance(record, Mapping):
            has_text = any(isinstance(value, str) for value in record.values())
            fields, own = self._split_mapping(record, guess=has_text and label is None and self.need != "ignored")
            record = self._from_fields(fields)
            label = label if own is None else own
        return _item(record), label

    def _split_mapping(
        self, fields: Mapping[str, Data], guess: bool = False, scores: bool = True
    ) -> tuple[dict[str, Data], Data]:
        """Separate a mapping's inputs from its label. With `guess`, that may have any name that is usual in a table."""
        self.text = [by_number(name, list(fields)) for name in self.text]
        self.label = self.label and by_number(self.label, list(fields))
        if self.label is not None and self.label not in fields and self.need != "ignored":
            raise HaltwiseError(
                f"Expected a key {self.label!r} in the data, but its keys are {', '.join(map(repr, fields))}."
                + suggest(self.label, fields)
            )
        key = next((key for key in (self.label, *LABEL_KEYS) if key in fields), None)
        if key is None and guess:
            key = usual_label([str(name) for name in fields if name not in self.text], "the data", scores=scores)
            if key and self.need != "ignored":
                log.info("Reading labels from %r.", key)
                self.label = key
        return {name: fields[name] for name in fields if name != key}, None if key is None else fields[key]

    def _from_fields(self, fields: dict[str, Data]) -> Data:
        """Pick a mapping's tensors if it has any, or else its image, or else its text."""
        numeric = {name: value for name, value in fields.items() if _is_numeric(value)}
        if not self.text and (len(numeric) == len(fields) or not all(map(_is_number, numeric.values()))):
            return numeric
        images = [value for value in fields.values() if isinstance(value, Path | Image.Image)]
        if not self.text and len(images) == 1:
            return images[0]
        if not self.text or any(name not in fields for name in self.text):
            head = {name: [value] for name, value in fields.items()}
            self.text, _ = choose_columns(head, "the data", "ignored", self.text, None)
        texts = tuple(fields[name] for name in self.text)
        return texts[0] if len(texts) == 1 else texts


def _has_parts(record: Data) -> bool:
    """Tell whether a sample is a sequence of inputs and a label, rather than one vector of numbers."""
    return isinstance(record, tuple | list) and len(record) > 0 and not isinstance(record[0], Number)


def _split(parts: Sequence[Data]) -> tuple[Data, Data]:
    """Separate the inputs and the label in (x,), (x, y) or (x1, x2, y)."""
    if len(parts) == 1:
        return parts[0], None
    return parts[0] if len(parts) == 2 else tuple(parts[:-1]), parts[-1]


def _item(value: Data) -> Data:
    if isinstance(value, str | Path | Image.Image):
        return value
    if isinstance(value, tuple | list) and value:
        if all(isinstance(part, str) for part in value) and len(value) <= 2:
            return tuple(value) if len(value) == 2 else value[0]
        if all(map(_is_array, value)):
            return tuple(map(_as_row, value))
    return _each(_as_row, value) if isinstance(value, Mapping) else _as_row(value)


def _checked(items: Sequence[Data], one_pass: Iterable[Data] | None = None) -> Samples:
    kind: Kind = "tensor"
    form = ""
    files = []
    for index, item in enumerate(items if one_pass is None else one_pass):
        if index == 0:
            kind, form = _describe(item)
        elif (other := _describe(item)[1]) != form:
            raise HaltwiseError(f"Expected {form} in every row, but row {index} holds {other}. Pass one kind of input.")
        if kind == "tensor":
            _check_row(item, index)
        elif isinstance(item, Path):
            check_images([item])
        if kind == "image":
            files.append(str(item if isinstance(item, Path) else getattr(item, "filename", "")))
    return Samples(kind, items, None, {"file": files} if files else {})


def _describe(item: Data) -> tuple[Kind, str]:
    if isinstance(item, str):
        return "text", "a text"
    if isinstance(item, Path | Image.Image):
        return "image", "an image"
    if isinstance(item, tuple):
        return ("text", "a pair of texts") if isinstance(item[0], str) else ("tensor", f"{len(item)} tensors")
    return "tensor", f"the keys {sorted(item)}" if isinstance(item, Mapping) else "a tensor"


def _loader_rows(loader: DataLoader[Data]) -> list[Data]:
    """Collect every sample of one pass over `loader`."""
    rows: list[Data] = []
    for batch in track(chain(loader), "Reading batches"):  # chain hides `len`, which some loaders raise from
        found = [batch] if loader.batch_sampler is None else _unbatch(batch)
        if loader.batch_size is not None and len(found) > loader.batch_size:
            raise HaltwiseError(
                f"Expected batches of at most {loader.batch_size} rows along the first axis, but found {len(found)}. "
                "Make collate_fn stack the samples along that axis, or pass the dataset itself."
            )
        rows += found
    return rows


def _unbatch(batch: Data, size: int | None = None) -> list[Data]:
    """Split a collated batch into rows. `size` is their number, where a sibling has shown it."""
    if _is_array(batch) and batch.shape:
        # A copy, as a worker's batch holds a file descriptor and a collate function may reuse its buffer.
        return list(batch.detach().to("cpu", copy=True) if isinstance(batch, Tensor) else np.array(batch))
    if isinstance(batch, Mapping):
        columns = [list(value) if isinstance(value, list | tuple) else _unbatch(value) for value in batch.values()]
        return [dict(zip(batch, row, strict=True)) for row in _zipped(columns)]
    if not isinstance(batch, tuple | list):
        raise HaltwiseError(f"Expected a value for each sample of a batch, but got {batch!r:.60}. Leave it out.")
    if not batch or any(isinstance(part, str | Path | Image.Image) or _is_number(part) for part in batch):
        return list(batch)
    last = _unbatch(batch[-1])
    if size == len(batch) and any(isinstance(part, Mapping) or len(part) != size for part in batch):
        return list(batch)  # rows of different lengths, which the collate function left in a list
    return _zipped([*(_unbatch(part, len(last)) for part in batch[:-1]), last])


def _zipped(columns: list[list[Data]]) -> list[Data]:
    sizes = [len(column) for column in columns]
    if len(set(sizes)) > 1:
        raise HaltwiseError(
            f"Expected as many rows in each part of the data, but got {sizes}. Put the batch axis first."
        )
    return list(zip(*columns, strict=True))


def _each(function: Callable[[Data], Data], inputs: Data) -> Data:
    """Apply `function` to a model's one input, or to each of its positional or keyword inputs."""
    if isinstance(inputs, Mapping):
        return {name: function(value) for name, value in inputs.items()}
    return tuple(map(function, inputs)) if isinstance(inputs, tuple) else function(inputs)


def _parts(inputs: Data) -> list[Tensor]:
    return list(inputs.values() if isinstance(inputs, Mapping) else inputs if isinstance(inputs, tuple) else [inputs])


def _is_array(value: Data) -> bool:
    return hasattr(value, "__array__") and hasattr(value, "shape")


def _is_number(value: Data) -> bool:
    return isinstance(value, Number) or (_is_array(value) and not value.shape)


def _is_numeric(value: Data) -> bool:
    if isinstance(value, list | tuple):
        return len(value) > 0 and _is_numeric(value[0])
    return isinstance(value, Number) or _is_array(value)


def _holds_objects(value: Data) -> bool:
    return _is_array(value) and not isinstance(value, Tensor) and np.asarray(value).dtype.kind in "OUT"


def _as_tensor(values: Data) -> Tensor:
    """Convert `values` to a tensor that shares their memory where torch can."""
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


def _as_row(values: Data) -> Tensor:
    tensor = _as_tensor(values)
    return (tensor.float() if tensor.dtype == torch.float64 else tensor).contiguous()


def _rows_of(inputs: Data) -> Sequence[Data]:
    """Make a lazy view of the rows of a tensor or array, or of a tuple or mapping of them."""
    tensors = _each(_as_tensor, inputs)
    parts = _parts(tensors)
    if len({part.shape[:1] for part in parts}) != 1 or parts[0].ndim == 0:
        raise HaltwiseError(
            "Expected inputs with the same number of rows along their first axis, but got shapes "
            f"{_each(lambda part: list(part.shape), tensors)}. Give each input one row per sample."
        )
    for part in parts:
        step = max(1, VALUES_PER_CHECK // max(1, part[:1].numel()))
        for start in range(0, len(part), step):
            _check_finite(_as_row(part[start : start + step]), start)
    return Lazy(partial(_row, tensors), range(len(parts[0])))


def _row(tensors: Data, index: int) -> Data:
    return _each(lambda tensor: _as_row(tensor[index]), tensors)


def _check_row(row: Data, index: int) -> None:
    for part in _parts(row):
        _check_finite(part[None], index)


def _check_finite(rows: Tensor, start: int) -> None:
    if rows.is_floating_point() and not rows.isfinite().all():
        check_finite(rows.float().numpy(force=True), start)
