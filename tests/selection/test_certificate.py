import numpy as np
import pytest
import torch

import haltwise as hw
from haltwise.selection.bounds import Budget, betting_p_value, binomial_p_value


def test_known_answers():
    signed = np.zeros(1000)
    signed[99::100], signed[49::125] = 1, -1
    assert binomial_p_value(15, 2500, 0.01) == pytest.approx(0.0218, abs=5e-5)
    assert betting_p_value(np.zeros(500), 0.01, 0.1) == pytest.approx(0.011545, abs=5e-7)
    assert betting_p_value(signed, 0.01, 0.1) == pytest.approx(0.034001, abs=5e-7)


@pytest.mark.parametrize(("binary", "fewest"), [(True, 230), (False, 258)])
def test_the_fewest_samples_that_can_certify(binary, fewest):
    budget = Budget(0.01, binary=binary)
    assert (budget.passes(np.zeros(fewest - 1)), budget.passes(np.zeros(fewest))) == (False, True)
    assert budget.fewest_samples == fewest


@pytest.mark.parametrize("binary", [True, False])
def test_the_budget_is_broken_no_more_often_than_promised(binary):
    chance, trials, samples = np.random.default_rng(0), 600, 2500
    # Nested candidates, of which the fifth is just over the tolerance.
    risks, luck = np.array([0, 0.002, 0.005, 0.008, 0.01001, 0.02]), 0 if binary else 0.01
    broken = plainly_broken = useful = 0
    for _ in range(trials):
        draws = chance.random(samples)
        losses = (draws < (risks + luck)[:, None]).astype(float) - (draws > 1 - luck)
        passed, _ = Budget(0.01, binary=binary).test(losses, samples)
        broken += len(passed) > 4
        useful += len(passed) > 1
        plainly_broken += losses[4].mean() <= 0.01
    assert broken <= 0.1 * trials
    assert useful > 0.5 * trials
    assert plainly_broken > 0.4 * trials


def test_sorted_losses_do_not_fool_the_test():
    best_first = np.r_[np.zeros(2400), np.ones(100)]
    assert betting_p_value(best_first, 0.01, 0.1) < 0.1
    assert Budget(0.01).test([best_first], 2500)[0] == []


def test_the_first_failure_ends_the_sequence():
    passed, advice = Budget(0.01).test([np.zeros(500), np.ones(500), np.zeros(500)], 500)
    assert (len(passed), advice) == (1, "")


def test_the_advice_would_work():
    losses = np.r_[np.ones(1), np.zeros(199)]
    _, advice = Budget(0.01).test([losses], 200)
    samples = int(advice.split("about ")[1].split()[0].replace(",", ""))
    tolerance = float(advice.split("or a tolerance of ")[1].rstrip("."))
    assert Budget(0.01).test([np.resize(losses, samples)], samples)[0]
    assert Budget(tolerance).test([losses], 200)[0]


def sure_and_unsure(samples):
    """The first exit is right where it is sure, which is half the time, and else wrong."""
    sure = torch.arange(samples) % 2 == 0
    first = torch.stack([sure * 5.0 + 0.1, torch.zeros(samples)], 1)
    return hw.Trace(torch.stack([(~sure).float(), torch.zeros(samples)], 1), [first, first], torch.tensor([0.2, 1]))


def test_certify_returns_the_cheapest_policy_that_passes():
    policies = [hw.policies.Confidence(threshold) for threshold in (1.0, 0.9, 0.5)]
    chosen, certificate = hw.certify(sure_and_unsure(400), policies, tolerance=0.01)
    assert chosen is policies[1]
    assert (certificate.certified, certificate.samples, certificate.risk) == (True, 400, 0)


def test_certify_says_when_nothing_passes():
    chosen, certificate = hw.certify(sure_and_unsure(100), [hw.policies.Confidence(0.9)], tolerance=0.01)
    assert chosen is None
    assert not certificate.certified
    assert "calibration samples" in certificate.advice


@pytest.mark.parametrize("options", [{"tolerance": 1}, {"tolerance": 0}, {"tolerance": 0.1, "confidence": 1}])
def test_an_impossible_budget_is_refused(options):
    with pytest.raises(hw.HaltwiseError, match=list(options)[-1]):
        Budget(**options)


@pytest.mark.parametrize(("binary", "loss"), [(True, 0.5), (False, 2), (False, float("nan"))])
def test_losses_outside_the_test_s_range_are_refused(binary, loss):
    with pytest.raises(hw.HaltwiseError, match="Expected losses"):
        Budget(0.1, binary=binary).test([np.full(5, loss)], 5)


def test_certify_counts_from_the_reference_and_up_to_the_bound():
    trace, policies = sure_and_unsure(400), [hw.policies.Confidence(0.9)]
    better = trace.losses[:, -1] - 3 * (torch.arange(400) % 4 == 0)
    assert hw.certify(trace, policies, 0.2, reference=better)[0] is None
    _, certificate = hw.certify(trace, policies, 0.9, 0.99, reference=better, bound=2, seed=3)
    assert (certificate.certified, certificate.risk, certificate.uncapped_risk) == (True, 0.5, 0.75)
    assert (certificate.confidence, certificate.seed) == (0.99, 3)
