"""The pass over an ONNX program that folds each step or hands it to the builder."""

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
from veles_lite.importing.onnx.programs import HALVES, Body, Program, Reference, Step, constant_of
from veles_lite.importing.onnx.schemas import checked_schema, definition_of, is_defined
from veles_lite.importing.onnx.weights import Weights, is_named

#: Like `UNKNOWN`, for a value that would have been a constant. Operators on it are not reported again.
_SOME_CONSTANT: Any = object()
#: A weight that goes through these operators stays the same parameter.
_VIEWS = ("Reshape", "Transpose", "Squeeze", "Unsqueeze", "Flatten", "Cast")
_PRODUCTS = ("MatMul", "Gemm", "Conv", "ConvTranspose")


class _Call(NamedTuple):
    """The context of a function's body: prefixes for scopes and operators, and the call's attributes."""

    scope: str = ""
    operator: str = ""
    attributes: Mapping[str, Any] = {}


def walk(graph: Graph, program: Program, inputs: Sequence[interface.Input]) -> Iterator[str]:
    """Add `program` to `graph`, and yield warnings for the user."""
    values = dict.fromkeys(program.main.inputs, UNKNOWN)
    for end in inputs:
        with graph.reading("An input", end.name):
            shape = (end.batch_size or graph.batch_size, *end.sample_shape)
            values[end.name] = graph.input(end.name, shape, end.dtype)
    results = _Walk(graph, program).body(program.main, values, _Call())
    for value, y in zip(program.outputs, results, strict=True):
        if not isinstance(y, Tensor):
            continue
        with graph.reading("An output", value.name):
            if y.is_constant and y.shape[:1] != (graph.batch_size,):
                raise Unsupported("that does not depend on the inputs")
            graph.output(value.name, _plain(y))
            if graph.outputs[value.name].ndim > y.ndim:
                yield f"gives its output {value.name!r:.100} without a batch axis. The net puts one in front."
        if (sizes := interface.declared_sizes(value)) and not interface.agrees(
            sizes, y.shape, y.batch_axis or 0
        ):
            # As onnxruntime does: such notes go stale when somebody opens or changes the input's sizes.
            declared, computed = interface.spelled(sizes), interface.spelled(y.shape)
            yield f"declares its output {value.name!r:.100} as {declared}, but computes {computed}."
    if program.is_half:
        yield f"has floats of 16 bits. The net computes in {graph.dtype}, without their rounding."


