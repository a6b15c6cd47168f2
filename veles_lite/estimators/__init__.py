"""scikit-learn estimators that train a net. They need the ``sklearn`` extra."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from veles_lite.support.extras import import_extra

# This comes before the other imports, so that a missing scikit-learn is an error that names the extra.
import_extra("sklearn", "sklearn", "An estimator")
# ruff: noqa: E402

from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.utils.multiclass import type_of_target
from sklearn.utils.validation import check_array, column_or_1d

from veles_lite.estimators import pretrained
from veles_lite.estimators.base import NetEstimator, Problem
from veles_lite.estimators.data import EstimatorLoader
from veles_lite.net import Net
from veles_lite.net.source import Arrangement
from veles_lite.prediction import Model
from veles_lite.tasks import Classes, Numbers, Tags

__all__ = ["Classifier", "Regressor"]


class Classifier(ClassifierMixin, NetEstimator):
    """Learns a class for each sample, or for a matrix of 0 and 1 a yes or no for each column.

    `layers` is a list of layers, a function that makes one from the loader, or a `Net`. A trained net keeps
    what it has learnt about the classes in ``y``. The default is a small net that suits the samples.
    `class_weight` is a dict by label, ``"balanced"`` or ``"auto"``. With a `validation_ratio`, that share is
    held out to choose the best epoch and any threshold. With the `layout` ``"NTC"``, ``"NCT"`` or ``"NT"``,
    samples are sequences. `input_precision` is that of a workflow, and holds for prediction too.
    """

    classes_: Any
    #: For a net with one score for two classes, the index in `classes_` of the class that it scores.
    _positive_index: int | None = None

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
        input_precision: str | None = None,
        random_state: Any = 0,
        device: Any = None,
    ) -> None:
        self.layers, self.epochs, self.learning_rate = layers, epochs, learning_rate
        self.minibatch_size, self.weights_decay, self.optimizer = minibatch_size, weights_decay, optimizer
        self.class_weight, self.validation_ratio = class_weight, validation_ratio
        self.moving_average = moving_average
        self.pipeline, self.normalization, self.layout = pipeline, normalization, layout
        self.input_precision, self.random_state, self.device = input_precision, random_state, device

    def partial_fit(self, X: Any, y: Any, classes: Any = None, sample_weight: Any = None) -> Self:
        """Train for one more pass over `X`. The first call fits the scaling, and must name all `classes`."""
        if not self.__sklearn_is_fitted__():
            self._forget()
            if classes is None and np.ndim(y) < 2:
                raise ValueError("classes must be passed on the first call to partial_fit.")
            self.classes_ = None if classes is None else np.unique(classes)
        elif classes is not None and not np.array_equal(np.unique(classes), self.classes_):
            raise ValueError(f"classes={classes!r} is not the same as on the first call, {self.classes_!r}.")
        return self._learn(X, y, sample_weight, None, is_partial=True)

    def predict_proba(self, X: Any) -> np.ndarray:
        """Return the probability of each of `classes_`, for each sample."""
        probabilities = self._predict_rows(X)[0].astype(float)
        if self._positive_index is not None:
            columns = [1 - probabilities, probabilities]
            return np.hstack(columns if self._positive_index == 1 else columns[::-1])
        return probabilities if self._has_tags else probabilities / probabilities.sum(1, keepdims=True)

    def predict(self, X: Any) -> np.ndarray:
        """Return a label for each sample, of the type that `fit` was given."""
        scores, model = self._predict_rows(X)
        chosen = model.task.decode(scores)
        if self._has_tags:
            return chosen.astype(self._label_type)
        return self.classes_[1 - chosen if self._positive_index == 0 else chosen]

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags

    def _predict_rows(self, X: Any) -> tuple[np.ndarray, Model]:
        answers, model = self._predict(X)
        return answers.reshape(len(answers), -1), model

    def _encode_targets(self, y: Any, is_first: bool, net: Net | None) -> Problem:
        columns = getattr(y, "columns", None)
        y = check_array(y, ensure_2d=False, dtype=None, input_name="y")
        kind = type_of_target(y, input_name="y", raise_unknown=True)
        if kind not in ("binary", "multiclass", "multilabel-indicator"):
            raise ValueError(
                f"Unknown label type: {kind}. A Classifier takes classes; for numbers, use a Regressor."
            )
        has_tags = kind == "multilabel-indicator"
        if is_first:
            self._has_tags, self._label_type, self._positive_index = has_tags, y.dtype, None
        if has_tags:
            self.classes_ = np.arange(y.shape[1])
            self._labels = self.classes_.tolist() if columns is None else list(columns)
            return Problem(y, Tags.NAME, [], Tags.LOSS, {"class_weights": self._class_weights()})
        y = column_or_1d(y, warn=True)
        if getattr(self, "classes_", None) is None:
            self.classes_ = np.unique(y)
        if len(self.classes_) < 2:
            raise ValueError(
                f"A Classifier needs at least 2 classes, and y has 1 class: {self.classes_[0]!r}."
            )
        if len(unknown := np.setdiff1d(y, self.classes_)):
            raise ValueError(f"y holds {unknown[0]!r}, which is not among the classes {self.classes_!r}.")
        self._labels = self.classes_.tolist()
        if net is not None:
            self._positive_index = pretrained.positive_index(net, self._labels)
        indices, weights = np.asarray(np.searchsorted(self.classes_, y)), self._class_weights()
        names = list(map(str, self._labels))
        if self._positive_index is None:
            return Problem(indices, Classes.NAME, names, Classes.LOSS, {"class_weights": weights})
        if self._positive_index == 0:  # The binary loss scores the second class, so the two are swapped.
            indices, names = 1 - indices, names[::-1]
            weights = weights if weights is None or isinstance(weights, str) else weights[::-1]
        return Problem(indices[:, None], Tags.NAME, names, Tags.LOSS, {"class_weights": weights})

    def _class_weights(self) -> Any:
        """Return `class_weight` for the evaluator. As in scikit-learn, the keys 1, 1.0 and True are equal."""
        if not isinstance(given := self.class_weight, Mapping):
            return given
        labels = self.classes_.tolist()
        keys = [label if label in given else str(label) for label in labels]
        # A fold may lack a class, so an unknown key is a mistake only if some class has no weight.
        unknown = [key for key in given if key not in keys]
        if unknown and not all(key in given for key in keys):
            raise ValueError(f"class_weight names {unknown[0]!r}, which is not among {labels!r:.200}.")
        return [given.get(key, 1) for key in keys]

    def _with_head(self, net: Net, loader: EstimatorLoader, problem: Problem) -> Net:
        return pretrained.adapt_to_classes(net, self._labels) if self._positive_index is None else net


class Regressor(RegressorMixin, NetEstimator):
    """Learns one number or several for each sample, which it standardises. The rest is as in `Classifier`.

    `loss` is a workflow's ``loss_function``.
    """

    #: If ``y`` holds images in the layout of an imported model, this converts them to the net's and back.
    _arrangement: Arrangement | None = None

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
        input_precision: str | None = None,
        random_state: Any = 0,
        device: Any = None,
    ) -> None:
        self.layers, self.epochs, self.learning_rate = layers, epochs, learning_rate
        self.minibatch_size, self.weights_decay, self.optimizer = minibatch_size, weights_decay, optimizer
        self.loss, self.validation_ratio, self.moving_average = loss, validation_ratio, moving_average
        self.pipeline, self.normalization, self.layout = pipeline, normalization, layout
        self.input_precision, self.random_state, self.device = input_precision, random_state, device

    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Train for one more pass over `X`. The first call fits the preprocessing."""
        return self._learn(X, y, sample_weight, None, is_partial=True)

    def predict(self, X: Any) -> np.ndarray:
        """Return predictions in the shape and the units of the `y` that `fit` was given."""
        answers, _ = self._predict(X)
        if self._arrangement is not None:
            answers = self._arrangement.to_source(answers, has_batch=True)
        return answers.reshape(-1, *self._target_shape).astype(float)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def _encode_targets(self, y: Any, is_first: bool, net: Net | None) -> Problem:
        y = check_array(y, ensure_2d=False, allow_nd=True, dtype=float, input_name="y")
        if is_first:
            self._target_shape, self._arrangement = y.shape[1:], None
        if net is not None and y.ndim > 2 and y.shape[1:] == net.signature.output.shape:
            ((self._arrangement, output),) = net.outputs_as_in_source()
            self._output_shape = output.sample_shape
        if self._arrangement is not None:
            y = self._arrangement.from_source(y, self._output_shape)
        return Problem(y, Numbers.NAME, [], self.loss, {})

    def _with_head(self, net: Net, loader: EstimatorLoader, problem: Problem) -> Net:
        return pretrained.adapt_to_numbers(net, loader, problem.y, may_rescale=self.learning_rate != 0)
