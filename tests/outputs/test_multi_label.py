import csv
import json

import fitting
import listing
import numpy as np
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics import f1_score

import haltwise as hw
from haltwise.inference.decoding import Result
from haltwise.outputs.base import OwnHead
from haltwise.outputs.classes import Classes
from haltwise.outputs.kinds import choose_output
from haltwise.outputs.multi_label import MultiLabel

pytestmark = pytest.mark.filterwarnings("ignore::haltwise.HaltwiseWarning")
ABC = MultiLabel(Classes(["a", "b", "c"], own=True))
MATRICES = st.lists(st.tuples(*[st.integers(0, 1)] * 6), min_size=1, max_size=12).map(torch.tensor)


@settings(derandomize=True, deadline=None, max_examples=25)
@given(MATRICES)
def test_f1_is_that_of_scikit_learn(matrix):
    given, wanted = matrix[:, :3], matrix[:, 3:]
    targets = ABC.targets(list(map(tuple, wanted.tolist())))
    logits = given * 2.0 - 1
    assert ABC.quality(logits, targets) == pytest.approx(f1_score(wanted, given, average="samples", zero_division=1))
    corpus = f1_score(wanted, given, average="micro", zero_division=1)
    assert ABC.figures(logits, targets)["corpus_f1"] == pytest.approx(corpus)


@pytest.mark.parametrize("label", [("a", "c"), "a,c", "C | A", "['a', 'c']", "0,2", (0, 2), (1, 0, 1), "[1, 0, 1]"])
def test_every_way_to_write_a_set_means_the_same(label):
    assert ABC.targets([label]).tolist() == [[1, 0, 1, 0]]


def test_a_label_that_the_model_lacks_counts_as_missed():
    assert ABC.errors(torch.tensor([[1.0, -1, -1]]), ABC.targets([("a", "z")])).item() == pytest.approx(1 / 3)


def test_a_changed_row_without_a_label_counts_as_lost_whole():
    reference = torch.tensor([[1.0, 1, -1]] * 2)
    early = torch.tensor([[1.0, -1, -1]] * 2)
    trace = ABC.trace([early], reference, ABC.answers(reference), [1.0], lacks_label=torch.tensor([True, False]))
    assert trace.losses[:, 0].tolist() == pytest.approx([1, 1 / 3])


def test_a_head_without_names_is_kept_if_its_logits_follow_the_labels_in_some_order():
    flags = torch.rand(60, 3, generator=torch.Generator().manual_seed(0)) < 0.4
    labels = [tuple(name for name, flag in zip("zxy", row, strict=True) if flag) for row in flags]
    output = choose_output(None, labels, OwnHead(flags * 6.0 - 3), None)
    assert (output.own, output.decoder.names) == (True, ["z", "x", "y"])
    assert not choose_output(None, labels, OwnHead(torch.randn(60, 3)), None).own


def test_a_new_head_gives_the_labels_that_are_likely_enough_and_remembers_its_threshold():
    probabilities = torch.tensor([[0.33, 0.22], [0.22, 0.33]])
    output = MultiLabel(Classes(["a", "b"], own=False))
    targets = output.targets([("a",), ("b",)])
    assert output.quality(probabilities.logit(), targets) == 0
    output.tune(probabilities.logit(), targets)
    restored = MultiLabel.restore(output.settings())
    assert (restored.decoder.threshold, restored.quality(probabilities.logit(), targets)) == (0.3, 1)
    result = restored.decoder.decode(Result(probabilities.logit().numpy(), np.zeros(2), np.ones(2)))
    assert result.labels == [["a"], ["b"]]
    assert result.probabilities == pytest.approx(probabilities.numpy())


def test_a_half_stays_the_threshold_where_no_other_does_better():
    output = MultiLabel(Classes(["a", "b"], own=False))
    output.tune(torch.tensor([[5.0, -5], [-5, 5]]), output.targets([("a",), ("b",)]))
    assert output.decoder.threshold == 0.5


def test_one_hot_labels_are_not_taken_for_sets():
    with pytest.raises(hw.HaltwiseError, match="one-hot"):
        choose_output(None, [(1, 0, 0), (0, 1, 0)], None, None)


def test_a_model_s_own_head_from_a_file_to_a_file(tmp_path):
    names = list(fitting.TOPICS)
    options = {
        "id2label": dict(enumerate(names)),
        "problem_type": "multi_label_classification",
        "initializer_range": 1.0,
    }
    model = fitting.save_bert(
        tmp_path / "model", transformers.BertForSequenceClassification, num_hidden_layers=2, **options
    )
    texts, labels = listing.label_sets(150)
    with (tmp_path / "data.csv").open("w", newline="") as file:  # No row has two labels, and some have none.
        csv.writer(file).writerows(
            [("text", "labels"), *((a, "".join(b[:1])) for a, b in zip(texts, labels, strict=True))]
        )
    fitted = hw.fit(model, tmp_path / "data.csv", tolerance=0.3, out=tmp_path / "run")
    assert (fitted.certificate.loss, fitted.model.output.own) == ("drop in F1", True)

    original = transformers.pipeline("text-classification", str(model), top_k=None)(texts[:20])
    expected = [[each["label"] for each in row if each["score"] > 0.5] for row in original]
    assert fitted.predict(texts[:20], full=True).labels == expected
    done = fitting.haltwise("predict", tmp_path / "run", tmp_path / "data.csv", "--full")
    rows = list(csv.DictReader(done.stdout.splitlines()))[:20]
    assert [json.loads(row["prediction"]) for row in rows] == expected
    scores = [each["score"] for row in original for each in row if each["score"] > 0.5]
    assert [score for row in rows for score in json.loads(row["confidence"])] == pytest.approx(scores, abs=1e-4)

    hw.evaluate(fitting.with_exits(fitted, texts), tmp_path / "data.csv", report=tmp_path / "report.html")
    assert "F1 by label" in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_output_makes_a_classifier_multi_label_without_labels_and_says_so(tmp_path, caplog):
    options = {"id2label": dict(enumerate(fitting.TOPICS)), "initializer_range": 1.0, "num_hidden_layers": 2}
    model = fitting.save_bert(tmp_path, transformers.BertForSequenceClassification, **options)
    texts, _ = listing.label_sets(150)
    with caplog.at_level("INFO", "haltwise"):
        fitted = hw.fit(model, texts, output="multi-label", tolerance=0.3)
    assert "Output: multi-label, from the model's own head." in caplog.messages
    asked = [*texts[:20], ""]
    original = transformers.pipeline("text-classification", str(model), top_k=None, function_to_apply="sigmoid")
    expected = [[each["label"] for each in row if each["score"] > 0.5] for row in original(asked)]
    assert fitted.predict(asked, full=True).labels == expected
