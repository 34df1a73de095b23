"""The verbs, for a model that the user brings."""

import random
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from haltwise.core.processes import Processes
from haltwise.core.staged import Subset
from haltwise.core.trace import Trace
from haltwise.data.samples import Need, Samples
from haltwise.data.sources import read_samples
from haltwise.data.splits import choose_split
from haltwise.inference.certificate import Json
from haltwise.inference.errors import HaltwiseError, warn
from haltwise.inference.progress import log
from haltwise.models.backbone import Backbone, open_feed, own_outputs, own_width
from haltwise.models.blocks import MIN_WORK_LEFT
from haltwise.models.feed import answer, collect
from haltwise.models.networks import RECOGNISERS
from haltwise.models.sources import Source, fingerprint, open_model
from haltwise.outputs.base import Output, OwnHead
from haltwise.outputs.kinds import choose_output
from haltwise.runtimes.base import Torch, check_runtime, choose_runtime
from haltwise.selection.bounds import RiskLimit
from haltwise.selection.calibration import class_harm
from haltwise.selection.search import Search
from haltwise.stopping.rules import Rule
from haltwise.storage import folder as folders
from haltwise.storage.formats import Saved
from haltwise.tasks.base import Quality, Splits, Task, Trained
from haltwise.tasks.fitted import ModelSource
from haltwise.tasks.pretrained.frozen import OutOfFold, fit_heads, folds
from haltwise.tasks.pretrained.model import FastModel, PretrainedModel
from haltwise.tasks.pretrained.rows import HeldOutRows
from haltwise.tasks.pretrained.split import Units, check_class_sizes, draw_units, learned_hashes, one_of_each, set_aside
from haltwise.tasks.pretrained.training import PretrainedOptions, fine_tune, imitation_rules, train_from_scratch

MAY_HAVE_SEEN = (
    "The calibration data come from the data given to fit. If the model was trained on those, it is too sure of them "
    "and the certificate is too hopeful: pass unseen data with --calibration."
)
#: The model's own head is compared with the labels on this many samples.
SAMPLES_TO_MATCH_ON = 256
#: An earlier exit replaces a new final head as the reference only if it is better by this many standard errors.
CLEARLY = 2.5
#: `evaluate` times about this much of the reference's work.
TIMING_SECONDS = 20.0
#: The report's breakdown keeps every exit's logits, so past this many samples it is of a random part.
REPORTED = 10_000


