"""Holds the numeric targets of a `FullBatchLoader`, and keeps them aligned with augmented samples.

If an image is flipped, shifted or cropped, then a target such as its mask or a point in it must follow.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from veles_lite.accelerated_units import default_dtype
from veles_lite.backends import Device, OpenCLDevice
from veles_lite.error import ConfigError, LoaderError
from veles_lite.loader.feed import Store
from veles_lite.loader.formats.dataset import ArraySamples, refuse_non_finite
from veles_lite.loader.pipeline.chain import for_evaluation, on_device
from veles_lite.loader.pipeline.conversions import Convert, ToDevice, View
from veles_lite.loader.pipeline.geometry import (
    CenterCrop,
    RandomHorizontalFlip,
    RandomResizedCrop,
    RandomTranslate,
    Resize,
)
from veles_lite.loader.pipeline.normalization import Normalize
from veles_lite.loader.pipeline.operation import Code, Context, Operation, State
from veles_lite.loader.pipeline.stages import HostStages, plan, regions_seen, state_after
from veles_lite.memory import Array
from veles_lite.tasks import Given, Task
from veles_lite.tasks.masks import UNLABELLED

#: The operations that change where things are in an image.
_GEOMETRIC = (CenterCrop, RandomHorizontalFlip, RandomResizedCrop, RandomTranslate)


class Targets:
    """The numeric targets of all samples.

    The constructor gets the pipeline and the raw `State` of the samples. The attributes `operations` and
    `state` are those of the targets. Their pipeline keeps them aligned with the samples, and is empty for
    plain numbers.
    """

    #: The fact that a run prints if `operations` is not empty.
    AUGMENTATION_FACT = "The targets are images, and move with their images."

    def __init__(self, values: np.ndarray, operations: Sequence[Operation], state: State) -> None:
        self._values = values
        self.state = state.replace(shape=values.shape[1:], dtype=self._storage_dtype(state))
        self.operations = self._choose_operations(operations, state)
        self.shape = state_after(self.operations, self.state).shape

    def chunks(self, indices: np.ndarray) -> Iterator[np.ndarray]:
        """Yield the targets of these samples as validation would see them, before normalisation."""
        if not self.operations:
            yield self._values[indices]
            return
        stages = HostStages(plan(for_evaluation(self.operations), self.state))
        for start in range(0, len(indices), self.state.batch_size):
            chunk = indices[start : start + self.state.batch_size]
            yield stages(self._values[chunk].astype(self.state.dtype), chunk)

    def mean(self, indices: np.ndarray) -> np.ndarray:
        """Return the mean target of these samples, before normalisation."""
        return np.sum([chunk.sum(0, np.float64) for chunk in self.chunks(indices)], axis=0) / len(indices)

    def normalized(self, normalizer: Normalize | None) -> np.ndarray:
        """Return all targets in the type in which they are stored, scaled by `normalizer` if it is given."""
        return (normalizer.normalize(self._values) if normalizer else self._values).astype(self.state.dtype)

    def feed_inputs(
        self, normalizer: Normalize | None, store: Store, device: Device
    ) -> tuple[list[Operation], Store]:
        """Return the operations and the store for a feed that serves the targets as if they were samples."""
        chain = on_device([*self.operations, *filter(None, [normalizer])], self.state, device)
        is_resident = isinstance(device, OpenCLDevice) and isinstance(chain[0], ToDevice)
        resident = Array(self.normalized(None) if is_resident else None)
        return chain, store._replace(samples=ArraySamples([self._values]), resident=resident)

    def _storage_dtype(self, state: State) -> np.dtype:
        return state.precision

    def _choose_operations(self, operations: Sequence[Operation], state: State) -> list[Operation]:
        return _aligning_operations(operations, state, self.state.shape)


class MaskTargets(Targets):
    """Targets with a class number for each pixel.

    They are stored as bytes, and resized by nearest neighbour.
    """

    def mean(self, indices: np.ndarray) -> np.ndarray:
        """Return each class's share of the labelled pixels."""
        counts = np.sum([np.bincount(self._values[n].ravel(), minlength=UNLABELLED + 1) for n in indices], 0)
        return counts[:UNLABELLED] / max(counts[:UNLABELLED].sum(), 1)

    def _storage_dtype(self, state: State) -> np.dtype:
        return np.dtype(np.uint8)

    def _choose_operations(self, operations: Sequence[Operation], state: State) -> list[Operation]:
        aligning = list(
            map(copy.copy, _aligning_operations(operations, state, self.state.shape, follows_resizing=True))
        )
        for operation in aligning:
            if isinstance(operation, RandomTranslate):
                operation.fill = UNLABELLED
            elif isinstance(operation, Resize):
                operation.takes_nearest = True
        return [*aligning, Convert(state.precision)]


class CoordinateTargets(Targets):
    """Targets such as points or boxes, which `Task.moved` transforms to follow the augmentation."""

    AUGMENTATION_FACT = "The targets move with their images."

    def __init__(
        self, task: type[Task], values: np.ndarray, operations: Sequence[Operation], state: State
    ) -> None:
        self._task = task
        super().__init__(values, operations, state)

    def _choose_operations(self, operations: Sequence[Operation], state: State) -> list[Operation]:
        is_moved = any(isinstance(operation, _GEOMETRIC) for operation in operations)
        return [_MoveCoordinates(self._task, operations, state)] if is_moved else []


