"""The loss functions. Each is an evaluator: a unit that computes the loss and its gradient, ``err_output``.

An evaluator writes a *record* for each row of the minibatch, which stays on the device until it is fetched.
It holds the row's loss and its *mass*, which is what the row adds to the divisor of the mean loss.
``training/evaluator_base.py`` has the details.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from veles_lite.backends import Device
from veles_lite.error import BadFormatError, ConfigError
from veles_lite.memory import Array, aligned_zeros
from veles_lite.settings import REQUIRED, boolean, fixed, integer, number, optional, setting
from veles_lite.support.arithmetic import ceil_div
from veles_lite.tasks import Task
from veles_lite.tasks.masks import UNLABELLED
from veles_lite.tasks.tallies import Score
from veles_lite.units import Unit
from veles_lite.workflow import Workflow
from veles_lite.znicz.compute.formula import terms
from veles_lite.znicz.compute.formula.derivatives import gradients
from veles_lite.znicz.compute.formula.kernels import Map, Sum
from veles_lite.znicz.compute.formula.parsing import parse
from veles_lite.znicz.forward_base import store_rows
from veles_lite.znicz.training import scoring
from veles_lite.znicz.training.evaluator_base import LOSS, MASS, DivergenceError, EvaluatorBase, WeightedMean
from veles_lite.znicz.training.history import with_dense, with_sparse

__all__ = [
    "DivergenceError",
    "Evaluator",
    "EvaluatorBinary",
    "EvaluatorFormula",
    "EvaluatorHuber",
    "EvaluatorL1",
    "EvaluatorMSE",
    "EvaluatorPixels",
    "EvaluatorSoftmax",
    "Score",
]

_MAX_CONFUSION_CLASSES = 2048
#: On a GPU, this many work-items share a row of the squared error, and each writes its own partial sum.
_GPU_PARTS_PER_ROW = 32
#: The softmax loss also records each row's label and predicted class, for the accuracy.
_LABEL, _PREDICTION = LOSS + 1, LOSS + 2


class EvaluatorSoftmax(EvaluatorBase):
    """Cross-entropy of the probabilities in `output` against `labels`.

    `err_output` is the gradient with respect to the logits, so it covers the softmax too. With `logits`
    linked, the loss stays exact where a probability is too small for its type. Rows with a negative label do
    not count.
    """

    TARGETS = "labels"
    STATE = ("_errors", "_confusion")
    FIXED_STATE = True
    _TAKES_LOGITS = False

    label_smoothing: float = setting(
        0.0, "The fraction of each label that is spread over all classes.", number(0, 1)
    )
    compute_confusion_matrix: bool | None = setting(
        None, "Whether to count a confusion matrix. By default there is one for up to 2,048 classes.", boolean
    )
    class_weights: Any = setting(None, 'A list of weights, a dict of them by class, "balanced" or "auto".')
    threshold: float | None = setting(
        None, "With two classes, the probability from which the second is predicted.", number(0, 1)
    )
    #: The index of each row's largest output, which the softmax layer writes.
    max_idx: Array

    def __init__(self, workflow: Workflow | None, **kwargs: Any) -> None:
        super().__init__(workflow, **kwargs)
        self.logits = Array()
        #: How many samples were classified wrongly.
        self._errors = 0
        self._confusion = Array()
        self.demand("max_idx")

    def link_net(self, last: Unit) -> Self:
        super().link_net(last)
        return self.link_attrs(last, *(name for name in ("max_idx", "logits") if hasattr(last, name)))

    def initialize(self, device: Device | None = None, **kwargs: Any) -> bool | None:
        if super().initialize(device=device, **kwargs):
            return True  # This asks the workflow to try again later.
        rows, classes = len(self.output), self.output.sample_size
        self._require("max_idx", rows, np.int32)
        if self.logits:
            self._require("logits", self.output.size, self.output.dtype)
        names = self._class_names(classes)
        weights = scoring.class_weights(self, self.class_weights, names, self.training_mean)
        self._set_class_weights(weights, self.class_weights, names)
        has_matrix = self.compute_confusion_matrix
        if has_matrix is None:
            has_matrix = classes <= _MAX_CONFUSION_CLASSES
        if not has_matrix:
            self._confusion.reset()
        elif len(self._confusion) != classes:
            self._confusion.reset(np.zeros((classes, classes), np.int64))
        return None

    def numpy_run(self) -> None:
        size, scale = self._size_and_scale()
        smoothing, classes = self.label_smoothing, self.output.sample_size
        records, labels = self._clear_step_records(), self.labels.plain[:size]
        records[:size, MASS], records[:size, _LABEL] = np.where(labels < 0, -1, 0), labels
        records[:size, _PREDICTION] = self.max_idx.plain[:size].clip(0, classes - 1)
        rows = np.flatnonzero((labels >= 0) & (labels < classes))
        probabilities = self.output.matrix[rows]
        at_label = np.arange(len(rows)), labels[rows]
        with np.errstate(invalid="ignore"):
            if self.logits:  # This takes the logarithm only of the largest probability, which cannot be 0.
                logits = self.logits.matrix[rows]
                log_losses = logits.max(axis=1, keepdims=True) - logits
                log_losses -= np.log(probabilities.max(axis=1, keepdims=True))
            else:
                log_losses = -np.log(np.maximum(probabilities, np.finfo(np.float32).tiny))
        weights = self._class_weights.mem if self._class_weights else np.ones(classes, probabilities.dtype)
        records[rows, MASS] = masses = weights[labels[rows]]
        losses = (1 - smoothing) * masses * log_losses[at_label]
        if smoothing:  # Another class's loss may be infinite, and 0 times that would be NaN.
            losses += smoothing * (weights * log_losses).mean(axis=1)
        records[rows, LOSS] = losses
        # Without weights and smoothing, the gradient is the probabilities minus the one-hot label.
        gradient = probabilities
        if self._class_weights:
            gradient *= ((1 - smoothing) * masses + smoothing * weights.mean())[:, None]
        gradient -= smoothing / classes * weights
        gradient[at_label] -= (1 - smoothing) * masses
        self.err_output.assign(0)
        self.err_output.matrix[rows] = gradient * scale

    def ocl_init(self) -> None:
        _build_kernels(self)
        rows, classes = len(self.output), self.output.sample_size
        weights = self._class_weights or None
        self._evaluate_ = self.get_kernel("evaluate_softmax").in_groups(rows, classes)
        self._evaluate_.bind_last(
            *(rows, classes, self.output, self.logits or None, self.max_idx),
            *(weights, float(np.mean(weights or 1)), self.err_output, self.records_),
        )

    def ocl_run(self) -> None:
        self._evaluate_(len(self._pending_), *self._size_and_scale(), self.label_smoothing, self.labels)

    def get_state(self) -> dict[str, Any]:
        return with_sparse(super().get_state(), "_confusion")

    def set_state(self, state: Mapping[str, Any]) -> None:
        super().set_state(with_dense(state, "_confusion"))

    def _field_count(self) -> int:
        return _PREDICTION + 1

    def _add_records(self, records: np.ndarray) -> np.ndarray:
        true, predicted = records[records[..., MASS] >= 0][:, _LABEL:].astype(np.intp).T
        if (label := true.max(initial=0)) >= self.output.sample_size:
            raise BadFormatError(
                f"{self} met the label {label}, but the net has only {self.output.sample_size} outputs."
            )
        self._errors += int((true != predicted).sum())
        if self._confusion:
            np.add.at(self._confusion.mem, (true, predicted), 1)
        return records[..., LOSS]

    def _score(self) -> Score:
        accuracy = (self._samples - self._errors) / max(self._samples, 1)
        confusion = np.array(self._confusion) if self._confusion else None
        return Score(self._samples, self.running_loss or 0.0, accuracy, confusion)

    def _clear(self) -> None:
        super()._clear()
        self._errors = 0
        if self._confusion:
            self._confusion.assign(0)


class EvaluatorMSE(EvaluatorBase):
    """The mean squared difference of `output` and `target`.

    `err_output` is the gradient of half the sum of a sample's squared differences. Where the targets
    were normalised, link the loader's `normalizer` to have the loss in their own units.
    """

    root: bool = setting(False, "Whether to report the mean of each sample's root mean square.", boolean)

    def __init__(self, workflow: Workflow | None, **kwargs: Any) -> None:
        super().__init__(workflow, **kwargs)
        #: The targets' standard deviations, which bring the differences back to the targets' own units.
        self._target_scales = Array()
        #: `_target_scales` is divided by this power of two, so that squares on the device neither overflow
        #: nor vanish. The host multiplies it back in.
        self._magnitude = 1.0

    def initialize(self, device: Device | None = None, **kwargs: Any) -> bool | None:
        if super().initialize(device=device, **kwargs):
            return True
        if self.normalizer is None:
            self._target_scales.reset()
            self._magnitude = 1.0
        else:
            self._magnitude = 2.0 ** int(np.frexp(np.max(self.normalizer.std))[1])
            scales = self.allocate("_target_scales", self.target.shape[1:], self.output.dtype)
            scales.assign(self.normalizer.std / self._magnitude)
        return None

    def numpy_run(self) -> None:
        size, scale = self._size_and_scale()
        differences = self.output.matrix[:size] - self.target.matrix[:size]
        self.err_output.assign(0)
        self.err_output.matrix[:size] = differences * scale
        if self._target_scales:
            differences *= self._target_scales.plain
        records = self._clear_step_records()
        records[:size, MASS], records[:size, LOSS] = 1, np.einsum("ij,ij->i", differences, differences)

    def ocl_init(self) -> None:
        _build_kernels(self)
        rows, length, parts = len(self.output), self.output.sample_size, self._field_count() - LOSS
        self._evaluate_ = self.get_kernel("evaluate_mse").spread(rows * parts, length // parts)
        self._evaluate_.bind_last(
            rows, length, parts, self.output, self._target_scales or None, self.err_output, self.records_
        )

    def ocl_run(self) -> None:
        self._evaluate_(len(self._pending_), *self._size_and_scale(), self.target)

    def _field_count(self) -> int:
        on_gpu = getattr(self.device, "profile", None) == "gpu"
        return LOSS + (min(_GPU_PARTS_PER_ROW, self.output.sample_size) if on_gpu else 1)

    def _add_records(self, records: np.ndarray) -> np.ndarray:
        losses = records[..., LOSS:].sum(axis=2) * self._magnitude**2 / self.output.sample_size
        return np.sqrt(losses) if self.root else losses


class Evaluator(EvaluatorBase):
    """The base of a loss of your own: write each row's loss to `losses`, and its gradient to `err_output`.

    The rows beyond the end of a short minibatch may hold anything. The base class takes the mean, applies
    sample weights and combines the processes. ``TARGETS`` names the task: for ``"labels"`` read `labels`, and
    for any other `target`. If the task ends in a softmax or a sigmoid, `output` holds logits.
    """

    def __init__(self, workflow: Workflow | None, **kwargs: Any) -> None:
        super().__init__(workflow, **kwargs)
        self.losses = Array(shallow_pickle=True)
        self._masses = Array(shallow_pickle=True)

    def initialize(self, device: Device | None = None, **kwargs: Any) -> bool | None:
        if super().initialize(device=device, **kwargs):
            return True
        self.allocate("losses", self.output.shape[:1], self.output.dtype)
        return None

    def _make_weighted_mean(self) -> WeightedMean:
        return WeightedMean(self, self.losses, self._masses or None)


class EvaluatorFormula(Evaluator):
    """The mean of a `formula` in ``y``, an output, and ``target``. Its gradient is derived from it."""

    formula: str = setting(REQUIRED, "The loss of one output ``y`` with its ``target``.")

    def __init__(self, workflow: Workflow | None, **kwargs: Any) -> None:
        super().__init__(workflow, **kwargs)
        if "y" not in terms.names_in([self._parse_formula()]):
            raise ConfigError(f"The formula of {self} does not use y, the net's output.")

    def numpy_run(self) -> None:
        size, shape = self._size_and_scale()[0], self._shape()
        values = {
            name: array.mem.reshape(-1, *shape[1:])[:size]
            for name, array in self._operands().items()
            if name != "yes"
        }
        if self._class_weights:
            values["yes"] = self._class_weights.mem
        results = terms.evaluate(self._loss_and_gradient(), values, self.output.dtype)
        losses, gradient = (np.broadcast_to(each, (size, *shape[1:])) for each in results)
        store_rows(self.losses, losses.sum((1, 2), np.float64))
        store_rows(self.err_output, gradient)

    def ocl_init(self) -> None:
        (loss, gradient), shape = self._loss_and_gradient(), self._shape()
        shapes = {"y": shape, "target": shape, "yes": (1, 1, shape[2])}
        self._map_ = Map(self, [gradient], shapes, shape)
        self._sum_ = Sum(self, loss, shapes, shape, (shape[0], 1, 1))

    def ocl_run(self) -> None:
        size, operands = self._size_and_scale()[0], self._operands()
        self._map_(operands, self.err_output, samples=size)
        self._sum_(operands, self.losses, size, True)  # True keeps a separate sum for each row.

    @classmethod
    def _can_score(cls, task: type[Task]) -> bool:
        """A user's formula may apply any activation itself, so it suits any task with a target per output."""
        is_elementwise = not (task.HAS_LABELS or task.PER_PIXEL)
        return super()._can_score(task) or (cls is EvaluatorFormula and is_elementwise)

    def _parse_formula(self) -> terms.Term:
        """Return the parsed formula."""
        return parse(self.formula, ("y", "target"), self)

    def _loss_and_gradient(self) -> list[terms.Term]:
        """Return what one output adds to its row's mean loss, and the derivative of that."""
        weight, term = terms.number(1 / self.output.sample_size), self._parse_formula()
        return [terms.call("*", term, weight), *gradients(term, ["y"], weight)]

    def _shape(self) -> tuple[int, int, int]:
        """Return the shape of `output` as ``(rows, pixels or steps, channels)``."""
        last = self.scorer_.shape[-1]
        return len(self.output), self.output.sample_size // last, last

    def _operands(self) -> dict[str, Array]:
        """Return the arrays by their names in formulas. ``yes`` is the binary loss's ``pos_weight``."""
        return {"y": self.output, "target": self.target, "yes": self._class_weights}


