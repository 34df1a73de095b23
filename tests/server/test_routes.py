"""What a request may ask for, and how much."""

import asyncio
import io
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import fitting
import numpy as np
import pytest
import transformers
from fastapi.testclient import TestClient
from PIL import Image

import haltwise as hw
from haltwise.server import gate, sizes
from haltwise.server.app import make_app
from haltwise.server.batcher import Batcher
from haltwise.server.gate import Limits
from haltwise.server.metrics import Metrics

pytestmark = pytest.mark.filterwarnings("ignore::haltwise.HaltwiseWarning")
QUERY, DOCUMENTS = "my card is lost", ["hello thanks", "the pin", "loan rate debt", "a card lost"]
LONG = "loan " * 30 + "card " * 30


@contextmanager
def client_of(model, **limits):
    with TestClient(make_app(model, "model", Limits(10**6, 100, 100, **limits), None, 0)) as client:
        yield client


@pytest.fixture(scope="module")
def ranks(reranker):
    with client_of(reranker, tokens=1000) as client:
        yield lambda route="/rerank", **body: client.post(route, json={"query": QUERY} | body)


@pytest.fixture(scope="module")
def predicts(text_model):
    with client_of(text_model) as client:
        yield lambda inputs, route="/predict", **body: client.post(route, json={"inputs": inputs} | body)


def refused(response, status, words):
    return response.status_code == status and words in response.json()["error"]


def test_a_text_that_fits_exactly_needs_no_cut(predicts, ranks, reranker):
    assert predicts("pin " * 22, truncate=False).status_code == 200
    assert refused(predicts("pin " * 23, truncate=False), 413, "set truncate to true")
    room = reranker.preprocessor.max_length - 3 - len(QUERY.split())
    assert ranks(texts=["pin " * room], truncate=False).status_code == 200
    assert ranks(texts=["pin " * (room + 1)], truncate=False).status_code == 413


def test_another_cut_than_the_model_s_is_refused_where_it_matters(predicts, ranks):
    assert refused(ranks(texts=[LONG], truncate=True, truncation_direction="Left"), 422, "truncation_direction")
    assert refused(predicts(LONG, truncation_direction="left"), 422, "truncation_direction")
    assert refused(predicts(LONG, parameters={"max_length": 100}), 422, "max_length")
    assert refused(ranks(documents=[LONG], max_chunks_per_doc=10), 422, "max_chunks_per_doc")
    assert ranks(texts=DOCUMENTS, truncation_direction="Left").json() == ranks(texts=DOCUMENTS).json()
    assert ranks(texts=[LONG], truncation_direction="Right").json() == ranks(texts=[LONG]).json()


def test_documents_are_cut_to_max_tokens_per_doc(ranks):
    cut = ranks("/v2/rerank", documents=["loan rate card lost", "pin"], max_tokens_per_doc=2).json()["results"]
    assert cut == ranks("/v2/rerank", documents=["loan rate", "pin"]).json()["results"]
    assert cut != ranks("/v2/rerank", documents=["loan rate card lost", "pin"]).json()["results"]


def test_an_unknown_option_is_refused_by_name_unless_it_is_null(predicts, ranks):
    assert refused(ranks(texts=DOCUMENTS, instruction="a"), 422, "instruction")
    assert refused(ranks(documents=DOCUMENTS, rank_fields=["title"]), 422, "rank_fields")
    assert refused(predicts("a", parameters={"add_special_tokens": False}), 422, "add_special_tokens")
    assert ranks(texts=DOCUMENTS, instruction=None, model="any").status_code == 200


def test_a_pair_is_refused_by_a_model_of_single_texts_alone(predicts, bert):
    for inputs in (["pin", "loan"], [["pin", "loan"]]):
        assert refused(predicts(inputs), 422, '[["a"], ["b"]]')
    texts, labels = fitting.texts(120)
    pairs = [(text, "my pin") for text in texts]
    fitted = hw.fit(bert, (pairs, labels), tolerance=0.2, student="none")
    with client_of(fitted) as client:
        [best, *_] = client.post("/predict", json={"inputs": pairs[0]}).json()
    assert best["score"] == pytest.approx(fitted.predict(pairs[:1]).confidence.item(), abs=1e-4)


