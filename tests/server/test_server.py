"""The real server, in a process of its own, on a loopback port that it chooses."""

import base64
import http.client
import io
import json
import re
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cohere
import fitting
import numpy as np
import pytest
import requests
import schemathesis
from huggingface_hub import InferenceClient
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import Image
from schemathesis.specs.openapi.checks import (
    content_type_conformance,
    response_schema_conformance,
    status_code_conformance,
)
from servers import serving, wait_until

import haltwise as hw

pytestmark = pytest.mark.filterwarnings("ignore::haltwise.HaltwiseWarning")
RELEASED = Path(__file__).parents[1] / "saved" / "exported-79faab7"
TEXTS = fitting.texts(60, seed=4)[0]
QUERY, DOCUMENTS = "my card is lost", ["hello thanks", "the pin", "loan rate debt", "a card lost"]
KEY = {"Authorization": "Bearer secret"}


def exported(fitted, tmp_path_factory):
    file = tmp_path_factory.mktemp("served") / "fast.onnx"
    hw.export(fitted, file)
    return file


@pytest.fixture(scope="module", autouse=True)
def no_proxy():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("no_proxy", "127.0.0.1")
        yield


@pytest.fixture(scope="module")
def file(text_model, tmp_path_factory):
    return exported(text_model, tmp_path_factory)


@pytest.fixture(scope="module")
def url(file):
    with serving(file, "--audit", 1, "--max-inputs", 100, "--max-body-mb", 0.1) as server:
        yield server.url


@pytest.fixture(scope="module")
def rerank_url(reranker, tmp_path_factory):
    with serving(exported(reranker, tmp_path_factory), HALTWISE_API_KEY="secret") as server:
        yield server.url


def post(url, body, **options):
    return requests.post(url, json=body, timeout=60, **options)


def metric(url, name):
    lines = requests.get(f"{url}/metrics", timeout=60).text.splitlines()
    return sum(float(line.rpartition(" ")[2]) for line in lines if re.match(rf"{name}[ {{]", line))


def half_sent(url, body):
    """A request that has been let in, and whose last byte is still to come."""
    admitted = metric(url, "te_request_count_total")
    connection = http.client.HTTPConnection(url.removeprefix("http://"), timeout=60)
    connection.request("POST", "/predict", body[:-1], {"Content-Length": str(len(body))})
    wait_until(lambda: metric(url, "te_request_count_total") > admitted)
    return connection


def test_predict_has_the_shapes_of_tei(url, text_model):
    expected = text_model.predict(TEXTS[:2])
    single = post(f"{url}/predict", {"inputs": TEXTS[0]}).json()
    assert single[0] == {"label": expected.label[0], "score": pytest.approx(expected.confidence[0].item(), abs=1e-4)}
    assert [each["score"] for each in single] == sorted((each["score"] for each in single), reverse=True)
    batch = post(f"{url}/predict", {"inputs": [[TEXTS[0]], [TEXTS[1]]], "raw_scores": True}).json()
    assert [row[0]["score"] for row in batch] == pytest.approx(expected.output.amax(1).tolist(), abs=1e-3)


def test_the_client_of_hugging_face(url, text_model):
    found = InferenceClient(url).text_classification(TEXTS[0], top_k=2)
    assert (len(found), found[0].label) == (2, text_model.predict(TEXTS[:1]).label[0])
    assert len(InferenceClient(f"{url}/predict").text_classification(TEXTS[0])) == 3


def test_requests_that_arrive_together_each_get_their_own_answer_and_are_audited(url, text_model):
    with ThreadPoolExecutor(16) as clients:
        answers = list(clients.map(lambda text: post(f"{url}/predict", {"inputs": text}).json()[0], TEXTS))
    assert [each["score"] for each in answers] == pytest.approx(text_model.predict(TEXTS).confidence.tolist(), abs=1e-3)
    wait_until(lambda: metric(url, "haltwise_audit_audited") > 0)
    assert metric(url, "haltwise_exit_total") >= len(TEXTS) <= metric(url, "te_request_duration_count")
    assert metric(url, "haltwise_exit_share") == pytest.approx(1)
    info = requests.get(f"{url}/info", timeout=60).json()
    assert hw.Certificate.from_json(info["certificate"]) == text_model.certificate
    assert info["early_answers"]
    assert info["audit"]["samples"] >= 48


