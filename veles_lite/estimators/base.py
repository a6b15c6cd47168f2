"""What both estimators do: take samples as scikit-learn does, train a workflow, and keep its net."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import check_consistent_length, check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

from veles_lite import prng
from veles_lite.backends import device_from
from veles_lite.error import UserError
from veles_lite.estimators import frames, pretrained
from veles_lite.estimators.loader import Fitted, GivenLoader
from veles_lite.loader.formats.options import IMPLIED
from veles_lite.loader.formats.sequence_samples import LAYOUTS
from veles_lite.loader.formats.tables.table import is_frame
from veles_lite.net import Net
from veles_lite.net.classifier import classifier_of
from veles_lite.prediction import Model
from veles_lite.snapshots.container import Snapshot
from veles_lite.snapshots.sources import snapshot_of
from veles_lite.snapshots.trained import feature_layer
from veles_lite.support.ranges import require_number
from veles_lite.support.remedies import Parameters
from veles_lite.znicz.blocks import sequence_net, small_net
from veles_lite.znicz.standard_workflow import StandardWorkflow
from veles_lite.znicz.training.signatures import reading_for

#: By default a net takes about this many steps, within these limits of epochs.
_USUAL_STEPS, _FEWEST_EPOCHS, _MOST_EPOCHS = 3000, 10, 200
_RATE, _RATE_OF_A_TRAINED_NET = 0.003, 0.0003
#: The parameters that have another name than the workflow's setting.
_SETTINGS = {"loss": "loss_function", "class_weight": "class_weights", "normalization": "normalization_type"}


class Problem(NamedTuple):
    """What an estimator makes of ``y``."""

    #: As a loader takes them, with its setting ``targets`` and the names of their classes.
    answers: np.ndarray
    targets: str
    class_names: list[str]
    loss_function: Any
    evaluator_config: dict[str, Any]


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
    _fitted: Fitted
    _layout: str | None
    #: What fills the gaps of a data frame of numbers.
    _medians: np.ndarray | None
    _optimizer_state: dict[str, Any]

    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Self:
        """Train a new net for `epochs`. Validation holds out each of the `groups` whole, or not at all."""
        self._forget()
        return self._learn(X, y, sample_weight, groups, is_partial=False)

    def transform(self, X: Any) -> np.ndarray:
        """The output of the layer before the head, as a row for each sample."""
        with self._as_an_estimator():
            samples = self._known_samples(X)
            features = self.model_.features(samples)
        return features.reshape(len(features), -1)

    @property
    def model_(self) -> Model:
        """The trained net with its preprocessing, as `veles_lite.load_model` gives one."""
        if (model := self._loaded.get("model")) is None:
            model = self._loaded["model"] = Model([(self._snapshot, None)], self.device, self.minibatch_size)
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

    def _problem(self, y: Any, is_first: bool, net: Net | None) -> Problem:
        """Check `y`. `net` is the one in `layers`, if that has weights and this is the first call."""
        raise NotImplementedError

    def _with_head(self, net: Net, loader: GivenLoader, problem: Problem) -> Net:
        """Return the `net` with weights, with an end that suits the data."""
        raise NotImplementedError

    # Training

    def _forget(self) -> None:
        for name in [name for name in vars(self) if name.endswith("_") or name == "_snapshot"]:
            delattr(self, name)

    @contextlib.contextmanager
    def _as_an_estimator(self) -> Iterator[None]:
        """Advise in terms of the parameters, and raise what scikit-learn expects of bad data and settings."""
        names = {_SETTINGS.get(name, name): name for name in self._get_param_names()}
        try:
            with Parameters(names).in_use():
                yield
        except UserError as error:
            raise ValueError("\n".join([str(error), *getattr(error, "__notes__", ())])) from error

    def _learn(self, X: Any, y: Any, weights: Any, groups: Any, is_partial: bool) -> Self:
        if y is None:
            raise ValueError(f"{type(self).__name__} requires y to be passed, but the target y is None.")
        is_first = not self.__sklearn_is_fitted__()
        with self._as_an_estimator():
            net = pretrained.pretrained(self.layers) if is_first else None
            if is_first and is_partial and is_frame(X):
                X = frames.with_empty_columns_at_0(X)
            samples = self._new_samples(X, net) if is_first else self._further_samples(X)
            problem = self._problem(y, is_first, net)
            check_consistent_length(samples, problem.answers, groups)
            arrays = {"x_train": samples, "y_train": problem.answers}
            if weights is not None:
                count = len(problem.answers)
                arrays["w_train"] = np.full(count, weights) if np.isscalar(weights) else np.asarray(weights)
            if groups is not None:
                arrays["groups_train"] = np.asarray(groups)
            if is_first:
                seed = self.random_state
                is_given = isinstance(seed, int | np.integer)
                self._seed = int(seed) if is_given else check_random_state(seed).randint(2**31)
                self.history_: list[dict[str, Any]] = []
            with (
                prng.seeded(self._seed + len(self.history_)),
                np.errstate(over="ignore", invalid="ignore"),
                pretrained.in_precision_of(self.layers, device_from(self.device)),
            ):
                workflow = self._workflow(arrays, problem, net, is_partial)
                try:
                    self._train(workflow, is_first)
                finally:
                    workflow.dismantle()
        return self

    def _workflow(
        self, arrays: dict[str, Any], problem: Problem, net: Net | None, is_partial: bool
    ) -> StandardWorkflow:
        require_number("the estimator", "minibatch_size", self.minibatch_size, 1, whole=True)
        steps = math.ceil(len(problem.answers) / self.minibatch_size)
        epochs = self.epochs
        if epochs is None:
            epochs = min(_MOST_EPOCHS, max(_FEWEST_EPOCHS, _USUAL_STEPS // steps))
        require_number("the estimator", "epochs", epochs, 1, whole=True)
        rate = self.learning_rate
        if rate is None:
            is_imported = isinstance(self.layers, Net) and self.layers.is_imported
            rate = _RATE_OF_A_TRAINED_NET if is_imported else _RATE
        gd_config = {"optimizer": self.optimizer, "learning_rate": rate, "weights_decay": self.weights_decay}
        if self.optimizer in ("sgd", "nesterov"):
            gd_config["gradient_moment"] = 0.9
        is_first = not self.__sklearn_is_fitted__()
        reading = self._reading(arrays["x_train"], net, is_partial) if is_first else self._reading_on()
        if is_first and net is not None:
            reading[IMPLIED] = reading_for(net)
        return StandardWorkflow(
            layers=(lambda loader: self._layers(loader, problem, net)) if is_first else self._net,
            loader_factory=lambda flow: GivenLoader(
                flow,
                name="loader",
                arrays=arrays,
                targets=problem.targets,
                classes=problem.class_names,
                threads=0,
                minibatch_size=self.minibatch_size,
                validation_ratio=0 if is_partial else self.validation_ratio,
                target_normalization_type="standard",
                **reading,
            ),
            loss_function=problem.loss_function,
            evaluator_config=problem.evaluator_config,
            gd_config=gd_config,
            lr_adjuster_config=None if is_partial else {"lr_policy_name": "cosine", "warmup_epochs": 0.5},
            decision_config={"max_epochs": 1 if is_partial else epochs, "fail_iterations": None},
            # Running statistics, and layers with a rate of their own, would move even at a rate of 0.
            frozen_epochs={"*": math.inf} if rate == 0 else 0,
            moving_average=None if is_partial else self.moving_average,
            keep="needed",
        )

    def _train(self, workflow: StandardWorkflow, is_first: bool) -> None:
        workflow.initialize(device=device_from(self.device))
        if self.learning_rate != 0 and not is_first and self._optimizer_state:
            workflow.updater.set_state(self._optimizer_state)
        workflow.run()
        workflow.best_weights.restore()
        snapshot = snapshot_of(workflow)
        if is_first:
            self._fitted, self._optimizer_state = workflow.loader.fitted, {}
        else:  # Later data came as raw samples, so only the first loader knew how to read any.
            stored = snapshot.require_net()
            known = stored["preprocessing"]["description"]
            chosen = {name: known.get(name) for name in ("activation", "threshold")}
            description, tensors = dataclasses.replace(self._fitted.preprocessing, **chosen).to_stored()
            preprocessing = {"description": description, "tensors": tensors}
            snapshot = dataclasses.replace(snapshot, net=stored | {"preprocessing": preprocessing})
        self._snapshot: Snapshot = snapshot
        self._net = workflow.net
        if self.learning_rate != 0:
            self._optimizer_state = workflow.updater.get_state()
        self._loaded: dict[str, Model] = {}
        self._n_features_out = math.prod(self._net.value_of(feature_layer(self._net, None)).sample_shape)
        self.history_ += [
            epoch | {"epoch": len(self.history_) + epoch["epoch"]} for epoch in workflow.decision.history
        ]

    def _layers(self, loader: GivenLoader, problem: Problem, net: Net | None) -> Any:
        if net is not None:
            return self._with_head(net.replace(), loader, problem)
        if isinstance(self.layers, Net):  # On a copy, since a net keeps the starting values that it draws.
            return (
                self.layers.replace().with_new_head()
                if _misfits(self.layers, loader)
                else self.layers.replace()
            )
        if self.layers is not None:
            return self.layers(loader) if callable(self.layers) else self.layers
        head, shape = {"type": loader.task.RECIPE.head}, loader.sample_shape
        assert shape is not None
        if self.layout in LAYOUTS:
            return [*sequence_net(shape, n_tokens=getattr(loader.reader_, "n_tokens", None)), head]
        return [*small_net(shape), head]

    def _reading(self, samples: Any, net: Net | None, is_partial: bool) -> dict[str, Any]:
        """Return the first loader's settings. A `net` with weights gets what its signature asks for."""
        steps: list[dict[str, Any]] = []
        if self.normalization is not None:
            normalization = self.normalization
        elif net is not None:
            steps, normalization = pretrained.preparation(net.signature.input, samples)
        else:
            are_images = getattr(samples, "dtype", None) == np.uint8 and samples.ndim > 2
            normalization = "auto" if are_images or self._layout in LAYOUTS else "standard"
        reading = {"pipeline": [*(self.pipeline or ()), *steps], "normalization_type": normalization}
        if not is_frame(samples):
            return reading | {"layout": self._layout}
        # A table would leave these out, though the next batch may well have other values there.
        return reading | {"categorical_columns": frames.constant_texts(samples) if is_partial else []}

    def _reading_on(self) -> dict[str, Any]:
        return {"fitted": self._fitted, "layout": self._layout if self._layout in LAYOUTS else "NHWC"}

    # Samples

    def _new_samples(self, X: Any, net: Net | None) -> Any:
        """A data frame with text, dates or gaps is read as a table; but a net has no inputs to flag gaps."""
        is_net = isinstance(self.layers, Net)
        self._reads_tables = is_frame(X) and not frames.is_all_numbers(X, may_have_gaps=is_net)
        self._medians, self._layout = None, self.layout
        samples = self._validated(X, reset=True)
        if self._layout is None and isinstance(self.layers, Net) and not self._reads_tables:
            self._layout = pretrained.layout_for((net or self.layers.replace()).signature.input, samples)
        return samples

    def _further_samples(self, X: Any) -> np.ndarray:
        """Return the raw samples of a later batch, whose columns count from when they first vary."""
        fitted = self._fitted.reading_constants()
        samples = fitted.preprocessing.inputs.checked(self._known_samples(X), "X")
        self._fitted = fitted.scaling_what_varies(samples)
        return samples

    def _known_samples(self, X: Any) -> Any:
        check_is_fitted(self)
        samples = self._validated(X, reset=False)
        is_cube = self._layout == "NCHW" and samples.ndim == 4 and len(set(samples.shape[1:])) == 1
        return np.moveaxis(samples, 1, -1) if is_cube else samples  # A model tells others by their shape.

    def _validated(self, X: Any, reset: bool) -> Any:
        if self.layout in LAYOUTS:  # The loader checks sequences, which may be ragged or padded with NaN.
            return X
        if self._reads_tables:
            return validate_data(self, X, reset=reset, skip_check_array=True)
        if not is_frame(X) or (self._medians is None and not reset):
            return validate_data(self, X, reset=reset, allow_nd=True)
        rows = validate_data(self, X, reset=reset, ensure_all_finite="allow-nan")
        if reset:
            self._medians = frames.medians_of(rows)
        assert self._medians is not None
        return frames.without_gaps(rows, self._medians, X.columns)

    def _answers(self, X: Any) -> np.ndarray:
        with self._as_an_estimator():
            samples = self._known_samples(X)
            return self.model_.predict(samples)


def _misfits(net: Net, loader: GivenLoader) -> bool:
    size = loader.unique_labels_count if loader.has_labels else math.prod(loader.targets_shape or ())
    last = classifier_of(net)
    return last is None or (last.output is not None and math.prod(last.output.sample_shape) != size)
