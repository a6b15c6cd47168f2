"""Compiled OpenCL programs, and the kernels that a unit launches from them.

A unit builds a `Program` in ``ocl_init``, takes a `Kernel` from it and sets its work size. Its ``ocl_run``
then only calls the kernel. The methods that set a work size each match a loop macro in ``ocl/common``, so
that one kernel source serves both CPUs and GPUs.
"""

from __future__ import annotations

import contextlib
import functools
import struct
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from veles_lite.engine.fallback import CompilerRefusal
from veles_lite.error import BadFormatError, KernelBuildError
from veles_lite.memory import Array
from veles_lite.opencl.chains import Record, record_of
from veles_lite.opencl.kernel_caches import cache_problem_clause
from veles_lite.opencl.sources import is_built_in
from veles_lite.support.arithmetic import ceil_div, round_up
from veles_lite.support.spelling import nearest_hint

if TYPE_CHECKING:
    from veles_lite.backends import OpenCLDevice

__all__ = ["Kernel", "Program"]

#: The size of a GPU's work-group, unless a kernel allows only less.
_GPU_GROUP_SIZE = 256
#: By default, at most this many work-items share one sum; see `Kernel.in_teams`.
_MAX_DEFAULT_TEAM_SIZE = 32
#: This many work-items keep a large graphics card busy.
_ITEMS_TO_FILL_A_GPU = 65536
#: On a CPU, a task is a work-item that loops over a part of the launch. Each core gets several tasks, so that
#: a slow core does not hold up the others.
_CPU_TASKS_PER_CORE = 8
#: A task with fewer elements than this does not repay waking another thread.
_CPU_TASK_ELEMENTS = 16384
#: Stands for an argument that has not been bound yet. None will not do, since it is a null pointer.
_UNBOUND: Any = object()


class Program:
    """A compiled OpenCL program, as ``build_program`` returns it.

    `handle` is the ``pyopencl.Program``, or its future while the build may still be running. `sizes` are the
    last arguments of each of its kernels, and `owner` is the name of the unit that built it.
    """

    def __init__(
        self,
        device: OpenCLDevice,
        handle: Any,
        dtype: np.dtype,
        sizes: Sequence[int],
        owner: str,
        source: str = "",
    ) -> None:
        self.device, self._handle, self.dtype, self.sizes, self.owner = device, handle, dtype, sizes, owner
        self._source = source
        #: Whether the source is made of the package's own files alone.
        self.is_built_in = is_built_in(source)
        #: The future of a built-in program, whose kernels may be compiled in the background.
        self._build = handle if self.is_pending and self.is_built_in else None
        if self.is_pending:
            device.pending_builds.add(self)

    @property
    def handle(self) -> Any:
        """The ``pyopencl.Program``."""
        self.wait()
        return self._handle

    @property
    def is_pending(self) -> bool:
        """Whether `wait` has yet to collect the result of the build, which may run in the background."""
        return isinstance(self._handle, Future)

    def wait(self) -> None:
        """Wait until the program is built, and raise `KernelBuildError` if that has failed."""
        if not isinstance(build := self._handle, Future):
            return
        if build.exception() is not None:
            # The work that asked for these builds ends here. Their errors must not reach later work.
            self.device.pending_builds.clear()
        with self.translating_errors():
            self._handle = build.result()
        self.device.pending_builds.discard(self)

    @contextlib.contextmanager
    def translating_errors(self) -> Iterator[None]:
        """Turn PyOpenCL's errors into `KernelBuildError`, or for built-in kernels `CompilerRefusal`."""
        import pyopencl as cl

        try:
            yield
        except cl.MemoryError:
            raise
        except cl.Error as error:
            message = f"The kernels of {self.owner} do not compile{cache_problem_clause()}.\n{error}"
            if not self.is_built_in:
                raise KernelBuildError(message) from None
            refusal = CompilerRefusal(message)
            refusal.device, refusal.source = self.device, self._source
            raise refusal from None

    def expect_launch(self, kernel: str, group_size: tuple[int, ...] | None) -> None:
        """Let the compiler finish a kernel in the background. `Kernel` calls this."""
        if self._build is not None:
            self.device.shared.compiler.expect_launch(self._build, kernel, group_size)

    def kernel(self, name: str) -> Kernel:
        """Return a new kernel object with arguments of its own."""
        return Kernel(self, name)


