"""Turns a lack of memory into a message that names the settings to lower."""

from __future__ import annotations

import contextlib
import errno
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from veles_lite.error import ConfigError, UserError

if TYPE_CHECKING:
    from veles_lite.backends import OpenCLDevice
    from veles_lite.units import Unit

#: The settings with which the need for memory grows.
_SIZE_SETTINGS = ("image_size", "batch_size")
#: Training with Adam holds each parameter's value, its gradient and two moments.
_COPIES_OF_A_PARAMETER = 4
#: The share of a card's memory that its driver leaves to programs.
_USABLE_SHARE = 0.85


@contextlib.contextmanager
def explaining_out_of_memory(remedy: Callable[[], str]) -> Iterator[None]:
    """Turn a lack of memory within the block into a `ConfigError` that ends with the advice ``remedy()``."""
    try:
        yield
    except Exception as error:
        if not _is_lack_of_memory(error):
            raise
        detail = f" ({error!s:.200})" if str(error) else ""
        message = str(error) if isinstance(error, UserError) else f"There is not enough memory{detail}."
        # The cause is dropped, so that an outer block of this kind does not add its advice too.
        raise ConfigError(f"{message} {remedy()}".strip()) from None


def settings_to_lower(settings: Mapping[str, Any]) -> str:
    """Return the advice for a run that lacks memory. `settings` maps paths to values."""
    named = [
        f"{path} (now {value})"
        for path, value in settings.items()
        if path.endswith(_SIZE_SETTINGS) and value is not None
    ]
    return f"Lower {' or '.join(named) or 'minibatch_size or image_size'}, or make the net smaller."


def describe_memory_need(device: OpenCLDevice, units: Sequence[Unit]) -> str:
    """Say how much memory a run has asked of an OpenCL device and, if too much, what minibatch would fit."""
    layers = (unit for unit in units if unit.step_phase == "forward")
    parameters = {getattr(unit, name) for unit in layers for name in getattr(unit, "PARAMETERS", ())}
    asked = device.requested_bytes
    # The parameters' memory is fixed. All the rest is assumed to grow in proportion to the minibatch.
    fixed = _COPIES_OF_A_PARAMETER * sum(parameter.nbytes for parameter in parameters if parameter)
    minibatch_size = max((getattr(unit, "max_minibatch_size", 0) for unit in units), default=0)
    message = (
        f"The run asks for {asked / 2**30:.3g} GiB, and {device.name} has {device.memory / 2**30:.3g} GiB."
    )
    usable = _USABLE_SHARE * device.memory
    if asked <= usable:
        return f"{message} Other programs may hold the rest."
    fitting = int(minibatch_size * (usable - fixed) / max(asked - fixed, 1))
    return f"{message} A minibatch of about {fitting} should fit." if fitting > 0 else message


def _is_lack_of_memory(error: BaseException | None) -> bool:
    if error is None:
        return False
    if (opencl := sys.modules.get("pyopencl")) and isinstance(error, opencl.Error):
        # The text matches OUT_OF_HOST_MEMORY and OUT_OF_RESOURCES.
        return isinstance(error, opencl.MemoryError) or "OUT_OF_" in str(error)
    is_lack = isinstance(error, MemoryError) or (isinstance(error, OSError) and error.errno == errno.ENOMEM)
    return is_lack or _is_lack_of_memory(error.__cause__)
