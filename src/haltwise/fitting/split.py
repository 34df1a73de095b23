"""Splitting the data into calibration, tuning and training rows, before anything is learned.

Nothing learns from the tuning rows, on which plans are ranked, and nothing at all depends on the calibration rows.
"""

import hashlib
import random
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from haltwise.data.augmentation import rewritten
from haltwise.data.samples import Samples
from haltwise.data.tables import as_text
from haltwise.inference.errors import HaltwiseError, suggest
from haltwise.inference.progress import log
from haltwise.inference.ranking import Query
from haltwise.outputs.base import Groups
from haltwise.selection.bounds import RiskLimit
from haltwise.selection.calibration import Design, Ledger, short_hashes, unlearned

MIN_TRAINING = 30
MIN_CALIBRATION = 15
#: The sample of the rows as they come is at most this many times as large as that of distinct inputs.
ROWS_PER_DISTINCT = 3
#: Data that hold more than this share of what a model learned from are taken for those that it was fitted on.
TRAINING_DATA = 0.5
#: Calibration data should show the tolerance's worth of losses so many times, and up to so many where data are plenty.
NEEDED_LOSSES = 25
PLENTY_LOSSES = 100
#: Up to this share of the other rows rank the plans. A new final head is part of the reference, so it keeps more.
TUNING_SHARE = 1 / 3
TUNING_SHARE_WITH_NEW_HEAD = 1 / 5
MOST_TUNING = 4000


class Units(NamedTuple):
    """Calibration samples, no two alike in both input and label, and which of them each test takes."""

    samples: Samples
    design: Design

    def first(self, count: int, seed: int) -> "Units":
        """Keep the first `count` distinct units, and the same share of the rows as they come."""
        distinct, rows = self.design.distinct, self.design.rows
        if count >= distinct or rows is None:
            return self if count >= distinct else Units(self.samples.take(range(count)), Design(count))
        # Every row stays with the same chance. A unit's first row stays with that unit, which saves work.
        firsts = {place for place in one_of_each(range(len(rows)), rows.tolist()) if rows[place] < distinct}
        copies = _drawn((place for place in range(len(rows)) if place not in firsts), count / distinct, seed)
        kept = [*(place for place in sorted(firsts) if rows[place] < count), *copies]
        return _units(self.samples, self.samples.hashes(), list(range(count)), rows[kept].tolist(), seed)


class Split(NamedTuple):
    """The rows of a fit, divided by their use.

    Heads learn from the first `training` rows. Students learn from those, the others, and the `unlabelled` ones.
    """

    calibration: Units
    tuning: Samples
    training: Samples
    unlabelled: Samples
    #: The rows of the data that the `tuning` rows are, or that they were edited from.
    tuning_sources: Samples
    #: The hashes of all inputs that nothing may learn from.
    unseen: set[bytes]
    #: Whether the user gave the calibration data apart.
    is_given: bool


def set_aside(
    data: Samples,
    calibration: Samples | None,
    limit: RiskLimit,
    seed: int,
    group: str | None = None,
    ledger: Ledger | None = None,
) -> tuple[Samples, Units]:
    """Split off the calibration data. The rest are shuffled, with related rows side by side.

    Rows are related if they are copies or, with `group`, have one value in that column. No input of the distinct
    calibration samples is among the rest, or was learned from by the earlier fits of the `ledger`.
    """
    hashes = data.hashes()
    groups: Sequence[Hashable] = groups_of(data, group) if group else hashes
    related = _related(groups, seed)
    if calibration is None:
        size = _calibration_size(len(related), limit)
        if ledger:
            related, size = _unused_first(related, size, data, ledger, group, limit)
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
        units = draw_units(calibration, ledger, seed, group)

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


def split_tuning(rest: Samples, count: int, group: str | None, ledger: Ledger) -> tuple[Samples, Samples]:
    """Split `rest` into about `count` tuning rows, which no earlier fit learned from, and training rows.

    Rows keep the roles that they had in the `ledger`, as far as they can, since their answers are then in the cache.
    """
    hashes = rest.hashes()
    groups = groups_of(rest, group) if group else hashes
    was_tuning = torch.isin(short_hashes(hashes), ledger.tuned_on)
    was_learned = is_known(rest, ledger, group) & ~was_tuning
    order = (2 * was_learned + ~was_tuning).argsort(stable=True)
    tuning = order[: min(count, int((~was_learned).sum()))].tolist()
    held = {*(hashes[row] for row in tuning), *(groups[row] for row in tuning)}
    order = (~was_learned).argsort(stable=True)
    training = [row for row in order.tolist() if hashes[row] not in held and groups[row] not in held]
    if not (len(tuning) >= min(count, MIN_CALIBRATION) and training):
        raise HaltwiseError(
            f"Too few samples: expected some to rank the plans on and others to train on, but got {len(tuning)} and "
            f"{len(training)}. Pass more data that are unrelated, and that no earlier fit learned from."
        )
    return rest.take(tuning), rest.take(training)


