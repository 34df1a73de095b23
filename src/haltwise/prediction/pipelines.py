"""Answers in the shapes of transformers' pipelines, for `hw.pipeline` and the server."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from haltwise.data.samples import Samples
from haltwise.inference.certificate import Json
from haltwise.inference.decoding import (
    Deferred,
    LabelDecoder,
    LabelSetDecoder,
    Result,
    ScoreDecoder,
    is_void,
    sigmoid,
    softmax,
)
from haltwise.inference.errors import HaltwiseError
from haltwise.inference.huggingface import load_pretrained
from haltwise.inference.manifest import MANIFEST
from haltwise.inference.preprocessing import TEXTS, Preprocessor, TextPreprocessor
from haltwise.inference.ranking import Query, RankingDecoder
from haltwise.inference.zero_shot import OPTIONS, check_asked
from haltwise.prediction.answerer import Answerer
from haltwise.prediction.cutting import CUTTING, check_cutting, differing

FUNCTIONS = {"none": lambda logits: logits, "sigmoid": sigmoid, "softmax": softmax}
#: Options of transformers that change no answer.
IGNORED = ("padding", "num_workers")
IMAGE_TOP_K = 5
UNSET: Any = object()


def label_scores(model: Answerer, result: Any, row: int, function: str | None = None) -> list[Json]:
    """List one row's labels and scores, from the highest. A `function` of the logits replaces the usual one."""
    if function is not None and function not in FUNCTIONS:
        raise HaltwiseError(f"Expected function_to_apply among {list(FUNCTIONS)}, but got {function!r}.")
    decoder = model.decoder
    logits = result.output[row].reshape(1, -1)
    original = model.facts.get("original") or {}
    names: Sequence[object]
    if is_void(logits)[0]:
        return [{"label": None, "score": np.nan}]
    if isinstance(result, Deferred) and (row in result.asked or result.label[row] is None):
        given = result.asked.get(row, {}).items()  # A function has no logits, and may give no scores.
        return [
            {"label": str(name), "score": score if function in (None, "softmax") else None} for name, score in given
        ]
    if isinstance(decoder, LabelDecoder | LabelSetDecoder):
        names = decoder.names
        scores = softmax(logits) if isinstance(decoder, LabelDecoder) else decoder.probabilities(logits)
    elif isinstance(decoder, ScoreDecoder) and decoder.names and not original:
        names = decoder.names
        logits = np.concatenate([0 * logits, logits], 1)
        scores = np.array([[1 - result.score[row], result.score[row]]])
    else:
        names = original.get("names") or [f"LABEL_{index}" for index in range(decoder.width)]
        usual = FUNCTIONS[original.get("function", "sigmoid")](logits)
        scores = result.score[[[row]]] if isinstance(decoder, ScoreDecoder) and not original else usual
    scores = (FUNCTIONS[function](logits) if function else scores).ravel()
    return [{"label": str(names[at]), "score": float(scores[at])} for at in (-scores).argsort(kind="stable")]


def as_item(model: Answerer, texts: Sequence[str]) -> object:
    """Turn a text or a pair into what `model` takes. To a reranker a pair is a query with one candidate."""
    if isinstance(model.decoder, RankingDecoder):
        if len(texts) != 2:
            raise HaltwiseError("Expected a query and a document for a reranker, but got one text. Pass both.")
        if not model.facts.get("whole", model.facts["audit"]["early"] < len(model.facts["exits"])):
            raise HaltwiseError(
                "This reranker was cut short, and is certified for orders, not for scores. Rank with it."
            )
        return Query(texts[0], (texts[1],), (0.0,))
    return texts[0] if len(texts) == 1 else tuple(texts)


def answer_mixed(model: Answerer, items: Sequence[object], batch_size: int | None) -> list[tuple[Result[Any], int]]:
    """Give each item's result and its row there, from separate batches for texts and for pairs."""
    found: dict[int, tuple[Result[Any], int]] = {}
    for kind in dict.fromkeys(map(type, items)):
        rows = [row for row, item in enumerate(items) if type(item) is kind]
        result = model.answer(Samples("text", [items[row] for row in rows]), batch_size=batch_size)
        found |= {row: (result, place) for place, row in enumerate(rows)}
    return [found[row] for row in range(len(items))]


