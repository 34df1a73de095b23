"""The rules, and their ranking under latency profiles that the tests set, so that nothing here depends on a clock."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import haltwise as hw
from haltwise.inference.metrics import CHANGED
from haltwise.outputs.classes import Classes
from haltwise.outputs.single_label import SingleLabel
from haltwise.runtimes.profile import LatencyProfile
from haltwise.selection.bounds import RiskLimit
from haltwise.selection.search import Search, _best_exits
from haltwise.stopping.policies import Confidence, CostAware, Entropy, Fixed, Patience, fit_temperature


def trace_of(*logits):
    answers = torch.stack([each.argmax(1) for each in logits], 1)
    return hw.Trace((answers != answers[:, -1:]).float(), logits, torch.linspace(0, 1, len(logits) + 1)[1:])


def noisy_trace(noises, samples=3000, seed=0):
    """Each exit sees the last one's logits through noise."""
    torch.manual_seed(seed)
    final = 4 * torch.randn(samples, 4)
    return trace_of(*(final + noise * torch.randn(samples, 4) for noise in noises), final)


def profile(stages, heads):
    columns = [np.array(values, dtype=float)[:, None] for values in (stages, heads, [0] * len(stages))]
    return LatencyProfile([1], *columns, {CostAware: np.zeros(1)})


def search(trace, costs, tolerance, samples=2000):
    output = SingleLabel(Classes(range(4), own=True))
    return Search(trace, costs, RiskLimit(CHANGED, tolerance), samples).shortlist([], trace, output)


def rank(trace, costs):
    return search(trace, costs, 0.02).sequence(RiskLimit(CHANGED, 0.02), 2000)


def test_the_rules_by_hand():
    logits = torch.tensor([[0.9, 0.1], [0.6, 0.4], [0.3, 0.7]]).log()
    trace = trace_of(logits, logits.flip(0), logits, logits)
    assert trace.replay(Fixed(1)).tolist() == [1, 1, 1]
    assert trace.replay(Confidence(0.8)).tolist() == [0, 3, 1]
    assert trace.replay(Confidence([0.95, 0.65, 0.5])).tolist() == [1, 2, 1]
    assert trace.replay(Confidence(0.8, temperature=0.5)).tolist() == [0, 3, 0]
    assert trace.replay(Entropy(0.9)).tolist() == [0, 3, 0]  # 0.47, 0.97 and 0.88 bits
    assert trace.replay(Patience(2)).tolist() == [3, 1, 3]


def test_the_temperature_undoes_overconfidence():
    torch.manual_seed(0)
    logits = torch.randn(20000, 5)
    assert fit_temperature(3 * logits, logits.softmax(1).multinomial(1)[:, 0]) == pytest.approx(3, rel=0.05)


def test_the_learned_policy_predicts_changes_on_fresh_data():
    policy, fresh = CostAware.fit(noisy_trace([2, 1])), noisy_trace([2, 1], seed=1)
    chances = policy.break_even(fresh) * torch.tensor(policy.remaining)
    torch.testing.assert_close(chances.mean(0), fresh.losses[:, :2].mean(0), atol=0.02, rtol=0)
    careful, hasty = (fresh.replay(policy.at_price(price)) for price in (0.03, 0.5))
    assert (hasty <= careful).all()
    assert fresh.loss_at(careful).mean() < 0.02 < fresh.loss_at(hasty).mean()


def test_a_batch_pays_for_a_stage_that_any_row_reaches():
    stages, nothing = np.array([[1.0, 1.0], [10.0, 10.0]]), np.zeros((2, 2))
    flat = LatencyProfile([1, 4], stages, nothing, nothing, {CostAware: np.zeros(2)})
    assert flat.seconds([0, 1], CostAware, np.array([1, 0.5])) == pytest.approx(1 + 10 * (1 - 0.5**4))
    per_row = LatencyProfile([1, 4], stages * [1, 4], nothing, nothing, {CostAware: np.zeros(2)})
    assert per_row.seconds([0, 1], CostAware, np.array([1, 0.5])) == pytest.approx(4 + 20)


def test_candidates_run_from_safest_to_fastest():
    trace = noisy_trace([2, 1, 0.5])
    candidates = rank(trace, profile([1, 1, 1, 7], [0.01] * 4))
    margins = [candidate.margin(RiskLimit(CHANGED, 0.02), 2000) for candidate in candidates]
    seconds = [candidate.effective_cost for candidate in candidates]
    assert len(candidates) > 5
    assert margins == sorted(margins, reverse=True)
    assert seconds == sorted(seconds, reverse=True)
    for candidate in candidates:  # The quick sweep must describe the policy that it hands over.
        exits, _ = candidate.rule.replay(trace)
        stages = torch.tensor([1, 2, 3, 10.0])[list(candidate.rule.kept)]
        assert float((stages[exits] + 0.01 * (exits + 1)).mean()) == pytest.approx(10 * candidate.cost, rel=0.01)


