"""From a model's units to a checked ONNX file."""

from __future__ import annotations

import functools
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from veles_lite import __version__
from veles_lite.export.graph import OPSET, ExportError, Graph
from veles_lite.export.padding import PaddedPorts
from veles_lite.export.preprocessing import (
    converted,
    gives_doubles,
    metadata,
    preprocess,
    read_out,
    takes_doubles,
)
from veles_lite.loader.averaging import conversion, in_common
from veles_lite.loader.preprocessing import Preprocessing
from veles_lite.net import Node, Value
from veles_lite.net.onnx import DOUBLE, FLOAT, Port, natural, planar
from veles_lite.net.running import Executable
from veles_lite.net.source import Arrangement
from veles_lite.snapshots.trained import Trained
from veles_lite.support.files import replacing
from veles_lite.znicz.training.signatures import as_exported

if TYPE_CHECKING:
    from veles_lite.prediction import Model

_BATCH = "batch"
_IR_VERSION = 8
_LARGEST_FILE = 2**31 - 1  # Of protobuf.


def export_onnx(model: Model, path: str | os.PathLike[str]) -> None:
    """Write what ``model.predict`` computes as an ONNX model, for raw samples at the net's input size."""
    write_onnx([member.trained for member in model.members], path)


def write_onnx(members: Sequence[Trained], path: str | os.PathLike[str]) -> None:
    """Several nets with the same ends give the mean of their answers."""
    graph, outputs = Graph(), members[0].outputs
    preprocessing = in_common([trained.preprocessing for trained in members])
    has_double_input = any(not each.is_bare and takes_doubles(each.preprocessing) for each in members)
    has_double_output = any(gives_doubles(each.preprocessing) for each in members)
    onnx, added = (
        graph.onnx,
        [_add_net(graph, each, preprocessing, has_double_input, has_double_output) for each in members],
    )
    if any(inputs != added[0][0] for inputs, _ in added):
        raise ExportError("The members of the ensemble take samples of different sizes.")
    for place, end in enumerate(outputs):
        answers = [names[place] for _, names in added]
        if len(answers) > 1:  # Runtimes have no Mean of doubles.
            count = graph.constant(float(len(answers)), np.float64 if has_double_output else np.float32)
            answers = [graph.node("Div", graph.node("Sum", *answers), count)]
        graph.nodes.append(onnx.helper.make_node("Identity", answers, [end.name], end.name))
    inputs = added[0][0]
    if (size := sum(len(constant.raw_data) + 1000 for constant in graph.constants)) > _LARGEST_FILE:
        raise ExportError(f"The net takes {size:,} bytes, and an ONNX file holds {_LARGEST_FILE:,} at most.")
    ends = (
        [onnx.helper.make_tensor_value_info(end.name, kind, end.with_batch(_BATCH)) for end in each]
        for each, kind in (
            (inputs, DOUBLE if has_double_input else FLOAT),
            (outputs, DOUBLE if has_double_output else FLOAT),
        )
    )
    made = onnx.helper.make_model(
        onnx.helper.make_graph(graph.nodes, "net", *ends, graph.constants),
        opset_imports=[onnx.helper.make_opsetid("", OPSET)],
        ir_version=_IR_VERSION,
        producer_name="veles_lite",
        producer_version=__version__,
    )
    signature = members[0].signature if members[0].is_bare else as_exported(preprocessing)
    if has_double_input:
        signature = signature.with_input(dtype="float64")
    onnx.helper.set_model_props(
        made, metadata(preprocessing) | {"signature": json.dumps(signature.to_stored())}
    )
    try:
        onnx.checker.check_model(made, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        raise ExportError(f"ONNX's checker rejects the model: {str(error).strip()}") from None
    try:
        with replacing(Path(path).expanduser()) as temporary:
            temporary.write_bytes(made.SerializeToString())
    except OSError as error:
        raise ExportError(f"Cannot write {path}: {error.strerror}.") from error


def _add_net(
    graph: Graph, trained: Trained, common: Preprocessing, has_double_input: bool, has_double_output: bool
) -> tuple[list[Arrangement], list[str]]:
    """What it takes, and the names of its answers."""
    _, preprocessing, inputs, outputs, is_bare, _ = trained
    graph.scope, ports, net = "input", {}, trained.executable.graph
    for (name, value), end in zip(net.inputs.items(), inputs, strict=True):
        ports[name] = _arriving(graph, end, value)
    if not is_bare:
        (name, port), (end,) = *ports.items(), inputs
        own = conversion(common, preprocessing)
        x = end.name if own is None else converted(graph, own, end.name, has_double_input)
        shape, first = preprocess(graph, preprocessing, x, has_double_input)
        shape = shape if own is None else common.raw_shape
        inputs, ports[name] = [Arrangement.alike(end.name, shape)], port._replace(name=first)
    padding = None
    if trained.input.lengths:
        padding = PaddedPorts(graph, ports[name])
        ports[name] = padding.input
    _add_layers(graph, trained.executable, ports, padding)
    graph.scope = "output"
    leaving = (_leaving(graph, end, ports[name]) for name, end in zip(net.outputs, outputs, strict=True))
    return inputs, [read_out(graph, preprocessing, last, has_double_output) for last in leaving]


def _arriving(graph: Graph, end: Arrangement, value: Value) -> Port:
    shape = value.sample_shape
    if _is_planar(end, shape):
        return Port(end.name, shape, is_planar=True)
    return Port(_moved(graph, end.name, end.shape, end.factors, end.order, shape), shape)


def _leaving(graph: Graph, end: Arrangement, y: Port) -> str:
    if _is_planar(end, y.shape) and not end.batch_axis:
        return planar(graph, y)
    factors = [end.factors[place] for place in end.order]
    name = _moved(graph, natural(graph, y), y.shape, factors, np.argsort(end.order), end.shape)
    order = [*range(1, end.batch_axis + 1), 0, *range(end.batch_axis + 1, len(end.shape) + 1)]
    return graph.node("Transpose", name, perm=order) if end.batch_axis else name


def _is_planar(end: Arrangement, ours: tuple[int, ...]) -> bool:
    if len(ours) != 3 or end.shape != (theirs := Arrangement.channels_first(end.name, ours)).shape:
        return False
    return end == theirs or 1 in theirs.factors


def _moved(graph: Graph, x: str, shape: Any, factors: Any, order: Any, new_shape: Any) -> str:
    if len(order) > 1:
        x = graph.node("Reshape", x, [0, *factors])
        x = graph.node("Transpose", x, perm=[0, *(1 + int(place) for place in order)])
    return graph.node("Reshape", x, [0, *new_shape]) if len(order) > 1 or shape != new_shape else x


def _add_layers(
    graph: Graph, executable: Executable, ports: dict[str, Port], padding: PaddedPorts | None
) -> None:
    """Give `ports` the output of each node."""
    for node in executable.graph.nodes:
        if not (unit := executable.units[node.name]).gate_skip:
            graph.scope, operands = node.name, executable.graph.operands_of(node)
            is_fed = bool(node.inputs) and all(name in ports for name in operands)
            given = [ports[name] for name in operands if is_fed]
            add = functools.partial(_add_layer, graph, node, unit)
            wrapper = getattr(unit, "wrapper_", None)
            ports[node.name] = padding.around(wrapper, given, add) if padding and wrapper else add(given)


def _add_layer(graph: Graph, node: Node, unit: Any, operands: list[Port]) -> Port:
    """A subclass exports as its base does only while it computes the same."""
    is_own = getattr(unit, "export_onnx", None) is not None
    if not (is_own or getattr(unit, "to_onnx", None)):
        raise ExportError(
            f"{unit} has no ONNX form. Give its class a method export_onnx(self, graph, *inputs)."
        )
    if not operands or node.output is None:
        raise ExportError(f"{unit} cannot be exported: it does not take a layer's output to its own.")
    if not is_own:
        try:
            return unit.to_onnx(graph, *operands)
        except NotImplementedError as error:
            raise ExportError(f"{unit} cannot be exported: {error}.") from None
    name = unit.export_onnx(graph, *(natural(graph, x) for x in operands[: len(node.inputs)]))
    if not isinstance(name, str):
        raise ExportError(f"export_onnx of {unit} must return what graph.node gave for its output.")
    return Port(name, node.output.sample_shape)
