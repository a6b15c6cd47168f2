"""Evaluators: the loss of a net's output, and the gradient that the backward pass starts from."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Self

import numpy as np
from zope.interface import implementer

from veles_lite.accelerated_units import INumpyUnit, IOpenCLUnit
from veles_lite.backends import Device
from veles_lite.error import BadFormatError, ConfigError
from veles_lite.memory import Array, aligned_zeros
from veles_lite.support.ranges import require_number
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
from veles_lite.znicz.training.evaluator_base import LOSS, MASS, DivergenceError, EvaluatorBase, Weighing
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

_MOST_CONFUSED_CLASSES = 2048
_GPU_PARTS_OF_A_ROW = 32
_LABEL, _PREDICTION = LOSS + 1, LOSS + 2


@implementer(IOpenCLUnit, INumpyUnit)
class EvaluatorSoftmax(EvaluatorBase):
    """Cross-entropy of the probabilities in `output` against `labels`. `err_output` is at the logits.

    With `logits` linked, the loss stays exact where a probability is too small for its type. Rows with a
    negative label do not count. The confusion matrix is on by default for up to 2,048 classes.
    """

    TARGETS = "labels"
    STATE = ("_errors", "_confusion")
    _TAKES_LOGITS = False

    max_idx: Array

    def __init__(
        self,
        workflow: Workflow | None,
        *,
        label_smoothing: float = 0.0,
        compute_confusion_matrix: bool | None = None,
        class_weights: Any = None,
        threshold: float | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(workflow, **kwargs)
        require_number(self, "label_smoothing", label_smoothing, 0, 1)
        self.label_smoothing = float(label_smoothing)
        self.compute_confusion_matrix = compute_confusion_matrix
        self.class_weights, self.threshold = class_weights, threshold
        self.logits = Array()
        self._errors = 0
        self._confusion = Array()
        self.demand("max_idx")

    def link_net(self, last: Unit) -> Self:
        super().link_net(last)
        return self.link_attrs(last, *(name for name in ("max_idx", "logits") if hasattr(last, name)))

    def initialize(self, device: Device | None = None, **kwargs: Any) -> bool | None:
        if super().initialize(device=device, **kwargs):
            return True
        rows, classes = len(self.output), self.output.sample_size
        self._require("max_idx", rows, np.int32)
        if self.logits:
            self._require("logits", self.output.size, self.output.dtype)
        names = self._names(classes)
        self._set_class_weights(
            weights := scoring.for_classes(self, self.class_weights, names, self.training_mean)
        )
        self.facts = [] if weights is None else [scoring.in_words(self.class_weights, names, weights)]
        wanted = self.compute_confusion_matrix
        if not (classes <= _MOST_CONFUSED_CLASSES if wanted is None else wanted):
            self._confusion.reset()
        elif len(self._confusion) != classes:
            self._confusion.reset(np.zeros((classes, classes), np.int64))
        return None

    def numpy_run(self) -> None:
        size, scale = self._batch()
        smoothing, classes = self.label_smoothing, self.output.sample_size
        records, labels = self._blank_records(), self.labels.plain[:size]
        records[:size, MASS], records[:size, _LABEL] = np.where(labels < 0, -1, 0), labels
        records[:size, _PREDICTION] = self.max_idx.plain[:size].clip(0, classes - 1)
        rows = np.flatnonzero((labels >= 0) & (labels < classes))
        probabilities, true = self.output.matrix[rows], (np.arange(len(rows)), labels[rows])
        with np.errstate(invalid="ignore"):
            if self.logits:
                logits = self.logits.matrix[rows]
                surprise = logits.max(axis=1, keepdims=True) - logits
                surprise -= np.log(probabilities.max(axis=1, keepdims=True))
            else:
                surprise = -np.log(np.maximum(probabilities, np.finfo(np.float32).tiny))
        weights = self._class_weights.mem if self._class_weights else np.ones(classes, probabilities.dtype)
        records[rows, MASS] = masses = weights[labels[rows]]
        records[rows, LOSS] = (1 - smoothing) * masses * surprise[true] + (
            smoothing and smoothing * (weights * surprise).mean(axis=1)
        )
        if self._class_weights:
            probabilities *= ((1 - smoothing) * masses + smoothing * weights.mean())[:, None]
        probabilities -= smoothing / classes * weights
        probabilities[true] -= (1 - smoothing) * masses
        self.err_output.assign(0)
        self.err_output.matrix[rows] = probabilities * scale

    def ocl_init(self) -> None:
        _build(self)
        rows, classes = len(self.output), self.output.sample_size
        weights = self._class_weights or None
        self._evaluate_ = self.get_kernel("evaluate_softmax").in_groups(rows, classes)
        self._evaluate_.bind_last(
            *(rows, classes, self.output, self.logits or None, self.max_idx),
            *(weights, float(np.mean(weights or 1)), self.err_output, self._records_),
        )

    def ocl_run(self) -> None:
        self._evaluate_(len(self._waiting_), *self._batch(), self.label_smoothing, self.labels)

    def get_state(self) -> dict[str, Any]:
        return with_sparse(super().get_state(), "_confusion")

    def set_state(self, state: Mapping[str, Any]) -> None:
        super().set_state(with_dense(state, "_confusion"))

    def _field_count(self) -> int:
        return _PREDICTION + 1

    def _tally(self, records: np.ndarray) -> np.ndarray:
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


@implementer(IOpenCLUnit, INumpyUnit)
class EvaluatorMSE(EvaluatorBase):
    """The mean squared difference of `output` and `target`; with `root`, the mean of each sample's root.

    `err_output` is the gradient of half the sum of a sample's squared differences. Where the targets
    were normalised, link the loader's `normalizer` to have the loss in their own units.
    """

    def __init__(self, workflow: Workflow | None, *, root: bool = False, **kwargs: Any) -> None:
        super().__init__(workflow, **kwargs)
        self.root = root
        self._units = Array()
        #: A power of two that is kept out of `_units`, so that squares neither overflow nor vanish.
        self._magnitude = 1.0

    def initialize(self, device: Device | None = None, **kwargs: Any) -> bool | None:
        if super().initialize(device=device, **kwargs):
            return True
        if self.normalizer is None:
            self._units.reset()
            self._magnitude = 1.0
        else:
            self._magnitude = 2.0 ** int(np.frexp(np.max(self.normalizer.std))[1])
            units = self.allocate("_units", self.target.shape[1:], self.output.dtype)
            units.assign(self.normalizer.std / self._magnitude)
        return None

    def numpy_run(self) -> None:
        size, scale = self._batch()
        errors = self.output.matrix[:size] - self.target.matrix[:size]
        self.err_output.assign(0)
        self.err_output.matrix[:size] = errors * scale
        if self._units:
            errors *= self._units.plain
        records = self._blank_records()
        records[:size, MASS], records[:size, LOSS] = 1, np.einsum("ij,ij->i", errors, errors)

    def ocl_init(self) -> None:
        _build(self)
        rows, length, parts = len(self.output), self.output.sample_size, self._field_count() - LOSS
        self._evaluate_ = self.get_kernel("evaluate_mse").spread(rows * parts, length // parts)
        self._evaluate_.bind_last(
            rows, length, parts, self.output, self._units or None, self.err_output, self._records_
        )

    def ocl_run(self) -> None:
        self._evaluate_(len(self._waiting_), *self._batch(), self.target)

    def _field_count(self) -> int:
        on_gpu = getattr(self.device, "profile", None) == "gpu"
        return LOSS + (min(_GPU_PARTS_OF_A_ROW, self.output.sample_size) if on_gpu else 1)

    def _tally(self, records: np.ndarray) -> np.ndarray:
        losses = records[..., LOSS:].sum(axis=2) * self._magnitude**2 / self.output.sample_size
        return np.sqrt(losses) if self.root else losses


def _build(evaluator: EvaluatorBase) -> None:
    evaluator.build_program(
        {"WIDTH": evaluator.device.vector_width(evaluator.output.dtype)}, sources=["evaluator"]
    )


class Evaluator(EvaluatorBase):
    """The base of a loss of your own: write each row's loss to `losses`, and its gradient to `err_output`.

    Both may be anything in spare rows. The mean, the samples' weights and the processes are seen to.
    ``TARGETS`` names the task. The loader serves `labels` for ``"labels"``, and else `target`. Where the
    task has an activation, `output` holds logits.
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

    def _make_weighing(self) -> Weighing:
        return Weighing(self, self.losses, self._masses or None)


