"""Zero-shot classifiers, against transformers' own pipeline."""

import csv
import json
import random
import shutil

import fitting
import nli
import numpy as np
import pytest
import torch
import transformers
from fastapi.testclient import TestClient

import haltwise as hw
from haltwise.core.staged import Subset
from haltwise.data.samples import Samples
from haltwise.fitting.cache import identity
from haltwise.fitting.zero_shot import ZeroShotTask
from haltwise.inference.zero_shot import ZeroShot
from haltwise.models.cut import Cut
from haltwise.models.zero_shot import ZeroShotClassifier
from haltwise.runtimes.onnx.graph import Graph
from haltwise.runtimes.onnx.runtime import Sessions
from haltwise.server.app import make_app
from haltwise.server.gate import Limits
from haltwise.students.choice import choose_students
from haltwise.students.networks import Encoder, NGrams

pytestmark = pytest.mark.filterwarnings("ignore::haltwise.HaltwiseWarning")
#: Their hypotheses differ in length, so each pair cuts a long text elsewhere.
LABELS = ["card", "loan, the rate", "hello thanks"]
TEMPLATE = "this is about {}."
#: They have every length around the limit, where some pairs are cut and others not.
TEXTS = [" ".join(random.Random(size).choices(nli.WORDS, k=size)) for size in (1, 4, *range(24, 42), 300)]
QUICK = {"tolerance": 0.2, "student": "none"}


def transformers_pipeline(folder, **options):
    return transformers.pipeline("zero-shot-classification", str(folder), device="cpu", **options)


def assert_alike(found, expected, atol=1e-5):
    for ours, theirs in zip(found, expected, strict=True):
        assert list(ours) == list(theirs)
        assert ours["sequence"] == theirs["sequence"]
        assert ours["scores"] == sorted(ours["scores"], reverse=True)
        own, other = (dict(zip(each["labels"], each["scores"], strict=True)) for each in (ours, theirs))
        assert own == pytest.approx(other, abs=atol)


def opened(model, **options):
    """The task, and the source that it makes of `model`."""
    task = ZeroShotTask.with_options({"candidate_labels": LABELS} | options)
    task.expect(model)
    return task, task.open(model, Samples("text", TEXTS))


def attached(model, **options):
    task, source = opened(model, **options)
    return task.attach(source, Samples("text", TEXTS), torch.device("cpu"))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return nli.save_nli(tmp_path_factory.mktemp("nli"), "roberta")


@pytest.fixture(scope="module")
def fitted(model):
    return hw.fit(model, fitting.texts(120)[0], candidate_labels=LABELS, hypothesis_template=TEMPLATE, **QUICK)


@pytest.mark.parametrize("family", nli.FAMILIES)
@pytest.mark.parametrize(
    ("names", "options", "tokenizing"),
    [
        (nli.MNLI, {}, {}),
        (("ENTAILMENT", "NEUTRAL", "CONTRADICTION"), {"multi_label": True}, {"truncation_side": "left"}),
        (("not_entailment", "entailment"), {"candidate_labels": ["card"], "hypothesis_template": "{}"}, {}),
        (("LABEL_0", "LABEL_1", "LABEL_2"), {"multi_label": True}, {"padding_side": "left"}),
    ],
)
def test_the_probabilities_are_the_pipeline_s(tmp_path, family, names, options, tokenizing):
    nli.save_nli(tmp_path, family, names, **tokenizing)
    task, source = opened(tmp_path, **options)
    texts = [*TEXTS, "a </s> in the [SEP] card"]
    logits = source.model(**task.tokenizer(texts, truncation=True, padding=True, return_tensors="pt"))
    found = logits.sigmoid() if task.asked.multi_label else logits.softmax(1)
    answers = transformers_pipeline(tmp_path)(texts, **{"candidate_labels": LABELS} | options)
    expected = [[each["scores"][each["labels"].index(label)] for label in source.class_names] for each in answers]
    np.testing.assert_allclose(found, expected, atol=1e-5)
    assert found.std(0).min() > 1e-3


