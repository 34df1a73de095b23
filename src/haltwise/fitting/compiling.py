"""Converting each model to ONNX, and rounding it to int8 where that pays."""

import json
import shutil
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from importlib import metadata
from pathlib import Path
from secrets import token_hex
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from haltwise.core.staged import Subset
from haltwise.data.samples import Samples
from haltwise.fitting.cache import identity
from haltwise.fitting.job import Job
from haltwise.inference.errors import HaltwiseError
from haltwise.inference.preprocessing import at_positions
from haltwise.inference.progress import log
from haltwise.models.attached import Attached
from haltwise.models.cut import difference
from haltwise.models.feed import Feed
from haltwise.models.fingerprints import digest
from haltwise.models.inputs import Inputs, rows_in
from haltwise.runtimes.cuda.runtime import Cuda
from haltwise.runtimes.profile import time_passes
from haltwise.selection.shortlist import WORTHWHILE

if TYPE_CHECKING:  # ONNX takes seconds to import, which a fit for torch is spared.
    from haltwise.runtimes.onnx.graph import Graph

#: Gives what each exit reads of a batch: the features, and any mask of real tokens.
Tapped = Callable[[Inputs], Iterable[tuple[Tensor, Tensor | None]]]

ROWS_FOR_SCALES = 64
#: How far a float graph's logits may be from PyTorch's, as rounding explains.
ROUNDING = 2e-3
#: Int8 teaches if its logits are within this share of float32's, which is little beside a student's own errors.
TEACHER_GAP = 0.25
#: A block's precision is worth changing for this share of the model's time. Less is the clock's noise.
NOTICEABLE = 0.02


@dataclass(frozen=True)
class Blocks:
    """A model's blocks in ONNX, without heads: in float32 and, if that is faster, mostly or all in int8."""

    exact: "Graph"
    rounded: "Graph | None"
    #: The seconds that each of the two takes for a batch.
    times: Sequence[float]
    #: Whether the `rounded` ones are near enough to stand in for the others, where heads and students learn.
    int8_teaches: bool = False


def samples_for_scales(feed: Feed, training: Samples) -> Samples:
    """Pick the few rows from which int8 learns its scales."""
    count = max(round(feed.rows_within(ROWS_FOR_SCALES) / feed.rows_per_sample(training)), 8)
    return training.take(range(min(count, len(training))))


def batches_for_scales(feed: Feed, training: Samples) -> list[Inputs]:
    """Batch the rows from which int8 learns its scales.

    Images go by twos, as ONNX Runtime's quantiser keeps all of a batch's activations at once.
    """
    size = feed.rows_within(16) if training.kind == "text" else 2
    return [inputs for _, inputs in feed.batches(samples_for_scales(feed, training), size)]


def compile_blocks(job: Job, model: Attached, training: Samples) -> Blocks | None:
    """Convert the user's model before its heads are trained. None means that torch alone can serve it."""
    if not job.options.insists_on_onnx and not (_may_leave_torch(job) and job.backbone.feed.device.type == "cpu"):
        return None
    try:
        exact = _converted_once(job, model)
        _check(_gap(job, model, exact))
        blocks = _quantised(job, exact, training)
    except HaltwiseError as error:
        return _stays_in_torch(job, error)
    return replace(blocks, int8_teaches=blocks.rounded is not None and _gap(job, model, blocks.rounded) <= TEACHER_GAP)


def is_for_cuda(job: Job) -> bool:
    """Decide whether the CUDA runtime serves the plans. It takes any model that can be cut into stages."""
    backbone = job.backbone
    suits = Cuda.suits(backbone.feed.device) and not backbone.attached.obstacle
    return suits and _may_leave_torch(job) and not job.options.insists_on_onnx


def _may_leave_torch(job: Job) -> bool:
    return job.options.runtime != "torch" and job.options.precision == "no" and job.function_seconds is None


def compile_student(job: Job, student: Attached, training: Samples) -> Blocks:
    """Convert a trained student, with its heads."""
    from haltwise.runtimes.onnx.graph import Graph

    return _quantised(job, Graph.of(Subset(student, range(student.exits)), job.backbone.example), training)


def with_heads(job: Job, blocks: Blocks, model: Attached, exits: int, training: Samples) -> Blocks | None:
    """Add the trained heads of the first `exits`. None means that torch serves, since ONNX cannot do the same."""
    from haltwise.runtimes.onnx.runtime import Sessions

    example = job.backbone.example
    try:
        exact = blocks.exact.with_heads(Subset(model, range(exits)), example)
        with torch.no_grad():
            _check(difference(torch.stack(model(example)[:exits]).cpu(), torch.stack(Sessions(exact)(example))))
    except HaltwiseError as error:
        return _stays_in_torch(job, error)
    scales = batches_for_scales(job.backbone.feed, training)
    return replace(blocks, exact=exact, rounded=blocks.rounded and exact.quantised(scales, blocks.rounded.stages))


