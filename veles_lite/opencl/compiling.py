"""Builds OpenCL programs from source text, and keeps the most recently used ones in memory."""

import contextlib
import functools
import inspect
import os
import warnings
from collections import OrderedDict
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from veles_lite.opencl import pocl_cache
from veles_lite.opencl.kernel_caches import cache_lock, require_pocl_cache_space
from veles_lite.opencl.new_processors import is_pip_pocl
from veles_lite.opencl.precompiling import Job, Precompiler
from veles_lite.opencl.program_index import ProgramIndex
from veles_lite.opencl.sources import is_built_in

_PROGRAMS_KEPT = 512
_OPTIONS = ["-cl-kernel-arg-info", "-w"]
#: Without this option, a GPU's division may be off by 2.5 ulp, and floor(x / x) can then be 0.
_EXACT_DIVISION = "-cl-fp32-correctly-rounded-divide-sqrt"
#: These options skip PoCL's header that declares all builtin functions, which is slow to parse.
#: ``ocl/common/builtins.cl`` declares those that the package's kernels need.
WITHOUT_HEADER = ["-D_OPENCL_H_", "-DOWN_BUILTINS"]

#: If one of these is turned off, PoCL does not keep the files that ``pocl_cache.py`` looks for.
_CACHE_SWITCHES = ("POCL_KERNEL_CACHE", "POCL_WORK_GROUP_SPECIALIZATION")

#: The size of a work-group, or None where the runtime chooses it.
GroupSize = tuple[int, ...] | None


class Compiler:
    """Builds and caches the programs of a context. PoCL 3 builds the built-in ones on a background thread."""

    def __init__(self, context: Any) -> None:
        _defer_pyopencl_invokers()
        self._context, (self._device,) = context, context.devices
        self._is_pocl = "PoCL" in self._device.platform.version
        self._skips_header = skips_header(self._device)
        self._cache_lock: Any = cache_lock if self._is_pocl else contextlib.nullcontext
        self._thread = ThreadPoolExecutor(1, "veles_lite compiler")
        self._programs: OrderedDict[str, Future[Any]] = OrderedDict()
        self._index: ProgramIndex | None = None
        self._precompiler: Precompiler | None = None
        has_cache = all(os.environ.get(name, "1").startswith("1") for name in _CACHE_SWITCHES)
        #: Whether the functions of ``pocl_cache.py`` can be used.
        self.uses_pocl_cache = has_cache and is_pip_pocl(self._device.platform) and bool(pocl_cache.library())
        if self.uses_pocl_cache:
            self._index = ProgramIndex(context, [*_OPTIONS, *WITHOUT_HEADER])
            self._precompiler = Precompiler(self._device)

    def program(self, source: str) -> Future[Any]:
        """Return the future ``pyopencl.Program`` for `source`. A build that has failed is tried again."""
        program = self._programs.get(source)
        if program is None or (program.done() and program.exception()):
            program = self._programs[source] = self._start(source)
            if len(self._programs) > _PROGRAMS_KEPT:
                self._programs.popitem(last=False)
        self._programs.move_to_end(source)
        return program

    def builds_in_background(self, source: str) -> bool:
        """Whether `source` is built on the compiler's thread. A user's kernel is built at once."""
        return self._skips_header and is_built_in(source)

    def expect_launch(self, build: Future[Any], kernel: str, group_size: GroupSize) -> None:
        """Have a kernel compiled for its size of work-group in the background, once its program is built."""
        if (precompiler := self._precompiler) is None or group_size is None:
            return

        def add(build: Future[Any]) -> None:
            if build.exception() is None and kernel in build.result().kernel_names.split(";"):
                precompiler.add(Job(pocl_cache.bitcode_file(build.result()), kernel, group_size))

        build.add_done_callback(add)

    def prepare_launch(self, program: Any, kernel: str, group_size: GroupSize, items: int) -> bool:
        """Call this before a kernel's first launch. Return False if that launch may have to compile it.

        `items` is the largest number of work-items along an axis.
        """
        if self._precompiler is not None and group_size is not None:
            self._precompiler.wait_for(job := Job(pocl_cache.bitcode_file(program), kernel, group_size))
            if job.is_done and items < pocl_cache.SMALL_GRID:
                return True
        self._require_cache_space()
        return False

    def _require_cache_space(self) -> None:
        """Raise `DeviceError` if the runtime's disk cache is full. Call this before the runtime compiles."""
        if self._is_pocl:
            require_pocl_cache_space()

    def _start(self, source: str) -> Future[Any]:
        if self.builds_in_background(source):
            return self._thread.submit(self._build_without_header, source)
        program: Future[Any] = Future()
        try:
            program.set_result(self._build(source))
        except Exception as error:
            program.set_exception(error)
        return program

    def _build_without_header(self, source: str) -> Any:
        import pyopencl as cl

        if self._index is not None and (program := self._index.find(source)) is not None:
            return program
        self._require_cache_space()
        try:
            with self._cache_lock(source):
                program = cl.Program(self._context, source).build([*_OPTIONS, *WITHOUT_HEADER])
        except cl.RuntimeError:  # The source may call a builtin that only the header declares.
            return self._build(source)
        if self._index is not None:
            self._index.add(source, program)
        return program

    def _build(self, source: str) -> Any:
        import pyopencl as cl

        self._require_cache_space()
        options = options_for(self._device)
        with self._cache_lock(source), warnings.catch_warnings():
            warnings.simplefilter("ignore", cl.CompilerWarning)
            try:
                return cl.Program(self._context, source).build(options)
            except cl.RuntimeError:
                raise
            except Exception:  # PyOpenCL's own cache is full, unwritable or damaged.
                return cl.Program(self._context, source).build(options, cache_dir=False)


def skips_header(device: Any) -> bool:
    """Whether built-in programs are built `WITHOUT_HEADER` for a ``pyopencl.Device``."""
    return "PoCL 3." in device.platform.version


def options_for(device: Any) -> list[str]:
    """Return the build options for a ``pyopencl.Device``."""
    import pyopencl as cl

    options = list(_OPTIONS)
    can_round = device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT
    if can_round and not device.type & cl.device_type.CPU:  # A CPU rounds correctly anyway.
        options.append(_EXACT_DIVISION)
    if "Oclgrind" in device.name:  # It cannot run an inlined function that has restrict pointers.
        options.append("-Drestrict=")
    return options


@functools.cache
def _defer_pyopencl_invokers() -> None:
    """Make it cheap to create many kernel objects.

    For each one, PyOpenCL loads two generated functions from a database, which is slow and must be writable.
    `Kernel` calls neither of them, so this patches PyOpenCL to load them at their first call.
    """
    from pyopencl import invoker

    generate = getattr(invoker, "generate_enqueue_and_set_args", None)
    if generate is None:
        return
    names = list(inspect.signature(generate).parameters)

    def generate_later(*arguments: Any, **keywords: Any) -> Any:
        given = dict(zip(names, arguments, strict=False), **keywords)
        if given.get("arg_types", ()) is not None:  # Such a kernel belongs to another package.
            return generate(*arguments, **keywords)
        generated: list[Any] = []

        def call(index: int, /, *values: Any, **options: Any) -> Any:
            if not generated:
                generated.extend(generate(*arguments, **keywords))
            return generated[index](*values, **options)

        return functools.partial(call, 0), functools.partial(call, 1)

    invoker.generate_enqueue_and_set_args = generate_later
