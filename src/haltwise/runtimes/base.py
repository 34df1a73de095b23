"""The runtimes that can serve a model with exits. Whichever does, the exits are the same."""

import math
from collections.abc import Callable, Iterable, Sequence
from copy import deepcopy
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten

from haltwise.core.loop import Policy, run
from haltwise.core.modules import PRECISIONS
from haltwise.core.staged import Staged, State, Subset
from haltwise.inference.decoding import Result
from haltwise.inference.errors import HaltwiseError, suggest
from haltwise.inference.predictor import GraphRunner
from haltwise.models.inputs import Inputs
from haltwise.runtimes.profile import LatencyProfile, measure_profile
from haltwise.runtimes.timing import clock

RUNTIMES = ("auto", "torch", "onnx")
#: A pool shares the survivors of this many batches, or of fewer if their inputs are large.
POOL_BATCHES = 8
POOL_BYTES = 2**26


def pool_size(batch_size: int, row_bytes: int) -> int:
    return batch_size * min(max(POOL_BYTES // (batch_size * row_bytes), 1), POOL_BATCHES)


@dataclass(frozen=True)
class OnGraph:
    """Answers tensors with an ONNX graph. A caller who has arrays, and wants arrays, is quicker with `on_arrays`."""

    on_arrays: GraphRunner
    #: Whether the graph takes some inputs, and what answers those that it does not.
    takes: Callable[[Inputs], bool] = bool
    otherwise: Callable[[Inputs], Result] | None = None

    def __call__(self, inputs: Inputs) -> Result:
        if self.otherwise and not self.takes(inputs):
            return self.otherwise(inputs)
        result = self.on_arrays({name: value.numpy(force=True) for name, value in inputs.items()})
        return Result(*map(torch.from_numpy, (result.output, result.exit, result.cost)))


class Pooled(Subset):
    """Takes a pool of several batches at once, and gives each stage at most `batch_size` of the rows still there.

    Deep stages so run on full batches of survivors, where batch by batch they would get a row or two each time.
    """

    def __init__(self, subset: Subset, batch_size: int) -> None:
        super().__init__(subset.model, subset.kept)
        self.costs = subset.costs
        self.batch_size = batch_size

    def step(self, t: int, state: State) -> State:
        leaves, nest = tree_flatten(state.rows)
        rows = len(next(leaf for leaf in leaves if isinstance(leaf, Tensor)))
        if rows <= self.batch_size:
            return super().step(t, state)
        parts = math.ceil(rows / self.batch_size)
        stepped = []
        for piece in zip(*(_split(leaf, parts) for leaf in leaves), strict=True):
            stepped.append(super().step(t, state._replace(rows=tree_unflatten(piece, nest))))
        pieces, nests = zip(*(tree_flatten(each.rows) for each in stepped), strict=True)
        joined = [torch.cat(part) if isinstance(part[0], Tensor) else part[0] for part in zip(*pieces, strict=True)]
        return stepped[0]._replace(rows=tree_unflatten(joined, nests[0]))


class Halting(Staged):
    """`subset` up to its exit `last`. The rows that go on get one more exit, which only repeats that one."""

    def __init__(self, subset: Subset, last: int) -> None:
        super().__init__(last + 2)
        self.subset = subset
        self.last = last
        self.costs = subset.costs[: last + 2]
        self.training = False

    def start(self, inputs: Inputs) -> State:
        return self.subset.start(inputs)

    def step(self, t: int, state: State) -> State:
        return self.subset.step(t, state) if t <= self.last else state

    def read(self, t: int, state: State) -> Tensor:
        return self.subset.read(min(t, self.last), state)


def _split(leaf: object, parts: int) -> Iterable[object]:
    return leaf.tensor_split(parts) if isinstance(leaf, Tensor) else [leaf] * parts


Runner = Callable[[Any], Result]


class Runtime(Protocol):
    @property
    def name(self) -> str: ...

    def runner(self, model: Subset, policy: Policy, pooled: int | None = None) -> Runner:
        """Make a function from a batch to its result. With `pooled`, a batch may be many times that size."""

    def stage_share(self, model: Subset, policy: Policy, batches: Sequence[Inputs]) -> float:
        """Measure the share of the runner's time that goes to the model's own stages."""


def check_runtime(name: str, precision: str) -> None:
    if name not in RUNTIMES:
        raise HaltwiseError(f"Expected the runtime auto, torch or onnx, but got {name!r}.{suggest(name, RUNTIMES)}")
    if precision not in PRECISIONS:
        raise HaltwiseError(f"Expected a precision among {list(PRECISIONS)}, but got {precision!r}.")
    if name == "onnx" and precision != "no":
        raise HaltwiseError(f"ONNX Runtime runs in float32, but this model is for {precision}. Use torch.")


@dataclass(frozen=True)
class Torch:
    device: torch.device
    precision: str = "no"
    name: str = "torch"
    #: Whether a step takes a gradient, which inference mode forbids.
    differentiates: bool = False

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, PRECISIONS[self.precision], enabled=self.precision != "no")

    def runner(self, model: Subset, policy: Policy, pooled: int | None = None) -> Runner:
        staged = Pooled(model, pooled) if pooled else model
        if self.device.type != "cpu":  # The caller's own policy stays where its traces are.
            policy = deepcopy(policy).to(self.device)

        def plain(inputs: Inputs) -> Result:
            with torch.inference_mode(not self.differentiates):
                return run(staged, policy, inputs)

        return plain if self.precision == "no" else self.autocast()(plain)

    def stage_share(self, model: Subset, policy: Policy, batches: Sequence[Inputs]) -> float:
        metered = _Metered(model, self.device)
        runner = self.runner(metered, policy)
        start = clock(self.device)
        for batch in batches:
            runner(batch)
        return sum(metered.seconds) / (clock(self.device) - start)

    def profile(
        self, model: Staged, batches: Sequence[object], batch_size: int, policies: Sequence[Policy]
    ) -> LatencyProfile:
        with self.autocast():
            return measure_profile(model, batches, batch_size, [each.to(self.device) for each in policies], self.device)


class _Metered(Subset):
    def __init__(self, subset: Subset, device: torch.device) -> None:
        super().__init__(subset.model, subset.kept)
        self.device = device
        self.seconds: list[float] = []

    def step(self, t: int, state: State) -> State:
        start = clock(self.device)
        state = super().step(t, state)
        self.seconds.append(clock(self.device) - start)
        return state
