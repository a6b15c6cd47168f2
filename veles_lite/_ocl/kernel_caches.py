"""The runtimes' cache folders: taking turns in PoCL's, and naming one that keeps kernels from building."""

import contextlib
import os
import tempfile
import zlib
from collections.abc import Iterator
from pathlib import Path

_TRIAL_BYTES = 2**20
_LOCKS = 64
#: The holder of a lock may have been suspended.
_PATIENCE_SECONDS = 30


def _folders() -> tuple[Path, Path]:
    """PoCL's, and the user's."""
    usual = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("POCL_CACHE_DIR") or usual / "pocl"), usual


@contextlib.contextmanager
def alone_with(text: str) -> Iterator[None]:
    """PoCL fails now and then when two processes build one text at once."""
    import filelock

    path = _folders()[0] / f"veles_lite-{zlib.crc32(text.encode()) % _LOCKS}.lock"
    with contextlib.ExitStack() as held:
        with contextlib.suppress(OSError):  # A time-out, or a folder without locks.
            held.enter_context(filelock.FileLock(path).acquire(_PATIENCE_SECONDS, 0.005))
        yield


def cache_trouble() -> str:
    """A clause for an error message, or nothing."""
    of_pocl, usual = _folders()
    for folder in (of_pocl, usual):
        try:
            folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryFile(dir=folder, buffering=0) as trial:
                trial.write(bytes(_TRIAL_BYTES))
                trial.write(b"\0")  # A full disk only shortens the first write.
        except OSError as error:
            setting = "XDG_CACHE_HOME" if folder.is_relative_to(usual) else "POCL_CACHE_DIR"
            return f"; the kernel cache {folder} cannot be written ({error.strerror}), so set {setting}"
    return ""