def test_the_pipeline_answers_as_that_of_transformers(fitted, model):
    ours = hw.pipeline("zero-shot-classification", fitted)
    expected = transformers_pipeline(model)(TEXTS, LABELS, hypothesis_template=TEMPLATE)
    assert_alike(ours(TEXTS), expected)
    assert_alike(ours(TEXTS[:1], LABELS[::-1], batch_size=2), expected[:1])
    one = ours(sequences=TEXTS[0], candidate_labels='card, "loan, the rate",hello thanks', multi_label=False)
    assert_alike([one], expected[:1])
    assert fitted.predict(TEXTS).label == [each["labels"][0] for each in expected]
    assert not any("trained on those" in each for each in fitted.certificate.caveats)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"candidate_labels": LABELS[:2]}, "fit again with --candidate-labels"),
        ({"candidate_labels": [*LABELS, "debt"]}, r"Expected candidate_labels=\['card'.*but got.*'debt'"),
        ({"hypothesis_template": "This example is {}."}, "fit again with --hypothesis-template"),
        ({"multi_label": True}, "Expected multi_label=False"),
    ],
)
def test_the_pipeline_refuses_another_question(fitted, options, words):
    with pytest.raises(hw.HaltwiseError, match=words):
        hw.pipeline(fitted)("my card", **options)
    with pytest.raises(hw.HaltwiseError, match=words):
        hw.pipeline(fitted, **options)


def test_labels_are_for_a_zero_shot_classifier_and_pairs_are_not(fitted, text_model):
    with pytest.raises(hw.HaltwiseError, match="this model is none"):
        hw.pipeline(text_model)("my card", candidate_labels=LABELS)
    with pytest.raises(hw.HaltwiseError, match="Expected a text or a list of texts"):
        hw.pipeline(fitted)([["my", "card"]])


@pytest.mark.parametrize("family", ["bert", "bart"])
def test_it_is_saved_exported_and_served_in_onnx(tmp_path, family):
    model = nli.save_nli(tmp_path / "nli", family)
    with fitting.in_auto():
        fitted = hw.fit(model, fitting.texts(120)[0], candidate_labels=LABELS, out=tmp_path / "run", **QUICK)
    loaded = hw.load(tmp_path / "run")
    assert [loaded.model.exit_name(exit) for exit in range(2)] == ["output, int8", "output"]
    expected = transformers_pipeline(model)(TEXTS, LABELS)
    assert_alike(hw.pipeline(fitting.with_rule(loaded, hw.policies.Fixed(), [0]))(TEXTS), expected, atol=0.1)

    hw.export(fitting.with_rule(fitted, hw.policies.Fixed(), [1]), tmp_path / "fast.onnx")
    assert_alike(hw.pipeline(tmp_path / "fast.onnx")(TEXTS, LABELS), expected)
    with TestClient(make_app(hw.load(tmp_path / "fast.onnx"), "model", Limits(10**6, 100, 100), None, 0)) as client:
        answer, refusal = (
            client.post("/predict", json={"inputs": TEXTS[-1], "parameters": {"candidate_labels": labels}})
            for labels in (LABELS, ["debt", "pin"])
        )
    assert [each["label"] for each in answer.json()] == expected[-1]["labels"]
    assert [each["score"] for each in answer.json()] == pytest.approx(expected[-1]["scores"], abs=1e-5)
    assert refusal.is_client_error
    assert "fit again with --candidate-labels" in refusal.json()["error"]


@pytest.mark.parametrize("family", ["bert", "roberta"])
def test_attention_is_fused_and_still_hides_the_padding_of_each_pair(tmp_path, family):
    backbone, _ = attached(nli.save_nli(tmp_path, family))
    graph = Graph.of(Subset(backbone.attached, [0]), backbone.example)
    assert [node.op_type for node in graph.stages[0].graph.node].count("MultiHeadAttention") == 1
    [(_, batch)] = backbone.feed.batches(Samples("text", TEXTS), len(TEXTS), sort=False)
    torch.testing.assert_close(Sessions(graph)(batch)[0], backbone.source.model(**batch), atol=1e-4, rtol=0)


def test_many_labels_are_asked_about_few_texts_at_a_time(model, fitted, monkeypatch):
    sizes = []
    step = Cut.step
    monkeypatch.setattr(Cut, "step", lambda cut, t, state: sizes.append(len(state.rows[0][0])) or step(cut, t, state))
    many = hw.fit(model, fitting.texts(120)[0], candidate_labels=nli.WORDS[:16], **QUICK)
    assert (fitted.timing["batch_size"], many.timing["batch_size"]) == (10, 2)
    assert 0 < max(sizes) <= 8
    assert (
        hw.fit(model, fitting.texts(120)[0], candidate_labels=LABELS, batch_size=5, **QUICK).timing["batch_size"] == 5
    )