class PretrainedTask(Task[PretrainedOptions, Samples, FastModel]):
    options_type = PretrainedOptions
    fitted_type = FastModel

    def read(self, source: object) -> Samples:
        if self.options.no_labels:
            return self._read(source, "ignored")
        # A file without labels is more often a wrong column than a wish to do without.
        return self._read(source, "required" if isinstance(source, str | Path) else "optional")

    def read_calibration(self, source: object, training: Samples) -> Samples:
        return self._read(source, "ignored" if training.labels is None else "required")

    def read_test(self, source: object, training: Samples) -> Samples:
        return self._read(source, "optional")

    def train(self, model: ModelSource, splits: Splits[Samples], processes: Processes) -> Trained:
        options = self.options
        is_built_in = isinstance(model, str) and model in RECOGNISERS
        if options.train == "heads" and not is_built_in and (options.epochs or options.learning_rate):
            raise HaltwiseError(
                "--epochs and --learning-rate are for fine-tuning. Add --train joint, or leave them out."
            )
        training, units = set_aside(splits.data, splits.calibration, options.limit(), options.seed, options.group)
        # Half of the first fold is kept from any network trained here, which would be too sure of it to rank on.
        held = len(folds(len(training))[0]) // 2
        if is_built_in:
            model = train_from_scratch(str(model), training, held, options, processes.device)
            options = replace(options, image_size=model.shape[-1], epochs=None, learning_rate=None)
        backbone, output = _attach(open_model(model), training, options, processes.device)
        limit = replace(options.limit(), loss=output.measures(training.labels is not None)[1])
        _check_data(backbone, output, training, units, splits.test, limit)
        caveats = (MAY_HAVE_SEEN,) if output.own and splits.calibration is None and not is_built_in else ()
        for caveat in caveats:
            warn(caveat)
        original = backbone.attached
        log.info(
            "%d exits; %d samples to train on, %d to calibrate.", original.exits, len(training), units.design.distinct
        )

        runtime = choose_runtime(options.runtime, backbone.example, processes.device, options.precision)
        batches = backbone.feed.some_batches(training, options.batch_size, rows=max(64, 8 * options.batch_size))
        profile = runtime.profile(original, batches, options.batch_size, output.policies(original.exits))
        profile = processes.broadcast(profile)
        del batches

        with Torch(processes.device, options.precision).autocast():
            folder = _feature_folder(backbone, training, options.out if processes.is_main else None)
            out_of_fold = fit_heads(backbone, output, training, options.seed, folder)
        reference = original.exits - 1 if output.own else _best_reference(backbone, output, out_of_fold)
        original.costs = profile.shares(reference)
        tuning = _Tuning(backbone, output, training, out_of_fold, reference)
        plain = tuning.trace(out_of_fold.logits[: reference + 1], slice(held if is_built_in else None))
        trace, rules = (plain, []) if options.train == "heads" else tuning.fine_tune(held, options)
        shortlist = Search(trace, profile, limit, units.design.distinct).shortlist([rules], plain, output)

        trained = PretrainedModel(
            original=original,
            exiting=backbone.tuned or original,
            reference=reference,
            costs=original.costs,
            runtime=runtime,
            backbone=backbone,
            output=output,
            precision=options.precision,
            group=options.group,
        )
        held_out = HeldOutRows(model=trained, samples=units.samples, design=units.design, caveats=caveats)
        return Trained(held_out, shortlist, learned_hashes(training, options.group), limit)

    def check_saved(self, fitted: FastModel, saved: Saved, splits: Splits[Samples]) -> None:
        own_code = None if saved.settings["base"]["name"] else fitted.model.backbone.source.model
        reopened = PretrainedModel.restore(saved, fitted.device, own_code, "torch")
        few = splits.data.take(range(8))
        expected, found = (
            HeldOutRows(model=model, samples=few).logits(fitted.kept) for model in (fitted.model, reopened)
        )
        if not all(torch.allclose(a, b, rtol=1e-2, atol=1e-3) for a, b in zip(found, expected, strict=True)):
            raise HaltwiseError(
                "The model answers otherwise once it is opened again. Look for a part "
                "of the model or of its tokenizer that is changed after loading, and save that change with them."
            )

    def hold_out(self, fitted: FastModel, source: object, limit: RiskLimit) -> HeldOutRows:
        model = fitted.model
        ledger = fitted.record.ledger
        fitted_with_labels = ledger.attempts[0]["loss"] == model.output.labelled[1].name
        samples = self._read(source, "required" if fitted_with_labels and not self.options.no_labels else "ignored")
        units = draw_units(samples, ledger, fitted.certificate.seed, model.group_in(samples))
        held_out = HeldOutRows.of(model, units, fitted.record)
        if limit.per_class and (covered := fitted.record.calibration.classes):
            classes = model.output.groups(held_out.truth, samples.labels is not None)
            check_class_sizes(units.design, classes, covered.index[covered.index >= 0].unique().tolist(), limit)
        return held_out

    def test_data(self, fitted: FastModel, test: Samples) -> Samples:
        is_foreign = self.options.no_labels and not fitted.model.output.recognises(test.labels or ())
        return replace(test, labels=None) if is_foreign else test

    def evaluate(self, fitted: FastModel, source: object) -> tuple[Quality, HeldOutRows]:
        samples = self._read(source, "ignored" if self.options.no_labels else "optional")
        part = samples.take(random.Random(0).sample(range(len(samples)), min(len(samples), REPORTED)))
        return _quality(fitted, samples), HeldOutRows(model=fitted.model, samples=part, seconds=TIMING_SECONDS)

    def export(self, fitted: FastModel, path: Path, int8: bool, calibration: object) -> Json:
        check_runtime("onnx", fitted.model.precision)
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
        need: Need = "required" if labelled else "ignored"
        return export_onnx(fitted, path, self._read(choose_split(calibration, "validation"), need) if int8 else None)

    def _read(self, source: object, need: Need) -> Samples:
        options = self.options
        return read_samples(source, labels=need, text=options.text, label=options.label, encoding=options.encoding)


def _attach(
    source: Source, training: Samples, options: PretrainedOptions, device: torch.device
) -> tuple[Backbone, Output]:
    feed = open_feed(source, training, options.tokenizer, options.image_size, device)
    head = None
    labels = training.labels
    if own_width(source, feed, training, options.blocks) is not None:
        # Distinct inputs, or one that repeats would speak for the whole head. Their labels go first.
        rows = one_of_each(range(len(training)), training.hashes())[:SAMPLES_TO_MATCH_ON]
        head = OwnHead(own_outputs(source, feed, training.take(rows)), source.class_names)
        labels = training.take([*rows, *sorted({*range(len(training))} - {*rows})]).labels
    output = choose_output(options.output, labels, head, source.problem_type)
    return Backbone.attach(source, feed, training, output.decoder.width, not output.own, options.blocks), output


