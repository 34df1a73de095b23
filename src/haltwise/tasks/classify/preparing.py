"""Everything that `fit` can do, and refuse, before the long work."""

from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor

from haltwise.backbone.attached import Attached, attach
from haltwise.backbone.blocks import find_taps
from haltwise.backbone.calling import Inputs, call, device_of, main_tensor
from haltwise.backbone.heads import Head
from haltwise.core.errors import HaltwiseError
from haltwise.core.staged import take_rows
from haltwise.data.samples import Samples
from haltwise.tasks.classify.classes import Classes, match_classes
from haltwise.tasks.classify.feed import Feed
from haltwise.tasks.classify.options import Options
from haltwise.tasks.classify.preprocessing import choose_encoder
from haltwise.tasks.classify.sources import Source
from haltwise.tasks.classify.tracing import collect

#: A head's hidden layer is the widest that keeps it within a share of the model's work, and a size that trains fast.
HIDDEN_WIDTHS, HEAD_SHARE, HEAD_WEIGHTS = (256, 128, 64, 32), 0.02, 850_000
SAMPLES_TO_MATCH_ON = 96


@dataclass(frozen=True)
class Prepared:
    attached: Attached
    feed: Feed
    classes: Classes
    probe: Inputs


def prepare(
    source: Source, training: Samples, calibration: Samples, options: Options, device: torch.device
) -> Prepared:
    model = source.model.to(device)
    feed = Feed.of(model, choose_encoder(source, training, options.tokenizer, options.image_size), device)
    example = feed.example(training)
    taps = find_taps(model, example, options.blocks)
    outputs = None if source.headless or taps[-1].kind != "vector" else taps[-1].shape[0]
    if outputs == 1:
        raise HaltwiseError(
            "Expected a score for each class, but the model gives a single logit. Wrap it to return two, (0, logit)."
        )

    if training.labels is not None and calibration.labels is not None:

        def answers() -> Tensor:
            few = training.take(range(min(len(training), SAMPLES_TO_MATCH_ON)))
            [scores] = collect(lambda inputs: [cast(Tensor, main_tensor(call(model, inputs)))], feed, few, "Matching")
            return scores.argmax(1)

        labels = [*training.labels, *calibration.labels]
        classes = match_classes(labels, outputs, source.class_names, answers)
    elif outputs is None:
        raise HaltwiseError(
            f"Without labels the model's own answers are used, but {type(model).__name__} has no head. "
            "Give labels, or a model with a head."
        )
    else:
        classes = Classes(source.class_names or list(range(outputs)), own=True)

    widest = max(Head(tap, 1).width for tap in taps[:-1])
    allowed = min(HEAD_SHARE * taps[-1].work, HEAD_WEIGHTS)
    hidden = next((width for width in HIDDEN_WIDTHS if width * widest <= allowed and width >= len(classes.names)), 0)
    attached = attach(model, example, None if classes.own else len(classes.names), blocks=options.blocks, hidden=hidden)
    attached.cut_for(example)
    if attached.couples_rows:
        raise HaltwiseError(
            f"{type(model).__name__} answers a row differently alone and in a batch, so no certificate can hold for it. "
            "Look for batch statistics, dropout that stays on in eval mode, or a branch on the batch size."
        )
    return Prepared(attached, feed, classes, synthetic(attached, example, rows=3))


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
