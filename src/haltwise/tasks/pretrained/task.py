"""The verbs, for a model that the user brings."""

import random
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median

import torch

from haltwise.core.processes import Processes
from haltwise.core.staged import Staged
from haltwise.data.samples import Need, Samples
from haltwise.data.sources import read_samples
from haltwise.data.splits import choose_split
from haltwise.inference.certificate import Json
from haltwise.inference.decoding import Composed
from haltwise.inference.errors import HaltwiseError, warn
from haltwise.inference.progress import log
from haltwise.inference.ragged import values_of
from haltwise.models.backbone import Backbone, open_feed, own_outputs, own_width
from haltwise.models.cascade import Cascade
from haltwise.models.feed import Feed, answer, collect
from haltwise.models.inputs import rows_in
from haltwise.models.networks import RECOGNISERS
from haltwise.models.sources import declared_output, open_model
from haltwise.models.students import network_of
from haltwise.outputs.base import Output, OwnHead, as_tensors
from haltwise.outputs.kinds import OUTPUTS, choose_output, kind_of_inputs
from haltwise.outputs.multi_label import MultiLabel
from haltwise.outputs.ranking import Ranking
from haltwise.outputs.single_label import SingleLabel
from haltwise.outputs.tokens import Tokens
from haltwise.runtimes.base import Runtime, Torch, check_runtime, choose_runtime
from haltwise.runtimes.profile import LatencyProfile
from haltwise.selection.bounds import RiskLimit
from haltwise.selection.calibration import class_harm
from haltwise.storage.formats import Saved
from haltwise.tasks.base import Quality, Splits, Task, Trained
from haltwise.tasks.fitted import ModelSource
from haltwise.tasks.pretrained.distillation import Distillation
from haltwise.tasks.pretrained.fast import FastModel
from haltwise.tasks.pretrained.frozen import feature_folder, fit_heads, folds
from haltwise.tasks.pretrained.labelling import with_labels, write_to_label
from haltwise.tasks.pretrained.model import PretrainedModel, networks
from haltwise.tasks.pretrained.rows import HeldOutRows, check_partial, partial_caveats
from haltwise.tasks.pretrained.split import (
    Units,
    check_class_sizes,
    draw_units,
    groups_of,
    learned_hashes,
    one_of_each,
    set_aside,
)
from haltwise.tasks.pretrained.student_choice import choose_students, dispensable
from haltwise.tasks.pretrained.training import PretrainedOptions, train_from_scratch
from haltwise.tasks.pretrained.tuning import Tuning, best_reference

MAY_HAVE_SEEN = (
    "The calibration data come from the data given to fit. If the model was trained on those, it is too sure of them "
    "and the certificate is too hopeful: pass unseen data with --calibration."
)
#: The model's own head is compared with the labels on about this many rows.
ROWS_TO_MATCH_ON = 256
#: `evaluate` times about this much of the reference's work.
TIMING_SECONDS = 20.0
#: The report's breakdown keeps every exit's logits, so past this many samples it is of a random part.
REPORTED = 10_000


