"""The devices on which units compute: NumPy on the host, and OpenCL on a CPU or a GPU."""

from __future__ import annotations

import copy
import functools
import logging
import math
import os
import platform
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from sys import is_finalizing
from typing import TYPE_CHECKING, Any, ClassVar, Self
from weakref import WeakSet

import numpy as np
from numpy.typing import DTypeLike

from veles_lite.config import root
from veles_lite.error import ConfigError, DeviceError, DeviceNotFoundError
from veles_lite.opencl import chains, discovery, pinning
from veles_lite.opencl.compiling import Compiler
from veles_lite.opencl.new_processors import replace_generic_cpu_name
from veles_lite.support.process import resend_lost_interrupts
from veles_lite.support.spelling import nearest_hint

if TYPE_CHECKING:
    from veles_lite.kernels import Kernel, Program
    from veles_lite.opencl.buffers import Mirror

__all__ = ["Device", "NumpyDevice", "OpenCLDevice", "Target", "select_device"]

_PROFILES = ("cpu", "gpu")
#: At each checkpoint the host waits for the previous one, so that the queue cannot grow without bound.
_LAUNCHES_PER_CHECKPOINT = 256
#: A GPU's work-item loads at most this many bytes at once.
_GPU_VECTOR_BYTES = 16
#: Intel reports each engine of a GPU as a compute unit, and this many of them share a work-group.
_INTEL_ENGINES_PER_GROUP_SLOT = 16
#: Apple silicon reports times in ticks of its 24 MHz clock, where OpenCL asks for nanoseconds.
_APPLE_TICK_NANOSECONDS = 1000 / 24


class Device:
    """The base class of all devices. ``Device()`` returns the best that works, as `select_device` does."""

    backend: ClassVar[str]
    name: str
    #: Whether units can run here. A `Target` only describes a device.
    can_run: ClassVar[bool] = True
    #: Why this device was chosen.
    reason = "it was asked for"
    #: The size of the largest buffer in bytes, or None for no limit.
    max_allocation: int | None = None
    #: A view of an Array starts at a multiple of so many bytes.
    alignment = 1

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        return select_device(*args, **kwargs) if cls is Device else super().__new__(cls)

    def sync(self) -> None:
        """Wait until all queued work is done."""

    def stream(self) -> Self:
        """Return the same device with a queue of its own."""
        return copy.copy(self)

    def new_mirror(self, host: np.ndarray) -> Mirror | None:
        """Return a buffer on the device that is kept in step with `host`, or None if none is needed."""
        return None

    def finish_builds(self) -> None:
        """Wait for the programs that are being built in the background, and raise any build's error."""

    def in_use(self) -> Device:
        """Return this device, or its replacement if it has failed to build a built-in kernel."""
        return self


class NumpyDevice(Device):
    """The host, which computes with NumPy."""

    backend = "numpy"
    name = "NumPy"

    def __init__(self, *args: Any) -> None:
        pass

    def __repr__(self) -> str:
        return "NumPy"


