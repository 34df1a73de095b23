import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from haltwise import HaltwiseError
from haltwise import objectives as o

quick = settings(max_examples=20, derandomize=True, deadline=None, database=None)
seeds = st.integers(0, 10**6)
betas = st.floats(0.1, 5)

LOSSES = torch.tensor([[1.0, 2.0, 3.0], [3.0, 6.0, 5.0]])


def gradient(objective, losses):
    losses = losses.clone().requires_grad_()
    return torch.autograd.grad(objective(losses), losses)[0]


@pytest.mark.parametrize(
    ("objective", "expected"),
    [
        (o.FinalOnly(), 4),
        (o.MeanOverExits(), 10 / 3),
        (o.DeepSupervision(), 10),
        (o.DeepSupervision(alpha=[0.5, 0.25]), 6),
        (o.DeepSupervision(gamma=2.5), 4 + 0.25 + 1.75),
        (o.DeepSupervision(gamma=100), 4),
        (o.DeepSupervision(schedule=o.linear_decay), 4 + 0.05 * 6),
        (o.DeepSupervision(gamma=2.5, margin=0.5, classifiers=[torch.ones(2)] * 3), 5 + 0.75 + 2.5),
        (o.RampedWeights([0.01, 0.6, 1.0]), 4 + 0.01 * 2 + 0.31 * 4),
    ],
)
def test_values_by_hand_half_way_through_training(objective, expected):
    assert objective(LOSSES, 0.5).item() == pytest.approx(expected)


def test_a_gated_companion_gives_no_gradient():
    assert gradient(o.DeepSupervision(gamma=3.0), LOSSES).tolist() == [[0, 0, 0.5], [0, 0.5, 0.5]]
    classifiers = [torch.ones(1, requires_grad=True) for _ in range(3)]
    o.DeepSupervision(gamma=4.5, margin=1.0, classifiers=classifiers)(LOSSES).backward()
    assert [weight.grad.item() for weight in classifiers] == [0, 1, 2]


@quick
@given(seeds, betas)
def test_sampled_stage_one_has_the_exact_gradient_in_expectation(seed, beta):
    torch.manual_seed(seed)
    losses = torch.randn(1, 4)
    prior = torch.randn(4).log_softmax(0)
    exact = gradient(o.Oracle(beta, prior), losses)
    torch.testing.assert_close(exact, (prior - losses / beta).softmax(1))
    sampled = gradient(o.SampledOracle(beta, prior), losses.repeat(20000, 1))
    assert (sampled.count_nonzero(1) == 1).all()
    torch.testing.assert_close(sampled.sum(0), exact[0], atol=0.018, rtol=0)  # Five standard errors.


def test_the_oracle_without_entropy_pushes_a_bad_exit_to_get_worse():
    q = (-LOSSES[:1]).softmax(1)
    got = gradient(o.Oracle(entropy=False), LOSSES[:1])
    torch.testing.assert_close(got, q * (1 - LOSSES[:1] + (q * LOSSES[:1]).sum()))
    assert got[0, 2] < 0


@quick
@given(seeds, betas)
def test_reverse_kl_is_maximum_entropy_rl_up_to_a_constant(seed, beta):
    torch.manual_seed(seed)
    losses = torch.randn(6, 4).double()
    logits = torch.randn(6, 3).double()
    value = -losses[:, -1] / beta
    for t in (2, 1, 0):  # The soft Bellman equation, with a reward on stopping and each decision's entropy.
        action = torch.distributions.Bernoulli(logits=logits[:, t])
        value = action.probs * -losses[:, t] / beta + (1 - action.probs) * value + action.entropy()
    constant = (-losses / beta).logsumexp(1).mean()
    torch.testing.assert_close(o.ReverseKL(beta)(losses, o.log_stop_time(logits)), constant - value.mean())


def test_imitation_by_hand():
    losses = torch.tensor([[math.log(3), 0.0]])
    log_q = torch.tensor([[0.2, 0.8]]).log()
    assert o.ForwardKL()(losses, log_q).item() == pytest.approx(-0.25 * math.log(0.2) - 0.75 * math.log(0.8))
    assert o.BestExit()(losses, log_q).item() == pytest.approx(-math.log(0.8))
    hurried = o.BestExit(prior=o.cost_prior([0.5, 1.0], price=10, beta=1))
    assert hurried(losses, log_q).item() == pytest.approx(-math.log(0.2))


@pytest.mark.parametrize("kind", [o.ForwardKL, o.BestExit, o.ReverseKL, o.Joint])
def test_only_the_joint_objective_reaches_the_model(kind):
    losses = LOSSES.clone().requires_grad_()
    logits = torch.zeros(2, 2, requires_grad=True)
    kind()(losses, o.log_stop_time(logits)).backward()
    assert logits.grad.any()
    assert (losses.grad is not None) == (kind is o.Joint)


@pytest.mark.parametrize("kind", [o.Oracle, o.SampledOracle, o.ForwardKL, o.BestExit, o.ReverseKL, o.Joint])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("beta", [1e-6, 1.0])
def test_nothing_overflows(kind, dtype, beta):
    losses = torch.tensor([[1e6, 0, 1e6], [1e6, 1e6, 1e6], [1e-3, 2e-3, 1e6]], dtype=dtype, requires_grad=True)
    logits = torch.tensor([[200, -200], [0, 0], [-200, -200]], dtype=dtype, requires_grad=True)
    for prior in (None, o.cost_prior([0.1, 0.5, 1.0], 1.0, beta)):
        second = 0.0 if kind in (o.Oracle, o.SampledOracle) else o.log_stop_time(logits)
        value = kind(beta, prior)(losses, second)
        gradients = torch.autograd.grad(value, [losses, logits], materialize_grads=True)
        assert all(tensor.isfinite().all() for tensor in (value, *gradients))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: o.FinalOnly()([torch.ones(2)]), "got a list"),
        (lambda: o.DeepSupervision([1, 1, 1])(LOSSES), "2 values of alpha"),
        (lambda: o.DeepSupervision(margin=0.1)(LOSSES), "3 classifiers"),
        (lambda: o.RampedWeights([0.5, 1])(LOSSES), "3 costs"),
        (lambda: o.Oracle(beta=-1), "positive beta"),
        (lambda: o.Joint(prior=torch.tensor([0.5, 0.5])), "log-probabilities"),
        (lambda: o.ForwardKL()(LOSSES, 0.5), "log q"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(HaltwiseError, match=message):
        call()
