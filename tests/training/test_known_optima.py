"""Small cases that explain what the published objectives do on the papers' tasks."""

import pytest
import torch
from torch import nn

import haltwise as hw
from haltwise.training.objectives import BestExit, Joint, ReverseKL, cost_prior

RECIPE = hw.Recipe(steps=150, lr=0.2, device="cpu")


def learned(objective, *kinds):
    """The chances (kinds, exits) of a policy that is shown each sample's kind, whose losses are given."""
    seen = torch.eye(len(kinds)).repeat(32, 1)
    trace = hw.Trace(torch.tensor(kinds).repeat(32, 1), [seen] * 3, torch.tensor([1, 2, 3]) / 3)
    torch.manual_seed(0)
    policy = hw.policies.LearnedPolicy([nn.Linear(len(kinds), 1) for _ in range(2)])
    hw.methods.imitate(policy, objective, trace, RECIPE)
    return policy.log_stop_time(trace.features).exp()[: len(kinds)].detach()


def test_stage_three_spreads_the_stops_when_its_temperature_exceeds_the_gaps():
    errors = torch.tensor([0.4, 0.2, 0.3])  # Of the size of LISTA's.
    [warm] = learned(Joint(0.28), errors.tolist())
    [cold] = learned(Joint(0.001), errors.tolist())
    torch.testing.assert_close(warm, (-errors / 0.28).softmax(0), atol=0.01, rtol=0)
    assert float(warm @ errors) > 0.27
    assert float(cold @ errors) == pytest.approx(0.2, abs=0.002)


def test_a_policy_stops_early_only_if_steps_have_a_price():
    easy = [0.102, 0.101, 0.1]
    hard = [0.9, 0.5, 0.1]
    assert learned(BestExit(0.01), easy, hard).argmax(1).tolist() == [2, 2]
    priced = ReverseKL(0.01, cost_prior([1 / 3, 2 / 3, 1], 0.1, 0.01))
    assert learned(priced, easy, hard).argmax(1).tolist() == [0, 2]
