"""What the rest of haltwise needs to know of a kind of output."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from haltwise.core.loop import Policy
from haltwise.core.trace import JointTrace, Trace
from haltwise.data.samples import Labels
from haltwise.inference.certificate import Json
from haltwise.inference.decoding import Decoder
from haltwise.inference.metrics import CertifiedLoss, Metric
from haltwise.inference.preprocessing import Items, Preprocessor, TextPreprocessor
from haltwise.inference.ragged import Indices, PerSample, Ragged, laid_out, values_of
from haltwise.stopping.cost_aware import CostAware
from haltwise.stopping.rules import best_factor

#: Some of the samples, or all.
Chosen = Indices | slice
#: How often decisions at these probabilities change is always reported.
REPORTED_THRESHOLDS = (0.9, 0.99)
#: To reach the reference's scale, an exit's logits grow or shrink by this factor at most.
MOST_STRETCH = 10


@dataclass(frozen=True)
class OwnHead:
    """The head that the user's model came with. `logits` (samples, width) are for the first few training samples."""

    logits: Tensor
    names: Sequence[str] | None = None
    #: Whether its owner's library puts a sigmoid on the logits.
    sigmoid: bool = False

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
    """Each unit's place (units,) among `names`, or -1 for none. Only groups that `are_classes` are guarded.

    Where a unit may be in several, `index` is (units, most), filled up with -1.
    """

    title: str
    names: Sequence[str]
    index: Tensor
    are_classes: bool = False

    @classmethod
    def of_members(cls, title: str, names: Sequence[str], members: Tensor) -> "Groups":
        """Make one group of each class, from flags (units, classes) that say which units are in it."""
        most = max(int(members.sum(1).max()), 1)
        is_member, index = members.byte().topk(most)
        return cls(title, names, index.where(is_member.bool(), -1), are_classes=True)

    @property
    def present(self) -> list[int]:
        """The groups that have a unit."""
        return list(self.index[self.index >= 0].unique().tolist())

    def holds(self, group: int) -> Tensor:
        """Flag the units (units,) that are in `group`. Group -1 holds those that are in no other."""
        index = self.index.view(len(self.index), -1)
        return (index == group).any(1) if group >= 0 else (index < 0).all(1)

    def totals(self, values: Tensor) -> Tensor:
        """Add up `values` (units,) for each group."""
        index = self.index.view(len(self.index), -1)
        return index[index >= 0].bincount(values.double()[:, None].expand(index.shape)[index >= 0], len(self.names))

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


class ClassScore(NamedTuple):
    """A label or a type of entity: how often it truly occurs, and its F1 over all samples."""

    name: str
    occurrences: int
    f1: float


