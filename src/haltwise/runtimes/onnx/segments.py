"""Regrouping a model's stages into one segment per kept exit, each handing on only what is still needed."""

from collections.abc import Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, fx, nn

from haltwise.core.modules import evaluating
from haltwise.core.staged import Subset, take_rows
from haltwise.inference.errors import HaltwiseError
from haltwise.models.attached import Attached
from haltwise.models.blocks import Tap
from haltwise.models.cut import Cut
from haltwise.models.inputs import Inputs, Padding, name_inputs
from haltwise.runtimes.onnx.attention import fuse_attention
from haltwise.runtimes.onnx.converting import Part, check_size
from haltwise.runtimes.onnx.pooling import PoolingByProduct

aten = torch.ops.aten
UNSUPPORTED = (torch.float16, torch.bfloat16, torch.float64)


@dataclass(frozen=True)
class Layout:
    """What a segment gives: the tapped features, the mask of real tokens if `masked`, and then any other values."""

    masked: bool
    #: For each value, the axes that run along the padded length.
    length_axes: Sequence[Sequence[int]]
    #: The least length to which padding may be trimmed, or None if it must stay.
    shortest: int | None


@dataclass(frozen=True)
class Segment:
    stage: Part
    head: Part
    layout: Layout


def segments(model: Subset, example: Inputs) -> tuple[list[str], list[Segment]]:
    """The names of the inputs that the first segment takes, and the segments."""
    attached = model.model
    if not isinstance(attached, Attached) or attached.dense:
        raise HaltwiseError(
            "Only a model from `attach` with one answer per row converts to ONNX. Use the torch runtime."
        )
    example = name_inputs(example, attached.names)
    if odd := [x for x in (*example.values(), *attached.parameters()) if not x.is_cpu or x.dtype in UNSUPPORTED]:
        raise HaltwiseError(
            f"Expected a float32 model on the CPU for ONNX, but found {odd[0].dtype} on {odd[0].device}. "
            "Convert it with .float().cpu() first."
        )
    with evaluating(attached):
        cut = attached.cut_for(example)
    if cut is None:
        raise HaltwiseError(
            f"Could not convert the model to ONNX, because {attached.obstacle or 'its stages refuse these inputs'}. "
            "Use the torch runtime."
        )
    with torch.inference_mode(False), torch.no_grad():
        chain = _Chain(attached, cut, model.stages, _probe(example, attached.padding))
    return list(cut.signature), [chain.segment(t, exit) for t, exit in enumerate(model.kept)]


class _Chain:
    """All stages in one graph, where a mask can be followed to its source. Copies mark the ends of the segments."""

    def __init__(self, attached: Attached, cut: Cut, groups: Sequence[range], probe: Inputs) -> None:
        self.attached, self.cut, self.graph = attached, cut, fx.Graph()
        self.weights: dict[str, Any] = {}
        inputs = {name: self.graph.placeholder(f"input_{index}") for index, name in enumerate(cut.signature)}
        self.axes = {
            inputs[name]: tuple(axis for axis, (low, high) in enumerate(bounds) if axis and low < high)
            for name, (_, _, bounds) in cut.signature.items()
        }
        #: For each segment, the nodes it may take; and at the end those that the last one gives.
        self.ends = [list(inputs.values())]
        padding = attached.padding
        source = inputs.get(padding.name) if padding else None
        self.masked = source is not None
        attention = self._link(groups, source)
        check_size(sum(weight.nbytes for weight in self.weights.values() if isinstance(weight, Tensor)))
        self.graph.output([end[: 1 + self.masked] for end in self.ends[1:]])

        interpreter = fx.Interpreter(fx.GraphModule(self.weights, self.graph), garbage_collect_values=False)
        interpreter.run(*(probe[name].clone() for name in inputs))
        self.values = interpreter.env
        for node, mask in attention:
            fuse_attention(node, self.values, mask, source)
        self.graph.eliminate_dead_code()

    def _link(self, groups: Sequence[range], source: fx.Node | None) -> list[tuple[fx.Node, fx.Node | None]]:
        """Copy the stages in, and return each attention step with the mask of its segment."""
        values, mask, attention = self.ends[0], None, []
        if source is not None and (padding := self.attached.padding):
            real = self.graph.call_function(
                aten.ne.Scalar if padding.value_is_padding else aten.eq.Scalar, (source, padding.value)
            )
            mask = self.graph.call_function(aten.to.dtype, (real, torch.int32))
        for group in groups:
            for stage in (self.cut.stages[index] for index in group):
                copies = dict(zip(stage.graph.graph.find_nodes(op="placeholder"), values, strict=True))
                values = list(self.graph.graph_copy(stage.graph.graph, copies))  # type: ignore[arg-type]
                for node in stage.graph.graph.nodes:
                    if node.op == "get_attr":
                        self.weights[node.target] = attrgetter(node.target)(stage.graph)
                    elif node.target is aten.scaled_dot_product_attention.default:
                        attention.append((copies[node], mask))
            values = [self._mark(value, axes) for value, axes in zip(values, stage.length_axes, strict=True)]
            mask = mask and self._mark(mask, (1,))
            self.ends.append([values[0], *([mask] if mask else []), *values[1:]])
        return attention

    def _mark(self, node: fx.Node, axes: tuple[int, ...]) -> fx.Node:
        mark = self.graph.call_function(aten.clone.default, (node,))
        self.axes[mark] = axes
        return mark

    def segment(self, t: int, exit: int) -> Segment:
        nodes = list(self.graph.nodes)
        before, after = ([node for node in end if node in nodes] for end in self.ends[t : t + 2])
        graph = fx.Graph()
        copies = {node: graph.placeholder(node.name) for node in before}
        for node in nodes[max(map(nodes.index, before)) + 1 : max(map(nodes.index, after)) + 1]:
            copies[node] = graph.node_copy(node, copies.__getitem__)
        graph.output([copies[node] for node in after])
        heads = self.attached.heads
        head = _Head(self.cut.taps[exit], heads[exit] if exit < len(heads) else None)
        shortest = self.cut.shortest if self.cut.trims else None
        return Segment(
            self._part(fx.GraphModule(self.weights, graph), before),
            self._part(head, after[: 1 + self.masked]),
            Layout(self.masked, [self.axes[node] for node in after], shortest),
        )

    def _part(self, module: nn.Module, inputs: Sequence[fx.Node]) -> Part:
        return Part(module, [self.values[node] for node in inputs], [self.axes[node] for node in inputs])


class _Head(nn.Module):
    def __init__(self, tap: Tap, head: nn.Module | None) -> None:
        super().__init__()
        self.tap, self.head = tap, head

    def forward(self, features: Tensor, mask: Tensor | None = None) -> list[Tensor]:
        features = self.tap.arrange(features)
        with PoolingByProduct():
            return [features if self.head is None else self.head(features, None if mask is None else mask.bool())]


def _probe(example: Inputs, padding: Padding | None) -> Inputs:
    """Three rows, with some padding at either end: it shows what each attention mask hides."""
    rows: Inputs = take_rows(example, torch.arange(3) % len(next(iter(example.values()))))
    if padding and padding.name in rows:
        marks = rows[padding.name]
        marks[1, -1] = marks[2, 0] = padding.value if padding.value_is_padding else not padding.value
    return rows
