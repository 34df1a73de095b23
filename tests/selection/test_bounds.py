import numpy as np
import pytest
from scipy.stats import multinomial

import haltwise as hw
from haltwise.inference.metrics import ACCURACY_DROP, CHANGED, F1_DROP
from haltwise.selection.bounds import RiskLimit, betting_p_value, binomial_p_value, trinomial_p_value


def test_known_answers():
    signed = np.zeros(1000)
    signed[99::100] = 1
    signed[49::125] = -1
    assert binomial_p_value(15, 2500, 0.01) == pytest.approx(0.0218, abs=5e-5)
    assert betting_p_value(np.zeros(500), 0.01, 0.1) == pytest.approx(0.011545, abs=5e-7)
    assert betting_p_value(signed, 0.01, 0.1) == pytest.approx(0.034001, abs=5e-7)


@pytest.mark.parametrize(("loss", "fewest"), [(CHANGED, 230), (ACCURACY_DROP, 231), (F1_DROP, 258)])
def test_the_fewest_samples_that_can_certify(loss, fewest):
    limit = RiskLimit(loss, 0.01)
    assert not limit.passes(np.zeros(fewest - 1))
    assert limit.passes(np.zeros(fewest))
    assert limit.fewest_samples == fewest


@pytest.mark.parametrize(("samples", "tolerance", "delta"), [(12, 0.4, 0.1), (40, 0.2, 0.1), (60, 0.1, 0.02)])
def test_a_drop_in_accuracy_is_tested_at_its_level_and_little_less(samples, tolerance, delta):
    """Every outcome is counted, for every way in which the mean can be the tolerance or a little more."""
    passing = [
        (worse, better, samples - worse - better)
        for better in range(samples + 1)
        for worse in range(samples + 1 - better)
        if trinomial_p_value(worse, better, samples, tolerance, delta / 100) <= delta
    ]
    chances = [
        multinomial.pmf(passing, samples, [rate + mean, rate, 1 - 2 * rate - mean]).sum()
        for mean in (tolerance, 1.1 * tolerance)
        for rate in np.linspace(0, 0.999 * (1 - mean) / 2, 200)
    ]
    assert 0.8 * delta < max(chances) <= delta


@pytest.mark.parametrize(("worse", "better"), [(3, 2), (0, 0), (0, 5), (9, 1), (20, 24)])
def test_a_wider_tolerance_is_never_harder_to_prove(worse, better):
    p_values = [trinomial_p_value(worse, better, 300, tolerance, 0.001) for tolerance in np.arange(1, 80) / 1000]
    assert (np.diff(p_values) < 1e-9).all()


def test_counting_proves_more_than_betting():
    losses = np.r_[np.ones(7), -np.ones(4), np.zeros(489)]
    counting, betting = (RiskLimit(loss, 0.02) for loss in (ACCURACY_DROP, F1_DROP))
    assert counting.passes(losses)
    assert np.mean([betting.passes(betting.shuffled(losses, seed)) for seed in range(50)]) < 0.5


def test_sorted_losses_do_not_fool_the_test():
    best_first = np.r_[np.zeros(2400), np.ones(100)]
    limit = RiskLimit(F1_DROP, 0.01)
    assert limit.passes(best_first)
    assert not limit.passes(limit.shuffled(best_first, seed=0))


def test_the_advice_would_work():
    limit = RiskLimit(ACCURACY_DROP, 0.01)
    losses = limit.shuffled(np.r_[np.ones(1), np.zeros(199)], seed=0)
    advice = limit.advice(losses)
    samples = int(advice.split("about ")[1].split()[0].replace(",", ""))
    tolerance = float(advice.split("or a tolerance of ")[1].rstrip("."))
    assert "lost 0.50 points on 200 samples" in advice
    assert limit.passes(limit.shuffled(np.resize(losses, samples), seed=0))
    assert RiskLimit(ACCURACY_DROP, tolerance).passes(losses)


@pytest.mark.parametrize(
    ("loss", "chances"),
    [(CHANGED, [0.04, 0.96, 0]), (ACCURACY_DROP, [0.06, 0.92, 0.02]), (F1_DROP, [0.06, 0.92, 0.02])],
)
def test_the_bound_covers_the_truth_as_often_as_it_says(loss, chances):
    draws = np.random.default_rng(0).choice([1.0, 0, -1], (300, 500), p=chances)
    bounds = np.array([RiskLimit(loss, 0.5).least_tolerance(losses) for losses in draws])
    assert (bounds < 0.04).mean() <= 0.12
    assert bounds.mean() < 0.07


@pytest.mark.parametrize("options", [{"tolerance": 1}, {"tolerance": 0}, {"tolerance": 0.1, "confidence": 1}])
def test_an_impossible_limit_is_refused(options):
    with pytest.raises(hw.HaltwiseError, match=list(options)[-1]):
        RiskLimit(ACCURACY_DROP, **options)


@pytest.mark.parametrize(
    ("loss", "value"), [(CHANGED, 0.5), (ACCURACY_DROP, 0.5), (F1_DROP, -np.inf), (F1_DROP, np.nan)]
)
def test_losses_outside_the_test_s_range_are_refused(loss, value):
    with pytest.raises(hw.HaltwiseError, match="Expected losses"):
        RiskLimit(loss, 0.1).shuffled(np.full(5, value), seed=0)
