"""Expresses a model's preprocessing, and the conversion of its outputs, as ONNX operators."""

from __future__ import annotations

import json
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from veles_lite.error import BadFormatError
from veles_lite.export.graph import ExportError, Graph
from veles_lite.loader import Convert, Normalize, Preprocessing, ToLayout, View
from veles_lite.loader.averaging import Conversion
from veles_lite.loader.formats.base import stored_fields
from veles_lite.loader.pipeline.chain import at_input_size
from veles_lite.loader.pipeline.normalization import SoftmaxEach, StretchEach, would_blur
from veles_lite.loader.pipeline.operation import Operation, State
from veles_lite.loader.pipeline.stages import plan
from veles_lite.net.onnx import DOUBLE, FLOAT

#: These operations can compute in doubles. The samples are cast to float32 before any other.
_IN_DOUBLES = (Normalize, Convert, View, ToLayout)


def takes_doubles(preprocessing: Preprocessing) -> bool:
    """Return whether float32 would lose digits of the raw samples, as it does of seconds since 1970."""
    if preprocessing.raw_dtype != "float64":
        return False
    scalings = (each for each in preprocessing.operations() if isinstance(each, Normalize))
    return np.dtype(preprocessing.dtype) != np.float64 or any(map(_needs_doubles, scalings))


def gives_doubles(preprocessing: Preprocessing) -> bool:
    """Return whether float32 would lose digits of the answers in the units of the targets."""
    return preprocessing.target_normalizer is not None and _needs_doubles(preprocessing.target_normalizer)


def add_preprocessing(
    graph: Graph, preprocessing: Preprocessing, x: str, is_double: bool
) -> tuple[tuple[int, ...], str]:
    """Add the pipeline. Return the sample shape that `x` must have, and the float32 input of the net."""
    sized = at_input_size(preprocessing)
    try:
        steps = plan(sized.operations(), sized.raw_state(1))
    except BadFormatError as error:
        raise ExportError(
            f"The pipeline cannot be exported without its resizing and cropping: {error}"
        ) from None
    for step in steps:
        if is_double and (
            type(step.operation) not in _IN_DOUBLES or step.operation.state.dtype != np.float64
        ):
            x, is_double = graph.node("Cast", x, to=FLOAT), False
        x = _add_operation(graph, step.operation, step.result, x, np.float64 if is_double else np.float32)
    return sized.raw_shape, graph.node("Cast", x, to=FLOAT) if is_double else x


def add_member_conversion(graph: Graph, conversion: Conversion, x: str, is_double: bool) -> str:
    """Return the raw samples of one member of an ensemble, given those of the whole ensemble."""
    marks, fills = (
        graph.constant(each, np.float64 if is_double else np.float32)
        for each in (conversion.marks, conversion.fills)
    )
    # These operators do what calling the `Conversion` does. Its indices may point to an appended zero.
    padded = graph.node("Pad", x, [0, 0, 0, 1])
    is_gap = graph.node("Equal", graph.node("Gather", padded, conversion.missing_indicators, axis=1), marks)
    inputs = graph.node(
        "ReduceSum", graph.node("Gather", padded, conversion.sources, axis=1), [1], keepdims=0
    )
    return graph.node("Where", is_gap, fills, inputs)


def add_postprocessing(graph: Graph, preprocessing: Preprocessing, y: str, is_double: bool) -> str:
    """Add what `Preprocessing.restore_targets` does to the net's output `y`."""
    if preprocessing.activation is not None:
        y = graph.node(preprocessing.activation.capitalize(), y)
    if is_double:
        y = graph.node("Cast", y, to=DOUBLE)
    if (scaling := preprocessing.target_normalizer) is not None:
        float_type = np.float64 if is_double else np.float32
        std, mean = (graph.constant(values, float_type) for values in (scaling.std, scaling.mean))
        y = graph.node("Add", graph.node("Mul", y, std), mean)
    return y


def metadata(preprocessing: Preprocessing) -> dict[str, str]:
    """Return what a program needs to make the model's samples and read its outputs, as JSON by name."""
    reader, entries = preprocessing.reader, dict[str, Any]()
    if preprocessing.class_names is not None:
        entries["class_names"] = preprocessing.class_names
    if preprocessing.threshold is not None:
        entries["threshold"] = preprocessing.threshold
    entries |= reader.metadata()
    if reader.masks is not None:
        entries["masks"] = stored_fields(reader.masks)
    # The model leaves out resizing and cropping, so its caller is told to do those steps.
    kept = at_input_size(preprocessing).pipeline
    if sizing := [step for step in preprocessing.pipeline if not any(step is other for other in kept)]:
        entries["sizing"] = sizing
    return {name: json.dumps(value) for name, value in entries.items()}


def _needs_doubles(scaling: Normalize) -> bool:
    is_used = np.isfinite(scaling.std)  # An infinite deviation leaves a column out.
    return would_blur(scaling.mean, np.where(is_used, scaling.std, 0), np.dtype(np.float32))


def _add_operation(graph: Graph, operation: Operation, result: State, x: str, float_type: DTypeLike) -> str:
    """Add one operation of the pipeline, and return the name of its result."""
    node, given = graph.node, operation.state
    is_float = result.dtype in (np.float32, np.float64)
    if hasattr(operation, "export_onnx"):
        return operation.export_onnx(graph, x)
    if type(operation) is Normalize and is_float:
        mean, scale = map(_collapse_constant_axes, operation.coefficients(np.float64))
        centred = node("Sub", x, graph.constant(mean, float_type)) if mean.any() else x
        return node("Mul", centred, graph.constant(scale, float_type))
    if type(operation) is Convert and (is_float or np.can_cast(given.dtype, result.dtype)):
        return x
    if type(operation) is View and result.dtype == given.dtype:
        return node("Reshape", x, [0, *result.shape])
    if type(operation) is ToLayout:
        return node("Transpose", x, perm=operation.axes) if operation.split else x
    if type(operation) is SoftmaxEach:
        return node("Reshape", node("Softmax", node("Flatten", x), axis=1), [0, *result.shape])
    if type(operation) is StretchEach:
        (low, high), axes = map(float, operation.interval), list(range(1, 1 + len(result.shape)))
        least, most = node("ReduceMin", x, axes=axes), node("ReduceMax", x, axes=axes)
        spread = node("Where", node("Greater", most, least), node("Sub", most, least), 1.0)
        centred = node("Sub", x, node("Mul", node("Add", least, most), 0.5))
        return node("Add", node("Mul", centred, node("Div", high - low, spread)), (low + high) / 2)
    raise ExportError(
        f"The pipeline's operation {operation.MAPPING!r} has no ONNX form. "
        "One of your own gets it from a method export_onnx(self, graph, input)."
    )


def _collapse_constant_axes(values: np.ndarray) -> np.ndarray:
    """Return `values` with the length 1 along each axis on which they are constant."""
    for axis in range(values.ndim):
        if (values == (first := values.take([0], axis))).all():
            values = first
    return values
