"""The optimisers and the length of an encoder's training on a GPU."""

import math
from collections import defaultdict

import torch
from torch import nn
from torch.optim import Optimizer

from haltwise.students.stream import TextStream
from haltwise.training.muon import Muon
from haltwise.training.recipe import Recipe

#: The rates of the pretrained layers, of the token table, and of the heads and projections.
RATE = 2e-4
TOKEN_RATE = 5e-4
HEAD_RATE = 2e-3
#: No step is quicker than this.
STEP_SECONDS = 2e-3
FEWEST_STEPS = 20


def gpu_recipe(stream: TextStream, seconds: float) -> Recipe:
    """Plan more steps than fit into the `seconds`. The trainer's pace skips the excess, so nothing has to be timed."""
    return Recipe(
        steps=max(min(stream.steps, int(seconds / STEP_SECONDS)), FEWEST_STEPS),
        lr=RATE,
        optimizer=_optimizers,
        clip=1.0,
        device=stream.teacher.device,
        precision=stream.teacher.precision,
        captured=True,
    )


def _optimizers(named: list[tuple[str, nn.Parameter]], lr: float) -> list[Optimizer]:
    """Give the layers' matrices to Muon, at the rates that make its steps as large as AdamW's, and AdamW the rest."""
    muon, adam = defaultdict(list), defaultdict(list)
    for name, weight in named:
        if not name.startswith("student.model."):
            adam[HEAD_RATE].append(weight)
        elif name.startswith("student.model.layers.") and weight.ndim == 2:
            muon[0.2 * math.sqrt(max(weight.shape)) * lr].append(weight)
        else:
            adam[TOKEN_RATE if name == "student.model.tokens.weight" else lr].append(weight)
    matrices, others = ([{"params": own, "lr": rate} for rate, own in each.items()] for each in (muon, adam))
    return [Muon(matrices, lr), torch.optim.AdamW(others, fused=True)]
