"""Runs each family of kernels on a device and on NumPy, for the report of ``veles-lite devices --check``."""

from __future__ import annotations

import platform
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyopencl as cl

from veles_lite import __version__, prng
from veles_lite.backends import Device, NumpyDevice, OpenCLDevice
from veles_lite.checkup import families
from veles_lite.error import DeviceError
from veles_lite.net import Net
from veles_lite.net.parameters import Parameters
from veles_lite.net.running import Mode, build_executable
from veles_lite.znicz.standard_workflow import StandardWorkflow

#: The largest error that counts as right, as a share of an array's largest value.
TOLERANCE = 1e-4
#: A time is the median of this many rounds, each of about this length.
_ROUNDS, _ROUND_SECONDS = 3, 0.03
_ROW = "{:<30}{:>9}{:>10}{:>9}{:>8}  {}"
#: This many lines of a failure's message are shown.
_ERROR_LINES = 12


class Measurement(NamedTuple):
    """The largest error of a family's results, and the cost of both passes if they were timed."""

    error: float
    seconds: float = 0
    flops: int = 0
    bytes_moved: int = 0

    @property
    def is_right(self) -> bool:
        return self.error <= TOLERANCE


def check(device: OpenCLDevice, show: Callable[[str], None]) -> bool:
    """Return whether all results are right. Each line is shown at once, so that a crash loses none."""
    handle = device.handle
    show(f"veles_lite {__version__}, Python {platform.python_version()}, {platform.platform()}")
    show(f"PyOpenCL {cl.VERSION_TEXT}, NumPy {np.__version__}")
    show(f"Platform: {handle.platform.name}, {handle.platform.version}")
    show(
        f"Device: {device.name} ({device.kind} {device.spec}), {handle.version}, driver "
        f"{handle.driver_version}"
    )
    show(
        f"Kernels: the {device.profile} profile, {device.cores} compute units, {device.memory / 2**30:.1f} "
        f"GiB, groups of {handle.max_work_group_size}, {'shared' if device.zero_copy else 'separate'} memory"
    )
    show("")
    show(_ROW.format("Forward and backward", "Error", "ms", "GFLOP/s", "GB/s", ""))
    wrong = [name for name, trial in _trials(device) if not _show_trial(name, trial, show)]
    show("")
    if wrong:
        show(
            f"WRONG on this device: {'; '.join(wrong)}. Do not train with it, and please report all of the "
            "above."
        )
        return False
    queued, awaited = _launch_seconds(device)
    show(f"A launch takes {queued * 1e6:.0f} microseconds, and {awaited * 1e6:.0f} with a wait for it.")
    show(f"All results agree with NumPy's, to {TOLERANCE:g} of the largest value.")
    return True


def _show_trial(name: str, trial: Callable[[], Measurement], show: Callable[[str], None]) -> bool:
    """Run `trial`, show its row, and return whether its results are right."""
    try:
        measured = trial()
    except (DeviceError, cl.Error) as error:
        show(_ROW.format(name, "", "", "", "", "FAILS"))
        for line in str(error).splitlines()[:_ERROR_LINES]:
            show(f"    {line}")
        return False
    rates = (
        f"{amount / measured.seconds / 1e9:.1f}" if amount else ""
        for amount in (measured.flops, measured.bytes_moved)
    )
    milliseconds = f"{measured.seconds * 1e3:.3f}" if measured.seconds else ""
    verdict = "" if measured.is_right else "WRONG"
    show(_ROW.format(name, f"{measured.error:.1e}", milliseconds, *rates, verdict))
    return measured.is_right


def _trials(device: OpenCLDevice) -> Iterator[tuple[str, Callable[[], Measurement]]]:
    for name, (shape, layers) in families.NETS.items():
        yield name, partial(_measure_net, device, shape, layers)
    for name, settings in families.trainings().items():
        yield name, partial(_measure_training, device, settings)


def _launch_seconds(device: OpenCLDevice) -> tuple[float, float]:
    """Return the time to launch a tiny kernel: first among many that are queued, then with a wait for it."""
    net = Net.from_layers([{"type": "activation_gelu"}], (64,))
    mode = Mode(1, training=True, backward=True, of_inputs=True)
    (unit,) = build_executable(Parameters(net, device), mode).units.values()

    def run_and_wait() -> None:
        unit.run()
        device.sync()

    run_and_wait()
    return _seconds_per_call(unit.run, device), _seconds_per_call(run_and_wait, device)


def _measure_net(device: OpenCLDevice, shape: tuple[int, ...], layers: families.Layers) -> Measurement:
    rng = np.random.default_rng(0)
    net, x = Net.from_layers(layers, {"input": shape[1:]}), rng.standard_normal(shape, np.float32)
    errors = rng.standard_normal((len(x), *net.value_of(net.outputs[0]).sample_shape), np.float32)
    results = []
    for backend_device in (NumpyDevice(), device):
        mode = Mode(len(x), training=True, backward=True, of_inputs=True)
        executable = build_executable(Parameters(net, backend_device), mode)
        gradients = {name: values.copy() for name, values in executable.gradients([x], [errors]).items()}
        results.append(gradients | {"output": np.array(executable.outputs[0])})
    assert executable.gradient_units is not None
    flops, moved = np.sum(
        [unit.work() for unit in (*executable.units.values(), *executable.gradient_units.units)], axis=0
    )

    def both_passes() -> None:
        for unit in (*executable.units.values(), *executable.backward_units):
            unit.run()

    return Measurement(
        _relative_error(*results), _seconds_per_call(both_passes, device), int(flops), int(moved)
    )


def _measure_training(device: OpenCLDevice, settings: Mapping[str, Any]) -> Measurement:
    """Compare how a short training run changes the weights on `device` and on NumPy."""

    def changes(backend_device: Device) -> dict[str, np.ndarray]:
        prng.seed(0)
        workflow = StandardWorkflow(loader_name="arrays", decision_config={"max_epochs": 3}, **settings)
        workflow.initialize(device=backend_device)
        before = {layer: np.array(layer.weights) for layer in workflow.forwards if layer.weights}
        workflow.run()
        return {layer.name: layer.weights.mem - old for layer, old in before.items()}

    return Measurement(_relative_error(changes(NumpyDevice()), changes(device)))


def _relative_error(expected: Mapping[str, np.ndarray], actual: Mapping[str, np.ndarray]) -> float:
    """Return the largest error relative to its array's largest value, or NaN if any result holds one."""
    errors = [np.abs(actual[key] - values).max() / np.abs(values).max() for key, values in expected.items()]
    return float(np.max(errors))


def _seconds_per_call(work: Callable[[], object], device: Device) -> float:
    """Return the time that one call of `work` takes."""

    def timed(repeats: int) -> float:
        started = time.perf_counter()
        for _ in range(repeats):
            work()
        device.sync()
        return (time.perf_counter() - started) / repeats

    if (once := timed(1)) > _ROUNDS * _ROUND_SECONDS:
        return once
    return statistics.median(timed(max(1, int(_ROUND_SECONDS / once))) for _ in range(_ROUNDS))
