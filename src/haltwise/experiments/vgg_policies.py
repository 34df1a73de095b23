"""The three policies of VGG-stop. Each reads one exit at a time, so it can really stop."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from haltwise.core.staged import Staged, State
from haltwise.models.attached import Attached

#: The sides to which a policy's view of the image and of a feature map are pooled, and the size of the position code.
IMAGE, MAP, CODE = 8, 4, 20


class Watched(Staged):
    """`model`, showing its policies the class scores, then the pooled image, then the pooled feature map."""

    def __init__(self, model: Attached) -> None:
        super().__init__(model.exits)
        self.model, self.costs, self.training = model, model.costs, model.training

    def start(self, inputs: Tensor) -> State:
        inner = self.model.start(inputs)
        return State((inner.rows, F.adaptive_avg_pool2d(inputs, IMAGE).flatten(1)), inner.shared)

    def step(self, t: int, state: State) -> State:
        inner = self.model.step(t, State(state.rows[0], state.shared))
        return State((inner.rows, state.rows[1]), inner.shared)

    def read(self, t: int, state: State) -> Tensor:
        return self.model.read(t, State(state.rows[0], state.shared))

    def observe(self, t: int, state: State, output: Tensor) -> Tensor:
        if t == self.exits - 1:
            return output
        maps, _ = self.model.features(t, State(state.rows[0], state.shared))
        return torch.cat([output, state.rows[1], F.adaptive_avg_pool2d(maps, MAP).flatten(1)], 1)


def statistics(scores: Tensor) -> Tensor:
    """(rows, 3): the entropy, the top log-probability, and its lead over the second."""
    logs = scores.log_softmax(1)
    first, second = logs.topk(2).values.unbind(1)
    return torch.stack([-(logs.exp() * logs).sum(1), first, first - second], 1)


class FromStatistics(nn.Module):
    """Linear in the confidence statistics and the class scores."""

    def __init__(self, classes: int) -> None:
        super().__init__()
        self.classes, self.linear = classes, nn.Linear(classes + 3, 1)

    def forward(self, seen: Tensor) -> Tensor:
        scores = seen[:, : self.classes]
        logit: Tensor = self.linear(torch.cat([scores.softmax(1), statistics(scores)], 1))
        return logit


class FromScores(nn.Module):
    """A `perceptron`, which all exits share, on the class scores, their statistics, and a code for exit `t`."""

    code: Tensor

    def __init__(self, classes: int, perceptron: nn.Module, t: int) -> None:
        super().__init__()
        self.classes, self.perceptron, angles = classes, perceptron, t / 100 ** torch.linspace(0, 1, CODE // 2)
        self.register_buffer("code", torch.cat([angles.sin(), angles.cos()]))

    def forward(self, seen: Tensor) -> Tensor:
        scores = seen[:, : self.classes]
        logit: Tensor = self.perceptron(
            torch.cat([scores.softmax(1), statistics(scores), self.code.expand(len(seen), -1)], 1)
        )
        return logit


class FromMaps(nn.Module):
    """A convolution and a dense layer each for the image and the feature map; then a shared `perceptron`."""

    def __init__(self, classes: int, channels: tuple[int, int], width: int, perceptron: nn.Module) -> None:
        super().__init__()
        self.sizes, self.perceptron = (classes, channels[0] * IMAGE**2, channels[1] * MAP**2), perceptron
        self.branches = nn.ModuleList(
            nn.Sequential(
                nn.Unflatten(1, (inputs, side, side)),
                nn.Conv2d(inputs, width, 3, padding=1, bias=False),
                nn.BatchNorm2d(width),
                nn.ReLU(),
                nn.AdaptiveAvgPool2d(2),
                nn.Flatten(),
                nn.Linear(4 * width, 4 * width),
            )
            for inputs, side in zip(channels, (IMAGE, MAP), strict=True)
        )

    def forward(self, seen: Tensor) -> Tensor:
        scores, *maps = seen.split(self.sizes, 1)
        joined = [branch(each) for branch, each in zip(self.branches, maps, strict=True)]
        logit: Tensor = self.perceptron(torch.cat([*joined, statistics(scores)], 1))
        return logit


def scorers(kind: str, model: Attached, channels: int, width: float) -> list[nn.Module]:
    """One for each early exit, of the kind "statistics", "scores" or "maps"."""
    *taps, (classes,) = (tap.shape for tap in model.taps)

    def perceptron(inputs: int, *published: int) -> nn.Module:
        first, second = (max(round(width * size), 4) for size in published)
        hidden = nn.Linear(inputs, first), nn.ReLU(), nn.Dropout(0.2), nn.Linear(first, second), nn.ReLU()
        return nn.Sequential(*hidden, nn.Linear(second, 1))

    if kind == "statistics":
        return [FromStatistics(classes) for _ in taps]
    if kind == "scores":
        shared = perceptron(classes + 3 + CODE, 600, 300)
        return [FromScores(classes, shared, t) for t in range(len(taps))]
    branch = max(round(128 * width**2), 2)
    shared = perceptron(8 * branch + 3, 400, 200)
    return [FromMaps(classes, (channels, shape[0]), branch, shared) for shape in taps]
