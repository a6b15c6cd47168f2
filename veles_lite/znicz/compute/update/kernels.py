"""The OpenCL side of the ``Updater`` unit: it accumulates gradients, measures their norm, and updates.

A net has many small parameters, and a launch for each would take longer than the arithmetic. So each kernel
handles many tensors in one launch, through `Bundles`.
"""

from __future__ import annotations

import functools
import struct
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from veles_lite.accelerated_units import AcceleratedUnit
from veles_lite.kernels import Kernel
from veles_lite.memory import Array, aligned_zeros
from veles_lite.znicz.compute.bundles import READ, WRITTEN, Bundles, Member
from veles_lite.znicz.compute.update.rule import Rule, Step
from veles_lite.znicz.compute.update.tensors import Tensor

#: The optimizer's state arrays, which `rule.slots_of` describes.
_SLOTS = ("first_moment", "second_moment", "filtered")
#: The arrays that the update kernel takes for each tensor, in the order of `Launches._arrays_of`.
_UPDATE_ARRAYS = {"value": WRITTEN, "gradient": READ, "penalty": READ} | dict.fromkeys(_SLOTS, WRITTEN)
Tensors = tuple[Tensor, ...]


class _GroupUpdate(NamedTuple):
    """The update kernel for a group of tensors, with the rule of each tensor."""

    launch: Bundles
    rules: list[Rule]
    #: The same rules as an Array, for the kernel to read.
    rule_table: Array


class _Orthogonality(NamedTuple):
    """The kernel for one tensor's ``factor_ortho``, and the term that it computes for the gradient."""

    launch: Kernel
    penalty: Array


class Launches:
    """An updater's kernels. They are bound on demand, since settings and frozen layers change during a run.

    `clipping` receives the gradients' norm and the factor that clips it. It is None if no norm is needed.
    """

    def __init__(self, unit: AcceleratedUnit, dtype: np.dtype, clipping: Array | None) -> None:
        self._unit, self._dtype, self._clipping = unit, dtype, clipping
        # A `Step` goes to the kernel by value, as the bytes of a C struct.
        self._pack_step = struct.Struct(f"{len(Step._fields)}{dtype.char}").pack
        # These two are bound again only when the set of tensors changes, as when a layer is unfrozen.
        self._accumulators = functools.lru_cache(maxsize=1)(self._bind_accumulators)
        self._norm_kernels = functools.lru_cache(maxsize=1)(self._bind_norm_kernels)
        self._orthogonality = functools.cache(self._bind_orthogonality)
        #: The kernels of the last update, by the Arrays that are bound to them.
        self._updates: dict[tuple[Member, ...], _GroupUpdate] = {}

    def prepare_sums(self, tensors: Tensors) -> None:
        """Build the kernels that add gradients up and measure their norm, without launching them."""
        self._accumulators(tensors)
        if self._clipping and tensors:
            self._norm_kernels(tensors)

    def add_gradients(self, tensors: Tensors, is_first: bool, weight: float) -> None:
        """Add `weight` times each gradient to its tensor's total. If `is_first`, the total starts at 0."""
        for index, accumulate in enumerate(self._accumulators(tensors)):
            accumulate(is_first and index == 0, weight)

    def measure_norm(self, tensors: Tensors, gradient_scale: float, limit: float) -> None:
        """Write the norm of all gradients, and the factor that clips it to `limit`, on the device."""
        sum_squares, partial_sums, measure = self._norm_kernels(tensors)
        sum_squares(partial_sums)
        measure(gradient_scale, limit)

    def update(self, steps: Iterable[tuple[Tensor, Step]]) -> None:
        """Update each tensor with the coefficients of the `Step` that is paired with it."""
        for step, tensors, group in self.prepare(steps):
            for tensor in tensors:
                if tensor.factor_ortho:
                    self._orthogonality(tensor).launch(tensor.factor_ortho)
            group.launch(self._pack_step(*step), group.rule_table, self._clipping)

    def prepare(self, steps: Iterable[tuple[Tensor, Step]]) -> list[tuple[Step, list[Tensor], _GroupUpdate]]:
        """Group the tensors that have equal steps, and return each group with its kernel.

        Usually all tensors form one group. A group that the last update had too keeps its kernel.
        """
        tensors_by_step = defaultdict(list)
        for tensor, step in steps:
            tensors_by_step[step].append(tensor)
        previous, self._updates = self._updates, {}
        groups = []
        for step, tensors in tensors_by_step.items():
            members = tuple(map(self._arrays_of, tensors))
            rules = [tensor.rule for tensor in tensors]
            group = previous.get(members)
            if group is None:
                launch = Bundles(self._unit, "update", "update", _UPDATE_ARRAYS, members)
                group = _GroupUpdate(launch, rules, Array(np.array(rules, self._dtype)))
            elif rules != group.rules:
                # The table is replaced, because writing into the old one would wait for the device.
                group = _GroupUpdate(group.launch, rules, Array(np.array(rules, self._dtype)))
            self._updates[members] = group
            groups.append((step, tensors, group))
        return groups

    def _arrays_of(self, tensor: Tensor) -> Member:
        """Return the tensor's `_UPDATE_ARRAYS`, with None for those that its settings do not need."""
        penalty = self._orthogonality(tensor).penalty if tensor.factor_ortho else None
        return (tensor.value, tensor.gradient, penalty, *map(tensor.slots.get, _SLOTS))

    def _bind_orthogonality(self, tensor: Tensor) -> _Orthogonality:
        weights, penalty = tensor.value, Array(aligned_zeros(tensor.value.shape, self._dtype))
        rows, columns = len(weights), weights.sample_size
        width = self._unit.device.lanes(self._dtype, columns)
        program = self._unit.build_program({"WIDTH": width}, dtype=self._dtype, sources=["orthogonality"])
        kernel = program.kernel("orthogonality").spread(columns // width, width * rows)
        return _Orthogonality(kernel.bind_last(rows, columns, weights, penalty), penalty)

    def _bind_accumulators(self, tensors: Tensors) -> list[Bundles]:
        """Return the launches that add gradients to the tensors' totals.

        A tensor that several layers use has a gradient from each. One launch must not add two of them to
        the same total at once, so the n-th launch takes the n-th gradient of each tensor.
        """
        members_by_launch = defaultdict(list)
        for tensor in tensors:
            if tensor.total:
                for index, gradient in enumerate(tensor.gradients):
                    members_by_launch[index].append((gradient, tensor.total))
        arrays = {"gradient": READ, "total": WRITTEN}
        return [
            Bundles(self._unit, "gradient_sums", "add_gradients", arrays, members, {"ADDS": True})
            for members in members_by_launch.values()
        ]

    def _bind_norm_kernels(self, tensors: Tensors) -> tuple[Bundles, Array, Kernel]:
        """Return the kernel that sums squares in parts, their Array, and the kernel that adds them."""
        members = [(tensor.gradient,) for tensor in tensors]
        sum_squares = Bundles(
            self._unit, "gradient_sums", "sum_squares", {"gradient": READ}, members, {"ADDS": False}
        )
        partial_sums = Array(aligned_zeros(sum_squares.piece_count, self._dtype))
        # This takes the kernel from the unit's latest program, which `Bundles` has just built.
        measure = self._unit.get_kernel("measure_norm").in_groups(1, len(partial_sums))
        return sum_squares, partial_sums, measure.bind_last(len(partial_sums), partial_sums, self._clipping)
