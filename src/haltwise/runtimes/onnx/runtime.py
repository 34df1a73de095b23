"""ONNX Runtime as a way to serve a model with exits, and what each part of a run costs in it."""

import json
import math
import tempfile
import timeit
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from onnx import ModelProto, TensorProto, ValueInfoProto, helper
from torch import Tensor

from haltwise.core.loop import Policy
from haltwise.core.staged import Staged, State, Subset
from haltwise.inference.certificate import Json
from haltwise.inference.predictor import GraphRunner
from haltwise.inference.weights import write_apart
from haltwise.models.blocks import Tap
from haltwise.models.cascade import Cascade, Member
from haltwise.models.inputs import Inputs
from haltwise.runtimes.base import OnGraph
from haltwise.runtimes.onnx.conversion import blank_batch, check_size, convert_policy
from haltwise.runtimes.onnx.first_token import for_first_token
from haltwise.runtimes.onnx.graph import Graph
from haltwise.runtimes.onnx.groups import GROUP_TOKENS, Grouped, Together, Work
from haltwise.runtimes.onnx.writer import Writer, int64, new_model, open_session, weight_bytes, write_model
from haltwise.runtimes.profile import Floats, LatencyProfile, measure_profile
from haltwise.runtimes.timing import benchmark

CPU = torch.device("cpu")
#: In the share of the stages, each batch counts at its fastest of this many runs.
BENCHMARKS = 3
#: A small call is timed as the median of this many.
REPEATS = 30


