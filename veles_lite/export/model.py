"""Writes a model's preprocessing and layers as a checked ONNX file."""

from __future__ import annotations

import functools
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from veles_lite import __version__
from veles_lite.export.graph import OPSET, ExportError, Graph, PaddedPorts
from veles_lite.export.preprocessing import (
    add_member_conversion,
    add_postprocessing,
    add_preprocessing,
    gives_doubles,
    metadata,
    takes_doubles,
)
from veles_lite.loader.averaging import common_preprocessing, conversion
from veles_lite.loader.preprocessing import Preprocessing
from veles_lite.net import Node, Value
from veles_lite.net.layer import traits_of
from veles_lite.net.onnx import DOUBLE, FLOAT, INT32, INT64, Port, in_unit_layout, planar
from veles_lite.net.running import Executable
from veles_lite.net.source import Arrangement
from veles_lite.snapshots.trained import Trained
from veles_lite.support.files import replacing
from veles_lite.znicz.training.signatures import exported_signature

if TYPE_CHECKING:
    from veles_lite.prediction import Model

_Shape = tuple[int, ...]
_BATCH = "batch"
_IR_VERSION = 8
#: Protobuf cannot hold more bytes than this.
_LARGEST_FILE = 2**31 - 1
#: This is a generous allowance for a constant's name and shape, and for the nodes that use it.
_OVERHEAD_PER_CONSTANT = 1000
_INTEGER_TYPES = {"int32": INT32, "int64": INT64}


def export_onnx(model: Model, path: str | os.PathLike[str]) -> None:
    """Write what ``model.predict`` computes as an ONNX model, for raw samples at the net's input size."""
    write_onnx([member.trained for member in model.members], path)