def test_the_server_and_the_groups_count_a_text_once_for_each_label(model, fitted):
    with TestClient(make_app(fitted, "model", Limits(10**6, 100, 100, tokens=300), None, 0)) as client:
        few, many = (client.post("/predict", json={"inputs": [[TEXTS[-1]]] * count}) for count in (2, 4))
    assert (few.status_code, many.status_code) == (200, 413)
    backbone, _ = attached(model)
    assert Graph.of(Subset(backbone.attached, [0]), backbone.example).entries[0].passes == len(LABELS)


def test_a_student_answers_in_the_exported_file(fitted, bert, tmp_path):
    students = choose_students(fitted.model.backbone, fitted.model.output, Samples("text", TEXTS), str(bert))
    torch.manual_seed(0)
    for weights in students[0].parameters():
        weights.data.normal_()
    fitted = fitting.with_exits(fitting.behind(students[:1], fitted), fitting.texts(30, seed=1)[0])
    assert set(fitted.predict(fitting.texts(30, seed=1)[0]).exit.tolist()) == {0, 1}
    hw.export(fitted, tmp_path / "fast.onnx")
    texts = fitting.texts(30, seed=1)[0]
    assert_alike(hw.pipeline(tmp_path / "fast.onnx")(texts, LABELS), hw.pipeline(fitted)(texts), atol=1e-4)


def test_a_pipeline_is_a_model_with_the_options_that_it_was_made_with(model, tmp_path):
    given = transformers_pipeline(model, candidate_labels=["debt", "pin"], multi_label=True)
    given.model.classifier.out_proj.bias.data[2] += 1
    expected = given(TEXTS, LABELS)
    hw.fit(given, fitting.texts(120)[0], candidate_labels=LABELS, out=tmp_path, **QUICK)
    assert given.tokenizer.model_max_length == nli.LIMIT
    assert_alike(hw.pipeline(tmp_path, given)(TEXTS, multi_label=True), expected)
    assert not opened(given, multi_label=False)[0].asked.multi_label
    with pytest.raises(hw.HaltwiseError, match="not those of the RobertaForSequenceClassification"):
        hw.load(tmp_path, model)


@pytest.mark.parametrize(
    ("flags", "labels"),
    [
        (["--candidate-labels", "card, loan"], ["card", "loan"]),
        (["--candidate-labels", "card", "--candidate-labels", "loan, rate", "--multi-label"], ["card", "loan, rate"]),
        (["--candidate-labels", '"loan, rate"'], ["loan, rate"]),
    ],
)
def test_the_command_saves_a_model_that_needs_nothing_else(model, tmp_path, flags, labels):
    copy = shutil.copytree(model, tmp_path / "nli")
    (tmp_path / "logs.txt").write_text("\n".join(fitting.texts(120)[0]))
    options = ["--hypothesis-template", TEMPLATE, "--tolerance", 0.2, "--student", "none", "--self-contained"]
    done = fitting.haltwise("fit", copy, tmp_path / "logs.txt", "--out", tmp_path / "run", *options, *flags)
    assert done.exit_code == 0, done.stderr
    shutil.rmtree(copy)
    asked = {"candidate_labels": labels, "hypothesis_template": TEMPLATE, "multi_label": "--multi-label" in flags}
    assert_alike(hw.pipeline(tmp_path / "run")(TEXTS, **asked), transformers_pipeline(model)(TEXTS, **asked))


