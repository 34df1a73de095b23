"""A fitted model as an estimator of scikit-learn. Nothing else imports that package."""

import re
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin  # type: ignore[import-untyped]

from haltwise.inference.decoding import Deferred, LabelDecoder, LabelSetDecoder, ScoreDecoder
from haltwise.inference.errors import HaltwiseError
from haltwise.prediction.answerer import Answerer


class Frozen(BaseEstimator):  # type: ignore[misc]
    """An estimator around a certified `model`. As for `FrozenEstimator`, `fit` and `clone` change nothing."""

    def __init__(self, model: Answerer) -> None:
        self.model = model

    def fit(self, X: object, y: object = None, **params: object) -> Self:
        return self

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.requires_fit = False
        tags.input_tags.string = self.model.preprocessor.takes == "text"
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return True

    def __sklearn_clone__(self) -> Self:
        return self

    @property
    def _decoder(self) -> Any:
        return self.model.decoder

    def _answer(self, inputs: object) -> Any:
        if isinstance(inputs, np.ndarray) and inputs.dtype.kind in "OU":  # A column of texts, or two of them.
            inputs = (inputs[:, 0] if inputs.shape[1:] == (1,) else inputs).tolist()
        return self.model.answer(self.model.read(inputs))

    def _names(self) -> np.ndarray:
        """List each logit's class. Whole numbers that a file gave as texts are numbers again, as pandas reads them."""
        names = self._decoder.names
        are_numbers = all(re.fullmatch(r"0|-?[1-9][0-9]*", str(name)) for name in names)
        return np.array(list(map(int, names)) if are_numbers else names)


class Regressor(RegressorMixin, Frozen):  # type: ignore[misc]
    def predict(self, X: object) -> np.ndarray:
        return np.asarray(self._answer(X).score)


class Classifier(ClassifierMixin, Frozen):  # type: ignore[misc]
    @property
    def classes_(self) -> np.ndarray:
        """The classes in sorted order, which scikit-learn's metrics assume of the columns of `predict_proba`."""
        return np.unique(self._names())

    def predict(self, X: object) -> np.ndarray:
        renamed = self._renamed()
        return np.array([renamed.get(label, label) for label in self._answer(X).label])

    def predict_proba(self, X: object) -> np.ndarray:
        """Give the probabilities (rows, classes). Logits that share a name are one class."""
        result = self._answer(X)
        classes = self.classes_
        probabilities = self.model.decoder.probabilities(result.output).astype(np.float64)
        merged = probabilities @ (self._names()[:, None] == classes)
        if isinstance(result, Deferred):
            renamed = self._renamed()
            for row, scores in result.asked.items():
                given = {renamed.get(name): score for name, score in scores.items()}
                merged[row] = np.array(list(map(given.get, classes.tolist())), float)  # None becomes NaN.
        totals = merged.sum(1, keepdims=True)
        if None in result.label or not (totals > 0).all():
            raise HaltwiseError(
                "Expected a probability for every class, but some of these inputs were answered without. Use predict, "
                "or defer to a function that scores every class."
            )
        return np.asarray(merged / totals)

    def _renamed(self) -> dict[object, object]:
        return dict(zip(self._decoder.names, self._names().tolist(), strict=True))


class MultiLabelClassifier(ClassifierMixin, Frozen):  # type: ignore[misc]
    """A multi-label classifier. Its predictions and probabilities are (rows, labels), in the order of `classes_`."""

    @property
    def classes_(self) -> np.ndarray:
        """The labels in sorted order, as `MultiLabelBinarizer` has them."""
        return np.sort(self._names())

    def predict(self, X: object) -> np.ndarray:
        result = self._answer(X)
        rows = [[name in (labels or ()) for name in result.names] for labels in result.labels]
        return np.array(rows, np.int64).reshape(result.output.shape)[:, self._names().argsort()]

    def predict_proba(self, X: object) -> np.ndarray:
        return np.asarray(self._answer(X).probabilities[:, self._names().argsort()])


def estimator_for(model: Answerer) -> Frozen:
    decoder = model.decoder
    if isinstance(decoder, LabelSetDecoder):
        return MultiLabelClassifier(model)
    if isinstance(decoder, LabelDecoder | ScoreDecoder):
        return Classifier(model) if decoder.names else Regressor(model)
    raise HaltwiseError(f"Expected a classifier or a scorer, but this model gives {decoder.kind}. Use its predict.")
