"""Restarts work on the next device if the automatically chosen one cannot build the built-in kernels."""

from __future__ import annotations

import contextvars
import functools
import hashlib
import logging
from collections.abc import Callable
from typing import TYPE_CHECKING, ParamSpec, TypeVar

from veles_lite.error import DeviceNotFoundError, KernelBuildError
from veles_lite.opencl import discovery
from veles_lite.support.files import cache_folder, replacing

if TYPE_CHECKING:
    from veles_lite.backends import OpenCLDevice

_P = ParamSpec("_P")
_T = TypeVar("_T")

#: This is false within `with_fallback`. Only the outermost call restarts, so that nested calls all end up on
#: the same device.
_may_restart = contextvars.ContextVar("may_restart", default=True)


class CompilerRefusal(KernelBuildError):
    """A device's compiler rejects a program of built-in kernels, so the fault is not the user's."""

    device: OpenCLDevice
    source: str

    def __reduce__(self) -> tuple[object, ...]:
        return KernelBuildError, self.args  # The device cannot be pickled.


def with_fallback(work: Callable[_P, _T]) -> Callable[_P, _T]:
    """Make `work` start again after a `CompilerRefusal`. It must get its device from `device_from`."""

    @functools.wraps(work)
    def on_first_device_that_builds(*args: _P.args, **kwargs: _P.kwargs) -> _T:
        if not _may_restart.get():
            return work(*args, **kwargs)
        token = _may_restart.set(False)
        try:
            while True:
                try:
                    return work(*args, **kwargs)
                except CompilerRefusal as refusal:
                    if not _exclude_device(refusal):
                        raise
        finally:
            _may_restart.reset(token)

    return on_first_device_that_builds


def forbid_fallback() -> None:
    """Turn the fallback off in distributed training, where the other processes would not restart too."""
    _may_restart.set(False)


def _exclude_device(refusal: CompilerRefusal) -> bool:
    """Rule the refusing device out. Return False instead if the user named it, or no other is left."""
    device = refusal.device
    if device.select_replacement is None or device.spec in discovery.excluded:
        return False
    fault = (
        f"its compiler refuses our kernels ({discovery.main_error_line(str(refusal))}){_save_log(refusal)}"
    )
    discovery.excluded[device.spec] = fault
    try:
        successor = device.in_use()
    except DeviceNotFoundError:
        del discovery.excluded[device.spec]
        return False
    logging.getLogger("veles_lite").warning(
        "%s is passed over: %s. Going on with %s, which may be far slower.", device.name, fault, successor
    )
    return True


def _save_log(refusal: CompilerRefusal) -> str:
    """Save the source and the compiler's log for a bug report, and return a clause that says where."""
    text = f"{refusal.device}\n\n{refusal}\n\n{refusal.source}"
    path = cache_folder() / "build-logs" / f"{hashlib.sha256(text.encode()).hexdigest()[:12]}.txt"
    try:
        with replacing(path) as temporary:
            temporary.write_text(text, encoding="utf-8")
    except OSError as error:
        return f"; the build's log cannot be written to {path} ({error.strerror})"
    return f"; the build's log is in {path}"