class PretrainedTask(Task[PretrainedOptions, Samples, FastModel]):
    options_type = PretrainedOptions
    fitted_type = FastModel

    def __init__(self, options: PretrainedOptions) -> None:
        super().__init__(options)
        #: The kind of output that data are read for, once it is known.
        self.kind = options.output
        self.is_tagger = False

    def expect(self, model: ModelSource | FastModel) -> None:
        if isinstance(model, FastModel):
            self.kind = model.model.output.name
            return
        declared = declared_output(model)
        self.is_tagger = declared == Tokens.name
        # A tagger may also be the body of a classifier, which the labels will show.
        self.kind = self.kind or (None if self.is_tagger else declared)

    def read(self, source: object) -> Samples:
        # A file without labels is more often a wrong column than a wish to do without, but few have tags.
        needs_labels = isinstance(source, str | Path) and not (self.is_tagger or self.kind == Tokens.name)
        samples = self._read(
            source, "ignored" if self.options.no_labels else "required" if needs_labels else "optional"
        )
        self.kind = kind_of_inputs(self.kind, samples, self.is_tagger)
        return samples

    def read_calibration(self, source: object, training: Samples) -> Samples:
        return self._read(source, "ignored" if training.labels is None else "partial", training)

    def read_test(self, source: object, training: Samples) -> Samples:
        return self._read(source, "optional", training)

    def train(self, model: ModelSource, splits: Splits[Samples], processes: Processes) -> Trained:
        options = self.options
        is_built_in = isinstance(model, str) and model in RECOGNISERS
        if options.train == "heads" and not is_built_in and (options.epochs or options.learning_rate):
            raise HaltwiseError(
                "--epochs and --learning-rate are for fine-tuning. Add --train joint, or leave them out."
            )
        training, units = set_aside(splits.data, splits.calibration, options.limit(), options.seed, options.group)
        held_back = [units.samples, *filter(None, (splits.calibration, splits.test))]
        unlabelled = self._unlabelled(training, held_back)
        # Half of the first fold is kept from any network trained here, which would be too sure of it to rank on.
        held = len(folds(len(training))[0]) // 2
        if is_built_in:
            model = train_from_scratch(str(model), training, held, options, processes.device)
            options = replace(options, image_size=model.shape[-1], epochs=None, learning_rate=None)
        backbone, output = _attach(model, self.kind, training, options, processes.device)
        limit = replace(options.limit(), loss=output.measures(training.labels is not None)[1])
        _check_data(backbone, output, training, units, splits.test, limit)
        caveats = (MAY_HAVE_SEEN,) if output.own and splits.calibration is None and not is_built_in else ()
        for caveat in caveats:
            warn(caveat)
        samples = units.design.distinct
        log.info("%d exits; %d samples to train on, %d to calibrate.", backbone.attached.exits, len(training), samples)
        students = []
        student = str(options.student)
        if options.train == "heads" and not (is_built_in and student == "auto"):
            with dispensable(student):
                students = choose_students(backbone, output, training, student)
        if len(unlabelled) and all(network_of(each).is_frozen for each in students):
            warn("--unlabelled is for students, and this model gets none, so those inputs are not used.")

        runtime = choose_runtime(options.runtime, backbone.example, processes.device, options.precision)
        profile = partial(_profile, runtime, backbone.feed, output, training, options.batch_size, processes)
        own_profile = profile(backbone.attached)  # What the runtime refuses is refused before any training.
        distillation = Distillation(backbone, output, students, options, processes)
        with Torch(processes.device, options.precision).autocast():
            used = distillation.subsample(training)
            folder = feature_folder(backbone, used, options.out if processes.is_main else None)
            rows = distillation.tuning_rows(used)
            out_of_fold = fit_heads(
                backbone, output, used, options.seed, folder, teaches=bool(students), tuning_rows=rows
            )
        reference = backbone.attached.exits - 1 if output.own else best_reference(backbone, output, out_of_fold)
        tuning = Tuning(backbone, output, used, out_of_fold, reference, limit, samples)
        ranked = None
        distilled: list[bytes] = []
        if students:
            with dispensable(student):
                unseen = {each for part in held_back for each in part.hashes()}
                logits, seen = distillation.run(training, out_of_fold, reference, unlabelled, unseen)
                distilled = learned_hashes(seen, options.group) if len(seen) else []
                cascade = Cascade.of([*students, backbone.attached])
                ranked = tuning.with_students(students, logits, replace(profile(cascade), starts=cascade.starts))
        elif options.train != "heads":
            ranked = tuning.fine_tuned(own_profile, held if is_built_in else None, held, options)
        ranked = ranked or tuning.own_exits(own_profile, held if is_built_in else None)

        original, exiting = networks(backbone, ranked.students)
        trained = PretrainedModel(
            original=original,
            exiting=exiting,
            reference=len(ranked.shortlist.fixed) - 1,
            costs=ranked.costs,
            runtime=runtime,
            backbone=backbone,
            output=output,
            precision=options.precision,
            group=options.group,
            students_lacked=distillation.lacked,
        )
        shortlist = ranked.shortlist
        if options.int8:
            from haltwise.tasks.pretrained.quantisation import in_best_precision  # It needs the onnx extra.

            trained, shortlist = in_best_precision(trained, shortlist, used, limit, samples)
        held_out = HeldOutRows(model=trained, samples=units.samples, design=units.design, caveats=caveats)
        return Trained(held_out, shortlist, learned_hashes(training, options.group), limit, distilled)

    def check_saved(self, fitted: FastModel, saved: Saved, splits: Splits[Samples]) -> None:
        base = saved.settings["base"]
        own_code = None if base["name"] or base.get("kept") else fitted.model.backbone.source.model
        reopened = PretrainedModel.restore(saved, fitted.device, own_code, fitted.model.runtime.name, lean=False)
        few = splits.data.take(range(8))
        expected, found = (
            HeldOutRows(model=model, samples=few).logits(fitted.kept) for model in (fitted.model, reopened)
        )
        if not all(
            torch.allclose(values_of(a), values_of(b), rtol=1e-2, atol=1e-3)
            for a, b in zip(found, expected, strict=True)
        ):
            raise HaltwiseError(
                "The model answers otherwise once it is opened again. Look for a part "
                "of the model or of its tokenizer that is changed after loading, and save that change with them."
            )

    def hold_out(self, fitted: FastModel, source: object, limit: RiskLimit) -> HeldOutRows:
        model = fitted.model
        ledger = fitted.record.ledger
        samples = self._read_later(fitted, source)
        units = draw_units(samples, ledger, fitted.certificate.seed, model.group_in(samples))
        held_out = HeldOutRows.of(model, units, fitted.record)
        if limit.per_class and (covered := fitted.record.calibration.classes):
            check_class_sizes(units.design, held_out.groups, covered.present, limit)
        return held_out

    def to_label(self, fitted: FastModel, source: object, limit: RiskLimit, path: Path) -> int:
        model = fitted.model
        check_partial(model.output)
        samples = self._read_later(fitted, source, may_lack_labels=True)
        units = draw_units(samples, fitted.record.ledger, fitted.certificate.seed, model.group_in(samples))
        limit = replace(limit, loss=model.output.labelled[1])
        limit.check_enough(units.design.distinct)
        candidates = fitted.record.shortlist.sequence(limit, units.design.distinct)
        held_out = HeldOutRows(model=model, samples=units.samples, design=units.design, in_any_way=True)
        return write_to_label(path, samples, held_out, [candidate.rule for candidate in candidates])

    def test_data(self, fitted: FastModel, test: Samples) -> Samples:
        is_foreign = self.options.no_labels and not fitted.model.output.recognises(test.labels or ())
        return replace(test, labels=None) if is_foreign else test

    def evaluate(self, fitted: FastModel, source: object) -> tuple[Quality, HeldOutRows]:
        samples = self._read(source, "ignored" if self.options.no_labels else "optional")
        part = samples.take(random.Random(0).sample(range(len(samples)), min(len(samples), REPORTED)))
        return _quality(fitted, samples), HeldOutRows(model=fitted.model, samples=part, seconds=TIMING_SECONDS)

    def export(self, fitted: FastModel, path: Path, int8: bool, calibration: object) -> Json:
        check_runtime("onnx", fitted.model.precision)
        if calibration is None and fitted.rule and fitted.model.int8_for(fitted.kept):
            int8 = False  # It is quantised and certified already.
        if int8 != (calibration is not None):
            raise HaltwiseError(
                "--int8 and --calibration go together: quantising changes the scores, so the file needs data to be "
                "certified on. Pass both, or neither."
            )
        if int8 and fitted.certificate.budget:
            raise HaltwiseError(
                "Expected a tolerance to certify the int8 file at, but this model was calibrated for a budget. Run "
                "calibrate with --tolerance first."
            )
        from haltwise.tasks.pretrained.export import export_onnx  # It needs the onnx extra.

        labelled = fitted.record.calibration.loss == fitted.model.output.labelled[1]
        labels = self.options.labels
        if labels is not None and not (int8 and labelled):
            raise HaltwiseError("--labels is for --int8, and a model that was certified with labels. Leave it out.")
        if not int8:
            return export_onnx(fitted, path, None)
        source = choose_split(calibration, "validation")
        if labels is None:
            return export_onnx(fitted, path, self._read(source, "partial" if labelled else "ignored"))
        return export_onnx(
            fitted, path, with_labels(self._read(source, "any"), labels, self.options.encoding, str(self.kind))
        )

    def _unlabelled(self, training: Samples, held_back: Sequence[Samples]) -> Samples:
        """The texts of that option, shuffled, without the rows of any group that is `held_back`."""
        options = self.options
        if options.unlabelled is None:
            return Samples("text", [])
        samples = self._read(options.unlabelled, "ignored")
        expected, found = map(_kind_of_input, (training, samples))
        if training.kind != "text" or found != expected:
            raise HaltwiseError(
                f"Expected --unlabelled texts like those of the data, but they are {found} and the data {expected}."
            )
        rows = random.Random(options.seed).sample(range(len(samples)), len(samples))
        if group := options.group:
            held = {each for part in held_back if group in part.columns for each in groups_of(part, group)}
            groups = groups_of(samples, group)
            rows = [row for row in rows if groups[row] not in held]
        return samples.take(rows)

    def _read_later(self, fitted: FastModel, source: object, may_lack_labels: bool = False) -> Samples:
        """Calibration data for `calibrate`. A model that was fitted without labels goes by them only if told to."""
        options = self.options
        if options.no_labels and options.labels is not None:
            raise HaltwiseError("Expected either --labels or --no-labels, but got both. Leave one out.")
        had_labels = fitted.record.ledger.attempts[0]["loss"] == fitted.model.output.labelled[1].name
        if options.no_labels or not (had_labels or options.label is not None):
            samples = self._read(source, "ignored")
        elif may_lack_labels or options.labels is not None:
            samples = self._read(source, "any")
        else:
            samples = self._read(source, "partial")
        return (
            samples
            if options.labels is None
            else with_labels(samples, options.labels, options.encoding, str(self.kind))
        )

    def _read(self, source: object, need: Need, like: Samples | None = None) -> Samples:
        """Data that go with training data are read `like` those."""
        options = self.options
        kind = self.kind
        if kind is None and like is not None and like.labels is not None:
            kind = MultiLabel.name if any(isinstance(label, tuple) for label in like.labels) else SingleLabel.name
        return read_samples(
            source, labels=need, text=options.text, label=options.label, encoding=options.encoding, output=kind
        )


