"""Fitting for the CUDA runtime, saving and serving, on a CPU that is taken for a GPU."""

from dataclasses import replace
from unittest.mock import Mock, patch

import emulated
import fitting
import listing
import pytest
import torch
from fastapi.testclient import TestClient

import haltwise as hw
from haltwise.runtimes.cuda.runtime import Cuda
from haltwise.runtimes.cuda.stages import Replayed
from haltwise.server.app import make_app
from haltwise.server.gate import Limits
from haltwise.students.networks import Encoder, NGrams
from haltwise.students.ranking import Reranker

pytestmark = pytest.mark.filterwarnings("ignore::haltwise.HaltwiseWarning")
TEXTS = fitting.texts(60, seed=1)[0]


@pytest.fixture(scope="module")
def fitted(bert, tmp_path_factory):
    """Its reference is taken to need a second for a batch, so that the static plan pays on any machine."""
    with emulated.gpu(), patch("haltwise.fitting.pipeline._eager_seconds", lambda job, exit: 1.0):
        return fitting.by_estimate(hw.fit(bert, fitting.texts(400), tolerance=0.05, out=tmp_path_factory.mktemp("fit")))


def in_cuda(fitted):
    backbone = fitted.model.backbone
    with emulated.gpu():
        runtime = Cuda(backbone.example, backbone.feed.preprocessor)
    return type(fitted)(replace(fitted.model, runtime=runtime), fitted.record)


def test_half_precision_is_tested_as_it_is_served_and_in_float32(fitted):
    assert fitted.certificate.certified
    assert fitted.model.runtime_name(fitted.rule) == "cuda float16"
    [static] = [each for each in fitted.record.shortlist.fixed if each.rule.is_static]
    assert not static.is_exact
    assert all(tally.in_float is not None for tally in fitted.record.calibration.tallies.values())
    whole = fitting.with_rule(fitted, hw.policies.Fixed(), static.rule.kept)
    assert 0 < (whole.predict(TEXTS).output - fitted.predict(TEXTS, full=True).output).abs().max() < 0.1


def test_the_folder_opens_in_cuda_on_a_gpu_and_in_torch_elsewhere(fitted, tmp_path):
    fitted.save(tmp_path)
    expected = fitted.predict(TEXTS)
    with emulated.gpu():
        there = hw.load(tmp_path)
        assert hw.load(tmp_path, runtime="torch").model.runtime.name == "torch"
    fitting.assert_same(there.predict(TEXTS), expected)
    assert there.facts["precision"] == "float16"
    here = hw.load(tmp_path)
    assert (here.model.runtime.name, here.facts["precision"]) == ("torch", "float32")
    assert here.predict(TEXTS).label == expected.label
    assert not list(tmp_path.rglob("*.onnx"))


def test_a_model_that_was_certified_in_float32_stays_so(text_model, tmp_path):
    model = in_cuda(text_model)
    model.model.runtime.unrounded = model.model.members
    model.save(tmp_path)
    with emulated.gpu():
        loaded = hw.load(tmp_path)
    assert loaded.model.runtime_name(loaded.rule) == "cuda"
    fitting.assert_same(loaded.predict(TEXTS), text_model.predict(TEXTS))


@pytest.mark.parametrize(("name", "rows"), [("tagger", listing.tagged(30)), ("reranker", listing.queries(12))])
def test_lists_get_the_answers_that_torch_gives(request, name, rows):
    original = request.getfixturevalue(name)
    model = in_cuda(original)
    runtime = model.model.runtime
    runtime.unrounded = model.model.members
    found, expected = model.predict(rows), original.predict(rows)
    assert torch.equal(listing.flat(found.exit), listing.flat(expected.exit))
    torch.testing.assert_close(listing.flat(found.output), listing.flat(expected.output), atol=1e-3, rtol=1e-3)
    assert all(each.buckets.packs for each in runtime.models.values())
    assert runtime.graphs.replays


def test_the_encoder_student_is_packed_and_n_grams_are_padded(text_model):
    backbone = text_model.model.backbone
    torch.manual_seed(0)
    students = [
        each.with_exits(backbone, 3).eval() for each in (NGrams(30, 8), Encoder("", 30, 24, 16, 2, 16, 2, 1e-5))
    ]
    cascade = fitting.behind(students, text_model)
    for exit in range(3):
        original = fitting.with_rule(cascade, hw.policies.Fixed(exit))
        model = in_cuda(original)
        fitting.assert_same(model.predict(TEXTS), original.predict(TEXTS), atol=0.01)
    runtime = model.model.runtime
    assert [(runtime.compiled(each).buckets.packs, runtime.halves(each)) for each in students] == [
        (False, True),
        (True, True),
    ]


def test_the_candidates_of_several_queries_share_a_launch(reranker, monkeypatch):
    model = in_cuda(reranker)
    start = Mock(wraps=Replayed.start)
    monkeypatch.setattr(Replayed, "start", lambda *arguments: start(*arguments))
    rows = listing.queries(30)
    model.predict(rows)
    assert len(start.call_args.args[1]["input_ids"]) == sum(len(row["documents"]) for row in rows) > 100


def test_the_small_reranker_is_packed(reranker):
    torch.manual_seed(0)
    sizes = Encoder("", 30, 24, 16, 2, 16, 2, 1e-5).arguments
    student = Reranker(3, **sizes).with_exits(reranker.model.backbone, 1).eval()
    original = fitting.with_rule(fitting.behind([student], reranker), hw.policies.Fixed(), [0])
    model = in_cuda(original)
    found, expected = (listing.flat(each.predict(listing.queries(12)).output) for each in (model, original))
    torch.testing.assert_close(found, expected, atol=0.01, rtol=0)
    assert model.model.runtime.compiled(student).buckets.packs


def test_the_server_captures_the_usual_buckets_before_it_answers(text_model):
    model = in_cuda(text_model)
    replays = model.model.runtime.graphs.replays
    with TestClient(make_app(model, "model", Limits(10**6, 100, 100, 10**5, 1), None, 0)) as client:
        captured = set(replays)
        response = client.post("/predict", json={"inputs": TEXTS[0]})
    assert response.json()[0]["label"] == text_model.predict(TEXTS[:1]).label[0]
    assert set(replays) == captured
