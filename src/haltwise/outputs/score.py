"""One logit for each input: a number to regress, or the probability of yes."""

import math
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Self

import numpy as np
import torch
import torch.nn.functional as F
from scipy.stats import rankdata
from torch import Tensor

from haltwise.core.loop import Policy
from haltwise.core.trace import Trace
from haltwise.data.samples import check_commas
from haltwise.inference.certificate import Json
from haltwise.inference.decoding import Label, ScoreDecoder
from haltwise.inference.errors import HaltwiseError, warn
from haltwise.inference.metrics import (
    ACCURACY,
    ACCURACY_DROP,
    AGREEMENT,
    CHANGED,
    DIFFERENCE,
    ERROR,
    ERROR_RISE,
    SCORE_SHIFT,
)
from haltwise.inference.preprocessing import Items
from haltwise.inference.progress import log
from haltwise.outputs.base import Family, Groups, Output, OwnHead
from haltwise.outputs.classes import Classes, class_names, match_classes
from haltwise.stopping.cost_aware import CostAwareScore

#: The correlation below which a head does not predict the labels.
UNRELATED = 0.3


class Score(Output):
    name = "score"
    labelled = ERROR, ERROR_RISE
    unlabelled = DIFFERENCE, SCORE_SHIFT
    is_discrete = False
    decoder: ScoreDecoder

    def __init__(self, decoder: ScoreDecoder, own: bool, centre: float = 0.5) -> None:
        self.decoder = decoder
        self.own = own
        self.centre = centre

    @classmethod
    def of(cls, labels: Sequence[Label] | None, head: OwnHead | None) -> Self:
        values = head.logits[:, 0] if labels is None and head else _numbers(labels or ())
        sigmoid = bool(labels is None and head and head.sigmoid)
        values = values.sigmoid() if sigmoid else values
        decoder = ScoreDecoder(sigmoid, range=float(values.max() - values.min()))
        if not decoder.range > 0:
            raise HaltwiseError(f"Expected scores that differ, but every one is {values[0]:g}. Check the data.")
        own = decoder if labels is None else head and _in_units_of(values, head.logits, decoder)
        centre = float(values.mean())
        if abs(centre) > decoder.range:  # In half precision, a logit this far from zero could not tell scores apart.
            decoder = replace(decoder, offset=centre)
        return cls(own or decoder, bool(own), centre)

    def settings(self) -> Json:
        return {"decoder": asdict(self.decoder), "own": self.own, "centre": self.centre}

    @classmethod
    def restore(cls, settings: Json) -> Self:
        return cls(ScoreDecoder(**settings["decoder"]), settings["own"], settings["centre"])

    def targets(self, labels: Sequence[Label], items: Items = ()) -> Tensor:
        return _numbers(labels)

    def recognises(self, labels: Sequence[Label]) -> bool:
        return False  # Numbers do not show whether they are on the model's scale.

    def answers(self, logits: Tensor) -> Tensor:
        return self._scores(logits)

    def errors(self, logits: Tensor, targets: Tensor) -> Tensor:
        return (self.answers(logits) - targets).abs() / self.decoder.range

    def soft_targets(self, teacher: Tensor | None, targets: Tensor | None) -> Tensor:
        parts = []
        if teacher is not None:  # Not by way of the decoder's NumPy, since a captured step may ask.
            logit = teacher[:, 0].float()
            scores = self.decoder.scale * (logit.sigmoid() if self.decoder.sigmoid else logit) + self.decoder.offset
            parts.append(scores.clamp(0, 1) if self.decoder.has_probabilities else scores)
        if targets is not None:
            parts.append(targets.float())
        return torch.stack(parts).mean(0)

    def training_loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        logit = logits[:, 0].float()
        wanted = (targets - self.decoder.offset) / self.decoder.scale
        if self.decoder.sigmoid:
            return F.binary_cross_entropy_with_logits(logit, wanted.clamp(0, 1), reduction="none")
        spread, _ = self.logit_scale()
        return F.smooth_l1_loss(logit / spread, wanted / spread, reduction="none")

    def logit_scale(self) -> tuple[float, float]:
        decoder = self.decoder
        if decoder.sigmoid:
            return 1.0, 0.0
        return decoder.range / 4 / decoder.scale, (self.centre - decoder.offset) / decoder.scale

    def policies(self, exits: int) -> list[Policy]:
        return [CostAwareScore(0.1, [1.0] * exits)]

    def families(self, trace: Trace) -> list[Family]:
        learned = CostAwareScore.fit(trace, changes=self.changes(trace))
        return [Family.of_prices(learned, trace)]

    def groups(self, targets: Tensor, labelled: bool) -> Groups:
        digits = 2 - math.floor(math.log10(self.decoder.range))
        return Groups.quartiles("label" if labelled else "the reference's score", targets, digits)

    def check_reference(self, logits: Tensor, labels: Sequence[Label], items: Items = ()) -> list[str]:
        targets = self.targets(labels)
        constant = float((targets - targets.median()).abs().mean()) / self.decoder.range
        error = self.quality(logits, targets)
        if error < 0.95 * constant:
            return []
        return [
            f"The reference is hardly better than a constant: its mean absolute error is {ERROR.format(error)}, and "
            f"that of the median {constant:.2%}. Check the labels, their scale and the model."
        ]

    def figures(self, logits: Tensor, targets: Tensor) -> dict[str, float]:
        scores = self.answers(logits)
        return {
            "mae": float((scores - targets).abs().mean()),
            "pearson": _correlation(scores, targets),
            "spearman": _correlation(torch.from_numpy(rankdata(scores)), torch.from_numpy(rankdata(targets))),
        }

    def _scores(self, logits: Tensor) -> Tensor:
        return torch.from_numpy(self.decoder.scores(logits.float().numpy(force=True))).to(logits.device)


