"""The one place where data enter: any source becomes checked `Samples`."""

import json
import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import TypeGuard
from unicodedata import normalize

from haltwise.data import arrays, images, tables
from haltwise.data.archives import extension, open_bytes
from haltwise.data.columns import SCORE_NAMES, Head, choose_columns, guess_text, plain_name
from haltwise.data.objects import ObjectReader
from haltwise.data.samples import Data, Labels, Need, Samples
from haltwise.data.splits import Shards, documents_in, joined, locate, tables_in
from haltwise.data.tables import Row, Table, as_text
from haltwise.data.textfiles import TextFile, check_encoding
from haltwise.inference.errors import HaltwiseError, warn
from haltwise.inference.images import Packed

#: A column's name, or its number from 1.
Column = str | int
Texts = Column | Sequence[Column]

IMAGE_ENDINGS = tuple(images.EXTENSIONS)
SPREADSHEET_ERRORS = {"#N/A", "#NAME?", "#VALUE!", "#REF!", "#DIV/0!", "#NUM!", "#NULL!"}
NOT_READ = {
    **dict.fromkeys((".xz", ".bz2", ".7z", ".rar", ".zst"), "Of archives, zip and tar are read. Unpack it first."),
    **dict.fromkeys((".pt", ".pth", ".pkl", ".pickle"), "Pickles are never loaded. Save it with numpy.savez."),
}


def read_samples(
    source: Data, *, labels: Need, text: Texts = (), label: Column | None = None, encoding: str | None = None
) -> Samples:
    """Read and check a path, a Dataset, a DataLoader, `(inputs, labels)` or inputs alone.

    `text` gives one column or a pair, and `label` one; they are guessed where that is clear. With `labels="optional"`
    the labels are None if the source has none, and with `"ignored"` always. With `"partial"`, some rows may lack one.
    `encoding` is that of files of text.
    """
    samples = Reader(labels, text, label, encoding).read(source)
    where = source if isinstance(source, str | os.PathLike | Shards) else "the data"
    if not len(samples):
        raise HaltwiseError(f"Expected samples in {where}, but it is empty. Pass data with at least one row.")
    has_labels = any(label is not None for label in samples.labels or ())
    if labels in ("required", "partial") and not has_labels:
        raise HaltwiseError(
            f"Expected labels in {where}, but found inputs alone. Labels come from a subfolder per class, a table of "
            "file names and labels, an array y in a .npz file, an IDX labels file beside the images, or "
            "(inputs, labels). To do without, pass --no-labels."
        )
    return replace(samples, labels=None) if samples.labels and (labels == "ignored" or not has_labels) else samples


def stream_samples(source: Data, rows: int, *, text: Texts = (), encoding: str | None = None) -> Iterator[Samples]:
    """The inputs in order, in windows of at most `rows`. Tables with a row per line take constant memory."""
    if rows < 1:
        raise HaltwiseError(f"Expected at least 1 row per window, but got {rows}. Pass a positive number.")
    reader = Reader("ignored", text, None, encoding)
    if isinstance(source, str | os.PathLike) and (table := reader.table(locate(source))):
        return _windows(table, rows, "ignored", reader.text, None)
    samples = read_samples(source, labels="ignored", text=text, encoding=encoding)
    return (samples.take(range(len(samples))[start : start + rows]) for start in range(0, len(samples), rows))


