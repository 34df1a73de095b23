"""How rows pass through the stages of an ONNX file: texts in groups of like length, and anything else all at once.

On a CPU a token costs about the same in any group of a few hundred tokens or more. So groups gain nearly all that
packing the tokens end to end would, with the stages as they are and whatever their attention.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from onnx import GraphProto, TensorProto, helper

from haltwise.runtimes.onnx.writer import Writer, int64

#: A group takes no further row once it has this many tokens, as its values would outgrow the processor's caches.
GROUP_TOKENS = 2048
#: Nor does it take more padding than this. One more group costs about as much, which makes their sum the least.
GROUP_PADDING = 32
END = int64(np.iinfo(np.int64).max)

_tensor = helper.make_tensor_value_info
_sequence = helper.make_tensor_sequence_value_info


class Work(NamedTuple):
    """The stages between two exits. `write` takes their values, and gives those that go on and then any logits."""

    write: Callable[[Writer, Sequence[str]], Sequence[str]]
    #: For each value that it takes, the axes that run along the tokens.
    length_axes: Sequence[Sequence[int]]
    #: The element type of each value that goes on.
    types: Sequence[int]
    has_logits: bool


@dataclass(frozen=True)
class Together:
    """The names of the `values` of rows that run as one batch."""

    values: Sequence[str]

    def take(self, writer: Writer, rows: str) -> "Together":
        """Keep only these `rows`."""
        return Together([writer.op("Gather", value, rows) for value in self.values])

    def run(self, writer: Writer, work: Work) -> tuple["Together", Sequence[str]]:
        """Write the `work` for these rows. Returns what goes on, and any logits."""
        results = work.write(writer, self.values)
        return Together(results[: len(work.types)]), results[len(work.types) :]


@dataclass(frozen=True)
class Grouped:
    """The names of the `values` of rows that run in groups, each cut to the longest of its rows' `lengths`.

    Groups are formed where a model starts, and after that only lose rows. To join them would take padding a row again,
    and only the model knows what its values hold there.
    """

    #: The model's inputs for the whole batch or, after a stage, sequences that hold a tensor for each group.
    values: Sequence[str]
    #: (rows,) each. `places` count through the batch, or through the groups in turn.
    lengths: str
    places: str = ""
    #: (groups, 1): the place after each group's last.
    ends: str = ""
    #: How often the model reads each token. Groups are smaller by this factor.
    passes: int = 1

    @classmethod
    def of(cls, writer: Writer, inputs: Sequence[str], mask: str, shortest: int, passes: int = 1) -> "Grouped":
        """Find how long each row of a batch is: up to the last real token in its `mask`, and at least `shortest`."""
        lengths = writer.op("Add", writer.op("ArgMax", mask, axis=1, keepdims=0, select_last_index=1), int64(1))
        return cls(inputs, writer.op("Max", lengths, int64(shortest)) if shortest > 1 else lengths, passes=passes)

    def take(self, writer: Writer, rows: str) -> "Grouped":
        """Keep only these `rows`. No value is copied before its group runs."""
        places = writer.op("Gather", self.places, rows) if self.places else rows
        return replace(self, lengths=writer.op("Gather", self.lengths, rows), places=places)

    def run(self, writer: Writer, work: Work) -> tuple["Grouped", Sequence[str]]:
        """Write the `work` for these rows. Returns what goes on, and any logits."""
        count = writer.op("Shape", self.lengths)
        order = _order(writer, self.places, count) if self.ends else _order(writer, self.lengths, count, falling=True)
        lengths = writer.op("Gather", self.lengths, order)
        places = writer.op("Gather", self.places, order) if self.places else order

        loop = _Loop(writer, [*work.types, *[TensorProto.FLOAT] * work.has_logits])
        body = loop.body
        length, size, own = self._next_group(body, *(body.op("Slice", x, loop.first, END) for x in (lengths, places)))
        own = [_cut(body, value, axes, length) for value, axes in zip(own, work.length_axes, strict=True)]
        loop.finish(size, count, work.write(body, own))

        places = _order(writer, order, count)
        logits = [writer.op("ConcatFromSequence", each, axis=0) for each in loop.sequences[len(work.types) :]]
        onward = Grouped(loop.sequences[: len(work.types)], self.lengths, places, loop.ends)
        return onward, [writer.op("Gather", each, places) for each in logits]

    def _next_group(self, body: Writer, lengths: str, places: str) -> tuple[str, str, list[str]]:
        """Write the length, the size and the values of the first group among rows that are sorted from the longest."""
        # An empty batch is one group, which keeps its length.
        length = body.op("Slice", body.op("Concat", lengths, END, axis=0), int64(0), int64(1))
        values = self.values
        if self.ends:
            is_past = body.op("LessOrEqual", self.ends, body.op("Slice", places, int64(0), int64(1)))
            group = _count(body, is_past, keepdims=0)
            values = [body.op("SequenceAt", each, group) for each in values]
            places = body.op("Sub", places, body.op("Gather", self.ends, group))  # Counted back from the group's end.
            belongs = body.op("Less", places, int64(0))
        else:
            axis = np.array(0, np.int64)
            padding = body.op("CumSum", body.op("Sub", length, lengths), axis)
            before = body.op("CumSum", lengths, axis, exclusive=1)
            has_room = body.op("Less", before, int64(math.ceil(GROUP_TOKENS / self.passes)))
            belongs = body.op("And", body.op("LessOrEqual", padding, int64(GROUP_PADDING // self.passes)), has_room)
        size = _count(body, belongs, keepdims=1)
        rows = body.op("Slice", places, int64(0), size)
        return length, size, [body.op("Gather", value, rows) for value in values]


def unless_lone(writer: Writer, inputs: Sequence[str], work: Work, grouped: Callable[[Writer], Sequence[str]]) -> str:
    """Write a choice between the `work` on a lone row as it is, and `grouped` for several. Returns the logits."""
    [logits], lone, several = writer.branch(writer.op("Equal", writer.op("Shape", inputs[0], end=1), int64(1)), 1)
    lone.finish(work.write(lone, inputs), [_tensor("", TensorProto.FLOAT, None)])
    several.finish(grouped(several), [_tensor("", TensorProto.FLOAT, None)])
    # Both have the work's weights, under the same names. One copy outside serves them.
    [body] = [each.g for node in several.graph.node if node.op_type == "Loop" for each in node.attribute]
    shared = {tensor.name for tensor in lone.graph.initializer} & {tensor.name for tensor in body.initializer}
    writer.graph.initializer.extend(tensor for tensor in lone.graph.initializer if tensor.name in shared)
    for graph in (lone.graph, body):
        for field in (graph.initializer, graph.value_info):
            for index in reversed(range(len(field))):
                if field[index].name in shared:
                    del field[index]
    return logits


class _Loop:
    """A Loop whose `body` takes some rows from the `first` (1,) on, and gives a tensor of each of the `types`."""

    def __init__(self, writer: Writer, types: Sequence[int]) -> None:
        self.types = types
        empty = [writer.op("SequenceEmpty", dtype=kind) for kind in types]
        name = writer.op("Loop", "", np.array(True), int64(0), *empty, body=GraphProto())
        node = writer.graph.node[-1]
        #: What all turns gave, as a sequence for each type; and the row after each turn's last (turns, 1).
        self.sequences = [f"{name}.{index}" for index in range(len(types))]
        self.ends = f"{name}.ends"
        node.output.extend([*self.sequences, self.ends])
        self.body = Writer(node.attribute[0].g, writer.graph.name, writer.numbers)
        self.first = f"{name}.first"
        self.body.graph.input.extend(
            [
                _tensor(f"{name}.turn", TensorProto.INT64, []),
                _tensor(f"{name}.going", TensorProto.BOOL, None),
                _tensor(self.first, TensorProto.INT64, [1]),
                *(_sequence(f"{each}.so_far", kind, None) for each, kind in zip(self.sequences, types, strict=True)),
            ]
        )

    def finish(self, size: str, count: str, results: Sequence[str]) -> None:
        """End an iteration that gave these `results` for `size` rows. The last iteration ends at row `count`."""
        body = self.body
        end = body.op("Add", self.first, size)
        body.graph.output.append(_tensor(body.op("Less", end, count), TensorProto.BOOL, None))
        body.graph.output.append(_tensor(end, TensorProto.INT64, [1]))
        for name, result, kind in zip(self.sequences, results, self.types, strict=True):
            body.graph.output.append(_sequence(body.op("SequenceInsert", f"{name}.so_far", result), kind, None))
        body.graph.output.append(_tensor(body.op("Identity", end), TensorProto.INT64, [1]))


def _order(writer: Writer, values: str, count: str, falling: bool = False) -> str:
    """Write the indices that sort all `count` of the `values`."""
    indices = f"{writer.op('TopK', values, count, largest=int(falling))}.indices"
    writer.graph.node[-1].output.append(indices)
    return indices


def _count(writer: Writer, flags: str, keepdims: int) -> str:
    return writer.op("ReduceSum", writer.op("Cast", flags, to=TensorProto.INT64), keepdims=keepdims)


def _cut(writer: Writer, value: str, axes: Sequence[int], length: str) -> str:
    for axis in axes:
        value = writer.op("Slice", value, int64(0), length, int64(axis))
    return value
