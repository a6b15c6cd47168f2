"""The classifier and the regressor."""

from __future__ import annotations

from typing import Any, Self

import numpy as np
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.utils.multiclass import type_of_target
from sklearn.utils.validation import check_array, column_or_1d

from veles_lite.estimators._base import NetEstimator
from veles_lite.prediction._results import classes_of


class Classifier(ClassifierMixin, NetEstimator):
    """Learns a class for each sample, or for a matrix of 0 and 1 a yes or no for each column.

    `layers` is a list of layers, a function that makes one from the loader, or a `Net`, which gets a new head
    if its own does not fit. By default it is a small net that suits the samples. `class_weight` is an
    evaluator's ``class_weights``. With a `validation_ratio`, the best epoch and any threshold are chosen on
    that share. `layout` is the loader's: with ``"NTC"``, ``"NCT"`` or ``"NT"``, samples are sequences.
    """

    classes_: Any

    def __init__(
        self,
        layers: Any = None,
        *,
        epochs: int | None = None,
        learning_rate: float | None = None,
        minibatch_size: int = 32,
        weights_decay: float = 0.01,
        optimizer: str = "adamw",
        class_weight: Any = None,
        validation_ratio: float = 0.0,
        moving_average: float | None = None,
        pipeline: Any = None,
        normalization: str | None = None,
        layout: str | None = None,
        random_state: Any = 0,
        device: Any = None,
    ) -> None:
        self.layers, self.epochs, self.learning_rate = layers, epochs, learning_rate
        self.minibatch_size, self.weights_decay, self.optimizer = minibatch_size, weights_decay, optimizer
        self.class_weight, self.validation_ratio, self.moving_average = (
            class_weight,
            validation_ratio,
            moving_average,
        )
        self.pipeline, self.normalization, self.layout = pipeline, normalization, layout
        self.random_state, self.device = random_state, device

    def partial_fit(self, X: Any, y: Any, classes: Any = None, sample_weight: Any = None) -> Self:
        """Train on for one pass over `X`. The first call settles the scaling, and names all `classes`."""
        if not self.__sklearn_is_fitted__():
            self._forget()
            if classes is None and np.ndim(y) < 2:
                raise ValueError("classes must be passed on the first call to partial_fit.")
            self.classes_ = None if classes is None else np.unique(classes)
        elif classes is not None and not np.array_equal(np.unique(classes), self.classes_):
            raise ValueError(f"classes={classes!r} is not the same as on the first call, {self.classes_!r}.")
        return self._learn(X, y, sample_weight, is_partial=True)

    def predict_proba(self, X: Any) -> np.ndarray:
        """The probability of each of `classes_`, for each sample."""
        chances = self._answers(X).astype(float)
        return chances if self._has_tags else chances / chances.sum(1, keepdims=True)

    def predict(self, X: Any) -> np.ndarray:
        """Labels of the type that `fit` was given."""
        chosen = classes_of(self._answers(X), self.model_._preprocessing)
        return chosen.astype(self._label_type) if self._has_tags else self.classes_[chosen]

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags

    def _task(self, y: Any, is_first: bool) -> tuple[np.ndarray, list[str], dict[str, Any]]:
        y = check_array(y, ensure_2d=False, dtype=None, input_name="y")
        kind = type_of_target(y, input_name="y", raise_unknown=True)
        if kind not in ("binary", "multiclass", "multilabel-indicator"):
            raise ValueError(
                f"Unknown label type: {kind}. A Classifier takes classes; for numbers, use a Regressor."
            )
        has_tags, weights = kind == "multilabel-indicator", {"class_weights": self.class_weight}
        if is_first:
            self._has_tags, self._label_type = has_tags, y.dtype
        if has_tags:
            self.classes_ = np.arange(y.shape[1])
            return y, [], {"targets": "tags", "loss_function": "binary", "evaluator_config": weights}
        y = column_or_1d(y, warn=True)
        if getattr(self, "classes_", None) is None:
            self.classes_ = np.unique(y)
        if len(self.classes_) < 2:
            raise ValueError(
                f"A Classifier needs at least 2 classes, and y has 1 class: {self.classes_[0]!r}."
            )
        if len(unknown := np.setdiff1d(y, self.classes_)):
            raise ValueError(f"y holds {unknown[0]!r}, which is not among the classes {self.classes_!r}.")
        task = {"targets": "labels", "loss_function": "softmax", "evaluator_config": weights}
        return np.asarray(np.searchsorted(self.classes_, y)), list(map(str, self.classes_.tolist())), task


class Regressor(RegressorMixin, NetEstimator):
    """Learns one number or several for each sample, which it standardises. The rest is as in `Classifier`.

    `loss` is a workflow's ``loss_function``.
    """

    def __init__(
        self,
        layers: Any = None,
        *,
        epochs: int | None = None,
        learning_rate: float | None = None,
        minibatch_size: int = 32,
        weights_decay: float = 0.01,
        optimizer: str = "adamw",
        loss: Any = "mse",
        validation_ratio: float = 0.0,
        moving_average: float | None = None,
        pipeline: Any = None,
        normalization: str | None = None,
        layout: str | None = None,
        random_state: Any = 0,
        device: Any = None,
    ) -> None:
        self.layers, self.epochs, self.learning_rate = layers, epochs, learning_rate
        self.minibatch_size, self.weights_decay, self.optimizer = minibatch_size, weights_decay, optimizer
        self.loss, self.validation_ratio, self.moving_average = loss, validation_ratio, moving_average
        self.pipeline, self.normalization, self.layout = pipeline, normalization, layout
        self.random_state, self.device = random_state, device

    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Train on for one pass over `X`. The first call settles the preprocessing."""
        return self._learn(X, y, sample_weight, is_partial=True)

    def predict(self, X: Any) -> np.ndarray:
        """In the shape and the units of the `y` that `fit` was given."""
        return self._answers(X).reshape(-1, *self._target_shape).astype(float)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def _task(self, y: Any, is_first: bool) -> tuple[np.ndarray, list[str], dict[str, Any]]:
        y = check_array(y, ensure_2d=False, allow_nd=True, dtype=float, input_name="y")
        if is_first:
            self._target_shape = y.shape[1:]
        return y, [], {"targets": "values", "loss_function": self.loss}
