"""The shapes and types that an ONNX file declares for its inputs and outputs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx

from veles_lite.error import BadFormatError
from veles_lite.importing.builder.tensors import is_plain
from veles_lite.importing.builder.trials import FREE_BATCH
from veles_lite.importing.onnx.programs import HALVES, Program
from veles_lite.net.source import as_array
from veles_lite.support.remedies import code, remedy

_LARGEST_BATCH = 2**16

#: A declared shape. None stands for an open size, or for a whole shape that is not declared.
Sizes = tuple[int | None, ...] | None


class Input(NamedTuple):
    name: str
    #: The batch size is None if the file leaves it open.
    batch_size: int | None
    sample_shape: tuple[int, ...]
    dtype: np.dtype


def inputs_of(program: Program, example: Any) -> list[Input]:
    """Return the file's inputs, with their open sizes taken from `example`."""
    if not (names := [value.name for value in program.inputs]):
        raise BadFormatError("it has no input.")
    if example is None:
        return [_input(value, None) for value in program.inputs]
    batches = example if isinstance(example, tuple) else (example,)
    if len(batches) != len(names):
        raise BadFormatError(
            f"it takes a tuple of examples for {names!s:.300}, and was given {len(batches)}."
        )
    return [_input(value, as_array(batch)) for value, batch in zip(program.inputs, batches, strict=True)]


def batch_sizes(inputs: Sequence[Input]) -> Sequence[int]:
    return [end.batch_size for end in inputs if end.batch_size][:1] or FREE_BATCH


def declared_sizes(value: onnx.ValueInfoProto) -> Sizes:
    if not value.type.tensor_type.HasField("shape"):
        return None
    return tuple(size.dim_value if size.dim_value > 0 else None for size in value.type.tensor_type.shape.dim)


def agrees(sizes: Sizes, shape: Sequence[int], batch_axis: int = 0) -> bool:
    """Whether `shape` fits the declared `sizes`. The batch size is not compared."""
    if sizes is None:
        return True
    pairs = enumerate(zip(sizes, shape, strict=False))
    return len(sizes) == len(shape) and all(a in (None, b) for axis, (a, b) in pairs if axis != batch_axis)


def spelled(sizes: Sequence[int | None]) -> str:
    """Return `sizes` for a message, as in ``(N, 3, ?, ?)``."""
    words = ["N", *("?" if size is None else str(size) for size in sizes[1:20])]
    return f"({', '.join(words[: len(sizes)])})"


def _input(value: onnx.ValueInfoProto, example: np.ndarray | None) -> Input:
    sizes, label, dtype = declared_sizes(value), f"its input {value.name!r:.100}", _dtype(value)
    batch_size = sizes[0] if sizes else None
    if sizes == ():
        raise BadFormatError(f"{label} is a single number, and no batch of samples.")
    if (batch_size or 0) > _LARGEST_BATCH:
        raise BadFormatError(f"{label} has a batch of {batch_size:,}, and the limit is {_LARGEST_BATCH:,}.")
    if example is not None:
        if not (example.ndim and example.dtype.kind in "biuf" and agrees(sizes, example.shape)):
            raise BadFormatError(
                f"{label} takes numbers in {f'the shape {spelled(sizes)}' if sizes else 'a batch'}, "
                f"and the example is {example.dtype} in the shape {example.shape}."
            )
        return Input(value.name, batch_size, example.shape[1:], dtype)
    if sizes is None or None in sizes[1:]:
        advice = remedy(
            "Settle that with a batch of the right shape: {}.",
            code("import_model(path, example=batch)"),
            otherwise="Export it for inputs of one size, or fix the sizes with "
            "`python -m onnxruntime.tools.make_dynamic_shape_fixed`.",
        )
        found = f"the open sizes {spelled(sizes)}" if sizes else "no shape"
        raise BadFormatError(f"{label} has {found}. {advice}")
    return Input(value.name, batch_size, tuple(filter(None, sizes[1:])), dtype)


def _dtype(value: onnx.ValueInfoProto) -> np.dtype:
    number = value.type.tensor_type.elem_type
    if number in HALVES:
        return np.dtype(np.float32)
    if number in onnx.helper.get_all_tensor_dtypes():
        if is_plain(dtype := onnx.helper.tensor_dtype_to_np_dtype(number)):
            return dtype
        kind = onnx.TensorProto.DataType.Name(number).lower()
    else:
        kind = str(number or value.type.WhichOneof("value")).removesuffix("_type")
    raise BadFormatError(f"its input {value.name!r:.100} has the type {kind}, which is not supported.")
