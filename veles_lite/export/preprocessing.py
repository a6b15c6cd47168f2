"""Expresses a model's preprocessing, and the conversion of its outputs, as ONNX operators.

Resizing and cropping are left out, so an exported model takes images at the net's input size. Arguments such
as `x` and `y`, and the results, are the names of tensors in the graph.
"""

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
    """Return whether the exported model's input must be float64, as it must for seconds since 1970."""
    if preprocessing.raw_dtype != "float64":
        return False
    # The raw samples of a float32 net are float64 only if the loader found that they need it. Those of a
    # float64 net always are, so there the normalisation has to show whether digits would be lost.
    scalings = (each for each in preprocessing.operations() if isinstance(each, Normalize))
    return np.dtype(preprocessing.dtype) != np.float64 or any(map(_needs_doubles, scalings))


def gives_doubles(preprocessing: Preprocessing) -> bool:
    """Return whether the exported model's output must be float64, to keep the digits of large targets."""
    return preprocessing.target_normalizer is not None and _needs_doubles(preprocessing.target_normalizer)


def add_preprocessing(
    graph: Graph, preprocessing: Preprocessing, x: str, x_is_double: bool
) -> tuple[tuple[int, ...], str]:
    """Add the preprocessing operations to `graph`, except for resizing and cropping.

    Return the sample shape that `x` must have, and the float32 input of the net.
    """
    exported = at_input_size(preprocessing)
    try:
        steps = plan(exported.operations(), exported.raw_state(1))
    except BadFormatError as error:
        raise ExportError(
            "An ONNX model leaves out resizing and cropping, and the rest of this pipeline does not work "
            f"without them: {error}"
        ) from None
    for step in steps:
        input_dtype = step.operation.state.dtype
        if x_is_double and (type(step.operation) not in _IN_DOUBLES or input_dtype != np.float64):
            x, x_is_double = graph.node("Cast", x, to=FLOAT), False
        x = _add_operation(graph, step.operation, step.result, x, np.float64 if x_is_double else np.float32)
    return exported.raw_shape, graph.node("Cast", x, to=FLOAT) if x_is_double else x


def add_member_conversion(graph: Graph, conversion: Conversion, x: str, x_is_double: bool) -> str:
    """Rebuild one member's encoding of a table from the ensemble's encoding `x`, as `conversion` does.

    Each member of an ensemble has its own categories, and its own values for missing cells.
    """
    marks, fills = (
        graph.constant(each, np.float64 if x_is_double else np.float32)
        for each in (conversion.marks, conversion.fills)
    )
    padded = graph.node("Pad", x, [0, 0, 0, 1])  # This appends a column of zeros, for the unused indices.
    # A cell was missing if its indicator equals its mark. The member then gets its own fill value.
    is_missing = graph.node(
        "Equal", graph.node("Gather", padded, conversion.missing_indicators, axis=1), marks
    )
    # Each input of the member is a sum of the ensemble's inputs, usually of just one.
    inputs = graph.node(
        "ReduceSum", graph.node("Gather", padded, conversion.sources, axis=1), [1], keepdims=0
    )
    return graph.node("Where", is_missing, fills, inputs)


def add_postprocessing(graph: Graph, preprocessing: Preprocessing, y: str, as_double: bool) -> str:
    """Apply the task's activation to the net's output `y`, and scale it back to the units of the targets.

    This does what `Preprocessing.restore_targets` does. With `as_double`, the result is float64.
    """
    if preprocessing.activation is not None:
        y = graph.node(preprocessing.activation.capitalize(), y)
    if as_double:
        y = graph.node("Cast", y, to=DOUBLE)
    if (scaling := preprocessing.target_normalizer) is not None:
        float_type = np.float64 if as_double else np.float32
        std, mean = (graph.constant(values, float_type) for values in (scaling.std, scaling.mean))
        y = graph.node("Add", graph.node("Mul", y, std), mean)
    return y


def metadata(preprocessing: Preprocessing) -> dict[str, str]:
    """Return what a program needs to make the model's samples and read its outputs, as JSON strings."""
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
    """Return whether float32 would lose the differences between the values that `scaling` describes."""
    is_used = np.isfinite(scaling.std)  # A constant column has an infinite std, so that it normalises to 0.
    return would_blur(scaling.mean, np.where(is_used, scaling.std, 0), np.dtype(np.float32))


def _add_operation(graph: Graph, operation: Operation, result: State, x: str, float_type: DTypeLike) -> str:
    """Add one operation of the pipeline, and return the name of its result."""
    node, input_dtype = graph.node, operation.state.dtype
    is_float = result.dtype in (np.float32, np.float64)
    if hasattr(operation, "export_onnx"):
        return operation.export_onnx(graph, x)
    if type(operation) is Normalize and is_float:
        mean, scale = map(_collapse_constant_axes, operation.coefficients(np.float64))
        centred = node("Sub", x, graph.constant(mean, float_type)) if mean.any() else x
        return node("Mul", centred, graph.constant(scale, float_type))
    if type(operation) is Convert and (is_float or np.can_cast(input_dtype, result.dtype)):
        return x
    if type(operation) is View and result.dtype == input_dtype:
        return node("Reshape", x, [0, *result.shape])
    if type(operation) is ToLayout:
        moves_axes = operation.split > 0
        return node("Transpose", x, perm=operation.axes) if moves_axes else x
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
        "To export an operation of your own, give it a method export_onnx(self, graph, input)."
    )


def _collapse_constant_axes(values: np.ndarray) -> np.ndarray:
    """Return `values` with the length 1 along each axis on which they are constant."""
    for axis in range(values.ndim):
        if (values == (first := values.take([0], axis))).all():
            values = first
    return values
