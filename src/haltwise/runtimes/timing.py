"""Measuring by the clock, fairly."""

import os
import platform
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

import torch

from haltwise.inference.progress import track

Name = TypeVar("Name")
Batch = TypeVar("Batch")

#: Contenders take turns of about this many seconds: long enough for warm caches, short enough to share any drift.
TURN_SECONDS = 0.4
MOST_RUNS = 5


def hardware(device: torch.device | str = "cpu") -> str:
    """Describe the hardware and the version of torch, to print beside a timing."""
    if torch.device(device).type == "cuda":
        return f"{torch.cuda.get_device_name(device)}, torch {torch.__version__}"
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    name = next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), None)
    threads = torch.get_num_threads()
    cores = f"{os.cpu_count()} cores, {threads} {'thread' if threads == 1 else 'threads'}"
    processor = name or platform.processor() or platform.machine()
    return f"{processor} ({torch.backends.cpu.get_cpu_capability()}), {cores}, torch {torch.__version__}"


def clock(device: torch.device) -> float:
    """Read the clock in seconds, once the device has finished its work."""
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return time.perf_counter()


def least_seconds(work: Callable[[], object], device: torch.device) -> float:
    """Time `work` at its fastest. It runs at least twice, since the first run builds kernels."""
    times: list[float] = []
    while len(times) < 2 or (len(times) < MOST_RUNS and sum(times) < 2 * TURN_SECONDS):
        start = clock(device)
        work()
        times.append(clock(device) - start)
    return min(times)


def benchmark(
    contenders: Mapping[Name, Callable[[Batch], object]], batches: Sequence[Batch], device: torch.device
) -> dict[Name, list[float]]:
    """Time each contender on each batch, in seconds. The contenders are warmed up and interleaved."""

    def seconds(contender: Callable[[Batch], object], batch: Batch) -> float:
        start = clock(device)
        contender(batch)
        return clock(device) - start

    def warm_up(contender: Callable[[Batch], object]) -> float:
        if device.type == "cuda":  # Each new shape is captured as a graph, or has its kernels chosen, when first met.
            for batch in batches:
                contender(batch)
        first = seconds(contender, batches[0])
        return first if first > TURN_SECONDS else min(first, seconds(contender, batches[-1]))

    turn = max(1, int(TURN_SECONDS / max(map(warm_up, contenders.values()))))
    times: dict[Name, list[float]] = {name: [] for name in contenders}
    order = list(contenders)
    for start in track(range(0, len(batches), turn), "Timing"):
        for name in order:
            times[name] += [seconds(contenders[name], batch) for batch in batches[start : start + turn]]
        order.append(order.pop(0))  # None always runs first.
    return times
