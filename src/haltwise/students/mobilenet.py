"""MobileNetV3-Large (Howard and others, 2019) for inference, and its ImageNet weights as a student needs them."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_weights

from haltwise.inference.errors import require
from haltwise.students.pretrained import MOBILENET, REVISIONS

#: What those weights expect of an image whose channels run from 0 to 1, and what they add to a variance.
MEAN = (0.485, 0.456, 0.406)
SPREAD = (0.229, 0.224, 0.225)
EPS = 1e-5
#: The side of the images that they were trained on, and the multiply-adds for each pixel.
SIDE = 224
PIXEL_WORK = 4300
STEM = 16
LAST_MAP = 960
FEATURES = 1280


class Sizes(NamedTuple):
    """The sizes of one block. `gate` is the width of its squeeze and excitation, or 0 if it has none."""

    kernel: int
    inner: int
    outputs: int
    gate: int
    stride: int


BLOCKS = (
    Sizes(3, 16, 16, 0, 1),
    Sizes(3, 64, 24, 0, 2),
    Sizes(3, 72, 24, 0, 1),
    Sizes(5, 72, 40, 24, 2),
    Sizes(5, 120, 40, 32, 1),
    Sizes(5, 120, 40, 32, 1),
    Sizes(3, 240, 80, 0, 2),
    Sizes(3, 200, 80, 0, 1),
    Sizes(3, 184, 80, 0, 1),
    Sizes(3, 184, 80, 0, 1),
    Sizes(3, 480, 112, 120, 1),
    Sizes(3, 672, 112, 168, 1),
    Sizes(5, 672, 160, 168, 2),
    Sizes(5, 960, 160, 240, 1),
    Sizes(5, 960, 160, 240, 1),
)
#: The first blocks use ReLU, and all others the hard swish.
RELU_BLOCKS = 6
#: The layers before this one work on large maps, whose gradients would take most of the time, and stay as they are.
FIRST_TUNED = 9


class Mean(nn.Module):
    """Averages each channel. Adaptive pooling might be exported with operators that only restore its strides."""

    def forward(self, values: Tensor) -> Tensor:
        return F.avg_pool2d(values, tuple(values.shape[2:]))


class Block(nn.Module):
    def __init__(self, inputs: int, sizes: Sizes, activation: nn.Module) -> None:
        super().__init__()
        kernel, inner, outputs, gate, stride = sizes
        self.widen = nn.Sequential(nn.Conv2d(inputs, inner, 1), activation) if inner != inputs else nn.Identity()
        self.filter = nn.Sequential(nn.Conv2d(inner, inner, kernel, stride, kernel // 2, groups=inner), activation)
        self.gate = None
        if gate:
            layers = [nn.Conv2d(inner, gate, 1), nn.ReLU(), nn.Conv2d(gate, inner, 1), nn.Hardsigmoid()]
            self.gate = nn.Sequential(Mean(), *layers)
        self.narrow = nn.Conv2d(inner, outputs, 1)
        self.is_residual = stride == 1 and inputs == outputs

    def forward(self, values: Tensor) -> Tensor:
        inner = self.filter(self.widen(values))
        if self.gate is not None:
            inner = inner * self.gate(inner)
        output: Tensor = self.narrow(inner)
        return values + output if self.is_residual else output


def network() -> nn.Sequential:
    """Build the layers from images to features (rows, `FEATURES`). Batch norms are part of the convolutions."""
    layers: list[nn.Module] = [nn.Conv2d(3, STEM, 3, 2, 1), nn.Hardswish()]
    width = STEM
    for index, sizes in enumerate(BLOCKS):
        layers.append(Block(width, sizes, nn.ReLU() if index < RELU_BLOCKS else nn.Hardswish()))
        width = sizes.outputs
    layers += [nn.Conv2d(width, LAST_MAP, 1), nn.Hardswish(), Mean()]
    layers += [nn.Conv2d(LAST_MAP, FEATURES, 1), nn.Hardswish(), nn.Flatten()]
    return nn.Sequential(*layers)


@torch.no_grad()
def load_imagenet_weights(layers: nn.Module) -> None:
    hub = require("huggingface_hub", f"Loading {MOBILENET}", "hf")
    weights = load_file(hub.hf_hub_download(MOBILENET, "model.safetensors", revision=REVISIONS[MOBILENET]))
    convolutions = [module for module in layers.modules() if isinstance(module, nn.Conv2d)]
    for convolution, (name, norm) in zip(convolutions, _names(weights), strict=True):
        weight = weights[f"{name}.weight"]
        bias = weights.get(f"{name}.bias")
        if norm is not None:
            parts = ("running_mean", "running_var", "weight", "bias")
            mean, variance, scale, shift = (weights[f"{norm}.{part}"] for part in parts)
            weight, bias = fuse_conv_bn_weights(weight, bias, mean, variance, EPS, scale, shift)
        convolution.load_state_dict({"weight": weight, "bias": bias})


def _names(weights: Mapping[str, Tensor]) -> Iterator[tuple[str, str | None]]:
    """Yield timm's name of each convolution, in the order in which they run, and of the batch norm that follows it."""
    yield "conv_stem", "bn1"
    for block in sorted({".".join(name.split(".")[:3]) for name in weights if name.startswith("blocks.")}):
        parts = ["conv", "conv_pw", "conv_dw", "se.conv_reduce", "se.conv_expand", "conv_pwl"]
        if block == "blocks.0.0":  # It does not widen, and calls its last layer what the others call their first.
            parts = ["conv_dw", "conv_pw"]
        norms = (f"{block}.bn{count}" for count in (1, 2, 3))
        for part in parts:
            if f"{block}.{part}.weight" in weights:
                yield f"{block}.{part}", None if part.startswith("se.") else next(norms)
    yield "conv_head", None
