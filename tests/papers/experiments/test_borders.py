import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode

import haltwise as hw
from haltwise.core.staged import Subset
from haltwise.papers.denoise.networks import TwoScales
from haltwise.papers.denoise.noise import Noisy
from haltwise.papers.experiments.borders import CELL, Grid, RandomStops, denoise
from haltwise.papers.experiments.denoise_mixed import Unrolled

#: Rows, channels, height and width of images, and the side of their tiles.
SIZES = st.tuples(
    st.integers(1, 2), st.sampled_from([1, 3]), st.integers(1, 70), st.integers(1, 70), st.integers(4, 32)
)


class Planned(hw.Policy):
    """Stops each tile at its own one of the `exits`."""

    def __init__(self, exits):
        super().__init__()
        self.exits = exits.flatten()

    def forward(self, t, features, memory):
        exits = self.exits if memory is None else memory
        return exits == t, exits


def tiny():
    torch.manual_seed(0)
    return TwoScales(4, 3).eval().requires_grad_(False)


@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(SIZES)
def test_tiles_that_never_stop_equal_the_whole_image(size):
    *shape, side = size
    network = tiny()
    images = torch.rand(shape)
    result = denoise(Subset(network, [side % 2, 2]), hw.policies.Fixed(), side, images)
    torch.testing.assert_close(result.output, network(Noisy.of(images))[-1])
    assert result.cost.tolist() == [1] * len(images)


@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(SIZES)
def test_tiles_stop_as_they_do_in_training(size):
    *shape, side = size
    network = tiny()
    images = torch.rand(shape)
    grid = Grid(images, side)
    exits = torch.randint(3, (grid.rows, grid.down, grid.across))
    result = denoise(Subset(network, range(3)), Planned(exits), side, images)
    assert torch.equal(result.tile_exits, exits)

    cells = exits.repeat_interleave(grid.height // CELL, 1).repeat_interleave(grid.width // CELL, 2)
    masked = RandomStops(network)
    masked.last_exits = lambda _: cells[:, None, : -(-shape[2] // CELL), : -(-shape[3] // CELL)]
    torch.testing.assert_close(result.output, masked(Noisy.of(images))[-1])


def test_training_stops_parts_of_every_other_patch():
    exits = RandomStops(tiny()).last_exits(torch.rand(200, 1, 48, 48)).clamp(max=2).flatten(1)
    assert exits[::2].unique().tolist() == [2]
    assert exits[1::2].unique().tolist() == [0, 1, 2]
    assert (exits[1::2].amin(1) < exits[1::2].amax(1)).float().mean() > 0.5


def test_a_tile_costs_its_share_of_the_whole_image():
    network = tiny()
    images = torch.rand(1, 1, 64, 64)

    def work(compute, *arguments):
        with FlopCounterMode(display=False) as counter:
            compute(*arguments)
        return counter.get_total_flops()

    first, last = (work(Subset(network, [exit]), Noisy.of(images)) for exit in (0, 2))
    tiled = work(denoise, Subset(network, range(3)), Planned(torch.tensor([0, 0, 2, 0])), 32, images)
    assert tiled == (3 * first + last) / 4


@pytest.mark.parametrize(("side", "expected"), [(16, (12, 12)), (32, (36, 44)), (64, (56, 56))])
def test_tiles_fit_the_image_as_well_as_a_side_near_theirs_can(side, expected):
    grid = Grid(torch.empty(1, 1, 321, 481), side)
    assert (grid.height, grid.width) == expected


@pytest.mark.parametrize("early", [0, 2])
def test_noise_in_one_corner_leaves_no_seams(early):
    torch.manual_seed(0)
    network = hw.load("denoiser").model.original
    images = torch.full((1, 1, 80, 80), 0.5)
    images[:, :, :60, :60] += 25 / 255 * torch.randn(60, 60)
    exits = torch.full((10, 10), early)
    exits[:9, :9] = network.exits - 1
    output = 255 * denoise(Subset(network, range(network.exits)), Planned(exits), 8, images).output[0, 0]
    whole = 255 * network(Noisy.of(images))[-1][0, 0]
    assert (whole - 255 * images)[..., :60, :60].abs().mean() > 5
    # So the tiles do real work, and yet no pixel shows which of them stopped.
    assert (output - whole).abs().max() < 2


def test_lookahead_ranks_tiles_without_the_clean_image_and_hindsight_with_it():
    network = tiny()
    noisy, *cleans = torch.rand(3, 1, 1, 32, 32)
    first, second = (Unrolled(network, (noisy, clean), 16, torch.tensor(network.costs)) for clean in cleans)
    torch.testing.assert_close(first.changes / first.changes.sum(), second.changes / second.changes.sum())
    assert first.changes[:, :-1].min() > 0 == first.changes[:, -1].max()
    assert not torch.equal(first.trace.losses.argsort(0), second.trace.losses.argsort(0))
