import json
import re
import warnings

import fitting
import numpy as np
import pytest
import torch
from fitting import haltwise
from scipy.special import betainccinv

import haltwise as hw
from haltwise.inference.audit import FALSE_ALARMS, Audit, RateTest, upper_bound

SHARES = [0.6, 0.25, 0.15]
CHANGING = 0.03


def watched(chance, samples, batches, shares=SHARES, changing=CHANGING, audit=None):
    """An audit, with calibration data of its own, after that many batches of 200."""
    if audit is None:
        counts = chance.multinomial(samples, SHARES)
        audit = Audit("abc", counts.tolist(), chance.binomial(counts[:2].sum(), CHANGING), early=2, rules=1)
    with warnings.catch_warnings(action="ignore"):
        for _ in range(batches):
            exits = np.repeat(range(3), chance.multinomial(200, shares))
            audit.update(exits, chance.random(chance.binomial((exits < 2).sum(), 0.2)) < changing)
    return audit


def test_a_rate_just_at_its_limit_rarely_fires_however_long_it_is_watched():
    chance = np.random.default_rng(0)
    fired = 0
    for _ in range(300):
        test = RateTest(0.1, level=0.2)
        fired += any(test.update(events, 100) for events in chance.binomial(100, 0.1, 30))
    assert 0 < fired <= 0.2 * 300


def test_false_alarms_stay_within_their_rate_over_draws_of_the_calibration_data():
    chance = np.random.default_rng(0)
    assert np.mean([bool(watched(chance, 200, 20).alarms) for _ in range(100)]) <= FALSE_ALARMS


@pytest.mark.parametrize(
    ("drift", "message"),
    [
        ({"changing": 0.2}, "^Quality has fallen. More early answers differ from the reference's"),
        (
            {"shares": [0.45, 0.25, 0.3]},
            "^The inputs have moved. (Fewer.* after a|More.* after c) .* No loss of quality",
        ),
    ],
)
def test_drift_after_a_long_calm_is_noticed_soon_and_told_once(drift, message):
    chance = np.random.default_rng(0)
    audit = watched(chance, 2500, 500)
    assert not audit.alarms
    [alarm] = watched(chance, 2500, 15, audit=audit, **drift).alarms
    assert re.search(message, alarm)


def test_it_rechecks_early_leavers_only_and_changes_no_answer(parity_model, recwarn):
    model = fitting.fresh(parity_model)
    inputs, _ = fitting.parity_data(1000, seed=4)
    plain = model.predict(inputs)
    assert torch.equal(model.predict(inputs, audit=1).output, plain.output)
    early = int((plain.exit == 0).sum())
    assert model.audit["audited"] == early < 1000
    model.predict(inputs, audit=0.2)
    assert model.audit["audited"] - early == pytest.approx(0.2 * early, abs=70)
    assert (model.audit["samples"], model.audit["alarms"]) == (2000, [])
    assert not recwarn


def test_answers_that_change_raise_the_alarm_from_the_shell(parity_model, tmp_path):
    parity_model.save(tmp_path / "run")
    # The first block is as sure as ever, but the second input now outweighs it.
    data = fitting.write_arrays(tmp_path / "drifted.npz", 600, lambda x, y: (x * [1, 5], y))
    options = "--model", "fitting:parity", "--out", tmp_path / "answers.csv", "--json"
    done = haltwise("predict", tmp_path / "run", data, "--audit", 0.3, *options)
    [alarm] = json.loads(done.stdout)["audit"]["alarms"]
    assert done.exit_code == 0
    assert f"Warning: {alarm}" in done.stderr
    assert "differ from the reference's" in alarm


@pytest.mark.parametrize(
    ("options", "message"), [({"audit": 2}, "at most 1"), ({"audit": 0.1, "full": True}, "--full")]
)
def test_an_audit_that_makes_no_sense_is_refused(parity_model, options, message):
    with pytest.raises(hw.HaltwiseError, match=message):
        parity_model.predict(fitting.parity_data(5)[0], **options)


@pytest.mark.parametrize(("events", "trials"), [(0, 1), (0, 500), (7, 30), (4000, 10_000)])
def test_the_bound_is_that_of_clopper_and_pearson(events, trials):
    assert upper_bound(events, trials, 1e-4) == pytest.approx(betainccinv(events + 1, trials - events, 1e-4))
