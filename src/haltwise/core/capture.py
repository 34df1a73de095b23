"""Capturing work as CUDA graphs, for the trainer and for the CUDA runtime."""

import gc
import math
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import torch
from torch import Tensor

WARM_UPS = 3


class Graph(NamedTuple):
    """A captured CUDA graph. Each `launch` overwrites its `outputs`, and so may that of another graph."""

    launch: Callable[[], object]
    outputs: list[Tensor]
    #: The bytes that the memory pool grew by.
    size: int


class Capturer:
    """Captures graphs on one device. They share a memory pool, so only one may run at a time."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.stream = torch.cuda.Stream(device)
        #: A pool lasts only as long as one of its graphs.
        self.latest: torch.cuda.CUDAGraph | None = None

    @staticmethod
    def suits(device: torch.device) -> bool:
        return device.type == "cuda"

    @staticmethod
    def half_precision(device: torch.device) -> str:
        """Name the half precision to train in. GPUs before Ampere only emulate bfloat16."""
        is_old = device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0)
        return "fp16" if is_old else "bf16"

    @staticmethod
    def free_bytes(device: torch.device) -> float:
        """Measure the memory that is left on a GPU, once torch has given back what it does not use."""
        if device.type != "cuda":
            return math.inf
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(device)[0]

    def rehearse(self, work: Callable[[], object]) -> None:
        """Run `work`, and raise a RuntimeError if it waits for the GPU. Meanwhile no other thread may wait either.

        A wait within a capture raises too, but may leave torch's random generator unusable.
        """
        before = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(action="ignore"):  # torch calls this mode a prototype.
            torch.cuda.set_sync_debug_mode("error")
            try:
                work()
            finally:
                torch.cuda.set_sync_debug_mode(before)
        gc.collect()  # A dead autograd graph would tie the next backward pass to this stream.

    def capture(self, work: Callable[[], list[Tensor]]) -> Graph:
        """Run `work` a few times to warm it up, and then record it without running it."""
        pool = self.latest.pool() if self.latest else None
        self.stream.wait_stream(torch.cuda.current_stream(self.device))
        collects = gc.isenabled()
        gc.disable()  # Freeing some other graph would break off this capture.
        try:
            with torch.cuda.device(self.device), torch.cuda.stream(self.stream):
                for _ in range(WARM_UPS):
                    work()
                graph = torch.cuda.CUDAGraph()
                # Other threads may go on using the GPU, as the server's audit and a DataLoader's pinning do.
                with torch.cuda.graph(graph, pool, self.stream, capture_error_mode="thread_local"):
                    before = torch.cuda.memory_reserved(self.device)
                    outputs = work()
            self.latest = graph
        except RuntimeError:
            self._recover()
            raise
        finally:
            if collects:
                gc.enable()
            torch.cuda.current_stream(self.device).wait_stream(self.stream)
        return Graph(graph.replay, outputs, torch.cuda.memory_reserved(self.device) - before)

    def _recover(self) -> None:
        """Undo a failed capture. Its pool may be unusable, and torch's generator waits for a capture to end well."""
        self.latest = None
        with (
            suppress(RuntimeError),
            torch.cuda.device(self.device),
            torch.cuda.stream(self.stream),
            torch.cuda.graph(torch.cuda.CUDAGraph(), None, self.stream, capture_error_mode="thread_local"),
        ):
            torch.ones(1, device=self.device)
