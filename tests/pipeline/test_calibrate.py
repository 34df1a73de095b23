import json

import fitting
import numpy as np
import pytest
import torch
from filelock import FileLock
from photos import haltwise

import haltwise as hw
from haltwise.deploy.folder import LOCK
from haltwise.selection.bounds import Budget

pytestmark = pytest.mark.filterwarnings("ignore::haltwise.HaltwiseWarning")
OWN = "--model", "fitting:parity", "--json"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Of a fit whose tolerance was too strict for its 400 samples."""
    folder, data = tmp_path_factory.mktemp("strict"), fitting.parity_data(600)
    calibration = fitting.parity_data(400, seed=1)
    hw.fit(fitting.parity(), data, calibration=calibration, tolerance=0.004, blocks=["first"]).save(folder)
    return folder


@pytest.fixture
def strict(saved):
    return hw.load(saved, fitting.parity())


def test_a_wider_tolerance_needs_no_data_and_keeps_its_promise(strict):
    inputs, labels = fitting.parity_data(2000, seed=9)
    fitted = [hw.calibrate(strict, tolerance=tolerance) for tolerance in (0.02, 0.3)]
    assert [each.verdict for each in (strict, *fitted)] == ["keep", "exits", "truncate"]
    for each in fitted:
        mistakes = (each(inputs).output.argmax(1) != labels).float().mean()
        assert mistakes == pytest.approx(each.certificate.risk, abs=0.04)
        assert mistakes <= each.certificate.tolerance
    assert strict.certificate.tolerance == 0.004


def test_attempts_on_the_same_data_are_counted(strict):
    def counted(*data, **options):
        certificate = hw.calibrate(strict, *data, **options).certificate
        return certificate.attempts, certificate.overall_confidence

    assert counted(tolerance=0.02) == counted(tolerance=0.02) == (2, 0.8)
    assert counted(tolerance=0.02, confidence=0.99) == (3, 0.79)
    assert counted(fitting.parity_data(400, seed=2), tolerance=0.02) == (1, 0.9)
    assert counted(tuple(part[:350] for part in fitting.parity_data(400, seed=1)), tolerance=0.02) == (4, 0.69)
    assert counted(tuple(part.flip(0) for part in fitting.parity_data(400, seed=2)), tolerance=0.02) == (2, 0.8)


def test_new_data_lose_what_was_trained_on_and_are_raced(strict):
    both = tuple(map(torch.cat, zip(fitting.parity_data(600), fitting.parity_data(300, seed=5), strict=True)))
    fitted = hw.calibrate(strict, both, tolerance=0.03)
    assert (fitted.verdict, fitted.certificate.samples) == ("exits", 300)
    assert "p95_ms" in fitted.plan.timing
    assert hw.calibrate(strict, both, tolerance=0.03, no_labels=True).certificate.loss == "share of changed answers"
    with pytest.raises(hw.HaltwiseError, match="0 of the 600 distinct ones are new"):
        hw.calibrate(strict, fitting.parity_data(600))
    with pytest.raises(hw.HaltwiseError, match="new samples, without which no rule can pass"):
        hw.calibrate(strict, both)


def test_the_groups_of_fit_stay_together_and_out(bert, tmp_path):
    def write(name, customers, seed):
        rows = zip(*fitting.texts(4 * len(customers), seed), [*customers] * 4, strict=True)
        (tmp_path / name).write_text("\n".join(["text,label,customer", *(f"{a},{b},c{c}" for a, b, c in rows)]))
        return tmp_path / name

    hw.fit(bert, write("old.csv", range(90), 0), group="customer", tolerance=0.2, out=tmp_path / "run")
    again = hw.calibrate(hw.load(tmp_path / "run"), write("new.csv", range(110), 1))
    assert again.certificate.samples == pytest.approx(30 + 20, abs=1)


def test_a_folder_that_another_run_is_writing_to_is_left_alone(saved, tmp_path):
    with FileLock(saved / LOCK):
        assert "Another run" in haltwise("calibrate", saved, "--tolerance", 0.1, "--out", tmp_path, *OWN).stderr


def test_a_budget_gets_a_bound(strict):
    fastest = min(candidate.cost for candidate in strict.plan.shortlist.candidates)
    tight, ample = (hw.calibrate(strict, budget=budget) for budget in (1.01 * fastest, 0.9))
    assert 1 / tight.speedup <= 1.01 * fastest
    assert ample.certificate.tolerance < 0.02 < tight.certificate.risk < tight.certificate.tolerance < 0.2
    assert hw.calibrate(ample, fitting.parity_data(300, seed=7)).certificate.budget == 0.9
    with pytest.raises(hw.HaltwiseError, match="Expected a budget of at least"):
        hw.calibrate(strict, budget=fastest / 2)


@pytest.mark.parametrize("binary", [True, False])
def test_the_bound_covers_the_truth_as_often_as_it_says(binary):
    chance, budget = np.random.default_rng(0), Budget(0.5, 0.9, binary=binary)
    draws = chance.choice([1, 0, -1], (300, 500), p=[0.04, 0.96, 0] if binary else [0.06, 0.92, 0.02])
    bounds = np.array([budget.least_tolerance(losses) for losses in draws])
    assert (bounds < 0.04).mean() <= 0.12
    assert bounds.mean() < 0.07


def test_the_shell_saves_in_place_or_beside_and_counts_either(strict, tmp_path):
    strict.save(run := tmp_path / "run")
    first = json.loads(haltwise("calibrate", run, "--tolerance", 0.02, *OWN).stdout)
    assert first["verdict"] == hw.load(run, fitting.parity()).verdict == "exits"
    haltwise("calibrate", run, "--tolerance", 0.3, "--out", tmp_path / "bold", *OWN)
    assert [hw.load(each, fitting.parity()).verdict for each in (run, tmp_path / "bold")] == ["exits", "truncate"]
    assert "at most 2 points" in (run / "report.html").read_text()
    last = " ".join(haltwise("calibrate", run, "--budget", 0.9, *OWN[:2]).stdout.split())
    assert all(words in last for words in ("tried 4 times", "confidence is 60%", "estimated"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([], "got none"),
        (["--tolerance", 0.1, "--budget", 0.5], "both"),
        (["--tolerance", 2], "below 1"),
        (["--budget", 2], "such as 0.5"),
        (["--tolerance", 0.1, "--label", "y"], "is for new data"),
        (["--tolerance", 0.1, "--sigma", 5], "does not apply"),
    ],
)
def test_a_mistake_leaves_the_model_as_it_was(saved, options, message):
    before = (saved / "haltwise.json").read_bytes()
    assert message in json.loads(haltwise("calibrate", saved, *options, *OWN).stdout)["error"]
    assert (saved / "haltwise.json").read_bytes() == before


def test_the_shipped_denoiser_is_calibrated_into_a_folder_of_the_user_s(tmp_path):
    assert "--out" in haltwise("calibrate", "denoiser", "--tolerance", 0.5).stderr
    haltwise("calibrate", "denoiser", "--tolerance", 0.5, "--out", tmp_path / "quick")
    quick, shipped = hw.load(tmp_path / "quick"), hw.load("denoiser")
    assert quick.speedup > shipped.speedup
    assert shipped.certificate.risk < quick.certificate.risk < 0.5
