"""The solvers against known answers."""

import math
from statistics import NormalDist

import pytest
import torch
from matrices import MATRICES
from scipy import integrate

import haltwise as hw
from haltwise.papers.experiments.sparse import Ista, on_support
from haltwise.papers.sparse.lista import DenseLista, Lista
from haltwise.papers.sparse.problems import Sensing, decibels, measure, nmse, paper_matrix, paper_signals
from haltwise.papers.sparse.training import record
from haltwise.papers.sparse.vamp import Prior, Vamp, learn_prior


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def last(model, b):
    return hw.run(model, hw.policies.Fixed(), b).output


def test_the_paper_s_problem_and_its_published_fista_figure():
    matrix = paper_matrix()
    x = paper_signals(240)
    b = measure(matrix, x, [20, 30, 40])
    assert torch.linalg.cond(matrix).item() == pytest.approx(5, abs=0.15)
    torch.testing.assert_close(matrix.norm(dim=0), torch.ones(500))
    assert [nmse(b[k::3], x[k::3] @ matrix.T) for k in range(3)] == pytest.approx([-20, -30, -40], abs=0.1)
    assert nmse(last(Ista(matrix, 20, 0.21, 4, momentum=True), b), x) == pytest.approx(-11.12, abs=0.4)
    assert nmse(last(Ista(matrix, 20, 0.2, 2.7), b), x) == pytest.approx(-9.17, abs=0.4)
    assert nmse(last(DenseLista(matrix, 20), b), x) == pytest.approx(-8.8, abs=0.4)


def test_nmse_is_a_ratio_of_means():
    x = torch.tensor([[1.0, 0], [0, 3]])
    estimates = torch.tensor([[0.9, 0], [0, 0]])
    assert nmse(estimates, x) == pytest.approx(10 * math.log10(9.01 / 10), abs=1e-4)
    assert decibels(estimates, x).tolist() == pytest.approx([-20, 0], abs=1e-4)


def test_the_support_gives_the_signal_when_there_is_no_noise():
    matrix = paper_matrix(20, 40)
    x = paper_signals(10, 40)
    torch.testing.assert_close(on_support(matrix, x @ matrix.T, x), x)


def test_lista_is_the_published_network_with_particular_weights():
    matrix = paper_matrix(20, 40)
    lista = Lista(Sensing.of(matrix), 4, rescale=False)
    dense = DenseLista(matrix, 4)
    for weight in lista.parameters():
        weight += 0.3 * torch.randn_like(weight)
    back = lista.balance[:, None] * lista.sensing.right.T
    for t in range(4):
        gain, feedback, keep, dense.thresholds[t] = lista.weights(t)
        dense.w1[t].copy_(back * gain @ lista.sensing.left.T)
        dense.w2[t].copy_(keep * torch.eye(40) - back * feedback @ lista.sensing.right)
    b = measure(matrix, paper_signals(30, 40), [30])
    torch.testing.assert_close(lista(b), dense(b), atol=1e-4, rtol=1e-4)


def test_the_prior_s_posterior_matches_integration():
    weights = [0.6, 0.2, 0.1, 0.1]
    means = [0.1, 1.0, -0.5, 0.6]
    variances = [0.01, 0.7, 0.2, 0.05]
    prior = Prior(torch.tensor(weights).log(), torch.tensor(means), torch.tensor(variances).log())

    def moment(power):
        def density(x):
            parts = (w * NormalDist(m, v**0.5).pdf(x) for w, m, v in zip(weights, means, variances, strict=True))
            return x**power * sum(parts) * NormalDist(x, 0.3**0.5).pdf(0.8)

        return integrate.quad(density, -6, 6, points=[0])[0]

    mean, variance = prior(torch.tensor([[0.8]]), torch.tensor([[0.3]]))
    assert mean.item() == pytest.approx(moment(1) / moment(0), rel=1e-4)
    assert variance.item() == pytest.approx(moment(2) / moment(0) - mean.item() ** 2, rel=1e-4)


def test_the_learned_prior_is_the_true_one():
    normal_quantiles = torch.special.ndtri(torch.arange(0.5, 200) / 200)
    prior = learn_prior(torch.cat([torch.zeros(1800), normal_quantiles]))
    assert prior.log_weights.exp().tolist() == pytest.approx([0.9, 0.1], abs=0.01)
    assert prior.log_variances.exp().tolist() == pytest.approx([0, 1], abs=0.06)


def test_repeated_entries_count_as_often_as_they_occur():
    entries = paper_signals(10, 200).round(decimals=1)
    all_distinct = entries.double() + 1e-12 * torch.rand(entries.shape, dtype=torch.float64)
    torch.testing.assert_close(learn_prior(entries).state_dict(), learn_prior(all_distinct).state_dict())


SIGNALS = {
    "tiny": lambda x: 1e-15 * x,
    "huge": lambda x: 1e15 * x,
    "positive": lambda x: x.abs() + (x != 0),
    "signs": torch.sign,
    "sparser": lambda x: x * (torch.rand_like(x) < 0.4),
    "nearly-sparse": lambda x: x + 0.003 * torch.randn_like(x),
}


@pytest.mark.parametrize(
    ("matrix", "change"),
    [*((name, "tiny") for name in MATRICES), *(("gaussian", name) for name in SIGNALS if name != "tiny")],
)
def test_untrained_vamp_recovers_other_problems(matrix, change):
    matrix = MATRICES[matrix]()
    x = SIGNALS[change](paper_signals(60, 200, 0.08))
    x = x[x.any(1)]
    b = measure(matrix, x, [40])
    vamp = Vamp.for_examples(Sensing.of(matrix), b[:10], x[:10], 20)
    assert decibels(last(vamp, b[10:]), x[10:]).median() < -28


def test_vamp_finds_each_sample_s_noise():
    matrix = paper_matrix()
    x = paper_signals(90)
    b = measure(matrix, x, [20, 30, 40])
    vamp = Vamp.for_examples(Sensing.of(matrix), b[:6], x[:6], 20)
    state = vamp.start(b)
    for t in range(20):
        state = vamp.step(t, state)
    ratio = (state.rows.noise * state.rows.scale**2)[:, 0] / (b - x @ matrix.T).square().mean(1)
    assert [ratio[k::3].median().item() for k in range(3)] == pytest.approx([1, 1, 1], abs=0.2)


@pytest.mark.parametrize("kind", ["vamp", "lista"])
def test_a_batch_equals_its_rows_and_its_replay(kind):
    matrix = paper_matrix(30, 60)
    x = paper_signals(40, 60)
    b = measure(matrix, x, [20, 40])
    sensing = Sensing.of(matrix)
    model = Vamp.for_examples(sensing, b[:10], x[:10], 5) if kind == "vamp" else Lista(sensing, 5)
    trace = record(model, (b, x))
    policy = hw.policies.backward_induction(trace, price=5)
    result = hw.run(model, policy, b)
    assert len(result.exit.unique()) > 1
    assert torch.equal(trace.replay(policy), result.exit)
    alone = torch.cat([hw.run(model, policy, row[None]).output for row in b])
    torch.testing.assert_close(alone, result.output, atol=2e-3, rtol=1e-3)
    torch.testing.assert_close(last(model, 1024 * b), 1024 * last(model, b))
