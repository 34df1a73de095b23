"""The parts of an evaluation that every task shares. Nothing is chosen here."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils._pytree import tree_leaves

from haltwise.deploy.choosing import Race
from haltwise.deploy.fitted import Fitted
from haltwise.deploy.plan import exit_shares
from haltwise.deploy.runtimes import Runner
from haltwise.deploy.timing import hardware, race


def truncated_runner(fitted: Fitted) -> Runner | None:
    """The best fixed exit on tuning data, unless that is the reference."""
    plan = fitted.plan
    return None if plan.truncation == plan.reference else fitted.runtime.runner(*fitted.cut_at(plan.truncation))


def report(
    fitted: Fitted,
    quality: Mapping[str, Any],
    exits: Tensor,
    truncated: Runner | None,
    batch_sizes: Sequence[int],
    set_up_race: Callable[[int], Race],
) -> dict[str, Any]:
    """What `evaluate` returns, given the `quality` and each sample's exit."""
    sizes = [min(size, len(exits)) for size in batch_sizes]
    return {
        "samples": len(exits),
        "quality": dict(quality),
        "verdict": fitted.verdict,
        "exits": fitted.exit_names,
        "exit_shares": exit_shares(exits, len(fitted.plan.kept)),
        "truncation": fitted.exit_name(fitted.plan.truncation),
        "timing": [_timing(fitted, truncated, size, *set_up_race(size)) for size in sizes],
        "hardware": hardware(fitted.device),
        "certificate": asdict(fitted.certificate),
    }


def _timing(
    fitted: Fitted, truncated: Runner | None, batch_size: int, reference: Runner, batches: Sequence[Any]
) -> dict[str, Any]:
    contenders = {"reference": reference, "adaptive": fitted.runner()} | ({"cut": truncated} if truncated else {})
    times = {name: 1000 * np.array(each) for name, each in race(contenders, batches, fitted.device).items()}
    speedups = {name: float(times["reference"].sum() / each.sum()) for name, each in times.items()}
    return {
        "runtime": fitted.runtime.name,
        "batch_size": batch_size,
        "samples": sum(len(tree_leaves(batch)[0]) for batch in batches),
        "speedup": speedups["adaptive"],
        "ceiling": speedups["adaptive"] / fitted.runtime.stage_share(*fitted.adaptive(), batches),
        "truncated_speedup": speedups.get("cut", 1.0),
        "mean_ms": float(times["adaptive"].mean()),
        "p50_ms": float(np.percentile(times["adaptive"], 50)),
        "p95_ms": float(np.percentile(times["adaptive"], 95)),
        "reference_mean_ms": float(times["reference"].mean()),
        "reference_p95_ms": float(np.percentile(times["reference"], 95)),
    }
