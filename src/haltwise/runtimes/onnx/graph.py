"""A model's segments in ONNX, and the files that can be put together from them."""

from collections.abc import Sequence

import numpy as np
import torch
from onnx import ModelProto, TensorProto, ValueInfoProto, helper, numpy_helper

from haltwise.core.loop import Policy
from haltwise.core.modules import evaluating
from haltwise.core.staged import Subset
from haltwise.inference.errors import HaltwiseError
from haltwise.models.inputs import Inputs
from haltwise.runtimes.onnx.converting import convert
from haltwise.runtimes.onnx.int8 import quantise
from haltwise.runtimes.onnx.policies import convert_policy
from haltwise.runtimes.onnx.segments import Layout, segments
from haltwise.runtimes.onnx.session import Session
from haltwise.runtimes.onnx.writing import Writer, new_model


class Graph:
    """`model`, a subset of an attached model's exits, converted once for inputs like `example`.

    With `calibration` batches, linear layers and convolutions compute in int8. Every scale is fixed or belongs to one
    token, so no row depends on its batch.
    """

    def __init__(self, model: Subset, example: Inputs, calibration: Sequence[Inputs] | None = None) -> None:
        self.names, parts = segments(model, example)
        self.layouts = [segment.layout for segment in parts]
        with evaluating(model):
            converted = convert([part for segment in parts for part in (segment.stage, segment.head)], "the model")
        self.stages, self.heads = converted[::2], converted[1::2]
        self.classes: int = self.heads[0].graph.output[0].type.tensor_type.shape.dim[1].dim_value
        if calibration is not None:
            self._quantise(calibration)

    def adaptive(self, policy: Policy) -> ModelProto:
        """The model that gives each row's `output` and `exit`, and runs a stage only for the rows that reach it."""
        decisions = convert_policy(policy, torch.zeros(3, self.classes), len(self.stages))
        model, writer = self._begin()
        results = self._from_exit(0, writer, self.names, [], decisions)
        writer.finish(results, [self._scores("output", "batch"), _exits("exit", "batch")])
        return model

    def unrolled(self) -> ModelProto:
        """The model that gives every exit's scores, for all rows."""
        model, writer = self._begin()
        values, scores = self.names, []
        for t in range(len(self.stages)):
            values, logits = self._segment(t, writer, values)
            scores.append(logits)
        writer.finish(scores, [self._scores(f"output_{t}", "batch") for t in range(len(scores))])
        return model

    def _quantise(self, calibration: Sequence[Inputs]) -> None:
        if not calibration or any(batch.keys() != set(self.names) for batch in calibration):
            raise HaltwiseError(
                f"Expected int8 calibration batches with the inputs {self.names}, but got "
                f"{sorted({tuple(batch) for batch in calibration}) or 'none'}. Give batches like the example."
            )
        batches = [[batch[name] for name in self.names] for batch in calibration]
        for t, (stage, head, layout) in enumerate(zip(self.stages, self.heads, self.layouts, strict=True)):
            self.stages[t] = quantise(stage, batches)
            batches = list(map(Session(stage).positional, batches))
            self.heads[t] = quantise(head, [values[: 1 + layout.masked] for values in batches])

    def _begin(self) -> tuple[ModelProto, Writer]:
        model = new_model()
        for name, value in zip(self.names, self.stages[0].graph.input, strict=True):
            tensor = value.type.tensor_type
            shape = ["batch", *(size.dim_value or "length" for size in tensor.shape.dim[1:])]
            model.graph.input.append(helper.make_tensor_value_info(name, tensor.elem_type, shape))
        return model, Writer(model.graph, "route")

    def _segment(self, t: int, writer: Writer, values: Sequence[str]) -> tuple[list[str], str]:
        values = writer.inline(self.stages[t], values, f"stage{t}")
        [logits] = writer.inline(self.heads[t], values[: 1 + self.layouts[t].masked], f"head{t}")
        return values, logits

    def _from_exit(
        self, t: int, writer: Writer, values: Sequence[str], memory: Sequence[str], decisions: Sequence[ModelProto]
    ) -> list[str]:
        """The output and exit of the rows that have come as far as segment `t`."""
        values, logits = self._segment(t, writer, values)
        here = numpy_helper.from_array(np.array([t]))
        exits = writer.op("ConstantOfShape", writer.op("Shape", logits, end=1), value=here)
        if t == len(decisions):
            return [logits, exits]
        going, *memory = writer.inline(decisions[t], [logits, *memory], f"policy{t}")
        found = writer.op("NonZero", going)
        results, onward, done = writer.branch(writer.op("Cast", writer.op("Size", found), to=TensorProto.BOOL), 2)
        described = [self._scores("", None), _exits("", None)]
        done.finish([logits, exits], described)

        survivors = onward.op("Squeeze", found, np.array([0]))
        values = take(onward, values, survivors, self.layouts[t])
        memory = [onward.op("Gather", value, survivors) for value in memory]
        later = self._from_exit(t + 1, onward, values, memory, decisions)
        places = onward.op("Unsqueeze", survivors, np.array([1]))
        merged = [onward.op("ScatterND", old, places, new) for old, new in zip((logits, exits), later, strict=True)]
        onward.finish(merged, described)
        return results

    def _scores(self, name: str, rows: str | None) -> ValueInfoProto:
        return helper.make_tensor_value_info(name, TensorProto.FLOAT, [rows, self.classes])


def _exits(name: str, rows: str | None) -> ValueInfoProto:
    return helper.make_tensor_value_info(name, TensorProto.INT64, [rows])


def take(writer: Writer, values: Sequence[str], rows: str, layout: Layout) -> list[str]:
    """The `rows` of a segment's values, without the padding that none of them needs."""
    values = [writer.op("Gather", value, rows) for value in values]
    if layout.shortest is None:
        return values
    needed = writer.op("ReduceMax", values[1], np.array([0]), keepdims=0)
    length = writer.op("Add", writer.op("ArgMax", needed, select_last_index=1), np.array([1]))
    if layout.shortest > 1:
        length = writer.op("Max", length, np.array([layout.shortest]))
    for index, axes in enumerate(layout.length_axes):
        for axis in axes:
            values[index] = writer.op("Slice", values[index], np.array([0]), length, np.array([axis]))
    return values
