"""Feeds, which take samples through the pipeline and write them into the minibatch's Arrays.

A data set is either resident, which means that the device holds all of it, or streamed. Streamed batches are
prefetched by background threads while the device computes.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from veles_lite.backends import Device, OpenCLDevice
from veles_lite.distributable import Peers
from veles_lite.loader.formats.dataset import ArraySamples, Samples, read_all
from veles_lite.loader.formats.npy import memory_budget, scratch_array
from veles_lite.loader.pipeline.conversions import Convert, ToDevice, ToIndices
from veles_lite.loader.pipeline.geometry import RandomHorizontalFlip, RandomTranslate
from veles_lite.loader.pipeline.kernels import minibatch_kernel, moving_gather_kernel
from veles_lite.loader.pipeline.normalization import Normalize
from veles_lite.loader.pipeline.operation import Operation, State
from veles_lite.loader.pipeline.stages import DeviceStages, HostStages, Step, allocate, plan
from veles_lite.loader.schedule import TRAIN, Position, Schedule
from veles_lite.memory import MAX_ELEMENTS, Array, aligned_zeros

if TYPE_CHECKING:
    import pyopencl as cl

#: The fraction of a device's memory that a resident data set may take.
_DEVICE_SHARE = 0.25
#: The gather kernels start with the arguments ``start`` and ``count``, which are given at each launch.
_LAUNCH_ARGUMENTS = 2
#: A pack up to this size is copied to a CPU device, and a larger one is streamed. Kernels never read a pack's
#: memory map directly, since a truncated file would then kill the process.
_MAX_COPIED_BYTES = 1 << 26
#: The augmentations that the gather kernel can apply while it copies.
_FUSABLE_AUGMENTATIONS = {RandomTranslate, RandomHorizontalFlip}


def should_stream(samples: Samples, state: State, device: Device) -> bool:
    """Return whether to stream the samples batch by batch, rather than keep them all on the device."""
    on_cpu = isinstance(device, OpenCLDevice) and device.kind == "CPU" and device.zero_copy
    # On a CPU device, copying a pack once saves two copies in each step.
    if samples.prefers_streaming and not (samples.on_disk and on_cpu):
        return True
    size = len(samples) * state.size
    nbytes = size * state.dtype.itemsize
    if not isinstance(device, OpenCLDevice):
        return samples.on_disk or nbytes > memory_budget()
    capacity = _MAX_COPIED_BYTES if samples.prefers_streaming else device.memory * _DEVICE_SHARE
    return size > MAX_ELEMENTS or nbytes > min(capacity, device.max_allocation or capacity)


def load_samples(samples: Samples, dtype: np.dtype, is_resident: bool, who: str) -> tuple[Samples, Array]:
    """Decode the samples if they are encoded, and return them with the Array that the device holds.

    That Array is empty unless `is_resident`.
    """
    if not (is_resident or samples.is_encoded):
        return samples, Array()
    loaded = aligned_zeros(samples.shape, dtype) if is_resident else scratch_array(samples.shape, dtype, who)
    return ArraySamples([read_all(samples, loaded)]), Array(loaded if is_resident else None)


class Slot:
    """The host buffers in which one batch is read and taken through the host's operations.

    If a `pinned` (page-locked) buffer is given, the finished batch is left in it for a fast upload.
    """

    def __init__(
        self, samples: Samples, state: State, steps: Sequence[Step], pinned: np.ndarray | None = None
    ) -> None:
        self._samples, self._stages, self._is_pinned = samples, HostStages(steps), pinned is not None
        self._result = allocate(steps[-1].result if steps else state) if pinned is None else pinned
        self._raw = allocate(state) if steps else self._result
        #: The event of the upload that reads this slot, which must finish before the slot is refilled.
        self.upload: cl.Event | None = None

    def fill(self, indices: np.ndarray, position: Position) -> np.ndarray:
        """Read these samples, apply the host's operations, and return the batch as a contiguous array."""
        if self.upload is not None:
            self.upload.wait()
            self.upload = None
        raw = self._raw[: len(indices)]
        self._samples.read(indices, raw)
        batch = self._stages(raw, indices, position.epoch, position.kind == TRAIN)
        if not batch.flags.c_contiguous or (self._is_pinned and self._raw is not self._result):
            self._result[: len(batch)] = batch
            return self._result[: len(batch)]
        return batch


