"""Let a network stop as soon as it knows the answer.

The names in `__all__` are the public interface. They load on first use, so importing haltwise does not import torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from haltwise.core.errors import HaltwiseError as HaltwiseError
    from haltwise.core.errors import HaltwiseWarning as HaltwiseWarning
    from haltwise.core.running import Policy as Policy
    from haltwise.core.running import Result as Result
    from haltwise.core.running import run as run
    from haltwise.core.staged import Staged as Staged
    from haltwise.core.staged import State as State
    from haltwise.core.staged import unroll as unroll
    from haltwise.core.trace import Trace as Trace

_HOMES = {
    "HaltwiseError": "core.errors",
    "HaltwiseWarning": "core.errors",
    "Policy": "core.running",
    "Result": "core.running",
    "Staged": "core.staged",
    "State": "core.staged",
    "Trace": "core.trace",
    "run": "core.running",
    "unroll": "core.staged",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'haltwise' has no attribute {name!r}")
    globals()[name] = value = getattr(import_module(f"haltwise.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return __all__