def _check_data(
    backbone: Backbone, output: Output, training: Samples, units: Units, test: Samples | None, limit: RiskLimit
) -> None:
    """Refuse now, if at all."""
    labelled = training.labels is not None
    for samples in filter(None, (units.samples, test)):
        with torch.no_grad():
            answer(backbone.attached.eager(), backbone.feed.example(samples), backbone.example)
        if labelled and samples.labels is not None:
            output.targets(samples.labels)
    if output.own and units.samples.labels is not None:
        few = units.samples.take(range(min(units.design.distinct, SAMPLES_TO_MATCH_ON)))
        output.check_reference(own_outputs(backbone.source, backbone.feed, few), few.labels or ())
    if not limit.per_class:
        limit.warn_if_too_few(units.design.distinct)
        return
    expected = output.targets(training.labels).unique().tolist() if training.labels else []
    if units.samples.labels:
        truth = output.targets(units.samples.labels)
    else:
        truth = output.answers(own_outputs(backbone.source, backbone.feed, units.samples))
    check_class_sizes(units.design, output.groups(truth, labelled), expected, limit)


@torch.no_grad()
def _feature_folder(backbone: Backbone, training: Samples, out: Path | None) -> Path | None:
    if out is None:
        return None
    # The example's features stand for the model's code and precision.
    features = [values.float().cpu().numpy().tobytes() for values, _ in backbone.attached.tapped(backbone.example)]
    return folders.work_folder(out, *training.hashes(), fingerprint(backbone.attached.model), *features)


def _best_reference(backbone: Backbone, output: Output, out_of_fold: OutOfFold) -> int:
    """The better exit at full depth, or the best one of all if that is clearly better still."""
    taps = backbone.attached.taps
    errors = torch.stack([output.errors(logits, out_of_fold.targets[: len(logits)]) for logits in out_of_fold.logits])
    means = errors.double().mean(1).tolist()
    full_depth = [t for t, tap in enumerate(taps) if tap.work >= (1 - MIN_WORK_LEFT) * taps[-1].work]
    deepest = min(reversed(full_depth), key=means.__getitem__)
    best = min(range(len(taps)), key=means.__getitem__)
    gain = errors[deepest] - errors[best]
    if gain.mean() > CLEARLY * gain.std() / len(gain) ** 0.5:
        log.info("The exit after %s beats the full depth, so it is the reference.", taps[best].path)
        return best
    return deepest


class _Tuning:
    """Traces of the first training samples, by networks that did not train on them."""

    def __init__(self, backbone: Backbone, output: Output, training: Samples, found: OutOfFold, reference: int) -> None:
        self.backbone = backbone
        self.output = output
        self.training = training
        self.found = found
        self.reference = reference

    def trace(self, logits: Sequence[Tensor], rows: slice) -> Trace:
        reference = self.found.logits[self.reference]
        targets = None if self.training.labels is None else self.found.targets[: len(reference)][rows]
        return self.output.trace(
            [each[rows] for each in logits], reference[rows], targets, self.backbone.attached.costs
        )

    def fine_tune(self, held: int, options: PretrainedOptions) -> tuple[Trace, list[Rule]]:
        """Tune a copy on all but the first `held` samples. Gives its trace on those, and any rules of Stage II."""
        backbone = self.backbone
        targets = self.found.targets
        rest = self.training.take(range(held, len(self.training)))
        heads = self.found.first_fold
        backbone.tuned = fine_tune(backbone, self.output, heads, self.reference, rest, targets[held:], options)
        with Torch(backbone.feed.device, options.precision).autocast():
            network = Subset(backbone.tuned, range(self.reference + 1))
            logits = collect(network, backbone.feed, self.training.take(range(held)), "Tracing")
        if options.train != "oracle":
            return self.trace(logits, slice(held)), []
        # Stage II learns from one half, and the rules are ranked on the other.
        half = held // 2
        first = [each[:half] for each in logits]
        rules = imitation_rules(self.output, first, targets[:half], backbone.attached.costs, options.seed)
        return self.trace(logits, slice(half, held)), rules


def _quality(fitted: FastModel, samples: Samples) -> Quality:
    output = fitted.model.output
    labels = None if samples.labels is None else output.targets(samples.labels)
    served = fitted.answer(samples)
    adaptive = torch.from_numpy(served.output)
    reference = torch.from_numpy(fitted.answer(samples, full=True).output) if fitted.rule else adaptive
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
        doubts = output.check_reference(reference, samples.labels) if samples.labels else []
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
        exits=torch.from_numpy(served.exit),
        samples=len(samples),
        gap=float(gaps.clamp(max=limit.loss.cap).double().mean()),
        loss=output.measures(by_labels)[1],
        figures=figures,
        note=note,
        harm=harm,
        doubts=doubts,
    )
