from collections import UserDict

import numpy as np
import pytest
import torch
from PIL import Image
from torch.testing import assert_close
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset

from haltwise.data.sources import read_samples
from haltwise.inference.errors import HaltwiseError

X = torch.arange(10.0).reshape(5, 2)
MASK = X > 3
Y = torch.tensor([0, 1, 2, 1, 0])
PLAIN = list(X)
POSITIONAL = list(zip(X, MASK, strict=True))
KEYWORD = [{"x": x, "mask": mask} for x, mask in POSITIONAL]
RAGGED = [torch.ones(length) for length in (1, 3, 2, 4, 1)]


class Counting(Dataset):
    def __init__(self, inputs):
        self.inputs, self.reads = inputs, 0

    def __len__(self):
        return len(self.inputs)

    def __getitem__(self, index):
        self.reads += 1
        return self.inputs[index], int(Y[index])


class Stream(IterableDataset):
    def __iter__(self):
        return zip(X, Y, strict=True)


def as_lists(batch):
    return [x for x, _ in batch], torch.tensor([y for _, y in batch])


SOURCES = {
    "pair": ((X, Y), PLAIN),
    "float64": ((X.double().numpy(), Y.double().numpy()[:, None]), PLAIN),
    "lists": ((X.tolist(), Y.tolist()), PLAIN),
    "positional": (((X, MASK), Y), POSITIONAL),
    "keyword": (({"x": X, "mask": MASK}, Y), KEYWORD),
    "encoding": (UserDict(x=X, mask=MASK, labels=Y), KEYWORD),
    "ragged": ((RAGGED, Y), RAGGED),
    "list of pairs": (list(zip(X, Y, strict=True)), PLAIN),
    "dataset": (TensorDataset(X, MASK, Y), POSITIONAL),
    "iterable": (Stream(), PLAIN),
    "loader": (DataLoader(Stream(), batch_size=2), PLAIN),
    "loader of three": (DataLoader(TensorDataset(X, MASK, Y), batch_size=2), POSITIONAL),
    "loader of tuples": (DataLoader(Counting(POSITIONAL), batch_size=2), POSITIONAL),
    "loader of dicts": (DataLoader(Counting(KEYWORD), batch_size=2), KEYWORD),
    "loader of mappings": (DataLoader([{**row, "label": y} for row, y in Counting(KEYWORD)], batch_size=2), KEYWORD),
    "loader of ragged rows": (DataLoader(Counting(RAGGED), batch_size=3, collate_fn=as_lists), RAGGED),
}


@pytest.mark.parametrize("name", SOURCES)
def test_tensor_sources(name):
    source, rows = SOURCES[name]
    samples = read_samples(source, labels="required")
    assert (samples.kind, samples.labels, samples.columns) == ("tensor", Y.tolist(), {})
    assert_close(list(samples.items), rows)


@pytest.mark.parametrize("source", [X, X.numpy(), TensorDataset(X), DataLoader(X, batch_size=2), PLAIN])
def test_inputs_alone(source):
    samples = read_samples(source, labels="optional")
    assert samples.labels is None
    assert_close(list(samples.items), PLAIN)


def test_a_single_vector_is_one_sample():
    assert_close(list(read_samples(X[0], labels="ignored").items), PLAIN[:1])


@pytest.mark.parametrize(
    ("source", "items", "labels"),
    [
        (["a.png", "b"], ["a.png", "b"], None),
        ([("a", "b"), ["c", "d"]], [("a", "b"), ("c", "d")], None),
        ((np.array(["a", "b"]), ["007", "NA"]), ["a", "b"], ["007", "NA"]),
        ([{"idx": 0, "sentence": "a", "tags": ["x"], "note": None, "label": 1}], ["a"], [1]),
        ({"text": ["a", "b"], "label": [1, 0]}, ["a", "b"], [1, 0]),
        (DataLoader([("a", 1), ("b", 0)], batch_size=2), ["a", "b"], [1, 0]),
        (DataLoader(["a", "b"], batch_size=2), ["a", "b"], None),
    ],
)
def test_text_sources(source, items, labels):
    samples = read_samples(source, labels="optional")
    assert (samples.kind, list(samples.items), samples.labels) == ("text", items, labels)


