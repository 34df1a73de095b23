"""The verbs, for sparse solvers."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy.io import savemat

from haltwise.core.processes import Processes
from haltwise.core.seeding import generators_restored, reseed
from haltwise.deploy.evaluation import evaluation, truncated_runner
from haltwise.deploy.evidence import unlearned
from haltwise.deploy.task import Task
from haltwise.inference.errors import HaltwiseError
from haltwise.inference.files import replacing
from haltwise.inference.progress import log
from haltwise.selection.bounds import Budget
from haltwise.tasks.sparse.options import Options, noise_levels
from haltwise.tasks.sparse.problems import nmse, scored
from haltwise.tasks.sparse.recipe import MIN_CALIBRATION, draft_solver
from haltwise.tasks.sparse.signals import Examples, keys_of, read_examples, read_measurements
from haltwise.tasks.sparse.solver import Solver
from haltwise.tasks.sparse.storage import restore
from haltwise.tasks.sparse.trial import Signals

OUTPUTS = (".npy", ".npz", ".mat")


def fit(
    name: str, data: Any, calibration: Any, test: Any, options: Options, processes: Processes
) -> tuple[Signals, Any]:
    examples = read_examples(data)
    unseen, held_back = (
        None if other is None else read_examples(other, examples.matrix) for other in (calibration, test)
    )
    given = [each for each in (examples, unseen, held_back) if each is not None]
    _refuse_idle_snr(options.snr, *given)
    for each in given:  # Refused now, if at all.
        each.take(torch.arange(1)).measured(noise_levels(options.snr))
    return draft_solver(name, examples, unseen, options, processes), held_back


def calibration(solver: Solver, data: Any, budget: Budget, *, snr: float | Sequence[float] | None = None) -> Signals:
    examples = read_examples(data, solver.matrix.cpu()).distinct()
    _refuse_idle_snr(snr, examples)
    unseen = examples.take(unlearned(solver.plan.ledger.knows(keys_of(examples.x)), "signals", MIN_CALIBRATION))
    return Signals.of(solver, unseen, noise_levels(snr) or solver.snr)


def predict_file(
    solver: Solver, source: Path, out: Path | None, inline: bool, *, full: bool = False, batch_size: int | None = None
) -> dict[str, Any]:
    """A `.npy` file gets the signals alone; `.npz` and `.mat` get `x`, `steps` and `doubtful`."""
    if out and out.suffix not in OUTPUTS:
        raise HaltwiseError(f"Expected --out to end in one of {OUTPUTS}, but got {out}. Rename it.")
    if out and out.exists() and source.exists() and out.samefile(source):
        raise HaltwiseError(f"Expected a new file for the signals, but {out} is the input. Choose another name.")
    b, single = read_measurements(source, solver.matrix)
    result, leads = solver.predict(b, full=full, batch_size=batch_size), Processes.join(solver.device).is_main
    x = result.output.numpy()
    arrays: dict[str, Any] = {
        "x": x[0] if single else x,
        "steps": result.steps.numpy(),
        "doubtful": result.doubtful.numpy(),
    }
    if out and leads:
        _write(out, arrays)
    elif leads and not inline:
        np.savetxt(sys.stdout, x, fmt="%.7g", delimiter=",")
    rows = max(len(b), 1)
    return {
        "samples": len(b),
        "out": out and str(out),
        "exit_shares": (result.exit.bincount(minlength=len(solver.plan.kept)) / rows).tolist(),
        "cost": float(result.cost.sum()) / rows,
        "mean_steps": int(result.steps.sum()) / rows,
        "steps": result.steps.tolist(),
        "doubtful": result.doubtful.nonzero()[:, 0].tolist(),
    } | ({"rows": np.where(np.isnan(x), np.array(None), x).tolist()} if inline and not out else {})


def _write(path: Path, arrays: dict[str, Any]) -> None:
    with replacing(path) as scratch:
        match path.suffix:
            case ".npy":
                np.save(scratch, arrays["x"])
            case ".npz":
                np.savez(scratch, **arrays)
            case _:
                savemat(scratch, arrays, appendmat=False)


def evaluate(
    solver: Solver, data: Any, batch_sizes: Sequence[int], *, snr: float | Sequence[float] | None = None
) -> tuple[dict[str, Any], Signals]:
    examples = data if isinstance(data, Examples) else read_examples(data, solver.matrix.cpu())
    _refuse_idle_snr(snr, examples)
    simulated = None if examples.b is not None else noise_levels(snr) or solver.snr
    with generators_restored(torch.device("cpu")):
        reseed("evaluation")
        b, x = examples.measured(simulated)
    if simulated:
        log.info("Simulated the measurements, at %s dB.", simulated)
    adaptive, reference = solver.predict(b), solver.predict(b, full=True)
    # A diverged row counts as an answer of zero.
    ours, full = adaptive.output.nan_to_num(0), reference.output.nan_to_num(0)
    truncated = full
    if cut := truncated_runner(solver):
        truncated = torch.cat([cut(batch.to(solver.device)).output.cpu() for batch in b.split(256)]).nan_to_num(0)
    gaps = scored(ours, x) - scored(full, x)
    quality = {
        "metric": "nmse",
        "adaptive": nmse(ours, x),
        "reference": nmse(full, x),
        "truncated": nmse(truncated, x),
        "changed": float((gaps.abs() > solver.certificate.tolerance).double().mean()),
        "gap": float(gaps.clamp(max=1).mean()),
        "uncapped_gap": float(gaps.mean()),
        "steps": float(adaptive.steps.double().mean()),
        "doubtful": int(adaptive.doubtful.sum()),
        "simulated_snr": simulated,
    }
    trial = Signals(model=solver, pairs=(b.to(solver.device), x.to(solver.device)))
    return evaluation(trial, quality, adaptive.exit, cut, batch_sizes), trial


def _refuse_idle_snr(snr: Any, *given: Examples) -> None:
    if snr is not None and all(each.b is not None for each in given):
        raise HaltwiseError("Expected either measurements b or --snr to simulate them, but got both. Leave one out.")


TASK = Task("a sparse solver", Options, fit, calibration, restore, predict_file, evaluate)
