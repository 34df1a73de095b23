"""Turning a model, in one segment per kept exit, and a policy's decisions into small ONNX models."""

import re
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass
from functools import cache, reduce
from itertools import islice
from operator import attrgetter
from typing import TypeVar

import torch
from onnx import GraphProto, ModelProto
from onnx.utils import Extractor
from torch import Tensor, fx, nn
from torch.export import Dim, ExportedProgram
from torch.onnx._internal.exporter import _core
from torch.onnx._internal.exporter._registration import ONNXRegistry
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from haltwise.core.loop import Policy
from haltwise.core.modules import evaluating
from haltwise.core.staged import Subset, take_rows
from haltwise.inference.errors import HaltwiseError, first_line
from haltwise.inference.preprocessing import WORD_MASK
from haltwise.models.attached import Attached
from haltwise.models.blocks import Tap
from haltwise.models.cut import Cut, difference, needed_length, rounding
from haltwise.models.heads import DenseHead
from haltwise.models.inputs import Inputs, Padding, name_inputs
from haltwise.models.stages import quietly
from haltwise.runtimes.onnx.operators import PoolingByProduct, fuse_attention
from haltwise.runtimes.onnx.writer import OPSET
from haltwise.stopping.learned import LearnedPolicy

Module = TypeVar("Module", bound=nn.Module)

aten = torch.ops.aten
#: What one protocol buffer can hold.
MAX_BYTES = 2**31 - 1
#: No policy's own values have this width, so it marks those that run along the tokens.
BLANK_LENGTH = 37
UNSUPPORTED = (torch.float16, torch.bfloat16, torch.float64)


@dataclass(frozen=True)
class Part:
    """A module to convert to ONNX, for which `module(*example)` gives tensors.

    Any number of rows may come, and any size along the `length_axes`.
    """

    module: nn.Module
    example: Sequence[Tensor]
    length_axes: Sequence[Sequence[int]]


def convert(parts: Sequence[Part], subject: str) -> list[ModelProto]:
    """Convert each part to an ONNX model. They are exported side by side, since each export has a large fixed cost."""
    together = _Together(parts)
    try:
        with quietly(), torch.inference_mode(False), torch.no_grad():
            program = _core.export(_export(together), registry=_translations(), opset_version=OPSET, verbose=False)
    except Exception as error:
        raise HaltwiseError(
            f"Could not convert {subject} to ONNX: {_reason(error)}. Rewrite that step, or use the torch runtime."
        ) from error
    whole = program.model_proto
    _keep_norms_apart(whole.graph)
    _forget_origins(whole.graph)
    extractor = Extractor(whole)
    inputs = (value.name for value in whole.graph.input)
    outputs = (value.name for value in whole.graph.output)
    return [
        extractor.extract_model(list(islice(inputs, len(part.example))), list(islice(outputs, count)))
        for part, count in zip(parts, together.counts, strict=True)
    ]


@cache
def _translations() -> ONNXRegistry:
    """Build the exporter's table of operator translations once, for `_core.export`.

    `torch.onnx.export` builds a new one each time, which takes longer than converting a policy.
    """
    return ONNXRegistry.from_torchlib(opset_version=OPSET)


def _keep_norms_apart(graph: GraphProto) -> None:
    """Replace each Add that feeds a LayerNormalization with a Sum.

    ONNX Runtime would fuse Add and LayerNormalization into a kernel several times slower. It leaves Sum alone.
    """
    normalised = {node.input[0] for node in graph.node if node.op_type == "LayerNormalization"}
    for node in graph.node:
        if node.op_type == "Add" and node.output[0] in normalised:
            node.op_type = "Sum"


def _forget_origins(graph: GraphProto) -> None:
    """Remove each node's metadata, whose stack trace names the paths of the exporting machine."""
    for node in graph.node:
        node.ClearField("metadata_props")
        for attribute in node.attribute:
            if attribute.HasField("g"):
                _forget_origins(attribute.g)


