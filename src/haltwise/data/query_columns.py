"""Which columns of a reranker's data hold the query, its candidates and their relevance."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice

from haltwise.data.columns import (
    Head,
    are_ids,
    are_long_numbers,
    check_unlabelled,
    first_named,
    identifies,
    is_id,
    is_number,
    is_prose,
    is_unnamed,
    named,
    plain_name,
    refuse_ids,
)
from haltwise.data.samples import Data, Need, as_list, check_commas, is_missing
from haltwise.data.tables import Table
from haltwise.inference.errors import HaltwiseError
from haltwise.inference.progress import log

QUERY_NAMES = ("query", "question", "anchor")
DOCUMENT_NAMES = ("documents", "document", "passages", "passage", "docs", "doc", "candidates", "candidate", "ctxs")
#: Beside a query these may as well be the texts of a pair, so they count only if a ranking was asked for.
OTHER_TEXT_NAMES = ("texts", "text", "sentence", "answer", "context")
#: The field of a record that holds its text.
FIELD_NAMES = ("text", "passagetext", "content", "contents", "body", *DOCUMENT_NAMES, *QUERY_NAMES)
RELEVANCE_NAMES = ("relevance", "relevances", "relevant", "rel", "label", "labels", "grade", "isselected", "hasanswer")
#: Columns of the relevant documents, or of the others.
JUDGED = re.compile(r"(hard)?(pos|neg|positive|negative)s?(passages?|ctxs|docs?|documents?)?\d*")
SCORE_NAMES = ("retrieverscore", "retrieverscores")
RANK_NAMES = ("rank", "ranks", "position")
ID_NAMES = ("queryid", "qid")
TRUTHS = {"true": 1, "yes": 1, "false": 0, "no": 0}


def are_queries(top: Sequence[Mapping[str, Data]]) -> bool:
    """Tell whether these first rows hold queries to rank for. With a column of texts or of classes, they do not."""
    names = list({name: None for row in top for name in row})
    relevance = first_named(names, RELEVANCE_NAMES)
    cells = [row.get(relevance or "") for row in top]
    words = {cell.lower() for cell in cells if isinstance(cell, str) and cell.strip()[:1].isalpha()}
    is_plain = not first_named(names, ["text", "sentence"]) and (
        words <= TRUTHS.keys() or plain_name(str(relevance)) not in ("label", "labels")
    )
    head = {str(name): [row.get(name) for row in top] for name in names}
    queries = [each for cell in head.get(first_named(head, QUERY_NAMES) or "", ()) for each in texts_in(cell)]
    is_paired = queries and isinstance(queries[0], str) and {0, 1} <= set(_judged_columns(head).values())
    return bool(is_plain and (is_paired or (first_named(names, ["query"]) and first_named(names, DOCUMENT_NAMES))))


@dataclass(frozen=True)
class QueryColumns:
    """The columns of a table that hold each part of a query. A field of the documents is named `outer.inner`."""

    query: str
    #: Without it, the candidates are the `judged` documents.
    document: str | None
    #: The relevance of the documents in each of these columns.
    judged: Mapping[str, int]
    relevance: str | None
    score: str | None
    id: str | None
    #: Whether a row holds all the documents of its query.
    has_lists: bool

    @classmethod
    def of(cls, table: Table, need: Need, text: Sequence[str], label: str | None) -> "QueryColumns":
        top = [row for _, row in islice(table.rows(), 200)]
        head = {name: [row.get(name) for row in top] for name in table.names}
        query, document, judged = _text_columns(table, head, text)
        for name in [] if text else filter(None, (query, document, *judged)):
            refuse_ids([each for cell in head[name] for each in texts_in(cell)], name, table.path, need)
        first = document or next(iter(judged))
        documents = head[first]
        if len(documents) > 1 and all(map(is_missing, documents)):
            raise HaltwiseError(f"Expected documents in column {first!r} of {table.path}, but it is empty.")
        has_lists = 2 * sum(as_list(text_of(cell)) is not None for cell in documents) >= len(documents)

        others = _other_columns(top, head, query, document, judged)
        names = list(others)
        score = _first_field(names, SCORE_NAMES)
        if need == "ignored":
            relevance = None
        elif label is not None:
            relevance = named(label, [*head, *(name for name in names if name not in head)], table.path.name)
        else:
            relevance = _relevance_column(table, others, bool(judged)) if document else None
        if relevance in judged:
            relevance = None
        elif relevance is None and not judged and need in ("expected", "optional"):
            unread = {name: cells for name, cells in others.items() if name != score and _may_judge(name, cells)}
            check_unlabelled(unread, (), table.path.name, need)
        for name in filter(None, (relevance, score)):
            check_commas((each for _, row in table.rows() for each in _listed(field_of(row, name))), name)
        found = ", ".join(repr(name) for name in (query, document, *judged, relevance, score) if name)
        log.info("%s: reading queries with their candidates from %s.", table.path.name, found)
        return cls(query, document, judged, relevance, score, first_named(names, ID_NAMES), has_lists)


def _text_columns(table: Table, head: Head, text: Sequence[str]) -> tuple[str, str | None, dict[str, int]]:
    """Find the columns of the query, of the candidates, and of documents whose relevance goes by their column."""
    names = list(head)
    judged = _judged_columns(head)
    texts: list[str | None] = [named(name, names, table.path.name) for name in text]
    if not texts and all(map(is_unnamed, names)):
        kinds = (_are_grades, are_ids, are_long_numbers)
        texts = [name for name in names if not any(are(head[name]) for are in kinds)]
        if len(texts) == 3 and all(is_prose(head[str(name)]) for name in texts[1:]):  # MS MARCO's triples
            return str(texts[0]), None, {str(texts[1]): 1, str(texts[2]): 0}
    elif not texts:
        texts = [first_named(names, QUERY_NAMES), first_named(names, DOCUMENT_NAMES + OTHER_TEXT_NAMES * (not judged))]
    match texts:
        case [str(query), str(document)] if document not in judged:
            return query, document, judged if 1 in judged.values() else {}
        case [str(query)] | [str(query), _] if {0, 1} <= set(judged.values()):
            return query, None, judged
    if judged:
        fix = "Positive documents need negative ones, or a list of documents, to be ranked among."
    elif sum(is_id(name) or are_ids(cells) for name, cells in head.items()) > 1:
        fix = "A file of ids, such as qrels or a TREC run, needs the texts joined to it."
    else:
        fix = "Name both with --text, the query first."
    raise HaltwiseError(
        f"Expected the columns query and document (or documents) in {table.path}, but found {names[:20]}. {fix}"
    )


def _other_columns(
    top: Sequence[Mapping[str, Data]], head: Head, query: str, document: str | None, judged: Collection[str]
) -> Head:
    """Give the documents' fields and the remaining columns, apart from unnamed ones of ids."""
    cells = head[document] if document else ()
    records = (each for cell in cells for each in _listed(cell) if isinstance(each, dict))
    names = dict.fromkeys([*head, *(f"{document}.{field}" for record in records for field in record)])
    others = {name: [field_of(row, name) for row in top] for name in names if name not in (query, document, *judged)}
    return {name: cells for name, cells in others.items() if not (is_unnamed(name) and identifies(cells, head[query]))}