def test_a_shortlist_for_a_hopeless_tolerance_still_serves_a_wider_one():
    shortlist = search(noisy_trace([3, 2]), profile([1, 1, 8], [0] * 3), 0.002, 300)
    wider = RiskLimit(CHANGED, 0.03)
    sequence = shortlist.sequence(wider, 300)
    assert len(sequence[0].rule.kept) > 1
    assert sequence[0].margin(wider, 300) > 2


def test_every_family_s_scores_say_where_its_policy_stops():
    trace = noisy_trace([2, 1, 0.5], samples=500)
    for family in SingleLabel(Classes(range(4), own=True)).families(trace):
        threshold = float(family.scores.max(1).values.quantile(0.5)) - 1e-4
        expected = (family.scores.cummax(1).values < threshold).sum(1)
        assert torch.equal(trace.replay(family.policy(threshold)), expected)


def test_a_wider_tolerance_is_expected_to_be_faster():
    shortlist = search(noisy_trace([2, 1]), profile([1, 1, 8], [0] * 3), 0.02)
    speedups = [shortlist.expected_speedup(RiskLimit(CHANGED, tolerance), 2000) for tolerance in (0.001, 0.02, 0.1)]
    assert 1 == speedups[0] < speedups[1] < speedups[2] < 10


def test_an_exit_that_costs_more_than_it_saves_is_dropped():
    trace = noisy_trace([2, 1, 0.5])
    assert any(1 in c.rule.kept for c in rank(trace, profile([1, 1, 4, 4], [0, 0, 0, 0])))
    assert not any(1 in c.rule.kept for c in rank(trace, profile([1, 1, 4, 4], [0, 6, 0, 0])))


def test_the_choice_of_exits_does_not_depend_on_how_slow_the_reference_is_in_torch():
    trace = noisy_trace([3, 2, 1, 0.5])
    limit = RiskLimit(CHANGED, 0.02)

    def fastest(whole):
        search = Search(trace, profile([1, 2, 4, 8, 16], [0.2] * 5), limit, 2000, whole=whole)
        shortlist = search.shortlist([], trace, SingleLabel(Classes(range(4), own=True)))
        return shortlist.expected_speedup(limit, 2000) / whole

    assert fastest(3100) == pytest.approx(fastest(31))


def test_an_exit_gives_way_to_one_that_goes_better_with_the_others():
    costs = {(0, 3): 0.5, (0, 1, 3): 0.4, (1, 2, 3): 0.3}

    def frontier(kept):
        return np.array([costs.get(kept, 0.9)]), np.zeros(1)

    assert _best_exits(frontier, 3, 0.01, bool) == (1, 2, 3)


def test_an_exit_that_others_have_made_needless_is_dropped():
    costs = {(0, 3): 0.5, (0, 1, 3): 0.4, (0, 1, 2, 3): 0.3, (1, 2, 3): 0.3}

    def frontier(kept):
        return np.array([costs.get(kept, 0.9)]), np.zeros(1)

    assert _best_exits(frontier, 3, 0.01, bool) == (1, 2, 3)


def test_a_loss_that_is_not_a_number_counts_as_the_greatest():
    def risks(loss):
        trace = noisy_trace([1, 0.1])
        trace.losses[0, 0] = loss
        return [each.risk for each in search(trace, profile([1, 5, 50], [0] * 3), 0.02).candidates]

    assert risks(torch.nan) == risks(1)


def test_a_model_s_exits_cost_nothing_of_the_models_that_a_rule_leaves_out():
    costs = replace(profile([1, 10, 20, 100, 200], [0] * 5), starts=[0, 1, 3])
    assert [costs.fixed(exit) for exit in range(5)] == [1, 10, 30, 100, 300]
    assert costs.seconds([1, 4], CostAware, np.array([1, 0.5])) == 10 + 300 / 2
    joined = LatencyProfile.joined([profile([1], [0]), profile([100, 200], [0, 0])])
    assert [joined.fixed(exit) for exit in range(3)] == [1, 100, 300]


def test_a_student_that_is_good_enough_alone_ends_the_rule_and_is_no_truncation():
    costs = replace(profile([1, 5, 50, 50], [0] * 4), starts=[0, 2])
    shortlist = search(noisy_trace([1, 0.01, 3]), costs, 0.02)
    fastest = shortlist.sequence(RiskLimit(CHANGED, 0.02), 2000)
    assert (0, 1) in {candidate.rule.kept for candidate in fastest}
    assert shortlist.truncation == 3


@pytest.mark.parametrize("seed", range(4))
def test_a_list_that_has_left_the_reference_out_does_not_return_to_it(seed):
    costs = replace(profile([1, 20, 24], [0] * 3), starts=[0, 1, 2])
    for family in search(noisy_trace([1.5, 0.06], samples=800, seed=seed), costs, 0.02).families:
        ends = [each.rule.kept[-1] for each in sorted(family, key=lambda each: each.risk)]
        assert ends == sorted(ends, reverse=True)


