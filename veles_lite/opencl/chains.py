"""Joins launches that follow each other into one, on the PoCL that pip installs.

PoCL's threads sleep between launches, and waking them takes longer than many a kernel. The kernel in
``chain.cl`` calls the machine code of other kernels itself, from a `Record` of each launch. While a chain is
the last command in its queue and has not ended, the host adds further records to it. So launches run in the
same order, and no later, than if each were queued.
"""

from __future__ import annotations

import ctypes
import functools
import os
import struct
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from veles_lite.memory import Array, aligned_bytes
from veles_lite.opencl import pocl_cache, sources
from veles_lite.support.arithmetic import round_up

if TYPE_CHECKING:
    from veles_lite.backends import OpenCLDevice
    from veles_lite.kernels import Kernel
    from veles_lite.opencl.compiling import Compiler

_KERNEL = "run_chain"
_MAX_ARGUMENTS = 256
_LINE_BYTES, _HALF_BLOCK_BYTES = 64, 1 << 18
#: The struct ``Launch`` of ``chain.cl``.
_LAUNCH = struct.Struct("6iQ")
#: Python has no atomic operation, so a gate is a spin lock of glibc, which has these values on x86-64.
_OPEN, _TAKEN = 1, 0
_GATE = struct.Struct("i")


class Record:
    """A launch in the form that ``chain.cl`` reads. An argument is bytes, or None for local memory."""

    def __init__(self, function: int, groups: int, arguments: Sequence[bytes | None], workers: int) -> None:
        #: The buffers that the arguments point into. They must live as long as the record may be queued.
        self.buffers: list[Any] = []
        self.data = bytearray(_LAUNCH.size + 4 * len(arguments))
        self._offsets = [-1 if value is None else self._append(value) for value in arguments]
        self._sizes = [len(value or b"") for value in arguments]
        context = self._append(pocl_cache.launch_context(groups))
        counters = self._append(bytes((workers + 1) * _LINE_BYTES))
        header = _TAKEN, len(self.data), groups, len(arguments), counters, context, function
        _LAUNCH.pack_into(self.data, 0, *header)
        struct.pack_into(f"{len(arguments)}i", self.data, _LAUNCH.size, *self._offsets)

    def change(self, index: int, value: Any) -> bool:
        """Change an argument that is passed by value. Return False if the record has to be made anew."""
        if type(value) is not bytes or len(value) != self._sizes[index]:
            return False
        self.data[self._offsets[index] : self._offsets[index] + len(value)] = value
        return True

    def _append(self, value: bytes) -> int:
        """Add `value`, aligned as a vector of its size would be, and return its offset."""
        offset = round_up(len(self.data), min(_LINE_BYTES, 1 << (len(value) - 1).bit_length()))
        self.data += bytes(offset - len(self.data)) + value
        return offset


def record_of(kernel: Kernel) -> Record | None:
    """Return the kernel's next launch, or None if only PoCL can make it.

    Raise `OSError` if PoCL has yet to compile the kernel.
    """
    import pyopencl as cl

    # A user's kernel may call printf, which needs PoCL.
    if not kernel.program.is_built_in or kernel.local_size != (1,) or len(kernel.global_size or ()) != 1:
        return None
    (groups,) = kernel.global_size or ()
    arguments: list[bytes | None] = []
    local_bytes, buffers = 0, []
    for value in kernel.arguments():
        if isinstance(value, bytes):
            arguments.append(value)
        elif isinstance(value, Array) and value.root.devmem is not None:
            arguments.append(struct.pack("P", value.root.host.ctypes.data + value.offset * value.itemsize))
            buffers.append(value.root.devmem)
        elif value is None or isinstance(value, Array):
            arguments.append(struct.pack("P", 0))
        elif isinstance(value, cl.LocalMemory) and not local_bytes:
            arguments.append(None)
            local_bytes = value.size
        else:
            return None
    # Local memory that the kernel's body declares becomes further arguments, which only PoCL knows.
    query, device = cl.kernel_work_group_info.LOCAL_MEM_SIZE, kernel.device
    if kernel.handle.get_work_group_info(query, device.handle) != local_bytes:
        return None
    if not 0 < groups < pocl_cache.SMALL_GRID or len(arguments) > _MAX_ARGUMENTS:
        return None
    function = pocl_cache.group_function(pocl_cache.bitcode_file(kernel.program.handle), kernel.name)
    record = Record(function, groups, arguments, device.handle.max_compute_units)
    record.buffers = buffers
    return record


