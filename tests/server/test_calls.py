"""A function that a student defers to, which hangs or fails."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import fitting
import pytest
from fastapi.testclient import TestClient
from servers import wait_until

import haltwise as hw
from haltwise.server import calls
from haltwise.server.app import make_app
from haltwise.server.gate import Limits

pytestmark = pytest.mark.filterwarnings("ignore::haltwise.HaltwiseWarning")
KEY = "key=s3cr3t"


@pytest.fixture(scope="module")
def student(bert, tmp_path_factory):
    """Its folder, a text that it answers, and several that it defers."""
    folder = tmp_path_factory.mktemp("student")
    texts, labels = fitting.texts(400)
    # A third have no topic, and get an answer that no student can guess.
    texts[::3] = [" ".join(word for word in text.split() if word in fitting.FILLER) for text in texts[::3]]
    known = dict(zip(texts, labels, strict=True))
    options = {"student": bert, "tolerance": 0.08, "reference_ms": 50}
    fitted = hw.fit(lambda inputs: [known[each] for each in inputs], texts, **options)
    fitted.save(folder)
    candidates = list(known)[:100]
    exits = dict(zip(candidates, hw.load(folder).predict(candidates).exit.tolist(), strict=True))
    deferred = [text for text in candidates if fitted.exit_names[exits[text]] == "the reference"]
    assert len(deferred) > 3
    return folder, next(text for text in candidates if exits[text] == 0), deferred


@contextmanager
def client_of(folder, function, seconds=60):
    limits = Limits(10_000, 100, 100, function_seconds=seconds)
    with TestClient(make_app(hw.load(folder, function), "model", limits, None, None)) as client:
        client.ask = lambda text: client.post("/predict", json={"inputs": text})
        yield client


@pytest.mark.parametrize("audit", [None, 0.5])
def test_info_says_that_there_is_no_audit_only_if_none_runs(student, audit):
    model = hw.load(student[0], lambda texts: ["cards"] * len(texts))
    with TestClient(make_app(model, "model", Limits(10_000, 100, 100), None, audit)) as client:
        assert ("there is no audit" in client.get("/info").text) == (audit is None)


def test_after_an_alarm_the_function_answers_everything(student):
    folder, easy, _ = student
    with pytest.raises(hw.HaltwiseError, match="--model call:"):
        make_app(hw.load(folder), "model", Limits(10_000, 100, 100), None, None, falls_back=True)
    other = next(label for label in fitting.TOPICS if label != hw.load(folder).predict([easy]).label[0])
    model = hw.load(folder, lambda texts: [other] * len(texts))
    with TestClient(make_app(model, "model", Limits(10_000, 100, 100), None, 1.0, falls_back=True)) as client:
        assert client.post("/predict", json={"inputs": easy}).json()[0]["label"] != other
        client.post("/predict", json={"inputs": [[easy]] * 50})
        wait_until(lambda: client.get("/info").json()["audit"]["fallen_back"])
        answers = client.post("/predict", json={"inputs": [[easy]] * 20}).json()
        assert [row[0]["label"] for row in answers] == [other] * 20


class Hanging:
    def __init__(self, texts):
        self.texts = set(texts)
        self.reached = threading.Event()
        self.open = threading.Event()

    def __call__(self, inputs):
        if self.texts & set(inputs):
            self.reached.set()
            assert self.open.wait(60)
        return ["loans"] * len(inputs)


def test_a_call_that_hangs_holds_up_its_own_request_alone(student):
    folder, easy, deferred = student
    function = Hanging(deferred[:1])
    with client_of(folder, function) as client, ThreadPoolExecutor(1) as other:
        hanging = other.submit(client.ask, deferred[0])
        assert function.reached.wait(60)
        assert client.ask(easy).status_code == 200
        assert client.ask(deferred[1]).json()[0]["label"] == "loans"
        assert not hanging.done()
        function.open.set()
        assert hanging.result().json()[0]["label"] == "loans"


def test_a_function_that_keeps_hanging_shows_in_the_health_until_it_returns(student, monkeypatch):
    folder, easy, deferred = student
    monkeypatch.setattr(calls, "CALLS", 2)
    function = Hanging(deferred)
    with client_of(folder, function, seconds=0.2) as client:
        before = set(threading.enumerate())
        seen = [(client.ask(text).status_code, client.get("/health").status_code) for text in deferred[:3]]
        assert seen == [(504, 200), (504, 503), (504, 503)]
        assert client.ask(easy).status_code == 200
        hanging = [thread for thread in set(threading.enumerate()) - before if "watched" in thread.name]
        assert len(hanging) == 2
        function.open.set()
        for thread in hanging:
            thread.join(60)
        assert client.get("/health").status_code == 200


@pytest.mark.parametrize("fault", [ConnectionError, SystemExit, str, None])
def test_a_function_that_fails_gives_an_error_and_leaks_nothing(student, fault, caplog, recwarn):
    folder, easy, deferred = student

    def function(inputs):
        if fault in (str, None):
            return f"{KEY} {inputs}" if fault else [None] * len(inputs)
        raise fault(f"{KEY} {inputs}")

    with client_of(folder, function) as client:
        batch = [[f"{deferred[0]}{' ' * spaces}"] for spaces in range(40)]
        responses = [client.ask(deferred[0]), client.ask(batch)]
        assert [each.status_code for each in (*responses, client.ask(easy))] == [424, 424, 200]
    said = " ".join([caplog.text, *(each.text for each in responses), *(str(each.message) for each in recwarn)])
    assert KEY not in said
    assert deferred[0] not in said
    assert fault in (str, None) or caplog.text.count(fault.__name__) == 1