def _attach(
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


def _kind_of_input(samples: Samples) -> str:
    is_pair = samples.kind == "text" and not isinstance(samples.items[0], str)
    return "pairs of texts" if is_pair else f"{samples.kind}s"


def _profile(
    runtime: Runtime, feed: Feed, output: Output, samples: Samples, batch_size: int, processes: Processes, model: Staged
) -> LatencyProfile:
    batches = feed.some_batches(samples, batch_size, rows=max(64, 8 * batch_size))
    rows = max(batch_size, round(median(map(rows_in, batches))))  # A query is never split.
    policies = list(map(output.running, output.policies(model.exits)))
    return processes.broadcast(runtime.profile(model, batches, rows, policies))


def _check_data(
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


def _quality(fitted: FastModel, samples: Samples) -> Quality:
    output = fitted.model.output
    labels = None if samples.labels is None else output.targets(samples.labels, samples.items)
    served = fitted.answer(samples)
    adaptive = as_tensors(served.output)
    reference = as_tensors(fitted.answer(samples, full=True).output) if fitted.rule else adaptive
    truncated = reference
    if cut := fitted.truncated_runner():
        [truncated] = collect(lambda inputs: [cut(inputs).output], fitted.model.backbone.feed, samples, "Truncating")

    labelled = labels is not None
    truth = output.answers(reference) if labels is None else labels
    changed = float(output.changed(adaptive, reference).double().mean())
    note = f"{changed:.2%} of {len(samples):,} answers changed"
    figures: Json = {}
    ours = output.figures(adaptive, truth)
    for name, value in output.figures(reference, truth).items():
        figures |= {name: ours[name], f"reference_{name}": value}
        note += f"; {name} {ours[name]:.4g}" + (f", against {value:.4g}" if labelled else "")

    limit = fitted.record.limit
    groups = output.groups(truth, labelled)
    harm = (
        class_harm(groups, output.losses(adaptive, reference, labels), limit.tolerance) if groups.are_classes else None
    )
    try:
        doubts = output.check_reference(reference, samples.labels, samples.items) if samples.labels else []
    except HaltwiseError as mismatch:  # Test labels certify nothing, and the times still stand.
        doubts = [str(mismatch)]
    by_labels = labelled and limit.loss == output.labelled[1]
    gaps = output.losses(adaptive, reference, labels if by_labels else None)
    return Quality(
        metric=output.measures(labelled)[0],
        adaptive=output.quality(adaptive, truth),
        reference=output.quality(reference, truth),
        truncated=output.quality(truncated, truth),
        changed=changed,
        exits=torch.from_numpy(served.exits.values if isinstance(served, Composed) else served.exit),
        samples=len(samples),
        gap=float(gaps.clamp(max=limit.loss.cap).double().mean()),
        loss=output.measures(by_labels)[1],
        figures=figures,
        note=note,
        harm=harm,
        doubts=doubts,
    )