class Reader:
    """What the user said about a source, and the ways of reading one."""

    def __init__(self, need: Need, text: Texts, label: Column | None, encoding: str | None) -> None:
        if encoding is not None:
            check_encoding(encoding)
        self.need = need
        self.text = [str(text)] if isinstance(text, str | int) else [str(name) for name in text]
        self.label = None if label is None else str(label)
        self.encoding = encoding

    def read(self, source: Data) -> Samples:
        objects = ObjectReader(self.need, _read_table, self.text, self.label)
        if not isinstance(source, str | os.PathLike | Shards):
            return objects.read(source)
        path = source if isinstance(source, Shards) else locate(source)
        if table := self.table(path):
            return _read_table(table, self.need, self.text, self.label)
        assert isinstance(path, Path)
        if path.is_dir():
            path = arrays.idx_images_in(path) or path
        if path.is_dir():
            return self._folder(path)
        if path.suffix.lower() in images.EXTENSIONS:
            return objects.read([path])
        if path.suffix.lower() in (".npy", ".npz"):
            inputs, labels = arrays.read_numpy(path, self.label)
            return replace(objects, label=None).read(inputs if labels is None else (inputs, labels))
        if extension(path) not in NOT_READ and arrays.is_idx(path):
            return objects.read(arrays.read_idx_pair(path, labelled=self.need != "ignored"))
        raise HaltwiseError(
            "Expected a table (.csv, .tsv, .jsonl, .json, .txt, .parquet, .xlsx), arrays (.npz, .npy, IDX) or images, "
            f"but got {path}. {NOT_READ.get(extension(path), 'Convert it, or give it the extension of its format.')}"
        )

    def table(self, source: Path | Shards) -> Table | None:
        if isinstance(source, Path) and source.is_dir():
            files = tables_in(source)
            if not files or documents_in(source, files) or arrays.idx_images_in(source):
                return None
            source = joined(files)
        if isinstance(source, Shards):
            return tables.arrow_table(source.paths)
        wanted = [*self.text, self.label] if self.label else self.text
        return tables.open_table(source, wanted, self.encoding) if extension(source) in tables.EXTENSIONS else None

    def _folder(self, folder: Path) -> Samples:
        documents = documents_in(folder, tables_in(folder))
        paths = documents or images.list_images(folder, by_class=False)[0]
        if not documents and self.need != "ignored" and (listed := self._listed_images(folder, paths)):
            return listed
        classes = None if self.need == "ignored" else images.classes_of(folder, paths)
        columns = {"file": [path.relative_to(folder).as_posix() for path in paths]}
        if documents:
            texts = ["".join(TextFile.open(path, self.encoding).lines()).strip() for path in paths]
            return Samples("text", texts, classes, columns)
        images.check_images(paths)
        return Samples("image", paths, classes, columns)

    def _listed_images(self, folder: Path, paths: list[Path]) -> Samples | None:
        """The images as a table beside them labels them. Only the name `metadata` or --label overrules subfolders."""
        lists = [path for path in images.visible(folder) if _mentions_images(path)]
        has_classes = len({path.parent for path in paths}) > 1
        chosen = [path for path in lists if path.stem == "metadata"]
        if not chosen and (self.label or not has_classes):
            chosen = lists
        if chosen and (table := self.table(joined(chosen))):
            files = [name for name, values in _head(table).items() if _names_images(values)]
            need = "optional" if has_classes and not self.label else self.need
            samples = _read_table(table, need, files[:1], self.label) if files else None
            if samples and samples.labels:
                if unlisted := len(set(paths) - set(samples.items)):
                    warn(f"Leaving out {unlisted} images of {folder} that {table.path.name} does not list.")
                return samples
        if lists and has_classes:
            warn(f"The classes are the subfolders of {folder}. To read them from {lists[0].name}, pass --label.")
        return None


def _read_table(table: Table, need: Need, text: Sequence[str], label: str | None) -> Samples:
    return next(_windows(table, None, need, text, label))


def _windows(table: Table, size: int | None, need: Need, text: Sequence[str], label: str | None) -> Iterator[Samples]:
    """The table in windows of `size` rows, or whole for None. There is always a first window, if only an empty one."""
    head = _head(table)
    has_rows = any(head.values())
    need = need if has_rows else "ignored"  # An empty file is refused for being so, not for its columns.
    inputs, target = choose_columns(head, table.path.name, need, text or _image_column(head), label)
    for name in inputs:
        cells = (_cell(row, name) for _, row in table.rows())
        if has_rows and all(cell is None or cell != cell or not str(cell).strip() for cell in cells):
            raise HaltwiseError(f"Expected inputs in column {name!r} of {table.path}, but it is empty. Check --text.")
    first = head[inputs[0]]
    # A column that the user calls text is text, unless the files that it names are there.
    names_files = _names_images(first) and (not text or bool(_find_image(table, str(first[0]))))
    holds_images = any(map(_is_picture, first))
    rows = table.rows() if target in (None, "answer") else _accepted(table)
    window = list(islice(rows, size))
    while True:
        if names_files or holds_images:
            items: Sequence[object] = [_image(table, at, _cell(row, inputs[0])) for at, row in window]
        else:
            texts = [_texts(table, window, name) for name in inputs]
            items = texts[0] if len(texts) == 1 else list(zip(*texts, strict=True))
        labels = _labels(table, window, target, need) if target else None
        columns = {name: [_plain(row.get(name)) for _, row in window] for name in table.names}
        yield Samples("image" if names_files or holds_images else "text", items, labels, columns)
        window = list(islice(rows, size))
        if not window:
            return


