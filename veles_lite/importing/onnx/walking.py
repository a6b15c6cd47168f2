"""Walks the steps of an ONNX program, and adds them to the builder's graph.

A step with only constant inputs is computed at once. Any other goes to its operator's reader. If there is no
reader, or it refuses, ONNX's definition of the operator in simpler ones is walked instead.
"""

from __future__ import annotations

import copy
from collections import ChainMap
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx

from veles_lite.importing.builder import Graph, Tensor, Unsupported, known
from veles_lite.importing.builder.registry import READERS, UNKNOWN
from veles_lite.importing.builder.tensors import is_plain
from veles_lite.importing.onnx import interface
from veles_lite.importing.onnx.folding import ConstantFolder, can_fold
from veles_lite.importing.onnx.programs import HALF_FLOAT_TYPES, Body, Program, Reference, Step, constant_of
from veles_lite.importing.onnx.schemas import checked_schema, definition_of, has_definition
from veles_lite.importing.onnx.weights import Weights, is_named

#: Like `UNKNOWN`, this stands for a value that an unsupported operator has kept from being computed. It would
#: have been a constant, so the operators on it need no reader, and are not reported as unsupported.
_UNKNOWN_CONSTANT: Any = object()
#: A weight that goes through these operators stays the same parameter.
_VIEWS = ("Reshape", "Transpose", "Squeeze", "Unsqueeze", "Flatten", "Cast")
_PRODUCTS = ("MatMul", "Gemm", "Conv", "ConvTranspose")


class _Context(NamedTuple):
    """The call of the function whose body is being walked. It is empty for the main graph."""

    #: The prefix for the names of layers and tensors.
    scope: str = ""
    #: The prefix for operators in error messages. It is set only inside ONNX's own definition of an operator.
    operator: str = ""
    attributes: Mapping[str, Any] = {}


def walk(graph: Graph, program: Program, inputs: Sequence[interface.ModelInput]) -> Iterator[str]:
    """Add `program` to `graph`, and yield warnings for the user."""
    values = dict.fromkeys(program.main.inputs, UNKNOWN)
    for each in inputs:
        with graph.reading("An input", each.name):
            shape = (each.batch_size or graph.batch_size, *each.sample_shape)
            values[each.name] = graph.input(each.name, shape, each.dtype)
    results = _Walk(graph, program).body(program.main, values, _Context())
    for value, y in zip(program.outputs, results, strict=True):
        if not isinstance(y, Tensor):
            continue
        with graph.reading("An output", value.name):
            if y.is_constant and y.shape[:1] != (graph.batch_size,):
                raise Unsupported("that does not depend on the inputs")
            graph.output(value.name, _require_plain_type(y))
            if graph.outputs[value.name].ndim > y.ndim:
                yield f"gives its output {value.name!r:.100} without a batch axis. The net puts one in front."
        sizes = interface.declared_sizes(value)
        if sizes and not interface.fits_declared(sizes, y.shape, y.batch_axis or 0):
            # Declared shapes go stale when a file's input sizes are edited, so onnxruntime only warns too.
            declared, computed = interface.format_shape(sizes), interface.format_shape(y.shape)
            yield f"declares its output {value.name!r:.100} as {declared}, but computes {computed}."
    if program.is_half:
        yield f"has floats of 16 bits. The net computes in {graph.dtype}, without their rounding."