def test_the_limit_is_on_the_tokens_that_are_read(ranks, tagger):
    assert ranks(query="pin " * 100_000, texts=DOCUMENTS).status_code == 200
    assert refused(ranks(query="pin " * 10_000, texts=["a"] * 100), 413, "--max-tokens")
    assert refused(ranks(query=" " * 10_000, texts=["a"] * 100), 413, "--max-tokens")
    with client_of(tagger, tokens=1000) as client:
        statuses = [client.post("/predict", json={"inputs": "a " * words}).status_code for words in (990, 1010)]
    assert statuses == [200, 413]


def test_the_pixels_of_a_request_are_limited_in_all(monkeypatch):
    monkeypatch.setattr(sizes, "MOST_PIXELS_IN_ALL", 250)
    Image.new("RGB", (10, 10)).save(content := io.BytesIO(), "PNG")
    with client_of(hw.load(Path(__file__).parents[1] / "saved/exported-79faab7/images.onnx")) as client:
        responses = [client.post("/predict", files=[("file", content.getvalue())] * count) for count in (2, 3)]
    assert [each.status_code for each in responses] == [200, 413]


def test_the_bodies_that_are_held_are_limited_in_all(monkeypatch):
    monkeypatch.setattr(gate, "HELD_BYTES", 0)
    guard = gate.Gate(None, Limits(100, 100, 100), None, Metrics([]))
    statuses = []

    async def send(message):
        statuses.append(message.get("status"))

    async def scenario():
        bodies = [asyncio.Queue() for _ in range(3)]
        for body in bodies:
            body.put_nowait({"type": "http.request", "body": b" " * 90, "more_body": True})
        scope = {"type": "http", "method": "POST", "path": "/predict", "headers": []}
        *held, last = (asyncio.create_task(guard(scope, body.get, send)) for body in bodies)
        await last
        for body in bodies:
            body.put_nowait({"type": "http.disconnect"})
        await asyncio.gather(*held)

    asyncio.run(scenario())
    assert (statuses, guard.held_bytes) == ([429, None], 0)


def test_the_response_follows_the_shape_of_the_request(ranks, predicts):
    tei = ranks(texts=DOCUMENTS).json()
    assert ranks("/", texts=DOCUMENTS).json() == ranks("/invocations", texts=DOCUMENTS).json() == tei
    assert predicts("pin", "/").json() == predicts("pin").json()
    bare = [{"index": each["index"], "relevance_score": each["score"]} for each in tei[:2]]
    whole = [each | {"document": {"text": DOCUMENTS[each["index"]]}} for each in bare]
    for route, expected in (("/rerank", whole), ("/v1/rerank", whole), ("/v2/rerank", bare)):
        assert ranks(route, documents=DOCUMENTS, top_n=2).json()["results"] == expected
    assert ranks("/v1/rerank", documents=DOCUMENTS, top_n=2, return_documents=False).json()["results"] == bare
    [best] = ranks(documents=DOCUMENTS, top_n=1, return_documents=True).json()["results"]
    assert best == bare[0] | {"text": DOCUMENTS[best["index"]]}
    assert refused(ranks(), 422, "texts or documents")
    assert refused(ranks("/embed"), 404, "embeddings")


@pytest.mark.parametrize(
    ("first", "second", "options", "is_alike"),
    [
        ("pin " * 10, LONG, {"truncation": "only_second"}, True),
        ("pin " * 11, LONG, {"truncation": "only_second"}, False),
        ("pin " * 15, "a", {"truncation": "only_second"}, True),
        (LONG, "pin", {"truncation": transformers.tokenization_utils_base.TruncationStrategy.ONLY_FIRST}, True),
        (LONG, None, {"truncation": False}, False),
        ("pin", None, {"truncation": False, "max_length": 512}, True),
        (LONG, None, {"truncation": True, "max_length": 512}, False),
    ],
)
def test_a_pipeline_refuses_a_cut_that_gives_other_tokens(text_model, first, second, options, is_alike):
    classify = hw.pipeline(text_model)
    inputs = {"text": first, "text_pair": second}
    tokenizer = text_model.preprocessor.tokenizer
    own = tokenizer(**inputs, truncation=True, max_length=24)
    assert (tokenizer(**inputs, **{"max_length": 24} | options) == own) == is_alike
    if is_alike:
        assert classify(inputs, **options) == classify(inputs)
    else:
        with pytest.raises(hw.HaltwiseError, match=list(options)[-1]):
            classify(inputs, **options)


