"""Small tiles that share their borders, so that each can stop by itself and none overlaps another.

A tile that has stopped keeps its features for its neighbours to read. Inside a later block it counts as zeros, as the
outside of the image does.
"""

import math
from typing import NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from haltwise.core.loop import Policy
from haltwise.core.staged import State, Subset, take_rows
from haltwise.papers.denoise.networks import Network, TwoScales, everywhere
from haltwise.papers.denoise.noise import LEAST, Noisy, contrast, noise_level
from haltwise.papers.denoise.tiles import Denoised

#: The side in pixels of one entry of the coarse map. Tiles are made of such cells.
CELL = 4
#: A tile's side may differ from the one asked for, if less of the tiles then lies outside the image: by this many
#: cells, and by less than half.
SLACK = 3


class Grid:
    """The tiles of `images`, about `side` pixels square. Those of the last row and column may reach past the edge."""

    def __init__(self, images: Tensor, side: int) -> None:
        cells = [math.ceil(size / CELL) for size in images.shape[2:]]
        self.rows = len(images)
        self.size = images.shape[2:]
        self.height, self.width = (CELL * _fitting(count, math.ceil(side / CELL)) for count in cells)
        self.down = math.ceil(self.size[0] / self.height)
        self.across = math.ceil(self.size[1] / self.width)

    def __len__(self) -> int:
        return self.rows * self.down * self.across

    def cut(self, maps: Tensor, scale: int = 1) -> Tensor:
        """Cut `maps`, at one entry for every `scale` pixels, into tiles (tiles, channels, height, width)."""
        height, width = self.height // scale, self.width // scale
        padded = F.pad(maps, (0, self.across * width - maps.shape[3], 0, self.down * height - maps.shape[2]))
        grid = padded.unfold(2, height, height).unfold(3, width, width)
        return grid.movedim(1, 5).flatten(0, 2).movedim(3, 1)

    def join(self, tiles: Tensor) -> Tensor:
        """Join `tiles` into maps that may reach past the image's edge. This undoes `cut`."""
        grid = tiles.view(self.rows, self.down, self.across, *tiles.shape[1:])
        return grid.permute(0, 3, 1, 4, 2, 5).flatten(4, 5).flatten(2, 3)

    def numbers(self, scale: int, device: torch.device) -> Tensor:
        """Number the entries of all tiles in turn, and list each tile's (tiles, height + 2, width + 2) with its rim.

        An entry outside the image has the number after the last.
        """
        height, width = self.height // scale, self.width // scale
        total = len(self) * height * width
        numbers = self.join(torch.arange(total, device=device).view(-1, 1, height, width))[:, 0]
        numbers = F.pad(numbers, (1, 1, 1, 1), value=total)
        down, across = (1 + math.ceil(size / CELL) * CELL // scale for size in self.size)
        numbers[:, down:] = total
        numbers[:, :, across:] = total
        return numbers.unfold(1, height + 2, height).unfold(2, width + 2, width).flatten(0, 2)


def _fitting(cells: int, wanted: int) -> int:
    """Find the side near `wanted` whose tiles cover that many `cells` with the least to spare."""
    slack = min(SLACK, (wanted - 1) // 2)
    sides = range(wanted - slack, wanted + slack + 1)
    return min(cells, min(sides, key=lambda side: (-cells % side, abs(side - wanted))))


class _Rims(NamedTuple):
    """The indices by which to gather some tiles with their rims.

    `sources` (tiles, height + 2, width + 2) counts among the entries of the tiles that go on. The `absent` ones among
    them lie in a tile that has stopped or outside the image, and have the features `kept` (absent, channels).
    """

    sources: Tensor
    absent: Tensor
    kept: Tensor

    def gather(self, tiles: Tensor, lasts: bool) -> Tensor:
        entries = tiles.movedim(1, 3).flatten(0, 2).index_select(0, self.sources.flatten())
        entries[self.absent] = self.kept if lasts else 0
        return entries.view(*self.sources.shape, -1).movedim(3, 1)


class _Map:
    """The features at one scale with which tiles have stopped, and one more entry of zeros for the image's outside."""

    def __init__(self, grid: Grid, scale: int, channels: int, like: Tensor) -> None:
        self.numbers = grid.numbers(scale, like.device)
        self.shape = (len(grid), grid.height // scale, grid.width // scale)
        self.entries = like.new_empty(math.prod(self.shape) + 1, channels)
        self.entries[-1] = 0

    def scatter(self, places: Tensor, tiles: Tensor) -> None:
        self.entries[:-1].unflatten(0, self.shape).index_copy_(0, places, tiles.movedim(1, 3))

    def rims(self, wanted: Tensor, going: Tensor) -> _Rims:
        """Work out where the tiles `wanted` find their entries, while the tiles `going` have not stopped."""
        _, *tile = self.shape
        among_going = going.new_full((len(self.entries),), -1)
        counted = torch.arange(len(going) * math.prod(tile), device=going.device)
        among_going[:-1].view(self.shape)[going] = counted.view(-1, *tile)
        numbers = self.numbers[wanted]
        sources = among_going.take(numbers)
        absent = (sources.flatten() < 0).nonzero()[:, 0]
        return _Rims(sources.clamp_(min=0), absent, self.entries.index_select(0, numbers.take(absent)))


class SharedTiles:
    """One pass of `network` over `images`, in which only the tiles that go on are computed.

    `places` lists those tiles. Each convolution gathers them with a rim of one entry from their neighbours, so they
    take as many multiply-adds as that much of the whole image does. No tile may stop within the first `blocks`, so
    those run at once, on the whole image, where nothing needs gathering.
    """

    def __init__(self, network: TwoScales, images: Tensor, side: int, blocks: int = 1) -> None:
        self.network = network
        self.grid = Grid(images, side)
        state = network.start(Noisy.of(images))
        for t in range(blocks):
            state = network.step(t, state)
        self.noisy, fine, coarse = state.rows
        self.done = blocks
        self.images = self.grid.cut(images)
        self.places = torch.arange(len(self.grid), device=images.device)
        #: The fine and the coarse features of the tiles that go on.
        self.streams = self.grid.cut(fine, 2), self.grid.cut(coarse, CELL)
        self.maps = [_Map(self.grid, 2, network.width, fine), _Map(self.grid, CELL, 2 * network.width, fine)]
        self.rims: list[_Rims] = []
        whole = torch.cat(self.noisy[1:], 1).repeat_interleave(len(self.grid) // len(images), 0)
        self.cues = torch.cat([whole, noise_level(self.images), contrast(self.images)], 1).flatten(1)

    def run_through(self, t: int) -> None:
        """Run the blocks up to `t` that have not run yet, on the tiles that go on."""
        while self.done <= t:
            self.rims = self.rims or [each.rims(self.places, self.places) for each in self.maps]
            self.streams = self.network.blocks[self.done](self._convolve, *self.streams)
            self.done += 1

    def observe(self) -> Tensor:
        """Show the policy the noise and contrast of each tile and of its image, and the size of each feature."""
        sizes = [stream.movedim(1, 3)[:, ::2].abs().flatten(1, 2).mean(1) for stream in self.streams]
        return (torch.cat([self.cues[self.places], *sizes], 1) + LEAST).log()

    def read(self, t: int, places: Tensor) -> Tensor:
        """Compute the answers (places, channels, height, width) of some of the tiles that have just run block `t`."""
        fine = self.maps[0].rims(places, self.places).gather(self.streams[0], True)
        return self.network.cleaned(t, self.images[places], fine, padding=0)

    def keep(self, going: Tensor) -> None:
        """Stop the tiles for which `going` is false."""
        places, streams = take_rows((self.places, self.streams), (~going).nonzero()[:, 0])
        for each, stream in zip(self.maps, streams, strict=True):
            each.scatter(places, stream)
        self.places, self.streams = take_rows((self.places, self.streams), going.nonzero()[:, 0])
        self.rims = []

    def _convolve(self, tiles: Tensor, kernels: Tensor, lasts: bool) -> Tensor:
        is_coarse = tiles.shape[1] > self.network.width
        return F.conv2d(self.rims[is_coarse].gather(tiles, lasts), kernels)


@torch.inference_mode()
def denoise(model: Subset, policy: Policy, side: int, images: Tensor) -> Denoised:
    """Denoise `images` by some exits of a `TwoScales`, where `policy` stops each tile of about that `side`.

    Unlike `run`, this reads an exit only for the tiles that leave there.
    """
    tiles = SharedTiles(cast(TwoScales, model.model), images, side, model.kept[0] + 1)
    output = torch.empty_like(tiles.images)
    exits = torch.empty_like(tiles.places)
    memory = None
    for t, block in enumerate(model.kept):
        tiles.run_through(block)
        going = torch.zeros_like(tiles.places, dtype=torch.bool)
        if t < model.exits - 1:
            going, memory = policy.goes_on(t, tiles.observe(), memory)
        leaving = tiles.places[~going]
        if len(leaving):
            output[leaving] = tiles.read(block, leaving)
            exits[leaving] = t
            if not going.any():
                break
            tiles.keep(going)
            memory = take_rows(memory, going.nonzero()[:, 0])
    grid = tiles.grid
    exits = exits.view(grid.rows, grid.down, grid.across)
    cost = images.new_tensor(model.costs)[exits].mean((1, 2))
    joined = grid.join(output)[:, :, : grid.size[0], : grid.size[1]]
    return Denoised(joined, exits.amax((1, 2)), cost, exits, 255 * tiles.noisy.level.flatten())


class RandomStops(Network):
    """`network` as it is trained for shared borders: in half of the patches, some parts stop at random exits.

    It computes everything and masks what has stopped, so that gradients flow. The answer at an exit has the parts that
    stopped earlier as they were then.
    """

    def __init__(self, network: TwoScales) -> None:
        super().__init__(network.exits, network.width, network.colour)
        self.network = network

    def last_exits(self, images: Tensor) -> Tensor:
        """Draw each cell's last exit (rows, 1, down, across): one for each quarter around a random point."""
        rows = len(images)
        exits = torch.randint(2 * self.exits, (rows, 4), device=images.device)
        exits[::2] = self.exits
        down, across = (torch.arange(0, size, CELL, device=images.device) / size for size in images.shape[2:])
        point = torch.rand(2, rows, 1, 1, device=images.device)
        quarters = 2 * (down[:, None] > point[0]) + (across > point[1])
        return exits.gather(1, quarters.flatten(1)).view_as(quarters)[:, None]

    def start(self, inputs: Noisy) -> State:
        return State((self.network.start(inputs).rows, self.last_exits(inputs.images), inputs.images))

    def step(self, t: int, state: State) -> State:
        rows, last_exits, answer = state.rows
        going = (last_exits >= t).to(answer.dtype)

        def convolve(maps: Tensor, kernels: Tensor, lasts: bool) -> Tensor:
            mask = F.interpolate(going, maps.shape[2:])
            return everywhere(maps if lasts else maps * mask, kernels, lasts) * mask

        after = self.network.step(t, State(rows), convolve)
        pixels = F.interpolate(going, scale_factor=CELL)[:, :, : answer.shape[2], : answer.shape[3]]
        return State((after.rows, last_exits, self.network.read(t, after).where(pixels > 0, answer)))

    def read(self, t: int, state: State) -> Tensor:
        answer: Tensor = state.rows[-1]
        return answer