class Target(Device):
    """A description of an OpenCL device: all that a plan depends on. Making one opens nothing.

    Units that are initialized for a Target get their shapes and can be planned, but cannot run. The defaults
    describe a CPU with AVX2. Sizes are in bytes, and `vector_width` counts the floats in a CPU's vector.
    """

    backend = "ocl"
    can_run = False
    has_float64 = True

    def __init__(
        self,
        profile: str = "cpu",
        *,
        vector_width: int = 8,
        cores: int = 4,
        local_memory: int = 256 * 1024,
        alignment: int = 128,
        max_allocation: int | None = None,
    ) -> None:
        if profile not in _PROFILES:
            raise ConfigError(f"The kernel profile is 'cpu' or 'gpu', not {profile!r}.")
        if vector_width not in (4, 8, 16):
            raise ConfigError(f"vector_width is 4, 8 or 16, not {vector_width!r}.")
        sizes = {"cores": cores, "local_memory": local_memory, "alignment": alignment}
        if max_allocation is not None:
            sizes["max_allocation"] = max_allocation
        for name, size in sizes.items():
            if not isinstance(size, int) or size < 1:
                raise ConfigError(f"{name} of a device is a whole number of at least 1, not {size!r}.")
        self.name = f"a described {profile.upper()}"
        #: Which kernels are used: ``"cpu"`` or ``"gpu"``.
        self.profile = profile
        #: The number of floats in one of a CPU's vectors.
        self.float_width = vector_width
        self.cores = cores
        #: How many work-groups can run at once. That is `cores`, except on Intel's GPUs.
        self.group_slots = cores
        self.local_memory, self.alignment, self.max_allocation = local_memory, alignment, max_allocation

    @staticmethod
    def of(device: Target) -> Target:
        """Return the description of an OpenCL device."""
        target = Target(
            device.profile,
            vector_width=device.float_width,
            cores=device.cores,
            local_memory=device.local_memory,
            alignment=device.alignment,
            max_allocation=device.max_allocation,
        )
        target.name, target.group_slots = device.name, device.group_slots
        return target

    def __repr__(self) -> str:
        return f"Target({self.profile!r}, vector_width={self.float_width}, cores={self.cores})"

    def vector_width(self, dtype: DTypeLike, length: int | None = None) -> int:
        """Return how many values a kernel should handle at once, along an axis of `length` if given."""
        width = 1 if self.profile == "gpu" else self.float_width * 4 // max(4, np.dtype(dtype).itemsize)
        while length is not None and width > max(length, 1):
            width //= 2
        return width

    def lanes(self, dtype: DTypeLike, length: int | None = None) -> int:
        """Return the vector width of the built-in kernels. On a GPU it divides `length`, to stay aligned."""
        if self.profile == "cpu":
            return self.vector_width(dtype, length)
        return math.gcd(_GPU_VECTOR_BYTES // max(4, np.dtype(dtype).itemsize), length or 0)

    def build(self, source: str) -> Future[Any]:
        """Start to build `source`, once in a process, and return the future ``pyopencl.Program``."""
        raise DeviceError(
            f"{self} only describes a device, so it cannot build kernels. A unit that is to be planned "
            "without a device has to build its kernels in ocl_init, not in initialize."
        )


class SharedContext:
    """The OpenCL context and the built programs, which all queues on one piece of hardware share."""

    by_spec: ClassVar[dict[str, SharedContext]] = {}
    #: Whether this process was forked from one that had used OpenCL, which then no longer works.
    forked = False

    def __init__(self, handle: Any) -> None:
        import pyopencl as cl

        if not self.by_spec and hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=lambda: setattr(SharedContext, "forked", True))
        resend_lost_interrupts()
        replace_generic_cpu_name(handle)
        self.handle = cl.Context([handle])
        self.compiler = Compiler(self.handle)
        if self.compiler.uses_pocl_cache:
            # With an empty cache, PoCL thus loads its library of builtins while the caller does other work.
            chains.start_build(self.compiler)
        self.mirrors: WeakSet[Mirror] = WeakSet()


def _refuse_after_fork() -> None:
    if SharedContext.forked:
        raise DeviceError(
            "OpenCL cannot be used in a process forked from one that had used it. Start the process with "
            'multiprocessing.get_context("spawn") instead.'
        )


