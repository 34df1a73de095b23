"""From a table's rows to samples: of text, or of the images that it holds."""

import json
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any
from unicodedata import normalize

from haltwise.data.columns import choose_columns
from haltwise.data.samples import Kind, Need, Samples
from haltwise.data.tables import Row, Table, as_text
from haltwise.inference.errors import HaltwiseError
from haltwise.inference.images import Packed

ROWS_TO_GUESS_FROM = 200


def text_windows(
    table: Table, size: int | None, need: Need, text: Sequence[str], label: str | None
) -> Iterator[Samples]:
    """The table in windows of `size` rows, or whole for None. There is always a first window, if only an empty one."""
    top = [row for _, row in islice(table.rows(), ROWS_TO_GUESS_FROM)]
    head = {name: [row.get(name) for row in top] for name in table.names}
    need = need if top else "ignored"  # An empty file is refused for being so, not for its columns.
    pictures = [name for name, values in head.items() if values and _is_picture(values[0])]
    texts, target = choose_columns(head, table.path.name, need, text or pictures[:1], label)
    rows = table.rows()
    yield _samples(table, list(islice(rows, size)), texts, target, need)
    while window := list(islice(rows, size)):
        yield _samples(table, window, texts, target, need)


def _samples(table: Table, rows: list[Row], texts: list[str], target: str | None, need: Need) -> Samples:
    for at, row in rows:
        for name in (*texts, target) if target and target in row else texts:
            if name not in row or (isinstance(row[name], list | dict | bytes) and not _is_picture(row[name])):
                found = as_text(_plain(row[name]))[:60] if name in row else "no such key"
                raise HaltwiseError(
                    f"Expected one value for {name!r} at {table.unit} {at} of {table.path}, but found {found}. "
                    "Give each sample a text and at most one label."
                )
    columns = {name: [_plain(row.get(name)) for _, row in rows] for name in table.names}
    read = [list(map(as_text, columns[name])) for name in texts]
    items: Sequence[Any] = read[0] if len(read) == 1 else list(zip(*read, strict=True))
    kind: Kind = "image" if rows and _is_picture(rows[0][1][texts[0]]) else "text"
    if kind == "image":
        pictures = ((at, row[texts[0]]) for at, row in rows)
        items = [
            Packed(f"in {table.unit} {at} of {table.path}", (cell or {}).get("bytes") or b"") for at, cell in pictures
        ]
    labels = [normalize("NFC", as_text(value).strip()) for value in columns[target]] if target else []
    if target is None or (need == "optional" and not any(labels)):
        return Samples(kind, items, None, columns)
    if "" in labels:
        raise HaltwiseError(
            f"Expected a label in column {target!r} on every row of {table.path}, but found {labels.count('')} empty, "
            f"the first at {table.unit} {rows[labels.index('')][0]}. Fill them in or remove those rows."
        )
    return Samples(kind, items, labels, columns)


def _plain(value: Any) -> Any:
    """A cell as a value that JSON can hold."""
    if value is None or value != value:  # Python writes a missing value to JSON as NaN
        return None
    if _is_picture(value):
        return str(value["path"] or "")
    return value if isinstance(value, str | int | float) else json.loads(json.dumps(value, default=str))


def _is_picture(value: Any) -> bool:
    """As Hugging Face `datasets` stores an image."""
    return isinstance(value, dict) and value.keys() == {"bytes", "path"}