def tuning_size(rows: int, has_new_head: bool) -> int:
    """Count how many of the `rows` that do not calibrate may rank the plans."""
    return min(round(rows * (TUNING_SHARE_WITH_NEW_HEAD if has_new_head else TUNING_SHARE)), MOST_TUNING)


def fresh_texts(tuning: Samples, unlabelled: Samples, unseen: set[bytes], seed: int, ledger: Ledger) -> Samples:
    """Find texts to rank on in place of `tuning` rows that the reference may have been trained on.

    Its early layers seem surer on those than they will be. The texts are `unlabelled` ones or, failing that, edits.
    Those that the fits of the `ledger` ranked on serve again, since students may have learned from all the others.
    """
    unlabelled = new_inputs(unlabelled, unseen)
    hashes = unlabelled.hashes()
    [again] = torch.isin(short_hashes(hashes), ledger.tuned_on).nonzero().T
    [unused] = (~ledger.knows(hashes)).nonzero().T
    rows = torch.cat([again, unused[: len(unused) // 2]])
    if len(rows) >= len(tuning) or len(again) > len(tuning) / 2:
        return unlabelled.take(rows[: len(tuning)].tolist())
    edits = new_inputs(Samples("text", rewritten(tuning.items, random.Random(seed))), unseen)
    return edits if len(edits) > len(tuning) / 2 else tuning


def new_inputs(samples: Samples, unseen: set[bytes]) -> Samples:
    """Keep one of each input whose hash is not `unseen`."""
    hashes = samples.hashes()
    return samples.take(one_of_each((row for row in range(len(samples)) if hashes[row] not in unseen), hashes))


def draw_units(samples: Samples, ledger: Ledger | None, seed: int, group: str | None) -> Units:
    """Draw the units of data that are all for calibration, leaving out what the `ledger` says was learned from."""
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
            # These are the data of fit. Those that no attempt has used make this a first one, if they are enough.
            tested = ledger.has_tested([hashes[row] for row in new])
            if tested.sum() <= len(new) / 2:
                new = [row for row, is_tested in zip(new, tested, strict=True) if not is_tested]
            # Here a learned input is no new draw. Its copies count as in `set_aside`.
            copies = sorted({*rows} - {*distinct})
            rows = new + _drawn(copies, len(new) / len(distinct), seed)
        distinct = new
    return _units(samples, hashes, distinct, rows, seed)


def learned_hashes(samples: Samples, group: str | None) -> list[bytes]:
    """Hash each input and each group, by which later data are recognised as learned from."""
    names = [(group, str(value)) for value in groups_of(samples, group)] if group else []
    return samples.hashes() + Samples("text", names).hashes()


def is_known(samples: Samples, ledger: Ledger, group: str | None) -> torch.Tensor:
    """Flag the samples whose input, or whose group, was learned from."""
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
    """Make calibration units of the places `distinct` and `rows` in `data`. A copy of an earlier unit is that unit."""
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
    """Keep the first of `rows` for each key, since copies would pass for further evidence."""
    first: dict[Hashable, int] = {}
    for row in rows:
        first.setdefault(keys[row], row)
    return list(first.values())


def _drawn(copies: Iterable[int], share: float, seed: int) -> list[int]:
    chance = random.Random(f"copies {seed}")
    return [row for row in copies if chance.random() < share]


def _related(keys: Iterable[Hashable], seed: int) -> list[list[int]]:
    """Gather the rows that share each key, all in random order. More data leave the order of these keys as it is."""
    rows = defaultdict(list)
    for index, key in enumerate(keys):
        rows[key].append(index)
    chance = random.Random(seed)
    order = sorted(rows, key=lambda key: hashlib.sha256(ascii((seed, key)).encode()).digest())
    return [chance.sample(rows[key], len(rows[key])) for key in order]


def _unused_first(
    related: list[list[int]], size: int, data: Samples, ledger: Ledger, group: str | None, limit: RiskLimit
) -> tuple[list[list[int]], int]:
    """Put first the related rows that are to calibrate, and count them.

    They are those that nothing has used, if there are half as many as are wanted. Otherwise those of earlier attempts
    are used again, which costs confidence.
    """
    known = is_known(data, ledger, group).tolist()
    tested = ledger.has_tested(data.hashes()).tolist()
    parts: list[list[list[int]]] = [[], [], []]
    unused, spent, learned = parts
    for rows in related:
        parts[2 if any(known[row] for row in rows) else any(tested[row] for row in rows)].append(rows)
    if len(unused) >= max(size / 2, limit.fewest_samples):
        return [*unused, *spent, *learned], min(size, len(unused))
    return [*spent, *unused, *learned], min(size, len(spent) + len(unused))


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
    """Choose how many of so many `units` calibrate: never more than a third."""
    if limit.per_class:
        return units // 3
    needed = max(NEEDED_LOSSES / limit.tolerance, min(units / 10, PLENTY_LOSSES / limit.tolerance))
    return min(units // 3, round(needed))
