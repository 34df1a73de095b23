import csv
import json
import shutil
from dataclasses import replace
from pathlib import Path

import fitting
import listing
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics import ndcg_score

import haltwise as hw
from haltwise.inference.ragged import Ragged
from haltwise.inference.ranking import Query, RankingDecoder
from haltwise.outputs.ranking import Ranking
from haltwise.students.ranking import Overlap

pytestmark = pytest.mark.filterwarnings("ignore::haltwise.HaltwiseWarning")
AT_3 = Ranking(RankingDecoder(top_k=3), own=True, spread=1.0, centre=0.0)
QUERY, DOCUMENTS = "my card is lost", ["hello thanks", "the pin", "loan rate debt", "a card lost", "bye"]


def ragged(lists):
    values = torch.tensor([value for each in lists for value in each], dtype=torch.float32)
    return Ragged.of_rows([[1] * len(each) for each in lists]).holding(values[:, None])


@settings(derandomize=True, deadline=None, max_examples=30)
@given(st.lists(st.lists(st.integers(0, 3), min_size=2, max_size=7), min_size=1, max_size=4), st.integers(0, 99))
def test_ndcg_is_that_of_scikit_learn(gains, seed):
    scores = [np.random.default_rng(seed).permutation(len(each)).tolist() for each in gains]
    targets = AT_3.targets(list(map(tuple, gains)), [Query("", ("",) * len(each)) for each in gains])
    expected = [ndcg_score([wanted], [given], k=3) for wanted, given in zip(gains, scores, strict=True)]
    assert (1 - AT_3.errors(ragged(scores), targets)).tolist() == pytest.approx(expected, abs=1e-6)


def test_without_labels_the_gains_are_the_reference_s_probabilities():
    reference = ragged([np.log([0.7, 0.2, 0.1]), [], [5.0]])
    swapped = ragged([[1, 2, 0], [], [-9.0]])
    expected = 1 - (0.2 + 0.7 / np.log2(3) + 0.05) / (0.7 + 0.2 / np.log2(3) + 0.05)
    assert AT_3.losses(swapped, reference, None).tolist() == pytest.approx([expected, 0, 0], abs=1e-6)


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.lists(st.lists(st.tuples(st.floats(-20, 20, width=32), st.integers(0, 2)), max_size=6), max_size=4))
def test_a_dropped_candidate_is_capped_below_those_that_went_further_and_no_other_moves(queries):
    logits = ragged([[score for score, _ in each] for each in queries]).numpy()
    settled = AT_3.decoder.settled(logits, np.array([exit for each in queries for _, exit in each], np.int64))
    for query, candidates in enumerate(queries):
        served = settled[query][:, 0]
        deepest = max((exit for _, exit in candidates), default=0)
        for (score, exit), own in zip(candidates, served, strict=True):
            assert own == score if exit == deepest else own <= score + 1e-5
            assert all(own < theirs for (_, other), theirs in zip(candidates, served, strict=True) if other > exit)


def test_what_is_certified_is_what_is_served_alone_or_in_a_batch(reranker):
    rows = listing.queries(40, seed=1)
    result = reranker.predict(rows)
    assert len(result.exits.values.unique()) > 1
    for query in range(5):
        assert torch.equal(reranker.predict([rows[query]]).exits[0], result.exits[query])

    output = reranker.model.output
    reference = reranker.predict(rows, full=True).output
    logits = [fitting.with_rule(reranker, hw.policies.Fixed(), [t]).predict(rows).output for t in reranker.kept]
    trace = output.trace(logits, reference, None, reranker.exit_costs)
    exits = trace.replay(reranker.rule.policy)
    assert torch.equal(exits, result.exits.values)
    torch.testing.assert_close(trace.loss_at(exits), output.losses(result.output, reference, None))


def test_a_query_stops_once_its_best_has_no_rival(reranker):
    hasty = fitting.with_rule(reranker, reranker.rule.policy.at_price(1e9))
    assert hasty.predict([{"query": QUERY, "documents": DOCUMENTS}]).exit.tolist() == [0]


def test_odd_lists(reranker):
    assert reranker.rank(QUERY, []) == []
    [alone] = reranker.rank(QUERY, DOCUMENTS[:1])
    logit = reranker.predict([(QUERY, DOCUMENTS[0])], full=True).output[0]
    assert alone["score"] == pytest.approx(logit.sigmoid().item())
    twice = reranker.rank(QUERY, [DOCUMENTS[1], "", DOCUMENTS[1]])
    scores = {each["corpus_id"]: each["score"] for each in twice}
    assert scores[0] == pytest.approx(scores[2], abs=1e-3)
    assert len(reranker.rank("", DOCUMENTS * 40)) == 200
    with pytest.warns(hw.HaltwiseWarning, match="covers the top 3"):
        assert len(reranker.rank(QUERY, DOCUMENTS, top_k=4)) == 4
    for documents, top_k in [("a text", None), ([None], None), (DOCUMENTS, 0)]:
        with pytest.raises(hw.HaltwiseError, match="Expected"):
            reranker.rank(QUERY, documents, top_k)


def test_the_certificate_names_k_and_the_report_shows_candidates_leaving(reranker, tmp_path):
    assert reranker.certificate.loss == "drop in nDCG@3"
    figures = hw.evaluate(reranker, listing.queries(30, seed=2), report=tmp_path / "report.html")
    assert figures["quality"]["metric"] == "ndcg@3"
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "points of nDCG@3" in page
    assert f"left after {reranker.exit_names[0]}" in page


