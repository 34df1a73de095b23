"""A fitted model as an estimator of scikit-learn. Nothing else imports that package."""

from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin  # type: ignore[import-untyped]

from haltwise.inference.decoding import Deferred, LabelDecoder, LabelSetDecoder, ScoreDecoder
from haltwise.inference.errors import HaltwiseError
from haltwise.prediction.answerer import Answerer


class Frozen(BaseEstimator):  # type: ignore[misc]
    """The `model` is certified as it is, so `fit` and `clone` change nothing, as for `FrozenEstimator`."""

    def __init__(self, model: Answerer) -> None:
        self.model = model

    def fit(self, X: object, y: object = None) -> Self:
        return self

    def __sklearn_is_fitted__(self) -> bool:
        return True

    def __sklearn_clone__(self) -> Self:
        return self

    def _answer(self, inputs: object) -> Any:
        return self.model.answer(self.model.read(inputs))


class Regressor(RegressorMixin, Frozen):  # type: ignore[misc]
    def predict(self, X: object) -> np.ndarray:
        return np.asarray(self._answer(X).score)


class Classifier(ClassifierMixin, Frozen):  # type: ignore[misc]
    @property
    def classes_(self) -> np.ndarray:
        """The classes in sorted order, which scikit-learn's metrics assume of the columns of `predict_proba`."""
        return np.unique(_names(self.model))

    def predict(self, X: object) -> np.ndarray:
        return np.array(self._answer(X).label)

    def predict_proba(self, X: object) -> np.ndarray:
        """The probabilities (rows, classes). Logits that share a name are one class."""
        result = self._answer(X)
        classes = self.classes_
        probabilities = self.model.decoder.probabilities(result.output).astype(np.float64)
        merged = probabilities @ (_names(self.model)[:, None] == classes)
        if isinstance(result, Deferred):
            for row, scores in result.asked.items():
                merged[row] = np.array([scores.get(name) for name in classes.tolist()], float)  # None becomes NaN.
        totals = merged.sum(1, keepdims=True)
        if None in result.label or not (totals > 0).all():
            raise HaltwiseError(
                "Expected a probability for every class, but some of these inputs were answered without. Use predict, "
                "or defer to a function that scores every class."
            )
        return np.asarray(merged / totals)


class MultiLabelClassifier(ClassifierMixin, Frozen):  # type: ignore[misc]
    """Both methods give (rows, labels), with a column for each of `classes_`."""

    @property
    def classes_(self) -> np.ndarray:
        """The labels in sorted order, as `MultiLabelBinarizer` has them."""
        return np.sort(_names(self.model))

    def predict(self, X: object) -> np.ndarray:
        rows = [np.isin(self.classes_, labels) for labels in self._answer(X).labels]
        return np.array(rows, np.int64).reshape(-1, len(self.classes_))

    def predict_proba(self, X: object) -> np.ndarray:
        return np.asarray(self._answer(X).probabilities[:, _names(self.model).argsort()])


def estimator_for(model: Answerer) -> Frozen:
    decoder = model.decoder
    if isinstance(decoder, LabelSetDecoder):
        return MultiLabelClassifier(model)
    if isinstance(decoder, LabelDecoder | ScoreDecoder):
        return Classifier(model) if decoder.names else Regressor(model)
    raise HaltwiseError(f"Expected a classifier or a scorer, but this model gives {decoder.kind}. Use its predict.")


def _names(model: Any) -> np.ndarray:
    return np.array(model.decoder.names)
