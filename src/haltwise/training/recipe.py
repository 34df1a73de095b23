"""The settings of one training run."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from haltwise.inference.errors import HaltwiseError


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """How to train. Give either `steps` or `epochs`.

    Attributes:
        batch_size: Rows per step over all processes. For a Dataset or tensors; other data come in batches already.
        optimizer: Called with the trainable (name, parameter) pairs and `lr`. Torch's optimiser classes fit as they
            are; a function may group the parameters, or return several optimisers.
        schedule: Called with each optimiser and the number of steps, as `CosineAnnealingLR` is. The scheduler moves
            after every step, or after every validation if it is a `ReduceLROnPlateau`.
        clip: The greatest norm of the whole gradient.
        every: Steps between reports. A report validates, logs and writes the checkpoint. Default: a tenth of the run.
        patience: Stop after this many reports in a row whose validation was no better than the best.
        precision: "no", "bf16" or "fp16". Default: what `accelerate launch` was told, or else "no".
        local: Train in this process alone, also inside an `accelerate launch` job.
        tensorboard: Also write the log for TensorBoard.
        captured: On an NVIDIA GPU, replay the forward and backward pass as a CUDA graph for each shape of batch.
            Optimisers and schedules stay outside it, so any will do. The Python of the loss and the model then runs
            only while a graph is captured, so what changes between steps must be in the batch, which holds only
            tensors, or follow from `progress`, which is then a tensor on the device. They must update buffers in
            place, draw random numbers on the device, and neither read a tensor's value (`item`, `if`, a boolean
            index) nor copy one from the host. A step that cannot be captured runs eagerly, and the log says so.
    """

    steps: int | None = None
    epochs: float | None = None
    batch_size: int = 64
    lr: float = 1e-3
    optimizer: Callable[[list[tuple[str, nn.Parameter]], float], Optimizer | Sequence[Optimizer]] = torch.optim.Adam
    schedule: Callable[[Optimizer, int], LRScheduler] | None = None
    clip: float | None = None
    every: int | None = None
    seed: int = 0
    device: str | torch.device = "auto"
    precision: str | None = None
    local: bool = False
    tensorboard: bool = False
    patience: int | None = None
    captured: bool = False

    def __post_init__(self) -> None:
        if (self.steps is None) == (self.epochs is None):
            raise HaltwiseError(f"Expected either steps or epochs, but got steps={self.steps}, epochs={self.epochs}.")
        for name in ("steps", "batch_size", "every", "patience"):
            value = getattr(self, name)
            if value is not None and not (isinstance(value, int) and value > 0):
                raise HaltwiseError(f"Expected a positive whole number for {name}, but got {value!r}.")
        for name in ("epochs", "lr", "clip"):
            value = getattr(self, name)
            if value is not None and not value > 0:
                raise HaltwiseError(f"Expected a positive {name}, but got {value!r}.")
        if not callable(self.optimizer) or not (self.schedule is None or callable(self.schedule)):
            raise HaltwiseError(
                "Expected functions that make the optimizer and the schedule, but got a finished object. Pass, for "
                "instance, optimizer=functools.partial(torch.optim.SGD, momentum=0.9), schedule=CosineAnnealingLR."
            )
