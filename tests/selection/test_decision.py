"""`select`, with fixed latency profiles, so that nothing here depends on a clock."""

import runpy
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.stats import binom

import haltwise as hw
from haltwise.inference.metrics import ACCURACY, ACCURACY_DROP, CHANGED
from haltwise.outputs.base import Groups
from haltwise.selection.bounds import RiskLimit
from haltwise.selection.calibration import Calibration, Design, Ledger, Tally, class_harm, short_hashes
from haltwise.selection.decision import bound_loss, estimated, select
from haltwise.selection.shortlist import Candidate
from haltwise.selection.speedup import Speedup
from haltwise.stopping.rules import Rule

SIMULATIONS = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/guarantee.py"))
LIMIT = RiskLimit(ACCURACY_DROP, 0.01)


def policies(count):
    return [Candidate(Rule((0, 1), hw.policies.Fixed()), cost) for cost in np.linspace(0.6, 0.2, count)]


def calibration(candidates, losses, design=None, loss=ACCURACY_DROP, **fields):
    tallies = {
        candidate.rule: Tally(torch.as_tensor(row).float(), torch.ones(len(candidate.rule.kept)))
        for candidate, row in zip(candidates, losses, strict=True)
    }
    design = design or Design(len(losses[0]))
    return Calibration(tallies=tallies, design=design, loss=loss, metric=ACCURACY, reference=1.0, **fields)


def decide(candidates, losses, latency=estimated, limit=LIMIT, may_keep=True, **fields):
    data = calibration(candidates, losses, loss=limit.loss, **fields)
    return select(candidates, data, latency, limit, Ledger(short_hashes([])), may_keep=may_keep)


def classes(index):
    return Groups("class", [f"c{k}" for k in range(int(index.max()) + 1)], index, are_classes=True)


@pytest.mark.parametrize(("loss", "luck"), [(CHANGED, 0), (ACCURACY_DROP, 0.01)])
def test_the_tolerance_is_broken_no_more_often_than_promised(loss, luck):
    chance = np.random.default_rng(0)
    # Nested candidates, of which the fifth is just over the tolerance.
    risks = np.array([0, 0.002, 0.005, 0.008, 0.01001, 0.02])
    candidates = policies(len(risks))
    rules = [None, *(candidate.rule for candidate in candidates)]
    taken = []
    plainly_broken = []
    for _ in range(400):
        draws = chance.random(2500)
        losses = (draws < (risks + luck)[:, None]).astype(float) - (draws > 1 - luck)
        taken.append(rules.index(decide(candidates, losses, limit=RiskLimit(loss, 0.01)).rule))
        plainly_broken.append(losses[4].mean() <= 0.01)
    assert np.mean(np.array(taken) > 4) <= 0.1
    assert np.mean(np.array(taken) > 1) > 0.5
    assert np.mean(plainly_broken) > 0.4


def test_the_promise_holds_for_inputs_that_repeat():
    shares = SIMULATIONS["means"](SIMULATIONS["repeats"], 40)
    assert shares["broken"] <= 0.1 < 0.3 < shares["broken_by_distinct_inputs_alone"]
    assert shares["certified"] > 0.5


def test_a_rare_class_does_not_vanish():
    shares = SIMULATIONS["means"](SIMULATIONS["rare_class"], 60)
    assert shares["recall_under_half"] < 0.05 < 0.3 < shares["recall_under_half_without_the_guard"]
    assert max(shares["broken"], shares["per_class_broken"]) <= 0.1
    assert min(shares["certified"], shares["per_class_certified"]) > 0.9


def test_missing_labels_keep_the_promise_and_those_asked_for_are_as_good_as_all():
    shares = SIMULATIONS["means"](SIMULATIONS["partial_labels"], 20)
    assert max(value for name, value in shares.items() if name.startswith("broken")) <= 0.1
    assert shares["changed_with_asked_labels"] == shares["changed_with_all_labels"] > shares["changed_with_no_labels"]


def test_the_promise_holds_for_every_kind_of_output():
    runs = 60
    shares = SIMULATIONS["means"](partial(SIMULATIONS["kinds_of_output"], population=4000), runs)
    # The tolerance lies just under a rule's risk, so the true share of broken promises is nearly all that is allowed.
    most = binom.ppf(0.999, runs, 0.1) / runs
    assert max(share for name, share in shares.items() if name.endswith("broken")) <= most
    assert min(share for name, share in shares.items() if name.endswith("certified")) > 0.5


