"""Sparse recovery: find x, mostly zero, from b = A x + noise."""
