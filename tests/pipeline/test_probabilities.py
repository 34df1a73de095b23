"""Exits answer on the reference's scale, and `threshold` certifies decisions on their probabilities."""

import json

import fitting
import pytest
import torch
from fitting import haltwise
from torch import nn

import haltwise as hw

pytestmark = pytest.mark.filterwarnings("ignore::haltwise.HaltwiseWarning")


class Sure(nn.Module):
    """Its first block sees most of what decides, and it is far surer than an exit there can be of its answer."""

    def __init__(self):
        super().__init__()
        self.first = nn.Identity()
        self.slow = fitting.parity()

    def forward(self, x):
        margin = 12 * (self.first(x[:, :1]) + 0.3 * x[:, 1:]) + 0 * self.slow(x)[:, :1]
        return torch.cat([-margin, margin], 1) / 2


def inputs(samples, seed):
    return torch.randn(samples, 2, generator=torch.Generator().manual_seed(seed))


def fit(**options):
    given = {"calibration": inputs(1500, 1), "tolerance": 0.03, "blocks": ["first"]} | options
    return fitting.by_estimate(hw.fit(Sure().eval(), inputs(900, 0), **given))


def changed(fitted, rows, threshold):
    ours, theirs = (fitted.predict(rows, full=full).output.softmax(1) > threshold for full in (False, True))
    return float((ours != theirs).any(1).float().mean())


@pytest.fixture(scope="module")
def plain():
    return fit()


def test_an_exit_answers_on_the_reference_s_scale_and_stops_as_many_rows(plain, monkeypatch):
    monkeypatch.setattr("haltwise.fitting.scales.best_stretch", lambda *_: 1.0)
    unscaled = fit()
    fresh = inputs(3000, 2)
    assert changed(plain, fresh, 0.99) < 0.7 * changed(unscaled, fresh, 0.99)
    assert (plain.predict(fresh).exit == unscaled.predict(fresh).exit).float().mean() > 0.97
    assert plain.record.decision.exit_shares[0] > 0.7


def test_the_changed_decisions_are_those_that_a_user_would_count(plain, tmp_path):
    expected = {str(each): changed(plain, inputs(1500, 1), each) for each in (0.9, 0.99)}
    assert plain.certificate.changed_decisions == pytest.approx(expected, abs=1e-3)
    figures = hw.evaluate(plain, inputs(300, 2), report=tmp_path / "report.html")
    assert figures["quality"]["changed_decisions"]["0.99"] == pytest.approx(changed(plain, inputs(300, 2), 0.99))
    shares = [f"{each:.2%}" for each in plain.certificate.changed_decisions.values()]
    assert f"above 0.9 and 0.99 changed for {shares[0]} and {shares[1]}" in (tmp_path / "report.html").read_text()


def test_a_threshold_is_certified_and_stays_so_in_the_folder_and_the_file(plain, tmp_path):
    fresh = inputs(3000, 2)
    fit(threshold=0.99).save(tmp_path / "run")
    fitted = hw.load(tmp_path / "run", model=Sure().eval())
    assert fitted.certificate.thresholds == (0.99,)
    assert fitted.record.decision.exit_shares[0] > 0.4
    assert changed(fitted, fresh, 0.99) < 0.03 < changed(plain, fresh, 0.99)
    for again in (hw.calibrate(fitted, tolerance=0.02), hw.calibrate(fitted, inputs(1500, 3), tolerance=0.02)):
        assert again.certificate.thresholds == (0.99,)
        assert fitting.by_estimate(again).certificate.changed_decisions["0.99"] < 0.02

    hw.export(fitted, tmp_path / "fast.onnx")
    file = hw.load(tmp_path / "fast.onnx")
    assert file.certificate == fitted.certificate
    ours, theirs = file.predict(fresh[:200].numpy()), fitted.predict(fresh[:200])
    assert ours.exit.tolist() == theirs.exit.tolist()
    assert ours.confidence == pytest.approx(theirs.confidence.numpy(), abs=1e-5)


def test_the_command_takes_several_thresholds(tmp_path):
    data = fitting.write_arrays(tmp_path / "data.npz", 600)
    options = ["--threshold", 0.95, "--threshold", 0.2, "--tolerance", 0.1, "--blocks", "first"]
    report = json.loads(haltwise("fit", "fitting:parity", data, "--out", tmp_path / "run", *options, "--json").stdout)
    assert report["certificate"]["thresholds"] == [0.2, 0.95]
    fitting.by_estimate(hw.load(tmp_path / "run", model=fitting.parity())).save(tmp_path / "run")
    summary = " ".join(haltwise("calibrate", tmp_path / "run", "--model", "fitting:parity").stdout.split())
    assert "a probability moves across 0.2 or 0.95" in summary
    assert "a probability is above 0.2, 0.9, 0.95 and 0.99 changed for" in summary


@pytest.mark.parametrize(
    ("outputs", "threshold", "message"),
    [(2, each, "above 0 and below 1") for each in (95, [0.5, 1], 0, "high", float("nan"))]
    + [(1, 0.9, "needs a probability for every label")],
)
def test_a_threshold_that_means_nothing_is_refused(outputs, threshold, message):
    with pytest.raises(hw.HaltwiseError, match=message):
        hw.fit(fitting.small(outputs), inputs(100, 0), threshold=threshold, tolerance=0.2)
