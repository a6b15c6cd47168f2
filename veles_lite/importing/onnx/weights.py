"""Deciding which tensors of an ONNX file are learned, since the format does not say."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Collection

import numpy as np

from veles_lite.importing.builder import Graph, Tensor, Unsupported, known
from veles_lite.importing.builder.tensors import Constant

_FLOATS = ("float16", "float32", "float64")
#: All inputs of these operators but the first are weights, whatever their values.
_LAYERS = {"Conv", "ConvTranspose", "Gemm", "PRelu"}
_LAYERS |= {f"{kind}Normalization" for kind in ("Batch", "Group", "Instance", "Layer", "RMS")}
#: Inputs 1 to 3 of these operators are weights. An initial state of zeros stays fixed.
_RECURRENT = {"LSTM", "GRU"}
#: The inputs of these operators get no gradient. As parameters they would only shrink by weight decay.
_COMPARISONS = {"Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"}
#: For each exporter, the names of tensors that were never parameters: literals, and the data's scaling.
_LITERALS = {
    "pytorch": r"(.*/)?Constant(_\d+)?_output_0|literal_copy_\d+",
    "veles_lite": r"(input|output)/constant_\d+",
}
#: What PyTorch's exporters call the tensors that they have computed from parameters.
_DERIVED_NAME = re.compile(r"onnx::\w+|([a-z_]+_)?\d+")


class Weights:
    """Judges a file's tensors twice: by their values when they are loaded, and again at each use."""

    def __init__(self, graph: Graph, producer: str, distinct_tensors: Collection[str]) -> None:
        self._distinct_tensors = distinct_tensors
        self._graph = graph
        self._literal = re.compile(_LITERALS.get(producer, "(?!)"))  # The default matches nothing.
        #: The tensors that hold one number throughout, and whether each has been used yet.
        self._uniform: dict[Constant, bool] = {}
        #: The learned copies of fixed tensors that have turned out to be a layer's weights.
        self._promoted: dict[Constant, Constant] = {}

    def stored(self, array: np.ndarray, name: str, is_derived: bool) -> Tensor:
        """Return a tensor of the file, or one derived from weights.

        It starts out as learned if it holds several finite floats, and is neither a mask nor a literal.
        """
        if array.dtype.name not in _FLOATS or not array.size or self._literal.fullmatch(name):
            return self._graph.constant(array)
        least, most = array.min(), array.max()
        if not (np.isfinite(least) and np.isfinite(most)):
            return self._graph.constant(array)
        is_mask = (
            least != most and 0 in (least, most) and array.size > 2 and np.isin(array, (least, most)).all()
        )
        is_derived = is_derived or bool(_DERIVED_NAME.fullmatch(name))
        base = Constant(array, name, is_learned=array.size > 1 and not is_mask, is_derived=is_derived)
        if least == most and name not in self._distinct_tensors:
            self._uniform[base] = False
        return dataclasses.replace(self._graph.constant(array), base=base)

    def used(self, x: Tensor, operator: str, index: int, is_bias: bool) -> Tensor:
        """Return `x`, marked as learned or fixed for its use as input `index` of `operator`."""
        is_layer_weight = is_bias or _is_weight_of(operator, index)
        if not isinstance(base := x.base, Constant):
            return x
        if base.name is None:
            if is_layer_weight and np.isnan(base.array.max(initial=0)):
                raise Unsupported("with a weight that is NaN")
            return x
        is_zero_state = operator in _RECURRENT and not is_layer_weight and not known(x).any()
        if is_zero_state or operator in _COMPARISONS or not (base.is_learned or is_layer_weight):
            return dataclasses.replace(x, base=Constant(base.array))
        learned = dataclasses.replace(base, is_learned=True)
        # Exporters merge equal tensors, such as the ones of all fresh norms, so each use gets its own copy.
        # Only the first copy names its layer.
        if base in self._uniform:
            learned.is_derived = learned.is_derived or self._uniform[base]
            self._uniform[base] = True
            return dataclasses.replace(x, base=learned)
        return x if base.is_learned else dataclasses.replace(x, base=self._promoted.setdefault(base, learned))


def is_named(x: Tensor | None) -> bool:
    return x is not None and isinstance(x.base, Constant) and x.base.name is not None


def _is_weight_of(operator: str, index: int) -> bool:
    return index in (1, 2, 3) if operator in _RECURRENT else index > 0 and operator in _LAYERS