class PrefetchRing:
    """A ring of slots, which returns the batch at any position and prefetches the following ones."""

    def __init__(self, make_slot: Callable[[], Slot], schedule: Schedule, threads: int) -> None:
        self._schedule, self._threads = schedule, threads
        # Each thread fills a slot. Three more slots hold a ready batch, the batch in use, and an upload.
        self._free = deque(make_slot() for _ in range(threads + 3 if threads else 1))
        #: The position, the slot and the future result of each batch that has been ordered, oldest first.
        self._prefetching: deque[tuple[Position, Slot, Future[np.ndarray]]] = deque()
        self._pool: ThreadPoolExecutor | None = None

    def take(self, position: Position, peers: Peers) -> tuple[Slot, np.ndarray]:
        """Return a slot and the batch in it. Both are valid until the next call."""
        if not self._threads:
            return self._free[0], self._free[0].fill(self._schedule.indices(position, peers), position)
        if self._prefetching:
            expected, _, _ = self._prefetching[0]
            if expected != position:  # The loader has jumped, for example because it was restored.
                self.stop()
        self._pool = self._pool or ThreadPoolExecutor(self._threads, "veles_lite.loader")
        while self._free:
            ahead = position
            if self._prefetching:
                latest, _, _ = self._prefetching[-1]
                ahead = self._schedule.next_of_kind(latest)
            slot, indices = self._free.popleft(), self._schedule.indices(ahead, peers)
            self._prefetching.append((ahead, slot, self._pool.submit(slot.fill, indices, ahead)))
        _, slot, filled = self._prefetching.popleft()
        self._free.append(slot)
        return slot, filled.result()

    def stop(self) -> None:
        """End the threads and discard the prefetched batches. The next `take` starts the threads again."""
        if self._pool is not None:
            self._pool.shutdown(cancel_futures=True)
            self._pool = None
        self._free.extend(slot for _, slot, _ in self._prefetching)
        self._prefetching.clear()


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
        upload_index = next(index for index, step in enumerate(steps) if isinstance(step.operation, ToDevice))
        self._store, self._minibatch, self._is_streamed = store, minibatch, not store.resident
        self._prepare(steps[upload_index].result, steps[upload_index + 1 :])
        if self._is_streamed:
            self._ring = PrefetchRing(
                lambda: Slot(store.samples, state, steps[:upload_index], self._host_buffer()),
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
        if self._is_streamed:
            self._ring.stop()


class NumpyFeed(Feed):
    """The feed of the NumPy back end."""

    def _prepare(self, state: State, steps: list[Step]) -> None:
        self._stages = HostStages(steps)

    def serve(self, position: Position, start: int, count: int, peers: Peers) -> None:
        """Write the minibatch at `position`, of which this process has `count` samples.

        Only `OpenCLFeed` uses `start`.
        """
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
        self._uploads = None if store.resident else uploads_for(state)
        # The first steps are fused into the gather kernel: on a CPU a translation and a flip, and on any
        # device a conversion or a normalisation.
        augmentations: dict[type, Step] = {}
        on_cpu = state.device is not None and state.device.profile == "cpu"
        while steps and on_cpu and type(steps[0].operation) in _FUSABLE_AUGMENTATIONS - set(augmentations):
            step = steps.pop(0)
            augmentations[type(step.operation)] = step
        gathered, mean, scale = state, None, None
        first: Any = steps[0].operation if steps else None
        if type(first) in (Convert, Normalize, ToIndices):
            gathered = steps.pop(0).result
            mean, scale = first.kernel_tables()
        self._stages = DeviceStages(steps, gathered, minibatch.data, minibatch.indices)
        self._clear = None
        if steps:  # These steps also write the unused rows of a short minibatch, which must end up as zeros.
            result = steps[-1].result
            self._clear = minibatch_kernel("clear_spare_rows", result, result.dtype)
        target_length = store.targets.sample_size if store.targets else 0
        if augmentations:
            self._gather = moving_gather_kernel(state, gathered.dtype, target_length)
        else:
            self._gather = minibatch_kernel("gather", state, gathered.dtype, target_length)
        inputs = (
            self._uploads.samples if self._uploads else store.resident,
            store.order,
            mean,
            scale,
            store.labels or None,
            store.targets or None,
        )
        outputs = (self._stages.input, minibatch.indices, minibatch.labels, minibatch.targets or None)
        fixed = [self._is_streamed, *inputs, *outputs]
        self._epoch_argument = None
        if augmentations:
            self._epoch_argument = _LAUNCH_ARGUMENTS + len(fixed)
            # Each work-item needs space for one shifted and one flipped image.
            scratch = allocate(state.replace(batch_size=2 * math.prod(self._gather.global_size or ())))
            epoch = 0  # `serve` sets the real one.
            fixed += [epoch, *_augmentation_arguments(augmentations), scratch]
        for index, argument in enumerate(fixed, _LAUNCH_ARGUMENTS):
            self._gather.set_arg(index, argument)
        self._rows = state.batch_size

    def _host_buffer(self) -> np.ndarray | None:
        return None if self._uploads is None else self._uploads.host_buffer()

    def serve(self, position: Position, start: int, count: int, peers: Peers) -> None:
        """Write the minibatch at `position`.

        This process has `count` samples, from `start` in the store's order.
        """
        if self._epoch_argument is not None:
            self._gather.set_arg(self._epoch_argument, position.epoch)
        if self._uploads is None:
            self._gather(start, count)
        else:
            slot, batch = self._ring.take(position, peers)
            # The upload decides which buffer holds the batch, so the arguments up to that one are given anew.
            # The True is the kernel's flag for a streamed batch.
            self._uploads.send(slot, batch, lambda samples: self._gather(start, count, True, samples))
        if self._clear is not None:
            self._stages(position.epoch, position.kind == TRAIN)
            if count < self._rows:
                self._clear(count, self._minibatch.data)


def feed_class(device: Device) -> type[NumpyFeed | OpenCLFeed]:
    """Return the kind of feed that serves minibatches on `device`."""
    return OpenCLFeed if isinstance(device, OpenCLDevice) else NumpyFeed


def _augmentation_arguments(augmentations: dict[type, Any]) -> list[Any]:
    """Return the arguments of the kernel ``gather_moved`` for a translation, a flip or both.

    The arguments of an absent augmentation are zeros, with which it changes nothing.
    """
    shift, flip = augmentations.get(RandomTranslate), augmentations.get(RandomHorizontalFlip)
    shift_arguments, flip_arguments = [np.uint64(0), 0, None], [np.uint64(0), np.float32(0)]
    if shift:
        shift_arguments = [shift.key, shift.operation.padding, shift.operation.line_of_colour()]
    if flip:
        flip_arguments = [flip.key, np.float32(flip.operation.flip_prob)]
    flips_first = next(iter(augmentations)) is RandomHorizontalFlip
    return [*shift_arguments, *flip_arguments, flips_first]
