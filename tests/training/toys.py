"""A small staged model and data for it."""

import torch
from torch import nn

import haltwise as hw


class Chain(hw.Staged):
    def __init__(self, exits=3, dropout=0.0, seed=0):
        super().__init__(exits)
        torch.manual_seed(seed)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(16 if t else 4, 16), nn.Tanh(), nn.Dropout(dropout)) for t in range(exits)
        )
        self.heads = nn.ModuleList(nn.Linear(16, 2) for _ in range(exits))

    def start(self, inputs):
        return hw.State(inputs)

    def step(self, t, state):
        return hw.State(self.blocks[t](state.rows))

    def read(self, t, state):
        return self.heads[t](state.rows)


def points(rows=64, seed=0):
    x = torch.randn(rows, 4, generator=torch.Generator().manual_seed(seed))
    return x, (x[:, 0] + x[:, 1] > 0).long()


def mean_loss(model):
    return lambda batch, progress: hw.losses.per_exit(model(batch[0]), batch[1], hw.losses.cross_entropy).mean()


def weights(model):
    return nn.utils.parameters_to_vector(model.parameters()).detach().cpu()
