"""Tables on disk: any usual format in; CSV, TSV and JSON Lines out."""

import csv
import json
import re
import sys
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain, islice
from pathlib import Path
from typing import TextIO, TypeGuard

from haltwise.data import conll
from haltwise.data.archives import extension
from haltwise.data.columns import LONGEST_TITLE, has_header, header_evidence, header_verdict
from haltwise.data.lines import line_layout
from haltwise.data.samples import Data
from haltwise.data.textfiles import Record, TextFile, sniff, trimmed
from haltwise.inference.errors import HaltwiseError, first_line, require, warn
from haltwise.inference.files import replacing
from haltwise.inference.progress import log

Row = tuple[int, Mapping[str, Data]]  # its place in the file, and its cells
Columns = Mapping[str, Sequence[object]]
Write = Callable[[Columns], None]

JSON_LINES = (".jsonl", ".ndjson")
ARROW = (".parquet", ".pq", ".arrow", ".feather")
SPREADSHEETS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
EXTENSIONS = (".csv", ".tsv", ".tab", ".txt", ".json", *JSON_LINES, *ARROW, *SPREADSHEETS, *conll.EXTENSIONS)
ROWS_TO_GUESS_FROM = 500
RETURN = re.compile("\r\n?")
#: Text that starts like a formula, and is no number.
FORMULA = re.compile(r"(?!\s*[+-][\d.,]+([eE][+-]?\d+)?\Z)\s*[=+@-].", re.DOTALL)
TOTAL = re.compile(r"(grand )?totals?\W*( ?\d[\d,.]*( rows)?\)?)?", re.IGNORECASE)


@dataclass(frozen=True)
class Table:
    """A file of text has had every row parsed once, so that a malformed one is refused before any work."""

    path: Path
    names: Sequence[str]
    rows: Callable[[], Iterator[Row]]  # reads the file afresh
    unit: str = "line"

    @cached_property
    def subfolders(self) -> list[Path]:
        return [path for path in self.path.parent.iterdir() if path.is_dir()]


def open_table(
    path: Path, texts: Sequence[str], labels: Sequence[str], encoding: str | None, output: str | None
) -> Table:
    """Open a file as a table. The columns that the user named or numbered help to find its header."""
    wanted = [*texts, *labels]
    if extension(path) in ARROW:
        return arrow_table([path])
    if extension(path) in SPREADSHEETS:
        return _from_records(path, _read_sheet(path, wanted).__iter__, wanted, "row")
    file = TextFile.open(path, encoding)
    if extension(path) in (".json", *JSON_LINES):
        return _json_table(file)
    text, label = (next(iter(names), None) for names in (texts, labels))
    if columns := conll.Conll.detect(file, text, label, output):
        names = [text or "tokens", label or "ner_tags"]
        return Table(path, names, partial(columns.sentences, names))
    if extension(path) == ".txt" and (layout := line_layout(file, wanted)):
        return Table(path, *layout)
    way = sniff(file, wanted)
    if next(way.records())[0] < way.top_line:
        log.info("%s: the table starts on line %d; skipping what is above it.", path.name, way.top_line)
    return _from_records(path, way.rows, wanted, "line")


def _from_records(path: Path, records: Callable[[], Iterator[Record]], wanted: Sequence[str], unit: str) -> Table:
    """Make a table of `records`, which are of one width. The first may be a header."""
    start, top = next(records())
    [(end, last)] = deque(records(), 1)  # This pass also refuses any malformed row.
    width = len(trimmed(top))
    if width < len(top):
        width = max(len(trimmed(cells)) for _, cells in records())
    head = [cells[:width] for _, cells in islice(records(), ROWS_TO_GUESS_FROM)]
    headed = has_header(head, wanted, path)
    if not headed:
        log.info("%s has no header: %s %d is its first sample.", path.name, unit, start)
    elif width > len(trimmed(top)):
        at = next(at for at, cells in records() if len(trimmed(cells)) > len(trimmed(top)))
        warn(f"Unnamed columns of {path} hold text, first at {unit} {at}. It may have spilled from the column before.")
    names = [(name.strip() if headed else "") or f"column {at}" for at, name in enumerate(head[0], 1)]
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise HaltwiseError(f"Expected distinct column names in {path}, but {repeated[0]!r} repeats. Rename one.")
    if width > 1 and end > start and _is_total(last):
        raise HaltwiseError(
            f"Expected a sample at {unit} {end} of {path}, but found a row of totals. Remove it or, if it is a sample, "
            "move it up."
        )

    def rows() -> Iterator[Row]:
        for at, cells in records():
            # Files joined end to end repeat their header.
            if not (headed and cells == top and (at == start or width > 1)):
                yield at, dict(zip(names, cells, strict=False))

    return Table(path, names, rows, unit)


