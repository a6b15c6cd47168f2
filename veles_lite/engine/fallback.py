"""The change to the next device when the one that was chosen automatically cannot build our kernels."""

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

#: Only the outermost work starts again, so that all its parts end up on one device.
_may_start_again = contextvars.ContextVar("may_start_again", default=True)


class CompilerRefusal(KernelBuildError):
    """A device's compiler refuses a program of our own files, which is no mistake of the user's."""

    device: OpenCLDevice
    source: str

    def __reduce__(self) -> tuple[object, ...]:
        return KernelBuildError, self.args  # The device stays in its process.


def with_fallback(work: Callable[_P, _T]) -> Callable[_P, _T]:
    """Make `work` start again after a `CompilerRefusal`. It must get its device from `device_from`."""

    @functools.wraps(work)
    def on_first_device_that_builds(*args: _P.args, **kwargs: _P.kwargs) -> _T:
        if not _may_start_again.get():
            return work(*args, **kwargs)
        token = _may_start_again.set(False)
        try:
            while True:
                try:
                    return work(*args, **kwargs)
                except CompilerRefusal as refusal:
                    if not _pass_over(refusal):
                        raise
        finally:
            _may_start_again.reset(token)

    return on_first_device_that_builds


def forbid_fallback() -> None:
    """Turn the fallback off, for a process that trains with others: they would not start again with it."""
    _may_start_again.set(False)


def _pass_over(refusal: CompilerRefusal) -> bool:
    """Rule the refusing device out, and return True, unless the user asked for it or no other is left."""
    device = refusal.device
    if device.choose_again is None or device.spec in discovery.passed_over:
        return False
    fault = f"its compiler refuses our kernels ({discovery.gist_of(str(refusal))}){_save_log(refusal)}"
    discovery.passed_over[device.spec] = fault
    try:
        successor = device.in_use()
    except DeviceNotFoundError:
        del discovery.passed_over[device.spec]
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
