"""The labels in a table's cells: one for each row, or several."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from statistics import median
from typing import NoReturn
from unicodedata import normalize

from haltwise.data.columns import ROWS_TO_REPEAT, SCORE_NAMES, is_number, plain_name
from haltwise.data.samples import Labels, Need, as_list, as_tags, parts_of
from haltwise.data.tables import Row, Table, as_text, cell_of, plain_cell
from haltwise.inference.errors import HaltwiseError, warn

SPREADSHEET_ERRORS = {"#N/A", "#NAME?", "#VALUE!", "#REF!", "#DIV/0!", "#NUM!", "#NULL!"}
FLAGS = {"1": 1, "1.0": 1, "true": 1, "yes": 1, "0": 0, "0.0": 0, "false": 0, "no": 0, "": 0}
#: What people and programs write where they have no label.
NO_VALUE = {"n/a", "na", "nan", "null", "none", "?", "-", *map(str.lower, SPREADSHEET_ERRORS)}
UNSCORED = {"-1", "-1.0"}
#: A column is of flags if it has this many for each other value. Counts have fewer.
FLAGS_FOR_EACH_OTHER = 2
#: If a smaller share of the rows have several labels, those may be slips.
FEW_WITH_SEVERAL = 0.02
#: A word for no value is no class if it has less than these shares of all rows, and of a typical class's rows.
RARE_AMONG_ROWS = 0.02
RARE_AMONG_CLASSES = 0.1


def read_labels(table: Table, rows: Sequence[Row], name: str, need: Need, output: str | None) -> Labels | None:
    """Read a column's labels for a kind of `output`. With none, they are sets if any row has several."""
    cells = [cell_of(row, name) for _, row in rows]
    each = list(map(_label_names, cells))
    if need in ("optional", "any") and not any(each):
        return None
    lists = list(map(as_list, cells))
    if output in (None, "tokens") and (tags := as_tags([" ".join(names) or None for names in each])):
        return tags if all(tags) or need in ("partial", "any") else _refuse_empty(table, rows, name, each)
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
        if output is None:
            _check_sets(table, rows, each, several)
        if errors := [row for row, cell in enumerate(cells) if isinstance(cell, str) and cell in SPREADSHEET_ERRORS]:
            raise _bad_cell("labels", table, rows[errors[0]], name, "Mend or remove that row")
        # A blank cell is a row to which no label applies. One that is not there at all was never labelled.
        sets = [_label_set(*row) for row in zip(cells, each, lists, strict=True)]
        may_lack = need in ("partial", "any")
        return [None if cell is None and may_lack else own for cell, own in zip(cells, sets, strict=True)]
    if [] in each and not (need in ("partial", "any") and any(each)):
        _refuse_empty(table, rows, name, each)
    if several:
        raise HaltwiseError(
            f"Expected at most one label in column {name!r} at {table.unit} {rows[several[0]][0]} of {table.path}, but "
            f"found {', '.join(each[several[0]])[:60]!r}. These are multi-label data, and the output is {output}: keep "
            "one label a row, or pass --no-labels."
        )
    labels = [next(iter(names), "") for names in each]
    if output in (None, "score"):
        _check_numbers(table, rows, name, labels, output)
    if output is None:
        _check_no_value(table, rows, name, labels)
    if output is None and (joined := _perhaps_joined(each)):
        warn(f"The label {joined[0]!r} in {table.path} is read as one. If it joins several, pass --output multi-label.")
    return [tuple(names) if len(names) > 1 else next(iter(names), None) for names in each]


def flagged_labels(table: Table, rows: Sequence[Row], names: Sequence[str], need: Need) -> Labels:
    """Read a column of 0 and 1 for each label. Where rows may lack labels, one that is all blank or all -1 does."""
    each = [{name: _flag(row.get(name)) for name in names} for _, row in rows]
    lacks = [need in ("partial", "any") and set(cells.values()) <= {"", *UNSCORED} for cells in each]
    given = [(row, cells) for row, cells, is_lacking in zip(rows, each, lacks, strict=True) if not is_lacking]
    counts = Counter((name, FLAGS.get(cell) if cell else "") for _, cells in given for name, cell in cells.items())
    for row, cells in given:
        for name, cell in cells.items():
            # A blank often stands for 0. But where most zeros are written out, it is a label that nobody gave.
            if cell not in FLAGS or (not cell and counts[name, ""] < counts[name, 0]):
                fix = "Mend or remove that row or, if this column is no label, name each that is with --label"
                raise _bad_cell("0 or 1", table, row, name, fix)
    sets = (tuple(name for name, cell in cells.items() if FLAGS.get(cell)) for cells in each)
    return [None if is_lacking else own for own, is_lacking in zip(sets, lacks, strict=True)]


