import pytest
import torch
from torch import nn
from training.toys import Chain, points

import haltwise as hw
from haltwise.stopping.learned import LearnedPolicy


def constant_trace(chances, rows=1):
    """A trace whose features are the logits of `chances`, for a scorer that is the identity."""
    features = [torch.full((rows,), chance).logit() for chance in [*chances, 0.5]]
    return hw.Trace(torch.zeros(rows, len(features)), features, torch.ones(len(features)))


@pytest.mark.parametrize(
    ("rule", "threshold", "expected"),
    [
        ("threshold", 0.5, 2),
        ("threshold", 0.2, 0),
        ("threshold", 0.9, 3),
        ("cumulative", 0.5, 1),
        ("cumulative", 0.8, 2),
    ],
)
def test_rules_by_hand(rule, threshold, expected):
    trace = constant_trace([0.3, 0.4, 0.6])  # Cumulatively 0.3, 0.58, 0.832.
    assert trace.replay(LearnedPolicy(nn.Identity(), rule, threshold)).item() == expected


def test_draws_follow_the_stop_time_distribution_and_the_seed():
    trace = constant_trace([0.3, 0.4, 0.6], rows=20000)
    policy = LearnedPolicy(nn.Identity())
    exits = trace.replay(policy.using("draw", seed=1))
    assert (exits.bincount() / len(exits)).tolist() == pytest.approx([0.3, 0.28, 0.252, 0.168], abs=0.012)
    assert torch.equal(exits, trace.replay(policy.using("draw", seed=1)))
    assert not torch.equal(exits, trace.replay(policy.using("draw", seed=2)))


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("rule", ["threshold", "cumulative", "draw"])
@pytest.mark.parametrize("batch_size", [1, 7, 64])
def test_replay_equals_run_at_any_batch_size(shared, rule, batch_size):
    model = Chain(exits=4).eval()
    (x, y) = points()
    trace = hw.Trace.record(model, [(x, y)], hw.losses.cross_entropy)
    policy = LearnedPolicy.for_trace(trace, shared=shared)
    threshold = policy.logit(0, trace.features[0]).mean().sigmoid().item()
    replayed = trace.replay(policy.using(rule, threshold))
    running = policy.using(rule, threshold)
    assert len(replayed.unique()) > 1
    assert torch.equal(replayed, torch.cat([hw.run(model, running, rows).exit for rows in x.split(batch_size)]))


def test_the_chance_of_an_exit_does_not_depend_on_later_ones():
    features = [torch.randn(5, 3, requires_grad=True) for _ in range(4)]
    LearnedPolicy(nn.Linear(3 + 2, 1), position=True).log_stop_time(features)[:, 1].sum().backward()
    assert [seen.grad is not None and bool(seen.grad.any()) for seen in features] == [True, True, False, False]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: LearnedPolicy(nn.Identity(), "argmax"), "rule among"),
        (lambda: LearnedPolicy(nn.Identity(), threshold=1), "between 0 and 1"),
        (lambda: LearnedPolicy(nn.Identity()).logit(0, torch.ones(2, 3)), "one logit"),
        (lambda: constant_trace([0.1, 0.1]).replay(LearnedPolicy([nn.Identity()])), "1 early exits"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(hw.HaltwiseError, match=message):
        call()
