"""Which errors of the operating system are the user's to mend."""

import errno

_MENDABLE = {"ENOENT", "EEXIST", "EISDIR", "ENOTDIR", "EACCES", "EPERM", "EROFS", "ENOSPC", "EDQUOT"}


def is_mendable(error: BaseException) -> bool:
    """Whether `error` is about a path, a permission or a full disk."""
    return isinstance(error, OSError) and errno.errorcode.get(error.errno or 0) in _MENDABLE
