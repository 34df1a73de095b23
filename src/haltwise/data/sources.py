"""The one place where data enter: any source becomes checked `Samples`."""

import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path

from haltwise.data import arrays, images, tables, tagged
from haltwise.data.archives import extension, open_bytes
from haltwise.data.columns import (
    Head,
    check_unlabelled,
    choose_columns,
    guess_text,
    is_id,
    named,
    refuse_ids,
    refuse_spans,
    usual_label,
)
from haltwise.data.labels import SPREADSHEET_ERRORS, flag_columns, flagged_labels, read_labels, scored_rows
from haltwise.data.queries import Queries
from haltwise.data.query_columns import QueryColumns, are_queries
from haltwise.data.samples import TAG, Data, Need, Samples, as_list
from haltwise.data.splits import Shards, documents_in, joined, locate, tables_in
from haltwise.data.tables import Row, Table, as_text, cell_of, is_picture, plain_cell, with_class_names, with_fields
from haltwise.data.textfiles import TextFile, check_encoding
from haltwise.inference.errors import HaltwiseError, needing_torch, warn
from haltwise.inference.images import Packed
from haltwise.inference.progress import log
from haltwise.inference.ranking import Query

#: A column's name, or its number from 1.
Column = str | int
Texts = Column | Sequence[Column]

IMAGE_ENDINGS = tuple(images.EXTENSIONS)
NOT_READ = {
    **dict.fromkeys((".xz", ".bz2", ".7z", ".rar", ".zst"), "Of archives, zip and tar are read. Unpack it first."),
    **dict.fromkeys((".pt", ".pth", ".pkl", ".pickle"), "Pickles are never loaded. Save it with numpy.savez."),
}


def read_samples(
    source: Data,
    *,
    labels: Need,
    text: Texts = (),
    label: Texts | None = None,
    encoding: str | None = None,
    output: str | None = None,
) -> Samples:
    """Read and check a path, a Dataset, a DataLoader, `(inputs, labels)` or inputs alone.

    `text` gives one column or a pair, and `label` one or several; they are guessed where that is clear. With
    `labels="optional"` the labels are None if the source has none, and with `"ignored"` always. `"expected"` is like
    `"required"`, but the labels are None if nothing in the source may be one. With `"partial"`, some rows may lack one.
    `encoding` is that of files of text. `output` is the kind that the data are for, if it is known.
    """
    samples = Reader(labels, text, label, encoding, output).read(source)
    where = source if isinstance(source, str | os.PathLike | Shards) else "the data"
    if not len(samples):
        raise HaltwiseError(f"Expected samples in {where}, but it is empty. Pass data with at least one row.")
    has_labels = any(label is not None for label in samples.labels or ())
    is_ranking = samples.kind == "text" and isinstance(samples.items[0], Query)
    if not has_labels and (labels == "partial" or (labels == "required" and not is_ranking)):
        raise HaltwiseError(
            f"Expected labels in {where}, but found inputs alone. Labels come from a subfolder per class, a table of "
            "file names and labels, an array y in a .npz file, an IDX labels file beside the images, or "
            "(inputs, labels). To do without, pass --no-labels."
        )
    return replace(samples, labels=None) if samples.labels and (labels == "ignored" or not has_labels) else samples


def stream_samples(
    source: Data, rows: int, *, text: Texts = (), encoding: str | None = None, output: str | None = None
) -> Iterator[Samples]:
    """Yield the inputs in order, in windows of at most `rows`. Tables with a row per line take constant memory."""
    if rows < 1:
        raise HaltwiseError(f"Expected at least 1 row per window, but got {rows}. Pass a positive number.")
    reader = Reader("ignored", text, None, encoding, output)
    if isinstance(source, str | os.PathLike) and (table := reader.table(locate(source))):
        return reader.windows(table, rows, "ignored", reader.text)
    samples = read_samples(source, labels="ignored", text=text, encoding=encoding, output=output)
    return (samples.take(range(len(samples))[start : start + rows]) for start in range(0, len(samples), rows))


