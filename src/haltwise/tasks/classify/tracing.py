"""Running a classifier over samples to collect features, logits and losses."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import torch
from torch import Tensor

from haltwise.core.trace import Trace
from haltwise.data.samples import Samples
from haltwise.inference.errors import HaltwiseError
from haltwise.models.attached import Attached
from haltwise.models.feed import Feed, collect
from haltwise.models.heads import Head
from haltwise.models.inputs import Inputs
from haltwise.tasks.classify.features import Features


def compute_features(
    attached: Attached, heads: Sequence[Head], feed: Feed, samples: Samples, folder: Path | None = None
) -> Features:
    """What each head reads and, if the model has its own last exit, that exit's logits."""

    def pooled(inputs: Inputs) -> Iterable[Tensor]:
        for t, (values, mask) in enumerate(attached.tapped(inputs)):
            values = heads[t].pool(values, mask) if t < len(heads) else values
            if not values.isfinite().all():
                raise HaltwiseError(
                    f"The model gives NaN or infinity at {attached.taps[t].path or 'its output'!r}. Check its weights, "
                    "its precision and the scale of the inputs."
                )
            yield values

    own = [tap.shape[0] for tap in attached.taps[len(heads) :]]
    features = Features(len(samples), [head.width for head in heads] + own, folder)
    for index, shard in enumerate(features.shards):
        part = f" ({index + 1} of {len(features.shards)})" if len(features.shards) > 1 else ""
        if not features.has(index):
            features.put(index, collect(pooled, feed, samples.take(shard), f"Computing features{part}"))
    return features


def trace_against(reference: Tensor, logits: Sequence[Tensor], labels: Tensor | None, costs: Sequence[float]) -> Trace:
    """A trace whose loss is the accuracy lost against the `reference` logits or, without labels, a changed answer."""
    answers = torch.stack([each.argmax(1) for each in logits], dim=1)
    truth = reference.argmax(1) if labels is None else labels
    losses = (answers != truth[:, None]).float() - (reference.argmax(1) != truth).float()[:, None]
    return Trace(losses, logits, torch.tensor(costs[: len(logits)], dtype=torch.float32))
