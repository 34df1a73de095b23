"""The verbs. Each hands what differs between models to their task."""

import shutil
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np

from haltwise.core.processes import Processes
from haltwise.core.seeding import generators_restored, seeded
from haltwise.inference.certificate import Json
from haltwise.inference.errors import HaltwiseError
from haltwise.inference.manifest import damaged, locate_model
from haltwise.inference.progress import Steps, log
from haltwise.models.sources import check_keepable
from haltwise.selection.bounds import RiskLimit
from haltwise.selection.decision import Latency, bound_loss, recorded, select
from haltwise.storage import folder as folders
from haltwise.storage.records import Record
from haltwise.tasks.evaluation import evaluation, harm_on_test_data, warn_of_decision, write_report
from haltwise.tasks.fitted import Fitted, ModelSource
from haltwise.tasks.registry import AnyTask, fitted_type, shipped_as, task_of, task_to_fit

#: The options that say how to read held-out data.
DATA_OPTIONS = ("no_labels", "text", "label", "labels", "encoding", "snr", "sigma", "ways", "shots", "vary")


def fit(
    model: ModelSource,
    data: object,
    *,
    out: str | Path | None = None,
    calibration: object = None,
    test: object = None,
    tolerance: float | None = None,
    confidence: float = 0.9,
    per_class: bool = False,
    threshold: float | Sequence[float] = (),
    no_labels: bool = False,
    output: str | None = None,
    top_k: int | None = None,
    candidate_labels: str | Sequence[str] | None = None,
    hypothesis_template: str | None = None,
    multi_label: bool | None = None,
    student: str | Path | None = None,
    unlabelled: object = None,
    time_limit: float | None = None,
    from_: str | Path | None = None,
    batch_size: int | None = None,
    seed: int = 0,
    device: str = "auto",
    runtime: str | None = None,
    precision: str | None = None,
    int8: bool | None = None,
    self_contained: bool = False,
    reference_ms: float | None = None,
    blocks: Sequence[str] | None = None,
    text: Sequence[str | int] = (),
    label: str | int | Sequence[str | int] | None = None,
    encoding: str | None = None,
    group: str | None = None,
    tokenizer: object = None,
    image_size: int | None = None,
    train: str | None = None,
    epochs: float | None = None,
    learning_rate: float | None = None,
    **options: Any,
) -> Fitted:
    """Find the fastest plan for `model` on data like `data` that loses at most `tolerance`, with that `confidence`.

    A plan is a runtime, a precision for each stage, early exits and students. Ctrl-C certifies the best one so far.

    Args:
        model: A module, which is copied and left as it is; a Hugging Face name or folder; `timm:NAME`;
            `torchvision:NAME`; `module:factory`; transformers' zero-shot pipeline; "mnist-cnn", "nin", "alexnet8",
            "alexnet11" or "vgg16", to train from scratch; the sparse solver "vamp" or "lista"; "denoiser" or "dncnn";
            or the few-shot learner "fewshot" or "maml". Or a reference that a student defers to: a function from a list
            of inputs to a list of classes, "call:module:function", or "logged" if the labels of `data` are its answers.
        data: A path, a Dataset, a DataLoader, `(inputs, labels)`, or inputs alone. For a sparse solver, a file or
            a mapping with the matrix `A`, signals `x` and perhaps their measurements `b`. For a denoiser, clean images
            or `(noisy, clean)`. For a few-shot learner, a folder for each class or `(images, labels)`.
        out: A folder to save into, with a report.html. If it holds a fit of this model, this one goes on from there.
        calibration: Data that the model has never seen, to certify on. By default, part of `data` is set aside.
        test: Data to `evaluate` on at the end, which choose nothing. The result is the model's `evaluation`.
        tolerance: The net drop in accuracy or, without labels, the share of answers that may change (0.01). For a
            score, the rise in its error as a share of its range. For labels and entities, the drop in F1, and for a
            ranking in nDCG. For a solver or a denoiser, the loss in dB (0.1).
        per_class: Certify the tolerance within every class, not only on average.
        threshold: One probability or several, such as 0.95. The decision whether a label's probability is above each is
            certified too: it changes for at most the share `tolerance` of the inputs.
        no_labels: Learn from the model's own answers, even if the data have labels.
        output: "single-label", "multi-label", "score", "ranking" or "tokens". By default it is read from the model
            and the data.
        top_k: How many of a ranking's first documents the certificate covers (10).
        candidate_labels, hypothesis_template, multi_label: For an NLI model, as transformers' zero-shot pipeline takes
            them. Its scores are then the reference.
        student: "auto", the default, puts cheaper models before a large one for texts or images, and keeps those that
            pay. "none" gives it exits alone. A name or folder is a pretrained text encoder for a student to start from.
        unlabelled: More texts for students to learn from. The model itself labels them.
        time_limit: The minutes that the whole fit may take (10), apart from downloads, a function's own time, training
            that `epochs` sets, and the evaluation on `test`. The cheap students are trained even if the time is up.
        from_: A saved fit whose students to start from, as after retraining the model or for new traffic.
        batch_size, device, runtime, precision: How the model will be served. Exits are chosen by their cost there.
            `runtime` is "auto" (the default), "torch" or "onnx"; `precision` is "no" (the default), or "bf16" or
            "fp16" for autocast in torch.
        int8: False keeps every stage in float32. By default int8 is tried wherever ONNX Runtime serves.
        self_contained: Put the base model's weights into `out` too, so that it opens with no network.
        reference_ms: What a function or a logged answer takes for one input. By default it is measured, or else 1000.
        blocks: The submodules to exit after, if not the ones that haltwise finds.
        text, label: A table's columns, by name or by number from 1, if they cannot be guessed. Several `label`
            columns each hold 0 or 1 for one label.
        encoding: That of text files, if it is none of UTF-8, UTF-16, UTF-32 and Windows-1252.
        group: A column, such as a customer's id, whose rows belong together and count as one calibration sample.
        tokenizer: A Hugging Face tokenizer or its name, for a model that comes without one.
        image_size: The side, in pixels, at which the model and its reference see images.
        train: "heads", the default, leaves the backbone frozen. "joint" fine-tunes a copy with deep supervision, and
            "oracle" by the stages of Learning to Stop, for `epochs` (2) at `learning_rate` (0.0001). The reference
            stays the model that was given. For a network trained from scratch, `epochs` and `learning_rate` are those
            of that training. The other tasks take "joint", their default, or "oracle", and "maml" also "sampled".
        options: Those of the papers' tasks: a solver's `snr` and `steps`; a denoiser's `sigma` and `tile`; and a
            few-shot learner's `ways`, `shots`, `vary`, `steps`, `backbone` and `first_order`.
    """
    given = {name: value for name, value in locals().items() if name not in ("model", "data", "calibration", "test")}
    given |= given.pop("options")
    processes = Processes.join(_device(device, "onnx" if int8 else runtime))
    del given["self_contained"]
    folder = _destination(out)
    if self_contained:
        check_keepable(model)
    task = task_to_fit(model, given).with_options(given | {"out": folder})
    folder = folder if processes.is_main else None
    progress = Steps(3 + (folder is not None) + 2 * (test is not None))

    with folders.reserved(folder) if folder else nullcontext(), task.resources:
        with seeded(seed, processes.device):
            progress.begin("reading the data")
            task.expect(model)
            splits = task.read_splits(data, calibration, test)
            progress.begin("training, and ranking stop rules on tuning data")
            held_out, shortlist, ledger, limit = task.train(model, splits, processes)
            progress.begin("certifying on calibration data")
            record, findings = held_out.certify(shortlist, limit, ledger, seed)
        fitted: Fitted = task.fitted_type(held_out.model, record)
        warn_of_decision(fitted)
        if self_contained:
            fitted.model.keep_base()
        if folder:
            progress.begin("saving, and checking the saved model")
            fitted.write(folder, lambda saved: task.check_saved(fitted, saved, splits))
            shutil.rmtree(folder / folders.WORK, ignore_errors=True)
            if splits.test is None:
                write_report(folder / folders.REPORT, fitted, held_out, findings)
    if splits.test is not None and processes.is_main:
        _test(task, fitted, task.test_data(fitted, splits.test), folder, progress)
    return fitted


