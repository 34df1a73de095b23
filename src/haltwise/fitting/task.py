"""The verbs, for a model that the user brings."""

import random
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

import torch

from haltwise.core.processes import Processes
from haltwise.data.samples import Need, Samples
from haltwise.data.sources import read_samples
from haltwise.data.splits import choose_split
from haltwise.fitting.budget import Budget
from haltwise.fitting.cache import Cache
from haltwise.fitting.earlier import Earlier
from haltwise.fitting.fine_tuning import train_from_scratch
from haltwise.fitting.job import Job
from haltwise.fitting.labelling import with_labels, write_to_label
from haltwise.fitting.options import PretrainedOptions
from haltwise.fitting.pipeline import fit_plans
from haltwise.fitting.reference import attach, check_data
from haltwise.fitting.rows import HeldOutRows, check_partial, merged_caveats
from haltwise.fitting.sizing import split_within_time
from haltwise.fitting.split import (
    Units,
    check_class_sizes,
    draw_units,
    groups_of,
    set_aside,
    split_tuning,
    tuning_size,
)
from haltwise.inference.certificate import Json, decisions_in_words
from haltwise.inference.decoding import Composed
from haltwise.inference.errors import HaltwiseError, warn
from haltwise.inference.manifest import SERVED
from haltwise.inference.progress import log
from haltwise.inference.ragged import values_of
from haltwise.inference.weights import GRAPH
from haltwise.models.backbone import Backbone
from haltwise.models.declared import Declared
from haltwise.models.feed import SHUFFLED, collect
from haltwise.models.networks import RECOGNISERS
from haltwise.models.sources import Source, open_model
from haltwise.outputs.base import Output, as_tensors, shares_of
from haltwise.outputs.kinds import kind_of_inputs
from haltwise.outputs.multi_label import MultiLabel
from haltwise.outputs.ranking import Ranking
from haltwise.outputs.single_label import SingleLabel
from haltwise.outputs.tokens import Tokens
from haltwise.plans.fast import FastModel
from haltwise.plans.model import PretrainedModel
from haltwise.runtimes.base import check_runtime
from haltwise.selection.bounds import RiskLimit
from haltwise.selection.calibration import class_harm
from haltwise.storage.formats import Saved
from haltwise.tasks.base import Quality, Splits, Task, Trained
from haltwise.tasks.fitted import ModelSource

MAY_HAVE_SEEN = (
    "The calibration data come from the data given to fit. If the model was trained on those, it is too sure of them "
    "and the certificate is too hopeful: pass unseen data with --calibration."
)
#: `evaluate` times about this much of the reference's work.
TIMING_SECONDS = 20.0
#: The report's breakdown keeps every exit's logits, so past this many samples it is of a random part.
REPORTED = 10_000


