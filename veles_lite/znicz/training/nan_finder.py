"""Finds the unit in which a NaN or an infinity first appeared, for the evaluator's error message.

The host fetches a NaN loss many steps late, when NaN has spread to every weight. So in the first step whose
loss is not finite, the device itself scans the net's arrays, and notes which of them are not finite either.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from veles_lite.kernels import Kernel, Program
from veles_lite.memory import Array, aligned_zeros
from veles_lite.units import Unit
from veles_lite.znicz.compute.bundles import member_macros, most_members
from veles_lite.znicz.forward_base import Forward

if TYPE_CHECKING:
    from veles_lite.znicz.training.evaluator_base import EvaluatorBase

#: How many arrays one launch watches on a CPU. Further arguments cost more than a second launch.
_CPU_ARRAYS_PER_LAUNCH = 32
#: The size of the one work-group that scans the arrays on a GPU.
_GPU_ITEMS = 256
_OPENING = "The first unit whose output went bad is"
#: The arrays that have a row for each sample. Only the rows that hold samples are scanned.
_PER_SAMPLE_ARRAYS = ("minibatch_data", "minibatch_targets", "output")


class _Watched(NamedTuple):
    """An array that is watched, with its unit and the name of the attribute."""

    unit: Unit
    name: str
    array: Array
    #: The layers just before `unit` whose outputs cannot be scanned, because their memory has been reused.
    overwritten_before: tuple[Unit, ...] = ()


class _Finding(NamedTuple):
    """What one process saw in its first bad step. Findings sort with the earliest first."""

    step: int
    #: The position of the first bad array among the watched ones.
    position: int
    message: str


class NanFinder:
    """Watches the arrays around an evaluator, which calls `scan` after each of its runs."""

    def __init__(self, evaluator: EvaluatorBase) -> None:
        self._evaluator = evaluator
        self._steps = 0
        #: On NumPy: the first bad step, and the indices of the watched arrays that were bad in it.
        self._found: tuple[int, list[int]] | None = None
        self._watched = list(_arrays_to_watch(evaluator))
        self._launches: list[tuple[Kernel, Array]] = []
        if evaluator.device.backend == "ocl":
            # Arrays that exist only on the host are not watched, since that would upload them.
            self._watched = [each for each in self._watched if each.array.device is evaluator.device]
            capacity = _arrays_per_launch(evaluator)
            starts = range(0, len(self._watched), capacity)
            self._launches = [
                self._bind(self._watched[start : start + capacity], capacity) for start in starts
            ]

    def scan(self, slot: int, rows: int) -> None:
        """Scan the arrays if this step's loss is bad. Its records are at `slot`, for `rows` samples."""
        self._steps = self._steps % (2**31 - 1) + 1  # The kernel takes an int32, in which 0 means no finding.
        for kernel, _ in self._launches:
            kernel(self._steps, slot, rows)
        evaluator = self._evaluator
        if evaluator.device.backend == "ocl" or self._found or np.isfinite(evaluator.records_[slot]).all():
            return
        values = (
            array[:rows] if name in _PER_SAMPLE_ARRAYS else array.mem for _, name, array, _ in self._watched
        )
        self._found = self._steps, [n for n, held in enumerate(values) if not np.isfinite(held).all()]

    def diagnose(self) -> str:
        """Return a sentence about the first bad step, and start afresh. All processes must call this."""
        step, bad = self._take_findings() or (0, [])
        finding = None
        if bad:
            finding = _Finding(step, bad[0], self._describe([self._watched[index] for index in bad]))
        if findings := [each for each in self._evaluator.peers.gather(finding) if each]:
            return min(findings).message
        return f"{_OPENING} {self._evaluator}: all layers were still finite."

    def _bind(self, watched: list[_Watched], capacity: int) -> tuple[Kernel, Array]:
        """Return the launch that scans `watched`, and the Array in which it notes its findings."""
        evaluator = self._evaluator
        kernel = evaluator.nan_scan_program_.kernel("find_nan")
        items = 1 if evaluator.device.profile == "cpu" else min(_GPU_ITEMS, kernel.max_group_size)
        # An array with a row for each sample has the extent (row length, 1), and any other has (size, 0).
        extents = aligned_zeros((capacity, 2), np.int32)
        for index, (_, name, array, _) in enumerate(watched):
            extents[index] = (array.sample_size, 1) if name in _PER_SAMPLE_ARRAYS else (array.size, 0)
        # Each work-item notes the number of the bad step, and then a flag for each array.
        findings, records = Array(aligned_zeros((items, 1 + capacity), np.int32)), evaluator.records_
        arrays = [each.array for each in watched] + [None] * (capacity - len(watched))
        kernel.over([items], [items]).bind_last(
            records.sample_size, records, Array(extents), findings, *arrays
        )
        return kernel, findings

    def _take_findings(self) -> tuple[int, list[int]] | None:
        """Return the first bad step and the indices of the arrays that were bad in it, and forget them."""
        found, self._found = self._found, None
        if not self._launches:
            return found
        rows = np.array([findings.mem.max(axis=0) for _, findings in self._launches])
        for _, findings in self._launches:
            findings.assign(0)
        step, flags = rows[0, 0], rows[:, 1:]
        return int(step), np.flatnonzero(flags).tolist()

    @staticmethod
    def _describe(bad: list[_Watched]) -> str:
        """Return a sentence that blames the first of the `bad` arrays."""
        unit, name, _, overwritten_before = bad[0]
        if name.startswith(("err_", "gradient_")):
            return f"{_OPENING} {unit}: its {name}, in the backward pass before."
        if name == "output" and overwritten_before:
            *earlier, last = (*overwritten_before, unit)
            return (
                f"{_OPENING} {', '.join(map(str, earlier))} or {last}. "
                'With keep="all" each output is kept, and tells which.'
            )
        if name == "output":
            return f"{_OPENING} {unit}, whose input was still finite."
        if name not in _PER_SAMPLE_ARRAYS:
            first = next((each.unit for each in bad if each.name == "output"), unit)
            return f"{_OPENING} {first}; the {name} of {unit.name!r} had gone bad before the step."
        return f"{_OPENING} {unit}: its {name} held NaN or infinity."


