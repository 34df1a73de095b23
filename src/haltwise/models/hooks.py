"""Running a model block by block through hooks, by pausing its own forward pass."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from greenlet import getcurrent, greenlet
from torch import Tensor, nn

from haltwise.core.staged import State
from haltwise.inference.errors import HaltwiseError
from haltwise.models.blocks import Tap
from haltwise.models.inputs import Inputs, call, main_tensor


class Hooked:
    """One forward pass of `model`, resumed up to the next tap at each step.

    It works on any model, in train mode too. Rows cannot leave the model's own tensors, so it only remembers which
    are still wanted. A pass that is dropped half way never runs its remaining blocks.
    """

    def __init__(self, model: nn.Module, taps: Sequence[Tap]) -> None:
        self.model, self.taps = model, taps

    def start(self, inputs: Inputs, mask: Tensor | None) -> State:
        model, first = self.model, next(iter(inputs.values()))
        self.forward_pass = greenlet(lambda: call(model, inputs))
        return State({"wanted": torch.arange(len(first), device=first.device), "mask": mask}, (self,))

    def step(self, t: int, state: State) -> State:
        tap = self.taps[t]
        output = main_tensor(self._resume(tap.path) if tap.path else self.forward_pass.switch())
        if output is None or (tap.path and self.forward_pass.dead):
            raise HaltwiseError(
                f"The model did not run block {tap.path!r} on these inputs. Name blocks that always run."
            )
        self.output, mask = tap.arrange(output), state.rows["mask"]
        if output.is_nested and mask is not None:
            self.output = F.pad(self.output, (0, 0, 0, mask.shape[1] - self.output.shape[1]))
        return state

    def read(self, t: int, state: State) -> tuple[Tensor, Tensor | None]:
        wanted, features = state.rows["wanted"], self.output
        # Indexing also copies, which shields the head's backward pass from the model's later in-place steps.
        if len(wanted) < len(features) or features.requires_grad:
            features = features[wanted]
        return features, state.rows["mask"]

    def _resume(self, path: str) -> Any:
        # By id: a paused pass that referred to itself would never be freed.
        own_pass = id(self.forward_pass)

        def pause(module: nn.Module, args: Any, output: Any) -> None:
            if id(getcurrent()) == own_pass:  # Another thread may be using the model.
                getcurrent().parent.switch(output)  # type: ignore[union-attr]

        # The hook lasts for this step only, so the model is never left with one.
        with self.model.get_submodule(path).register_forward_hook(pause):
            return self.forward_pass.switch()