class Kernel:
    """A kernel with a work size. Calling it binds the arguments that changed and queues a launch.

    An Array stands for its buffer, and is handed to the device first. None is a null pointer. A Python
    int is an ``int``, a Python float a ``dtype``; NumPy scalars keep their type.
    """

    def __init__(self, program: Program, name: str) -> None:
        self.name, self.owner, self.device = name, program.owner, program.device
        self.global_size: tuple[int, ...] | None = None
        self.local_size: tuple[int, ...] | None = None
        self.program = program
        #: While the program's build is pending, the OpenCL kernel does not exist, and `set_arg` collects its
        #: indices and values here. This is None once the kernel exists.
        self._deferred_arguments: list[tuple[int, Any]] | None = []
        self._has_launched = False
        #: The result of `record`, which is `_UNBOUND` whenever it has to be made anew.
        self._record: Record | None = _UNBOUND
        if not program.is_pending:
            self._create_handle()

    @functools.cached_property
    def handle(self) -> Any:
        """The ``pyopencl.Kernel``."""
        self._create_handle()
        return self.handle

    def _create_handle(self) -> None:
        """Wait for the program, create the OpenCL kernel, and bind the arguments that were deferred."""
        import pyopencl as cl

        program, built = self.program, self.program.handle
        if self.name not in (names := built.kernel_names.split(";")):
            raise KernelBuildError(
                f"The program of {self.owner} has no kernel {self.name!r}. {nearest_hint(self.name, names)}"
            )
        with program.translating_errors():  # Some drivers finish compiling only as a kernel is created.
            self.handle = cl.Kernel(built, self.name)
        self._enqueue = cl.enqueue_nd_range_kernel
        # PyOpenCL's set_arg recognises a plain value by trial and error, which takes 20 microseconds.
        self._set_value = getattr(self.handle, "_set_arg_buf", self.handle.set_arg)
        self._float_format = struct.Struct(program.dtype.char)
        count = self.handle.num_args - len(program.sizes)
        for index, size in enumerate(program.sizes, count):
            self._set_value(index, np.int32(size))
        self._writes = [_may_write(self.handle, index) for index in range(count)]
        self._arguments: list[Any] = [_UNBOUND] * count
        # The next three dicts are keyed by the argument's index.
        #: For each bound Array, the Array that owns its memory, which is the same one unless it is a view.
        self._arrays: dict[int, Any] = {}
        #: The owner's buffer at the time of binding. If the owner gets another, the argument is bound again.
        self._buffers: dict[int, Any] = {}
        #: The size and the dtype of the first Array that was bound.
        self._layouts: dict[int, tuple[int, np.dtype]] = {}
        deferred, self._deferred_arguments = self._deferred_arguments or [], None
        for index, value in deferred:
            self.set_arg(index, value)

    @property
    def dtype(self) -> np.dtype:
        """The floating-point type for which the kernel was built."""
        return self.program.dtype

    @property
    def max_group_size(self) -> int:
        """The largest work-group that this kernel can have on its device."""
        import pyopencl as cl

        query = cl.kernel_work_group_info.WORK_GROUP_SIZE
        return min(self.handle.get_work_group_info(query, self.device.handle), self.device.max_group_size)

    def over(self, global_size: Sequence[int], local_size: Sequence[int] | None = None) -> Self:
        """Set the work size of later launches."""
        self._record = _UNBOUND
        self.global_size = tuple(map(int, global_size))
        self.local_size = None if local_size is None else tuple(map(int, local_size))
        if not self._has_launched:
            self.program.expect_launch(self.name, self.local_size)
        return self

    def spread(self, count: int, elements_each: int = 1) -> Self:
        """Set the work size for a ``FOR_EACH`` over `count` items that touch `elements_each` values each.

        On a GPU each item gets a work-item. On a CPU a few work-items each loop over many items, and
        `elements_each` only tells how many threads are worth waking.
        """
        if self.device.profile == "cpu":
            worthwhile_tasks = count * elements_each // _CPU_TASK_ELEMENTS
            tasks = min(count, worthwhile_tasks, self.device.cores * _CPU_TASKS_PER_CORE)
            return self.over([max(1, tasks)], [1])
        group = min(_GPU_GROUP_SIZE, self.max_group_size)
        return self.over([max(1, ceil_div(count, group)) * group], [group])

    def in_groups(self, count: int, values_each: int) -> Self:
        """Set the work size for a ``FOR_GROUP_ITEM`` of ``group.cl``, over `count` items.

        On a GPU each item gets a whole work-group, whose work-items divide its `values_each` values.
        """
        if self.device.profile == "cpu":
            return self.spread(count, values_each)
        group = self._group_size_for(values_each)
        return self.over([count * group], [group])

    def in_teams(self, count: int, rows: int, team: int | None = None, parts: int = 1) -> Self:
        """Set the work size for a ``FOR_TEAM_ITEM`` of ``group.cl``, which sums `count` columns over `rows`.

        A column is one vector wide. On a GPU, the work-items that sum one column together are called a team,
        and `team` is their number. A work-group holds the teams of neighbouring columns. The rows may be cut
        into several `parts`, and each part of a column then has a team of its own.
        """
        if self.device.profile == "cpu":
            return self.spread(count, rows * self.device.vector_width(self.dtype))
        # The team's size fixes the order of the sum, so it must not depend on the number of compute units.
        default_team = min(_MAX_DEFAULT_TEAM_SIZE, ceil_div(rows, 2), ceil_div(_ITEMS_TO_FILL_A_GPU, count))
        team = self._group_size_for(team or default_team)
        teams_per_group = min(self._group_size_for(count), self._group_size_for(_GPU_GROUP_SIZE) // team)
        return self.over([round_up(count, teams_per_group), parts * team], [teams_per_group, team])

    def _group_size_for(self, items: int) -> int:
        """Return `items` rounded up to a power of two, but no more than the kernel's work-groups may have."""
        return 1 << (min(_GPU_GROUP_SIZE, self.max_group_size, 2 * items - 1).bit_length() - 1)

    def bind_last(self, *arguments: Any) -> Self:
        """Bind the last arguments, so that launches need to pass only those before them."""
        for index, value in enumerate(arguments, -len(arguments)):
            self.set_arg(index, value)
        return self

    def set_arg(self, index: int, value: Any) -> None:
        """Bind one argument."""
        if self._deferred_arguments is not None:
            self._deferred_arguments.append((index, value))
            return
        if not -(count := len(self._arguments)) <= index < count:
            raise TypeError(f"The kernel {self.name} of {self.owner} takes {count} arguments.")
        index %= count
        self._arguments[index] = value
        self._buffers.pop(index, None)  # This forces a new binding, even for another view of the same owner.
        if isinstance(value, Array):
            self._arrays[index], self._record = value.root, _UNBOUND
            return
        self._arrays.pop(index, None)
        if type(value := self._packed(value)) is bytes:
            self._set_value(index, value)
        else:
            self.handle.set_arg(index, value)
        if not isinstance(self._record, Record) or not self._record.change(index, value):
            self._record = _UNBOUND

    def arguments(self) -> list[Any]:
        """Return all arguments of the last launch. Those that are passed by value are given as bytes."""
        return list(map(self._packed, (*self._arguments, *map(int, self.program.sizes))))

    def _packed(self, value: Any) -> Any:
        if isinstance(value, int):
            return struct.pack("i", value)
        if type(value) is float:
            return self._float_format.pack(value)
        return value.tobytes() if isinstance(value, (np.generic, np.ndarray)) else value

    def __call__(self, *arguments: Any) -> Any:
        """Bind `arguments` from the first index on, queue a launch, and return its ``pyopencl.Event``.

        Launches that the device's chain has joined share one event.
        """
        if is_first := not self._has_launched:
            self._prepare_first_launch()
        bound, device = self._arguments, self.device
        for index, value in enumerate(arguments):
            # An ndarray is passed by value, and its contents may have changed since the last launch.
            if index >= len(bound) or value is not bound[index] or type(value) is np.ndarray:
                self.set_arg(index, value)
        # An Array's `mirror` holds its buffer on the device. Each Array must be on this kernel's queue, still
        # have the buffer that was bound, and not be mapped to the host. This loop runs for each launch, so it
        # reads attributes directly and makes no call unless one of those conditions fails.
        for index, owner in self._arrays.items():
            mirror = owner.mirror
            if mirror is None or mirror.device is not device or mirror.buffer is not self._buffers.get(index):
                self._bind_buffer(index, bound[index])
                owner = self._arrays[index]
                mirror = owner.mirror
            if mirror is not None and mirror.mapped is not None:
                mirror.unmap()
            if self._writes[index]:
                owner.change_count += 1
        try:
            # PoCL compiles a kernel at its first launch, and `on_launch` needs an event for each launch.
            chain = None if is_first or device.on_launch is not None else device.chain
            if chain is None or (record := chain.record_for(self)) is None:
                event = self._enqueue(device.queue, self.handle, self.global_size, self.local_size)
            else:
                event = chain.add(device, record.data)
        except Exception:
            if missing := [str(index) for index, value in enumerate(bound) if value is _UNBOUND]:
                raise TypeError(
                    f"The kernel {self.name} of {self.owner} lacks the arguments {', '.join(missing)}."
                ) from None
            raise
        device.note_launch(self, event)
        return event

    def record(self) -> Record | None:
        """Return a launch with the bound arguments for the device's chain, or None if it cannot take one."""
        if self._record is _UNBOUND:
            try:
                self._record = record_of(self)
            except OSError:
                return None
        return self._record

    def _prepare_first_launch(self) -> None:
        if self._deferred_arguments is not None:
            self._create_handle()
        items = max(self.global_size or [0])
        self.device.shared.compiler.prepare_launch(self.program.handle, self.name, self.local_size, items)
        if self.device.chain is not None and self.program.is_built_in:
            self.device.chain.prepare(self.device)
        self._has_launched = True

    def _bind_buffer(self, index: int, array: Array) -> None:
        # The work size and the program were made for the first Array; a smaller one would be overrun.
        if array:
            size, dtype = self._layouts.setdefault(index, (array.size, array.dtype))
            if (size, dtype) != (array.size, array.dtype):
                raise BadFormatError(
                    f"{self.owner} was initialized for {size} {dtype} values in argument {index} of "
                    f"{self.name}, and now has {array.size} {array.dtype} values. Initialize it again."
                )
        array.initialize(self.device)
        owner = self._arrays[index] = array.root  # A plan may have moved the Array into an arena.
        self._buffers[index], self._record = owner.devmem, _UNBOUND
        self.handle.set_arg(index, array.devmem)


def _may_write(handle: Any, index: int) -> bool:
    """Whether an argument of the ``pyopencl.Kernel`` is not declared ``const``."""
    import pyopencl as cl

    try:
        qualifier = handle.get_arg_info(index, cl.kernel_arg_info.TYPE_QUALIFIER)
    except cl.Error:  # Some drivers drop this from cached binaries.
        return True
    return not qualifier & cl.kernel_arg_type_qualifier.CONST