def tapped_in(graph: "Graph", model: Attached, example: Inputs) -> Tapped:
    """Make a `model.tapped` that runs in `graph`. That is opened on first use, as cached answers need no session."""
    from haltwise.runtimes.onnx.runtime import Sessions

    cut = model.cut_for(example)
    assert cut is not None
    opened = cache(lambda: Sessions(graph))
    return lambda inputs: opened().tapped(cut.taps, inputs)


def _stays_in_torch(job: Job, error: HaltwiseError) -> Blocks | None:
    """Say why the model cannot be converted or, if the user asked for ONNX Runtime, refuse it."""
    if job.options.insists_on_onnx:
        raise error
    reason, _, _fix = str(error).rpartition(". ")
    log.info("The model stays in torch, without int8. %s.", reason)
    return None


@torch.no_grad()
def _gap(job: Job, model: Attached, graph: "Graph") -> float:
    """Measure how far the last exit's logits on the example move, if its features come from the `graph`."""
    example = job.backbone.example
    *_, features = tapped_in(graph, model, example)(example)
    found = model.answer_at(model.exits - 1, *tree_map_only(Tensor, lambda x: x.to(job.backbone.feed.device), features))
    return difference(*(at_positions(each, example) for each in (model(example)[-1], found)))


def _check(gap: float) -> None:
    if gap > ROUNDING:
        raise HaltwiseError(f"The model's logits in ONNX are {gap:.2%} from PyTorch's. Fit with --runtime torch.")


def _quantised(job: Job, exact: "Graph", training: Samples) -> Blocks:
    """Add an int8 version, in which a block that int8 slows down stays in float32."""
    slow = job.processes.broadcast(block_seconds(exact, job.batch))
    plain = Blocks(exact, None, [sum(slow)])
    if job.options.int8 is False:
        return plain
    try:
        rounded = exact.quantised(batches_for_scales(job.backbone.feed, training))
        fast = job.processes.broadcast(block_seconds(rounded, job.batch))
    except HaltwiseError as error:
        if job.options.int8:
            raise
        log.info("The model stays in float32. %s", error)
        return plain
    stages = list(rounded.stages)
    for t in slowed_down(fast, slow):
        stages[t], fast[t] = exact.stages[t], slow[t]
    mixed = Blocks(exact, replace(rounded, stages=stages), [sum(slow), sum(fast)])
    return mixed if is_faster(sum(fast), sum(slow)) else plain


def block_seconds(graph: "Graph", batch: Inputs) -> list[float]:
    """Time each block of a `graph` on a `batch`, in ONNX Runtime."""
    from haltwise.runtimes.onnx.runtime import Sessions

    stages, *_ = time_passes(Sessions(graph), [batch], rows_in(batch), [], torch.device("cpu"))
    return list(map(float, stages))


def slowed_down(rounded: Sequence[float], exact: Sequence[float]) -> list[int]:
    """Find the blocks that take noticeably longer in int8, from the seconds of each in the two precisions."""
    return [t for t, own in enumerate(rounded) if own - exact[t] > NOTICEABLE * sum(exact)]


def is_faster(seconds: float, others: float) -> bool:
    """Decide whether int8 gains enough over float32 to be worth tracing and saving."""
    return WORTHWHILE * seconds <= others


def _converted_once(job: Job, model: Attached) -> "Graph":
    """Read the model's blocks from the cache, after converting them if they are not there."""
    from haltwise.runtimes.onnx import graph as graphs

    converter = [path.read_bytes() for path in sorted(Path(graphs.__file__).parent.glob("*.py"))]
    folder = job.cache.folder / digest(identity(model), converter, *map(metadata.version, ("onnx", "onnxscript")))
    if folder.is_dir():
        return graphs.Graph.read(folder, json.loads((folder / "graph.json").read_text()), False, with_heads=False)
    log.info("Converting the model to ONNX.")
    graph = graphs.Graph.of(Subset(model, range(model.exits)), job.backbone.example, with_heads=False)
    scratch = folder.with_suffix(f".{token_hex(4)}")
    try:
        graph.write(scratch)
        (scratch / "graph.json").write_text(json.dumps(graph.settings()))
        scratch.rename(folder)
    except OSError:  # Another fit was first, or the disk is full. This one has its graph all the same.
        shutil.rmtree(scratch, ignore_errors=True)
    return graph