class YesNo(Score):
    """A score whose labels are two classes. It is judged as a single label is."""

    name = "yes-no"
    labelled = ACCURACY, ACCURACY_DROP
    unlabelled = AGREEMENT, CHANGED
    is_discrete = True

    @classmethod
    def of(cls, labels: Sequence[Label] | None, head: OwnHead | None) -> Self:
        if head is None:
            return cls(ScoreDecoder(sigmoid=True, names=class_names(labels or ())), own=False)
        is_probability = bool(head.logits.min() >= 0 and head.logits.max() <= 1)
        own = cls(ScoreDecoder(sigmoid=not is_probability, names=[0, 1]), own=True)
        if labels is None:
            return own
        answers = own.answers(head.logits)
        classes = match_classes(labels, 2, _no_and_yes(labels, answers), answers)
        return cls(ScoreDecoder(own.decoder.sigmoid or not classes.own, names=classes.names), classes.own)

    @property
    def classes(self) -> Classes:
        return Classes(self.decoder.names, self.own)

    @property
    def boundary(self) -> float:
        return 0.0 if self.decoder.sigmoid else 0.5

    def targets(self, labels: Sequence[Label], items: Items = ()) -> Tensor:
        return self.classes.indices(labels)

    def recognises(self, labels: Sequence[Label]) -> bool:
        return self.classes.recognise(labels)

    def answers(self, logits: Tensor) -> Tensor:
        return (self._scores(logits) > 0.5).long()

    def errors(self, logits: Tensor, targets: Tensor) -> Tensor:
        return (self.answers(logits) != targets).float()

    def groups(self, targets: Tensor, labelled: bool) -> Groups:
        return self.classes.groups(targets, labelled)

    def check_reference(self, logits: Tensor, labels: Sequence[Label], items: Items = ()) -> list[str]:
        return self.classes.check_answers(self.answers(logits), labels)

    def figures(self, logits: Tensor, targets: Tensor) -> dict[str, float]:
        return {}


def _no_and_yes(labels: Sequence[Label], answers: Tensor) -> list[str]:
    """Put two classes in the order that fits the model's first `answers`, if they are words and so have no order."""
    names = class_names(labels)
    said = Classes(names, own=False).indices(labels[: len(answers)])
    if all(str(name).replace(".", "").isdecimal() for name in names) or _correlation(said, answers) > -UNRELATED:
        return []
    return [str(name) for name in reversed(names)]


def _numbers(labels: Sequence[Label]) -> Tensor:
    texts = list(map(str, labels))
    check_commas(texts, "label")
    try:
        numbers = torch.tensor([float(text.replace(",", ".")) for text in texts])
    except ValueError as error:
        raise HaltwiseError(f"Expected numbers as the labels of a score ({error}). Check the label column.") from error
    if not numbers.isfinite().all():
        raise HaltwiseError("Expected finite numbers as the labels of a score, but got NaN or infinity. Remove them.")
    return numbers


def _correlation(a: Tensor, b: Tensor) -> float:
    return float(torch.stack([a.double(), b.double()]).corrcoef()[0, 1].nan_to_num(0))


def _in_units_of(labels: Tensor, logits: Tensor, plain: ScoreDecoder) -> ScoreDecoder | None:
    """Find the plainest decoder from the model's own `logits` to the first `labels`, or None if they are unrelated."""
    known = labels[: len(logits)]
    if _correlation(logits[:, 0], known) < UNRELATED:
        warn("The model's own scores do not follow the labels, so a new final head is fitted.")
        return None
    scale, offset = np.polyfit(logits[:, 0], known, 1).tolist()
    decoders = [
        plain,
        replace(plain, sigmoid=True),
        replace(plain, sigmoid=True, scale=plain.range, offset=float(labels.min())),
        replace(plain, scale=scale, offset=offset),
    ]
    errors = [float(np.abs(each.scores(logits.numpy()) - known.numpy()).mean()) for each in decoders]
    allowed = 1.2 * min(errors) + 1e-3 * plain.range
    best = next(decoder for decoder, error in zip(decoders, errors, strict=True) if error <= allowed)
    if best is not plain:
        logit = "sigmoid(logit)" if best.sigmoid else "logit"
        log.info("In the labels' units, a score is %.4g * %s + %.4g.", best.scale, logit, best.offset)
    return best
