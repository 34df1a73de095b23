"""How haltwise tells users about their mistakes."""

import difflib
import importlib
import importlib.metadata
import importlib.util
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import ModuleType


class HaltwiseError(Exception):
    """A mistake the user can mend. The message says what was expected, what arrived and the fix."""


class HaltwiseWarning(UserWarning):
    """The work went on, but with a limit the user should know about."""


def warn(message: str) -> None:
    warnings.warn(message, HaltwiseWarning, stacklevel=3)


def suggest(name: str, known: Iterable[str]) -> str:
    """Make a sentence naming the nearest known spellings, with a leading space; empty when nothing is near."""
    spellings = {option.lower(): option for option in known}
    nearest = difflib.get_close_matches(name.lower(), spellings, n=3, cutoff=0.5)
    return f" Did you mean {' or '.join(repr(spellings[option]) for option in nearest)}?" if nearest else ""


def first_line(error: BaseException) -> str:
    """Shorten another library's error enough to quote it."""
    line = next((line.strip() for line in str(error).splitlines() if line.strip()), "")
    return f"{type(error).__name__}: {line[:300]}"


def require(module: str, purpose: str, extra: str | None = None) -> ModuleType:
    """Import an optional package, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        command = f"pip install 'haltwise[{extra}]'" if extra else f"pip install {module}"
        raise HaltwiseError(f"{purpose} needs {module} ({first_line(error)}). Run {command}.") from error


@contextmanager
def needing_torch() -> Iterator[None]:
    """Explain a failed import under haltwise-serve, which has all of the source but not torch."""
    try:
        yield
    except ModuleNotFoundError as error:
        if importlib.util.find_spec("torch"):
            raise
        raise HaltwiseError(
            f"This needs {error.name}, which haltwise-serve leaves out. It runs exported files and folders that were "
            "fitted with --runtime onnx. For anything else, install haltwise in an environment of its own."
        ) from error


def version() -> str:
    installed = (
        each for name in ("haltwise", "haltwise-serve") for each in importlib.metadata.distributions(name=name)
    )
    return next(installed).version
