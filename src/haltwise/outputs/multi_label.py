"""Any number of labels for each input."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Self

import torch
import torch.nn.functional as F
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from haltwise.core.loop import Policy
from haltwise.core.trace import Trace
from haltwise.data.labels import FLAGS
from haltwise.data.samples import Labels, parts_of
from haltwise.inference.certificate import Json
from haltwise.inference.decoding import Label, LabelSetDecoder
from haltwise.inference.errors import HaltwiseError, warn
from haltwise.inference.metrics import F1, F1_AGREEMENT, F1_DROP, F1_GAP
from haltwise.inference.preprocessing import Items
from haltwise.inference.progress import log
from haltwise.outputs.base import ClassScore, Family, Groups, Output, OwnHead, f1
from haltwise.outputs.classes import UNKNOWN, Classes, class_names
from haltwise.stopping.cost_aware import CostAwareSet

#: The mean correlation between a head's logits and the labels at which it knows them.
KNOWS = 0.25
#: A reference with a lower F1 over all rows is doubted.
WEAK = 0.1
#: A new head takes one of these. Those nearer to a half come first, and so win a tie.
THRESHOLDS = sorted((step / 20 for step in range(1, 20)), key=lambda threshold: abs(threshold - 0.5))


class MultiLabel(Output):
    """An output that gives each input any number of labels.

    Targets (samples, labels + 1) are 1 for each label. The last column counts those that the model lacks.
    """

    name = "multi-label"
    labelled = F1, F1_DROP
    unlabelled = F1_AGREEMENT, F1_GAP
    decoder: LabelSetDecoder

    def __init__(self, classes: Classes, sigmoid: bool = True, threshold: float = 0.5) -> None:
        self.classes = classes
        self.decoder = LabelSetDecoder(classes.names, sigmoid, threshold)
        self.own = classes.own

    @classmethod
    def of(cls, labels: Labels | None, head: OwnHead | None) -> Self:
        sets = _label_sets(labels or ())
        if head is not None:
            sigmoid = not (head.logits.min() >= 0 and head.logits.max() <= 1)
            own = Classes(head.names or list(range(head.width)), own=True)
            if classes := own if labels is None else _matched(sets, own, head.logits):
                return cls(classes, sigmoid)
            warn("The labels are not the model's own, so a new final head is fitted for them.")
        if not any(sets):
            raise HaltwiseError("Expected labels on some rows, but every row has none. Check the label column.")
        return cls(Classes(class_names([name for names in sets for name in names]), own=False))

    def settings(self) -> Json:
        return {"classes": asdict(self.classes), "sigmoid": self.decoder.sigmoid, "threshold": self.decoder.threshold}

    @classmethod
    def restore(cls, settings: Json) -> Self:
        return cls(Classes(**settings["classes"]), settings["sigmoid"], settings["threshold"])

    def tune(self, logits: Tensor, targets: Tensor) -> None:
        """Choose the threshold with the best F1. Where labels are many or vague, few reach a probability of a half."""
        options = [MultiLabel(self.classes, threshold=threshold) for threshold in THRESHOLDS]
        best = max(options, key=lambda option: option.figures(logits, targets)["corpus_f1"])
        self.decoder = best.decoder
        log.info("A label is given if its probability is over %g, which has the best F1.", self.decoder.threshold)

    def targets(self, labels: Labels, items: Items = ()) -> Tensor:
        sets = _label_sets(labels, self.classes)
        names = [name for each in sets for name in each]
        rows = torch.tensor([row for row, each in enumerate(sets) for _ in each], dtype=torch.long)
        columns = self.classes.indices(names) if names else rows
        targets = torch.zeros(len(sets), self.decoder.width + 1)
        targets.index_put_((rows, columns), torch.ones(()), accumulate=True)
        targets[:, :-1].clamp_(max=1)
        return targets

    def recognises(self, labels: Labels) -> bool:
        sets = _label_sets(labels, self.classes)
        places = self.classes.lookup([name for each in sets for name in each])
        return any(all(places[name] != UNKNOWN for name in each) for each in sets)

    def answers(self, logits: Tensor) -> Tensor:
        return F.pad((logits > self.decoder.boundary).float(), (0, 1))

    def errors(self, logits: Tensor, targets: Tensor) -> Tensor:
        given = self.answers(logits)
        return 1 - f1((given * targets).sum(1), given.sum(1), targets.sum(1))

    def soft_targets(self, teacher: Tensor | None, targets: Tensor | None) -> Tensor:
        parts = [] if teacher is None else [teacher.sigmoid() if self.decoder.sigmoid else teacher]
        if targets is not None:
            parts.append(targets[:, :-1])
        return torch.stack(parts).mean(0)

    def training_loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        wanted = targets[:, : self.decoder.width]
        if not self.decoder.sigmoid:
            return F.mse_loss(logits.float(), wanted, reduction="none").sum(1)
        return F.binary_cross_entropy_with_logits(logits.float(), wanted, reduction="none").sum(1)

    def logit_scale(self) -> tuple[float, float]:
        """Give a head's first spread and centre, which is low since most labels are absent from most rows."""
        return (1.0, -torch.tensor(self.decoder.width).log().item()) if self.decoder.sigmoid else (0.25, 0.0)

    @property
    def boundary(self) -> float:
        return self.decoder.boundary

    def policies(self, exits: int) -> list[Policy]:
        return [CostAwareSet(0.1, [1.0] * exits)]

    def families(self, trace: Trace) -> list[Family]:
        temperatures = self.policy_temperatures(trace)
        learned = CostAwareSet.fit(trace, changes=self.changes(trace), boundary=self.boundary, temperature=temperatures)
        return [Family.of_prices(each, trace) for each in (learned, learned.expecting_exits())]

    def groups(self, targets: Tensor, labelled: bool) -> Groups:
        title = "label" if labelled else "the reference's label"
        return Groups.of_members(title, list(map(str, self.classes.names)), targets[:, :-1] > 0)

    def check_reference(self, logits: Tensor, labels: Labels, items: Items = ()) -> list[str]:
        found = self.figures(logits, self.targets(labels))["corpus_f1"]
        if found >= WEAK:
            return []
        return [f"The reference finds hardly any label: its F1 over all rows is {found:.1%}. Check the labels."]

    def figures(self, logits: Tensor, targets: Tensor) -> dict[str, float]:
        given = self.answers(logits)
        return {"corpus_f1": float(f1((given * targets).sum(), given.sum(), targets.sum()))}

    def class_scores(self, logits: Tensor, targets: Tensor) -> list[ClassScore]:
        given = self.answers(logits)
        scores = f1((given * targets).sum(0), given.sum(0), targets.sum(0))
        return list(map(ClassScore, map(str, self.classes.names), targets.sum(0).long().tolist(), scores.tolist()))