class _Walk:
    def __init__(self, graph: Graph, program: Program) -> None:
        self._graph, self._program, self._readers = graph, program, READERS.load()
        self._weights = Weights(graph, program.producer, program.distinct_tensors)
        self._folder = ConstantFolder(program.tensors.count)
        #: The layers with one output channel and no bias. A single number that is added to them is learned.
        self._unbiased: set[Any] = set()

    def body(self, body: Body, values: MutableMapping[str, Any], context: _Context) -> list[Any]:
        for name, array in body.tensors.items():
            values[name] = self._constant(array, None if context.operator else context.scope + name)
        for step in body.steps:
            given = {name: _resolve_reference(value, context) for name, value in step.attributes.items()}
            step = step._replace(attributes={name: x for name, x in given.items() if x is not None})
            results = [UNKNOWN] * len(step.outputs)
            # The nodes of ONNX's own definitions have no names.
            scope = context.scope.removesuffix(".") if context.operator else context.scope + step.scope
            self._graph.opset = body.opset
            with self._graph.reading(context.operator + step.operator, scope):
                results = _one_per_output(self._step(step, values, context), step.outputs)
            values.update((name, y) for name, y in zip(step.outputs, results, strict=True) if name)
        return [values.get(name) for name in body.outputs]

    def _step(self, step: Step, values: MutableMapping[str, Any], context: _Context) -> Any:
        graph, operator, attributes = self._graph, step.operator, step.attributes
        inputs = [values[name] if name else None for name in step.inputs]
        while inputs and inputs[-1] is None:
            inputs.pop()
        if "." in operator and operator in self._readers:  # ONNX has no schema for a user's own operator.
            return self._read_step(step, [UNKNOWN if x is _UNKNOWN_CONSTANT else x for x in inputs])
        if (function := self._program.functions.get(operator)) is not None:
            return self._inline(function, inputs, _Context(f"{graph.scope}.", context.operator, attributes))
        schema = checked_schema(operator, graph.opset, inputs, attributes)
        if operator == "Constant":
            if (array := constant_of(attributes)) is None:
                raise Unsupported(f"with the attributes {list(attributes)}")
            return self._constant(array, None if context.operator else context.scope + step.outputs[0])
        if operator == "If":
            return self._inline_branch(inputs[0], attributes, values, context)
        if operator in ("Shape", "Size"):
            return _shape_or_size(operator, inputs[0], **attributes)
        if operator == "CastLike" and isinstance(like := inputs[1], Tensor):
            operator, inputs = "Cast", inputs[:1]
            attributes["to"] = onnx.helper.np_dtype_to_tensor_dtype(like.dtype)
        if operator == "Cast" and attributes["to"] in HALF_FLOAT_TYPES and self._program.is_half:
            attributes["to"] = onnx.TensorProto.FLOAT
        step = step._replace(operator=operator)
        if all(map(_is_constant, inputs)) and can_fold(operator, graph.opset):
            return _UNKNOWN_CONSTANT if _UNKNOWN_CONSTANT in inputs else self._fold(step, inputs, context)
        inputs = [UNKNOWN if x is _UNKNOWN_CONSTANT else x for x in inputs]
        if UNKNOWN in inputs and has_definition(schema):
            return UNKNOWN
        try:
            return _one_per_output(self._read_step(step, inputs), step.outputs)
        except Unsupported:
            if UNKNOWN in inputs or (found := definition_of(graph.opset, step, inputs)) is None:
                raise
            unsupported_before = copy.deepcopy(graph.unsupported)
            inner = _Context(f"{graph.scope}.", f"{operator}, whose ", attributes)
            results = self._inline(self._program.function(*found), inputs, inner)
            # If the definition fails too, report the reader's refusal, which is clearer.
            if operator in self._readers and graph.unsupported != unsupported_before:
                graph.unsupported = unsupported_before
                raise
            return results

    def _inline(self, function: Body, inputs: Sequence[Any], context: _Context) -> list[Any]:
        if len(inputs) > len(function.inputs):
            raise Unsupported(f"with {len(inputs)} inputs")
        values = dict.fromkeys(function.inputs) | dict(zip(function.inputs, inputs, strict=False))
        return self.body(
            function, values, context._replace(attributes=function.defaults | dict(context.attributes))
        )

    def _inline_branch(
        self, condition: Any, attributes: Mapping[str, Body], values: Any, context: _Context
    ) -> Any:
        if not isinstance(condition, Tensor):
            return UNKNOWN
        chosen = attributes["then_branch" if known(condition, "a condition").item() else "else_branch"]
        if chosen.inputs:
            raise Unsupported("whose branch has inputs")
        return self.body(chosen, ChainMap({}, values), context)

    def _read_step(self, step: Step, inputs: Sequence[Any]) -> Any:
        """Hand a step to its reader, after marking which of its constant inputs are learned."""
        operator, attributes = step.operator, dict(step.attributes)
        if operator == "Cast":
            attributes["to"] = _dtype(attributes["to"])
        if (operator == "Split" and self._graph.opset < 18) or operator == "LayerNormalization":
            attributes["num_outputs"] = len(step.outputs)
        tensors = [x for x in inputs if isinstance(x, Tensor)]
        is_bias = operator == "Add" and any(x.base in self._unbiased for x in tensors)
        inputs = [
            self._weights.used(_require_plain_type(x), operator, index, is_bias)
            if isinstance(x, Tensor) and operator in self._readers
            else x
            for index, x in enumerate(inputs)
        ]
        y = self._graph.node(operator, *inputs, **attributes)
        if operator in _PRODUCTS and len(inputs) == 2 and y is not UNKNOWN and inputs[1].is_learned:
            channels = y.shape[1:2] if operator.startswith("Conv") else y.shape[-1:]
            if channels == (1,):
                self._unbiased.add(y.base)
        return y

    def _fold(self, step: Step, inputs: Sequence[Any], context: _Context) -> Any:
        """Compute a step whose inputs are all constant. A reshaped weight stays the same parameter."""
        graph, operator = self._graph, step.operator
        first: Any = inputs[0] if inputs else None
        is_row_lookup = operator == "Gather" and first.ndim == 2 and not step.attributes.get("axis")
        if (is_row_lookup or operator in ("Expand", "Tile")) and first.is_learned:
            return self._read_step(
                step, inputs
            )  # Layers do this, so that the gradient reaches the parameter.
        stays_float = step.attributes.get("to") in (None, onnx.TensorProto.FLOAT, onnx.TensorProto.DOUBLE)
        is_view = operator in _VIEWS and stays_float and is_named(first)
        attributes = {name: _dtype(x) if name == "to" else x for name, x in step.attributes.items()}
        if is_view and (y := graph.node(operator, *inputs, **attributes)).is_constant:
            return y
        arrays = [x and known(x) for x in inputs]
        if operator != "Identity":
            arrays = self._folder.fold(operator, graph.opset, arrays, len(step.outputs), step.attributes)
        is_weight = any(x and x.is_learned for x in inputs) or operator == "DequantizeLinear"
        is_weight = is_weight or (operator == "Identity" and is_named(first))
        return [
            self._constant(array, context.scope + name if is_weight else None, is_derived=True)
            for array, name in zip(arrays, step.outputs, strict=False)
        ]

    def _constant(self, array: np.ndarray, name: str | None, is_derived: bool = False) -> Tensor:
        if self._program.is_half and array.dtype.name in ("float16", "bfloat16"):
            array = array.astype(np.float32)
        return self._graph.constant(array) if name is None else self._weights.stored(array, name, is_derived)