@pytest.mark.parametrize(
    ("route", "body", "status", "kind"),
    [
        ("predict", {"inputs": []}, 400, "Empty"),
        ("predict", {"inputs": [["a"]] * 101}, 413, "Validation"),
        ("predict", {"inputs": "a" * 100_001}, 413, "Validation"),
        ("predict", {"inputs": "pin " * 30, "truncate": False}, 413, "Validation"),
        ("predict", {"inputs": ["a", "b", "c"]}, 422, "Validation"),
        ("predict", {"inputs": ["a", "b"]}, 422, "Validation"),
        ("predict", {"inputs": [0] * 30_000}, 422, "Validation"),
        ("predict", {"inputs": 1}, 422, "Validation"),
        ("predict", {"inputs": "\ud800"}, 422, "Validation"),
        ("rerank", {"query": "a", "texts": ["b"]}, 424, "Backend"),
        ("embed", {}, 404, "Validation"),
    ],
)
def test_refusals(url, route, body, status, kind):
    response = post(f"{url}/{route}", body)
    assert (response.status_code, response.json()["error_type"]) == (status, kind)
    assert response.json()["error"]


def test_a_body_of_unstated_length_is_cut_off_too(url):
    assert requests.post(f"{url}/predict", data=iter([b" " * 60_000] * 2), timeout=60).status_code == 413


def test_both_rerank_routes(rerank_url, reranker):
    expected = reranker.rank(QUERY, DOCUMENTS)
    body = {"query": QUERY, "texts": DOCUMENTS, "raw_scores": True, "return_text": True}
    assert post(f"{rerank_url}/rerank", body, headers=KEY).json() == [
        {"index": at, "score": pytest.approx(np.log(score / (1 - score)), abs=1e-3), "text": DOCUMENTS[at]}
        for at, score in map(dict.values, expected)
    ]
    client = cohere.ClientV2("secret", base_url=rerank_url)
    results = client.rerank(model="any", query=QUERY, documents=DOCUMENTS, top_n=2).results
    assert [each.index for each in results] == [each["corpus_id"] for each in expected[:2]]
    assert results[0].relevance_score == pytest.approx(expected[0]["score"], abs=1e-3)
    with pytest.raises(cohere.BadRequestError):
        client.rerank(model="any", query=QUERY, documents=[])


def test_the_first_client_of_cohere(rerank_url, reranker):
    best = reranker.rank(QUERY, DOCUMENTS)[0]["corpus_id"]
    documents = [{"text": text} for text in DOCUMENTS]
    client = cohere.Client("secret", base_url=rerank_url)
    [result] = client.rerank(query=QUERY, documents=documents, top_n=1, return_documents=True).results
    assert (result.index, result.document.text) == (best, DOCUMENTS[best])


def test_the_key_guards_every_route_but_health(rerank_url):
    assert requests.get(f"{rerank_url}/health", timeout=60).status_code == 200
    for route in ("info", "metrics", "docs", "openapi.json"):
        assert requests.get(f"{rerank_url}/{route}", timeout=60).status_code == 401
        assert requests.get(f"{rerank_url}/{route}", headers=KEY, timeout=60).status_code == 200
    with pytest.raises(cohere.UnauthorizedError):
        cohere.ClientV2("wrong", base_url=rerank_url).rerank(model="any", query=QUERY, documents=DOCUMENTS)


