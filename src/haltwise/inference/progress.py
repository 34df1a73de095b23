"""Notes and progress bars. Both go to standard error, which leaves standard output to results."""

import logging
import math
import threading
from collections.abc import Iterable, Iterator, Sized
from time import monotonic
from typing import TypeVar

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TextColumn

T = TypeVar("T")

log = logging.getLogger("haltwise")
console = Console(stderr=True, highlight=False)

SECONDS_BETWEEN_REDRAWS = 1
SECONDS_BETWEEN_NOTES = 20


class Steps:
    """Counts the steps of a long command aloud."""

    def __init__(self, total: int) -> None:
        self.total = total
        self.current = 0

    def begin(self, description: str) -> None:
        self.current += 1
        log.info("Step %d of %d: %s", self.current, self.total, description)


def track(items: Iterable[T], description: str, total: int | None = None) -> Iterator[T]:
    """Yield `items`. A loop that lasts gets a progress bar or, away from a terminal, a log line now and then."""
    if total is None and isinstance(items, Sized):
        total = len(items)
    start = monotonic()
    shown = start
    bar = None
    try:
        for done, item in enumerate(items, 1):
            yield item
            now = monotonic()
            if now - shown < SECONDS_BETWEEN_REDRAWS or done == total:
                continue
            status = _status(done, total, now - start)
            if console.is_terminal:
                if bar is None:
                    bar = _bars.add(description, total)
                _bars.update(bar, done, status)
                shown = now
            elif now - shown >= SECONDS_BETWEEN_NOTES:
                log.info("%s: %s", description, status)
                shown = now
    finally:
        if bar is not None:
            _bars.remove(bar)


def _status(done: int, total: int | None, elapsed: float) -> str:
    if total is None or done > total:
        return f"{done} done in {_duration(elapsed)}"
    return f"{done} of {total}, about {_duration(elapsed / done * (total - done))} left"


def _duration(seconds: float) -> str:
    if seconds < 100:
        return f"{math.ceil(seconds)} s"
    if seconds < 100 * 60:
        return f"{seconds / 60:.0f} min"
    return f"{seconds / 3600:.1f} h"


class _Bars:
    """One display for all loops. Bars may come and go in any order, which nested displays do not allow."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.display = Progress()

    def add(self, description: str, total: int | None) -> TaskID:
        with self.lock:
            if not self.display.tasks:
                name = TextColumn("{task.description}", markup=False)
                columns = (name, BarColumn(), TextColumn("{task.fields[status]}"))
                self.display = Progress(
                    *columns, console=console, transient=True, redirect_stdout=False, auto_refresh=False
                )
                self.display.start()
            return self.display.add_task(description, total=total, status="")

    def update(self, bar: TaskID, done: int, status: str) -> None:
        self.display.update(bar, completed=done, status=status, refresh=True)

    def remove(self, bar: TaskID) -> None:
        with self.lock:
            if len(self.display.tasks) == 1:
                self.display.stop()
            self.display.remove_task(bar)
            self.display.refresh()


_bars = _Bars()
