"""Comparing the reference with what the user's own library makes of the same raw texts."""

import warnings
from collections.abc import Mapping
from copy import deepcopy
from itertools import chain, cycle, islice
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from haltwise.data.samples import Samples
from haltwise.inference.errors import HaltwiseError, HaltwiseWarning, first_line
from haltwise.inference.huggingface import HuggingFace, quiet_transformers
from haltwise.inference.preprocessing import Items, TextPreprocessor
from haltwise.inference.progress import log
from haltwise.models.cut import difference, rounding
from haltwise.models.feed import Feed
from haltwise.models.inputs import Inputs, call, main_tensor
from haltwise.models.preprocessors import USUAL_LENGTH, open_tokenizer, stated_length
from haltwise.models.sentence import CROSS_ENCODER, OWN_MODULE
from haltwise.models.sources import Source
from haltwise.models.zero_shot import ZeroShotClassifier

#: How many of the user's texts are compared, beside those that are made too long for the model.
COMPARED = 3
#: A made text that is run has at most this many words, since a longer one can take minutes.
MOST_WORDS = 1024


def is_cross_encoder(source: Source, ranks: bool) -> bool:
    """Check if `CrossEncoder` runs the model: it says so, or it `ranks` and was given by name."""
    is_named = source.checkpoint is not None and not source.copied
    if source.headless or not (is_named or source.encoder is not None):
        return False
    return source.sentence.kind == CROSS_ENCODER or (ranks and source.sentence.kind is None)


@torch.no_grad()
def check_library(source: Source, feed: Feed, samples: Samples, tokenizer: object, ranks: bool) -> None:
    """Refuse a text model whose library reads or scores some of `samples`, or over-long texts, otherwise than we do.

    A `tokenizer` that the user gives says that theirs is a plain call of it.
    """
    if not isinstance(feed.preprocessor, TextPreprocessor) or source.headless:
        return
    preprocessor, items = feed.preprocessor.plain(samples.items[:64])
    own = open_tokenizer(source, tokenizer)
    limit = stated_length(source, own)
    encoder = None
    if tokenizer is None and is_cross_encoder(source, ranks):
        if source.sentence.uses_template is not False and getattr(own, "chat_template", None):
            raise HaltwiseError(
                "CrossEncoder puts this model's pairs into a chat template, which haltwise does not. If you tokenise "
                "them without it, name the tokenizer with --tokenizer."
            )
        encoder = _open_cross_encoder(source, feed) if source.encoder is None else source.encoder
    runs = encoder is not None and not isinstance(items[0], str)
    long = _too_long(items, min(limit, MOST_WORDS) if runs else limit) if limit else []
    for item in [*items[:COMPARED], *long]:
        with warnings.catch_warnings(action="ignore", category=HaltwiseWarning):
            [(_, inputs)] = preprocessor.batches([item], 1)
        if runs:
            _compare_scores(source, encoder, feed, item, feed.place(inputs))
        elif not (source.sentence.prompt or source.sentence.lowercase):
            _compare_tokens(own, limit or USUAL_LENGTH, item, inputs)


