"""The layouts in which rerankers' data are published."""

import json

import numpy as np
import pytest

from haltwise.data.sources import read_samples, stream_samples
from haltwise.inference.errors import HaltwiseError, HaltwiseWarning

pytestmark = pytest.mark.filterwarnings("error::haltwise.HaltwiseWarning")
ROWS = [
    ("why did it fall", "the wind dropped at noon", ["we open at nine", "string is sold apart"]),
    ("when do you open", "we open at nine", ["red ones fly best", "the wind dropped at noon"]),
]
EXPECTED = {query: {good: 1} | dict.fromkeys(bad, 0) for query, good, bad in ROWS}


def jsonl(make, rows=ROWS):
    return "\n".join(json.dumps(make(*row)) for row in rows)


def records(texts, **fields):
    return [{"docid": at, "title": "Kites", "text": text, **fields} for at, text in enumerate(texts)]


def graded(samples):
    rows = zip(samples.items, samples.labels, strict=True)
    return {query.text: dict(zip(query.documents, gains, strict=True)) for query, gains in rows}


LAYOUTS = {
    "pos.jsonl": jsonl(lambda q, good, bad: {"query": q, "pos": [good], "neg": bad, "pos_scores": [0.9]}),
    "listed.jsonl": jsonl(lambda q, good, bad: {"query": q, "positive": [good], "documents": [*bad, good]}),
    "single.jsonl": jsonl(lambda q, good, bad: {"query": q, "positive": good, "documents": [*bad, good]}),
    "tuples.jsonl": jsonl(
        lambda q, good, bad: {"query": q, "positive": good, "negative_1": bad[0], "negative_2": bad[1]}
    ),
    "triples.csv": "anchor,positive,negative\n" + "".join(f"{q},{good},{b}\n" for q, good, bad in ROWS for b in bad),
    "passages.jsonl": jsonl(
        lambda q, good, bad: {"query": q, "positive_passages": records([good]), "negative_passages": records(bad)}
    ),
    "contexts.jsonl": jsonl(
        lambda q, good, bad: {
            "question": q,
            "positive_ctxs": records([good]),
            "negative_ctxs": [],
            "hard_negative_ctxs": records(bad),
        }
    ),
    "records.jsonl": jsonl(
        lambda q, good, bad: {"query": {"text": q}, "documents": records(bad, label=0) + records([good], label=1)}
    ),
    "columns.jsonl": jsonl(
        lambda q, good, bad: {"query": q, "passages": {"is_selected": [0, 0, 1], "passage_text": [*bad, good]}}
    ),
    "flags.csv": "query,document,positive\n"
    + "".join(f"{q},{text},{gain}\n" for q, gains in EXPECTED.items() for text, gain in gains.items()),
}
HEADERLESS = {
    "triples.tsv": "".join(f"{q}\t{good}\t{each}\n" for q, good, bad in ROWS for each in bad),
    "truths.tsv": "".join(
        f"{q}\t{text}\t{bool(gain)}\n" for q, gains in EXPECTED.items() for text, gain in gains.items()
    ),
    "ids.tsv": "".join(
        f"{8800 + len(q)}\tD{len(text)}\t{q}\t{text}\t{gain}\n"
        for q, gains in EXPECTED.items()
        for text, gain in gains.items()
    ),
}


@pytest.mark.parametrize("name", LAYOUTS | HEADERLESS)
def test_layouts(save, name):
    path = save((LAYOUTS | HEADERLESS)[name], name)
    samples = read_samples(path, labels="expected", output="ranking" if name in HEADERLESS else None)
    assert graded(samples) == EXPECTED
    assert [window.items[0] for window in stream_samples(path, 1, output="ranking")] == samples.items


def test_lists_of_positives_in_python():
    rows = [{"query": query, "positive": [good], "negative": bad} for query, good, bad in ROWS]
    assert graded(read_samples(rows, labels="optional")) == EXPECTED


def test_triplets_of_arrays_are_no_queries():
    arrays = dict.fromkeys(("anchor", "positive", "negative"), np.ones((2, 3)))
    assert read_samples(arrays, labels="optional").kind == "tensor"


def test_the_order_of_the_candidates_does_not_show_the_positive_one():
    rows = [{"query": f"kite {at}", "pos": ["yes it flies"], "neg": ["no wind", "no string"]} for at in range(90)]
    samples = read_samples(rows, labels="optional")
    assert min(map(sum, zip(*samples.labels, strict=True))) > 15
    assert samples.columns["documents"] == [list(query.documents) for query in samples.items]


def test_ids_beside_the_texts_are_no_relevance(save):
    content = "".join(f"{at // 2}\t{7000 + at}\twhy is kite {at // 2} down\tit fell {at} times\n" for at in range(4))
    samples = read_samples(save(content, "a.tsv"), labels="expected", output="ranking")
    assert ([query.text for query in samples.items], samples.labels) == (
        ["why is kite 0 down", "why is kite 1 down"],
        None,
    )


def test_positives_that_the_retriever_missed_are_counted(save):
    content = jsonl(lambda q, good, bad: {"query": q, "positive": [good], "documents": ROWS[0][2]})
    with pytest.warns(HaltwiseWarning, match="1 positive documents .* line 1"):
        assert read_samples(save(content, "a.jsonl"), labels="expected").labels == [(0, 0), (1, 0)]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.tsv", "query-id\tcorpus-id\tscore\n1\t184\t1\n2\t12\t1\n", "qrels"),
        ("a.tsv", "1\t0\t184\t1\n2\t0\t12\t1\n", "qrels"),
        (
            "a.tsv",
            "1\twhy did it fall\tthe wind dropped\n0\twhy did it fall\twe open at nine\n",
            "'column 1'.* --label",
        ),
        ("a.csv", "query,document,relevance\nq1,d7,1\nq2,d9,0\n", "ids such as 'q1'"),
        ("a.jsonl", jsonl(lambda q, good, bad: {"query": q, "pos": [17], "neg": [4, 9]}), "ids such as 4"),
        ("a.jsonl", jsonl(lambda q, good, bad: {"query": q, "positive": good}), "need negative ones"),
        ("a.jsonl", jsonl(lambda q, good, bad: {"query": q, "positive": [good], "docs": ["a b"]}), "none is"),
        ("a.jsonl", jsonl(lambda q, good, bad: {"query": q, "docs": bad, "relevant": [7001, 7002]}), "large as ids"),
        ("a.jsonl", jsonl(lambda q, good, bad: {"query": q, "docs": bad, "votes": [0, 3]}), "'votes'.* --label"),
        ("a.csv", "query,document,relevance\nwhy,no wind,1\nSumme,,1\n", "a document for the query 'Summe' at line 3"),
    ],
)
def test_other_layouts_are_refused_by_name(save, name, content, message):
    with pytest.raises(HaltwiseError, match=message):
        read_samples(save(content, name), labels="expected", output="ranking")
