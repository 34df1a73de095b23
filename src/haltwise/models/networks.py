"""Networks that haltwise defines itself. A saved model holds all their weights, which exist nowhere else."""

import math
from collections.abc import Sequence
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from haltwise.models.attached import Attached, attach
from haltwise.models.blocks import Tap
from haltwise.models.heads import Head


class DemoCNN(nn.Sequential):
    """Six convolutions for grey images of 28 x 28 pixels in ten classes."""

    def __init__(self) -> None:
        super().__init__()
        widths = (1, 24, 48, 64, 96, 96, 96)
        for depth in range(1, len(widths)):
            block = [
                nn.Conv2d(widths[depth - 1], widths[depth], 3, padding=1, bias=False),
                nn.BatchNorm2d(widths[depth]),
            ]
            pool = [nn.MaxPool2d(2)] if depth in (1, 3) else []
            self.add_module(f"block{depth}", nn.Sequential(*block, nn.ReLU(inplace=True), *pool))
        self.add_module("classifier", nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(widths[-1], 10)))


class Recogniser(nn.Module):
    """One of the papers' networks, for square images of `side`. `width` scales its channels.

    `blocks` is its layers in order. The paper puts companions after those named in `tapped`.
    """

    tapped: ClassVar[Sequence[str]]
    #: The side that it was designed for, and the least that it takes.
    usual_side: ClassVar[int]
    least_side: ClassVar[int]

    def __init__(self, class_names: Sequence[str], channels: int, side: int, width: float = 1.0) -> None:
        super().__init__()
        self.arguments = {"class_names": list(class_names), "channels": channels, "side": side, "width": width}
        self.class_names = list(class_names)
        self.shape = (channels, side, side)
        self.width = width
        self.normalise = Normalise(channels)
        self.blocks = nn.Sequential()
        for name, layers in self.layers(channels, side, len(class_names)).items():
            self.blocks.add_module(name, nn.Sequential(*layers))
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d):
                nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")
            if isinstance(layer, nn.Conv2d | nn.Linear) and layer.bias is not None:
                nn.init.zeros_(layer.bias)

    def layers(self, channels: int, side: int, classes: int) -> dict[str, list[nn.Module]]:
        raise NotImplementedError

    def companion(self, tap: Tap) -> nn.Module:
        return Flat(tap, len(self.class_names))

    def forward(self, images: Tensor) -> Tensor:
        scores: Tensor = self.blocks(self.normalise(images))
        return scores

    def supervised(self) -> Attached:
        """Attach the paper's companion classifiers to this network."""
        example = next(self.parameters()).new_zeros(2, *self.shape)
        attached = attach(self, example, blocks=[f"blocks.{name}" for name in self.tapped])
        attached.heads = nn.ModuleList(map(self.companion, attached.taps[:-1])).to(example.device)
        return attached.eager()

    def scaled(self, *widths: int) -> list[int]:
        return [max(round(self.width * width), 2) for width in widths]


