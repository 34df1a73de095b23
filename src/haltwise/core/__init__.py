"""Staged computations and the two ways to consume them: unroll and run."""
