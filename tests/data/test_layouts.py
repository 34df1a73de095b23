"""Tables without a usual header, labels beside their texts, folders of texts, and the exports of other tools."""

import csv
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from haltwise.data.sources import read_samples, stream_samples
from haltwise.data.splits import choose_split
from haltwise.inference.errors import HaltwiseError, HaltwiseWarning

TEXTS = ["my kite will not fly", "the string is too short", "when does the shop open"]
LABELS = ["question", "fault", "question"]
ROWS = list(zip(TEXTS, LABELS, strict=True))


def lines(template):
    return "".join(template.format(text=text, label=label) + "\n" for text, label in ROWS)


def records(make):
    return "".join(json.dumps(make(text, label)) + "\n" for text, label in ROWS)


def task(text, *labels, cancelled=False):
    """As Label Studio exports it."""
    annotations = [{"was_cancelled": cancelled, "result": [{"value": {"choices": [label]}}]} for label in labels]
    return {"id": 1, "data": {"text": text}, "annotations": annotations}


def read(source, **options):
    samples = read_samples(source, labels="required", **options)
    return samples.items, samples.labels


LAYOUTS = {
    "label-first.csv": lines("{label},{text}"),
    "label-last.tsv": lines("{text}\t{label}"),
    "unnamed.csv": ",label\n" + lines("{text},{label}"),
    "numbered.csv": "0,1\n" + lines("{text},{label}"),
    "question-for-a-name.csv": "What went wrong with it?,category\n" + lines("{text},{label}"),
    "class-for-a-name.csv": "comment,fault\n" + lines("{text},{label}"),
    "two-row-header.csv": "Details,Values\ntext,score\n" + lines("{text},{label}"),
    "tabs.txt": lines("{label}\t{text}"),
    "semicolon.txt": lines("{text};{label}"),
    "bars.txt": lines("{text} ||| {label}"),
    "fasttext.txt": lines("__label__{label} {text}"),
    "fasttext-last.txt": lines("{text}\t__label__{label}"),
    "columns.json": json.dumps({"text": dict(enumerate(TEXTS)), "label": dict(enumerate(LABELS))}),
    "index.json": json.dumps({at: {"text": text, "label": label} for at, (text, label) in enumerate(ROWS)}),
    "split.json": json.dumps({"columns": ["text", "label"], "index": [0, 1, 2], "data": ROWS}),
    "lists.json": json.dumps({"text": TEXTS, "label": LABELS}),
    "doccano.jsonl": records(lambda text, label: {"text": text, "label": [label], "Comments": []}),
    "prodigy.jsonl": records(lambda text, label: {"text": text, "accept": [label], "answer": "accept"}),
    "spacy.jsonl": records(lambda text, label: {"text": text, "cats": {"other": 0.0, label: 1.0}}),
    "nested.jsonl": records(lambda text, label: {"inputs": {"text": text}, "gold": {"label": label}}),
    "choices.jsonl": records(lambda text, label: {"text": text, "sentiment": {"choices": [label]}}),
    "label-studio.json": json.dumps([task(text, label, label) for text, label in ROWS]),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_layouts(save, name):
    path = save(LAYOUTS[name], name)
    assert read(path) == (TEXTS, LABELS)
    assert [text for window in stream_samples(path, 2) for text in window.items] == TEXTS


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    texts=st.lists(
        st.lists(st.sampled_from(["kite", "is,", '"so"', "7", "red;"]), min_size=3).map(" ".join),
        min_size=4,
        unique=True,
    ),
    classes=st.sampled_from([("question", "comment"), ("1", "0"), ("4.5", "0.25"), ("very good", "bad")]),
    order=st.permutations([0, 1]),
    header=st.sampled_from([None, ("text", "label"), ("gripe", "mood")]),
    separator=st.sampled_from(",\t"),
)
def test_no_row_is_lost_or_gained_whatever_the_header(tmp_path_factory, texts, classes, order, header, separator):
    labels = [classes[at % 2] for at in range(len(texts))]
    rows = list(zip(texts, labels, strict=True))
    path = tmp_path_factory.getbasetemp() / "header.csv"
    with path.open("w", newline="") as file:
        for row in [header, *rows] if header else rows:
            csv.writer(file, delimiter=separator).writerow([row[at] for at in order])
    assert read(path) == read(path, text=order[0] + 1, label=order[1] + 1) == (texts, labels)


def test_two_sentences_and_a_score(save):
    path = save("a man is dancing,a man dances well,4.75\nthe cat sits down,a dog runs off,0.0\n")
    pairs = [("a man is dancing", "a man dances well"), ("the cat sits down", "a dog runs off")]
    assert read(path) == read(path, text=["1", "2"], label="3") == (pairs, ["4.75", "0.0"])


def test_a_name_goes_before_a_number(save):
    assert read(save("text,3,1\na,b,c\n"), label=3) == (["a"], ["b"])


def test_a_score_is_the_label_only_failing_any_other(save):
    assert read(save("id,text,year,Score\n1,a,2001,0.5\n"))[1] == ["0.5"]
    assert read(save("text,rating,sentiment\na,5,good\n"))[1] == ["good"]


