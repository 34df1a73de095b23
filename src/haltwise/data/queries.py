"""Data for a reranker: a row for each query and document, or a row for each query with its list of documents."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice

from haltwise.data.columns import first_named, is_unnamed, named, plain_name
from haltwise.data.samples import Data, Need, Samples, as_list, check_commas, is_missing
from haltwise.data.tables import Row, Table, as_text, plain_cell
from haltwise.inference.errors import HaltwiseError, warn
from haltwise.inference.progress import log
from haltwise.inference.ranking import Query, numbers

DOCUMENT_NAMES = ("documents", "document", "passages", "passage", "docs", "doc", "candidates", "candidate")
#: Beside a query these may as well be the texts of a pair, so they count only if a ranking was asked for.
OTHER_TEXT_NAMES = ("texts", "text", "sentence", "answer", "context")
RELEVANCE_NAMES = ("relevance", "relevances", "relevant", "rel", "label", "labels", "grade")
SCORE_NAMES = ("retrieverscore", "retrieverscores")
ID_NAMES = ("queryid", "qid")
TRUTHS = {"true": 1, "yes": 1, "false": 0, "no": 0}


def are_queries(top: Sequence[Mapping[str, Data]]) -> bool:
    """Going by the first rows. With a column of texts beside them, or classes for labels, these are no rankings."""
    names = list(top[0]) if top else []
    relevance = first_named(names, RELEVANCE_NAMES)
    cells = [row.get(relevance or "") for row in top]
    words = {cell.lower() for cell in cells if isinstance(cell, str) and cell.strip()[:1].isalpha()}
    is_plain = not first_named(names, ["text", "sentence"]) and (
        words <= TRUTHS.keys() or plain_name(str(relevance)) not in ("label", "labels")
    )
    return bool(is_plain and first_named(names, ["query"]) and first_named(names, DOCUMENT_NAMES))


@dataclass(frozen=True)
class Queries:
    """The columns of a `table` that hold each part of a query."""

    table: Table
    query: str
    document: str
    relevance: str | None
    score: str | None
    id: str | None
    #: Whether a row holds all the documents of its query.
    has_lists: bool

    @classmethod
    def of(cls, table: Table, need: Need, text: Sequence[str], label: str | None) -> "Queries":
        names = list(table.names)
        texts: list[str | None] = [named(name, names, table.path.name) for name in text]
        relevance = first_named(names, RELEVANCE_NAMES)
        if not texts and all(map(is_unnamed, names)) and len(names) <= 3:
            *texts, relevance = [*names, None][:3]
        texts = texts or [
            first_named(names, ["query", "question"]),
            first_named(names, DOCUMENT_NAMES + OTHER_TEXT_NAMES),
        ]
        if len(texts) != 2 or None in texts:
            raise HaltwiseError(
                f"Expected the columns query and document (or documents) in {table.path}, but found {names[:20]}. Name "
                "both with --text, the query first."
            )
        if need == "ignored":
            relevance = None
        elif label is not None:
            relevance = named(label, names, table.path.name)
        elif relevance is None and (unclear := first_named(names, ["score", "scores"])):
            raise HaltwiseError(
                f"The column {unclear!r} of {table.path} may be the relevance or the retriever's score. Rename it to "
                "relevance or retriever_score."
            )
        score = first_named(names, SCORE_NAMES)
        for name in filter(None, (relevance, score)):
            cells = (row.get(name) for _, row in table.rows())
            check_commas((each for cell in cells for each in as_list(cell) or [cell]), name)
        found = ", ".join(repr(name) for name in (*texts, relevance, score) if name)
        log.info("%s: reading queries with their candidates from %s.", table.path.name, found)
        documents = [row.get(str(texts[1])) for _, row in islice(table.rows(), 200)]
        if len(documents) > 1 and all(map(is_missing, documents)):
            raise HaltwiseError(f"Expected documents in column {texts[1]!r} of {table.path}, but it is empty.")
        has_lists = 2 * sum(as_list(each) is not None for each in documents) >= len(documents)
        return cls(table, str(texts[0]), str(texts[1]), relevance, score, first_named(names, ID_NAMES), has_lists)

    def windows(self, size: int | None, need: Need) -> Iterator[Samples]:
        """Of `size` queries each, or of all. There is always a first, if only an empty one."""
        groups = self._groups()
        window = list(islice(groups, size))
        while True:
            queries = list(map(self._query, window))
            yield Samples("text", queries, self._labels(window, queries, need), self._columns(window))
            window = list(islice(groups, size))
            if not window:
                return

    def _groups(self) -> Iterator[list[Row]]:
        """The rows of each query, which need not be next to each other, in the order of their first."""

        def key(at: int, row: Mapping[str, Data]) -> object:
            return at if self.has_lists else (as_text(row.get(self.id or "")), as_text(row.get(self.query)))

        left = Counter(key(at, row) for at, row in self.table.rows())
        waiting: dict[object, list[Row]] = {}
        for at, row in self.table.rows():
            waiting.setdefault(key(at, row), []).append((at, row))
            left[key(at, row)] -= 1
            while waiting and not left[first := next(iter(waiting))]:
                yield waiting.pop(first)

    def _values(self, rows: Sequence[Row], name: str) -> list[Data]:
        """That column's value for each document of one query."""
        if not self.has_lists:
            return [row.get(name) for _, row in rows]
        if (documents := as_list(rows[0][1].get(self.document))) is None:
            raise HaltwiseError(f"Expected the documents as a list of texts{self._place(rows)}. Mend or remove it.")
        value = rows[0][1].get(name)
        return [None] * len(documents) if is_missing(value) else as_list(value) or ([value] if documents else [])

    def _query(self, rows: Sequence[Row]) -> Query:
        documents = [each.get("text") if isinstance(each, dict) else each for each in self._values(rows, self.document)]
        texts = [rows[0][1].get(self.query), *documents]
        query, *documents = (
            as_text(each) if isinstance(each, int | float) and each == each else each for each in texts
        )
        scores = self._values(rows, self.score) if self.score else []
        return Query.checked(query, documents, None if all(map(is_missing, scores)) else scores, self._place(rows))

    def _labels(self, window: Sequence[list[Row]], queries: Sequence[Query], need: Need) -> list[Data] | None:
        """A document without a relevance counts as irrelevant, if another of its query has one."""
        if self.relevance is None:
            return None
        labels = []
        unjudged = 0
        for rows, query in zip(window, queries, strict=True):
            values = self._values(rows, self.relevance)
            missing = sum(map(is_missing, values))
            gains = [0 if is_missing(value) else TRUTHS.get(str(value).lower(), value) for value in values]
            is_judged = missing < len(values) or not values
            labels.append(numbers(gains, len(query.documents), self._place(rows)) if is_judged else None)
            unjudged += missing * is_judged
        if not any(labels):
            return None
        if None in labels and need not in ("partial", "any"):
            raise HaltwiseError(
                f"Expected a relevance for some document of every query, but found none"
                f"{self._place(window[labels.index(None)])}. Fill it in, remove the query, or pass --no-labels."
            )
        if unjudged:
            warn(f"{unjudged:,} documents of {self.table.path} have no relevance, and count as irrelevant.")
        return labels

    def _columns(self, window: Sequence[list[Row]]) -> dict[str, list[object]]:
        """With one row for each query. Where it had several, every column but its own holds a list."""

        def cell(rows: Sequence[Row], name: str) -> object:
            is_whole = name in (self.query, self.id) or self.has_lists
            values = [plain_cell(row.get(name)) for _, row in rows]
            return values[0] if is_whole else values

        return {name: [cell(rows, name) for rows in window] for name in self.table.names}

    def _place(self, rows: Sequence[Row]) -> str:
        return f" at {self.table.unit} {rows[0][0]} of {self.table.path}"