def _is_total(cells: Sequence[str]) -> bool:
    first, *others = filter(None, map(str.strip, cells))
    return bool(TOTAL.fullmatch(first)) and not any(map(str.isalpha, "".join(others)))


def _json_table(file: TextFile) -> Table:
    items = _json_items(file)
    unit = "line" if items is None else "item"

    def rows() -> Iterator[Row]:
        lines = ((at, _parse(line, file.path, at)) for at, line in file.filled_lines())
        for at, value in lines if items is None else enumerate(items, 1):
            if not isinstance(value, dict | str):
                raise HaltwiseError(
                    f'Expected an object such as {{"text": "..."}} at {unit} {at} of {file.path}, '
                    f"but found {json.dumps(value)[:60]}. Write one object for each sample."
                )
            yield at, {"text": value} if isinstance(value, str) else _from_label_studio(value)

    return Table(file.path, list({name: None for _, row in rows() for name in row}) or ["text"], rows, unit)


def _json_items(file: TextFile) -> list[object] | None:
    """Read the samples of a file that is one JSON value, or give None for JSON Lines. The extension is often wrong."""
    top = [line.strip() for _, line in islice(file.filled_lines(), 2)]
    if not top or (len(top) == 2 and top[0][0] + top[0][-1] in ("{}", '""', "[]")):
        return None
    document = _parse("".join(file.lines()), file.path, 1)
    if not isinstance(document, dict):
        return document if isinstance(document, list) else [document]
    values = list(document.values())
    match document:
        case {"columns": [*names], "data": [[*_], *_] as rows}:  # pandas' orient="split"
            return [dict(zip(map(str, names), row, strict=False)) for row in rows]
        case {"data": {}, "annotations": [*_]}:  # one task of Label Studio
            return [document]
    lists = [value for value in values if value and isinstance(value, list)]
    if len(lists) == 1 and isinstance(lists[0][0], dict) and not header_evidence(document):  # such as {"data": [...]}
        return lists[0]
    if values and all(isinstance(value, dict) and value.keys() == values[0].keys() for value in values):
        if all(map(str.isdecimal, document)) and not all(map(str.isdecimal, values[0])):
            return values  # pandas' orient="index"
        return [{name: column[key] for name, column in document.items()} for key in values[0]]  # pandas' default
    if lists and lists == values and len(set(map(len, lists))) == 1:
        return [dict(zip(document, row, strict=True)) for row in zip(*lists, strict=True)]
    return [document]


def _from_label_studio(record: Mapping[str, Data]) -> Mapping[str, Data]:
    """Flatten a task of Label Studio, and mark it as Prodigy marks its own. Any other record stays as it is."""
    if not (isinstance(record.get("data"), dict) and isinstance(record.get("annotations"), list)):
        return record
    annotations = [each for each in record["annotations"] if isinstance(each, dict) and not each.get("was_cancelled")]
    choices = set[str]()
    spans = []
    for result in chain.from_iterable(each.get("result") or () for each in annotations):
        match result:
            case {"value": {"choices": [*chosen]}}:
                choices.update(map(as_text, chosen))
            case {"value": {"start": _} as span}:
                spans.append(span)
    answer = "accept" if annotations else "ignore"
    return {"id": record.get("id"), **record["data"], "label": sorted(choices) or spans, "answer": answer}


