"""Running photos of any size as overlapping tiles, each of which stops by itself."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import cast

import torch
from torch import Tensor
from torch.linalg import vector_norm

from haltwise.core.loop import Policy
from haltwise.core.staged import Subset
from haltwise.inference.decoding import Result
from haltwise.inference.progress import track
from haltwise.papers.denoise.networks import Network
from haltwise.papers.denoise.noise import Noisy, greatest_change
from haltwise.runtimes.base import Runner, Torch

#: Neighbours share at least twice this many pixels, across which one fades into the other.
HALO = 6
#: With one exit there is nothing to decide, so tiles are large and spend less on their halos.
UNDECIDED = 512
#: Tiles run together up to this many pixels, at which a block's maps still fit a processor's cache.
BATCH_PIXELS = 2**17


@dataclass(frozen=True)
class Denoised(Result):
    """A `Result` whose `exit` is each image's deepest, and whose `cost` is the mean over its tiles.

    `tile_exits` is (rows, tiles down, tiles across), and `sigma` (rows,) the estimated noise in units of 1/255.
    """

    tile_exits: Tensor
    sigma: Tensor


class Tiles:
    """The overlapping tiles of `images` (rows, channels, height, width), all of one shape and at most `side` square.

    Unless the network takes `colour` and there are three channels, each channel is a grey image of its own.
    """

    def __init__(self, images: Tensor, side: int, colour: bool, spares_clean: bool = False) -> None:
        self.shape = images.shape
        self.as_colour = colour and images.shape[1] == 3
        self.planes = self._planes(images)
        _, self.level, self.contrast = Noisy.of(self.planes)
        self.limit = greatest_change(self.planes) if spares_clean else None
        self.down = _spans(images.shape[2], side, images)
        self.across = _spans(images.shape[3], side, images)
        self.places = list(product(range(len(self.planes)), self.down, self.across))

    def batches(self) -> Iterator[Noisy]:
        area = len(self.down[0][1]) * len(self.across[0][1])
        size = max(BATCH_PIXELS * (1 if self.planes.is_cpu else 32) // area, 1)
        starts = range(0, len(self.places), size)
        for start in track(starts, "Denoising") if len(starts) > 30 else starts:
            places = self.places[start : start + size]
            tiles = torch.stack([self.planes[row, :, down, across] for row, (down, _), (across, _) in places])
            rows = [row for row, _, _ in places]
            yield Noisy(tiles, self.level[rows], self.contrast[rows])

    def stitch(self, outputs: Iterable[Tensor]) -> Tensor:
        """Blend an output (channels, height, width) for each tile into whole images."""
        planes = torch.zeros_like(self.planes)
        for output, (row, (down, vertical), (across, horizontal)) in zip(outputs, self.places, strict=True):
            planes[row, :, down, across].addcmul_(output, vertical[:, None] * horizontal)
        if self.limit is not None:
            change = planes.sub_(self.planes)
            size = vector_norm(change, dim=(1, 2, 3), keepdim=True) / change[0].numel() ** 0.5
            change.mul_((self.limit / size).clamp(max=1)).add_(self.planes)
        return planes.reshape(self.shape)

    def errors(self, outputs: Tensor, clean: Tensor) -> Tensor:
        """Compute the mean squared error (tiles,) of each tile's output, as far as it counts in the stitched image."""
        planes = self._planes(clean)
        errors = []
        for output, (row, (down, vertical), (across, horizontal)) in zip(outputs, self.places, strict=True):
            errors.append(vertical @ (output.clamp(0, 1) - planes[row, :, down, across]).square().sum(0) @ horizontal)
        return torch.stack(errors) * len(self.places) / planes.numel()

    def _planes(self, images: Tensor) -> Tensor:
        return images if self.as_colour else images.flatten(0, 1)[:, None]


def _spans(size: int, side: int, like: Tensor) -> list[tuple[slice, Tensor]]:
    """Find each tile's place and weights along one axis. At every pixel the weights sum to 1."""
    count = 1 if size <= side else math.ceil((size - 2 * HALO) / (side - side % 4 - 2 * HALO))
    length = min(4 * math.ceil((size + 2 * HALO * (count - 1)) / (4 * count)), size)
    starts = [k * (size - length) // max(count - 1, 1) for k in range(count)]
    places = [slice(start, start + length) for start in starts]
    rising = torch.arange(0.5, length, dtype=like.dtype, device=like.device)
    # The square gives next to nothing to the outermost pixels, which lack half their surroundings.
    window = (rising.minimum(rising.flip(0)) / (2 * HALO)).clamp(max=1).square()
    total = like.new_zeros(size)
    for place in places:
        total[place] += window
    return [(place, window / total[place]) for place in places]


@dataclass(frozen=True)
class Tiled(Torch):
    """The runtime that runs images (rows, channels, height, width) in tiles, and answers with `Denoised`."""

    tile: int = 256

    def side(self, exits: int) -> int:
        return self.tile if exits > 1 else max(self.tile, UNDECIDED)

    def runner(self, model: Subset, policy: Policy, pooled: int | None = None) -> Runner:
        return partial(_denoise, super().runner(model, policy), self.side(model.exits), cast(Network, model.model))


@torch.no_grad()
def _denoise(run: Runner, side: int, network: Network, images: Tensor) -> Denoised:
    tiles = Tiles(images, side, network.colour, network.spares_clean)
    exits = []
    costs = []

    def outputs() -> Iterator[Tensor]:
        for result in map(run, tiles.batches()):
            exits.append(result.exit)
            costs.append(result.cost)
            yield from result.output

    output = tiles.stitch(outputs())
    rows = len(images)
    tile_exits = torch.cat(exits).view(rows, -1, len(tiles.down), len(tiles.across)).amax(1)
    cost = torch.cat(costs).view(rows, -1).mean(1)
    sigma = 255 * tiles.level.view(rows, -1).mean(1)
    return Denoised(output, tile_exits.amax((1, 2)), cost, tile_exits, sigma)