def test_the_labels_of_the_data_are_read_as_candidate_labels(model, tmp_path):
    texts = fitting.texts(200)[0]
    answers = [each["labels"][0].upper() for each in transformers_pipeline(model)(texts, LABELS)]
    with (tmp_path / "train.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("text", "label"), *zip(texts, answers, strict=True)])
    fitted = hw.fit(model, tmp_path / "train.csv", candidate_labels=LABELS, **QUICK)
    assert fitted.decoder.names == LABELS
    assert hw.evaluate(fitted, (texts[:40], answers[:40]))["quality"]["reference"] == 1


def test_a_fit_for_other_labels_takes_nothing_from_the_last(model, tmp_path):
    texts = fitting.texts(120)[0]
    fingerprints = set()
    for labels in (["card", "loan"], ["loan", "card"]):  # These differ in nothing but the ids of their tokens.
        fitted = hw.fit(model, texts, candidate_labels=labels, out=tmp_path, **QUICK)
        fingerprints.add(json.loads((tmp_path / "haltwise.json").read_text())["base"]["fingerprint"])
        fingerprints.add(identity(fitted.model.backbone.attached))
        assert len(fitted.record.ledger.attempts) == 1
    assert len(fingerprints) == 4


def test_students_read_the_text_alone_in_a_vocabulary_that_is_not_their_own(model, bert):
    backbone, output = attached(model)
    ngrams, encoder = students = choose_students(backbone, output, Samples("text", TEXTS), str(bert))
    assert (type(ngrams.model), type(encoder.model)) == (NGrams, Encoder)
    source = transformers.BertModel.from_pretrained(bert).embeddings.word_embeddings.weight
    theirs = transformers.AutoTokenizer.from_pretrained(bert).convert_tokens_to_ids(["[CLS]", "card", "[SEP]"])
    ours = backbone.feed.preprocessor.tokenizer(" card")["input_ids"]
    assert torch.equal(encoder.model.tokens.weight[ours], source[theirs])
    assert all(each(backbone.example)[-1].shape == (3, len(LABELS)) for each in students)


def test_a_model_whose_students_answer_everything_opens_without_the_nli_model(model, bert, tmp_path):
    copy = shutil.copytree(model, tmp_path / "nli")
    fitted = hw.fit(copy, fitting.texts(120)[0], candidate_labels=LABELS, **QUICK)
    students = choose_students(fitted.model.backbone, fitted.model.output, Samples("text", TEXTS), str(bert))
    fitted = fitting.with_rule(fitting.behind(students[:1], fitted), hw.policies.Fixed(), [0])
    fitted.save(tmp_path / "run")
    shutil.rmtree(copy)
    assert_alike(hw.pipeline(hw.load(tmp_path / "run"))(TEXTS, LABELS), hw.pipeline(fitted)(TEXTS))


def test_a_classifier_that_is_not_the_pipeline_is_refused(model, monkeypatch):
    monkeypatch.setattr(ZeroShotClassifier, "per_label", lambda self, logits: logits[:, 0].view(-1, len(LABELS)))
    with pytest.raises(hw.HaltwiseError, match="zero-shot pipeline's scores"):
        attached(model)


def test_a_model_with_no_label_for_entailment_is_warned_of(tmp_path):
    with pytest.warns(hw.HaltwiseWarning, match="None of the labels .* is entailment"):
        opened(nli.save_nli(tmp_path, names=("NEGATIVE", "POSITIVE")))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"candidate_labels": None, "multi_label": True}, "Pass --candidate-labels"),
        ({"candidate_labels": []}, "Expected candidate labels as words"),
        ({"candidate_labels": " , "}, "Expected candidate labels as words"),
        ({"candidate_labels": [1, 2]}, "Expected candidate labels as words"),
        ({"candidate_labels": "card,pin,card"}, "got 'card' again"),
        ({"candidate_labels": ["card", "loan " * nli.LIMIT]}, "leave room for a text"),
        ({"hypothesis_template": "no place"}, "template with one {}"),
        ({"hypothesis_template": "{label}"}, "template with one {}"),
        ({"multi_label": "no"}, "True or False"),
        ({"output": "score"}, "is single-label, but got --output score"),
        ({"blocks": ["nli"]}, "--blocks does not apply"),
        ({"train": "joint"}, "Expected --train among"),
        (
            {"data": [("my card", f"pin {number}") for number in range(100)], "no_labels": True},
            "the data are pairs of texts",
        ),
        ({"model": len}, "--candidate-labels does not apply"),
    ],
)
def test_a_mistake_is_refused_before_any_training(model, options, words):
    with pytest.raises(hw.HaltwiseError, match=words):
        hw.fit(**{"model": model, "data": fitting.texts(120)[0], "candidate_labels": LABELS, **QUICK} | options)


def test_a_model_without_a_head_and_a_pipeline_without_labels_are_refused(bert, model):
    with pytest.raises(hw.HaltwiseError, match="Expected an NLI model"):
        hw.fit(bert, fitting.texts(120)[0], candidate_labels=LABELS, **QUICK)
    with pytest.raises(hw.HaltwiseError, match="fitted for fixed labels"):
        hw.fit(transformers_pipeline(model), fitting.texts(120)[0])


def test_a_text_of_labels_is_split_as_transformers_splits_it():
    assert ZeroShot.checked(' card,, 5" disks ,loan rate,').candidate_labels == ["card", '5" disks', "loan rate"]
    assert ZeroShot.checked(np.array(["a, b", "c"])).candidate_labels == ["a, b", "c"]