def _parse(source: str, path: Path, start: int) -> Data:
    try:
        return json.loads(source, strict=False)
    except (ValueError, RecursionError) as error:
        line = start + getattr(error, "lineno", 1) - 1
        cause = getattr(error, "msg", error)
        raise HaltwiseError(f"Expected JSON on line {line} of {path} ({cause}). Mend or remove the line.") from error


def _read_sheet(path: Path, wanted: Sequence[str]) -> list[Record]:
    """Read the filled rows below any title, from the first visible sheet whose header best names a text or a label."""
    calamine = require("python_calamine", "Reading Excel files", "tables")
    try:
        with calamine.load_workbook(path) as book:
            shown = [sheet.name for sheet in book.sheets_metadata if sheet.visible == calamine.SheetVisibleEnum.Visible]
            sheets = {name: list(_filled_rows(book.get_sheet_by_name(name).to_python(False))) for name in shown}
    except (OSError, calamine.CalamineError) as error:
        raise HaltwiseError(f"Could not read the Excel file {path} ({first_line(error)}). Save it again.") from error
    tops = [(name, at) for name, rows in sheets.items() for at in range(min(len(rows), LONGEST_TITLE + 1))]
    if not tops:
        raise HaltwiseError(f"Expected a table in {path}, but its visible sheets are empty. Unhide the one to read.")

    def likeness(place: tuple[str, int]) -> tuple[bool, int]:
        """Score a sheet's row as its header. A title fills fewer cells than the rows below it."""
        rows = [cells for _, cells in sheets[place[0]][:ROWS_TO_GUESS_FROM]]
        top = rows[place[1]]
        filled = [sum(map(bool, cells)) for cells in rows[place[1] : place[1] + 4]]
        is_title = filled[0] < max(filled) - 1 or filled[0] == 1 < max(filled)
        is_data = header_verdict([top, *rows], wanted) is False
        return not is_title, 0 if is_data else header_evidence(top, wanted)

    name, start = max(tops, key=likeness)
    if sum(map(bool, sheets.values())) > 1:
        log.info("%s: reading the sheet %r alone.", path.name, name)
    rows = sheets[name][start:]
    used = [column for column in range(len(rows[0][1])) if any(cells[column] for _, cells in rows)]
    return [(number, [cells[column] for column in used]) for number, cells in rows]


def _filled_rows(grid: list[list[object]]) -> Iterator[Record]:
    for number, values in enumerate(grid, 1):
        # A spreadsheet keeps 7 as 7.0.
        cells = [str(int(value) if isinstance(value, float) and value.is_integer() else value) for value in values]
        if any(map(str.strip, cells)):
            yield number, cells


def arrow_table(paths: Sequence[Path]) -> Table:
    """Open Parquet or Arrow files in constant memory. A class that `datasets` stored as a number gets its name."""

    def rows() -> Iterator[Mapping[str, object]]:
        for path in paths:
            with _open_arrow(path) as (schema, batches):
                stored = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
                features = stored.get("info", {}).get("features", {})
                classes = {
                    name: kind.get("feature", kind).get("names")
                    for name, kind in features.items()
                    if isinstance(kind, dict)
                }
                for batch in batches:
                    for cells in zip(*map(_arrow_values, batch.columns), strict=True):
                        row = dict(zip(schema.names, cells, strict=True))
                        yield with_class_names(row, classes)

    with _open_arrow(paths[0]) as (schema, _):
        names = [name for name in schema.names if not name.startswith("__index_level_")]
    return Table(paths[0], names, lambda: enumerate(rows(), 1), "row")


def with_class_names(row: Mapping[str, Data], classes: Mapping[str, Sequence[str] | None]) -> dict[str, Data]:
    """Replace the numbers of those `classes` in a row with their names, also within lists."""

    def name_of(value: Data, names: Sequence[str] | None) -> Data:
        if names and isinstance(value, list):
            return [name_of(each, names) for each in value]
        return (names[value] if value in range(len(names)) else None) if names else value

    return {column: name_of(value, classes.get(column)) for column, value in row.items()}