def test_a_pipeline_refuses_another_tokenizer_and_other_windows(text_model, bert, tagger):
    assert hw.pipeline(text_model, tokenizer=bert)("pin") == hw.pipeline(text_model)("pin")
    with pytest.raises(hw.HaltwiseError, match="other tokens"):
        hw.pipeline(text_model, tokenizer=transformers.AutoTokenizer.from_pretrained(bert, truncation_side="left"))
    assert hw.pipeline(tagger)("a pin", stride=2, ignore_labels=["O"]) == hw.pipeline(tagger)("a pin")
    for text, options in ((LONG * 10, {"stride": 2}), ("a", {"ignore_labels": []})):
        with pytest.raises(hw.HaltwiseError, match=next(iter(options))):
            hw.pipeline(tagger)(text, **options)


def spoil(monkeypatch, model, value):
    """Put `value` among the logits of the last position that each call decodes."""
    kind = type(model.decoder)
    decode = kind.decode

    def spoilt(self, result, items=()):
        values = result.output.values.copy()
        values[-1:, 0] = value
        return decode(self, replace(result, output=result.output.holding(values)), items)

    monkeypatch.setattr(kind, "decode", spoilt)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_tagger_has_no_answer_for_logits_that_are_not_finite(tagger, monkeypatch, value):
    texts = ["my card please", "", "hello"]
    expected = tagger.predict(texts).entities[:2]
    spoil(monkeypatch, tagger, value)
    result = tagger.predict(texts)
    assert result.entities == hw.pipeline(tagger)(texts) == [*expected, None]
    assert tagger.decoder.columns(result)["prediction"][1:] == [[], None]
    with client_of(tagger) as client:
        assert refused(client.post("/predict", json={"inputs": "hello"}), 424, "not finite")
        assert client.post("/predict", json={"inputs": " "}).json() == []


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_reranker_has_no_answer_for_logits_that_are_not_finite(reranker, ranks, monkeypatch, value):
    spoil(monkeypatch, reranker, value)
    result = reranker.predict([{"query": query, "documents": DOCUMENTS} for query in (QUERY, "pin")], full=True)
    for first, second in (result.ranking, reranker.decoder.columns(result)["prediction"]):
        assert (len(first), second) == (len(DOCUMENTS), None)
    for model in (reranker, hw.as_cross_encoder(reranker)):
        with pytest.raises(hw.HaltwiseError, match="finite scores"):
            model.rank(QUERY, DOCUMENTS)
    assert refused(ranks(texts=DOCUMENTS, top_n=1), 424, "not finite")


def test_a_request_is_large_by_its_tokens(tagger, monkeypatch):
    verdicts = []
    submit = Batcher.submit

    def noting(self, items, is_large):
        verdicts.append(is_large)
        return submit(self, items[:1], is_large)

    monkeypatch.setattr(Batcher, "submit", noting)
    with client_of(tagger) as client:
        for text in ("卡" * 500, "card " * 100):
            assert client.post("/predict", json={"inputs": [text] * 65}).status_code == 200
    assert verdicts == [True, False]


def test_only_texts_that_might_be_large_or_over_the_limit_are_measured():
    assert sizes.is_plainly_small(["my card is lost " * 50] * 30, 2**18, passes=1)
    assert not sizes.is_plainly_small(["my card is lost " * 50] * 30, 90_000, passes=1)
    assert not sizes.is_plainly_small(["my card is lost " * 50] * 30, 2**18, passes=4)
    for text in ("card " * 7000, "!" * 9000, "卡" * 3000):
        assert not sizes.is_plainly_small([text], 2**18, passes=1)


def test_info_shows_the_changed_decisions(text_model):
    decisions = {"0.9": 0.03, "0.99": 0.125}
    decision = text_model.record.decision
    decision = replace(decision, certificate=replace(decision.certificate, changed_decisions=decisions))
    with client_of(type(text_model)(text_model.model, replace(text_model.record, decision=decision))) as client:
        assert client.get("/info").json()["certificate"]["changed_decisions"] == decisions
