"""A model as ONNX pieces, and the files that are assembled from the pieces of one model or several."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
from onnx import ModelProto, TensorProto, ValueInfoProto, helper, numpy_helper
from onnx.utils import Extractor

from haltwise.core.loop import Policy
from haltwise.core.modules import evaluating
from haltwise.core.staged import Subset
from haltwise.inference.certificate import Json
from haltwise.inference.errors import HaltwiseError
from haltwise.inference.predictor import GROUPED
from haltwise.inference.preprocessing import WORD_MASK
from haltwise.inference.session import FIRST_EXIT, LAST_EXIT, Array
from haltwise.models.inputs import Inputs
from haltwise.models.zero_shot import passes_in
from haltwise.runtimes.onnx.conversion import Layout, convert, convert_policy, segments
from haltwise.runtimes.onnx.first_token import for_first_token
from haltwise.runtimes.onnx.groups import Grouped, Together, Work, unless_lone
from haltwise.runtimes.onnx.int8 import quantise
from haltwise.runtimes.onnx.writer import Writer, int64, new_model, open_session

STEERING = (FIRST_EXIT, LAST_EXIT)
PRODUCTS = {"Conv", "Gemm", "MatMul", "MatMulIntegerToFloat", "QLinearConv"}


@dataclass(frozen=True, eq=False)
class Graph:
    """A model's ONNX pieces, each with a stage, a head and the layout of its outputs, and the `names` of the inputs."""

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
        entry = replace(first.layout, length_axes=[(1,), (1,), *first.stage.length_axes], passes=passes_in(model))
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

        # Format 2 did not describe the first model's inputs, so they are never cut.
        entries = {0: Layout(layouts[0].head_inputs, [], None)}
        entries |= {piece: Layout(**entry) for piece, entry in settings["entries"]}
        heads = parts("head") if with_heads else []
        return cls(settings["inputs"], layouts, parts("stage"), heads, pieces, entries, is_int8)

    @property
    def width(self) -> int:
        """The number of logits in one answer."""
        return int(self.heads[0].graph.output[0].type.tensor_type.shape.dim[-1].dim_value)

    def adaptive(self, policy: Policy, steered: bool = False, optional: Sequence[str] = ()) -> ModelProto:
        """Assemble the model that gives each row's `output` and `exit`, and runs a stage only for rows that reach it.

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
        memory = [policy.context] if policy.context else []
        results = self._from_exit(0, writer, _Rows(values), memory, decisions, steered)
        if steered and (skippable := self._skippable(decisions)):
            skips = [[t for t, last in skippable.items() if first > last] for first in range(len(self.kept))]
            model.metadata_props.add(key="skips", value=json.dumps(skips))
        if all(entry.shortest for entry in self.entries.values()):
            model.metadata_props.add(key=GROUPED, value="true")
        writer.finish(results, [self._scores("output", "batch"), _exits("exit", "batch")])
        return model

    def unrolled(self) -> ModelProto:
        """Assemble the file of one model that gives every exit's scores, for all rows."""
        model, writer = self._begin()
        values = self.names
        scores = []
        for t in range(len(self.kept)):
            values = self._stages(t, writer, values)
            scores.append(self._head(t, writer, values))
        writer.finish(scores, [self._scores(f"output_{t}", "batch") for t in range(len(scores))])
        return model

    def routing_only(self, stages: bool) -> ModelProto:
        """Assemble the branches of the adaptive file, with or without its `stages`, but with no heads and no policy.

        It is told which rows go on: `survivors_t` (survivors,) are their places among the rows that reach exit t.
        """
        model, writer = self._begin()
        rows = _Rows(self.names)
        graphs = [writer]
        for t in range(len(self.kept)):
            if t:
                survivors = f"survivors_{t - 1}"
                model.graph.input.append(helper.make_tensor_value_info(survivors, TensorProto.INT64, [None]))
                _, writer, done = writer.branch(_is_any(writer, survivors), 1)
                graphs += [writer, done]
                rows = rows.take(writer, survivors) if stages else rows
            if stages:
                rows, _ = self._segment(t, writer, rows, has_logits=False)
        for each in graphs:  # The runtime runs every node, whether or not an output needs it.
            each.finish([each.op("Constant", value_int=0)], [helper.make_tensor_value_info("", TensorProto.INT64, [])])
        return model

    def quantised(self, calibration: Sequence[Inputs], stages: Sequence[ModelProto] = ()) -> "Graph":
        """Make a copy whose linear layers and convolutions compute in int8, with scales from the `calibration` batches.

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
        """List the pieces that run between exit `t` and the one before it."""
        return range(self.kept[t - 1] + 1 if t else 0, self.kept[t] + 1)

    def _stages(self, t: int, writer: Writer, values: Sequence[str]) -> Sequence[str]:
        for piece in self._pieces(t):
            values = writer.inline(for_first_token(self.stages[piece]), values, f"stage{t}/{piece}/")
        return values

    def _head(self, t: int, writer: Writer, values: Sequence[str]) -> str:
        last = self.kept[t]
        [logits] = writer.inline(self.heads[last], values[: self.layouts[last].head_inputs], f"head{t}/")
        return logits

    def _segment(self, t: int, writer: Writer, rows: "_Rows", has_logits: bool = True) -> tuple["_Rows", Sequence[str]]:
        """Write the stages before exit `t` and, if it `has_logits`, its head. Give the rows, and any logits."""
        work = self._work(t, has_logits)

        def run(writer: Writer) -> tuple[Together | Grouped, Sequence[str]]:
            return (rows.held or self._entering(self._pieces(t)[0], writer, rows)).run(writer, work)

        if t == 0 and has_logits and self._starts_light():
            return rows, [unless_lone(writer, rows.inputs, work, lambda several: run(several)[1])]
        held, logits = run(writer)
        return rows._replace(held=held if work.types else None), logits

    def _starts_light(self) -> bool:
        """Tell whether the first exit is all of a model that runs in groups, and takes about as long as forming one."""
        kinds = {node.op_type for piece in self._pieces(0) for node in self.stages[piece].graph.node}
        return bool(self.entries[0].shortest) and not self._goes_on(0) and kinds.isdisjoint(PRODUCTS)

    def _goes_on(self, t: int) -> bool:
        """Tell whether the exit after `t` belongs to the same model."""
        return t + 1 < len(self.kept) and self.kept[t] + 1 not in self.entries

    def _work(self, t: int, has_logits: bool) -> Work:
        """Describe what runs for the rows that reach exit `t`."""
        first, last = self._pieces(t)[0], self.kept[t]
        axes = self.entries[first].length_axes[2:] if first in self.entries else self.layouts[first - 1].length_axes
        types = [each.type.tensor_type.elem_type for each in self.stages[last].graph.output if self._goes_on(t)]

        def write(writer: Writer, values: Sequence[str]) -> list[str]:
            values = self._stages(t, writer, values)
            logits = [self._head(t, writer, values)] if has_logits else []
            if has_logits and WORD_MASK in self.names:  # A group is shorter than the batch that it answers.
                lengths = (writer.op("Shape", each, start=1, end=2) for each in (WORD_MASK, *logits))
                missing = writer.op("Concat", int64(0), writer.op("Sub", *lengths), axis=0)
                logits = [writer.op("Pad", *logits, missing, "", int64(1))]
            return [*values[: len(types)], *logits]

        return Work(write, axes, types, has_logits)

    def _entering(self, piece: int, writer: Writer, rows: "_Rows") -> Together | Grouped:
        """Start the model whose first piece this is: in groups, if it is known to ignore padding."""
        batch: Together | Grouped = Together(rows.inputs)
        if shortest := self.entries[piece].shortest:
            stage = self.stages[piece]
            names = [each.name for each in stage.graph.input]
            masking = Extractor(stage).extract_model(names, [stage.graph.output[1].name])
            [mask] = writer.inline(masking, rows.inputs, f"route/mask{piece}/")
            batch = Grouped.of(writer, rows.inputs, mask, shortest, self.entries[piece].passes)
        return batch.take(writer, rows.alive) if rows.alive else batch

    def _from_exit(
        self,
        t: int,
        writer: Writer,
        rows: "_Rows",
        memory: Sequence[str],
        decisions: Sequence[ModelProto],
        steered: bool,
    ) -> list[str]:
        """Write the output and exit of the `rows` that reach exit `t`, of which the policy has this `memory`."""
        if steered and t in (skippable := self._skippable(decisions)):
            logits = self._unless_skipped(t, writer, rows, skippable[t])
            rows = rows._replace(held=None)
        else:
            rows, [logits] = self._segment(t, writer, rows)
        here = numpy_helper.from_array(int64(t))
        exits = writer.op("ConstantOfShape", writer.op("Shape", logits, end=1), value=here)
        if t == len(decisions):
            return [logits, exits]
        going, *memory = writer.inline(decisions[t], [logits, *memory], f"policy{t}/")
        if steered:
            going = writer.op("Or", going, writer.op("Greater", FIRST_EXIT, np.array(t, np.int64)))
        found = writer.op("NonZero", going)
        goes_on = _is_any(writer, found)
        if steered:
            goes_on = writer.op("And", goes_on, writer.op("Greater", LAST_EXIT, np.array(t, np.int64)))
        results, onward, done = writer.branch(goes_on, 2)
        described = [self._scores("", None), _exits("", None)]
        # A row that was held back is told by an exit that it has not reached.
        told = done.op("Add", exits, done.op("Cast", going, to=TensorProto.INT64)) if steered else exits
        done.finish([logits, told], described)

        survivors = onward.op("Squeeze", found, int64(0))
        memory = [onward.op("Gather", value, survivors) for value in memory]
        later = self._from_exit(t + 1, onward, rows.take(onward, survivors), memory, decisions, steered)
        places = onward.op("Unsqueeze", survivors, int64(1))
        merged = [onward.op("ScatterND", old, places, new) for old, new in zip((logits, exits), later, strict=True)]
        onward.finish(merged, described)
        return results

    def _skippable(self, decisions: Sequence[ModelProto]) -> dict[int, int]:
        """Map each early exit that ends a model to the greatest `FIRST_EXIT` at which it still has to run."""
        # Once the last decision is overruled, what the policy remembers of an exit is of no use either.
        lasts = (len(decisions) - 1 if len(each.graph.output) > 1 else t for t, each in enumerate(decisions))
        return {t: last for t, last in enumerate(lasts) if not self._goes_on(t)}

    def _unless_skipped(self, t: int, writer: Writer, rows: "_Rows", last: int) -> str:
        """Write the logits of exit `t`, which ends a model, or zeros at no cost if `FIRST_EXIT` is after `last`."""
        [logits], skipped, run = writer.branch(writer.op("Greater", FIRST_EXIT, np.array(last, np.int64)), 1)
        run.finish(self._segment(t, run, rows)[1], [self._scores("", None)])
        count = skipped.op("Shape", rows.alive or rows.inputs[0], end=1)
        length = [skipped.op("Shape", WORD_MASK, start=1)] if WORD_MASK in self.names else []
        shape = skipped.op("Concat", count, *length, int64(self.width), axis=0)
        skipped.finish([skipped.op("ConstantOfShape", shape)], [self._scores("", None)])
        return logits

    def _scores(self, name: str, rows: str | None) -> ValueInfoProto:
        length = [rows and "length"] if WORD_MASK in self.names else []
        return helper.make_tensor_value_info(name, TensorProto.FLOAT, [rows, *length, self.width])


class _Rows(NamedTuple):
    """The names of the whole batch's `inputs`, of the places in it of the rows still `alive`, and of their values."""

    inputs: Sequence[str]
    #: Empty before the first exit.
    alive: str = ""
    #: None where a model starts.
    held: Together | Grouped | None = None

    def take(self, writer: Writer, survivors: str) -> "_Rows":
        alive = writer.op("Gather", self.alive, survivors) if self.alive else survivors
        return _Rows(self.inputs, alive, self.held and self.held.take(writer, survivors))


def _exits(name: str, rows: str | None) -> ValueInfoProto:
    return helper.make_tensor_value_info(name, TensorProto.INT64, [rows])


def _is_any(writer: Writer, values: str) -> str:
    return writer.op("Cast", writer.op("Size", values), to=TensorProto.BOOL)
