"""The labels in a table's cells: one for each row, or several."""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import islice
from unicodedata import normalize

from haltwise.data.columns import SCORE_NAMES, plain_name
from haltwise.data.samples import Labels, Need, as_list, is_missing, parts_of
from haltwise.data.tables import Row, Table, as_text, cell_of, plain_cell
from haltwise.inference.errors import HaltwiseError, warn

SPREADSHEET_ERRORS = {"#N/A", "#NAME?", "#VALUE!", "#REF!", "#DIV/0!", "#NUM!", "#NULL!"}
FLAGS = {"1": 1, "1.0": 1, "true": 1, "yes": 1, "0": 0, "0.0": 0, "false": 0, "no": 0, "": 0}
#: If a smaller share of the rows have several labels, those may be slips.
FEW_WITH_SEVERAL = 0.01


def read_labels(table: Table, rows: Sequence[Row], name: str, need: Need, output: str | None) -> Labels | None:
    """For a kind of `output`. With none, the labels are sets if any row has several."""
    cells = [cell_of(row, name) for _, row in rows]
    each = list(map(_label_names, cells))
    if need in ("optional", "any") and not any(each):
        return None
    lists = list(map(as_list, cells))
    several = [] if output in ("tokens", "ranking") else _with_several(name, each, lists)
    are_decimals = all(re.fullmatch(r"\d+,\d+", " ".join(each[row])) for row in several)
    if are_decimals and output == "score":
        several = []
    if are_decimals and output is None and len(several) > len(rows) / 2:
        raise HaltwiseError(
            f"The label {each[several[0]][0]} in {table.path} may be a score or two ids. Pass --output score or "
            "multi-label, or write a decimal point."
        )
    if output == "multi-label" or (several and output is None):
        if output is None and len(several) < FEW_WITH_SEVERAL * len(rows):
            warn(
                f"{len(several)} rows of {table.path} have several labels, the first at {table.unit} "
                f"{rows[several[0]][0]}, so the data are read as multi-label. If those are slips, mend them."
            )
        # A blank cell is a row to which no label applies. One that is not there at all was never labelled.
        sets = [_label_set(*row) for row in zip(cells, each, lists, strict=True)]
        may_lack = need in ("partial", "any")
        return [None if cell is None and may_lack else own for cell, own in zip(cells, sets, strict=True)]
    if [] in each and not (need in ("partial", "any") and any(each)):
        raise HaltwiseError(
            f"Expected a label in column {name!r} on every row of {table.path}, but found {each.count([])} empty, the "
            f"first at {table.unit} {rows[each.index([])][0]}. Fill in blanks and error cells, or remove those rows. "
            "If a row may have no label, pass --output multi-label."
        )
    if several:
        raise HaltwiseError(
            f"Expected at most one label in column {name!r} at {table.unit} {rows[several[0]][0]} of {table.path}, but "
            f"found {', '.join(each[several[0]])[:60]!r}. These are multi-label data, and the output is {output}: keep "
            "one label a row, or pass --no-labels."
        )
    if output is None and (joined := _perhaps_joined(each)):
        warn(f"The label {joined[0]!r} in {table.path} is read as one. If it joins several, pass --output multi-label.")
    return [tuple(names) if len(names) > 1 else next(iter(names), None) for names in each]


def flagged_labels(table: Table, rows: Sequence[Row], names: Sequence[str], need: Need) -> Labels:
    """From a column of 0 and 1 for each label. Where rows may lack labels, one that is all blank does."""
    labels: list[tuple[str, ...] | None] = []
    for at, row in rows:
        flags = {name: FLAGS.get(as_text(plain_cell(row.get(name))).strip().lower()) for name in names}
        for name in (name for name, flag in flags.items() if flag is None):
            raise HaltwiseError(
                f"Expected 0 or 1 in column {name!r} at {table.unit} {at} of {table.path}, but found "
                f"{row.get(name)!r:.40}. Mend or remove that row."
            )
        is_blank = need in ("partial", "any") and all(is_missing(row.get(name)) for name in names)
        labels.append(None if is_blank else tuple(name for name, flag in flags.items() if flag))
    return labels


def flag_columns(table: Table, names: Sequence[str]) -> list[str]:
    """Those of `names` that begin with 0 and 1 alone, if there are several."""
    top = [row for _, row in islice(table.rows(), 200)]
    cells = {name: {as_text(plain_cell(row.get(name))).strip().lower() for row in top} for name in names}
    found = [name for name, values in cells.items() if values <= FLAGS.keys() and values != {""}]
    return found if len(found) > 1 else []


def _label_set(cell: object, names: list[str], listed: list[object] | None) -> tuple[str, ...]:
    """Only a plain text is split, since a name in a list may have a comma of its own."""
    if listed is not None:
        return tuple(_label_names(listed))
    return tuple(parts_of(names[0]) if names and isinstance(cell, str) else names)


def _with_several(column: str, each: Sequence[list[str]], lists: Sequence[list[object] | None]) -> list[int]:
    """The rows that have several labels. A text joins several if each of its parts is a number, or stands alone too."""
    parts = {names[0]: list(map(str, parts_of(names[0]))) for names in each if names}
    alone = {names[0] for names in parts.values() if len(names) == 1}
    alone |= {name for names in parts.values() if all(map(str.isdecimal, names)) for name in names}
    joint = {label for label, names in parts.items() if len(names) > 1 and alone.issuperset(names)}
    if _have_decimal_commas(column, joint):
        joint = set()
    return [
        row
        for row, names in enumerate(each)
        if len(lists[row] or names) > 1 or (lists[row] is None and joint.intersection(names))
    ]


def _perhaps_joined(each: Sequence[list[str]]) -> list[str]:
    """The labels of several parts, of which one is a name that another label has too."""
    parts = {names[0]: set(map(str, parts_of(names[0]))) for names in each if names}
    counts = Counter(name for names in parts.values() for name in names if any(map(str.isalpha, name)))
    return [label for label, names in parts.items() if len(names) > 1 and any(counts[name] > 1 for name in names)]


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
    name = normalize("NFC", as_text(plain_cell(value)).strip())
    return [name] if name and name not in SPREADSHEET_ERRORS else []
