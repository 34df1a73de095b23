"""Data for a reranker: a row for each query and document, or a row for each query with its lists of documents."""

import zlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice

from haltwise.data.columns import (
    are_long_numbers,
)
from haltwise.data.query_columns import TRUTHS, QueryColumns, field_of, text_of, texts_in
from haltwise.data.samples import Data, Need, Samples, as_list, is_missing
from haltwise.data.tables import Row, Table, as_text, plain_cell
from haltwise.inference.errors import HaltwiseError, warn
from haltwise.inference.ranking import Query, numbers


@dataclass(frozen=True)
class Queries:
    """A reader of the queries in those `columns` of a table."""

    table: Table
    columns: QueryColumns

    def windows(self, size: int | None, need: Need) -> Iterator[Samples]:
        """Yield windows of `size` queries, or one of all. There is always a first, if only an empty one."""
        groups = self._groups()
        window = list(islice(groups, size))
        while True:
            queries = list(map(self._query, window))
            yield Samples("text", queries, self._labels(window, queries, need), self._cells(window, queries))
            window = list(islice(groups, size))
            if not window:
                return

    def _groups(self) -> Iterator[list[Row]]:
        """Yield the rows of each query, which need not be next to each other, in the order of their first."""

        def key(at: int, row: Mapping[str, Data]) -> object:
            return (
                at
                if self.columns.has_lists
                else (as_text(row.get(self.columns.id or "")), as_text(row.get(self.columns.query)))
            )

        left = Counter(key(at, row) for at, row in self.table.rows())
        waiting: dict[object, list[Row]] = {}
        for at, row in self.table.rows():
            waiting.setdefault(key(at, row), []).append((at, row))
            left[key(at, row)] -= 1
            while waiting and not left[first := next(iter(waiting))]:
                yield waiting.pop(first)

    def _values(self, rows: Sequence[Row], name: str) -> list[Data]:
        """List that column's value for each document of one query."""
        if not self.columns.has_lists:
            return [text_of(field_of(row, name)) for _, row in rows]
        if (documents := as_list(text_of(rows[0][1].get(self.columns.document or "")))) is None:
            raise HaltwiseError(f"Expected the documents as a list of texts{self._place(rows)}. Mend or remove it.")
        value = text_of(field_of(rows[0][1], name))
        return [None] * len(documents) if is_missing(value) else as_list(value) or ([value] if documents else [])

    def _judgements(self, rows: Sequence[Row]) -> dict[str, int]:
        """Map each document in the `judged` columns to its relevance. One that is in both kinds is relevant."""
        found: dict[str, int] = {}
        for name, gain in self.columns.judged.items():
            for document in (each for _, row in rows for each in texts_in(row.get(name))):
                if not isinstance(document, str):
                    raise HaltwiseError(
                        f"Expected texts in {name!r}{self._place(rows)}, but found {document!r:.60}. Write them out."
                    )
                found[document] = max(gain, found.get(document, 0))
        return found

    def _query(self, rows: Sequence[Row]) -> Query:
        query = text_of(rows[0][1].get(self.columns.query))
        if self.columns.document is None:
            # Their order passes for the retriever's, so it must not show which are relevant.
            documents = sorted(self._judgements(rows), key=lambda each: zlib.crc32(ascii((query, each)).encode()))
        else:
            documents = list(map(text_of, self._values(rows, self.columns.document)))
        query, *documents = (
            as_text(each) if isinstance(each, int | float) and each == each else each for each in (query, *documents)
        )
        scores = self._values(rows, self.columns.score) if self.columns.score and self.columns.document else []
        return Query.checked(query, documents, None if all(map(is_missing, scores)) else scores, self._place(rows))

    def _judged_labels(self, window: Sequence[list[Row]], queries: Sequence[Query]) -> list[Data]:
        """Give a relevance of 1 to the positive documents. Those that the retriever missed cannot be ranked."""
        labels = []
        missed = []
        for rows, query in zip(window, queries, strict=True):
            gains = {document.strip(): gain for document, gain in self._judgements(rows).items()}
            documents = [document.strip() for document in query.documents]
            labels.append(tuple(float(gains.get(document, 0)) for document in documents))
            missed += [rows for document, gain in gains.items() if gain and document not in documents]
        if missed and not any(map(any, labels)):
            raise HaltwiseError(
                f"Expected the positive documents among the candidates, but none is, from the query"
                f"{self._place(missed[0])} on. Add them to {self.columns.document!r}, or pass --no-labels."
            )
        if missed:
            first = self._place(missed[0])
            warn(f"{len(missed):,} positive documents are not among the candidates, and do not count. One is{first}.")
        return labels

    def _labels(self, window: Sequence[list[Row]], queries: Sequence[Query], need: Need) -> list[Data] | None:
        """Read each query's relevances. A document without one is irrelevant, if another of its query has one."""
        if self.columns.relevance is None:
            return self._judged_labels(window, queries) if self.columns.judged and need != "ignored" else None
        labels = []
        unjudged = 0
        for rows, query in zip(window, queries, strict=True):
            if not self.columns.has_lists and all(map(is_missing, query.documents)):
                raise HaltwiseError(
                    f"Expected a document for the query {query.text!r:.40}{self._place(rows)}. Remove it."
                )
            values = self._values(rows, self.columns.relevance)
            missing = sum(map(is_missing, values))
            gains = [0 if is_missing(value) else TRUTHS.get(str(value).lower(), value) for value in values]
            is_judged = missing < len(values) or not values
            labels.append(numbers(gains, len(query.documents), self._place(rows)) if is_judged else None)
            unjudged += missing * is_judged
        if not any(labels):
            return None
        if are_long_numbers(round(gain) for label in labels for gain in label or ()):
            raise HaltwiseError(
                f"Expected grades of relevance in column {self.columns.relevance!r} of {self.table.path}, but found "
                "numbers as large as ids. Give each document a grade, such as 0 or 1, or pass --no-labels."
            )
        if None in labels and need not in ("partial", "any"):
            raise HaltwiseError(
                f"Expected a relevance for some document of every query, but found none"
                f"{self._place(window[labels.index(None)])}. Fill it in, remove the query, or pass --no-labels."
            )
        if unjudged:
            warn(f"{unjudged:,} documents of {self.table.path} have no relevance, and count as irrelevant.")
        return labels

    def _cells(self, window: Sequence[list[Row]], queries: Sequence[Query]) -> dict[str, list[object]]:
        """Give the table with one row for each query. Where it had several, every column but its own holds a list."""

        def cell(rows: Sequence[Row], name: str) -> object:
            is_whole = name in (self.columns.query, self.columns.id) or self.columns.has_lists
            values = [plain_cell(row.get(name)) for _, row in rows]
            return values[0] if is_whole else values

        columns = {name: [cell(rows, name) for rows in window] for name in self.table.names}
        # An answer gives places in the list of candidates, so that list has to be seen.
        return (
            columns if self.columns.document else {**columns, "documents": [list(query.documents) for query in queries]}
        )

    def _place(self, rows: Sequence[Row]) -> str:
        return f" at {self.table.unit} {rows[0][0]} of {self.table.path}"
