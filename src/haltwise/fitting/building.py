"""From the user's model to one with exits and students, and the rules that are worth testing on it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import median

import torch

from haltwise.core.processes import Processes
from haltwise.core.staged import Staged
from haltwise.data.samples import Samples
from haltwise.fitting.distillation import Distillation
from haltwise.fitting.fine_tuning import PretrainedOptions
from haltwise.fitting.heads import feature_folder, fit_heads, folds
from haltwise.fitting.rows import partial_caveats
from haltwise.fitting.split import (
    Units,
    check_class_sizes,
    learned_hashes,
    one_of_each,
)
from haltwise.fitting.tuning import Ranked, Tuning, best_reference
from haltwise.inference.errors import HaltwiseError, warn
from haltwise.inference.progress import log
from haltwise.inference.ragged import values_of
from haltwise.models.attached import Attached
from haltwise.models.backbone import Backbone, open_feed, own_outputs, own_width
from haltwise.models.cascade import Cascade
from haltwise.models.feed import Feed, answer
from haltwise.models.inputs import rows_in
from haltwise.models.sources import open_model
from haltwise.outputs.base import Output, OwnHead
from haltwise.outputs.kinds import OUTPUTS, choose_output
from haltwise.outputs.ranking import Ranking
from haltwise.outputs.single_label import SingleLabel
from haltwise.outputs.tokens import Tokens
from haltwise.plans.model import PretrainedModel, networks
from haltwise.runtimes.base import Runtime, choose_runtime
from haltwise.runtimes.profile import LatencyProfile
from haltwise.selection.bounds import RiskLimit
from haltwise.selection.shortlist import Shortlist
from haltwise.students.choice import choose_students, dispensable, worth_training
from haltwise.students.networks import network_of
from haltwise.tasks.fitted import ModelSource

#: The model's own head is compared with the labels on about this many rows.
ROWS_TO_MATCH_ON = 256


def attach(
    model: ModelSource, kind: str | None, training: Samples, options: PretrainedOptions, device: torch.device
) -> tuple[Backbone, Output]:
    """`kind` is that of the output, if it is known without a look at the model's answers."""
    for_texts = OUTPUTS[kind or SingleLabel.name].text_preprocessor
    if for_texts.context and options.train != "heads":
        raise HaltwiseError(
            f"--train {options.train} is not for the output {kind}, whose students learn instead. Drop it."
        )
    if options.top_k and kind != Ranking.name:
        raise HaltwiseError("--top-k is for a ranking, but these data have no query and documents. Leave it out.")
    source = open_model(model, tags=kind == Tokens.name)
    feed = open_feed(source, training, options.tokenizer, options.image_size, device, for_texts)
    head = None
    labels = training.labels
    if own_width(source, feed, training, options.blocks) is not None:
        # Distinct inputs, or one that repeats would speak for the whole head. Their labels go first.
        rows = one_of_each(range(len(training)), training.hashes())[: _few(feed, training)]
        head = OwnHead(
            values_of(own_outputs(source, feed, training.take(rows))), source.class_names, source.has_sigmoid
        )
        labels = training.take([*rows, *sorted({*range(len(training))} - {*rows})]).labels
    output = choose_output(kind, labels, head, source.problem_type)
    if isinstance(output, Ranking) and options.top_k:
        output = output.at(options.top_k)
    if getattr(feed.preprocessor, "scored", False):
        log.info("The data have the retriever's scores, so every call to the fitted model will need them too.")
    output.use(feed.preprocessor)
    return Backbone.attach(source, feed, training, output.decoder.width, not output.own, options.blocks), output


def _few(feed: Feed, samples: Samples) -> int:
    return max(round(ROWS_TO_MATCH_ON / feed.rows_per_sample(samples)), 20)


def check_data(
    backbone: Backbone, output: Output, training: Samples, units: Units, test: Samples | None, limit: RiskLimit
) -> None:
    """Refuse now, if at all."""
    labelled = training.labels is not None
    for samples in filter(None, (units.samples, test)):
        with torch.no_grad():
            answer(backbone.attached.eager(), backbone.feed.example(samples), backbone.example)
        if labelled and samples.labels is not None:
            own = samples.take(row for row, label in enumerate(samples.labels) if label is not None)
            output.targets(own.labels or (), own.items)
        backbone.feed.preprocessor_for(samples).prepared(samples.items)
    partial_caveats(units.samples, output)
    if output.own and units.samples.is_labelled:
        few = units.samples.take(range(min(units.design.distinct, _few(backbone.feed, training))))
        output.check_reference(own_outputs(backbone.source, backbone.feed, few), few.labels or (), few.items)
    if not limit.per_class:
        limit.warn_if_too_few(units.design.distinct)
        return
    expected = output.groups(output.targets(training.labels, training.items), True).present if training.labels else []
    if units.samples.labels and units.samples.is_labelled:
        truth = output.targets(units.samples.labels, units.samples.items)
    elif output.own:
        truth = output.answers(own_outputs(backbone.source, backbone.feed, units.samples))
    else:
        raise HaltwiseError("--per-class with a new head needs a label on every calibration row. Fill them in.")
    check_class_sizes(units.design, output.groups(truth, labelled), expected, limit)


