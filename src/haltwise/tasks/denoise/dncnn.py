"""DnCNN (Zhang, Zuo, Chen, Meng and Zhang, 2017), with the exits and the policy of Learning to Stop."""

import math

import torch
from torch import Tensor, nn

from haltwise.core.staged import State
from haltwise.tasks.denoise.network import Network
from haltwise.tasks.denoise.noise import Noisy


class DnCNN(Network):
    """Grey images only, and blind: the noise level reaches the policy, but not the layers.

    Every layer before the last two has a head of two convolutions, so `depth` layers give `depth` - 1 exits.
    """

    def __init__(self, width: int = 64, depth: int = 20) -> None:
        super().__init__(depth - 1, width, colour=False)
        self.stem = nn.Sequential(_convolution(1, width), nn.ReLU(inplace=True))
        self.blocks = nn.ModuleList(_layer(width, width) for _ in range(depth - 2))
        sides = (nn.Sequential(_layer(width, width), _convolution(width, 1)) for _ in range(depth - 2))
        self.heads = nn.ModuleList([*sides, _convolution(width, 1)])
        self.costs = [min(t + 3, depth) / depth for t in range(self.exits)]
        for module in self.modules():
            if isinstance(module, nn.Conv2d):
                nn.init.kaiming_normal_(module.weight)
            elif isinstance(module, nn.BatchNorm2d):
                module.weight.data.normal_(std=math.sqrt(2 / 9 / 64)).clamp_(-0.025, 0.025)

    def start(self, inputs: Noisy) -> State:
        return State((inputs, inputs.images))

    def step(self, t: int, state: State) -> State:
        noisy, hidden = state.rows
        hidden = self.blocks[t - 1](hidden) if t else self.stem(hidden).contiguous(memory_format=torch.channels_last)
        return State((noisy, hidden))

    def read(self, t: int, state: State) -> Tensor:
        noisy, hidden = state.rows
        clean: Tensor = noisy.images - self.heads[t](hidden)
        return clean


class PublishedDnCNN(DnCNN):
    """Shows its policy three maps: the noisy image, the predicted noise, and their difference."""

    def observe(self, t: int, state: State, output: Tensor) -> Tensor:
        noisy = state.rows[0].images
        return torch.cat([noisy, noisy - output, output], 1)


def convolutional_scorer(width: int = 64) -> nn.Module:
    """From the maps of `PublishedDnCNN`, of any size, to the logit of stopping. All exits share it."""
    shrinking = (nn.Sequential(_layer(channels, width), nn.MaxPool2d(2)) for channels in (3, width))
    return nn.Sequential(
        *shrinking, _convolution(width, width), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 1)
    )


def _layer(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(_convolution(inputs, outputs), nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))


def _convolution(inputs: int, outputs: int) -> nn.Module:
    return nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
