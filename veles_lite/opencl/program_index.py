"""Finds a program in the cache of the PoCL that pip installs, by its source text.

PoCL itself preprocesses the text, with a megabyte of headers, before it looks into its cache. That takes six
times as long as loading the program. The index is a folder of symbolic links in that cache.
"""

import contextlib
import hashlib
import os
from pathlib import Path
from typing import Any

from veles_lite.opencl import pocl_cache
from veles_lite.opencl.kernel_caches import pocl_cache_folder


class ProgramIndex:
    """The programs that were built with `options` for the device of a context. They must include no files."""

    def __init__(self, context: Any, options: list[str]) -> None:
        self._context, self._options, (device,) = context, options, context.devices
        self._folder = pocl_cache_folder() / "veles_lite-programs"
        settings = {k: v for k, v in os.environ.items() if k.startswith("POCL_") and k != "POCL_CACHE_DIR"}
        # Machines with different processors may share the cache.
        processor = device.name, device.version, device.native_vector_width_float
        self._prefix = repr((device.platform.version, processor, options, sorted(settings.items())))

    def find(self, source: str) -> Any:
        """Return the ``pyopencl.Program``, or None if it has to be built."""
        import pyopencl as cl

        with contextlib.suppress(OSError, cl.Error):
            bitcode = self._folder / self._link_for(source).readlink()
            return pocl_cache.load(self._context, bitcode, self._options)
        return None

    def add(self, source: str, program: Any) -> None:
        link = self._link_for(source)
        with contextlib.suppress(OSError):
            self._folder.mkdir(exist_ok=True)
            link.unlink(missing_ok=True)
            # A relative link stays good when the cache is moved.
            link.symlink_to(os.path.relpath(pocl_cache.bitcode_file(program), self._folder))

    def _link_for(self, source: str) -> Path:
        return self._folder / hashlib.sha256(f"{self._prefix}{source}".encode()).hexdigest()
