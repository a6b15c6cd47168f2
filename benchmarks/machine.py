"""What the device can do at best, to put the other figures in proportion."""

from typing import Any, NamedTuple

import numpy as np
from zope.interface import implementer

from benchmarks.timing import Work, time_rounds
from veles_lite.accelerated_units import AcceleratedUnit, IOpenCLUnit
from veles_lite.backends import Device, OpenCLDevice
from veles_lite.memory import Array

_CHAINS, _STEPS = 12, 20000
_COPIED_VALUES = 1 << 21


class Peak(NamedTuple):
    flops_per_second: float
    bytes_per_second: float


@implementer(IOpenCLUnit)
class _Probe(AcceleratedUnit):
    steps = _STEPS

    def ocl_init(self) -> None:
        device, width = self.device, self.device.vector_width(np.float32)
        is_cpu = device.profile == "cpu"
        defines = {"WIDTH": width, "CHAINS": _CHAINS, "USE_AVX512": is_cpu and device.has_avx512}
        self.build_program(defines, dtype=np.float32, sources=["machine"])
        items = device.cores * (8 if is_cpu else 2048)
        self.flops = 2 * items * width * _CHAINS * _STEPS
        self._multiply_ = self.get_kernel("multiply_add")
        self._multiply_.over([items], [1 if is_cpu else min(256, self._multiply_.max_group_size)])
        self._values = Array(np.zeros(items * width, np.float32))

    def ocl_run(self) -> None:
        self._multiply_(self._values, self.steps)

    def copier(self, count: int) -> Any:
        width = self.device.vector_width(np.float32)
        self.build_program({"WIDTH": width, "CHAINS": _CHAINS}, dtype=np.float32, sources=["machine"])
        kernel = self.get_kernel("copy").spread(count // width, width)
        source, target = (Array(np.ones(count, np.float32)) for _ in range(2))
        return lambda: kernel(source, target, count)


def probe(device: Device) -> _Probe:
    unit = _Probe(None)
    unit.initialize(device=device)
    return unit


def multiplying(device: Device, flops: float) -> Work:
    """Return work that does the given number of operations at the device's peak rate."""
    unit = probe(device)
    unit.steps = round(_STEPS * flops / unit.flops)
    return Work(unit.run, device.sync)


def copying(device: Device, bytes_moved: float) -> Work:
    """Return a plain copy that reads and writes `bytes_moved` in all, and so uses the caches alike."""
    return Work(probe(device).copier(int(bytes_moved) // 8), device.sync)


def measure(device: OpenCLDevice) -> Peak:
    """Return the best rates of multiply-adds in registers, and of copying 8 MB (256 MB on a GPU)."""
    unit = probe(device)
    count = _COPIED_VALUES * (1 if device.kind == "CPU" else 32)
    works = {"flops": Work(unit.run, device.sync), "copy": Work(unit.copier(count), device.sync)}
    times = time_rounds(works, rounds=12, round_seconds=0.05)
    return Peak(unit.flops / min(times["flops"]), 8 * count / min(times["copy"]))
