"""The time that a fit may take, and the Ctrl-C that ends it early."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import monotonic

from haltwise.core.processes import Processes
from haltwise.inference.progress import log


class Budget:
    """A time limit of so many `minutes`, which starts when it is made."""

    def __init__(self, minutes: float) -> None:
        self.seconds = 60 * minutes
        self.is_interrupted = False
        self._start = monotonic()
        self._is_paused = False

    def spent(self) -> float:
        """Count the seconds that have gone, apart from pauses."""
        return monotonic() - self._start

    def left(self, processes: Processes) -> float:
        """Count the seconds that remain. All `processes` get the main one's count, and so decide alike."""
        return processes.broadcast(0.0 if self.is_interrupted else self.seconds - self.spent())

    def pace(self, seconds: float) -> Callable[[], float]:
        """Start a stopwatch that gives the share of `seconds` that has gone. After Ctrl-C it gives 1."""
        start = monotonic()
        return lambda: 1.0 if self.is_interrupted or seconds <= 0 else (monotonic() - start) / seconds

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Pause the budget for what the fit cannot shorten, such as a download. Ctrl-C stops that at once."""
        start = monotonic()
        self._is_paused = True
        try:
            yield
        finally:
            self._is_paused = False
            self._start += monotonic() - start

    @contextmanager
    def interruptible(self) -> Iterator[None]:
        """Let the first Ctrl-C use up the budget, and only the second stop the program."""

        def interrupt(*_: object) -> None:
            if self.is_interrupted or self._is_paused:
                raise KeyboardInterrupt
            self.is_interrupted = True
            log.warning("Certifying and saving what there is. Press Ctrl-C again to stop at once.")

        # Only the main thread gets signals, and a program's own handler stays.
        is_ours = threading.current_thread() is threading.main_thread()
        is_ours &= signal.getsignal(signal.SIGINT) is signal.default_int_handler
        if is_ours:
            signal.signal(signal.SIGINT, interrupt)
        try:
            yield
        finally:
            if is_ours:
                signal.signal(signal.SIGINT, signal.default_int_handler)
