"""Ranking the plans that can be made of the traced models, and putting the model together that they need."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import compress

import numpy as np
import torch

from haltwise.core.trace import JointTrace, Trace
from haltwise.data.samples import Samples
from haltwise.fitting.job import Job
from haltwise.fitting.versions import Version
from haltwise.inference.ragged import PerSample
from haltwise.models.attached import Attached
from haltwise.outputs.function_answers import FunctionAnswers
from haltwise.runtimes.profile import Floats, LatencyProfile, policy_seconds
from haltwise.runtimes.timing import least_seconds
from haltwise.selection.bounds import RiskLimit
from haltwise.selection.search import Search
from haltwise.selection.shortlist import Shortlist
from haltwise.stopping.rules import Rule


@dataclass(frozen=True)
class Plans:
    """The `shortlist` of plans on the `versions` in a row, and each exit's share of the reference's time."""

    versions: Sequence[Version]
    shortlist: Shortlist
    costs: Sequence[float]
    #: The plans are ranked for a test of this limit on so many samples.
    limit: RiskLimit
    samples: int

    @property
    def speedup(self) -> float:
        """The speed-up that tuning data expect of the best plan."""
        return self.shortlist.expected_speedup(self.limit, self.samples)

    @property
    def static_cost(self) -> float:
        """The time of the whole reference in its fastest runtime and precision, as a share of the reference's time."""
        return min((each.cost for each in self.shortlist.fixed if each.rule.is_static), default=1)

    def least_cost(self, student: float) -> float:
        """Bound the cost of a plan with a further student, which takes that share of the reference's time.

        At best it answers all inputs or, in place of the reference, those that the cheapest exit passes on today.
        """
        first = min(each.cost for each in self.shortlist.fixed)
        return min(student, first + max(1 / self.speedup - first, 0) * student / self.static_cost)

    def used_models(self) -> set[Attached]:
        """Find the models that have an exit in any plan on the list."""
        return {each.model for each in compress(self.versions, self._used)}

    def without_useless(self) -> "Plans":
        """Drop the students, and their int8 versions, that no plan uses. Int8 needs its float version beside it."""
        models = self.used_models()
        reference = self.versions[-1].model
        kept = [
            each.model is reference or (is_used if each.is_int8 else each.model in models)
            for each, is_used in zip(self.versions, self._used, strict=True)
        ]
        exits = [exit for own in compress(self._exits, kept) for exit in own]
        exits += range(self._exits[-1].stop, len(self.costs))  # That of a function.
        costs = [self.costs[exit] for exit in exits]
        return replace(
            self, versions=[*compress(self.versions, kept)], shortlist=self.shortlist.only(exits), costs=costs
        )

    def exits_of(self, model: Attached) -> list[range]:
        """List the exits of each version of `model`."""
        return [own for each, own in zip(self.versions, self._exits, strict=True) if each.model is model]

    @property
    def _used(self) -> list[bool]:
        exits = self.shortlist.used_exits(self.limit, self.samples)
        return [not exits.isdisjoint(own) for own in self._exits]

    @property
    def _exits(self) -> list[range]:
        ends = np.cumsum([len(each.logits) for each in self.versions]).tolist()
        return [range(end - len(each.logits), end) for each, end in zip(self.versions, ends, strict=True)]


