"""Constant folding: ONNX's reference implementation computes the operators whose inputs are constant."""

from __future__ import annotations

import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx

from veles_lite.importing.builder import Unsupported
from veles_lite.importing.onnx.programs import schema_of

#: The most numbers in one result, and in all results together. The total may also grow by
#: `_BUDGET_PER_STORED_NUMBER` for each number that the file holds.
LARGEST_RESULT, LARGEST_TOTAL, _BUDGET_PER_STORED_NUMBER = 2**27, 2**28, 8
#: These operators are never folded: they are random, may run without end, or quantise.
_NEVER_FOLDED = {
    *("Bernoulli", "Dropout", "Multinomial", "RandomNormal", "RandomUniform"),
    *("RandomNormalLike", "RandomUniformLike", "If", "Loop", "Scan", "SequenceMap", "Constant"),
    *("QuantizeLinear", "DynamicQuantizeLinear", "ConvInteger", "MatMulInteger"),
    *("QLinearConv", "QLinearMatMul"),
}
#: The reference implements these operators only as they have been defined since the given opset.
_KNOWN_SINCE = {"Softmax": 13, "LogSoftmax": 13, "Hardmax": 13, "Resize": 11, "Upsample": math.inf}
#: The reference loops over these operators' windows in Python, so our own layers compute them instead.
_WINDOWED = {"Conv", "ConvTranspose", "MaxPool", "AveragePool", "LRN"}
#: The size of these operators' results depends on the values, but is bounded by the size of the input.
_SELECTING = ("NonZero", "Unique", "Compress")
#: Shape inference gets the values of inputs up to this size, since those may be shapes.
_LONGEST_SHAPE = 4096


def can_fold(operator: str, opset: int) -> bool:
    return operator not in _NEVER_FOLDED | _WINDOWED and opset >= _KNOWN_SINCE.get(operator, 0)


def type_of(dtype: np.dtype, shape: Sequence[int]) -> onnx.TypeProto:
    return onnx.helper.make_tensor_type_proto(onnx.helper.np_dtype_to_tensor_dtype(dtype), shape)


def node_of(schema: Any, inputs: Sequence[Any], outputs: int, attributes: Mapping[str, Any]) -> Any:
    """Return a node of the operator, with inputs named ``x0``, ``x1`` and outputs named ``y0``, ``y1``."""
    names = ["" if x is None else f"x{index}" for index, x in enumerate(inputs)]
    node = onnx.helper.make_node(schema.name, names, [f"y{index}" for index in range(outputs)])
    for name, value in attributes.items():
        value = onnx.numpy_helper.from_array(value) if isinstance(value, np.ndarray) else value
        node.attribute.append(
            onnx.helper.make_attribute(name, value, attr_type=int(schema.attributes[name].type))
        )
    return node


class ConstantFolder:
    """Computes operators on constants, within a budget of memory for the whole file."""

    def __init__(self, stored_numbers: int) -> None:
        self._budget = self._total = LARGEST_TOTAL + _BUDGET_PER_STORED_NUMBER * stored_numbers

    def fold(
        self, operator: str, opset: int, inputs: Sequence[Any], outputs: int, attributes: Mapping[str, Any]
    ) -> list[np.ndarray]:
        """Return the operator's outputs. Each of the `inputs` is an array, or None if it is left out."""
        from onnx.reference import ReferenceEvaluator  # It is slow to import.

        opset = max(opset, 19) if operator == "DequantizeLinear" else opset  # The reference has no older one.
        if operator == "Range":  # It takes scalars, but some exporters give vectors of one number.
            inputs = [x.reshape(()) for x in inputs]
        node = node_of(schema_of(operator, opset), inputs, outputs, attributes)
        given = {name: x for name, x in zip(node.input, inputs, strict=True) if name}
        try:
            self._reserve_results(node, opset, given)
            if operator == "Expand":  # This and ConstantOfShape become broadcasts, which take no memory.
                return [np.broadcast_to(inputs[0], np.broadcast_shapes(inputs[0].shape, tuple(inputs[1])))]
            if operator == "ConstantOfShape":
                return [np.broadcast_to(attributes.get("value", np.float32(0)).reshape(()), inputs[0])]
            inputs_and_outputs = (
                list(map(onnx.helper.make_empty_tensor_value_info, x)) for x in (given, node.output)
            )
            with warnings.catch_warnings(action="ignore"):
                evaluator = ReferenceEvaluator(
                    onnx.helper.make_graph([node], "", *inputs_and_outputs), opsets={"": opset}
                )
                return list(map(np.asarray, evaluator.run(None, given)))
        except Unsupported:
            raise
        except Exception as error:  # The reference has no exception of its own.
            raise ValueError(str(error).strip().partition("\n")[0]) from None

    def _reserve_results(self, node: onnx.NodeProto, opset: int, given: Mapping[str, np.ndarray]) -> None:
        """Take the size of the node's results from the budget, before they are computed."""
        types = {name: type_of(x.dtype, x.shape) for name, x in given.items()}
        data = {
            name: onnx.numpy_helper.from_array(x) for name, x in given.items() if x.size <= _LONGEST_SHAPE
        }
        opsets = [onnx.helper.make_opsetid("", opset)]
        found = onnx.shape_inference.infer_node_outputs(
            schema_of(node.op_type, opset), node, types, data, opset_imports=opsets
        )
        for name in node.output:
            tensor = found.get(name, onnx.TypeProto()).tensor_type
            shape = tuple(size.dim_value for size in tensor.shape.dim)
            if node.op_type in _SELECTING:
                shape = (given["x0"].ndim, given["x0"].size)
            elif not (
                tensor.HasField("shape") and all(size.HasField("dim_value") for size in tensor.shape.dim)
            ):
                raise Unsupported("of constants, whose result has no shape that is known beforehand")
            largest = max([LARGEST_RESULT, *(x.size for x in given.values())])
            if min(shape, default=0) < 0 or math.prod(filter(None, shape)) > largest:
                raise Unsupported(
                    f"to the shape {shape}: a constant may have up to {LARGEST_RESULT:,} numbers"
                )
            self._budget -= math.prod(shape)
            if self._budget < 0:
                raise Unsupported(f"of constants, once those have over {self._total:,} numbers in all")
