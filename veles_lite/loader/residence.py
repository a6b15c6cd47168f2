"""Where a data set's samples live in training: on the device, or on the host, from which they stream."""

from __future__ import annotations

import numpy as np

from veles_lite.backends import Device, OpenCLDevice
from veles_lite.loader.formats.dataset import ArraySamples, Samples, read_all
from veles_lite.loader.formats.npy import memory_budget, scratch_array
from veles_lite.loader.pipeline.operation import State
from veles_lite.memory import MAX_ELEMENTS, Array, aligned_zeros

#: The share of a device's memory that a data set may take.
_DEVICE_SHARE = 0.25
#: A larger pack streams. Kernels that read its memory map would kill the process if the file were cut short.
_MOST_COPIED_BYTES = 1 << 26


def should_stream(samples: Samples, state: State, device: Device) -> bool:
    on_cpu = isinstance(device, OpenCLDevice) and device.kind == "CPU" and device.zero_copy
    if samples.prefers_streaming and not (samples.on_disk and on_cpu):  # There, one copy saves two a step.
        return True
    size = len(samples) * state.size
    nbytes = size * state.dtype.itemsize
    if not isinstance(device, OpenCLDevice):
        return samples.on_disk or nbytes > memory_budget()
    room = _MOST_COPIED_BYTES if samples.prefers_streaming else device.memory * _DEVICE_SHARE
    return size > MAX_ELEMENTS or nbytes > min(room, device.max_allocation or room)


def gathered(samples: Samples, dtype: np.dtype, is_resident: bool, who: str) -> tuple[Samples, Array]:
    """The samples, decoded, and joined if the device is to hold them; and what it holds."""
    if not (is_resident or samples.is_encoded):
        return samples, Array()
    whole = aligned_zeros(samples.shape, dtype) if is_resident else scratch_array(samples.shape, dtype, who)
    return ArraySamples([read_all(samples, whole)]), Array(whole if is_resident else None)
