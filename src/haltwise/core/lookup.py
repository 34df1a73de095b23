"""Reaching a module's parts without `Module.__getattr__`, which at batch 1 takes as long as a small layer."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn


def child(module: Any, *path: str) -> Any:
    """The submodule at `path`, or None if its last name is not there."""
    for name in path:
        module = module._modules.get(name)
    return module


def own_weights(module: nn.Module) -> Iterable[Tensor]:
    """The module's own parameters, in the order in which it made them."""
    return module._parameters.values()  # type: ignore[return-value]
