"""The verbs, where the reference is a function or its logged answers: an opaque last stage behind the students.

A pretrained model takes the place of the user's in the pipeline, as the last student, and the answers are its labels.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Real
from pathlib import Path

import torch
from torch import Tensor

from haltwise.core.processes import Processes
from haltwise.data.samples import Samples, as_labels
from haltwise.fitting.cache import lasting_folder
from haltwise.fitting.options import PretrainedOptions
from haltwise.fitting.rows import HeldOutRows
from haltwise.fitting.split import check_class_sizes, draw_units, set_aside
from haltwise.fitting.task import PretrainedTask
from haltwise.inference.certificate import Json, decisions_in_words
from haltwise.inference.errors import HaltwiseError, warn
from haltwise.inference.metrics import AGREEMENT, CHANGED
from haltwise.inference.progress import log
from haltwise.models.backbone import Backbone, open_feed
from haltwise.models.feed import holds_pixels
from haltwise.models.fingerprints import digest
from haltwise.models.sources import open_model
from haltwise.outputs.base import shares_of
from haltwise.outputs.function_answers import Answer, FunctionAnswers, are_probabilities
from haltwise.outputs.single_label import SingleLabel
from haltwise.plans.deferring import NO_FUNCTION, Deferrer, DeferringModel
from haltwise.plans.fast import FastModel
from haltwise.plans.function import BATCH, Function, Known
from haltwise.report.breakdown import Example
from haltwise.selection.bounds import RiskLimit
from haltwise.selection.calibration import Ledger, class_harm
from haltwise.selection.decision import Latency, estimated
from haltwise.stopping.rules import Rule
from haltwise.storage.folder import work_folder
from haltwise.students.encoders import encoder_for
from haltwise.students.pretrained import DINOV2, REVISIONS
from haltwise.tasks.base import Quality, Splits, Task, Trained
from haltwise.tasks.fitted import ModelSource
from haltwise.tasks.held_out import Findings, Outcome

#: What a logged answer is taken to cost, as a call to a large language model does.
LOGGED_MS = 1000.0
#: A function can change unseen, so it is asked again about this many inputs before its cached answers are used.
RECHECKED = 32
UNANSWERED = (
    "The reference has no answer for {:,} of {:,} calibration samples. A student that answers one counts as wrong."
)


@dataclass(frozen=True, kw_only=True)
class DeferringOptions(PretrainedOptions):
    methods = ("heads", "joint")
    loss = CHANGED

    reference_ms: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_positive(Real, "reference_ms")
        allowed = {
            "runtime": ("auto", "torch"),
            "precision": ("no",),
            "labels": (None,),
            "int8": (None, False),
            "top_k": (None,),
        }
        for name in [name for name, values in allowed.items() if getattr(self, name) not in values]:
            raise HaltwiseError(f"--{name.replace('_', '-')} does not apply to {Deferrer.noun}. Leave it out.")
        if self.output not in (None, SingleLabel.name):
            raise HaltwiseError(f"Expected a reference that answers with classes, but got --output {self.output}.")

    def check_student(self) -> None:
        if self.student == "none":
            raise HaltwiseError("This reference has no layers to exit after, so it needs a student. Drop --student.")


@dataclass(eq=False, kw_only=True)
class Answered(HeldOutRows):
    """Samples whose labels are the reference's answers."""

    model: DeferringModel

    def __post_init__(self) -> None:
        super().__post_init__()
        answers = (self.samples.labels or ())[: self.distinct]
        if failed := sum(answer.label is None for answer in answers):
            self.caveats += (UNANSWERED.format(failed, len(answers)),)

    def trace(self, rules: Sequence[Rule]) -> Findings:
        output = self.model.output
        logits = self.logits(range(self.model.reference))
        trace = output.deferring_trace(logits, self.truth, self.model.costs)
        wrong = [output.is_wrong(each, self.truth) for each in logits]
        decisions = [output.changed_against(each, self.truth) for each in logits]

        def served(flags: Sequence[Tensor], taken: Tensor) -> Tensor:
            """Pick each sample's flag at the exit that it took. At the function's own exit, the flag is false."""
            return torch.stack([*flags, torch.zeros_like(flags[0])]).gather(0, taken[None])[0]

        outcomes = {}
        for rule in rules:
            exits, losses = rule.replay(trace)
            taken = torch.tensor(rule.kept)[exits]
            moved = {level: served([each[level] for each in decisions], taken) for level in decisions[0]}
            outcomes[rule] = Outcome(exits, losses, exits, served(wrong, taken), decisions=moved)
        return Findings(outcomes, CHANGED, AGREEMENT, 1.0, self.groups)

    def check_reference(self, findings: Findings) -> list[str]:
        return []

    def example(self, unit: int, rule: Rule) -> Example:
        example = super().example(unit, rule)
        has_failed = (self.samples.labels or ())[unit].label is None
        return replace(example, caption="The reference failed on it.") if has_failed else example

    def latency(self, batch_size: int) -> Latency:
        return estimated

    @cached_property
    def truth(self) -> Tensor:
        return self.model.output.targets(self.samples.labels or ())

    @cached_property
    def reference(self) -> Tensor:
        return self.model.output.certain(self.truth)

    def logits(self, kept: Sequence[int], int8: bool = True) -> list[Tensor]:
        own = super().logits([exit for exit in kept if exit != self.model.reference])
        return own + [self.reference] * (len(kept) - len(own))


