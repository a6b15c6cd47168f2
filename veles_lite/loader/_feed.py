"""Carries samples through one chain of operations into the minibatch's Arrays."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from veles_lite.distributable import Peers
from veles_lite.loader._conversions import Convert, ToDevice
from veles_lite.loader._kernels import minibatch_kernel
from veles_lite.loader._operation import Operation, State
from veles_lite.loader._prefetch import Ring, Slot
from veles_lite.loader._schedule import TRAIN, Position, Schedule
from veles_lite.loader._sources.dataset import Samples
from veles_lite.loader._stages import DeviceStages, HostStages, Step, allocate, plan
from veles_lite.memory import Array


class Store(NamedTuple):
    """A data set as the feeds see it. The Arrays are on the device, and empty where there is nothing."""

    samples: Samples
    schedule: Schedule
    #: All samples, unless they are streamed.
    resident: Array
    #: The indices of all classes, in the order in which the current epoch serves them.
    order: Array
    labels: Array
    targets: Array


class Minibatch(NamedTuple):
    data: Array
    indices: Array
    labels: Array
    targets: Array


class Feed:
    """The host's half of a chain: the operations before `ToDevice`, ahead of time if there are threads."""

    def __init__(
        self, operations: Sequence[Operation], state: State, store: Store, minibatch: Minibatch, threads: int
    ) -> None:
        steps = plan(operations, state)
        border = next(place for place, step in enumerate(steps) if isinstance(step.operation, ToDevice))
        self._store, self._minibatch = store, minibatch
        self._ring: Any = None
        if not store.resident:
            self._ring = Ring(lambda: Slot(store.samples, state, steps[:border]), store.schedule, threads)
        self._prepare(steps[border].result, steps[border + 1 :])

    def _prepare(self, state: State, steps: list[Step]) -> None:
        raise NotImplementedError

    def stop(self) -> None:
        if self._ring is not None:
            self._ring.stop()


class NumpyFeed(Feed):
    def _prepare(self, state: State, steps: list[Step]) -> None:
        self._stages = HostStages(steps)

    def serve(self, position: Position, start: int, count: int, peers: Peers) -> None:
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
    def _prepare(self, state: State, steps: list[Step]) -> None:
        import pyopencl as cl

        store, minibatch = self._store, self._minibatch
        self._copy, self._device = cl.enqueue_copy, state.device
        self._samples = store.resident or allocate(state)
        gathered, tables = state, (None, None)
        if steps and isinstance(first := steps[0].operation, Convert):  # The gather does it in passing.
            gathered, tables = steps.pop(0).result, first._tables()
        self._stages = DeviceStages(steps, gathered, minibatch.data, minibatch.indices)
        self._clear = None
        if steps:
            result = steps[-1].result
            self._clear = minibatch_kernel("clear_spare_rows", result, result.dtype)
        self._gather = minibatch_kernel(
            "gather", state, gathered.dtype, store.targets.sample_size if store.targets else 0
        )
        inputs = (self._samples, store.order, *tables, store.labels or None, store.targets or None)
        outputs = (self._stages.input, minibatch.indices, minibatch.labels, minibatch.targets or None)
        for place, argument in enumerate((self._ring is not None, *inputs, *outputs), 2):
            self._gather.set_arg(place, argument)
        self._rows = state.batch_size

    def serve(self, position: Position, start: int, count: int, peers: Peers) -> None:
        """`start` is the place of this process's first sample in the store's `order`."""
        if self._ring is not None:
            slot, batch = self._ring.take(position, peers)
            if count:
                queue = self._device.queue  # type: ignore[union-attr]
                slot.upload = self._copy(queue, self._samples.devmem, batch, is_blocking=False)
        self._gather(start, count)
        if self._clear is not None:
            self._stages(position.epoch, position.kind == TRAIN)
            if count < self._rows:
                self._clear(count, self._minibatch.data)
