"""Runs one family on a device and on NumPy."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from veles_lite import prng
from veles_lite.backends import Device, NumpyDevice, OpenCLDevice
from veles_lite.checkup import families
from veles_lite.net import Net
from veles_lite.net.parameters import Parameters
from veles_lite.net.running import Mode, build_executable
from veles_lite.znicz.standard_workflow import StandardWorkflow

#: As a share of an array's largest value.
TOLERANCE = 1e-4
_ROUNDS, _ROUND_SECONDS = 3, 0.03


class Finding(NamedTuple):
    """The largest error of all results. The rest is for one forward and backward pass, if that was timed."""

    error: float
    seconds: float = 0
    flops: int = 0
    bytes_moved: int = 0

    @property
    def is_right(self) -> bool:
        return self.error <= TOLERANCE


def trials(device: OpenCLDevice) -> Iterator[tuple[str, Callable[[], Finding]]]:
    for name, (shape, layers) in families.NETS.items():
        yield name, partial(_try_net, device, shape, layers)
    for name, settings in families.trainings().items():
        yield name, partial(_try_training, device, settings)


def launch_seconds(device: OpenCLDevice) -> tuple[float, float]:
    """What a kernel with next to no work takes among many, and with a wait for it."""
    net = Net.from_layers([{"type": "activation_gelu"}], (64,))
    mode = Mode(1, training=True, backward=True, of_inputs=True)
    (unit,) = build_executable(Parameters(net, device), mode).units.values()

    def run_and_wait() -> None:
        unit.run()
        device.sync()

    run_and_wait()
    return _seconds(unit.run, device), _seconds(run_and_wait, device)


def _try_net(device: OpenCLDevice, shape: tuple[int, ...], layers: families.Layers) -> Finding:
    rng = np.random.default_rng(0)
    net, x = Net.from_layers(layers, {"input": shape[1:]}), rng.standard_normal(shape, np.float32)
    errors = rng.standard_normal((len(x), *net.value_of(net.outputs[0]).sample_shape), np.float32)
    results = []
    for each in (NumpyDevice(), device):
        mode = Mode(len(x), training=True, backward=True, of_inputs=True)
        executable = build_executable(Parameters(net, each), mode)
        gradients = {name: values.copy() for name, values in executable.gradients([x], [errors]).items()}
        results.append(gradients | {"output": np.array(executable.outputs[0])})
    assert executable.gradient_units is not None
    flops, moved = np.sum(
        [unit.work() for unit in (*executable.units.values(), *executable.gradient_units.units)], axis=0
    )

    def both_passes() -> None:
        for unit in (*executable.units.values(), *executable.backward_units):
            unit.run()

    return Finding(_error(*results), _seconds(both_passes, device), int(flops), int(moved))


def _try_training(device: OpenCLDevice, settings: Mapping[str, Any]) -> Finding:
    def changes(each: Device) -> dict[str, np.ndarray]:
        prng.seed(0)
        workflow = StandardWorkflow(loader_name="arrays", decision_config={"max_epochs": 3}, **settings)
        workflow.initialize(device=each)
        before = {layer: np.array(layer.weights) for layer in workflow.forwards if layer.weights}
        workflow.run()
        return {layer.name: layer.weights.mem - old for layer, old in before.items()}

    return Finding(_error(changes(NumpyDevice()), changes(device)))


def _error(expected: Mapping[str, np.ndarray], found: Mapping[str, np.ndarray]) -> float:
    """NaN, if any result holds one."""
    return float(
        np.max([np.abs(found[key] - values).max() / np.abs(values).max() for key, values in expected.items()])
    )


def _seconds(work: Callable[[], object], device: Device) -> float:
    def timed(repeats: int) -> float:
        started = time.perf_counter()
        for _ in range(repeats):
            work()
        device.sync()
        return (time.perf_counter() - started) / repeats

    if (once := timed(1)) > _ROUNDS * _ROUND_SECONDS:
        return once
    return statistics.median(timed(max(1, int(_ROUND_SECONDS / once))) for _ in range(_ROUNDS))
