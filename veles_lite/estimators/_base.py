"""What both estimators do: take samples as scikit-learn does, train a workflow, and keep its net."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import check_consistent_length, check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

from veles_lite import prng
from veles_lite._support.ranges import require_number
from veles_lite.backends import device_from
from veles_lite.error import UserError
from veles_lite.estimators._loader import GivenLoader
from veles_lite.loader import Preprocessing
from veles_lite.loader.formats.sequences.form import LAYOUTS
from veles_lite.loader.formats.tables.frames import is_frame
from veles_lite.net import Net
from veles_lite.net._heads import classifier_of
from veles_lite.prediction import Model
from veles_lite.prediction._features import feature_layer
from veles_lite.snapshots._container import Snapshot
from veles_lite.snapshots._sources import snapshot_of
from veles_lite.znicz.blocks import sequence_net, small_net
from veles_lite.znicz.standard_workflow import StandardWorkflow

#: By default a net takes about this many steps, within these limits of epochs.
_USUAL_STEPS, _FEWEST_EPOCHS, _MOST_EPOCHS = 3000, 10, 200
_RATE, _RATE_OF_A_TRAINED_NET = 0.003, 0.0003


class NetEstimator(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """Subclasses name all parameters in their constructors, as scikit-learn demands."""

    layers: Sequence[Any] | Net | Callable[[Any], Any] | None
    epochs: int | None
    learning_rate: float | None
    minibatch_size: int
    weights_decay: float
    optimizer: str
    validation_ratio: float
    moving_average: float | None
    pipeline: Sequence[Any] | None
    normalization: str | None
    layout: str | None = None
    random_state: Any
    device: Any
    _preprocessing: Preprocessing
    _optimizer_state: dict[str, Any]

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Train a new net for `epochs`."""
        self._forget()
        return self._learn(X, y, sample_weight, is_partial=False)

    def transform(self, X: Any) -> np.ndarray:
        """The output of the layer before the head, as a row for each sample."""
        samples = self._known_samples(X)
        features = self.model_.features(samples)
        return features.reshape(len(features), -1)

    @property
    def model_(self) -> Model:
        """The trained net with its preprocessing, as `veles_lite.load_model` gives one."""
        if (model := self._loaded.get("model")) is None:
            model = self._loaded["model"] = Model(self._snapshot, self.device, self.minibatch_size, None)
        return model

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_snapshot")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.three_d_array = True
        tags.transformer_tags.preserves_dtype = ["float32"]
        return tags

    def __getstate__(self) -> dict[str, Any]:
        state = dict(super().__getstate__())
        return state | ({"_loaded": {}} if "_loaded" in state else {})

    # What subclasses define

    def _task(self, y: Any, is_first: bool) -> tuple[np.ndarray, list[str], dict[str, Any]]:
        """The answers as a loader takes them, the names of their classes, and the workflow's keywords."""
        raise NotImplementedError

    # Training

    def _forget(self) -> None:
        for name in [name for name in vars(self) if name.endswith("_") or name == "_snapshot"]:
            delattr(self, name)

    def _learn(self, X: Any, y: Any, weights: Any, is_partial: bool) -> Self:
        if y is None:
            raise ValueError(f"{type(self).__name__} requires y to be passed, but the target y is None.")
        is_first = not self.__sklearn_is_fitted__()
        samples = (
            self._new_samples(X)
            if is_first
            else self._preprocessing._inputs.checked(self._known_samples(X), "X")
        )
        answers, names, task = self._task(y, is_first)
        check_consistent_length(samples, answers)
        arrays = {"x_train": samples, "y_train": answers}
        if weights is not None:
            arrays["w_train"] = (
                np.full(len(answers), weights) if np.isscalar(weights) else np.asarray(weights)
            )
        if is_first:
            seed = self.random_state
            self._seed = (
                int(seed) if isinstance(seed, int | np.integer) else check_random_state(seed).randint(2**31)
            )
            self.history_: list[dict[str, Any]] = []
        try:
            with prng._seeded(self._seed + len(self.history_)), np.errstate(over="ignore", invalid="ignore"):
                self._train(self._workflow(arrays, names, task, is_first, is_partial), is_first)
        except UserError as error:  # What scikit-learn's tools expect of bad data and bad settings.
            raise ValueError("\n".join([str(error), *getattr(error, "__notes__", ())])) from error
        return self

    def _workflow(
        self, arrays: dict[str, Any], names: list[str], task: dict[str, Any], is_first: bool, is_partial: bool
    ) -> StandardWorkflow:
        require_number("the estimator", "minibatch_size", self.minibatch_size, 1, whole=True)
        steps = math.ceil(len(arrays["y_train"]) / self.minibatch_size)
        epochs = (
            min(_MOST_EPOCHS, max(_FEWEST_EPOCHS, _USUAL_STEPS // steps))
            if self.epochs is None
            else self.epochs
        )
        require_number("the estimator", "epochs", epochs, 1, whole=True)
        net = self.layers if isinstance(self.layers, Net) else None
        pipeline, normalization = self._preparation(net, arrays["x_train"])
        layout = self.layout or self._layout(net, arrays["x_train"])
        layout = layout if is_first or layout in LAYOUTS else "NHWC"
        reading = {"arrays": arrays, "targets": task.pop("targets"), "pipeline": pipeline, "threads": 0}
        reading |= {} if is_frame(arrays["x_train"]) else {"layout": layout}
        reading |= {
            "minibatch_size": self.minibatch_size,
            "validation_ratio": 0 if is_partial else self.validation_ratio,
        }
        reading |= {"normalization_type": normalization, "target_normalization_type": "standard"}
        rate = self.learning_rate or (
            _RATE if net is None or not net._source.inputs else _RATE_OF_A_TRAINED_NET
        )
        fitted = None if is_first else self._fitted
        return StandardWorkflow(
            layers=self._layers if is_first else self._net,
            loader_factory=lambda flow: GivenLoader(
                flow, name="loader", classes=names, fitted=fitted, **reading
            ),
            gd_config={
                "optimizer": self.optimizer,
                "learning_rate": rate,
                "weights_decay": self.weights_decay,
            }
            | ({"gradient_moment": 0.9} if self.optimizer in ("sgd", "nesterov") else {}),
            lr_adjuster_config=None if is_partial else {"lr_policy_name": "cosine", "warmup_epochs": 0.5},
            decision_config={"max_epochs": 1 if is_partial else epochs, "fail_iterations": None},
            moving_average=None if is_partial else self.moving_average,
            keep="needed",
            **task,
        )

    def _train(self, workflow: StandardWorkflow, is_first: bool) -> None:
        workflow.initialize(device=device_from(self.device))
        if not is_first:
            workflow.updater.set_state(self._optimizer_state)
        workflow.run()
        workflow.best_weights.restore()
        snapshot = snapshot_of(workflow)
        if is_first:
            self._preprocessing, self._fitted = workflow.loader.preprocessing, workflow.loader.fitted
        else:  # Later data came as raw samples, so only the first loader knows how to read any.
            first = self._snapshot.require_net()["preprocessing"]
            snapshot = dataclasses.replace(snapshot, net=snapshot.require_net() | {"preprocessing": first})
        self._snapshot: Snapshot = snapshot
        self._net, self._optimizer_state = workflow.net, workflow.updater.get_state()
        self._loaded: dict[str, Model] = {}
        self._n_features_out = math.prod(self._net._value(feature_layer(self._net, None)).sample_shape)
        self.history_ += [
            epoch | {"epoch": len(self.history_) + epoch["epoch"]} for epoch in workflow.decision.history
        ]

    def _layers(self, loader: Any) -> Any:
        head = {"type": "softmax" if loader.has_labels else "all2all"}
        if self.layers is None and self.layout in LAYOUTS:
            return [*sequence_net(loader.sample_shape, n_tokens=loader._reader_.n_tokens), head]
        if self.layers is None:
            return [*small_net(loader.sample_shape), head]
        if not isinstance(self.layers, Net):
            return self.layers(loader) if callable(self.layers) else self.layers
        last, size = (
            classifier_of(self.layers),
            loader.unique_labels_count if loader.has_labels else math.prod(loader.targets_shape),
        )
        fits = last is not None and (last.output is None or math.prod(last.output.sample_shape) == size)
        return self.layers if fits else self.layers.with_new_head()

    def _preparation(self, net: Net | None, samples: Any) -> tuple[list[Any], str]:
        """The pipeline and the normalisation. Pictures in bytes are prepared as an imported model says."""
        pipeline, known = list(self.pipeline or ()), (net and net._source.pictures) or {}
        are_bytes = getattr(samples, "dtype", None) == np.uint8 and np.ndim(samples) > 2
        if self.normalization is not None:
            return pipeline, self.normalization
        if self.layout in LAYOUTS:
            return pipeline, "auto"
        if are_bytes and {"mean", "std"} <= set(known):
            scaled = {name: np.multiply(255, known[name]) for name in ("mean", "std")}
            return [*pipeline, {"type": "normalize", **scaled}], "auto"
        return pipeline, "auto" if are_bytes or (net is not None and net._source.inputs) else "standard"

    @staticmethod
    def _layout(net: Net | None, samples: Any) -> str | None:
        """A net tells whether the channels come first."""
        if net is None or np.ndim(samples) != 4:
            return None
        shape = next(iter(net.inputs.values())).sample_shape
        return "NCHW" if samples.shape[3] != shape[-1] == samples.shape[1] else "NHWC"

    # Samples

    def _new_samples(self, X: Any) -> Any:
        """A data frame with text, dates or gaps is read as a table."""
        self._reads_tables = is_frame(X) and not _is_all_numbers(X)
        return self._validated(X, reset=True)

    def _known_samples(self, X: Any) -> Any:
        check_is_fitted(self)
        return self._validated(X, reset=False)

    def _validated(self, X: Any, reset: bool) -> Any:
        if self.layout in LAYOUTS:  # The loader checks sequences, which may be ragged or padded with NaN.
            return X
        checks = {"skip_check_array": True} if self._reads_tables else {"allow_nd": True}
        return validate_data(self, X, reset=reset, **checks)

    def _answers(self, X: Any) -> np.ndarray:
        samples = self._known_samples(X)
        try:
            return self.model_.predict(samples)
        except UserError as error:
            raise ValueError(str(error)) from error


def _is_all_numbers(frame: Any) -> bool:
    columns = (np.asarray(frame[name]) for name in frame.columns)
    return all(column.dtype.kind in "buif" and np.isfinite(column).all() for column in columns)
