"""The base of both estimators: it validates samples as scikit-learn does, trains a net, and keeps it."""

from __future__ import annotations

import contextlib
import functools
import math
import os
from collections.abc import Callable, Iterator, Sequence, Sized
from typing import Any, NamedTuple, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import check_consistent_length, check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

from veles_lite import prng
from veles_lite.backends import Device, device_from
from veles_lite.error import UserError
from veles_lite.estimators import data, pretrained
from veles_lite.estimators.data import EstimatorLoader, FittedPreprocessing
from veles_lite.estimators.learnt import Learnt, Models, OpenRun
from veles_lite.export.saving import save
from veles_lite.loader.formats.options import IMPLIED_SETTINGS_KEY
from veles_lite.loader.formats.sequence_samples import LAYOUTS
from veles_lite.loader.formats.tables.table import is_frame
from veles_lite.net import Net
from veles_lite.net.classifier import classifier_of
from veles_lite.prediction import Model
from veles_lite.settings import integer
from veles_lite.snapshots.trained import feature_layer
from veles_lite.support.remedies import Parameters
from veles_lite.znicz.blocks import sequence_net, small_net
from veles_lite.znicz.standard_workflow import StandardWorkflow
from veles_lite.znicz.training.signatures import loader_settings_for

#: By default a net takes about this many steps, within these limits of epochs.
_DEFAULT_STEPS, _MIN_EPOCHS, _MAX_EPOCHS = 3000, 10, 200
#: The default learning rates.
_RATE, _RATE_OF_IMPORTED_NETS = 0.003, 0.0003
#: The workflow's names for those of an estimator's parameters that are called differently.
_SETTINGS = {"loss": "loss_function", "class_weight": "class_weights", "normalization": "normalization_type"}


class Problem(NamedTuple):
    """The learning problem that an estimator finds in ``y``."""

    #: The targets, in the form that a loader takes.
    y: np.ndarray
    #: The loader's setting of this name, which names the task.
    targets: str
    class_names: list[str]
    loss_function: Any
    evaluator_config: dict[str, Any]


