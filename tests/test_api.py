"""`evaluate` and `calibrate`, on a model whose exits pay. What all tasks share is in tasks/test_shared.py."""

from dataclasses import replace
from pathlib import Path

import fitting
import pytest
import torch

import haltwise as hw
from haltwise.cli.summary import next_command
from haltwise.runtimes.base import Torch
from haltwise.selection.speedup import Speedup

pytestmark = pytest.mark.filterwarnings("ignore::haltwise.HaltwiseWarning")


@pytest.fixture(scope="module")
def too_strict():
    """A fit whose tolerance is too strict for its 400 samples, and its warnings."""
    calibration = fitting.parity_data(400, seed=1)
    with pytest.warns(hw.HaltwiseWarning) as warned:
        fitted = hw.fit(
            fitting.parity(), fitting.parity_data(250), calibration=calibration, tolerance=0.004, blocks=["first"]
        )
    return fitted, " ".join(str(each.message) for each in warned)


@pytest.fixture
def strict(too_strict):
    return fitting.fresh(too_strict[0])


def test_too_little_to_certify_keeps_the_reference_and_says_what_would_do(too_strict):
    fitted, warned = too_strict
    inputs, _ = fitting.parity_data(20)
    assert "reference model is kept" in warned
    assert (fitted.verdict, fitted.certificate.certified) == ("keep", False)
    assert "calibration samples or a tolerance of" in fitted.certificate.advice
    torch.testing.assert_close(fitted(inputs).output, fitting.parity()(inputs))


def test_evaluate_reports_what_predict_gives(parity_model):
    inputs, labels = fitting.parity_data(64, seed=2)
    report = hw.evaluate(parity_model, (inputs, labels), batch_size=[1, 32])
    result = parity_model.predict(inputs)
    accuracy = (torch.tensor(result.label) == labels).double().mean().item()
    assert (report["samples"], report["verdict"]) == (64, "exits")
    assert report["quality"]["adaptive"] == pytest.approx(accuracy)
    assert report["quality"]["reference"] == 1
    assert report["quality"]["changed"] == pytest.approx(1 - accuracy)
    assert report["exit_shares"] == pytest.approx((result.exit.bincount() / 64).tolist())
    assert [(row["runtime"], row["batch_size"]) for row in report["timing"]] == [("torch", 1), ("torch", 32)]
    assert [row["truncated_speedup"] for row in report["timing"]] == [1, 1]


def test_the_times_are_in_milliseconds_and_the_speed_up_is_of_their_sums():
    seconds = torch.arange(1, 102, dtype=torch.float64) ** 2 / 1000
    figures = Speedup.measured(seconds.numpy(), [6.902] * 101).to_json()
    assert [figures[name] for name in ("p50_ms", "p95_ms", "mean_ms")] == pytest.approx([51**2, 96**2, 3451])
    assert [figures[name] for name in ("reference_p95_ms", "speedup")] == pytest.approx([6902, 2])


def test_the_ceiling_is_the_speed_up_if_only_the_stages_took_time(parity_model):
    class Wasteful(Torch):
        def stage_share(self, model, policy, batches):
            return 0.25

    wasteful = type(parity_model)(
        replace(parity_model.model, runtime=Wasteful(parity_model.device)), parity_model.record
    )
    [timing] = hw.evaluate(wasteful, fitting.parity_data(16, seed=2), batch_size=2)["timing"]
    assert timing["speedup"] < timing["ceiling"] < 4 * timing["speedup"]  # Preparing the inputs stays.


@pytest.mark.parametrize(("hard", "message"), [(True, "No input left early"), (False, "Every input left early")])
def test_exits_that_make_no_choice_get_a_warning(parity_model, hard, message):
    inputs, _ = fitting.parity_data(30, seed=2)
    with pytest.warns(hw.HaltwiseWarning, match=message):
        hw.evaluate(parity_model, inputs[parity_model(inputs).exit == hard], batch_size=2)


def test_a_wider_tolerance_needs_no_data_and_keeps_its_promise(strict):
    inputs, labels = fitting.parity_data(2000, seed=9)
    fitted = [hw.calibrate(strict, tolerance=tolerance) for tolerance in (0.02, 0.3)]
    assert [each.verdict for each in (strict, *fitted)] == ["keep", "exits", "truncate"]
    for each in fitted:
        mistakes = (each(inputs).output.argmax(1) != labels).float().mean()
        assert mistakes == pytest.approx(each.certificate.risk, abs=0.04)
        assert mistakes <= each.certificate.tolerance
    assert strict.certificate.tolerance == 0.004


