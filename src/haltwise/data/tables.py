"""Tables on disk: any usual kind in; CSV, TSV and JSON Lines out."""

import csv
import json
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

from haltwise.data import arrow, spreadsheets
from haltwise.data.columns import header_evidence
from haltwise.data.delimited import Record, sniff
from haltwise.data.opening import extension, find_encoding, read_lines
from haltwise.inference.errors import HaltwiseError
from haltwise.inference.files import replacing

Row = tuple[int, Mapping[str, Any]]
Write = Callable[[Mapping[str, Sequence[Any]]], None]

JSON_LINES = (".jsonl", ".ndjson")
EXTENSIONS = (".csv", ".tsv", ".tab", ".txt", ".json", *JSON_LINES, *arrow.EXTENSIONS, *spreadsheets.EXTENSIONS)


@dataclass(frozen=True)
class Table:
    """A file of text has had every row parsed once, so that a malformed one is refused before any work."""

    path: Path
    names: Sequence[str]
    rows: Callable[[], Iterator[Row]]  # reads the file afresh; each row comes with its place
    unit: str = "line"


def open_table(path: Path, wanted: Sequence[str] = ()) -> Table:
    """`wanted` are column names that the user gave, which help to find the header."""
    if extension(path) in (".json", *JSON_LINES):
        return _json_table(path)
    if extension(path) in arrow.EXTENSIONS:
        return arrow_table([path])
    if extension(path) in spreadsheets.EXTENSIONS:
        (_, header), *rows = spreadsheets.read_sheet(path, wanted)
        return _with_header(path, header, lambda: iter(rows), "row")
    if extension(path) == ".txt":
        encoding = find_encoding(path)
        # Spreadsheets save their tables as .txt too.
        top = (re.split("[\t,;]", line.replace('"', "")) for _, line in islice(_filled(path, encoding), 3))
        if not any(len(cells) > 1 and header_evidence(cells, wanted) > 1 for cells in top):
            return Table(path, ["text"], lambda: ((at, {"text": line}) for at, line in _filled(path, encoding)))
    way = sniff(path, wanted)
    return _with_header(path, way.header, way.rows, "line")


def arrow_table(paths: Sequence[Path]) -> Table:
    return Table(paths[0], arrow.read_columns(paths[0]), lambda: enumerate(arrow.read_rows(paths), 1), "row")


def _with_header(path: Path, header: Sequence[str], rows: Callable[[], Iterator[Record]], unit: str) -> Table:
    names = [name.strip() or f"column {at}" for at, name in enumerate(header, 1)]
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise HaltwiseError(f"Expected distinct column names in {path}, but {repeated[0]!r} repeats. Rename one.")
    return Table(path, names, lambda: ((at, dict(zip(names, cells, strict=True))) for at, cells in rows()), unit)


def _filled(path: Path, encoding: str) -> Iterator[tuple[int, str]]:
    return ((at, line.removesuffix("\n")) for at, line in enumerate(read_lines(path, encoding), 1) if line.strip())


def _json_table(path: Path) -> Table:
    encoding = find_encoding(path)
    document = _json_document(path, encoding)
    unit = "line" if document is None else "item"

    def rows() -> Iterator[Row]:
        lines = ((at, _parse(line, path, at)) for at, line in _filled(path, encoding))
        for at, value in lines if document is None else enumerate(document, 1):
            if not isinstance(value, dict | str):
                raise HaltwiseError(
                    f'Expected an object such as {{"text": "..."}} at {unit} {at} of {path}, '
                    f"but found {json.dumps(value)[:60]}. Write one object for each sample."
                )
            yield at, {"text": value} if isinstance(value, str) else value

    return Table(path, list({name: None for _, row in rows() for name in row}) or ["text"], rows, unit)


def _json_document(path: Path, encoding: str) -> list[Any] | None:
    """The items of a file that is one JSON value, or None for JSON Lines. The extension is often wrong."""
    top = [line.strip() for _, line in islice(_filled(path, encoding), 2)]
    if not top or (len(top) == 2 and top[0][0] + top[0][-1] in ("{}", '""', "[]")):
        return None
    document = _parse("".join(read_lines(path, encoding)), path, 1)
    if isinstance(document, dict):  # such as {"data": [...]}
        lists = [value for value in document.values() if value and isinstance(value, list)]
        if len(lists) == 1 and isinstance(lists[0][0], dict) and not header_evidence(list(document), ()):
            return lists[0]
    return document if isinstance(document, list) else [document]


def _parse(source: str, path: Path, first_line: int) -> Any:
    try:
        return json.loads(source, strict=False)
    except (ValueError, RecursionError) as error:
        line = first_line + getattr(error, "lineno", 1) - 1
        cause = getattr(error, "msg", error)
        raise HaltwiseError(f"Expected JSON on line {line} of {path} ({cause}). Mend or remove the line.") from error


@contextmanager
def write_table(path: Path | None) -> Iterator[Write]:
    """Yield `write(columns)`, to call once per window of rows. The file appears only if the block succeeds.

    The format follows the extension. Without a path, CSV goes to standard output.
    """
    if path is None:
        yield _delimited_writer(sys.stdout, ",")
        return
    suffix = path.suffix.lower()
    if suffix not in (".csv", ".tsv", *JSON_LINES) and not path.is_dir():
        raise HaltwiseError(f"Expected an output name ending in .csv, .tsv or .jsonl, but got {path}. Rename it.")
    with replacing(path) as scratch, scratch.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
        yield _json_writer(file) if suffix in JSON_LINES else _delimited_writer(file, "," if suffix == ".csv" else "\t")


def _values(columns: Mapping[str, Sequence[Any]]) -> Iterator[tuple[Any, ...]]:
    lists = (values.tolist() if hasattr(values, "tolist") else values for values in columns.values())
    return zip(*lists, strict=True)


def _json_writer(file: TextIO) -> Write:
    def write(columns: Mapping[str, Sequence[Any]]) -> None:
        for row in _values(columns):
            record = dict(zip(columns, row, strict=True))
            file.write(json.dumps(record, ensure_ascii=False, default=lambda scalar: scalar.item()) + "\n")

    return write


def _delimited_writer(file: TextIO, separator: str) -> Write:
    writer = csv.writer(file, delimiter=separator, lineterminator="\n")
    names: list[str] = []

    def write(columns: Mapping[str, Sequence[Any]]) -> None:
        if not names:
            names.extend(columns)
            writer.writerow(map(_cell, names))
        writer.writerows(map(_cell, row) for row in _values({name: columns[name] for name in names}))

    return write


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else "" if value is None else json.dumps(value, ensure_ascii=False)


def _cell(value: Any) -> Any:
    """A spreadsheet would run text that starts like a formula; a leading apostrophe keeps it text."""
    if not isinstance(value, str):
        return as_text(value) if isinstance(value, list | dict | bool) else value
    value = re.sub("\r\n?", "\n", value)  # the csv module leaves a lone carriage return unquoted
    formula = re.match(r"\s*[=+@-].", value, re.DOTALL) and not re.fullmatch(r"\s*[+-][\d.,]+([eE][+-]?\d+)?", value)
    return f"'{value}" if formula else value
