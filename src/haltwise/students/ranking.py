"""The students that estimate a candidate's score before the user's reranker reads it."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from haltwise.models.attached import Attached
from haltwise.models.backbone import Backbone
from haltwise.models.blocks import Tap
from haltwise.students.networks import Encoder, Student

OVERLAP_WIDTH = 13
RANKING_HIDDEN = 64
#: Cosines between two tokens' vectors.
RELATED = 0.3
NEARLY_SAME = 0.5


class Overlap(Student):
    """A student for reranking, which reads only what is known of a candidate before any layer runs.

    That is the retriever's verdict, and the tokens that it shares with the query, which ends at the first `separator`.
    A token weighs by its `rarity` among the training documents. Its `vectors`, of unit length, find the documents that
    answer in other words, which a retriever ranks low.
    """

    kind = "overlap"
    is_frozen = True
    rarity: Tensor
    vectors: Tensor

    def __init__(self, vocabulary: int, width: int, separator: int) -> None:
        super().__init__()
        self.arguments = {"vocabulary": vocabulary, "width": width, "separator": separator}
        self.separator = separator
        self.register_buffer("rarity", torch.ones(vocabulary))
        self.register_buffer("vectors", F.normalize(torch.randn(vocabulary, width)))

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor,
        retriever_rank: Tensor,
        retriever_score: Tensor,
        **others: Tensor,
    ) -> Tensor:
        """Turn ids (rows, length) into features (rows, `OVERLAP_WIDTH`)."""
        real = attention_mask.float()
        in_query = ((input_ids == self.separator).long().cumsum(1) == 0).float() * real
        in_document = real - in_query
        same = (input_ids[:, :, None] == input_ids[:, None]).float() * in_document[:, None]
        rarity = F.embedding(input_ids, self.rarity[:, None])[..., 0]
        weights = rarity * in_query
        found = same.amax(2) * weights
        # A token that follows the same one in both texts.
        phrases = (same * F.pad(same, (1, -1, 1, -1))).amax(2) * weights
        total = weights.sum(1) + 1
        counts = [total, in_document.sum(1), retriever_rank.float(), found.sum(1), (weights - found).amax(1)]
        shares = [found.sum(1) / total, phrases.sum(1) / total]
        vectors = F.embedding(input_ids, self.vectors)
        nearest = (vectors @ vectors.transpose(1, 2) * in_document[:, None]).amax(2)
        matches = [nearest, nearest > RELATED, nearest > NEARLY_SAME]
        shares += [(match * weights).sum(1) / total for match in matches]
        worst_miss = ((1 - nearest) * weights).amax(1)
        query = F.normalize((vectors * weights[..., None]).sum(1))
        document = F.normalize((vectors * (rarity * in_document)[..., None]).sum(1))
        plain = [worst_miss, (query * document).sum(1), retriever_score.float()]
        return torch.stack([*((1 + each).log() for each in counts), *shares, *plain], 1)

    def with_exits(self, backbone: Backbone, outputs: int) -> Attached:
        return self._with_one_exit(backbone, OVERLAP_WIDTH, outputs, RANKING_HIDDEN)

    def exit_name(self, tap: Tap) -> str:
        return "the retriever and shared words"


class Reranker(Student):
    """A student for reranking: the layers of a very small pretrained cross-encoder, whose `sizes` are an `Encoder`'s.

    It tells the query from the document by the first `separator`, since not every model's inputs have token types.
    """

    kind = "reranker"
    is_frozen = True

    def __init__(self, separator: int, **sizes: Any) -> None:
        super().__init__()
        self.arguments = {"separator": separator, **sizes}
        self.separator = separator
        self.encoder = Encoder(**sizes)

    def forward(self, input_ids: Tensor, attention_mask: Tensor, **others: Tensor) -> Tensor:
        """Turn ids (rows, length), padded on the right, into the first token's features (rows, width)."""
        separates = (input_ids == self.separator).long()
        features: Tensor = self.encoder(input_ids, attention_mask, separates.cumsum(1) - separates)
        return features[:, 0]

    def with_exits(self, backbone: Backbone, outputs: int) -> Attached:
        return self._with_one_exit(backbone, self.encoder.tokens.embedding_dim, outputs, RANKING_HIDDEN)

    def exit_name(self, tap: Tap) -> str:
        return "student: small reranker"
