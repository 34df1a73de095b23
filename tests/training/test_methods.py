from dataclasses import replace

import pytest
import torch
from torch import nn
from training.toys import Chain, points, weights

import haltwise as hw
from haltwise import methods, objectives
from haltwise.stopping.learned import LearnedPolicy
from haltwise.training.losses import cross_entropy

RECIPE = hw.Recipe(steps=40, lr=0.02, device="cpu")


def traced(model):
    return hw.Trace.record(model, [points(256, seed=1)], cross_entropy)


@pytest.mark.parametrize(
    "objective",
    [
        objectives.FinalOnly(),
        objectives.DeepSupervision(gamma=0.1, schedule=objectives.linear_decay),
        objectives.RampedWeights([0.3, 0.6, 1.0]),
        objectives.Oracle(),
        objectives.SampledOracle(),
    ],
)
def test_every_objective_teaches_the_model(objective):
    model = Chain()
    methods.train_exits(model, objective, cross_entropy, points(256), RECIPE)
    assert traced(model).losses.mean(0).min() < 0.15


def test_layerwise_training_leaves_earlier_stages_alone(tmp_path):
    model = Chain()
    first = Chain()
    resumed = Chain()
    methods.train_layerwise(model, cross_entropy, points(256), RECIPE, folder=tmp_path)
    hw.train(first, lambda batch, progress: cross_entropy(first(batch[0])[0], batch[1]).mean(), points(256), RECIPE)
    assert torch.equal(weights(model.blocks[0]), weights(first.blocks[0]))
    assert traced(model).losses.mean(0).max() < 0.2
    assert all(parameter.requires_grad for parameter in model.parameters())
    methods.train_layerwise(resumed, cross_entropy, points(256), RECIPE, folder=tmp_path)
    assert torch.equal(weights(resumed), weights(model))


@pytest.mark.parametrize("kind", [objectives.ForwardKL, objectives.BestExit, objectives.ReverseKL])
@pytest.mark.parametrize("shared", [False, True])
def test_stage_two_finds_the_best_exit_when_the_features_tell(kind, shared):
    torch.manual_seed(0)
    best = torch.randint(3, (300,))
    hint = torch.eye(3)[best]
    trace = hw.Trace(1 - hint, [hint] * 3, torch.ones(3))
    policy = LearnedPolicy.for_trace(trace, shared=shared)
    methods.imitate(policy, kind(beta=0.5), trace, replace(RECIPE, steps=60, lr=0.005))
    assert torch.equal(trace.replay(policy), best)


def test_stage_two_beside_the_model_equals_stage_two_on_its_trace():
    model = Chain(dropout=0.5)
    trace = traced(model.eval())
    recipe = replace(RECIPE, steps=5, optimizer=torch.optim.SGD)
    live, recorded = (torch.manual_seed(0) and LearnedPolicy.for_trace(trace) for _ in range(2))
    methods.train_policy(model.train(), live, objectives.ForwardKL(), cross_entropy, points(256, seed=1), recipe)
    methods.imitate(recorded, objectives.ForwardKL(), trace, recipe)
    torch.testing.assert_close(weights(live), weights(recorded))
    assert torch.equal(weights(model), weights(Chain()))


def test_joint_training_learns_to_answer_and_to_save_compute():
    model = Chain()
    policy = LearnedPolicy.for_trace(traced(model))
    objective = objectives.Joint(0.1, objectives.cost_prior(model.costs, price=3.0, beta=0.1))
    methods.train_jointly(model, policy, objective, cross_entropy, points(256), RECIPE)
    x, y = points(256, seed=1)
    result = hw.run(model.eval(), policy, x)
    assert (result.output.argmax(1) == y).float().mean() > 0.93
    assert result.cost.mean() < 0.4


def test_pruning_keeps_the_exits_that_the_oracle_uses():
    losses = torch.tensor([[9.0, 0.0, 5.0, 9.0], [9.0, 5.0, 0.0, 9.0]])
    model, trace = methods.prune(Chain(4), hw.Trace(losses, [torch.ones(2, 2)] * 4, torch.ones(4)), beta=0.1)
    assert model.kept == (1, 2)
    assert torch.equal(trace.losses, losses[:, 1:3])


def test_pruning_down_to_one_exit_still_gives_a_policy_that_runs():
    model, trace = methods.prune(
        Chain(2), hw.Trace(torch.tensor([[0.0, 9.0]]), [torch.ones(1)] * 2, torch.ones(2)), 0.1
    )
    policy = LearnedPolicy.for_trace(trace)
    methods.imitate(policy, objectives.BestExit(), trace, RECIPE)
    assert hw.run(model, policy, points(3)[0]).cost.tolist() == [0.5] * 3


def test_mistakes_are_named():
    model = Chain()
    with pytest.raises(hw.HaltwiseError, match="got Joint"):
        methods.train_exits(model, objectives.Joint(), cross_entropy, points(), RECIPE)
    with pytest.raises(hw.HaltwiseError, match="got Oracle"):
        methods.imitate(LearnedPolicy.for_trace(traced(model)), objectives.Oracle(), traced(model), RECIPE)
    with pytest.raises(hw.HaltwiseError, match=r"\(inputs, targets\)"):
        methods.train_exits(model, objectives.Oracle(), cross_entropy, points()[:1], RECIPE)


def attached():
    torch.manual_seed(0)
    blocks = (nn.Sequential(nn.Linear(width, 8), nn.Tanh()) for width in (4, 8))
    return hw.attach(nn.Sequential(*blocks, nn.Linear(8, 2)), points(2)[0], blocks=["0", "1"])


def test_companions_that_are_gated_shut_leave_plain_training():
    model = attached()
    plain = attached().strip()
    methods.train_exits(model, objectives.DeepSupervision(gamma=1e3), cross_entropy, points(), RECIPE)
    hw.train(plain, lambda batch, progress: cross_entropy(plain(batch[0]), batch[1]).mean(), points(), RECIPE)
    torch.testing.assert_close(weights(model.strip()), weights(plain))


@pytest.mark.parametrize("precision", ["no", "bf16"])
def test_layerwise_training_of_a_model_with_attached_exits(precision):
    model = attached()
    histories = methods.train_layerwise(model, cross_entropy, points(256), replace(RECIPE, precision=precision))
    assert [[name for name in history[-1] if name.startswith("gradient/model")] for history in histories] == [
        ["gradient/model.0.0"],
        ["gradient/model.1.0"],
        ["gradient/model.2"],
    ]
    assert histories[-1][-1]["loss"] < 0.15