class OpenCLDevice(Target):
    """An OpenCL device and an in-order queue on it.

    `spec` is ``"PLATFORM:DEVICE"``; without it, the best device that works is taken. The keywords
    override what the hardware reports, so that kernels for other hardware can be run here.
    """

    can_run = True
    #: A function that returns the next best device. It is None unless `select_device` chose automatically.
    select_replacement: Callable[[], Device] | None = None

    def __init__(
        self,
        spec: str | None = None,
        *,
        profile: str | None = None,
        zero_copy: bool | None = None,
        vector_width: int | None = None,
        cores: int | None = None,
        profiling: bool = False,
    ) -> None:
        if "handle" in vars(self):  # ``Device()`` returned this one ready-made.
            return
        _refuse_after_fork()
        # A CPU's runtime starts its workers as it loads, so they are the threads that appear during `choose`.
        earlier_threads = pinning.thread_ids()
        found, self.reason = discovery.choose(spec)
        if found.kind == "CPU":
            pinning.pin(pinning.thread_ids() - earlier_threads)
        handle = found.handle
        # Emulated devices get the kernels for GPUs, because llvmpipe computes the CPU's products wrongly.
        is_like_a_gpu = found.kind != "CPU" or found.is_emulated
        super().__init__(
            profile or os.environ.get("VELES_LITE_KERNEL_PROFILE") or ("gpu" if is_like_a_gpu else "cpu"),
            vector_width=vector_width or min(16, max(4, handle.native_vector_width_float)),
            cores=cores or handle.max_compute_units,
            local_memory=handle.local_mem_size,
            alignment=handle.mem_base_addr_align // 8,
            max_allocation=handle.max_mem_alloc_size,
        )
        self.spec, self.name, self.kind, self.runtime = found.spec, found.name, found.kind, found.runtime
        #: The ``pyopencl.Device``.
        self.handle = handle
        if zero_copy is None:
            zero_copy = os.environ.get("VELES_LITE_ZERO_COPY") != "0"
        self.zero_copy = zero_copy and discovery.shares_host_memory(handle)
        if discovery.is_intel_gpu(handle):
            self.group_slots = max(1, self.cores // _INTEL_ENGINES_PER_GROUP_SLOT)
        is_apple_silicon = handle.platform.name == "Apple" and platform.machine() == "arm64"
        #: The unit of an event's times, in nanoseconds.
        self.tick_nanoseconds = _APPLE_TICK_NANOSECONDS if is_apple_silicon else 1
        #: How many bytes the arguments of one kernel may take.
        self.argument_bytes = handle.max_parameter_size
        self.max_group_size = handle.max_work_group_size
        self.memory = handle.global_mem_size
        self.has_float64 = "cl_khr_fp64" in handle.extensions
        #: Whether kernels use the host's memory itself, so that it needs no mapping while the queue is idle.
        self.works_in_place = self.zero_copy and self.kind == "CPU" and "PoCL" in handle.platform.version
        #: Whether kernels may ask PoCL's compiler for AVX-512; see ``HOT`` in ``ocl/common/vector.cl``.
        self.has_avx512 = "PoCL" in handle.platform.version and handle.native_vector_width_float == 16
        #: A function to call with the kernel and the event of each launch. Events have times if `profiling`.
        self.on_launch: Callable[[Kernel, Any], None] | None = None
        self.profiling = profiling
        if found.spec not in SharedContext.by_spec:
            SharedContext.by_spec[found.spec] = SharedContext(handle)
        self.shared = SharedContext.by_spec[found.spec]
        #: The ``pyopencl.Context``, shared by all streams.
        self.context = self.shared.handle
        #: The programs whose builds have been started, and whose results nobody has waited for yet.
        self.pending_builds: WeakSet[Program] = WeakSet()
        self._open_queue()

    def __repr__(self) -> str:
        return f"{self.name} (OpenCL {self.kind} {self.spec}, {self.runtime})"

    def __del__(self) -> None:
        # Queued kernels may still use host memory that is freed together with this object.
        if "_queue" in vars(self) and not SharedContext.forked:
            self._queue.finish()

    @property
    def queue(self) -> Any:
        """The ``pyopencl.CommandQueue``."""
        if SharedContext.forked:
            _refuse_after_fork()
        return self._queue

    @property
    def uses_avx512(self) -> bool:
        """Whether kernels are built for AVX-512: the processor has it, and no narrower vector was chosen."""
        return self.has_avx512 and self.vector_width(np.float32) == 16

    def sync(self) -> None:
        self.queue.finish()
        self._retired.clear()

    def stream(self) -> Self:
        """Return the same device with a queue of its own. An Array used on both waits for its earlier use."""
        stream = object.__new__(type(self))
        vars(stream).update(vars(self))
        stream._open_queue()
        return stream

    def _open_queue(self) -> None:
        import pyopencl as cl

        properties = cl.command_queue_properties.PROFILING_ENABLE if self.profiling else 0
        self._queue = cl.CommandQueue(self.context, properties=properties)
        self._enqueue_marker = cl.enqueue_marker
        #: What joins this queue's launches into one, or None.
        self.chain = chains.new_chain(self)
        self._launches = 0
        #: The launches that a `Replay` is recording, by thread.
        self.recordings: dict[int, list[Kernel]] = {}
        #: The event of the launch at the last checkpoint; see `_LAUNCHES_PER_CHECKPOINT`.
        self._checkpoint: Any = None
        #: The buffers given to `retire`, oldest first, each after the event that allows it to be freed.
        self._retired: deque[tuple[Any, Any]] = deque()

    def new_mirror(self, host: np.ndarray) -> Mirror | None:
        from veles_lite.opencl.buffers import CopiedMirror, InPlaceMirror, SharedMirror

        _refuse_after_fork()
        self._free_retired()
        if not host.size:
            return None
        if self.works_in_place:
            mirror: Mirror = InPlaceMirror(self, host)
        else:
            mirror = (SharedMirror if self.zero_copy else CopiedMirror)(self, host)
        self.shared.mirrors.add(mirror)
        return mirror

    @property
    def requested_bytes(self) -> int:
        """The total size of all Arrays on the device. A GPU's driver may allocate them only at a launch."""
        return sum(mirror.host.nbytes for mirror in list(self.shared.mirrors))

    def retire(self, buffer: Any, mapping: Any, finalizing: Callable[[], bool] = is_finalizing) -> None:
        """Keep a dropped `buffer`, and the host memory under it, until the work queued so far is done.

        `finalizing` is a parameter because the module's globals may be gone while Python shuts down.
        """
        if SharedContext.forked:
            return
        if mapping is not None:
            mapping.base.release(self._queue)
        if finalizing():
            self._queue.finish()
        else:
            self._retired.append((self._enqueue_marker(self._queue), buffer))

    def _free_retired(self) -> None:
        while self._retired:
            event, _ = self._retired[0]
            if event.command_execution_status > 0:  # It is 0 when complete, and negative after an error.
                break
            self._retired.popleft()

    def note_launch(self, kernel: Kernel, event: Any) -> None:
        """Report a queued launch to `on_launch` and to a recording `Replay`. `Kernel` calls this."""
        if self.on_launch is not None:
            self.on_launch(kernel, event)
        if self.recordings:
            self.recordings.get(threading.get_ident(), []).append(kernel)
        self._launches += 1
        if self._launches % _LAUNCHES_PER_CHECKPOINT == 0:
            if self._checkpoint is not None:
                self._checkpoint.wait()
            self._checkpoint = event
            self._free_retired()

    def build(self, source: str) -> Future[Any]:
        _refuse_after_fork()
        return self.shared.compiler.program(source)

    def finish_builds(self) -> None:
        while self.pending_builds:
            self.pending_builds.pop().wait()

    def in_use(self) -> Device:
        if self.select_replacement is None or self.spec not in discovery.excluded:
            return self
        return self.select_replacement().in_use()


def select_device(backend: str | None = None, spec: str | None = None, **options: Any) -> Device:
    """Return the device for the backend ``"auto"``, ``"ocl"`` or ``"numpy"``.

    The default backend is ``root.common.engine.backend``. ``"auto"`` prefers a GPU, then OpenCL on the CPU,
    then NumPy. `spec` and `options` go to `OpenCLDevice`.
    """
    backend = backend or root.common.engine.backend
    if backend not in (valid := ("auto", "ocl", "numpy")):
        raise ConfigError(f"There is no backend {backend!r}. {nearest_hint(backend, valid)}")
    if backend == "numpy":
        if spec is not None:
            raise ConfigError(f"The device {spec!r} is an OpenCL device, but the backend is numpy.")
        return NumpyDevice()
    try:
        chosen = OpenCLDevice(spec, **options)
    except DeviceNotFoundError as error:
        if backend == "ocl" or spec is not None:
            raise
        device = NumpyDevice()
        device.reason = str(error)
        return device
    if spec is None:
        chosen.select_replacement = functools.cache(functools.partial(select_device, backend, **options))
    return chosen


def default_device() -> Device:
    """Return the device for work that was given none, with a warning if only the slow NumPy is left."""
    device = select_device()
    if device.backend != "ocl" and root.common.engine.backend == "auto":
        logging.getLogger("veles_lite").warning("Computing with NumPy, which is slow. %s", device.reason)
    return device


def device_for_planning(device: Device | str | None) -> Device:
    """Return a device on which units can be planned without running: a `Target`, or else NumPy."""
    if device is None:
        return Target()
    device = device_from(device)
    return Target.of(device) if isinstance(device, Target) else device


def device_from(device: Device | str | None) -> Device:
    """Return `device`, or the one named ``"numpy"``, ``"ocl"`` or ``"ocl:PLATFORM:DEVICE"``, or the best."""
    if isinstance(device, Device):
        return device.in_use()
    if not isinstance(device, str | None):
        raise ConfigError(f"A device is 'numpy', 'ocl', 'ocl:PLATFORM:DEVICE' or a Device, not {device!r}.")
    backend, _, spec = (device or "").partition(":")
    return select_device(backend or None, spec or None) if device else default_device()
