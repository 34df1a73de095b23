"""Giving each of a session's threads its own part of a batch.

Threads that share every operator wait for one another and pass values between their caches. With rows of their own
they do neither. The parts run on the session's own threads, so there is no second copy of the weights.
"""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from queue import Empty, SimpleQueue
from threading import Lock
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

T = TypeVar("T")
Feeds = Mapping[str, NDArray[Any]]

#: With fewer rows for each thread, unlike rows would leave threads idle.
FEWEST_ROWS = 2
#: Rows of their own gain threads about this factor. If one's part is so much above the mean, all share the whole batch.
GAIN = 1.3
#: What a query costs is known only once it has run, so each thread takes about this many parts, one after another.
TURNS = 4
#: After Ctrl-C, a part that is still running gets this long to end.
INTERRUPTED_SECONDS = 30


class Streams:
    """Runs batches in an ONNX Runtime session with so many `threads`. Its inputs and outputs all have rows first."""

    def __init__(self, runtime: Any, threads: int) -> None:
        self.runtime = runtime
        self.threads = threads
        self.process = os.getpid()
        self.taken = Lock()

    def run(self, outputs: Sequence[str], feeds: Feeds, queries: NDArray[Any] | None = None) -> list[NDArray[Any]]:
        """Give the same `outputs` as the session's `run` does. Rows of one of the `queries` stay together."""
        parts = deal(feeds, self.threads) if queries is None else by_query(feeds, queries, self.threads)
        # A forked process has none of the threads, and a second caller's parts would queue behind the first's.
        if len(parts) < 2 or os.getpid() != self.process or not self.taken.acquire(blocking=False):
            return list(self.runtime.run(outputs, feeds))
        try:
            answers = self._at_once(outputs, [{name: _take(x, rows) for name, x in feeds.items()} for rows in parts])
        finally:
            self.taken.release()
        return [_joined(column, parts) for column in zip(*answers, strict=True)]

    def _at_once(self, outputs: Sequence[str], parts: Sequence[Feeds]) -> list[list[NDArray[Any]]]:
        """Run the parts in this thread and in those of the session, each of which takes the next when it is free."""
        waiting = list(range(len(parts)))
        answers: dict[int, list[NDArray[Any]]] = {}
        started: dict[int, SimpleQueue[list[NDArray[Any]]]] = {}
        try:
            while waiting:
                own = waiting.pop()
                # Parts are handed out only between this thread's own, so each other thread gets one to spare.
                while sum(each.empty() for each in started.values()) < self._handed_out(len(waiting)):
                    at = waiting.pop()
                    queue: SimpleQueue[list[NDArray[Any]]] = SimpleQueue()
                    # `put` ignores its further arguments. A callback in Python could be left waiting for the
                    # interpreter's lock while the session is closed, and hang. The last one keeps the arrays alive.
                    self.runtime.run_async(outputs, parts[at], queue.put, parts[at])
                    started[at] = queue
                answers[own] = self.runtime.run(outputs, parts[own])
        finally:
            answers.update(zip(started, _waited([*started.values()]), strict=True))
        # A part that failed has no outputs. It runs again here, to raise its error.
        return [answers[at] or self.runtime.run(outputs, part) for at, part in enumerate(parts)]

    def _handed_out(self, waiting: int) -> int:
        """Count the parts that the other threads should hold. A spare one must leave this thread another too."""
        return (self.threads - 1) * min(waiting, 2)


def _waited(queues: Sequence[SimpleQueue[T]]) -> list[T]:
    """Take one item from each queue. Ctrl-C is raised only after that, since a process crashes if it ends meanwhile."""
    items: list[T] = []
    try:
        for queue in queues:
            items.append(queue.get())
    except KeyboardInterrupt:
        for queue in queues[len(items) :]:
            with suppress(Empty):  # The interrupt may have come just after the item was taken.
                queue.get(timeout=INTERRUPTED_SECONDS)
        raise
    return items


def deal(feeds: Feeds, threads: int) -> list[NDArray[np.intp]]:
    """Deal out a batch's rows to all `threads`, or to none if it is small or the parts would be uneven."""
    rows = _rows_in(feeds)
    if threads < 2 or rows < FEWEST_ROWS * threads:
        return []
    work = feeds["attention_mask"].reshape(rows, -1).sum(1) + 1 if "attention_mask" in feeds else np.ones(rows)
    owners = np.arange(rows) % threads  # By turns, since neighbours are often alike in length and difficulty.
    parts = [np.flatnonzero(owners == thread) for thread in range(threads)]
    return parts if _are_even(np.bincount(owners, work, threads)) else []


def by_query(feeds: Feeds, queries: NDArray[Any], threads: int) -> list[NDArray[np.intp]]:
    """Cut the rows into parts of whole `queries` (rows,), or into none if `threads` would be left idle."""
    starts = np.flatnonzero(np.diff(queries, prepend=queries[:1] - 1))
    if not 2 <= threads <= len(starts):
        return []
    count = min(len(starts), TURNS * threads)
    parts = np.split(np.arange(_rows_in(feeds)), starts[np.arange(1, count) * len(starts) // count])
    loads = np.zeros(threads)
    for part in reversed(parts):
        loads[loads.argmin()] += len(part)
    return parts if _are_even(loads) else []


def _are_even(loads: NDArray[Any]) -> bool:
    """Tell whether threads with these `loads` end sooner than if they all shared the whole batch."""
    return bool(loads.all() and loads.max() <= GAIN * loads.mean())


def _rows_in(feeds: Feeds) -> int:
    return max((len(each) for each in feeds.values() if each.ndim), default=0)


def _take(values: NDArray[Any], rows: NDArray[np.intp]) -> NDArray[Any]:
    return values[rows] if values.ndim else values


def _joined(values: Sequence[NDArray[Any]], parts: Sequence[NDArray[np.intp]]) -> NDArray[Any]:
    joined = np.empty((sum(map(len, parts)), *values[0].shape[1:]), values[0].dtype)
    for part, own in zip(parts, values, strict=True):
        joined[part] = own
    return joined
