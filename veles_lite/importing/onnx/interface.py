"""Reads the shapes and types that an ONNX file declares for its inputs and outputs.

A file may leave sizes *open*, as with a dynamic height and width. A net needs every size but that of the
batch, so the open ones are taken from the user's example. The errors here are written to follow the words
"<file> cannot be imported:".
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx

from veles_lite.error import BadFormatError
from veles_lite.importing.builder.tensors import is_plain
from veles_lite.importing.builder.trials import TRIAL_BATCH_SIZES
from veles_lite.importing.onnx.programs import HALF_FLOAT_TYPES, Program
from veles_lite.net.source import as_array
from veles_lite.support.remedies import code, remedy

_LARGEST_BATCH = 2**16
_MOST_AXES_SHOWN = 20

#: A declared shape. None stands for an open size, or for a whole shape that is not declared.
DeclaredShape = tuple[int | None, ...] | None


class ModelInput(NamedTuple):
    """An input of the file, with all sizes of a sample known."""

    name: str
    #: The batch size is None if the file leaves it open.
    batch_size: int | None
    sample_shape: tuple[int, ...]
    dtype: np.dtype


def inputs_of(program: Program, example: Any) -> list[ModelInput]:
    """Return the file's inputs, with their open sizes taken from `example`."""
    if not (names := [value.name for value in program.inputs]):
        raise BadFormatError("it has no input.")
    if example is None:
        return [_resolve_input(value, None) for value in program.inputs]
    batches = example if isinstance(example, tuple) else (example,)
    if len(batches) != len(names):
        raise BadFormatError(
            f"it takes a tuple of examples for {names!s:.300}, and was given {len(batches)}."
        )
    return [
        _resolve_input(value, as_array(batch)) for value, batch in zip(program.inputs, batches, strict=True)
    ]


def batch_sizes(inputs: Sequence[ModelInput]) -> Sequence[int]:
    """Return the batch sizes at which to read the file: the one that it fixes, or else the trial sizes."""
    fixed = next((each.batch_size for each in inputs if each.batch_size), None)
    return TRIAL_BATCH_SIZES if fixed is None else [fixed]


def declared_sizes(value: onnx.ValueInfoProto) -> DeclaredShape:
    """Return the shape that the file declares for an input or an output, with the batch."""
    if not value.type.tensor_type.HasField("shape"):
        return None
    return tuple(size.dim_value if size.dim_value > 0 else None for size in value.type.tensor_type.shape.dim)


def fits_declared(sizes: DeclaredShape, shape: Sequence[int], batch_axis: int = 0) -> bool:
    """Whether `shape` fits the declared `sizes`. The batch size is not compared."""
    if sizes is None:
        return True
    return len(sizes) == len(shape) and all(
        declared in (None, shape[axis]) for axis, declared in enumerate(sizes) if axis != batch_axis
    )


def format_shape(sizes: Sequence[int | None]) -> str:
    """Return `sizes` for a message, as in ``(N, 3, ?, ?)``. N is the batch, and ? an open size."""
    words = ["N" if axis == 0 else "?" if size is None else str(size) for axis, size in enumerate(sizes)]
    return f"({', '.join(words[:_MOST_AXES_SHOWN])})"


def _resolve_input(value: onnx.ValueInfoProto, example: np.ndarray | None) -> ModelInput:
    """Return one input, with the sample shape of `example` if there is one, and else the declared shape."""
    sizes, dtype = declared_sizes(value), _input_dtype(value)
    label = f"its input {value.name!r:.100}"
    batch_size = sizes[0] if sizes else None
    if sizes == ():
        raise BadFormatError(f"{label} is a single number, not a batch of samples.")
    if (batch_size or 0) > _LARGEST_BATCH:
        raise BadFormatError(f"{label} has a batch of {batch_size:,}, and the limit is {_LARGEST_BATCH:,}.")
    if example is not None:
        if not (example.ndim and example.dtype.kind in "biuf" and fits_declared(sizes, example.shape)):
            expected = f"the shape {format_shape(sizes)}" if sizes else "a batch"
            raise BadFormatError(
                f"{label} takes numbers in {expected}, "
                f"and the example is {example.dtype} in the shape {example.shape}."
            )
        return ModelInput(value.name, batch_size, example.shape[1:], dtype)
    if sizes is None or None in sizes[1:]:
        advice = remedy(
            "Give an example of the right shape: {}.",
            code("import_model(path, example=batch)"),
            otherwise="Export it for inputs of one size, or fix the sizes with "
            "`python -m onnxruntime.tools.make_dynamic_shape_fixed`.",
        )
        found = f"the open sizes {format_shape(sizes)}" if sizes else "no shape"
        raise BadFormatError(f"{label} has {found}. {advice}")
    return ModelInput(value.name, batch_size, tuple(filter(None, sizes[1:])), dtype)


def _input_dtype(value: onnx.ValueInfoProto) -> np.dtype:
    """Return an input's NumPy type, with 16-bit floats widened to float32."""
    type_id = value.type.tensor_type.elem_type
    if type_id in HALF_FLOAT_TYPES:
        return np.dtype(np.float32)
    if type_id in onnx.helper.get_all_tensor_dtypes():
        if is_plain(dtype := onnx.helper.tensor_dtype_to_np_dtype(type_id)):
            return dtype
        kind = onnx.TensorProto.DataType.Name(type_id).lower()
    else:  # The id is 0 for what is not a tensor, such as a sequence_type or a map_type.
        kind = str(type_id or value.type.WhichOneof("value")).removesuffix("_type")
    raise BadFormatError(f"its input {value.name!r:.100} has the type {kind}, which is not supported.")
