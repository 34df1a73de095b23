"""Excel and OpenDocument workbooks."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from haltwise.data.columns import header_evidence
from haltwise.data.delimited import LONGEST_TITLE
from haltwise.inference.errors import HaltwiseError, first_line, require
from haltwise.inference.progress import log

EXTENSIONS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")

#: Each row's number, and its cells.
Rows = list[tuple[int, list[str]]]


def read_sheet(path: Path, wanted: Sequence[str]) -> Rows:
    """The header and the filled rows below it, from the first sheet whose header names a text or a label best."""
    calamine = require("python_calamine", "Reading Excel files", "tables")
    try:
        with calamine.load_workbook(path) as book:
            sheets = {name: _filled(book.get_sheet_by_name(name).to_python(False)) for name in book.sheet_names}
    except (OSError, calamine.CalamineError) as error:
        raise HaltwiseError(f"Could not read the Excel file {path} ({first_line(error)}). Save it again.") from error
    tops = [(name, at) for name, rows in sheets.items() for at in range(min(len(rows), LONGEST_TITLE + 1))]
    if not tops:
        raise HaltwiseError(f"Expected a table in {path}, but its sheets are empty.")

    def likeness(place: tuple[str, int]) -> tuple[bool, int]:
        """A title fills fewer cells than the rows below it."""
        rows = sheets[place[0]][place[1] :]
        is_full = all(sum(map(bool, rows[0][1])) >= sum(map(bool, cells)) - 1 for _, cells in rows[1:4])
        is_title = sum(map(bool, rows[0][1])) == 1 and any(sum(map(bool, cells)) > 1 for _, cells in rows[1:4])
        return is_full and not is_title, header_evidence(rows[0][1], wanted)

    name, start = max(tops, key=likeness)
    if sum(map(bool, sheets.values())) > 1:
        log.info("%s: reading the sheet %r alone.", path.name, name)
    rows = sheets[name][start:]
    used = [column for column in range(len(rows[0][1])) if any(cells[column] for _, cells in rows)]
    return [(number, [cells[column] for column in used]) for number, cells in rows]


def _filled(grid: list[list[Any]]) -> Rows:
    rows = ((number, list(map(_shown, cells))) for number, cells in enumerate(grid, 1))
    return [(number, cells) for number, cells in rows if any(map(str.strip, cells))]


def _shown(value: Any) -> str:
    """A spreadsheet keeps 7 as 7.0."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)
