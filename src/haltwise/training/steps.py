"""One step's forward and backward pass, run eagerly or replayed as a CUDA graph."""

import random
from collections.abc import Callable, Hashable, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import TreeSpec, tree_flatten, tree_unflatten

from haltwise.core.capture import Capturer
from haltwise.core.seeding import generators_restored
from haltwise.core.staged import Nest
from haltwise.inference.errors import HaltwiseError, first_line
from haltwise.inference.progress import log
from haltwise.training.state import TrainingState

#: Gives the loss of a batch, when that share of the training is done.
BatchLoss = Callable[[Nest, float], Tensor]
Replay = Callable[[Sequence[Tensor], float], Tensor]

#: Each graph holds gradients of its own, so batches of further shapes run eagerly.
MOST_GRAPHS = 24


def step_for(state: TrainingState, loss: BatchLoss, captured: bool) -> BatchLoss:
    """Make a function that gives the parameters a batch's gradients, and returns its loss."""

    def eager(batch: Nest, progress: float) -> Tensor:
        with state.autocast():
            value = _checked(loss(batch, progress))
        state.scaler.scale(value).backward()
        return value.detach()

    return CapturedStep(state, eager) if captured and Capturer.suits(state.device) else eager


class CapturedStep:
    """Replays `eager` as one graph for each shape of batch. A shape is captured when it comes for the second time."""

    def __init__(self, state: TrainingState, eager: BatchLoss) -> None:
        self.state = state
        self.eager = eager
        self.capturer = Capturer(state.device)
        self.seen: set[Hashable] = set()
        self.replays: dict[Hashable, Replay] = {}
        self.has_failed = False

    def __call__(self, batch: Nest, progress: float) -> Tensor:
        leaves, nest = tree_flatten(batch)
        key = (str(nest), *((leaf.shape, leaf.dtype) if isinstance(leaf, Tensor) else None for leaf in leaves))
        if key not in self.replays and not self.has_failed and len(self.replays) < MOST_GRAPHS:
            if key in self.seen:
                try:
                    self.replays[key] = self._captured(leaves, nest, progress)
                except Exception as error:  # The user's loss may fail in any way on a tensor as its progress.
                    self.has_failed = True
                    log.info("The training step runs eagerly, as it cannot be captured (%s).", first_line(error))
            self.seen.add(key)
        return self.replays[key](leaves, progress) if key in self.replays else self.eager(batch, progress)

    def _captured(self, leaves: Sequence[Tensor], nest: TreeSpec, progress: float) -> Replay:
        """Capture the step for batches like these `leaves`. It leaves no trace in the model or the generators."""
        state = self.state
        if others := [leaf for leaf in leaves if not isinstance(leaf, Tensor)]:
            raise TypeError(f"a batch holds a {type(others[0]).__name__}")
        inputs = [leaf.clone() for leaf in leaves]
        share = torch.full((), progress, device=state.device)
        learning: list[Tensor] = []

        def work() -> list[Tensor]:
            state.clear_gradients()
            value = self.eager(tree_unflatten(inputs, nest), share)  # type: ignore[arg-type]
            learning[:] = [each for each in state.parameters if each.grad is not None]
            return [value, *(each.grad for each in state.parameters if each.grad is not None)]

        buffers = {buffer: buffer.clone() for buffer in state.model.buffers()}
        try:
            with generators_restored(state.device):
                self._rehearse(work)
                launch, (value, *gradients), _ = self.capturer.capture(work)
        finally:
            state.clear_gradients()
            for buffer, before in buffers.items():
                buffer.detach().copy_(before)

        def replay(leaves: Sequence[Tensor], progress: float) -> Tensor:
            for own, leaf in zip(inputs, leaves, strict=True):
                own.detach().copy_(leaf)
            share.fill_(progress)
            launch()
            for parameter, gradient in zip(learning, gradients, strict=True):
                parameter.grad = gradient
            return value.clone()

        return replay

    def _rehearse(self, work: Callable[[], list[Tensor]]) -> None:
        """Raise if a graph of `work` would fail, or would silently repeat itself."""
        drawn = _host_generators(self.state.device)
        self.capturer.rehearse(work)
        if drawn != _host_generators(self.state.device):
            raise RuntimeError("it draws random numbers on the host")
        if any(each.grad is not None and each.grad.is_sparse for each in self.state.parameters):
            raise RuntimeError("it has sparse gradients")


def _host_generators(device: torch.device) -> object:
    """Take a snapshot of the random generators that do not belong to `device`."""
    _, key, *rest = np.random.get_state()  # noqa: NPY002
    return random.getstate(), list(key), rest, device.type == "cpu" or torch.get_rng_state().tolist()


def _checked(loss: object) -> Tensor:
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        got = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else f"a {type(loss).__name__}"
        raise HaltwiseError(f"Expected the loss to be a tensor of one number, but got {got}. Return the batch's mean.")
    if not loss.requires_grad:
        raise HaltwiseError("The loss depends on no trainable parameter. Look for detach, no_grad or frozen weights.")
    return loss