def test_a_query_without_relevance_counts_as_lost_if_its_top_changes(reranker):
    rows = [row | {"relevance": None} if at else row for at, row in enumerate(listing.queries(60, seed=3))]
    partly = hw.calibrate(fitting.fresh(reranker), rows, tolerance=0.5)
    losses = torch.stack([tally.losses for tally in partly.record.calibration.tallies.values()])
    assert ((losses == 0) | (losses == 1)).sum(1).min() >= losses.shape[1] - 1
    assert losses.max() == 1


def test_a_cross_encoder_object_ranks_as_it_does_itself_and_opens_with_no_original(tmp_path):
    from sentence_transformers import CrossEncoder

    original = CrossEncoder(str(listing.save_reranker(tmp_path / "model")), device="cpu", max_length=12)
    fitted = hw.fit(
        original, listing.queries(70), no_labels=True, tolerance=0.2, self_contained=True, out=tmp_path / "run"
    )
    shutil.rmtree(tmp_path / "model")
    ours = hw.load(tmp_path / "run").predict([{"query": QUERY, "documents": DOCUMENTS}], full=True).ranking[0]
    theirs = original.rank(QUERY, DOCUMENTS)
    assert ours == [each | {"score": pytest.approx(float(each["score"]), abs=1e-4)} for each in theirs]
    assert fitted.certificate.loss == "gap to the reference's nDCG@10"


def test_the_free_stage_tells_a_synonym_from_a_stranger_whatever_the_padding():
    separator, word, synonym, stranger = range(1, 5)
    network = Overlap(5, 3, separator)
    network.rarity[separator] = 0
    network.vectors.copy_(torch.tensor([[1, 0, 0], [0, 0, 1], [1, 0, 0], [0.8, 0.6, 0], [0, 1, 0]]))
    ids = torch.tensor([[word, separator, synonym, 0], [word, separator, stranger, 0]])
    features = network(ids, ids > 0, torch.zeros(2), torch.zeros(2))
    # The mean cosine, the shares over the two thresholds, the worst miss, and the cosine of the two texts.
    assert features[:, 7:12].tolist() == [pytest.approx([0.4, 0.5, 0.5, 0.2, 0.8]), pytest.approx([0, 0, 0, 1, 0])]
    assert torch.equal(features[0, :7], features[1, :7])
    assert torch.allclose(features, network(ids[:, :3], ids[:, :3] > 0, torch.zeros(2), torch.zeros(2)))


def test_a_retriever_that_is_as_good_makes_the_model_needless_and_its_scores_needed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = listing.queries(150)
    with Path("pairs.csv").open("w", newline="") as file:
        pairs = [
            (f"{row['query']} {at}", document, relevance, 10 * relevance)
            for at, row in enumerate(rows)
            for document, relevance in zip(sorted(row["documents"]), row["relevance"], strict=True)
        ]
        csv.writer(file).writerows([("Query", "Document", "Relevance", "Retriever Score"), *pairs])
    body = fitting.save_bert(Path("body"), hidden_size=256, intermediate_size=2048, num_hidden_layers=2)
    # With no exit before the first layer, nothing else is nearly as cheap.
    fitted = fitting.by_estimate(hw.fit(body, "pairs.csv", tolerance=0.2, student="none", blocks=["encoder.layer.0"]))
    assert fitted.exit_names == ["the retriever and shared words"]
    fitted.save("run")
    shutil.rmtree(body)

    lean = hw.load("run")
    assert lean.rank(QUERY, DOCUMENTS, 1, retriever_scores=[0, 0, 10, 0, 0])[0]["corpus_id"] == 2
    with pytest.raises(hw.HaltwiseError, match="certified with the retriever's scores"):
        lean.rank(QUERY, DOCUMENTS)
    with pytest.raises(hw.HaltwiseError, match="missing"):
        lean.predict("pairs.csv", full=True)
    written = list(csv.DictReader(fitting.haltwise("predict", "run", "pairs.csv").stdout.splitlines()))
    assert [json.loads(row["prediction"])[0]["corpus_id"] for row in written] == [
        row["relevance"].index(1) for row in rows
    ]


def test_a_list_that_no_batch_can_hold_runs_to_the_end_in_parts(reranker, monkeypatch):
    monkeypatch.setattr("haltwise.inference.ranking.MOST_TOKENS", 20)
    hasty = fitting.with_rule(reranker, reranker.rule.policy.at_price(1e9))
    expected = hasty.rank(QUERY, DOCUMENTS, full=True)
    assert hasty.rank(QUERY, DOCUMENTS, batch_size=2) == [
        each | {"score": pytest.approx(each["score"], abs=1e-4)} for each in expected
    ]


@pytest.mark.parametrize(("documents", "tokens", "batches"), [(100, 512, 1), (400, 128, 1), (300, 512, 3)])
def test_a_batch_is_bounded_and_holds_an_ordinary_list(reranker, documents, tokens, batches):
    preprocessor = replace(reranker.preprocessor, max_length=tokens)
    served = list(preprocessor.served([Query("pin " * 600, ("loan",) * documents)], 1024))
    assert [inputs["input_ids"].shape for _, inputs in served] == [(documents // batches, tokens)] * batches
    assert sorted(row for rows, _ in served for row in rows) == list(range(documents))
