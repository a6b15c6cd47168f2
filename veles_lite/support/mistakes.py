"""Tests for the errors of the operating system that the user can mend."""

import errno

_NO_ROOM = {"ENOSPC", "EDQUOT", "EFBIG"}
_MENDABLE = {"ENOENT", "EEXIST", "EISDIR", "ENOTDIR", "EACCES", "EPERM", "EROFS", *_NO_ROOM}


def is_mendable(error: BaseException) -> bool:
    """Return whether `error` is about a path, a permission or a full disk."""
    return isinstance(error, OSError) and errno.errorcode.get(error.errno or 0) in _MENDABLE


def is_disk_full(error: BaseException | None) -> bool:
    """Return whether `error` or its cause is a write for which the disk or a quota left no room."""
    if isinstance(error, OSError) and errno.errorcode.get(error.errno or 0) in _NO_ROOM:
        return True
    return error is not None and is_disk_full(error.__cause__)
