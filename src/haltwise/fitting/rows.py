"""Trying stop rules on held-out rows: texts, images or tensors."""

import random
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import compress
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from haltwise.core.staged import Subset
from haltwise.data.samples import Samples, Tags
from haltwise.fitting.split import Units
from haltwise.inference.decoding import Result
from haltwise.inference.errors import HaltwiseError
from haltwise.inference.images import open_image
from haltwise.inference.ragged import PerSample, Ragged, laid_out, values_of
from haltwise.models.attached import Attached
from haltwise.models.feed import BATCH, collect
from haltwise.outputs.base import ClassScore, Groups, Output
from haltwise.outputs.function_answers import Answer
from haltwise.plans.model import PretrainedModel
from haltwise.report.breakdown import Example
from haltwise.runtimes.base import Runner, Torch
from haltwise.runtimes.timing import benchmark, clock
from haltwise.selection.speedup import MIN_BATCHES
from haltwise.stopping.rules import Fixed, Rule
from haltwise.storage.formats import UNCHECKED
from haltwise.storage.records import Record
from haltwise.tasks.held_out import Findings, HeldOut, Outcome

PARTIAL = "Only some calibration rows have labels. A changed answer without one counts as lost."
MERGED = "Labels that differ only by letter case were taken for one class:"
#: A row is easy if no rule changes it, of those that change at most this share of all rows.
PLAUSIBLE = 0.25
FEWEST_CHECKED = 10
UNGROUPED = "fit grouped rows by {!r}, which these data lack. The certificate takes them to be unrelated."


