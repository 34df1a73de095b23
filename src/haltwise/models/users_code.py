"""Importing and running the function that the user names as `module:function`."""

import importlib
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from pathlib import Path
from typing import Any

from torch import nn

from haltwise.inference.errors import HaltwiseError, first_line, suggest

FACTORY = re.compile(r"(?P<module>.+):(?P<name>[A-Za-z_]\w*)")
#: What names a function as the reference, and what stands for its logged answers.
CALL = "call:"
LOGGED = "logged"


def imported(module_name: str, name: str) -> Callable[..., Any]:
    """Import the user's function `name` from a module or a .py file."""
    with _users_code(module_name, name) as function:
        return function


def from_factory(module_name: str, name: str) -> nn.Module:
    """Call the user's function that builds a model or, if `name` is a model already, copy it."""
    with _users_code(module_name, name) as factory:
        model = deepcopy(factory) if isinstance(factory, nn.Module) else factory()
    if not isinstance(model, nn.Module):
        raise HaltwiseError(
            f"Expected {module_name}:{name} to return a torch.nn.Module, but got {type(model).__name__}. For a "
            f"function that answers inputs, write {CALL}{module_name}:{name}."
        )
    return model


@contextmanager
def _users_code(module_name: str, name: str) -> Iterator[Callable[..., Any]]:
    file = Path(module_name)
    # A console script, unlike `python -m`, does not look for modules in the working folder.
    folder = Path()
    if file.suffix == ".py":
        folder = file.parent
        module_name = file.stem
    sys.path.insert(0, str(folder.resolve()))
    try:
        importlib.invalidate_caches()
        module = importlib.import_module(module_name)
        if not callable(function := getattr(module, name, None)):
            raise HaltwiseError(f"{module_name} has no function named {name!r}.{suggest(name, dir(module))}")
        yield function
    except HaltwiseError:
        raise
    except Exception as error:
        nearest = suggest(module_name, (path.stem for path in folder.glob("*.py") if path.stem != module_name))
        raise HaltwiseError(f"Could not run {module_name}:{name} ({first_line(error)}).{nearest}") from error
    finally:
        sys.path.remove(str(folder.resolve()))
