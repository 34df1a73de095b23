"""The verbs, which hand each model to its task."""

import os
import shutil
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from haltwise.core.processes import Processes
from haltwise.core.seeding import generators_restored, seeded
from haltwise.deploy import choosing, wording
from haltwise.deploy import folder as folders
from haltwise.deploy.fitted import Fitted
from haltwise.inference.errors import HaltwiseError, warn
from haltwise.pipeline.tasks import DATA_OPTIONS, accepted, shipped_as, task_named, task_of, task_to_fit
from haltwise.report.page import check_report, write_report
from haltwise.selection.bounds import Budget


def fit(
    model: nn.Module | str | Path,
    data: Any,
    *,
    out: str | Path | None = None,
    calibration: Any = None,
    test: Any = None,
    tolerance: float | None = None,
    confidence: float = 0.9,
    no_labels: bool = False,
    batch_size: int | None = None,
    seed: int = 0,
    device: str = "auto",
    runtime: str | None = None,
    precision: str | None = None,
    blocks: Sequence[str] | None = None,
    text: Sequence[str] = (),
    label: str | None = None,
    group: str | None = None,
    tokenizer: Any = None,
    image_size: int | None = None,
    train: str | None = None,
    epochs: float | None = None,
    learning_rate: float | None = None,
    snr: float | Sequence[float] | None = None,
    steps: int | None = None,
    sigma: float | Sequence[float] | None = None,
    tile: int | None = None,
    ways: int | None = None,
    shots: int | Sequence[int] | None = None,
    vary: str | None = None,
    backbone: str | Path | None = None,
    first_order: bool = False,
) -> Fitted:
    """Make `model` faster on data like `data`, losing at most `tolerance` with probability `confidence`.

    Args:
        model: A module, which is copied and left as it is; a Hugging Face name or folder; `timm:NAME`;
            `torchvision:NAME`; `module:factory`; "mnist-cnn", "nin", "alexnet8", "alexnet11" or "vgg16", to train from
            scratch; the sparse solver "vamp" or "lista"; "denoiser" or "dncnn"; or the few-shot
            learner "fewshot" or "maml".
        data: A path, a Dataset, a DataLoader, `(inputs, labels)`, or inputs alone. For a sparse solver, a file or
            a mapping with the matrix `A`, signals `x` and perhaps their measurements `b`. For a denoiser, clean images
            or `(noisy, clean)`. For a few-shot learner, a folder for each class or `(images, labels)`.
        out: A folder to save into, with a report.html.
        calibration: Data that the model has never seen, to certify on. By default, part of `data` is set aside.
        test: Data to `evaluate` on at the end, which choose nothing. The result is the model's `evaluation`.
        tolerance: The net drop in accuracy or, without labels, the share of answers that may change (0.01). For a
            sparse solver or a denoiser, the mean loss in dB (0.1).
        no_labels: Learn from the model's own answers, even if the data have labels.
        batch_size, device, runtime, precision: How the model will be served. Exits are chosen by their cost there.
            `runtime` is "torch" (the default) or "onnx"; `precision` is "no" (the default), or
            "bf16" or "fp16" for autocast.
        blocks: The submodules to exit after, if not the ones that haltwise finds.
        text, label: A table's columns, if they cannot be guessed.
        group: A column, such as a customer's id, whose rows belong together and count as one calibration sample.
        tokenizer: A Hugging Face tokenizer or its name, for a model that comes without one.
        image_size: The side, in pixels, at which the model and its reference see images.
        train: "heads", the default, leaves the backbone frozen. "joint" fine-tunes a copy with deep supervision, and
            "oracle" by the stages of Learning to Stop, for `epochs` (2) at `learning_rate` (0.0001). The reference
            stays the model that was given. For a network trained from scratch, `epochs` and `learning_rate` are those
            of that training. The other tasks take "joint", their default, or "oracle", and "maml" also "sampled".
        snr: For a sparse solver without measurements: the signal-to-noise ratios to simulate, in dB.
        steps: The most steps that a sparse solver (20) or a few-shot learner (10) may take.
        sigma: For a denoiser without noisy images: the noise to simulate, in units of 1/255 (0 to 75).
        tile: The greatest side of a denoiser's tiles, each of which stops by itself (256).
        ways, shots, vary: A few-shot task has `ways` classes (5) with `shots` examples each: a number or a range
            (1, 5), within which they `vary` by "class" (the default) or by "task".
        backbone: For "fewshot", a pretrained Hugging Face image model. By default one is trained.
        first_order: For "maml", leave out second derivatives.
    """
    given = {name: value for name, value in locals().items() if name not in ("model", "data", "calibration", "test")}
    task, processes = task_to_fit(model), Processes.join(_device(given.pop("device"), runtime))
    options = task.options(**accepted(task, task.options, given | {"out": None if out is None else Path(out)}))
    if options.out:
        folders.check_writable(options.out)
        check_report(options.out / folders.REPORT)
    with folders.reserved(options.out) if options.out and processes.is_main else nullcontext():
        with seeded(seed, processes.device):
            trial, held_back = task.fit(model, data, calibration, test, options, processes)
            draft, findings = choosing.gather(trial)
            fitted = choosing.certify(draft, Budget.of(trial.loss, options.tolerance, confidence), trial)
        choosing.warn_of_concerns(fitted, trial, findings)
        if options.out and processes.is_main:
            fitted.save(options.out)
            shutil.rmtree(options.out / folders.WORK, ignore_errors=True)
            if held_back is None:
                write_report(options.out / folders.REPORT, fitted, trial, findings)
    if held_back is not None and processes.is_main:
        fitted.evaluation = evaluate(fitted, held_back, report=options.out and options.out / folders.REPORT)
    return fitted


