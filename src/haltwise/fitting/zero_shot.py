"""The verbs, where the reference is what transformers' zero-shot pipeline makes of an NLI model."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import torch

from haltwise.data.samples import Samples
from haltwise.fitting.options import PretrainedOptions
from haltwise.fitting.task import PretrainedTask
from haltwise.inference.errors import HaltwiseError, warn
from haltwise.inference.huggingface import HuggingFace
from haltwise.inference.preprocessing import TextPreprocessor
from haltwise.inference.progress import log
from haltwise.inference.zero_shot import OPTIONS, ZeroShot
from haltwise.models.backbone import Backbone, open_feed
from haltwise.models.libraries import check_zero_shot
from haltwise.models.preprocessors import choose_preprocessor, open_tokenizer
from haltwise.models.sources import Source, open_model
from haltwise.models.zero_shot import PairFormat, ZeroShotSource, entailment_id, is_pipeline, nli_in
from haltwise.outputs.base import Output
from haltwise.outputs.classes import Classes
from haltwise.outputs.multi_label import MultiLabel
from haltwise.outputs.single_label import SingleLabel
from haltwise.plans.fast import FastModel
from haltwise.tasks.fitted import ModelSource


@dataclass(frozen=True, kw_only=True)
class ZeroShotOptions(PretrainedOptions):
    methods = ("heads",)

    candidate_labels: object = None
    hypothesis_template: str | None = None
    multi_label: bool | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("blocks", "top_k", "image_size"):
            if getattr(self, name) is not None:
                raise HaltwiseError(
                    f"--{name.replace('_', '-')} does not apply to a zero-shot classifier. Leave it out."
                )


class ZeroShotTask(PretrainedTask):
    """Opens an NLI model as a classifier of the candidate labels, which is then fitted and saved like any other."""

    options_type = ZeroShotOptions
    options: ZeroShotOptions
    asked: ZeroShot
    tokenizer: object
    has_batch_size = False

    @classmethod
    def with_options(cls, given: Mapping[str, Any]) -> Self:
        """Set the options, keeping a `multi_label` that is off, since it overrules that of a pipeline."""
        task = cls(replace(super().with_options(given).options, multi_label=given.get("multi_label")))
        task.has_batch_size = given.get("batch_size") is not None
        return task

    def expect(self, model: ModelSource | FastModel) -> None:
        """Settle the labels and the tokenizer. Those that a pipeline was made with hold unless `fit` got others."""
        options = self.options
        pipeline: HuggingFace = model if is_pipeline(model) else None
        given = {**pipeline._preprocess_params, **pipeline._postprocess_params} if pipeline else {}
        given |= {"multi_label": True} if options.output == MultiLabel.name else {}
        given |= {name: value for name in OPTIONS if (value := getattr(options, name)) is not None}
        if "candidate_labels" not in given:
            raise HaltwiseError(
                "A zero-shot classifier is fitted for fixed labels, but got none. Pass --candidate-labels A,B,... or, "
                "in Python, candidate_labels=[...]."
            )
        self.asked = ZeroShot.checked(**given)
        self.tokenizer = pipeline.tokenizer if pipeline and options.tokenizer is None else options.tokenizer
        self.kind = MultiLabel.name if self.asked.multi_label else SingleLabel.name
        if options.output not in (None, self.kind):
            raise HaltwiseError(
                f"This zero-shot classifier is {self.kind}, but got --output {options.output}. Drop it."
            )

    def open(self, model: ModelSource, training: Samples) -> Source:
        if training.kind != "text" or not isinstance(training.items[0], str):
            found = "pairs of texts" if training.kind == "text" else f"{training.kind}s"
            raise HaltwiseError(
                f"Expected single texts to pair with each candidate label, but the data are {found}. Pass texts or, "
                "for a table, name one column with --text."
            )
        if not self.asked.multi_label and any(isinstance(label, tuple) for label in training.labels or ()):
            raise HaltwiseError("Expected one label a row, but some rows have several. Add --multi-label.")
        nli = open_model(nli_in(model))
        _check_nli(nli, self.asked)
        # The pipeline reads none of the settings of sentence-transformers, and so a bare source stands in.
        preprocessor = choose_preprocessor(Source(nli.model), training, open_tokenizer(nli, self.tokenizer), None)
        assert isinstance(preprocessor, TextPreprocessor)
        form = PairFormat.of(preprocessor, self.asked.hypotheses)
        self.tokenizer = preprocessor.tokenizer
        preprocessor.tokenizer.model_max_length = form.text_limit
        return ZeroShotSource.of(nli, self.asked, form)

    def attach(self, source: Source, training: Samples, device: torch.device) -> tuple[Backbone, Output]:
        """Give the classifier its one exit. Its layers see a row for each pair, which no head could read as a text."""
        feed = open_feed(source, training, self.tokenizer, None, device)
        check_zero_shot(source, feed, training)
        if not self.has_batch_size:  # The default counts pairs, or timing many labels would take minutes.
            self.options = replace(self.options, batch_size=feed.rows_within(self.options.batch_size))
        asked = self.asked
        output = (MultiLabel if asked.multi_label else SingleLabel)(Classes(asked.candidate_labels, own=True))
        log.info(
            "Output: %s, zero-shot among %s, with hypotheses such as %r.",
            output.name,
            asked.candidate_labels[:12],
            asked.hypotheses[0],
        )
        return Backbone.attach(source, feed, training, output.decoder.width, new_head=False, blocks=[]), output


def _check_nli(nli: Source, asked: ZeroShot) -> None:
    name = nli.name or type(nli.model).__name__
    if nli.unread_head or len(nli.class_names or ()) < 1 + asked.multi_label:
        raise HaltwiseError(
            "Expected an NLI model of transformers, a sequence classifier with logits for entailment and "
            f"contradiction, but {name} has no such head. Use one such as cross-encoder/nli-MiniLM2-L6-H768."
        )
    if entailment_id(nli.config) == -1:
        warn(
            f"None of the labels of {name} is entailment: {nli.class_names!s:.80}. The last one is taken for it, as "
            "in transformers' pipeline. Check that this is an NLI model."
        )
