"""Running a plan on a GPU: its stages there, and the run loop and the policy on the host."""

import threading
from collections.abc import Collection, Sequence
from functools import partial
from typing import cast

import numpy as np
import torch

from haltwise.core.loop import Policy
from haltwise.core.staged import Subset, take_rows
from haltwise.inference.decoding import Result
from haltwise.inference.preprocessing import Preprocessor
from haltwise.models.attached import Attached
from haltwise.models.cascade import Cascade, Member
from haltwise.models.inputs import Inputs, device_of, float_type, rows_in
from haltwise.runtimes.base import Runner, Torch
from haltwise.runtimes.cuda.graphs import Graphs
from haltwise.runtimes.cuda.stages import Compiled, Replayed, compile_model
from haltwise.runtimes.profile import LatencyProfile
from haltwise.runtimes.timing import least_seconds
from haltwise.stopping.rules import Fixed

HOST = Torch(torch.device("cpu"))
#: Graphs share their memory, and a process can capture only one at a time.
_RUNNING = threading.RLock()


class Cuda:
    """The CUDA runtime, for models that take inputs like `example` from `preprocessor`.

    The `unrounded` models keep their precision.
    """

    name = "cuda"

    def __init__(self, example: Inputs, preprocessor: Preprocessor, unrounded: Collection[Attached] = ()) -> None:
        self.example = example
        self.preprocessor = preprocessor
        self.unrounded = unrounded
        self.device = device_of(example)
        self.graphs = Graphs(self.device)
        self.models: dict[Attached, Compiled] = {}

    @staticmethod
    def suits(device: torch.device) -> bool:
        """Tell whether this runtime is worth using on `device`. On any other it computes the same, without graphs."""
        return device.type == "cuda"

    def compiled(self, model: Attached) -> Compiled:
        with _RUNNING:
            if model not in self.models:
                self.models[model] = compile_model(model, self.example, self.preprocessor, model not in self.unrounded)
            return self.models[model]

    def halves(self, model: Attached) -> bool:
        """Tell whether this runtime runs `model` in float16, although that has float32 weights."""
        return self.compiled(model).dtype != float_type(model.model)

    def runner(self, model: Subset, policy: Policy, pooled: int | None = None) -> Runner:
        """Make a function from a batch of any size, on any device, to its result."""
        return self._runner(model, policy, self.graphs)

    def stage_share(self, model: Subset, policy: Policy, batches: Sequence[Inputs]) -> float:
        with _RUNNING:
            return HOST.stage_share(self._staged(model, self.graphs), policy, list(map(self._placed, batches)))

    def warm(self, model: Subset, rows: int) -> None:
        """Capture every stage for batches of up to so many `rows` like the example's."""
        runner = self.runner(model, Fixed())
        for count in range(1, rows + 1):
            runner(take_rows(self.example, torch.arange(count, device=self.device) % rows_in(self.example)))

    def profile(self, model: Attached, exits: int, batch: Inputs, batch_size: int) -> LatencyProfile:
        """Time the way to each of the first `exits` as one graph, and what it adds to cut such a graph in two."""
        graphs = Graphs(self.device)  # Few of these are needed again, so their memory is given back.
        sizes = LatencyProfile.sizes(batch_size)
        batches = [self._placed({name: value[:rows] for name, value in batch.items()}) for rows in sizes]

        def seconds(*kept: int) -> list[float]:
            runner = self._runner(Subset(model, kept), Fixed(), graphs)
            for each in batches:
                runner(each)
            return [least_seconds(partial(runner, each), self.device) for each in batches]

        totals = np.array([seconds(exit) for exit in range(exits)])
        in_two = np.array(seconds((exits - 1) // 2, exits - 1)) if exits > 1 else totals[-1]
        return LatencyProfile.from_totals(sizes, totals, in_two - totals[-1])

    def _runner(self, model: Subset, policy: Policy, graphs: Graphs) -> Runner:
        replayed = HOST.runner(self._staged(model, graphs), policy)
        in_torch = Torch(self.device).runner(model, policy)
        models = [self.compiled(member.model) for member in _members(model)]

        def run(inputs: Inputs) -> Result:
            if all(each.takes(inputs) for each in models):
                with _RUNNING:
                    result = replayed(self._placed(inputs))
                if np.isfinite(result.output.numpy()).all():
                    return result
            # The original takes other inputs too, and those that overflow float16. The plan is certified in torch too.
            return in_torch({name: value.to(self.device) for name, value in inputs.items()})

        return run

    def _staged(self, model: Subset, graphs: Graphs) -> Subset:
        replayed = Replayed([(self.compiled(each.model), each.kept) for each in _members(model)], graphs)
        replayed.costs = model.costs
        return Subset(replayed, range(model.exits))

    def _placed(self, inputs: Inputs) -> Inputs:
        """Send images to the GPU once for all models. Tokens are small, and quicker to arrange on the host."""
        return {
            name: x.to(self.device, non_blocking=True) if x.is_floating_point() and x.ndim > 1 else x.cpu()
            for name, x in inputs.items()
        }

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return Cuda, (self.example, self.preprocessor, self.unrounded)  # A copy must run its own weights.


def _members(model: Subset) -> Sequence[Member]:
    return model.model.members if isinstance(model.model, Cascade) else [cast(Member, model)]
