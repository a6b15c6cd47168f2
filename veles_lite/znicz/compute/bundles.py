"""The host's side of ``ocl/common/bundles.cl``: one launch over many arrays."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from veles_lite.accelerated_units import AcceleratedUnit
from veles_lite.backends import OpenCLDevice
from veles_lite.kernels import Kernel
from veles_lite.memory import Array
from veles_lite.support.arithmetic import ceil_div, round_up

#: A few arrays of one length. All but the first may be missing.
Member = tuple[Array | None, ...]
_PIECE = 4096
#: The bytes that are left for a kernel's own arguments. The members are rounded up, to share builds.
_OWN_BYTES, _STEP = 256, 4
#: Some drivers name far larger limits, which would only slow their compilers down.
_MOST_BYTES = 4096


class Bundles:
    """A kernel of the file `stem` over `members`, in as few launches as can take their arguments.

    `columns` names a member's arrays, each with whether the kernel writes it.
    """

    def __init__(
        self,
        unit: AcceleratedUnit,
        stem: str,
        name: str,
        columns: Mapping[str, bool],
        members: Sequence[Member],
        defines: Mapping[str, Any] | None = None,
    ) -> None:
        used = [place for place in range(len(columns)) if any(each[place] is not None for each in members)]
        names = [list(columns)[place] for place in used]
        room = min(most_members(unit.device, len(used)), round_up(len(members), _STEP))
        dtype = _first(members[0]).dtype
        holes = {**member_holes(columns, names, room), "WIDTH": unit.device.lanes(dtype), **(defines or {})}
        program = unit.build_program(holes, dtype=dtype, sources=[stem])
        self._kernels: list[Kernel] = []
        self.piece_count = 0
        for first in range(0, len(members), room):
            some = members[first : first + room]
            lengths = [_first(member).size for member in some]
            pieces = [
                (n, at, min(at + _PIECE, end))
                for n, end in enumerate(lengths)
                for at in range(0, end, _PIECE)
            ]
            arrays = [member[place] for member in some for place in used]
            arrays += [None] * (room * len(used) - len(arrays))
            kernel = program.kernel(name).in_groups(len(pieces), ceil_div(sum(lengths), len(pieces)))
            kernel.bind_last(first, self.piece_count, len(pieces), Array(np.array(pieces, np.int32)), *arrays)
            self._kernels.append(kernel)
            self.piece_count += len(pieces)

    def __call__(self, *arguments: Any) -> None:
        for kernel in self._kernels:
            kernel(*arguments)


def most_members(device: OpenCLDevice, arrays_each: int) -> int:
    """As many as one launch can take."""
    return (min(device.argument_bytes, _MOST_BYTES) - _OWN_BYTES) // (8 * arrays_each * _STEP) * _STEP


def member_holes(columns: Mapping[str, bool], used: Sequence[str], count: int) -> dict[str, str]:
    """For `count` members. The `columns` that are not `used` stay null."""
    types = {
        name: f"__global {'' if is_written else 'const '}dtype *" for name, is_written in columns.items()
    }
    choices = (f"case {n}: {' '.join(f'{name} = {name}{n};' for name in used)} break;" for n in range(count))
    return {
        "MEMBERS": ", ".join(f"{types[name]}{name}{n}" for n in range(count) for name in used),
        "ARRAYS": " ".join(f"{kind}{name} = 0;" for name, kind in types.items()),
        "CHOICES": " ".join(choices),
    }


def _first(member: Member) -> Array:
    return next(array for array in member if array is not None)
