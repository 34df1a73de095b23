"""How haltwise tells users about their mistakes."""

import difflib
import importlib
import warnings
from collections.abc import Iterable
from types import ModuleType


class HaltwiseError(Exception):
    """A mistake the user can mend. The message says what was expected, what arrived and the fix."""


class HaltwiseWarning(UserWarning):
    """The work went on, but with a limit the user should know about."""


def warn(message: str) -> None:
    warnings.warn(message, HaltwiseWarning, stacklevel=3)


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence naming the nearest known spellings, with a leading space; empty when nothing is near."""
    spellings = {option.lower(): option for option in known}
    nearest = difflib.get_close_matches(name.lower(), spellings, n=3, cutoff=0.5)
    return f" Did you mean {' or '.join(repr(spellings[option]) for option in nearest)}?" if nearest else ""


def first_line(error: BaseException) -> str:
    """Another library's error, short enough to quote."""
    line = next((line.strip() for line in str(error).splitlines() if line.strip()), "")
    return f"{type(error).__name__}: {line[:300]}"


def require(module: str, purpose: str, extra: str | None = None) -> ModuleType:
    """Import an optional package, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        command = f"pip install 'haltwise[{extra}]'" if extra else f"pip install {module}"
        raise HaltwiseError(f"{purpose} needs {module} ({first_line(error)}). Run {command}.") from error
