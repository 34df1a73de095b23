"""The verbs, where the reference is a function or its logged answers. The certificate is of changed answers."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Real

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from haltwise.core.processes import Processes
from haltwise.core.staged import Subset
from haltwise.core.trace import Trace
from haltwise.data.samples import Need, Samples, as_labels
from haltwise.data.sources import read_samples
from haltwise.fitting.fine_tuning import PretrainedOptions, fine_tune
from haltwise.fitting.heads import TUNING_ROWS, feature_folder, fit_heads, folds
from haltwise.fitting.rows import HeldOutRows
from haltwise.fitting.split import check_class_sizes, draw_units, learned_hashes, set_aside
from haltwise.inference.errors import HaltwiseError, warn
from haltwise.inference.metrics import AGREEMENT, CHANGED
from haltwise.inference.progress import log
from haltwise.models.backbone import Backbone, open_feed
from haltwise.models.feed import collect, holds_pixels
from haltwise.models.sources import open_model
from haltwise.outputs.single_label import SingleLabel
from haltwise.plans.deferring import NO_FUNCTION, Deferrer, DeferringModel
from haltwise.plans.function import Function
from haltwise.runtimes.base import Torch
from haltwise.runtimes.profile import LatencyProfile
from haltwise.selection.bounds import RiskLimit
from haltwise.selection.calibration import class_harm
from haltwise.selection.decision import Latency, estimated
from haltwise.selection.search import Search
from haltwise.stopping.rules import Rule
from haltwise.storage.folder import work_folder
from haltwise.students.encoders import encoder_for
from haltwise.tasks.base import Quality, Splits, Task, Trained
from haltwise.tasks.fitted import ModelSource
from haltwise.tasks.held_out import Findings, Outcome

IMAGE_STUDENT = "facebook/dinov2-small"
#: What a logged answer is taken to cost, as a call to a large language model does.
LOGGED_MS = 1000.0
#: The logit that stands for the reference's answer, beside zeros.
CERTAIN = 10.0
#: Fine-tuning takes about this many times as long as one pass through the student.
TUNING_PASSES = 8


@dataclass(frozen=True, kw_only=True)
class DeferringOptions(PretrainedOptions):
    methods = ("heads", "joint")
    loss = CHANGED

    reference_ms: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_positive(Real, "reference_ms")
        fixed = {"runtime": "torch", "precision": "no", "labels": None, "int8": False, "top_k": None}
        for name in [name for name, value in fixed.items() if getattr(self, name) != value]:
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

    def trace(self, rules: Sequence[Rule]) -> Findings:
        trace = _trace(self.model.output, self._every_exit[:-1], self.truth, self.model.costs)
        outcomes = {}
        for rule in rules:
            exits, losses = rule.replay(trace)
            outcomes[rule] = Outcome(exits, losses, exits, losses > 0)
        return Findings(outcomes, CHANGED, AGREEMENT, 1.0, self.groups)

    def check_reference(self, findings: Findings) -> list[str]:
        return []

    def latency(self, batch_size: int) -> Latency:
        return estimated

    @cached_property
    def truth(self) -> Tensor:
        return self.model.output.targets(self.samples.labels or ())

    @cached_property
    def _every_exit(self) -> list[Tensor]:
        logits = self.collect(Subset(self.model.exiting, range(self.model.reference)), "Trying every exit")
        return [*logits, _certain(self.truth, self.model.output)]


class DeferringTask(Task[DeferringOptions, Samples, Deferrer]):
    options_type = DeferringOptions
    fitted_type = Deferrer

    def read(self, source: object) -> Samples:
        return self._read(source, "ignored")

    def train(self, model: ModelSource, splits: Splits[Samples], processes: Processes) -> Trained:
        options = self.options
        if processes.size > 1:
            raise HaltwiseError("Several processes would each ask the reference. Run fit without accelerate launch.")
        limit = options.limit()
        # All that can be refused is, before any answer is paid for.
        set_aside(splits.data, splits.calibration, limit, options.seed, options.group)
        source = open_model(self._student(splits.data))
        if options.out and source.name is None:
            raise HaltwiseError(
                "Expected a student that can be fetched again by name, but got your own code, which is not saved. "
                "Name a pretrained model or its folder with --student."
            )
        feed = open_feed(source, splits.data, options.tokenizer, options.image_size, processes.device)
        function, answered = self.ask(model, splits)
        training, units = set_aside(answered.data, answered.calibration, limit, options.seed, options.group)
        output = SingleLabel.of(training.labels, None)
        if limit.per_class:
            truth = output.targets(units.samples.labels or ())
            check_class_sizes(units.design, output.groups(truth, False), range(output.decoder.width), limit)
        limit.warn_if_too_few(units.design.distinct)

        backbone = Backbone.attach(source, feed, training, output.decoder.width, True, options.blocks)
        runtime = Torch(processes.device)
        batches = feed.some_batches(training, options.batch_size, rows=max(64, 8 * options.batch_size))
        last = backbone.attached.exits
        profile = runtime.profile(backbone.attached, batches, options.batch_size, output.policies(last))
        used = self._within_time(training, profile)
        logits, targets = self._taught(backbone, output, used)
        milliseconds = options.reference_ms or (1000 * function.seconds if function else LOGGED_MS)
        log.info("The reference is taken to cost %.3g ms for each input. --reference-ms sets that.", milliseconds)
        profile = profile.with_opaque(milliseconds / 1000)
        costs = profile.shares(last)
        trace = _trace(output, logits, targets, costs)
        shortlist = Search(trace, profile, limit, units.design.distinct).shortlist([], trace, output)

        student = backbone.tuned or backbone.attached
        trained = DeferringModel(
            original=student,
            exiting=student,
            reference=last,
            costs=costs,
            runtime=runtime,
            backbone=backbone,
            output=output,
            precision="no",
            group=options.group,
            function=function,
        )
        held_out = Answered(model=trained, samples=units.samples, design=units.design)
        return Trained(held_out, shortlist, learned_hashes(training, options.group), limit)

    def ask(self, model: ModelSource, splits: Splits[Samples]) -> tuple[Function | None, Splits[Samples]]:
        """The reference, and the training and calibration data with its answers."""
        if self.options.unlabelled is not None:
            raise HaltwiseError("The reference is asked about every input of DATA, so add --unlabelled inputs to it.")
        function = Function(model)
        folder = work_folder(self.options.out, "answers")
        with function.journalled(folder and folder / "answers.jsonl"):
            data = _answered(function, splits.data)
            calibration = splits.calibration and _answered(function, splits.calibration)
        return function, Splits(data, calibration, None)

    def hold_out(self, fitted: Deferrer, source: object, limit: RiskLimit) -> Answered:
        model = fitted.model
        samples = self._with_answers(fitted, source)
        units = draw_units(samples, fitted.record.ledger, fitted.certificate.seed, model.group_in(samples))
        return Answered.of(model, units, fitted.record)

    def evaluate(self, fitted: Deferrer, source: object) -> tuple[Quality, Answered]:
        held_out = Answered(model=fitted.model, samples=self._with_answers(fitted, source))
        rule = fitted.rule or fitted.record.shortlist.fixed[-1].rule
        findings = held_out.trace([rule])
        exits, losses, *_ = findings.outcomes[rule]
        changed = float(losses.double().mean())
        deferred = float((exits == fitted.early_exits).double().mean())
        quality = Quality(
            metric=AGREEMENT,
            adaptive=1 - changed,
            reference=1.0,
            truncated=1.0,
            changed=changed,
            exits=exits,
            samples=len(exits),
            gap=changed,
            loss=CHANGED,
            figures={"deferred": deferred},
            note=f"{changed:.2%} of {len(exits):,} answers changed, and {deferred:.1%} were deferred",
            harm=class_harm(findings.groups, losses, fitted.certificate.tolerance),
        )
        return quality, held_out

    def _with_answers(self, fitted: Deferrer, source: object) -> Samples:
        """From the function, unless there is none or a column of answers is named."""
        function = fitted.model.function
        if function is not None and self.options.label is None:
            return _answered(function, self._read(source, "ignored"))
        samples = self._read(source, "any")
        if not any(label is not None for label in samples.labels or ()):
            raise HaltwiseError(
                f"Expected a column of the reference's answers, but these data have none. {NO_FUNCTION}"
            )
        return _without_gaps(samples)

    def _student(self, data: Samples) -> ModelSource:
        if self.options.student != "auto":
            return self.options.student
        if data.kind != "text" and not holds_pixels(data):
            raise HaltwiseError("There is no pretrained student for arrays. Name a network for them with --student.")
        name = encoder_for(None, data.items) if data.kind == "text" else IMAGE_STUDENT
        log.info("The student is %s, which is downloaded unless it is in the cache.", name)
        return name

    def _within_time(self, training: Samples, profile: LatencyProfile) -> Samples:
        per_row = profile.fixed(len(profile.stages) - 1) / profile.rows[-1]
        passes = 2 + (TUNING_PASSES if self.options.train == "joint" else 0)
        rows = max(int(60 * self.options.time_limit / passes / per_row), TUNING_ROWS)
        if rows < len(training):
            log.info("To keep to the time limit, the student learns from %d of %d samples.", rows, len(training))
        return training.take(range(min(rows, len(training))))

    def _taught(self, backbone: Backbone, output: SingleLabel, training: Samples) -> tuple[list[Tensor], Tensor]:
        """Train the student. Gives its logits at each exit, and the answers, on rows that it did not learn from."""
        options = self.options
        found = fit_heads(backbone, output, training, options.seed, feature_folder(backbone, training, options.out))
        logits = found.logits
        if options.train == "joint":
            held = len(folds(len(training))[0]) // 2
            rest = training.take(range(held, len(training)))
            last = backbone.attached.exits - 1
            backbone.tuned = fine_tune(backbone, output, found.first_fold, last, rest, found.targets[held:], options)
            logits = collect(backbone.tuned, backbone.feed, training.take(range(held)), "Tracing")
        return logits, found.targets[: len(logits[0])]

    def _read(self, source: object, need: Need) -> Samples:
        options = self.options
        return read_samples(
            source,
            labels=need,
            text=options.text,
            label=options.label,
            encoding=options.encoding,
            output=SingleLabel.name,
        )


class LoggedTask(DeferringTask):
    """The label column holds the reference's answers."""

    def read(self, source: object) -> Samples:
        if self.options.no_labels or self.options.unlabelled is not None:
            raise HaltwiseError("Logged answers are the labels, so --no-labels and --unlabelled do not apply.")
        return _without_gaps(self._read(source, "partial"))

    def ask(self, model: ModelSource, splits: Splits[Samples]) -> tuple[None, Splits[Samples]]:
        return None, splits


