"""What every step of one fit works with."""

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from haltwise.core.processes import Processes
from haltwise.data.samples import Samples
from haltwise.fitting.budget import Budget
from haltwise.fitting.cache import Cache, Question
from haltwise.fitting.options import PretrainedOptions
from haltwise.models.attached import Attached
from haltwise.models.backbone import Backbone
from haltwise.models.cut import difference, rounding
from haltwise.models.feed import BATCH
from haltwise.models.fingerprints import digest
from haltwise.models.inputs import Inputs, rows_in
from haltwise.outputs.base import Output
from haltwise.runtimes.base import Torch
from haltwise.runtimes.timing import least_seconds
from haltwise.selection.bounds import RiskLimit

#: A model that takes fewer seconds for a sample keeps its own precision, in which a fit repeats exactly.
QUICK_ANYWAY = 1e-3


@dataclass(frozen=True, kw_only=True)
class Job:
    """What every step of a fit works with: the model, the options, the time budget and the cache.

    The model in `backbone` is the reference, unless that is a function, which takes `function_seconds` a row.
    """

    backbone: Backbone
    output: Output
    options: PretrainedOptions
    limit: RiskLimit
    processes: Processes
    budget: Budget
    cache: Cache
    #: A few inputs, on which everything is timed.
    typical: Samples
    function_seconds: float | None = None
    #: Whether this fit trained the model from scratch.
    is_built_in: bool = False

    def left(self) -> float:
        """Count the seconds that remain of the time limit."""
        return self.budget.left(self.processes)

    def question(
        self, name: object, compute: Callable[[Inputs], Iterable[Tensor]], columns: int, precision: str, doing: str
    ) -> Question:
        """Describe a computation in that `precision` to the cache. Its `name` must stand for all that decides it."""

        def in_precision(inputs: Inputs) -> list[Tensor]:
            with self.autocast(precision):
                return list(compute(inputs))

        return Question(digest(name, precision, self.backbone.feed.device.type), in_precision, columns, doing)

    def autocast(self, precision: str) -> torch.autocast:
        return Torch(self.backbone.feed.device, precision).autocast()

    def seconds(self, compute: Callable[[Inputs], object], batch: Inputs, precision: str = "no") -> float:
        """Time `compute` on one batch. Every process gets the main one's time."""
        with torch.no_grad(), self.autocast(precision):
            return self.processes.broadcast(least_seconds(lambda: compute(batch), self.backbone.feed.device))

    def seconds_per_sample(self, compute: Callable[[Inputs], object], precision: str = "no") -> float:
        """Time `compute` on the rows of one typical sample, in the batches that the cache is filled in."""
        return self.seconds(compute, self._bulk, precision) / rows_in(self._bulk) * self.rows_per_sample

    @cached_property
    def rows_per_sample(self) -> float:
        return self.backbone.feed.rows_per_sample(self.typical)

    @cached_property
    def batch_size(self) -> int:
        """The number of rows in a batch as it will be served. A query is never split."""
        return max(self.options.batch_size, round(self.rows_per_sample))

    @cached_property
    def batch(self) -> Inputs:
        """A typical batch as it will be served."""
        return self.backbone.feed.typical_batch(self.typical, self.batch_size)

    @cached_property
    def quick_precision(self) -> str:
        """The precision in which to compute what heads and students learn from: bfloat16, where that is faster."""
        if self.options.precision != "no" or self.options.student == "none":
            return self.options.precision
        is_native = self.backbone.feed.device.type == "cpu" and torch.cpu.get_capabilities().get("avx512_bf16")
        if not (is_native and bears_bfloat16(self.backbone.attached, self.backbone.example)):
            return os.environ.get("ACCELERATE_MIXED_PRECISION", "no")
        times = {each: self.seconds_per_sample(self.backbone.attached, each) for each in ("no", "bf16")}
        gains = times["no"] > QUICK_ANYWAY and times["bf16"] < times["no"]
        return os.environ.get("ACCELERATE_MIXED_PRECISION", "bf16" if gains else "no")

    @cached_property
    def _bulk(self) -> Inputs:
        return self.backbone.feed.typical_batch(self.typical, self.backbone.feed.rows_within(BATCH))


@torch.no_grad()
def bears_bfloat16(model: Attached, example: Inputs) -> bool:
    """Check that a model's features stay about the same under autocast on the CPU. Not all code can mix two types."""
    expected = [values for values, _ in model.tapped(example)]
    try:
        with torch.autocast("cpu", torch.bfloat16):
            found = [values for values, _ in model.tapped(example)]
    except RuntimeError:
        return False
    return max(map(difference, expected, found)) <= rounding(torch.bfloat16, torch.device("cpu"))
