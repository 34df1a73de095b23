"""Notes and progress bars. Both go to standard error, which leaves standard output to results."""

import logging
import time
from collections.abc import Iterable, Iterator, Sized
from typing import TypeVar

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

T = TypeVar("T")

log = logging.getLogger("haltwise")
console = Console(stderr=True, highlight=False)

SECONDS_BETWEEN_NOTES = 20


def track(items: Iterable[T], description: str, total: int | None = None) -> Iterator[T]:
    """Yield `items` under a progress bar or, away from a terminal, with a log line now and then."""
    if total is None and isinstance(items, Sized):
        total = len(items)
    if console.is_terminal:
        columns = (*Progress.get_default_columns(), MofNCompleteColumn())
        with Progress(*columns, console=console, transient=True, redirect_stdout=False, refresh_per_second=2) as bar:
            yield from bar.track(items, total=total, description=description, update_period=0.5)
        return
    noted = time.monotonic()
    for done, item in enumerate(items, 1):
        yield item
        if time.monotonic() - noted > SECONDS_BETWEEN_NOTES:
            log.info("%s: %d%s", description, done, f" of {total}" if total else "")
            noted = time.monotonic()
