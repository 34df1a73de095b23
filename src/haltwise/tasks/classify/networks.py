"""Networks that haltwise defines itself. A saved model holds all their weights, which exist nowhere else."""

from torch import nn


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


BUILT_IN: dict[str, type[nn.Module]] = {"demo-cnn": DemoCNN}
