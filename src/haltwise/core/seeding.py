"""Random numbers that depend only on where in a run they are drawn, so that a resumed run draws the same ones."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def reseed(*place: object, device: torch.device | None = None) -> None:
    """Seed the global generators of Python, NumPy and torch, on the CPU and on `device`, from `place`."""
    seed = int.from_bytes(hashlib.blake2b(repr(place).encode(), digest_size=4).digest())
    random.seed(seed)
    np.random.seed(seed)  # noqa: NPY002 - users' datasets draw from the global generator.
    torch.default_generator.manual_seed(seed)  # torch.manual_seed visits every backend, too slowly for each step.
    if device is not None and device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)
    elif device is not None and device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)


@contextmanager
def generators_restored(device: torch.device) -> Iterator[None]:
    """Restore, after the block, the random generators that `reseed` touches."""
    python = random.getstate()
    numpy = np.random.get_state()  # noqa: NPY002
    try:
        with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)  # noqa: NPY002


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Draw random numbers from `seed` and turn gradients on, whatever the caller has set."""
    with generators_restored(device), torch.inference_mode(False):
        reseed(seed, device=device)
        yield


@contextmanager
def seeded_at(*place: object) -> Iterator[None]:
    """Draw the CPU's random numbers from the seed of `place`, and afterwards put the generators back."""
    with generators_restored(torch.device("cpu")):
        reseed(*place)
        yield
