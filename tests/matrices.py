"""Measurement matrices with 200 columns."""

import math

import torch

from haltwise.papers.sparse.problems import paper_matrix


def dct(m, n):
    rows = torch.randperm(n)[:m, None]
    return torch.cos(math.pi * rows * (torch.arange(n) + 0.5) / n)


MATRICES = {
    "gaussian": lambda: torch.randn(100, 200),
    "partial-dct": lambda: dct(100, 200),
    "ill-conditioned": lambda: paper_matrix(100, 200, 100),
    "unequal-columns": lambda: torch.randn(100, 200) * torch.logspace(0, 1, 200),
    "zeros-and-ones": lambda: torch.rand(100, 200).round(),
    "tall": lambda: torch.randn(260, 200),
    "repeated-rows": lambda: torch.randn(100, 200).repeat(2, 1),
}
