"""Asking for the few labels that decide a certificate, and taking them back.

Where a rule gives the reference's answer it loses no accuracy, whatever the label. So only the other rows need one.
"""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from unicodedata import normalize

import torch

from haltwise.data.samples import Samples, as_labels
from haltwise.data.sources import read_samples
from haltwise.data.tables import as_text, write_table
from haltwise.fitting.rows import HeldOutRows
from haltwise.fitting.split import one_of_each
from haltwise.inference.errors import HaltwiseError
from haltwise.inference.ranking import Query
from haltwise.prediction.tables import Table, out_of_the_way
from haltwise.stopping.rules import Rule

#: A spreadsheet may change a few cells, so labels are refused only if more than this share of their rows differ.
OTHER_DATA = 0.2
#: About this many random rows are asked for too, up to a share of all. They show labels that are numbered otherwise.
CHECKS = 40
MOST_CHECKS = 0.1


def write_to_label(path: Path, data: Samples, held_out: HeldOutRows, rules: Sequence[Rule]) -> int:
    """Write each input of `data` that lacks a label and whose answer any of the `rules` changes, and count them."""
    draws = torch.rand(len(held_out.samples), generator=torch.Generator().manual_seed(0))
    changes = draws < min(CHECKS / len(draws), MOST_CHECKS)
    for outcome in held_out.trace(rules).outcomes.values():
        assert outcome.changed is not None
        changes |= outcome.changed
    changed = {*held_out.samples.take(changes.nonzero()[:, 0]).hashes()}
    labels = data.labels or [None] * len(data)
    hashes = data.hashes()
    rows = one_of_each((row for row in range(len(data)) if hashes[row] in changed and labels[row] is None), hashes)
    added: Table = {"row": [row + 1 for row in rows], "label": [""] * len(rows)}
    shown = {name: [values[row] for row in rows] for name, values in _shown(data).items()}
    with write_table(path) as write:
        write({**out_of_the_way(shown, added, announce=True), **added})
    return len(rows)


def with_labels(data: Samples, source: object, encoding: str | None, output: str) -> Samples:
    """Give `data` the labels of a file from `write_to_label`, or of a sequence with a label or None for each row."""
    if not isinstance(source, str | Path):
        return replace(data, labels=as_labels(source, len(data), partial=True))
    # Here a blank cell is a row that was not labelled, never an empty set. So the cells are read as they are.
    kind = "tokens" if output in ("multi-label", "ranking") else output
    file = read_samples(source, labels="partial", text="row", label="label", encoding=encoding, output=kind)
    numbers = [re.fullmatch(r"\s*(\d+)(\.0+)?\s*", text) for text in file.items]
    rows = [int(number[1]) - 1 if number else -1 for number in numbers]
    if strays := [text for text, row in zip(file.items, rows, strict=True) if not 0 <= row < len(data)]:
        raise HaltwiseError(
            f"Expected numbers from 1 to {len(data):,} in the column 'row' of {source}, but found {strays[0]!r}. Pass "
            "the data that --to-label was given."
        )
    _check_same_rows(data, file, rows, source)

    given: dict[int, object] = {}
    for row, label in zip(rows, file.labels or (), strict=True):
        if label is not None and given.setdefault(row, label) != label:
            raise HaltwiseError(f"{source} labels row {row + 1} both {given[row]!r} and {label!r}. Keep one.")
    own = data.labels or [None] * len(data)
    hashes = data.hashes()
    of_copies = {hashes[row]: label for row, label in given.items()}
    merged = []
    for row, label in enumerate(own):
        merged.append(given.get(row, of_copies.get(hashes[row]) if label is None else _as_cell(label)))
    return replace(data, labels=as_labels(merged, len(data), partial=True))


def _as_cell(label: object) -> object:
    return label if isinstance(label, tuple) else str(label)


def _shown(data: Samples) -> dict[str, Sequence[object]]:
    """Make the columns that a person needs to see in order to label a row."""
    if data.columns or data.kind == "tensor":
        return dict(data.columns)
    if data.kind == "image":
        return {"file": [str(item) if isinstance(item, Path) else "" for item in data.items]}
    if isinstance(data.items[0], str):
        return {"text": data.items}
    names = ("query", "documents") if isinstance(data.items[0], Query) else ("text", "text_pair")
    return dict(zip(names, zip(*data.items, strict=True), strict=False))


def _check_same_rows(data: Samples, file: Samples, rows: Sequence[int], source: object) -> None:
    """Check that the labels' `file` has the rows of `data`, by the column that holds the most text.

    Labels joined to other rows would certify anything.
    """
    shown = _shown(data)
    shared = [name for name in shown if name in file.columns and name not in ("row", "label")]
    if not shared:
        return
    name = max(shared, key=lambda name: sum(len(as_text(value)) for value in file.columns[name]))
    pairs = zip(rows, file.columns[name], strict=True)
    different = [row for row, value in pairs if _letters(value) != _letters(shown[name][row])]
    if len(different) > OTHER_DATA * len(rows):
        raise HaltwiseError(
            f"Expected {source} to hold rows of these data, but {len(different)} of its {len(rows)} have another "
            f"{name!r}, as row {different[0] + 1} does. Pass the data that --to-label was given, in the same order."
        )


def _letters(value: object) -> str:
    return re.sub(r"[\W_]", "", normalize("NFKC", as_text(value)))
