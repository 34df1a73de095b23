"""Everything that `fit` can do, and refuse, before the long work."""

from dataclasses import dataclass

import torch
from torch import Tensor

from haltwise.data.samples import Samples
from haltwise.inference.errors import HaltwiseError
from haltwise.models.attached import Attached
from haltwise.models.backbone import Backbone, open_feed, own_outputs, own_width
from haltwise.models.feed import Feed
from haltwise.models.inputs import Inputs
from haltwise.models.sources import Source
from haltwise.tasks.classify.classes import Classes, match_classes
from haltwise.tasks.classify.options import Options

SAMPLES_TO_MATCH_ON = 192


@dataclass(frozen=True)
class Prepared:
    attached: Attached
    feed: Feed
    classes: Classes
    probe: Inputs


def prepare(source: Source, training: Samples, options: Options, device: torch.device) -> Prepared:
    feed = open_feed(source, training, options.tokenizer, options.image_size, device)
    classes = _classes(source, own_width(source, feed, training, options.blocks), feed, training)
    backbone = Backbone.attach(source, feed, training, len(classes.names), not classes.own, options.blocks)
    return Prepared(backbone.attached, feed, classes, backbone.example)


def _classes(source: Source, outputs: int | None, feed: Feed, training: Samples) -> Classes:
    if source.problem_type in ("multi_label_classification", "regression"):
        raise HaltwiseError(
            f"Expected a model that picks one class per input, but its problem type is {source.problem_type}. "
            "Use haltwise.attach with a policy of your own."
        )
    if outputs == 1:
        raise HaltwiseError(
            "Expected a score for each class, but the model gives a single logit. Wrap it to return two, (0, logit)."
        )

    def answers() -> Tensor:
        few = training.take(range(min(len(training), SAMPLES_TO_MATCH_ON)))
        return own_outputs(source, feed, few).argmax(1)

    if training.labels is not None:
        return match_classes(training.labels, outputs, source.class_names, answers)
    if outputs is None:
        raise HaltwiseError(
            f"Without labels the model's own answers are used, but {type(source.model).__name__} has no head. "
            "Give labels, or a model with a classification head."
        )
    scores = own_outputs(source, feed, training.take(range(min(8, len(training)))))
    if scores.min() >= 0 and scores.max() <= 1 and (scores > 0.5).sum(1).max() > 1:
        raise HaltwiseError(
            "Expected one class for each input, but the model gives several a probability over a half, as a "
            "multi-label head does. If only the likeliest counts, return its logits."
        )
    return Classes(source.class_names or list(range(outputs)), own=True)