def write_onnx(members: Sequence[Trained], path: str | os.PathLike[str]) -> None:
    """Write an ONNX model that gives the mean of the answers of `members`, which take and give the same."""
    graph, first = Graph(), members[0]
    preprocessing = common_preprocessing([each.preprocessing for each in members])
    signature = first.signature if first.is_bare else exported_signature(preprocessing)
    if any(not each.is_bare and takes_doubles(each.preprocessing) for each in members):
        signature = signature.with_input(dtype="float64")
        input_types = [DOUBLE]
    elif first.is_bare:
        input_types = [_INTEGER_TYPES.get(each.dtype, FLOAT) for each in signature.inputs]
    else:
        input_types = [FLOAT]
    gives_double = any(gives_doubles(each.preprocessing) for each in members)
    added = [_add_net(graph, each, preprocessing, input_types, gives_double) for each in members]
    inputs, _ = added[0]
    if any(own_inputs != inputs for own_inputs, _ in added):
        raise ExportError("The members of the ensemble take samples of different sizes.")
    onnx = graph.onnx
    for index, end in enumerate(first.outputs):
        answers = [names[index] for _, names in added]
        if len(answers) > 1:  # Runtimes lack the operator Mean for doubles.
            count = graph.constant(float(len(answers)), np.float64 if gives_double else np.float32)
            answers = [graph.node("Div", graph.node("Sum", *answers), count)]
        graph.nodes.append(onnx.helper.make_node("Identity", answers, [end.name], end.name))
    size = sum(array.nbytes + _OVERHEAD_PER_CONSTANT for array in graph.constants.values())
    if size > _LARGEST_FILE:
        raise ExportError(f"The net takes {size:,} bytes, and an ONNX file holds {_LARGEST_FILE:,} at most.")

    def value_info(end: Arrangement, element_type: int) -> Any:
        return onnx.helper.make_tensor_value_info(end.name, element_type, end.with_batch(_BATCH))

    onnx_inputs = list(map(value_info, inputs, input_types))
    onnx_outputs = [value_info(end, DOUBLE if gives_double else FLOAT) for end in first.outputs]
    model = onnx.helper.make_model(
        onnx.helper.make_graph(graph.nodes, "net", onnx_inputs, onnx_outputs),
        opset_imports=[onnx.helper.make_opsetid("", OPSET)],
        ir_version=_IR_VERSION,
        producer_name="veles_lite",
        producer_version=__version__,
    )
    onnx.helper.set_model_props(
        model, metadata(preprocessing) | {"signature": json.dumps(signature.to_stored())}
    )
    for name, array in graph.constants.items():
        element_type = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
        data = array.astype(array.dtype.newbyteorder("<"), copy=False).tobytes()
        model.graph.initializer.add(name=name, dims=array.shape, data_type=element_type, raw_data=data)
    content = model.SerializeToString()
    del model, graph  # The checker makes copies of its own.
    try:
        onnx.checker.check_model(content, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        raise ExportError(f"ONNX's checker rejects the model: {str(error).strip()}") from None
    try:
        with replacing(Path(path).expanduser()) as temporary:
            temporary.write_bytes(content)
    except OSError as error:
        raise ExportError(f"Cannot write {path}: {error.strerror}.") from error


def _add_net(
    graph: Graph, trained: Trained, common: Preprocessing, input_types: list[int], gives_double: bool
) -> tuple[list[Arrangement], list[str]]:
    """Add one net with its preprocessing, and return the inputs that it takes and its answers' names."""
    net, preprocessing, inputs = trained.executable.graph, trained.preprocessing, trained.inputs
    graph.scope, ports = "input", {}
    for (name, value), end, element_type in zip(net.inputs.items(), inputs, input_types, strict=True):
        ports[name] = _add_input_conversion(graph, end, value)
        # Only a layer that looks up indices reads integers. The ONNX forms of all others compute in floats.
        uses = {traits_of(user.unit_class).integer_input for user in net.users(name)}
        only_indexes = uses <= {"indices", "ignored"}
        if element_type in _INTEGER_TYPES.values() and not (value.is_integer and only_indexes):
            ports[name] = ports[name]._replace(name=graph.node("Cast", ports[name].name, to=FLOAT))
    if not trained.is_bare:
        # A net that was trained with a loader has exactly one input.
        [(name, port)], [end] = ports.items(), inputs
        takes_double = input_types == [DOUBLE]
        to_member = conversion(common, preprocessing)
        x = end.name if to_member is None else add_member_conversion(graph, to_member, end.name, takes_double)
        shape, net_input = add_preprocessing(graph, preprocessing, x, takes_double)
        inputs = [Arrangement.same_order(end.name, shape if to_member is None else common.raw_shape)]
        ports[name] = port._replace(name=net_input)
    padding = None
    if trained.input.lengths:
        padding = PaddedPorts(graph, ports[name])
        ports[name] = padding.input
    _add_layers(graph, trained.executable, ports, padding)
    graph.scope = "output"
    ends = zip(net.outputs, trained.outputs, strict=True)
    leaving = (_add_output_conversion(graph, end, ports[name]) for name, end in ends)
    return inputs, [add_postprocessing(graph, preprocessing, last, gives_double) for last in leaving]


def _add_input_conversion(graph: Graph, end: Arrangement, value: Value) -> Port:
    """Return the port at which an input of the ONNX model reaches the first layers."""
    shape = value.sample_shape
    if _is_planar(end, shape):
        return Port(end.name, shape, is_planar=True)
    return Port(_add_permutation(graph, end.name, end.shape, end.factors, end.order, shape), shape)


def _add_output_conversion(graph: Graph, end: Arrangement, y: Port) -> str:
    """Return the name of the output `y` in the layout that `end` asks for."""
    if _is_planar(end, y.shape) and not end.batch_axis:
        return planar(graph, y)
    factors = [end.factors[axis] for axis in end.order]
    name = _add_permutation(
        graph, in_unit_layout(graph, y), y.shape, factors, np.argsort(end.order).tolist(), end.shape
    )
    if not end.batch_axis:
        return name
    order = list(range(1, len(end.shape) + 1))
    order.insert(end.batch_axis, 0)
    return graph.node("Transpose", name, perm=order)


def _is_planar(end: Arrangement, net_shape: _Shape) -> bool:
    """Return whether `end` is the net's image with its channels first."""
    if len(net_shape) != 3:
        return False
    channels_first = Arrangement.channels_first(end.name, net_shape)
    # With a single channel or pixel, both layouts have the values in the same order.
    return end.shape == channels_first.shape and (end == channels_first or 1 in channels_first.factors)


def _add_permutation(
    graph: Graph, x: str, shape: _Shape, factors: Sequence[int], order: Sequence[int], new_shape: _Shape
) -> str:
    """Return `x` with each sample reshaped to `factors`, transposed by `order`, and given `new_shape`."""
    if len(order) > 1:
        x = graph.node("Reshape", x, [0, *factors])
        x = graph.node("Transpose", x, perm=[0, *(1 + int(axis) for axis in order)])
    return graph.node("Reshape", x, [0, *new_shape]) if len(order) > 1 or shape != new_shape else x


def _add_layers(
    graph: Graph, executable: Executable, ports: dict[str, Port], padding: PaddedPorts | None
) -> None:
    """Add the operators of each layer, and enter its output in `ports`."""
    for node in executable.graph.nodes:
        if not (unit := executable.units[node.name]).gate_skip:
            graph.scope, operands = node.name, executable.graph.operands_of(node)
            # A hand-wired unit may read Arrays that no layer gives. `_add_layer` refuses it then.
            has_known_inputs = bool(node.inputs) and all(name in ports for name in operands)
            given = [ports[name] for name in operands] if has_known_inputs else []
            add = functools.partial(_add_layer, graph, node, unit)
            wrapper = getattr(unit, "wrapper_", None)
            ports[node.name] = padding.add_padded(wrapper, given, add) if padding and wrapper else add(given)


def _add_layer(graph: Graph, node: Node, unit: Any, operands: list[Port]) -> Port:
    """Add one layer by its ``export_onnx``, which takes names, or else by ``to_onnx``, which takes ports."""
    has_export_onnx = getattr(unit, "export_onnx", None) is not None
    if not (has_export_onnx or getattr(unit, "to_onnx", None)):
        raise ExportError(
            f"{unit} has no ONNX form. Give its class a method export_onnx(self, graph, *inputs)."
        )
    if not operands or node.output is None:
        raise ExportError(f"{unit} cannot be exported: it does not take a layer's output to its own.")
    if not has_export_onnx:
        try:
            return unit.to_onnx(graph, *operands)
        except NotImplementedError as error:
            raise ExportError(f"{unit} cannot be exported: {error}.") from None
    name = unit.export_onnx(graph, *(in_unit_layout(graph, x) for x in operands[: len(node.inputs)]))
    if not isinstance(name, str):
        raise ExportError(f"export_onnx of {unit} must return what graph.node gave for its output.")
    return Port(name, node.output.sample_shape)