class _MoveCoordinates(Operation):
    """An operation on targets. It works out how `operations` moved each sample, and calls `Task.moved`."""

    MAPPING = "_following"

    def __init__(self, task: type[Task], operations: Sequence[Operation], sample_state: State) -> None:
        self._task, self._operations, self.sample_state = task, list(operations), sample_state

    def generate_code(self) -> Code:
        in_training = plan(self._operations, self.sample_state)
        in_evaluation = plan(for_evaluation(self._operations), self.sample_state)

        def follow(batch: np.ndarray, destination: np.ndarray, context: Context) -> np.ndarray:
            regions = regions_seen(
                in_training if context.training else in_evaluation, context.indices, context.epoch
            )
            destination[...] = self._task.moved(batch.copy(), regions)
            return destination

        return follow


def make_targets(
    task: type[Task], values: np.ndarray, operations: Sequence[Operation], state: State
) -> Targets:
    """Wrap `values` in the kind of `Targets` that `task` needs."""
    if task.overrides_moved():  # The task knows how its targets follow a crop, a shift or a flip.
        return CoordinateTargets(task, values, operations, state)
    return (MaskTargets if task.PER_PIXEL else Targets)(values, operations, state)


def checked_targets(task: type[Task], given: Given) -> tuple[np.ndarray, list[Any]]:
    """Have `task` encode the targets, check the result, and return it with the class names."""
    encoded, names = task.encode(given)
    values = np.asarray(encoded)
    if values.ndim < 2 or len(values) != len(given.values) or values.dtype.kind not in "buif":
        raise ConfigError(
            f"encode of {task.__name__} has to give a row of numbers for each of {len(given.values):,} "
            f"samples, and gives {values.dtype} of the shape {values.shape}."
        )
    refuse_non_finite(ArraySamples([values]), default_dtype(), f"The targets of {given.who}")
    return values, names


def checked_weights(given: ArrayLike, count: int, who: str, name_of: Callable[[int], str]) -> np.ndarray:
    """Return the sample weights, checked and scaled so that the largest is 1."""
    weights = np.asarray(given, float)
    if weights.shape != (count,):
        raise LoaderError(f"{who} has weights of the shape {weights.shape} for {count:,} samples.")
    if (wrong := ~((weights >= 0) & (weights < np.inf))).any():
        index = int(wrong.argmax())
        raise LoaderError(
            f"The weight of {name_of(index)} is {weights[index]:g}, but must be finite and at least 0."
        )
    if not weights.any():
        raise LoaderError(f"All weights of {who} are zero.")
    return weights / weights.max()  # Only ratios matter, and this cannot overflow.


def _aligning_operations(
    operations: Sequence[Operation], state: State, shape: tuple[int, ...], follows_resizing: bool = False
) -> list[Operation]:
    """Return the operations that keep targets of `shape` aligned with images that go through `operations`.

    Random draws depend only on the operation's type and the sample, so an operation moves both in the same
    way. The result is empty if the targets are not images. With `follows_resizing`, targets of the images'
    size are always resized with them, as masks must be.
    """
    steps = [step for step in plan(operations, state) if isinstance(step.operation, (*_GEOMETRIC, Resize))]
    sizes = [state.shape[:2], *(step.result.shape[:2] for step in steps)]
    if (
        len(shape) not in (2, 3)
        or not steps
        or not any(_are_in_proportion(shape[:2], size) for size in sizes)
    ):
        return []
    aligning: list[Operation] = []
    size = shape[:2]  # This is the size of the targets after the operations chosen so far.
    for index, step in enumerate(steps):
        operation, result = step.operation, step.result.shape[:2]
        is_aligned = size == operation.state.shape[:2]
        if not isinstance(operation, _GEOMETRIC):
            # This is a resize. The targets need it if a later shift or crop is measured in pixels.
            later = (each.operation for each in steps[index:] if isinstance(each.operation, _GEOMETRIC))
            counts_in_pixels = not all(isinstance(each, RandomHorizontalFlip) for each in later)
            is_needed = is_aligned and (follows_resizing or counts_in_pixels)
        elif is_aligned or isinstance(operation, RandomHorizontalFlip):
            is_needed = True
        elif isinstance(operation, CenterCrop) and _are_in_proportion(size, result):
            is_needed = False  # The targets already match the cropped images.
        else:
            raise ConfigError(
                f"{operation} would move images of {operation.state.shape[:2]} away "
                f"from their targets of {size}. "
                "Give both one size, or leave the operation out."
            )
        if is_needed:
            if type(operation) is RandomTranslate:  # The images' fill colour means nothing for targets.
                operation = RandomTranslate(operation.padding)
            aligning.append(operation)
            size = result if is_aligned else size
    if aligning and len(shape) == 2:  # The operations need a channel axis.
        return [View(shape=(*shape, 1)), *aligning, View(shape=size)]
    return aligning


def _are_in_proportion(one: tuple[int, ...], other: tuple[int, ...]) -> bool:
    """Return whether two sizes are equal, or one is a multiple of the other.

    With a side of 4 or less, the targets are more likely a list of points than a small image.
    """
    if one == other:
        return True
    small, large = sorted((one, other))
    if min(small) <= 4:
        return False
    has_same_proportions = large[0] * small[1] == large[1] * small[0]
    return has_same_proportions and large[0] % small[0] == 0
