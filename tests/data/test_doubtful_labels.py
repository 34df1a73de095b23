"""Nothing that looks like labels is dropped or taken for something else in silence."""

import json
import warnings

import fitting
import pytest

import haltwise as hw
from haltwise.data.samples import Samples, Tags
from haltwise.data.sources import read_samples
from haltwise.fitting.rows import merged_caveats
from haltwise.inference.errors import HaltwiseError, HaltwiseWarning
from haltwise.outputs.kinds import kind_of_inputs

pytestmark = pytest.mark.filterwarnings("error::haltwise.HaltwiseWarning")


def table(header, cells):
    return "\n".join([f"text,{header}", *(f"the kite flew {at} times,{cell}" for at, cell in enumerate(cells))])


def jsonl(*records):
    return "\n".join(map(json.dumps, records))


FLAGS = ["1,0,0", "0,1,1", "1,1,0", "0,0,1"]


@pytest.mark.parametrize("cell", ["n/a", "#N/A", "?", "2", "-1", "ja", ""])
@pytest.mark.parametrize("above", [1, 60])
def test_a_bad_cell_does_not_hide_its_column_of_flags(save, cell, above):
    path = save(table("wind,string,shop", [*FLAGS * above, f"0,{cell},1"]))
    with pytest.raises(HaltwiseError, match=f"0 or 1 in column 'string' at line {4 * above + 2} "):
        read_samples(path, labels="expected")


@pytest.mark.parametrize("title", ["", "Post,Topics,\n"])
@pytest.mark.parametrize("one", ["1", "1.00", "1E+00", '"1,0"', "\uff11"])
def test_flags_as_spreadsheets_write_them(save, title, one):
    path = save(title + table("wind,string", [f"{one},0", f"0,{one}"]))
    assert read_samples(path, labels="expected").labels == [("wind",), ("string",)]


def test_a_blank_flag_is_zero_unless_most_zeros_are_written_out(save):
    path = save(table("wind,string", ["1,", ",1", "0,1", ",1"]))
    assert read_samples(path, labels="expected").labels == [("wind",)] + [("string",)] * 3
    path = save(table("wind,string", ["1,0", "0,1", ",", "0,0"]))
    assert read_samples(path, labels="partial", output="multi-label").labels == [("wind",), ("string",), None, ()]
    with pytest.raises(HaltwiseError, match="0 or 1 in column 'wind' at line 4 "):
        read_samples(path, labels="expected")


def test_a_true_minus_sign_makes_a_number_negative(save):
    path = save(table("score", ["0.5", "\u22121.25", "2.5", "3.5", "1e\u22122"]))
    assert read_samples(path, labels="expected").labels == ["0.5", "-1.25", "2.5", "3.5", "1e-2"]


def test_a_table_of_flags_alone_is_said_to_have_no_text(save):
    with pytest.raises(HaltwiseError, match=r"text column .* found none\."):
        read_samples(save("wind,string\n1,0\n0,1\n"), labels="expected")


def test_a_label_may_first_be_flagged_far_down_and_counts_are_no_flags(save):
    path = save(table("wind,string,shop,likes", [*(f"1,0,,{at % 4}" for at in range(300)), "0,1,1,0"]))
    assert read_samples(path, labels="expected").labels[-2:] == [("wind",), ("string", "shop")]


@pytest.mark.parametrize(("need", "output"), [("expected", None), ("optional", "multi-label")])
def test_rows_of_minus_one_are_left_out_and_counted(save, need, output):
    path = save(table("wind,string", ["1,0", "-1,-1", "-1,-1", "-1.0,-1", "0,1"]))
    with pytest.warns(HaltwiseWarning, match=r"Leaving out 3 rows .* line 3"):
        samples = read_samples(path, labels=need, output=output)
    assert (samples.items[1], samples.labels) == ("the kite flew 4 times", [("wind",), ("string",)])
    assert read_samples(path, labels="partial", output="multi-label").labels[1:] == [None] * 3 + [("string",)]
    assert len(read_samples(path, labels="ignored")) == 5


