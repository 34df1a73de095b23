"""The runtimes that can serve a model with exits. Whichever does, the exits are the same."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from haltwise.backbone.attached import Attached
from haltwise.backbone.calling import Inputs
from haltwise.core.errors import HaltwiseError, require, suggest
from haltwise.core.running import Policy, Result, run
from haltwise.core.staged import Staged, State, Subset
from haltwise.deploy.bulk import Pooled
from haltwise.deploy.pricing import measure_prices
from haltwise.deploy.timing import clock
from haltwise.stopping.ranking import Prices
from haltwise.training.learner import PRECISIONS

Runner = Callable[[Any], Result]


class Runtime(Protocol):
    @property
    def name(self) -> str: ...

    def runner(self, model: Subset, policy: Policy, pooled: int | None = None) -> Runner:
        """A function from a batch to its result. With `pooled`, a batch may be many times that size."""

    def stage_share(self, model: Subset, policy: Policy, batches: Sequence[Inputs]) -> float:
        """The share of the runner's time that goes to the model's own stages."""

    def prices(self, model: Attached, batches: Sequence[Inputs], batch_size: int, policies: Sequence[Policy]) -> Prices:
        """What each stage, head and kind of policy costs."""


def choose_runtime(name: str, example: Inputs, device: torch.device, precision: str) -> Runtime:
    check_runtime(name, precision)
    if name == "torch":
        return Torch(device, precision)
    from haltwise.deploy.onnx.runtime import Onnx

    return Onnx(example)


def check_runtime(name: str, precision: str) -> None:
    if name not in (names := ("torch", "onnx")):
        raise HaltwiseError(f"Expected the runtime torch or onnx, but got {name!r}.{suggest(name, names)}")
    if precision not in PRECISIONS:
        raise HaltwiseError(f"Expected a precision among {list(PRECISIONS)}, but got {precision!r}.")
    if name == "onnx":
        if precision != "no":
            raise HaltwiseError(f"ONNX Runtime runs in float32, but this model is for {precision}. Use torch.")
        for package in ("onnx", "onnxscript", "onnxruntime"):
            require(package, "ONNX", "onnx")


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
        if self.device.type != "cpu":  # The plan's own policy stays where its traces are.
            policy = deepcopy(policy).to(self.device)

        def plain(inputs: Inputs) -> Result:
            with torch.inference_mode(not self.differentiates):
                return run(staged, policy, inputs)

        return plain if self.precision == "no" else self.autocast()(plain)

    def stage_share(self, model: Subset, policy: Policy, batches: Sequence[Inputs]) -> float:
        metered = _Metered(model, self.device)
        runner, start = self.runner(metered, policy), clock(self.device)
        for batch in batches:
            runner(batch)
        return metered.seconds / (clock(self.device) - start)

    def prices(self, model: Staged, batches: Sequence[Any], batch_size: int, policies: Sequence[Policy]) -> Prices:
        with self.autocast():
            return measure_prices(model, batches, batch_size, [each.to(self.device) for each in policies], self.device)


class _Metered(Subset):
    def __init__(self, subset: Subset, device: torch.device) -> None:
        super().__init__(subset.model, subset.kept)
        self.device, self.spent = device, list[float]()

    @property
    def seconds(self) -> float:
        return sum(self.spent)

    def step(self, t: int, state: State) -> Any:
        start = clock(self.device)
        state = super().step(t, state)
        self.spent.append(clock(self.device) - start)
        return state