def scored_rows(table: Table, names: Sequence[str]) -> Iterator[Row]:
    """Leave out the rows with -1 in each of those columns, which marks them as never labelled."""
    unscored = [at for at, row in table.rows() if all(_flag(row.get(name)) in UNSCORED for name in names)]
    if unscored:
        warn(
            f"Leaving out {len(unscored):,} rows of {table.path} that have -1 for every label, the first at "
            f"{table.unit} {unscored[0]}."
        )
    left_out = set(unscored)
    return ((at, row) for at, row in table.rows() if at not in left_out)


def flag_columns(table: Table, names: Sequence[str]) -> list[str]:
    """Find those of `names` that hold mostly 0 and 1, if there are several. A bad cell must not hide its column."""
    lead = Counter[str]()
    for _, row in table.rows():
        for name in names:
            if (cell := _flag(row.get(name))) and cell not in NO_VALUE and cell not in UNSCORED:
                lead[name] += 1 if cell in FLAGS else -FLAGS_FOR_EACH_OTHER
    found = [name for name in names if lead.get(name, -1) >= 0]
    return found if len(found) > 1 else []


def _flag(cell: object) -> str:
    """Give a cell in lower case, and a number in its shortest form."""
    text = _with_hyphen(normalize("NFKC", as_text(plain_cell(cell))).strip().lower())
    return f"{float(text.replace(',', '.')):g}" if is_number(text) else text


def _with_hyphen(text: str) -> str:
    """Write a negative number with a hyphen. Spreadsheets in some languages write a true minus sign."""
    return plain if is_number(plain := text.replace("\N{MINUS SIGN}", "-")) else text


def _bad_cell(expected: str, table: Table, row: Row, name: str, fix: str) -> HaltwiseError:
    at, cells = row
    return HaltwiseError(
        f"Expected {expected} in column {name!r} at {table.unit} {at} of {table.path}, but found "
        f"{cell_of(cells, name)!r:.40}. {fix}."
    )


def _refuse_empty(table: Table, rows: Sequence[Row], name: str, each: list[list[str]]) -> NoReturn:
    raise HaltwiseError(
        f"Expected a label in column {name!r} on every row of {table.path}, but found {each.count([])} empty, the "
        f"first at {table.unit} {rows[each.index([])][0]}. Fill in blanks and error cells, or remove those rows. "
        "If a row may have no label, pass --output multi-label."
    )


def refuse_slips(several: int, rows: int, first: str) -> None:
    """Refuse data in which so few rows have `several` labels that those may be slips. `first` says where one is."""
    if 0 < several < FEW_WITH_SEVERAL * rows:
        raise HaltwiseError(
            f"Expected one label on every row or several on many, but only {several} of {rows:,} rows have several, "
            f"the first at {first}. Mend them or, if they are meant so, pass --output multi-label."
        )


def _check_sets(table: Table, rows: Sequence[Row], each: Sequence[list[str]], several: Sequence[int]) -> None:
    """Refuse what only looks like sets of labels: a few slips, or a start and an end on every row."""
    refuse_slips(len(several), len(rows), f"{table.unit} {rows[several[0]][0]} of {table.path}")
    pairs = [re.fullmatch(r"\W*(\d+)\W+(\d+)\W*", " ".join(names)) for names in each]
    if len(rows) >= ROWS_TO_REPEAT and all(pair and int(pair[1]) <= int(pair[2]) for pair in pairs):
        raise HaltwiseError(
            f"Expected classes in {table.path}, but every label is two rising numbers, as the offsets of a span are. "
            "Pass --no-labels or, if they are the ids of labels, --output multi-label."
        )


