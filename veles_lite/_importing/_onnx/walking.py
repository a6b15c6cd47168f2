"""One pass over a program, which folds each step or hands it to the builder."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx

from veles_lite._importing._onnx import ends
from veles_lite._importing._onnx.folding import Folder, can_fold, node_of, type_of
from veles_lite._importing._onnx.programs import (
    HALVES,
    Body,
    Program,
    Reference,
    Step,
    constant_of,
    schema_of,
)
from veles_lite._importing._onnx.weights import Weights, is_named, is_weight_of
from veles_lite.znicz._building import UNKNOWN, Graph, Tensor, Unsupported, known
from veles_lite.znicz._building.operators import operators

#: Like `UNKNOWN`, but it would have been a constant. What takes only such is no further fault.
_SOME_CONSTANT: Any = object()
#: Through these, a weight stays the same parameter.
_VIEWS = ("Reshape", "Transpose", "Squeeze", "Unsqueeze", "Flatten", "Cast")
_PRODUCTS = ("MatMul", "Gemm", "Conv", "ConvTranspose")


class _Call(NamedTuple):
    """Where a body is read: what goes before the names of its scopes and of its operators."""

    scope: str = ""
    operator: str = ""
    attributes: Mapping[str, Any] = {}


def walk(graph: Graph, program: Program, inputs: Sequence[ends.Input]) -> Iterator[str]:
    """Add `program` to `graph`, and yield what the user should know."""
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
            graph.output(value.name, _plain(y))
        if (sizes := ends.declared_sizes(value)) and not ends.agrees(sizes, y.shape):
            # As onnxruntime does: such notes go stale when somebody opens or changes the input's sizes.
            declared, computed = ends.spelled(sizes), ends.spelled(y.shape)
            yield f"declares its output {value.name!r:.100} as {declared}, but computes {computed}."
    if program.is_half:
        yield f"has floats of 16 bits. The net computes in {graph.dtype}, without their rounding."


class _Walk:
    def __init__(self, graph: Graph, program: Program) -> None:
        self._graph, self._program, self._readable = graph, program, set(operators())
        self._weights, self._folder = Weights(graph, program.producer), Folder(program.tensors.count)
        #: The layers after which a single number that is added is a bias.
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
        if (function := self._program.functions.get(operator)) is not None:
            return self._called(function, inputs, _Call(f"{graph.scope}.", call.operator, attributes))
        schema = _checked_schema(operator, graph.opset, inputs, attributes)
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
        if operator in self._readable or not _is_defined(schema, graph.opset):
            return self._built(step, inputs)
        if UNKNOWN in inputs:
            return UNKNOWN
        defaults = {name: each.default_value for name, each in schema.attributes.items()}
        attributes = self._program.attributes([x for x in defaults.values() if x.name], "", 0) | attributes
        function = self._program.function(*_definition(schema, graph.opset, step, inputs))
        return self._called(function, inputs, _Call(f"{graph.scope}.", f"{operator}, whose ", attributes))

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
        operator, attributes = step.operator, dict(step.attributes)
        if (operator == "Split" and self._graph.opset < 18) or operator == "LayerNormalization":
            attributes["num_outputs"] = len(step.outputs)
        tensors = [x for x in inputs if isinstance(x, Tensor)]
        is_bias = operator == "Add" and any(x.base in self._unbiased for x in tensors)
        inputs = [
            self._weights.used(_plain(x), operator, is_bias or is_weight_of(operator, place))
            if isinstance(x, Tensor) and operator in self._readable
            else x
            for place, x in enumerate(inputs)
        ]
        y = self._graph.node(operator, *inputs, **attributes)
        if operator in _PRODUCTS and len(inputs) == 2 and y is not UNKNOWN and inputs[1].is_learned:
            channels = y.shape[1:2] if operator.startswith("Conv") else y.shape[-1:]
            self._unbiased |= {y.base} if channels == (1,) else set()
        return y

    def _of_constants(self, step: Step, inputs: Sequence[Any], call: _Call) -> Any:
        graph, operator = self._graph, step.operator
        first: Any = inputs[0] if inputs else None
        if operator == "Expand" or (operator == "Tile" and first.is_learned):
            return self._built(step, inputs)
        stays_float = step.attributes.get("to") in (None, onnx.TensorProto.FLOAT, onnx.TensorProto.DOUBLE)
        is_view = operator in _VIEWS and stays_float and is_named(first)
        if is_view and (y := graph.node(operator, *inputs, **step.attributes)).is_constant:
            return y
        arrays = [x and known(x) for x in inputs]
        if operator != "Identity":
            arrays = self._folder.fold(operator, graph.opset, arrays, len(step.outputs), step.attributes)
        is_weight = any(x and x.is_learned for x in inputs) or operator == "DequantizeLinear"
        is_weight = is_weight or (operator == "Identity" and is_named(first))
        return [
            self._stored(array, call.scope + name if is_weight else None)
            for array, name in zip(arrays, step.outputs, strict=False)
        ]

    def _stored(self, array: np.ndarray, name: str | None) -> Tensor:
        if self._program.is_half and array.dtype.name in ("float16", "bfloat16"):
            array = array.astype(np.float32)
        return self._graph.constant(array) if name is None else self._weights.stored(array, name)


def _resolved(value: Any, call: _Call) -> Any:
    return call.attributes.get(value.name) if isinstance(value, Reference) else value


def _is_constant(x: Any) -> bool:
    return x is None or x is _SOME_CONSTANT or (x is not UNKNOWN and x.is_constant)


def _plain(x: Tensor) -> Tensor:
    if not ends.is_plain(x.dtype):
        raise Unsupported(f"of {x.dtype}")
    return x


def _fitted(results: Any, outputs: Sequence[str]) -> list[Any]:
    if results is UNKNOWN or results is _SOME_CONSTANT:
        return [results] * len(outputs)
    results = [results] if isinstance(results, Tensor) else list(results)
    results = [*results, *[None] * len(outputs)][: len(outputs)]
    for place, (name, y) in enumerate(zip(outputs, results, strict=True)):
        if name and y is None:
            raise Unsupported(f"with its output number {place + 1}")
    return results


def _measured(operator: str, x: Any, start: int = 0, end: int | None = None) -> Any:
    if not isinstance(x, Tensor):
        return _SOME_CONSTANT
    return x.graph.constant(np.array(x.size if operator == "Size" else x.shape[start:end], np.int64))


def _checked_schema(operator: str, opset: int, inputs: Sequence[Any], attributes: Mapping[str, Any]) -> Any:
    """The readers take more than a file may give: they serve every opset, and PyTorch."""
    if (schema := schema_of(operator, opset)) is None:
        raise Unsupported(f"in the opset {opset}" if onnx.defs.has(operator) else "")
    for name, value in attributes.items():
        if name not in schema.attributes:
            raise Unsupported(f"with the attribute {name!r:.60}")
        if not _has_type(value, schema.attributes[name].type.name):
            raise Unsupported(f"whose attribute {name!r} is no {schema.attributes[name].type.name}")
    if missing := [
        name for name, each in schema.attributes.items() if each.required and name not in attributes
    ]:
        raise Unsupported(f"without the attribute {missing[0]!r}")
    if not schema.min_input <= len(inputs) <= schema.max_input:
        raise Unsupported(f"with {len(inputs)} inputs")
    for place, x in enumerate(inputs):
        formal = schema.inputs[min(place, len(schema.inputs) - 1)]
        # Exporters left out the roi of Resize before that became optional.
        if x is None and formal.option.name != "Optional" and formal.name != "roi":
            raise Unsupported(f"without its input {formal.name!r}")
    return schema


def _has_type(value: Any, kind: str) -> bool:
    if kind.endswith("S"):
        return isinstance(value, list) and (kind == "STRINGS" or all(_has_type(x, kind[:-1]) for x in value))
    types = {"INT": int, "FLOAT": float, "STRING": str, "TENSOR": np.ndarray, "GRAPH": Body}
    return isinstance(value, types.get(kind, object))


def _is_defined(schema: Any, opset: int) -> bool:
    """Whether ONNX defines an operator by others, of which it is more than a random draw or a rounding."""
    return can_fold(schema.name, opset) and (schema.has_function or schema.has_context_dependent_function)


def _definition(schema: Any, opset: int, step: Step, inputs: Sequence[Any]) -> tuple[onnx.FunctionProto, int]:
    """And the opset that it is written in."""
    versions = [*schema.function_opset_versions, *schema.context_dependent_function_opset_versions]
    version = max((each for each in versions if each <= opset), default=min(versions))
    if version in schema.function_opset_versions:
        text = schema.get_function_with_opset_version(version)
    else:
        node = node_of(schema, inputs, len(step.outputs), step.attributes)
        types = [onnx.TypeProto() if x is None else type_of(x.dtype, x.shape) for x in inputs]
        text = schema.get_context_dependent_function_with_opset_version(
            version, node.SerializeToString(), [each.SerializeToString() for each in types]
        )
    function = onnx.FunctionProto.FromString(text)
    if not function.node:
        raise Unsupported("with these attributes")
    for place in range(
        len(function.output)
    ):  # What nothing uses need not be supported, and may not be defined.
        if not any(step.outputs[place : place + 1]):
            function.output[place] = ""
    return function, version
