"""Evaluators: the loss of a net's output, and the gradient that the backward pass starts from."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from zope.interface import implementer

from veles_lite._support.ranges import require_number
from veles_lite.accelerated_units import INumpyUnit, IOpenCLUnit
from veles_lite.backends import Device
from veles_lite.error import BadFormatError
from veles_lite.memory import Array
from veles_lite.workflow import Workflow
from veles_lite.znicz._training.counts import with_dense, with_sparse
from veles_lite.znicz._training.evaluator_base import DivergenceError, EvaluatorBase, Score

__all__ = ["DivergenceError", "EvaluatorMSE", "EvaluatorSoftmax", "Score"]

_MOST_CONFUSED_CLASSES = 2048
_GPU_PARTS_OF_A_ROW = 32


@implementer(IOpenCLUnit, INumpyUnit)
class EvaluatorSoftmax(EvaluatorBase):
    """Cross-entropy of the probabilities in `output` against `labels`. `err_output` is at the logits.

    With `logits` linked, the loss stays exact where a probability is too small for its type. Rows with a
    negative label do not count. The confusion matrix is on by default for up to 2,048 classes.
    """

    STATE = ("_errors", "_confusion")

    labels: Array
    max_idx: Array

    def __init__(
        self,
        workflow: Workflow | None,
        *,
        label_smoothing: float = 0.0,
        compute_confusion_matrix: bool | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(workflow, **kwargs)
        require_number(self, "label_smoothing", label_smoothing, 0, 1)
        self.label_smoothing = float(label_smoothing)
        self.compute_confusion_matrix = compute_confusion_matrix
        self.logits = Array()
        self._errors = 0
        self._confusion = Array()
        self.demand("max_idx", "labels")

    def initialize(self, device: Device | None = None, **kwargs: Any) -> bool | None:
        if super().initialize(device=device, **kwargs):
            return True
        rows, classes = len(self.output), self.output.sample_size
        for name in ("labels", "max_idx"):
            _require(self, name, rows, np.dtype(np.int32))
        if self.logits:
            _require(self, "logits", self.output.size, self.output.dtype)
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
        records[:size, 0], records[:size, 1] = labels, self.max_idx.plain[:size].clip(0, classes - 1)
        rows = np.flatnonzero((labels >= 0) & (labels < classes))
        probabilities, true = self.output.matrix[rows], (np.arange(len(rows)), labels[rows])
        with np.errstate(invalid="ignore"):
            if self.logits:
                logits = self.logits.matrix[rows]
                surprise = logits.max(axis=1, keepdims=True) - logits
                surprise -= np.log(probabilities.max(axis=1, keepdims=True))
            else:
                surprise = -np.log(np.maximum(probabilities, np.finfo(np.float32).tiny))
        records[rows, 2] = (1 - smoothing) * surprise[true] + (
            smoothing and smoothing * surprise.mean(axis=1)
        )
        probabilities -= smoothing / classes
        probabilities[true] -= 1 - smoothing
        self.err_output.assign(0)
        self.err_output.matrix[rows] = probabilities * scale

    def ocl_init(self) -> None:
        _build(self)
        rows, classes = len(self.output), self.output.sample_size
        self.assign_kernel("evaluate_softmax").spread(rows * classes)
        self.set_args(self.skip_args(4), rows, classes, self.output, self.logits or None, self.max_idx)
        self.set_args(self.skip_args(10), self.err_output, self._records_)

    def ocl_run(self) -> None:
        self.set_arg(9, self.labels)
        self._chosen(None)(len(self._waiting_), *self._batch(), self.label_smoothing)

    def get_state(self) -> dict[str, Any]:
        return with_sparse(super().get_state(), "_confusion")

    def set_state(self, state: Mapping[str, Any]) -> None:
        super().set_state(with_dense(state, "_confusion"))

    def _field_count(self) -> int:
        return 3

    def _tally(self, records: np.ndarray) -> np.ndarray:
        true, predicted = records[records[..., 0] >= 0][:, :2].astype(np.intp).T
        if (label := true.max(initial=0)) >= self.output.sample_size:
            raise BadFormatError(
                f"{self} met the label {label}, but the net has only {self.output.sample_size} outputs."
            )
        self._errors += int((true != predicted).sum())
        if self._confusion:
            np.add.at(self._confusion.mem, (true, predicted), 1)
        return records[..., 2].copy()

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

    target: Array

    def __init__(self, workflow: Workflow | None, *, root: bool = False, **kwargs: Any) -> None:
        super().__init__(workflow, **kwargs)
        self.root = root
        self.normalizer: Any = None
        self._units = Array()
        #: A power of two that is kept out of `_units`, so that squares neither overflow nor vanish.
        self._magnitude = 1.0
        self.demand("target")

    def initialize(self, device: Device | None = None, **kwargs: Any) -> bool | None:
        if super().initialize(device=device, **kwargs):
            return True
        if (len(self.target), self.target.size) != (len(self.output), self.output.size):
            source = self.data_links["output"].source if "output" in self.data_links else "the net"
            raise BadFormatError(
                f"{self} has targets of {self.target.shape}, but {source} gives {self.output.shape}."
            )
        _require(self, "target", self.output.size, self.output.dtype)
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
        records[:size, 0], records[:size, 1] = 0, np.einsum("ij,ij->i", errors, errors)

    def ocl_init(self) -> None:
        _build(self)
        rows, length, parts = len(self.output), self.output.sample_size, self._field_count() - 1
        self.assign_kernel("evaluate_mse").spread(rows * parts, length // parts)
        self.set_args(self.skip_args(3), rows, length, parts, self.output)
        self.set_args(self.skip_args(8), self._units or None, self.err_output, self._records_)

    def ocl_run(self) -> None:
        self.set_arg(7, self.target)
        self._chosen(None)(len(self._waiting_), *self._batch())

    def _field_count(self) -> int:
        on_gpu = getattr(self.device, "profile", None) == "gpu"
        return 1 + (min(_GPU_PARTS_OF_A_ROW, self.output.sample_size) if on_gpu else 1)

    def _tally(self, records: np.ndarray) -> np.ndarray:
        losses = records[..., 1:].sum(axis=2) * self._magnitude**2 / self.output.sample_size
        return np.sqrt(losses) if self.root else losses


def _build(evaluator: EvaluatorBase) -> None:
    dtype = evaluator.output.dtype
    evaluator.build_program({"WIDTH": evaluator.device.vector_width(dtype)}, dtype=dtype)


def _require(evaluator: EvaluatorBase, name: str, size: int, dtype: np.dtype) -> None:
    array = getattr(evaluator, name)
    if not isinstance(array, Array) or (array.size, array.dtype) != (size, dtype):
        raise BadFormatError(
            f"{name!r} of {evaluator} must be an Array of {size} {dtype} values, not {array!r}."
        )
