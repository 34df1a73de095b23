"""A computation in stages, with an exit after each."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple, TypeAlias

from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from haltwise.inference.errors import HaltwiseError

#: A tensor, or tensors and plain values in tuples, lists and dicts. Each model chooses its own structure.
Nest: TypeAlias = Any


def take_rows(tree: Nest, index: Tensor) -> Nest:
    """Select the rows `index` of every tensor in a nest of tuples, lists and dicts."""

    def take(tensor: Tensor) -> Tensor:
        if tensor.ndim == 4 and tensor.stride(1) == 1:  # Convolutions would have to restore channels-last order.
            return tensor.movedim(1, 3).index_select(0, index).movedim(3, 1)
        return tensor.index_select(0, index)

    return tree_map_only(Tensor, take, tree)


class State(NamedTuple):
    """Holds what one stage hands to the next.

    `rows` is a tensor, or any nest of tuples, lists and dicts of tensors, each with one row per sample on axis 0.
    `shared` is everything else. Only `rows` shrinks when samples leave: shapes are never used to guess.
    """

    rows: Nest
    shared: Nest = None

    def take(self, index: Tensor) -> "State":
        return State(take_rows(self.rows, index), self.shared)


class Staged(nn.Module, ABC):
    """A model that can answer after any of its `exits` stages.

    Subclasses pass the number of exits to `__init__` and write `start`, `step` and `read`. A row's result must not
    depend on the other rows. Calling the model returns the list of every exit's output.
    """

    def __init__(self, exits: int) -> None:
        super().__init__()
        if exits < 1:
            raise HaltwiseError(f"A staged model needs at least one exit, but got {exits}.")
        self.exits = exits
        #: What reaching each exit costs, as a share of the whole. Stages count equally until this is replaced.
        self.costs: Sequence[float] = [(t + 1) / exits for t in range(exits)]

    @abstractmethod
    def start(self, inputs: Nest) -> State:
        """Make the state that comes before the first stage."""

    @abstractmethod
    def step(self, t: int, state: State) -> State:
        """Run stage `t`, counted from 0."""

    @abstractmethod
    def read(self, t: int, state: State) -> Tensor:
        """Give the answer after stage `t`: (rows, ...), of one shape at every exit."""

    def observe(self, t: int, state: State, output: Tensor) -> Tensor:
        """Give what a policy may see at exit `t`: (rows, ...). By default that is the answer itself."""
        return output

    def forward(self, inputs: Nest) -> list[Tensor]:
        return [self.read(t, state) for t, state in enumerate(_states(self, inputs))]


class Reading(NamedTuple):
    """Holds one exit's answer, and what a policy sees there."""

    output: Tensor
    features: Tensor


def unroll(model: Staged, inputs: Nest) -> Iterator[Reading]:
    """Yield every exit in turn, for all rows. Gradients flow; stages that are never asked for never run."""
    for t, state in enumerate(_states(model, inputs)):
        output = model.read(t, state)
        yield Reading(output, model.observe(t, state, output))


def _states(model: Staged, inputs: Nest) -> Iterator[State]:
    state = model.start(inputs)
    for t in range(model.exits):
        state = model.step(t, state)
        yield state


class Subset(Staged):
    """Runs `model` with only the exits `kept`, renumbered from 0. Dropped exits are not read, nor later stages run."""

    def __init__(self, model: Staged, kept: Sequence[int]) -> None:
        super().__init__(len(kept))
        if any(a >= b for a, b in pairwise([-1, *kept, model.exits])):
            raise HaltwiseError(f"Expected rising exits between 0 and {model.exits - 1}, but got {list(kept)}.")
        self.model = model
        self.kept = tuple(kept)
        self.stages = [range(before + 1, exit + 1) for before, exit in pairwise([-1, *kept])]
        self.costs = [model.costs[exit] for exit in kept]
        self.training = model.training

    def start(self, inputs: Nest) -> State:
        return self.model.start(inputs)

    def step(self, t: int, state: State) -> State:
        for stage in self.stages[t]:
            state = self.model.step(stage, state)
        return state

    def read(self, t: int, state: State) -> Tensor:
        return self.model.read(self.kept[t], state)

    def observe(self, t: int, state: State, output: Tensor) -> Tensor:
        return self.model.observe(self.kept[t], state, output)
