"""The plan of one pass through a net, as plain data that can be printed and compared.

`veles_lite.net.planner` works a plan out, and has the units carry it out. A buffer is a layer's output, or
the gradient of the loss with respect to one. Parameters and the kernels' scratch memory are not planned.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from veles_lite.error import ConfigError
from veles_lite.support.spelling import nearest_hint

__all__ = ["Buffer", "Fused", "Plan", "Step"]


@dataclass(frozen=True)
class Step:
    """One run of a unit, with the names of the buffers that it reads and writes once it has been fused."""

    unit: str
    #: The unit's ``step_phase``, such as ``"forward"``, ``"backward"`` or ``"update"``.
    phase: str
    reads: tuple[str, ...] = ()
    writes: tuple[str, ...] = ()
    #: Whether the unit declares its reads and writes. If it does not, `reads` lists the buffers that it is
    #: linked to, and each of them is pinned: it gets memory of its own.
    is_declared: bool = True
    #: Whether this is a layer's second run, which writes its output again for the backward pass.
    recomputes: bool = False


@dataclass(frozen=True)
class Fused:
    """Work on one buffer that has moved between the unit that writes it and the units that read it.

    - ``"inline"``: the readers compute the buffer's values as they need them, so it is never stored.
    - ``"sums"``: the writer adds up each channel as it stores the buffer, which saves the reader a read.
    - ``"residual"``: the writer does the reader's residual addition, and stores only the total.
    """

    kind: Literal["inline", "sums", "residual"]
    buffer: str
    writer: str
    readers: tuple[str, ...]

    def __str__(self) -> str:
        readers = " and ".join(self.readers)
        if self.kind == "inline":
            return f"{self.buffer} is computed inside {readers}"
        if self.kind == "sums":
            return f"{self.writer} sums the channels of {self.buffer} for {readers}"
        return f"{self.writer} does the addition of {readers}"


@dataclass(frozen=True)
class Buffer:
    """A buffer's memory and lifetime. Its name is that of a unit and an attribute, as in ``conv.output``."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    #: The ranges of steps in which its values are needed. A recomputed buffer has two, and a buffer that is
    #: fused away has none.
    live: tuple[range, ...]
    #: The number of its block of the arena, or None if it is pinned, and so has memory of its own.
    block: int | None = None
    #: The byte of that block at which it starts.
    offset: int = 0
    #: The name of the input that this buffer overwrites in place, if any.
    in_place_of: str | None = None

    @property
    def nbytes(self) -> int:
        """The size of the buffer in bytes."""
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize

    @property
    def is_pinned(self) -> bool:
        """Whether the buffer has memory of its own, so that it can be read at any time."""
        return self.block is None


@dataclass(frozen=True, repr=False)
class Plan:
    """The steps of a pass in running order, the fusions between them, and the memory of their buffers."""

    steps: tuple[Step, ...]
    fusions: tuple[Fused, ...]
    buffers: tuple[Buffer, ...]
    #: The size in bytes of each block of the arena. There is one, unless the buffers differ in type or the
    #: device cannot allocate so much at once.
    blocks: tuple[int, ...]

    @property
    def arena_bytes(self) -> int:
        """The size of the memory that the buffers share."""
        return sum(self.blocks)

    @property
    def pinned_bytes(self) -> int:
        """The total size of the buffers that have memory of their own."""
        return sum(buffer.nbytes for buffer in self.buffers if buffer.is_pinned)

    def step(self, unit: str) -> Step:
        """Return the first step of the unit with this name."""
        return self.steps[_index_of(unit, [step.unit for step in self.steps], "step")]

    def buffer(self, name: str) -> Buffer:
        """Return the buffer with this name."""
        return self.buffers[_index_of(name, [buffer.name for buffer in self.buffers], "buffer")]

    def __repr__(self) -> str:
        return f"<Plan of {len(self.steps)} steps, {len(self.fusions)} fusions, {self.arena_bytes:,} bytes>"

    def __str__(self) -> str:
        steps = (_step_row(number, step) for number, step in enumerate(self.steps))
        buffers = (_buffer_row(buffer, len(self.blocks) > 1) for buffer in self.buffers)
        lines = _table(("Step", "Phase", "Unit", "Reads", "Writes"), filter(None, steps))
        if self.fusions:
            lines += ["", "Fusions", *(f"  {fused}" for fused in self.fusions)]
        lines += ["", *_table(("Buffer", "Shape", "Bytes", "Live in steps", "Memory"), buffers), ""]
        total = sum(buffer.nbytes for buffer in self.buffers if not buffer.is_pinned)
        lines.append(
            f"The arena has {self.arena_bytes:,} bytes for buffers of {total:,}. "
            f"Pinned buffers take {self.pinned_bytes:,}."
        )
        return "\n".join(lines)


def _index_of(name: str, names: list[str], noun: str) -> int:
    if name not in names:
        raise ConfigError(f"The plan has no {noun} {name!r}. {nearest_hint(name, names)}")
    return names.index(name)


def _step_row(number: int, step: Step) -> tuple[str, ...] | None:
    """Return the cells of a step, or None for a unit that has nothing to do with any buffer."""
    if not (step.is_declared or step.reads):
        return None
    unit = f"{step.unit} (recomputed)" if step.recomputes else step.unit
    writes = ", ".join(step.writes) if step.is_declared else "(not declared)"
    return str(number), step.phase, unit, ", ".join(step.reads) or "-", writes or "-"


def _buffer_row(buffer: Buffer, shows_block: bool) -> tuple[str, ...]:
    if buffer.is_pinned:
        memory = "pinned"
    elif not buffer.live:
        memory = "fused away"
    else:
        memory = f"block {buffer.block} at {buffer.offset:,}" if shows_block else f"at {buffer.offset:,}"
        if buffer.in_place_of is not None:
            memory += f", in place of {buffer.in_place_of}"
    live = ", ".join(f"{span[0]}-{span[-1]}" if len(span) > 1 else str(span[0]) for span in buffer.live)
    return buffer.name, "x".join(map(str, buffer.shape)), f"{buffer.nbytes:,}", live or "-", memory


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> list[str]:
    lines = [header, *rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return ["  ".join(map(str.ljust, line, widths)).rstrip() for line in lines]
