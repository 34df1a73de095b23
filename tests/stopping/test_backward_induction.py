import pytest
import torch

import haltwise as hw
from haltwise.stopping.learned import backward_induction


def dice(seed):
    """Roll a die up to three times and keep the last roll. The best play is worth 14/3."""
    rolls = torch.randint(1, 7, (30000, 3), generator=torch.Generator().manual_seed(seed)).float()
    return hw.Trace(-rolls, rolls.unbind(1), torch.tensor([1.0, 2.0, 3.0]))


@pytest.mark.parametrize(("price", "kept_first", "kept_second"), [(0, 5, 4), (0.75, 4, 3), (10, 1, 1)])
def test_finds_the_best_play_at_dice(price, kept_first, kept_second):
    policy = backward_induction(dice(0), price, width=32)
    faces = torch.arange(1.0, 7.0)
    assert torch.equal(policy(0, faces, None)[0], faces >= kept_first)
    assert torch.equal(policy(1, faces, None)[0], faces >= kept_second)


def test_value_on_fresh_games():
    fresh = dice(1)
    exits = fresh.replay(backward_induction(dice(0), width=32))
    assert -fresh.loss_at(exits).mean().item() == pytest.approx(14 / 3, abs=0.03)


def test_non_finite_losses_are_refused():
    trace = dice(0)
    trace.losses[0, 0] = torch.nan
    with pytest.raises(hw.HaltwiseError, match="finite losses"):
        backward_induction(trace)
