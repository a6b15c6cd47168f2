"""From a source text to a built program."""

import contextlib
import functools
import inspect
import warnings
from collections import OrderedDict
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

from veles_lite._ocl.kernel_caches import alone_with
from veles_lite._ocl.sources import declares_builtins

_PROGRAMS_KEPT = 512
_OPTIONS = ["-cl-kernel-arg-info", "-w"]
#: See ``ocl/builtins.cl``.
_WITHOUT_HEADER = ["-D_OPENCL_H_", "-DOWN_BUILTINS"]


class Compiler:
    """Builds each source once for a context. PoCL builds on a thread of its own, while Python goes on."""

    def __init__(self, context: Any) -> None:
        _remember_invokers()
        self._context, (self._device,) = context, context.devices
        self._is_pocl = "PoCL 3." in self._device.platform.version
        self._turn: Any = alone_with if "PoCL" in self._device.platform.version else contextlib.nullcontext
        self._thread = ThreadPoolExecutor(1, "veles_lite compiler")
        self._programs: OrderedDict[str, Future[Any]] = OrderedDict()
        self._last: Future[Any] | None = None

    def program(self, source: str) -> Future[Any]:
        """The ``pyopencl.Program`` to come."""
        if (program := self._programs.get(source)) is None:
            if self._is_pocl and declares_builtins(source):
                program = self._last = self._thread.submit(self._build_without_header, source)
            else:
                program = Future()
                program.set_result(self._build(source))
            self._programs[source] = program
            if len(self._programs) > _PROGRAMS_KEPT:
                self._programs.popitem(last=False)
        self._programs.move_to_end(source)
        return program

    def finish(self) -> None:
        """Wait for the builds that have been asked for."""
        if self._last is not None:
            wait([self._last])

    def _build_without_header(self, source: str) -> Any:
        import pyopencl as cl

        try:
            with self._turn(source):
                return cl.Program(self._context, source).build([*_OPTIONS, *_WITHOUT_HEADER])
        except cl.RuntimeError:
            return self._build(source)

    def _build(self, source: str) -> Any:
        import pyopencl as cl

        # Oclgrind cannot run an inlined function that has such pointers.
        options = [*_OPTIONS, *["-Drestrict="] * ("Oclgrind" in self._device.name)]
        with self._turn(source), warnings.catch_warnings():
            warnings.simplefilter("ignore", cl.CompilerWarning)
            try:
                return cl.Program(self._context, source).build(options)
            except cl.RuntimeError:
                raise
            except Exception:  # PyOpenCL's own cache is full, closed or damaged.
                return cl.Program(self._context, source).build(options, cache_dir=False)


@functools.cache
def _remember_invokers() -> None:
    """PyOpenCL reads two functions from a database for each kernel object: slow for a large net."""
    from pyopencl import invoker

    generate, known = getattr(invoker, "generate_enqueue_and_set_args", None), {}
    if generate is None:
        return

    signature = inspect.signature(generate)

    def remembered(*arguments: Any, **keywords: Any) -> Any:
        given = signature.bind(*arguments, **keywords).arguments
        if given.get("arg_types", ()) is not None:  # Somebody else's kernel, with declared types.
            return generate(*arguments, **keywords)
        if (key := tuple(value for name, value in given.items() if name != "devs")) not in known:
            known[key] = generate(*arguments, **keywords)
        return known[key]

    invoker.generate_enqueue_and_set_args = remembered