class MnistCnn(Recogniser):
    """The paper gives no padding. Here there is none."""

    tapped = ("conv1", "conv2")
    usual_side = 28
    least_side = 16

    def layers(self, channels: int, side: int, classes: int) -> dict[str, list[nn.Module]]:
        first, second, dense = self.scaled(32, 64, 500)
        left = ((side - 4) // 2 - 4) // 2
        return {
            "conv1": [nn.Conv2d(channels, first, 5), nn.MaxPool2d(2), nn.ReLU()],
            "conv2": [nn.Conv2d(first, second, 5), nn.MaxPool2d(2), nn.ReLU()],
            "dense": [nn.Flatten(), nn.Linear(second * left**2, dense), nn.ReLU(), nn.Dropout(0.5)],
            "classifier": [nn.Linear(dense, classes)],
        }


class NetworkInNetwork(Recogniser):
    """Lin, Chen and Yan (2014), as in the code of deeply-supervised nets: companions come before the ReLU."""

    tapped = ("conv1", "conv2", "conv3")
    usual_side = 32
    least_side = 8

    def layers(self, channels: int, side: int, classes: int) -> dict[str, list[nn.Module]]:
        wide, middle, narrow = self.scaled(192, 160, 96)

        def perceptron(hidden: int, outputs: int) -> list[nn.Module]:
            return [nn.ReLU(), nn.Conv2d(wide, hidden, 1), nn.ReLU(), nn.Conv2d(hidden, outputs, 1)]

        def pooling() -> list[nn.Module]:
            # A narrower net has fewer features to spare.
            return [nn.MaxPool2d(3, 2, ceil_mode=True), nn.ReLU(), nn.Dropout(0.5 * min(self.width, 1))]

        return {
            "conv1": [nn.Conv2d(channels, wide, 5, padding=2)],
            "mlp1": [*perceptron(middle, narrow), *pooling()],
            "conv2": [nn.Conv2d(narrow, wide, 5, padding=2)],
            "mlp2": [*perceptron(wide, wide), *pooling()],
            "conv3": [nn.Conv2d(wide, wide, 3, padding=1)],
            "classifier": [*perceptron(wide, classes), nn.AdaptiveAvgPool2d(1), nn.Flatten()],
        }


class AlexNet8(Recogniser):
    """Five convolutions and three dense layers, in one column and without local response normalisation."""

    tapped: ClassVar[Sequence[str]] = ("conv2", "conv4")
    usual_side = 227
    least_side = 67
    #: The convolutions that a second one of the same width follows.
    doubled: ClassVar[Sequence[int]] = ()

    def layers(self, channels: int, side: int, classes: int) -> dict[str, list[nn.Module]]:
        widths = [channels, *self.scaled(96, 256, 384, 384, 256)]
        [dense] = self.scaled(4096)
        found: dict[str, list[nn.Module]] = {}
        for k, (kernel, stride) in enumerate([(11, 4), (5, 1), (3, 1), (3, 1), (3, 1)], 1):
            padding = kernel // 2 if stride == 1 else 0
            found[f"conv{k}"] = [nn.Conv2d(widths[k - 1], widths[k], kernel, stride, padding), nn.ReLU()]
            if k in self.doubled:
                found[f"conv{k}b"] = [nn.Conv2d(widths[k], widths[k], 3, padding=1), nn.ReLU()]
            if k in (1, 2, 5):
                found[f"pool{k}"] = [nn.MaxPool2d(3, 2)]
        left = ((side - 11) // 4 + 1 - 7) // 8
        for k, inputs in ((6, widths[5] * left**2), (7, dense)):
            found[f"dense{k}"] = [nn.Flatten(), nn.Linear(inputs, dense), nn.ReLU(), nn.Dropout(0.5)]
        return found | {"classifier": [nn.Linear(dense, classes)]}

    def companion(self, tap: Tap) -> nn.Module:
        return Head(tap, len(self.class_names))


class AlexNet11(AlexNet8):
    """The paper gives no shapes for the three added convolutions. Here the last three are each followed by a twin."""

    tapped = ("conv2", "conv3b", "conv4b")
    doubled = (3, 4, 5)


class Vgg16(Recogniser):
    """With batch normalisation, and the six internal classifiers of Shallow-Deep Networks."""

    tapped = ("conv2", "conv4", "conv6", "conv7", "conv9", "conv10")
    usual_side = 32
    least_side = 32

    def layers(self, channels: int, side: int, classes: int) -> dict[str, list[nn.Module]]:
        widths = [channels, *self.scaled(64, 64, 128, 128, 256, 256, 256, 512, 512, 512, 512, 512, 512)]
        found: dict[str, list[nn.Module]] = {}
        for k in range(1, 14):
            convolution = nn.Conv2d(widths[k - 1], widths[k], 3, padding=1, bias=False)
            pool = [nn.MaxPool2d(2)] if k in (2, 4, 7, 10, 13) else []
            found[f"conv{k}"] = [convolution, nn.BatchNorm2d(widths[k]), nn.ReLU(inplace=True), *pool]
        first, second = self.scaled(2048, 1024) if side >= 64 else self.scaled(512, 512)
        dense = [nn.Flatten(), nn.Linear(widths[-1] * (side // 32) ** 2, first), nn.ReLU(), nn.Dropout(0.5)]
        return found | {
            "dense": [*dense, nn.Linear(first, second), nn.Dropout(0.5)],
            "classifier": [nn.Linear(second, classes)],
        }

    def companion(self, tap: Tap) -> nn.Module:
        return MixedPool(tap, len(self.class_names))


class Normalise(nn.Module):
    """Changes nothing until its `mean` and `std` are set."""

    mean: Tensor
    std: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(channels, 1, 1))
        self.register_buffer("std", torch.ones(channels, 1, 1))

    def fit(self, images: Tensor) -> None:
        std, mean = torch.std_mean(images, (0, 2, 3), keepdim=True)
        self.mean.copy_(mean[0])
        self.std.copy_(std[0].clamp(min=1e-3))

    def forward(self, images: Tensor) -> Tensor:
        return (images - self.mean) / self.std


class Flat(nn.Module):
    """One linear layer on a whole map. So many inputs need a lower rate, and the `gain` has that effect."""

    def __init__(self, tap: Tap, classes: int) -> None:
        super().__init__()
        self.classifier = nn.Linear(math.prod(tap.shape), classes)
        self.gain = min(12 / math.prod(tap.shape) ** 0.5, 1)

    def forward(self, features: Tensor, mask: Tensor | None = None) -> Tensor:
        scores: Tensor = self.gain * self.classifier(features.flatten(1))
        return scores


class MixedPool(nn.Module):
    """A learned mix of max and average pooling to about 4 x 4, and one linear layer."""

    def __init__(self, tap: Tap, classes: int) -> None:
        super().__init__()
        channels, side, _ = tap.shape
        self.kernel = max(side // 4, 1)
        self.mix = nn.Parameter(torch.rand(()))
        self.classifier = nn.Linear(channels * (side // self.kernel) ** 2, classes)

    def forward(self, features: Tensor, mask: Tensor | None = None) -> Tensor:
        average = F.avg_pool2d(features, self.kernel)
        mixed = average + self.mix * (F.max_pool2d(features, self.kernel) - average)
        scores: Tensor = self.classifier(mixed.flatten(1))
        return scores


#: What `fit` trains from scratch.
RECOGNISERS: dict[str, type[Recogniser]] = {
    "mnist-cnn": MnistCnn,
    "nin": NetworkInNetwork,
    "alexnet8": AlexNet8,
    "alexnet11": AlexNet11,
    "vgg16": Vgg16,
}
BUILT_IN: dict[str, type[nn.Module]] = {"demo-cnn": DemoCNN, **RECOGNISERS}
