"""Small tiles that share their borders, so that each can stop by itself and none overlaps another.

A tile that has stopped keeps its features for its neighbours to read. Inside a later block it counts as zeros, as the
outside of the image does.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from haltwise.core.staged import State
from haltwise.papers.denoise.networks import Network, TwoScales, everywhere
from haltwise.papers.denoise.noise import Noisy

#: The side in pixels of one entry of the coarse map. Tiles are made of such cells.
CELL = 4


class RandomStops(Network):
    """`network` as it is trained for shared borders: in half of the patches, some parts stop at random exits.

    It computes everything and masks what has stopped, so that gradients flow. The answer at an exit has the parts that
    stopped earlier as they were then.
    """

    def __init__(self, network: TwoScales) -> None:
        super().__init__(network.exits, network.width, network.colour)
        self.network = network

    def last_exits(self, images: Tensor) -> Tensor:
        """Draw each cell's last exit (rows, 1, cells down, cells across): one for each quarter around a random point."""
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

        def convolve(maps: Tensor, kernels: Tensor, scale: int | None) -> Tensor:
            mask = F.interpolate(going, maps.shape[2:])
            return everywhere(maps * mask if scale is None else maps, kernels, scale) * mask

        after = self.network.step(t, State(rows), convolve)
        pixels = F.interpolate(going, scale_factor=CELL)[:, :, : answer.shape[2], : answer.shape[3]]
        return State((after.rows, last_exits, self.network.read(t, after).where(pixels > 0, answer)))

    def read(self, t: int, state: State) -> Tensor:
        answer: Tensor = state.rows[-1]
        return answer
