"""Timing each part of a run, so that stop rules can be ranked by the clock without running each of them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from haltwise.core.running import Policy
from haltwise.core.staged import Staged
from haltwise.deploy.timing import clock
from haltwise.stopping.ranking import Prices

MIN_PASSES, MAX_PASSES, SECONDS_PER_SIZE = 4, 60, 1.0


@torch.no_grad()
def measure_prices(
    model: Staged, batches: Sequence[Any], batch_size: int, policies: Sequence[Policy], device: torch.device
) -> Prices:
    """Prices for batches like `batches`. `policies` holds one of each kind, able to decide at every exit."""
    sizes = sorted({1, max(1, batch_size // 8), batch_size})
    tables = []
    for rows in sizes:
        passes, start = list[Any](), clock(device)
        while len(passes) < MIN_PASSES or (len(passes) < MAX_PASSES and clock(device) - start < SECONDS_PER_SIZE):
            passes.append(_time_pass(model, batches[len(passes) % len(batches)], rows, policies, device))
        tables.append(np.median(passes[1:], axis=0))
    stages, heads, leaving, *deciding = np.stack(tables, axis=-1)
    by_kind = {type(policy): np.median(table[:-1], axis=0) for policy, table in zip(policies, deciding, strict=True)}
    return Prices(sizes, stages, heads, leaving * (batch_size > 1), by_kind)


def _time_pass(model: Staged, inputs: Any, rows: int, policies: Sequence[Policy], device: torch.device) -> Any:
    """Seconds (3 + policies, exits) for the stage, the head, dropping rows, and each policy, on `rows` survivors."""
    marks, memories = [clock(device)], [None] * len(policies)
    state = model.start(inputs)
    for t in range(model.exits):
        state = model.step(t, state)
        marks.append(clock(device))
        output = model.read(t, state)
        marks.append(clock(device))
        # Every row reaches the first exit. From there on, only `rows` of them.
        survivors = state.take(torch.arange(min(rows, len(output)), device=device))
        marks.append(clock(device))
        for index, policy in enumerate(policies):
            if t < model.exits - 1:
                going, memories[index] = policy.goes_on(t, model.observe(t, state, output)[:rows], memories[index])
                going.nonzero()
            marks.append(clock(device))
        state = survivors
    return np.diff(marks).reshape(model.exits, -1).T
