"""Turns a lack of memory into a message that names the settings to lower."""

from __future__ import annotations

import contextlib
import errno
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from veles_lite.error import ConfigError, UserError

#: The settings by which memory grows, and their options in the commands that have no workflow file.
OPTIONS = {"image_size": "--size", "batch_size": "--batch-size"}
#: The value, its gradient and two moments; and what a driver leaves of a card.
_COPIES_OF_A_PARAMETER, _USABLE_SHARE = 4, 0.85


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


def need_of(device: Any, units: Sequence[Any]) -> str:
    """What a run has asked of an OpenCL device, and the minibatch that would fit if it is too much."""
    layers = (unit for unit in units if unit.view_group != "TRAINER")
    parameters = {getattr(unit, name) for unit in layers for name in getattr(unit, "PARAMETERS", ())}
    asked, fixed = device.bytes_asked_for, _COPIES_OF_A_PARAMETER * sum(x.nbytes for x in parameters if x)
    minibatch_size = max((getattr(unit, "max_minibatch_size", 0) for unit in units), default=0)
    said = f"The run asks for {asked / 2**30:.3g} GiB, and {device.name} has {device.memory / 2**30:.3g} GiB."
    room = _USABLE_SHARE * device.memory
    if asked <= room:
        return f"{said} Other programs may hold the rest."
    fitting = int(minibatch_size * (room - fixed) / max(asked - fixed, 1))
    return f"{said} A minibatch of about {fitting} should fit." if fitting > 0 else said


def _is_lack_of_memory(error: BaseException | None) -> bool:
    if error is None:
        return False
    if (opencl := sys.modules.get("pyopencl")) and isinstance(error, opencl.Error):
        return isinstance(error, opencl.MemoryError) or "OUT_OF_" in str(error)  # HOST_MEMORY, or RESOURCES
    is_lack = isinstance(error, MemoryError) or (isinstance(error, OSError) and error.errno == errno.ENOMEM)
    return is_lack or _is_lack_of_memory(error.__cause__)
