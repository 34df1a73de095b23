import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import haltwise as hw
from haltwise.core.staged import Subset, take_rows
from haltwise.papers.fewshot.adapter import Adapter, nearest_prototype
from haltwise.papers.fewshot.episodes import Episodes, Pool, Shape, mistakes
from haltwise.papers.fewshot.maml import Maml
from haltwise.papers.fewshot.training import _task_loss, train_adapter, train_maml
from haltwise.runtimes.base import Torch

SHAPE = Shape(3, (1, 3), queries=2)


def images():
    torch.manual_seed(0)
    return Pool(torch.randint(256, (25, 1, 16, 16), dtype=torch.uint8), [5] * 5, views=4)


def features(classes=30):
    """Clusters that share a strong direction of noise, which only adaptation can learn to ignore."""
    torch.manual_seed(0)
    centres = torch.randn(classes, 16).repeat_interleave(12, 0)
    return Pool((centres + torch.randn(len(centres), 16) * torch.tensor([4.0] * 2 + [0.3] * 14))[None], [12] * classes)


def maml(**options):
    torch.manual_seed(0)
    network = Maml(3, 1, 16, 2, 0.1, width=4, **options)
    nn.init.normal_(network.head)
    return network


@pytest.mark.parametrize("vary", ["class", "task"])
def test_tasks_have_their_shape_and_repeat_nothing(vary):
    sizes = [5, 9, 6, 7]
    owners = torch.arange(4).repeat_interleave(torch.tensor(sizes))
    pool = Pool(torch.stack([owners, torch.arange(27)], 1).float()[None], sizes)
    episodes, targets = pool.draw(60, Shape(3, (1, 3), vary, 2))
    counts = []
    for support, labels, queries, truth in zip(*episodes, targets, strict=True):
        items = torch.cat([support[labels >= 0], queries])
        named = torch.cat([labels[labels >= 0], truth])
        assert len(items[:, 1].unique()) == len(items)
        assert len({*zip(named.tolist(), items[:, 0].tolist(), strict=True)}) == len(items[:, 0].unique()) == 3
        counts.append(labels[labels >= 0].bincount().tolist())
    assert {count for task in counts for count in task} == {1, 2, 3}
    assert all(len(set(task)) == 1 for task in counts) == (vary == "task")


def test_a_maml_step_is_a_step_of_sgd_on_the_four_block_network():
    network = maml(transductive=True)
    ((support, labels, queries), _) = images().draw(1, SHAPE)
    blocks = [(nn.Conv2d(len(k[0]), 4, 3, padding=1, bias=False), nn.BatchNorm2d(4)) for k in network.blocks]
    layers = [layer for block in blocks for layer in (*block, nn.ReLU(), nn.MaxPool2d(2))]
    plain = nn.Sequential(*layers, nn.Flatten(), nn.Linear(4, 3))
    adapted = [*(convolution.weight for convolution, _ in blocks), *plain[-1].parameters()]
    for weight, ours in zip(adapted, [*network.blocks, network.head, network.bias], strict=True):
        weight.data.copy_(ours)
    for scores in network(Episodes(support, labels, queries)):
        plain.zero_grad()
        F.cross_entropy(plain(support[0]), labels[0]).backward()
        torch.optim.SGD(adapted, 0.1).step()
        torch.testing.assert_close(scores[0].T, plain(queries[0]), atol=1e-4, rtol=1e-4)


def test_the_second_order_gradient_is_the_true_one_and_the_first_order_is_not():
    episodes, targets = images().draw(1, SHAPE)
    episodes = episodes._replace(support=episodes.support.double(), queries=episodes.queries.double())

    def slope_and_gradient(network):
        network = network.double()
        losses = []
        _task_loss(network, hw.objectives.Oracle(0.5), episodes, targets).backward()
        for change in (1e-6, -2e-6):
            network.blocks[1].data[0, 0, 1, 1] += change
            losses.append(_task_loss(network, hw.objectives.Oracle(0.5), episodes, targets).item())
        return (losses[0] - losses[1]) / 2e-6, network.blocks[1].grad[0, 0, 1, 1].item()

    slope, gradient = slope_and_gradient(maml())
    assert gradient == pytest.approx(slope, rel=1e-4)
    assert slope_and_gradient(maml(first_order=True))[1] != pytest.approx(slope, rel=1e-2)


def test_sampled_and_exact_stage_one_agree_when_the_oracle_is_sure():
    start = maml()
    trained = []
    for objective in (hw.objectives.Oracle(1e-6), hw.objectives.SampledOracle(1e-6)):
        trained.append(copy.deepcopy(start))
        recipe = hw.Recipe(steps=1, batch_size=3, lr=0.1, optimizer=torch.optim.SGD)
        train_maml(trained[-1], objective, images(), SHAPE, recipe)
    torch.testing.assert_close(*(each.state_dict() for each in trained), atol=1e-4, rtol=1e-3)
    assert not torch.allclose(trained[0].blocks[0], start.blocks[0], atol=1e-3)


@pytest.mark.parametrize("kind", ["maml", "fewshot"])
def test_tasks_stop_singly_and_queries_do_not_meet(kind):
    network, pool = (maml(), images()) if kind == "maml" else (Adapter(2), features())
    episodes, targets = pool.draw(4, SHAPE)
    trace = hw.Trace.record(network, [(episodes, targets)], mistakes)
    policy = hw.policies.LearnedPolicy.for_trace(trace)
    policy = policy.using("threshold", float(policy.logit(0, trace.features[0]).detach().sigmoid().quantile(0.5)))
    runner = Torch(torch.device("cpu"), differentiates=True).runner(Subset(network, range(network.exits)), policy)
    together = runner(episodes)
    alone = [runner(take_rows(episodes, row)) for row in torch.arange(4).split(1)]
    assert together.exit.tolist() == trace.replay(policy).tolist() == [int(each.exit) for each in alone]
    assert len(together.exit.unique()) > 1
    torch.testing.assert_close(together.output, torch.cat([each.output for each in alone]), atol=1e-4, rtol=1e-4)
    lone = network(episodes._replace(queries=episodes.queries[:, :1]))[-1]
    torch.testing.assert_close(lone, network(episodes)[-1][..., :1], atol=1e-4, rtol=1e-4)


def test_the_adapter_beats_prototypes_and_its_policy_sees_no_query():
    adapter = Adapter(4)
    shape = Shape(4, (2, 6), queries=5)
    train_adapter(adapter, features(), shape, 30, 0, torch.device("cpu"))
    episodes, targets = features(40).draw(100, shape)
    assert (
        mistakes(adapter(episodes)[-1], targets).mean() < mistakes(nearest_prototype(episodes), targets).mean() - 0.03
    )
    other = episodes._replace(queries=-episodes.queries)
    for one, two in zip(hw.unroll(adapter, episodes), hw.unroll(adapter, other), strict=True):
        assert torch.equal(one.features, two.features)
