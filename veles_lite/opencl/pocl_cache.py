"""Reads and fills the disk cache of the PoCL that pip installs, in ways for which OpenCL has no calls.

Each program has a folder in that cache, named by a hash. It holds the program's LLVM bitcode, and the machine
code of each kernel for each size of work-group. The functions here use PoCL's own functions and C structs,
so call them only on a platform that `is_pip_pocl`.

``precompiler_process.py`` runs this file outside the package, so it must not import from veles_lite.
"""

import ctypes
import functools
import os
import struct
from pathlib import Path
from typing import Any

#: A launch with at least this many work-items along an axis gets other machine code than smaller ones.
SMALL_GRID = 65535
#: The size of a path in PoCL, which is also more than that of its ``struct _cl_command_node``.
_BUFFER_BYTES = 1024
#: The offsets in bytes of the fields of that struct which select a kernel's machine code.
_KERNEL_OFFSET, _GROUP_SIZE_OFFSET, _DEVICE_OFFSET = 0x10, 0x48, 0xB8
#: The offset of the pointer to the hash in ``struct _cl_program``, and the size of a hash.
_HASH_OFFSET, _HASH_BYTES = 0xE0, 41
#: The offset of ``last_event`` in ``struct _cl_command_queue``.
_LAST_EVENT_OFFSET = 0x80


@functools.cache
def library() -> Any:
    """Return pip's PoCL as a ``ctypes`` library, or None if this process has not loaded it."""
    import pyopencl as cl

    try:
        (path,) = Path(cl.__file__).with_name(".libs").glob("libpocl-*.so")
        return ctypes.PyDLL(str(path), os.RTLD_NOLOAD)
    except (OSError, ValueError):
        return None


def bitcode_file(program: Any) -> str:
    """Return the path of the bitcode of a built ``pyopencl.Program``."""
    path = ctypes.create_string_buffer(_BUFFER_BYTES)
    library().pocl_cache_program_bc_path(path, ctypes.c_void_p(program.int_ptr), 0)
    return os.fsdecode(path.value)


def code_file(bitcode: str, kernel: str, group_size: tuple[int, ...]) -> str:
    """Return the path of a kernel's machine code, for launches below `SMALL_GRID`."""
    x, y, z = (*group_size, 1, 1)[:3]
    return f"{bitcode.rpartition('/')[0]}/{kernel}/{x}-{y}-{z}-goffs0-smallgrid/{kernel}.so"


def load(context: Any, bitcode: Path, options: list[str]) -> Any:
    """Return the ``pyopencl.Program`` in a bitcode file, or raise `OSError` if PoCL's cache lacks it."""
    import pyopencl as cl

    program = cl.Program(context, context.devices, [bitcode.read_bytes()])
    # PoCL gives a program from bitcode no hash, so the kernels of all such programs would share a folder.
    program_hash = (ctypes.c_char * _HASH_BYTES).from_address(
        ctypes.c_size_t.from_address(program.int_ptr + _HASH_OFFSET).value
    )
    program_hash.value = os.fsencode("/".join(bitcode.parts[-3:-1]))[: _HASH_BYTES - 1]
    if not bitcode.samefile(bitcode_file(program.build(options))):
        raise FileNotFoundError(bitcode)
    return program


def generate_code(program: Any, kernel: str, group_size: tuple[int, ...]) -> None:
    """Write the `code_file` of a kernel without launching it. PoCL aborts the process if that fails."""
    import pyopencl as cl

    handle, command = cl.Kernel(program, kernel), ctypes.create_string_buffer(_BUFFER_BYTES)
    ctypes.c_void_p.from_buffer(command, _KERNEL_OFFSET).value = handle.int_ptr
    ctypes.c_void_p.from_buffer(command, _DEVICE_OFFSET).value = program.devices[0].int_ptr
    struct.pack_into("3N", command, _GROUP_SIZE_OFFSET, *(*group_size, 1, 1)[:3])
    library().pocl_check_kernel_disk_cache(command, 1)


@functools.cache
def group_function(bitcode: str, kernel: str) -> int:
    """Return the address of a kernel's code for a work-group of one item, or raise `OSError`.

    It takes the addresses of the arguments' values, a `launch_context`, and the group's three indices.
    """
    function = ctypes.CDLL(code_file(bitcode, kernel, (1,)))[f"_pocl_kernel_{kernel}_workgroup"]
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def launch_context(groups: int) -> bytes:
    """Return the ``struct pocl_context`` of a launch along one axis, in work-groups of one item."""
    group_counts, offsets, group_size, printf_buffer, axes = (
        (groups, 1, 1),
        (0, 0, 0),
        (1, 1, 1),
        (0, 0, 0),
        1,
    )
    return struct.pack("9N2PII", *group_counts, *offsets, *group_size, *printf_buffer, axes)


def last_event_of(queue: Any) -> ctypes.c_size_t:
    """Return the field of a ``pyopencl.CommandQueue`` that points to the event of its last command."""
    return ctypes.c_size_t.from_address(queue.int_ptr + _LAST_EVENT_OFFSET)
