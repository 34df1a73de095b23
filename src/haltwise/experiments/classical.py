"""Solvers with nothing to learn, to compare with."""

import torch
import torch.nn.functional as F
from torch import Tensor

from haltwise.core.staged import Staged, State


class Ista(Staged):
    """Proximal gradient steps of size 1 / `curvature` on |b - A x|^2 / 2 + `penalty` |x|_1. FISTA, with `momentum`."""

    matrix: Tensor

    def __init__(self, matrix: Tensor, steps: int, penalty: float, curvature: float, momentum: bool = False) -> None:
        super().__init__(steps)
        self.register_buffer("matrix", matrix)
        self.penalty, self.curvature, self.pushes = penalty, curvature, list[float]()
        pace = 1.0
        for _ in range(steps):
            following = (1 + (1 + 4 * pace**2) ** 0.5) / 2
            self.pushes.append(momentum * (pace - 1) / following)
            pace = following

    def start(self, inputs: Tensor) -> State:
        zeros = inputs.new_zeros(len(inputs), self.matrix.shape[1])
        return State((zeros, zeros, inputs))

    def step(self, t: int, state: State) -> State:
        before, ahead, b = state.rows
        x = F.softshrink(
            ahead + (b - ahead @ self.matrix.T) @ self.matrix / self.curvature, self.penalty / self.curvature
        )
        return State((x, x + self.pushes[t] * (x - before), b))

    def read(self, t: int, state: State) -> Tensor:
        x: Tensor = state.rows[0]
        return x


def on_support(matrix: Tensor, measurements: Tensor, signals: Tensor) -> Tensor:
    """Least squares on each signal's true support: a limit, which no solver is told."""
    estimates = torch.zeros_like(signals)
    for estimate, b, support in zip(estimates, measurements, signals != 0, strict=True):
        if support.any():
            estimate[support] = torch.linalg.lstsq(matrix[:, support], b).solution
    return estimates