@torch.no_grad()
def check_zero_shot(source: Source, feed: Feed, samples: Samples) -> None:
    """Refuse a zero-shot classifier whose pairs or scores are not those of transformers' pipeline.

    An over-long text is compared by its tokens alone, since it could take minutes to run with every label.
    """
    classifier = cast(ZeroShotClassifier, source.model)
    asked = classifier.asked
    preprocessor, items = cast(TextPreprocessor, feed.preprocessor).plain(samples.items[:64])
    tokenizer = deepcopy(preprocessor.tokenizer)
    tokenizer.model_max_length = classifier.form.limit
    differs = "so the certificate would not be about that pipeline. Fit a function that calls it instead."
    for text in [*_too_long(items, classifier.form.limit), *items[:COMPARED]]:
        inputs = feed.place(preprocessor.alone(text))
        pairs = classifier.pairs(inputs["input_ids"], inputs["attention_mask"])
        real = pairs["attention_mask"].bool()
        for name, rows in tokenizer([[text, each] for each in asked.hypotheses], truncation="only_first").items():
            if name not in pairs or pairs[name][real].tolist() != list(chain.from_iterable(rows)):
                raise HaltwiseError(f"The zero-shot pipeline makes other {name} of {text!r:.80}, {differs}")
    text = min(filter(None, items), key=len, default="a")  # The pipeline refuses an empty one.
    with quiet_transformers("Checking the model") as transformers:
        pipeline = transformers.ZeroShotClassificationPipeline(
            model=classifier.nli, tokenizer=tokenizer, device=feed.device
        )
        answer = pipeline(text, **vars(asked))
    scores = dict(zip(answer["labels"], answer["scores"], strict=True))
    logits = classifier(**feed.place(preprocessor.alone(text)))[0].float().cpu()
    found = logits.sigmoid() if asked.multi_label else logits.softmax(0)
    gap = difference(torch.tensor([scores[label] for label in asked.candidate_labels]), found)
    if gap > max(rounding(feed.dtype, feed.device), 1e-3):
        raise HaltwiseError(f"The zero-shot pipeline's scores for {text!r:.80} are {gap:.1%} away, {differs}")


def _too_long(items: Items, limit: int) -> Items:
    """Make inputs of the user's words that are over the `limit`: one text, or a pair with each text the long one."""
    words = [word for item in items for text in ([item] if isinstance(item, str) else item) for word in text.split()]
    long = " ".join(islice(cycle(words or ["a"]), limit + 1))
    return [long] if isinstance(items[0], str) else [(items[0][0], long), (long, items[0][1])]


def _compare_tokens(tokenizer: HuggingFace, limit: int, item: Any, inputs: Mapping[str, np.ndarray]) -> None:
    """Call the tokenizer as transformers' pipeline does. The same weights run either way, so its tokens decide."""
    expected = tokenizer(*([item] if isinstance(item, str) else item), truncation=True, max_length=limit)
    for name, values in expected.items():
        if values and (name not in inputs or inputs[name][0].tolist() != values):
            raise HaltwiseError(
                f"The model's tokenizer gives other {name} than haltwise for {item!r:.80}, so the certificate would "
                f"not be about your model. {OWN_MODULE}"
            )


def _compare_scores(source: Source, encoder: HuggingFace, feed: Feed, pair: Any, inputs: Inputs) -> None:
    try:
        expected = encoder.predict(
            [tuple(pair)], activation_fn=torch.nn.Identity(), convert_to_tensor=True, show_progress_bar=False
        )
    except Exception as error:  # Then the user gets no score for it either, as past a model's last position.
        log.info("One pair is not compared with CrossEncoder, which fails on it (%s).", first_line(error))
        return
    found = cast(Tensor, main_tensor(call(source.model, inputs)))
    gap = difference(expected.flatten().cpu(), found.flatten().cpu())
    if gap > max(rounding(feed.dtype, feed.device), 1e-3):
        raise HaltwiseError(
            f"CrossEncoder's score for {pair!r:.80} is {gap:.1%} away from that of its model and tokenizer alone, so "
            f"the certificate would not be about your model. {OWN_MODULE}"
        )


def _open_cross_encoder(source: Source, feed: Feed) -> HuggingFace:
    """Load the checkpoint again as sentence-transformers does. It is None if that is not installed, or fails."""
    try:
        with quiet_transformers("Checking the model"), torch.random.fork_rng([]):
            from sentence_transformers import CrossEncoder

            options = {"revision": source.revision, "local_files_only": True, "model_kwargs": {"dtype": feed.dtype}}
            encoder = CrossEncoder(source.name, device=str(feed.device), **options)
    except ModuleNotFoundError:
        return None
    except Exception as error:
        log.info("The model is not compared with CrossEncoder, which cannot load it (%s).", first_line(error))
        return None
    return encoder
