"""Guards the folders in which OpenCL runtimes cache kernels, against races and against a full disk."""

import contextlib
import os
import shutil
import tempfile
import zlib
from collections.abc import Iterator
from pathlib import Path

from veles_lite.error import DeviceError

#: A kernel's files take well under 1 MB, but a whole step's kernels may be queued before any is compiled.
_MIN_FREE_BYTES = 16 << 20
_TRIAL_FILE_BYTES = 4 << 20
#: All source texts share this many lock files, so that the files do not pile up.
_LOCK_FILE_COUNT = 64
#: After this time a process goes on without the lock, since its holder may have been suspended.
_LOCK_TIMEOUT_SECONDS = 30


def _user_cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")


def pocl_cache_folder() -> Path:
    return Path(os.environ.get("POCL_CACHE_DIR") or _user_cache_folder() / "pocl")


@contextlib.contextmanager
def cache_lock(text: str) -> Iterator[None]:
    """Hold a lock for `text`. PoCL fails now and then when two processes build the same text at once."""
    import filelock

    path = pocl_cache_folder() / f"veles_lite-{zlib.crc32(text.encode()) % _LOCK_FILE_COUNT}.lock"
    with contextlib.ExitStack() as held:
        with contextlib.suppress(OSError):  # A time-out, or a folder without locks.
            held.enter_context(filelock.FileLock(path).acquire(_LOCK_TIMEOUT_SECONDS, poll_interval=0.005))
        yield


def require_pocl_cache_space() -> None:
    """Raise `DeviceError` if PoCL's cache cannot be written, since PoCL would abort the whole process."""
    folder = pocl_cache_folder()
    # PoCL creates its folder as it starts. If this one is missing, PoCL uses another, which is not checked.
    if os.path.isdir(folder) and (problem := _problem_with(folder)):  # noqa: PTH112 - is_dir may raise.
        raise DeviceError(f"Kernels cannot be compiled: {problem}.")


def cache_problem_clause() -> str:
    """Return a clause for an error message if a cache folder cannot be used, or else an empty string."""
    for folder in (pocl_cache_folder(), _user_cache_folder()):
        if problem := _problem_with(folder):
            return f"; {problem}"
    return ""


def _problem_with(folder: Path) -> str | None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        # Writing one byte far into a file takes no time, and still runs into a quota or a size limit.
        with tempfile.TemporaryFile(dir=folder, buffering=0) as trial:
            trial.seek(_TRIAL_FILE_BYTES)
            trial.write(b"\0")
        disk = shutil.disk_usage(folder)
    except OSError as error:
        cause = f"cannot be written ({error.strerror})"
    else:
        if disk.free >= _MIN_FREE_BYTES or not disk.total:  # Some file systems tell no sizes.
            return None
        cause = f"needs {_MIN_FREE_BYTES >> 20} MB free, and has {disk.free >> 20} MB"
    setting = "XDG_CACHE_HOME" if folder.is_relative_to(_user_cache_folder()) else "POCL_CACHE_DIR"
    return f"the kernel cache {folder} {cause}, so make room there or set {setting} to another folder"