@pytest.mark.parametrize("route", ["/predict", "/rerank"])
@pytest.mark.parametrize("server", ["url", "rerank_url"])
def test_any_request_gets_a_response_that_the_specification_describes(server, route, request):
    schema = schemathesis.openapi.from_url(f"{request.getfixturevalue(server)}/openapi.json", headers=KEY)
    modes = [schema[route]["POST"].as_strategy(generation_mode=mode) for mode in schemathesis.GenerationMode]
    checks = [status_code_conformance, content_type_conformance, response_schema_conformance]

    @settings(derandomize=True, deadline=None, max_examples=20, suppress_health_check=list(HealthCheck))
    @given(st.one_of(modes))
    def check(case):
        response = case.call(headers=KEY, method="POST")
        assert response.status_code < 500
        for each in checks:
            each(None, response, case)

    check()


def test_a_full_queue_refuses_at_once_and_sigterm_finishes_what_was_let_in(file):
    body = json.dumps({"inputs": "my secret pin " * 20}).encode()
    with serving(file, "--max-queue", 1) as server:
        gone = half_sent(server.url, body)
        refused = post(f"{server.url}/predict", {"inputs": "a"})
        assert (refused.status_code, refused.json()["error_type"]) == (429, "Overloaded")
        gone.close()
        wait_until(lambda: post(f"{server.url}/predict", {"inputs": "a"}).ok)

        waiting = half_sent(server.url, body)
        server.send_signal(signal.SIGTERM)
        time.sleep(0.3)
        waiting.send(body[-1:])
        assert waiting.getresponse().status == 200
        waiting.close()
        assert server.wait(60) == 0
        assert "secret" not in server.stderr.read()


def test_a_client_that_sends_no_request_or_reads_no_response_is_cut_off(file):
    with serving(file, start="import haltwise.server.connection as c; c.CLIENT_SECONDS = 1") as server:
        address = ("127.0.0.1", int(server.url.rpartition(":")[2]))
        for sent in (b"", b"POST /pre", b"GET /health HTTP/1.1\r\n\r\nG"):
            with socket.create_connection(address, timeout=60) as idle:
                idle.sendall(sent)
                assert idle.makefile("rb").read().count(b"200 OK") == sent.count(b"health")
        with socket.create_connection(address, timeout=60) as deaf:
            deaf.sendall(b"GET /openapi.json HTTP/1.1\r\n\r\n" * 3000)
            deaf.recv(1)
            time.sleep(0.5)
            server.send_signal(signal.SIGTERM)
            assert server.wait(60) == 0


def test_a_folder_finds_entities(tagger, tmp_path):
    tagger.save(tmp_path)
    expected = [
        [each | {"score": pytest.approx(each["score"], abs=1e-3)} for each in row]
        for row in tagger.predict(TEXTS[:2]).entities
    ]
    with serving(tmp_path) as server:
        assert post(f"{server.url}/predict", {"inputs": [[TEXTS[0]], [TEXTS[1]]]}).json() == expected
        found = InferenceClient(server.url).token_classification(TEXTS[0])
        assert [(each.entity_group, each.start) for each in found] == [
            (e["entity_group"], e["start"]) for e in expected[0]
        ]


def test_an_older_file_classifies_uploads_and_says_what_it_lacks():
    expected = json.loads((RELEASED / "images.json").read_text())
    files = []
    for pixels in expected["inputs"][:2]:
        Image.fromarray(np.uint8(pixels)).save(content := io.BytesIO(), "PNG")
        files.append(content.getvalue())
    with serving(RELEASED / "images.onnx") as server:
        client = InferenceClient(server.url)
        assert client.image_classification(files[0])[0].label == expected["label"][0]
        assert [each.label for each in client.image_classification(files[1], top_k=1)] == expected["label"][1:2]
        uploaded = requests.post(f"{server.url}/predict", files=[("file", each) for each in files], timeout=60)
        assert [row[0]["label"] for row in uploaded.json()] == expected["label"][:2]
        for inputs in (str(RELEASED / "images.json"), base64.b64encode(files[0][:60]).decode()):
            assert post(f"{server.url}/predict", {"inputs": inputs}).status_code == 422
        info = requests.get(f"{server.url}/info", timeout=60).json()
        assert (info["early_answers"], info["audit"]) == (False, None)
        assert "earlier haltwise" in info["notes"][0]