def _label_sets(labels: Labels, classes: Classes | None = None) -> list[Sequence[Label]]:
    """Read each row's labels: from a list of them, from a text that joins them, or from a 0 or 1 for every one."""
    sets = list(map(parts_of, labels))
    widths = set(map(len, sets))
    is_matrix = widths == {len(classes.names)} if classes else len(widths) == 1 and min(widths) > 1
    if not (is_matrix and all(str(value).lower() in FLAGS for each in sets for value in each)):
        return [
            [int(name) if isinstance(name, float) and name.is_integer() else name for name in each] for each in sets
        ]
    names = classes.names if classes else range(min(widths))
    return [[name for name, value in zip(names, each, strict=True) if FLAGS[str(value).lower()]] for each in sets]


def is_one_hot(labels: Labels) -> bool:
    rows = zip(labels, _label_sets(labels), strict=True)
    return all(len(names) == 1 < len(parts_of(label)) for label, names in rows)


def _matched(sets: Sequence[Sequence[Label]], own: Classes, logits: Tensor) -> Classes | None:
    """Match the labels to the model's `own` classes, if its `logits` for the first of the `sets` follow them."""
    places = own.lookup([name for names in sets for name in names])
    names = sorted(places, key=str)
    present = torch.tensor([[name in each for name in names] for each in sets[: len(logits)]])
    fit = torch.cat([present.float(), logits], 1).T.corrcoef()[: len(names), len(names) :].nan_to_num(0)
    if UNKNOWN not in places.values():
        is_spelt_out = not all(str(name).isdecimal() for name in names)
        follows = fit[range(len(names)), [places[name] for name in names]][present.any(0)].mean() >= KNOWS
        return own if is_spelt_out or follows or len(names) == len(own.names) else None
    if len(names) != len(own.names):
        return None
    rows, columns = linear_sum_assignment(fit.numpy(), maximize=True)
    if fit[rows, columns].min() < KNOWS:
        return None
    ordered = [names[row] for row in columns.argsort()]
    log.info("The model's answers fit the labels in this order: %s.", ordered[:12])
    return replace(own, names=ordered)
