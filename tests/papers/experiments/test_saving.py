import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import linprog
from torch import nn

import haltwise as hw
from haltwise.papers.experiments import saving
from haltwise.papers.experiments.fewshot_stop import Adapting
from haltwise.papers.experiments.saving import Account
from haltwise.papers.fewshot.episodes import Episodes
from haltwise.papers.fewshot.maml import Maml
from haltwise.stopping.rules import Rule

# Half of the units are done after one step, and the others after four.
FIXED = Account(torch.tensor([[0.0, 0, 0, 0], [3, 2, 1, 0]]).repeat(50, 1), torch.arange(1.0, 5).repeat(100, 1))


def stopped_at(*exits):
    places = torch.tensor(exits).repeat(50)[:, None]
    return Account(*(part.gather(1, places)[:, 0] for part in FIXED))


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.lists(st.integers(0, 9), min_size=1, max_size=7), st.integers(-2, 20))
def test_the_cheapest_lottery_is_that_of_a_linear_programme(losses, halves):
    costs = list(range(1, len(losses) + 1))
    fixed = Account(torch.tensor(losses).double(), torch.tensor(costs).double())
    chances = saving.as_good(torch.tensor(halves / 2).double(), fixed)
    limit = max(halves / 2, min(losses))
    assert float(chances @ fixed.costs) == pytest.approx(linprog(costs, [losses], [limit], [[1] * len(costs)], [1]).fun)
    assert float(chances @ fixed.losses) <= limit + 1e-9
    assert float(chances.sum()) == pytest.approx(1)


def test_a_rule_saves_only_if_it_tells_the_units_apart():
    knowing = saving.figures(stopped_at(0, 3), FIXED)
    assert knowing["saving"] == 4 / 2.5
    assert 1.35 < knowing["saving_low"] < 1.5
    assert saving.figures(stopped_at(2, 2), FIXED) == {"saving": 1, "saving_low": 1, "over_best_depth": -0.5}
    assert saving.saving(stopped_at(3, 0), FIXED) == 1 / 2.5
    assert saving.as_costly(stopped_at(0, 3), FIXED).mean() == (0.75, 2.5)


def test_a_rule_pays_for_the_heads_and_the_policy_that_it_passes():
    example = torch.zeros(1, 4)
    net = nn.Sequential(nn.Linear(4, 10), nn.Linear(10, 10), nn.Linear(10, 3))
    model = hw.attach(net, example, blocks=["0"]).eval().eager()
    rule = Rule((0, 1), hw.policies.LearnedPolicy(nn.Linear(3, 1)))
    assert saving.fixed_work(model, example).tolist() == [40 + 30, 40 + 100 + 30]
    assert saving.work(model, rule, example).tolist() == [40 + 30 + 3, 40 + 30 + 3 + 100 + 30]


def test_maml_pays_for_its_gradients_and_answers_alike_with_its_queries_put_off():
    torch.manual_seed(0)
    maml = Maml(2, 1, 16, steps=3, rate=0.1, width=4, transductive=True).eval().requires_grad_(False)
    episodes = Episodes(torch.rand(1, 4, 1, 16, 16), torch.tensor([[0, 0, 1, 1]]), torch.rand(1, 4, 1, 16, 16))
    adapting = Adapting(maml)
    steps = saving.fixed_work(adapting, episodes)
    queries = saving.fixed_work(maml, episodes) - steps
    assert (steps / steps[0]).tolist() == [1, 2, 3]
    assert 2 < steps[0] / queries[0] <= 3  # One pass forward and two back, of which the first layer needs one.
    answer = adapting.runner(Rule((0, 1, 2), hw.policies.Fixed(1)))(episodes)
    torch.testing.assert_close(answer.output, maml(episodes)[1])