class Pipeline:
    """A model that is called like transformers' pipeline for its task. `defaults` are options for every call."""

    def __init__(self, model: Answerer, **defaults: Any) -> None:
        if model.preprocessor.takes == "tensor":
            raise HaltwiseError("Expected a model for texts or images, but this one takes arrays. Use hw.load.")
        _check_tokenizer(model.preprocessor, defaults.pop("tokenizer", None))
        self.model = model
        self.defaults = defaults
        self.rank = model.rank
        kind = "token" if model.decoder.kind == "tokens" else model.preprocessor.takes
        self.task = f"{kind}-classification"

    def __call__(self, inputs: Any, **options: Any) -> Any:
        is_one = (
            isinstance(inputs, str | Path | Mapping)
            or not hasattr(inputs, "__iter__")
            or getattr(inputs, "ndim", 0) in (2, 3)
        )
        items = [inputs] if is_one else list(inputs)
        has_own_top_k = "top_k" in options
        options = {name: value for name, value in (self.defaults | options).items() if name not in IGNORED}
        _check_tokenizer(self.model.preprocessor, options.pop("tokenizer", None))
        cutting = {name: options.pop(name, None) for name in CUTTING}
        check_asked(self.model.facts.get("zero_shot"), {name: options.pop(name, None) for name in OPTIONS})
        tasks = {"text": self._texts, "image": self._images, "token": self._entities, "zero": self._zero_shot}
        compute: Any = tasks[self.task.partition("-")[0]]
        known = compute.__code__.co_varnames[: compute.__code__.co_argcount]
        if unknown := sorted(options.keys() - set(known)):
            expected = [*known[2:], *CUTTING, *IGNORED]
            raise HaltwiseError(f"Expected options among {expected}, but got {unknown}. Leave them out.")
        preprocessor = self.model.preprocessor
        if isinstance(preprocessor, TextPreprocessor) and (asked := differing(preprocessor, cutting)):
            check_cutting(preprocessor, preprocessor.sizes([as_item(self.model, _texts_of(e)) for e in items]), asked)
        answers = compute(items, **options)
        # transformers wraps the answer for one text in a list, unless that very call names top_k.
        stays_wrapped = compute == self._texts and isinstance(inputs, str) and not has_own_top_k
        return answers[0] if is_one and not stays_wrapped else answers

    def _texts(
        self,
        inputs: list[Any],
        top_k: int | None = UNSET,
        function_to_apply: str | None = None,
        batch_size: int | None = None,
    ) -> list[Any]:
        items = [as_item(self.model, _texts_of(each)) for each in inputs]
        function = function_to_apply and function_to_apply.lower()
        answers = [label_scores(self.model, *each, function) for each in answer_mixed(self.model, items, batch_size)]
        return [next(iter(each), None) if top_k is UNSET else each[:top_k] for each in answers]

    def _zero_shot(self, inputs: list[Any], batch_size: int | None = None) -> list[Any]:
        if others := [each for each in inputs if not isinstance(each, str)]:
            raise HaltwiseError(f"Expected a text or a list of texts, but got {others[0]!r:.60}.")
        return [
            {"sequence": text, "labels": [each["label"] for each in own], "scores": [each["score"] for each in own]}
            for text, own in zip(inputs, self._texts(inputs, None, None, batch_size), strict=True)
        ]

    def _images(
        self,
        inputs: list[Any],
        top_k: int | None = None,
        function_to_apply: str | None = None,
        batch_size: int | None = None,
    ) -> list[Any]:
        result = self.model.answer(Samples("image", inputs), batch_size=batch_size)
        function = function_to_apply and function_to_apply.lower()
        return [label_scores(self.model, result, row, function)[: top_k or IMAGE_TOP_K] for row in range(len(inputs))]

    def _entities(
        self,
        inputs: list[Any],
        aggregation_strategy: str = "first",
        ignore_labels: Sequence[str] | None = None,
        batch_size: int | None = None,
    ) -> list[Any]:
        check_entity_options(aggregation_strategy, ignore_labels)
        result: Any = self.model.answer(Samples("text", inputs), batch_size=batch_size)
        return [entities_but(ignore_labels, found) for found in result.entities]


class ZeroShotPipeline(Pipeline):
    """A model that is called like transformers' zero-shot pipeline. Options that are left out are as fitted."""

    def __init__(self, model: Answerer, **defaults: Any) -> None:
        super().__init__(model, **defaults)
        check_asked(model.facts["zero_shot"], defaults)
        self.task = "zero-shot-classification"

    def __call__(self, sequences: Any, candidate_labels: Any = None, **options: Any) -> Any:  # type: ignore[override]
        return super().__call__(sequences, candidate_labels=candidate_labels, **options)


def pipeline_for(model: Answerer, **defaults: Any) -> Pipeline:
    """Make the pipeline of the task that the model was fitted for."""
    return (ZeroShotPipeline if model.facts.get("zero_shot") else Pipeline)(model, **defaults)


def entities_but(ignored: Sequence[str] | None, entities: list[Json] | None) -> list[Json] | None:
    """Leave out the `entities` of the `ignored` types. None, for a text without an answer, stays None."""
    return entities and [each for each in entities if each["entity_group"] not in (ignored or ())]


def check_entity_options(strategy: str | None, ignored: Sequence[str] | None) -> None:
    if ignored is not None and "O" not in ignored:
        raise HaltwiseError(
            f"Expected 'O' among the ignore_labels, since words outside any entity are never listed, but got "
            f"{ignored!r:.60}. Add it."
        )
    if strategy is not None and str(getattr(strategy, "value", strategy)).lower() != "first":
        raise HaltwiseError(
            f"Expected the aggregation_strategy 'first', whose entities were certified, but got {strategy!r}."
        )


def _check_tokenizer(preprocessor: Preprocessor, given: Any) -> None:
    """Refuse a tokenizer, or the name of one, that reads texts otherwise than the model's own."""
    if given is None or not isinstance(preprocessor, TextPreprocessor):
        return
    if isinstance(given, str | Path):
        if Path(given).is_file() or Path(given, MANIFEST).is_file():  # The model's own name, given twice.
            return
        given = load_pretrained("AutoTokenizer", str(given))
    texts = [*TEXTS, TEXTS[1] + " a" * preprocessor.max_length]
    ours, theirs = (
        each(texts, truncation=True, max_length=preprocessor.max_length).data["input_ids"]
        for each in (preprocessor.tokenizer, given)
    )
    if ours != theirs:
        raise HaltwiseError(
            "Expected the tokenizer that the model was certified with, but this one gives other tokens. Leave it out, "
            "or fit again with it."
        )


def _texts_of(given: Any) -> list[str]:
    texts = [given.get("text"), given.get("text_pair")] if isinstance(given, Mapping) else given
    texts = [each for each in texts if each is not None] if isinstance(texts, list | tuple) else [texts]
    if len(texts) not in (1, 2) or not all(isinstance(each, str) for each in texts):
        raise HaltwiseError(f"Expected a text, or {{'text': ..., 'text_pair': ...}}, but got {given!r:.60}.")
    return list(map(str, texts))
