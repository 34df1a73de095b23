"""The experiments' figures."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from haltwise.inference.errors import require
from haltwise.inference.files import replacing


@contextmanager
def drawing(path: Path, width: float, height: float) -> Iterator[Any]:
    """A matplotlib figure of that many inches, which is then saved to `path`."""
    figure = require("matplotlib.figure", "The plot", "plots").Figure(figsize=(width, height), layout="constrained")
    yield figure
    with replacing(path) as scratch:
        figure.savefig(scratch, dpi=110)
