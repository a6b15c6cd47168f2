"""Takes batches of raw samples through the preprocessing and a net. All is built and allocated beforehand."""

from __future__ import annotations

import numpy as np

from veles_lite.backends import Device, OpenCLDevice
from veles_lite.engine.lengths import Ends
from veles_lite.loader import Preprocessing, ToDevice
from veles_lite.loader.pipeline.chain import ending_in, on_device
from veles_lite.loader.pipeline.stages import DeviceStages, HostStages, plan, state_after
from veles_lite.memory import Array
from veles_lite.net.running import Executable, ForwardPass


class Intake:
    """Feeds one executable with the samples of one preprocessing.

    A short batch fills the first rows of the input. The other rows are computed too, but nobody reads them.
    """

    def __init__(self, preprocessing: Preprocessing, executable: Executable, device: Device) -> None:
        net_input = executable.inputs[0]
        state, operations = preprocessing.raw_state(len(net_input)), preprocessing.operations()
        result = state_after(operations, state)
        if result.shape != net_input.shape[1:]:
            raise ValueError(
                f"the preprocessing gives {result.shape}, and the net takes {net_input.shape[1:]}"
            )
        if passes_integers(preprocessing, net_input):
            state = state.replace(dtype=net_input.dtype)
        else:
            operations = ending_in(operations, state, net_input.dtype)
        steps = plan(on_device(operations, state, device), state)
        self._executable, self._raw_dtype = executable, state.dtype
        self._indices = np.arange(len(net_input), dtype=np.int32)
        self._device = device if isinstance(device, OpenCLDevice) else None
        #: The Array that the host writes the samples into.
        self._target = net_input
        host_steps, on_the_device, only_launches = steps, None, False
        if self._device is not None:
            upload = next(index for index, step in enumerate(steps) if isinstance(step.operation, ToDevice))
            indices = Array(self._indices.copy())
            on_the_device = DeviceStages(steps[upload + 1 :], steps[upload].result, net_input, indices)
            host_steps, self._target = steps[:upload], on_the_device.input
            only_launches = all(step.operation.repeats_its_results() for step in steps[upload:])
        self._on_the_host = HostStages(host_steps) if host_steps else None
        ends = None
        if net_input.lengths:
            ends = Ends(next(iter(executable.units.values())), net_input, net_input.lengths)

        def prepare_input() -> None:
            if on_the_device is not None:
                on_the_device(0, False)
            if ends is not None:
                ends.measure(net_input)

        self._forward = ForwardPass(prepare_input, may_replay=only_launches)

    def __call__(self, samples: np.ndarray, output: Array, results: np.ndarray) -> None:
        """Run the net on one batch of `samples`, and copy what it writes into `output` to `results`."""
        device, target, count = self._device, self._target, len(samples)
        if self._on_the_host is not None:
            own_copy = np.array(samples, self._raw_dtype, order="C")  # Operations may work in place.
            samples = self._on_the_host(own_copy, self._indices[:count])
        if device is None:
            target.map_write()
            target.mem[:count] = samples
            self._forward(self._executable)
            results[...] = output.mem[:count]
            return
        target.unmap()
        if device.works_in_place:  # For a small net, each command that is spared makes a difference.
            device.queue.finish()
            target.host[:count] = samples
            self._forward(self._executable)
            output.unmap()
            device.queue.finish()
            results[...] = output.host[:count]
            return
        import pyopencl as cl

        contiguous = np.ascontiguousarray(samples, target.dtype)
        upload = cl.enqueue_copy(device.queue, target.devmem, contiguous, is_blocking=False)
        self._forward(self._executable)
        output.unmap()
        cl.enqueue_copy(device.queue, results, output.devmem)  # This is the only wait in a batch.
        del upload  # PyOpenCL waits for an upload when its event is dropped, so that must not happen earlier.


def passes_integers(preprocessing: Preprocessing, net_input: Array) -> bool:
    """Return whether raw samples are integers that go into the net as they are.

    Sequences with lengths are not: they arrive as floats, in which NaN marks the padding.
    """
    return net_input.dtype.kind == "i" and not preprocessing.pipeline and preprocessing.reader.form is None