def load(
    folder: str | Path, model: nn.Module | str | Path | None = None, *, device: str = "auto", runtime: str | None = None
) -> Fitted:
    """Open a saved model, or the "denoiser" that comes with haltwise.

    One from your own code needs that `model` again. `runtime` defaults to the one fitted for.
    """
    saved = folders.read(shipped_as(folder) or Path(folder))
    try:
        task = task_named(saved.settings["task"])
        processes = Processes.join(_device(device, runtime or saved.settings["runtime"]))
        with generators_restored(processes.device):
            return task.restore(
                saved, processes.device, **accepted(task, task.restore, {"model": model, "runtime": runtime})
            )
    except (KeyError, TypeError) as error:
        raise HaltwiseError(f"{folder}/{folders.MANIFEST} is damaged ({error!r}). Restore it, or fit again.") from error


def predict_file(model: Fitted, source: Path, out: Path | None, inline: bool, **options: Any) -> dict[str, Any]:
    """Answer the file `source` into `out`, and return a summary. With `inline` and no `out`, that holds the answers."""
    task = task_of(model)
    return task.predict_file(model, source, out, inline, **accepted(task, task.predict_file, options))


def evaluate(
    model: Fitted,
    /,
    data: Any,
    *,
    batch_size: int | Sequence[int] = (),
    report: str | Path | None = None,
    no_labels: bool = False,
    text: Sequence[str] = (),
    label: str | None = None,
    snr: float | Sequence[float] | None = None,
    sigma: float | Sequence[float] | None = None,
    ways: int | None = None,
    shots: int | Sequence[int] | None = None,
    vary: str | None = None,
) -> dict[str, Any]:
    """Quality and wall-clock time against the reference and the best truncation, as `haltwise evaluate --json` prints.

    `batch_size` is one size or several, by default the one fitted for. Without labels, a classifier's quality is
    agreement with the reference. Signals without measurements get noise at `snr`, clean photos at `sigma`, and few-shot
    tasks have `ways`, `shots` and `vary`: by default, as fitted for. `report` is an HTML file to write.
    """
    options = {name: value for name, value in locals().items() if name in DATA_OPTIONS}
    task, sizes = task_of(model), np.ravel(batch_size).tolist() or [model.plan.batch_size]
    if not all(isinstance(size, int) and size > 0 for size in sizes):
        raise HaltwiseError(f"Expected positive whole batch sizes, but got {sizes}.")
    if report:
        check_report(Path(report))
    figures, trial = task.evaluate(model, data, sizes, **accepted(task, task.evaluate, options))
    keys, ledger = trial.keys(), model.plan.ledger
    figures["seen_before"] = float((ledger.knows(keys) | ledger.has_tried(keys)).double().mean())
    for doubt in wording.familiar(figures["seen_before"]):
        warn(doubt)
    if report and Processes.join(model.device).is_main:
        write_report(Path(report), model, trial, evaluation=figures)
    return figures | ({"report": str(report)} if report else {})


def usual_report(folder: Path) -> Path:
    """In a saved model's folder or, if that is not the user's to write to, in the current one."""
    return (Path() if shipped_as(folder) or not os.access(folder, os.W_OK) else folder) / folders.REPORT


def export(
    model: Fitted,
    /,
    onnx: str | Path,
    *,
    int8: bool = False,
    calibration: Any = None,
    text: Sequence[str] = (),
    label: str | None = None,
) -> dict[str, Any]:
    """Write the model as the one ONNX file `onnx`, with its preprocessing in a folder beside it.

    `int8` quantises it, and needs `calibration` data on which to choose and certify its stop rule again.
    """
    if (task := task_of(model)).export is None:
        raise HaltwiseError(f"Expected a classifier to export, but got {task.noun}. Serve it with `predict` or `load`.")
    return task.export(model, Path(onnx), int8=int8, calibration=calibration, text=text, label=label)


def _device(device: str, runtime: str | None) -> str:
    if runtime == "onnx" and str(device) not in ("auto", "cpu"):
        raise HaltwiseError(f"haltwise runs ONNX Runtime on the CPU, but the device is {device}. Use --runtime torch.")
    return "cpu" if runtime == "onnx" else device
