"""Which part of each raw sample a chain of operations lets the net see."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from veles_lite.loader.pipeline.geometry import (
    CenterCrop,
    RandomHorizontalFlip,
    RandomTranslate,
    Resize,
    _pick,
)
from veles_lite.loader.pipeline.operation import Context
from veles_lite.loader.pipeline.stages import Step, _host_draws


def regions_seen(steps: Sequence[Step], indices: np.ndarray, epoch: int = 0) -> np.ndarray:
    """For each sample the top, left, bottom and right of the result, as shares of the raw sample.

    Left exceeds right where the sample is mirrored. Operations other than the built-in ones move nothing.
    """
    regions = np.tile([0.0, 0.0, 1.0, 1.0], (len(indices), 1))
    for step in steps:
        context = Context(_host_draws(step))
        context.indices, context.epoch = indices, epoch
        if (box := _box(step, context)) is not None:
            top, left, height, width = (np.broadcast_to(np.ravel(each), len(indices)) for each in box)
            shares = np.column_stack([top, left, top + height, left + width]) / (
                step.operation.state.shape[:2] * 2
            )
            corner = np.tile(regions[:, :2], 2)
            regions = corner + shares * (np.tile(regions[:, 2:], 2) - corner)
    return regions


def _box(step: Step, context: Context) -> tuple[np.ndarray | float, ...] | None:
    """The top, left, height and width of the step's result in the pixels of its input, if it moves any."""
    operation, size = step.operation, step.operation.state.shape[:2]
    if isinstance(operation, Resize):
        return operation._boxes(context)
    if isinstance(operation, CenterCrop):
        return operation._top, operation._left, *operation.size
    if isinstance(operation, RandomTranslate):
        draws, reach = context.draws, operation.padding
        return *(np.subtract(_pick(draws[:, axis], 2 * reach + 1), reach) for axis in (0, 1)), *size
    if isinstance(operation, RandomHorizontalFlip):
        is_mirrored = context.draws[:, 0] < np.float32(operation.flip_prob)
        return 0, np.where(is_mirrored, size[1], 0), size[0], np.where(is_mirrored, -size[1], size[1])
    return None
