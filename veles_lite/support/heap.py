"""Returning freed memory to the operating system."""

import contextlib
import ctypes


def release_free_memory() -> None:
    """Have glibc give back to the system the free parts of its heap. With another C library it does nothing."""
    with contextlib.suppress(AttributeError, OSError, TypeError):
        ctypes.CDLL(None).malloc_trim(0)
