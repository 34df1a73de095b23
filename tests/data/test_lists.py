"""Data whose labels are lists: sets of labels, tags, and relevance."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import haltwise as hw
from haltwise.data.samples import Tags
from haltwise.data.sources import read_samples, stream_samples
from haltwise.fitting.split import groups_of
from haltwise.inference.ranking import Query

pytestmark = pytest.mark.filterwarnings("ignore::haltwise.HaltwiseWarning")


@pytest.fixture
def read(tmp_path):
    def read(name, content, labels="required", **options):
        (tmp_path / name).write_text(content if isinstance(content, str) else "\n".join(map(json.dumps, content)))
        return read_samples(tmp_path / name, labels=labels, **options)

    return read


@pytest.mark.parametrize(
    ("name", "content", "options"),
    [
        ("a.csv", 'text,labels\na,x\nb,"x,z"\nc,z\nd,\n', {}),
        ("a.tsv", "Text\tLabels\na\tx\nb\tx | z\nc\tz\nd\t\n", {}),
        ("a.csv", "text,labels\na,['x']\nb,\"['x', 'z']\"\nc,['z']\nd,[]\n", {}),
        ("a.csv", "id,text,x,z\n1,a,1,0\n2,b,1,1\n3,c,0,1\n4,d,0,0\n", {}),
        ("a.csv", "text;x;z;old\na;TRUE;;1\nb;yes;1;0\nc;0;1.0;1\nd;;;0\n", {"label": ["x", "3"]}),
        ("a.jsonl", [{"text": a, "labels": list(b)} for a, b in zip("abcd", ["x", "xz", "z", ""], strict=True)], {}),
        ("a.txt", "__label__x a\n__label__x __label__z b\n__label__z c\nd\n", {}),
    ],
)
def test_sets_of_labels(read, name, content, options):
    samples = read(name, content, **options)
    assert (list(samples.items), samples.labels) == (list("abcd"), [("x",), ("x", "z"), ("z",), ()])


def test_sets_where_one_label_is_wanted_and_flags_that_are_neither_0_nor_1_are_refused(read):
    with pytest.raises(hw.HaltwiseError, match=r"line 3 .* multi-label"):
        read("a.tsv", "text\tlabel\na\t0\nb\t0,2\nc\t2\n", output="single-label")
    with pytest.raises(hw.HaltwiseError, match="0 or 1 in column 'y' at line 3"):
        read("a.csv", "text,x,y\na,1,0\nb,1,-1\n", label=["x", "y"])


SENTENCES = [
    {"tokens": ["New", "York", ",", "hi"], "ner_tags": ["B-LOC", "I-LOC", "O", "O"]},
    {"tokens": ["#go"], "ner_tags": ["O"]},
]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "New\tB-LOC\nYork\tI-LOC\n,\tO\nhi\tO\n\t\n#go\tO\n"),
        (
            "eng.train",
            "-DOCSTART- -X- O O\n\nNew NNP I-NP B-LOC\nYork NNP I-NP I-LOC\n, , O O\nhi UH O O\n\n\n#go X O O",
        ),
        ("a.conll", "# id 1\n1 New B-LOC\n2 York I-LOC\n3 , O\n4 hi O\n\n# id 2\n1 #go O\n"),
        ("a.csv", 'word,tag\nNew,B-LOC\nYork,I-LOC\n",",O\nhi,O\n,\n#go,O\n'),
        ("a.jsonl", SENTENCES),
        ("a.tsv", "tokens\tner_tags\n" + "".join("{tokens}\t{ner_tags}\n".format(**row) for row in SENTENCES)),
    ],
)
def test_tagged_words(read, name, content):
    samples = read(name, content)
    assert list(samples.items) == ["New York , hi", "#go"]
    assert samples.labels == [("B-LOC", "I-LOC", "O", "O"), ("O",)]
    assert isinstance(samples.labels[0], Tags)


def test_tags_from_python_and_by_the_names_that_parquet_keeps(tmp_path):
    words, tags = ([row[name] for row in SENTENCES] for name in ("tokens", "ner_tags"))
    names = ["O", "B-LOC", "I-LOC"]
    features = {"ner_tags": {"feature": {"names": names, "_type": "ClassLabel"}, "_type": "List"}}
    table = pa.table({"tokens": words, "ner_tags": [list(map(names.index, row)) for row in tags]})
    stored = {"huggingface": json.dumps({"info": {"features": features}})}
    pq.write_table(table.replace_schema_metadata(stored), tmp_path / "a.parquet")
    for source in (tmp_path / "a.parquet", SENTENCES, (words, tags), (list(map(" ".join, words)), tags)):
        samples = read_samples(source, labels="required")
        assert (list(samples.items), samples.labels) == (["New York , hi", "#go"], list(map(tuple, tags)))
        assert isinstance(samples.labels[0], Tags)


def test_a_word_without_its_tag_is_refused(read):
    with pytest.raises(hw.HaltwiseError, match="on line 7"):
        read("a.txt", "a O\nb O\nc B-X\nd O\ne O\nf O\ng\n")
    with pytest.raises(hw.HaltwiseError, match="2 words and 1 tags"):
        read("a.jsonl", [{"tokens": ["a", "b"], "ner_tags": ["O"]}] * 2)


LISTS = [
    {"query": "q", "documents": ["a", "b"], "relevance": [0, 2], "retriever_scores": [3.5, 1]},
    {"query": "r", "documents": ["c"], "relevance": [1], "retriever_scores": [2]},
]
QUERIES = [Query("q", ("a", "b"), (3.5, 1)), Query("r", ("c",), (2,))]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", LISTS),
        ("a.csv", "query,document,relevance,retriever_score\nq,a,0,3.5\nq,b,2,1\nr,c,1,2\n"),
        ("a.csv", "My run\n\nQuery;Passage;Label;Retriever Score\nq;a;;3,5\nr;c;1;2\nq;b;2;1\n"),
    ],
)
def test_queries(read, name, content):
    samples = read(name, content)
    assert (list(samples.items), samples.labels) == (QUERIES, [(0, 2), (1,)])


def test_queries_from_python_and_in_windows(read, tmp_path):
    assert list(read_samples(LISTS, labels="optional").items) == QUERIES
    pairs = read_samples(([("q", "a"), ("q", "b")], np.array([0, 1])), labels="optional", output="ranking")
    assert (list(pairs.items), pairs.labels) == ([Query("q", ("a", "b"))], [(0, 1)])
    assert read("a.csv", "query,document\nq,a\nr,c\nq,b\n").labels is None
    windows = stream_samples(tmp_path / "a.csv", 1, output="ranking")
    assert [each.columns for each in windows] == [
        {"query": ["q"], "document": [["a", "b"]]},
        {"query": ["r"], "document": [["c"]]},
    ]


def test_named_columns_are_pairs_as_before(read):
    samples = read("a.csv", "query,document,label\nq,a,0\nq,b,1\n", text=["query", "document"])
    assert list(samples.items) == [("q", "a"), ("q", "b")]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "query,document,score\nq,a,1\n", "relevance or the retriever's"),
        ("a.csv", "query,document,relevance\nq,a,1\nr,b,\n", "found none at line 3"),
        ("a.csv", "query,document,relevance\nq,a,high\n", "finite number .* line 2"),
        ("a.jsonl", [LISTS[0] | {"relevance": [1]}, LISTS[1]], "each of 2 documents at line 1"),
        ("a.jsonl", [LISTS[0], {"query": "r"}], "list of texts at line 2"),
    ],
)
def test_unclear_queries_are_refused(read, name, content, message):
    with pytest.raises(hw.HaltwiseError, match=message):
        read(name, content)


@pytest.mark.parametrize(
    "content",
    [
        "sentence_id,word,tag\n0,New,B-LOC\n0,York,I-LOC\n0,hi,O\n1,go,O\n",
        "Sentence #,Word,POS,Tag\nSentence: 1,New,NNP,B-LOC\n,York,NNP,I-LOC\n,hi,UH,O\nSentence: 2,go,VB,O\n",
        "7\tNew\tB-LOC\n7\tYork\tI-LOC\n7\thi\tO\n8\tgo\tO\n",
        "tokens,ner_tags\n['New' 'York' 'hi'],['B-LOC' 'I-LOC' 'O']\n['go'],['O']\n",
    ],
)
def test_sentences_by_their_ids_and_lists_as_numpy_writes_them(read, content):
    samples = read("a.csv", content)
    assert (list(samples.items), samples.labels) == (["New York hi", "go"], [("B-LOC", "I-LOC", "O"), ("O",)])


def test_a_name_in_a_list_is_never_split_and_a_list_of_two_is_always_a_set(read):
    assert read("a.jsonl", [{"text": "a", "labels": ["Law, Government", "Sports"]}] * 2).labels[0] == (
        "Law, Government",
        "Sports",
    )
    assert read("a.tsv", "text\tlabels\na\t['x']\nb\t['x' 'urgent']\n").labels == [("x",), ("x", "urgent")]


@pytest.mark.parametrize(
    ("row", "item"),
    [
        ({"text": "a b", "label": "x", "tokens": ["c", "d"]}, "a b"),
        ({"text": "a b", "query": "q", "document": "d", "label": 1}, "a b"),
        ({"query": "q", "doc": "d", "label": "x"}, "q"),
    ],
)
def test_further_columns_do_not_make_a_classifier_s_table_another_kind(read, row, item):
    assert list(read("a.jsonl", [row, row]).items) == [item, item]


def test_a_document_that_looks_like_a_list_is_a_document_and_a_query_has_one_group(read):
    samples = read("a.csv", "query,document,user\nq,a,u\nq,[12],u\nq,b,u\nr,c,u\n")
    assert list(samples.items) == [Query("q", ("a", "[12]", "b")), Query("r", ("c",))]
    assert groups_of(samples, "user") == ["u", "u"]
    with pytest.raises(hw.HaltwiseError, match="one 'document' for each query"):
        groups_of(samples, "document")


@pytest.mark.parametrize("column", ["relevance", "retriever_score"])
def test_a_comma_in_a_candidate_s_number_is_a_decimal_one_unless_all_could_mark_thousands(read, column):
    table = f"query;document;{column}\nq;a;1,234\nq;b;987\n"
    with pytest.raises(hw.HaltwiseError, match=f"{column} 1,234 may mark thousands"):
        read("a.csv", table, "optional")
    samples = read("a.csv", table + "r;c;0,5\n", "optional")
    assert (samples.items[0].scores or samples.labels[0]) == (1.234, 987)


@pytest.mark.parametrize("labels", [["cards", "cards|urgent", "loans"], ["cards|urgent", "loans|urgent"]])
def test_joined_names_that_do_not_all_stand_alone_are_not_taken_for_classes_in_silence(read, labels):
    table = "text,label\n" + "".join(f"some text,{label}\n" for label in labels)
    with pytest.warns(hw.HaltwiseWarning, match=r"'cards\|urgent' .* --output multi-label"):
        assert read("a.csv", table).labels == labels
    assert ("cards", "urgent") in read("a.csv", table, output="multi-label").labels
