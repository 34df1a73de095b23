"""Setting calibration data aside before anything is learned, and drawing the units that are tested."""

import random
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from haltwise.data.samples import Samples
from haltwise.data.tables import as_text
from haltwise.inference.errors import HaltwiseError, suggest
from haltwise.inference.progress import log
from haltwise.inference.ranking import Query
from haltwise.outputs.base import Groups
from haltwise.selection.bounds import RiskLimit
from haltwise.selection.calibration import Design, Ledger, unlearned

MIN_TRAINING = 30
MIN_CALIBRATION = 15
#: The sample of the rows as they come is at most this many times as large as that of distinct inputs.
ROWS_PER_DISTINCT = 3
#: Data that hold more than this share of what a model learned from are taken for those that it was fitted on.
TRAINING_DATA = 0.5


class Units(NamedTuple):
    """Calibration samples, no two alike in both input and label, and which of them each test takes."""

    samples: Samples
    design: Design


def set_aside(
    data: Samples, calibration: Samples | None, limit: RiskLimit, seed: int, group: str | None = None
) -> tuple[Samples, Units]:
    """The training data, shuffled with related rows side by side, and the calibration data.

    Rows are related if they are copies or, with `group`, have one value in that column. No input of the distinct
    calibration samples is among the training data.
    """
    hashes = data.hashes()
    groups: Sequence[Hashable] = groups_of(data, group) if group else hashes
    related = _related(groups, seed)
    if calibration is None:
        size = _calibration_size(len(related), limit)
        held = [row for rows in related[:size] for row in rows]
        held_keys = {*(hashes[row] for row in held), *(groups[row] for row in held)}
        rows = [rows[0] for rows in related[:size]]
        distinct = one_of_each(rows, hashes)
        if not group:
            # A frequent input usually lands in training, but future rows will hold it all the same. Each first copy
            # was drawn with this chance, so with the other copies drawn alike, every row has the same.
            rows += _drawn([row for copies in related for row in copies[1:]], size / len(related), seed)
        units = _units(data, hashes, distinct, rows, seed)
        related = related[size:]
    else:
        held_keys = {*calibration.hashes(), *(groups_of(calibration, group) if group else ())}
        units = draw_units(calibration, None, seed, group)

    rest = [row for rows in related for row in rows]
    training = [row for row in rest if hashes[row] not in held_keys and groups[row] not in held_keys]
    if len(training) < len(rest):
        log.info("Left out %d training samples that are in the calibration data too.", len(rest) - len(training))
    inputs = len({hashes[row] for row in training})
    if inputs < MIN_TRAINING or units.design.distinct < MIN_CALIBRATION:
        raise HaltwiseError(
            f"Too few samples: expected at least {MIN_TRAINING} distinct ones to train on and {MIN_CALIBRATION} others "
            f"to calibrate on, but got {inputs} and {units.design.distinct}. Certifying a tolerance of "
            f"{limit.tolerance:g} takes {limit.fewest_samples:,} to calibrate on, a third of the data."
        )
    return data.take(training), units


def draw_units(samples: Samples, ledger: Ledger | None, seed: int, group: str | None) -> Units:
    """From data that are all for calibration. The distinct units leave out what the `ledger` says was learned from."""
    hashes = samples.hashes()
    if group:
        rows = [rows[0] for rows in _related(groups_of(samples, group), seed)]
        log.info("Each of %d groups counts by one of its rows.", len(rows))
    else:
        rows = random.Random(seed).sample(range(len(samples)), len(samples))
    distinct = one_of_each(rows, hashes)
    if ledger:
        known = is_known(samples.take(distinct), ledger, group)
        new = [distinct[place] for place in unlearned(known, "samples", MIN_CALIBRATION)]
        if ledger.share_within(learned_hashes(samples, group)) > TRAINING_DATA:
            # These are the data of fit, in which a learned input is no new draw. Its copies count as in `set_aside`.
            copies = sorted({*rows} - {*distinct})
            rows = new + _drawn(copies, len(new) / len(distinct), seed)
        distinct = new
    return _units(samples, hashes, distinct, rows, seed)


def learned_hashes(samples: Samples, group: str | None) -> list[bytes]:
    """What marks later data as known: each input, and each group."""
    names = [(group, str(value)) for value in groups_of(samples, group)] if group else []
    return samples.hashes() + Samples("text", names).hashes()


