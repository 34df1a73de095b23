"""Certifying a fitted model again."""

import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from numbers import Real
from pathlib import Path
from typing import Any

from haltwise.core.processes import Processes
from haltwise.core.seeding import seeded
from haltwise.deploy import choosing
from haltwise.deploy import folder as folders
from haltwise.deploy.fitted import Fitted
from haltwise.inference.errors import HaltwiseError
from haltwise.pipeline.tasks import DATA_OPTIONS, accepted, shipped_as, task_of
from haltwise.pipeline.verbs import load
from haltwise.report.page import check_report, write_report
from haltwise.selection.bounds import Budget


def calibrate(
    model: Fitted,
    /,
    data: Any = None,
    *,
    tolerance: float | None = None,
    budget: float | None = None,
    confidence: float | None = None,
    out: str | Path | None = None,
    no_labels: bool = False,
    text: Sequence[str] = (),
    label: str | None = None,
    snr: float | Sequence[float] | None = None,
    sigma: float | Sequence[float] | None = None,
    ways: int | None = None,
    shots: int | Sequence[int] | None = None,
    vary: str | None = None,
) -> Fitted:
    """`model`, certified again without training. It keeps its own rule, and the result shares its weights.

    Args:
        data: New calibration data, of which those that `fit` learned from are left out. By default, the outcomes that
            the model keeps of its last ones. The other options say how to read them, as in `fit`.
        tolerance, confidence: By default, what the present certificate was asked for.
        budget: In place of a tolerance, the share of the reference's time that may be spent. The certificate's
            `tolerance` is then an upper confidence bound on the quality lost.
        out: A folder to save into, with a report.
    """
    options = {name: value for name, value in locals().items() if name in DATA_OPTIONS}
    task, processes, old = task_of(model), Processes.join(model.device), model.certificate
    _check_aim(tolerance, budget, confidence, data, given := accepted(task, task.calibration, options))
    budget = old.budget if budget is None and tolerance is None else budget
    aim = Budget.of(
        old.loss,
        old.tolerance if tolerance is None else tolerance,
        old.confidence if confidence is None else confidence,
    )
    if folder := None if out is None else Path(out):
        folders.check_writable(folder)
        check_report(folder / folders.REPORT)
    with seeded(old.seed, processes.device):
        trial = None if data is None else task.calibration(model, data, aim, **given)
        draft, findings = choosing.gather(trial) if trial else (model, None)
        aim = Budget.of(draft.certificate.loss, aim.tolerance, aim.confidence)
        if trial and budget is None and (samples := draft.certificate.samples) < aim.fewest_samples:
            raise HaltwiseError(
                f"Expected at least {aim.fewest_samples:,} new samples, without which no rule can pass a tolerance of "
                f"{aim.tolerance:g}, but got {samples:,}. Pass more, or widen it."
            )
        fitted = choosing.certify(draft, aim, trial) if budget is None else choosing.within(draft, budget, aim, trial)
    if trial and findings:
        choosing.warn_of_concerns(fitted, trial, findings)
    if folder and processes.is_main:
        fitted.save(folder)
        write_report(folder / folders.REPORT, fitted, trial, findings)
    return fitted


def calibrate_folder(
    folder: Path, data: Any, out: Path | None, model: str | None, device: str, **options: Any
) -> Fitted:
    """`calibrate` a saved model, in its place unless there is an `out`. Either way, `folder` learns of the attempt."""
    is_writable = not shipped_as(folder) and os.access(folder / folders.MANIFEST, os.W_OK)
    if shipped_as(folder) and out is None:
        raise HaltwiseError(f"The {folder} that comes with haltwise stays as it is. Name a folder with --out.")
    out = None if out and out.resolve() == folder.resolve() else out
    leads = Processes.join(device).is_main
    with ExitStack() as locks:
        # Before loading, or what another run saves meanwhile would be overwritten.
        for each in filter(None, (folder if is_writable else None, out) if leads else ()):
            locks.enter_context(folders.reserved(each))
        loaded = load(folder, model, device=device)
        fitted = calibrate(loaded, data, out=out or folder, **options)
        if out and leads and is_writable:
            loaded.save(folder)
    return fitted


def _check_aim(tolerance: Any, budget: Any, confidence: Any, data: Any, options: Mapping[str, Any]) -> None:
    for name, value in {"tolerance": tolerance, "budget": budget, "confidence": confidence}.items():
        if not (value is None or isinstance(value, Real)):
            raise HaltwiseError(f"Expected a number for {name}, but got {value!r}.")
    if tolerance is not None and budget is not None:
        raise HaltwiseError("Expected either --tolerance or --budget, but got both. Leave one out.")
    if all(value is None for value in (tolerance, budget, confidence, data)):
        raise HaltwiseError("Expected --tolerance, --budget or new data to certify for, but got none.")
    if budget is not None and not 0 < budget < 1:
        raise HaltwiseError(f"Expected a budget above 0 and below 1, such as 0.5 for half the time, but got {budget}.")
    if data is None and options:
        raise HaltwiseError(f"--{next(iter(options)).replace('_', '-')} is for new data, but got none. Pass them too.")
