"""Timing each part of a run, so that stop rules can be ranked by the clock without running each of them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils._pytree import tree_map_only

from haltwise.core.loop import Policy
from haltwise.core.staged import Staged
from haltwise.runtimes.timing import clock, least_seconds

MIN_PASSES = 4
MAX_PASSES = 24
SECONDS_PER_SIZE = 1.0

Floats = NDArray[np.float64]


@dataclass(frozen=True)
class LatencyProfile:
    """Measured seconds for each part of a run, at each of the rising numbers of `rows`. The last is the batch size."""

    rows: Sequence[int]
    #: (exits, len(rows)) each. `leaving` is the cost of dropping rows from the state.
    stages: Floats
    heads: Floats
    leaving: Floats
    #: (len(rows),) for each kind of policy. Any other kind is taken to cost as much as the slowest.
    policies: Mapping[type[Policy], Floats]
    #: The stages that start a model, and so need none before them.
    starts: Sequence[int] = (0,)

    @classmethod
    def joined(cls, profiles: Sequence["LatencyProfile"]) -> "LatencyProfile":
        """Put the profiles of several models in a row. The policies' times are those in the last."""
        stages, heads, leaving = (
            np.vstack([getattr(each, part) for each in profiles]) for part in ("stages", "heads", "leaving")
        )
        starts = [0, *accumulate(len(each.stages) for each in profiles[:-1])]
        return replace(profiles[-1], stages=stages, heads=heads, leaving=leaving, starts=starts)

    @classmethod
    def from_totals(cls, rows: Sequence[int], totals: Floats, launch: Floats) -> "LatencyProfile":
        """Describe a model whose stages run as one, from its `totals` (exits, len(rows)) up to each exit.

        Each total holds one fixed part, `launch` (len(rows),), which a plan pays again for every exit that it keeps.
        """
        totals = np.maximum.accumulate(totals)  # Noise must not make a stage take less than nothing.
        launch = launch.clip(0, totals[0])
        stages = np.diff(totals, axis=0, prepend=launch[None])
        return cls(rows, stages, np.tile(launch, (len(totals), 1)), np.zeros_like(totals), {})

    @staticmethod
    def sizes(batch_size: int) -> list[int]:
        """Choose the numbers of rows at which to time the parts."""
        return sorted({1, max(1, batch_size // 8), batch_size})

    def start_of(self, exit: int) -> int:
        return max(start for start in self.starts if start <= exit)

    def fixed(self, exit: int) -> float:
        return float(self.stages[self.start_of(exit) : exit + 1, -1].sum() + self.heads[exit, -1])

    def with_opaque(self, seconds: float) -> "LatencyProfile":
        """Return this profile followed by a model of one exit, which takes `seconds` for each row."""
        nothing = np.zeros(len(self.rows))
        return replace(
            self,
            stages=np.vstack([self.stages, seconds * np.array(self.rows)]),
            heads=np.vstack([self.heads, nothing]),
            leaving=np.vstack([self.leaving, nothing]),
            starts=[*self.starts, len(self.stages)],
        )

    def shares(self, reference: int, whole: float | None = None) -> list[float]:
        """Give each exit's time as a share, at most 1, of the `reference` exit's or of `whole` seconds."""
        return [min(self.fixed(exit) / (whole or self.fixed(reference)), 1.0) for exit in range(len(self.stages))]

    def seconds(self, kept: Sequence[int], policy: type[Policy], reaching: Floats) -> Floats:
        """Estimate the mean time of a batch, if the shares `reaching` (..., len(kept)) of it get to the kept exits."""
        batch = self.rows[-1]
        total = np.zeros(reaching.shape[:-1])
        for k, exit in enumerate(kept):
            first = max(kept[k - 1] + 1 if k else 0, self.start_of(exit))
            curve = self.stages[first : exit + 1].sum(0) + self.heads[exit]
            if exit != kept[-1]:
                deciding = self.policies[policy] if policy in self.policies else max(self.policies.values(), key=sum)
                curve = curve + deciding + self.leaving[exit]
            # A stage that one row reaches costs far more than that row's share, and one that none reaches nothing.
            runs = 1 - (1 - reaching[..., k]) ** batch
            total += runs * np.interp(batch * reaching[..., k] / np.maximum(runs, 1e-12), self.rows, curve)
        return total


@torch.no_grad()
def measure_profile(
    model: Staged, batches: Sequence[object], batch_size: int, policies: Sequence[Policy], device: torch.device
) -> LatencyProfile:
    """Measure the latency profile of `model` on batches like `batches`.

    `policies` holds one of each kind, able to decide at every exit.
    """
    sizes = LatencyProfile.sizes(batch_size)
    tables = [time_passes(model, batches, rows, policies, device) for rows in sizes]
    stages, heads, leaving, *deciding = np.stack(tables, axis=-1)
    by_kind = {type(policy): np.median(table[:-1], axis=0) for policy, table in zip(policies, deciding, strict=True)}
    if batch_size == 1:  # A single row goes on or ends the run, so none is ever dropped.
        leaving[:] = 0
    return LatencyProfile(sizes, stages, heads, leaving, by_kind)


@torch.no_grad()
def policy_seconds(policy: Policy, logits: Tensor, inputs: dict[str, Tensor], sizes: Sequence[int]) -> Floats:
    """Time one decision in torch at each of the `sizes`, on the `logits` of a batch of `inputs`."""
    policy.to(logits.device)

    def decide(rows: int) -> None:
        memory = policy.first_memory({name: value[:rows] for name, value in inputs.items()})
        for t in range(2):  # One without a memory of earlier exits, and one with.
            going, memory = policy.goes_on(t, logits[:rows], memory)
            going.nonzero()

    return np.array([least_seconds(partial(decide, rows), logits.device) / 2 for rows in sizes])


@torch.no_grad()
def time_passes(
    model: Staged, batches: Sequence[object], rows: int, policies: Sequence[Policy], device: torch.device
) -> Floats:
    """Take the median of `_time_pass` over several passes. A stage's runs lie apart, so a brief stall spoils few."""
    passes: list[Floats] = []
    start = clock(device)
    while len(passes) < MIN_PASSES or (len(passes) < MAX_PASSES and clock(device) - start < SECONDS_PER_SIZE):
        passes.append(_time_pass(model, batches[len(passes) % len(batches)], rows, policies, device))
    return np.asarray(np.median(passes[1:], axis=0))


def _time_pass(model: Staged, inputs: object, rows: int, policies: Sequence[Policy], device: torch.device) -> Floats:
    """Time the stage, the head, dropping rows and each policy on `rows` survivors, as seconds (3 + policies, exits)."""
    memories = [tree_map_only(Tensor, lambda each: each[:rows], policy.first_memory(inputs)) for policy in policies]
    if isinstance(inputs, dict):  # A model that stands behind another is started by its survivors alone.
        inputs = {name: value[:rows] for name, value in inputs.items()}
    marks = [clock(device)]
    state = model.start(inputs)
    for t in range(model.exits):
        state = model.step(t, state)
        marks.append(clock(device))
        output = model.read(t, state)
        marks.append(clock(device))
        survivors = state.take(torch.arange(min(rows, len(output)), device=device))
        marks.append(clock(device))
        for index, policy in enumerate(policies):
            if t < model.exits - 1:
                going, memories[index] = policy.goes_on(t, model.observe(t, state, output)[:rows], memories[index])
                going.nonzero()
            marks.append(clock(device))
        state = survivors
    return np.diff(marks).reshape(model.exits, -1).T
