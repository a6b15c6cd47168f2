"""Where a data set's samples live in training: on the device, or on the host, from which they stream."""

from __future__ import annotations

import numpy as np

from veles_lite.backends import Device, OpenCLDevice
from veles_lite.loader.formats.dataset import ArraySamples, Samples, read_all
from veles_lite.loader.formats.npy import memory_budget, scratch_array
from veles_lite.loader.pipeline.operation import State
from veles_lite.memory import MAX_ELEMENTS, Array, aligned_zeros

#: The share of a device's memory that a resident data set may take.
_DEVICE_SHARE = 0.25
#: A pack up to this size is copied to a CPU device, and a larger one is streamed. Kernels never read a pack's
#: memory map directly, since a truncated file would then kill the process.
_MOST_COPIED_BYTES = 1 << 26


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
    room = _MOST_COPIED_BYTES if samples.prefers_streaming else device.memory * _DEVICE_SHARE
    return size > MAX_ELEMENTS or nbytes > min(room, device.max_allocation or room)


def gathered(samples: Samples, dtype: np.dtype, is_resident: bool, who: str) -> tuple[Samples, Array]:
    """Decode the samples if they are encoded, and return them with the Array that the device holds.

    That Array is empty unless `is_resident`.
    """
    if not (is_resident or samples.is_encoded):
        return samples, Array()
    whole = aligned_zeros(samples.shape, dtype) if is_resident else scratch_array(samples.shape, dtype, who)
    return ArraySamples([read_all(samples, whole)]), Array(whole if is_resident else None)
