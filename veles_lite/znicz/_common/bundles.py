"""The host's side of ``ocl/bundles.cl``: one launch over many arrays."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from veles_lite.accelerated_units import AcceleratedUnit
from veles_lite.kernels import Kernel
from veles_lite.memory import Array

#: A few arrays of one length. All but the first may be missing.
Member = Sequence[Array | None]
_PIECE = 4096
#: The bytes that are left for a kernel's own arguments. The members are rounded up, to share builds.
_OWN_BYTES, _STEP = 256, 4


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
        most = (unit.device._argument_bytes - _OWN_BYTES) // (8 * len(columns) * _STEP) * _STEP
        #: Each with the places of its members, and the number of pieces before its own.
        self.launches: list[tuple[Kernel, range, int]] = []
        self.piece_count = 0
        room = min(most, -(-len(members) // _STEP) * _STEP)
        for first in range(0, len(members), most):
            some = members[first : first + most]
            lengths = [member[0].size for member in some if member[0] is not None]
            pieces = [
                (n, at, min(at + _PIECE, end))
                for n, end in enumerate(lengths)
                for at in range(0, end, _PIECE)
            ]
            dtype = next(array.dtype for array in some[0] if array is not None)
            holes = {**_holes(columns, room), "WIDTH": unit.device.vector_width(dtype), **(defines or {})}
            kernel = unit.build_program(holes, dtype=dtype, sources=[stem]).kernel(name)
            if unit.device.profile == "gpu":
                kernel._in_groups(len(pieces), _PIECE)
            else:
                kernel.spread(len(pieces), sum(lengths) // len(pieces) + 1)
            arrays = [array for member in some for array in member] + [None] * len(columns) * (
                room - len(some)
            )
            kernel.bind_last(len(pieces), Array(np.array(pieces, np.int32)), *arrays)
            self.launches.append((kernel, range(first, first + len(some)), self.piece_count))
            self.piece_count += len(pieces)

    def __call__(self, *arguments: Any) -> None:
        for kernel, _, _ in self.launches:
            kernel(*arguments)


def _holes(columns: Mapping[str, bool], count: int) -> dict[str, str]:
    types = {
        name: f"__global {'' if is_written else 'const '}dtype *" for name, is_written in columns.items()
    }
    choices = (f"case {n}: {' '.join(f'{name} = {name}{n};' for name in types)} break;" for n in range(count))
    return {
        "MEMBERS": ", ".join(f"{kind}{name}{n}" for n in range(count) for name, kind in types.items()),
        "ARRAYS": " ".join(f"{kind}{name} = 0;" for name, kind in types.items()),
        "CHOICES": " ".join(choices),
    }