def _arrow_values(column: Data) -> list[object]:
    """List a column's values. What Python's types cannot hold, such as nanoseconds, comes as Arrow prints it."""
    with suppress(ValueError, OverflowError, KeyError):
        return list(column.to_pylist())
    if column.type in ("string", "large_string"):
        return [value and value.decode(errors="backslashreplace") for value in column.cast("large_binary").to_pylist()]
    printed = (column.slice(at, 1).to_string(skip_new_lines=True) for at in range(len(column)))
    return [None if value == "[null]" else value[1:-1] for value in printed]


@contextmanager
def _open_arrow(path: Path) -> Iterator[tuple[Data, Iterator[Data]]]:
    pyarrow = require("pyarrow", "Reading Parquet and Arrow files", "tables")
    try:
        with path.open("rb") as file:
            start = file.peek(6)
            if start.startswith(b"PAR1") or path.suffix.lower() in (".parquet", ".pq"):
                table = require("pyarrow.parquet", "Reading Parquet", "tables").ParquetFile(file)
                yield table.schema_arrow, table.iter_batches(1024)
            elif start.startswith(b"ARROW1"):
                reader = pyarrow.ipc.open_file(file)
                yield reader.schema, map(reader.get_batch, range(reader.num_record_batches))
            else:
                reader = pyarrow.ipc.open_stream(file)
                yield reader.schema, iter(reader)
    except (OSError, pyarrow.ArrowException) as error:
        raise HaltwiseError(
            f"Could not read {path} as Parquet or Arrow ({first_line(error)}). Check that it is whole."
        ) from error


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


def _listed(values: Sequence[object]) -> Sequence[object]:
    return values.tolist() if hasattr(values, "tolist") else values


def _json_writer(file: TextIO) -> Write:
    encoder = json.JSONEncoder(ensure_ascii=False, default=lambda scalar: scalar.item())

    def write(columns: Columns) -> None:
        for row in zip(*map(_listed, columns.values()), strict=True):
            record = dict(zip(columns, row, strict=True))
            file.write(encoder.encode(record) + "\n")

    return write


def _delimited_writer(file: TextIO, separator: str) -> Write:
    writer = csv.writer(file, delimiter=separator, lineterminator="\n")
    names: list[str] = []

    def write(columns: Columns) -> None:
        if not names:
            names.extend(columns)
            writer.writerow(map(_cell, names))
        writer.writerows(zip(*(map(_cell, _listed(columns[name])) for name in names), strict=True))

    return write


def with_fields(row: Mapping[str, object]) -> dict[str, object]:
    """Give the row's cells and, named `outer.inner`, the fields of those that are records."""
    cells = dict(row)
    for outer, record in row.items():
        if isinstance(record, dict) and not is_picture(record):
            cells |= {f"{outer}.{inner}": value for inner, value in with_fields(record).items()}
    return cells


def cell_of(row: Mapping[str, object], name: str) -> object:
    return row[name] if name in row else with_fields(row).get(name)


def plain_cell(value: object) -> object:
    """Convert a cell to a value that JSON can hold."""
    if value is None or value != value:  # Python writes a missing value to JSON as NaN
        return None
    if is_picture(value):
        return str(value["path"] or "")
    return value if isinstance(value, str | int | float) else json.loads(json.dumps(value, default=str))


def is_picture(value: object) -> TypeGuard[dict[str, Data]]:
    """Tell whether a value is an image as Hugging Face `datasets` stores one."""
    return isinstance(value, dict) and value.keys() == {"bytes", "path"}


def as_text(value: object) -> str:
    return value if isinstance(value, str) else "" if value is None else json.dumps(value, ensure_ascii=False)


def _cell(value: object) -> object:
    """Prepare a value for CSV. An apostrophe keeps a spreadsheet from running text that starts like a formula."""
    if not isinstance(value, str):
        return as_text(value) if isinstance(value, (list, dict, bool)) else value
    if "\r" in value:  # The csv module leaves a lone carriage return unquoted.
        value = RETURN.sub("\n", value)
    return f"'{value}" if FORMULA.match(value) else value
