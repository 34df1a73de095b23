"""Tracing and timing each model in each runtime and precision, as it will be served."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING

from haltwise.core.staged import Staged, Subset
from haltwise.data.samples import Samples
from haltwise.fitting.cache import Question, identity
from haltwise.fitting.compiling import Blocks
from haltwise.fitting.job import Job
from haltwise.inference.progress import log
from haltwise.inference.ragged import PerSample
from haltwise.models.attached import Attached
from haltwise.models.fingerprints import fingerprint
from haltwise.runtimes.base import Torch
from haltwise.runtimes.cuda.runtime import Cuda
from haltwise.runtimes.cuda.stages import Compiled
from haltwise.runtimes.profile import LatencyProfile
from haltwise.selection.shortlist import WORTHWHILE

if TYPE_CHECKING:  # ONNX takes seconds to import, which a fit for torch is spared.
    from haltwise.runtimes.onnx.graph import Graph


@dataclass(frozen=True)
class Version:
    """One model in one runtime and precision, with its `graph` if ONNX Runtime serves it, or `compiled` for CUDA."""

    model: Attached
    graph: "Graph | None"
    #: Each exit's logits on the tuning rows, and what each costs.
    logits: Sequence[PerSample]
    profile: LatencyProfile
    compiled: Compiled | None = None

    @property
    def runtime(self) -> str:
        return "onnx" if self.graph else "cuda" if self.compiled else "torch"

    @property
    def is_int8(self) -> bool:
        return self.graph is not None and self.graph.is_int8


def torch_competes(job: Job, blocks: Blocks | None, torch_seconds: float) -> bool:
    """Decide whether to rank plans in torch, which takes so long for a batch. Far behind, it is not worth timing."""
    return blocks is None or not (job.options.insists_on_onnx or WORTHWHILE * min(blocks.times) <= torch_seconds)


def in_torch(job: Job, model: Attached, logits: Sequence[PerSample]) -> Version:
    """Time `model` in torch. `logits` are its own on the tuning rows."""
    runtime = Torch(job.backbone.feed.device, job.options.precision)
    profile = runtime.profile(Subset(model, range(len(logits))), [job.batch], job.batch_size, [])
    return Version(model, None, logits, job.processes.broadcast(profile))


def in_cuda(job: Job, model: Attached, exits: int, tuning: Samples) -> Version:
    """Compile the first `exits` of `model` for CUDA, trace them on the `tuning` rows, and time them."""
    runtime = Cuda(job.backbone.example, job.backbone.feed.preprocessor)
    compiled = runtime.compiled(model)
    log.info("The CUDA runtime runs %s.", compiled)
    logits = job.cache.answers(logits_in_cuda(job, compiled), tuning)[:exits]
    profile = runtime.profile(model, exits, job.batch, job.batch_size)
    return Version(model, None, logits, job.processes.broadcast(profile), compiled)


def in_onnx(job: Job, model: Attached, blocks: Blocks, logits: Sequence[PerSample], tuning: Samples) -> list[Version]:
    """Trace and time `model` in each precision, int8 first. `logits` are its own, in float32, on the `tuning` rows."""
    from haltwise.runtimes.onnx.runtime import Sessions

    versions = []
    for graph in filter(None, (blocks.rounded, blocks.exact)):
        sessions = Sessions(graph)
        own = job.cache.answers(logits_of(job, model, graph, sessions), tuning) if graph.is_int8 else logits
        profile = job.processes.broadcast(sessions.profile([job.batch], job.batch_size))
        versions.append(Version(model, graph, own, profile))
    return versions


def logits_of(job: Job, model: Attached, graph: "Graph | None" = None, sessions: Staged | None = None) -> Question:
    """Make a question for the logits at every exit of `model`: in its `graph` if given, and otherwise in torch."""
    if graph is None:
        name = (identity(model), fingerprint(model.heads))
        return job.question(name, model, model.exits, job.options.precision, "Trying every exit")
    from haltwise.runtimes.onnx.runtime import Sessions

    opened = cache(lambda: sessions or Sessions(graph))  # No session is needed for answers that are in the cache.
    doing = f"Trying every exit in {'int8' if graph.is_int8 else 'float32'}"
    return job.question(graph.checksum(), lambda inputs: opened()(inputs), len(graph.stages), "no", doing)


def logits_in_cuda(job: Job, compiled: Compiled) -> Question:
    """Make a question for the logits at every exit of a `compiled` model, as they will be served."""
    model = compiled.model
    name = (identity(model), fingerprint(model.heads), str(compiled))
    return job.question(name, compiled.every_exit, model.exits, "no", "Trying every exit as it is served")