def held_rows(training: Samples) -> int:
    """Half of the first fold is kept from any network trained here, which would be too sure of it to rank on."""
    return len(folds(len(training))[0]) // 2


@dataclass
class Building:
    """Rules are for a test of `limit` on so many `samples`. A model that `is_built_in` has just been trained."""

    backbone: Backbone
    output: Output
    options: PretrainedOptions
    processes: Processes
    limit: RiskLimit
    samples: int
    is_built_in: bool

    def run(
        self, training: Samples, unlabelled: Samples, held_back: Sequence[Samples]
    ) -> tuple[PretrainedModel, Shortlist, list[bytes]]:
        """Also gives the hashes of the `unlabelled` inputs that were learned from. Nothing `held_back` is."""
        backbone = self.backbone
        options = self.options
        students = self._students(training)
        own_profile = self._profile(backbone.attached, training)  # What the runtime refuses is refused at once.
        distillation = Distillation(backbone, self.output, students, options, self.processes)
        unseen = {each for part in held_back for each in part.hashes()} if students else set()
        rows, further = distillation.with_fresh_tuning(training, unlabelled, unseen)
        tuning = self._with_heads(rows, distillation)
        if options.student == "auto":
            students = worth_training(students, backbone, tuning.reference)
            distillation.students = students
        if len(unlabelled) and all(network_of(each).is_frozen for each in students):
            warn("--unlabelled is for students, and this model gets none, so those inputs are not used.")

        ranked = None
        learned = {*rows.take(range(len(rows) - len(training))).hashes()}
        held = held_rows(training)
        if students:
            with dispensable(str(options.student)):
                logits, seen = distillation.run(rows, tuning.found, tuning.reference, further, unseen)
                learned |= {*seen.hashes()}
                cascade = Cascade.of([*students, backbone.attached])
                profile = replace(self._profile(cascade, training), starts=cascade.starts)
                ranked = tuning.with_students(students, logits, profile)
        elif options.train != "heads":
            ranked = tuning.fine_tuned(own_profile, held if self.is_built_in else None, held, options)
        ranked = ranked or tuning.own_exits(own_profile, held if self.is_built_in else None)

        model = self._model(ranked, distillation.lacked)
        shortlist = ranked.shortlist
        if options.int8:
            from haltwise.fitting.quantisation import in_best_precision  # It needs the onnx extra.

            model, shortlist = in_best_precision(model, shortlist, tuning.training, self.limit, self.samples)
        distilled = unlabelled.take(row for row, each in enumerate(unlabelled.hashes()) if each in learned)
        return model, shortlist, learned_hashes(distilled, options.group) if len(distilled) else []

    def _students(self, training: Samples) -> list[Attached]:
        name = str(self.options.student)
        if self.options.train == "heads" and not (self.is_built_in and name == "auto"):
            with dispensable(name):
                return choose_students(self.backbone, self.output, training, name)
        return []

    def _with_heads(self, training: Samples, distillation: Distillation) -> Tuning:
        backbone = self.backbone
        output = self.output
        options = self.options
        with distillation.autocast():
            used = distillation.subsample(training)
            folder = feature_folder(backbone, used, options.out if self.processes.is_main else None)
            rows = distillation.tuning_rows(used)
            teaches = bool(distillation.students)
            found = fit_heads(backbone, output, used, options.seed, folder, teaches=teaches, tuning_rows=rows)
        reference = backbone.attached.exits - 1
        if not output.own:
            last = found.logits[-1]
            output.tune(last, found.targets[: len(last)])
            reference = best_reference(backbone, output, found)
        return Tuning(backbone, output, used, found, reference, self.limit, self.samples)

    def _profile(self, model: Staged, samples: Samples) -> LatencyProfile:
        size = self.options.batch_size
        batches = self.backbone.feed.some_batches(samples, size, rows=max(64, 8 * size))
        rows = max(size, round(median(map(rows_in, batches))))  # A query is never split.
        policies = list(map(self.output.running, self.output.policies(model.exits)))
        return self.processes.broadcast(self._runtime.profile(model, batches, rows, policies))

    def _model(self, ranked: Ranked, students_lacked: str | None) -> PretrainedModel:
        original, exiting = networks(self.backbone, ranked.students)
        return PretrainedModel(
            original=original,
            exiting=exiting,
            reference=len(ranked.shortlist.fixed) - 1,
            costs=ranked.costs,
            runtime=self._runtime,
            backbone=self.backbone,
            output=self.output,
            precision=self.options.precision,
            group=self.options.group,
            students_lacked=students_lacked,
        )

    @cached_property
    def _runtime(self) -> Runtime:
        return choose_runtime(
            self.options.runtime, self.backbone.example, self.processes.device, self.options.precision
        )
