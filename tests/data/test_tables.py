import csv
import gzip
import json
import logging
import tracemalloc

import pytest
import torch
from hypothesis import assume, given, seed, settings
from hypothesis import strategies as st

from haltwise.data.sources import read_samples, stream_samples
from haltwise.data.tables import write_table
from haltwise.inference.errors import HaltwiseError, HaltwiseWarning

TEXTS = ["café, s'il vous plaît", "a €5 fee; why?"]
LABELS = ["007", "NA"]
BODY = '"café, s\'il vous plaît",007\na €5 fee; why?,NA\n'
CLEAN = "text,label\n" + BODY
TABS = "text\tlabel\ncafé, s'il vous plaît\t007\na €5 fee; why?\tNA\n"
RECORDS = [{"text": text, "label": label} for text, label in zip(TEXTS, LABELS, strict=True)]
LINES = "".join(json.dumps(record) + "\n" for record in RECORDS)

SAVED = {
    "clean.csv": CLEAN,
    "UPPER.CSV": CLEAN,
    "mark.csv": CLEAN.encode("utf-8-sig"),
    "utf16.csv": CLEAN.encode("utf-16"),
    "utf16-unmarked.csv": CLEAN.encode("utf-16-be"),
    "windows.csv": CLEAN.encode("cp1252"),
    "crlf.csv": CLEAN.replace("\n", "\r\n"),
    "cr.csv": CLEAN.replace("\n", "\r"),
    "packed.csv.gz": gzip.compress(CLEAN.encode(), mtime=0),
    "semicolons.csv": 'sep=;\ntext;label\ncafé, s\'il vous plaît;007\n"a €5 fee; why?";NA\n',
    "tabs.csv": TABS,
    "tabs.tsv": TABS,
    "spreadsheet.txt": TABS.encode("utf-16"),
    "title.csv": "Support tickets\n\n" + CLEAN,
    "padded-title.csv": "Support tickets,\n,\n" + CLEAN,
    "wide-title.csv": "Tickets, exported in May\n" + CLEAN,
    "empty-rows.csv": CLEAN.replace("\n", "\n\n,\n"),
    "trailing-commas.csv": CLEAN.replace("\n", ",,\n"),
    "header-case.csv": " Text , LABEL\n" + BODY,
    "repeated-header.csv": CLEAN.replace("007\n", "007\n\ufefftext,label\n"),
    "lines.jsonl": LINES,
    "lines.json": LINES,
    "array.json": json.dumps(RECORDS, indent=2),
    "wrapped.json": json.dumps({"data": RECORDS}),
}


@pytest.mark.parametrize("name", SAVED)
def test_files_as_people_save_them(save, name):
    samples = read_samples(save(SAVED[name], name), labels="required")
    assert (samples.kind, samples.items, samples.labels) == ("text", TEXTS, LABELS)