class Reader:
    """What the user said about a source, and the ways of reading one."""

    def __init__(self, need: Need, text: Texts, label: Texts | None, encoding: str | None, output: str | None) -> None:
        if encoding is not None:
            check_encoding(encoding)
        self.need = need
        self.text = _names(text)
        self.labels = _names(() if label is None else label)
        self.label = self.labels[0] if len(self.labels) == 1 else None
        self.encoding = encoding
        self.output = output

    def read(self, source: Data) -> Samples:
        if not isinstance(source, str | os.PathLike | Shards):
            return self._in_memory(source)
        path = source if isinstance(source, Shards) else locate(source)
        if table := self.table(path):
            return self._whole(table)
        assert isinstance(path, Path)
        if path.is_dir():
            path = arrays.idx_images_in(path) or path
        if path.is_dir():
            return self._folder(path)
        if path.suffix.lower() in images.EXTENSIONS:
            return self._in_memory([path])
        if path.suffix.lower() in (".npy", ".npz"):
            inputs, labels = arrays.read_numpy(path, self.label)
            if labels is None and self.need == "expected" and isinstance(inputs, dict):
                arrays.check_unlabelled(inputs, path)
            return self._objects(inputs if labels is None else (inputs, labels), None)
        if extension(path) not in NOT_READ and arrays.is_idx(path):
            return self._objects(arrays.read_idx_pair(path, labelled=self.need != "ignored"), self.label)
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
        if extension(source) not in tables.EXTENSIONS:
            return None
        return tables.open_table(source, self.text, self.labels, self.encoding, self.output)

    def windows(self, table: Table, size: int | None, need: Need, text: Sequence[str]) -> Iterator[Samples]:
        """Yield a table in windows of `size` samples, or whole for None. There is always a first, even if empty."""
        top = [row for _, row in islice(table.rows(), 20)]
        if self.output == "ranking" or (self.output is None and not text and are_queries(top)):
            return Queries(table, QueryColumns.of(table, need, text, self.label)).windows(size, need)
        words = named(text[0], list(table.names), table.path.name) if text else tagged.word_column(table.names)
        head = _head(table)
        tags = None if need == "ignored" else tagged.tag_column(head)
        if self.output in (None, "tokens") and words and tagged.are_words(top, words, self.label or tags, bool(text)):
            return self._tagged(table, size, need, words, tags)
        return self._texts_or_images(table, head, size, need, text)

    def _whole(self, table: Table) -> Samples:
        return next(self.windows(table, None, self.need, self.text))

    def _in_memory(self, source: Data) -> Samples:
        is_list = isinstance(source, list) and len(source) > 0
        if is_list and all(isinstance(item, Query) for item in source):
            return Samples("text", source)
        if is_list and self.output != "ranking" and all(isinstance(item, str) for item in source):
            return Samples("text", list(source))  # `predict` passes here for every call
        if is_list and all(isinstance(item, Path) for item in source):
            images.check_images(source)
            return Samples("image", source, None, {"file": list(map(str, source))})
        rows = self._as_rows(source)
        if rows is None:
            return self._objects(source, self.label)
        return self.records(rows)

    def records(self, rows: Sequence[Mapping[str, Data]]) -> Samples:
        names = list({str(name): None for row in rows for name in row})
        return self._whole(Table(Path("the data"), names, lambda: enumerate(rows), "row"))

    def _objects(self, source: Data, label: str | None) -> Samples:
        with needing_torch():  # Texts and image files are read without it.
            from haltwise.data.objects import ObjectReader

        return ObjectReader(self.need, self._whole, self.text, label).read(source)

    def _as_rows(self, source: Data) -> list[Mapping[str, Data]] | None:
        """Turn Python's objects into a table's rows, if they hold queries, tagged words or a field for each label."""
        if isinstance(source, tuple) and len(source) == 2 and isinstance(source[0], list) and source[0]:
            inputs, labels = source
            tags = as_list(labels[0]) if isinstance(labels, list) and labels else None
            are_tags = self.output == "tokens" or (tags and all(TAG.fullmatch(str(tag)) for tag in tags))
            if as_list(inputs[0]) is None or not (are_tags or self.output == "ranking") or len(inputs) != len(labels):
                return None
            if are_tags:
                return [{"tokens": words, "ner_tags": own} for words, own in zip(inputs, labels, strict=True)]
            source = [(*pair, label) for pair, label in zip(inputs, labels, strict=True)]
        if isinstance(source, Mapping) and self._are_table_names(source):
            is_one = isinstance(source.get("query"), str)
            return (
                [source]
                if is_one
                else [dict(zip(source, row, strict=True)) for row in zip(*source.values(), strict=False)]
            )
        is_records = isinstance(source, list) or hasattr(source, "features")
        first = source[0] if is_records and len(source) else None
        if isinstance(first, list | tuple) and self.output == "ranking":
            return [dict(zip(("query", "document", "relevance"), row, strict=False)) for row in source]
        if not (isinstance(first, Mapping) and self._are_table_names(first)):
            return None
        features = getattr(source, "features", {})  # As `datasets` names its classes.
        classes = {name: getattr(getattr(kind, "feature", kind), "names", None) for name, kind in features.items()}
        return [with_class_names(row, classes) for row in source]

    def _are_table_names(self, record: Mapping[str, Data]) -> bool:
        words = record.get(tagged.word_column(record) or "")
        has_words = isinstance(words, list) and all(isinstance(word, str | list) for word in words[:1])
        is_ranking = self.output == "ranking" or (self.output is None and are_queries([record]))
        return is_ranking or len(self.labels) > 1 or (has_words and "input_ids" not in record)

    def _tagged(self, table: Table, size: int | None, need: Need, words: str, tags: str | None) -> Iterator[Samples]:
        if self.label and need != "ignored":
            tags = named(self.label, list(table.names), table.path.name)
        head = _head(table)
        if need != "ignored":
            refuse_spans({tags: head[tags]} if tags else head, table.path.name)
        if tags is None and need in ("expected", "optional"):
            check_unlabelled(head, [words], table.path.name, need)
        for window in _in_windows(table.rows(), size):
            samples = tagged.tagged_samples(window, words, tags, need, f"{table.unit} {{}} of the data")
            yield replace(samples, columns={**samples.columns, **_columns(table, window)})

    def _texts_or_images(
        self, table: Table, head: Head, size: int | None, need: Need, text: Sequence[str]
    ) -> Iterator[Samples]:
        has_rows = any(head.values())
        need = need if has_rows else "ignored"  # An empty file is refused for being so, not for its columns.
        flags = [] if need == "ignored" else self._flags(table, head, need)
        others = {name: values for name, values in head.items() if name not in flags}
        chosen = text or _image_column(head)
        inputs, target = choose_columns(others, table.path.name, "ignored" if flags else need, chosen, self.label)
        for name in inputs:
            cells = (cell_of(row, name) for _, row in table.rows())
            if has_rows and all(cell is None or cell != cell or not str(cell).strip() for cell in cells):
                raise HaltwiseError(
                    f"Expected inputs in column {name!r} of {table.path}, but it is empty. Check --text."
                )
            if not chosen:
                refuse_ids(head[name], name, table.path, need)
        first = head[inputs[0]]
        # A column that the user calls text is text, unless the files that it names are there.
        names_files = _names_images(first) and (not text or bool(_find_image(table, str(first[0]))))
        holds_images = any(map(is_picture, first))
        rows = table.rows() if target in (None, "answer") else _accepted(table)
        for window in _in_windows(
            scored_rows(table, flags) if flags and need not in ("partial", "any") else rows, size
        ):
            if names_files or holds_images:
                items: Sequence[object] = [_image(table, at, cell_of(row, inputs[0])) for at, row in window]
            else:
                texts = [_texts(table, window, name) for name in inputs]
                items = texts[0] if len(texts) == 1 else list(zip(*texts, strict=True))
            labels = read_labels(table, window, target, need, self.output) if target else None
            labels = flagged_labels(table, window, flags, need) if flags else labels
            yield Samples("image" if names_files or holds_images else "text", items, labels, _columns(table, window))

    def _flags(self, table: Table, head: Head, need: Need) -> list[str]:
        """Find the columns that each say whether one label applies: as named, or if there is no other label."""
        if len(self.labels) > 1:
            if self.output not in (None, "multi-label"):
                raise HaltwiseError(f"Expected one --label for a {self.output} output, but got {len(self.labels)}.")
            return [named(name, list(head), table.path.name) for name in self.labels]
        may_guess = self.output == "multi-label" or (self.output is None and need in ("required", "expected"))
        if self.label or not may_guess or usual_label(head, table.path.name, scores=True):
            return []
        found = flag_columns(table, [name for name in table.names if not is_id(name)])
        if found:
            log.info("%s: reading a label from each of the columns %s.", table.path.name, found)
        return found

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
        """Label images by a table beside them. Only the name `metadata` or --label overrules subfolders."""
        lists = [path for path in images.visible(folder) if _mentions_images(path)]
        has_classes = len({path.parent for path in paths}) > 1
        chosen = [path for path in lists if path.stem == "metadata"]
        if not chosen and (self.label or not has_classes):
            chosen = lists
        if chosen and (table := self.table(joined(chosen))):
            files = [name for name, values in _head(table).items() if _names_images(values)]
            need = "optional" if has_classes and not self.label else self.need
            samples = next(self.windows(table, None, need, files[:1])) if files else None
            if samples and samples.labels:
                if unlisted := len(set(paths) - set(samples.items)):
                    warn(f"Leaving out {unlisted} images of {folder} that {table.path.name} does not list.")
                return samples
        if lists and has_classes:
            warn(f"The classes are the subfolders of {folder}. To read them from {lists[0].name}, pass --label.")
        return None


