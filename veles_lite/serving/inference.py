"""The Open Inference Protocol (KServe V2), with its extension for binary tensors.

`app` calls `metadata` for ``GET /v2/models/NAME``, and `answer` for ``POST /v2/models/NAME/infer``.
"""

from __future__ import annotations

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from veles_lite import __version__
from veles_lite.error import BadFormatError
from veles_lite.prediction import Model
from veles_lite.prediction.predictor import in_target_units
from veles_lite.serving.requests import Exchange, Reply, as_numbers, body_pieces
from veles_lite.support.text import quoted

SERVER = {"name": "veles_lite", "version": __version__, "extensions": ["binary_tensor_data"]}
VERSION = "1"
#: This header gives the length of the JSON at the start of a body. Binary data follows the JSON.
_JSON_LENGTH_HEADER = "Inference-Header-Content-Length"
_DTYPES = {
    "BOOL": np.dtype(bool),
    **{f"UINT{8 * size}": np.dtype(f"<u{size}") for size in (1, 2, 4, 8)},
    **{f"INT{8 * size}": np.dtype(f"<i{size}") for size in (1, 2, 4, 8)},
    **{f"FP{8 * size}": np.dtype(f"<f{size}") for size in (2, 4, 8)},
}
_DATATYPES = {dtype: name for name, dtype in _DTYPES.items()}
_JSON_TYPES = {dict: "an object", list: "a list", str: "text", int: "a whole number", bool: "true or false"}
_MAX_AXES = 16
#: The protocol's mark for an axis whose length varies.
_ANY_LENGTH = -1
#: No real length has more digits, and Python refuses to parse a very long number.
_MAX_DIGITS = 19


def metadata(model: Model, name: str) -> dict[str, Any]:
    """Return the protocol's description of the model's input and output."""
    net, preprocessing = model.trained, model.preprocessing
    (net_input,), (net_output,) = net.inputs, net.outputs
    # The answer to a sample of zeros shows the type and shape that restoring the targets' units gives.
    answers = in_target_units(np.zeros((1, *net.output.shape[1:]), net.output.dtype), preprocessing)
    output_shape: Sequence[int | str]
    if net.is_bare:  # A net without preprocessing keeps the layouts of its source.
        input_shape, output_shape = list(net_input.shape), net_output.with_batch(_ANY_LENGTH)
    else:
        input_shape, output_shape = list(model.sample_shape), (_ANY_LENGTH, *answers.shape[1:])
    if (form := preprocessing.reader.form) and form.is_padded:
        input_shape[form.step_axis] = _ANY_LENGTH
    input_dtype = model.members[0].sample_dtype(preprocessing)
    return {
        "name": name,
        "versions": [VERSION],
        "platform": SERVER["name"],
        "inputs": [_tensor_metadata(net_input.name, input_dtype, (_ANY_LENGTH, *input_shape))],
        "outputs": [_tensor_metadata(net_output.name, answers.dtype, output_shape)],
    }


