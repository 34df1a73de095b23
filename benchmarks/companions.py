"""What companions add to one training step of ResNet-18: python benchmarks/companions.py"""

import argparse
import copy
from statistics import median, quantiles

import torch
import torch.nn.functional as F
from cases import record
from torch import nn

import haltwise as hw
from haltwise.runtimes.timing import benchmark

#: Row name: image side, classes, batch size.
CASES = {"imagenet-224px-batch-16": (224, 1000, 16), "cifar-32px-batch-32": (32, 10, 32)}


def normed(inputs, outputs, size, stride):
    return nn.Sequential(nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs))


class Residual(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        stride = outputs // inputs
        self.body = nn.Sequential(normed(inputs, outputs, 3, stride), nn.ReLU(True), normed(outputs, outputs, 3, 1))
        self.skip = nn.Identity() if stride == 1 else normed(inputs, outputs, 1, stride)

    def forward(self, x):
        return self.body(x).add_(self.skip(x)).relu_()


def resnet18(side, classes):
    """With the usual lighter stem for small images."""
    if side > 64:
        stem = nn.Sequential(normed(3, 64, 7, 2), nn.ReLU(True), nn.MaxPool2d(3, 2, 1))
    else:
        stem = nn.Sequential(normed(3, 64, 3, 1), nn.ReLU(True))
    widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
    blocks = map(Residual, widths, widths[1:])
    return nn.Sequential(stem, *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, classes))


def stepper(model, loss):
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4, momentum=0.9, weight_decay=1e-4)

    def step(batch):
        optimizer.zero_grad()
        loss(model(batch[0]), batch[1]).backward()
        optimizer.step()

    return step


def measure(side, classes, batch_size, steps, device):
    torch.manual_seed(0)
    images = torch.randn(batch_size, 3, side, side, device=device)
    labels = torch.randint(classes, (batch_size,), device=device)
    plain = resnet18(side, classes).to(device)
    supervised = hw.attach(copy.deepcopy(plain), images[:2])
    objective = hw.objectives.DeepSupervision(alpha=0.3)

    def deep_loss(outputs, labels):
        return objective(hw.losses.per_exit(outputs, labels, hw.losses.cross_entropy))

    steppers = {"plain": stepper(plain, F.cross_entropy), "supervised": stepper(supervised, deep_loss)}
    seconds = benchmark(steppers, [(images, labels)] * steps, device)
    added = [100 * (ours / base - 1) for base, ours in zip(seconds["plain"], seconds["supervised"], strict=True)]
    low, middle, high = quantiles(added)
    row = {f"{name}_ms": 1000 * median(values) for name, values in seconds.items()}
    row |= {"added_percent": middle, "lower_quartile": low, "upper_quartile": high}
    return {"companions": len(supervised.heads)} | {name: round(value, 1) for name, value in row.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    table = {name: measure(*case, options.steps, torch.device(options.device)) for name, case in CASES.items()}
    command = f"python benchmarks/companions.py --steps {options.steps} --device {options.device}"
    record("companions", command, table, options.device)


if __name__ == "__main__":
    main()
