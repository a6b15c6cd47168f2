"""Makes the PoCL that pip installs generate a kernel's machine code, without launching the kernel.

OpenCL has no call for that, so this calls PoCL's own functions. ``precompiling.py`` runs the file as a script
outside the package, so it must not import from veles_lite. The script reads a `Job` from each line of its
input, and answers with an empty line once the code is in PoCL's cache.
"""

import ctypes
import functools
import json
import os
import runpy
import signal
import sys
from pathlib import Path
from typing import Any, NamedTuple

#: The size of a path in PoCL, which is also more than that of its ``struct _cl_command_node``.
_BUFFER_BYTES = 1024
#: The offsets in bytes of the fields of that struct which select the code.
_KERNEL_OFFSET, _GROUP_SIZE_OFFSET, _DEVICE_OFFSET = 0x10, 0x48, 0xB8
#: The script ends if a job, or the wait for one, takes longer than this.
_TIMEOUT_SECONDS = 120


class Job(NamedTuple):
    """A kernel to compile for one size of work-group. `binary` is the file that PoCL keeps its code in."""

    source: str
    options: str
    kernel: str
    group_size: tuple[int, ...]
    binary: str


@functools.cache
def library() -> Any:
    """Return pip's PoCL as a ``ctypes`` library, or None if this process has not loaded it."""
    import pyopencl as cl

    try:
        (path,) = Path(cl.__file__).with_name(".libs").glob("libpocl-*.so")
        return ctypes.PyDLL(str(path), os.RTLD_NOLOAD)
    except (OSError, ValueError):
        return None


def binary_of(program: Any, kernel: str, group_size: tuple[int, ...]) -> str:
    """Return the file with the code for launches that have under 65,536 work-items along each axis."""
    path = ctypes.create_string_buffer(_BUFFER_BYTES)
    library().pocl_cache_program_bc_path(path, ctypes.c_void_p(program.int_ptr), 0)
    x, y, z = (*group_size, 1, 1)[:3]
    folder = os.fsdecode(path.value).removesuffix("/program.bc")
    return f"{folder}/{kernel}/{x}-{y}-{z}-goffs0-smallgrid/{kernel}.so"


def _generate(context: Any, job: Job) -> None:
    import pyopencl as cl

    program = cl.Program(context, job.source).build(job.options)
    if binary_of(program, job.kernel, job.group_size) != job.binary:
        sys.exit("The parent process would not find the code, as happens with PoCL's cache turned off.")
    kernel, command = cl.Kernel(program, job.kernel), ctypes.create_string_buffer(_BUFFER_BYTES)
    ctypes.c_void_p.from_buffer(command, _KERNEL_OFFSET).value = kernel.int_ptr
    ctypes.c_void_p.from_buffer(command, _DEVICE_OFFSET).value = context.devices[0].int_ptr
    (ctypes.c_size_t * 3).from_buffer(command, _GROUP_SIZE_OFFSET)[:] = (*job.group_size, 1, 1)[:3]
    library().pocl_check_kernel_disk_cache(command, 1)


def main(device_name: str) -> None:
    signal.alarm(_TIMEOUT_SECONDS)
    # PoCL's own output must not be taken for an answer.
    answers = os.dup(1)
    os.dup2(2, 1)
    import pyopencl as cl

    new_processors = runpy.run_path(str(Path(__file__).with_name("new_processors.py")))
    platform = next(filter(new_processors["is_pip_pocl"], cl.get_platforms()))
    device = next(each for each in platform.get_devices() if each.name == device_name)
    new_processors["replace_generic_cpu_name"](device)
    context = cl.Context([device])
    for line in sys.stdin:
        signal.alarm(_TIMEOUT_SECONDS)
        _generate(context, Job(*json.loads(line)))
        os.write(answers, b"\n")


if __name__ == "__main__":
    main(sys.argv[1])