class EvaluatorL1(EvaluatorFormula):
    """The mean absolute difference of `output` and `target`."""

    formula = fixed("abs(y - target)", "the formula of this loss is fixed")


class EvaluatorHuber(EvaluatorFormula):
    """Half the squared difference of `output` and `target`, which from `delta` on grows only linearly."""

    delta: float = setting(1.0, "The difference from which the loss is linear.", number(0, above=True))
    # `near` is the difference, clipped to delta. It is detached, so it is also the whole derivative.
    formula = fixed("detach({near}) * (y - target - detach({near}) / 2)", "the formula of this loss is fixed")

    def _parse_formula(self) -> terms.Term:
        near = f"clip(y - target, {-self.delta!r}, {self.delta!r})"
        return parse(self.formula.format(near=near), ("y", "target"), self)


class EvaluatorBinary(EvaluatorFormula):
    """Binary cross-entropy of the logits in `output` against answers of yes (1) or no (0) in `target`."""

    TARGETS = "tags"

    class_weights: Any = setting(None, 'The weight of each yes relative to its no, "balanced" or "auto".')
    threshold: float | None = setting(
        None, "The decision threshold. By default it is chosen on the validation set.", number(0, 1)
    )
    formula = fixed("target * softplus(-y) + (1 - target) * softplus(y)", "the formula of this loss is fixed")

    def initialize(self, device: Device | None = None, **kwargs: Any) -> bool | None:
        if super().initialize(device=device, **kwargs):
            return True
        count, given = self.scorer_.shape[-1], self.class_weights
        frequencies = self.scorer_.tally.training_mean
        if count > 1:
            names = self._class_names(count)
            self._set_class_weights(scoring.tag_weights(self, given, names, frequencies), given, names)
            return None
        # One output stands for two classes, no and yes. A single number is the weight of yes.
        if np.shape(given) in ((), (1,)) and np.asarray(given).dtype.kind in "uif":
            given = [1, *np.ravel(given)]
        names = self._class_names(2)
        is_per_pixel = self.output.sample_size > 1
        weights = scoring.class_weights(self, given, names, frequencies, square_root=is_per_pixel)
        if weights is not None:
            no, yes = weights
            if not no:
                raise ConfigError(f"class_weights of {self} cannot give no the weight 0.")
            weights = np.array([yes / no])
        self._set_class_weights(weights, given, names[1:])
        return None

    @property
    def has_row_weights(self) -> bool:
        """Whether samples have weights. As in PyTorch, the weight of yes is not in the mean's divisor."""
        return bool(self.sample_weights)

    def _parse_formula(self) -> terms.Term:
        # Multiplication binds more tightly than addition, so this weights only the formula's first term.
        formula = f"yes * {self.formula}" if self._class_weights else self.formula
        return parse(formula, ("y", "target", "yes"), self)


