"""Launches one kernel over many arrays, such as all parameters of a net; see ``ocl/common/bundles.cl``.

This is what PyTorch calls a multi-tensor or ``foreach`` operation. Each array is an argument of the kernel,
so the kernel's parameter list is generated here.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from veles_lite.accelerated_units import AcceleratedUnit
from veles_lite.backends import OpenCLDevice
from veles_lite.kernels import Kernel
from veles_lite.memory import Array
from veles_lite.support.arithmetic import ceil_div, round_up

#: Arrays of one length that a kernel handles together, such as a parameter and its gradient. All but the
#: first may be None.
Member = tuple[Array | None, ...]
#: These say whether a kernel only reads one of a member's arrays, or writes it too.
READ, WRITTEN = False, True
#: Members are cut into pieces of this many values, so that a large one is shared among the cores.
_PIECE_VALUES = 4096
#: The bytes of a launch's arguments that are left for those other than the members.
_OTHER_ARGUMENT_BYTES = 256
#: Some drivers allow far more bytes of arguments than this, which would only slow their compilers down.
_MOST_ARGUMENT_BYTES = 4096
_POINTER_BYTES = 8
#: A kernel's capacity for members is a multiple of this, so that nets of similar size share a build.
_CAPACITY_STEP = 4


class Bundles:
    """Runs the kernel `name` of the file `source` over `members`, in as few launches as the device allows.

    The members form a table, with a row for each member and a column for each of its arrays. `columns` names
    those arrays, in their order, and marks each as `READ` or `WRITTEN`.
    """

    def __init__(
        self,
        unit: AcceleratedUnit,
        source: str,
        name: str,
        columns: Mapping[str, bool],
        members: Sequence[Member],
        defines: Mapping[str, Any] | None = None,
    ) -> None:
        # A column that is None in all members takes no arguments.
        used = [index for index in range(len(columns)) if any(each[index] is not None for each in members)]
        names = [list(columns)[index] for index in used]
        capacity = min(most_members(unit.device, len(used)), round_up(len(members), _CAPACITY_STEP))
        dtype = _first_array(members[0]).dtype
        macros = {**member_macros(columns, names, capacity), "WIDTH": unit.device.lanes(dtype)}
        program = unit.build_program({**macros, **(defines or {})}, dtype=dtype, sources=[source])
        self._kernels: list[Kernel] = []
        self.piece_count = 0
        for first in range(0, len(members), capacity):
            bundle = members[first : first + capacity]
            lengths = [_first_array(member).size for member in bundle]
            pieces = [
                (number, start, min(start + _PIECE_VALUES, length))
                for number, length in enumerate(lengths)
                for start in range(0, length, _PIECE_VALUES)
            ]
            arrays = [member[index] for member in bundle for index in used]
            arrays += [None] * (capacity * len(used) - len(arrays))
            kernel = program.kernel(name).in_groups(len(pieces), ceil_div(sum(lengths), len(pieces)))
            kernel.bind_last(first, self.piece_count, len(pieces), Array(np.array(pieces, np.int32)), *arrays)
            self._kernels.append(kernel)
            self.piece_count += len(pieces)

    def __call__(self, *arguments: Any) -> None:
        for kernel in self._kernels:
            kernel(*arguments)


def most_members(device: OpenCLDevice, arrays_each: int) -> int:
    """Return how many members of `arrays_each` arrays fit into the arguments of one launch."""
    available = min(device.argument_bytes, _MOST_ARGUMENT_BYTES) - _OTHER_ARGUMENT_BYTES
    return available // (_POINTER_BYTES * arrays_each * _CAPACITY_STEP) * _CAPACITY_STEP


def member_macros(columns: Mapping[str, bool], used: Sequence[str], count: int) -> dict[str, str]:
    """Return the macros of ``bundles.cl`` for `count` members. Columns that are not `used` stay null."""
    types = {
        name: f"__global {'' if is_written else 'const '}dtype *" for name, is_written in columns.items()
    }
    choices = (f"case {n}: {' '.join(f'{name} = {name}{n};' for name in used)} break;" for n in range(count))
    return {
        "MEMBERS": ", ".join(f"{types[name]}{name}{n}" for n in range(count) for name in used),
        "ARRAYS": " ".join(f"{kind}{name} = 0;" for name, kind in types.items()),
        "CHOICES": " ".join(choices),
    }


def _first_array(member: Member) -> Array:
    return next(array for array in member if array is not None)
