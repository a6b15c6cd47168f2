"""The Open Inference Protocol (KServe V2), with its extension for binary tensors."""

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
from veles_lite.serving.requests import Exchange, Reply, numbers, reply_of
from veles_lite.support.text import quoted

SERVER = {"name": "veles_lite", "version": __version__, "extensions": ["binary_tensor_data"]}
VERSION = "1"
_JSON_LENGTH = "Inference-Header-Content-Length"
_DTYPES = {
    "BOOL": np.dtype(bool),
    **{f"UINT{8 * size}": np.dtype(f"<u{size}") for size in (1, 2, 4, 8)},
    **{f"INT{8 * size}": np.dtype(f"<i{size}") for size in (1, 2, 4, 8)},
    **{f"FP{8 * size}": np.dtype(f"<f{size}") for size in (2, 4, 8)},
}
_DATATYPES = {dtype: name for name, dtype in _DTYPES.items()}
_JSON_TYPES = {dict: "an object", list: "a list", str: "text", int: "a whole number", bool: "true or false"}
_MAX_AXES = 16
#: No real length has more digits, and Python refuses to parse a very long number.
_MAX_DIGITS = 19


def metadata(model: Model, name: str) -> dict[str, Any]:
    """Return the protocol's description of the model's input and output."""
    net, preprocessing = model.trained, model.preprocessing
    (taken,), (given,) = net.inputs, net.outputs
    shape = list(taken.shape if net.is_bare else model.sample_shape)
    if (form := preprocessing.reader.form) and form.is_padded:
        shape[form.step_axis] = -1
    answers = in_target_units(np.zeros((1, *net.output.shape[1:]), net.output.dtype), preprocessing)
    return {
        "name": name,
        "versions": [VERSION],
        "platform": SERVER["name"],
        "inputs": [_tensor(taken.name, model.members[0].sample_dtype(preprocessing), (-1, *shape))],
        "outputs": [
            _tensor(
                given.name, answers.dtype, given.with_batch(-1) if net.is_bare else (-1, *answers.shape[1:])
            )
        ],
    }


def answer(exchange: Exchange, body: bytes) -> Reply:
    """Answer an inference request, whose `body` is JSON that may be followed by binary data."""
    request, model = exchange.request, exchange.model
    length = request.headers.get(_JSON_LENGTH, str(len(body)))
    if not (length.isdecimal() and len(length) <= _MAX_DIGITS and int(length) <= len(body)):
        raise BadFormatError(f"{_JSON_LENGTH} is {quoted(length)}, and the body has {len(body):,} bytes.")
    asked = exchange.parsed(body[: int(length)])
    inputs, identifier = _field(asked, "inputs", list), _field(asked, "id", str, "")
    if len(inputs) != 1:
        raise BadFormatError(f"The model has one input, and the request {len(inputs):,}.")
    # An imported net that has a preprocessing also answers to the names of its source.
    is_source_name = model.source and _field(inputs[0], "name", str) == model.source.inputs[0].name
    net = model.source if model.source and is_source_name else model.trained
    _require_name(inputs[0], net.inputs[0].name, "input")
    given = _array(inputs[0], memoryview(body)[int(length) :])
    wants_binary = _wants_binary(asked, output := net.outputs[0].name)
    _, answers = exchange.tensors(given, as_text=not wants_binary)
    tensor = _tensor(output, answers.dtype, answers.shape)
    content: dict[str, Any] = {"model_name": request.path_params["name"], "model_version": VERSION}
    if identifier:
        content["id"] = identifier
    if not wants_binary:
        # The data goes into the tensor's object piece by piece, so that object is left open here.
        head = json.dumps(content | {"outputs": [tensor]}).removesuffix("}]}")
        return Reply(reply_of(f'{head}, "data": '.encode(), answers.reshape(-1), b"}]}\n"))
    tensor["parameters"] = {"binary_data_size": answers.nbytes}
    head = json.dumps(content | {"outputs": [tensor]})
    pieces = reply_of(head.encode(), answers.tobytes())
    return Reply(pieces, "application/octet-stream", {_JSON_LENGTH: str(len(head))})


def _tensor(name: str, dtype: np.dtype, shape: Sequence[int | str]) -> dict[str, Any]:
    return {"name": name, "datatype": _DATATYPES[dtype], "shape": list(shape)}


def _array(tensor: Mapping[str, Any], binary: memoryview) -> np.ndarray:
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
    values = np.frombuffer(binary, dtype) if size else numbers(_field(tensor, "data", list), "The data")
    if values.size != count:
        raise BadFormatError(f"The shape {shape} takes {count:,} values, and the data has {values.size:,}.")
    return values.reshape(shape)


def _wants_binary(asked: Mapping[str, Any], name: str) -> bool:
    """Return whether the request asks for the output `name` in binary."""
    wants_binary = _field(_field(asked, "parameters", dict, {}), "binary_data_output", bool, False)
    for output in _field(asked, "outputs", list, []):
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
    """Return a field of a JSON object, which must have the type `kind`."""
    value = holder.get(name) if isinstance(holder, dict) else None
    if type(value := default if value is None else value) is not kind:
        raise BadFormatError(f"The request needs {_JSON_TYPES[kind]} under {name!r}.")
    return value