#: An image's pixels are cut into parts, and one work-item sums each part. These are the size of a part, and
#: the most parts in an image, for each kind of device.
_PIXELS_PER_PART = {"cpu": 1024, "gpu": 16}
_MAX_PARTS = {"cpu": 4096, "gpu": 256}


class EvaluatorPixels(Evaluator):
    """Cross-entropy of the logits along the last axis of `output` against the class numbers in `target`.

    Pixels whose label is `ignore_label` or negative do not count.
    """

    TARGETS = "masks"

    class_weights: Any = setting(None, 'A list of weights, a dict of them by class, "balanced" or "auto".')
    dice: float = setting(0.0, "The weight with which each image's Dice loss is added.", number(0))
    ignore_label: int | None = setting(
        UNLABELLED, "The label of pixels that do not count.", optional(integer())
    )

    def initialize(self, device: Device | None = None, **kwargs: Any) -> bool | None:
        if super().initialize(device=device, **kwargs):
            return True
        self.allocate("_masses", self.losses.shape, self.losses.dtype)
        names = self._class_names(self.output.shape[-1])
        weights = scoring.class_weights(self, self.class_weights, names, self.training_mean, square_root=True)
        self._set_class_weights(weights, self.class_weights, names)
        return None

    @np.errstate(invalid="ignore")
    def numpy_run(self) -> None:
        size, classes = self._size_and_scale()[0], self.output.shape[-1]
        labels = self.target.matrix[:size, :, None]
        is_ignored = (labels < 0) | (labels == self._ignored_label)
        is_true = (labels == np.arange(classes)) & ~is_ignored
        is_labelled = is_true.any(2, keepdims=True)
        logits = np.where(is_labelled, self.output[:size].reshape(is_true.shape), 0)
        shifted = logits - logits.max(2, keepdims=True)
        sums = (powers := np.exp(shifted)).sum(2, keepdims=True)
        probabilities = powers / sums * is_labelled
        weights = (is_true * (self._class_weights.mem if self._class_weights else 1)).sum(2, keepdims=True)
        masses = weights.sum(1, np.float64, keepdims=True)
        losses = (weights * np.where(is_true, np.log(sums) - shifted, 0)).sum((1, 2), np.float64)
        gradient = weights * (probabilities - is_true)
        if self.dice:
            # Both ``+ 1`` smooth the Dice score, so that it is defined for a class that an image lacks.
            areas = (probabilities + is_true).sum(1, np.float64, keepdims=True) + 1
            scores = (2 * (probabilities * is_true).sum(1, np.float64, keepdims=True) + 1) / areas
            dice_weight = self.dice * masses / classes
            losses += (dice_weight * (1 - scores)).sum((1, 2))
            # The Dice loss's gradient at the probabilities goes back through the softmax.
            slopes = dice_weight * (scores - 2 * is_true) / areas
            gradient = gradient + probabilities * (slopes - (probabilities * slopes).sum(2, keepdims=True))
        # A loss of -1 marks an image with an invalid label, which `_add_records` then reports.
        store_rows(self.losses, np.where((is_labelled | is_ignored).all((1, 2)), losses, -1))
        store_rows(self._masses, masses)
        store_rows(self.err_output, gradient)

    def ocl_init(self) -> None:
        rows, pixels, classes = len(self.output), self.target.sample_size, self.output.shape[-1]
        part_size = _PIXELS_PER_PART[self.device.profile]
        parts = min(_MAX_PARTS[self.device.profile], ceil_div(pixels, part_size))
        # Each part sums its loss, its mass and its invalid labels. Dice adds an overlap and an area by class.
        fields = 3 + 2 * classes if self.dice else 3
        sizes = {"ROWS": rows, "PIXELS": pixels, "CLASSES": classes, "PARTS": parts, "FIELDS": fields}
        kernel = self.build_program(sources=["pixel_loss"], sizes=sizes, elements=self.output.size).kernel
        sums, totals = (
            Array(aligned_zeros((rows, count, fields), self.output.dtype)) for count in (parts, 1)
        )
        weights, err_output = self._class_weights or None, self.err_output
        self._launches_ = (
            kernel("score_pixels")
            .spread(rows * parts, 8 * classes * part_size)
            .bind_last(self._ignored_label, self.output, self.target, weights, err_output, sums),
            kernel("add_pixel_parts").spread(rows * fields, parts).bind_last(sums, totals),
            kernel("finish_images")
            .spread(rows, fields)
            .bind_last(self.dice, totals, self.losses, self._masses),
            kernel("pixel_gradient")
            .spread(rows * pixels, 2 * classes)
            .bind_last(self._ignored_label, self.target, weights, totals, err_output),
        )

    def ocl_run(self) -> None:
        for launch in self._launches_:
            launch()

    @property
    def _ignored_label(self) -> float:
        return -1.0 if self.ignore_label is None else float(self.ignore_label)

    @property
    def has_row_weights(self) -> bool:
        return True

    def _check_arrays(self) -> None:
        *grid, classes = self.output.shape
        if self.target.shape not in (tuple(grid), (*grid, 1)) or classes < 2:
            raise BadFormatError(
                f"{self} has masks of {self.target.shape}, and needs a logit for each class at each pixel, "
                f"but {self._describe_output()}."
            )
        self._require("target", self.target.size, self.output.dtype)

    def _add_records(self, records: np.ndarray) -> np.ndarray:
        if (records[..., LOSS] < 0).any():
            raise BadFormatError(
                f"{self} met a label that is none of the net's {self.output.shape[-1]} classes."
            )
        return records[..., LOSS]


def _build_kernels(evaluator: EvaluatorBase) -> None:
    evaluator.build_program(
        {"WIDTH": evaluator.device.vector_width(evaluator.output.dtype)}, sources=["evaluator"]
    )