class DeferringTask(PretrainedTask):
    options_type = DeferringOptions
    fitted_type = Deferrer
    rows_type = Answered
    options: DeferringOptions

    def expect(self, model: ModelSource | FastModel) -> None:
        self.kind = SingleLabel.name

    def read(self, source: object) -> Samples:
        return self._read(source, "ignored")

    def read_calibration(self, source: object, training: Samples) -> Samples:
        return self.read(source)

    def read_test(self, source: object, training: Samples) -> Samples:
        return self.read(source)

    def train(self, model: ModelSource, splits: Splits[Samples], processes: Processes) -> Trained:
        options = self.options
        if processes.size > 1:
            raise HaltwiseError("Several processes would each ask the reference. Run fit without accelerate launch.")
        limit = options.limit()
        # All that can be refused is, before any answer is paid for.
        parts = set_aside(splits.data, splits.calibration, limit, options.seed, options.group)
        with self.budget.paused():
            student = self._student(splits.data)
            source = open_model(student, REVISIONS.get(str(student)))
        if options.out and source.name is None:
            raise HaltwiseError(
                "Expected a student that can be fetched again by name, but got your own code, which is not saved. "
                "Name a pretrained model or its folder with --student."
            )
        feed = open_feed(source, splits.data, options.tokenizer, options.image_size, processes.device)
        earlier, *_ = self.going_on(source, splits, *parts, processes)
        with self.budget.paused():
            function, splits = self.ask(model, splits, earlier.ledger)
        ledger = earlier.ledger if len(earlier.ledger.trained_on) else None
        rest, units = set_aside(splits.data, splits.calibration, limit, options.seed, options.group, ledger)
        output = FunctionAnswers.of([each.label for each in rest.labels or () if each.label is not None], None)
        if limit.per_class:
            truth = output.targets(units.samples.labels or ())
            check_class_sizes(units.design, output.groups(truth, False), range(output.decoder.width), limit)
        limit.warn_if_too_few(units.design.distinct)

        backbone = Backbone.attach(source, feed, rest, output.decoder.width, True, options.blocks)
        milliseconds = options.reference_ms or (1000 * function.seconds if function else LOGGED_MS)
        log.info("The reference is taken to cost %.3g ms for each input. --reference-ms sets that.", milliseconds)
        job = self.job(backbone, output, rest, limit, processes, function_seconds=milliseconds / 1000)
        trained = self.run(job, splits, rest, units, earlier, ())
        assert isinstance(trained.held_out.model, DeferringModel)
        trained.held_out.model.function = function
        return trained

    def ask(
        self, model: ModelSource, splits: Splits[Samples], ledger: Ledger
    ) -> tuple[Function | None, Splits[Samples]]:
        """Open the reference, and add its answers to the training and calibration data."""
        if self.options.unlabelled is not None:
            raise HaltwiseError("The reference is asked about every input of DATA, so add --unlabelled inputs to it.")
        function = Function(model)
        folder = work_folder(self.options.out, "answers")
        kept = self.options.out and lasting_folder(digest(function.name, self.options.out.resolve()))
        thresholds = self.options.limit().thresholds
        with function.journalled(folder and folder / "answers.jsonl"):
            function.known = self._reusable(function.known)
            if kept:
                self._recall(
                    function,
                    kept / "answers.jsonl",
                    splits.data.take(ledger.knows(splits.data.hashes()).nonzero()[:, 0]),
                )
            if thresholds:  # Before the other answers are paid for.
                _check_scores(function.answers(splits.data.take(range(BATCH))), thresholds)
            data, *calibration = _answered(function, thresholds, splits.data, *filter(None, [splits.calibration]))
        if kept:
            function.write(kept / "answers.jsonl")
        return function, Splits(data, next(iter(calibration), None), splits.test)

    def _reusable(self, earlier: Known) -> Known:
        """Pick the `earlier` answers that can be used again.

        Thresholds need probabilities, which the function may have been changed to give.
        """
        if not self.options.limit().thresholds:
            return earlier
        scored = {key: each for key, each in earlier.items() if each[0].scores}
        return scored if are_probabilities(answer for answer, _ in scored.values()) else {}

    def _recall(self, function: Function, path: Path, learned: Samples) -> None:
        """Take over an earlier fit's answers for the rows that it `learned` from, which can never calibrate."""
        kept = self._reusable(function.read(path))
        keys = [each.hex() for each in learned.hashes()]
        rows = [row for row, key in enumerate(keys) if key in kept]
        checked = rows[:RECHECKED]
        answers = function.answers(learned.take(checked))
        before = [kept[keys[row]][0] for row in checked]
        changed = sum(new.label != old.label for new, old in zip(answers, before, strict=True))
        if changed > self.options.tolerance * len(checked) or are_probabilities(answers) != are_probabilities(before):
            log.info(
                "%s answers otherwise than in the earlier fit, so it is asked about every input again.", function.name
            )
        else:
            function.known = {keys[row]: kept[keys[row]] for row in rows} | function.known

    def test_data(self, fitted: FastModel, test: Samples) -> Samples:
        return test

    # These need the reference's logits.
    check_saved = Task.check_saved
    to_label = Task.to_label
    export = Task.export

    def hold_out(self, fitted: FastModel, source: object, limit: RiskLimit) -> Answered:
        assert isinstance(fitted, Deferrer)
        model = fitted.model
        samples = self._with_answers(fitted, source)
        units = draw_units(samples, fitted.record.ledger, fitted.certificate.seed, model.group_in(samples))
        return Answered.of(model, units, fitted.record)

    def evaluate(self, fitted: FastModel, source: object) -> tuple[Quality, Answered]:
        assert isinstance(fitted, Deferrer)
        held_out = Answered(model=fitted.model, samples=self._with_answers(fitted, source))
        rule = fitted.rule or fitted.record.shortlist.fixed[-1].rule
        findings = held_out.trace([rule])
        outcome = findings.outcomes[rule]
        exits, losses, _, is_changed, *_ = outcome
        assert is_changed is not None
        changed = float(is_changed.double().mean())
        deferred = float((exits == fitted.early_exits).double().mean())
        figures: Json = {"deferred": deferred}
        note = f"{changed:.2%} of {len(exits):,} answers changed, and {deferred:.1%} were deferred"
        if decisions := shares_of(outcome.decisions):
            figures["changed_decisions"] = decisions
            note += f"; {decisions_in_words(decisions)}"
        quality = Quality(
            metric=AGREEMENT,
            adaptive=1 - changed,
            reference=1.0,
            truncated=1.0,
            changed=changed,
            exits=exits,
            samples=len(exits),
            gap=float(losses.double().mean()),
            loss=CHANGED,
            figures=figures,
            note=note,
            harm=class_harm(findings.groups, losses, fitted.certificate.tolerance),
        )
        return quality, held_out

    def _with_answers(self, fitted: Deferrer, source: object) -> Samples:
        """Label the data with the function's answers, unless there is no function or a column of answers is named."""
        function = fitted.model.function
        if function is not None and self.options.label is None:
            return _answered(function, fitted.certificate.thresholds, self._read(source, "ignored"))[0]
        samples = self._read(source, "any")
        if not any(label is not None for label in samples.labels or ()):
            raise HaltwiseError(
                f"Expected a column of the reference's answers, but these data have none. {NO_FUNCTION}"
            )
        return _logged(samples, fitted.certificate.thresholds)

    def _student(self, data: Samples) -> ModelSource:
        if self.options.student != "auto":
            return self.options.student
        if data.kind != "text" and not holds_pixels(data):
            raise HaltwiseError("There is no pretrained student for arrays. Name a network for them with --student.")
        name = encoder_for(None, data.items) if data.kind == "text" else DINOV2
        log.info("The student is %s, which is downloaded unless it is in the cache.", name)
        return name