def _resolve_reference(value: Any, context: _Context) -> Any:
    return context.attributes.get(value.name) if isinstance(value, Reference) else value


def _dtype(number: int) -> np.dtype:
    if number not in onnx.helper.get_all_tensor_dtypes():
        raise Unsupported(f"to the type number {number}")
    return onnx.helper.tensor_dtype_to_np_dtype(number)


def _is_constant(x: Any) -> bool:
    return x is None or x is _UNKNOWN_CONSTANT or (x is not UNKNOWN and x.is_constant)


def _require_plain_type(x: Tensor) -> Tensor:
    if not is_plain(x.dtype):
        raise Unsupported(f"of {x.dtype}")
    return x


def _one_per_output(results: Any, outputs: Sequence[str]) -> list[Any]:
    """Return `results` as a list with one entry for each of the node's `outputs`."""
    if results is UNKNOWN or results is _UNKNOWN_CONSTANT:
        return [results] * len(outputs)
    results = [results] if isinstance(results, Tensor) else list(results)
    results = [*results, *[None] * len(outputs)][: len(outputs)]
    for number, (name, y) in enumerate(zip(outputs, results, strict=True), 1):
        if name and y is None:
            raise Unsupported(f"with its output number {number}")
    return results


def _shape_or_size(operator: str, x: Any, start: int = 0, end: int | None = None) -> Any:
    """Return the result of ``Shape`` or ``Size``, which is a constant."""
    if not isinstance(x, Tensor):
        return _UNKNOWN_CONSTANT
    return x.graph.constant(np.array(x.size if operator == "Size" else x.shape[start:end], np.int64))
