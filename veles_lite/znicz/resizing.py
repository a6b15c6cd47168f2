"""The layer that interpolates samples to another size, and the filters that it uses."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from veles_lite.error import BadFormatError, ConfigError
from veles_lite.net.layer import Shapes, inherited_traits
from veles_lite.net.onnx import Builder, Port, in_unit_layout, planar
from veles_lite.net.value import Value
from veles_lite.settings import boolean, integer, number, one_of, optional, setting
from veles_lite.znicz.compute.moves import Mixing, Table
from veles_lite.znicz.moves import Mover, PerAxis, per_axis, sample_axes

__all__ = ["Resize"]

COORDINATES = (
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
    "tf_crop_and_resize",
)
#: A coordinate this near to halfway between two inputs counts as a tie, as in onnxruntime.
_TIE_TOLERANCE = 1e-6
ROUNDINGS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "round_prefer_floor": lambda x: np.ceil(x - 0.5 - _TIE_TOLERANCE),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5 + _TIE_TOLERANCE),
    "floor": np.floor,
    "ceil": np.ceil,
}
#: PyTorch's nearest-neighbour modes, as ONNX's coordinates and rounding.
NEAREST_MODES = {"nearest": ("asymmetric", "floor"), "nearest-exact": ("half_pixel", "round_prefer_ceil")}
_EXPORTED_COORDINATES = ("half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric")
#: The default coefficient of the cubic filter, and Pillow's, which PyTorch takes for antialiasing.
_CUBIC, _PILLOW_CUBIC = -0.75, -0.5


class Resize(Mover):
    """Interpolates some axes to another size, like ``F.interpolate``, or like ONNX's ``Resize``.

    It follows ONNX if `coordinates` is given. With both `size` and `scale`, the first is the size of the
    result and the second scales the coordinates.
    """

    MAPPING = "resize"
    TRAITS = inherited_traits(integer_input="refused")

    size: PerAxis | None = setting(None, "The new size of each axis.", per_axis(optional(integer())))
    scale: float | tuple[float, ...] | None = setting(
        None, "The factor for each axis.", per_axis(optional(number(0, 2**31, above=True, below=True)))
    )
    axes: PerAxis | None = setting(
        None, "The axes to resize; by default all but the batch and the channels.", per_axis(integer())
    )
    mode: str = setting("nearest", "The filter, as in PyTorch.", one_of(*NEAREST_MODES, "linear", "cubic"))
    coordinates: str | None = setting(None, "ONNX's coordinate_transformation_mode.", one_of(*COORDINATES))
    rounding: str = setting("round_prefer_floor", "ONNX's nearest_mode.", one_of(*ROUNDINGS))
    antialias: bool = setting(False, "Whether the filter widens when an axis shrinks.", boolean)
    cubic_coefficient: float | None = setting(
        None, "The coefficient of the cubic filter: -0.75 by default, or -0.5 with antialias.", number()
    )
    exclude_outside: bool | None = setting(
        None, "Whether taps outside the input are dropped; by default they are with antialias.", boolean
    )
    region: Any = setting(None, "For 'tf_crop_and_resize', a (start, end) of ONNX's roi for each axis.")
    value: float = setting(0.0, "The output where the region lies outside the input.", number(finite=False))

    def check_setting_values(self) -> None:
        super().check_setting_values()
        if self.size is None and self.scale is None:
            raise ConfigError(f"{self} needs a 'size' or a 'scale'.")
        if (self.region is None) == (self.coordinates == "tf_crop_and_resize"):
            raise ConfigError(
                f"{self} takes a 'region' with the coordinates 'tf_crop_and_resize', and only so."
            )
        if self.antialias and self.mode in NEAREST_MODES:
            raise ConfigError(f"{self} has 'antialias' only in the modes 'linear' and 'cubic'.")
        if self.coordinates and self.mode == "nearest-exact":
            raise ConfigError(f"{self} takes no 'coordinates' in the mode 'nearest-exact': use 'nearest'.")

    def shapes_for(self, *inputs: Value) -> tuple[Value, Shapes]:
        x = inputs[0]
        return self.resized(x, {axis: resize.size for axis, resize in self._axis_resizes(x).items()})

    def move_for(self, x: Value) -> Mixing:
        sampling = self._sampling()
        return Mixing(
            {axis: sampling.table(each) for axis, each in self._axis_resizes(x).items()}, self.value
        )

    def to_onnx(self, graph: Builder, x: Port) -> Port:
        if (sampling := self._onnx_sampling()) is None:
            return self.output_port(self.move.to_onnx(graph, in_unit_layout(graph, x), self.input.ndim))
        images = planar(graph, x)
        sizes = graph.node("Concat", graph.node("Shape", images, end=2), self.output.shape[1:3], axis=0)
        attributes = {
            "mode": sampling.mode,
            "coordinate_transformation_mode": sampling.coordinates,
            "nearest_mode": sampling.rounding,
            "cubic_coeff_a": sampling.cubic_coefficient,
            "exclude_outside": int(sampling.exclude_outside and sampling.mode == "cubic"),
        }
        return self.output_port(graph.node("Resize", images, "", "", sizes, **attributes), is_planar=True)

    def _axis_resizes(self, x: Value) -> dict[int, _AxisResize]:
        axes, resizes = sample_axes(self, self.axes, x), {}
        settings = (self.for_each_axis(name, axes) for name in ("size", "scale", "region"))
        for axis, size, scale, region in zip(axes, *settings, strict=True):
            length = x.shape[axis]
            if size is None and scale is None:
                raise ConfigError(f"{self} needs a 'size' or a 'scale' for the axis {axis}.")
            size = math.floor(length * scale) if size is None else size
            if size < 1:
                raise BadFormatError(f"{self} leaves nothing of the axis {axis} of {x}.")
            if scale is not None and abs(size - length * scale) >= 1:
                raise BadFormatError(f"{self} has the size {size}, where its scale gives {length * scale:g}.")
            if self.coordinates is None and size == length and (self.mode == "linear" or self.antialias):
                scale = None  # PyTorch leaves an axis alone if it keeps its size.
            resizes[axis] = _AxisResize(length, size, scale, self._checked_region(region))
        return resizes

    def _checked_region(self, region: Any) -> tuple[float, float]:
        ends = np.ravel((0, 1) if region is None else region)
        if len(ends) != 2 or ends.dtype.kind not in "uif" or not np.isfinite(ends).all():
            raise BadFormatError(f"'region' of {self} must be a finite (start, end) for each axis.")
        return float(ends[0]), float(ends[1])

    def _sampling(self) -> _Sampling:
        coefficient = self.cubic_coefficient
        if coefficient is None:
            coefficient = _PILLOW_CUBIC if self.antialias else _CUBIC
        excludes = self.antialias if self.exclude_outside is None else self.exclude_outside
        return _Sampling(self.mode, self.coordinates, self.rounding, self.antialias, coefficient, excludes)

    def _onnx_sampling(self) -> _Sampling | None:
        """Return the settings with which ``Resize`` of opset 17 does the same, or None if there are none."""
        sampling = self._sampling()
        if sampling.coordinates is None:
            coordinates, rounding = NEAREST_MODES.get(sampling.mode, ("half_pixel", sampling.rounding))
            mode = sampling.mode.removesuffix("-exact")
            sampling = sampling._replace(mode=mode, coordinates=coordinates, rounding=rounding)
        is_image = self.input.ndim == 4 and self.move.tables.keys() == {1, 2}
        if not is_image or sampling.antialias or sampling.coordinates not in _EXPORTED_COORDINATES:
            return None
        # ONNX's operator is used only if it would read the same inputs with the same weights.
        for table in self.move.tables.values():
            if sampling.mode == "cubic" and table.size < table.length:  # onnxruntime's optimiser fails here.
                return None
            exported = sampling.table(_AxisResize(table.length, table.size))
            if not (
                np.array_equal(exported.sources, table.sources)
                and np.array_equal(exported.weights, table.weights)
            ):
                return None
        return sampling


class _AxisResize(NamedTuple):
    """The change of one axis from `length` values to `size`."""

    length: int
    size: int
    #: The factor for the coordinates, if it is not ``size / length``.
    scale: float | None = None
    #: The part that ``tf_crop_and_resize`` reads, as fractions of the axis.
    region: tuple[float, float] = (0.0, 1.0)

    @property
    def factor(self) -> float:
        return self.scale or self.size / self.length


class _Sampling(NamedTuple):
    """The settings of `Resize` that hold for all its axes, with their defaults filled in."""

    mode: str
    coordinates: str | None
    rounding: str
    antialias: bool
    cubic_coefficient: float
    exclude_outside: bool

    def table(self, axis: _AxisResize) -> Table:
        """Return the inputs that each output along `axis` reads, with their weights."""
        is_nearest = self.mode in NEAREST_MODES
        # The last bit may decide which neighbour is the nearest, so that is done in float32, as PyTorch does.
        centres = self._centres(axis, np.float32 if is_nearest else np.float64).astype(np.float64)
        if is_nearest:
            indices = ROUNDINGS[self.rounding if self.coordinates else "floor"](centres)[:, None]
            weights = np.ones(indices.shape, bool)
        else:
            indices, weights = self._taps(centres, axis)
        if self.coordinates == "tf_crop_and_resize":
            centres = self._centres(axis, np.float32)
            weights[(centres < 0) | (centres > axis.length - 1)] = 0
        return Table.of_taps(indices.clip(0, axis.length - 1).astype(np.int64), weights, axis.length)

    def _centres(self, axis: _AxisResize, float_type: type[np.floating]) -> np.ndarray:
        """Return the coordinate of each output among the inputs, computed in the type `float_type`."""
        index, last, scale = np.arange(axis.size, dtype=float_type), axis.length - 1, float_type(axis.factor)
        match self.coordinates:
            case None if self.mode in NEAREST_MODES:
                step = (
                    float_type(1 / axis.scale)
                    if axis.scale
                    else float_type(axis.length) / float_type(axis.size)
                )
                return (index + 0.5 if self.mode == "nearest-exact" else index) * step
            case "asymmetric":
                return index / scale
            case "tf_half_pixel_for_nn":
                return (index + 0.5) / scale
            case "align_corners":
                return index * last / max(axis.size - 1, 1)
            case "tf_crop_and_resize":
                start, end = map(float_type, axis.region)
                if axis.size == 1:
                    return index + (start + end) / 2 * last
                return start * last + index * (end - start) * last / (axis.size - 1)
            case "pytorch_half_pixel" if axis.size == 1:
                return index
            case "half_pixel_symmetric":
                offset = axis.length / 2 * (1 - axis.size / (scale * axis.length))
                return (offset + (index.astype(np.float64) + 0.5) / scale - 0.5).astype(float_type)
        return (index + 0.5) / scale - 0.5

    def _taps(self, centres: np.ndarray, axis: _AxisResize) -> tuple[np.ndarray, np.ndarray]:
        """Return the indices and weights of a linear or cubic filter around each of `centres`."""
        shrinkage = min(axis.factor, 1) if self.antialias else 1  # The filter widens by its inverse.
        reach = math.ceil((1 if self.mode == "linear" else 2) / shrinkage)
        centres = centres.clip(-reach - 1, axis.length + reach)
        indices = np.floor(centres)[:, None] + np.arange(1 - reach, 1 + reach)
        distance, a = np.abs(indices - centres[:, None]) * shrinkage, self.cubic_coefficient
        if self.mode == "linear":
            weights = np.maximum(1 - distance, 0)
        else:  # This is Keys's cubic convolution.
            near = (distance - 1) * ((a + 2) * distance**2 - distance - 1)
            far = a * (distance - 1) * (distance - 2) ** 2
            weights = np.select([distance <= 1, distance < 2], [near, far])
        if self.exclude_outside:
            weights[(indices < 0) | (indices >= axis.length)] = 0
        totals = weights.sum(1, keepdims=True)
        return indices, weights / np.where(totals, totals, 1)
