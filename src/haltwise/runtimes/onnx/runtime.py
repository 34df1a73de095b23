"""ONNX Runtime as a way to serve a model with exits."""

from collections.abc import Callable, Sequence

import torch
from onnx import ModelProto

from haltwise.core.loop import Policy
from haltwise.core.staged import Subset
from haltwise.inference.decoding import Result
from haltwise.models.attached import Attached
from haltwise.models.inputs import Inputs
from haltwise.runtimes.onnx.graph import Graph
from haltwise.runtimes.onnx.profile import onnx_profile
from haltwise.runtimes.onnx.session import Session, stage_share
from haltwise.runtimes.profile import LatencyProfile


class Onnx:
    """Converts each set of exits once, for inputs like `example`; to int8 if there are `calibration` batches."""

    name = "onnx"

    def __init__(self, example: Inputs, calibration: Sequence[Inputs] | None = None) -> None:
        self.example, self.calibration = example, calibration
        self.graphs: dict[object, Graph] = {}

    def graph(self, model: Subset) -> Graph:
        if (key := (model.model, model.kept)) not in self.graphs:
            self.graphs[key] = Graph(model, self.example, self.calibration)
        return self.graphs[key]

    def file(self, model: Subset, policy: Policy) -> ModelProto:
        return self.graph(model).adaptive(policy)

    def runner(self, model: Subset, policy: Policy, pooled: int | None = None) -> Callable[[Inputs], Result]:
        """A pool needs nothing more than a large batch: the file gathers the survivors of all its rows."""
        session, costs = Session(self.file(model, policy)), torch.tensor(model.costs, dtype=torch.float32).numpy()

        def run(inputs: Inputs) -> Result:
            output, exit = session(inputs)
            return Result(output, exit, torch.from_numpy(costs[exit.numpy()]))

        return run

    def stage_share(self, model: Subset, policy: Policy, batches: Sequence[Inputs]) -> float:
        return stage_share(self.file(model, policy), batches)

    def profile(
        self, model: Attached, batches: Sequence[Inputs], batch_size: int, policies: Sequence[Policy]
    ) -> LatencyProfile:
        return onnx_profile(model, batches, batch_size, policies, self.calibration)
