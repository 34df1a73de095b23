"""The verbs, for denoisers."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from haltwise.core.processes import Processes
from haltwise.data.splits import choose_split, validation_split
from haltwise.deploy import folder as folders
from haltwise.deploy.evaluation import evaluation, truncated_runner
from haltwise.deploy.evidence import unlearned
from haltwise.deploy.task import Task
from haltwise.inference.errors import HaltwiseError, warn
from haltwise.inference.progress import log, track
from haltwise.selection.bounds import Budget
from haltwise.tasks.denoise import SHIPPED
from haltwise.tasks.denoise.denoiser import Denoiser
from haltwise.tasks.denoise.files import predict_file
from haltwise.tasks.denoise.networks import DnCNN
from haltwise.tasks.denoise.noise import Noise, decibels, error
from haltwise.tasks.denoise.options import Options, sigmas
from haltwise.tasks.denoise.patches import Examples, read_examples
from haltwise.tasks.denoise.recipe import draft_denoiser
from haltwise.tasks.denoise.storage import restore
from haltwise.tasks.denoise.training import FINE_TUNING, FROM_SCRATCH
from haltwise.tasks.denoise.trial import Draws, Photos

#: Larger photos are timed, and broken down in the report, by a part of this side.
TRIED_SIDE = 1024


def fit(
    name: str, data: Any, calibration: Any, test: Any, options: Options, processes: Processes
) -> tuple[Photos, Any]:
    examples = read_examples(choose_split(data, "train"))
    calibration = validation_split(data) if calibration is None else choose_split(calibration, "validation")
    unseen = None if calibration is None else read_examples(calibration)
    held_back = None if test is None else read_examples(choose_split(test, "test"))
    _refuse_idle_sigma(options.sigma, examples, unseen, held_back)
    for each in filter(None, (examples, unseen, held_back)):  # A bad file is refused now, not after the training.
        for index in track(range(len(each)), "Checking photos"):
            each.pixels(index)
    if held_back and (shared := len({*held_back.keys()} & {*examples.keys(), *(unseen.keys() if unseen else ())})):
        warn(f"{shared} of the {len(held_back)} test photos are also fitted on, so the test flatters the denoiser.")
    if name == "dncnn":
        return draft_denoiser(DnCNN(), FROM_SCRATCH, examples, unseen, options, processes), held_back
    shipped = restore(folders.read(SHIPPED), processes.device).original
    return draft_denoiser(shipped, FINE_TUNING, examples, unseen, options, processes), held_back


def calibration(
    denoiser: Denoiser, data: Any, budget: Budget, *, sigma: float | Sequence[float] | None = None
) -> Photos:
    examples = read_examples(choose_split(data, "validation"))
    _refuse_idle_sigma(sigma, examples)
    keys = examples.keys()
    places = {keys[place]: place for place in torch.randperm(len(keys)).tolist()}  # One noisy copy of each photo.
    new = unlearned(denoiser.plan.ledger.knows(list(places)), "photos", 1)
    unseen = examples.take(torch.tensor(list(places.values()))[new].tolist())
    return Photos.to_calibrate(denoiser, unseen, Noise(sigmas(sigma) or denoiser.sigmas))


def evaluate(
    denoiser: Denoiser, data: Any, batch_sizes: Sequence[int], *, sigma: float | Sequence[float] | None = None
) -> tuple[dict[str, Any], Photos]:
    examples, noise = read_examples(choose_split(data, "test", "validation")), Noise(sigmas(sigma) or denoiser.sigmas)
    _refuse_idle_sigma(sigma, examples)
    if not examples.noisy:
        log.info("Simulating noise, at sigma %s.", noise.span)

    # A crop that takes the whole photo, so that the report's smaller crops draw the same noise.
    draws = Draws(examples, noise, denoiser.device, ("evaluation",), side=2**31, greyed=0)
    cut, errors, exits = truncated_runner(denoiser), [], []
    for noisy, clean in track(draws, "Evaluating", len(examples)):
        adaptive, full = denoiser(noisy), denoiser(noisy, full=True).output
        outputs = adaptive.output, full, cut(noisy).output if cut else full, noisy
        errors.append(torch.cat([error(output, clean) for output in outputs]).cpu())
        exits.append(adaptive.tile_exits.flatten().cpu())
    table = torch.stack(errors)
    gaps, scores = decibels(table[:, 0]) - decibels(table[:, 1]), -10 * table.clamp(min=1e-10).log10().mean(0)
    quality = {
        "metric": "psnr",
        **dict(zip(("adaptive", "reference", "truncated", "noisy"), scores.tolist(), strict=True)),
        "changed": float((gaps.abs() > denoiser.certificate.tolerance).double().mean()),
        "gap": float(gaps.clamp(max=1).mean()),
        "uncapped_gap": float(gaps.mean()),
        "simulated_sigma": None if examples.noisy else list(noise.sigmas),
    }
    trial, sizes = (
        Photos(model=denoiser, draws=replace(draws, side=TRIED_SIDE)),
        [min(n, len(examples)) for n in batch_sizes],
    )
    return evaluation(trial, quality, torch.cat(exits), cut, sizes) | {"samples": len(examples)}, trial


def _refuse_idle_sigma(sigma: Any, *given: Examples | None) -> None:
    if sigma is not None and all(each.noisy for each in given if each):
        raise HaltwiseError("Expected either noisy images or --sigma to simulate them, but got both. Leave one out.")


TASK = Task("a denoiser", Options, fit, calibration, restore, predict_file, evaluate)
