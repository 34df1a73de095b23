"""--on-alarm full: the reference answers once the audit has shown that quality has fallen."""

import asyncio
from dataclasses import replace
from pathlib import Path

import fitting
import pytest
from fastapi.testclient import TestClient
from servers import wait_until

import haltwise as hw
from haltwise import loading
from haltwise.server.app import make_app
from haltwise.server.batcher import Batcher
from haltwise.server.gate import Limits

pytestmark = pytest.mark.filterwarnings("ignore::haltwise.HaltwiseWarning")
RELEASED = Path(__file__).parents[1] / "saved/exported-79faab7/texts.onnx"
LIMITS = Limits(10**6, 100, 100)
TEXTS = fitting.texts(40, seed=1)[0]


@pytest.fixture(scope="module")
def spoilt(bert):
    """A model whose first exit mixes up the classes, though no answer changed in its calibration."""
    fitted = hw.fit(bert, fitting.texts(300), tolerance=0.05, student="none")
    fitted = fitting.with_rule(fitted, hw.policies.Fixed(0))
    *_, weight, bias = fitted.model.backbone.attached.heads[0].parameters()
    weight.data, bias.data = weight.data.roll(1, 0), bias.data.roll(1, 0)
    decision = replace(fitted.record.decision, changed=0.0, exit_shares=[1.0] + [0.0] * (len(fitted.kept) - 1))
    return type(fitted)(fitted.model, replace(fitted.record, decision=decision))


def labels(client):
    return [row[0]["label"] for row in client.post("/predict", json={"inputs": [[text] for text in TEXTS]}).json()]


@pytest.mark.parametrize("form", ["folder", "file", "first exit alone"])
@pytest.mark.parametrize("falls_back", [False, True])
def test_after_the_alarm_the_reference_answers_if_that_was_asked_for(spoilt, form, falls_back, tmp_path):
    model = fitting.fresh(spoilt)
    if form == "file":
        hw.export(model, tmp_path / "fast.onnx")
        model = hw.load(tmp_path / "fast.onnx")
    elif form == "first exit alone":
        model = fitting.with_rule(model, hw.policies.Fixed(), [0])
    early, reference = (spoilt.predict(TEXTS, full=full).label for full in (False, True))
    assert early != reference
    with TestClient(make_app(model, "model", LIMITS, None, 1.0, falls_back)) as client:
        assert not client.get("/info").json()["audit"]["fallen_back"]
        assert labels(client)[0] in (early[0], reference[0])
        wait_until(lambda: model.auditor.answers.fired)
        wait_until(lambda: client.get("/info").json()["audit"]["fallen_back"] == falls_back)
        before = client.get("/info").json()["audit"]["fallback_answers"]
        assert labels(client) == (reference if falls_back else early)
        info = client.get("/info").json()
        assert info["audit"]["fallback_answers"] - before == falls_back * len(TEXTS)
        assert any("the reference answers" in note for note in info["notes"]) == falls_back
        assert not (falls_back and info["early_answers"])
        assert f"haltwise_audit_fallen_back {float(falls_back)}" in client.get("/metrics").text
        assert client.get("/health").status_code == 200


def test_inputs_that_wait_in_any_tier_at_the_alarm_get_the_reference_s_answer(spoilt):
    async def scenario():
        batcher = Batcher(fitting.fresh(spoilt), 1.0, lambda exits: None, falls_back=True)
        batcher.loop = asyncio.get_running_loop()
        waiting = [batcher.submit([text], is_large=at % 3 == 2) for at, text in enumerate(TEXTS)]
        assert all(tier.waiting.qsize() for tier in (batcher.tiers[0], batcher.tiers[-1], *batcher.large))
        batcher.has_fallen_back = True
        batcher.start()
        answers = await asyncio.wait_for(asyncio.gather(*waiting), 60)
        batcher.stop()
        return [result.label[row] for [(result, row)] in answers]

    assert asyncio.run(scenario()) == spoilt.predict(TEXTS, full=True).label


def test_inputs_that_move_without_a_loss_of_quality_keep_their_early_answers(text_model):
    model = fitting.fresh(text_model)
    early, reference = (model.predict(TEXTS, full=full) for full in (False, True))
    easy = next(text for at, text in enumerate(TEXTS) if early.exit[at] == 0 and early.label[at] == reference.label[at])
    with TestClient(make_app(model, "model", LIMITS, None, 1.0, True)) as client:
        for _ in range(3):
            client.post("/predict", json={"inputs": [[easy]] * 100})
    audit = client.get("/info").json()["audit"]
    assert ("have moved" in audit["alarms"][0], audit["fallen_back"]) == (True, False)


def test_a_folder_in_int8_falls_back_to_float32_or_without_torch_to_its_last_exit(monkeypatch):
    saved = Path(__file__).parents[1] / "saved/format-2/students-int8"
    assert loading.quickest(saved, None, "auto", None).facts["reference"] == "int8"
    assert loading.quickest(saved, None, "auto", None, audits=True).facts["reference"] == "float32"
    monkeypatch.setattr(loading, "find_spec", lambda name: None)
    assert loading.quickest(saved, None, "auto", None, audits=True).facts["reference"] == "int8"


def test_it_is_refused_at_the_start_where_it_could_never_act(spoilt, tmp_path):
    hw.export(fitting.with_rule(spoilt, hw.policies.Fixed(), [0]), tmp_path / "short.onnx")
    for model, options, words in (
        (tmp_path / "short.onnx", ["full"], "short.onnx has none"),
        (RELEASED, ["full"], "has no audit"),
        (RELEASED, ["full", "--audit", 0], "needs the audit"),
        (RELEASED, ["stop"], "warn or full"),
    ):
        done = fitting.haltwise("serve", model, "--port", 0, "--on-alarm", *options)
        assert (done.exit_code, words in done.stderr) == (2, True)
