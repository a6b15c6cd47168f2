"""Lets the PoCL that pip installs compile on processors newer than its LLVM, such as AMD's Zen 5.

LLVM 14 calls those "generic", which its own compiler then refuses, and that PoCL has no setting for the name.
So the name is replaced in its record of the device. ``probe.py`` runs this file alone, outside the package.
"""

import ctypes
from typing import Any

#: The layout of that record is known only for this build of PoCL.
_BUILD = "OpenCL 3.0 PoCL 3.0-rc2  Linux, Release, RELOC, LLVM 14.0.6, SLEEF, DISTRO, POCL_DEBUG"
#: The offset in bytes of ``llvm_cpu`` in ``struct _cl_device_id``.
_NAME_OFFSET = 640
#: The processors for which PoCL's library of builtins was compiled, by the number of floats in a vector.
_STAND_INS = {16: b"skylake-avx512", 8: b"haswell"}


def name_processor(device: Any) -> None:
    """Replace a generic processor name in a ``pyopencl.Device``. Call this before the first build for it."""
    if device.platform.version != _BUILD or not device.version.endswith("x86_64-unknown-linux-gnu-generic"):
        return
    name = ctypes.c_void_p.from_address(device.int_ptr + _NAME_OFFSET)
    if ctypes.cast(name, ctypes.c_char_p).value == b"generic":
        copy = ctypes.CDLL(None).strdup  # PoCL frees the name, so it has to come from malloc.
        copy.restype = ctypes.c_void_p
        name.value = copy(_STAND_INS.get(device.native_vector_width_float, b"x86-64"))
