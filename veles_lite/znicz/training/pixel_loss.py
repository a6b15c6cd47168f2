"""The loss of a net that gives a class for each pixel."""

from __future__ import annotations

from typing import Any

import numpy as np
from zope.interface import implementer

from veles_lite.accelerated_units import INumpyUnit, IOpenCLUnit
from veles_lite.backends import Device
from veles_lite.error import BadFormatError
from veles_lite.memory import Array, aligned_zeros
from veles_lite.support.ranges import require_number
from veles_lite.tasks.masks import UNLABELLED
from veles_lite.workflow import Workflow
from veles_lite.znicz.forward_base import store_rows
from veles_lite.znicz.training import class_weights as weighting
from veles_lite.znicz.training.losses import Evaluator
from veles_lite.znicz.training.weighing import LOSS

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
            weights := weighting.for_classes(self, setting, names, self.training_mean, True)
        )
        self.facts = [] if weights is None else [weighting.in_words(setting, names, weights)]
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
