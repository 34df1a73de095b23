"""A fitted model of pairs, called as a `CrossEncoder` of sentence-transformers is."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib import import_module
from types import SimpleNamespace
from typing import Any

import numpy as np

from haltwise.data.samples import Samples
from haltwise.inference.certificate import Json
from haltwise.inference.decoding import Deferred, LabelSetDecoder, ScoreDecoder, is_void, softmax
from haltwise.inference.errors import HaltwiseError, require
from haltwise.inference.ranking import NOT_FINITE, Query, RankingDecoder
from haltwise.prediction.answerer import Answerer


class CrossEncoderAdapter:
    """`predict` and `rank` of a `CrossEncoder`, and `score` of LangChain's cross-encoders, for a fitted `model`."""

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
        self.model = model
        self.num_labels = 1 if isinstance(model.decoder, RankingDecoder) else model.decoder.width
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
        **others: object,
    ) -> Any:
        """Score one pair or a list of them: (pairs,) for one label, and otherwise the logits (pairs, labels).

        A multi-label model gives each label's probability in place of its logit.
        For a reranker, the pairs that share a query are its candidates, in the retriever's order.
        """
        if given := [name for name, value in others.items() if value is not None]:
            raise HaltwiseError(f"Expected the prompt and the device of the fit, but got {given}. Leave them out.")
        pairs = list(sentences if inputs is None else inputs)
        is_one = bool(pairs) and isinstance(pairs[0], str)
        logits = self._logits([pairs] if is_one else pairs, batch_size)
        decoder = self.model.decoder
        if activation_fn is not None:
            logits = decoder.logit(logits)[:, None] if isinstance(decoder, RankingDecoder) else logits
            scores = activation_fn(_tensor(logits)).numpy()
        elif isinstance(decoder, LabelSetDecoder):
            scores = decoder.probabilities(logits)
        else:
            scores = decoder.scores(logits) if isinstance(decoder, RankingDecoder | ScoreDecoder) else logits
        if self.num_labels == 1:
            scores = np.where(is_void(logits), np.nan, scores.reshape(-1))
        elif apply_softmax:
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
        """The `corpus_id` and `score` of the best `top_k` documents, or of all. `options` are those of `predict`."""
        if self.num_labels != 1:
            raise HaltwiseError(f"Expected one score to rank by, but this model gives {self.num_labels}. Use predict.")
        scores = self.predict([(query, document) for document in documents], **options)
        if np.isnan(list(map(float, scores))).any():
            raise HaltwiseError(NOT_FINITE)
        ranking = [
            {"corpus_id": at, "score": float(score)} | ({"text": documents[at]} if return_documents else {})
            for at, score in enumerate(scores)
        ]
        return sorted(ranking, key=lambda each: -each["score"])[:top_k]  # type: ignore[operator]

    def score(self, text_pairs: Sequence[tuple[str, str]]) -> list[float]:
        """One score for each pair. Of several labels, it is the last one's."""
        scores = self.predict(text_pairs)
        return list(map(float, scores if self.num_labels == 1 else scores[:, -1]))

    def _logits(self, pairs: Sequence[Any], batch_size: int | None) -> np.ndarray:
        for pair in pairs:
            is_pair = isinstance(pair, list | tuple | np.ndarray) and len(pair) == 2
            if not (is_pair and all(isinstance(text, str) for text in pair)):
                raise HaltwiseError(f"Expected pairs of texts, but got {pair!r:.60}. Pass (query, document) for each.")
        self.model.check_options(None, False, batch_size)
        if not isinstance(self.model.decoder, RankingDecoder):
            return self.model.answer(Samples("text", list(map(tuple, pairs))), batch_size=batch_size).output
        rows_of = defaultdict(list)
        for row, (query, _) in enumerate(pairs):
            rows_of[query].append(row)
        queries = [Query.checked(query, [pairs[row][1] for row in rows]) for query, rows in rows_of.items()]
        output: Any = self.model.answer(Samples("text", queries), batch_size=batch_size).output
        return np.asarray(output.values[np.argsort([row for rows in rows_of.values() for row in rows])])


def _tensor(values: np.ndarray) -> Any:
    return require("torch", "An activation or a tensor").from_numpy(values)
