"""Evaluators: the loss of a net's output, and the gradient that the backward pass starts from."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Self

import numpy as np
from zope.interface import implementer

from veles_lite.accelerated_units import INumpyUnit, IOpenCLUnit
from veles_lite.backends import Device
from veles_lite.error import BadFormatError
from veles_lite.memory import Array
from veles_lite.support.ranges import require_number
from veles_lite.tasks.tallies import Score
from veles_lite.units import Unit
from veles_lite.workflow import Workflow
from veles_lite.znicz.training import class_weights as weighting
from veles_lite.znicz.training.counts import with_dense, with_sparse
from veles_lite.znicz.training.evaluator_base import DivergenceError, EvaluatorBase
from veles_lite.znicz.training.losses import (
    Evaluator,
    EvaluatorBinary,
    EvaluatorFormula,
    EvaluatorHuber,
    EvaluatorL1,
)
from veles_lite.znicz.training.pixel_loss import EvaluatorPixels
from veles_lite.znicz.training.weighing import LOSS, MASS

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
            weights := weighting.for_classes(self, self.class_weights, names, self.training_mean)
        )
        self.facts = [] if weights is None else [weighting.in_words(self.class_weights, names, weights)]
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
