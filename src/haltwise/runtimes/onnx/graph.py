"""A model's segments in ONNX, and the files that can be put together from them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from onnx import GraphProto, ModelProto, TensorProto, ValueInfoProto, helper, numpy_helper

from haltwise.core.loop import Policy
from haltwise.core.modules import evaluating
from haltwise.core.staged import Subset
from haltwise.inference.errors import HaltwiseError
from haltwise.inference.preprocessing import QUERY_INDEX, WORD_MASK
from haltwise.inference.session import FIRST_EXIT, LAST_EXIT, Array
from haltwise.models.inputs import Inputs
from haltwise.runtimes.onnx.conversion import Layout, convert, convert_policy, segments
from haltwise.runtimes.onnx.int8 import quantise
from haltwise.runtimes.onnx.writer import Writer, int64, new_model, open_session

STEERING = (FIRST_EXIT, LAST_EXIT)


@dataclass(eq=False)
class Graph:
    """The `names` of a model's inputs and, for each kept exit, its stage and its head."""

    names: Sequence[str]
    layouts: Sequence[Layout]
    stages: list[ModelProto]
    heads: list[ModelProto]
    is_int8: bool = False

    @classmethod
    def of(cls, model: Subset, example: Inputs) -> "Graph":
        """`model`, a subset of an attached model's exits, converted for inputs like `example`."""
        names, parts = segments(model, example)
        with evaluating(model):
            converted = convert([part for segment in parts for part in (segment.stage, segment.head)], "the model")
        return cls(names, [segment.layout for segment in parts], converted[::2], converted[1::2])

    @property
    def width(self) -> int:
        """The number of logits in one answer."""
        return int(self.heads[0].graph.output[0].type.tensor_type.shape.dim[-1].dim_value)

    def adaptive(self, policy: Policy, steered: bool = False, optional: Sequence[str] = ()) -> ModelProto:
        """The model that gives each row's `output` and `exit`, and runs a stage only for the rows that reach it.

        If it is `steered`, it also takes `FIRST_EXIT` and `LAST_EXIT`. Inputs that are `optional` are zeros by default.
        """
        decisions = convert_policy(policy, self.width, len(self.stages))
        model, writer = self._begin()
        # An input that has an initializer may be left out, and a session does not list it among its inputs.
        defaults = {name: np.zeros((1, 1), np.int64) for name in optional}
        if steered and decisions:
            defaults |= {FIRST_EXIT: np.array(0, np.int64), LAST_EXIT: np.array(len(decisions), np.int64)}
            model.graph.input.extend(helper.make_tensor_value_info(name, TensorProto.INT64, []) for name in STEERING)
        model.graph.initializer.extend(numpy_helper.from_array(value, name) for name, value in defaults.items())
        values = list(self.names)
        for name in optional:
            place = values.index(name)
            for size, meaning in zip(model.graph.input[place].type.tensor_type.shape.dim, "ab", strict=True):
                size.dim_param = f"{name}_{meaning}"
            values[place] = writer.op("Expand", name, writer.op("Shape", "input_ids"))
        results = self._from_exit(0, writer, values, [policy.context] if policy.context else [], decisions, steered)
        writer.finish(results, [self._scores("output", "batch"), _exits("exit", "batch")])
        return model

    def unrolled(self) -> ModelProto:
        """The model that gives every exit's scores, for all rows."""
        model, writer = self._begin()
        values = self.names
        scores = []
        for t in range(len(self.stages)):
            values, logits = self._segment(t, writer, values)
            scores.append(logits)
        writer.finish(scores, [self._scores(f"output_{t}", "batch") for t in range(len(scores))])
        return model

    def quantised(self, calibration: Sequence[Inputs]) -> "Graph":
        """A copy whose linear layers and convolutions compute in int8, with scales from the `calibration` batches."""
        if not calibration or any(batch.keys() != set(self.names) for batch in calibration):
            raise HaltwiseError(
                f"Expected int8 calibration batches with the inputs {self.names}, but got "
                f"{sorted({tuple(batch) for batch in calibration}) or 'none'}. Give batches like the example."
            )
        graph = Graph(self.names, self.layouts, [], [], is_int8=True)
        batches = [self._arrays(batch) for batch in calibration]
        for stage, head, layout in zip(self.stages, self.heads, self.layouts, strict=True):
            graph.stages.append(quantise(stage, batches))
            batches = list(map(open_session(stage).positional, batches))
            graph.heads.append(quantise(head, [values[: layout.head_inputs] for values in batches]))
        return graph

    def _arrays(self, batch: Inputs) -> list[Array]:
        return [batch[name].numpy(force=True) for name in self.names]

    def _begin(self) -> tuple[ModelProto, Writer]:
        model = new_model()
        for name, value in zip(self.names, self.stages[0].graph.input, strict=True):
            tensor = value.type.tensor_type
            shape = ["batch", *(size.dim_value or "length" for size in tensor.shape.dim[1:])]
            model.graph.input.append(helper.make_tensor_value_info(name, tensor.elem_type, shape))
        return model, Writer(model.graph, "route")

    def _segment(self, t: int, writer: Writer, values: Sequence[str]) -> tuple[list[str], str]:
        if self._runs_unpadded(t):
            values = self._row_by_row(t, writer, values)
        else:
            values = writer.inline(self.stages[t], values, f"stage{t}/")
        [logits] = writer.inline(self.heads[t], values[: self.layouts[t].head_inputs], f"head{t}/")
        return values, logits

    def _runs_unpadded(self, t: int) -> bool:
        """A query's pairs cannot be batched by length, so nearly half of their tokens would be padding."""
        return QUERY_INDEX in self.names and t > 0 and all(layout.shortest for layout in self.layouts)

    def _row_by_row(self, t: int, writer: Writer, values: Sequence[str]) -> list[str]:
        """Stage `t` on each row at its own length. Its values are filled up with zeros, which no later stage sees."""
        stage = self.stages[t]
        rows = writer.op("Squeeze", writer.op("Shape", values[1], end=1))
        length = writer.op("Shape", values[1], start=1, end=2)
        results, body, row = writer.each_row(rows, len(stage.graph.output))
        own = take(body, values, row, self.layouts[t - 1])
        missing = body.op("Sub", length, body.op("Shape", own[1], start=1, end=2))
        padding = body.op("Concat", int64(0), missing, axis=0)
        filled = []
        for value, axes in zip(body.inline(stage, own, f"stage{t}/"), self.layouts[t].length_axes, strict=True):
            for axis in axes:
                value = body.op("Pad", value, padding, "", int64(axis))
            filled.append(body.op("Squeeze", value, int64(0)))
        types = [each.type.tensor_type.elem_type for each in stage.graph.output]
        body.finish(filled, [helper.make_tensor_value_info("", each, None) for each in types])
        return results

    def _from_exit(
        self,
        t: int,
        writer: Writer,
        values: Sequence[str],
        memory: Sequence[str],
        decisions: Sequence[ModelProto],
        steered: bool,
    ) -> list[str]:
        """The output and exit of the rows that have come as far as segment `t`."""
        values, logits = self._segment(t, writer, values)
        here = numpy_helper.from_array(int64(t))
        exits = writer.op("ConstantOfShape", writer.op("Shape", logits, end=1), value=here)
        if t == len(decisions):
            return [logits, exits]
        going, *memory = writer.inline(decisions[t], [logits, *memory], f"policy{t}/")
        if steered:
            going = writer.op("Or", going, writer.op("Greater", FIRST_EXIT, np.array(t, np.int64)))
        found = writer.op("NonZero", going)
        goes_on = writer.op("Cast", writer.op("Size", found), to=TensorProto.BOOL)
        if steered:
            goes_on = writer.op("And", goes_on, writer.op("Greater", LAST_EXIT, np.array(t, np.int64)))
        results, onward, done = writer.branch(goes_on, 2)
        described = [self._scores("", None), _exits("", None)]
        # A row that was held back is told by an exit that it has not reached.
        told = done.op("Add", exits, done.op("Cast", going, to=TensorProto.INT64)) if steered else exits
        done.finish([logits, told], described)

        survivors = onward.op("Squeeze", found, int64(0))
        values = take(onward, values, survivors, self.layouts[t])
        memory = [onward.op("Gather", value, survivors) for value in memory]
        later = self._from_exit(t + 1, onward, values, memory, decisions, steered)
        places = onward.op("Unsqueeze", survivors, int64(1))
        merged = [onward.op("ScatterND", old, places, new) for old, new in zip((logits, exits), later, strict=True)]
        onward.finish(merged, described)
        return results

    def _scores(self, name: str, rows: str | None) -> ValueInfoProto:
        length = [rows and "length"] if WORD_MASK in self.names else []
        return helper.make_tensor_value_info(name, TensorProto.FLOAT, [rows, *length, self.width])


