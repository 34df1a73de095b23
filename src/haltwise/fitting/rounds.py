"""Spending the time that is left on students, in two rounds, where they can pay."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import TypeVar

from haltwise.core.staged import Subset
from haltwise.fitting.compiling import compile_student
from haltwise.fitting.scales import on_reference_scale
from haltwise.fitting.searching import Plans, Ranker
from haltwise.fitting.teaching import Teaching
from haltwise.fitting.versions import Version, in_cuda, in_onnx, in_torch
from haltwise.inference.errors import warn
from haltwise.inference.progress import log
from haltwise.inference.ragged import PerSample
from haltwise.models.attached import Attached
from haltwise.selection.shortlist import CLEARLY_FASTER, WORTHWHILE
from haltwise.students.curve import cost_after
from haltwise.students.networks import network_of

T = TypeVar("T")

#: The share of the time limit for the first round.
CHEAP_STUDENTS_TIME = 0.1


@dataclass
class Rounds:
    """The rounds in which students are trained, compiled and traced.

    Each round then ranks all plans with the `reference` behind.
    """

    teaching: Teaching
    ranker: Ranker
    reference: Sequence[Version]
    #: The seconds to leave for certifying and saving.
    closing: float
    #: Each student as it was made or resumed, cheapest first, with its versions once it has been trained.
    students: dict[Attached, list[Version]] = field(default_factory=dict)
    resumed: set[Attached] = field(default_factory=set)

    def run(self) -> Plans:
        """Try the cheap students on what is known already, and give the rest of the time to the promising ones."""
        teaching = self.teaching
        job = teaching.job
        self.students = {student: [] for student in teaching.choose()}
        self.resumed = set(filter(teaching.resumes, self.students))
        if len(teaching.split.unlabelled) and all(network_of(each).is_frozen for each in self.students):
            warn("No student of this model learns from further inputs, so those of --unlabelled are not used.")

        started = job.budget.spent()
        has_time = job.left() > self.closing
        # A model that is slow enough to use up the time gains most from the cheap students, so they are tried anyway.
        goes_on = not job.processes.broadcast(job.budget.is_interrupted)
        cheap = [each for each in self.students if network_of(each).is_cheap and (goes_on or each in self.resumed)]
        seconds = 0 if self.resumed.issuperset(cheap) else CHEAP_STUDENTS_TIME * job.budget.seconds
        plans = self._round(cheap, seconds, may_ask=False)

        promising = self._promising(plans)
        searching = job.processes.broadcast(min(job.budget.spent() - started, self.closing) / 2)
        trained, seconds = affordable(promising, job.left() - self.closing, searching)
        is_hurried = len(trained) < len(promising) or (bool(self.students) and not has_time)
        if is_hurried:
            log.info("There is too little time left to train %s further.", "every student" if trained else "students")
        chosen = [each for each in promising if each in trained or (each in self.resumed and not self.students[each])]
        if chosen:  # A function's answers cost money, so it is asked about the data alone.
            later = self._round(chosen, seconds, may_ask=job.function_seconds is None)
            # A student with a lower loss may yet be worse at knowing when it is right.
            if later.speedup * CLEARLY_FASTER < plans.speedup:
                log.info("The earlier plans promise more, so they are the ones to be tested.")
            else:
                plans = later
        if is_hurried:
            teaching.lacked = "time"
        used = plans.used_models()
        teaching.keep_unused(own[-1].model for own in self.students.values() if own and own[-1].model not in used)
        teaching.gain = doubling_gain(plans, teaching.errors_left)
        return plans

    def _round(self, chosen: Sequence[Attached], seconds: float, may_ask: bool) -> Plans:
        teaching = self.teaching
        job = teaching.job
        # A student's new weights have to beat those that it has.
        rivals = {each: each for each in self.resumed} | {
            each: own[-1].model for each, own in self.students.items() if own
        }
        taught = teaching.teach(chosen, seconds, rivals, may_ask)
        for student, (trained, own) in zip(chosen, taught, strict=True):
            logits = on_reference_scale(job, trained, own, self.ranker.original[-1], self.ranker.labels)
            self.students[student] = self._versions(trained, logits)
        plans = self.ranker.search([*(each for own in self.students.values() for each in own), *self.reference])
        log.info("Tuning data expect %.1fx so far.", plans.speedup)
        return plans

    def _versions(self, student: Attached, logits: Sequence[PerSample]) -> list[Version]:
        """Compile and time a trained student in each runtime that the reference is tried in."""
        teaching = self.teaching
        job = teaching.job
        runtimes = {each.runtime for each in self.reference}
        versions = []
        if "onnx" in runtimes:
            blocks = compile_student(job, student, teaching.lessons.training)
            versions += in_onnx(job, student, blocks, logits, teaching.split.tuning)
        if "cuda" in runtimes:
            versions.append(in_cuda(job, student, len(logits), self.ranker.tuning))
        if "torch" in runtimes:
            versions.append(in_torch(job, student, logits))
        return versions

    def _promising(self, plans: Plans) -> dict[Attached, float]:
        """Pick the students for the second round, each with the seconds that compiling and tracing it will take.

        N-grams go on if the plans use them. Another is trained if it can spare the reference enough work.
        """
        teaching = self.teaching
        job = teaching.job
        used = plans.used_models()
        can_ask = job.function_seconds is None
        whole = job.seconds_per_sample(Subset(job.backbone.attached, [teaching.reference]))
        promising = {}
        for student, versions in self.students.items():
            network = network_of(student)
            if network.is_cheap and not (network.learns_from_views and can_ask and versions):
                if can_ask and not network.is_frozen and versions and versions[-1].model in used:
                    promising[student] = 0.0
                continue
            seconds = job.seconds_per_sample(student)
            # It gains as much from a faster runtime and precision as the reference does.
            cost = seconds / whole * plans.static_cost
            if can_ask and plans.least_cost(cost) * WORTHWHILE * plans.speedup >= 1 and student not in self.resumed:
                log.info("The %s student would be slower than the best plan, so it is not trained.", network.kind)
                continue
            tracing = 1.5 * seconds * (self.ranker.samples + len(teaching.split.tuning))
            promising[student] = tracing + self.closing * min(seconds / whole, 1)
        return promising


def doubling_gain(plans: Plans, errors_left: Mapping[Attached, float]) -> float | None:
    """Estimate the factor in speed that the `plans` would gain if a student had only that share of its errors left.

    It is None if they use no such student, or if the gain would not show.
    """
    gain = 1.0
    for student in errors_left.keys() & plans.used_models():
        exits = plans.exits_of(student)
        alone = min(plans.shortlist.fixed[own[-1]].cost for own in exits)
        better = plans.shortlist.using({*chain(*exits)}).discounted(errors_left[student])
        cost = cost_after(1 / better.expected_speedup(plans.limit, plans.samples), alone, errors_left[student])
        gain = max(gain, 1 / cost / plans.speedup)
    return gain if gain >= CLEARLY_FASTER else None


def affordable(overheads: Mapping[T, float], seconds: float, searching: float) -> tuple[list[T], float]:
    """Drop the students with the largest `overheads` until half of the `seconds` are left for the others to learn in.

    Returns those others, and their time. The search after them takes `searching` seconds.
    """
    kept = sorted(overheads, key=overheads.__getitem__)
    while kept:
        learning = seconds - searching - sum(overheads[each] for each in kept)
        if learning >= seconds / 2 > 0:
            return kept, learning
        kept.pop()
    return [], 0
