import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.distributions import Categorical, kl_divergence

from haltwise import HaltwiseError
from haltwise.stopping.stoptime import cost_prior, geometric_prior, joint_loss, log_oracle, log_stop_time, oracle_loss

quick = settings(max_examples=30, derandomize=True, deadline=None, database=None)
betas = st.floats(0.05, 5)


def row(size, low=-5, high=5):
    return st.lists(st.floats(low, high), min_size=size, max_size=size).map(lambda v: torch.tensor([v]).double())


def test_stop_time_by_hand():
    q = log_stop_time(torch.tensor([[0.9, 0.1, 0.5]]).logit()).exp()
    torch.testing.assert_close(q, torch.tensor([[0.9, 0.01, 0.045, 0.045]]))


@quick
@given(st.integers(0, 30).flatmap(lambda size: row(size, -1e4, 1e4)))
def test_stop_time_is_a_distribution_for_any_logits(logits):
    log_q = log_stop_time(logits)
    assert log_q.isfinite().all()
    assert log_q.exp().sum().item() == pytest.approx(1)


@quick
@given(row(3), betas, st.none() | row(3, -2, 2))
def test_oracle_beats_every_distribution_on_a_grid(losses, beta, prior):
    prior = None if prior is None else prior[0].log_softmax(0)
    ticks = torch.linspace(0, 1, 201).double()
    pairs = torch.cartesian_prod(ticks, ticks)
    grid = torch.cat([pairs, (1 - pairs.sum(1, keepdim=True)).clamp(min=0)], 1)[pairs.sum(1) <= 1]
    values = (grid * (losses - beta * (0 if prior is None else prior)) + beta * torch.xlogy(grid, grid)).sum(1)
    log_q = log_oracle(losses, beta, prior)
    least = joint_loss(losses, log_q, beta, prior).item()
    assert least <= values.min() + 1e-9
    torch.testing.assert_close(grid[values.argmin()], log_q.exp()[0], atol=0.01, rtol=0)
    assert oracle_loss(losses, beta, prior).item() == pytest.approx(least)


@quick
@given(row(5), row(4), betas)
def test_objective_is_the_negative_beta_vae_bound_minus_beta_log_t(losses, logits, beta):
    log_q = log_stop_time(logits)
    uniform = torch.full((5,), -math.log(5), dtype=torch.float64)
    bound = (log_q.exp() * -losses).sum() - beta * kl_divergence(Categorical(logits=log_q), Categorical(logits=uniform))
    assert joint_loss(losses, log_q, beta).item() == pytest.approx(-bound.item() - beta * math.log(5))
    assert joint_loss(losses, log_q, beta, uniform).item() == pytest.approx(-bound.item())


@quick
@given(row(3), betas, st.floats(0, 10))
def test_cost_prior_adds_the_price_of_compute(losses, beta, price):
    costs = torch.tensor([0.2, 0.5, 1.0], dtype=torch.float64)
    charged = log_oracle(losses, beta, cost_prior(costs, price, beta))
    torch.testing.assert_close(charged, log_oracle(losses + price * costs, beta))


def test_geometric_prior_by_hand():
    assert geometric_prior(3, 0.25).exp().tolist() == pytest.approx([0.25, 0.1875, 0.5625])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: log_oracle(torch.ones(3), 1.0), r"\(samples, exits\)"),
        (lambda: log_oracle(torch.ones(2, 3), 0.0), "positive beta"),
        (lambda: log_oracle(torch.ones(2, 3), 1.0, torch.zeros(2)), "3 log-probabilities"),
        (lambda: joint_loss(torch.ones(2, 3), torch.ones(2, 2), 1.0), "log q"),
        (lambda: geometric_prior(3, 1.0), "between 0 and 1"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(HaltwiseError, match=message):
        call()
