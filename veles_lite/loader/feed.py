"""Feeds, which take samples through the pipeline and write them into the minibatch's Arrays.

A data set is either resident, which means that the device holds all of it, or streamed. Streamed batches are
prefetched by background threads while the device computes.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from veles_lite.distributable import Peers
from veles_lite.loader.formats.dataset import Samples
from veles_lite.loader.pipeline.conversions import Convert, ToDevice
from veles_lite.loader.pipeline.geometry import RandomHorizontalFlip, RandomTranslate
from veles_lite.loader.pipeline.kernels import minibatch_kernel, moving_gather_kernel
from veles_lite.loader.pipeline.normalization import Normalize
from veles_lite.loader.pipeline.operation import Operation, State
from veles_lite.loader.pipeline.stages import DeviceStages, HostStages, Step, allocate, plan
from veles_lite.loader.prefetch import Ring, Slot
from veles_lite.loader.schedule import TRAIN, Position, Schedule
from veles_lite.memory import Array

#: The augmentations that the gather kernel can apply while it copies.
_MOVES = {RandomTranslate, RandomHorizontalFlip}


class Store(NamedTuple):
    """The data set that a feed reads. Its Arrays are on the device, and those that do not apply are empty."""

    samples: Samples
    schedule: Schedule
    #: All samples, or an empty Array if they are streamed.
    resident: Array
    #: The sample indices of the three sets, in the order in which the current epoch serves them.
    order: Array
    labels: Array
    targets: Array


class Minibatch(NamedTuple):
    """The Arrays that a feed writes."""

    data: Array
    indices: Array
    labels: Array
    targets: Array


class Feed:
    """Serves minibatches through one chain of operations.

    This base class runs the operations before `ToDevice` on the host, ahead of time if `threads` is not 0. A
    subclass for each back end runs the rest.
    """

    def __init__(
        self, operations: Sequence[Operation], state: State, store: Store, minibatch: Minibatch, threads: int
    ) -> None:
        steps = plan(operations, state)
        border = next(place for place, step in enumerate(steps) if isinstance(step.operation, ToDevice))
        self._store, self._minibatch = store, minibatch
        self._prepare(steps[border].result, steps[border + 1 :])
        self._ring: Any = None
        if not store.resident:
            self._ring = Ring(
                lambda: Slot(store.samples, state, steps[:border], self._host_buffer()),
                store.schedule,
                threads,
            )

    def _prepare(self, state: State, steps: list[Step]) -> None:
        """Set up the `steps` that follow `ToDevice`. `state` describes the batch that they receive."""
        raise NotImplementedError

    def _host_buffer(self) -> np.ndarray | None:
        """Return the buffer in which a prefetch slot must leave its batch, or None if any will do."""
        return None

    def stop(self) -> None:
        if self._ring is not None:
            self._ring.stop()


class NumpyFeed(Feed):
    """The feed of the NumPy back end."""

    def _prepare(self, state: State, steps: list[Step]) -> None:
        self._stages = HostStages(steps)

    def serve(self, position: Position, start: int, count: int, peers: Peers) -> None:
        """Write the minibatch at `position`, of which this process has `count` samples."""
        store, minibatch = self._store, self._minibatch
        indices = store.schedule.indices(position, peers)
        _, batch = self._ring.take(position, peers)
        for array in filter(None, minibatch):
            array.map_invalidate()
            array.mem[count:] = -1 if array is minibatch.indices or array is minibatch.labels else 0
        if count:
            minibatch.data.mem[:count] = self._stages(batch, indices, position.epoch, position.kind == TRAIN)
        minibatch.indices.mem[:count] = indices
        minibatch.labels.mem[:count] = store.labels.mem[indices] if store.labels else -1
        if store.targets:
            np.take(store.targets.mem, indices, 0, minibatch.targets.mem[:count], "clip")


class OpenCLFeed(Feed):
    """The feed of the OpenCL back end. One kernel gathers the samples, labels and targets of a minibatch."""

    def _prepare(self, state: State, steps: list[Step]) -> None:
        from veles_lite.loader.uploads import uploads_for

        store, minibatch = self._store, self._minibatch
        self._uploads: Any = None if store.resident else uploads_for(state)
        # The first steps are fused into the gather kernel: on a CPU a translation and a flip, and on any
        # device a conversion or a normalisation.
        moves: dict[type, Step] = {}
        on_cpu = state.device is not None and state.device.profile == "cpu"
        while steps and on_cpu and type(steps[0].operation) in _MOVES - set(moves):
            step = steps.pop(0)
            moves[type(step.operation)] = step
        gathered, tables = state, (None, None)
        first: Any = steps[0].operation if steps else None
        if type(first) in (Convert, Normalize):
            gathered, tables = steps.pop(0).result, first._tables()
        self._stages = DeviceStages(steps, gathered, minibatch.data, minibatch.indices)
        self._clear = None
        if steps:
            result = steps[-1].result
            self._clear = minibatch_kernel("clear_spare_rows", result, result.dtype)
        target_length = store.targets.sample_size if store.targets else 0
        if moves:
            self._gather = moving_gather_kernel(state, gathered.dtype, target_length)
        else:
            self._gather = minibatch_kernel("gather", state, gathered.dtype, target_length)
        inputs = (
            self._uploads.samples if self._uploads else store.resident,
            store.order,
            *tables,
            store.labels or None,
            store.targets or None,
        )
        outputs = (self._stages.input, minibatch.indices, minibatch.labels, minibatch.targets or None)
        fixed = [not store.resident, *inputs, *outputs]
        self._epoch_place = len(fixed) + 2 if moves else None
        if moves:
            scratch = allocate(state.replace(batch_size=2 * math.prod(self._gather.global_size or ())))
            fixed += [0, *_arguments_of(moves), scratch]
        for place, argument in enumerate(fixed, 2):
            self._gather.set_arg(place, argument)
        self._rows = state.batch_size

    def _host_buffer(self) -> np.ndarray | None:
        return self._uploads.host_buffer()

    def serve(self, position: Position, start: int, count: int, peers: Peers) -> None:
        """Write the minibatch at `position`.

        This process has `count` samples, from `start` in the store's order.
        """
        if self._epoch_place is not None:
            self._gather.set_arg(self._epoch_place, position.epoch)
        if self._uploads is None:
            self._gather(start, count)
        else:
            slot, batch = self._ring.take(position, peers)
            self._uploads.send(slot, batch, lambda samples: self._gather(start, count, True, samples))
        if self._clear is not None:
            self._stages(position.epoch, position.kind == TRAIN)
            if count < self._rows:
                self._clear(count, self._minibatch.data)


def _arguments_of(moves: dict[type, Any]) -> list[Any]:
    """Return the arguments of ``gather_moved`` for a translation, a flip or both, in the order of `moves`."""
    shift, flip = moves.get(RandomTranslate), moves.get(RandomHorizontalFlip)
    return [
        *(
            (shift.key, shift.operation.padding, shift.operation._line_of_colour())
            if shift
            else (np.uint64(0), 0, None)
        ),
        flip.key if flip else np.uint64(0),
        np.float32(flip.operation.flip_prob if flip else 0),
        next(iter(moves)) is RandomHorizontalFlip,
    ]
