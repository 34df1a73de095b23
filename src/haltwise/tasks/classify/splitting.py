"""Setting calibration data aside, before anything is learned."""

import random
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence

from torch import Tensor

from haltwise.data.samples import Samples
from haltwise.data.tables import as_text
from haltwise.deploy.evidence import Ledger
from haltwise.inference.errors import HaltwiseError, suggest, warn
from haltwise.inference.progress import log
from haltwise.selection.bounds import Budget

MIN_TRAINING, MIN_CALIBRATION = 30, 15


def set_aside(
    data: Samples, calibration: Samples | None, budget: Budget, seed: int, group: str | None = None
) -> tuple[Samples, Samples]:
    """The training data, shuffled with related rows side by side, and the calibration data. No input is in both.

    Rows are related if they are duplicates or, with `group`, have one value in that column.
    """
    keys = data.hashes()
    related = _related(_column(data, group) if group else keys, seed)
    if calibration is None:
        size = _calibration_size(len(related), budget)
        calibration, related = data.take(index for rows in related[:size] for index in rows), related[size:]
    held = {*calibration.hashes(), *(_column(calibration, group) if group else ())}
    training = [row for rows in related for row in rows if keys[row] not in held]
    if group:
        training = [row for row in training if _column(data, group)[row] not in held]
    if leaked := sum(map(len, related)) - len(training):
        log.info("Left out %d training samples that are in the calibration data too.", leaked)
    calibration, distinct = independent(calibration, seed, group), len({keys[row] for row in training})
    if distinct < MIN_TRAINING or len(calibration) < MIN_CALIBRATION:
        raise HaltwiseError(
            f"Too few samples: expected at least {MIN_TRAINING} distinct ones to train on and {MIN_CALIBRATION} others "
            f"to calibrate on, but got {distinct} and {len(calibration)}. Certifying a tolerance of "
            f"{budget.tolerance:g} takes {budget.fewest_samples:,} to calibrate on, a third of the data."
        )
    if len(calibration) < budget.fewest_samples:
        warn(budget.too_few(len(calibration)))
    return data.take(training), calibration


def independent(samples: Samples, seed: int, group: str | None = None) -> Samples:
    """One random row of each group, and no input twice: copies would pass for evidence that they are not."""
    chosen = samples.take(rows[0] for rows in _related(_column(samples, group), seed)) if group else samples
    chosen = chosen.take(rows[0] for rows in _related(chosen.hashes(), seed))
    if len(chosen) < len(samples):
        log.info("%d calibration rows are related to others, and do not count.", len(samples) - len(chosen))
    return chosen


def learned_keys(samples: Samples, group: str | None) -> list[bytes]:
    """What marks later data as known: each input, and each group."""
    return samples.hashes() + (_group_keys(samples, group) if group else [])


def held_out(samples: Samples, ledger: Ledger, seed: int, group: str | None) -> tuple[Samples, Tensor]:
    """The `independent` samples of later calibration data, and which of them are known to the model."""
    if group and group not in samples.columns:
        warn(f"fit grouped rows by {group!r}, which these data lack. The certificate takes them to be unrelated.")
        group = None
    chosen = independent(samples, seed, group)
    return chosen, ledger.knows(learned_keys(chosen, group)).view(-1, len(chosen)).any(0)


def _group_keys(samples: Samples, group: str) -> list[bytes]:
    return Samples("text", [(group, str(value)) for value in _column(samples, group)]).hashes()


def _related(keys: Iterable[Hashable], seed: int) -> list[list[int]]:
    """The rows that share each key, all in random order."""
    rows, chance = defaultdict(list), random.Random(seed)
    for index, key in enumerate(keys):
        rows[key].append(index)
    return [chance.sample(each, len(each)) for each in chance.sample(list(rows.values()), len(rows))]


def _column(samples: Samples, name: str) -> Sequence[Hashable]:
    if name not in samples.columns:
        raise HaltwiseError(
            f"Expected a column {name!r} to group by, but got {list(samples.columns)}.{suggest(name, samples.columns)}"
        )
    return list(map(as_text, samples.columns[name]))


def _calibration_size(units: int, budget: Budget) -> int:
    """Enough to see the tolerance's worth of losses 25 times, and up to 100 times where data are plenty."""
    needed = max(25 / budget.tolerance, min(units / 10, 100 / budget.tolerance))
    return min(units // 3, round(needed))