def build_scan_program(evaluator: EvaluatorBase) -> Program:
    """Build the kernel that scans arrays. This happens at `initialize`, so that no step compiles."""
    capacity = _arrays_per_launch(evaluator)
    return evaluator.build_extra_program(
        "nan_finder", {"WATCHED": capacity, **member_macros({"values": False}, ["values"], capacity)}
    )


def _arrays_per_launch(evaluator: EvaluatorBase) -> int:
    return _CPU_ARRAYS_PER_LAUNCH if evaluator.device.profile == "cpu" else most_members(evaluator.device, 1)


def _arrays_to_watch(evaluator: EvaluatorBase) -> Iterator[_Watched]:
    """Yield the arrays that lead to the loss, in the order in which they were written."""
    top = evaluator.workflow
    while top is not None and top.workflow is not None:
        top = top.workflow
    units = [] if top is None else list(top.walk_in_order())
    if evaluator not in units:
        return
    index, rows = units.index(evaluator), len(evaluator.output)
    # The gradient units still hold what they wrote in the step before.
    wanted = [(unit, ["err_input", *_gradient_names(unit)]) for unit in units[index + 1 :]]
    wanted += [(unit, [*getattr(unit, "PARAMETERS", ()), *_PER_SAMPLE_ARRAYS]) for unit in units[:index]]
    seen = set()
    # An array whose memory is reused before the loss cannot be scanned. For each such array, these are the
    # layers that may have put a NaN into it. They become suspects with the next output that can be scanned.
    overwritten: dict[Array, tuple[Unit, ...]] = {}
    for unit, names in wanted:
        for name in (name for name in names if name not in unit.data_links):
            array = getattr(unit, name, None)
            if not (isinstance(array, Array) and array and array.dtype == evaluator.output.dtype):
                continue
            if id(array) in seen or (name in _PER_SAMPLE_ARRAYS and len(array) != rows):
                continue
            # The loss's own gradient, and any view of it, is written after the loss and cannot be its cause.
            if evaluator.err_output in (array, array.owner):
                continue
            seen.add(id(array))
            overwritten_before: tuple[Unit, ...] = ()
            if overwritten and isinstance(unit, Forward) and name == "output":
                earlier = (layer for x in unit.input_arrays() for layer in overwritten.get(x, ()))
                overwritten_before = tuple(dict.fromkeys(earlier))
            if array.lease is None:  # Only an array that shares its memory with others has a lease.
                yield _Watched(unit, name, array, overwritten_before)
            elif array.lease.is_live_at(evaluator):
                yield _Watched(unit, name, array.view(array.shape), overwritten_before)
            else:
                overwritten[array] = (*overwritten_before, unit)


def _gradient_names(unit: Unit) -> list[str]:
    """Return the names of the unit's gradients, except the bias's.

    If the bias's gradient is not finite, then neither is that of the weights.
    """
    return [f"gradient_{name}" for name in getattr(unit, "PARAMETERS", ()) if name != "bias"]
