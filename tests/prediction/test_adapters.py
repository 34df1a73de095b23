"""Other libraries, and code that was written for them, take a fitted model."""

import pickle
import shutil
from pathlib import Path

import fitting
import listing
import numpy as np
import pytest
import torch
from sentence_transformers import CrossEncoder
from sentence_transformers.cross_encoder.evaluation import (
    CrossEncoderClassificationEvaluator,
    CrossEncoderCorrelationEvaluator,
    CrossEncoderRerankingEvaluator,
)
from sklearn.base import clone, is_classifier, is_regressor
from sklearn.metrics import f1_score, get_scorer, r2_score
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, MultiLabelBinarizer

import haltwise as hw

pytestmark = pytest.mark.filterwarnings("ignore::haltwise.HaltwiseWarning")
QUERIES = listing.queries(12, seed=4)
PAIRS = [(row["query"], document) for row in QUERIES for document in row["documents"]]
SAVED = Path(__file__).parents[1] / "saved"


@pytest.fixture(scope="module")
def both(reranker):
    """The adapter of a reranker that has no exits, and the original."""
    whole = fitting.with_rule(reranker, hw.policies.Fixed(), [reranker.model.reference])
    return hw.as_cross_encoder(whole), CrossEncoder(reranker.model.backbone.source.name)


@pytest.mark.parametrize(
    ("inputs", "options"),
    [
        (PAIRS[::2] + PAIRS[1::2], {}),
        (np.array(PAIRS), {"batch_size": 4, "show_progress_bar": False}),
        (PAIRS[0], {}),
        ([], {}),
        (PAIRS, {"activation_fn": torch.nn.Identity(), "convert_to_tensor": True}),
        (PAIRS, {"convert_to_numpy": False}),
        (PAIRS, {"activation_fct": torch.nn.Tanh(), "num_workers": 0}),
    ],
)
def test_predict_gives_what_cross_encoder_gives(both, inputs, options):
    ours, theirs = (each.predict(inputs, **options) for each in both)
    assert type(ours) is type(theirs)
    assert np.shape(ours) == np.shape(theirs)
    np.testing.assert_allclose(ours, theirs, atol=1e-4)


def test_rank_and_the_evaluators_give_what_they_do_for_cross_encoder(both):
    ours, theirs = (each.rank("my card", ["a loan", "hello", "pin lost"], 2, True) for each in both)
    assert ours == [each | {"score": pytest.approx(each["score"], abs=1e-4)} for each in theirs]
    rows = [{"query": row["query"], "positive": row["documents"][:1], "negative": ["bye", "my"]} for row in QUERIES]
    labels = [row % 2 for row in range(len(PAIRS))]
    for evaluator in (
        CrossEncoderRerankingEvaluator(rows),
        CrossEncoderClassificationEvaluator(PAIRS, labels),
        CrossEncoderCorrelationEvaluator(PAIRS, labels),
    ):
        assert evaluator(both[0]) == pytest.approx(evaluator(both[1]), abs=1e-2)


def test_one_query_may_have_more_pairs_than_a_list_holds(both, monkeypatch):
    for module in ("inference.ranking", "prediction.cross_encoder"):
        monkeypatch.setattr(f"haltwise.{module}.MOST_CANDIDATES", 4)
    pairs = [("my card", document) for _, document in PAIRS[:10]]
    np.testing.assert_allclose(both[0].predict(pairs), both[1].predict(pairs), atol=1e-4)


def test_a_reranker_with_two_logits_keeps_both_columns(tmp_path):
    name = str(listing.save_reranker(tmp_path, num_labels=2))
    fitted = hw.fit(name, listing.queries(60), tolerance=0.2, student="none")
    whole = fitting.with_rule(fitted, hw.policies.Fixed(), [fitted.model.reference])
    adapter = hw.as_cross_encoder(whole)
    ours, theirs = (each.predict(PAIRS, apply_softmax=True) for each in (adapter, CrossEncoder(name)))
    np.testing.assert_allclose(ours, theirs, atol=1e-4)
    query, documents = QUERIES[0]["query"], QUERIES[0]["documents"]
    ours, certified = ([hit["corpus_id"] for hit in each.rank(query, documents)] for each in (adapter, whole))
    assert ours == certified


def test_pairs_that_share_a_query_stop_together(reranker):
    result = reranker.predict(QUERIES)
    assert len(set(result.exits.values.tolist())) > 1
    expected = [each["score"] for row in result.ranking for each in sorted(row, key=lambda each: each["corpus_id"])]
    np.testing.assert_allclose(hw.as_cross_encoder(reranker).score(PAIRS), expected, atol=1e-5)


def test_what_an_adapter_cannot_do_is_refused(both, reranker, tagger):
    with pytest.raises(hw.HaltwiseError, match=r"\['prompt'\]"):
        both[0].predict(PAIRS, prompt="please")
    with pytest.raises(hw.HaltwiseError, match="Expected pairs of texts"):
        both[0].predict([("a", "b", "c")])
    with pytest.raises(hw.HaltwiseError, match="gives tokens"):
        hw.as_cross_encoder(tagger)
    with pytest.raises(hw.HaltwiseError, match="gives ranking"):
        hw.as_sklearn(reranker)