@pytest.mark.parametrize(
    ("cells", "message", "output"),
    [
        (["a", "b"] * 299 + ['"a,b"', "a"], "only 1 of 600 rows have several, the first at line 600", "multi-label"),
        (["bad", "good"] * 299 + ["N/A", "bad"], "a class .* line 600 .*'N/A'", "single-label"),
        (["0", "1"] * 5 + ["n/a"], "a number.* line 12 .*'n/a'", "single-label"),
        ([f"{at}.5" for at in range(30)] + ["4.5x"], "a number.* line 32", "single-label"),
        (["0", "1", "-1", "2"], "class from 0 up .* line 4", "single-label"),
        (range(700, 730), "no number repeats", "score"),
        ([f'"[{at}, {at + 4}]"' for at in range(30)], "offsets of a span", "multi-label"),
    ],
)
def test_labels_that_may_mean_something_else_need_the_output_named(save, cells, message, output):
    path = save(table("label", cells))
    with pytest.raises(HaltwiseError, match=f"{message}.*--output {output}"):
        read_samples(path, labels="expected")
    assert len(read_samples(path, labels="expected", output=output).labels) == len(cells)


@pytest.mark.parametrize("cells", [["-1", "0", "1"], ["-1", "1"], ["-2", "-1", "2"], ["1", "2", "3", "other"]])
def test_ordinary_numbered_classes_pass(save, cells):
    assert read_samples(save(table("label", cells * 10)), labels="expected").labels == cells * 10


def test_an_error_cell_is_no_empty_set(save):
    with pytest.raises(HaltwiseError, match=r"line 4 .*#REF!"):
        read_samples(save(table("labels", ["a", "a|b", "#REF!", "b"])), labels="expected")


def test_one_set_among_single_labels_in_python_is_refused():
    samples = read_samples((["a kite"] * 100, ["a", "b"] * 49 + [["a", "b"], "a"]), labels="optional")
    with pytest.raises(HaltwiseError, match=r"only 1 of 100 .* row 98"):
        kind_of_inputs(None, samples, False)
    assert kind_of_inputs("multi-label", samples, False) == "multi-label"


def test_a_column_that_may_be_labels_is_named_where_labels_are_optional(save):
    with pytest.warns(HaltwiseWarning, match=r"without labels. If they are in 'team'"):
        assert read_samples(save(table("team", "abab")), labels="optional").labels is None


@pytest.mark.parametrize(
    "content",
    [
        table("label", [1, 0, 1]) + "\nTotal,2",
        table("label", "abc") + "\nGrand total:,",
        "query,document,relevance\nwhy,since it blew,1\nwhy,at noon,0\nTOTAL,,1",
    ],
)
def test_a_row_of_totals_is_no_sample(save, content):
    with pytest.raises(HaltwiseError, match=f"line {content.count(chr(10)) + 1} .* totals"):
        read_samples(save(content), labels="expected")


def test_a_text_may_say_total(save):
    assert read_samples(save("text,label\ntotal,1\nkite,a\nTotal,b\n"), labels="required").labels == ["1", "a", "b"]


LINES = [f"{('my', 'the', 'a', 'that')[at % 4]} kite flew {at} times." for at in range(40)]


