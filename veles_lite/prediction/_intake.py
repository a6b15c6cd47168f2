"""From raw samples to the net's input, with everything planned, built and allocated beforehand."""

from __future__ import annotations

from typing import Any

import numpy as np

from veles_lite.backends import Device, OpenCLDevice
from veles_lite.loader import Convert, Preprocessing, ToDevice
from veles_lite.loader._chain import on_device
from veles_lite.loader._stages import DeviceStages, HostStages, plan, state_after
from veles_lite.memory import Array


class Intake:
    """Fills the first rows of `target`. The rest keep earlier samples, whose results nobody reads."""

    def __init__(self, preprocessing: Preprocessing, target: Array, device: Device) -> None:
        state, operations = preprocessing._raw_state(len(target)), preprocessing._operations()
        result = state_after(operations, state)
        if result.shape != target.shape[1:]:
            raise ValueError(f"the preprocessing gives {result.shape}, and the net takes {target.shape[1:]}")
        if result.dtype != target.dtype:
            operations.append(Convert(target.dtype))
        steps = plan(on_device(operations, state, device), state)
        self.shape, self.dtype, self._target = state.shape, state.dtype, target
        self._indices = np.arange(len(target), dtype=np.int32)
        self._device: Any = device if isinstance(device, OpenCLDevice) else None
        if self._device is not None:
            import pyopencl as cl

            border = next(place for place, step in enumerate(steps) if isinstance(step.operation, ToDevice))
            indices = Array(self._indices.copy())
            self._on_device = DeviceStages(steps[border + 1 :], steps[border].result, target, indices)
            self._copy, steps = cl.enqueue_copy, steps[:border]
        self._on_host = HostStages(steps) if steps else None

    def __call__(self, samples: np.ndarray) -> Any:
        """Queue the work. Keep what this returns until the device has finished, or it waits at once."""
        if self._on_host is not None:  # Operations may work in place.
            samples = self._on_host(np.array(samples, self.dtype, order="C"), self._indices[: len(samples)])
        if self._device is None:
            self._target.map_write()
            self._target.mem[: len(samples)] = samples
            return None
        raw = self._on_device.input
        raw.unmap()
        upload = self._copy(
            self._device.queue, raw.devmem, np.ascontiguousarray(samples, raw.dtype), is_blocking=False
        )
        self._on_device(0, False)
        return upload