class _Together(nn.Module):
    def __init__(self, parts: Sequence[Part]) -> None:
        super().__init__()
        self.parts = parts
        self.owners = nn.ModuleList(part.module for part in parts)
        with torch.no_grad():
            self.counts = [len(outputs) for outputs in self.forward([part.example for part in parts])]

    def forward(self, inputs: Sequence[Sequence[Tensor]]) -> list[list[Tensor]]:
        # The copies cost nothing in ONNX. They keep in-place steps off the inputs, and give each output its own name.
        results = []
        for part, values in zip(self.parts, inputs, strict=True):
            outputs = part.module(*(value.clone() for value in values))
            results.append([output.clone() for output in outputs])
        return results


def _export(together: _Together) -> ExportedProgram:
    example = []
    shapes = []
    for part in together.parts:
        example.append([value.clone(memory_format=torch.contiguous_format) for value in part.example])
        shapes.append([{0: Dim.DYNAMIC} | dict.fromkeys(axes, Dim.AUTO) for axes in part.length_axes])
    try:
        return torch.export.export(together, (example,), dynamic_shapes=(shapes,), strict=False)
    except Exception:  # Only the slower, strict tracer can follow `len(tensor)` without fixing the number of rows.
        return torch.export.export(together, (example,), dynamic_shapes=(shapes,), strict=True)


def _reason(error: BaseException) -> str:
    """Find why an export failed. The exporter wraps its errors several times, and an inner one names the operator."""
    while True:
        if found := re.search(r"target=torch\.ops\.(\w+\.\w+)", str(error)):
            return f"the operator {found[1]} has no translation"
        if error.__cause__ is None:
            return first_line(error)
        error = error.__cause__


def _on_cpu(module: Module) -> Module:
    """Return `module` if it is on the CPU, and otherwise a copy that is."""
    if all(tensor.is_cpu for tensor in (*module.parameters(), *module.buffers())):
        return module
    with torch.inference_mode(False):
        # Given these, deepcopy makes no second set of weights on the device.
        weights = {id(weight): nn.Parameter(weight.cpu(), requires_grad=False) for weight in module.parameters()}
        return deepcopy(module, weights).cpu()


@dataclass(frozen=True)
class Layout:
    """The layout of a segment's outputs: the tapped features, any mask of real tokens, and any other values."""

    #: How many of the values the head reads: the features, or those and the mask.
    head_inputs: int
    #: For each value, the axes that run along the padded length.
    length_axes: Sequence[Sequence[int]]
    #: The least length to which padding may be trimmed, or None if it must stay.
    shortest: int | None
    #: How often the model reads each token, which is once for every label of a zero-shot classifier.
    passes: int = 1


@dataclass(frozen=True)
class Segment:
    stage: Part
    head: Part
    layout: Layout


def segments(model: Subset, example: Inputs) -> tuple[list[str], list[Segment]]:
    """Cut one model at its kept exits. Returns the names of its inputs, and the segments."""
    attached = model.model
    if not isinstance(attached, Attached) or any(isinstance(head, DenseHead) for head in attached.heads):
        raise HaltwiseError(
            "Only a model from `attach` with one answer per row converts to ONNX. Use the torch runtime."
        )
    example = name_inputs(example, attached.names)
    for tensor in (*example.values(), *attached.parameters()):
        if tensor.dtype in UNSUPPORTED:
            raise HaltwiseError(f"Expected a float32 model for ONNX, but found {tensor.dtype}. Call .float() on it.")
    attached = _on_cpu(attached)
    example = {name: value.cpu() for name, value in example.items()}
    with evaluating(attached):
        cut = attached.cut_for(example)
    if cut is None:
        raise HaltwiseError(
            f"Could not convert the model to ONNX, because {attached.obstacle or 'its stages refuse these inputs'}. "
            "Use the torch runtime."
        )
    with torch.inference_mode(False), torch.no_grad():
        chain = _Chain(attached, cut, model.stages, _padded_rows(attached.three_rows(example), attached.padding))
    return list(cut.signature), [chain.segment(t, exit) for t, exit in enumerate(model.kept)]


