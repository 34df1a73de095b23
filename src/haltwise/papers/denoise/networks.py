"""The denoising networks: the one to use, and DnCNN (Zhang, Zuo, Chen, Meng and Zhang, 2017)."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from haltwise.core.staged import Staged, State
from haltwise.papers.denoise.noise import LEAST, Noisy, contrast

#: An orthonormal basis of brightness and two colour differences, in which white noise stays white.
OPPONENT = F.normalize(torch.tensor([[1.0, 1, 1], [1, 0, -1], [1, -2, 1]]))
LEAK = 0.05
#: Applies 3 x 3 kernels to a map. The flag says whether the map outlasts its block, as the two residual streams do.
Convolve = Callable[[Tensor, Tensor, bool], Tensor]


def everywhere(maps: Tensor, kernels: Tensor, lasts: bool) -> Tensor:
    return F.conv2d(maps, kernels, padding=1)


class Network(Staged):
    """A denoising network for `Noisy` images, which are grey or, if `colour`, may have three channels.

    A state's rows start with those images and a hidden map of `width` channels.
    """

    def __init__(self, exits: int, width: int, colour: bool) -> None:
        super().__init__(exits)
        self.width = width
        self.colour = colour
        self.features = width + 6
        #: Whether its runtime leaves images that look clean alone. That judgement holds for white noise only.
        self.spares_clean = False

    def observe(self, t: int, state: State, output: Tensor) -> Tensor:
        """Show the policy the noise level and, over it, the sizes of what was removed, of detail and of each feature.

        Then the tile's contrast over its photo's, which tells a sky beside foliage from a photo that is all sky.
        """
        (images, level, whole), hidden, *_ = state.rows
        level = level.flatten(1) + LEAST
        slopes = output[:, :, ::2].diff(dim=3)
        sizes = [part.abs().mean((1, 2, 3)).nan_to_num(0) for part in (images - output, slopes, slopes.diff(dim=3))]
        relative = (torch.cat([torch.stack(sizes, 1), hidden.abs().mean((2, 3))], 1) + LEAST) / level
        channels = torch.full_like(level, images.shape[1])
        return torch.cat([level, relative, (contrast(images) / whole).flatten(1), channels], 1).log()


class TwoScales(Network):
    """Residual blocks on maps of a half and a quarter of the image's side, with an exit after each.

    With no bias and no normalisation, twice the image gives twice the answer: noise stronger than any in training is
    just the same noise on a flatter image. A grey image uses the weights for brightness alone.
    """

    basis: Tensor

    def __init__(self, width: int = 32, depth: int = 5, colour: bool = True) -> None:
        super().__init__(depth, width, colour)
        self.register_buffer("basis", OPPONENT.clone(), persistent=False)
        self.stem = nn.Parameter(torch.randn(width, 3, 6, 6) / 10)
        self.clipped = nn.Parameter(torch.randn(width, 3, 2, 2) / 10)
        self.level = nn.Parameter(torch.randn(2, width, 1, 1) * 0.3)
        self.blocks = nn.ModuleList(_Block(width, 2 * width) for _ in range(depth))
        self.heads = nn.ParameterList(torch.randn(12, width, 3, 3) / 100 for _ in range(depth))

    def start(self, inputs: Noisy) -> State:
        images, level, _ = inputs
        channels = images.shape[1]
        # Repeating the last line would turn its noise into stripes, which look like part of the picture.
        mode = "reflect" if min(images.shape[2:]) > 3 else "replicate"
        inner = F.pad(images, (0, -images.shape[3] % 4, 0, -images.shape[2] % 4), mode=mode)
        # Kernels that sum to zero see contrast alone, so faint noise is not lost beside the brightness.
        kernels = self._mixed(self.stem - self.stem.mean((2, 3), keepdim=True), channels, 1)
        # Noise that was clipped no longer averages to zero, so the pixels at black and at white are pointed out.
        ends = ((inner == 1).to(inner.dtype) - (inner == 0).to(inner.dtype)) * level
        hints = F.pad(self._mixed(self.clipped, channels, 1), (2, 2, 2, 2))
        # One convolution of stride 2, done on 2 x 2 cells, which is several times faster with so few channels.
        cells = F.pixel_unshuffle(F.pad(torch.cat([inner, ends], 1), (2, 2, 2, 2), mode="replicate"), 2)
        cells = cells.contiguous(memory_format=torch.channels_last)
        fine = F.conv2d(cells, F.pixel_unshuffle(torch.cat([kernels, hints], 1), 2))
        return State((inputs, fine.add_(self.level[channels // 3] * level)))

    def step(self, t: int, state: State, convolve: Convolve = everywhere) -> State:
        noisy, *maps = state.rows
        return State((noisy, *self.blocks[t](convolve, *maps)))

    def read(self, t: int, state: State) -> Tensor:
        noisy, fine, _ = state.rows
        return self.cleaned(t, noisy.images, fine)

    def cleaned(self, t: int, images: Tensor, fine: Tensor, padding: int = 1) -> Tensor:
        """Subtract from `images` the noise that the head of exit `t` reads in their `fine` map."""
        _, channels, height, width = images.shape
        kernels = self._mixed(self.heads[t].unflatten(0, (3, 4)), channels, 0).flatten(0, 1)
        noise = F.pixel_shuffle(F.conv2d(fine, kernels, padding=padding), 2)
        return images - noise[:, :, :height, :width]

    def _mixed(self, kernels: Tensor, channels: int, axis: int) -> Tensor:
        """Convert `kernels`, whose `axis` is in the opponent basis, to grey or to red, green and blue."""
        if channels == 1:
            return kernels.narrow(axis, 0, 1)
        return (kernels.movedim(axis, -1) @ self.basis).movedim(-1, axis)


class _Block(nn.Module):
    """A residual block on both scales. Without its gains and its leak, Muon's noisy steps silence a branch for good."""

    def __init__(self, fine: int, coarse: int) -> None:
        super().__init__()
        self.fine_in = _convolution(fine, fine)
        self.fine_out = _convolution(fine, fine)
        self.coarse_in = _convolution(coarse, coarse)
        self.coarse_out = _convolution(coarse, coarse)
        self.down = nn.Conv2d(fine, coarse, 2, 2, bias=False)
        self.up = nn.ConvTranspose2d(coarse, fine, 2, 2, bias=False)
        self.fine_gain = nn.Parameter(torch.full((fine,), 0.5))
        self.coarse_gain = nn.Parameter(torch.full((coarse,), 0.5))
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, convolve: Convolve, fine: Tensor, coarse: Tensor | None = None) -> tuple[Tensor, Tensor]:
        def added(stream: Tensor, last: nn.Conv2d, gain: Tensor, branch: Tensor) -> Tensor:
            return convolve(F.leaky_relu_(branch, LEAK), last.weight * gain[:, None, None, None], False).add_(stream)

        hidden = F.leaky_relu_(convolve(fine, self.fine_in.weight, True), LEAK)
        lower: Tensor = self.down(hidden) if coarse is None else self.down(hidden).add_(coarse)
        lower = added(lower, self.coarse_out, self.coarse_gain, convolve(lower, self.coarse_in.weight, True))
        return added(fine, self.fine_out, self.fine_gain, self.up(lower).add_(hidden)), lower


class DnCNN(Network):
    """DnCNN, for grey images only, and blind: the noise level reaches the policy, but not the layers.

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
    """A DnCNN that shows its policy three maps: the noisy image, the predicted noise, and their difference."""

    def observe(self, t: int, state: State, output: Tensor) -> Tensor:
        noisy = state.rows[0].images
        return torch.cat([noisy, noisy - output, output], 1)


def convolutional_scorer(width: int = 64) -> nn.Module:
    """Build the network that all exits share, from the maps of `PublishedDnCNN` to the logit of stopping."""
    shrinking = (nn.Sequential(_layer(channels, width), nn.MaxPool2d(2)) for channels in (3, width))
    return nn.Sequential(
        *shrinking, _convolution(width, width), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 1)
    )


def _layer(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(_convolution(inputs, outputs), nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))


def _convolution(inputs: int, outputs: int) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
