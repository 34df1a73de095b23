"""The run loop: step, read, ask the policy, and drop the rows that have finished."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor, nn

from haltwise.core.staged import Nest, Staged, take_rows
from haltwise.inference.decoding import Result
from haltwise.inference.errors import HaltwiseError


class Policy(nn.Module, ABC):
    """Decides, row by row, whether to stop at an exit. It sees neither labels nor later exits."""

    #: The name of an input that it gets as its memory at the first exit.
    context: str | None = None

    def first_memory(self, inputs: Nest) -> Nest:
        return inputs[self.context] if self.context else None

    @abstractmethod
    def forward(self, t: int, features: Tensor, memory: Nest) -> tuple[Tensor, Nest]:
        """Return which rows stop at exit `t`, as booleans (rows,), and the memory for the next exit.

        `features` is what `Staged.observe` gave. `memory` is None at the first exit, and otherwise a nest of tensors
        with one row per sample: history and random draws belong there. The last exit is never asked.
        """

    def goes_on(self, t: int, features: Tensor, memory: Nest) -> tuple[Tensor, Nest]:
        """Return which rows go on past exit `t`, and the next memory. A row with a non-finite feature always does."""
        device = features.device.type
        if torch.is_autocast_enabled(device):
            # A policy is certified in full precision, whatever the model runs in.
            with torch.autocast(device, enabled=False):
                return self.goes_on(t, features.float() if features.is_floating_point() else features, memory)
        stop, memory = self.forward(t, features, memory)
        if stop.ndim > 1:
            raise HaltwiseError(f"Expected a policy to return (rows,), but got {tuple(stop.shape)}. Squeeze it.")
        total = (features if features.ndim == 2 else flat(features)).sum(1, dtype=torch.float32)
        # Zero times the total is NaN unless it is finite. At batch 1 every operation counts, and isfinite takes four.
        return torch.add(stop, total, alpha=0) != 1, memory


def flat(values: Tensor) -> Tensor:
    """Reshape `values` (rows, ...) to (rows, entries)."""
    return values.unsqueeze(-1).flatten(1)


@torch.no_grad()
def run(model: Staged, policy: Policy, inputs: Nest) -> Result:
    """Answer each row at the first exit where `policy` stops it. Later stages get only the rows that go on."""
    state = model.start(inputs)
    memory = policy.first_memory(inputs)
    result: Result | None = None
    alive: Tensor | None = None  # Where the state's rows sit in the batch; None until a row has left.
    for t in range(model.exits):
        state = model.step(t, state)
        output = model.read(t, state)
        if t == model.exits - 1:
            break
        going, memory = policy.goes_on(t, model.observe(t, state, output), memory)
        survivors = going.nonzero()  # On a GPU, this exit's one wait for the device.
        count = survivors.shape[0]
        if count == 0:
            break
        if count < output.shape[0]:
            # The first answers recorded are copied, since later exits write over them.
            result = _record(result, alive, output if result else output.clone(), t, model.costs[t])
            survivors = survivors[:, 0]
            state = state.take(survivors)
            memory = take_rows(memory, survivors)
            alive = survivors if alive is None else alive[survivors]
    return _record(result, alive, output, t, model.costs[t])


def _record(result: Result | None, alive: Tensor | None, output: Tensor, t: int, cost: float) -> Result:
    """Record exit `t` for every remaining row. Later exits overwrite the survivors, so leavers need no search."""
    if result is None or alive is None:
        exits = torch.full((output.shape[0],), t, device=output.device)
        return Result(output, exits, torch.full(exits.shape, float(cost), device=output.device))
    if output.shape[1:] != result.output.shape[1:]:
        raise HaltwiseError(
            f"Every exit must answer in one shape, but exit {t} gave {tuple(output.shape[1:])} per row and an earlier "
            f"one {tuple(result.output.shape[1:])}. Pad or resize the answer in `read`."
        )
    result.output.index_copy_(0, alive, output.to(result.output.dtype))
    result.exit.index_fill_(0, alive, t)
    result.cost.index_fill_(0, alive, cost)
    return result
