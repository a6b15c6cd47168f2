"""The kernel launches of an updater. Each one handles as many tensors as it can."""

from __future__ import annotations

import functools
import struct
from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from veles_lite.accelerated_units import AcceleratedUnit
from veles_lite.kernels import Kernel
from veles_lite.memory import Array, aligned_zeros
from veles_lite.znicz.compute.bundles import Bundles, Member
from veles_lite.znicz.compute.update.rule import Rule, Step
from veles_lite.znicz.compute.update.tensors import Tensor

_SLOTS = ("first_moment", "second_moment", "filtered")
#: The arrays that the update kernel takes for each tensor, and whether it writes them.
_COLUMNS = {"value": True, "gradient": False, "penalty": False} | dict.fromkeys(_SLOTS, True)
Tensors = tuple[Tensor, ...]


class Launches:
    """An updater's kernels. They are bound when needed, since settings and frozen layers change in a run."""

    def __init__(self, unit: AcceleratedUnit, dtype: np.dtype, clipping: Array | None) -> None:
        self._unit, self._dtype, self._clipping = unit, dtype, clipping
        self._pack_step = struct.Struct(f"{len(Step._fields)}{dtype.char}").pack
        self._adders = functools.lru_cache(1)(self._bind_adders)
        self._norm = functools.lru_cache(1)(self._bind_norm)
        self._orthogonality = functools.cache(self._bind_orthogonality)
        self._updates: dict[tuple[Member, ...], tuple[Bundles, list[Rule], Array]] = {}

    def prepare_sums(self, tensors: Tensors) -> None:
        """Build the kernels that add gradients up and measure their norm, without launching them."""
        self._adders(tensors)
        if self._clipping and tensors:
            self._norm(tensors)

    def add_gradients(self, tensors: Tensors, fresh: bool, share: float) -> None:
        """Add `share` times each gradient to its tensor's total, which starts from zero if it is `fresh`."""
        for turn, add in enumerate(self._adders(tensors)):
            add(fresh and turn == 0, share)

    def measure_norm(self, tensors: Tensors, gradient_scale: float, limit: float) -> None:
        """Write the norm of all gradients, and the factor that clips it to `limit`, on the device."""
        sum_squares, squares, measure = self._norm(tensors)
        sum_squares(squares)
        measure(gradient_scale, limit)

    def update(self, steps: Iterable[tuple[Tensor, Step]]) -> None:
        """Apply its step to each tensor."""
        for step, tensors, launch, rules in self.prepare(steps):
            for tensor in tensors:
                if tensor.factor_ortho:
                    self._orthogonality(tensor)[0](tensor.factor_ortho)
            launch(self._pack_step(*step), rules, self._clipping)

    def prepare(
        self, steps: Iterable[tuple[Tensor, Step]]
    ) -> list[tuple[Step, list[Tensor], Bundles, Array]]:
        """Return a launch and a table of rules for each group of tensors with one step, usually all."""
        alike = defaultdict(list)
        for tensor, step in steps:
            alike[step].append(tensor)
        known, self._updates, launches = self._updates, {}, []
        for step, tensors in alike.items():
            members, rules = tuple(map(self._member, tensors)), [tensor.rule for tensor in tensors]
            launch, tabled, table = known.get(members) or (
                Bundles(self._unit, "update", "update", _COLUMNS, members),
                [],
                Array(),
            )
            if rules != tabled:  # Writing to the old table would wait for the device.
                table = Array(np.array(rules, self._dtype))
            self._updates[members] = launch, rules, table
            launches.append((step, tensors, launch, table))
        return launches

    def _member(self, tensor: Tensor) -> Member:
        penalty = self._orthogonality(tensor)[1] if tensor.factor_ortho else None
        return (tensor.value, tensor.gradient, penalty, *map(tensor.slots.get, _SLOTS))

    def _bind_orthogonality(self, tensor: Tensor) -> tuple[Kernel, Array]:
        weights, penalty = tensor.value, Array(aligned_zeros(tensor.value.shape, self._dtype))
        rows, columns = len(weights), weights.sample_size
        width = self._unit.device.lanes(self._dtype, columns)
        program = self._unit.build_program({"WIDTH": width}, dtype=self._dtype, sources=["orthogonality"])
        kernel = program.kernel("orthogonality").spread(columns // width, width * rows)
        return kernel.bind_last(rows, columns, weights, penalty), penalty

    def _bind_adders(self, tensors: Tensors) -> list[Bundles]:
        """Return the launches that add to the totals. Tied layers share a total, so they take turns."""
        turns = defaultdict(list)
        for tensor in tensors:
            for turn, gradient in enumerate(tensor.gradients if tensor.total else ()):
                turns[turn].append((gradient, tensor.total))
        columns = {"gradient": False, "total": True}
        return [
            Bundles(self._unit, "gradient_sums", "add_gradients", columns, members, {"ADDS": True})
            for members in turns.values()
        ]

    def _bind_norm(self, tensors: Tensors) -> tuple[Bundles, Array, Kernel]:
        members = [(tensor.gradient,) for tensor in tensors]
        sums = Bundles(
            self._unit, "gradient_sums", "sum_squares", {"gradient": False}, members, {"ADDS": False}
        )
        squares = Array(aligned_zeros(sums.piece_count, self._dtype))
        measure = self._unit.get_kernel("measure_norm").in_groups(1, len(squares))
        return sums, squares, measure.bind_last(len(squares), squares, self._clipping)
