"""Finds the package's folders, writes files atomically, and classifies errors of the file system."""

import contextlib
import errno
import json
import os
import sys
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

import platformdirs

PACKAGE = Path(__file__).resolve().parents[1]
#: The file that marks a folder as that of a run.
RUN_RECORD = "run.json"
#: The seconds to wait between attempts to replace a file that another program holds open.
_RETRY_SECONDS = (0.05, 0.1, 0.25, 0.5, 1, 2, 4)
_DISK_FULL_CODES = {"ENOSPC", "EDQUOT", "EFBIG"}
_USER_FIXABLE_CODES = {"ENOENT", "EEXIST", "EISDIR", "ENOTDIR", "EACCES", "EPERM", "EROFS", *_DISK_FULL_CODES}


def bundled_folder(name: str) -> Path:
    """Return the folder ``ocl`` or ``workflows``: inside the package in a wheel, beside it in a checkout."""
    inside = PACKAGE / name
    return inside if inside.is_dir() else PACKAGE.parent / name


def cache_folder() -> Path:
    """Return the user's folder for downloads, device checks and tuning results. It may not exist yet."""
    return Path(os.environ.get("VELES_LITE_CACHE") or platformdirs.user_cache_dir("veles_lite"))


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write, which then replaces `path` atomically, unless the block raises."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        yield temporary
        with temporary.open("r+b") as written:
            os.fsync(written.fileno())
        _rename(temporary, path)
        _sync_folder(path.parent)
    finally:
        with contextlib.suppress(OSError):  # It must not hide the error that brought us here.
            temporary.unlink()


def write_json(path: Path, value: object, *, follows_link: bool = True) -> None:
    """Replace `path` with `value` as JSON. NumPy's values become plain ones.

    A symbolic link or a device is written through. Turn `follows_link` off to replace it instead, which is
    safer for a path that the user did not name, since somebody else may have put the link there.
    """
    text = json.dumps(value, indent=2, default=lambda item: item.tolist()) + "\n"
    is_special = path.is_symlink() or (path.exists() and not path.is_file())
    if is_special and follows_link:  # A path such as /dev/stdout must not be replaced.
        path.write_text(text, encoding="utf-8")
        return
    with replacing(path) as temporary:
        temporary.write_text(text, encoding="utf-8")


def is_user_fixable(error: BaseException) -> bool:
    """Return whether `error` is about a path, a permission or a full disk."""
    return isinstance(error, OSError) and errno.errorcode.get(error.errno or 0) in _USER_FIXABLE_CODES


def is_disk_full(error: BaseException | None) -> bool:
    """Return whether `error` or its cause is a write for which the disk or a quota left no room."""
    if isinstance(error, OSError) and errno.errorcode.get(error.errno or 0) in _DISK_FULL_CODES:
        return True
    return error is not None and is_disk_full(error.__cause__)


def _rename(source: Path, target: Path) -> None:
    """Rename a file, with retries on Windows, where a virus scanner may hold a new file for a moment."""
    for pause in _RETRY_SECONDS if sys.platform == "win32" else ():
        with contextlib.suppress(PermissionError):
            source.replace(target)
            return
        time.sleep(pause)
    source.replace(target)


def _sync_folder(folder: Path) -> None:
    # Windows and some network file systems cannot sync a folder.
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