class Chain:
    """Queues the records of one stream. The stream is passed to each call, which avoids a reference cycle."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._handle: Any = None
        #: The memory for records, its address and its ``pyopencl.Buffer``. Its two halves take turns.
        self._block, self._address, self._buffer = memoryview(b""), 0, None
        #: Where the next record goes, and where the half that is being filled ends.
        self._end = self._limit = 0
        #: An event after which the other half is free.
        self._other_half_event: Any = None
        #: The event of the launch that ends with the last record.
        self._event: Any = None

    def prepare(self, device: OpenCLDevice) -> None:
        """Have the chain's own kernel compiled, so that a later launch does not wait for that."""
        if self._handle is not None:
            return
        import pyopencl as cl

        queue, compiler, libc = device.queue, device.shared.compiler, ctypes.PyDLL(None)
        program = start_build(compiler).result()
        is_compiled = compiler.prepare_launch(program, _KERNEL, (1,), 1)
        with self._lock:
            if self._handle is not None:
                return
            handle = cl.Kernel(program, _KERNEL)
            handle.set_arg(2, cl.LocalMemory(device.local_memory))
            for index, function in enumerate((libc.sched_yield, libc.usleep), 3):
                handle.set_arg(index, struct.pack("P", ctypes.cast(function, ctypes.c_void_p).value))
            self._take_gate = libc.pthread_spin_trylock
            self._take_gate.argtypes = [ctypes.c_void_p]
            self._last_event = pocl_cache.last_event_of(queue)
            self._enqueue, self._workers = cl.enqueue_nd_range_kernel, (device.handle.max_compute_units,)
            self._set_value = getattr(handle, "_set_arg_buf", handle.set_arg)
            self._handle = handle
        if not is_compiled:
            self.add(device, Record(0, 0, [], *self._workers).data)

    def record_for(self, kernel: Kernel) -> Record | None:
        """Return the record of a kernel that has been launched before, or None if PoCL should launch it.

        On an idle queue a launch may well stay alone, and PoCL's own way is then the quicker one.
        """
        return kernel.record() if self._handle is not None and self._last_event.value else None

    def add(self, device: OpenCLDevice, records: bytes | bytearray) -> Any:
        """Queue the `data` of one or more records, and return an event that ends no earlier than they do."""
        queue = device.queue
        with self._lock:
            # If Ctrl-C interrupts this, the next call starts a new chain.
            event, self._event = self._event, None
            if self._end + len(records) + _GATE.size > self._limit:
                event = None
                self._change_halves(device, len(records) + _GATE.size)
            start = self._end
            end = self._end = start + len(records)
            self._block[start + _GATE.size : end] = memoryview(records)[_GATE.size :]
            _GATE.pack_into(self._block, end, _OPEN)
            is_last = event is not None and self._last_event.value == event.int_ptr
            if not is_last or self._take_gate(self._address + start) != 0:
                self._set_value(1, _GATE.pack(start))
                event = self._enqueue(queue, self._handle, self._workers, (1,))
            self._event = event
        return event

    def _change_halves(self, device: OpenCLDevice, least_bytes: int) -> None:
        """Go on in the other half of the block, or in a new block if that is too small."""
        import pyopencl as cl

        half = len(self._block) // 2
        if least_bytes > half:
            self._renew_block(device, max(_HALF_BLOCK_BYTES, round_up(least_bytes, _LINE_BYTES)))
            return
        if self._other_half_event is not None:
            self._other_half_event.wait()
        start = self._limit % len(self._block)
        self._other_half_event, self._end, self._limit = cl.enqueue_marker(device.queue), start, start + half

    def _renew_block(self, device: OpenCLDevice, half: int) -> None:
        import pyopencl as cl

        if self._buffer is not None:
            device.retire(self._buffer, None)
        self._block, self._end, self._limit, self._other_half_event = memoryview(b""), 0, 0, None
        block = aligned_bytes(2 * half, device.alignment)
        self._buffer = cl.Buffer(device.context, cl.mem_flags.USE_HOST_PTR, hostbuf=block)
        self._handle.set_arg(0, self._buffer)
        self._address, self._block, self._limit = block.ctypes.data, block.data, half


def new_chain(device: OpenCLDevice) -> Chain | None:
    """Return a chain for a queue of `device`, or None if its launches have to be queued one by one."""
    is_possible = device.works_in_place and device.profile == "cpu" and device.shared.compiler.uses_pocl_cache
    is_wanted = not device.profiling and os.environ.get("VELES_LITE_CHAIN") != "0"
    return Chain() if is_possible and is_wanted else None


def start_build(compiler: Compiler) -> Future[Any]:
    """Start to compile the chain's kernel, and return the future of its program."""
    build = compiler.program(_source())
    compiler.expect_launch(build, _KERNEL, (1,))
    return build


@functools.cache
def _source() -> str:
    defines = {"MAX_ARGUMENTS": _MAX_ARGUMENTS, "LINE_BYTES": _LINE_BYTES, "OPEN": _OPEN, "TAKEN": _TAKEN}
    prelude = sources.assemble({}, {"sizeof_dtype": 4, **defines}, np.dtype(np.float32))
    text = Path(__file__).with_name("chain.cl").read_text(encoding="utf-8")
    return f'{prelude}#line 1 "chain.cl"\n{text}'