def test_the_list_runs_on_to_rules_that_tuning_data_may_overstate():
    sequence = search(noisy_trace([1.5]), profile([1, 9], [0, 0]), 0.01).sequence(RiskLimit(CHANGED, 0.01), 2000)
    assert 0.04 < max(candidate.risk for candidate in sequence) <= 0.05


def test_a_row_that_goes_on_is_expected_to_pay_for_the_next_exit_and_a_part_of_the_rest():
    assert CostAware(0.1, [10.0, 9.0, 5.0]).expecting_exits().remaining == pytest.approx([2.65, 5.5, 5])


def test_a_fixed_exit_that_is_as_good_wins():
    trace = noisy_trace([0, 0])
    assert [candidate.rule.kept for candidate in rank(trace, profile([1, 1, 1], [0, 0, 0]))] == [(0,)]
    assert search(trace, profile([1, 1, 1], [0, 0, 0]), 0.01).truncation == 0
    assert search(noisy_trace([3, 3]), profile([1, 1, 1], [0, 0, 0]), 0.01).truncation == 2


def test_nothing_is_proposed_when_no_exit_saves_time():
    assert rank(noisy_trace([0.1]), profile([20, 1], [0, 0])) == []


def test_autocast_does_not_reach_the_policy():
    trace = noisy_trace([2, 1])
    policy = CostAware.fit(trace, price=0.3)
    with torch.autocast("cpu", torch.bfloat16):
        exits = trace.replay(policy)
    assert torch.equal(exits, trace.replay(policy))


def on_a_gpu(batch):
    """A student and a reference, with a fixed part of 0.3 and 0.5 ms, and 0.001 and 0.008 ms for each row."""
    rows = np.array(LatencyProfile.sizes(batch))
    models = [
        LatencyProfile.from_totals(rows, np.array([totals]), 0 * rows)
        for totals in (0.3 + rows / 1e3, 0.5 + rows / 125)
    ]
    return replace(LatencyProfile.joined(models), policies={CostAware: 0.0 * rows})


@pytest.mark.parametrize(("batch", "pays"), [(1, True), (32, False), (2048, True)])
def test_the_static_plan_is_the_fastest_where_nearly_every_batch_pays_the_fixed_part(batch, pays):
    trace = noisy_trace([0.7])
    limit = RiskLimit(CHANGED, 0.02)
    profile = on_a_gpu(batch)
    searching = Search(trace, profile, limit, 2000, static=[1], whole=5 * profile.fixed(1), ends_exactly=False)
    plans = searching.shortlist([], trace, SingleLabel(Classes(range(4), own=True))).sequence(limit, 2000)
    likely = [each for each in plans if each.margin(limit, 2000) > 0]
    assert likely[-1].rule.is_static != pays
    assert not any(each.is_exact for each in plans)


@pytest.mark.parametrize("is_graded", [False, True])
def test_a_few_rows_vouch_for_the_rounded_reference_only_where_close_calls_lose_little(is_graded):
    losses = torch.tensor([1e-4, 1e-4, 0]).expand(50, 3)
    trace = hw.Trace(losses, [torch.zeros(50, 4)] * 3, torch.tensor([0.1, 0.3, 1]))
    limit = RiskLimit(CHANGED, 0.02)
    searching = Search(trace, profile([1, 2, 7], [0, 0, 0]), limit, 1000, static=[1], is_graded=is_graded)
    early, rounded, _ = searching.shortlist([], trace).fixed
    assert early.margin(limit, 1000) < 0
    assert (rounded.margin(limit, 1000) > 3) == is_graded


def test_a_plan_pays_one_launch_for_each_exit_that_it_keeps():
    totals = np.array([[3.0], [2.9], [7.0]])
    times = replace(LatencyProfile.from_totals([1], totals, np.array([2.0])), policies={CostAware: np.zeros(1)})
    assert [times.fixed(exit) for exit in range(3)] == [3, 3, 7]
    assert times.seconds([0, 2], CostAware, np.array([1, 0.5])) == pytest.approx(3 + 0.5 * (4 + 2))
    assert times.seconds([0, 1, 2], CostAware, np.ones(3)) == pytest.approx(7 + 2 * 2)


@pytest.mark.parametrize(("upset", "kept"), [(0.0, (0, 1, 2)), (0.5, (0, 2))])
def test_an_exit_that_saves_little_is_dropped_if_it_changes_many_decisions(upset, kept):
    trace = noisy_trace([2, 0.1])
    upsets = torch.rand(len(trace), 3) < torch.tensor([0, upset, 0])
    limit = RiskLimit(CHANGED, 0.02)
    searching = Search(trace, profile([2, 7, 1], [0, 0, 0]), limit, 2000, upsets=upsets)
    shortlist = searching.shortlist([], trace, SingleLabel(Classes(range(4), own=True)))
    assert {each.rule.kept for each in shortlist.sequence(limit, 2000) if not each.is_fixed} == {kept}