class PretrainedTask(Task[PretrainedOptions, Samples, FastModel]):
    options_type = PretrainedOptions
    fitted_type = FastModel
    rows_type: ClassVar[type[HeldOutRows]] = HeldOutRows

    def __init__(self, options: PretrainedOptions) -> None:
        super().__init__(options)
        #: The kind of output that data are read for, once it is known.
        self.kind = options.output
        self.is_tagger = False
        self.declared = Declared()
        self.budget = Budget(options.time_limit)

    def expect(self, model: ModelSource | FastModel) -> None:
        if isinstance(model, FastModel):
            self.kind = model.model.output.name
            return
        with self.budget.paused():
            self.declared = Declared.by(model)
        self.is_tagger = self.declared.output == Tokens.name
        # A tagger may also be the body of a classifier, which the labels will show.
        self.kind = self.kind or (None if self.is_tagger else self.declared.output)

    def read(self, source: object) -> Samples:
        # A table's column that may be labels is more often meant as those than not, but few files have tags.
        needs_labels = isinstance(source, str | Path) and not (self.is_tagger or self.kind == Tokens.name)
        samples = self._read(
            source, "ignored" if self.options.no_labels else "expected" if needs_labels else "optional"
        )
        self.kind = kind_of_inputs(self.kind, samples, self.is_tagger)
        self.declared.check_use(samples.labels is not None, self.kind == Ranking.name)
        if samples.labels is None and not self.options.no_labels:
            log.info("The data have no labels, so the certificate is of the model's own answers.")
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
        if is_built_in and options.from_ is not None:
            raise HaltwiseError(f"{model} is trained from scratch and gets no students, so drop --from.")
        rest, units = set_aside(splits.data, splits.calibration, options.limit(), options.seed, options.group)
        earlier = Earlier()
        with self.budget.paused():
            if is_built_in:
                tuning, training = split_tuning(rest, tuning_size(len(rest), True), options.group, earlier.ledger)
                model = train_from_scratch(str(model), training, tuning, options, processes.device)
                options = self.options = replace(options, image_size=model.shape[-1], epochs=None, learning_rate=None)
            source = self.open(model, rest)
        if not is_built_in:
            earlier, rest, units = self.going_on(source, splits, rest, units, processes)
        backbone, output = self.attach(source, rest, processes.device)
        limit = replace(options.limit(), loss=output.measures(rest.labels is not None)[1])
        job = self.job(backbone, output, rest, limit, processes, is_built_in=is_built_in)
        check_data(backbone, output, rest, units, splits.test, limit)
        may_have_seen = output.own and splits.calibration is None and not (is_built_in or source.zero_shot)
        caveats = (MAY_HAVE_SEEN,) if may_have_seen else ()
        for caveat in caveats:
            warn(caveat)
        return self.run(job, splits, rest, units, earlier, caveats)

    def open(self, model: ModelSource, training: Samples) -> Source:
        """Fetch or copy the model that is to answer such `training` data."""
        return open_model(model, tags=self.kind == Tokens.name)

    def attach(self, source: Source, training: Samples, device: torch.device) -> tuple[Backbone, Output]:
        """Give the model its untrained exits, and find its kind of output."""
        return attach(source, self.kind, training, self.options, device)

    def going_on(
        self, source: Source, splits: Splits[Samples], rest: Samples, units: Units, processes: Processes
    ) -> tuple[Earlier, Samples, Units]:
        """Find what earlier fits of this model left, and split the data again so that it respects what they used."""
        options = self.options
        # Machines need not share a disk.
        earlier = processes.broadcast(Earlier.find(source, options, self.fitted_type.task))
        if not len(earlier.ledger.trained_on):
            return earlier, rest, units
        try:
            again = set_aside(
                splits.data, splits.calibration, options.limit(), options.seed, options.group, earlier.ledger
            )
            split_tuning(again[0], tuning_size(len(again[0]), True), options.group, earlier.ledger)
        except HaltwiseError:
            if options.from_ is not None:
                raise
            log.info("The earlier fit learned from too many of these rows, so this one starts afresh.")
            return earlier.forgotten(), rest, units
        return earlier, *again

    def job(
        self, backbone: Backbone, output: Output, rest: Samples, limit: RiskLimit, processes: Processes, **more: Any
    ) -> Job:
        """Open the cache, and from here on let Ctrl-C end the fit early."""
        if limit.thresholds and not output.decoder.has_probabilities:
            raise HaltwiseError(
                f"--threshold needs a probability for every label of an input, but this output is of the kind "
                f"{output.name!r}. Leave it out or, if a lone logit stands for yes or no, pass --output single-label."
            )
        output.thresholds = limit.thresholds
        lasts = self.options.out is not None and processes.is_main
        cache = self.resources.enter_context(Cache.open(backbone, lasts))
        self.resources.enter_context(self.budget.interruptible())
        typical = rest.take(range(min(len(rest), SHUFFLED)))
        return Job(
            backbone=backbone,
            output=output,
            options=self.options,
            limit=limit,
            processes=processes,
            budget=self.budget,
            cache=cache,
            typical=typical,
            **more,
        )

    def run(
        self, job: Job, splits: Splits[Samples], rest: Samples, units: Units, earlier: Earlier, caveats: tuple[str, ...]
    ) -> Trained:
        """Split the `rest` of the data, and run the pipeline up to the certificate."""
        earlier.check(job.backbone, job.options)
        held_back = [units.samples, *filter(None, (splits.calibration, splits.test))]
        unlabelled = self._unlabelled(rest, held_back)
        split = split_within_time(
            job, rest, units, unlabelled, held_back, earlier.ledger, splits.calibration is not None
        )
        fit = fit_plans(job, split, earlier, self.fitted_type.model_type)
        job.cache.release()
        ledger = fit.ledger
        if ledger.attempts and ledger.attempts[0]["loss"] != job.limit.loss.name:  # Those asked another question.
            ledger = ledger.without_attempts()
        samples, design = fit.calibration
        caveats += merged_caveats(splits.data, splits.calibration)
        held_out = self.rows_type(model=fit.model, samples=samples, design=design, caveats=caveats, traced=fit.traced)
        return Trained(held_out, fit.shortlist, ledger, job.limit)

    def check_saved(self, fitted: FastModel, saved: Saved, splits: Splits[Samples]) -> None:
        if (graph := saved.folder / SERVED / GRAPH).exists():
            from haltwise.fitting.export import check_file

            check_file(graph, fitted)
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
        if calibration is None and fitted.model.has_int8_stage(fitted.rule):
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
        from haltwise.fitting.export import export_onnx  # ONNX takes seconds to import.

        labelled = fitted.record.calibration.loss == fitted.model.output.labelled[1]
        labels = self.options.labels
        if labels is not None and not (int8 and labelled):
            raise HaltwiseError("--labels is for --int8, and a model that was certified with labels. Leave it out.")
        if not int8:
            return export_onnx(fitted, path)
        source = choose_split(calibration, "validation")
        if labels is None:
            data = self._read(source, "partial" if labelled else "ignored")
        else:
            data = with_labels(self._read(source, "any"), labels, self.options.encoding, str(self.kind))
        return export_onnx(fitted, path, data)

    def _unlabelled(self, training: Samples, held_back: Sequence[Samples]) -> Samples:
        """Read the texts of `--unlabelled`, shuffled, without the rows of any group that is `held_back`."""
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
        """Read the data for `calibrate`. A model that was fitted without labels uses them only if told to."""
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
        """Read samples from `source`. Data that go with training data are read `like` those."""
        options = self.options
        kind = self.kind
        if kind is None and like is not None and like.labels is not None:
            kind = MultiLabel.name if any(isinstance(label, tuple) for label in like.labels) else SingleLabel.name
        return read_samples(
            source, labels=need, text=options.text, label=options.label, encoding=options.encoding, output=kind
        )


def _kind_of_input(samples: Samples) -> str:
    is_pair = samples.kind == "text" and not isinstance(samples.items[0], str)
    return "pairs of texts" if is_pair else f"{samples.kind}s"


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
    if decisions := shares_of(output.changed_decisions(adaptive, reference)):
        figures["changed_decisions"] = decisions
        note += f"; {decisions_in_words(decisions)}"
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
