"""Gives a net that has just been read its signature, from what its source says and what its outputs do."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from veles_lite.error import BadFormatError
from veles_lite.importing.configs import Stated
from veles_lite.net import Net
from veles_lite.net.classifier import classifier_of
from veles_lite.signature import Input, Output, Signature

_End = TypeVar("_End", Input, Output)
#: The fields that the net itself cannot tell.
_OF_INPUTS = ("resize", "value_range", "channel_order", "mean", "std", "raw_dtype", "refusal")
_OF_OUTPUTS = ("meaning", "class_names", "threshold", "mean", "std")


def with_types(net: Net, dtypes: Sequence[np.dtype]) -> Net:
    """`net`, whose inputs have `dtypes` in the source. A model that takes bytes scales them itself."""
    signature = net.signature
    inputs = tuple(
        dataclasses.replace(each, dtype="uint8", mean=0, std=1)
        if dtype == np.uint8
        else dataclasses.replace(each, dtype=dtype.name)
        for each, dtype in zip(signature.inputs, dtypes, strict=True)
    )
    return net.with_signature(dataclasses.replace(signature, inputs=inputs))


def with_stated(net: Net, stated: Stated) -> Net:
    """`net`, with what its config says."""
    signature = net.signature
    taken, output = signature.input, signature.output
    if taken.layout in ("NCHW", "NHWC") and stated.input != Input():
        fields = ("resize", "channel_order", "refusal", *(() if taken.dtype == "uint8" else ("mean", "std")))
        signature = signature.with_input(**{name: getattr(stated.input, name) for name in fields})
    if _is_head(net, output, stated):
        names = stated.class_names if len(stated.class_names or ()) == output.channels else None
        meaning = output.meaning if output.is_probability else stated.meaning
        signature = signature.with_output(meaning=meaning, class_names=names or output.class_names)
    return net.with_signature(signature)


def _is_head(net: Net, output: Output, stated: Stated) -> bool:
    if stated.has_head is False or stated.class_count not in (None, output.channels):
        return False
    if stated.has_head or stated.class_count:
        return True
    return output.channels > 1 and (output.is_probability or net.nodes[-1] is classifier_of(net))


def with_exported(net: Net, metadata: Mapping[str, str]) -> Net:
    """`net`, with what our own export has noted in the `metadata` of its ONNX file."""
    signature = net.signature
    try:
        if "signature" not in metadata:
            return net.with_signature(_of_earlier_export(signature, metadata))
        noted = Signature.from_stored(json.loads(metadata["signature"]))
        inputs = tuple(
            _with_fields(*pair, _OF_INPUTS) for pair in zip(signature.inputs, noted.inputs, strict=True)
        )
        outputs = tuple(
            _with_fields(*pair, _OF_OUTPUTS) for pair in zip(signature.outputs, noted.outputs, strict=True)
        )
    except (AttributeError, KeyError, RecursionError, TypeError, ValueError) as error:
        raise BadFormatError(f"The metadata of the ONNX file is damaged: {error!s:.200}") from None
    return net.with_signature(Signature(inputs, outputs, signature.main))


def _with_fields(record: _End, other: _End, names: Sequence[str]) -> _End:
    return dataclasses.replace(record, **{name: getattr(other, name) for name in names})


def _of_earlier_export(signature: Signature, metadata: Mapping[str, str]) -> Signature:
    """The export of a run takes images as they are stored, and normalises them itself."""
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
