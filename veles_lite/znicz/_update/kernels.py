"""The launches of ``ocl/update.cl``, with their arguments bound."""

from __future__ import annotations

import struct
from typing import Any

from veles_lite.kernels import Kernel, Program
from veles_lite.memory import Array, aligned_zeros
from veles_lite.znicz._update.rule import Rule, Step
from veles_lite.znicz._update.tensors import LayerTensors, Tensor

NORM_GROUP = 64
_GPU_PARTIAL_SUMS = 8192
_SLOT_ORDER = ("first_moment", "second_moment", "filtered")


def _bound(program: Program, name: str, first: int, *arguments: Any) -> Kernel:
    kernel = program.kernel(name)
    for index, value in enumerate(arguments, first):
        kernel.set_arg(index, value)
    return kernel


def _spread(kernel: Kernel, program: Program, length: int, depth: int = 1) -> Kernel:
    width = program.device.vector_width(program.dtype)
    return kernel.spread(-(-length // width), width * depth)


class LayerUpdate:
    """Updates a layer's parameters, two in a launch."""

    _updates: list[tuple[Kernel, list[Tensor]]]
    _packed_for: Any

    def __init__(self, program: Program, layer: LayerTensors, clipping: Array | None) -> None:
        self._program, self._layer, self._clipping = program, layer, clipping
        self._pack = struct.Struct(f"{len(Rule._fields) + len(Step._fields)}{program.dtype.char}").pack
        self._bind()

    def __call__(self, number: int, gradient_scale: float, clip_value: float) -> None:
        unit = self._layer.unit
        if self._layer.follow_settings():
            self._bind()
        changing = unit.rate_factor, unit.rate_factor_bias, gradient_scale, clip_value, number
        if changing != self._packed_for:
            self._packed_for = changing
            for kernel, pair in self._updates:
                for index, tensor in enumerate(pair):
                    step = tensor.step(number, gradient_scale, clip_value)
                    kernel.set_arg(index, self._pack(*tensor.rule, *step))
        if self._orthogonality is not None:
            self._orthogonality()
        for kernel, _ in self._updates:
            kernel()

    def _bind(self) -> None:
        self._packed_for = None
        self._orthogonality: Kernel | None = None
        tensors = self._layer.tensors
        pairs = (tensors[start : start + 2] for start in range(0, len(tensors), 2))
        self._updates = [(self._kernel_for(pair), pair) for pair in pairs]

    def _kernel_for(self, pair: list[Tensor]) -> Kernel:
        arguments: list[Any] = []
        for tensor in pair:
            slots = map(tensor.slots.get, _SLOT_ORDER)
            arguments += [tensor.value.size, tensor.value, tensor.gradient, self._penalty(tensor), *slots]
        if len(pair) == 1:
            arguments += [0] + [None] * (len(arguments) - 1)
        unused_rule = self._pack(*pair[0].rule, *pair[0].step(1, 1, 0))
        kernel = _bound(self._program, "update", 1, unused_rule, self._clipping, *arguments)
        return _spread(kernel, self._program, max(tensor.value.size for tensor in pair))

    def _penalty(self, tensor: Tensor) -> Array | None:
        if not tensor.factor_ortho:
            return None
        weights, penalty = tensor.value, Array(aligned_zeros(tensor.value.shape, tensor.value.dtype))
        rows, columns = len(weights), weights.sample_size
        kernel = _bound(
            self._program, "orthogonality", 0, tensor.factor_ortho, rows, columns, weights, penalty
        )
        self._orthogonality = _spread(kernel, self._program, columns, rows)
        return penalty


class GradientSums:
    """Adds gradients to their tensors' totals."""

    def __init__(self, program: Program, tensors: list[Tensor]) -> None:
        self._launches = []
        for tensor in tensors:
            for index, gradient in enumerate(tensor.gradients):
                kernel = _bound(program, "add_gradient", 2, gradient.size, gradient, tensor.total)
                self._launches.append((tensor, index == 0, _spread(kernel, program, gradient.size)))

    def __call__(self, fresh: bool, share: float) -> None:
        for tensor, is_first, kernel in self._launches:
            if not tensor.waits:
                kernel(fresh and is_first, share)


class GradientNorm:
    """Writes the norm of all gradients, and the factor that caps it, to `clipping`."""

    def __init__(self, program: Program, tensors: list[Tensor], clipping: Array) -> None:
        partial, parts = Array(), 1
        self._squares = []
        for tensor in tensors:
            size = tensor.gradient.size
            kernel = _bound(program, "add_squares", 0, size, tensor.gradient, partial)
            _spread(
                kernel, program, min(size, _GPU_PARTIAL_SUMS) if program.device.profile == "gpu" else size
            )
            parts = max((parts, *(kernel.global_size or ())))
            self._squares.append((tensor, kernel))
        partial.reset(aligned_zeros(parts, program.dtype))
        self._measure = _bound(program, "measure_norm", 2, parts, partial, clipping)
        group = min(NORM_GROUP, self._measure.max_group_size) if program.device.profile == "gpu" else 1
        self._measure.over([group], [group])

    def __call__(self, gradient_scale: float, limit: float) -> None:
        for tensor, kernel in self._squares:
            if not tensor.waits:
                kernel()
        self._measure(gradient_scale, limit)