def _exits(name: str, rows: str | None) -> ValueInfoProto:
    return helper.make_tensor_value_info(name, TensorProto.INT64, [rows])


def take(writer: Writer, values: Sequence[str], rows: str, layout: Layout) -> list[str]:
    """The `rows` of a segment's values, without the padding that none of them needs."""
    values = [writer.op("Gather", value, rows) for value in values]
    if layout.shortest is None:
        return values
    needed = writer.op("ReduceMax", values[1], int64(0), keepdims=0)
    length = writer.op("Add", writer.op("ArgMax", needed, select_last_index=1), int64(1))
    if layout.shortest > 1:
        length = writer.op("Max", length, int64(layout.shortest))
    for index, axes in enumerate(layout.length_axes):
        for axis in axes:
            values[index] = writer.op("Slice", values[index], int64(0), length, int64(axis))
    return values


def routing_only(model: ModelProto, stages: bool) -> ModelProto:
    """The branches of an adaptive `model`, with or without its `stages`, but with no heads and no policy.

    It is told which rows go on: `survivors_t` (1, survivors) are their places among the rows that reach exit t.
    """
    result = new_model()
    result.graph.input.extend(model.graph.input)
    kept = ("route/", "stage") if stages else ("route/",)
    nothing = helper.make_tensor_value_info("", TensorProto.INT64, [])

    def copy(graph: GraphProto, writer: Writer, known: set[str], t: int) -> None:
        constants = [tensor for tensor in graph.initializer if tensor.name.startswith(kept)]
        writer.graph.initializer.extend(constants)
        known = known | {tensor.name for tensor in constants}
        for node in graph.node:
            if node.op_type == "NonZero" and node.name.startswith("route/"):
                result.graph.input.append(helper.make_tensor_value_info(f"survivors_{t}", TensorProto.INT64, [1, None]))
                writer.graph.node.append(helper.make_node("Identity", [f"survivors_{t}"], node.output))
            elif node.op_type == "If" and node.name.startswith("route/"):
                _, onward, done = writer.branch(node.input[0], 1)
                copy(helper.get_node_attr_value(node, "then_branch"), onward, known, t + 1)
                copy(GraphProto(), done, known, t + 1)
                continue
            elif node.output[0].startswith(kept) and known.issuperset(node.input):
                writer.graph.node.append(node)
            else:
                continue
            known.update(node.output)
        writer.graph.value_info.extend(value for value in graph.value_info if value.name in known)
        # The runtime runs every node, whether or not an output needs it.
        writer.finish([writer.op("Constant", value_int=0)], [nothing])

    copy(model.graph, Writer(result.graph, "replay"), {"", *(value.name for value in model.graph.input)}, 0)
    return result