def _names(columns: Texts) -> list[str]:
    return [str(columns)] if isinstance(columns, str | int) else [str(name) for name in columns]


def _in_windows(rows: Iterator[Row], size: int | None) -> Iterator[list[Row]]:
    yield list(islice(rows, size))
    while window := list(islice(rows, size)):
        yield window


def _columns(table: Table, rows: Sequence[Row]) -> dict[str, list[object]]:
    return {name: [plain_cell(row.get(name)) for _, row in rows] for name in table.names}


def _head(table: Table) -> Head:
    top = [with_fields(row) for _, row in islice(table.rows(), 200)]
    fields = [name for row in top for name in row if "." in name]
    return {name: [row.get(name) for row in top] for name in dict.fromkeys([*table.names, *fields])}


def _image_column(head: Head) -> list[str]:
    """Images that a table holds go before its texts, and those that it only names go after them."""
    held = [name for name, values in head.items() if values and is_picture(values[0])]
    named = [name for name, values in head.items() if _names_images(values)]
    return held[:1] or ([] if guess_text(head) else named[:1])


def _names_images(values: Sequence[object]) -> bool:
    return bool(values) and all(isinstance(name, str) and name.lower().endswith(IMAGE_ENDINGS) for name in values)


def _mentions_images(path: Path) -> bool:
    """Look for image names in a table without parsing it, since a stray one must not stop images from being read."""
    if extension(path) not in (".csv", ".tsv", ".json", *tables.JSON_LINES) or not path.is_file():
        return path.name == "metadata.parquet"
    with open_bytes(path) as file:
        start = file.read(4096).replace(b"\0", b"").lower()
    return any(suffix.encode() in start for suffix in IMAGE_ENDINGS)


