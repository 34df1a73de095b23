"""Putting each exit's probabilities on the reference's scale, so that code which compares them decides alike."""

from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor

from haltwise.fitting.job import Job
from haltwise.inference.ragged import PerSample
from haltwise.models.attached import Attached
from haltwise.models.heads import Head
from haltwise.outputs.base import MOST_STRETCH, Output
from haltwise.stopping.rules import best_factor

#: Few decisions are taken nearer to 0 or 1 than the first. Those up to the second count this share as much.
USUAL = 0.005
EXTREME = 1e-6
EXTREME_WEIGHT = 0.03


def on_reference_scale(
    job: Job, model: Attached, logits: Sequence[PerSample], reference: PerSample, labels: PerSample | None
) -> list[PerSample]:
    """Stretch the weights of each head of `model`, and return its `logits` stretched alike. No answer changes.

    `logits`, the `reference` logits and the targets of any `labels` are those of the tuning rows.
    """
    output = job.output
    wanted = output.reference_probabilities(reference, labels)
    scaled = list(logits)
    if wanted is None:
        return scaled
    for t, head in enumerate(cast(Sequence[Head], model.heads)[: len(logits)]):
        if logits[t] is not reference or job.function_seconds is not None:
            factor = job.processes.broadcast(best_stretch(output, logits[t], wanted))
            head.rescale(factor, output.boundary * (1 - factor))
            scaled[t] = output.stretched(logits[t], factor)
    return scaled


def best_stretch(output: Output, logits: Tensor, wanted: Tensor) -> float:
    """Find the factor on `logits` at which decisions differ least from those on the `wanted` probabilities.

    Two probabilities give different decisions at the thresholds between them. So over all thresholds, evenly spaced in
    log odds, the changed decisions come to the distance between the two log odds. Rows of NaN are left out.
    """
    logits, wanted = logits[output.enough_rows], _log_odds(wanted[output.enough_rows])

    def distance(factor: float) -> float:
        return float((_log_odds(output.probabilities(output.stretched(logits, factor))) - wanted).abs().nanmean())

    return min(1.0, best_factor(distance, 1 / MOST_STRETCH, MOST_STRETCH), key=distance)


def _log_odds(probabilities: Tensor) -> Tensor:
    return torch.logit(probabilities, USUAL) + EXTREME_WEIGHT * torch.logit(probabilities, EXTREME)
