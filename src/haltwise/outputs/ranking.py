"""An order of each query's candidates."""

from dataclasses import asdict, replace
from typing import Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from haltwise.core.loop import Policy
from haltwise.core.trace import JointTrace, Trace
from haltwise.data.samples import Labels, parts_of
from haltwise.inference.certificate import Json
from haltwise.inference.errors import HaltwiseError
from haltwise.inference.metrics import ndcg_losses, ndcg_metrics
from haltwise.inference.preprocessing import QUERY_INDEX, Items
from haltwise.inference.ragged import Ragged
from haltwise.inference.ranking import Candidates, RankingDecoder, in_order, numbers, ranks_in
from haltwise.outputs.base import Family, Groups, Output, OwnHead
from haltwise.stopping.cost_aware import CostAwareRanking, Observing


class Ranking(Output):
    """A label is a relevance for each candidate, and is its gain.

    Targets (candidates, 2) are the gain over the query's ideal DCG, and the gain itself.
    """

    name = "ranking"
    text_preprocessor = Candidates
    decoder: RankingDecoder

    def __init__(self, decoder: RankingDecoder, own: bool, spread: float, centre: float) -> None:
        self.decoder = decoder
        self.own = own
        self.spread = spread
        self.centre = centre
        self.labelled, self.unlabelled = zip(ndcg_metrics(decoder.top_k), ndcg_losses(decoder.top_k), strict=True)

    @classmethod
    def of(cls, labels: Labels | None, head: OwnHead | None) -> Self:
        if head and head.width <= 2:
            decoder = RankingDecoder(sigmoid=head.sigmoid, logits=head.width)
            values = decoder.logit(head.logits)
        elif labels is not None:
            decoder = RankingDecoder()
            values = torch.tensor([float(gain) for label in labels for gain in parts_of(label)]).clamp(min=0)
        else:
            raise HaltwiseError("Expected a cross-encoder with one logit or two. For another model, give relevance.")
        if not values.std() > 0:
            raise HaltwiseError(f"Expected candidates that differ, but every one has {values[0]:g}. Check the data.")
        return cls(decoder, bool(head and head.width <= 2), float(values.std()), float(values.mean()))

    @property
    def has_soft_answers(self) -> bool:
        return self.own  # A new head gives a relevance, which is no logit.

    def at(self, top_k: int) -> Self:
        return type(self)(replace(self.decoder, top_k=top_k), self.own, self.spread, self.centre)

    def settings(self) -> Json:
        return {"decoder": asdict(self.decoder), "own": self.own, "spread": self.spread, "centre": self.centre}

    @classmethod
    def restore(cls, settings: Json) -> Self:
        return cls(RankingDecoder(**settings["decoder"]), settings["own"], settings["spread"], settings["centre"])

    def targets(self, labels: Labels, items: Items = ()) -> Ragged:
        gains: list[float] = []
        for label, query in zip(labels, items, strict=True):
            gains += numbers(parts_of(label), len(query.documents), f" as their relevance to {query.text[:40]!r}")
        layout = Ragged.of_rows([[1] * len(query.documents) for query in items])
        return self._with_gains(np.array(gains).clip(min=0), layout)

    def recognises(self, labels: Labels) -> bool:
        return True

    def answers(self, logits: Ragged) -> Ragged:
        logit = self._logit(logits).astype(np.float64)
        best = logit[in_order(logit, logits)][logits.starts[logits.owners]]
        powers = np.nan_to_num(np.exp(logit - best))
        return self._with_gains(powers / logits.sums(powers).clip(min=1)[logits.owners], logits)

    def errors(self, logits: Ragged, targets: Ragged) -> Tensor:
        """Compute each query's error from its nDCG, which is 0 with nothing relevant and 1 with no candidate."""
        ndcg = self._dcg(targets.values[:, 0].numpy(), self._logit(logits), logits)
        return torch.from_numpy((1 - ndcg) * (logits.sizes > 0)).float()

    def soft_targets(self, teacher: Tensor | None, targets: Tensor | None) -> Tensor:
        """Take the targets from a model's own head alone, if it has one, so that every exit scores on its scale."""
        if teacher is not None:
            return torch.as_tensor(self.decoder.logit(teacher))
        assert targets is not None
        return targets[:, 1]

    def training_loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        return F.mse_loss(self.decoder.logit(logits.float()), targets, reduction="none") / self.spread**2

    def logit_scale(self) -> tuple[float, float]:
        return self.spread, self.centre

    def features(self, logits: Ragged) -> Tensor:
        return self._observed(logits.values, torch.from_numpy(logits.owners))

    def running(self, policy: Policy) -> Policy:
        return Observing(policy, self._observed, QUERY_INDEX)

    def policies(self, exits: int) -> list[Policy]:
        return [CostAwareRanking(0.1, [1.0] * exits, self.decoder.top_k)]

    def families(self, trace: JointTrace) -> list[Family]:
        """Fit policies that weigh a candidate by the last exit's chance that it is the best, or by its discount."""
        last = trace.logits[-1]
        discounts = np.empty(len(last.values), np.float32)
        discounts[in_order(self._logit(last), last)] = self._discounts(last)
        families = []
        for matters in (self.answers(last).values[:, 1], torch.from_numpy(discounts)):
            lessons = Trace(matters[:, None].expand(-1, trace.exits), trace.features, trace.costs)
            learned = CostAwareRanking.fit(lessons, top_k=self.decoder.top_k)
            families += [Family.of_prices(each, trace) for each in (learned, learned.expecting_exits())]
        return families

    def differs(self, logits: Ragged, reference: Ragged) -> Tensor:
        return torch.from_numpy(self.decoder.reordered(logits.numpy(), reference.numpy(), self.decoder.top_k))

    def groups(self, targets: Ragged, labelled: bool) -> Groups:
        return Groups.quartiles("the number of candidates", torch.from_numpy(targets.sizes))

    def check_reference(self, logits: Ragged, labels: Labels, items: Items = ()) -> list[str]:
        targets = self.targets(labels, items)
        gains = targets.values[:, 0].numpy()
        ours = self._dcg(gains, self._logit(logits), logits).mean()
        chance = (logits.sums(gains) / logits.sizes.clip(min=1) * logits.sums(self._discounts(logits))).mean()
        if ours > 1.02 * chance:
            return []
        return [
            f"The reference is near chance: its nDCG@{self.decoder.top_k} is {ours:.3f}, and that of a random order "
            f"{chance:.3f}. Check the relevance, which must be higher for better documents, and the model."
        ]

    def _logit(self, logits: Ragged) -> np.ndarray:
        return np.asarray(self.decoder.logit(logits.values.numpy()))

    def _discounts(self, layout: Ragged) -> np.ndarray:
        ranks = ranks_in(layout)
        return np.asarray((ranks < self.decoder.top_k) / np.log2(ranks + 2))

    def _dcg(self, gains: np.ndarray, scores: np.ndarray, layout: Ragged) -> np.ndarray:
        return layout.sums(gains[in_order(scores, layout)] * self._discounts(layout))

    def _with_gains(self, gains: np.ndarray, layout: Ragged) -> Ragged:
        ideal = self._dcg(gains, gains, layout).clip(min=1e-30)
        return layout.holding(torch.from_numpy(np.stack([gains / ideal[layout.owners], gains], 1)).float())

    def _observed(self, logits: Tensor, queries: Tensor) -> Tensor:
        return torch.stack([self.decoder.logit(logits.float()), queries.float()], 1)