@implementer(IOpenCLUnit, INumpyUnit)
class EvaluatorFormula(Evaluator):
    """The mean of a `formula` in ``y``, an output, and ``target``. Its gradient is derived from it."""

    def __init__(self, workflow: Workflow | None, *, formula: str, **kwargs: Any) -> None:
        super().__init__(workflow, **kwargs)
        self.formula = formula
        if "y" not in terms.names_in([self._term()]):
            raise ConfigError(f"The formula of {self} does not use y, the net's output.")

    def numpy_run(self) -> None:
        size, shape = self._batch()[0], self._shape()
        values = {
            name: array.mem.reshape(-1, *shape[1:])[:size]
            for name, array in self._operands().items()
            if name != "yes"
        }
        values |= {"yes": self._class_weights.mem} if self._class_weights else {}
        results = terms.evaluate(self._terms(), values, self.output.dtype)
        losses, errors = (np.broadcast_to(each, (size, *shape[1:])) for each in results)
        store_rows(self.losses, losses.sum((1, 2), np.float64))
        store_rows(self.err_output, errors)

    def ocl_init(self) -> None:
        (loss, slope), shape = self._terms(), self._shape()
        shapes = {"y": shape, "target": shape, "yes": (1, 1, shape[2])}
        self._map_, self._sum_ = (
            Map(self, [slope], shapes, shape),
            Sum(self, loss, shapes, shape, (shape[0], 1, 1)),
        )

    def ocl_run(self) -> None:
        size, operands = self._batch()[0], self._operands()
        self._map_(operands, self.err_output, samples=size)
        self._sum_(operands, self.losses, size, True)

    @classmethod
    def _serves(cls, task: type[Task]) -> bool:
        """A bare formula may apply any activation itself, as long as each output has a target."""
        is_elementwise = not (task.HAS_LABELS or task.PER_PIXEL)
        return super()._serves(task) or (cls is EvaluatorFormula and is_elementwise)

    def _term(self) -> terms.Term:
        return parse(self.formula, ("y", "target"), self)

    def _terms(self) -> list[terms.Term]:
        """A value's share of its row's loss, and the slope of that."""
        share, term = terms.number(1 / self.output.sample_size), self._term()
        return [terms.call("*", term, share), *gradients(term, ["y"], share)]

    def _shape(self) -> tuple[int, int, int]:
        last = self.scorer_.shape[-1]
        return len(self.output), self.output.sample_size // last, last

    def _operands(self) -> dict[str, Array]:
        return {"y": self.output, "target": self.target, "yes": self._class_weights}


