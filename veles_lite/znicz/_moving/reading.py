"""What the readers of moves share."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from veles_lite.net._value import Value
from veles_lite.znicz._building import Frame, Tensor, Unsupported, known
from veles_lite.znicz._building.graph import LARGEST_VALUE
from veles_lite.znicz._moving.layers import Mover


def is_fixed(x: Tensor) -> bool:
    """Whether what is made of `x` can be worked out at once."""
    return x.is_constant and not x.is_learned


def whole(value: Any, what: str) -> list[int]:
    """The whole numbers of an attribute, or of a constant input."""
    numbers = known(value, what).ravel()
    if numbers.dtype.kind == "f" and (numbers % 1).any():
        raise Unsupported(f"with {what} that is no whole number")
    return list(map(int, numbers.tolist()))


def axes_of(x: Tensor, axes: Any, count: int | None = None) -> list[int]:
    """Without `axes`, the first `count`, or else all."""
    given = range(x.ndim if count is None else count) if axes is None else whole(axes, "an axis")
    found = list(map(x.axis, given))
    if len(set(found)) < len(found):
        raise Unsupported(f"with an axis twice in {list(given)}")
    return found


def require_holdable(shape: Sequence[int], samples: int = 1) -> None:
    if min(shape, default=0) < 0 or math.prod(shape) > LARGEST_VALUE * samples:
        raise Unsupported(f"to the shape {tuple(shape)}: a sample may have up to {LARGEST_VALUE:,} numbers")


def moved(layer: type[Mover], x: Tensor, along: Sequence[int], key: str = "axes", **settings: Any) -> Tensor:
    """`x` through a `layer`, whose setting `key` says where the axes `along` are."""
    if not along:
        return x
    if not is_fixed(x):
        frame = Frame(x, along=along)
        settings[key] = frame.axes if key == "axes" else frame.axes[0]
        return frame.restored(x.graph.layer(str(layer.MAPPING), *frame.inputs, **settings))
    settings[key] = [axis + 1 for axis in along] if key == "axes" else along[0] + 1
    unit, value = layer(None, name=x.graph.scope, **settings), Value((1,), x.dtype, "N").with_samples(x.shape)
    require_holdable(shape := unit.shapes_for(value)[0].shape)
    unit._move_for(value).apply(known(x)[None], result := np.empty(shape, x.dtype))
    return x.graph.constant(result.reshape(shape[1:]))


def resized_shape(x: Tensor, sizes: Mapping[int, int]) -> list[int]:
    return [sizes.get(axis, size) for axis, size in enumerate(x.shape)]


def nothing(x: Tensor, shape: Sequence[int]) -> Tensor:
    """An empty tensor, which a concatenation may take, but no layer."""
    return x.graph.constant(np.empty(shape, x.dtype))
