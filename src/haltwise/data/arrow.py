"""Parquet and Arrow files, which are also what Hugging Face `datasets` saves."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from haltwise.inference.errors import HaltwiseError, first_line, require

EXTENSIONS = (".parquet", ".pq", ".arrow", ".feather")
ROWS = 1024


def read_columns(path: Path) -> list[str]:
    with _opened(path) as (schema, _):
        return [name for name in schema.names if not name.startswith("__index_level_")]


def read_rows(paths: Sequence[Path]) -> Iterator[dict[str, Any]]:
    """In constant memory. Where `datasets` stored a class as its number, it is given by its name."""
    for path in paths:
        with _opened(path) as (schema, batches):
            stored = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
            classes = {name: dict(enumerate(kind["names"])) for name, kind in stored.items() if "names" in kind}
            for batch in batches:
                for row in batch.to_pylist():
                    yield row | {name: names.get(row[name]) for name, names in classes.items() if name in row}


@contextmanager
def _opened(path: Path) -> Iterator[tuple[Any, Iterator[Any]]]:
    pyarrow = require("pyarrow", "Reading Parquet and Arrow files", "tables")
    try:
        with path.open("rb") as file:
            start, _ = file.read(6), file.seek(0)
            if start.startswith(b"PAR1") or path.suffix.lower() in EXTENSIONS[:2]:
                table = require("pyarrow.parquet", "Reading Parquet", "tables").ParquetFile(file)
                yield table.schema_arrow, table.iter_batches(ROWS)
            elif start == b"ARROW1":
                reader = pyarrow.ipc.open_file(file)
                yield reader.schema, map(reader.get_batch, range(reader.num_record_batches))
            else:
                reader = pyarrow.ipc.open_stream(file)
                yield reader.schema, iter(reader)
    except (OSError, pyarrow.ArrowException) as error:
        raise HaltwiseError(
            f"Could not read {path} as Parquet or Arrow ({first_line(error)}). Check that it is whole."
        ) from error
