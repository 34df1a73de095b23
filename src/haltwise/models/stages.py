"""Splitting a model's exported graph into stages that can resume on fewer rows."""

import io
import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stderr
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import torch
from torch import SymInt, Tensor, fx, nn
from torch.export import Dim, ExportedProgram

from haltwise.core.modules import evaluating
from haltwise.models.blocks import Tap
from haltwise.models.inputs import Inputs, call, main_tensor

aten = torch.ops.aten
CHECKS = (aten._assert_tensor_metadata.default, aten._assert_scalar.default, aten.sym_constrain_range_for_size.default)


@dataclass(frozen=True)
class Stage:
    """`graph(*values)` gives the next stage's values, each with its rows on axis 0; the first is the tapped output."""

    graph: fx.GraphModule
    #: For each value handed on, the axes that run along the padded length.
    length_axes: tuple[tuple[int, ...], ...]


def export(model: nn.Module, taps: Sequence[Tap], inputs: Inputs, ragged: Sequence[str]) -> ExportedProgram:
    """Export the model in eval mode, returning every tap, for any number of rows and any length of `ragged` inputs."""
    shapes = {name: {0: Dim.DYNAMIC} | ({1: Dim.AUTO} if name in ragged else {}) for name in inputs}
    with evaluating(model), quietly():
        return torch.export.export(_Tapping(model, taps), (inputs,), dynamic_shapes=(shapes,), strict=False)


def size_bounds(program: ExportedProgram) -> list[list[tuple[int, float]]]:
    """Find, for each input and axis, the least and greatest size for which the graph holds."""

    def bounds(size: int | SymInt) -> tuple[int, float]:
        if isinstance(size, int) or size.node.expr.is_number:
            return int(size), int(size)
        limits = program.range_constraints[size.node.expr]
        # Export assumes sizes of 2 or more without the model asking for it.
        return 1 if limits.lower <= 2 else int(limits.lower), float(limits.upper)

    return [[bounds(size) for size in node.meta["val"].shape] for node in _user_inputs(program)]


def split(program: ExportedProgram) -> list[Stage]:
    """Split `program` into one stage for each output. The first takes the model's inputs, in order."""
    graph = _Graph(program)
    stages: list[Stage] = []
    wanted: list[fx.Node] = []
    # From the last stage back, since each must hand on what the later ones turn out to need.
    for t in reversed(range(len(graph.taps))):
        stage, wanted = graph.stage(t, [graph.taps[t], *(node for node in wanted if node is not graph.taps[t])])
        stages.append(stage)
    return stages[::-1]


class _Tapping(nn.Module):
    def __init__(self, model: nn.Module, taps: Sequence[Tap]) -> None:
        super().__init__()
        self.model = model
        self.paths = [tap.path for tap in taps]

    def forward(self, inputs: Inputs) -> list[Tensor]:
        tapped: list[Tensor] = []

        def keep(path: str, module: nn.Module, args: object, output: object) -> None:
            if len(tapped) < len(self.paths) and path == self.paths[len(tapped)]:
                tensor = main_tensor(output)
                assert tensor is not None
                tapped.append(tensor.clone())  # The clone marks this moment in the graph.

        with ExitStack() as hooks:
            for path in set(self.paths):
                hooks.enter_context(self.model.get_submodule(path).register_forward_hook(partial(keep, path)))
            call(self.model, inputs)
        return tapped


