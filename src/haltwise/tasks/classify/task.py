"""The verbs, for classifiers."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from haltwise.core.processes import Processes
from haltwise.data.samples import Need, Samples
from haltwise.data.sources import read_samples
from haltwise.data.splits import choose_split, validation_split
from haltwise.deploy.evidence import unlearned
from haltwise.deploy.task import Task
from haltwise.inference.errors import HaltwiseError
from haltwise.models.networks import RECOGNISERS
from haltwise.models.sources import open_model
from haltwise.runtimes.base import check_runtime
from haltwise.selection.bounds import ACCURACY_DROP, Budget
from haltwise.tasks.classify.classifier import Classifier
from haltwise.tasks.classify.evaluation import evaluate_classifier
from haltwise.tasks.classify.options import Options
from haltwise.tasks.classify.predicting import predict_file
from haltwise.tasks.classify.recipe import draft_classifier
from haltwise.tasks.classify.splitting import MIN_CALIBRATION, held_out
from haltwise.tasks.classify.storage import restore
from haltwise.tasks.classify.trial import HeldOut


def fit(
    model: Any, data: Any, calibration: Any, test: Any, options: Options, processes: Processes
) -> tuple[HeldOut, Any]:
    def read(source: Any, labels: Need) -> Samples:
        return read_samples(source, labels=labels, text=options.text, label=options.label)

    is_built_in = isinstance(model, str) and model in RECOGNISERS
    if options.train == "heads" and not is_built_in and (options.epochs or options.learning_rate):
        raise HaltwiseError("--epochs and --learning-rate are for fine-tuning. Add --train joint, or leave them out.")
    # A file without labels is more often a wrong column than a wish to do without.
    need: Need = "ignored" if options.no_labels else "required" if isinstance(data, str | Path) else "optional"
    samples = read(choose_split(data, "train"), need)
    calibration = validation_split(data) if calibration is None else choose_split(calibration, "validation")
    unseen = None if calibration is None else read(calibration, "ignored" if samples.labels is None else "required")
    held_back = None if test is None else read(choose_split(test, "test"), "optional")
    source = model if is_built_in else open_model(model)
    trial = draft_classifier(source, samples, unseen, held_back, options, processes)
    if held_back is not None and options.no_labels and not trial.model.classes.recognise(held_back.labels or ()):
        held_back = replace(held_back, labels=None)
    return trial, held_back


def calibration(
    model: Classifier,
    data: Any,
    budget: Budget,
    *,
    no_labels: bool = False,
    text: Sequence[str] = (),
    label: str | None = None,
) -> HeldOut:
    ledger = model.plan.ledger
    fitted_with_labels = ledger.attempts[0]["loss"] == ACCURACY_DROP
    read = _read_held_out(data, fitted_with_labels and not no_labels, text, label)
    samples, known = held_out(read, ledger, model.certificate.seed, model.group)
    unseen = samples.take(unlearned(known, "samples", MIN_CALIBRATION))
    return HeldOut(model=model, samples=unseen, caveats=ledger.caveats_of(unseen.hashes()))


def evaluate(
    model: Classifier,
    data: Any,
    batch_sizes: Sequence[int],
    *,
    no_labels: bool = False,
    text: Sequence[str] = (),
    label: str | None = None,
) -> tuple[dict[str, Any], HeldOut]:
    if not isinstance(data, Samples):
        data = read_samples(
            choose_split(data, "test", "validation"),
            labels="ignored" if no_labels else "optional",
            text=text,
            label=label,
        )
    return evaluate_classifier(model, data, batch_sizes)


def export(
    model: Classifier,
    path: Path,
    *,
    int8: bool = False,
    calibration: Any = None,
    text: Sequence[str] = (),
    label: str | None = None,
) -> dict[str, Any]:
    check_runtime("onnx", model.precision)
    if int8 != (calibration is not None):
        raise HaltwiseError(
            "--int8 and --calibration go together: quantising changes the scores, so the file needs data to be "
            "certified on. Pass both, or neither."
        )
    if int8 and model.certificate.budget:
        raise HaltwiseError(
            "Expected a tolerance to certify the int8 file at, but this model was calibrated for a budget. Run "
            "calibrate with --tolerance first."
        )
    if model.device.type != "cpu":
        raise HaltwiseError(f"Export runs on the CPU, but the model is on {model.device}. Load it with device='cpu'.")
    from haltwise.tasks.classify.exporting import export_classifier

    labelled = model.certificate.loss == ACCURACY_DROP
    return export_classifier(model, path, _read_held_out(calibration, labelled, text, label) if int8 else None)


def _read_held_out(data: Any, labelled: bool, text: Sequence[str], label: str | None) -> Samples:
    need: Need = "required" if labelled else "ignored"
    return read_samples(choose_split(data, "validation"), labels=need, text=text, label=label)


TASK = Task("a classifier", Options, fit, calibration, restore, predict_file, evaluate, export)
