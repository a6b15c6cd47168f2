"""Turns an ONNX model into a `Program`: plain Python data that is checked, and ready to be walked.

Each graph or function becomes a `Body`, and each node a `Step`. Steps are sorted so that each comes after its
inputs, and those that no output needs are left out.
"""

from __future__ import annotations

import dataclasses
import functools
import graphlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx

from veles_lite.error import BadFormatError
from veles_lite.importing.onnx.files import Tensors
from veles_lite.importing.onnx.scopes import Origin, origin_of, scopes_of

OLDEST_OPSET, NEWEST_OPSET = 9, 29
MOST_STEPS, DEEPEST_CALL = 50_000, 32
HALF_FLOAT_TYPES = (onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16)
_STANDARD_DOMAINS = ("", "ai.onnx")
_CONSTANT_TYPES = {"float": np.float32, "floats": np.float32, "int": np.int64, "ints": np.int64}


class Reference(NamedTuple):
    """An attribute in a function that takes the value of the caller's attribute `name`."""

    name: str


class Step(NamedTuple):
    """One node of a graph."""

    #: The operator's name, as ``domain.Name`` outside the standard domain.
    operator: str
    #: The name is empty for an input that is left out, and for an output that nothing uses.
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: dict[str, Any]
    #: The name for its layers, and for the node in error messages.
    scope: str
    origin: Origin = Origin()

    @property
    def bodies(self) -> list[Body]:
        return [value for value in self.attributes.values() if isinstance(value, Body)]

    @property
    def needs(self) -> list[str]:
        """The names of the values that the step reads, in its subgraphs too."""
        return [*filter(None, self.inputs), *(name for body in self.bodies for name in body.outer_names)]


@dataclasses.dataclass
class Body:
    """The contents of a graph or of a function."""

    inputs: list[str]
    outputs: list[str]
    steps: list[Step]
    #: Its initializers and the values of its ``Constant`` nodes.
    tensors: dict[str, np.ndarray]
    #: The names of the values that it reads from the graph around it.
    outer_names: list[str]
    opset: int
    #: The default values of a function's attributes.
    defaults: dict[str, Any] = dataclasses.field(default_factory=dict)

    def all_steps(self) -> Iterator[Step]:
        for step in self.steps:
            yield step
            for body in step.bodies:
                yield from body.all_steps()


