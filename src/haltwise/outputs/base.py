"""What the rest of haltwise needs to know of a kind of output."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from haltwise.core.loop import Policy
from haltwise.core.trace import Trace
from haltwise.inference.certificate import Json
from haltwise.inference.decoding import Decoder, Label
from haltwise.inference.metrics import CertifiedLoss, Metric
from haltwise.stopping.cost_aware import CostAware


@dataclass(frozen=True)
class OwnHead:
    """The head that the user's model came with. `logits` (samples, width) are for the first few training samples."""

    logits: Tensor
    names: Sequence[str] | None = None

    @property
    def width(self) -> int:
        return self.logits.shape[1]


class Family(NamedTuple):
    """One policy at any threshold: `policy(threshold)` stops where `scores` (samples, exits - 1) first reach it."""

    scores: Tensor
    policy: Callable[[float], Policy]

    @classmethod
    def of_prices(cls, learned: CostAware, trace: Trace) -> "Family":
        return cls(-learned.break_even(trace), lambda threshold: learned.at_price(-threshold))


@dataclass(frozen=True)
class Groups:
    """Each unit's place (units,) among `names`, or -1 for none. Only groups that `are_classes` are guarded."""

    title: str
    names: Sequence[str]
    index: Tensor
    are_classes: bool = False

    @classmethod
    def quartiles(cls, title: str, values: Tensor, digits: int = 0) -> "Groups":
        """By the quarter that each of the `values` falls in, named for its range."""
        numbers = values.double().round(decimals=digits).cpu().numpy()
        quarters = np.searchsorted(np.quantile(numbers, [0.25, 0.5, 0.75]), numbers)
        index = np.unique(quarters, return_inverse=True)[1]
        names = []
        for group in range(index.max() + 1):
            members = numbers[index == group]
            names.append(" to ".join(f"{end:g}" for end in sorted({members.min(), members.max()})))
        return cls(title, names, torch.from_numpy(index))


class Output(ABC):
    """`logits` are (samples, width). `targets` (samples, ...) come from labels or from the reference's logits."""

    #: The name under which it is saved.
    name: ClassVar[str]
    #: The quality that is reported and the loss that is certified: with labels, and without.
    labelled: ClassVar[tuple[Metric, CertifiedLoss]]
    unlabelled: ClassVar[tuple[Metric, CertifiedLoss]]

    decoder: Decoder
    #: Whether the last exit is the model's own head, and not one that haltwise fits.
    own: bool

    @classmethod
    @abstractmethod
    def of(cls, labels: Sequence[Label] | None, head: OwnHead | None) -> Self:
        """For these training labels, and the model's own head if it has one. One of the two is given."""

    @abstractmethod
    def settings(self) -> Json: ...

    @classmethod
    @abstractmethod
    def restore(cls, settings: Json) -> Self: ...

    @abstractmethod
    def targets(self, labels: Sequence[Label]) -> Tensor: ...

    @abstractmethod
    def recognises(self, labels: Sequence[Label]) -> bool:
        """Whether `labels` can be meant for this model at all."""

    @abstractmethod
    def answers(self, logits: Tensor) -> Tensor:
        """The targets that `logits` would get exactly right."""

    @abstractmethod
    def errors(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Each sample's error (samples,), in the unit of the tolerance."""

    @abstractmethod
    def soft_targets(self, teacher: Tensor | None, targets: Tensor | None) -> Tensor:
        """What heads learn from the reference's logits, from targets, or from both."""

    @abstractmethod
    def training_loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Each sample's loss (samples,), about in nats, for targets that are soft or not."""

    @abstractmethod
    def policies(self, exits: int) -> list[Policy]:
        """One untrained policy of each type that `families` gives, to be timed."""

    @abstractmethod
    def certainty(self, trace: Trace) -> Tensor:
        """How safe it looks (samples, exits - 1) to stop, whichever other exits are kept. Features are logits."""

    @abstractmethod
    def families(self, trace: Trace) -> list[Family]:
        """The policies worth trying on the exits of `trace`. They learn from no label."""

    @abstractmethod
    def groups(self, targets: Tensor, labelled: bool) -> Groups: ...

    @abstractmethod
    def check_reference(self, logits: Tensor, labels: Sequence[Label]) -> list[str]:
        """Doubts about a reference that gives these `logits`. Labels that cannot be meant for it are refused."""

    def logit_scale(self) -> tuple[float, float]:
        """The usual spread and centre of a logit, from which heads start."""
        return 1.0, 0.0

    def temperature(self, logits: Tensor, targets: Tensor) -> float:
        """What a head's logits should be divided by, going by these out-of-fold ones."""
        return 1.0

    def softened(self, logits: Tensor) -> Tensor:
        """A teacher's logits, as a student learns best from them."""
        return logits

    def figures(self, logits: Tensor, targets: Tensor) -> dict[str, float]:
        """What users of this kind expect beside the metric."""
        return {}

    def measures(self, labelled: bool) -> tuple[Metric, CertifiedLoss]:
        return self.labelled if labelled else self.unlabelled

    def quality(self, logits: Tensor, targets: Tensor) -> float:
        error = float(self.errors(logits, targets).double().mean())
        return 1 - error if self.labelled[0].higher_is_better else error

    def losses(self, logits: Tensor, reference: Tensor, targets: Tensor | None) -> Tensor:
        """What each sample (samples,) loses against the `reference` logits."""
        truth = self.answers(reference) if targets is None else targets
        return self.errors(logits, truth) - self.errors(reference, truth)

    def trace(
        self, logits: Sequence[Tensor], reference: Tensor, targets: Tensor | None, costs: Sequence[float]
    ) -> Trace:
        """With each exit's `logits` as features, and its `losses`."""
        losses = torch.stack([self.losses(each, reference, targets) for each in logits], dim=1)
        return Trace(losses, logits, torch.tensor(costs[: len(logits)], dtype=torch.float32))

    def changed(self, logits: Tensor, reference: Tensor) -> Tensor:
        return torch.from_numpy(self.decoder.changed(logits.numpy(), reference.numpy()))
