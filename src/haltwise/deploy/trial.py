"""Held-out data on which any stop rule can be tried. The certificate and the report both rest on one."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from haltwise.core.trace import Trace
from haltwise.deploy.fitted import Fitted
from haltwise.runtimes.base import Runner
from haltwise.stopping.rules import Rule

#: The reference at its fastest, and the batches on which to race it.
Race = tuple[Runner, Sequence[Any]]


class Outcome(NamedTuple):
    """What a rule does. A unit is an independent draw, and is one row unless it is a photo of several tiles."""

    #: Each row's exit, counting the kept ones.
    exits: Tensor
    #: Each unit's loss, counted from the reference's, and the mean exit of its rows.
    losses: Tensor
    depths: Tensor
    #: For a classifier, whether each answer differs from the reference's.
    changed: Tensor | None = None

    @classmethod
    def replayed(cls, rule: Rule, trace: Trace) -> "Outcome":
        exits, losses = rule.replay(trace)
        return cls(exits, losses, exits)

    @classmethod
    def joined(cls, parts: Sequence["Outcome"]) -> "Outcome":
        exits, losses, depths = (torch.cat(each) for each in zip(*(part[:3] for part in parts), strict=True))
        return cls(exits, losses, depths)


@dataclass(frozen=True)
class Findings:
    outcomes: Mapping[Rule, Outcome]
    #: The name of the measure of quality, and the reference's.
    metric: str
    reference: float
    #: What the units are grouped by, such as their class, and each unit's group.
    grouping: str
    groups: Sequence[str]


@dataclass(frozen=True)
class Example:
    """One unit as a person would look at it: `texts`, and named `pictures` or `curves`."""

    caption: str
    texts: Sequence[str] = ()
    pictures: Sequence[tuple[str, Image.Image]] = ()
    curves: Sequence[tuple[str, Tensor]] = ()


@dataclass(eq=False, kw_only=True)
class Trial(ABC):
    model: Fitted
    #: Reasons to doubt that these data stand for future ones.
    caveats: tuple[str, ...] = ()

    @property
    def loss(self) -> str:
        return self.model.certificate.loss

    @abstractmethod
    def keys(self) -> Sequence[bytes]:
        """A digest of each input that the units are made of."""

    @abstractmethod
    def run(self, rules: Sequence[Rule]) -> Findings: ...

    @abstractmethod
    def benchmark(self, batch_size: int) -> Race: ...

    @abstractmethod
    def example(self, unit: int, rule: Rule) -> Example: ...

    def concerns(self, outcome: Outcome, tolerance: float) -> list[str]:
        """Harm that the mean hides, in sentences."""
        return []


def binned(values: Tensor) -> list[str]:
    """For each of the `values`, the range of the quarter that it falls in."""
    numbers = values.double().round().cpu().numpy()
    bins = np.searchsorted(np.quantile(numbers, [0.25, 0.5, 0.75]), numbers)
    ends = {each: sorted({numbers[bins == each].min(), numbers[bins == each].max()}) for each in set(bins)}
    return [" to ".join(f"{end:g}" for end in ends[each]) for each in bins]
