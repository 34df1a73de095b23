"""Capturing stages as CUDA graphs and replaying them. Nothing else in this runtime calls CUDA."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial

import torch
from torch import Tensor

from haltwise.core.capture import Capturer, Graph
from haltwise.inference.errors import first_line
from haltwise.inference.progress import log
from haltwise.models.cut import difference, rounding

Work = Callable[[Sequence[Tensor]], list[Tensor]]

#: The share of the GPU's memory from which on no more graphs are captured, and the same for their number.
MEMORY_SHARE = 0.2
MOST_GRAPHS = 1024


class Graphs:
    """Keeps one graph for each stage and bucket, all in one memory pool. It serves one thread at a time."""

    def __init__(self, device: torch.device, captures: bool = True) -> None:
        self.device = device
        self.replays: dict[Hashable, Work] = {}
        #: The stages that cannot be captured, and the buckets that the memory did not suffice for.
        self.failed: set[Hashable] = set()
        #: The bytes that further graphs may take.
        self.room = 0
        if captures and Capturer.suits(device):
            self.room = int(MEMORY_SHARE * torch.cuda.get_device_properties(device).total_memory)
            self.capturer = Capturer(device)

    def run(self, stage: Hashable, tokens: int, work: Work, values: Sequence[Tensor]) -> list[Tensor]:
        """Start `work(values)`, which is that `stage` on so many packed `tokens`. Its first result is the logits."""
        if self.device.type == "cuda":  # Only a copy from pinned memory is sure not to wait for the device.
            values = [value.pin_memory() if value.is_cpu else value for value in values]
        key = (stage, tokens, *(value.shape for value in values))
        if key not in self.replays and self.failed.isdisjoint([stage, key]) and self.room > 0:
            try:
                self.replays[key] = self._checked(work, values)
            except RuntimeError as error:
                self.failed.add(key if isinstance(error, torch.OutOfMemoryError) else stage)
                log.info("%s runs eagerly, as it cannot be captured (%s).", stage, first_line(error))
            if self.room <= 0 or len(self.replays) == MOST_GRAPHS:
                self.room = 0
                log.info("The memory for CUDA graphs is full, so batches of other sizes run eagerly.")
        if key in self.replays:
            return self.replays[key](values)
        return work([value.to(self.device, non_blocking=True) for value in values])

    def fetch(self, results: Sequence[Tensor]) -> list[Tensor]:
        """Copy `results` to the host, with one wait for all."""
        copies = [each.to("cpu", non_blocking=self.device.type == "cuda") for each in results]
        if self.device.type == "cuda":
            torch.cuda.current_stream(self.device).synchronize()
        return copies

    def _checked(self, work: Work, values: Sequence[Tensor]) -> Work:
        inputs = [value.to(self.device, copy=True) for value in values]
        with torch.autocast(self.device.type, enabled=False):
            expected = work(inputs)[0].clone()
            launch, outputs, size = self._capture(work, inputs)
        self.room -= size + sum(each.nbytes for each in inputs)

        def replay(values: Sequence[Tensor]) -> list[Tensor]:
            for own, value in zip(inputs, values, strict=True):
                own.copy_(value, non_blocking=True)
            launch()
            return [each.clone() for each in outputs]  # The next graph in the pool may write over them.

        if difference(expected, replay(values)[0]) > rounding(torch.float16, self.device):
            raise RuntimeError("its graph gives other logits")
        return replay

    def _capture(self, work: Work, inputs: Sequence[Tensor]) -> Graph:
        return self.capturer.capture(partial(work, inputs))
