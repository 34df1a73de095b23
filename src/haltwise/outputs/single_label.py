"""One class for each input."""

import math
from collections.abc import Sequence
from dataclasses import asdict
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from haltwise.core.loop import Policy
from haltwise.core.trace import Trace
from haltwise.inference.certificate import Json
from haltwise.inference.decoding import Label, LabelDecoder
from haltwise.inference.errors import HaltwiseError
from haltwise.inference.metrics import ACCURACY, ACCURACY_DROP, AGREEMENT, CHANGED
from haltwise.inference.preprocessing import Items
from haltwise.outputs.base import Family, Groups, Output, OwnHead
from haltwise.outputs.classes import Classes, class_names, match_classes
from haltwise.stopping.cost_aware import CostAware
from haltwise.stopping.rules import Confidence, Entropy, Patience, fit_temperature, normalised_entropy, top_probability

SMOOTHING = 0.1
#: A teacher's logits are scaled so that its first class typically leads by no more than this.
TEACHER_MARGIN = 3.0


class SingleLabel(Output):
    name = "single-label"
    labelled = ACCURACY, ACCURACY_DROP
    unlabelled = AGREEMENT, CHANGED
    decoder: LabelDecoder

    def __init__(self, classes: Classes) -> None:
        self.classes = classes
        self.decoder = LabelDecoder(classes.names)
        self.own = classes.own

    @classmethod
    def of(cls, labels: Sequence[Label] | None, head: OwnHead | None) -> Self:
        if head is None:
            return cls(Classes(class_names(labels or ()), own=False))
        if labels is not None:
            return cls(match_classes(labels, head.width, head.names or (), head.logits.argmax(1)))
        if head.logits.min() >= 0 and head.logits.max() <= 1 and (head.logits > 0.5).sum(1).max() > 1:
            raise HaltwiseError(
                "Expected one class for each input, but the model gives several a probability over a half, as a "
                "multi-label head does. Pass --output multi-label or, if only the likeliest counts, return its logits."
            )
        return cls(Classes(head.names or list(range(head.width)), own=True))

    def settings(self) -> Json:
        return asdict(self.classes)

    @classmethod
    def restore(cls, settings: Json) -> Self:
        return cls(Classes(**settings))

    def targets(self, labels: Sequence[Label], items: Items = ()) -> Tensor:
        return self.classes.indices(labels)

    def recognises(self, labels: Sequence[Label]) -> bool:
        return self.classes.recognise(labels)

    def answers(self, logits: Tensor) -> Tensor:
        return torch.from_numpy(self.decoder.classes)[logits.argmax(1)]

    def errors(self, logits: Tensor, targets: Tensor) -> Tensor:
        return (self.answers(logits) != targets).float()

    def soft_targets(self, teacher: Tensor | None, targets: Tensor | None) -> Tensor:
        """Average teacher and smoothed labels. Following the teacher where it errs keeps answers from changing."""
        parts = [] if teacher is None else [teacher.softmax(1)]
        if targets is not None:
            classes = self.decoder.width
            parts.append((1 - SMOOTHING) * F.one_hot(targets, classes) + SMOOTHING / classes)
        return torch.stack(parts).mean(0)

    def training_loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(logits.float(), targets, reduction="none")

    def temperature(self, logits: Tensor, targets: Tensor) -> float:
        return fit_temperature(logits, targets)

    def softened(self, logits: Tensor) -> Tensor:
        """Shrink logits whose probabilities are all near 0 or 1, which would hide what the teacher finds hard."""
        first, second = logits.topk(2).values.T
        return logits / max(float((first - second).nanmedian()) / TEACHER_MARGIN, 1)

    def policies(self, exits: int) -> list[Policy]:
        return [Confidence(0.5), Entropy(0.5), Patience(2), CostAware(0.1, [1.0] * exits)]

    def certainty(self, trace: Trace) -> Tensor:
        """Score exits by a learned risk, since at one probability int8 errs far less than a student."""
        return -self._learned(trace, self.policy_temperatures(trace)).break_even(trace)

    def families(self, trace: Trace) -> list[Family]:
        temperatures = self.policy_temperatures(trace)
        seen = [logits / each for logits, each in zip(trace.features, temperatures, strict=False)]
        entropies = torch.stack(list(map(normalised_entropy, seen)), 1)
        confidences = torch.stack(list(map(top_probability, seen)), 1).nan_to_num(0)
        learned = self._learned(trace, temperatures)
        families = [
            Family(confidences, lambda threshold: Confidence(threshold, temperatures)),
            Family(-entropies, lambda threshold: Entropy(-threshold, temperatures)),
            Family.of_prices(learned, trace),
        ]
        if trace.exits > 2:
            families.append(Family.of_prices(learned.expecting_exits(), trace))
            families.append(Family(_streaks(trace), lambda threshold: Patience(math.ceil(threshold))))
        return families

    def _learned(self, trace: Trace, temperatures: Sequence[float]) -> CostAware:
        return CostAware.fit(trace, changes=self.changes(trace), temperature=temperatures)

    def groups(self, targets: Tensor, labelled: bool) -> Groups:
        return self.classes.groups(targets, labelled)

    def check_reference(self, logits: Tensor, labels: Sequence[Label], items: Items = ()) -> list[str]:
        return self.classes.check_answers(self.answers(logits), labels)


def _streaks(trace: Trace) -> Tensor:
    """Count how many exits in a row (samples, exits - 1) have given each early exit's class."""
    answers = [logits.argmax(1) for logits in trace.features[:-1]]
    streaks = [torch.ones(len(trace))]
    for t in range(1, len(answers)):
        streaks.append(streaks[-1] * (answers[t] == answers[t - 1]) + 1)
    return torch.stack(streaks, 1)
