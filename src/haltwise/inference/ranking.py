"""From queries to the pairs that a cross-encoder reads, and from its logits to each query's order."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from haltwise.inference.certificate import Json
from haltwise.inference.decoding import Array, Columns, Composed, Decoder, Logits, Result, sigmoid, unless_void
from haltwise.inference.errors import HaltwiseError
from haltwise.inference.preprocessing import (
    QUERY_INDEX,
    RETRIEVER_RANK,
    RETRIEVER_SCORE,
    Arrange,
    Batch,
    Items,
    Settings,
    TextPreprocessor,
    chunks,
)
from haltwise.inference.ragged import Indices, Ragged

MOST_CANDIDATES = 10_000
#: In one batch or pool, padding included. A list of 100 fits even if a pair has the 512 that most models read.
MOST_TOKENS = 100 * 512
#: How far a dropped candidate's logit is kept below that of the one before it.
STEP = 1e-4
NOT_FINITE = "Expected finite scores to rank by, but the model gave others for this query. Check its weights."
NEEDS_SCORES = (
    "This model was certified with the retriever's scores, but got none. Pass retriever_scores, or fit on data "
    "without them."
)


class Query(NamedTuple):
    """With its candidates in the retriever's order, and perhaps the retriever's scores for them."""

    text: str
    documents: tuple[str, ...]
    scores: tuple[float, ...] | None = None

    @classmethod
    def checked(cls, text: object, documents: Any, scores: Any = None, where: str = "") -> "Query":
        documents = documents.tolist() if hasattr(documents, "tolist") else documents
        is_list = isinstance(documents, list | tuple) and all(isinstance(each, str) for each in documents)
        if not (isinstance(text, str) and is_list):
            raise HaltwiseError(
                f"Expected a query as a text and its documents as a list of texts{where}, but got "
                f"{type(text).__name__} and {documents!r:.60}."
            )
        if len(documents) > MOST_CANDIDATES:
            raise HaltwiseError(
                f"Expected at most {MOST_CANDIDATES:,} documents for a query{where}, but got {len(documents):,}. Keep "
                "the retriever's best."
            )
        return cls(text, tuple(documents), None if scores is None else numbers(scores, len(documents), where))


def numbers(values: Any, count: int, where: str) -> tuple[float, ...]:
    """Read a finite number for each of `count` documents."""
    try:
        found = tuple(float(value.replace(",", ".") if isinstance(value, str) else value) for value in values)
    except (TypeError, ValueError, OverflowError):
        found = (math.nan,)
    if len(found) != count or not all(abs(value) < 1e30 for value in found):
        raise HaltwiseError(f"Expected a finite number for each of {count} documents{where}, but got {values!r:.60}.")
    return found


@dataclass
class Candidates(TextPreprocessor):
    """Each candidate is a row. `scored` says whether the first stage reads the retriever's scores."""

    scored: bool = False
    kind = "candidates"
    context = (QUERY_INDEX, RETRIEVER_RANK, RETRIEVER_SCORE)
    pools = False

    def prepared(self, items: Items) -> list[Query]:
        queries = list(items)
        if not all(isinstance(query, Query) for query in queries):
            raise HaltwiseError("Expected queries with their documents, but got texts. Call rank(query, documents).")
        if self.scored and any(query.scores is None and query.documents for query in queries):
            raise HaltwiseError(NEEDS_SCORES)
        return queries

    def plain(self, items: Items) -> tuple[TextPreprocessor, Items]:
        preprocessor, _ = super().plain(items)
        return preprocessor, _pairs(items)

    def layout(self, items: Items) -> Ragged:
        return Ragged.of_rows([[1] * len(query.documents) for query in self.prepared(items)])

    def served(self, items: Items, size: int) -> Iterator[Batch]:
        """Keep a query's candidates in one batch, even over `size`, since a policy compares them."""
        return self._by_query(items, size, pools=False)

    def pooled(self, items: Items, size: int) -> Iterator[Batch]:
        return self._by_query(items, size, pools=self.padding == "right")

    def default_context(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """Treat the rows as the candidates of one query."""
        return self._context([Query("", ("",) * len(inputs["input_ids"]))])

    def settings(self) -> Settings:
        return super().settings() | {"scored": self.scored}

    def _batches(self, items: Items, arrange: Arrange) -> Iterator[Batch]:
        queries = self.prepared(items)
        context = self._context(queries)
        for rows, inputs in super()._batches(_pairs(queries), arrange):
            yield rows, inputs | {name: values[rows] for name, values in context.items()}

    def _by_query(self, items: Items, size: int, pools: bool) -> Iterator[Batch]:
        """Make batches of whole queries: `pools`, or else of about `size` rows."""
        queries = self.prepared(items)
        layout = self.layout(queries)
        if not len(layout.values):
            return
        context = self._context(queries)
        encoded = self._encoded(_pairs(queries))
        lengths = np.array(list(map(len, encoded["input_ids"])))
        longest = layout.greatest(lengths)
        is_huge = longest * layout.sizes > MOST_TOKENS
        most = MOST_TOKENS // longest.clip(min=1)
        room = most.clip(1, size)
        groups: list[list[int]] = [[]]
        for query in np.flatnonzero(~is_huge)[longest[~is_huge].argsort(kind="stable")]:
            if len(groups[-1]) + layout.sizes[query] > (most if pools else room)[query]:
                groups.append([])
            groups[-1] += layout.places([query]).tolist()
        # The candidates of a query that no batch can hold count as lone ones, and so run to the end.
        lone = np.flatnonzero(is_huge[layout.owners])
        context[QUERY_INDEX][lone] = len(queries) + np.arange(len(lone))
        parts = chunks(lone[lengths[lone].argsort()].tolist(), int(room[is_huge].min(initial=size)))
        for rows in filter(None, [*groups, *parts]):
            yield rows, self._padded(encoded, rows) | {name: values[rows] for name, values in context.items()}

    def _context(self, queries: Sequence[Query]) -> dict[str, np.ndarray]:
        layout = Ragged.of_rows([[1] * len(query.documents) for query in queries])
        scores = [score for query in queries for score in query.scores or [0] * len(query.documents)]
        return {
            QUERY_INDEX: layout.owners.astype(np.int64),
            RETRIEVER_RANK: (np.arange(len(scores)) - layout.starts[layout.owners]).astype(np.int64),
            RETRIEVER_SCORE: np.array(scores, np.float32) * self.scored,
        }


def _pairs(queries: Items) -> list[tuple[str, str]]:
    return [(query.text, document) for query in queries for document in query.documents]


@dataclass(frozen=True)
class Rankings(Composed[Array]):
    """A `Result` whose `output[i]` is the logits (candidates, 1) of query i, with each query's `ranking`.

    That lists every candidate's `corpus_id` and `score`, from the best. A query without an answer has None.
    """

    ranking: list[list[Json] | None]


def in_order(scores: np.ndarray, layout: Ragged) -> Indices:
    """Sort each query's positions (candidates,) from the highest score. Ties keep the retriever's order."""
    finite = np.nan_to_num(scores.astype(np.float64), nan=-1e6).clip(-1e6, 1e6)
    span = np.ptp(finite) + 1 if len(finite) else 1
    return np.argsort(layout.owners * span - finite, kind="stable")


def ranks_in(layout: Ragged) -> Indices:
    """Give each position's place within its query, from 0."""
    return np.arange(len(layout.owners)) - layout.starts[layout.owners]


@dataclass(frozen=True)
class RankingDecoder(Decoder):
    """The certificate covers the first `top_k`. A score is a logit, or its `sigmoid` if the original gives that.

    Of two `logits`, for no and yes, their difference counts.
    """

    top_k: int = 10
    sigmoid: bool = False
    logits: int = 1
    kind = "ranking"

    @property
    def width(self) -> int:
        return self.logits

    def logit(self, values: Any) -> Any:
        """Reduce `values` (candidates, width) to one logit for each candidate."""
        return values[:, 0] if self.logits == 1 else values[:, 1] - values[:, 0]

    def scores(self, values: Logits) -> Logits:
        logit: Logits = self.logit(values)
        return sigmoid(logit) if self.sigmoid else logit

    def settled(self, logits: Ragged, exits: Indices) -> Ragged:
        """Cap the logits of dropped candidates below those that went further, and keep their own order."""
        is_dropped = exits < logits.greatest(exits)[logits.owners]
        if not is_dropped.any():
            return logits
        own = self.logit(logits.values)
        finite = np.nan_to_num(own.astype(np.float64), nan=-1e6).clip(-1e6, 1e6)
        span = np.ptp(finite) + 1
        order = in_order(finite + span * exits, logits)
        # With these slopes, one running minimum serves all queries, and leaves a step between two candidates.
        steps = STEP * max(np.abs(finite).max() / 50, 1) * is_dropped[order].cumsum()
        slopes = steps - (span + steps[-1]) * logits.owners
        capped = np.empty_like(finite)
        capped[order] = np.minimum.accumulate(finite[order] + slopes) - slopes
        values = logits.values.copy()
        values[is_dropped, -1] += (capped - finite)[is_dropped]
        return logits.holding(values)

    def decode(self, result: Result[Any], items: Items = ()) -> Rankings[np.ndarray]:
        logits = self.settled(result.output, result.exit.values)
        order = in_order(self.logit(logits.values), logits)
        ids = logits.holding(ranks_in(logits)[order].tolist())
        scores = logits.holding(self.scores(logits.values)[order].tolist())
        ranking = []
        for query in range(len(logits)):
            ranking.append([{"corpus_id": a, "score": b} for a, b in zip(ids[query], scores[query], strict=True)])
        return Rankings(*Composed.parts(Result(logits, result.exit, result.cost)), unless_void(ranking, logits))

    def columns(self, result: Rankings[np.ndarray]) -> Columns:
        rounded = [row and [each | {"score": float(f"{each['score']:.7g}")} for each in row] for row in result.ranking]
        return {"prediction": rounded}

    def in_words(self, result: Rankings[np.ndarray], item: Query) -> str:
        ranking = result.ranking[0]
        return f"first “{item.documents[ranking[0]['corpus_id']][:200]}”" if ranking else "no answer"

    def changed(self, logits: Ragged, reference: Ragged) -> NDArray[np.bool_]:
        """Tell for each query whether its best document differs from the reference's."""
        return self.reordered(logits, reference, 1)

    def reordered(self, logits: Ragged, reference: Ragged, top: int) -> NDArray[np.bool_]:
        moved = in_order(self.logit(logits.values), logits) != in_order(self.logit(reference.values), logits)
        return logits.sums(moved & (ranks_in(logits) < top)) > 0

    def metadata(self) -> Json:
        return {"ranking": asdict(self)}