@dataclass(frozen=True, kw_only=True)
class Ranker:
    """Ranks plans on the `tuning` rows, for a test on so many calibration `samples`."""

    job: Job
    tuning: Samples
    samples: int
    #: The logits of the user's model at each exit up to the reference, and the targets of any labels.
    original: Sequence[PerSample]
    labels: PerSample | None
    #: What a batch takes the reference in torch, if it stays there even where another runtime serves the plans.
    whole: float | None
    #: Further rules to try, on the exits of the last version.
    rules: Sequence[Rule] = ()
    _policies: dict[str, dict[type, Floats]] = field(default_factory=dict)

    def search(self, versions: Sequence[Version]) -> Plans:
        """Rank every plan on these `versions`, of which the last are the user's model or its tuned copy.

        A plan has one runtime, so each is searched apart, and the one that promises most is kept.
        """
        runtimes = dict.fromkeys(each.runtime for each in reversed(versions))
        ranked = [self._ranked([each for each in versions if each.runtime == name], name) for name in runtimes]
        return max(ranked, key=lambda plans: plans.speedup)

    def _ranked(self, versions: Sequence[Version], runtime: str) -> Plans:
        job = self.job
        whole = None if runtime == "torch" else self.whole
        if runtime not in self._policies:
            self._policies[runtime] = self._policy_seconds(runtime)
        profile = LatencyProfile.joined([each.profile for each in versions])
        profile = replace(profile, policies=self._policies[runtime])
        logits = [each for version in versions for each in version.logits]
        first = len(logits) - len(versions[-1].logits)
        ends = [start - 1 for start in (*profile.starts[1:], len(logits))]
        # In float32 the whole model is a plan of its own only where it runs otherwise than the reference does.
        static = [
            end
            for end, each in zip(ends, versions, strict=True)
            if each.model is job.backbone.attached and (each.is_int8 or whole)
        ]
        if job.function_seconds is not None:
            profile = profile.with_opaque(job.function_seconds)
        costs = profile.shares(len(profile.stages) - 1, whole)
        trace = self._trace(logits, costs)
        original = self._trace([*logits[:first], *self.original], costs) if job.backbone.tuned else trace
        search = Search(
            trace, profile, job.limit, self.samples, static, whole, self._preparing, ends_exactly=runtime != "cuda"
        )
        search = replace(search, is_graded=job.output.has_soft_answers)
        if job.output.decoder.has_probabilities and job.function_seconds is None and not isinstance(trace, JointTrace):
            upsets = [job.output.upsets(each, self.original[-1]) for each in logits]
            search = replace(search, upsets=torch.stack(upsets, 1))
        if runtime == "onnx":
            search = replace(search, can_serve=_fits_one_file(versions))
        shifted = [replace(rule, kept=tuple(first + exit for exit in rule.kept)) for rule in self.rules]
        return Plans(versions, search.shortlist([shifted], original, job.output), costs, job.limit, self.samples)

    def _trace(self, logits: Sequence[PerSample], costs: Sequence[float]) -> Trace:
        if isinstance(self.job.output, FunctionAnswers):
            assert self.labels is not None
            return self.job.output.deferring_trace(logits, self.labels, costs)
        return self.job.output.trace(logits, self.original[-1], self.labels, costs)

    def _policy_seconds(self, runtime: str) -> dict[type, Floats]:
        job = self.job
        policies = list(map(job.output.running, job.output.policies(3)))
        rows = LatencyProfile.sizes(job.batch_size)
        if runtime != "onnx":
            with torch.no_grad():
                logits = job.backbone.attached(job.batch)[-1].float()
            batch = job.batch
            if runtime == "cuda":  # It decides on the host.
                logits, batch = logits.cpu(), {name: value.cpu() for name, value in batch.items()}
            return job.processes.broadcast({type(each): policy_seconds(each, logits, batch, rows) for each in policies})
        from haltwise.runtimes.onnx.runtime import decision_seconds

        width = job.output.decoder.width
        return job.processes.broadcast({type(each): decision_seconds(each, width, rows) for each in policies})

    @cached_property
    def _preparing(self) -> float:
        """Time what every plan spends on making one batch from raw inputs."""
        job = self.job
        feed = job.backbone.feed
        few = self.tuning.take(range(min(max(round(job.batch_size / job.rows_per_sample), 8), len(self.tuning))))
        preprocessor, items = feed.preprocessor_for(few).plain(few.items)
        seconds = least_seconds(lambda: list(preprocessor.batches(items, len(items))), torch.device("cpu"))
        return job.processes.broadcast(seconds / max(len(items), 1) * job.batch_size)


def _fits_one_file(versions: Sequence[Version]) -> Callable[[Sequence[int]], bool]:
    """Make a check of whether the weights that some exits need are within what an ONNX file holds."""
    from haltwise.runtimes.onnx.conversion import MAX_BYTES

    sizes = [np.cumsum(each.graph.sizes()) for each in versions if each.graph]
    places = [(place, size) for place, own in enumerate(sizes) for size in own]
    return lambda kept: sum(dict(places[exit] for exit in kept).values()) <= MAX_BYTES