def _accepted(table: Table) -> Iterator[Row]:
    """Leave out the rows whose label an annotator rejected or skipped."""
    answers = Counter(str(row.get("answer")) for _, row in table.rows()) if "answer" in table.names else Counter()
    left_out = answers["reject"] + answers["ignore"]
    if not left_out or left_out + answers["accept"] + answers["None"] < answers.total():
        return table.rows()
    warn(f"Leaving out {left_out} rows of {table.path}: {answers['reject']} rejected and {answers['ignore']} skipped.")
    return ((at, row) for at, row in table.rows() if row.get("answer") not in ("reject", "ignore"))


def _texts(table: Table, rows: list[Row], name: str) -> list[str]:
    texts = []
    for at, row in rows:
        value = cell_of(row, name)
        if isinstance(value, list | dict | bytes) or (value is None and name not in with_fields(row)):
            found = "no such key" if value is None else as_text(plain_cell(value))[:60]
            raise HaltwiseError(
                f"Expected one value for {name!r} at {table.unit} {at} of {table.path}, but found {found}. "
                "Give each sample a text."
            )
        texts.append(as_text(plain_cell(value)))
    # The reader of spreadsheets gives their error cells as empty ones.
    errors = SPREADSHEET_ERRORS | {""} if extension(table.path) in tables.SPREADSHEETS else SPREADSHEET_ERRORS
    if lost := [at for (at, _), text in zip(rows, texts, strict=True) if text in errors]:
        warn(f"{table.path} has error or blank cells for {len(lost)} texts, first at {table.unit} {lost[0]}.")
    return texts


def _find_image(table: Table, name: str) -> list[Path]:
    """Find the files that `name` may mean, from the table's folder or, failing that, from one of its subfolders."""
    folder = table.path.parent
    name = name.strip().replace("\\", "/")
    if (folder / name).is_file():
        return [folder / name]
    return [inner / name for inner in table.subfolders if (inner / name).is_file()]


def _image(table: Table, at: int, cell: object) -> Path | Packed:
    place = f"in {table.unit} {at} of {table.path}"
    if not isinstance(cell, str):
        return Packed(place, (cell["bytes"] if is_picture(cell) else None) or b"")
    found = _find_image(table, cell)
    if len(found) != 1:
        raise HaltwiseError(f"Expected one image for {cell!r} {place}, but found {len(found)}. Mend its path.")
    images.check_images(found)
    return found[0]