class EvaluatorL1(EvaluatorFormula):
    """The mean absolute difference of `output` and `target`."""

    def __init__(self, workflow: Workflow | None, **kwargs: Any) -> None:
        super().__init__(workflow, formula="abs(y - target)", **kwargs)


class EvaluatorHuber(EvaluatorFormula):
    """Half the squared difference of `output` and `target`, which from `delta` on grows only linearly."""

    def __init__(self, workflow: Workflow | None, *, delta: float = 1.0, **kwargs: Any) -> None:
        require_number("the Huber loss", "delta", delta, above=True)
        self.delta = delta = float(delta)
        near = f"clip(y - target, {-delta!r}, {delta!r})"
        super().__init__(workflow, formula=f"detach({near}) * (y - target - detach({near}) / 2)", **kwargs)


class EvaluatorBinary(EvaluatorFormula):
    """Cross-entropy of the logits in `output` against one or many answers of yes (1) or no (0) in `target`.

    `class_weights` weigh each yes beside its no. Without a `threshold`, one is chosen on the validation set.
    """

    TARGETS = "tags"

    def __init__(
        self,
        workflow: Workflow | None,
        *,
        class_weights: Any = None,
        threshold: float | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(workflow, formula="target * softplus(-y) + (1 - target) * softplus(y)", **kwargs)
        self.class_weights, self.threshold = class_weights, threshold

    def initialize(self, device: Device | None = None, **kwargs: Any) -> bool | None:
        if super().initialize(device=device, **kwargs):
            return True
        count, setting, shares = self.scorer_.shape[-1], self.class_weights, self.scorer_.tally.usual
        names = self._names(max(2, count))
        if count > 1:
            weights = scoring.for_tags(self, setting, names, shares)
        else:
            setting = (
                [1, *np.ravel(setting)]
                if np.shape(setting) in ((), (1,)) and _is_number(setting)
                else setting
            )
            both = scoring.for_classes(self, setting, names, shares, is_softened=self.output.sample_size > 1)
            if both is not None and not both[0]:
                raise ConfigError(f"class_weights of {self} cannot give no the weight 0.")
            weights, names = None if both is None else both[1:] / both[0], names[1:]
        self._set_class_weights(weights)
        self.facts = [] if weights is None else [scoring.in_words(setting, names, weights)]
        return None

    @property
    def _has_weights(self) -> bool:
        """As in PyTorch, the weight of yes does not count in the mean's divisor."""
        return bool(self.sample_weights)

    def _term(self) -> terms.Term:
        return parse(
            f"yes * {self.formula}" if self._class_weights else self.formula, ("y", "target", "yes"), self
        )


def _is_number(value: Any) -> bool:
    return np.asarray(value).dtype.kind in "uif"


#: By profile: how many pixels make a part of an image, and the most parts.
_PARTS = {"cpu": (1024, 4096), "gpu": (16, 256)}


@implementer(IOpenCLUnit, INumpyUnit)
class EvaluatorPixels(Evaluator):
    """Cross-entropy of the logits along the last axis of `output` against the class numbers in `target`.

    Pixels of `ignore_label` or below 0 do not count. `dice` adds so many times each image's Dice loss.
    """

    TARGETS = "masks"

    def __init__(
        self,
        workflow: Workflow | None,
        *,
        class_weights: Any = None,
        dice: float = 0.0,
        ignore_label: int | None = UNLABELLED,
        **kwargs: Any,
    ) -> None:
        super().__init__(workflow, **kwargs)
        require_number(self, "dice", dice)
        self.class_weights, self.dice, self.ignore_label = class_weights, float(dice), ignore_label

    def initialize(self, device: Device | None = None, **kwargs: Any) -> bool | None:
        if super().initialize(device=device, **kwargs):
            return True
        self.allocate("_masses", self.losses.shape, self.losses.dtype)
        names, setting = self._names(self.output.shape[-1]), self.class_weights
        self._set_class_weights(
            weights := scoring.for_classes(self, setting, names, self.training_mean, True)
        )
        self.facts = [] if weights is None else [scoring.in_words(setting, names, weights)]
        return None

    @np.errstate(invalid="ignore")
    def numpy_run(self) -> None:
        size, classes = self._batch()[0], self.output.shape[-1]
        labels = self.target.matrix[:size, :, None]
        is_ignored = (labels < 0) | (labels == self._ignored)
        is_true = (labels == np.arange(classes)) & ~is_ignored
        counts = is_true.any(2, keepdims=True)
        logits = np.where(counts, self.output[:size].reshape(is_true.shape), 0)
        shifted = logits - logits.max(2, keepdims=True)
        sums = (powers := np.exp(shifted)).sum(2, keepdims=True)
        chances = powers / sums * counts
        weights = (is_true * (self._class_weights.mem if self._class_weights else 1)).sum(2, keepdims=True)
        masses = weights.sum(1, np.float64, keepdims=True)
        losses = (weights * np.where(is_true, np.log(sums) - shifted, 0)).sum((1, 2), np.float64)
        errors = weights * (chances - is_true)
        if self.dice:
            areas = (chances + is_true).sum(1, np.float64, keepdims=True) + 1
            scores = (2 * (chances * is_true).sum(1, np.float64, keepdims=True) + 1) / areas
            share = self.dice * masses / classes
            losses += (share * (1 - scores)).sum((1, 2))
            slopes = share * (scores - 2 * is_true) / areas
            errors = errors + chances * (slopes - (chances * slopes).sum(2, keepdims=True))
        store_rows(self.losses, np.where((counts | is_ignored).all((1, 2)), losses, -1))
        store_rows(self._masses, masses)
        store_rows(self.err_output, errors)

    def ocl_init(self) -> None:
        rows, pixels, classes = len(self.output), self.target.sample_size, self.output.shape[-1]
        each, most = _PARTS[self.device.profile]
        parts, fields = min(most, -(-pixels // each)), 3 + 2 * classes * bool(self.dice)
        sizes = {"ROWS": rows, "PIXELS": pixels, "CLASSES": classes, "PARTS": parts, "FIELDS": fields}
        kernel = self.build_program(sources=["pixel_loss"], sizes=sizes, elements=self.output.size).kernel
        sums, totals = (
            Array(aligned_zeros((rows, count, fields), self.output.dtype)) for count in (parts, 1)
        )
        weights, errors = self._class_weights or None, self.err_output
        self._launches_ = (
            kernel("score_pixels")
            .spread(rows * parts, 8 * classes * each)
            .bind_last(self._ignored, self.output, self.target, weights, errors, sums),
            kernel("add_pixel_parts").spread(rows * fields, parts).bind_last(sums, totals),
            kernel("finish_pictures")
            .spread(rows, fields)
            .bind_last(self.dice, totals, self.losses, self._masses),
            kernel("pixel_gradient")
            .spread(rows * pixels, 2 * classes)
            .bind_last(self._ignored, self.target, weights, totals, errors),
        )

    def ocl_run(self) -> None:
        for launch in self._launches_:
            launch()

    @property
    def _ignored(self) -> float:
        return -1.0 if self.ignore_label is None else float(self.ignore_label)

    @property
    def _has_weights(self) -> bool:
        return True

    def _check_arrays(self) -> None:
        *places, classes = self.output.shape
        if self.target.shape not in (tuple(places), (*places, 1)) or classes < 2:
            raise BadFormatError(
                f"{self} has masks of {self.target.shape}, and needs a logit for each class at each pixel, "
                f"but {self._source()}."
            )
        self._require("target", self.target.size, self.output.dtype)

    def _tally(self, records: np.ndarray) -> np.ndarray:
        if (records[..., LOSS] < 0).any():
            raise BadFormatError(
                f"{self} met a label that is none of the net's {self.output.shape[-1]} classes."
            )
        return records[..., LOSS]
