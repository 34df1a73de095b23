"""One class for each input, where the reference is a function, which may give scores and may fail."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from haltwise.core.trace import Trace
from haltwise.data.samples import Labels
from haltwise.inference.decoding import Label
from haltwise.inference.preprocessing import Items
from haltwise.outputs.base import Groups, crossed
from haltwise.outputs.classes import UNKNOWN
from haltwise.outputs.single_label import SMOOTHING, SingleLabel

#: The logit that stands for a function's answer, beside zeros.
CERTAIN = 10.0


@dataclass(frozen=True)
class Answer:
    """Holds a function's class for one input, or None if it failed, and any `scores` that it gave to classes."""

    label: Label | None = None
    scores: tuple[tuple[Label, float], ...] = ()

    def __str__(self) -> str:
        return "no answer" if self.label is None else str(self.label)


def are_probabilities(answers: Iterable[Answer]) -> bool:
    """Check that these answers have scores, all from 0 to 1. One outside shows that all are on another scale."""
    scores = [score for answer in answers for _, score in answer.scores]
    return bool(scores) and all(0 <= score <= 1 for score in scores)


class FunctionAnswers(SingleLabel):
    """A single-label output that imitates a function. Its labels are `Answer`s, with targets (samples, classes + 2).

    Those hold the probability that the function gave to each class, or 0; the most that any other label may have; and
    the class. That is `UNKNOWN` where the function failed, so that whatever a student answers there is an error.
    """

    def targets(self, labels: Labels, items: Items = ()) -> Tensor:
        targets = torch.zeros(len(labels), self.decoder.width + 2, dtype=torch.float64)
        targets[:, -1] = UNKNOWN
        if rows := [row for row, answer in enumerate(labels) if answer.label is not None]:
            targets[rows, -1] = self.classes.indices([labels[row].label for row in rows]).double()
        are_usable = are_probabilities(labels)
        scores = [dict(answer.scores) if are_usable else {} for answer in labels]
        places = self.classes.lookup([name for each in scores for name in each])
        for row, each in zip(targets.numpy(), scores, strict=True):
            # A label that is left out scores no more than the last that is named, and no more than what remains.
            row[-2] = max(min([1 - sum(each.values()), *each.values()]), 0)
            for name, score in each.items():
                column = -2 if places[name] == UNKNOWN else places[name]
                row[column] = max(row[column], score)
        return targets

    def is_wrong(self, logits: Tensor, targets: Tensor) -> Tensor:
        return self.answers(logits) != targets[:, -1]

    def errors(self, logits: Tensor, targets: Tensor) -> Tensor:
        if targets.ndim == 1:  # They are the `answers` of some logits.
            return super().errors(logits, targets)
        errors = self.is_wrong(logits, targets)
        return (errors | self._crossed(logits, targets, self.thresholds) if self.thresholds else errors).float()

    def changed_against(self, logits: Tensor, targets: Tensor) -> dict[str, Tensor]:
        """Do as `changed_decisions` does, against the function's scores. If it gave none, there are no decisions."""
        thresholds = self.reported_thresholds if targets[:, :-2].any() else ()
        return {str(each): self._crossed(logits, targets, [each]) for each in thresholds}

    def reference_probabilities(self, reference: Tensor, targets: Tensor | None) -> Tensor | None:
        assert targets is not None
        is_scored = targets[:, :-2].any(1, keepdim=True)
        return self._spread(targets).where(is_scored, torch.nan) if is_scored.any() else None

    def soft_targets(self, teacher: Tensor | None, targets: Tensor | None) -> Tensor:
        """Make targets of the function's scores, or else of its class. Where it failed, they are uniform."""
        if targets is None:
            return super().soft_targets(teacher, None)
        width = self.decoder.width
        classes = targets[:, -1:].long()
        stated = (1 - SMOOTHING) * F.one_hot(classes[:, 0].clamp(min=0), width) + SMOOTHING / width
        scored = F.normalize(self._spread(targets), p=1)
        is_usable = targets[:, :-2].any(1, keepdim=True) & (scored.argmax(1, keepdim=True) == classes)
        return scored.where(is_usable, stated).where(classes != UNKNOWN, 1 / width)

    def training_loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        is_soft = targets.shape[1:] != (self.decoder.width + 2,)
        return super().training_loss(logits, targets if is_soft else self.soft_targets(None, targets))

    def temperature(self, logits: Tensor, targets: Tensor) -> float:
        known = targets[:, -1] != UNKNOWN
        return super().temperature(logits[known], targets[known, -1].long()) if known.any() else 1.0

    def changes(self, trace: Trace) -> Tensor:
        """Say where each exit differs from the function, whose answers are the targets: those are the losses."""
        return trace.losses

    def groups(self, targets: Tensor, labelled: bool) -> Groups:
        return super().groups(targets[:, -1].long(), labelled)

    def deferring_trace(self, logits: Sequence[Tensor], targets: Tensor, costs: Sequence[float]) -> Trace:
        """Trace the students' exits and then the function's, which loses nothing whatever it answers."""
        losses = [*(self.errors(each, targets) for each in logits), torch.zeros(len(targets))]
        return Trace(torch.stack(losses, 1), [*logits, self.certain(targets)], torch.tensor(costs))

    def certain(self, targets: Tensor) -> Tensor:
        """Make logits that stand for the function's classes in a trace. They are never served."""
        return CERTAIN * F.one_hot(targets[:, -1].long().clamp(min=0), self.decoder.width).float()

    def _crossed(self, logits: Tensor, targets: Tensor, thresholds: Sequence[float]) -> Tensor:
        """Mark the decisions that differ from the function's. One that its scores leave open counts as changed."""
        return crossed(F.pad(self.probabilities(logits), (0, 1)), targets[:, :-1], thresholds)

    def _spread(self, targets: Tensor) -> Tensor:
        """Share what the function's probabilities leave of 1 among the classes that it did not score."""
        given = targets[:, :-2].float()
        others = given == 0
        return given + others * (1 - given.sum(1, keepdim=True)).clamp(min=0) / others.sum(1, keepdim=True).clamp(min=1)
