"""Readers of the operators that interpolate."""

from __future__ import annotations

from typing import Any

import numpy as np

from veles_lite.importing.builder import Graph, Tensor, Unsupported, known, reads
from veles_lite.importing.operators.moves import apply_mover, axes_of, integers_of
from veles_lite.znicz.resizing import NEAREST_MODES, Resize


def _optional_constant(value: Any, what: str) -> np.ndarray | None:
    """Return a constant input's values, or None if it is left out or, as in opsets 11 and 12, empty."""
    return None if value is None or not (numbers := known(value, what).ravel()).size else numbers


def _sizes_and_scales(lengths: np.ndarray, scales: Any, sizes: Any, policy: str) -> tuple[Any, Any]:
    scales, sizes = _optional_constant(scales, "a scale"), _optional_constant(sizes, "a size")
    if (scales is None) == (sizes is None) or len(scales if sizes is None else sizes) != len(lengths):
        raise Unsupported("without either a scale or a size for each axis")
    if scales is not None:
        return np.floor(scales * lengths.astype(np.result_type(scales, np.float32))), scales
    if policy == "stretch":
        return sizes, sizes / lengths
    if policy not in ("not_larger", "not_smaller"):
        raise Unsupported(f"with the policy {policy!r}")
    scale = (np.min if policy == "not_larger" else np.max)(sizes / lengths)
    return np.floor(scale * lengths + 0.5), np.full(len(lengths), scale)


@reads("Resize")
def _read_resize(
    graph: Graph,
    x: Tensor,
    roi: Any = None,
    scales: Any = None,
    sizes: Any = None,
    *,
    antialias: int = 0,
    axes: Any = None,
    coordinate_transformation_mode: str | None = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Tensor:
    """Add a resize layer. With None for the coordinates' mode, it follows PyTorch's ``interpolate``."""
    if graph.opset < 11 and scales is None and sizes is None:
        return _read_upsample(graph, x, roi, mode=mode)  # In opset 10, the second input holds the scales.
    axes = axes_of(x, axes)
    lengths = np.array([x.shape[axis] for axis in axes])
    sizes, scales = _sizes_and_scales(lengths, scales, sizes, keep_aspect_ratio_policy)
    crops = coordinate_transformation_mode == "tf_crop_and_resize"
    roi = _optional_constant(roi, "a region") if crops else None
    regions = np.tile([0, 1], (len(axes), 1)) if roi is None else roi.reshape(2, len(axes)).T
    changes = (sizes != lengths) | (scales != 1) | (regions != [0, 1]).any(1)
    settings: dict[str, Any] = {"size": integers_of(sizes[changes], "a size"), "mode": mode}
    if (scales != sizes / lengths).any():
        settings["scale"] = scales[changes].tolist()
    if crops:
        settings |= {"region": regions[changes].tolist(), "value": extrapolation_value}
    if mode in NEAREST_MODES:
        settings["rounding"] = nearest_mode
    else:
        settings |= {"antialias": bool(antialias), "exclude_outside": bool(exclude_outside)}
        settings |= {"cubic_coefficient": cubic_coeff_a} if mode == "cubic" else {}
    along = np.array(axes)[changes].tolist()
    return apply_mover(Resize, x, along, coordinates=coordinate_transformation_mode, **settings)


@reads("Upsample")
def _read_upsample(graph: Graph, x: Tensor, scales: Any, *, mode: str = "nearest") -> Tensor:
    """Add a resize layer. This also serves ``Resize`` of opset 10, which rounds up where it shrinks."""
    scales = known(scales, "a scale").astype(np.float32)
    settings: dict[str, Any] = {
        "mode": mode.removeprefix("bi"),
        "coordinate_transformation_mode": "asymmetric",
    }
    x = _read_resize(graph, x, None, np.minimum(scales, 1), nearest_mode="ceil", **settings)
    return _read_resize(graph, x, None, np.maximum(scales, 1), nearest_mode="floor", **settings)
