"""What all operations share: where they run, their layout, and arguments in PyTorch's form."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from veles_lite.backends import Device, NumpyDevice, device_from
from veles_lite.config import root
from veles_lite.error import BadFormatError, ConfigError
from veles_lite.functional.call import Call
from veles_lite.memory import Array
from veles_lite.support.spelling import nearest_hint
from veles_lite.znicz.forward_base import whole_numbers

Tensor = np.ndarray | Array
Pair = int | Sequence[int]
Padding = int | Sequence[int] | Sequence[Sequence[int]]
Place = Device | str | None

_LAYOUTS = ("NCHW", "NHWC")
_NUMPY = NumpyDevice()


class Operation:
    """An operation's settings. `forward` remembers its operands, without copying them, for `backward`."""

    NAME: ClassVar[str]

    def __init__(self, layout: str, device: Place, stream: Device | None) -> None:
        if layout not in _LAYOUTS:
            raise BadFormatError(f"{self.NAME} has no layout {layout!r}. {nearest_hint(layout, _LAYOUTS)}")
        self._layout, self._device = layout, _chosen_device(device, stream)
        self._operands: tuple[Any, ...] | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """The same as `forward`."""
        return self.forward(*args, **kwargs)  # type: ignore[attr-defined]

    def _call(self, input: Any) -> Call:
        device = self._device or (isinstance(input, Array) and input.device)
        device = device_from(device or _named_device(root.common.engine.backend))
        return Call(self.NAME, _NUMPY if isinstance(device, NumpyDevice) else device, self._layout, input)

    def _last_operands(self) -> tuple[Any, ...]:
        if self._operands is None:
            raise ConfigError(
                f"{type(self).__name__}.backward needs the input: pass it, or call forward first."
            )
        return self._operands

    def _xy(self, name: str, value: Any, least: int = 1) -> tuple[int, ...]:
        """From one number or (height, width) to the units' (x, y)."""
        if isinstance(value, tuple | list) and len(value) == 1:
            value = value[0]
        return whole_numbers(self.NAME, name, value, 2, least)[::-1]

    def _sides(self, padding: Any) -> tuple[int, ...]:
        """From any form of padding to the units' (left, top, right, bottom)."""
        if not (isinstance(padding, tuple | list) and len(padding) == 2):
            return self._xy("padding", padding, least=0) * 2
        (top, bottom), (left, right) = (whole_numbers(self.NAME, "padding", side, 2, 0) for side in padding)
        return left, top, right, bottom


def _chosen_device(device: Place, stream: Device | None) -> Device | None:
    if not isinstance(stream, Device | None):
        raise ConfigError(f"A stream comes from device.stream(); {stream!r} is none.")
    if not isinstance(device, Place):
        raise ConfigError(f"A device is 'numpy', 'ocl', 'ocl:PLATFORM:DEVICE' or a Device, not {device!r}.")
    if device == "ocl" and stream is not None and stream.backend == "ocl":
        return stream
    named = _named_device(device) if isinstance(device, str) else device
    if named and stream and getattr(named, "context", None) is not getattr(stream, "context", None):
        raise ConfigError(f"The stream belongs to {stream}, not to {named}.")
    return stream or named


_named_device = functools.lru_cache(maxsize=16)(device_from)
