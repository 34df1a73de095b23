"""From the exits' answers on tuning rows to the stop rules that are worth testing."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress
from typing import NamedTuple

import torch

from haltwise.core.staged import Subset
from haltwise.core.trace import Trace
from haltwise.data.samples import Samples
from haltwise.fitting.fine_tuning import PretrainedOptions, fine_tune, imitation_rules
from haltwise.fitting.heads import OutOfFold
from haltwise.inference.progress import log
from haltwise.inference.ragged import PerSample
from haltwise.models.attached import Attached
from haltwise.models.backbone import Backbone
from haltwise.models.blocks import at_full_depth
from haltwise.models.cascade import Cascade
from haltwise.models.feed import collect
from haltwise.outputs.base import Output
from haltwise.runtimes.base import Torch
from haltwise.runtimes.profile import LatencyProfile
from haltwise.selection.bounds import RiskLimit
from haltwise.selection.search import Search
from haltwise.selection.shortlist import Shortlist
from haltwise.stopping.rules import Rule
from haltwise.students.networks import network_of

#: An earlier exit replaces a new final head as the reference only if it is better by this many standard errors.
CLEARLY = 2.5


def best_reference(backbone: Backbone, output: Output, out_of_fold: OutOfFold) -> int:
    """The better exit at full depth, or the best one of all if that is clearly better still."""
    taps = backbone.attached.taps
    errors = torch.stack([output.errors(logits, out_of_fold.targets[: len(logits)]) for logits in out_of_fold.logits])
    means = errors.double().mean(1).tolist()
    full_depth = [t for t, tap in enumerate(taps) if at_full_depth(tap, taps)]
    deepest = min(reversed(full_depth), key=means.__getitem__)
    best = min(range(len(taps)), key=means.__getitem__)
    gain = errors[deepest] - errors[best]
    if gain.mean() > CLEARLY * gain.std() / len(gain) ** 0.5:
        log.info("The exit after %s beats the full depth, so it is the reference.", taps[best].path)
        return best
    return deepest


class Ranked(NamedTuple):
    """Exits count those of the `students` first. `costs` are shares of the reference's, each from its model's start."""

    shortlist: Shortlist
    costs: Sequence[float]
    students: Sequence[Attached] = ()


@dataclass
class Tuning:
    """The first `training` rows, as networks that did not train on them answer. Rules are for `samples` units."""

    backbone: Backbone
    output: Output
    training: Samples
    found: OutOfFold
    reference: int
    limit: RiskLimit
    samples: int

    def own_exits(self, profile: LatencyProfile, rows: int | None = None) -> Ranked:
        costs = profile.shares(self.reference)
        trace = self._trace(self._own_logits, slice(rows), costs)
        return Ranked(self._search(trace, profile).shortlist([], trace, self.output), costs)

    def fine_tuned(self, profile: LatencyProfile, rows: int | None, held: int, options: PretrainedOptions) -> Ranked:
        """The exits of a copy that is tuned on all but the first `held` samples."""
        backbone = self.backbone
        costs = profile.shares(self.reference)
        backbone.attached.costs = costs
        targets = self.found.targets
        rest = self.training.take(range(held, len(self.training)))
        heads = self.found.first_fold
        backbone.tuned = fine_tune(backbone, self.output, heads, self.reference, rest, targets[held:], options)
        with Torch(backbone.feed.device, options.precision).autocast():
            network = Subset(backbone.tuned, range(self.reference + 1))
            logits = collect(network, backbone.feed, self.training.take(range(held)), "Tracing")
        rules: list[Rule] = []
        learned = 0
        if options.train == "oracle":  # Stage II learns from one half, and the rules are ranked on the other.
            learned = held // 2
            first = [each[:learned] for each in logits]
            rules = imitation_rules(self.output, first, targets[:learned], costs, options.seed)
        trace = self._trace(logits, slice(learned, held), costs)
        plain = self._trace(self._own_logits, slice(rows), costs)
        return Ranked(self._search(trace, profile).shortlist([rules], plain, self.output), costs)

    def with_students(
        self, students: Sequence[Attached], logits: Sequence[Sequence[PerSample]], profile: LatencyProfile
    ) -> Ranked:
        """The exits of those `students` that pay, and then the model's own. `profile` is of all of them in a row."""
        if not students:
            return self.own_exits(profile)
        every = [*(each for own in logits for each in own), *self._own_logits]
        costs = profile.shares(len(every) - 1)
        trace = self._trace(every, slice(min(map(len, every))), costs)
        shortlist = self._search(trace, profile).shortlist([], trace, self.output)

        places = Cascade.of([*students, self.backbone.attached]).places
        used = {places[exit][0] for exit in shortlist.likely_exits(self.limit, self.samples)}
        pays = [place in used for place in range(len(students))]
        if all(pays):
            return Ranked(shortlist, costs, students)
        for student in compress(students, (not each for each in pays)):
            log.info("The %s student does not pay by the clock, and is dropped.", network_of(student).kind)
        profile = profile.of_models([*pays, True])
        return self.with_students([*compress(students, pays)], [*compress(logits, pays)], profile)

    @property
    def _own_logits(self) -> list[PerSample]:
        return self.found.logits[: self.reference + 1]

    def _trace(self, logits: Sequence[PerSample], rows: slice, costs: Sequence[float]) -> Trace:
        reference = self.found.logits[self.reference]
        targets = None if self.training.labels is None else self.found.targets[: len(reference)][rows]
        return self.output.trace([each[rows] for each in logits], reference[rows], targets, costs)

    def _search(self, trace: Trace, profile: LatencyProfile) -> Search:
        return Search(trace, profile, self.limit, self.samples)