def test_the_promise_holds_for_plans_with_int8_and_for_fits_that_go_on():
    runs = 8
    shares = SIMULATIONS["means"](partial(SIMULATIONS["plans_and_attempts"], population=20_000), runs)
    fits = ("first", "same_data", "more_data")
    assert [shares[f"{name}_stated_confidence"] for name in fits] == pytest.approx([0.9, 0.8, 0.9])
    assert max(shares[f"{name}_broken"] for name in fits) <= binom.ppf(0.999, runs, 0.1) / runs
    assert min(shares[f"{name}_share_of_tolerance"] for name in fits) > 0.2


def test_the_first_failure_ends_the_sequence():
    candidates = policies(3)
    decision = decide(candidates, [np.zeros(500), np.ones(500), np.zeros(500)])
    assert decision.rule is candidates[0].rule
    assert decision.certificate.advice == ""


@pytest.mark.parametrize(
    ("fixed", "policy", "verdict"),
    [
        ((2.0, 1.9, 2.1), (3.0, 2.8, 3.2), "exits"),
        ((2.0, 1.9, 2.1), (2.15, 2.12, 2.18), "truncate"),  # Sure, but not worth a policy.
        ((2.0, 1.9, 2.1), (2.6, 2.0, 3.4), "truncate"),  # Worth it, but not sure.
        ((1.05, 1.0, 1.1), (1.5, 1.4, 1.6), "exits"),
        ((1.05, 1.0, 1.1), (1.12, 0.9, 1.4), "keep"),
    ],
)
def test_a_verdict_needs_an_interval_that_clears_the_static_choice(fixed, policy, verdict):
    candidates = [Candidate(Rule((0,), hw.policies.Fixed()), 0.7), *policies(1)]
    profile = dict(zip(candidates, [Speedup(*fixed), Speedup(*policy)], strict=True))
    decision = decide(candidates, np.zeros((2, 500)), lambda finalists: [profile[each] for each in finalists])
    assert decision.verdict == verdict
    assert decision.certificate.certified == (verdict != "keep")


def test_where_the_reference_is_no_option_a_slow_rule_is_taken():
    candidates = [Candidate(Rule((1,), hw.policies.Fixed()), 1.0), Candidate(Rule((0, 1), hw.policies.Fixed()), 0.5)]
    slower = [Speedup(0.9, 0.8, 1.0), Speedup(0.7, 0.6, 0.8)]
    assert decide(candidates, np.zeros((2, 500)), lambda _: slower, may_keep=False).rule is candidates[0].rule


def test_the_interval_of_a_speed_up_covers_it_and_is_wide_for_two_batches():
    chance = np.random.default_rng(0)
    found = []
    for _ in range(300):
        length = chance.uniform(1, 3, 20)
        found.append(Speedup.measured(length * chance.uniform(0.2, 0.8, 20), length * chance.uniform(0.9, 1.1, 20)))
    assert 0.9 < np.mean([each.low < 2 < each.high for each in found]) < 0.99
    assert Speedup.measured([0.85, 0.93], [1.0, 1.0]).low < 1


def test_one_hard_input_that_comes_often_fails_a_rule():
    losses = np.r_[np.zeros(999), 1]
    rows = torch.cat([torch.arange(700), torch.full((300,), 999)])
    assert decide(policies(1), [losses]).verdict == "exits"
    decision = decide(policies(1), [losses], design=Design(1000, rows))
    assert decision.verdict == "keep"
    assert "lost 30.00 points on 1,000 rows, repeats kept" in decision.certificate.advice


def test_a_rule_that_harms_a_class_gives_way_to_one_that_does_not():
    index = (torch.arange(3000) < 15).long()
    candidates = policies(2)
    decision = decide(candidates, [np.zeros(3000), index], classes=classes(index))
    assert decision.rule is candidates[0].rule
    assert "c1 (15 of 15)" in decision.certificate.caveats[0]
    assert "c1 (15 of 15)" in decide(candidates[1:], [index], classes=classes(index)).certificate.advice


def test_a_budget_that_harms_a_class_is_doubted():
    index = (torch.arange(3000) < 15).long()
    [candidate] = policies(1)
    data = calibration([candidate], [index], classes=classes(index))
    decision = bound_loss(candidate, 0.6, data, estimated, LIMIT, Ledger(short_hashes([])))
    assert 0.005 < decision.certificate.tolerance < 0.01
    assert decision.doubts == decision.certificate.caveats
    assert "c1 (15 of 15)" in decision.doubts[0]


def test_a_class_that_is_too_small_to_guard_is_named():
    index = (torch.arange(500) < 3).long()
    [caveat] = decide(policies(1), [np.zeros(500)], classes=classes(index)).certificate.caveats
    assert caveat.endswith("calibration samples: c1.")


