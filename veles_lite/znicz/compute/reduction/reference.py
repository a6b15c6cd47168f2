"""What a reduction is, in NumPy."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

#: Each operation, with its name in ONNX.
OPERATORS = {
    "sum": "ReduceSum",
    "mean": "ReduceMean",
    "product": "ReduceProd",
    "max": "ReduceMax",
    "min": "ReduceMin",
    "argmax": "ArgMax",
    "argmin": "ArgMin",
}
TIES = ("share", "first", "last")


class Reduction(NamedTuple):
    operation: str
    #: In rising order, counted from the front.
    axes: tuple[int, ...]
    ties: str

    @property
    def gives_places(self) -> bool:
        return self.operation.startswith("arg")

    @property
    def is_linear(self) -> bool:
        return self.operation in ("sum", "mean")

    def divisor(self, shape: Sequence[int]) -> float:
        return float(math.prod(shape[axis] for axis in self.axes) if self.operation == "mean" else 1)

    @np.errstate(all="ignore")
    def of(self, x: np.ndarray) -> np.ndarray:
        """The result, with its axes kept."""
        if self.is_linear:
            # A float32 sum down an outer axis is not pairwise, and would drift.
            total = x.sum(self.axes, np.float64 if x.dtype.kind == "f" else None, keepdims=True)
            return total / self.divisor(x.shape) if self.operation == "mean" else total
        if self.operation == "product":
            return x.prod(self.axes, keepdims=True)
        return self._winning_place(x) if self.gives_places else self._extreme(x)

    @np.errstate(all="ignore")
    def gradient(self, x: np.ndarray, errors: np.ndarray) -> np.ndarray:
        errors = errors.reshape([1 if axis in self.axes else size for axis, size in enumerate(x.shape)])
        if self.gives_places:
            return np.zeros_like(x)
        if self.is_linear:
            return np.broadcast_to(errors / self.divisor(x.shape), x.shape)
        if self.operation == "product":
            is_zero, factors = x == 0, np.where(x == 0, 1, x)
            others = factors.prod(self.axes, keepdims=True) / factors
            return np.where(is_zero.sum(self.axes, keepdims=True) == is_zero, errors * others, 0)
        wins = self._wins(x) if self.ties == "share" else self._places(x) == self._winning_place(x)
        return np.where(wins, errors / wins.sum(self.axes, keepdims=True), 0)

    def _extreme(self, x: np.ndarray) -> np.ndarray:
        return (np.max if self.operation.endswith("max") else np.min)(x, self.axes, keepdims=True)

    def _wins(self, x: np.ndarray) -> np.ndarray:
        return (x == self._extreme(x)) | np.isnan(x)

    def _places(self, x: np.ndarray) -> np.ndarray:
        """The rank of each value among those that make one result."""
        shape = [size if axis in self.axes else 1 for axis, size in enumerate(x.shape)]
        return np.arange(math.prod(shape)).reshape(shape)

    def _winning_place(self, x: np.ndarray) -> np.ndarray:
        pick, neutral = (np.max, -1) if self.ties == "last" else (np.min, x.size)
        return pick(np.where(self._wins(x), self._places(x), neutral), self.axes, keepdims=True)
