"""Reading the scale and the shift of a source's normalisation."""

from __future__ import annotations

from typing import Any

from veles_lite.znicz._building import Graph, Tensor


class Affine:
    """``y * scale + shift``. A layer takes those that are plain parameters, and a formula does the rest.

    `shape` is that of the layer's parameters, as they broadcast in the source; None if it can take none.
    """

    def __init__(self, scale: Tensor | None, shift: Tensor | None, shape: tuple[int, ...] | None) -> None:
        given = [x for x in (scale, shift) if x is not None]
        is_learned = any(x.is_learned for x in given)

        def is_plain(x: Tensor | None) -> bool:
            """A layer learns all its parameters or none."""
            if x is None or shape is None:
                return x is None
            return x.is_constant and x.is_learned == is_learned and x.with_rank(len(shape)).shape == shape

        #: Whether the source has them, and holds them still.
        self.is_fixed = bool(given) and all(x.is_constant for x in given) and not is_learned
        #: What the layer takes.
        self.weights = scale if is_plain(scale) else None
        self.bias = shift if is_plain(scale) and is_plain(shift) else None
        self._scale = scale if self.weights is None else None
        self._shift = shift if self.bias is None else None

    @classmethod
    def of_channels(cls, x: Tensor, scale: Tensor | None, shift: Tensor | None) -> Affine:
        """For vectors along axis 1 of `x`."""
        return cls(along_channels(x, scale), along_channels(x, shift), (1, x.shape[1], *[1] * (x.ndim - 2)))

    def layer(
        self, graph: Graph, layer_type: str, x: Tensor, order: Any = None, state: Any = None, **settings: Any
    ) -> Tensor:
        """With `order`, the axes of the parameters are transposed to it. `state` has its other arrays."""
        own = {"weights": self.weights, "bias": self.bias}
        if order is not None:
            own = {name: p and p.with_rank(len(order)).transposed(order) for name, p in own.items()}
        included = {f"include_{name}": own[name] is not None for name in own}
        return graph.layer(layer_type, x, parameters=own | (state or {}), **included, **settings)

    def finished(self, graph: Graph, y: Tensor) -> Tensor:
        """From the layer's output, as the source sees it."""
        if self._scale is not None and self._shift is not None:
            return graph.formula("x0 * x1 + x2", y, self._scale, self._shift)
        y = y if self._scale is None else graph.formula("x0 * x1", y, self._scale)
        return y if self._shift is None else graph.formula("x0 + x1", y, self._shift)


def along_channels(x: Tensor, vector: Tensor | None) -> Tensor | None:
    """`vector` so that it broadcasts along axis 1 of `x`."""
    return vector and vector.reshaped((1, -1, *[1] * (x.ndim - 2)))