def check_size(size: int) -> None:
    """Refuse a model whose file would have `size` bytes, if no file can."""
    if size > MAX_BYTES:
        raise HaltwiseError(
            f"One ONNX file holds up to 2 GB, but this model needs {size / 2**30:.1f} GB. Use the torch runtime."
        )


class _Chain:
    """All stages in one graph, where a mask can be followed to its source. Copies mark the ends of the segments."""

    def __init__(self, attached: Attached, cut: Cut, groups: Sequence[range], example: Inputs) -> None:
        self.attached = attached
        self.cut = cut
        self.graph = fx.Graph()
        self.weights: dict[str, Tensor | nn.Module] = {}
        inputs = {name: self.graph.placeholder(f"input_{index}") for index, name in enumerate(cut.signature)}
        self.axes = {
            inputs[name]: tuple(axis for axis, (low, high) in enumerate(bounds) if axis and low < high)
            for name, (_, _, bounds) in cut.signature.items()
        }
        #: For each segment, the nodes it may take; and at the end those that the last one gives.
        self.ends = [list(inputs.values())]
        padding = attached.padding
        source = inputs.get(padding.name) if padding else None
        self.head_inputs = 1 if source is None else 2
        attention = self._link(groups, source)
        check_size(sum(map(self._bytes, groups)))
        self.graph.output([end[: self.head_inputs] for end in self.ends[1:]])

        self.values = self._run([example[name] for name in inputs])
        self.shortest = self._shortest(padding.mask(example)) if padding and source is not None else None
        for node, mask in attention:
            fuse_attention(node, self.values, mask, source)
        self.graph.eliminate_dead_code()

    def _run(self, inputs: Sequence[Tensor]) -> dict[fx.Node, Tensor]:
        """Compute the value of every node."""
        interpreter = fx.Interpreter(fx.GraphModule(self.weights, self.graph), garbage_collect_values=False)
        interpreter.run(*(value.clone() for value in inputs))
        return interpreter.env

    def _shortest(self, mask: Tensor | None) -> int | None:
        """Find the least length that a row may be cut to, or None if the padding in `mask` changes any value."""
        if mask is None or not self.cut.ragged:
            return None
        shortest: int = max(self.cut.signature[name][2][1][0] for name in self.cut.ragged)
        lengths = [max(needed_length(each[None]), shortest) for each in mask]
        padded = [row for row, length in enumerate(lengths) if length < mask.shape[1]]
        if not padded:
            return None
        # Padding before a text may attend to all places, as in DeBERTa, and so says nothing of real tokens.
        row = min(padded, key=lambda row: (not mask[row, 0], lengths[row]))
        length = lengths[row]

        def trimmed(node: fx.Node) -> Tensor:
            return reduce(lambda value, axis: value.narrow(axis, 0, length), self.axes[node], self.values[node][[row]])

        try:
            alone = self._run(list(map(trimmed, self.ends[0])))
            gap = max(difference(trimmed(node), alone[node]) for end in self.ends[1:] for node in end)
        except Exception:  # The model's own code may refuse that length in any way.
            return None
        return shortest if gap <= rounding(torch.float32, mask.device) else None

    def _bytes(self, group: range) -> int:
        """Count the weights of one segment. It has its own copy of those that it shares with another."""
        names = {node.target for at in group for node in self.cut.stages[at].graph.graph.find_nodes(op="get_attr")}
        return sum(weight.nbytes for name in names if isinstance(weight := self.weights[name], Tensor))

    def _link(self, groups: Sequence[range], source: fx.Node | None) -> list[tuple[fx.Node, fx.Node | None]]:
        """Copy the stages in, and return each attention step with the mask of its segment."""
        values = self.ends[0]
        padding = self.attached.padding
        mask = None
        attention = []
        if source is not None and padding:
            is_real = aten.ne.Scalar if padding.value_is_padding else aten.eq.Scalar
            real = self.graph.call_function(is_real, (source, padding.value))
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
            self.ends.append(list(values))
            if mask is not None:
                mask = self._mark(mask, (1,))
                self.ends[-1].insert(1, mask)
        return attention

    def _mark(self, node: fx.Node, axes: tuple[int, ...]) -> fx.Node:
        mark = self.graph.call_function(aten.clone.default, (node,))
        self.axes[mark] = axes
        return mark

    def segment(self, t: int, exit: int) -> Segment:
        nodes = list(self.graph.nodes)
        before = [node for node in self.ends[t] if node in nodes]
        after = [node for node in self.ends[t + 1] if node in nodes]
        graph = fx.Graph()
        copies = {node: graph.placeholder(node.name) for node in before}
        for node in nodes[max(map(nodes.index, before)) + 1 : max(map(nodes.index, after)) + 1]:
            copies[node] = graph.node_copy(node, copies.__getitem__)
        graph.output([copies[node] for node in after])
        heads = self.attached.heads
        head = _Head(self.cut.taps[exit], heads[exit] if exit < len(heads) else None)
        return Segment(
            self._part(fx.GraphModule(self.weights, graph), before),
            self._part(head, after[: self.head_inputs]),
            Layout(self.head_inputs, [self.axes[node] for node in after], self.shortest),
        )

    def _part(self, module: nn.Module, inputs: Sequence[fx.Node]) -> Part:
        return Part(module, [self.values[node] for node in inputs], [self.axes[node] for node in inputs])


