"""fit, load, evaluate and export."""

import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from haltwise.core.errors import HaltwiseError
from haltwise.data.reading import read_samples
from haltwise.data.samples import Need, Samples
from haltwise.deploy import folder as folders
from haltwise.deploy.runtimes import check_runtime
from haltwise.tasks.classify import storage
from haltwise.tasks.classify.classifier import Classifier
from haltwise.tasks.classify.evaluation import evaluate_classifier
from haltwise.tasks.classify.options import ACCURACY_DROP, Options
from haltwise.tasks.classify.recipe import fit_classifier
from haltwise.tasks.classify.sources import open_model
from haltwise.training.seeding import generators_restored, reseed
from haltwise.training.team import Team


def fit(
    model: nn.Module | str | Path,
    data: Any,
    *,
    out: str | Path | None = None,
    calibration: Any = None,
    test: Any = None,
    tolerance: float = 0.01,
    confidence: float = 0.9,
    no_labels: bool = False,
    batch_size: int = 32,
    seed: int = 0,
    device: str = "auto",
    runtime: str = "torch",
    precision: str = "no",
    blocks: Sequence[str] | None = None,
    text: Sequence[str] = (),
    label: str | None = None,
    group: str | None = None,
    tokenizer: Any = None,
    image_size: int | None = None,
    train: str = "heads",
    epochs: float = 2,
    learning_rate: float = 1e-4,
) -> Classifier:
    """Make `model` faster on data like `data`, losing at most `tolerance` with probability `confidence`.

    Args:
        model: A module, which is copied and left as it is; a Hugging Face name or folder; `timm:NAME`;
            `torchvision:NAME`; or `module:factory`.
        data: A path, a Dataset, a DataLoader, `(inputs, labels)`, or inputs alone.
        out: A folder to save into.
        calibration: Data that the model has never seen, to certify on. By default, part of `data` is set aside.
        test: Data to `evaluate` on at the end, which choose nothing. The result is the model's `evaluation`.
        tolerance: The net drop in accuracy or, without labels, the share of answers that may change.
        no_labels: Learn from the model's own answers, even if the data have labels.
        batch_size, device, runtime, precision: How the model will be served. Exits are chosen by their cost there.
            `runtime` is "torch" or "onnx"; `precision` is "no", or "bf16" or "fp16" for autocast.
        blocks: The submodules to exit after, if not the ones that haltwise finds.
        text, label: A table's columns, if they cannot be guessed.
        group: A column, such as a customer's id, whose rows belong together and count as one calibration sample.
        tokenizer: A Hugging Face tokenizer or its name, for a model that comes without one.
        image_size: The side, in pixels, at which the model and its reference see images.
        train: "heads" leaves the backbone frozen. "joint" fine-tunes a copy with deep supervision, and "oracle" by the
            stages of Learning to Stop, for `epochs` at `learning_rate`. The reference stays the model that was given.
    """
    options = Options(
        tolerance=tolerance,
        confidence=confidence,
        batch_size=batch_size,
        seed=seed,
        runtime=runtime,
        precision=precision,
        blocks=blocks,
        group=group,
        tokenizer=tokenizer,
        image_size=image_size,
        train=train,
        epochs=epochs,
        learning_rate=learning_rate,
        out=None if out is None else Path(out),
    )
    team = Team.join(_device(device, runtime))
    if options.out:
        folders.check_writable(options.out)

    def read(source: Any, labels: Need) -> Samples:
        return read_samples(source, labels=labels, text=text, label=label)

    # A file without labels is more often a wrong column than a wish to do without.
    samples = read(data, "ignored" if no_labels else "required" if isinstance(data, str | Path) else "optional")
    unseen = None if calibration is None else read(calibration, "ignored" if samples.labels is None else "required")
    held_back = None if test is None else read(test, "optional")
    with generators_restored(team.device), torch.inference_mode(False):
        reseed(seed, device=team.device)
        fitted = fit_classifier(open_model(model), samples, unseen, held_back, options, team)
    if options.out and team.leads:
        fitted.save(options.out)
        shutil.rmtree(options.out / folders.WORK, ignore_errors=True)
    if held_back is not None and team.leads:
        if no_labels and not fitted.classes.recognise(held_back.labels or ()):
            held_back = replace(held_back, labels=None)
        fitted.evaluation = evaluate_classifier(fitted, held_back, [batch_size])
    return fitted


def load(
    folder: str | Path, model: nn.Module | str | Path | None = None, *, device: str = "auto", runtime: str | None = None
) -> Classifier:
    """Open a saved model. One from your own code needs that `model` again. `runtime` defaults to the one fitted for."""
    saved = folders.read(Path(folder))
    try:
        if saved.settings["task"] != storage.TASK:
            raise HaltwiseError(f"{folder} holds a {saved.settings['task']!r} model. Upgrade haltwise to open it.")
        team = Team.join(_device(device, runtime or saved.settings["runtime"]))
        with generators_restored(team.device):
            return storage.restore(saved, model, team.device, runtime)
    except (KeyError, TypeError) as error:
        raise HaltwiseError(f"{folder}/{folders.MANIFEST} is damaged ({error!r}). Restore it, or fit again.") from error


def evaluate(
    model: Classifier,
    data: Any,
    *,
    batch_size: int | Sequence[int] = (),
    no_labels: bool = False,
    text: Sequence[str] = (),
    label: str | None = None,
) -> dict[str, Any]:
    """Quality and wall-clock time against the reference and the best truncation, as `haltwise evaluate --json` prints.

    `batch_size` is one size or several, by default the one fitted for. Without labels, quality is agreement with the
    reference.
    """
    _check_fitted(model)
    samples = read_samples(data, labels="ignored" if no_labels else "optional", text=text, label=label)
    sizes = np.ravel(batch_size).tolist() or [model.plan.batch_size]
    return evaluate_classifier(model, samples, sizes)


def export(
    model: Classifier,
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
    _check_fitted(model)
    check_runtime("onnx", model.precision)
    if int8 != (calibration is not None):
        raise HaltwiseError(
            "--int8 and --calibration go together: quantising changes the scores, so the file needs data to be "
            "certified on. Pass both, or neither."
        )
    if model.feed.device.type != "cpu":
        raise HaltwiseError(
            f"Export runs on the CPU, but the model is on {model.feed.device}. Load it with device='cpu'."
        )
    from haltwise.tasks.classify.exporting import export_classifier

    need: Need = "required" if model.certificate.loss == ACCURACY_DROP else "ignored"
    samples = read_samples(calibration, labels=need, text=text, label=label) if int8 else None
    return export_classifier(model, Path(onnx), samples)


def _check_fitted(model: object) -> None:
    if not isinstance(model, Classifier):
        raise HaltwiseError(f"Expected what fit or load returned, but got {type(model).__name__}. Load it first.")


def _device(device: str, runtime: str) -> str:
    if runtime == "onnx" and str(device) not in ("auto", "cpu"):
        raise HaltwiseError(f"haltwise runs ONNX Runtime on the CPU, but the device is {device}. Use --runtime torch.")
    return "cpu" if runtime == "onnx" else device
