"""Filling in the signature of an imported net from its input types, its config or its ONNX metadata."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from veles_lite.error import BadFormatError
from veles_lite.importing.configs import ModelConfig
from veles_lite.net import Net
from veles_lite.net.classifier import classifier_of
from veles_lite.signature import Input, Output, Signature

_Record = TypeVar("_Record", Input, Output)
#: The fields of a signature that cannot be worked out from the net's layers.
_INPUT_FIELDS = ("resize", "value_range", "channel_order", "mean", "std", "raw_dtype", "refusal")
_OUTPUT_FIELDS = ("meaning", "class_names", "threshold", "mean", "std")


def with_types(net: Net, dtypes: Sequence[np.dtype]) -> Net:
    """Return `net` with the source's input `dtypes`. A model that takes bytes scales them itself."""
    signature = net.signature
    inputs = tuple(
        dataclasses.replace(each, dtype="uint8", mean=0, std=1)
        if dtype == np.uint8
        else dataclasses.replace(each, dtype=dtype.name)
        for each, dtype in zip(signature.inputs, dtypes, strict=True)
    )
    return net.with_signature(dataclasses.replace(signature, inputs=inputs))


def with_config(net: Net, config: ModelConfig) -> Net:
    """Return `net` with the preprocessing, the meaning and the class names that its config gives."""
    signature = net.signature
    model_input, output = signature.input, signature.output
    if model_input.layout in ("NCHW", "NHWC") and config.input != Input():
        fields = ["resize", "channel_order", "refusal"]
        if model_input.dtype != "uint8":  # A model that takes bytes normalises them itself.
            fields += ["mean", "std"]
        signature = signature.with_input(**{name: getattr(config.input, name) for name in fields})
    if _is_head(net, output, config):
        names = config.class_names if len(config.class_names or ()) == output.channels else None
        meaning = output.meaning if output.is_probability else config.meaning
        signature = signature.with_output(meaning=meaning, class_names=names or output.class_names)
    return net.with_signature(signature)


def _is_head(net: Net, output: Output, config: ModelConfig) -> bool:
    """Whether `output` holds the class scores that the config describes."""
    if config.has_head is False or config.class_count not in (None, output.channels):
        return False
    if config.has_head or config.class_count:
        return True
    return output.channels > 1 and (output.is_probability or net.nodes[-1] is classifier_of(net))


def with_exported(net: Net, metadata: Mapping[str, str]) -> Net:
    """Return `net` with the signature that our own export wrote into the ONNX file's `metadata`."""
    signature = net.signature
    try:
        if "signature" not in metadata:
            return net.with_signature(_from_image_metadata(signature, metadata))
        exported = Signature.from_stored(json.loads(metadata["signature"]))
        inputs = tuple(
            _with_fields(*pair, _INPUT_FIELDS) for pair in zip(signature.inputs, exported.inputs, strict=True)
        )
        outputs = tuple(
            _with_fields(*pair, _OUTPUT_FIELDS)
            for pair in zip(signature.outputs, exported.outputs, strict=True)
        )
    except (AttributeError, KeyError, RecursionError, TypeError, ValueError) as error:
        raise BadFormatError(f"The metadata of the ONNX file is damaged: {error!s:.200}") from None
    return net.with_signature(Signature(inputs, outputs, signature.main))


def _with_fields(record: _Record, other: _Record, names: Sequence[str]) -> _Record:
    return dataclasses.replace(record, **{name: getattr(other, name) for name in names})


def _from_image_metadata(signature: Signature, metadata: Mapping[str, str]) -> Signature:
    """Read an export with ``images`` in its metadata and no signature. Its graph does the normalising."""
    if "images" not in metadata:
        return signature
    images: dict[str, Any] = json.loads(metadata["images"])
    signature = signature.with_input(
        resize=images.get("resize", "stretch"), value_range=images.get("value_range"), mean=0, std=1
    )
    names = json.loads(metadata.get("class_names", "[]"))
    if len(names) != signature.output.channels:
        return signature
    return signature.with_output(class_names=names, threshold=json.loads(metadata.get("threshold", "null")))