class _Walk:
    def __init__(self, graph: Graph, program: Program) -> None:
        self._graph, self._program, self._readable = graph, program, READERS.load()
        self._weights = Weights(graph, program.producer, program.distinct_tensors)
        self._folder = ConstantFolder(program.tensors.count)
        #: The layers with one output channel and no bias. A single number that is added to them is learned.
        self._unbiased: set[Any] = set()

    def body(self, body: Body, values: MutableMapping[str, Any], call: _Call) -> list[Any]:
        for name, array in body.tensors.items():
            values[name] = self._stored(array, None if call.operator else call.scope + name)
        for step in body.steps:
            given = {name: _resolved(value, call) for name, value in step.attributes.items()}
            step = step._replace(attributes={name: x for name, x in given.items() if x is not None})
            results = [UNKNOWN] * len(step.outputs)
            # The nodes of ONNX's own definitions have no names.
            scope = call.scope.removesuffix(".") if call.operator else call.scope + step.scope
            self._graph.opset = body.opset
            with self._graph.reading(call.operator + step.operator, scope):
                results = _fitted(self._step(step, values, call), step.outputs)
            values.update((name, y) for name, y in zip(step.outputs, results, strict=True) if name)
        return [values.get(name) for name in body.outputs]

    def _step(self, step: Step, values: MutableMapping[str, Any], call: _Call) -> Any:
        graph, operator, attributes = self._graph, step.operator, step.attributes
        inputs = [values[name] if name else None for name in step.inputs]
        while inputs and inputs[-1] is None:
            inputs.pop()
        if "." in operator and operator in self._readable:  # ONNX has no schema for a user's own operator.
            return self._built(step, [UNKNOWN if x is _SOME_CONSTANT else x for x in inputs])
        if (function := self._program.functions.get(operator)) is not None:
            return self._called(function, inputs, _Call(f"{graph.scope}.", call.operator, attributes))
        schema = checked_schema(operator, graph.opset, inputs, attributes)
        if operator == "Constant":
            if (array := constant_of(attributes)) is None:
                raise Unsupported(f"with the attributes {list(attributes)}")
            return self._stored(array, None if call.operator else call.scope + step.outputs[0])
        if operator == "If":
            return self._branch(inputs[0], attributes, values, call)
        if operator in ("Shape", "Size"):
            return _measured(operator, inputs[0], **attributes)
        if operator == "CastLike" and isinstance(like := inputs[1], Tensor):
            operator, inputs = "Cast", inputs[:1]
            attributes["to"] = onnx.helper.np_dtype_to_tensor_dtype(like.dtype)
        if operator == "Cast" and attributes["to"] in HALVES and self._program.is_half:
            attributes["to"] = onnx.TensorProto.FLOAT
        step = step._replace(operator=operator)
        if all(map(_is_constant, inputs)) and can_fold(operator, graph.opset):
            return _SOME_CONSTANT if _SOME_CONSTANT in inputs else self._of_constants(step, inputs, call)
        inputs = [UNKNOWN if x is _SOME_CONSTANT else x for x in inputs]
        if UNKNOWN in inputs and is_defined(schema):
            return UNKNOWN
        try:
            return _fitted(self._built(step, inputs), step.outputs)
        except Unsupported:
            if UNKNOWN in inputs or (found := definition_of(graph.opset, step, inputs)) is None:
                raise
            faults = copy.deepcopy(graph.unsupported)
            inner = _Call(f"{graph.scope}.", f"{operator}, whose ", attributes)
            results = self._called(self._program.function(*found), inputs, inner)
            if operator in self._readable and graph.unsupported != faults:  # The reader's message is clearer.
                graph.unsupported = faults
                raise
            return results

    def _called(self, function: Body, inputs: Sequence[Any], call: _Call) -> list[Any]:
        if len(inputs) > len(function.inputs):
            raise Unsupported(f"with {len(inputs)} inputs")
        values = dict.fromkeys(function.inputs) | dict(zip(function.inputs, inputs, strict=False))
        return self.body(
            function, values, call._replace(attributes=function.defaults | dict(call.attributes))
        )

    def _branch(self, condition: Any, attributes: Mapping[str, Body], values: Any, call: _Call) -> Any:
        if not isinstance(condition, Tensor):
            return UNKNOWN
        chosen = attributes["then_branch" if known(condition, "a condition").item() else "else_branch"]
        if chosen.inputs:
            raise Unsupported("whose branch has inputs")
        return self.body(chosen, ChainMap({}, values), call)

    def _built(self, step: Step, inputs: Sequence[Any]) -> Any:
        """Hand a step to its reader, after marking which of its constant inputs are learned."""
        operator, attributes = step.operator, dict(step.attributes)
        if operator == "Cast":
            attributes["to"] = _dtype(attributes["to"])
        if (operator == "Split" and self._graph.opset < 18) or operator == "LayerNormalization":
            attributes["num_outputs"] = len(step.outputs)
        tensors = [x for x in inputs if isinstance(x, Tensor)]
        is_bias = operator == "Add" and any(x.base in self._unbiased for x in tensors)
        inputs = [
            self._weights.used(_plain(x), operator, place, is_bias)
            if isinstance(x, Tensor) and operator in self._readable
            else x
            for place, x in enumerate(inputs)
        ]
        y = self._graph.node(operator, *inputs, **attributes)
        if operator in _PRODUCTS and len(inputs) == 2 and y is not UNKNOWN and inputs[1].is_learned:
            channels = y.shape[1:2] if operator.startswith("Conv") else y.shape[-1:]
            if channels == (1,):
                self._unbiased.add(y.base)
        return y

    def _of_constants(self, step: Step, inputs: Sequence[Any], call: _Call) -> Any:
        """Compute a step whose inputs are all constant. A reshaped weight stays the same parameter."""
        graph, operator = self._graph, step.operator
        first: Any = inputs[0] if inputs else None
        is_look_up = operator == "Gather" and first.ndim == 2 and not step.attributes.get("axis")
        if (is_look_up or operator in ("Expand", "Tile")) and first.is_learned:
            return self._built(step, inputs)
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
            self._stored(array, call.scope + name if is_weight else None, is_derived=True)
            for array, name in zip(arrays, step.outputs, strict=False)
        ]

    def _stored(self, array: np.ndarray, name: str | None, is_derived: bool = False) -> Tensor:
        if self._program.is_half and array.dtype.name in ("float16", "bfloat16"):
            array = array.astype(np.float32)
        return self._graph.constant(array) if name is None else self._weights.stored(array, name, is_derived)


def _resolved(value: Any, call: _Call) -> Any:
    return call.attributes.get(value.name) if isinstance(value, Reference) else value


def _dtype(number: int) -> np.dtype:
    if number not in onnx.helper.get_all_tensor_dtypes():
        raise Unsupported(f"to the type number {number}")
    return onnx.helper.tensor_dtype_to_np_dtype(number)


def _is_constant(x: Any) -> bool:
    return x is None or x is _SOME_CONSTANT or (x is not UNKNOWN and x.is_constant)


def _plain(x: Tensor) -> Tensor:
    if not is_plain(x.dtype):
        raise Unsupported(f"of {x.dtype}")
    return x


def _fitted(results: Any, outputs: Sequence[str]) -> list[Any]:
    """Return `results` as a list with one entry for each of the node's `outputs`."""
    if results is UNKNOWN or results is _SOME_CONSTANT:
        return [results] * len(outputs)
    results = [results] if isinstance(results, Tensor) else list(results)
    results = [*results, *[None] * len(outputs)][: len(outputs)]
    for place, (name, y) in enumerate(zip(outputs, results, strict=True)):
        if name and y is None:
            raise Unsupported(f"with its output number {place + 1}")
    return results


def _measured(operator: str, x: Any, start: int = 0, end: int | None = None) -> Any:
    """Return the result of ``Shape`` or ``Size``, which is a constant."""
    if not isinstance(x, Tensor):
        return _SOME_CONSTANT
    return x.graph.constant(np.array(x.size if operator == "Size" else x.shape[start:end], np.int64))