@dataclass(eq=False, kw_only=True)
class HeldOutRows(HeldOut[PretrainedModel]):
    samples: Samples
    #: Past this much of the reference's time at one batch size, a random part of the samples is timed.
    seconds: float = 4.0
    #: Whether an answer has changed if it `differs` in anything that a label could count.
    in_any_way: bool = False
    #: The logits at every exit, by the model and whether it is rounded. Those that are missing are computed once.
    traced: dict[tuple[Attached, bool], list[PerSample]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.caveats += partial_caveats(self.samples, self.model.output)
        if not any(caveat.startswith(MERGED) for caveat in self.caveats):
            self.caveats += merged_caveats(self.samples)
        self.caveats += self.model.backbone.feed.preprocessor_for(self.samples).caveats(self.samples.items)

    @classmethod
    def of(cls, model: PretrainedModel, units: Units, earlier: Record) -> Self:
        """Hold out later calibration data, which inherit the caveats of any earlier ones that they overlap."""
        merged = tuple(each for each in earlier.calibration.caveats if each.startswith(MERGED))  # That is of the model.
        held_out = cls(model=model, samples=units.samples, design=units.design, caveats=merged)
        overlapped = earlier.ledger.caveats_of(held_out.hashes())
        held_out.caveats += tuple(
            each for each in overlapped if not each.startswith((PARTIAL, MERGED, *held_out.caveats))
        )
        if not units.samples.is_labelled:  # Nothing in these data can lay an earlier doubt to rest.
            held_out.doubts = tuple(doubt for doubt in earlier.calibration.doubts if doubt != UNCHECKED)
        if model.group != model.group_in(units.samples):
            held_out.doubts += (UNGROUPED.format(model.group),)
        return held_out

    def hashes(self) -> list[bytes]:
        return self.samples.take(range(self.distinct)).hashes()

    def trace(self, rules: Sequence[Rule]) -> Findings:
        output = self.model.output
        outcomes = {}
        for kept in dict.fromkeys(rule.kept for rule in rules):
            logits = self.logits(kept)
            costs = [self.model.costs[exit] for exit in kept]
            trace = output.trace(logits, self.reference, self.truth, costs, self._lacks_label)
            changes = output.judged(logits, lambda given, chosen: self._changed(given, self.reference[chosen]), costs)
            crossings = [output.changed_decisions(each, self.reference) for each in logits]
            decisions = {level: torch.stack([each[level] for each in crossings]) for level in crossings[0]}
            in_float = None
            if any(self.model.is_rounded(self.model.place_of(exit)[0]) for exit in kept):
                unrounded = self.logits(kept, rounded=False)
                in_float = output.trace(unrounded, self.reference, self.truth, costs, self._lacks_label)
            for rule in (rule for rule in rules if rule.kept == kept):
                exits = trace.replay(rule.policy)
                moved = {level: flags.gather(0, exits[None])[0] for level, flags in decisions.items()}
                outcome = Outcome(exits, trace.loss_at(exits), exits, changes.loss_at(exits), decisions=moved)
                if in_float is not None:
                    outcome = outcome._replace(in_float=in_float.loss_at(in_float.replay(rule.policy)))
                if isinstance(self.reference, Ragged):
                    positions = self.reference.holding(exits[self.reference.rows])
                    depths = positions.sums(positions.values) / positions.sizes.clip(min=1)
                    outcome = outcome._replace(depths=torch.from_numpy(depths), positions=positions)
                outcomes[rule] = outcome
        _, loss = output.measures(self.samples.labels is not None)
        # Rows that were picked for labelling are the hard ones, and so say nothing of the reference's quality.
        metric, _ = output.measures(self.samples.is_labelled)
        quality = output.quality(self.reference[: self.distinct], self._judged_by[: self.distinct])
        return Findings({rule: outcomes[rule] for rule in rules}, loss, metric, quality, self.groups)

    def check_reference(self, findings: Findings) -> list[str]:
        labels = self.samples.labels or ()
        rows = [row for row, label in enumerate(labels[: self.distinct]) if label is not None]
        if not self.samples.is_labelled:
            # The reference is often wrong on the rows whose labels were asked for, so only the easy ones can tell.
            for outcome in findings.outcomes.values():
                if outcome.changed is not None and outcome.changed.float().mean() <= PLAUSIBLE:
                    rows = [*compress(rows, (~outcome.changed[rows]).tolist())]
        if len(rows) < FEWEST_CHECKED:
            return []
        checked = self.samples.take(rows)
        return self.model.output.check_reference(self.reference[rows], checked.labels or (), checked.items)

    def class_scores(self, rule: Rule) -> list[tuple[ClassScore, ClassScore]]:
        output = self.model.output
        theirs = output.class_scores(self.reference, self._judged_by)
        if not theirs:
            return []
        trace = output.trace(self.logits(rule.kept), self.reference, None, self.model.costs)
        ours = output.class_scores(output.served(trace, trace.replay(rule.policy)), self._judged_by)
        return sorted(zip(ours, theirs, strict=True), key=lambda pair: -pair[0].occurrences)

    def batches(self, size: int) -> tuple[Runner, list[Samples]]:
        """Draw calls of `predict` on `size` raw rows each, which take the reference about `seconds` in all."""
        rows = self.samples if self.design is None else self.samples.take(self.design.traffic)
        order = random.Random(0).sample(range(len(rows)), len(rows))
        size = min(max(round(size / self.model.backbone.feed.rows_per_sample(rows)), 1), len(rows))
        calls = [rows.take(order[start : start + size]) for start in range(0, len(rows) - size + 1, size)]
        runners = [self.timed(runner, None) for runner in self._reference_runners()]
        times = benchmark({runner: runner for runner in runners}, calls[: max(12 // size, 1)], self.model.device)
        reference = min(runners, key=lambda runner: sum(times[runner]))
        return reference, calls[: max(round(self.seconds / min(times[reference])), MIN_BATCHES)]

    def timed(self, runner: Runner, rule: Rule | None) -> Runner:
        """Wrap `runner` so that it goes from raw inputs to answers, as `predict` does."""

        def predict(samples: Samples) -> Any:
            return self.model.answer(runner, rule, samples, max(len(samples), BATCH))

        return predict

    def stage_share(self, rule: Rule | None, batches: Sequence[Samples]) -> float:
        """Measure the share of the time that goes to the stages and to preparing inputs, which no policy could save."""
        model = self.model
        start = clock(model.device)
        inputs = [each for call in batches for each in model.backbone.feed.served(call, max(len(call), BATCH))]
        preparing = clock(model.device) - start
        running = sum(benchmark({0: model.runner(rule)}, inputs, model.device)[0])
        return (preparing + running * super().stage_share(rule, inputs)) / (preparing + running)

    def example(self, unit: int, rule: Rule) -> Example:
        output = self.model.output
        reference = self.reference[[unit]]
        logits = [each[[unit]] for each in self.logits(rule.kept)]
        item = self.samples.items[unit]
        if not len(values_of(reference)):
            return Example("It is empty.")
        trace = output.trace(logits, reference, None, self.model.costs)
        exits = trace.replay(rule.policy)
        given = output.served(trace, exits)
        caption = f"Answer: {self._answer(given, item)}."
        if output.changed(given, reference):
            caption += f" The reference's: {self._answer(reference, item)}."
        if self.samples.labels and (label := self.samples.labels[unit]) is not None and not isinstance(given, Ragged):
            caption += f" Label: {', '.join(map(str, label)) or 'none' if isinstance(label, tuple) else label}."

        if isinstance(given, Ragged):
            counts = zip(map(self.model.exit_name, rule.kept), exits.bincount().tolist(), strict=False)
            leaving = list(counts) if len(exits) > 1 else []
            return Example(caption, texts=[item if isinstance(item, str) else item.text], leaving=leaving)
        is_normalised = any(torch.is_tensor(leaf) and leaf.dtype != torch.uint8 for leaf in tree_leaves(item))
        if self.model.backbone.feed.preprocessor.takes == "image" and not is_normalised:
            return Example(caption, pictures=[("", open_image(item, "RGB"))])
        if self.samples.kind == "text":
            return Example(caption, texts=[item] if isinstance(item, str) else item)
        return _tensor_example(caption, tree_leaves(item)[0].cpu())

    def logits(self, kept: Sequence[int], rounded: bool = True) -> list[PerSample]:
        """Give the logits (samples, width) at each of these exits, as served or else not `rounded`."""
        if self.model.assembled_for(kept):
            return self._assembled
        places = map(self.model.place_of, kept)
        return [self._every_exit(member.model, rounded and self.model.is_rounded(member))[t] for member, t in places]

    @cached_property
    def reference(self) -> PerSample:
        return self._every_exit(self.model.backbone.attached, False)[self.model.own_reference]

    @cached_property
    def truth(self) -> PerSample:
        """Each sample's target: its label or, where that is missing, the reference's answer."""
        output = self.model.output
        truth = output.answers(self.reference)
        rows = [row for row, label in enumerate(self.samples.labels or ()) if label is not None]
        if rows:
            labelled = self.samples.take(rows)
            truth[rows] = output.targets(labelled.labels or (), labelled.items)
        return truth

    @cached_property
    def _lacks_label(self) -> Tensor | None:
        """Which samples lack a known label, or None unless only some have a label.

        A misspelt label counts as missing, since it would make both answers wrong, and so lose nothing.
        """
        labels = self.samples.labels
        if labels is None or self.samples.is_labelled:
            return None
        known = {label for label in set(labels) - {None} if self.model.output.recognises([label])}
        return torch.tensor([label not in known for label in labels])

    def _changed(self, logits: PerSample, reference: PerSample) -> Tensor:
        output = self.model.output
        return output.differs(logits, reference) if self.in_any_way else output.changed(logits, reference)

    @property
    def groups(self) -> Groups:
        return self.model.output.groups(self._judged_by, self.samples.is_labelled)

    @property
    def _judged_by(self) -> PerSample:
        return self.truth if self.samples.is_labelled else self.model.output.answers(self.reference)

    @property
    def distinct(self) -> int:
        return len(self.samples) if self.design is None else self.design.distinct

    def _every_exit(self, model: Attached, rounded: bool) -> list[PerSample]:
        if (key := (model, rounded)) not in self.traced:
            network = self.model.rounded(model) if rounded else model
            with Torch(self.model.device, self.model.precision).autocast():
                self.traced[key] = collect(network, self.model.backbone.feed, self.samples, "Trying every exit")
        return self.traced[key]

    @cached_property
    def _assembled(self) -> list[PerSample]:
        from haltwise.runtimes.onnx.runtime import TensorSession

        assert self.model.assembled is not None
        unrolled = TensorSession(self.model.assembled.whole.unrolled())
        return collect(unrolled, self.model.backbone.feed, self.samples, "Running in int8")

    def _reference_runners(self) -> list[Runner]:
        """List the ways to run the reference. In torch its own code is one, since that may have fast paths."""
        model = self.model
        own = model.backbone.attached
        runtime = model.runtime_for(None)
        if runtime.name != "torch" or own.obstacle:
            return [model.runner(None)]
        return [model.runner(None), runtime.runner(Subset(own.eager(), [model.own_reference]), Fixed())]

    def _answer(self, logits: PerSample, item: object) -> str:
        nothing = laid_out(np.zeros(len(values_of(logits)), np.int64), logits)
        items = self.model.backbone.feed.preprocessor.prepared([item])
        decoder = self.model.output.decoder
        return decoder.in_words(decoder.decode(Result(logits.numpy(), nothing, nothing), items), item)


def partial_caveats(samples: Samples, output: Output) -> tuple[str, ...]:
    """List the caveats for `samples` of which only some have a label, or refuse them if the output needs all."""
    if samples.labels is None or samples.is_labelled:
        return ()
    check_partial(output)
    return (PARTIAL,)


def merged_caveats(*parts: Samples | None) -> tuple[str, ...]:
    """Name the labels of these data that differ only by letter case, and so count as one class."""
    spellings = defaultdict[str, set[str]](set)
    for label in {label for part in parts if part for label in part.labels or () if not isinstance(label, Tags)}:
        for name in label if isinstance(label, tuple) else [label.label if isinstance(label, Answer) else label]:
            if isinstance(name, str):
                spellings[name.casefold()].add(name)
    merged = sorted(" and ".join(map(repr, sorted(names))) for names in spellings.values() if len(names) > 1)
    return (f"{MERGED} {'; '.join(merged[:8])}.",) if merged else ()


def check_partial(output: Output) -> None:
    if not output.is_discrete:
        raise HaltwiseError(
            "Expected a label on every calibration row, since every score moves and so needs one. Fill in the missing "
            "labels, or pass --no-labels."
        )


def _tensor_example(caption: str, values: Tensor) -> Example:
    if values.ndim == 3 and len(values) in (1, 3):  # An image that the user has normalised.
        shifted = values.float() - values.min()
        pixels = (255 * shifted / shifted.max().clamp(min=1e-9)).byte().movedim(0, 2)
        return Example(caption, pictures=[("", open_image(pixels, "RGB"))])
    if values.is_floating_point():
        return Example(caption, curves=[("input", values.flatten())])
    return Example(caption, texts=[" ".join(map(str, values.flatten()[:100].tolist()))])