def answer(exchange: Exchange, body: bytes) -> Reply:
    """Answer an inference request, whose `body` is JSON that may be followed by binary data."""
    request, model = exchange.request, exchange.model
    length = request.headers.get(_JSON_LENGTH_HEADER, str(len(body)))
    if not (length.isdecimal() and len(length) <= _MAX_DIGITS and int(length) <= len(body)):
        raise BadFormatError(
            f"{_JSON_LENGTH_HEADER} is {quoted(length)}, and the body has {len(body):,} bytes."
        )
    request_json = exchange.parse_json(body[: int(length)])
    inputs, identifier = _field(request_json, "inputs", list), _field(request_json, "id", str, "")
    if len(inputs) != 1:
        raise BadFormatError(f"The model has one input, and the request {len(inputs):,}.")
    # An imported net that has a preprocessing also accepts the input's name in its source framework.
    is_source_name = model.source and _field(inputs[0], "name", str) == model.source.inputs[0].name
    net = model.source if model.source and is_source_name else model.trained
    _require_name(inputs[0], net.inputs[0].name, "input")
    given = _read_tensor(inputs[0], memoryview(body)[int(length) :])
    wants_binary = _wants_binary(request_json, output := net.outputs[0].name)
    _, answers = exchange.answer_array(given, as_text=not wants_binary)
    tensor = _tensor_metadata(output, answers.dtype, answers.shape)
    content: dict[str, Any] = {"model_name": request.path_params["name"], "model_version": VERSION}
    if identifier:
        content["id"] = identifier
    if not wants_binary:
        # The data is written piece by piece, so the JSON's closing brackets are cut off and added after it.
        head = json.dumps(content | {"outputs": [tensor]}).removesuffix("}]}")
        return Reply(body_pieces(f'{head}, "data": '.encode(), answers.reshape(-1), b"}]}\n"))
    tensor["parameters"] = {"binary_data_size": answers.nbytes}
    head = json.dumps(content | {"outputs": [tensor]})
    pieces = body_pieces(head.encode(), answers.tobytes())
    return Reply(pieces, "application/octet-stream", {_JSON_LENGTH_HEADER: str(len(head))})


def _tensor_metadata(name: str, dtype: np.dtype, shape: Sequence[int | str]) -> dict[str, Any]:
    return {"name": name, "datatype": _DATATYPES[dtype], "shape": list(shape)}


def _read_tensor(tensor: Mapping[str, Any], binary: memoryview) -> np.ndarray:
    """Return the values of a request's `tensor`, which are in its JSON or in `binary`."""
    shape, datatype = _field(tensor, "shape", list), _field(tensor, "datatype", str)
    if datatype not in _DTYPES:
        raise BadFormatError(f"The datatype {quoted(datatype)} is none of {', '.join(_DTYPES)}.")
    if len(shape) > _MAX_AXES or not all(type(side) is int and 0 < side < 2**31 for side in shape):
        raise BadFormatError(f"The shape {quoted(shape)} must be a few positive whole numbers.")
    dtype, count = _DTYPES[datatype], math.prod(shape)
    size = _field(_field(tensor, "parameters", dict, {}), "binary_data_size", int, 0)
    if size != len(binary):
        raise BadFormatError(f"binary_data_size is {size}, but {len(binary):,} bytes follow the JSON.")
    if size and size != count * dtype.itemsize:
        raise BadFormatError(
            f"The shape {shape} takes {count * dtype.itemsize:,} bytes of {datatype}, not {size:,}."
        )
    values = np.frombuffer(binary, dtype) if size else as_numbers(_field(tensor, "data", list), "The data")
    if values.size != count:
        raise BadFormatError(f"The shape {shape} takes {count:,} values, and the data has {values.size:,}.")
    return values.reshape(shape)


def _wants_binary(request_json: Mapping[str, Any], name: str) -> bool:
    """Return whether the request asks for the output `name` in binary."""
    wants_binary = _field(_field(request_json, "parameters", dict, {}), "binary_data_output", bool, False)
    for output in _field(request_json, "outputs", list, []):
        _require_name(output, name, "output")
        parameters = _field(output, "parameters", dict, {})
        if extensions := sorted({"classification", "shared_memory_region"}.intersection(parameters)):
            raise BadFormatError(f"This server lacks the extension for {extensions[0]}.")
        wants_binary = _field(parameters, "binary_data", bool, wants_binary)
    return wants_binary


def _require_name(tensor: Any, name: str, side: str) -> None:
    if (given := _field(tensor, "name", str)) != name:
        raise BadFormatError(f"The model's {side} is named {name!r}, not {quoted(given)}.")


def _field(holder: Any, name: str, kind: type, default: Any = None) -> Any:
    """Return a field of a JSON object, which must have the type `kind`. Without `default` it is needed."""
    value = holder.get(name) if isinstance(holder, dict) else None
    if type(value := default if value is None else value) is not kind:
        raise BadFormatError(f"The request needs {_JSON_TYPES[kind]} under {name!r}.")
    return value