def load(
    folder: str | Path, model: ModelSource | None = None, *, device: str = "auto", runtime: str | None = None
) -> Fitted:
    """Open a saved model's folder. This is `haltwise.load` for anything but an exported file."""
    if Path(folder).is_file():
        raise HaltwiseError(
            f"Expected a saved model's folder, but {folder} is a file. Exported files only predict and serve."
        )
    saved = folders.read(shipped_as(folder) or locate_model(folder))
    try:
        kind = fitted_type(saved.settings["task"])
        kind.refuse_foreign({"model": model, "runtime": runtime}, kind.options)
        if runtime in (None, "auto"):
            # A plan that fit chose for the CPU is certified in float32 too, which is how an accelerator runs it.
            moves = saved.settings.get("auto") and Processes.join(device).device.type != "cpu"
            runtime = "torch" if moves else saved.settings["runtime"]
        processes = Processes.join(_device(device, runtime))
        with generators_restored(processes.device):
            restored = kind.model_type.restore(saved, processes.device, model, runtime)
            return kind(restored, Record.restore(saved))
    except (KeyError, TypeError) as error:
        raise damaged(Path(folder), error) from error


def evaluate(
    model: Fitted,
    /,
    data: object,
    *,
    batch_size: int | Sequence[int] = (),
    report: str | Path | None = None,
    no_labels: bool = False,
    text: Sequence[str | int] = (),
    label: str | int | Sequence[str | int] | None = None,
    encoding: str | None = None,
    snr: float | Sequence[float] | None = None,
    sigma: float | Sequence[float] | None = None,
    ways: int | None = None,
    shots: int | Sequence[int] | None = None,
    vary: str | None = None,
) -> Json:
    """Measure quality and wall-clock time against the reference and the best truncation.

    The result is what `haltwise evaluate --json` prints.

    `batch_size` is one size or several, by default the one fitted for. Without labels, a classifier's quality is
    agreement with the reference. Signals without measurements get noise at `snr`, clean photos at `sigma`, and few-shot
    tasks have `ways`, `shots` and `vary`: by default, as fitted for. `report` is an HTML file to write.
    """
    task = _task_for_data(model, locals())
    sizes = np.ravel(batch_size).tolist() or [model.record.shortlist.batch_size]
    if not all(isinstance(size, int) and size > 0 for size in sizes):
        raise HaltwiseError(f"Expected positive whole batch sizes, but got {sizes}.")
    if report:
        folders.check_report(Path(report))
    progress = Steps(2)
    progress.begin("scoring the model and its reference")
    quality, held_out = task.evaluate(model, task.choose_split(data, "test", "validation"))
    progress.begin("timing them")
    figures = evaluation(model, quality, held_out, sizes)
    if not report:
        return figures
    if Processes.join(model.device).is_main:
        write_report(Path(report), model, held_out, None, figures)
    return figures | {"report": str(report)}


