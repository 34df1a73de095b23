"""Measuring a fitted classifier against its reference and the best truncation. Nothing is chosen here."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

import numpy as np
from torch import Tensor

from haltwise.backbone.calling import rows_in
from haltwise.core.errors import HaltwiseError
from haltwise.data.samples import Samples
from haltwise.deploy.plan import exit_shares
from haltwise.deploy.runtimes import Runner
from haltwise.deploy.timing import hardware, race
from haltwise.tasks.classify.classifier import Classifier
from haltwise.tasks.classify.racing import batches_to_time, reference_runner
from haltwise.tasks.classify.tracing import collect

#: Past this much of the reference's time at one batch size, a random part of the samples is timed.
TIMING_SECONDS = 20.0


def evaluate_classifier(classifier: Classifier, samples: Samples, batch_sizes: Sequence[int]) -> dict[str, Any]:
    if not all(isinstance(size, int) and size > 0 for size in batch_sizes):
        raise HaltwiseError(f"Expected positive whole batch sizes, but got {list(batch_sizes)}.")
    plan = classifier.plan
    labels = None if samples.labels is None else classifier.classes.indices(samples.labels)
    adaptive = classifier.predict(replace(samples, labels=None))
    reference = adaptive if plan.rule is None else classifier.predict(replace(samples, labels=None), full=True)
    truncated, cut = reference.output, None
    if plan.truncation != plan.reference:
        cut = runner = classifier.runtime.runner(*classifier.cut_at(plan.truncation))
        [truncated] = collect(lambda inputs: [runner(inputs).output], classifier.feed, samples, "Truncating")

    def agreement(logits: Tensor, truth: Tensor | None = labels) -> float:
        return float((logits.argmax(1) == (reference.output.argmax(1) if truth is None else truth)).double().mean())

    return {
        "samples": len(samples),
        "quality": {
            "metric": "agreement" if labels is None else "accuracy",
            "adaptive": agreement(adaptive.output),
            "reference": agreement(reference.output),
            "truncated": agreement(truncated),
            "changed": 1 - agreement(adaptive.output, None),
        },
        "verdict": plan.verdict,
        "exits": classifier.exit_names,
        "exit_shares": exit_shares(adaptive.exit, len(plan.kept)),
        "truncation": classifier.original.taps[plan.truncation].path or "output",
        "timing": [_timing(classifier, cut, samples, size) for size in batch_sizes],
        "hardware": hardware(classifier.feed.device),
        "certificate": asdict(plan.certificate),
    }


def _timing(classifier: Classifier, truncated: Runner | None, samples: Samples, batch_size: int) -> dict[str, Any]:
    reference = reference_runner(classifier, samples, batch_size)
    batches = batches_to_time(classifier, reference, samples, batch_size, TIMING_SECONDS)
    contenders = {"reference": reference, "adaptive": classifier.runner()} | ({"cut": truncated} if truncated else {})
    times = {name: 1000 * np.array(each) for name, each in race(contenders, batches, classifier.feed.device).items()}
    speedups = {name: float(times["reference"].sum() / each.sum()) for name, each in times.items()}
    return {
        "runtime": classifier.runtime.name,
        "batch_size": min(batch_size, len(samples)),
        "samples": sum(map(rows_in, batches)),
        "speedup": speedups["adaptive"],
        "ceiling": speedups["adaptive"] / classifier.runtime.stage_share(*classifier.adaptive(), batches),
        "truncated_speedup": speedups.get("cut", 1.0),
        "mean_ms": float(times["adaptive"].mean()),
        "p50_ms": float(np.percentile(times["adaptive"], 50)),
        "p95_ms": float(np.percentile(times["adaptive"], 95)),
        "reference_mean_ms": float(times["reference"].mean()),
        "reference_p95_ms": float(np.percentile(times["reference"], 95)),
    }
