import asyncio
import threading
from pathlib import Path

import fitting
import pytest
from fastapi.testclient import TestClient

import haltwise as hw
from haltwise.inference.ranking import Query
from haltwise.inference.streams import Streams
from haltwise.prediction.exported import Exported
from haltwise.server import description
from haltwise.server.app import make_app
from haltwise.server.batcher import Batcher, Entry, Tier, tiers_for
from haltwise.server.gate import Limits

pytestmark = pytest.mark.filterwarnings("ignore::haltwise.HaltwiseWarning")
SAVED = Path(__file__).parents[1] / "saved"
TEXTS = fitting.texts(60, seed=1)[0]


class Barrier:
    """Holds up the last block of a real model, and counts the rows that reach it."""

    def __init__(self, fitted):
        self.open = threading.Event()
        self.reached = threading.Event()
        self.rows = 0
        self.hook = fitted.model.backbone.attached.heads[-1].register_forward_hook(self.wait)

    def wait(self, module, inputs, output):
        self.rows += len(output)
        self.reached.set()
        assert self.open.wait(60)


@pytest.fixture
def barrier(text_model):
    barrier = Barrier(text_model)
    yield barrier
    barrier.open.set()
    barrier.hook.remove()


@pytest.fixture(scope="module")
def easy_and_hard(text_model):
    exits = text_model.predict(TEXTS).exit
    return TEXTS[exits.argmin()], TEXTS[exits.argmax()]


def run(model, scenario):
    async def main():
        batcher = Batcher(model, 0, lambda exits: None)
        batcher.start()
        await asyncio.wait_for(scenario(batcher), 60)
        batcher.stop()

    asyncio.run(main())


def test_an_easy_input_does_not_wait_for_the_hard_ones_and_dropped_work_never_runs(
    text_model, easy_and_hard, barrier, monkeypatch
):
    easy, hard = easy_and_hard
    monkeypatch.setattr("haltwise.server.batcher.tiers_for", lambda *_: [Tier(0, 0.1), Tier(None, 1.0)])

    async def scenario(batcher):
        first = batcher.submit([hard])
        await asyncio.to_thread(barrier.reached.wait)
        dropped, second, quick = (batcher.submit([text]) for text in (hard, hard, easy))
        [(result, row)] = await quick
        assert result.exit[row] == 0
        assert not first.done()
        assert not second.done()
        dropped.cancel()
        barrier.open.set()
        for [(result, row)] in await asyncio.gather(first, second):
            assert result.exit[row] == len(text_model.kept) - 1
        assert (barrier.rows, batcher.queued) == (2, 0)

    run(text_model, scenario)


def test_a_bad_input_fails_its_own_request_alone(text_model, easy_and_hard, barrier):
    _, hard = easy_and_hard

    async def scenario(batcher):
        first = batcher.submit([hard])
        await asyncio.to_thread(barrier.reached.wait)
        bad, good = batcher.submit(["\ud800" + hard[1:]]), batcher.submit([hard])
        barrier.open.set()
        answers = await asyncio.gather(first, bad, good, return_exceptions=True)
        assert [isinstance(each, Exception) for each in answers] == [False, True, False]

    # With one exit there is one tier, so both wait for the same batch.
    run(fitting.with_rule(text_model, hw.policies.Fixed(), [text_model.model.reference]), scenario)


@pytest.mark.parametrize(("pools", "rows"), [(False, 32), (True, 100)])
def test_on_a_gpu_all_that_wait_run_as_one_pool(text_model, easy_and_hard, barrier, pools, rows):
    _, hard = easy_and_hard

    async def scenario(batcher):
        batcher.pools = pools
        first = batcher.submit([hard])
        await asyncio.to_thread(barrier.reached.wait)
        waiting = [batcher.submit([hard]) for _ in range(100)]
        barrier.open.set()
        _, [(result, _)], *_ = await asyncio.gather(first, *waiting)
        assert len(result.exit) == rows

    run(text_model, scenario)


@pytest.mark.parametrize(("pools", "sizes"), [(False, [1] * 5), (True, [2, 2, 1])])
def test_on_a_gpu_queries_share_a_pool_of_bounded_size(reranker, pools, sizes):
    batcher = Batcher(reranker, 0, print)
    batcher.pools = pools
    entries = [Entry(None, at, Query("card", ("a card",) * 100), "Query", 10, at) for at in range(5)]
    assert list(map(len, batcher._batches(entries, 1))) == sizes


def test_nobody_waits_for_a_large_request(text_model, easy_and_hard, barrier):
    _, hard = easy_and_hard

    async def scenario(batcher):
        large = batcher.submit([hard] * 40, is_large=True)
        await asyncio.to_thread(barrier.reached.wait)
        barrier.hook.remove()
        assert len(await batcher.submit([hard])) == 1
        assert not large.done()
        barrier.open.set()
        assert len(await large) == 40

    run(text_model, scenario)