class Program:
    """A whole model, checked and sorted: its `main` graph, its `functions`, and facts about its exporter."""

    def __init__(self, model: onnx.ModelProto, tensors: Tensors) -> None:
        self.producer, self.tensors, graph = model.producer_name, tensors, model.graph
        self.metadata = {entry.key: entry.value for entry in model.metadata_props}
        self.graph_metadata = {entry.key: str(entry.value) for entry in graph.metadata_props}
        # Of PyTorch's two exporters, the default one gives its nodes names such as node_conv2d.
        is_of_torch_export = self.producer == "pytorch" and any(n.name[:5] == "node_" for n in graph.node)
        #: Whether its exporter stores equal tensors once, and leaves no ``Identity`` for the others.
        self.merges_equal_tensors = is_of_torch_export or self.producer == "tf2onnx"
        #: The tensors that are known to be one parameter of the source, and not several equal ones merged.
        self.distinct_tensors: set[str] = set()
        self._half_tensors: set[str] = set()
        self.main = _require_all_defined(self._graph(graph, opset := _opset(model.opset_import)))
        self.functions = {
            _operator_name(each.domain, each.name, each): self.function(
                each, _opset(each.opset_import, opset)
            )
            for each in model.functions
        }
        _check_calls(self.main, self.functions)
        self.inputs = [value for value in graph.input if value.name in self.main.inputs]
        self.outputs = list(graph.output)
        types = {value.type.tensor_type.elem_type for value in self.inputs}
        casts = [
            s
            for s in self.main.steps
            if isinstance(to := s.attributes.get("to"), int) and to in HALF_FLOAT_TYPES
        ]
        cast_sizes = [
            self.main.tensors[name].size for step in casts for name in step.needs & self.main.tensors.keys()
        ]
        #: Whether its data or its weights are 16-bit floats. If so, all such tensors are widened to 32 bits.
        self.is_half = bool(
            types & {*HALF_FLOAT_TYPES} or self._half_tensors or max(cast_sizes, default=0) > 1
        )
        types.update(value.type.tensor_type.elem_type for value in self.outputs)
        self.dtype = np.float64 if onnx.TensorProto.DOUBLE in types else np.float32

    def function(self, function: onnx.FunctionProto, opset: int) -> Body:
        body = _require_all_defined(self._body(function.input, function.output, function.node, {}, opset))
        body.defaults = self._attributes(function.attribute_proto, function.name, opset)
        return body

    def _graph(self, graph: onnx.GraphProto, opset: int) -> Body:
        if graph.sparse_initializer:
            raise BadFormatError("it has sparse initializers, which are not supported.")
        stored = {tensor.name: tensor for tensor in graph.initializer}
        inputs = [value.name for value in graph.input if value.name not in stored]
        return self._body(inputs, [value.name for value in graph.output], graph.node, stored, opset)

    def _body(self, inputs: Any, outputs: Any, nodes: Any, stored: dict[str, Any], opset: int) -> Body:
        if len(nodes) > MOST_STEPS:
            raise BadFormatError(f"it has {len(nodes):,} nodes, and the limit is {MOST_STEPS:,}.")
        names = [*inputs, *stored, *(name for node in nodes for name in node.output if name)]
        _check_names(names, [*outputs, *(text for node in nodes for text in _names_in(node))])
        steps = []
        for node, scope in zip(nodes, scopes_of(nodes, self.producer), strict=True):
            attributes = self._attributes(node.attribute, [*node.output, scope][0], opset)
            operator = _operator_name(node.domain, node.op_type, node)
            origin = origin_of(node, self.producer)
            steps.append(Step(operator, tuple(node.input), tuple(node.output), attributes, scope, origin))
        steps = _needed_in_order(steps, outputs)
        used = dict.fromkeys([*outputs, *(name for step in steps for name in step.needs)])
        tensors = {name: self._array(stored[name], name) for name in used if name in stored}
        for step in steps:
            if step.operator == "Constant" and (value := constant_of(step.attributes)) is not None:
                tensors[step.outputs[0]] = value
        steps = [
            step._replace(outputs=tuple(name if name in used else "" for name in step.outputs))
            for step in steps
            if step.outputs[0] not in tensors
        ]
        return Body(list(inputs), list(outputs), steps, tensors, sorted(used.keys() - {*names, ""}), opset)

    def _attributes(self, attributes: Iterable[Any], owner: str, opset: int) -> dict[str, Any]:
        def plain(value: Any) -> Any:
            if isinstance(value, onnx.TensorProto):
                return self._array(value, owner)
            if isinstance(value, onnx.GraphProto):
                return self._graph(value, opset)
            return value.decode(errors="replace") if isinstance(value, bytes) else value

        return {
            each.name: Reference(each.ref_attr_name)
            if each.ref_attr_name
            else plain(onnx.helper.get_attribute_value(each))
            for each in attributes
        }

    def _array(self, tensor: onnx.TensorProto, name: str) -> np.ndarray:
        array = self.tensors.read(tensor, name)
        if array.size > 1 and tensor.data_type in HALF_FLOAT_TYPES:
            self._half_tensors.add(name)
        if array.size > 1 and array.dtype.name.lstrip("b").startswith("float") and np.isnan(array).any():
            raise BadFormatError(f"the tensor {name!r:.100} holds NaN.")
        return array


def constant_of(attributes: Mapping[str, Any]) -> np.ndarray | None:
    """Return the array that a ``Constant`` node with these attributes gives, or None if it is no array."""
    if len(attributes) != 1:
        return None
    ((name, value),) = attributes.items()
    if name == "value" and isinstance(value, np.ndarray):
        return value
    if (dtype := _CONSTANT_TYPES.get(name.removeprefix("value_"))) and np.array(value).dtype.kind in "if":
        return np.array(value, dtype)
    return None


