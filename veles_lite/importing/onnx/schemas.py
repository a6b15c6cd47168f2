"""ONNX's operator schemas: checking a node against its schema, and expanding it into simpler operators."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx

from veles_lite.importing.builder import Unsupported
from veles_lite.importing.onnx.folding import can_fold, node_of, type_of
from veles_lite.importing.onnx.programs import NEWEST_OPSET, Body, Step, schema_of


def checked_schema(operator: str, opset: int, inputs: Sequence[Any], attributes: Mapping[str, Any]) -> Any:
    """Return the operator's schema, after checking the node's inputs and attributes against it.

    The readers cannot check this, because each serves every opset and PyTorch too.
    """
    if (schema := schema_of(operator, opset)) is None:
        raise Unsupported(f"in the opset {opset}" if onnx.defs.has(operator) else "")
    for name, value in attributes.items():
        if name not in schema.attributes:
            raise Unsupported(f"with the attribute {name!r:.60}")
        if not _has_type(value, schema.attributes[name].type.name):
            raise Unsupported(
                f"whose attribute {name!r} is not of the type {schema.attributes[name].type.name}"
            )
    if missing := [
        name for name, each in schema.attributes.items() if each.required and name not in attributes
    ]:
        raise Unsupported(f"without the attribute {missing[0]!r}")
    if not schema.min_input <= len(inputs) <= schema.max_input:
        raise Unsupported(f"with {len(inputs)} inputs")
    for index, x in enumerate(inputs):
        formal = schema.inputs[min(index, len(schema.inputs) - 1)]
        # Exporters left out the roi of Resize before that became optional.
        if x is None and formal.option.name != "Optional" and formal.name != "roi":
            raise Unsupported(f"without its input {formal.name!r}")
    return schema


def _has_type(value: Any, kind: str) -> bool:
    if kind.endswith("S"):  # INTS, FLOATS and so on are lists.
        return isinstance(value, list) and (kind == "STRINGS" or all(_has_type(x, kind[:-1]) for x in value))
    types = {"INT": int, "FLOAT": float, "STRING": str, "TENSOR": np.ndarray, "GRAPH": Body}
    return isinstance(value, types.get(kind, object))


def definition_of(opset: int, step: Step, inputs: Sequence[Any]) -> tuple[onnx.FunctionProto, int] | None:
    """Return ONNX's definition of the operator in other operators, and the opset of those.

    The result is None if there is no definition, or only one with a loop.
    """
    schema = schema_of(step.operator, opset)
    versions = [*schema.function_opset_versions, *schema.context_dependent_function_opset_versions]
    # The operators that are never folded, such as random ones, do not become importable by expanding them.
    if not (versions and can_fold(schema.name, NEWEST_OPSET)):
        return None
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
    if not function.node or any(node.op_type in ("Loop", "Scan") for node in function.node):
        return None
    function.attribute_proto.extend(
        x.default_value for x in schema.attributes.values() if x.default_value.name
    )
    for index in range(len(function.output)):  # The definition may not compute an unused output.
        if not any(step.outputs[index : index + 1]):
            function.output[index] = ""
    return function, version


def has_definition(schema: Any) -> bool:
    return schema.has_function or schema.has_context_dependent_function