@pytest.mark.parametrize("top", ["", "Kite shop\ntext\n", "Kite shop, week 7\n\nreview\n", "Customer review\n"])
def test_a_single_column(save, top):
    assert read_samples(save(top + lines("{text}")), labels="ignored").items == TEXTS


def test_a_doubtful_first_row_is_settled_by_a_name_or_a_number(save):
    path = save("Kite lost\n" + lines("{text}"))
    with pytest.raises(HaltwiseError, match="could be either: 'Kite lost'"):
        read_samples(path, labels="ignored")
    assert read_samples(path, labels="ignored", text="kite lost").items == TEXTS
    assert read_samples(path, labels="ignored", text=1).items == ["Kite lost", *TEXTS]
    with pytest.warns(HaltwiseWarning, match="'Thanks' as the header"):
        read_samples(save("Thanks\n" + lines("{text}")), labels="ignored")


def test_text_in_unnamed_columns_is_kept_with_a_warning(save):
    with pytest.warns(HaltwiseWarning, match="Unnamed columns .* line 5"):
        samples = read_samples(
            save("v1,v2,,\n" + lines("{label},{text},,") + "fault,it tore, badly,\n"), labels="required"
        )
    assert (samples.items, samples.labels) == ([*TEXTS, "it tore"], [*LABELS, "fault"])
    assert samples.columns["column 3"] == ["", "", "", " badly"]


@pytest.mark.parametrize(
    "content",
    [
        records(
            lambda text, label: {"text": text, "label": label, "answer": "reject" if label == "fault" else "accept"}
        ),
        records(lambda text, label: task(text, label, cancelled=label == "fault")),
    ],
)
def test_rejected_rows_are_no_truth_but_are_predicted(save, content):
    path = save(content, "a.jsonl")
    with pytest.warns(HaltwiseWarning, match="Leaving out 1 rows"):
        assert read(path) == (TEXTS[::2], LABELS[::2])
    assert read_samples(path, labels="ignored").items == TEXTS


def test_an_answer_may_be_the_label(save):
    assert read(save("text,answer\na,accept\nb,reject\n"), label="answer")[1] == ["accept", "reject"]


def test_a_class_may_have_a_comma_in_its_name(save):
    with pytest.warns(HaltwiseWarning, match="read as one"):
        assert read(save('text,label\na,"Food, drink"\nb,Food\n'))[1] == ["Food, drink", "Food"]


@pytest.mark.parametrize(
    ("name", "content", "options", "message"),
    [
        ("a.csv", "text,label\na,['x']\nb,\"['x', 'y']\"\nc,['y']\n", {"output": "score"}, "line 3 .* multi-label"),
        ("a.csv", "text;label\na;4,5\nb;1,25\n", {}, "decimal point"),
        ("a.csv", "a man is dancing,n/a\nthe cat sits down,0.5\n", {}, "could be either"),
        ("a.json", json.dumps([task("a", "x", "y")]), {"output": "single-label"}, "multi-label"),
        ("a.jsonl", '{"text": "a", "label": []}\n', {}, "1 empty"),
        ("a.jsonl", '{"text": "a", "label": {"id": 1, "name": "x"}}\n', {}, "COLUMN.FIELD"),
        ("a.csv", "text,label\na,x\nb,#N/A\n", {}, "line 3.* error cells"),
        ("a.csv", "text,body,label\n,a,x\n ,b,y\n", {}, "'text' .* is empty"),
        ("a.csv", "What went wrong with it?,Kind\n" + lines("{text},{label}"), {}, "could be either"),
        ("a.csv", lines("{label},{text}"), {"text": 0}, "from 1 to 2"),
        ("a.csv", lines("{label},{text}"), {"label": 3}, "from 1 to 2"),
    ],
)
def test_refusals_name_the_doubt(save, name, content, options, message):
    with pytest.raises(HaltwiseError, match=message):
        read(save(content, name), **options)


def test_a_folder_of_texts_for_each_class(tmp_path, save):
    save("notes", "train/urls.txt")
    save("très\nbon\n".encode("cp1252"), "train/good/test_drive.txt")
    save("dull", "train/bad/1.txt")
    save("fine", "test/good/2.txt")
    save("poor", "test/bad/3.txt")
    samples = read_samples(choose_split(tmp_path, "train"), labels="required")
    assert (samples.items, samples.labels) == (["dull", "très\nbon"], ["bad", "good"])
    assert samples.columns == {"file": ["bad/1.txt", "good/test_drive.txt"]}
    assert list(next(stream_samples(tmp_path / "test", 5)).items) == ["poor", "fine"]
    with pytest.raises(HaltwiseError, match="are splits"):
        read(tmp_path)


@pytest.mark.parametrize("content", ["text;score\na;4,5\nb;3\n", "text;label\na;4,5\nb;3\nc;2,05\n"])
def test_scores_may_have_decimal_commas(tmp_path, content):
    (tmp_path / "a.csv").write_text(content)
    assert read_samples(tmp_path / "a.csv", labels="required").labels[:2] == ["4,5", "3"]