def _answered(function: Function, samples: Samples) -> Samples:
    log.info("Asking %s about %d inputs.", function.name, len(samples))
    answers = function.answers(samples)
    if all(answer is None for answer in answers):
        raise HaltwiseError(f"{function.name} answered none of {len(samples)} inputs. Mend it, and run again.")
    return _without_gaps(replace(samples, labels=as_labels(answers, len(answers), partial=True)))


def _without_gaps(samples: Samples) -> Samples:
    rows = np.flatnonzero([label is not None for label in samples.labels or ()])
    if len(rows) < len(samples):
        warn(f"{len(samples) - len(rows):,} inputs have no answer from the reference, and are left out.")
    return samples.take(rows)


def _certain(answers: Tensor, output: SingleLabel) -> Tensor:
    return CERTAIN * F.one_hot(answers.clamp(min=0), output.decoder.width).float()


def _trace(output: SingleLabel, logits: Sequence[Tensor], answers: Tensor, costs: Sequence[float]) -> Trace:
    """Of the student's exits and then the reference's, which loses nothing even where its answer is a new class."""
    losses = [*(output.errors(each, answers) for each in logits), torch.zeros(len(answers))]
    return Trace(torch.stack(losses, 1), [*logits, _certain(answers, output)], torch.tensor(costs))
