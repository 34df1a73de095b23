"""A model as ONNX pieces, and the files that are assembled from the pieces of one model or several."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
from onnx import GraphProto, ModelProto, TensorProto, ValueInfoProto, helper, numpy_helper

from haltwise.core.loop import Policy
from haltwise.core.modules import evaluating
from haltwise.core.staged import Subset
from haltwise.inference.certificate import Json
from haltwise.inference.errors import HaltwiseError
from haltwise.inference.preprocessing import QUERY_INDEX, WORD_MASK
from haltwise.inference.session import FIRST_EXIT, LAST_EXIT, Array
from haltwise.models.inputs import Inputs
from haltwise.runtimes.onnx.conversion import Layout, convert, convert_policy, segments
from haltwise.runtimes.onnx.int8 import quantise
from haltwise.runtimes.onnx.writer import Writer, int64, new_model, open_session

STEERING = (FIRST_EXIT, LAST_EXIT)


@dataclass(frozen=True, eq=False)
class Graph:
    """The `names` of the inputs and, for each piece, its stage, its head and the layout of the values that it gives."""

    names: Sequence[str]
    layouts: Sequence[Layout]
    stages: Sequence[ModelProto]
    heads: Sequence[ModelProto]
    #: The pieces whose heads are read. These are the graph's exits.
    kept: Sequence[int]
    #: By each piece at which a model starts, the layout of (mask, mask, *inputs).
    entries: Mapping[int, Layout]
    is_int8: bool = False

    @classmethod
    def of(cls, model: Subset, example: Inputs, with_heads: bool = True) -> "Graph":
        """Convert one model for inputs like `example`, into a piece for each of its kept exits."""
        names, parts = segments(model, example)
        heads = [part.head for part in parts] if with_heads else []
        with evaluating(model):
            converted = convert([*(part.stage for part in parts), *heads], "the model")
        first = parts[0]
        entry = replace(first.layout, length_axes=[(1,), (1,), *first.stage.length_axes])
        layouts = [part.layout for part in parts]
        return cls(names, layouts, converted[: len(parts)], converted[len(parts) :], range(len(parts)), {0: entry})

    def with_heads(self, model: Subset, example: Inputs) -> "Graph":
        """Convert the present heads of `model`, which may end early, for the stages that were converted before."""
        _, parts = segments(Subset(model.model, range(model.model.exits)), example)
        with evaluating(model):
            heads = convert([part.head for part in parts[: model.exits]], "the model")
        return replace(self.only(range(model.exits)), heads=heads)

    def only(self, exits: Sequence[int]) -> "Graph":
        """Keep only these exits, and no piece after the last of them."""
        kept = [self.kept[exit] for exit in exits]
        used = slice(kept[-1] + 1)
        return replace(self, layouts=self.layouts[used], stages=self.stages[used], heads=self.heads[used], kept=kept)

    @classmethod
    def chained(cls, graphs: Sequence["Graph"]) -> "Graph":
        """Join the graphs of several models, so that the rows that leave one start the next from its inputs."""
        if any(graph.names != graphs[0].names for graph in graphs):
            raise HaltwiseError(
                "Could not convert the students to ONNX, since their inputs differ. Use --student none."
            )
        placed = list(zip(accumulate((len(graph.stages) for graph in graphs), initial=0), graphs, strict=False))
        return cls(
            names=graphs[0].names,
            layouts=[each for graph in graphs for each in graph.layouts],
            stages=[each for graph in graphs for each in graph.stages],
            heads=[each for graph in graphs for each in graph.heads],
            kept=[first + piece for first, graph in placed for piece in graph.kept],
            entries={first + piece: entry for first, graph in placed for piece, entry in graph.entries.items()},
            is_int8=any(graph.is_int8 for graph in graphs),
        )

    def sizes(self) -> list[int]:
        """Count the bytes of each piece."""
        return [stage.ByteSize() + head.ByteSize() for stage, head in zip(self.stages, self.heads, strict=True)]

    def checksum(self) -> str:
        hashed = hashlib.sha256()
        for part in (*self.stages, *self.heads):
            hashed.update(part.SerializeToString())
        return hashed.hexdigest()

    def settings(self) -> Json:
        """Describe what `read` needs beside the files."""
        entries = [[piece, asdict(entry)] for piece, entry in self.entries.items()]
        return {"inputs": self.names, "layouts": list(map(asdict, self.layouts)), "entries": entries}

    def write(self, folder: Path) -> None:
        folder.mkdir(parents=True)
        for name, parts in (("stage", self.stages), ("head", self.heads)):
            for piece, part in enumerate(parts):
                onnx.save(part, folder / f"{name}-{piece}.onnx")

    @classmethod
    def read(cls, folder: Path, settings: Json, is_int8: bool, with_heads: bool = True) -> "Graph":
        layouts = [Layout(**layout) for layout in settings["layouts"]]
        pieces = range(len(layouts))

        def parts(name: str) -> list[ModelProto]:
            return [onnx.load(folder / f"{name}-{piece}.onnx", load_external_data=False) for piece in pieces]

        entries = {piece: Layout(**entry) for piece, entry in settings["entries"]}
        heads = parts("head") if with_heads else []
        return cls(settings["inputs"], layouts, parts("stage"), heads, pieces, entries, is_int8)

    @property
    def width(self) -> int:
        """The number of logits in one answer."""
        return int(self.heads[0].graph.output[0].type.tensor_type.shape.dim[-1].dim_value)

    def adaptive(self, policy: Policy, steered: bool = False, optional: Sequence[str] = ()) -> ModelProto:
        """The model that gives each row's `output` and `exit`, and runs a stage only for the rows that reach it.

        If it is `steered`, it also takes `FIRST_EXIT` and `LAST_EXIT`. Inputs that are `optional` are zeros by default.
        """
        decisions = convert_policy(policy, self.width, len(self.kept))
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
        rows = _Rows(values, [policy.context] if policy.context else [])
        results = self._from_exit(0, writer, rows, decisions, steered)
        writer.finish(results, [self._scores("output", "batch"), _exits("exit", "batch")])
        return model

    def unrolled(self) -> ModelProto:
        """Assemble the file of one model that gives every exit's scores, for all rows."""
        model, writer = self._begin()
        values = self.names
        scores = []
        for t in range(len(self.kept)):
            values, logits = self._segment(t, writer, values)
            scores.append(logits)
        writer.finish(scores, [self._scores(f"output_{t}", "batch") for t in range(len(scores))])
        return model

    def quantised(self, calibration: Sequence[Inputs], stages: Sequence[ModelProto] = ()) -> "Graph":
        """A copy whose linear layers and convolutions compute in int8, with scales from the `calibration` batches.

        `stages` are this graph's, if they were quantised before its heads were there.
        """
        if not calibration or any(batch.keys() != set(self.names) for batch in calibration):
            raise HaltwiseError(
                f"Expected int8 calibration batches with the inputs {self.names}, but got "
                f"{sorted({tuple(batch) for batch in calibration}) or 'none'}. Give batches like the example."
            )
        rounded = []
        heads = []
        batches = [self._arrays(batch) for batch in calibration]
        for piece, (stage, layout) in enumerate(zip(self.stages, self.layouts, strict=True)):
            rounded.append(stages[piece] if stages else quantise(stage, batches))
            batches = list(map(open_session(stage).positional, batches))
            if self.heads:
                heads.append(quantise(self.heads[piece], [values[: layout.head_inputs] for values in batches]))
        return replace(self, stages=rounded, heads=heads, is_int8=True)

    def _arrays(self, batch: Inputs) -> list[Array]:
        return [batch[name].numpy(force=True) for name in self.names]

    def _begin(self) -> tuple[ModelProto, Writer]:
        model = new_model()
        for name, value in zip(self.names, self.stages[0].graph.input, strict=True):
            tensor = value.type.tensor_type
            shape = ["batch", *(size.dim_value or "length" for size in tensor.shape.dim[1:])]
            model.graph.input.append(helper.make_tensor_value_info(name, tensor.elem_type, shape))
        return model, Writer(model.graph, "route")

    def _pieces(self, t: int) -> range:
        """The pieces that run between exit `t` and the one before it."""
        return range(self.kept[t - 1] + 1 if t else 0, self.kept[t] + 1)

    def _segment(self, t: int, writer: Writer, values: Sequence[str]) -> tuple[list[str], str]:
        last = self.kept[t]
        values = self._row_by_row(t, writer, values) if self._runs_unpadded(t) else self._stages(t, writer, values)
        [logits] = writer.inline(self.heads[last], values[: self.layouts[last].head_inputs], f"head{t}/")
        return values, logits

    def _stages(self, t: int, writer: Writer, values: Sequence[str]) -> list[str]:
        for piece in self._pieces(t):
            values = writer.inline(self.stages[piece], values, f"stage{t}/{piece}/")
        return list(values)

    def _runs_unpadded(self, t: int) -> bool:
        """A query's pairs cannot be batched by length, so nearly half of their tokens would be padding."""
        return QUERY_INDEX in self.names and t > 0 and all(layout.shortest for layout in self.layouts)

    def _row_by_row(self, t: int, writer: Writer, values: Sequence[str]) -> list[str]:
        """Stage `t` on each row at its own length. Its values are filled up with zeros, which no later stage sees."""
        first = self._pieces(t)[0]
        stage = self.stages[self.kept[t]]
        rows = writer.op("Squeeze", writer.op("Shape", values[1], end=1))
        length = writer.op("Shape", values[1], start=1, end=2)
        results, body, row = writer.each_row(rows, len(stage.graph.output))
        own = take(body, values, row, self.entries.get(first) or self.layouts[first - 1])
        missing = body.op("Sub", length, body.op("Shape", own[1], start=1, end=2))
        padding = body.op("Concat", int64(0), missing, axis=0)
        filled = []
        given = self._stages(t, body, own[2:] if first in self.entries else own)
        for value, axes in zip(given, self.layouts[self.kept[t]].length_axes, strict=True):
            for axis in axes:
                value = body.op("Pad", value, padding, "", int64(axis))
            filled.append(body.op("Squeeze", value, int64(0)))
        types = [each.type.tensor_type.elem_type for each in stage.graph.output]
        body.finish(filled, [helper.make_tensor_value_info("", each, None) for each in types])
        return results

    def _from_exit(
        self, t: int, writer: Writer, rows: "_Rows", decisions: Sequence[ModelProto], steered: bool
    ) -> list[str]:
        """The output and exit of the `rows` that have come as far as segment `t`."""
        values, logits = self._segment(t, writer, rows.values)
        here = numpy_helper.from_array(int64(t))
        exits = writer.op("ConstantOfShape", writer.op("Shape", logits, end=1), value=here)
        if t == len(decisions):
            return [logits, exits]
        going, *memory = writer.inline(decisions[t], [logits, *rows.memory], f"policy{t}/")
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
        memory = [onward.op("Gather", value, survivors) for value in memory]
        # Without a mask nothing is trimmed, so any value may stand in its place.
        mask = values[1] if self.layouts[0].head_inputs == 2 else rows.values[0]
        origin = rows.origin or [mask, mask, *rows.values]
        alive = onward.op("Gather", rows.alive, survivors) if rows.alive else survivors
        if entry := self.entries.get(self.kept[t] + 1):
            values = take(onward, origin, alive, entry, first=0 if self._runs_unpadded(t + 1) else 2)
        else:
            values = take(onward, values, survivors, self.layouts[self.kept[t]])
        later = self._from_exit(t + 1, onward, _Rows(values, memory, origin, alive), decisions, steered)
        places = onward.op("Unsqueeze", survivors, int64(1))
        merged = [onward.op("ScatterND", old, places, new) for old, new in zip((logits, exits), later, strict=True)]
        onward.finish(merged, described)
        return results

    def _scores(self, name: str, rows: str | None) -> ValueInfoProto:
        length = [rows and "length"] if WORD_MASK in self.names else []
        return helper.make_tensor_value_info(name, TensorProto.FLOAT, [rows, *length, self.width])


