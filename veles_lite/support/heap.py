"""Returning freed memory to the operating system."""

import contextlib
import ctypes


def release_free_memory() -> None:
    """Have glibc return the free parts of its heap to the system. Other C libraries are left alone."""
    with contextlib.suppress(AttributeError, OSError, TypeError):
        ctypes.CDLL(None).malloc_trim(0)
