"""Let a network stop as soon as it knows the answer.

The names in `__all__` are the public interface. They load on first use, so importing haltwise does not import torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from haltwise.core.loop import Policy as Policy
    from haltwise.core.loop import run as run
    from haltwise.core.staged import Staged as Staged
    from haltwise.core.staged import State as State
    from haltwise.core.staged import unroll as unroll
    from haltwise.core.trace import Trace as Trace
    from haltwise.deploy.fitted import Fitted as Fitted
    from haltwise.inference.decoding import Result as Result
    from haltwise.inference.errors import HaltwiseError as HaltwiseError
    from haltwise.inference.errors import HaltwiseWarning as HaltwiseWarning
    from haltwise.models.attached import attach as attach
    from haltwise.pipeline.calibrating import calibrate as calibrate
    from haltwise.pipeline.verbs import evaluate as evaluate
    from haltwise.pipeline.verbs import export as export
    from haltwise.pipeline.verbs import fit as fit
    from haltwise.pipeline.verbs import load as load
    from haltwise.selection.bounds import Certificate as Certificate
    from haltwise.selection.bounds import certify as certify
    from haltwise.stopping import policies as policies
    from haltwise.training import diagnostics as diagnostics
    from haltwise.training import losses as losses
    from haltwise.training import methods as methods
    from haltwise.training import objectives as objectives
    from haltwise.training.recipe import Recipe as Recipe
    from haltwise.training.trainer import train as train

_HOMES = {
    "Fitted": "deploy.fitted",
    "HaltwiseError": "inference.errors",
    "HaltwiseWarning": "inference.errors",
    "Policy": "core.loop",
    "Result": "inference.decoding",
    "Staged": "core.staged",
    "State": "core.staged",
    "Trace": "core.trace",
    "attach": "models.attached",
    "calibrate": "pipeline.calibrating",
    "export": "pipeline.verbs",
    "fit": "pipeline.verbs",
    "load": "pipeline.verbs",
    "evaluate": "pipeline.verbs",
    "certify": "selection.bounds",
    "Certificate": "selection.bounds",
    "run": "core.loop",
    "unroll": "core.staged",
    "Recipe": "training.recipe",
    "train": "training.trainer",
}
_NAMESPACES = {
    "policies": "stopping.policies",
    "diagnostics": "training.diagnostics",
    "losses": "training.losses",
    "methods": "training.methods",
    "objectives": "training.objectives",
}
__all__ = [*_HOMES, *_NAMESPACES]


def __getattr__(name: str) -> Any:
    if name in _NAMESPACES:
        globals()[name] = module = import_module(f"haltwise.{_NAMESPACES[name]}")
        return module
    if name not in _HOMES:
        raise AttributeError(f"module 'haltwise' has no attribute {name!r}")
    globals()[name] = value = getattr(import_module(f"haltwise.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return __all__