class _Rows(NamedTuple):
    """The names of what the rows that are still there take into a segment."""

    values: Sequence[str]
    memory: Sequence[str]
    #: After the first exit: (mask, mask, *inputs) of the whole batch, and the places of these rows in it.
    origin: Sequence[str] = ()
    alive: str = ""


def _exits(name: str, rows: str | None) -> ValueInfoProto:
    return helper.make_tensor_value_info(name, TensorProto.INT64, [rows])


def take(writer: Writer, values: Sequence[str], rows: str, layout: Layout, first: int = 0) -> list[str]:
    """The `rows` of a segment's values from the `first` on, without the padding that none of them needs."""
    taken = [writer.op("Gather", value, rows) for value in values[first:]]
    if layout.shortest is None:
        return taken
    mask = writer.op("Gather", values[1], rows) if first else taken[1]
    needed = writer.op("ReduceMax", mask, int64(0), keepdims=0)
    length = writer.op("Add", writer.op("ArgMax", needed, select_last_index=1), int64(1))
    if layout.shortest > 1:
        length = writer.op("Max", length, int64(layout.shortest))
    for index, axes in enumerate(layout.length_axes[first:]):
        for axis in axes:
            taken[index] = writer.op("Slice", taken[index], int64(0), length, int64(axis))
    return taken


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
