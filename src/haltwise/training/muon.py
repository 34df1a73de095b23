"""Muon (Jordan et al., 2024) for convolutions.

torch's own takes only matrices, and works in bfloat16, which most processors emulate at a crawl.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

#: Of the quintic that drives singular values towards 1, and how often it is applied.
COEFFICIENTS, ITERATIONS = (3.4445, -4.7750, 2.0315), 5


class Muon(Optimizer):
    """Nesterov momentum, whose every singular value is set to about 1 before the step."""

    def __init__(self, params: Any, lr: float, weight_decay: float = 0.0, momentum: float = 0.9) -> None:
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay, "momentum": momentum})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is None:
                    continue
                gradient, state = weight.grad.flatten(1), self.state[weight]
                velocity = state.setdefault("velocity", torch.zeros_like(gradient))
                velocity.lerp_(gradient, 1 - group["momentum"])
                update = orthogonalised(gradient.lerp(velocity, group["momentum"]))
                weight.mul_(1 - group["lr"] * group["weight_decay"])
                weight.sub_(update.reshape(weight.shape), alpha=group["lr"])


def orthogonalised(matrix: Tensor) -> Tensor:
    """Newton-Schulz iterations, done on the Gram matrix, which for a kernel is a ninth of the size."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalised(matrix.T).T
    a, b, c = COEFFICIENTS
    matrix = matrix / (matrix.norm() + 1e-20)
    gram = matrix @ matrix.T
    product = identity = torch.eye(len(gram), dtype=gram.dtype, device=gram.device)
    for _ in range(ITERATIONS):
        factor = torch.addmm(a * identity + b * gram, gram, gram, alpha=c)
        product, gram = factor @ product, factor @ gram @ factor
    return product @ matrix


def muon_and_adam(
    named: Sequence[tuple[str, nn.Parameter]], lr: float, *, weight_decay: float = 0.0, adam_share: float = 0.1
) -> list[Optimizer]:
    """Muon for the kernels of a network's `blocks`, and Adam, at `adam_share` of the rate, for all else."""
    hidden = [(name, weight) for name, weight in named if "blocks" in name.split(".") and weight.ndim > 1]
    rest = [(name, weight) for name, weight in named if name not in dict(hidden)]
    adam = torch.optim.Adam(rest, adam_share * lr, betas=(0.9, 0.99))
    return [Muon(hidden, lr, weight_decay), adam] if hidden else [adam]
