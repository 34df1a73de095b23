"""What calibration data say of each rule, and the ledger that keeps them from being used unfairly."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import torch
from scipy.special import bdtrc
from torch import Tensor

from haltwise.inference.certificate import Certificate, Json
from haltwise.inference.errors import HaltwiseError
from haltwise.inference.metrics import CertifiedLoss, Metric
from haltwise.inference.progress import log
from haltwise.outputs.base import Groups
from haltwise.stopping.rules import Rule

#: A class is harmed if it loses this many times the tolerance, beyond what chance explains.
FAR_MORE = 3
#: In a small class that is hard to prove, so it also counts as harmed if it loses this many rows and this share.
HARMED_ROWS = 4
HARMED_SHARE = 0.2
#: The fields of a `Ledger` that hold the hashes of what was learned from.
LEARNED = ("trained_on", "distilled_on", "tuned_on")
HARM = "These classes lose far more than the tolerance to early exits: {}."


def short_hashes(hashes: Sequence[bytes]) -> Tensor:
    """Turn the first eight bytes of each hash into a number."""
    return torch.tensor([int.from_bytes(each[:8], signed=True) for each in hashes], dtype=torch.long)


class Tally(NamedTuple):
    """Records one rule's loss on each unit, the units at each kept exit, and the number of changed answers.

    A unit whose positions leave at several exits counts at each by its share.
    """

    losses: Tensor
    exits: Tensor
    changed: int = 0
    #: For a rule with stages in int8, the losses with all of them in float32, which is how torch runs it.
    in_float: Tensor | None = None
    #: By threshold, the share of the rows on which a probability has moved across it.
    decisions: Mapping[str, float] = {}


@dataclass(frozen=True)
class Design:
    """Says which calibration units are tested together.

    The first `distinct` units are distinct inputs that nothing learned from. Where inputs repeat, `rows` are the
    units of a random sample of the rows as they come, repeats kept.
    """

    distinct: int
    rows: Tensor | None = None

    @property
    def traffic(self) -> Tensor:
        """The units that stand for future rows."""
        return torch.arange(self.distinct) if self.rows is None else self.rows

    def tests(self, classes: Groups | None = None) -> dict[str, Tensor]:
        """Map the name of each test that a rule must pass to its units. Each of `classes` adds tests of its own.

        A rule passes only if all of its tests do, so each may be at the full level.
        """
        overall = {"samples": torch.arange(self.distinct)}
        if self.rows is not None:
            overall["rows, repeats kept"] = self.rows
        tests = dict(overall)
        if classes is not None:
            for name, units in overall.items():
                for index in classes.present:
                    tests[f"{name} of the class {classes.names[index]}"] = units[classes.holds(index)[units]]
        return tests


@dataclass(frozen=True, kw_only=True)
class Calibration:
    tallies: Mapping[Rule, Tally]
    design: Design
    loss: CertifiedLoss
    #: The reference's quality.
    metric: Metric
    reference: float
    #: Each unit's class, for outputs that have classes.
    classes: Groups | None = None
    #: The `short_hashes` of the inputs, sorted.
    hashes: Tensor = field(default_factory=lambda: short_hashes([]))
    #: The seed of the shuffle before each test.
    seed: int = 0
    #: What these data assume, and what in them speaks against relying on any result.
    caveats: tuple[str, ...] = ()
    doubts: tuple[str, ...] = ()

    def tests(self, per_class: bool) -> dict[str, Tensor]:
        return self.design.tests(self.classes if per_class else None)

    def harm(self, rule: Rule, tolerance: float) -> str | None:
        if self.classes is None:
            return None
        for units in self.design.tests().values():
            classes = replace(self.classes, index=self.classes.index[units])
            if harm := class_harm(classes, self.tallies[rule].losses[units], tolerance):
                return harm
        return None


def class_harm(classes: Groups, losses: Tensor, tolerance: float) -> str | None:
    """Name the classes that lose far more than the tolerance, or give None. `losses` (samples,) are from -1 to 1."""
    sizes = classes.totals(torch.ones(len(losses))).long().numpy()
    lost = classes.totals(losses).round().long().numpy()
    rate = min(FAR_MORE * tolerance, 0.5)
    chances = bdtrc(lost.clip(min=0) - 1, sizes, rate)
    is_proven = chances < 0.05 / max(int(np.count_nonzero(sizes)), 1)
    is_heavy = (lost >= HARMED_ROWS) & (lost >= max(HARMED_SHARE, rate) * sizes)
    harmed = [k for k in chances.argsort() if is_proven[k] or is_heavy[k]]
    return ", ".join(f"{classes.names[k]} ({lost[k]} of {sizes[k]})" for k in harmed[:8]) or None


@dataclass(eq=False)
class Ledger:
    """Remembers the `short_hashes` of what a model learned from and was calibrated on, and every attempt to certify.

    Models that come from one `fit` or `load` share it, so that an attempt counts whichever of them is kept.
    """

    trained_on: Tensor
    sets: list[Tensor] = field(default_factory=list)
    #: The caveats of each set.
    caveats: list[list[str]] = field(default_factory=list)
    attempts: list[Json] = field(default_factory=list)
    #: The unlabelled inputs that students learned from, beside the training data.
    distilled_on: Tensor = field(default_factory=lambda: short_hashes([]))
    #: Those of either kind that only ranked rules, so that a later fit can rank on them again.
    tuned_on: Tensor = field(default_factory=lambda: short_hashes([]))

    def merged(self, other: "Ledger") -> "Ledger":
        """Combine the records of two fits. A row stays a tuning row only if neither learned from it."""
        both = (self, other)
        used = [torch.cat([each.trained_on, each.distilled_on]) for each in both]
        learned = torch.cat([own[~torch.isin(own, each.tuned_on)] for own, each in zip(used, both, strict=True)])
        trained, distilled, tuned = (torch.cat([getattr(each, name) for each in both]).unique() for name in LEARNED)
        merged = Ledger(trained, distilled_on=distilled, tuned_on=tuned[~torch.isin(tuned, learned)])
        for each in both:
            places = list(map(merged.place_of, each.sets, each.caveats))
            attempts = [attempt | {"data": places[attempt["data"]]} for attempt in each.attempts]
            merged.attempts += [attempt for attempt in attempts if attempt not in merged.attempts]
        return merged

    def without_attempts(self) -> "Ledger":
        """Copy the ledger without its attempts, for a fit that asks another question than those attempts did."""
        return replace(self, sets=[], caveats=[], attempts=[])

    def knows(self, hashes: Sequence[bytes]) -> Tensor:
        """Mark the inputs that the model learned from."""
        return torch.isin(short_hashes(hashes), torch.cat([self.trained_on, self.distilled_on]))

    def share_within(self, hashes: Sequence[bytes]) -> float:
        """Compute the share of the training data, or of the unlabelled inputs if that is more, among these inputs."""
        given = short_hashes(hashes)
        return max(
            float(torch.isin(each, given).sum()) / max(len(each), 1) for each in (self.trained_on, self.distilled_on)
        )

    def has_seen(self, hashes: Sequence[bytes]) -> Tensor:
        """Mark the inputs that the model learned from or was calibrated on."""
        return self.knows(hashes) | self.has_tested(hashes)

    def has_tested(self, hashes: Sequence[bytes]) -> Tensor:
        """Mark the inputs that were in the calibration data of an earlier attempt."""
        return torch.isin(short_hashes(hashes), torch.cat([short_hashes([]), *self.sets]))

    def caveats_of(self, hashes: Sequence[bytes]) -> tuple[str, ...]:
        """Collect the caveats of the calibration sets that share an input with these."""
        numbers = short_hashes(hashes)
        found = []
        for known, caveats in zip(self.sets, self.caveats, strict=True):
            if torch.isin(numbers, known).any():
                found += caveats
        return tuple(dict.fromkeys(found))

    def place_of(self, hashes: Tensor, caveats: Sequence[str]) -> int:
        """Find a calibration set's number among the sets, to which it is added if it is new."""
        for place, known in enumerate(self.sets):
            if torch.equal(hashes, known):
                return place
        self.sets.append(hashes)
        self.caveats.append(list(caveats))
        return len(self.sets) - 1

    def count(self, certificate: Certificate, calibration: Calibration) -> Certificate:
        """Record an attempt, and return `certificate` with the confidence that all attempts on overlapping data leave.

        To ask the same of the very same losses, in the same order, is no new attempt.
        """
        losses = hashlib.sha256()
        for tally in calibration.tallies.values():
            losses.update(tally.losses.numpy().tobytes())
        place = self.place_of(calibration.hashes, calibration.caveats)
        aim = {"budget": certificate.budget} if certificate.budget else {"tolerance": certificate.tolerance}
        attempt = {"data": place, "loss": certificate.loss, **aim, "confidence": certificate.confidence}
        attempt["losses"] = losses.hexdigest()[:16]
        if attempt not in self.attempts:
            self.attempts.append(attempt)

        def is_related(other: Json) -> bool:
            return other["data"] == place or bool(torch.isin(self.sets[other["data"]], calibration.hashes).any())

        spent = [1 - each["confidence"] for each in self.attempts if is_related(each)]
        return replace(certificate, attempts=len(spent), overall_confidence=max(round(1 - sum(spent), 9), 0.0))


def unlearned(known: Tensor, noun: str, fewest: int) -> Tensor:
    """Find the units that a certificate may rest on, given which are `known` to the model, and refuse too few."""
    if known.any():
        log.info("Left out %d %s that were learned from.", known.sum(), noun)
    places = (~known).nonzero()[:, 0]
    if len(places) < fewest:
        raise HaltwiseError(
            f"Too few {noun} to certify on: expected at least {fewest}, but {len(places)} of the {len(known)} "
            "distinct ones are new. Pass data that fit did not train on."
        )
    return places
