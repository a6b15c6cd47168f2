"""The C library's heap."""

import contextlib
import ctypes


def release_free_memory() -> None:
    """Have glibc give back to the system what was freed amid its heap. Other libraries are left alone."""
    with contextlib.suppress(AttributeError, OSError, TypeError):
        ctypes.CDLL(None).malloc_trim(0)