def _head(table: Table) -> Head:
    top = [_with_fields(row) for _, row in islice(table.rows(), 200)]
    fields = [name for row in top for name in row if "." in name]
    return {name: [row.get(name) for row in top] for name in dict.fromkeys([*table.names, *fields])}


def _with_fields(row: Mapping[str, object]) -> dict[str, object]:
    """The row's cells and, named `outer.inner`, the fields of those that are records."""
    cells = dict(row)
    for outer, record in row.items():
        if isinstance(record, dict) and not _is_picture(record):
            cells |= {f"{outer}.{inner}": value for inner, value in _with_fields(record).items()}
    return cells


def _cell(row: Mapping[str, object], name: str) -> object:
    return row[name] if name in row else _with_fields(row).get(name)


def _image_column(head: Head) -> list[str]:
    """Images that a table holds go before its texts, and those that it only names go after them."""
    held = [name for name, values in head.items() if values and _is_picture(values[0])]
    named = [name for name, values in head.items() if _names_images(values)]
    return held[:1] or ([] if guess_text(head) else named[:1])


def _names_images(values: Sequence[object]) -> bool:
    return bool(values) and all(isinstance(name, str) and name.lower().endswith(IMAGE_ENDINGS) for name in values)


def _mentions_images(path: Path) -> bool:
    """Without parsing the table, since a stray one among images must not stop them from being read."""
    if extension(path) not in (".csv", ".tsv", ".json", *tables.JSON_LINES) or not path.is_file():
        return path.name == "metadata.parquet"
    with open_bytes(path) as file:
        start = file.read(4096).replace(b"\0", b"").lower()
    return any(suffix.encode() in start for suffix in IMAGE_ENDINGS)


def _accepted(table: Table) -> Iterator[Row]:
    """Without the rows whose label an annotator rejected or skipped."""
    answers = Counter(str(row.get("answer")) for _, row in table.rows()) if "answer" in table.names else Counter()
    left_out = answers["reject"] + answers["ignore"]
    if not left_out or left_out + answers["accept"] + answers["None"] < answers.total():
        return table.rows()
    warn(f"Leaving out {left_out} rows of {table.path}: {answers['reject']} rejected and {answers['ignore']} skipped.")
    return ((at, row) for at, row in table.rows() if row.get("answer") not in ("reject", "ignore"))


def _texts(table: Table, rows: list[Row], name: str) -> list[str]:
    texts = []
    for at, row in rows:
        value = _cell(row, name)
        if isinstance(value, list | dict | bytes) or (value is None and name not in _with_fields(row)):
            found = "no such key" if value is None else as_text(_plain(value))[:60]
            raise HaltwiseError(
                f"Expected one value for {name!r} at {table.unit} {at} of {table.path}, but found {found}. "
                "Give each sample a text."
            )
        texts.append(as_text(_plain(value)))
    # The reader of spreadsheets gives their error cells as empty ones.
    errors = SPREADSHEET_ERRORS | {""} if extension(table.path) in tables.SPREADSHEETS else SPREADSHEET_ERRORS
    if lost := [at for (at, _), text in zip(rows, texts, strict=True) if text in errors]:
        warn(f"{table.path} has error or blank cells for {len(lost)} texts, first at {table.unit} {lost[0]}.")
    return texts


