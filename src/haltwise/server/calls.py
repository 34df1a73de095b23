"""Calling the function that a student defers to. It is the user's code, so it may hang, raise or quote secrets."""

import asyncio
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from haltwise.inference.progress import log
from haltwise.server.schemas import Refusal

#: This many calls run at once. With as many that hang, the function is taken to be down.
CALLS = 8


class FunctionFailed(Exception):
    """Stands for the function's own exception, whose message may hold a key or a user's text."""


class Tracebacks:
    """Logs each distinct traceback once, without the exception's message, which may quote a text."""

    def __init__(self) -> None:
        self.logged: set[str] = set()
        self.lock = threading.Lock()

    def log(self, what: str, error: BaseException) -> None:
        trace = "".join(traceback.format_tb(error.__traceback__)) + type(error).__name__
        with self.lock:
            if trace not in self.logged:
                self.logged.add(trace)
                log.error("%s\n%s", what, trace)


def failed() -> Refusal:
    return Refusal(424, "Backend", "The function that this model defers to gave no answer. See the server's log.")


class Calls:
    """Runs the calls of a `Function` in threads of their own, and gives each so many `seconds`.

    From now on, its exceptions lose their messages.
    """

    def __init__(self, function: Any, seconds: float) -> None:
        self.own_call = function.call
        function.call = self._discreet_call
        self.seconds = seconds
        self.places = asyncio.Semaphore(CALLS)
        self.tracebacks = Tracebacks()
        #: The threads that ran out of time, and have not ended since. Python cannot stop one.
        self.hanging: set[threading.Thread] = set()

    @property
    def is_down(self) -> bool:
        self.hanging = {thread for thread in self.hanging if thread.is_alive()}
        return len(self.hanging) >= CALLS

    async def run(self, work: Callable[[], None]) -> None:
        """Do `work`, which calls the function. Raises a `Refusal` if that takes too long."""
        loop = asyncio.get_running_loop()
        done = asyncio.Event()

        def watched() -> None:
            work()
            with suppress(RuntimeError):  # The server has stopped meanwhile.
                loop.call_soon_threadsafe(done.set)

        async with self.places:
            if not self.is_down:
                # Not in an executor, whose threads the interpreter waits for at its exit.
                thread = threading.Thread(target=watched, daemon=True)
                thread.start()
                with suppress(TimeoutError):
                    await asyncio.wait_for(done.wait(), self.seconds)
                    return
                self.hanging.add(thread)
                log.error("The function has not answered within %g seconds.", self.seconds)
        raise Refusal(504, "Backend", f"The function that this model defers to takes over {self.seconds:g} seconds.")

    def _discreet_call(self, inputs: list[Any]) -> Any:
        try:
            return self.own_call(inputs)
        except BaseException as error:  # It may call sys.exit.
            self.tracebacks.log("The function failed.", error)
            kind = type(error).__name__
        raise FunctionFailed(kind)
