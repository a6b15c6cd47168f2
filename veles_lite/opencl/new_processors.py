"""Lets the PoCL that pip installs compile on processors newer than its LLVM, such as AMD's Zen 5.

LLVM 14 names such a processor "generic", and then refuses to compile for that name. This PoCL has no setting
to override the name, so it is overwritten in PoCL's C struct for the device.

The scripts in this folder run this file outside the package, so it must not import from veles_lite.
"""

import ctypes
from typing import Any

#: The layout of the struct is known only for this build of PoCL.
_BUILD = "OpenCL 3.0 PoCL 3.0-rc2  Linux, Release, RELOC, LLVM 14.0.6, SLEEF, DISTRO, POCL_DEBUG"
#: The offset in bytes of ``llvm_cpu`` in ``struct _cl_device_id``.
_NAME_OFFSET = 640
#: The processors for which PoCL's library of builtins was compiled, by the number of floats in a vector.
_REPLACEMENT_NAMES = {16: b"skylake-avx512", 8: b"haswell"}


def is_pip_pocl(platform: Any) -> bool:
    """Whether a ``pyopencl.Platform`` is the build of PoCL that pip installs."""
    return platform.version == _BUILD


def replace_generic_cpu_name(device: Any) -> None:
    """Replace a generic processor name in a ``pyopencl.Device``. Call this before the first build for it."""
    if not is_pip_pocl(device.platform) or not device.version.endswith("x86_64-unknown-linux-gnu-generic"):
        return
    name = ctypes.c_void_p.from_address(device.int_ptr + _NAME_OFFSET)
    if ctypes.cast(name, ctypes.c_char_p).value == b"generic":
        strdup = ctypes.CDLL(None).strdup  # PoCL frees the name, so it has to come from malloc.
        strdup.restype = ctypes.c_void_p
        name.value = strdup(_REPLACEMENT_NAMES.get(device.native_vector_width_float, b"x86-64"))