def calibrate(
    model: Fitted,
    /,
    data: object = None,
    *,
    tolerance: float | None = None,
    budget: float | None = None,
    confidence: float | None = None,
    out: str | Path | None = None,
    to_label: str | Path | None = None,
    labels: object = None,
    no_labels: bool = False,
    text: Sequence[str | int] = (),
    label: str | int | Sequence[str | int] | None = None,
    encoding: str | None = None,
    snr: float | Sequence[float] | None = None,
    sigma: float | Sequence[float] | None = None,
    ways: int | None = None,
    shots: int | Sequence[int] | None = None,
    vary: str | None = None,
) -> Fitted:
    """Certify `model` again without training. `model` keeps its own rule, and the result shares its weights.

    Args:
        data: New calibration data, of which those that `fit` learned from are left out. By default, the outcomes that
            the model keeps of its last ones. The other options say how to read them, as in `fit`.
        tolerance, confidence: By default, what the present certificate was asked for.
        budget: In place of a tolerance, the share of the reference's time that may be spent. The certificate's
            `tolerance` is then an upper confidence bound on the quality lost.
        out: A folder to save into, with a report.
        to_label: A table to write, of the rows of `data` whose labels would decide the certificate. Nothing is tested
            or saved then, and the result is `model` itself.
        labels: That table with its labels filled in, or a label or None for each row of `data`.
    """
    task = _task_for_data(model, locals(), has_data=data is not None)
    _check_aim(tolerance, budget, confidence, has_data=data is not None)
    record = model.record
    if budget is None and tolerance is None:
        budget = model.certificate.budget
    limit = record.limit
    if tolerance is not None:
        limit = replace(limit, tolerance=tolerance)
    if confidence is not None:
        limit = replace(limit, confidence=confidence)
    if to_label is not None:
        _ask_for_labels(task, model, data, limit, Path(to_label), is_alone=budget is None and out is None)
        return model
    folder = _destination(out)
    processes = Processes.join(model.device)

    held_out = None
    findings = None
    with seeded(model.certificate.seed, processes.device):
        if data is None:
            record = _decide_again(record, recorded(record.decision), limit, budget)
            speedups = {**model.record.decision.speedups, **record.decision.speedups}
            record = replace(record, decision=replace(record.decision, speedups=speedups))
        else:
            progress = Steps(2)
            progress.begin("trying the stop rules on the new data")
            held_out = task.hold_out(model, task.choose_split(data, "validation"), limit)
            findings = held_out.trace(record.shortlist.rules)
            record = replace(record, calibration=held_out.calibration(findings, model.certificate.seed))
            limit = replace(limit, loss=findings.loss)
            if budget is None:
                limit.check_enough(record.calibration.design.distinct)
            progress.begin("certifying and timing them")
            record = _decide_again(record, held_out.latency(record.shortlist.batch_size), limit, budget)
    fitted = type(model)(held_out.model if held_out else model.model, record)
    warn_of_decision(fitted)
    if folder and processes.is_main:
        fitted.save(folder)
        write_report(folder / folders.REPORT, fitted, held_out, findings)
    return fitted