class _Head(nn.Module):
    def __init__(self, tap: Tap, head: nn.Module | None) -> None:
        super().__init__()
        self.tap = tap
        self.head = head

    def forward(self, features: Tensor, mask: Tensor | None = None) -> list[Tensor]:
        features = self.tap.arrange(features)
        if self.head is None:
            return [features]
        with PoolingByProduct():
            return [self.head(features, None if mask is None else mask.bool())]


def _padded_rows(example: Inputs, padding: Padding | None) -> Inputs:
    """Make three rows with some padding at either end, to show what each attention mask hides."""
    rows: Inputs = take_rows(example, torch.arange(3) % len(next(iter(example.values()))))
    if padding and padding.name in rows:
        marks = rows[padding.name]
        marks[1, -1] = marks[2, 0] = padding.value if padding.value_is_padding else not padding.value
    return rows


def blank_batch(policy: Policy, rows: int, width: int) -> tuple[Tensor, Tensor | None]:
    """Make blank logits of the shape that `policy` decides on, and its first memory."""
    shape = (rows, BLANK_LENGTH) if policy.context == WORD_MASK else (rows,)
    return torch.zeros(*shape, width), torch.ones(shape, dtype=torch.long) if policy.context else None


def convert_policy(policy: Policy, width: int, exits: int) -> list[ModelProto]:
    """Convert the policy's `goes_on` at each early exit to ONNX, for outputs (rows, ..., `width`).

    The memory becomes a flat list of tensors.
    """
    if isinstance(policy, LearnedPolicy) and policy.rule == "draw":
        raise HaltwiseError("A policy that draws at random cannot go into an ONNX file. Use policy.using('threshold').")
    policy = _on_cpu(policy)
    parts = []
    with torch.inference_mode(False), evaluating(policy):
        logits, memory = blank_batch(policy, 3, width)
        for t in range(exits - 1):
            example = [logits, *_tensors(memory)]
            axes = [(1,) if logits.ndim == 3 and each.shape[1:2] == (BLANK_LENGTH,) else () for each in example]
            parts.append(Part(_Decision(policy, t, memory), example, axes))
            _, memory = policy.goes_on(t, logits, memory)
        return convert(parts, f"the policy {type(policy).__name__}") if parts else []


class _Decision(nn.Module):
    def __init__(self, policy: Policy, t: int, memory: object) -> None:
        super().__init__()
        self.policy = policy
        self.t = t
        self.leaves, self.nesting = tree_flatten(memory)

    def forward(self, logits: Tensor, *remembered: Tensor) -> list[Tensor]:
        tensors = iter(remembered)
        leaves = [next(tensors) if isinstance(leaf, Tensor) else leaf for leaf in self.leaves]
        going, memory = self.policy.goes_on(self.t, logits, tree_unflatten(leaves, self.nesting))
        return [going, *_tensors(memory)]


def _tensors(memory: object) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(memory) if isinstance(leaf, Tensor)]