def test_when_truncating_is_as_good_the_model_is_cut(strict):
    inputs, labels = fitting.parity_data(300, seed=4)
    plain = inputs[:, 0] != 0
    with pytest.warns(hw.HaltwiseWarning, match="Every input leaves after first"):
        fitted = hw.calibrate(strict, (inputs[plain], labels[plain]), tolerance=0.3)
    assert (fitted.verdict, fitted.exit_names, fitted.certificate.certified) == ("truncate", ["first"], True)
    assert fitted.predict(inputs[:3], full=True).exit.tolist() == [1, 1, 1]


def test_attempts_on_the_same_data_are_counted(strict):
    def counted(data=None, **options):
        certificate = hw.calibrate(strict, data, tolerance=0.05, **options).certificate
        return certificate.attempts, certificate.overall_confidence

    other = fitting.parity_data(60, seed=2)
    assert counted() == counted() == (2, 0.8)
    assert counted(confidence=0.99) == (3, 0.79)
    assert counted(other) == (1, 0.9)
    assert counted(tuple(part[:60] for part in fitting.parity_data(400, seed=1))) == (4, 0.69)
    assert counted(tuple(part.flip(0) for part in other)) == (2, 0.8)


def test_new_data_lose_what_was_trained_on_and_are_timed(strict):
    trained_on = fitting.parity_data(250)
    both = tuple(map(torch.cat, zip(trained_on, fitting.parity_data(300, seed=5), strict=True)))
    fitted = hw.calibrate(strict, both, tolerance=0.03)
    assert (fitting.by_estimate(fitted).verdict, fitted.certificate.samples) == ("exits", 300)
    assert all("p95_ms" in speedup.times for speedup in fitted.record.decision.speedups.values())
    assert fitted.record.decision.speedups
    assert hw.calibrate(strict, both, tolerance=0.03, no_labels=True).certificate.loss == "share of changed answers"
    with pytest.raises(hw.HaltwiseError, match="0 of the 250 distinct ones are new"):
        hw.calibrate(strict, trained_on)
    with pytest.raises(hw.HaltwiseError, match="without which no rule can pass"):
        hw.calibrate(strict, both)


def test_a_budget_gets_a_bound(strict):
    fastest = min(candidate.cost for candidate in strict.record.shortlist.candidates)
    tight = hw.calibrate(strict, budget=1.01 * fastest)
    ample = hw.calibrate(strict, budget=0.9)
    assert 1 / tight.speedup <= 1.01 * fastest
    assert ample.certificate.tolerance < 0.02 < tight.certificate.risk < tight.certificate.tolerance < 0.2
    assert hw.calibrate(ample, fitting.parity_data(60, seed=7)).certificate.budget == 0.9
    with pytest.raises(hw.HaltwiseError, match="Expected a budget of at least"):
        hw.calibrate(strict, budget=fastest / 2)


def test_calibrating_for_nothing_is_refused(strict):
    with pytest.raises(hw.HaltwiseError, match="got none"):
        hw.calibrate(strict)


def test_the_advice_the_hints_and_the_next_command_name_one_tolerance_and_it_certifies(strict):
    tolerance = strict.record.wider()["tolerance"]
    assert tolerance < 0.01  # The rule loses nothing, and only 400 samples stand in its way.
    assert f"a tolerance of {tolerance:g}." in strict.certificate.advice
    assert f"a tolerance of {100 * tolerance:.3g} points" in [row["change"] for row in strict.gains()]
    assert next_command(strict, Path("run"), None, False) == f"haltwise calibrate run --tolerance {tolerance:g}"
    assert hw.calibrate(strict, tolerance=tolerance).verdict == "exits"


def test_a_strict_fit_says_what_would_gain_most(too_strict, parity_model):
    gains = too_strict[0].gains()
    assert [row["speedup"] for row in gains] == sorted((row["speedup"] for row in gains), reverse=True)
    assert any(row["change"].startswith("a tolerance of") for row in gains)
    assert all(row["speedup"] > 1.1 for row in gains)
    assert not any("labels" in row["change"] for row in parity_model.gains())
