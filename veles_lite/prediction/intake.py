"""From raw samples through the net, with everything planned, built and allocated beforehand."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from veles_lite.backends import Device, OpenCLDevice
from veles_lite.engine.lengths import Ends
from veles_lite.loader import Convert, Preprocessing, ToDevice
from veles_lite.loader.pipeline.chain import on_device
from veles_lite.loader.pipeline.stages import DeviceStages, HostStages, plan, state_after
from veles_lite.memory import Array
from veles_lite.net.lowering import Lowered
from veles_lite.opencl.replay import Replay
from veles_lite.support.origin import is_built_in


class Intake:
    """Fills the first rows of the net's input, and runs it. Nobody reads the results of the other rows."""

    def __init__(self, preprocessing: Preprocessing, net: Lowered, device: Device) -> None:
        target = net.inputs[0]
        state, operations = preprocessing.raw_state(len(target)), preprocessing.operations()
        result = state_after(operations, state)
        if result.shape != target.shape[1:]:
            raise ValueError(f"the preprocessing gives {result.shape}, and the net takes {target.shape[1:]}")
        if result.dtype != target.dtype:
            operations.append(Convert(target.dtype))
        steps = plan(on_device(operations, state, device), state)
        self.shape, self.dtype, self._target = state.shape, state.dtype, target
        self._indices = np.arange(len(target), dtype=np.int32)
        self._device: Any = device if isinstance(device, OpenCLDevice) else None
        ends = target.lengths and Ends(next(iter(net.units.values())), target, target.lengths)

        def forward() -> None:
            if ends:
                ends.measure(target)
            net.forward()

        self._compute: Callable[[], None] = forward
        if self._device is not None:
            import pyopencl as cl

            border = next(place for place, step in enumerate(steps) if isinstance(step.operation, ToDevice))
            indices = Array(self._indices.copy())
            stages = DeviceStages(steps[border + 1 :], steps[border].result, target, indices)

            def compute() -> None:
                stages(0, False)
                forward()

            is_fixed = net.only_launches and all(is_built_in(type(step.operation)) for step in steps[border:])
            self._compute = Replay(compute, self._device) if is_fixed else compute
            self._copy, self._target, steps = cl.enqueue_copy, stages.input, steps[:border]
        self._on_host = HostStages(steps) if steps else None

    def __call__(self, samples: np.ndarray, output: Array, results: np.ndarray) -> None:
        """Put into `results` what the net writes into `output`."""
        if self._on_host is not None:  # Operations may work in place.
            samples = self._on_host(np.array(samples, self.dtype, order="C"), self._indices[: len(samples)])
        device, target, count = self._device, self._target, len(samples)
        if device is None:
            target.map_write()
            target.mem[:count] = samples
            self._compute()
            results[...] = output.mem[:count]
            return
        target.unmap()
        if device.works_in_place:  # Each command spared counts for a small net.
            device.queue.finish()
            target._data()[:count] = samples
            self._compute()
            output.unmap()
            device.queue.finish()
            results[...] = output._data()[:count]
            return
        contiguous = np.ascontiguousarray(samples, target.dtype)
        upload = self._copy(device.queue, target.devmem, contiguous, is_blocking=False)
        self._compute()
        output.unmap()
        self._copy(device.queue, results, output.devmem)  # The one wait of a batch.
        del upload  # Dropped any earlier, it would wait.