@seed(0)
@settings(max_examples=80, deadline=None, database=None)
@given(
    rows=st.lists(st.tuples(st.text("ab é€\"',;|\t\n\\", max_size=8), st.sampled_from(LABELS)), min_size=1, max_size=6),
    separator=st.sampled_from(",;\t"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    ending=st.sampled_from(["\n", "\r\n"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_what_the_csv_module_writes_is_read_back(tmp_path_factory, rows, separator, quoting, ending, encoding):
    # Such a field may as well be two rows with plain quotes, which is how it is read, with a warning.
    assume(not (separator == "\t" and any({"\t", "\n"} <= set(text) for text, _ in rows)))
    rows = [*rows, ("z", "NA")]  # a column with no text at all is refused
    path = tmp_path_factory.getbasetemp() / "round-trip.csv"
    with path.open("w", encoding=encoding, newline="") as file:
        csv.writer(file, delimiter=separator, quoting=quoting, lineterminator=ending).writerows([("text", "y"), *rows])
    samples = read_samples(path, labels="required")
    assert list(zip(samples.items, samples.labels, strict=True)) == rows


def test_quotes_in_a_tsv_may_be_plain_characters(save):
    path = save('sentence\tlabel\n" so good\t1\nhe said " no " twice\t0\n', "data.tsv")
    assert read_samples(path, labels="required").items == ['" so good', 'he said " no " twice']


def test_a_quotation_over_two_rows_does_not_join_them(save):
    path = save('sentence\tlabel\n"I left.\t1\nThen I slept."\t0\n', "data.tsv")
    with pytest.warns(HaltwiseWarning, match="3 rows if its quotes are plain"):
        assert read_samples(path, labels="required").items == ['"I left.', 'Then I slept."']


def test_an_accent_typed_in_two_ways_is_one_label(save):
    assert read_samples(save("text,label\na,\u00e9\nb, e\u0301\n"), labels="required").labels == ["é", "é"]


def test_a_very_long_field(save):
    assert len(read_samples(save(f"text,label\n{'a' * 300_000},x\n"), labels="required").items[0]) == 300_000


@pytest.mark.parametrize(
    ("content", "options", "items", "labels"),
    [
        ("premise,hypothesis,label\na,b,x\n", {}, [("a", "b")], ["x"]),
        ("p,q,Gold Tag\na,b,x\n", {"text": ["Q", "p"], "label": "gold_tag"}, [("b", "a")], ["x"]),
        (",text,label,category\n0,a,x,y\n", {}, ["a"], ["x"]),
        ("id,gripe,processes\n1,card is lost,x\n2,cash is gone,x\n", {}, ["card is lost", "cash is gone"], ["x", "x"]),
        ("gripe,processes\nwhy is that,question\nand this one,question\n", {}, ["why is that", "and this one"], None),
    ],
)
def test_columns(save, content, options, items, labels):
    samples = read_samples(save(content), labels="required" if labels else "optional", **options)
    assert (samples.items, samples.labels) == (items, labels)


def test_a_guess_is_logged(save, caplog):
    with caplog.at_level(logging.INFO, logger="haltwise"):
        read_samples(save("sentence,category\na,x\n"), labels="required")
    assert "text from 'sentence' and labels from 'category'" in caplog.text


@pytest.mark.parametrize(
    ("name", "content", "options", "message"),
    [
        ("a.csv", "", {}, "empty"),
        ("a.csv", "text,label\n", {}, "empty"),
        ("a.csv", CLEAN, {"text": ["txet"]}, "Did you mean 'text'"),
        ("a.csv", CLEAN, {"text": ["text"], "label": "text"}, "different columns"),
        ("a.csv", "text,label\na,x\nb, c,y\n", {}, "2 fields on line 3"),
        ("a.csv", "gripe,processes\na,x\nb, c,y\n", {}, "2 fields on line 3"),
        ("a.csv", "text,label\na, b,x\nc, d,y\n", {}, "2 fields on line 2"),
        ("a.tsv", "text\tlabel\na\tx\nb\n", {}, "2 fields on line 3"),
        ("a.csv", 'label,text\nx,"cut short\ny,b\n', {}, "line 2 .* quotes that close"),
        ("a.csv", "text,label\na,x\nb,\n", {}, "1 empty, the first at line 3"),
        ("a.csv", "text,text,label\na,b,x\n", {}, "'text' repeats"),
        ("a.csv", "index,sentence\n0,a\n1,b\n", {}, "--label"),
        ("a.csv", "text,class,topic\na,x,y\n", {}, "one clear label"),
        ("a.csv.gz", gzip.compress(CLEAN.encode(), mtime=0)[:-9], {}, "whole"),
        ("a.jsonl", LINES + '{"text": "cut\n', {}, "JSON on line 3"),
        ("a.jsonl", LINES + '{"label": "x"}\n', {}, "'text' at line 3"),
        ("a.jsonl", '{"text": "a", "label": [0, 1]}\n', {"output": "single-label"}, "at most one label"),
        ("a.parquet", "PAR1", {}, "Parquet"),
        ("a.xlsx", "PK", {}, "Excel"),
        ("a.tar.gz", "", {}, "Could not read .*a.tar.gz"),
        ("a.7z", "", {}, "Unpack"),
    ],
)
def test_refusals_name_the_cause(save, name, content, options, message):
    with pytest.raises(HaltwiseError, match=message):
        read_samples(save(content, name), labels="required", **options)


def test_a_missing_file_gets_the_nearest_name(save):
    with pytest.raises(HaltwiseError, match=r"Did you mean 'train\.csv'"):
        read_samples(save(CLEAN, "train.csv").with_name("trian.csv"), labels="optional")


@pytest.mark.parametrize(
    ("name", "content", "windows"),
    [
        ("a.csv", "id,text,label\n1,a,\n\n2,,x\n3,c,\n", [["a", ""], ["c"]]),
        ("a.csv", 'text\na\n""\n\nc\n', [["a", ""], ["c"]]),
        ("a.csv", "text\na, b\nc, d\n", [["a, b", "c, d"]]),
        ("a.txt", 'a, b\n\n"c\n', [["a, b", '"c']]),
        ("a.jsonl", '{"text": null}\n{"text": "b", "note": 1}\n', [["", "b"]]),
    ],
)
def test_streaming_gives_one_item_for_each_row(save, name, content, windows):
    assert [window.items for window in stream_samples(save(content, name), 2)] == windows


def test_a_header_alone_streams_its_columns(save):
    (window,) = stream_samples(save("id,text\n"), 2)
    assert (len(window), window.columns) == (0, {"id": [], "text": []})


def test_streaming_does_not_hold_the_file(save):
    path = save("id,text\n" + f"1,{'w' * 3000} a b\n" * 2000)
    tracemalloc.start()
    try:
        assert sum(map(len, stream_samples(path, 10))) == 2000
        assert tracemalloc.get_traced_memory()[1] < path.stat().st_size / 2
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("name", ["out.csv", "out.tsv", "out.jsonl"])
def test_written_windows_are_read_back(tmp_path, name):
    with write_table(tmp_path / name) as write:
        write({"text": ['a "b",\tc\nd'], "exit": torch.tensor([0])})
        write({"text": ["", "é"], "exit": [1, 2]})
    columns = read_samples(tmp_path / name, labels="ignored").columns
    assert columns["text"] == ['a "b",\tc\nd', "", "é"]
    assert list(map(int, columns["exit"])) == [0, 1, 2]


def test_formulas_stay_text_on_standard_output(capsys):
    with write_table(None) as write:
        write({"text": ["=1+1", "@home", "-1", "-", "a=b"]})
    assert capsys.readouterr().out.split() == ["text", "'=1+1", "'@home", "-1", "-", "a=b"]


def test_a_failed_write_leaves_the_earlier_file(save):
    path = save("earlier")
    with pytest.raises(ValueError, match="shorter"), write_table(path) as write:
        write({"text": ["a", "b"], "exit": [0]})
    assert [file.read_text() for file in path.parent.iterdir()] == ["earlier"]


def test_other_columns_keep_their_values(tmp_path):
    record = {"id": 7, "text": "hello", "tags": ["a"], "note": None, "seen": True}
    (tmp_path / "in.jsonl").write_text(json.dumps(record))
    for name in ("out.jsonl", "out.csv"):
        with write_table(tmp_path / name) as write:
            write(read_samples(tmp_path / "in.jsonl", labels="ignored").columns)
    assert json.loads((tmp_path / "out.jsonl").read_text()) == record
    assert (tmp_path / "out.csv").read_text().splitlines()[1] == '7,hello,"[""a""]",,true'


def test_an_empty_json_lines_file_is_called_empty(tmp_path):
    (tmp_path / "a.jsonl").touch()
    with pytest.raises(HaltwiseError, match="it is empty"):
        read_samples(tmp_path / "a.jsonl", labels="required")
