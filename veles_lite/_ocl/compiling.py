"""From a source text to a built program."""

import contextlib
import functools
import warnings
from typing import Any

from veles_lite._ocl.sources import declares_builtins

#: See ``ocl/builtins.cl``.
_WITHOUT_HEADER = ["-D_OPENCL_H_", "-DOWN_BUILTINS"]


def build(context: Any, source: str) -> Any:
    import pyopencl as cl

    _remember_invokers()
    (device,) = context.devices
    options = ["-cl-kernel-arg-info", "-w"]
    if "Oclgrind" in device.name:  # It cannot run an inlined function that has such pointers.
        options.append("-Drestrict=")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", cl.CompilerWarning)
        if declares_builtins(source) and "PoCL 3." in device.platform.version:
            with contextlib.suppress(cl.RuntimeError):
                return cl.Program(context, source).build([*options, *_WITHOUT_HEADER])
        return cl.Program(context, source).build(options)


@functools.cache
def _remember_invokers() -> None:
    """PyOpenCL reads two functions from a database for each kernel object: a second for a large net."""
    from pyopencl import invoker

    generate, known = invoker.generate_enqueue_and_set_args, {}

    def remembered(*arguments: Any, **keywords: Any) -> Any:
        if keywords or arguments[3] is not None:  # Somebody else's kernel, with declared types.
            return generate(*arguments, **keywords)
        if (key := arguments[:6]) not in known:
            known[key] = generate(*arguments)
        return known[key]

    invoker.generate_enqueue_and_set_args = remembered  # type: ignore[assignment]