def test_per_class_says_which_classes_it_cannot_cover():
    groups = Groups("class", ["seen", "unseen", "seen"], torch.zeros(500, dtype=torch.long), are_classes=True)
    decision = decide(
        policies(1), [np.zeros(500)], limit=RiskLimit(ACCURACY_DROP, 0.01, per_class=True), classes=groups
    )
    assert decision.certificate.caveats == (
        "These classes are not covered, since no calibration sample is of them: unseen.",
    )


def test_per_class_tests_every_class():
    index = (torch.arange(3000) < 300).long()
    losses = torch.arange(3000) < 6
    limit = RiskLimit(ACCURACY_DROP, 0.01, per_class=True)
    assert decide(policies(1), [losses], classes=classes(index)).verdict == "exits"
    assert (
        "300 samples of the class c1"
        in decide(policies(1), [losses], limit=limit, classes=classes(index)).certificate.advice
    )


def test_a_class_that_bears_the_loss_is_named_and_chance_is_not():
    groups = classes(torch.arange(2000) % 50)
    by_chance = torch.rand(2000, generator=torch.Generator().manual_seed(0)) < 0.01
    assert class_harm(groups, by_chance.float(), 0.01) is None
    assert class_harm(groups, ((groups.index == 7) & (torch.arange(2000) < 500)).float(), 0.01) == "c7 (10 of 40)"


def sure_and_unsure(samples):
    """The first exit is right where it is sure, which is half the time, and else wrong."""
    sure = torch.arange(samples) % 2 == 0
    first = torch.stack([sure * 5.0 + 0.1, torch.zeros(samples)], 1)
    return hw.Trace(torch.stack([(~sure).float(), torch.zeros(samples)], 1), [first, first], torch.tensor([0.2, 1]))


def test_certify_returns_the_cheapest_policy_that_passes():
    given = [hw.policies.Confidence(threshold) for threshold in (1.0, 0.9, 0.5)]
    chosen, certificate = hw.certify(sure_and_unsure(400), given, tolerance=0.01)
    assert chosen is given[1]
    assert (certificate.certified, certificate.samples, certificate.risk) == (True, 400, 0)
    assert hw.certify(sure_and_unsure(400), given[:1], tolerance=0.01)[0] is given[0]


def test_certify_says_when_nothing_passes():
    chosen, certificate = hw.certify(sure_and_unsure(100), [hw.policies.Confidence(0.9)], tolerance=0.01)
    assert chosen is None
    assert not certificate.certified
    assert "calibration samples" in certificate.advice


def test_certify_counts_from_the_reference_and_up_to_the_bound():
    trace = sure_and_unsure(400)
    given = [hw.policies.Confidence(0.9)]
    better = trace.losses[:, -1] - 3 * (torch.arange(400) % 4 == 0)
    assert hw.certify(trace, given, 0.2, reference=better)[0] is None
    _, certificate = hw.certify(trace, given, 0.9, 0.99, reference=better, bound=2, seed=3)
    assert (certificate.certified, certificate.risk, certificate.uncapped_risk) == (True, 0.5, 0.75)
    assert (certificate.confidence, certificate.seed) == (0.99, 3)


def test_the_reference_in_a_faster_runtime_needs_no_test_and_the_next_failure_is_explained():
    exact = Candidate(Rule((1,), hw.policies.Fixed(), is_static=True), 0.8)
    candidates = [exact, *policies(1)]
    tallies = {each.rule: Tally(torch.zeros(20), torch.ones(len(each.rule.kept))) for each in candidates}
    calibration = Calibration(tallies=tallies, design=Design(20), loss=CHANGED, metric=ACCURACY, reference=1.0)
    decision = select(candidates, calibration, estimated, RiskLimit(CHANGED, 0.01), Ledger(short_hashes([])))
    assert (decision.rule, decision.verdict, decision.certificate.certified) == (exact.rule, "static", True)
    assert "It would take about" in decision.certificate.advice


@pytest.mark.parametrize(("in_int8", "in_float", "passes"), [(0, 0, True), (0, 30, False), (30, 0, False)])
def test_a_plan_with_int8_has_to_pass_in_float32_too(in_int8, in_float, passes):
    [candidate] = policies(1)
    served, unrounded = ((torch.arange(1000) < count).float() for count in (in_int8, in_float))
    tallies = {candidate.rule: Tally(served, torch.ones(2), 0, unrounded)}
    calibration = Calibration(tallies=tallies, design=Design(1000), loss=CHANGED, metric=ACCURACY, reference=1.0)
    decision = select([candidate], calibration, estimated, RiskLimit(CHANGED, 0.01), Ledger(short_hashes([])))
    assert decision.certificate.certified == passes
    assert ("in float32" in decision.certificate.advice) == bool(in_float)