def _check_numbers(table: Table, rows: Sequence[Row], name: str, labels: Sequence[str], output: str | None) -> None:
    """Refuse what would pass for a class among numbers: a stray word, the -1 of an unlabelled row, or ids."""
    counts = Counter(filter(None, labels))
    words = [label for label in counts if not is_number(label)]
    fix = "Mend or remove such rows or, if that is a class, pass --output single-label"
    strays = [word for word in words if word.lower() in NO_VALUE or counts[word] == 1]
    are_few = len(counts) > len(words) + 1 and 4 * sum(counts[word] for word in words) <= counts.total()
    if strays and strays == words and are_few:
        raise _bad_cell("a number, as on the other rows,", table, rows[labels.index(words[0])], name, fix)
    others = counts.keys() - UNSCORED
    if output is not None or not all(re.fullmatch(r"\d+(\.0)?", label) for label in others):
        return
    # Beside 0 and 1 alone, -1 is the negative class.
    if len(others) < len(counts) and max(map(float, others), default=0) > 1:
        first = next(row for row, label in zip(rows, labels, strict=True) if label in UNSCORED)
        raise _bad_cell("a class from 0 up", table, first, name, fix)
    if len(counts) == counts.total() >= ROWS_TO_REPEAT:
        raise HaltwiseError(
            f"Expected classes in column {name!r} of {table.path}, but no number repeats, as with ids. Name another "
            "column with --label, pass --no-labels or, if they are scores, pass --output score."
        )


def _check_no_value(table: Table, rows: Sequence[Row], name: str, labels: Sequence[str]) -> None:
    """Refuse a word such as n/a that is too rare to be a class."""
    counts = Counter(label.lower() for label in labels if label)
    typical = median([count for label, count in counts.items() if label not in NO_VALUE] or [0])
    fewest = min(RARE_AMONG_ROWS * counts.total(), RARE_AMONG_CLASSES * typical)
    for row, label in zip(rows, map(str.lower, labels), strict=True):
        if label in NO_VALUE and counts[label] < fewest:
            fix = (
                f"It is on only {counts[label]} of {len(rows):,} rows, as a missing label would be. Mend or remove "
                "such rows or, if that is a class, pass --output single-label"
            )
            raise _bad_cell("a class", table, row, name, fix)


def _label_set(cell: object, names: list[str], listed: list[object] | None) -> tuple[str, ...]:
    """Read a cell's set of labels. Only a plain text is split, since a name in a list may have its own comma."""
    if listed is not None:
        return tuple(_label_names(listed))
    return tuple(parts_of(names[0]) if names and isinstance(cell, str) else names)


def _with_several(column: str, each: Sequence[list[str]], lists: Sequence[list[object] | None]) -> list[int]:
    """Find the rows with several labels. A text joins several if each part is a number, or stands alone too."""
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
    """Find the labels of several parts, of which one is a name that another label has too."""
    parts = {names[0]: set(map(str, parts_of(names[0]))) for names in each if names}
    counts = Counter(name for names in parts.values() for name in names if any(map(str.isalpha, name)))
    return [label for label, names in parts.items() if len(names) > 1 and any(counts[name] > 1 for name in names)]


def _have_decimal_commas(column: str, labels: set[str]) -> bool:
    """Tell whether labels such as 4,5 are scores. As a pair of ids, nobody would write 4,05 or 4,4."""
    if not all(re.fullmatch(r"\d+,\d+", label) for label in labels):
        return False
    return plain_name(column) in SCORE_NAMES or any(re.fullmatch(r"(\d+),(\1|0\d+)", label) for label in labels)


def _label_names(value: object) -> list[str]:
    """Read the labels in a cell, which annotation tools wrap in a list, in a record, or as a score for each class."""
    if isinstance(value, dict) and all(isinstance(score, int | float) and 0 <= score <= 1 for score in value.values()):
        value = [name for name, score in value.items() if score > 0.5]
    if isinstance(value, dict) and value.keys() == {"choices"}:
        value = value["choices"]
    if isinstance(value, dict):
        raise HaltwiseError(f"Expected a label, but found the record {value!r:.60}. Pass --label COLUMN.FIELD.")
    if isinstance(value, list):
        return [name for part in value for name in _label_names(part)]
    name = _with_hyphen(normalize("NFC", as_text(plain_cell(value)).strip()))
    return [name] if name and name not in SPREADSHEET_ERRORS else []
