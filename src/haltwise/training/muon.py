"""Muon (Jordan et al., 2024) for convolutions.

torch's own takes only matrices, and works in bfloat16, which most processors emulate at a crawl.
"""

import math
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR
from torch.optim.optimizer import ParamsT

from haltwise.training.recipe import Recipe

#: The coefficients of the quintic that drives singular values towards 1, and how often it is applied.
COEFFICIENTS = (3.4445, -4.7750, 2.0315)
ITERATIONS = 5


class Muon(Optimizer):
    """Nesterov momentum, whose every singular value is set to about 1 before the step."""

    def __init__(self, params: ParamsT, lr: float, weight_decay: float = 0.0, momentum: float = 0.9) -> None:
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay, "momentum": momentum})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            # Kernels of one shape are orthogonalised together, since so small a product is all overhead.
            by_shape: dict[torch.Size, dict[Tensor, Tensor]] = defaultdict(dict)
            for weight in group["params"]:
                if weight.grad is not None:
                    by_shape[weight.shape][weight] = self._direction(weight, weight.grad.flatten(1), group["momentum"])
            for directions in by_shape.values():
                updates = orthogonalised(torch.stack(list(directions.values())))
                for weight, update in zip(directions, updates, strict=True):
                    weight.mul_(1 - group["lr"] * group["weight_decay"])
                    weight.sub_(update.reshape(weight.shape), alpha=group["lr"])

    def _direction(self, weight: Tensor, gradient: Tensor, momentum: float) -> Tensor:
        state = self.state[weight]
        if not state:
            state["velocity"] = torch.zeros_like(gradient)
        return gradient.lerp(state["velocity"].lerp_(gradient, 1 - momentum), momentum)


def orthogonalised(matrices: Tensor) -> Tensor:
    """Orthogonalise `matrices` (count, rows, columns) by Newton-Schulz iterations on their smaller Gram matrices."""
    _, rows, columns = matrices.shape
    if rows > columns:
        return orthogonalised(matrices.mT).mT
    a, b, c = COEFFICIENTS
    matrices = matrices / (torch.linalg.matrix_norm(matrices, keepdim=True) + 1e-20)
    for _ in range(ITERATIONS):
        # Made afresh each time, since carrying it along would let the rounding of TF32 grow.
        gram = matrices @ matrices.mT
        matrices = torch.baddbmm(matrices, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), matrices, beta=a)
    return matrices


def muon_and_adam(named: Sequence[tuple[str, nn.Parameter]], lr: float, decay: float = 0.05) -> list[Optimizer]:
    """Muon with weight `decay` for the kernels of a network's `blocks`, and Adam at a fifth of the rate for others."""
    hidden = [(name, weight) for name, weight in named if "blocks" in name.split(".") and weight.ndim > 1]
    adam = torch.optim.Adam([pair for pair in named if pair[0] not in dict(hidden)], 0.2 * lr, betas=(0.9, 0.99))
    return [Muon(hidden, lr, weight_decay=decay), adam] if hidden else [adam]


def triangle(optimizer: Optimizer, steps: int) -> LambdaLR:
    """A schedule whose rate rises for twenty steps, and then falls evenly to zero."""
    return LambdaLR(optimizer, lambda step: min((step + 1) / 20, 1) * (1 - step / steps))


def muon_recipe(steps: int, lr: float, batch_size: int = 8) -> Recipe:
    """The recipe with which small convolutional networks get furthest in little time."""
    every = min(math.ceil(steps / 4), 500)
    return Recipe(
        steps=steps, batch_size=batch_size, lr=lr, optimizer=muon_and_adam, schedule=triangle, clip=1.0, every=every
    )
