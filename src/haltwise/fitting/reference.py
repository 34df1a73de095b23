"""Giving the user's model its exits, and checking it against the data before any training starts."""

import torch

from haltwise.data.samples import Samples
from haltwise.fitting.options import PretrainedOptions
from haltwise.fitting.rows import partial_caveats
from haltwise.fitting.split import (
    Units,
    check_class_sizes,
    one_of_each,
)
from haltwise.inference.errors import HaltwiseError
from haltwise.inference.progress import log
from haltwise.inference.ragged import values_of
from haltwise.models.backbone import Backbone, open_feed, own_outputs, own_width
from haltwise.models.feed import Feed, answer
from haltwise.models.libraries import check_library, is_cross_encoder
from haltwise.models.sources import Source
from haltwise.outputs.base import Output, OwnHead
from haltwise.outputs.kinds import OUTPUTS, choose_output
from haltwise.outputs.ranking import Ranking
from haltwise.outputs.single_label import SingleLabel
from haltwise.selection.bounds import RiskLimit

#: The model's own head is compared with the labels on about this many rows.
ROWS_TO_MATCH_ON = 256
FEWEST_TO_MATCH_ON = 20


def attach(
    source: Source, kind: str | None, training: Samples, options: PretrainedOptions, device: torch.device
) -> tuple[Backbone, Output]:
    """Give the model untrained exits. `kind` is that of its output, if that is known without a look at its answers."""
    for_texts = OUTPUTS[kind or SingleLabel.name].text_preprocessor
    if for_texts.context and options.train != "heads":
        raise HaltwiseError(
            f"--train {options.train} is not for the output {kind}, whose students learn instead. Drop it."
        )
    if options.top_k and kind != Ranking.name:
        raise HaltwiseError("--top-k is for a ranking, but these data have no query and documents. Leave it out.")
    feed = open_feed(source, training, options.tokenizer, options.image_size, device, for_texts)
    ranks = kind == Ranking.name
    check_library(source, feed, training, options.tokenizer, ranks)
    problem_type = source.problem_type
    head = None
    labels = training.labels
    if own_width(source, feed, training, options.blocks) is not None:
        # Distinct inputs, or one that repeats would speak for the whole head. Their labels go first.
        rows = one_of_each(range(len(training)), training.hashes())[: _few(feed, training)]
        logits = values_of(own_outputs(source, feed, training.take(rows)))
        # Where no activation is named, CrossEncoder puts a sigmoid on a lone logit.
        usual = "Sigmoid" if logits.shape[1] == 1 and is_cross_encoder(source, ranks) else None
        head = OwnHead(logits, source.class_names, (source.sentence.activation or usual) == "Sigmoid")
        if head.sigmoid and head.width > 1:
            problem_type = "multi_label_classification"
        labels = training.take([*rows, *sorted({*range(len(training))} - {*rows})]).labels
    output = choose_output(kind, labels, head, problem_type)
    if isinstance(output, Ranking) and options.top_k:
        output = output.at(options.top_k)
    if getattr(feed.preprocessor, "scored", False):
        log.info("The data have the retriever's scores, so every call to the fitted model will need them too.")
    output.use(feed.preprocessor)
    return Backbone.attach(source, feed, training, output.decoder.width, not output.own, options.blocks), output


def _few(feed: Feed, samples: Samples) -> int:
    """Count the samples that give about `ROWS_TO_MATCH_ON` answers. A text to tag gives one for each word."""
    layout = feed.layout(samples.take(range(min(len(samples), FEWEST_TO_MATCH_ON))))
    answers = 1 if layout is None else max(len(layout.values) / len(layout), 1)
    return max(round(ROWS_TO_MATCH_ON / answers), FEWEST_TO_MATCH_ON)


def check_data(
    backbone: Backbone, output: Output, training: Samples, units: Units, test: Samples | None, limit: RiskLimit
) -> None:
    """Check that the model can read the calibration and test data, and that those can certify the `limit`."""
    labelled = training.labels is not None
    for samples in filter(None, (units.samples, test)):
        with torch.no_grad():
            answer(backbone.attached.eager(), backbone.feed.example(samples), backbone.example)
        if labelled and samples.labels is not None:
            own = samples.take(row for row, label in enumerate(samples.labels) if label is not None)
            output.targets(own.labels or (), own.items)
        backbone.feed.preprocessor_for(samples).prepared(samples.items)
    partial_caveats(units.samples, output)
    if output.own and units.samples.is_labelled:
        few = units.samples.take(range(min(units.design.distinct, _few(backbone.feed, training))))
        output.check_reference(own_outputs(backbone.source, backbone.feed, few), few.labels or (), few.items)
    if not limit.per_class:
        limit.warn_if_too_few(units.design.distinct)
        return
    expected = output.groups(output.targets(training.labels, training.items), True).present if training.labels else []
    if units.samples.labels and units.samples.is_labelled:
        truth = output.targets(units.samples.labels, units.samples.items)
    elif output.own:
        truth = output.answers(own_outputs(backbone.source, backbone.feed, units.samples))
    else:
        raise HaltwiseError("--per-class with a new head needs a label on every calibration row. Fill them in.")
    check_class_sizes(units.design, output.groups(truth, labelled), expected, limit)
