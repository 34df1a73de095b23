"""A short training run with all that a captured step could get wrong."""

import random
from functools import partial

import torch
from torch import nn
from torch.optim.lr_scheduler import CosineAnnealingLR
from training.toys import Chain, points

import haltwise as hw

#: Factors on the loss that no graph can hold.
FAULTS = {
    "waits": lambda value, progress: 1 + value.item(),
    "branches": lambda value, progress: 2 if progress < 0.5 else 1,
    "draws": lambda value, progress: 1 + random.random(),
}
DECAYING = hw.objectives.DeepSupervision([1, 2], schedule=hw.objectives.linear_decay)
STEPS = 12


def trained(objective=DECAYING, fault=None, device="cpu", **settings):
    """Train with dropout, batch normalisation, an unused weight and two shapes. Gives the weights and the losses."""
    model = Chain(dropout=0.2)
    model.blocks[0].append(nn.BatchNorm1d(16))
    model.unused = nn.Linear(1, 1)

    def loss(batch, progress):
        value = objective(hw.losses.per_exit(model(batch[0]), batch[1], hw.losses.cross_entropy), progress)
        return value * FAULTS[fault](value, progress) if fault else value

    sgd = partial(torch.optim.SGD, momentum=0.9, nesterov=True, weight_decay=0.1)
    recipe = hw.Recipe(
        steps=STEPS, lr=0.05, optimizer=sgd, schedule=CosineAnnealingLR, clip=1, every=4, device=device, **settings
    )
    history = hw.train(model, loss, lambda step: points(6 if step % 3 else 10, step), recipe)
    return model.state_dict(), [report["loss"] for report in history]
