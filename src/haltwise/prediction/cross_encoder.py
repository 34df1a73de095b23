"""An adapter that lets a fitted model stand in for a `CrossEncoder` of sentence-transformers."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib import import_module
from types import SimpleNamespace
from typing import Any

import numpy as np

from haltwise.data.samples import Samples
from haltwise.inference.certificate import Json
from haltwise.inference.decoding import Deferred, LabelSetDecoder, Logits, ScoreDecoder, is_void, sigmoid, softmax
from haltwise.inference.errors import HaltwiseError, require
from haltwise.inference.preprocessing import chunks
from haltwise.inference.ranking import MOST_CANDIDATES, NOT_FINITE, Query, RankingDecoder
from haltwise.prediction.answerer import Answerer

ACTIVATIONS: dict[str, Callable[[Logits], Logits]] = {"Identity": np.asarray, "Sigmoid": sigmoid, "Softmax": softmax}


class CrossEncoderAdapter:
    """Gives a fitted `model` the `predict` and `rank` of a `CrossEncoder`, and the `score` that LangChain calls."""

    #: The evaluators of sentence-transformers note their results here.
    model_card_data = SimpleNamespace(set_evaluation_metrics=lambda *arguments: None)

    def __init__(self, model: Answerer) -> None:
        if model.preprocessor.takes != "text" or model.decoder.kind == "tokens":
            raise HaltwiseError(
                f"Expected a model for pairs of texts, but this one gives {model.decoder.kind} for "
                f"{model.preprocessor.takes}s. Use its predict."
            )
        if isinstance(model.answer(Samples("text", [])), Deferred):
            raise HaltwiseError(
                "Expected a model with logits for every pair, but this one defers some pairs to a function, which has "
                "none. Use its predict."
            )
        if getattr(model.preprocessor, "scored", False):
            raise HaltwiseError(
                "Expected a model that reads pairs alone, but this one also needs the retriever's scores. Use its "
                "rank, or fit on data without them."
            )
        self.model = model
        self.num_labels = model.decoder.width
        with suppress(ImportError):  # LangChain's reranker checks the type.
            import_module("langchain_core.cross_encoders").BaseCrossEncoder.register(type(self))

    def predict(
        self,
        inputs: Any = None,
        *,
        sentences: Any = None,
        batch_size: int | None = None,
        show_progress_bar: bool | None = None,
        activation_fn: Callable[[Any], Any] | None = None,
        apply_softmax: bool | None = False,
        convert_to_numpy: bool = True,
        convert_to_tensor: bool = False,
        activation_fct: Callable[[Any], Any] | None = None,
        num_workers: int | None = None,
        **others: object,
    ) -> Any:
        """Score one pair or a list of them, as (pairs,) for one label and otherwise as (pairs, labels).

        For a reranker, the pairs that share a query are its candidates, in the retriever's order. `sentences`,
        `activation_fct` and `num_workers` are the older arguments that `CrossEncoder` still takes.
        """
        if given := [name for name, value in others.items() if value is not None]:
            raise HaltwiseError(f"Expected the prompt and the device of the fit, but got {given}. Leave them out.")
        pairs = list(sentences if inputs is None else inputs)
        is_one = bool(pairs) and isinstance(pairs[0], str)
        logits = self._logits([pairs] if is_one else pairs, batch_size)
        activation = activation_fn or activation_fct
        scores: Any = activation(_tensor(logits)).numpy(force=True) if activation else self._activated(logits)
        if self.num_labels == 1:
            scores = np.where(is_void(logits), np.nan, scores.reshape(-1))
        elif apply_softmax and scores.ndim > 1:
            scores = softmax(scores)
        if convert_to_tensor or not convert_to_numpy:
            scores = _tensor(scores) if convert_to_tensor else list(_tensor(scores))
        return scores[0] if is_one else scores

    def rank(
        self,
        query: str,
        documents: Sequence[str],
        top_k: int | None = None,
        return_documents: bool = False,
        **options: Any,
    ) -> list[Json]:
        """List the `corpus_id` and `score` of the best `top_k` documents, or of all. It takes `predict`'s options."""
        if self.num_labels != 1 and not isinstance(self.model.decoder, RankingDecoder):
            raise HaltwiseError(f"Expected one score to rank by, but this model gives {self.num_labels}. Use predict.")
        texts = list(documents)
        scores = self.score([(query, text) for text in texts], **options)
        ranking: list[Json] = [
            {"corpus_id": at, "score": score} | ({"text": texts[at]} if return_documents else {})
            for at, score in enumerate(scores)
        ]
        return sorted(ranking, key=lambda each: -each["score"])[:top_k]

    def score(self, text_pairs: Sequence[tuple[str, str]], **options: Any) -> list[float]:
        """Give each pair one score to sort by. Of several labels it is the second one's, as in LangChain."""
        scores = [float(each[1] if each.ndim else each) for each in self.predict(text_pairs, **options)]
        if np.isnan(scores).any():
            raise HaltwiseError(NOT_FINITE)
        return scores

    def _activated(self, logits: Logits) -> Logits:
        """Apply the original's activation or, if it named none, put the logits on the scale of the model's answers."""
        decoder = self.model.decoder
        if name := self.model.facts.get("activation"):
            return ACTIVATIONS[name](logits)
        if isinstance(decoder, LabelSetDecoder):
            return decoder.probabilities(logits)
        if isinstance(decoder, RankingDecoder | ScoreDecoder) and self.num_labels == 1:
            return decoder.scores(logits)
        return logits

    def _logits(self, pairs: Sequence[Any], batch_size: int | None) -> Logits:
        for pair in pairs:
            is_pair = isinstance(pair, list | tuple | np.ndarray) and len(pair) == 2
            if not (is_pair and all(isinstance(text, str) for text in pair)):
                raise HaltwiseError(f"Expected pairs of texts, but got {pair!r:.60}. Pass (query, document) for each.")
        self.model.check_options(None, False, batch_size)
        decoder = self.model.decoder
        if not isinstance(decoder, RankingDecoder):
            return self.model.answer(Samples("text", list(map(tuple, pairs))), batch_size=batch_size).output
        rows_of = defaultdict(list)
        for row, (query, _) in enumerate(pairs):
            rows_of[query].append(row)
        lists = [(query, part) for query, rows in rows_of.items() for part in chunks(rows, MOST_CANDIDATES)]
        queries = [Query.checked(query, [pairs[row][1] for row in rows]) for query, rows in lists]
        output: Any = self.model.answer(Samples("text", queries), batch_size=batch_size).output
        logit = decoder.logit(output.values)[np.argsort([row for _, rows in lists for row in rows])]
        # Of two logits the exits learn only the difference. Centred, the second alone gives the certified order.
        return np.outer(logit, [1] if decoder.width == 1 else [-0.5, 0.5]).astype(np.float32)


def _tensor(values: np.ndarray) -> Any:
    return require("torch", "An activation or a tensor").from_numpy(values)
