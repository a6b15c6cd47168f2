"""Turns a lack of memory into a message that names the settings to lower."""

from __future__ import annotations

import contextlib
import errno
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from veles_lite.error import ConfigError, UserError

#: The settings by which memory grows, and their options in the commands that have no workflow file.
OPTIONS = {"image_size": "--size", "batch_size": "--batch-size"}


@contextlib.contextmanager
def explained(remedy: Callable[[], str]) -> Iterator[None]:
    """`remedy` is asked only once memory has run out, or an array is beyond what a device can hold."""
    try:
        yield
    except Exception as error:
        if not _is_lack_of_memory(error):
            raise
        detail = f" ({error!s:.200})" if str(error) else ""
        said = str(error) if isinstance(error, UserError) else f"There is not enough memory{detail}."
        # Without a cause, it is not explained a second time.
        raise ConfigError(f"{said} {remedy()}".strip()) from None


def lower_options(arguments: Mapping[str, Any]) -> str:
    """The remedy for a command with these `arguments`."""
    named = [option for name, option in OPTIONS.items() if name in arguments]
    return f"Lower {' or '.join(named)}." if named else ""


def lower_settings(settings: Mapping[str, Any]) -> str:
    """The remedy for a run with these `settings`, by their paths."""
    named = [
        f"{path} (now {value})"
        for path, value in settings.items()
        if path.endswith(tuple(OPTIONS)) and value is not None
    ]
    return f"Lower {' or '.join(named) or 'minibatch_size or image_size'}, or make the net smaller."


def _is_lack_of_memory(error: BaseException | None) -> bool:
    if error is None:
        return False
    if (opencl := sys.modules.get("pyopencl")) and isinstance(error, opencl.Error):
        return isinstance(error, opencl.MemoryError) or "OUT_OF_HOST_MEMORY" in str(error)
    is_lack = isinstance(error, MemoryError) or (isinstance(error, OSError) and error.errno == errno.ENOMEM)
    return is_lack or _is_lack_of_memory(error.__cause__)