@functools.cache
def schema_of(operator: str, opset: int) -> Any:
    return onnx.defs.get_schema(operator, opset) if onnx.defs.has(operator, opset) else None


def _operator_name(domain: str, name: str, proto: Any) -> str:
    overload = f":{proto.overload}" if proto.overload else ""
    return f"{name}{overload}" if domain in _STANDARD_DOMAINS else f"{domain}.{name}{overload}"


def _opset(imports: Iterable[Any], default: int = OLDEST_OPSET) -> int:
    version = next((entry.version for entry in imports if entry.domain in _STANDARD_DOMAINS), default)
    if not OLDEST_OPSET <= version <= NEWEST_OPSET:
        raise BadFormatError(
            f"it has the opset {version}, and those from {OLDEST_OPSET} to {NEWEST_OPSET} are supported. "
            "Export it again, or convert it with onnx.version_converter."
        )
    if version > onnx.defs.onnx_opset_version():
        raise BadFormatError(
            f"it has the opset {version}, which onnx {onnx.__version__} lacks. Upgrade onnx."
        )
    return version


def _names_in(node: onnx.NodeProto) -> list[Any]:
    return [node.name, node.op_type, *node.input, *(attribute.name for attribute in node.attribute)]


def _check_names(defined: Sequence[Any], others: Sequence[Any]) -> None:
    if not all(isinstance(name, str) for name in (*defined, *others)):  # Bad UTF-8 comes as bytes.
        raise BadFormatError("it is damaged: a name in it is not valid text.")
    seen: set[str] = set()
    for name in defined:
        if name in seen:
            raise BadFormatError(f"it defines the value {name!r:.100} twice.")
        seen.add(name)


def _require_all_defined(body: Body) -> Body:
    if body.outer_names:
        raise BadFormatError(f"it uses the value {body.outer_names[0]!r:.100}, which nothing defines.")
    return body


def _needed_in_order(steps: Sequence[Step], outputs: Iterable[str]) -> list[Step]:
    """Return the steps that `outputs` need, each after its sources, and if possible in the file's order."""
    producers = {name: index for index, step in enumerate(steps) for name in step.outputs if name}
    sources: dict[int, list[int]] = {}
    waiting = [producers[name] for name in outputs if name in producers]
    while waiting:
        if (index := waiting.pop()) not in sources:
            sources[index] = [producers[name] for name in steps[index].needs if name in producers]
            waiting += sources[index]
    if all(source < index for index in sources for source in sources[index]):
        return [steps[index] for index in sorted(sources)]
    try:
        return [steps[index] for index in graphlib.TopologicalSorter(sources).static_order()]
    except graphlib.CycleError as error:
        raise BadFormatError(
            f"its graph has a cycle through {steps[error.args[1][0]].scope!r:.100}."
        ) from None


def _check_calls(main: Body, functions: Mapping[str, Body]) -> None:
    """Refuse recursion, and nested functions that would expand to too many nodes."""
    bodies: dict[Any, Body] = {None: main}  # The main graph has no name.
    bodies |= functions
    steps = {name: [step.operator for step in body.all_steps()] for name, body in bodies.items()}
    calls = {name: [each for each in operators if each in functions] for name, operators in steps.items()}
    counts: dict[Any, int] = {}
    depths: dict[Any, int] = {}
    try:
        for name in graphlib.TopologicalSorter(calls).static_order():
            counts[name] = len(steps[name]) + sum(counts[each] for each in calls[name])
            depths[name] = max((depths[each] + 1 for each in calls[name]), default=0)
            if counts[name] > MOST_STEPS or depths[name] > DEEPEST_CALL:
                raise BadFormatError(
                    f"its functions expand to over {MOST_STEPS:,} nodes, or nest over {DEEPEST_CALL} deep."
                )
    except graphlib.CycleError as error:
        raise BadFormatError(f"its function {error.args[1][0]!r:.100} calls itself.") from None