def test_scikit_learn_scores_a_classifier(text_model):
    texts, labels = fitting.texts(60, seed=2)
    estimator = hw.as_sklearn(text_model)
    result = text_model.predict(texts)
    assert is_classifier(estimator)
    assert estimator.classes_.tolist() == sorted(fitting.TOPICS)
    probabilities = estimator.predict_proba(np.array(texts))
    assert estimator.classes_[probabilities.argmax(1)].tolist() == result.label
    np.testing.assert_allclose(probabilities.max(1), result.confidence, atol=1e-5)
    accuracy = np.mean(np.array(labels) == result.label)
    assert cross_val_score(clone(estimator), texts, labels, cv=3).mean() == pytest.approx(accuracy)
    assert make_pipeline(FunctionTransformer(), estimator).score(texts, labels) == accuracy
    assert get_scorer("roc_auc_ovr")(estimator, texts, labels) > 0.9


def test_numbered_classes_from_a_file_are_numbers_to_scikit_learn(bert, tmp_path):
    texts, topics = fitting.texts(200)
    labels = [(2, 10, 1)[sorted(fitting.TOPICS).index(topic)] for topic in topics]
    (tmp_path / "train.tsv").write_text("\n".join(map("{}\t{}".format, ["text", *texts], ["label", *labels])))
    estimator = hw.as_sklearn(hw.fit(bert, tmp_path / "train.tsv", tolerance=0.2, student="none"))
    assert estimator.classes_.tolist() == [1, 2, 10]
    column = np.array(texts, object)[:, None]
    assert estimator.fit(column, labels, sample_weight=np.ones(200)).score(column, labels) > 0.8
    assert get_scorer("roc_auc_ovr")(estimator, texts, labels) > 0.9


def test_scikit_learn_scores_a_regressor_and_a_lone_logit():
    inputs, labels = fitting.parity_data(150)
    scores = fitting.small(1)(inputs)[:, 0].numpy()
    regressor = hw.as_sklearn(hw.fit(fitting.small(1), inputs, tolerance=0.1))
    assert is_regressor(regressor)
    assert regressor.score(inputs.numpy(), scores) == r2_score(scores, regressor.predict(inputs)) > 0.5
    classifier = hw.as_sklearn(hw.fit(fitting.small(1), (inputs, labels), tolerance=0.1))
    assert get_scorer("roc_auc")(classifier, inputs.numpy(), labels.numpy()) > 0.9


def test_the_columns_of_a_multi_label_model_are_those_of_the_binarizer(bert):
    texts, labels = listing.label_sets(200)
    estimator = hw.as_sklearn(hw.fit(bert, (texts, labels), tolerance=0.2))
    assert f1_score(MultiLabelBinarizer().fit_transform(labels), estimator.predict(texts), average="micro") > 0.8
    np.testing.assert_array_equal(
        estimator.predict_proba(texts) > estimator.model.decoder.threshold, estimator.predict(texts)
    )


def test_an_exported_estimator_can_go_to_another_process():
    estimator = hw.as_sklearn(hw.load(SAVED / "exported-79faab7/texts.onnx"))
    texts, _ = fitting.texts(5)
    copy = pickle.loads(pickle.dumps(estimator))
    np.testing.assert_array_equal(copy.predict_proba(texts), estimator.predict_proba(texts))


def test_threads_reach_the_session():
    file = SAVED / "exported-79faab7/texts.onnx"
    for model in (hw.load(file, threads=2), hw.pipeline(file, threads=2).model):
        assert model.session.runtime.get_session_options().intra_op_num_threads == 2
    with pytest.raises(hw.HaltwiseError, match="Expected threads"):
        hw.load(file, threads=-1)


def test_a_revision_is_the_one_that_opens(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    repository = tmp_path / "models--tiny--fast"
    (repository / "refs").mkdir(parents=True)
    for name, commit, saved in (("main", "a" * 40, "tokens"), ("v1", "b" * 40, "multi-label")):
        (repository / "refs" / name).write_text(commit)
        shutil.copytree(SAVED / "format-2" / saved, repository / "snapshots" / commit)
    assert hw.load("tiny/fast").decoder.kind == "tokens"
    assert hw.pipeline("tiny/fast", revision="v1", token=False).model.decoder.kind == "multi-label"
    with pytest.raises(hw.HaltwiseError, match="on this machine"):
        hw.load(SAVED / "format-2/tokens", revision="v1")


@pytest.mark.parametrize(
    ("labels", "activation", "data"),
    [
        (3, torch.nn.Sigmoid(), PAIRS),
        (3, torch.nn.Softmax(1), PAIRS),
        (2, torch.nn.Softmax(1), listing.queries(60)),
        (1, torch.nn.Identity(), PAIRS),
    ],
)
def test_a_cross_encoder_keeps_its_activation(labels, activation, data, tmp_path):
    encoder = CrossEncoder(str(listing.save_reranker(tmp_path / "base", num_labels=labels)), activation_fn=activation)
    fitted = hw.fit(encoder, data, tolerance=0.2, student="none")
    fitting.with_rule(fitted, hw.policies.Fixed(), [fitted.model.reference]).save(tmp_path / "run")
    adapter = hw.as_cross_encoder(hw.load(tmp_path / "run"))
    np.testing.assert_allclose(adapter.predict(PAIRS), encoder.predict(PAIRS), atol=1e-4)
