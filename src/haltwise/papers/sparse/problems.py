"""The problem b = A x + noise: the matrix in the solvers' units, simulated measurements, and measures of error."""

import math
from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor, nn
from torch.linalg import vector_norm

#: The mean square of a signal's entries in the solvers' units. It is that of the paper's signals.
POWER = 0.1


class Sensing(nn.Module):
    """A `matrix` (m, n), factored as `left` diag(`values`) `right` diag(`norms`): the thin SVD of its unit columns.

    A solver sees y = `left`^T b / scale, and estimates u = `norms` x / scale, so that y = `values` (`right` u) + noise.
    Each row has its own scale, which makes the answer to 1000 b exactly 1000 times the answer to b.
    """

    matrix: Tensor
    left: Tensor
    values: Tensor
    right: Tensor
    norms: Tensor

    def __init__(self, **parts: Tensor) -> None:
        super().__init__()
        for name in ("matrix", "left", "values", "right", "norms"):
            self.register_buffer(name, parts[name].float().contiguous())

    @classmethod
    def of(cls, matrix: Tensor) -> Self:
        norms = vector_norm(matrix, dim=0, dtype=torch.float64)
        if norms.max() < 1.0001 * norms.min():
            norms = norms.mean(0, keepdim=True)  # One number broadcasts, and spares the solvers work on every entry.
        left, values, right = torch.linalg.svd(matrix / norms, full_matrices=False)
        return cls(matrix=matrix, left=left, values=values, right=right, norms=norms)

    def project(self, b: Tensor) -> tuple[Tensor, Tensor]:
        """Bring `b` into the solvers' units: y (rows, rank), and the scale (rows, 1), which is zero if b is."""
        y = b @ self.left
        # Weighed so that neither one dominant direction of the matrix nor the noise in its weak ones sets the scale.
        weights = (self.values.square() + self.values.square().mean() / 2).rsqrt()
        weights = weights / (vector_norm(weights * self.values) * POWER**0.5)
        scale = vector_norm(y * weights, dim=1, keepdim=True, dtype=torch.float64).to(y.dtype)
        return divide(y, scale), scale

    def signals(self, u: Tensor, scale: Tensor) -> Tensor:
        return u * (scale / self.norms)

    def ridge(self, b: Tensor, penalty: float) -> Tensor:
        """Estimate the signals by ridge regression, which is linear and knows nothing of sparsity."""
        return (b @ self.left * self.values / (self.values.square() + penalty)) @ self.right / self.norms


def with_doubles(device: torch.device) -> torch.device:
    """Return `device`, or the CPU in place of one that lacks the double precision in which norms are taken."""
    return torch.device("cpu") if device.type == "mps" else device


def divide(values: Tensor, scale: Tensor) -> Tensor:
    return values / torch.where(scale > 0, scale, 1)


def log_power(values: Tensor) -> Tensor:
    """Compute the logarithm (rows, 1) of each row's mean square, finite also at zero."""
    return (values.square().mean(1, keepdim=True) + 1e-12).log()


#: Errors below -80 dB are rounding, and count as equal.
EXACT = 1e-8


def paper_matrix(m: int = 250, n: int = 500, condition: float = 5.0) -> Tensor:
    """Draw the paper's matrix: Gaussian singular vectors, log-spaced singular values, then columns of unit norm."""
    left, _, right = torch.linalg.svd(torch.randn(m, n, dtype=torch.float64), full_matrices=False)
    matrix = left * torch.logspace(0, -math.log10(condition), min(m, n), dtype=torch.float64) @ right
    unit: Tensor = matrix / vector_norm(matrix, dim=0)
    return unit.float()


def paper_signals(rows: int, n: int = 500, density: float = 0.1) -> Tensor:
    return torch.randn(rows, n) * (torch.rand(rows, n) < density)


def measure(matrix: Tensor, signals: Tensor, snr: Sequence[float]) -> Tensor:
    """Simulate measurements (rows, m) with white noise. Rows take the signal-to-noise ratios `snr`, in dB, in turn."""
    clean = signals @ matrix.T
    ratios = clean.new_tensor(list(snr))[torch.arange(len(clean)) % len(snr), None]
    spread = clean.double().std(1, keepdim=True).to(clean.dtype)
    return clean + spread * 10 ** (-ratios / 20) * torch.randn_like(clean)


def energy(values: Tensor) -> Tensor:
    """Compute each row's sum of squares, in double precision, which holds any single-precision scale."""
    norms: Tensor = vector_norm(values, dim=1, dtype=torch.float64)
    return norms.square()


def decibels(estimates: Tensor, signals: Tensor) -> Tensor:
    """Compute each row's error (rows,) in dB, relative to its own signal."""
    power = energy(signals).clamp(min=1e-200)
    return (10 * (energy(estimates - signals) / power + EXACT).log10()).float()


def capped_decibels(estimates: Tensor, signals: Tensor) -> Tensor:
    """Compute `decibels`, with a diverged answer counted as no answer.

    Such an answer is not returned, and must not outweigh the others.
    """
    return decibels(estimates, signals).nan_to_num(0).clamp(max=0)


def nmse(estimates: Tensor, signals: Tensor) -> float:
    """Compute the error in dB of all rows together: a ratio of means, so the worst rows weigh most."""
    return 10 * math.log10(float(energy(estimates - signals).sum() / energy(signals).sum()) + EXACT)