def test_a_dataset_of_images():
    samples = read_samples(Counting([Image.new("L", (2, 2), shade) for shade in (0, 1, 0)]), labels="required")
    assert (samples.kind, samples.labels, len(set(samples.hashes()))) == ("image", [0, 1, 2], 2)


def test_a_dataset_is_read_again_only_when_an_item_is_needed():
    dataset = Counting(X)
    taken = read_samples(dataset, labels="required").take(torch.tensor([4, 2, 1])).take([1])
    assert (dataset.reads, taken.labels) == (5, [2])
    assert_close(taken.items[0], X[2])
    assert dataset.reads == 6


def test_keys_tell_rows_apart_by_content():
    keys = read_samples({"x": X[[0, 1, 0]].bfloat16(), "n": torch.ones(3)}, labels="ignored").hashes()
    assert keys[0] == keys[2] != keys[1]
    assert len(set(read_samples(X[:, :1].T.contiguous().T, labels="ignored").hashes())) == 5
    assert len(set(read_samples([("ab", "c"), ("a", "bc")], labels="ignored").hashes())) == 2


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ((X, Y[:4]), "5 labels"),
        ((X, 1 / Y), "row 0 .* inf.* finite"),
        ((X, [0, 1, None, 1, 0]), "row 2 .* missing"),
        ((X, [0, 1, "a", 1, 0]), "all names or all numbers"),
        ((X.where(X != 7, torch.nan), Y), "row 3 .* NaN"),
        (TensorDataset(1 / (X - 4), Y), "row 2 .* inf"),
        (((X, MASK[:4]), Y), "same number of rows"),
        ((X[:0], Y[:0]), "empty"),
        ([], "empty"),
        (DataLoader(X.T, batch_size=2, collate_fn=list), "at most 2 rows"),
        (["a", X[0]], "row 1 holds a tensor"),
        (["a", None], "NoneType"),
        (X, "Expected labels"),
        (None, "got NoneType"),
    ],
)
def test_refusals_name_the_cause(source, message):
    with pytest.raises(HaltwiseError, match=message):
        read_samples(source, labels="required")


def test_a_mask_is_not_taken_for_labels():
    assert_close(list(read_samples((X, MASK), labels="ignored").items), POSITIONAL)
    assert_close(list(read_samples((X, Y), labels="ignored").items), PLAIN)


def test_records_name_their_labels_as_a_table_does():
    records = [{"text": "hello", "intent": "a"}, {"text": "bye", "intent": "b"}]
    assert read_samples(records, labels="optional").labels == ["a", "b"]
    assert read_samples((records, ["c", "d"]), labels="optional").labels == ["c", "d"]


@pytest.mark.parametrize("labels", [Y / 2 - 1, (Y / 2 - 1).numpy()[:, None], [-1, -0.5, 0, -0.5, -1]])
def test_labels_that_are_not_all_whole_are_floats(labels):
    found = read_samples((X, labels), labels="required").labels
    assert (found, set(map(type, found))) == ([-1, -0.5, 0, -0.5, -1], {float})


def test_whole_labels_are_ints():
    assert set(map(type, read_samples((X, Y.float()), labels="required").labels)) == {int}


def test_records_with_a_score():
    records = [{"id": 7, "a": "hello", "b": "hi", "score": 4.5}]
    for options in ({"text": ["a", "b"]}, {"text": [2, 3], "label": 4}):
        samples = read_samples(records, labels="required", **options)
        assert (list(samples.items), samples.labels) == ([("hello", "hi")], [4.5])


def test_hashes_are_those_that_saved_models_hold():
    hashes = [read_samples(source, labels="ignored").hashes()[0].hex() for source in (["a"], [("a", "b")], X)]
    assert hashes == [
        "27c35e6e9373877f29e562464e46497e",
        "7b5b022c85090ab06947d7ce89cfdc1b",
        "90ca86910626ffae45d0b85a99c70b0d",
    ]