@pytest.mark.parametrize("step", ["choose", "recheck", "update"])
def test_a_failure_of_the_audit_is_shown_and_answering_goes_on(text_model, easy_and_hard, step, monkeypatch, caplog):
    easy, _ = easy_and_hard

    def broken(*arguments):
        raise ZeroDivisionError(easy)

    monkeypatch.setattr(type(text_model if step == "recheck" else text_model.auditor), step, broken)
    with TestClient(make_app(text_model, "model", Limits(10_000, 100, 100), None, 1.0)) as client:
        assert client.get("/info").json()["audit"]["failures"] == 0
        for _ in range(3):
            assert client.post("/predict", json={"inputs": [[easy]] * 16}).status_code == 200
    info = client.get("/info").json()
    assert info["audit"]["failures"] >= 3
    assert "audit has failed" in info["notes"][-1]
    assert f"haltwise_audit_failures {info['audit']['failures']}.0" in client.get("/metrics").text
    assert client.get("/health").status_code == 200
    assert len(set(caplog.messages)) == len(caplog.messages)
    assert "in broken" in caplog.text
    assert "ZeroDivisionError" in caplog.text
    assert easy not in caplog.text


def test_a_tier_ends_only_after_students_that_are_skipped_or_cost_next_to_nothing():
    def ends(students, costs, counts, **more):
        facts = {"students": students, "costs": costs, "audit": {"counts": counts}}
        return [tier.last_exit for tier in tiers_for(facts | more)]

    assert ends(2, [0.01, 0.2, 1.1], [20, 70, 10], skips=[[], [0], [0, 1]]) == [0, 1, None]
    assert ends(2, [0.01, 0.2, 1.1], [20, 5, 75], skips=[[], [0], [0, 1]]) == [0, None]
    assert ends(2, [0.01, 0.2, 1.1], [20, 70, 10]) == [0, None]
    assert ends(2, [0.1, 0.2, 1.1], [20, 70, 10], skips=[[], [], [0, 1]]) == [1, None]
    assert ends(1, [0.2, 1.0], [100, 0]) == [None]
    assert ends(0, [0.01, 0.1, 1.0], [20, 70, 10]) == [None]
    assert ends(0, [0.3], [100]) == [None]
    assert len(tiers_for({"costs": [0.01, 1.0], "audit": {"counts": [70, 30]}, "ranking": {}})) == 1


def test_the_layers_of_one_model_share_a_tier(text_model, tmp_path):
    hw.export(text_model, tmp_path / "fast.onnx")
    graph = hw.load(tmp_path / "fast.onnx")
    assert (graph.facts["students"], "skips" in graph.facts) == (0, False)
    assert [len(Batcher(each, 0, print).tiers) for each in (text_model, graph)] == [1, 1]


def test_the_students_of_an_earlier_version_s_graph_are_known():
    facts = Exported.in_folder(SAVED / "format-2/students-int8").facts
    assert (facts["students"], "skips" in facts) == (2, False)


def test_a_later_tier_of_a_graph_goes_on_after_the_student(monkeypatch, tmp_path):
    hw.export(hw.load(SAVED / "format-3/students-int8"), tmp_path / "fast.onnx")
    model = hw.load(tmp_path / "fast.onnx")
    assert (model.facts["students"], model.facts["skips"][1]) == (2, [0])
    expected = model.predict(TEXTS)
    calls = []
    answer = Streams.run

    def noting(streams, outputs, feeds, queries):
        calls.extend([int(feeds.get("first_exit", 0))] * len(feeds["input_ids"]))
        return answer(streams, outputs, feeds, queries)

    async def scenario(batcher):
        assert batcher.tiers[0].last_exit == 0
        calls.clear()
        batcher.jobs += 1  # As if it were busy.
        answers = await batcher.submit(TEXTS)
        assert [result.exit[row] for result, row in answers] == expected.exit.tolist()
        assert [result.confidence[row] for result, row in answers] == pytest.approx(expected.confidence, abs=1e-4)

    monkeypatch.setattr(Streams, "run", noting)
    run(model, scenario)
    assert (calls.count(0), calls.count(1)) == (len(TEXTS), (expected.exit > 0).sum())


def test_the_description_is_not_made_on_the_event_loop(text_model, monkeypatch):
    def documentation(*arguments, **options):
        with pytest.raises(RuntimeError, match="no running event loop"):
            asyncio.get_running_loop()
        return original(*arguments, **options)

    original = description.documentation
    monkeypatch.setattr(description, "documentation", documentation)
    client = TestClient(make_app(text_model, "model", Limits(10_000, 100, 100), None, 0))
    assert "/predict" in client.get("/openapi.json").json()["paths"]


def test_other_tasks_are_refused():
    done = fitting.haltwise("serve", "denoiser")
    assert (done.exit_code, "but got a denoiser" in done.stderr) == (2, True)
    with pytest.raises(hw.HaltwiseError, match="a denoiser"):
        hw.pipeline("denoiser")