@pytest.mark.parametrize(
    "form",
    ["{t} ## {y}", "{t},{y}", "{y}::{t}", "[{y}] {t}", "{t} ({y})", "{t} - {y}", "{t} {y}", "{t}   {y}", "{n} {t}"],
)
def test_labels_joined_to_the_lines_of_a_text_file_are_pointed_out(save, form):
    lines = [form.format(t=text, y=("praise", "fault")[at // 20], n=at // 20) for at, text in enumerate(LINES)]
    with pytest.warns(HaltwiseWarning, match=r"Nearly all lines .* one of 2 words"):
        assert read_samples(save("\n".join([*lines, "and one without"]), "a.txt"), labels="expected").labels is None


@pytest.mark.parametrize("form", ["{}", "{} Why?", "user: {}", "what's {}", "2026-03-01 {}"])
def test_plain_lines_get_no_warning(save, form):
    lines = list(map(form.format, LINES))
    assert read_samples(save("\n".join(lines), "a.txt"), labels="expected").items == lines


@pytest.mark.parametrize(
    "record",
    [
        {"label": [[0, 4, "PER"], [10, 15, "LOC"]]},
        {"entities": [{"start_offset": 0, "end_offset": 4, "label": "PER"}]},
        {"spans": [{"start": 0, "end": 4, "label": "PER"}], "answer": "accept"},
        {"tokens": ["Ines", "left"], "ner": [[0, 0, "PER"], [1, 1, "ACT"]]},
        {"data": {"text": "Ines"}, "annotations": [{"result": [{"value": {"start": 0, "end": 4, "labels": ["PER"]}}]}]},
    ],
)
@pytest.mark.parametrize("need", ["expected", "optional"])
def test_spans_are_refused_by_name(save, record, need):
    path = save(jsonl(*[{"text": "Ines left Porto"} | record] * 2), "a.jsonl")
    with pytest.raises(HaltwiseError, match="spans with offsets"):
        read_samples(path, labels=need)
    assert len(read_samples(path, labels="ignored")) == 2


@pytest.mark.parametrize("column", ["tokens", "mentions", "spans"])
@pytest.mark.parametrize(
    ("record", "label"),
    [
        ({"intent": "leave"}, "leave"),
        ({"accept": ["a"], "answer": "accept"}, "a"),
        ({"rating": 4}, "4"),
        ({"wind": 1, "shop": 0}, ("wind",)),
        ({"cats": {"a": 1.0, "b": 0.0}}, "a"),
    ],
)
def test_spans_beside_a_class_are_only_another_column(save, column, record, label):
    record = {"text": "Ines left", column: [{"text": "Ines", "start": 0, "end": 4}]} | record
    assert read_samples(save(jsonl(record, record), "a.jsonl"), labels="expected").labels == [label] * 2


@pytest.mark.parametrize("cells", [["bad", "good"] * 9 + ["n/a"], [f"kind{at}" for at in range(80)] + ["none"]])
def test_a_class_may_be_called_none(save, cells):
    assert read_samples(save(table("label", cells * 5)), labels="expected").labels == cells * 5


@pytest.mark.parametrize("cell", ["B-PER O", "\"['B-PER', 'O']\""])
def test_tags_beside_a_text_are_no_classes(save, cell):
    labels = read_samples(save(f"text,labels\nInes left,{cell}\nso,O\n"), labels="expected").labels
    assert (labels, type(labels[0])) == ([("B-PER", "O"), ("O",)], Tags)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (
            "".join(f"{at // 2}\twhy is kite {at // 2} down\tit fell {at} times\n" for at in range(6)),
            "--output ranking",
        ),
        (table("customer", [48213, 51007, 48213]), "--label"),
        (table("userId", [1, 2, 1]), "--label"),
        ("text,label\n90417,a\n90552,b\n", "ids such as '90417'"),
        ("tokens,ner_tags\n[101 7592],['O' 'O']\n", "tokenizer's ids"),
    ],
)
def test_ids_are_neither_labels_nor_texts(save, content, message):
    with pytest.raises(HaltwiseError, match=message):
        read_samples(save(content), labels="expected")


def test_named_columns_are_read_whatever_they_hold(save):
    samples = read_samples(save("text,zip\n90417,10115\n90552,10115\n"), labels="expected", text="text", label="zip")
    assert (samples.items, samples.labels) == (["90417", "90552"], ["10115"] * 2)


def test_labels_that_differ_by_case_are_named_across_the_splits():
    training, calibration = (Samples("text", ["a", "b"], labels) for labels in (["Wind", "shop"], [("wind",), None]))
    assert merged_caveats(training, None) == ()
    assert merged_caveats(training, calibration)[0].endswith("one class: 'Wind' and 'wind'.")


def test_that_labels_were_merged_is_saved_and_outlasts_a_calibration(bert, tmp_path):
    warnings.simplefilter("ignore", HaltwiseWarning)
    texts, labels = fitting.texts(150)
    labels = [label.title() if at % 3 and label == "cards" else label for at, label in enumerate(labels)]
    hw.fit(bert, (texts, labels), tolerance=0.3, out=tmp_path / "run")
    fitted = hw.load(tmp_path / "run")
    for model in (fitted, hw.calibrate(fitted, fitting.texts(80, seed=1))):
        assert sum("'Cards' and 'cards'" in caveat for caveat in model.certificate.caveats) == 1