class LoggedTask(DeferringTask):
    """Fits students to logs, whose label column holds the reference's answers."""

    def read(self, source: object) -> Samples:
        if self.options.no_labels or self.options.unlabelled is not None:
            raise HaltwiseError("Logged answers are the labels, so --no-labels and --unlabelled do not apply.")
        return _logged(self._read(source, "partial"), self.options.limit().thresholds)

    def ask(self, model: ModelSource, splits: Splits[Samples], ledger: Ledger) -> tuple[None, Splits[Samples]]:
        return None, splits


def _answered(function: Function, thresholds: Sequence[float], *parts: Samples) -> list[Samples]:
    """Label the `parts` with the function's answers. Those keep their scores if all together are probabilities."""
    asked = [_answers(function, samples) for samples in parts]
    together = [answer for answers in asked for answer in answers]
    _check_scores(together, thresholds)
    if not are_probabilities(together):
        asked = [[Answer(answer.label) for answer in answers] for answers in asked]
    return [replace(samples, labels=answers) for samples, answers in zip(parts, asked, strict=True)]


def _answers(function: Function, samples: Samples) -> list[Answer]:
    log.info("Asking %s about %d inputs.", function.name, len(samples))
    answers = function.answers(samples)
    if all(answer.label is None for answer in answers):
        raise HaltwiseError(f"{function.name} answered none of {len(samples)} inputs. Mend it, and run again.")
    labels = as_labels([answer.label for answer in answers], len(answers), partial=True)
    return [replace(each, label=label) for each, label in zip(answers, labels, strict=True)]


def _logged(samples: Samples, thresholds: Sequence[float]) -> Samples:
    """Treat the labels as the reference's answers, and a missing label as a call that failed."""
    answers = list(map(Answer, samples.labels or ()))
    _check_scores(answers, thresholds)
    if failed := answers.count(Answer()):
        warn(
            f"{failed:,} rows have no answer, so the reference is taken to have failed on them, and a student that "
            "answers them counts as wrong. Remove any that it was never asked about."
        )
    return replace(samples, labels=answers)


def _check_scores(answers: Sequence[Answer], thresholds: Sequence[float]) -> None:
    given = [answer for answer in answers if answer.label is not None]
    if thresholds and given and not are_probabilities(given):
        outside = [score for answer in given for _, score in answer.scores if not 0 <= score <= 1]
        found = f"it gave a score of {outside[0]:g}" if outside else "its answers have none"
        raise HaltwiseError(
            f"--threshold needs the reference's probabilities, but {found}. Use a function that returns "
            "{'label': ..., 'score': ...} with a score from 0 to 1 for each input, or fit without --threshold."
        )
