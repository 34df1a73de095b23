"""What a model remembers of its data, so that it can be certified again: without them, and without cheating."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, compress
from typing import Any

import torch
from torch import Tensor

from haltwise.inference.errors import HaltwiseError
from haltwise.inference.progress import log
from haltwise.selection.bounds import Certificate


def digests(keys: Sequence[bytes]) -> Tensor:
    """Eight bytes of each key, as a number."""
    return torch.tensor([int.from_bytes(key[:8], signed=True) for key in keys], dtype=torch.long)


def unlearned(known: Tensor, noun: str, fewest: int) -> Tensor:
    """The places of the units that a certificate may rest on, given which of them are `known` to the model."""
    if known.any():
        log.info("Left out %d %s that fit learned from.", known.sum(), noun)
    if len(places := (~known).nonzero()[:, 0]) < fewest:
        raise HaltwiseError(
            f"Too few {noun} to certify on: expected at least {fewest}, but {len(places)} of the {len(known)} "
            "distinct ones are new. Pass data that fit did not train on."
        )
    return places


@dataclass(frozen=True)
class Evidence:
    """What the calibration data said of each rule of the shortlist."""

    #: (rules, units), counted from the reference's.
    losses: Tensor
    #: (rules, exits): the rows that left at each kept exit. (rules,): the answers that changed.
    exits: Tensor
    changed: Tensor
    #: The name of the measure of quality, and the reference's.
    metric: str
    reference: float
    #: The place of these data in the `Ledger`.
    data: int
    #: Of the rules that were raced, each by its place in the shortlist.
    timings: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)

    def settings(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if not isinstance(value, Tensor)}

    def tensors(self) -> dict[str, Tensor]:
        whole = self.losses.to(torch.int8)  # A classifier's losses take a quarter of the room so.
        losses = whole if torch.equal(whole.to(self.losses), self.losses) else self.losses
        return {"losses": losses, "exits": self.exits, "changed": self.changed}

    @classmethod
    def restore(cls, settings: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> "Evidence":
        return cls(tensors["losses"].float(), tensors["exits"], tensors["changed"], **settings)


@dataclass(eq=False)
class Ledger:
    """The `digests` of what a model learned from and of each set that it was calibrated on, and every attempt.

    Models that come from one `fit` or `load` share it, so that an attempt counts whichever of them is kept.
    """

    trained_on: Tensor
    sets: list[Tensor] = field(default_factory=list)
    caveats: list[list[str]] = field(default_factory=list)
    attempts: list[dict[str, Any]] = field(default_factory=list)

    def knows(self, keys: Sequence[bytes]) -> Tensor:
        """Which of `keys` the model learned from."""
        return torch.isin(digests(keys), self.trained_on)

    def has_tried(self, keys: Sequence[bytes]) -> Tensor:
        """Which of `keys` it was calibrated on."""
        return torch.isin(digests(keys), torch.cat([digests([]), *self.sets]))

    def caveats_of(self, keys: Sequence[bytes]) -> tuple[str, ...]:
        """Those of the calibration sets that share an input with `keys`."""
        shared = (torch.isin(digests(keys), known).any() for known in self.sets)
        return tuple(dict.fromkeys(chain(*compress(self.caveats, shared))))

    def place_of(self, keys: Sequence[bytes], caveats: Sequence[str]) -> int:
        numbers = digests(keys).unique()
        if not any(torch.equal(numbers, known) for known in self.sets):
            self.sets.append(numbers)
            self.caveats.append(list(caveats))
        return next(place for place, known in enumerate(self.sets) if torch.equal(numbers, known))

    def counted(self, certificate: Certificate, data: int, losses: Tensor) -> Certificate:
        """`certificate` as one of the attempts on data that overlap these.

        To ask the same of the very same `losses`, in the same order, is no new attempt.
        """
        aim = {"budget": certificate.budget} if certificate.budget else {"tolerance": certificate.tolerance}
        attempt = {"data": data, "loss": certificate.loss, **aim, "confidence": certificate.confidence}
        attempt["losses"] = hashlib.sha256(losses.numpy().tobytes()).hexdigest()[:16]
        if attempt not in self.attempts:
            self.attempts.append(attempt)
        related = [each for each in self.attempts if torch.isin(self.sets[each["data"]], self.sets[data]).any()]
        overall = max(round(1 - sum(1 - each["confidence"] for each in related), 9), 0.0)
        return replace(certificate, attempts=len(related), overall_confidence=overall)

    def settings(self) -> dict[str, Any]:
        return {"attempts": self.attempts, "caveats": self.caveats}

    def tensors(self) -> dict[str, Tensor]:
        return {"trained_on": self.trained_on} | {str(place): numbers for place, numbers in enumerate(self.sets)}

    @classmethod
    def restore(cls, settings: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> "Ledger":
        return cls(tensors["trained_on"], [tensors[str(place)] for place in range(len(tensors) - 1)], **settings)
