"""Where labels are expected, data that cannot hold any are read without them, and doubtful data get a question."""

import json

import numpy as np
import pytest
from PIL import Image

from haltwise.data.sources import read_samples
from haltwise.inference.errors import HaltwiseError

ROWS = range(30)
TEXTS = [f"where is card number {row}" for row in ROWS]


def csv(**columns):
    rows = zip(TEXTS, *columns.values(), strict=True)
    return "\n".join(",".join(map(str, cells)) for cells in [("text", *columns), *rows])


def jsonl(records):
    return "\n".join(map(json.dumps, records))


UNLABELLED = {
    "lines.txt": "\n".join(TEXTS),
    "column.csv": csv(),
    "field.jsonl": jsonl({"text": text} for text in TEXTS),
    "nested.jsonl": jsonl({"data": {"text": text}} for text in TEXTS),
    "id.csv": csv(id=ROWS),
    "request.csv": csv(request=[f"r-{row:x}" for row in ROWS]),
    "days.csv": csv(received=[f"2026-03-0{1 + row // 10}" for row in ROWS]),
    "months.csv": csv(received=["14 Mar 2026"] * 30),
    "seconds.csv": csv(id=ROWS, timestamp=[1.7e9 + row / 4 for row in ROWS]),
    "words.jsonl": jsonl({"id": row, "tokens": text.split()} for row, text in enumerate(TEXTS)),
    "queries.jsonl": jsonl({"query": text, "documents": ["a", "b"]} for text in TEXTS),
}
UNCLEAR = {
    "two.csv": csv(team="ab" * 15, channel="xyz" * 10),
    "scores.csv": csv(stars=[row / 7 for row in ROWS], request=ROWS),
    "numbered.csv": csv(class_id=[row % 3 for row in ROWS]),
    "short.csv": "text,team\nwhere is it,cards\nhow much is it,fees\n",
    "nested.jsonl": jsonl({"text": text, "meta": {"row": row, "team": row % 2}} for row, text in enumerate(TEXTS)),
    "words.jsonl": jsonl({"tokens": ["a", "b"], "marks": [row, 0]} for row in ROWS),
}
LABELLED = {
    "usual.csv": csv(label="ab" * 15),
    "other.csv": csv(team="ab" * 15),
    "dated.csv": csv(team="ab" * 15, day=["1/2/2026"] * 30),
    "flags.csv": csv(urgent=[0, 1] * 15, rude=[0, 0, 1] * 10),
    "words.jsonl": jsonl({"tokens": ["a"], "ner_tags": ["O"]} for _ in ROWS),
}


@pytest.mark.parametrize("name", UNLABELLED)
def test_a_file_with_nothing_that_may_be_labels_is_unlabelled(save, name):
    samples = read_samples(save(UNLABELLED[name], name), labels="expected")
    assert (len(samples), samples.labels) == (30, None)


@pytest.mark.parametrize("name", UNCLEAR)
def test_a_column_that_may_be_labels_gets_a_question(save, name):
    with pytest.raises(HaltwiseError, match=r"--label .* --no-labels"):
        read_samples(save(UNCLEAR[name], name), labels="expected")


@pytest.mark.parametrize("name", LABELLED)
def test_clear_labels_are_read_as_if_they_were_required(save, name):
    path = save(LABELLED[name], name)
    assert read_samples(path, labels="expected").labels == read_samples(path, labels="required").labels


def test_a_row_without_its_label_is_refused(save):
    with pytest.raises(HaltwiseError, match="on every row"):
        read_samples(save(csv(label=["a"] * 29 + [""])), labels="expected")


def test_a_flat_folder_of_images_is_unlabelled(tmp_path):
    for name in "ab":
        Image.new("L", (4, 4)).save(tmp_path / f"{name}.png")
    assert read_samples(tmp_path, labels="expected").labels is None


def test_arrays_are_unlabelled_unless_one_has_a_value_for_each_sample(tmp_path):
    path = tmp_path / "data.npz"
    x = np.ones((4, 3))
    for arrays in ({"x": x}, {"input_ids": x, "attention_mask": x}):
        np.savez(path, **arrays)
        assert read_samples(path, labels="expected").labels is None
    np.savez(path, x=x, kind=np.arange(4))
    with pytest.raises(HaltwiseError, match=r"'kind'.*--label .* --no-labels"):
        read_samples(path, labels="expected")
    assert list(read_samples(path, labels="expected", label="kind").labels) == [0, 1, 2, 3]