def is_known(samples: Samples, ledger: Ledger, group: str | None) -> torch.Tensor:
    """Whether each sample's input, or its group, was learned from."""
    return ledger.knows(learned_hashes(samples, group)).view(2 if group else 1, len(samples)).any(0)


def check_class_sizes(design: Design, classes: Groups, expected: Iterable[int], limit: RiskLimit) -> None:
    """Refuse a certificate per class that even a rule that loses nothing could not get."""
    if not classes.are_classes:
        raise HaltwiseError("--per-class needs classes, but this output is a score or a ranking. Leave it out.")
    sizes = {name: len(units) for name, units in design.tests(classes).items()}
    for index in expected:
        sizes.setdefault(f"samples of the class {classes.names[index]}", 0)
    needed = limit.fewest_samples
    short = sorted((size, name) for name, size in sizes.items() if size < needed)
    if not short:
        return
    lacking = "; ".join(f"{size:,} {name}, which lacks {needed - size:,}" for size, name in short[:5])
    more = f"; and {len(short) - 5:,} more that are short" if len(short) > 5 else ""
    tolerance = replace(limit, per_class=False).least_tolerance(np.zeros(short[0][0])) if short[0][0] else None
    wider = f", or a tolerance of at least {tolerance:g}" if tolerance else ""
    raise HaltwiseError(
        f"Expected at least {needed:,} calibration samples of every class, to certify each at a tolerance of "
        f"{limit.tolerance:g}, but got {lacking}{more}. It takes more data{wider}; or leave out --per-class."
    )


def _units(data: Samples, hashes: Sequence[bytes], distinct: list[int], rows: list[int], seed: int) -> Units:
    """`distinct` and `rows` are places in `data`. A row that is a copy of an earlier unit is that unit."""
    if len(rows) == len(distinct):
        return Units(data.take(distinct), Design(len(distinct)))
    most = ROWS_PER_DISTINCT * len(distinct)
    if len(rows) > most:
        rows = random.Random(f"rows {seed}").sample(rows, most)
    keys = list(zip(hashes, data.labels or hashes, strict=True))
    places = one_of_each([*distinct, *rows], keys)
    unit_of = {keys[row]: unit for unit, row in enumerate(places)}
    return Units(data.take(places), Design(len(distinct), torch.tensor([unit_of[keys[row]] for row in rows])))


def one_of_each(rows: Iterable[int], keys: Sequence[Hashable]) -> list[int]:
    """The first of `rows` for each key: copies would pass for evidence that they are not."""
    first: dict[Hashable, int] = {}
    for row in rows:
        first.setdefault(keys[row], row)
    return list(first.values())


def _drawn(copies: Iterable[int], share: float, seed: int) -> list[int]:
    chance = random.Random(f"copies {seed}")
    return [row for row in copies if chance.random() < share]


def _related(keys: Iterable[Hashable], seed: int) -> list[list[int]]:
    """The rows that share each key, all in random order."""
    rows = defaultdict(list)
    for index, key in enumerate(keys):
        rows[key].append(index)
    chance = random.Random(seed)
    return [chance.sample(each, len(each)) for each in chance.sample(list(rows.values()), len(rows))]


def groups_of(samples: Samples, name: str) -> Sequence[Hashable]:
    if name not in samples.columns:
        raise HaltwiseError(
            f"Expected a column {name!r} to group by, but got {list(samples.columns)}.{suggest(name, samples.columns)}"
        )
    if not (len(samples) and isinstance(samples.items[0], Query)):
        return list(map(as_text, samples.columns[name]))
    # A query that came in several rows has a value from each.
    values = [set(map(as_text, cell if isinstance(cell, list) else [cell])) for cell in samples.columns[name]]
    for query, own in zip(samples.items, values, strict=True):
        if len(own) > 1:
            raise HaltwiseError(
                f"Expected one {name!r} for each query, but {query.text[:60]!r} has {sorted(own)[:4]}. If these are "
                "separate searches, add a column query_id."
            )
    return [next(iter(own), "") for own in values]


def _calibration_size(units: int, limit: RiskLimit) -> int:
    """Enough to see the tolerance's worth of losses 25 times, and up to 100 times where data are plenty."""
    if limit.per_class:
        return units // 3
    needed = max(25 / limit.tolerance, min(units / 10, 100 / limit.tolerance))
    return min(units // 3, round(needed))
