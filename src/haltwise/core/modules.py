"""Helpers for any `nn.Module`: changing its mode for a while, and reaching its parts quickly."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

#: The autocast type of each precision.
PRECISIONS = {"no": None, "bf16": torch.bfloat16, "fp16": torch.float16}
#: A target that marks a row or position without a label, as in torch's own losses.
UNLABELLED = -100


@contextmanager
def in_mode(model: nn.Module, *, training: bool) -> Iterator[None]:
    """Put `model` in train or eval mode, and afterwards each of its modules back as it was."""
    modes = [(module, module.training) for module in model.modules()]
    model.train(training)
    try:
        yield
    finally:
        for module, mode in modes:
            module.training = mode


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Run `model` in eval mode and without gradients, and restore its modes afterwards."""
    with in_mode(model, training=False), torch.no_grad():
        yield


def child(module: nn.Module, *path: str) -> Any:
    """Get the submodule at `path`, or None if its last name is not there.

    This avoids `Module.__getattr__`, which at batch 1 takes as long as a small layer.
    """
    for name in path:
        module = module._modules.get(name)  # type: ignore[assignment]
    return module


def own_weights(module: nn.Module) -> Iterable[Tensor]:
    """List the module's own parameters, in the order in which it made them."""
    return module._parameters.values()  # type: ignore[return-value]
