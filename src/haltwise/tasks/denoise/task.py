"""The verbs, for denoisers."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from haltwise.core.errors import HaltwiseError, warn
from haltwise.core.progress import log, track
from haltwise.deploy import folder as folders
from haltwise.deploy.evaluation import report, truncated_runner
from haltwise.deploy.task import Task
from haltwise.tasks.denoise.denoiser import Denoiser
from haltwise.tasks.denoise.dncnn import DnCNN
from haltwise.tasks.denoise.examples import Examples, read_examples
from haltwise.tasks.denoise.files import predict_file
from haltwise.tasks.denoise.noise import Noise, decibels, error
from haltwise.tasks.denoise.options import Options, sigmas
from haltwise.tasks.denoise.recipe import fit_denoiser, set_up_race
from haltwise.tasks.denoise.storage import SHIPPED, restore
from haltwise.tasks.denoise.training import FINE_TUNING, FROM_SCRATCH
from haltwise.training.seeding import generators_restored, reseed
from haltwise.training.team import Team

#: Larger photos are timed by a part of this side.
TIMED_SIDE = 1024


def fit(name: str, data: Any, calibration: Any, test: Any, options: Options, team: Team) -> tuple[Denoiser, Any]:
    examples = read_examples(data)
    unseen, held_back = (None if other is None else read_examples(other) for other in (calibration, test))
    _refuse_idle_sigma(options.sigma, examples, unseen, held_back)
    for each in filter(None, (examples, unseen, held_back)):  # A bad file is refused now, not after the training.
        for index in track(range(len(each)), "Checking photos"):
            each.pixels(index)
    if held_back and (shared := len({*held_back.keys()} & {*examples.keys(), *(unseen.keys() if unseen else ())})):
        warn(f"{shared} of the {len(held_back)} test photos are also fitted on, so the test flatters the denoiser.")
    if name == "dncnn":
        return fit_denoiser(DnCNN(), FROM_SCRATCH, examples, unseen, options, team), held_back
    shipped = restore(folders.read(SHIPPED), team.device).original
    return fit_denoiser(shipped, FINE_TUNING, examples, unseen, options, team), held_back


def evaluate(
    denoiser: Denoiser, data: Any, batch_sizes: Sequence[int], *, sigma: float | Sequence[float] | None = None
) -> dict[str, Any]:
    examples, noise = read_examples(data), Noise(sigmas(sigma) or denoiser.sigmas)
    _refuse_idle_sigma(sigma, examples)
    if not examples.noisy:
        log.info("Simulating noise, at sigma %s.", noise.span)

    def pairs(side: int | None = None) -> Iterator[tuple[Tensor, Tensor]]:
        for index in range(len(examples)):
            with generators_restored(torch.device("cpu")):
                reseed("evaluation", index)
                noisy, clean = examples.pair(index, noise, side)
            yield noisy.to(denoiser.device), clean.to(denoiser.device)

    cut, errors, exits = truncated_runner(denoiser), [], []
    for noisy, clean in track(pairs(), "Evaluating", len(examples)):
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

    def race(size: int) -> Any:
        return set_up_race(denoiser, (noisy for noisy, _ in pairs(TIMED_SIDE)), size)

    sizes = [min(size, len(examples)) for size in batch_sizes]
    return report(denoiser, quality, torch.cat(exits), cut, sizes, race) | {"samples": len(examples)}


def _refuse_idle_sigma(sigma: Any, *given: Examples | None) -> None:
    if sigma is not None and all(each.noisy for each in given if each):
        raise HaltwiseError("Expected either noisy images or --sigma to simulate them, but got both. Leave one out.")


TASK = Task("a denoiser", Options, fit, restore, predict_file, evaluate)