class NetEstimator(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """The base of the estimators. Subclasses list all parameters in their constructors, for scikit-learn."""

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
    input_precision: str | None = None
    random_state: Any
    device: Any
    _fitted: FittedPreprocessing
    _layout: str | None
    #: The values that replace missing ones in a numeric data frame.
    _medians: np.ndarray | None
    #: The result of training under "learnt", or the workflow that holds it under "run", and the "models" for
    #: prediction. It is a dict because prediction fills it in, and must not change the attributes.
    _trained: dict[str, Any]

    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Self:
        """Train a new net for `epochs`. None of the `groups` is split between training and validation."""
        self._forget()
        return self._learn(X, y, sample_weight, groups, is_partial=False)

    def transform(self, X: Any) -> np.ndarray:
        """Return the output of the layer before the head, as a row for each sample."""
        with self._sklearn_errors():
            samples = self._validate_like_training(X)
            features = self._models.for_samples(_count(samples)).features(samples)
        return features.reshape(len(features), -1)

    @property
    def model_(self) -> Model:
        """The trained net with its preprocessing, as `veles_lite.load_model` gives one."""
        return self._models.with_batch_size(self.minibatch_size)

    def save_model(self, path: str | os.PathLike[str]) -> None:
        """Write `model_` as a .safetensors or an .onnx file. Unlike a pickle, later versions can load it."""
        check_is_fitted(self)
        save(self._learnt.snapshot, path)

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_trained")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.three_d_array = True
        tags.transformer_tags.preserves_dtype = ["float32"]
        return tags

    def __getstate__(self) -> dict[str, Any]:
        state = dict(super().__getstate__())
        if "_trained" in state:  # Workflows and models hold device memory, and are built again when needed.
            state["_trained"] = {"learnt": self._learnt}
        return state

    @property
    def _learnt(self) -> Learnt:
        trained = self._trained
        if "learnt" not in trained:
            trained["learnt"] = Learnt.of(trained["run"].workflow, self._fitted.preprocessing)
        return trained["learnt"]

    @property
    def _models(self) -> Models:
        if "models" not in self._trained:
            self._trained["models"] = Models(self._learnt, self.device, self.minibatch_size)
        return self._trained["models"]

    # Methods that subclasses define

    def _encode_targets(self, y: Any, is_first: bool, net: Net | None) -> Problem:
        """Check `y`, and choose its task and loss. `net` is the trained net to start from, if any."""
        raise NotImplementedError

    def _with_head(self, net: Net, loader: EstimatorLoader, problem: Problem) -> Net:
        """Return the trained `net` with a head that suits the data."""
        raise NotImplementedError

    # Training

    def _forget(self) -> None:
        """Drop what an earlier fit has learnt."""
        for name in [name for name in vars(self) if name.endswith("_") or name == "_trained"]:
            delattr(self, name)

    @classmethod
    @functools.cache
    def _parameter_names(cls) -> dict[str, str]:
        """Return the names of the estimator's parameters, by the workflow's names for them."""
        return {_SETTINGS.get(name, name): name for name in cls._get_param_names()}

    @contextlib.contextmanager
    def _sklearn_errors(self) -> Iterator[None]:
        """Have errors name the estimator's parameters, and raise them as `ValueError` for scikit-learn."""
        try:
            with Parameters(self._parameter_names()).in_use():
                yield
        except UserError as error:
            raise ValueError("\n".join([str(error), *getattr(error, "__notes__", ())])) from error

    def _learn(self, X: Any, y: Any, weights: Any, groups: Any, is_partial: bool) -> Self:
        """Train on `X` and `y`, starting a new net unless the estimator is fitted already."""
        if y is None:
            raise ValueError(f"{type(self).__name__} requires y to be passed, but the target y is None.")
        is_first = not self.__sklearn_is_fitted__()
        with self._sklearn_errors():
            net = pretrained.trained_net(self.layers) if is_first else None
            if is_first and is_partial and is_frame(X):
                X = data.fill_empty_columns(X)
            samples = self._validate_first_samples(X, net) if is_first else self._validate_later_samples(X)
            problem = self._encode_targets(y, is_first, net)
            check_consistent_length(samples, problem.y, groups)
            arrays = {"x_train": samples, "y_train": problem.y}
            if weights is not None:
                count = len(problem.y)
                arrays["w_train"] = np.full(count, weights) if np.isscalar(weights) else np.asarray(weights)
            if groups is not None:
                arrays["groups_train"] = np.asarray(groups)
            if is_first:
                seed = self.random_state
                is_given = isinstance(seed, int | np.integer)
                self._seed = int(seed) if is_given else check_random_state(seed).randint(2**31)
                self.history_: list[dict[str, Any]] = []
            with np.errstate(over="ignore", invalid="ignore"):
                if is_first:
                    self._train_first(arrays, problem, net, is_partial)
                else:
                    self._train_further(arrays, problem)
        return self

    def _make_workflow(
        self, arrays: dict[str, Any], problem: Problem, net: Net | None, is_partial: bool
    ) -> StandardWorkflow:
        """Return the workflow for one call of `fit` or `partial_fit`."""
        integer(1)(self.minibatch_size, "minibatch_size", "the estimator")
        steps = math.ceil(len(problem.y) / self.minibatch_size)
        epochs = self.epochs
        if epochs is None:
            epochs = min(_MAX_EPOCHS, max(_MIN_EPOCHS, _DEFAULT_STEPS // steps))
        integer(1)(epochs, "epochs", "the estimator")
        rate = self.learning_rate
        if rate is None:
            is_imported = isinstance(self.layers, Net) and self.layers.is_imported
            rate = _RATE_OF_IMPORTED_NETS if is_imported else _RATE
        gd_config = {"optimizer": self.optimizer, "learning_rate": rate, "weights_decay": self.weights_decay}
        if self.optimizer in ("sgd", "nesterov"):
            gd_config["gradient_moment"] = 0.9
        is_first = not self.__sklearn_is_fitted__()
        loader_config = (
            self._first_loader_config(arrays["x_train"], net, is_partial)
            if is_first
            else self._later_loader_config()
        )
        if is_first and net is not None:
            loader_config[IMPLIED_SETTINGS_KEY] = loader_settings_for(net)
        return StandardWorkflow(
            layers=(lambda loader: self._make_layers(loader, problem, net)) if is_first else self._learnt.net,
            loader_factory=lambda flow: EstimatorLoader(
                flow,
                name="loader",
                arrays=arrays,
                targets=problem.targets,
                classes=problem.class_names,
                threads=0,
                minibatch_size=self.minibatch_size,
                validation_ratio=0 if is_partial else self.validation_ratio,
                target_normalization_type="standard",
                **loader_config,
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
            feature_cache_mb=0 if is_partial else None,  # One pass reads no sample twice.
            input_precision=self.input_precision,
        )

    @contextlib.contextmanager
    def _building(self) -> Iterator[Device]:
        """Within this context, workflows get the estimator's seed and precision. It yields their device."""
        device = device_from(self.device)
        with prng.seeded(self._seed), pretrained.in_precision_of(self.layers, device):
            yield device

    def _train_first(
        self, arrays: dict[str, Any], problem: Problem, net: Net | None, is_partial: bool
    ) -> None:
        """Train a new net, and keep it with its preprocessing and its optimizer's state."""
        with self._building() as device:
            workflow = self._make_workflow(arrays, problem, net, is_partial)
            try:
                workflow.initialize(device=device)
                workflow.run()
                workflow.best_weights.restore()
                learnt = Learnt.of(workflow, first=None)
                self._fitted, self.history_ = workflow.loader.fitted, workflow.decision.history
            finally:
                workflow.dismantle()
        self._trained = {"learnt": learnt}
        self._n_features_out = math.prod(learnt.net.value_of(feature_layer(learnt.net, None)).sample_shape)

    def _train_further(self, arrays: dict[str, Any], problem: Problem) -> None:
        """Train for one more pass, in the last call's workflow if that suits this one."""
        conditions, run = self._conditions(problem), self._trained.get("run")
        if run is None or not run.take_batch(arrays, conditions):
            self._trained, run = {"learnt": self._learnt}, None  # This frees the old workflow first.
            arrays["x_train"] = np.array(arrays["x_train"], order="C")  # Later batches are written here.
            with self._building() as device:
                run = OpenRun(self._make_workflow(arrays, problem, None, is_partial=True), conditions)
                run.workflow.initialize(device=device)
                if self.learning_rate != 0:
                    run.workflow.updater.set_state(self._learnt.optimizer_state)
        number = len(self.history_) + 1
        with prng.seeded(self._seed + number):  # Layers that draw from the global generator get new numbers.
            self.history_.append(run.run_epoch(number) | {"epoch": number})
        trained: dict[str, Any] = {"run": run}
        if self.learning_rate == 0:  # A frozen net has no optimizer, whose state is kept for later calls.
            learnt = Learnt.of(run.workflow, self._fitted.preprocessing)
            trained["learnt"] = learnt._replace(optimizer_state=self._learnt.optimizer_state)
        self._trained = trained

    def _conditions(self, problem: Problem) -> list[Any]:
        """Return all that the workflow of a later call depends on, apart from its arrays."""
        # Text reveals edits in place. The layers and the pipeline matter only in the first call.
        names = set(self._parameter_names().values()) - {"layers", "pipeline", "random_state", "device"}
        given = [repr(getattr(self, name)) for name in sorted(names)]
        # Class weights such as "balanced" depend on the batch, so no two calls are alike.
        batch = object() if isinstance(problem.evaluator_config.get("class_weights"), str) else None
        return [*given, self.device, problem.targets, batch]

    def _make_layers(self, loader: EstimatorLoader, problem: Problem, net: Net | None) -> Any:
        """Return the layers to train in the first call, once `loader` has read the data."""
        if net is not None:
            return self._with_head(net.replace(), loader, problem)
        if isinstance(self.layers, Net):
            copy = self.layers.replace()  # Otherwise the user's net would keep the weights that are drawn.
            return copy.with_new_head() if _needs_new_head(self.layers, loader) else copy
        if self.layers is not None:
            return self.layers(loader) if callable(self.layers) else self.layers
        head, shape = {"type": loader.task_class.RECIPE.head}, loader.sample_shape
        assert shape is not None
        if self.layout in LAYOUTS:
            return [*sequence_net(shape, n_tokens=getattr(loader.reader_, "n_tokens", None)), head]
        return [*small_net(shape), head]

    def _first_loader_config(self, samples: Any, net: Net | None, is_partial: bool) -> dict[str, Any]:
        """Return the first loader's settings. A trained `net` gets what its signature asks for."""
        steps: list[dict[str, Any]] = []
        if self.normalization is not None:
            normalization = self.normalization
        elif net is not None:
            steps, normalization = pretrained.input_preparation(net.signature.input, samples)
        else:
            are_images = getattr(samples, "dtype", None) == np.uint8 and samples.ndim > 2
            normalization = "auto" if are_images or self._layout in LAYOUTS else "standard"
        loader_config = {"pipeline": [*(self.pipeline or ()), *steps], "normalization_type": normalization}
        if not is_frame(samples):
            return loader_config | {"layout": self._layout}
        # A table drops constant columns, but in `partial_fit` the next batch may have other values in them.
        categorical = data.constant_text_columns(samples) if is_partial else []
        return loader_config | {"categorical_columns": categorical}

    def _later_loader_config(self) -> dict[str, Any]:
        """Return the settings of a loader that prepares samples as the first one did."""
        return {"earlier": self._fitted, "layout": self._layout if self._layout in LAYOUTS else "NHWC"}

    # Samples

    def _validate_first_samples(self, X: Any, net: Net | None) -> Any:
        """Validate the first call's `X`, and note whether it is a table, and which layout it has."""
        # Reading X as a table adds columns that flag missing values. A given net has no inputs for those, so
        # for a net the missing values are replaced by medians instead.
        is_net = isinstance(self.layers, Net)
        self._reads_tables = is_frame(X) and not data.is_all_numbers(X, allow_missing=is_net)
        self._medians, self._layout = None, self.layout
        samples = self._validate(X, reset=True)
        if self._layout is None and isinstance(self.layers, Net) and not self._reads_tables:
            self._layout = pretrained.layout_for((net or self.layers.replace()).signature.input, samples)
        return samples

    def _validate_later_samples(self, X: Any) -> np.ndarray:
        """Return the raw samples of a later batch. A column that first varies here gets its scale now."""
        fitted = self._fitted.with_constants_as_numbers()
        samples = fitted.preprocessing.inputs.checked(self._validate_like_training(X), "X")
        if (fitted := fitted.with_scales_from(samples)) is not self._fitted:
            self._trained, self._fitted = {"learnt": self._learnt}, fitted  # A workflow has the old scales.
        return samples

    def _validate_like_training(self, X: Any) -> Any:
        """Validate `X` against what the estimator was fitted on."""
        if not self.__sklearn_is_fitted__():
            check_is_fitted(self)
        samples = self._validate(X, reset=False)
        # A model recognises channels-first images by their shape, unless all three sizes are equal.
        is_cube = self._layout == "NCHW" and samples.ndim == 4 and len(set(samples.shape[1:])) == 1
        return np.moveaxis(samples, 1, -1) if is_cube else samples

    def _validate(self, X: Any, reset: bool) -> Any:
        """Check `X` as scikit-learn does, and fill in missing values. With `reset`, note its columns."""
        if self.layout in LAYOUTS:  # The loader checks sequences, which may be ragged or padded with NaN.
            return X
        if self._reads_tables:
            return validate_data(self, X, reset=reset, skip_check_array=True)
        if not reset and self._needs_no_conversion(X):
            return X
        if not is_frame(X) or (self._medians is None and not reset):
            return validate_data(self, X, reset=reset, allow_nd=True)
        rows = validate_data(self, X, reset=reset, ensure_all_finite="allow-nan")
        if reset:
            self._medians = data.medians_of(rows)
        assert self._medians is not None
        return data.fill_missing(rows, self._medians, X.columns)

    def _needs_no_conversion(self, X: Any) -> bool:
        """Return whether `validate_data` would pass `X` unchanged. It takes longer than a small net does."""
        is_plain = type(X) is np.ndarray and X.dtype.kind == "f" and X.ndim > 1 and X.size > 0
        has_columns = is_plain and X.shape[1] == self.n_features_in_ and "feature_names_in_" not in vars(self)
        return has_columns and bool(np.isfinite(X).all())

    def _predict(self, X: Any) -> tuple[np.ndarray, Model]:
        """Return the net's answers, and the model that gave them."""
        with self._sklearn_errors():
            samples = self._validate_like_training(X)
            model = self._models.for_samples(_count(samples))
            return model.predict(samples), model


def _count(samples: Any) -> int:
    return len(samples) if isinstance(samples, Sized) else 1


def _needs_new_head(net: Net, loader: EstimatorLoader) -> bool:
    """Return whether `net` has no classifier, or one of another size than the data needs."""
    size = loader.unique_labels_count if loader.has_labels else math.prod(loader.targets_shape or ())
    last = classifier_of(net)
    return last is None or (last.output is not None and math.prod(last.output.sample_shape) != size)
