import multiprocessing
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from queue import SimpleQueue

import numpy as np
import onnx.parser
import pytest
from hypothesis import given
from hypothesis import strategies as st

from haltwise.inference.errors import HaltwiseError
from haltwise.inference.predictor import GraphRunner
from haltwise.inference.preprocessing import QUERY_INDEX
from haltwise.inference.session import Session
from haltwise.inference.streams import by_query, deal

#: It looks its ids up, adds a number, and says for each row how many rows ran with it.
LOOKUP = onnx.parser.parse_model("""
    <ir_version: 10, opset_import: ["": 20]>
    lookup (int64[rows] ids, int64 more) => (int64[rows] found, int64[rows] company)
    <int64[5] table = {0, 10, 20, 30, 40}> {
        own = Gather(table, ids)
        found = Add(own, more)
        rows = Shape(ids)
        company = Expand(rows, rows)
    }
""").SerializeToString()


@pytest.fixture
def session(monkeypatch):
    monkeypatch.setattr("haltwise.inference.session.core_limit", lambda: None)
    return Session(LOOKUP, threads=3)


def look_up(session, ids):
    return session({"ids": np.array(ids, np.int64), "more": np.array(1)}, by_rows=True)


@pytest.mark.parametrize(("rows", "company"), [(0, set()), (5, {5}), (6, {2}), (100, {33, 34})])
def test_a_large_batch_runs_in_parts_and_keeps_its_order(session, rows, company):
    ids = np.random.default_rng(0).integers(5, size=rows)
    found, counts = look_up(session, ids)
    assert found.tolist() == (10 * ids + 1).tolist()
    assert set(counts) == company


@pytest.mark.parametrize("row", range(3))
def test_an_error_in_any_part_is_raised_and_the_session_goes_on(session, row):
    with pytest.raises(HaltwiseError, match="Gather"):
        look_up(session, 99 * (np.arange(9) == row))
    assert look_up(session, [1] * 9)[1].tolist() == [3] * 9


def test_callers_at_once_get_their_own_answers(session):
    with ThreadPoolExecutor(4) as callers:
        found = list(callers.map(lambda turn: set(look_up(session, [turn % 5] * 30)[0]), range(200)))
    assert found == [{10 * (turn % 5) + 1} for turn in range(200)]


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="This system cannot fork.")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_worker_answers_without_its_parents_threads(session):
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()
    worker = context.Process(target=lambda: theirs.send(look_up(session, [2] * 9)[0].tolist()), daemon=True)
    worker.start()
    assert ours.poll(60)
    assert ours.recv() == [21] * 9
    worker.join()


@given(st.integers(0, 40), st.integers(1, 5))
def test_every_row_is_dealt_once(rows, threads):
    parts = deal({"ids": np.arange(rows)}, threads)
    assert len(parts) in (0, threads)
    if parts:
        assert sorted(np.concatenate(parts)) == list(range(rows))


@pytest.mark.parametrize(("lengths", "sizes"), [([9] * 6, [3, 3]), ([500, *[9] * 31], [])])
def test_threads_get_like_numbers_of_tokens_or_share_the_batch(lengths, sizes):
    feeds = {"attention_mask": np.arange(max(lengths)) < np.array(lengths)[:, None]}
    assert list(map(len, deal(feeds, 2))) == sizes


@given(st.lists(st.tuples(st.integers(-2, 2), st.integers(1, 4)), max_size=30), st.integers(0, 5))
def test_every_row_is_in_one_part_with_the_rest_of_its_query(lists, threads):
    queries = np.array([number for number, size in lists for _ in range(size)], np.int64)
    parts = by_query({QUERY_INDEX: queries}, queries, threads)
    if parts:
        assert np.concatenate(parts).tolist() == list(range(len(queries)))
        assert all(queries[before[-1]] != queries[after[0]] for before, after in pairwise(parts))


@pytest.mark.parametrize(
    ("sizes", "parts"), [([9], []), ([200, 3], []), ([9] * 3, []), ([5, 4], [5, 4]), ([3] * 16, [6] * 8)]
)
def test_threads_share_a_batch_whose_queries_would_leave_one_idle(sizes, parts):
    queries = np.arange(len(sizes)).repeat(sizes)
    assert list(map(len, by_query({QUERY_INDEX: queries}, queries, 2))) == parts


@pytest.mark.parametrize("broken", range(0, 40, 5))
def test_threads_take_turns_at_many_queries_and_any_error_is_raised(session, broken):
    ids, queries = np.arange(40) % 5, np.arange(40) // 2
    found, company = session({"ids": ids, "more": np.array(1)}, by_rows=True, queries=queries)
    assert found.tolist() == (10 * ids + 1).tolist()
    assert set(company) == {2, 4}
    ids[broken] = 99
    with pytest.raises(HaltwiseError, match="Gather"):
        session({"ids": ids, "more": np.array(1)}, by_rows=True, queries=queries)


@pytest.mark.parametrize(("exits", "company"), [(1, [3, 3, 2, 3, 3, 2, 3, 3]), (2, [2, 2, 3, 3, 3, 3, 3, 3])])
def test_a_query_s_candidates_stay_together_if_a_policy_compares_them(monkeypatch, exits, company):
    monkeypatch.setattr("haltwise.inference.session.core_limit", lambda: None)
    graph = onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["": 20]>
        company (int64[rows] {QUERY_INDEX}) => (int64[rows] output, int64[rows] exit) {{
            rows = Shape({QUERY_INDEX})
            output = Expand(rows, rows)
            exit = Sub(output, output)
        }}
    """)
    run = GraphRunner(Session(graph.SerializeToString(), threads=3), [1.0] * exits)
    assert run({QUERY_INDEX: np.repeat([0, 1, 2], [2, 3, 3])}).output.tolist() == company


def test_ctrl_c_waits_for_the_parts_that_still_run(session, monkeypatch):
    taken = []

    class Interrupted(SimpleQueue):
        def get(self, timeout=None):
            if timeout is None:
                raise KeyboardInterrupt
            taken.append(super().get())

    monkeypatch.setattr("haltwise.inference.streams.SimpleQueue", Interrupted)
    with pytest.raises(KeyboardInterrupt):
        look_up(session, [1] * 9)
    assert len(taken) == 2
