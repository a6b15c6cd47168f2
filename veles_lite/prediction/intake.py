"""The hot path of prediction: it takes one batch of raw samples through the preprocessing and the net.

A raw sample is one as its format has read it, before any cropping or normalisation. Kernels and device
buffers are made beforehand, in the constructor.
"""

from __future__ import annotations

import numpy as np

from veles_lite.backends import Device, OpenCLDevice
from veles_lite.engine.lengths import PaddingOps
from veles_lite.loader import Preprocessing, ToDevice
from veles_lite.loader.pipeline.chain import on_device, with_final_type
from veles_lite.loader.pipeline.stages import DeviceStages, HostStages, plan, state_after
from veles_lite.memory import Array
from veles_lite.net.running import Executable, ForwardPass


class Intake:
    """Preprocesses raw samples and runs the net on them. `executable` is the net for one batch size.

    A short batch fills the first rows of the input. The other rows are computed too, but nobody reads them.
    """

    def __init__(self, preprocessing: Preprocessing, executable: Executable, device: Device) -> None:
        net_input = executable.inputs[0]
        # A pipeline's `State` is the shape and the dtype of a batch, not its values.
        raw_state, operations = preprocessing.raw_state(len(net_input)), preprocessing.operations()
        final_shape = state_after(operations, raw_state).shape
        if final_shape != net_input.shape[1:]:
            raise ValueError(
                f"the preprocessing gives {final_shape}, and the net takes {net_input.shape[1:]}"
            )
        if passes_integers(preprocessing, net_input):
            raw_state = raw_state.replace(dtype=net_input.dtype)
        else:
            operations = with_final_type(operations, raw_state, net_input.dtype)
        operations = on_device(operations, raw_state, device)  # This inserts the upload, a `ToDevice`.
        steps = plan(operations, raw_state)
        self._executable, self._raw_dtype = executable, raw_state.dtype
        self._indices = np.arange(len(net_input), dtype=np.int32)
        self._device = device if isinstance(device, OpenCLDevice) else None
        #: The Array that the host writes the samples into.
        self._staging = net_input
        host_steps, device_stages, is_replayable = steps, None, False
        if self._device is not None:
            # The steps before the upload run on the host, and those after it on the device.
            upload = next(index for index, step in enumerate(steps) if isinstance(step.operation, ToDevice))
            indices = Array(self._indices.copy())
            device_stages = DeviceStages(steps[upload + 1 :], steps[upload].result, net_input, indices)
            host_steps, self._staging = steps[:upload], device_stages.input
            is_replayable = all(step.operation.repeats_its_results() for step in steps[upload:])
        self._host_stages = HostStages(host_steps) if host_steps else None
        padding = None
        if net_input.lengths:  # The input is padded sequences, whose lengths are measured in each batch.
            any_unit = next(iter(executable.units.values()))  # It only builds the kernels on its device.
            padding = PaddingOps(any_unit, net_input, net_input.lengths)

        def prepare_input() -> None:
            if device_stages is not None:
                device_stages(epoch=0, training=False)
            if padding is not None:
                padding.measure_lengths(net_input)

        self._forward = ForwardPass(prepare_input, may_replay=is_replayable)

    def __call__(self, samples: np.ndarray, output: Array, results: np.ndarray) -> None:
        """Run the net on one batch of `samples`, and then copy its Array `output` to `results`."""
        device, staging, count = self._device, self._staging, len(samples)
        if self._host_stages is not None:
            own_copy = np.array(samples, self._raw_dtype, order="C")  # Operations may work in place.
            samples = self._host_stages(own_copy, self._indices[:count])
        if device is None:
            staging.map_write()
            staging.mem[:count] = samples
            self._forward(self._executable)
            results[...] = output.mem[:count]
            return
        staging.unmap()
        if device.works_in_place:
            # The device shares the host's memory. Unlike ``mem``, ``host`` reaches that memory while the
            # Array is unmapped, which is safe once the queue is empty. That saves the commands that map or
            # copy, which matters for a small net.
            device.queue.finish()
            staging.host[:count] = samples
            self._forward(self._executable)
            output.unmap()
            device.queue.finish()
            results[...] = output.host[:count]
            return
        import pyopencl as cl

        contiguous = np.ascontiguousarray(samples, staging.dtype)
        upload = cl.enqueue_copy(device.queue, staging.devmem, contiguous, is_blocking=False)
        self._forward(self._executable)
        output.unmap()
        cl.enqueue_copy(device.queue, results, output.devmem)  # This is the only wait in a batch.
        del upload  # PyOpenCL waits for an upload when its event is dropped, so that must not happen earlier.


def passes_integers(preprocessing: Preprocessing, net_input: Array) -> bool:
    """Return whether raw samples are integers that go into the net as they are.

    Sequences never are, not even tokens. They arrive as floats, in which NaN marks the padding.
    """
    return (
        net_input.dtype.kind == "i"
        and not preprocessing.pipeline
        and not preprocessing.reader.reads_sequences
    )
