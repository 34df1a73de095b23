"""Where a command's words go: results to standard output, and everything else to standard error."""

import json
import logging
import os
import signal
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, redirect_stdout
from contextvars import ContextVar
from typing import TextIO

import typer

from haltwise.inference.certificate import Json
from haltwise.inference.errors import HaltwiseError, HaltwiseWarning, needing_torch

USER_MISTAKE = 2
_results: ContextVar[TextIO] = ContextVar("results")


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print(record.getMessage(), file=sys.stderr)


@contextmanager
def reporting(as_json: bool) -> Iterator[None]:
    """Print notes and warnings plainly, and end a user's mistake with status 2 and no traceback."""
    log = logging.getLogger("haltwise")
    notes = _Notes()
    shown: set[str] = set()

    def show_warning(message: Warning | str, category: type[Warning], *_: object) -> None:
        if str(message) not in shown:
            shown.add(str(message))
            print(f"{'Warning' if category is HaltwiseWarning else category.__name__}: {message}", file=sys.stderr)

    log.addHandler(notes)
    log.setLevel(logging.INFO if _is_main() else logging.WARNING)
    _results.set(sys.stdout)
    try:
        # The user's own model may print, and must not spoil the JSON.
        with warnings.catch_warnings(), redirect_stdout(sys.stderr) if as_json else nullcontext(), needing_torch():
            warnings.showwarning = show_warning  # type: ignore[assignment]
            yield
    except HaltwiseError as error:
        print(f"Error: {error}", file=sys.stderr)
        if as_json:
            print(json.dumps({"error": str(error)}))
        raise typer.Exit(USER_MISTAKE) from None
    finally:
        log.removeHandler(notes)


@contextmanager
def usage_errors_as_json() -> Iterator[None]:
    """Print typer's usage errors as JSON under `--json`. It refuses a malformed command before `reporting` begins."""
    try:
        yield
    except SystemExit as stop:
        if "--json" in sys.argv and (message := getattr(stop.__context__, "format_message", None)):
            print(json.dumps({"error": message()}))
        raise


@contextmanager
def tidy_on_signals() -> Iterator[None]:
    """On SIGTERM or SIGHUP, remove half-written files as an error would, and only then die of the signal."""
    known = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
    fatal = [number for number in known if signal.getsignal(number) == signal.SIG_DFL]  # Not one that nohup ignores.
    received = []

    def unwind(number: int, frame: object) -> None:
        received.append(number)
        raise SystemExit(128 + number)

    for number in fatal:
        signal.signal(number, unwind)
    try:
        yield
    finally:
        for number in fatal:
            signal.signal(number, signal.SIG_DFL)
        if received:
            signal.raise_signal(received[0])


def show(report: Json, for_people: Callable[[Json], None], as_json: bool) -> None:
    if not _is_main():
        return
    if as_json:
        print(json.dumps(report), file=_results.get())
    else:
        for_people(report)


def _is_main() -> bool:
    """Tell whether this is the first process, which alone prints under `accelerate launch`."""
    return os.environ.get("RANK", "0") == "0"
