"""Joins recorded launches into one, on the PoCL that pip installs.

PoCL's threads sleep between launches, and waking them takes longer than many a kernel of a small batch. The
kernel in ``chain.cl`` calls the machine code of the recorded kernels itself, with the same work-groups.
"""

from __future__ import annotations

import ctypes
import functools
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from veles_lite.memory import Array, aligned_zeros
from veles_lite.opencl import pocl_cache, sources
from veles_lite.support.arithmetic import round_up

if TYPE_CHECKING:
    from veles_lite.backends import OpenCLDevice
    from veles_lite.kernels import Kernel

_KERNEL = "run_chain"
_MAX_ARGUMENTS = 256
#: This is the size of two cache lines, which are fetched together, and of the widest type of an argument.
_SLOT_BYTES = 128
_COUNTER_STRIDE = _SLOT_BYTES // 4


class _Call(NamedTuple):
    """A launch as the chain makes it."""

    #: The address of the machine code that runs one work-group.
    function: int
    groups: int
    #: The bytes of each argument, or None for the one in local memory.
    arguments: list[bytes | None]
    local_bytes: int
    #: What the addresses among the arguments point into.
    buffers: list[Any]


class Launch(NamedTuple):
    """A ``pyopencl.Kernel`` with all its arguments bound, and its work size."""

    handle: Any
    global_size: tuple[int, ...] | None
    local_size: tuple[int, ...] | None
    #: What the arguments point into, which has to live as long as they do.
    memory: object = None

    @classmethod
    def of(cls, kernel: Kernel) -> Launch:
        return cls(kernel.handle, kernel.global_size, kernel.local_size)


class Chainer:
    """Makes the chains of a device on which that `is_possible`. It starts to compile their kernel at once."""

    def __init__(self, device: OpenCLDevice) -> None:
        self._device, self._compiler = device, device.shared.compiler
        self._build = self._compiler.program(_source())
        self._compiler.expect_launch(self._build, _KERNEL, (1,))

    @staticmethod
    def is_possible(device: OpenCLDevice) -> bool:
        return device.works_in_place and device.profile == "cpu" and device.shared.compiler.uses_pocl_cache

    def finish_compiling(self) -> None:
        """Leave the first chain nothing to compile, if need be by launching an empty one."""
        import pyopencl as cl

        if not self._compiler.prepare_launch(self._build.result(), _KERNEL, (1,), 1):
            empty = self._chain([])
            cl.enqueue_nd_range_kernel(self._device.queue, empty.handle, empty.global_size, empty.local_size)

    def join(self, kernels: Sequence[Kernel]) -> list[Launch]:
        """Return launches that repeat the last ones of `kernels`. Only compiled kernels can be joined."""
        calls, launches = {kernel: _call_of(kernel) for kernel in kernels}, []
        for can_join, group in itertools.groupby(kernels, lambda kernel: calls[kernel] is not None):
            neighbours = list(group)
            if can_join and len(neighbours) > 1:
                launches.append(self._chain(list(filter(None, map(calls.get, neighbours)))))
            else:
                launches += map(Launch.of, neighbours)
        return launches

    def _chain(self, calls: Sequence[_Call]) -> Launch:
        import pyopencl as cl

        workers = min(self._device.cores, max((call.groups for call in calls), default=1))
        counters = aligned_zeros((len(calls) * (workers + 1) + 1, _COUNTER_STRIDE), np.int32)
        # An Array's memory outlives the launches that are still queued when it is dropped.
        arrays = [Array(table) for table in (*_tables(calls), counters)]
        for array in arrays:
            array.initialize(self._device)
        local_memory = cl.LocalMemory(max([1, *(call.local_bytes for call in calls)]))
        sched_yield = ctypes.cast(ctypes.CDLL(None).sched_yield, ctypes.c_void_p).value
        handle = cl.Kernel(self._build.result(), _KERNEL)
        others = np.int32(len(calls)), local_memory, np.uint64(sched_yield or 0)
        for index, value in enumerate([*(array.devmem for array in arrays), *others]):
            handle.set_arg(index, value)
        return Launch(handle, (workers,), (1,), (arrays, calls))


def _call_of(kernel: Kernel) -> _Call | None:
    """Return the kernel's last launch, or None if only PoCL can make it."""
    import pyopencl as cl

    # A user's kernel may call printf, which needs PoCL.
    if not kernel.program.is_built_in or kernel.local_size != (1,) or kernel.global_size is None:
        return None
    (groups,) = kernel.global_size
    arguments: list[bytes | None] = []
    local_bytes, buffers = 0, []
    for value in kernel.arguments():
        if isinstance(value, bytes):
            arguments.append(value)
        elif isinstance(value, Array) and value.root.devmem is not None:
            arguments.append(np.uint64(value.host.ctypes.data).tobytes())
            buffers.append(value.root.devmem)
        elif value is None or isinstance(value, Array):
            arguments.append(bytes(8))
        elif isinstance(value, cl.LocalMemory) and not local_bytes:
            arguments.append(None)
            local_bytes = value.size
        else:
            return None
    # Local memory that the kernel's body declares becomes further arguments, which only PoCL knows.
    query = cl.kernel_work_group_info.LOCAL_MEM_SIZE
    declares_local = kernel.handle.get_work_group_info(query, kernel.device.handle) != local_bytes
    if declares_local or groups >= pocl_cache.SMALL_GRID or len(arguments) > _MAX_ARGUMENTS:
        return None
    try:
        function = pocl_cache.group_function(pocl_cache.bitcode_file(kernel.program.handle), kernel.name)
    except OSError:  # Somebody has emptied the cache.
        return None
    return _Call(function, groups, arguments, local_bytes, buffers)


def _tables(calls: Sequence[_Call]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the tables `launches`, `offsets` and `values` of ``chain.cl``."""
    values = bytearray()

    def offset_of(value: bytes) -> int:
        offset = len(values)
        values.extend(value.ljust(round_up(len(value), _SLOT_BYTES), b"\0"))
        return offset

    launches, offsets = [], list[int]()
    for call in calls:
        context = offset_of(pocl_cache.launch_context(call.groups))
        launches.append((call.function, context, call.groups, len(offsets), len(call.arguments)))
        offsets += [-1 if value is None else offset_of(value) for value in call.arguments]
    return np.array(launches, np.uint64), np.array(offsets, np.int32), np.frombuffer(values, np.uint8)


@functools.cache
def _source() -> str:
    defines = {"sizeof_dtype": 4, "MAX_ARGUMENTS": _MAX_ARGUMENTS, "COUNTER_STRIDE": _COUNTER_STRIDE}
    prelude = sources.assemble({}, defines, np.dtype(np.float32))
    text = Path(__file__).with_name("chain.cl").read_text(encoding="utf-8")
    return f'{prelude}#line 1 "chain.cl"\n{text}'
