"""What each part of a run costs in ONNX Runtime, so that exits can be chosen for it."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from onnx import ModelProto, TensorProto, ValueInfoProto, helper
from torch import Tensor

from haltwise.core.loop import Policy
from haltwise.core.staged import Staged, State, Subset
from haltwise.models.attached import Attached
from haltwise.models.inputs import Inputs
from haltwise.runtimes.onnx.graph import Graph, take
from haltwise.runtimes.onnx.policies import convert_policy
from haltwise.runtimes.onnx.segments import Layout
from haltwise.runtimes.onnx.session import Session
from haltwise.runtimes.onnx.writing import Writer, new_model
from haltwise.runtimes.profile import Floats, LatencyProfile, measure_profile

REPEATS = 30


def onnx_profile(
    model: Attached,
    batches: Sequence[Inputs],
    batch_size: int,
    policies: Sequence[Policy],
    calibration: Sequence[Inputs] | None = None,
) -> LatencyProfile:
    """Like `measure_profile`, for the file that `Graph` would make. With `calibration`, for its int8 form."""
    graph = Graph(Subset(model, range(model.exits)), batches[0], calibration)
    profile = measure_profile(_Sessions(graph), batches, batch_size, [], torch.device("cpu"))
    # Here each part is a call of its own, while the file is called once.
    call = _seconds(partial(Session(_identity()).positional, [torch.zeros(1)]))
    stages, heads, leaving = (np.maximum(t - call, t / 10) for t in (profile.stages, profile.heads, profile.leaving))
    stages[0] += call
    deciding = {type(policy): _deciding(policy, graph, profile.rows) for policy in policies}
    return replace(profile, stages=stages, heads=heads, leaving=leaving, policies=deciding)


class _Sessions(Staged):
    """A graph's parts, each in a session of its own."""

    def __init__(self, graph: Graph) -> None:
        super().__init__(len(graph.stages))
        self.names = graph.names
        self.stages, self.heads = list(map(Session, graph.stages)), list(map(Session, graph.heads))
        self.takers = [
            Session(_taker(stage, layout)) for stage, layout in zip(graph.stages, graph.layouts, strict=True)
        ]

    def start(self, inputs: Inputs) -> State:
        return State([inputs[name] for name in self.names])

    def step(self, t: int, state: State) -> State:
        return _Values(self.stages[t].positional(state.rows), self.takers[t])

    def read(self, t: int, state: State) -> Tensor:
        return self.heads[t].positional(state.rows[: len(self.heads[t].inputs)])[0]


class _Values(State):
    def take(self, index: Tensor) -> State:
        return _Values(self.shared.positional([*self.rows, index]), self.shared)


def _taker(stage: ModelProto, layout: Layout) -> ModelProto:
    model = new_model()
    writer = Writer(model.graph, "route")
    model.graph.input.extend([*stage.graph.output, helper.make_tensor_value_info("rows", TensorProto.INT64, [None])])
    taken = take(writer, [value.name for value in stage.graph.output], "rows", layout)
    model.graph.output.extend(ValueInfoProto(name=name) for name in taken)
    return model


def _identity() -> ModelProto:
    model = new_model()
    model.graph.input.append(helper.make_tensor_value_info("value", TensorProto.FLOAT, [None]))
    model.graph.output.add(name=Writer(model.graph, "route").op("Identity", "value"))
    return model


def _deciding(policy: Policy, graph: Graph, sizes: Sequence[int]) -> Floats:
    """Seconds for one decision at each size. The cost of the call stands in for that of entering a branch."""
    # Two decisions show it all: one without a memory, and one with.
    decisions = list(map(Session, convert_policy(policy, torch.zeros(3, graph.classes), min(len(graph.stages), 3))))

    def decide(logits: Tensor) -> None:
        memory: list[Tensor] = []
        for decision in decisions:
            _, *memory = decision.positional([logits, *memory])

    return np.array([_seconds(partial(decide, torch.zeros(rows, graph.classes))) / len(decisions) for rows in sizes])


def _seconds(work: Callable[[], object]) -> float:
    marks = [time.perf_counter()]
    for _ in range(REPEATS):
        work()
        marks.append(time.perf_counter())
    return float(np.median(np.diff(marks)))
