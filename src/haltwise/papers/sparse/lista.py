"""Learned ISTA (Gregor and LeCun), in the form of Chen et al.: x <- shrink(W1 b + W2 x), with untied layers."""

import torch
from torch import Tensor, nn

from haltwise.core.staged import Staged, State
from haltwise.papers.sparse.problems import Sensing, log_power

KNOTS = 6


def shrink(values: Tensor, threshold: Tensor) -> Tensor:
    """Apply the paper's soft threshold, whose sign is smoothed."""
    return (2.5 * values).tanh() * (values.abs() - threshold).relu()


class DenseLista(Staged):
    """LISTA as published, which learns every entry of W1 and W2, starting from ISTA. A policy sees b, b - A x and x."""

    matrix: Tensor

    def __init__(self, matrix: Tensor, steps: int) -> None:
        super().__init__(steps)
        penalty = 0.1
        curvature = 3.0
        self.register_buffer("matrix", matrix)
        kept = torch.eye(matrix.shape[1]).to(matrix) - matrix.T @ matrix / curvature
        self.w1 = nn.ParameterList((matrix.T / curvature).contiguous() for _ in range(steps))
        self.w2 = nn.ParameterList(kept.clone() for _ in range(steps))
        self.thresholds = nn.Parameter(torch.full((steps,), penalty / curvature))

    def start(self, inputs: Tensor) -> State:
        return State((inputs.new_zeros(len(inputs), self.matrix.shape[1]), inputs))

    def step(self, t: int, state: State) -> State:
        x, b = state.rows
        return State((shrink(b @ self.w1[t].T + x @ self.w2[t].T, self.thresholds[t]), b))

    def read(self, t: int, state: State) -> Tensor:
        x: Tensor = state.rows[0]
        return x

    def observe(self, t: int, state: State, output: Tensor) -> Tensor:
        x, b = state.rows
        return torch.cat([b, b - x @ self.matrix.T, x], 1)


class Lista(Staged):
    """LISTA with W1 and W2 held to matrices that share the singular vectors of A.

    Nothing in the problem prefers other directions, so little is lost, and a layer has 14 numbers to learn,
    whatever the size of A: W1 = D V diag(gain) U^T and W2 = keep - D V diag(feedback) V^T, with `gain` and `feedback`
    smooth in the singular value. It starts as ISTA on the whitened problem, with a falling threshold.
    Without `rescale`, rows keep their own size, as in the paper.
    """

    features = 5
    curves: Tensor
    whitening: Tensor
    balance: Tensor

    def __init__(self, sensing: Sensing, steps: int, rescale: bool = True) -> None:
        super().__init__(steps)
        self.sensing = sensing
        self.rescale = rescale
        values = sensing.values
        whitening = values / (values.square() + values.square().mean() / 50)
        # Triangles that interpolate between knots, evenly spaced in the share of a direction that whitening restores.
        place = (KNOTS - 1) * (values / (values + values.mean())) ** 0.5
        self.register_buffer("curves", (1 - (place - torch.arange(KNOTS).to(place)[:, None]).abs()).relu())
        self.register_buffer("whitening", whitening)
        self.register_buffer("balance", ((whitening * values) @ sensing.right.square()).reciprocal())
        # A step of 1 would undo each entry's own error. Where few entries are measured, that overshoots.
        pace = min(1.0, 1.8 / float(self.balance.mean()))
        self.pace = nn.Parameter(torch.full((steps, 1), pace).log().repeat(1, KNOTS))
        self.leak = nn.Parameter(torch.zeros(steps, KNOTS))
        self.keep = nn.Parameter(torch.zeros(steps))
        self.log_thresholds = nn.Parameter(torch.linspace(-1.2, -3.5, steps))

    def weights(self, t: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Compute the gain (rank,), feedback (rank,), keep and threshold of layer `t`."""
        gain = self.whitening * (self.pace[t] @ self.curves).exp()
        # These two upset the fixed point, so they learn at a third of the rate.
        feedback = gain * self.sensing.values * (1 + self.leak[t] @ self.curves / 3)
        return gain, feedback, 1 + self.keep[t] / 3, self.log_thresholds[t].exp()

    def start(self, inputs: Tensor) -> State:
        if self.rescale:
            y, scale = self.sensing.project(inputs)
        else:
            y = inputs @ self.sensing.left
            scale = inputs.new_ones(len(inputs), 1)
        zeros = y.new_zeros(len(y), self.sensing.right.shape[1])
        return State((zeros, zeros, torch.zeros_like(y), y, scale))

    def step(self, t: int, state: State) -> State:
        u, _, projected, y, scale = state.rows
        gain, feedback, keep, threshold = self.weights(t)
        new = shrink(keep * u + self.balance * ((gain * y - feedback * projected) @ self.sensing.right), threshold)
        return State((new, u, new @ self.sensing.right.T, y, scale))

    def read(self, t: int, state: State) -> Tensor:
        return self.sensing.signals(state.rows[0], state.rows[-1])

    def observe(self, t: int, state: State, output: Tensor) -> Tensor:
        u, previous, projected, y, _ = state.rows
        residual = y - self.sensing.values * projected
        powers = map(log_power, (y, residual, residual * self.whitening, u - previous))
        return torch.cat([*powers, (u != 0).to(u.dtype).mean(1, keepdim=True)], 1)
