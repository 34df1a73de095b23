"""Everything that `fit` can do, and refuse, before the long work."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import cast

import torch
from torch import Tensor, nn

from haltwise.core.staged import take_rows
from haltwise.data.samples import Samples
from haltwise.inference.errors import HaltwiseError
from haltwise.inference.progress import log
from haltwise.models.attached import Attached, attach
from haltwise.models.blocks import find_taps
from haltwise.models.feed import Feed
from haltwise.models.heads import pooled_width
from haltwise.models.inputs import Inputs, call, device_of, main_tensor
from haltwise.models.preprocessors import choose_encoder
from haltwise.models.sources import Source
from haltwise.tasks.classify.classes import Classes, match_classes
from haltwise.tasks.classify.options import Options
from haltwise.tasks.classify.tracing import collect

#: A head's hidden layer is the widest that keeps it within a share of the model's work, and a size that trains fast.
HIDDEN_WIDTHS, HEAD_SHARE, HEAD_WEIGHTS = (256, 128, 64, 32), 0.02, 850_000
SAMPLES_TO_MATCH_ON = 192


@dataclass(frozen=True)
class Prepared:
    attached: Attached
    feed: Feed
    classes: Classes
    probe: Inputs


def prepare(source: Source, training: Samples, options: Options, device: torch.device) -> Prepared:
    model = source.model.to(device)
    feed = Feed.of(model, choose_encoder(source, training, options.tokenizer, options.image_size), device)
    example = feed.example(training)
    taps = find_taps(model, example, options.blocks)
    classes = _classes(
        source, None if source.headless or taps[-1].kind != "vector" else taps[-1].shape[0], feed, training
    )

    widest = max(pooled_width(tap) for tap in taps[:-1])
    allowed = min(HEAD_SHARE * taps[-1].work, HEAD_WEIGHTS)
    hidden = next((width for width in HIDDEN_WIDTHS if width * widest <= allowed and width >= len(classes.names)), 0)
    attached = attach_classifier(model, example, classes, options.blocks, hidden)
    attached.cut_for(example)
    if attached.couples_rows:
        raise HaltwiseError(
            f"{type(model).__name__} answers a row differently alone and in a batch, so no certificate can hold. "
            "Look for batch statistics, dropout that stays on in eval mode, or a branch on the batch size."
        )
    return Prepared(attached, feed, classes, synthetic(attached, example, rows=3))


def attach_classifier(
    model: nn.Module, example: Inputs, classes: Classes, blocks: Sequence[str] | None, hidden: int
) -> Attached:
    """`attach`, with logits at every exit even if the model ends in a softmax."""
    attached = attach(model, example, None if classes.own else len(classes.names), blocks=blocks, hidden=hidden)
    own = _scores(model, example).float()
    if own.ndim == 2 and own.min() >= 0 and (own.sum(1) - 1).abs().max() < 1e-3:
        log.info("The model returns probabilities. The fitted one returns their logarithms, as its exits give logits.")
        attached.taps[-1] = replace(attached.taps[-1], logarithm=True)
    return attached


@torch.no_grad()
def _scores(model: nn.Module, inputs: Inputs) -> Tensor:
    return cast(Tensor, main_tensor(call(model, inputs)))


def _classes(source: Source, outputs: int | None, feed: Feed, training: Samples) -> Classes:
    if outputs == 1:
        raise HaltwiseError(
            "Expected a score for each class, but the model gives a single logit. Wrap it to return two, (0, logit)."
        )

    def answers() -> Tensor:
        few = training.take(range(min(len(training), SAMPLES_TO_MATCH_ON)))
        return collect(lambda inputs: [_scores(source.model, inputs)], feed, few, "Matching classes")[0].argmax(1)

    if training.labels is not None:
        return match_classes(training.labels, outputs, source.class_names, answers)
    if outputs is None:
        raise HaltwiseError(
            f"Without labels the model's own answers are used, but {type(source.model).__name__} has no head. "
            "Give labels, or a model with a classification head."
        )
    scores = _scores(source.model, feed.example(training))
    if scores.min() >= 0 and scores.max() <= 1 and (scores > 0.5).sum(1).max() > 1:
        raise HaltwiseError(
            "Expected one class for each input, but the model gives several a probability over a half, as a "
            "multi-label head does. If only the likeliest counts, return its logits."
        )
    return Classes(source.class_names or list(range(outputs)), own=True)


def synthetic(attached: Attached, example: Inputs, rows: int) -> Inputs:
    """A batch shaped, padded and scaled like `example` but with none of its content, and so fit to be saved."""
    like = take_rows(attached.three_rows(example), torch.arange(rows, device=device_of(example)) % 3)
    seeded = torch.Generator().manual_seed(0)
    mask = attached.padding.mask(like) if attached.padding else None
    probe = {}
    for name, value in like.items():
        low, high = float(value.min()), float(value.max())
        noise = torch.rand(value.shape, generator=seeded).to(value.device)
        made = (low + noise * (high - low + (not value.is_floating_point()))).clamp(max=high).to(value.dtype)
        if mask is not None and value.shape == mask.shape:
            made = made.where(mask, value)
        probe[name] = value if "mask" in name.lower() else made
    return probe
