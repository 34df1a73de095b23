"""What each command does with a saved folder, around the verb of the same name. Each returns its summary."""

import os
import shlex
from contextlib import ExitStack
from pathlib import Path

from haltwise import api
from haltwise.cli.summary import next_command, of_fit
from haltwise.core.processes import Processes
from haltwise.inference.certificate import Json
from haltwise.inference.errors import HaltwiseError
from haltwise.inference.manifest import MANIFEST
from haltwise.models.sources import ZOOS
from haltwise.models.users_code import FACTORY
from haltwise.storage import folder as folders
from haltwise.tasks.fitted import Fitted
from haltwise.tasks.registry import shipped_as


def fit(options: Json) -> Json:
    fitted = api.fit(**options)
    model = options["model"]
    is_own_code = FACTORY.fullmatch(model) and not model.startswith(ZOOS) and not Path(model).exists()
    return _summary(fitted, options["out"], model if is_own_code else None)


def evaluate(folder: Path, data: Path, report: Path | None, loading: Json, options: Json) -> Json:
    """Evaluate a saved model, and write its report.

    By default that goes into the model's folder or, if that is not the user's to write to, the current one.
    """
    fitted = api.load(folder, **loading)
    report = report or (folder if _is_writable(folder) else Path()) / folders.REPORT
    figures = api.evaluate(fitted, data, report=report, **options)
    return figures | {"next": next_command(fitted, folder, loading["model"], is_evaluated=True)}


def calibrate(folder: Path, data: Path | None, out: Path | None, loading: Json, options: Json) -> Json:
    """Certify again, in place unless there is an `out`. Either way, `folder` records the attempt.

    Asked for nothing, it shows what other tolerances would bring, and changes nothing.
    """
    if data is None and out is None and not any(value is not False for value in options.values()):
        summary = _summary(api.load(folder, **loading), folder, loading["model"])
        return summary | {"out": None}
    if shipped_as(folder) and out is None:
        raise HaltwiseError(f"The {folder} that comes with haltwise stays as it is. Name a folder with --out.")
    if out and out.resolve() == folder.resolve():
        out = None
    is_main = Processes.join(loading["device"]).is_main
    keeps_count = is_main and _is_writable(folder)
    with ExitStack() as locks:
        # Before loading, or what another run saves meanwhile would be overwritten.
        if keeps_count:
            locks.enter_context(folders.reserved(folder))
        if is_main and out:
            locks.enter_context(folders.reserved(out))
        loaded = api.load(folder, **loading)
        fitted = api.calibrate(loaded, data, out=out or folder, **options)
        if out and keeps_count:
            loaded.save(folder)
    return _summary(fitted, out or folder, loading["model"])


def to_label(folder: Path, data: Path | None, out: Path | None, loading: Json, options: Json) -> Json:
    api.calibrate(api.load(folder, **loading), data, out=out, **options)
    words = ["haltwise", "calibrate", folder, data, "--labels", options["to_label"]]
    for name in ("tolerance", "confidence", "text", "label", "encoding", "model"):
        given = (loading | options).get(name)
        for value in given if isinstance(given, list | tuple) else [given]:
            words += [] if value is None else [f"--{name}", value]
    return {"to_label": str(options["to_label"]), "next": shlex.join(map(str, words))}


def export(folder: Path, model: str | None, options: Json) -> Json:
    """Write the ONNX file. An int8 one is certified, so `folder` records that attempt, even if it fails."""
    if not (options["int8"] and _is_writable(folder)):
        return api.export(api.load(folder, model, device="cpu"), **options)
    with folders.reserved(folder):
        fitted = api.load(folder, model, device="cpu")
        attempts = len(fitted.record.ledger.attempts)
        try:
            return api.export(fitted, **options)
        finally:
            if len(fitted.record.ledger.attempts) > attempts:
                fitted.save(folder)


def demo(out: Path | None) -> Json:
    from haltwise.papers.experiments.demo import run_demo

    return of_fit(run_demo(out), out) | {"next": "haltwise fit MODEL DATA --out run"}


def _summary(fitted: Fitted, folder: Path, model: str | None) -> Json:
    return of_fit(fitted, folder) | {"next": next_command(fitted, folder, model, fitted.evaluation is not None)}


def _is_writable(folder: Path) -> bool:
    return not shipped_as(folder) and os.access(folder / MANIFEST, os.W_OK) and os.access(folder, os.W_OK)