def _find_image(table: Table, name: str) -> list[Path]:
    """The files that `name` may mean: a path from the table's folder or, failing that, from one of its subfolders."""
    folder = table.path.parent
    name = name.strip().replace("\\", "/")
    if (folder / name).is_file():
        return [folder / name]
    return [inner / name for inner in table.subfolders if (inner / name).is_file()]


def _image(table: Table, at: int, cell: object) -> Path | Packed:
    place = f"in {table.unit} {at} of {table.path}"
    if not isinstance(cell, str):
        return Packed(place, (cell["bytes"] if _is_picture(cell) else None) or b"")
    found = _find_image(table, cell)
    if len(found) != 1:
        raise HaltwiseError(f"Expected one image for {cell!r} {place}, but found {len(found)}. Mend its path.")
    images.check_images(found)
    return found[0]


def _labels(table: Table, rows: list[Row], name: str, need: Need) -> Labels | None:
    each = [_label_names(_cell(row, name)) for _, row in rows]
    if need in ("optional", "any") and not any(each):
        return None
    if [] in each and not (need in ("partial", "any") and any(each)):
        raise HaltwiseError(
            f"Expected a label in column {name!r} on every row of {table.path}, but found {each.count([])} empty, the "
            f"first at {table.unit} {rows[each.index([])][0]}. Fill in blanks and error cells, or remove those rows."
        )
    labels = [names[0] if names else None for names in each]
    # A label joins several if each of its parts is a number, or also stands alone.
    parts = {label: re.split(r"['\" ]*[,;|]['\" ]*", label.strip("[]'\"")) for label in set(labels) if label}
    alone = {names[0] for names in parts.values() if len(names) == 1}
    alone |= {name for names in parts.values() if all(map(str.isdecimal, names)) for name in names}
    joint = {label for label, names in parts.items() if len(names) > 1 and alone.issuperset(names)}
    if _have_decimal_commas(name, joint):
        joint = set()
    for (at, _), names in zip(rows, each, strict=True):
        if len(names) > 1 or joint.intersection(names):
            raise HaltwiseError(
                f"Expected at most one label in column {name!r} at {table.unit} {at} of {table.path}, but found "
                f"{', '.join(names)[:60]!r}. These are multi-label data, which are not supported: keep one label a "
                "row, or pass --no-labels. In a score, write a decimal point rather than a comma."
            )
    return labels


def _have_decimal_commas(column: str, labels: set[str]) -> bool:
    """Whether labels such as 4,5 are scores. As a pair of ids, nobody would write 4,05 or 4,4."""
    if not all(re.fullmatch(r"\d+,\d+", label) for label in labels):
        return False
    return plain_name(column) in SCORE_NAMES or any(re.fullmatch(r"(\d+),(\1|0\d+)", label) for label in labels)


def _label_names(value: object) -> list[str]:
    """The labels in a cell, which annotation tools wrap in a list, in a record, or as a score for each class."""
    if isinstance(value, dict) and all(isinstance(score, int | float) and 0 <= score <= 1 for score in value.values()):
        value = [name for name, score in value.items() if score > 0.5]
    if isinstance(value, dict) and value.keys() == {"choices"}:
        value = value["choices"]
    if isinstance(value, dict):
        raise HaltwiseError(f"Expected a label, but found the record {value!r:.60}. Pass --label COLUMN.FIELD.")
    if isinstance(value, list):
        return [name for part in value for name in _label_names(part)]
    name = normalize("NFC", as_text(_plain(value)).strip())
    return [name] if name and name not in SPREADSHEET_ERRORS else []


def _plain(value: object) -> object:
    """A cell as a value that JSON can hold."""
    if value is None or value != value:  # Python writes a missing value to JSON as NaN
        return None
    if _is_picture(value):
        return str(value["path"] or "")
    return value if isinstance(value, str | int | float) else json.loads(json.dumps(value, default=str))


def _is_picture(value: object) -> TypeGuard[dict[str, Data]]:
    """As Hugging Face `datasets` stores an image."""
    return isinstance(value, dict) and value.keys() == {"bytes", "path"}
