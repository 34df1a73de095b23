"""The parts of an evaluation that every task shares. Nothing is chosen here."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_leaves

from haltwise.deploy.fitted import Fitted
from haltwise.deploy.plan import shares_of
from haltwise.deploy.trial import Trial
from haltwise.runtimes.base import Runner
from haltwise.runtimes.timing import benchmark, hardware, latencies


def truncated_runner(fitted: Fitted) -> Runner | None:
    """The best fixed exit on tuning data, unless that is the reference."""
    plan = fitted.plan
    return None if plan.truncation == plan.reference else fitted.runtime.runner(*fitted.cut_at(plan.truncation))


def evaluation(
    trial: Trial, quality: Mapping[str, Any], exits: Tensor, truncated: Runner | None, batch_sizes: Sequence[int]
) -> dict[str, Any]:
    """What `evaluate` returns, given the `quality` and each sample's exit."""
    fitted, sizes = trial.model, [min(size, len(exits)) for size in batch_sizes]
    return {
        "samples": len(exits),
        "quality": dict(quality),
        "verdict": fitted.verdict,
        "exits": fitted.exit_names,
        "exit_shares": shares_of(exits.bincount(minlength=len(fitted.plan.kept))),
        "truncation": fitted.exit_name(fitted.plan.truncation),
        "timing": [_timing(fitted, truncated, size, *trial.benchmark(size)) for size in sizes],
        "hardware": hardware(fitted.device),
        "certificate": asdict(fitted.certificate),
    }


def _timing(
    fitted: Fitted, truncated: Runner | None, batch_size: int, reference: Runner, batches: Sequence[Any]
) -> dict[str, Any]:
    contenders = {"reference": reference, "adaptive": fitted.runner()} | ({"cut": truncated} if truncated else {})
    times = benchmark(contenders, batches, fitted.device)
    figures = latencies(times["adaptive"], times["reference"])
    return {
        "runtime": fitted.runtime.name,
        "batch_size": batch_size,
        "samples": sum(len(tree_leaves(batch)[0]) for batch in batches),
        **figures,
        "ceiling": figures["speedup"] / fitted.runtime.stage_share(*fitted.adaptive(), batches),
        "truncated_speedup": sum(times["reference"]) / sum(times.get("cut", times["reference"])),
    }
