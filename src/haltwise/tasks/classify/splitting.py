"""Setting calibration data aside, before anything is learned."""

import random
from collections import defaultdict

import torch
from torch import Tensor

from haltwise.core.errors import HaltwiseError, warn
from haltwise.core.progress import log
from haltwise.data.samples import Samples
from haltwise.stopping.certificate import Budget

MIN_TRAINING, MIN_CALIBRATION = 30, 15


def set_aside(data: Samples, calibration: Samples | None, budget: Budget, seed: int) -> tuple[Samples, Samples]:
    """The training data, shuffled, and the calibration data. No input is in both, and duplicates stay side by side."""
    by_content = defaultdict(list)
    for index, key in enumerate(data.keys()):
        by_content[key].append(index)
    if calibration is not None and (leaked := [by_content.pop(key) for key in {*calibration.keys()} & {*by_content}]):
        log.info("Left out %d samples that are in the calibration data too.", sum(map(len, leaked)))
    groups = list(by_content.values())
    random.Random(seed).shuffle(groups)
    if calibration is None:
        wanted, aside = _calibration_size(len(data), budget), list[int]()
        while len(aside) < wanted:
            aside += groups.pop()
        calibration = data.take(aside)
    if len(groups) < MIN_TRAINING or len(calibration) < MIN_CALIBRATION:
        raise HaltwiseError(
            f"Too few samples: expected at least {MIN_TRAINING} distinct ones to train on and {MIN_CALIBRATION} others "
            f"to calibrate on, but got {len(groups)} and {len(calibration)}. Certifying a tolerance of "
            f"{budget.tolerance:g} takes {budget.fewest_samples:,} to calibrate on, a third of the data."
        )
    if len(calibration) < budget.fewest_samples:
        warn(too_few(len(calibration), budget))
    return data.take(index for group in groups for index in group), calibration


def digests(samples: Samples) -> Tensor:
    """A number (samples,) for each input's content."""
    return torch.tensor([int.from_bytes(key[:8], signed=True) for key in samples.keys()])  # noqa: SIM118 - no mapping.


def too_few(samples: int, budget: Budget) -> str:
    return (
        f"{samples} calibration samples cannot certify a tolerance of {budget.tolerance:g}: that takes at least "
        f"{budget.fewest_samples:,} (a third of the data, unless --calibration gives them)."
    )


def _calibration_size(samples: int, budget: Budget) -> int:
    """Enough to see the tolerance's worth of losses 25 times, and up to 100 times where data are plenty."""
    needed = max(25 / budget.tolerance, min(samples / 10, 100 / budget.tolerance))
    return min(samples // 3, round(needed))
