import math

import pytest
import torch
import torch.nn.functional as F

from haltwise import HaltwiseError, losses


@pytest.mark.parametrize(
    ("squared", "one_vs_rest", "expected"),
    [(True, False, [2.25, 0]), (False, False, [1.5, 0]), (True, True, [4.25, 0]), (False, True, [2.5, 0])],
)
def test_hinge_by_hand(squared, one_vs_rest, expected):
    scores = torch.tensor([[0.5, 1.0, -2.0], [-1.0, -3.0, 1.0]])
    assert losses.hinge(scores, torch.tensor([0, 2]), squared=squared, one_vs_rest=one_vs_rest).tolist() == expected


@pytest.mark.parametrize("loss", [losses.cross_entropy, losses.hinge])
def test_a_dense_loss_is_the_mean_over_labelled_positions(loss):
    scores = torch.randn(2, 3, 2, 2)
    targets = torch.tensor([[[0, 1], [2, -100]], [[-100, -100], [-100, -100]]])
    expected = loss(scores[0].flatten(1).T[:3], torch.tensor([0, 1, 2])).mean().item()
    assert loss(scores, targets).tolist() == pytest.approx([expected, 0])


def test_cross_entropy_is_torchs():
    scores = torch.randn(5, 3)
    targets = torch.randint(3, (5,))
    torch.testing.assert_close(
        losses.cross_entropy(scores, targets), F.cross_entropy(scores, targets, reduction="none")
    )


def test_regression_by_hand():
    output = torch.tensor([[1.0, 2.0]])
    targets = torch.tensor([[0.0, 5.0]])
    assert losses.squared_error(output, targets).item() == 5
    assert losses.squared_error(output, targets, summed=True).item() == 10
    assert losses.absolute_error(output, targets).item() == 2
    assert losses.squared_error(output.T, targets[0]).tolist() == [1, 9]
    assert losses.squared_error(output[0], targets[0]).tolist() == [1, 9]


def test_resizing_keeps_labels_whole_and_averages_real_targets():
    labels = torch.tensor([[[0, 0, 2, 2], [0, 0, 2, 2]]])
    assert losses.resized(lambda output, targets: targets)(torch.zeros(1, 3, 1, 2), labels).tolist() == [[[0, 2]]]
    image = torch.tensor([[[[1.0, 2.0], [3.0, 6.0]]]])
    assert losses.resized(losses.squared_error)(torch.zeros(1, 1, 1, 1), image).item() == 9


def test_distillation_by_hand():
    teacher = 2 * torch.tensor([[0.75, 0.25]]).log()
    expected = 4 * (0.75 * math.log(1.5) + 0.25 * math.log(0.5))
    assert losses.distillation(torch.zeros(1, 2), teacher, temperature=2).item() == pytest.approx(expected)


def test_self_distillation_teaches_the_early_exit_only():
    early, final = (torch.randn(4, 3, requires_grad=True) for _ in range(2))
    targets = torch.tensor([0, 1, 2, 0])
    table = losses.self_distilled([early, final], targets, losses.cross_entropy, weight=0.25)
    mixed = 0.75 * losses.cross_entropy(early, targets) + 0.25 * losses.distillation(early, final)
    torch.testing.assert_close(table, torch.stack([mixed, losses.cross_entropy(final, targets)], 1))
    table[:, 0].sum().backward()
    assert early.grad.any()
    assert not final.grad.any()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: losses.per_exit([torch.ones(2, 3)], torch.tensor([0, 1]), F.cross_entropy), "one loss per row"),
        (lambda: losses.per_exit(torch.ones(2, 3), torch.tensor([0, 1]), losses.hinge), "one output per exit"),
        (lambda: losses.cross_entropy(torch.ones(2, 3), torch.tensor([1, 3])), "from 0 to 2, but got 3"),
        (lambda: losses.hinge(torch.ones(2, 3), torch.ones(2)), "integer classes"),
        (lambda: losses.cross_entropy(torch.ones(2, 3, 4), torch.ones(2, 8).long()), "resized"),
        (lambda: losses.squared_error(torch.ones(2, 2), torch.ones(2)), "output's shape"),
        (lambda: losses.resized(losses.hinge)(torch.ones(2, 3), torch.ones(2).long()), r"\*size"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(HaltwiseError, match=message):
        call()
