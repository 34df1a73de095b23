"""Staged models that are not classifiers, to show that the core fits the other tasks."""

import torch
import torch.nn.functional as F
from torch import nn

import haltwise as hw


class Small(hw.Policy):
    """Stops once the first feature is below `limit` at two exits in a row, so it needs its memory."""

    def __init__(self, limit):
        super().__init__()
        self.limit = limit

    def forward(self, t, features, memory):
        small = features[:, 0] < self.limit
        return small & (memory["small"] if memory else False), {"small": small}


class Ragged(hw.Staged):
    """Gradient steps towards the mean of each row's own number of points, as in few-shot learning."""

    def __init__(self):
        super().__init__(exits=8)
        self.rows_seen = []

    def start(self, inputs):
        points, real = inputs
        # The shared rates are as many as the rows of the tests' batch, which would fool a guess from shapes.
        return hw.State({"task": (points, real), "estimate": [torch.zeros(len(points), 2)]}, torch.full((8,), 0.6))

    def gradient(self, state):
        (points, real), [estimate] = state.rows["task"], state.rows["estimate"]
        return ((estimate[:, None] - points) * real[..., None]).sum(1) / real.sum(1, keepdim=True)

    def step(self, t, state):
        self.rows_seen.append(len(state.rows["estimate"][0]))
        estimate = state.rows["estimate"][0] - state.shared[t] * self.gradient(state)
        return hw.State({**state.rows, "estimate": [estimate]}, state.shared)

    def read(self, t, state):
        return state.rows["estimate"][0]

    def observe(self, t, state, output):
        return self.gradient(state).norm(dim=1, keepdim=True)


def ragged():
    torch.manual_seed(0)
    real = torch.arange(5) < torch.randint(1, 6, (8, 1))
    points = torch.randn(8, 5, 2) * torch.logspace(-2, 2, 8)[:, None, None]
    return Ragged(), (points.masked_fill(~real[..., None], 1e6), real), Small(0.05)


class Tiled(hw.Staged):
    """Blurs tiles that carry a halo, of which each step uses up one pixel."""

    TILE, HALO = 4, 5

    def __init__(self):
        super().__init__(exits=self.HALO)
        self.blur = nn.AvgPool2d(3, stride=1)
        self.rows_seen = []

    @classmethod
    def tiles(cls, image):
        side = cls.TILE + 2 * cls.HALO
        return F.pad(image, (cls.HALO,) * 4).unfold(0, side, cls.TILE).unfold(1, side, cls.TILE).flatten(0, 1)

    def start(self, inputs):
        return hw.State(inputs)

    def step(self, t, state):
        self.rows_seen.append(len(state.rows))
        return hw.State(self.blur(state.rows))

    def read(self, t, state):
        halo = self.HALO - t - 1
        return state.rows[:, halo : halo + self.TILE, halo : halo + self.TILE]

    def observe(self, t, state, output):
        return output.flatten(1).std(1, keepdim=True)


def noisy_image():
    torch.manual_seed(0)
    return torch.randn(8, 16) * torch.logspace(-1, 0.3, 16)


def tiled():
    return Tiled(), Tiled.tiles(noisy_image()), Small(0.05)
