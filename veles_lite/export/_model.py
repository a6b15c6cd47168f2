"""From a model's units to a checked ONNX file."""

from __future__ import annotations

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from veles_lite import __version__
from veles_lite._support.files import replacing
from veles_lite._support.origin import is_built_in
from veles_lite.export import _layers, _pooling
from veles_lite.export._graph import OPSET, ExportError, Graph, Value, natural
from veles_lite.export._preprocessing import preprocess
from veles_lite.memory import Array
from veles_lite.prediction import Model
from veles_lite.prediction._net import Net
from veles_lite.znicz.depooling import Depooling

_INPUT, _OUTPUT, _BATCH = "samples", "outputs", "batch"
_IR_VERSION = 8
_LARGEST_FILE = 2**31 - 1  # Of protobuf.
_COMPUTING = ("run", "numpy_run", "ocl_run")


def export_onnx(model: Model, path: str | os.PathLike[str]) -> None:
    """Write what ``model.predict`` computes as an ONNX model, for float32 samples at the net's input size."""
    graph, net = Graph(), model._net
    onnx, preprocessing = graph._onnx, net.preprocessing
    graph._scope = "input"
    shape, first = preprocess(graph, preprocessing, _INPUT)
    last = natural(graph, _add_units(graph, net, Value(first, preprocessing.sample_shape)))
    graph._scope = "output"
    if (scaling := preprocessing.target_normalizer) is not None:
        last = graph.node("Add", graph.node("Mul", last, np.asarray(scaling.std)), np.asarray(scaling.mean))
    nodes = [*graph._nodes, onnx.helper.make_node("Identity", [last], [_OUTPUT], _OUTPUT)]
    if (size := sum(len(constant.raw_data) + 1000 for constant in graph._constants)) > _LARGEST_FILE:
        raise ExportError(f"The net takes {size:,} bytes, and an ONNX file holds {_LARGEST_FILE:,} at most.")
    ends = [
        [onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [_BATCH, *sample])]
        for name, sample in ((_INPUT, shape), (_OUTPUT, net.output.shape[1:]))
    ]
    made = onnx.helper.make_model(
        onnx.helper.make_graph(nodes, "net", *ends, graph._constants),
        opset_imports=[onnx.helper.make_opsetid("", OPSET)],
        ir_version=_IR_VERSION,
        producer_name="veles_lite",
        producer_version=__version__,
    )
    if model.class_names is not None:
        onnx.helper.set_model_props(made, {"class_names": json.dumps(model.class_names)})
    try:
        onnx.checker.check_model(made, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        raise ExportError(f"ONNX's checker rejects the model: {str(error).strip()}") from None
    try:
        with replacing(Path(path).expanduser()) as temporary:
            temporary.write_bytes(made.SerializeToString())
    except OSError as error:
        raise ExportError(f"Cannot write {path}: {error.strerror}.") from error


def _add_units(graph: Graph, net: Net, first: Value) -> Value:
    # Layers take turns in their Arrays, so each stands for what was written to it last.
    values = {id(net.input): first}
    inputs_of: dict[Any, list[Value]] = {}
    unit: Any
    for unit in (unit for unit in net.units if not unit.gate_skip):
        if is_built_in(type(unit)) and not hasattr(unit, "output"):  # It only passes the signal on.
            continue
        graph._scope, export = unit.name, _exporter(unit)
        arrays = getattr(unit, "inputs", [getattr(unit, "input", None)])
        if not (
            all(id(array) in values for array in arrays) and isinstance(getattr(unit, "output", 0), Array)
        ):
            raise ExportError(f"{unit} cannot be exported: it does not take a layer's output to its own.")
        inputs = inputs_of[unit] = [values[id(array)] for array in arrays]
        if isinstance(unit, Depooling) and export is not _own_method:
            pooling = getattr(unit.data_links.get("output_offset"), "source", None)
            if pooling not in inputs_of:
                raise ExportError(f"{unit} cannot be exported: its offsets are not those of a pooling layer.")
            inputs = [*inputs, *inputs_of[pooling]]
        values[id(unit.output)] = export(graph, unit, *inputs)
    return values[id(net.output)]


def _exporter(unit: Any) -> Callable[..., Value]:
    """The unit's own method, or else what exports the nearest base class that computes as it does."""
    exporters = _layers.EXPORTERS | _pooling.EXPORTERS
    for cls in type(unit).__mro__:
        if "export_onnx" in vars(cls):
            return _own_method
        if cls in exporters:
            return exporters[cls]
        if not is_built_in(cls) and any(_is_written_in(cls, name) for name in _COMPUTING):
            break
    raise ExportError(f"{unit} has no ONNX form. Give its class a method export_onnx(self, graph, *inputs).")


def _is_written_in(cls: type, name: str) -> bool:
    """Every unit class has a wrapper around ``run``, which does not count if it wraps an inherited one."""
    method = vars(cls).get(name)
    inner = getattr(method, "__wrapped__", method)
    return method is not None and not any(inner is getattr(base, name, None) for base in cls.__mro__[1:])


def _own_method(graph: Graph, unit: Any, *inputs: Value) -> Value:
    name = unit.export_onnx(graph, *(natural(graph, x) for x in inputs))
    if not isinstance(name, str):
        raise ExportError(f"export_onnx of {unit} must return what graph.node gave for its output.")
    return _layers.result(unit, name)