class Output(ABC):
    """`logits` are (samples, width). `targets` (samples, ...) come from labels or from the reference's logits.

    Where a sample has several positions, both are `Ragged`. What heads learn from then has a row for each position.
    """

    #: The name under which it is saved.
    name: ClassVar[str]
    #: The quality that is reported and the loss that is certified: with labels, and without.
    labelled: tuple[Metric, CertifiedLoss]
    unlabelled: tuple[Metric, CertifiedLoss]
    #: What turns its texts into the model's inputs.
    text_preprocessor: ClassVar[type[TextPreprocessor]] = TextPreprocessor
    #: Whether an answer can be the reference's exactly, so that it needs no label to be known to lose nothing.
    is_discrete: ClassVar[bool] = True

    decoder: Decoder
    #: Whether the last exit is the model's own head, and not one that haltwise fits.
    own: bool
    #: A sample is wholly lost if one of its probabilities moves across one of these.
    thresholds: tuple[float, ...] = ()

    @classmethod
    @abstractmethod
    def of(cls, labels: Labels | None, head: OwnHead | None) -> Self:
        """Make the output for these training labels and the model's own head. At least one of the two is given."""

    @abstractmethod
    def settings(self) -> Json: ...

    @classmethod
    @abstractmethod
    def restore(cls, settings: Json) -> Self: ...

    @abstractmethod
    def targets(self, labels: Labels, items: Items = ()) -> PerSample:
        """Turn the `labels` of those `items` into targets."""

    @abstractmethod
    def recognises(self, labels: Labels) -> bool:
        """Decide whether `labels` can be meant for this model at all."""

    @abstractmethod
    def answers(self, logits: PerSample) -> PerSample:
        """Give the targets that `logits` would get exactly right."""

    @abstractmethod
    def errors(self, logits: PerSample, targets: PerSample) -> Tensor:
        """Measure each sample's error (samples,), in the unit of the tolerance."""

    @abstractmethod
    def soft_targets(self, teacher: Tensor | None, targets: Tensor | None) -> Tensor:
        """Make what heads learn from, out of the reference's logits, the targets, or both."""

    @abstractmethod
    def training_loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Compute each sample's loss (samples,), about in nats, for targets that are soft or not."""

    @abstractmethod
    def policies(self, exits: int) -> list[Policy]:
        """Make one untrained policy of each type that `families` gives, to be timed."""

    @abstractmethod
    def families(self, trace: Any) -> list[Family]:
        """Fit the policies that are worth trying on the exits of `trace`. They learn from no label."""

    @abstractmethod
    def groups(self, targets: PerSample, labelled: bool) -> Groups: ...

    @abstractmethod
    def check_reference(self, logits: PerSample, labels: Labels, items: Items = ()) -> list[str]:
        """List doubts about a reference that gives these `logits`, and refuse labels that cannot be meant for it."""

    @property
    def has_soft_answers(self) -> bool:
        """Whether `answers` are the reference's odds, so that the loss without labels estimates the loss with them."""
        return False

    def certainty(self, trace: Trace) -> Tensor:
        """Score how safe it looks (rows, exits - 1) to stop, whichever other exits are kept."""
        return self.families(trace)[0].scores

    def use(self, preprocessor: Preprocessor) -> None:  # noqa: B027 - most outputs do not depend on it.
        """Take note of the one that the model is fed by."""

    def tune(self, logits: PerSample, targets: PerSample) -> None:  # noqa: B027 - most have nothing to choose.
        """Choose how a new head's logits become answers, going by these held-out ones."""

    def features(self, logits: PerSample) -> Tensor:
        """Turn logits into what a policy sees (rows, ...)."""
        features: Tensor = logits
        return features

    def running(self, policy: Policy) -> Policy:
        """Adapt a `policy` that reads `features`, so that it runs on a batch's logits."""
        return policy

    def logit_scale(self) -> tuple[float, float]:
        """Give the usual spread and centre of a logit, from which heads start."""
        return 1.0, 0.0

    def temperature(self, logits: Tensor, targets: Tensor) -> float:
        """Find what a head's logits should be divided by, going by these held-out ones."""
        return 1.0

    @property
    def boundary(self) -> float:
        """The logit from which all others can be stretched without changing an answer."""
        return 0.0

    def stretched(self, logits: Tensor, factor: float) -> Tensor:
        """Make the same answers surer, by a `factor` over 1, or less sure."""
        return logits * factor + self.boundary * (1 - factor)

    def policy_temperatures(self, trace: Trace) -> list[float]:
        """Find for each early exit what to divide its logits by, so that they are no surer than it is right.

        Exits answer on the reference's scale, which is often too sure for a policy to tell easy rows from hard ones.
        """
        answers = self.answers(trace.features[-1][self.enough_rows])

        def temperature(logits: Tensor) -> float:
            def loss(divisor: float) -> float:
                cooled = self.stretched(logits, 1 / divisor)
                # One row's weight goes to other rows' answers. Else an exit that never errs here would stay so sure
                # that its probabilities all round to 1.
                smoothing = self.training_loss(cooled, answers.roll(1, 0)) / len(answers)
                return float((self.training_loss(cooled, answers) + smoothing).nan_to_num(0, 0).mean())

            return round(best_factor(loss, 1, MOST_STRETCH), 1)

        return [temperature(logits[self.enough_rows]) for logits in trace.features[:-1]]

    @property
    def enough_rows(self) -> slice:
        """The rows that one factor is fitted on: all, unless there are so many labels that this would be slow."""
        return slice(max(500_000 // self.decoder.width, 256))

    def probabilities(self, logits: Tensor) -> Tensor:
        """Give each label's probability (samples, labels) as it is served, if the decoder `has_probabilities`."""
        return torch.from_numpy(self.decoder.probabilities(logits.float().numpy(force=True)))

    def reference_probabilities(self, reference: PerSample, targets: PerSample | None) -> Tensor | None:
        """Give the probabilities that exits are to match, from the `reference` logits. Not every output has any."""
        return self.probabilities(reference) if self.decoder.has_probabilities else None

    def changed_decisions(self, logits: PerSample, reference: PerSample) -> dict[str, Tensor]:
        """Flag, for each threshold that is reported, the samples (samples,) on which a probability crosses it."""
        if not self.decoder.has_probabilities:
            return {}
        ours, theirs = self.probabilities(logits), self.probabilities(reference)
        return {str(each): crossed(ours, theirs, [each]) for each in self.reported_thresholds}

    def upsets(self, logits: Tensor, reference: Tensor) -> Tensor:
        """Flag the samples (samples,) on which a decision changes that is reported, but that no loss counts."""
        uncertified = [each for each in REPORTED_THRESHOLDS if each not in self.thresholds]
        return crossed(self.probabilities(logits), self.probabilities(reference), uncertified)

    @property
    def reported_thresholds(self) -> list[float]:
        return sorted({*REPORTED_THRESHOLDS, *self.thresholds})

    def changes(self, trace: Trace) -> Tensor:
        """Measure what each exit loses (samples, exits) against the last one's answers, as policies learn from it."""
        return self.trace(trace.features, trace.features[-1], None, trace.costs.tolist()).losses

    def softened(self, logits: Tensor) -> Tensor:
        """Rescale a teacher's logits so that a student learns best from them."""
        return logits

    def figures(self, logits: PerSample, targets: PerSample) -> dict[str, float]:
        """Compute the figures that users of this kind of output expect beside the metric."""
        return {}

    def class_scores(self, logits: PerSample, targets: PerSample) -> list[ClassScore]:
        """Score each class apart, where an answer holds several."""
        return []

    def measures(self, labelled: bool) -> tuple[Metric, CertifiedLoss]:
        return self.labelled if labelled else self.unlabelled

    def quality(self, logits: PerSample, targets: PerSample) -> float:
        error = float(self.errors(logits, targets).double().mean())
        return 1 - error if self.labelled[0].higher_is_better else error

    def losses(self, logits: PerSample, reference: PerSample, targets: PerSample | None) -> Tensor:
        """Measure what each sample (samples,) loses against the `reference` logits."""
        truth = self.answers(reference) if targets is None else targets
        losses = self.errors(logits, truth) - self.errors(reference, truth)
        return self._with_decisions(losses, logits, reference)

    def _with_decisions(self, losses: Tensor, logits: PerSample, reference: PerSample) -> Tensor:
        """Take the greater of each loss and a changed decision, so that the mean bounds both.

        Logits that are not finite are served as no answer, and so are lost whichever is the greatest.
        """
        if not self.decoder.has_probabilities:
            return losses
        losses = losses.where(logits.amax(1).isfinite() | ~reference.amax(1).isfinite(), 1)
        if not self.thresholds:
            return losses
        return losses.maximum(crossed(self.probabilities(logits), self.probabilities(reference), self.thresholds))

    def changed(self, logits: PerSample, reference: PerSample) -> Tensor:
        return torch.from_numpy(self.decoder.changed(logits.numpy(), reference.numpy()))

    def differs(self, logits: PerSample, reference: PerSample) -> Tensor:
        """Flag the samples whose answer differs from the reference's in anything that a label could count."""
        return self.changed(logits, reference)

    def trace(
        self,
        logits: Sequence[PerSample],
        reference: PerSample,
        targets: PerSample | None,
        costs: Sequence[float],
        lacks_label: Tensor | None = None,
    ) -> Trace:
        """Trace each exit's `logits`. Where a sample `lacks_label`, any difference counts as the greatest loss."""
        truth = self.answers(reference) if targets is None else targets
        baseline = self.errors(reference, truth)

        def judge(given: PerSample, samples: Chosen) -> Tensor:
            losses = self.errors(given, truth[samples]) - baseline[samples]
            if lacks_label is not None:
                losses = self.differs(given, reference[samples]).to(losses).where(lacks_label[samples], losses)
            return self._with_decisions(losses, given, reference[samples])

        return self.judged(logits, judge, costs)

    def judged(
        self, logits: Sequence[PerSample], judge: Callable[[PerSample, Chosen], Tensor], costs: Sequence[float]
    ) -> Trace:
        """Make a trace whose losses are what `judge` gives for some samples' logits."""
        losses = torch.stack([judge(each, slice(None)) for each in logits], dim=1)
        features = list(map(self.features, logits))
        shares = torch.tensor(costs[: len(logits)], dtype=torch.float32)
        if not isinstance(logits[0], Ragged):
            return Trace(losses, features, shares)

        def judge_mixed(given: Ragged, exits: Indices, samples: Indices) -> Tensor:
            return judge(as_tensors(self.decoder.settled(given.numpy(), exits)), samples)

        return JointTrace(losses, features, shares, logits, judge_mixed)

    def served(self, trace: Trace, exits: Tensor) -> PerSample:
        """Give the logits that are answered if the rows of a `trace` leave at `exits`."""
        if not isinstance(trace, JointTrace):
            return torch.stack(list(trace.features))[exits, torch.arange(len(exits))]
        logits, taken = trace.served(exits, np.arange(len(trace)))
        return as_tensors(self.decoder.settled(logits.numpy(), taken))


def as_tensors(arrays: PerSample) -> PerSample:
    return laid_out(torch.from_numpy(values_of(arrays)), arrays)


def crossed(ours: Tensor, theirs: Tensor, thresholds: Sequence[float]) -> Tensor:
    """Find the samples on which any label's probabilities (samples, labels) lie on two sides of any threshold."""
    # In float64, as Python compares a served score.
    levels = torch.tensor(thresholds, dtype=torch.float64, device=ours.device)
    return ((ours[..., None] > levels) != (theirs[..., None] > levels)).flatten(1).any(1)


def shares_of(flags: Mapping[str, Tensor], units: Tensor | slice = slice(None)) -> dict[str, float]:
    """Turn each named set of flags (units,) into the share of those `units` that have theirs set."""
    return {name: float(each[units].double().mean()) for name, each in flags.items()}


def f1(shared: Tensor, given: Tensor, wanted: Tensor) -> Tensor:
    """Compute the F1 of two sets of those sizes, with so many `shared` members. Two empty sets have an F1 of 1."""
    total = given + wanted
    return (2 * shared / total.clamp(min=1)).where(total > 0, 1).float()