class _Graph:
    """An exported graph, and what is known about each node's relation to the rows."""

    def __init__(self, program: ExportedProgram) -> None:
        self.nodes = list(program.graph.nodes)
        self.position = {node: index for index, node in enumerate(self.nodes)}
        self.inputs = _user_inputs(program)
        marks = list(self.nodes[-1].args[0])
        self.taps = [mark.args[0] for mark in marks]
        self.spans = list(pairwise([-1, *(self.position[mark] for mark in marks)]))
        self.batch = {symbol for node in self.inputs for symbol in _symbols(node.meta["val"].shape[0])}
        self.length = {s for node in self.inputs for size in node.meta["val"].shape[1:] for s in _symbols(size)}

        weights = program.state_dict | program.constants
        self.attributes = {s.arg.name: weights[s.target] for s in program.graph_signature.input_specs if s.target}
        for node in program.graph.find_nodes(op="get_attr"):
            self.attributes[node.name] = program.graph_module.get_submodule(node.target)

        self.from_inputs = set(self.inputs)
        for node in self.nodes:
            if node.target is not aten.sym_size.int and self.from_inputs.intersection(node.all_input_nodes):
                self.from_inputs.add(node)

    def axes(self, node: fx.Node, symbols: set[object]) -> list[int]:
        value = node.meta.get("val")
        sizes = value.shape if isinstance(value, Tensor) else ()
        return [axis for axis, size in enumerate(sizes) if _symbols(size) & symbols]

    def stage(self, t: int, outputs: list[fx.Node]) -> tuple[Stage, list[fx.Node]]:
        """Build stage `t`, and list the nodes that it takes from the stage before."""
        begin, end = self.spans[t]
        graph = fx.Graph()
        copies: dict[fx.Node, fx.Node] = {}
        taken: list[fx.Node] = []

        def take(node: fx.Node) -> fx.Node:
            taken.append(node)
            with graph.inserting_before(next((n for n in graph.nodes if n.op != "placeholder"), graph._root)):
                value = graph.placeholder(node.name)
            return self._restore_rows(graph, value, node)

        def copy(node: fx.Node) -> fx.Node:
            if node not in copies:
                copies[node] = build(node)
            return copies[node]

        def build(node: fx.Node) -> fx.Node:
            if node.name in self.attributes:
                return graph.create_node("get_attr", node.name)
            earlier = t > 0 and self.position[node] < begin
            # Only rows cross a cut. Sizes, positions and the like are worked out afresh for the rows that remain.
            if earlier and node in self.from_inputs and self.axes(node, self.batch):
                return take(node)
            if earlier and node.target is aten.sym_size.int:
                for axis, size in enumerate(self.taps[t - 1].meta["val"].shape):
                    if isinstance(size, SymInt) and size.node.expr == node.meta["val"].node.expr:
                        return graph.call_function(aten.sym_size.int, (copy(self.taps[t - 1]), axis))
            if node.target is aten.dropout.default and not node.args[2]:
                return copy(node.all_input_nodes[0])
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), copy)
            # Dropping rows makes a tensor contiguous, so a view that was valid on the old strides may not be now.
            target = aten.reshape.default if node.target is aten.view.default else node.target
            return graph.call_function(target, args, kwargs)  # type: ignore[arg-type]

        for node in [self.taps[t - 1]] if t else self.inputs:
            copies[node] = take(node)
        for node in self.nodes[begin + 1 : end]:
            if node.op == "call_function" and node.target not in CHECKS:
                copy(node)
        graph.output(tuple(self._rows_first(graph, copy(node), node) for node in outputs))
        graph.eliminate_dead_code()
        used = {node.target: self.attributes[node.target] for node in graph.find_nodes(op="get_attr")}
        return Stage(fx.GraphModule(used, graph), tuple(self._length_axes(node) for node in outputs)), taken

    def _fold(self, node: fx.Node) -> tuple[int, int]:
        """Find the axis that holds the rows, and how many entries each row has there, as when heads are folded in."""
        axis = self.axes(node, self.batch)[0]
        size = node.meta["val"].shape[axis].node.expr
        return axis, int(size.subs(dict.fromkeys(self.batch, 1)))

    def _rows_first(self, graph: fx.Graph, value: fx.Node, node: fx.Node) -> fx.Node:
        axis, per_row = self._fold(node)
        if axis:
            value = graph.call_function(aten.movedim.int, (value, axis, 0))
        return graph.call_function(aten.unflatten.int, (value, 0, [-1, per_row])) if per_row > 1 else value

    def _restore_rows(self, graph: fx.Graph, value: fx.Node, node: fx.Node) -> fx.Node:
        axis, per_row = self._fold(node)
        if per_row > 1:
            value = graph.call_function(aten.flatten.using_ints, (value, 0, 1))
        return graph.call_function(aten.movedim.int, (value, 0, axis)) if axis else value

    def _length_axes(self, node: fx.Node) -> tuple[int, ...]:
        rows, per_row = self._fold(node)
        added = 1 if per_row > 1 else 0
        moved = [axis + 1 if axis < rows else axis for axis in self.axes(node, self.length)]
        return tuple(axis + added for axis in moved)


def _user_inputs(program: ExportedProgram) -> list[fx.Node]:
    names = program.graph_signature.user_inputs
    return [node for node in program.graph.nodes if node.op == "placeholder" and node.name in names]


def _symbols(size: int | SymInt) -> set[object]:
    return set(size.node.expr.free_symbols) if isinstance(size, SymInt) else set()


@contextmanager
def quietly() -> Iterator[None]:
    """Silence the pages of graph that a failed export prints. The caller reports the reason in one line."""
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(level)