def export(
    model: Fitted,
    /,
    onnx: str | Path,
    *,
    int8: bool = False,
    calibration: object = None,
    labels: object = None,
    text: Sequence[str | int] = (),
    label: str | int | Sequence[str | int] | None = None,
    encoding: str | None = None,
) -> Json:
    """Write the certified plan as the one ONNX file `onnx`, with its preprocessing in a folder beside it.

    With `int8` and `calibration` data, it first does as `calibrate` does on those, with int8 among the plans.
    `labels` are for those data, as there.
    """
    return _task_for_data(model, locals()).export(model, Path(onnx), int8, calibration)


def _test(task: AnyTask, fitted: Fitted, data: object, folder: Path | None, progress: Steps) -> None:
    """Evaluate `fitted` on test data. A class that it harms on these data stays on its record as a doubt."""
    progress.begin("scoring on test data")
    quality, held_out = task.evaluate(fitted, data)
    if quality.harm:
        fitted.record = fitted.record.doubting(harm_on_test_data(fitted, quality.harm))
        if folder:
            fitted.save(folder)
    progress.begin("timing on test data")
    fitted.evaluation = evaluation(fitted, quality, held_out, [fitted.record.shortlist.batch_size])
    if folder:
        write_report(folder / folders.REPORT, fitted, held_out, None, fitted.evaluation)
        fitted.evaluation["report"] = str(folder / folders.REPORT)


def _ask_for_labels(task: AnyTask, model: Fitted, data: object, limit: RiskLimit, path: Path, is_alone: bool) -> None:
    if data is None or not is_alone:
        raise HaltwiseError("--to-label takes DATA and a tolerance, and saves no model. Leave out --budget and --out.")
    if path.exists():  # It may hold hours of somebody's labelling.
        raise HaltwiseError(f"{path} exists, and --to-label does not replace it. Name another file, or remove it.")
    if Processes.join(model.device).is_main:
        rows = task.to_label(model, task.choose_split(data, "validation"), limit, path)
        log.info("Wrote the %d rows whose labels would decide into %s. Fill in its column 'label'.", rows, path)


def _decide_again(record: Record, latency: Latency, limit: RiskLimit, budget: float | None) -> Record:
    shortlist = record.shortlist
    if budget is None:
        candidates = shortlist.sequence(limit, record.calibration.design.distinct)
        return replace(record, decision=select(candidates, record.calibration, latency, limit, record.ledger))
    # Tuning data alone choose the rule, so the calibration data are left to bound its loss.
    decision = bound_loss(shortlist.safest_within(budget), budget, record.calibration, latency, limit, record.ledger)
    return replace(record, decision=decision)


def _task_for_data(model: Fitted, arguments: Json, has_data: bool = True) -> AnyTask:
    """Return the model's task, set up with those of a command's `arguments` that say how to read data."""
    given = {name: arguments.get(name) for name in DATA_OPTIONS}
    task = task_of(model).with_options(given)
    model.complete()
    task.expect(model)
    for name in model.refuse_foreign(given, DATA_OPTIONS):
        if not has_data:
            raise HaltwiseError(f"--{name.replace('_', '-')} is for new data, but got none. Pass them too.")
    return task


def _destination(out: str | Path | None) -> Path | None:
    if out is None:
        return None
    folders.check_writable(Path(out))
    folders.check_report(Path(out, folders.REPORT))
    return Path(out)


def _device(device: str, runtime: str | None) -> str:
    if runtime == "onnx" and str(device) not in ("auto", "cpu"):
        raise HaltwiseError(
            f"haltwise runs ONNX Runtime on the CPU, but the device is {device}. Drop --runtime and --int8."
        )
    return "cpu" if runtime == "onnx" else device


def _check_aim(tolerance: float | None, budget: float | None, confidence: float | None, has_data: bool) -> None:
    aims = {"tolerance": tolerance, "budget": budget, "confidence": confidence}
    for name, value in aims.items():
        if not (value is None or isinstance(value, Real)):
            raise HaltwiseError(f"Expected a number for {name}, but got {value!r}.")
    if tolerance is not None and budget is not None:
        raise HaltwiseError("Expected either --tolerance or --budget, but got both. Leave one out.")
    if not has_data and all(value is None for value in aims.values()):
        raise HaltwiseError("Expected --tolerance, --budget or new data to certify for, but got none.")
    if budget is not None and not 0 < budget < 1:
        raise HaltwiseError(f"Expected a budget above 0 and below 1, such as 0.5 for half the time, but got {budget}.")
