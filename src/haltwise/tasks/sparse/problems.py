"""The problem of Chen et al. (2020), noisy measurements for any matrix, and the measures of error."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.linalg import vector_norm

#: Errors below -80 dB are rounding, and count as equal.
EXACT = 1e-8


def paper_matrix(m: int = 250, n: int = 500, condition: float = 5.0) -> Tensor:
    """Gaussian singular vectors, singular values spaced evenly in their logarithm, and then columns of unit norm."""
    left, _, right = torch.linalg.svd(torch.randn(m, n, dtype=torch.float64), full_matrices=False)
    matrix = left * torch.logspace(0, -math.log10(condition), min(m, n), dtype=torch.float64) @ right
    unit: Tensor = matrix / vector_norm(matrix, dim=0)
    return unit.float()


def paper_signals(rows: int, n: int = 500, density: float = 0.1) -> Tensor:
    return torch.randn(rows, n) * (torch.rand(rows, n) < density)


def measure(matrix: Tensor, signals: Tensor, snr: Sequence[float]) -> Tensor:
    """Measurements (rows, m) with white noise. The rows take the signal-to-noise ratios `snr`, in dB, in turn."""
    clean = signals @ matrix.T
    ratios = clean.new_tensor(list(snr))[torch.arange(len(clean)) % len(snr), None]
    spread = clean.double().std(1, keepdim=True).to(clean.dtype)
    return clean + spread * 10 ** (-ratios / 20) * torch.randn_like(clean)


def energy(values: Tensor) -> Tensor:
    """Each row's sum of squares, in double precision, which holds any single-precision scale."""
    norms: Tensor = vector_norm(values, dim=1, dtype=torch.float64)
    return norms.square()


def decibels(estimates: Tensor, signals: Tensor) -> Tensor:
    """Each row's error (rows,) relative to its own signal."""
    power = energy(signals).clamp(min=1e-200)
    return (10 * (energy(estimates - signals) / power + EXACT).log10()).float()


def scored(estimates: Tensor, signals: Tensor) -> Tensor:
    """`decibels`, with a diverged answer counted as no answer: it is not returned, and must not outweigh the others."""
    return decibels(estimates, signals).nan_to_num(0).clamp(max=0)


def nmse(estimates: Tensor, signals: Tensor) -> float:
    """The error in dB of all rows together: a ratio of means, so the worst rows weigh most."""
    return 10 * math.log10(float(energy(estimates - signals).sum() / energy(signals).sum()) + EXACT)
