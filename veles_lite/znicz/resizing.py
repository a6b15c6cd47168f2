"""Interpolating samples to another size."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from veles_lite.error import BadFormatError, ConfigError
from veles_lite.net.layer import Shapes, inherited_traits
from veles_lite.net.onnx import Builder, Port, natural, planar
from veles_lite.net.value import Value
from veles_lite.workflow import Workflow
from veles_lite.znicz.bases.moves import Mover, choice, for_each, integers, number, sample_axes
from veles_lite.znicz.compute.moves.mixing import Mixing
from veles_lite.znicz.compute.moves.sampling import COORDINATES, MODES, ROUNDINGS, Sampling, Stretch

#: PyTorch's modes in the words of ONNX.
NEAREST_MODES = {"nearest": ("asymmetric", "floor"), "nearest-exact": ("half_pixel", "round_prefer_ceil")}
_EXPORTED_COORDINATES = ("half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric")


class Resize(Mover):
    """Gives `axes` a `size`, or `scale` times theirs: as PyTorch does, or with `coordinates` as ONNX does."""

    MAPPING = "resize"
    TRAITS = inherited_traits()

    def __init__(
        self,
        workflow: Workflow | None,
        *,
        size: int | Sequence[int] | None = None,
        scale: float | Sequence[float] | None = None,
        axes: int | Sequence[int] | None = None,
        mode: str | None = None,
        coordinates: str | None = None,
        rounding: str = "round_prefer_floor",
        antialias: bool = False,
        cubic_coefficient: float | None = None,
        exclude_outside: bool | None = None,
        region: Sequence[Sequence[float]] | None = None,
        value: float = 0.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(workflow, **kwargs)
        self.size, self.scale, self.axes, self.region = size, scale, axes, region
        self.mode, self.value = choice(self, "mode", mode or "nearest", MODES), number(self, "value", value)
        self.coordinates = coordinates and choice(self, "coordinates", coordinates, COORDINATES)
        self.rounding, self.antialias = choice(self, "rounding", rounding, ROUNDINGS), antialias
        self.cubic_coefficient, self.exclude_outside = cubic_coefficient, exclude_outside
        if size is None and scale is None:
            raise ConfigError(f"{self} needs a 'size' or a 'scale'.")
        if (region is None) == (coordinates == "tf_crop_and_resize"):
            raise ConfigError(
                f"{self} takes a 'region' with the coordinates 'tf_crop_and_resize', and only so."
            )
        if antialias and self.mode in NEAREST_MODES:
            raise ConfigError(f"{self} has 'antialias' only in the modes 'linear' and 'cubic'.")
        if coordinates and mode == "nearest-exact":
            raise ConfigError(f"{self} takes no 'coordinates' in the mode 'nearest-exact': use 'nearest'.")

    def shapes_for(self, *inputs: Value) -> tuple[Value, Shapes]:
        self._sampling()
        return self._resized(inputs[0], {axis: s.size for axis, s in self._stretches(inputs[0]).items()})

    def _stretches(self, x: Value) -> dict[int, Stretch]:
        axes, stretches = sample_axes(self, self.axes, x), {}
        settings = (for_each(self, name, axes) for name in ("size", "scale", "region"))
        for axis, size, scale, region in zip(axes, *settings, strict=True):
            length = x.shape[axis]
            if scale is not None and not 0 < (scale := number(self, "scale", scale)) < 2**31:
                raise BadFormatError(f"'scale' of {self} must be finite and above 0, not {scale}.")
            (size,) = integers(self, "size", [math.floor(length * scale) if size is None else size])
            if size < 1:
                raise BadFormatError(f"{self} leaves nothing of the axis {axis} of {x}.")
            if scale is not None and abs(size - length * scale) >= 1:
                raise BadFormatError(f"{self} has the size {size}, where its scale gives {length * scale:g}.")
            if self.coordinates is None and size == length and (self.mode == "linear" or self.antialias):
                scale = None  # PyTorch leaves such an axis alone.
            stretches[axis] = Stretch(length, size, scale, self._checked_region(region))
        return stretches

    def _checked_region(self, region: Any) -> tuple[float, float]:
        ends = [number(self, "region", end) for end in np.ravel((0, 1) if region is None else region)]
        if len(ends) != 2 or not np.isfinite(ends).all():
            raise BadFormatError(f"'region' of {self} must be a finite (start, end) for each axis.")
        return ends[0], ends[1]

    def _sampling(self) -> Sampling:
        """Against aliasing, PyTorch takes Pillow's filters."""
        usual = -0.5 if self.antialias else -0.75
        coefficient = usual if self.cubic_coefficient is None else self.cubic_coefficient
        return Sampling(
            self.mode,
            self.coordinates,
            self.rounding,
            bool(self.antialias),
            number(self, "cubic_coefficient", coefficient),
            bool(self.antialias if self.exclude_outside is None else self.exclude_outside),
        )

    def _move_for(self, x: Value) -> Mixing:
        sampling = self._sampling()
        return Mixing({axis: sampling.table(each) for axis, each in self._stretches(x).items()}, self.value)

    def to_onnx(self, graph: Builder, x: Port) -> Port:
        if (like := self._as_onnx_sampling()) is None:
            return self.output_port(self.move.to_onnx(graph, natural(graph, x), self.input.ndim))
        images = planar(graph, x)
        sizes = graph.node("Concat", graph.node("Shape", images, end=2), self.output.shape[1:3], axis=0)
        y = graph.node(
            "Resize",
            *(images, "", "", sizes),
            mode=like.mode,
            coordinate_transformation_mode=like.coordinates,
            nearest_mode=like.rounding,
            cubic_coeff_a=like.cubic_coefficient,
            exclude_outside=int(like.exclude_outside and like.mode == "cubic"),
        )
        return self.output_port(y, True)

    def _as_onnx_sampling(self) -> Sampling | None:
        """The settings with which the operator Resize of opset 17 does the same, if there are such."""
        like = self._sampling()
        if like.coordinates is None:
            coordinates, rounding = NEAREST_MODES.get(like.mode, ("half_pixel", like.rounding))
            like = like._replace(
                mode=like.mode.removesuffix("-exact"), coordinates=coordinates, rounding=rounding
            )
        is_image = self.input.ndim == 4 and self.move.tables.keys() == {1, 2}
        if not is_image or like.antialias or like.coordinates not in _EXPORTED_COORDINATES:
            return None
        for table in self.move.tables.values():
            if like.mode == "cubic" and table.size < table.length:  # onnxruntime's optimiser breaks on it.
                return None
            theirs = like.table(Stretch(table.length, table.size))
            if not (
                np.array_equal(theirs.sources, table.sources)
                and np.array_equal(theirs.weights, table.weights)
            ):
                return None
        return like