def _judged_columns(head: Head) -> dict[str, int]:
    """Find the columns of positive and of negative documents. Those of single flags are none."""
    names = [name for name, cells in head.items() if JUDGED.fullmatch(plain_name(name)) and not _are_grades(cells)]
    return {name: int("pos" in plain_name(name)) for name in names}


def _relevance_column(table: Table, others: Head, is_judged: bool) -> str | None:
    """Find the column of relevance among the `others`, which are those without texts."""
    if all(map(is_unnamed, others)):
        return table.names[-1] if table.names[-1] in others else None
    relevance = _first_field(list(others), (*RELEVANCE_NAMES, "positive"))
    if relevance is None and not is_judged and (unclear := _first_field(list(others), ["score", "scores"])):
        raise HaltwiseError(
            f"The column {unclear!r} of {table.path} may be the relevance or the retriever's score. Rename it to "
            "relevance or retriever_score."
        )
    return relevance


def _may_judge(name: str, cells: Sequence[Data]) -> bool:
    """Tell whether a column that is not read may say which documents are relevant, by numbers or by listing some."""
    leaf = plain_name(name.rpartition(".")[2])
    if leaf in RANK_NAMES or is_id(name):
        return False
    values = [each for cell in cells for each in _listed(cell)]
    return _are_grades(values) or bool(re.search("gold|relevan|correct|click", leaf))


def _are_grades(values: Sequence[Data]) -> bool:
    cells = [str(value).lower() for value in values if not is_missing(value)]
    return bool(cells) and all(is_number(cell) or cell in TRUTHS for cell in cells) and not are_long_numbers(cells)


def _first_field(names: Sequence[str], usual: Sequence[str]) -> str | None:
    fields = {name.rpartition(".")[2]: name for name in reversed(names)}
    return first_named(names, usual) or fields.get(first_named(fields, usual) or "")


def field_of(row: Mapping[str, Data], name: str) -> Data:
    """Get a column's value or, for `outer.inner`, that field of a record or of each record in a list."""
    outer, _, inner = name.partition(".")
    if name in row or not inner:
        return row.get(name)
    if isinstance(record := row.get(outer), dict):
        return record.get(inner)
    return [each.get(inner) if isinstance(each, dict) else None for each in as_list(record) or ()]


def text_of(value: Data) -> Data:
    """Get the text of a record, which may be a list of texts. Anything else stays as it is."""
    return value.get(first_named(value, FIELD_NAMES), value) if isinstance(value, dict) else value


def texts_in(cell: Data) -> list[Data]:
    return [text_of(each) for each in _listed(text_of(cell)) if not is_missing(each)]


def _listed(cell: Data) -> list[Data]:
    return [cell] if (values := as_list(cell)) is None else values