class TensorSession:
    """A session that takes tensors on any device, and gives tensors on the CPU. It may answer `by_rows`."""

    def __init__(self, model: ModelProto | Path, shares_arena: bool = False, by_rows: bool = False) -> None:
        self.session = open_session(model, shares_arena)
        self.by_rows = by_rows
        self.inputs = self.session.inputs

    def __call__(self, inputs: Mapping[str, Tensor]) -> list[Tensor]:
        arrays = {name: value.numpy(force=True) for name, value in inputs.items()}
        return [torch.from_numpy(array) for array in self.session(arrays, self.by_rows)]

    def positional(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        return self(dict(zip(self.inputs, inputs, strict=True)))


class Onnx:
    """Assembles each plan from the `pieces` of its models, by the model and whether it is in int8.

    A float model without pieces is converted for inputs like `example`, once for each set of exits. The model, its
    policy and the batches may be on any device. What is converted is then a copy on the CPU.
    """

    name = "onnx"

    def __init__(self, example: Inputs, pieces: Mapping[tuple[Staged, bool], Graph] | None = None) -> None:
        self.example = example
        self.pieces = dict(pieces or {})
        self.converted: dict[tuple[Staged, tuple[int, ...]], Graph] = {}

    def graph(self, model: Subset) -> Graph:
        if isinstance(model.model, Cascade):
            return Graph.chained(list(map(self.graph, model.model.members)))
        is_int8 = isinstance(model, Member) and model.int8
        if is_int8 or (model.model, False) in self.pieces:
            return self.pieces[model.model, is_int8].only(model.kept)
        key = (model.model, model.kept)
        if key not in self.converted:
            self.converted[key] = Graph.of(model, self.example)
        return self.converted[key]

    def file(self, model: Subset, policy: Policy) -> ModelProto:
        return self.graph(model).adaptive(policy)

    def steered_file(self, model: Subset, policy: Policy, optional: Sequence[str]) -> ModelProto:
        """Assemble the graph that is saved or exported, whose caller may set its first and last exit."""
        file = self.graph(model).adaptive(policy, steered=True, optional=optional)
        check_size(weight_bytes(file))
        return file

    def runner(self, model: Subset, policy: Policy, pooled: int | None = None) -> OnGraph:
        """Make a runner of the plan's ONNX file.

        Pooling needs only a large batch, since the file gathers the survivors of all its rows.
        """
        file = self.file(model, policy)
        check_size(weight_bytes(file))  # Each of its models may fit, and yet not all together.
        with tempfile.TemporaryDirectory(prefix="haltwise-") as folder:
            return runner_of(write_apart(file, Path(folder)), model.costs)

    def export(self, path: Path, model: Subset, policy: Policy, optional: Sequence[str], facts: Json) -> None:
        """Write the file that is deployed, with `facts` as its metadata."""
        file = self.steered_file(model, policy, optional)
        for name, value in facts.items():
            file.metadata_props.add(key=name, value=json.dumps(value))
        write_model(file, path)

    def stage_share(self, model: Subset, policy: Policy, batches: Sequence[Inputs]) -> float:
        """Measure the stages' share of the file's time, against a copy with only its stages and an empty copy.

        The runtime's profiler would triple the time of small operators. Gathering survivors counts as part of a stage.
        """
        whole = TensorSession(self.file(model, policy))
        staged = TensorSession(self.graph(model).routing_only(stages=True))
        empty = TensorSession(self.graph(model).routing_only(stages=False))
        pairs = [(batch, batch | survivors(whole(batch)[1], model.exits - 1)) for batch in batches]
        contenders: dict[str, Callable[[tuple[Inputs, Inputs]], object]] = {
            "whole": lambda pair: whole(pair[0]),
            "staged": lambda pair: staged(pair[1]),
            "empty": lambda pair: empty(pair[1]),
        }
        runs = [list(benchmark(contenders, pairs, CPU).values()) for _ in range(BENCHMARKS)]
        total, with_stages, without = np.min(runs, axis=0).sum(1)
        return float(np.clip((with_stages - without) / total, 0.01, 1))


class Assembled(Onnx):
    """Runs the exits `kept` in one int8 graph, at this `share` of their float cost. Format 2 saved int8 so."""

    def __init__(self, graph: Graph, kept: Sequence[int], share: float) -> None:
        super().__init__({})
        self.whole = graph
        self.kept = tuple(kept)
        self.share = share

    def graph(self, model: Subset) -> Graph:
        return self.whole

    def settings(self) -> Json:
        return {"exits": self.kept, "share": self.share, **self.whole.settings()}


def runner_of(file: ModelProto | Path, exit_costs: Sequence[float]) -> OnGraph:
    return OnGraph(GraphRunner(open_session(file), exit_costs))


def survivors(exits: Tensor, branches: int) -> Inputs:
    """Make the inputs that tell `routing_only` which rows go on, for rows that leave at `exits`."""
    return {f"survivors_{t}": (exits[exits >= t] > t).nonzero()[:, 0] for t in range(branches)}


class Sessions(Staged):
    """The pieces of one model, each in a session of its own, to be traced and timed. Without heads it reads features.

    They share one arena, as in the file. With one each, they would keep the activations of all layers at once.
    """

    def __init__(self, graph: Graph) -> None:
        super().__init__(len(graph.stages))
        self.graph = graph
        _register_empty_arena()
        opened = partial(TensorSession, shares_arena=True)
        self.stages = [opened(for_first_token(stage), by_rows=True) for stage in graph.stages]
        self.heads = [opened(head) for head in graph.heads]
        self.takers = [opened(_taker(stage)) for stage in graph.stages]
        _register_empty_arena()  # So that theirs is freed with them.

    def start(self, inputs: Inputs) -> State:
        return State([inputs[name] for name in self.graph.names])

    def step(self, t: int, state: State) -> State:
        return _Values(self.stages[t].positional(state.rows), self.takers[t])

    def read(self, t: int, state: State) -> Tensor:
        values: list[Tensor] = state.rows
        return self.heads[t].positional(values[: len(self.heads[t].inputs)])[0] if self.heads else values[0]

    def tapped(self, taps: Sequence[Tap], inputs: Inputs) -> Iterator[tuple[Tensor, Tensor | None]]:
        """Give the features at the `taps` of the model's stages, and any mask, as `Attached.tapped` does."""
        state = self.start(inputs)
        for t, layout in enumerate(self.graph.layouts):
            state = self.step(t, state)
            yield taps[t].arrange(state.rows[0]), state.rows[1].bool() if layout.head_inputs == 2 else None

    def profile(self, batches: Sequence[Inputs], batch_size: int) -> LatencyProfile:
        """Time each piece as the file runs it: on one group at a time, and without a call of its own."""
        rows = LatencyProfile.sizes(batch_size)
        group = batch_size
        grouping = np.zeros(len(rows))
        call = _call_seconds(1)
        if self.graph.entries[0].shortest is not None:
            mask = self.step(0, self.start(batches[0])).rows[1]
            group = min(math.ceil(GROUP_TOKENS / mask.shape[1] / self.graph.entries[0].passes), batch_size)
            loop = TensorSession(_empty_groups())
            grouping += [max(_seconds(partial(loop.positional, [mask[:size]])) - call, 0) for size in rows]
        profile = measure_profile(self, batches, group, [], CPU)

        def for_rows(table: Floats, calls: Floats | float = call) -> Floats:
            own = np.maximum(table - calls, table / 10)
            return np.array(
                [np.interp(rows, profile.rows, each) * np.maximum(np.divide(rows, group), 1) for each in own]
            )

        # Each exit that a plan keeps costs one head, and one loop over the groups.
        heads = for_rows(profile.heads) + grouping
        stages = for_rows(profile.stages, np.array(list(map(_call_seconds, profile.rows))))
        return replace(profile, rows=rows, stages=stages, heads=heads, leaving=for_rows(profile.leaving))


class _Values(State):
    def take(self, index: Tensor) -> State:
        return _Values(self.shared.positional([*self.rows, index]), self.shared)


def _register_empty_arena() -> None:
    """Register an empty memory arena, which replaces the last one for sessions that are opened from now on."""
    arena = onnxruntime.OrtAllocatorType.ORT_ARENA_ALLOCATOR
    memory = onnxruntime.OrtMemoryInfo("Cpu", arena, 0, onnxruntime.OrtMemType.DEFAULT)
    onnxruntime.create_and_register_allocator(memory, onnxruntime.OrtArenaCfg({}))


def _taker(stage: ModelProto) -> ModelProto:
    model = new_model()
    writer = Writer(model.graph, "route")
    model.graph.input.extend([*stage.graph.output, helper.make_tensor_value_info("rows", TensorProto.INT64, [None])])
    taken = Together([value.name for value in stage.graph.output]).take(writer, "rows").values
    model.graph.output.extend(ValueInfoProto(name=name) for name in taken)
    return model


def _call_seconds(rows: int) -> float:
    """Time the call of a session that does nothing with so many rows."""
    model = new_model()
    model.graph.input.append(helper.make_tensor_value_info("value", TensorProto.FLOAT, [None]))
    model.graph.output.add(name=Writer(model.graph, "route").op("Identity", "value"))
    return _seconds(partial(TensorSession(model, by_rows=True).positional, [torch.zeros(rows)]))


def _empty_groups() -> ModelProto:
    """Make a model that runs the rows of a mask in groups, through stages that do next to nothing."""
    model = new_model()
    writer = Writer(model.graph, "route")
    model.graph.input.append(helper.make_tensor_value_info("mask", TensorProto.INT32, [None, None]))

    def write(body: Writer, values: Sequence[str]) -> list[str]:
        return [body.op("Cast", body.op("Gather", *values, int64(0), axis=1), to=TensorProto.FLOAT)]

    _, [logits] = Grouped.of(writer, ["mask"], "mask", 1).run(writer, Work(write, [[1]], [], has_logits=True))
    model.graph.output.add(name=logits)
    return model


def decision_seconds(policy: Policy, width: int, sizes: Sequence[int]) -> Floats:
    """Time one decision on `width` logits at each size. The cost of the call stands in for that of a branch."""
    # Two decisions show it all: one without a memory, and one with.
    decisions = [TensorSession(decision) for decision in convert_policy(policy, width, 3)]

    def decide(logits: Tensor, context: Tensor | None) -> None:
        memory = [] if context is None else [context]
        for decision in decisions:
            _, *memory = decision.positional([logits, *memory])

    batches = [blank_batch(policy, rows, width) for rows in sizes]
    return np.array([_seconds(partial(decide, *batch)) / len(decisions) for batch in batches])


def _seconds(work: Callable[[], object]) -> float:
    return float(np.median(timeit.repeat(work, number=1, repeat=REPEATS)))
