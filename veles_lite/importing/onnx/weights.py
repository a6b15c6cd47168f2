"""Which of a file's tensors are learned. ONNX does not say."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Collection

import numpy as np

from veles_lite.importing.builder import Graph, Tensor, Unsupported, known
from veles_lite.importing.builder.tensors import Constant

_FLOATS = ("float16", "float32", "float64")
#: All inputs of these but the first are their weights, whatever they hold.
_LAYERS = {"Conv", "ConvTranspose", "Gemm", "PRelu"}
_LAYERS |= {f"{kind}Normalization" for kind in ("Batch", "Group", "Instance", "Layer", "RMS")}
#: Their inputs 1 to 3 are weights. Exporters also store the zeros that they start from.
_RECURRENT = {"LSTM", "GRU"}
#: No gradient reaches what is compared, so weight decay would be all that changes it.
_COMPARISONS = {"Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"}
#: By the exporter, the names of what was no parameter: literals in the code, and the scaling of the data.
_LITERALS = {
    "pytorch": r"(.*/)?Constant(_\d+)?_output_0|literal_copy_\d+",
    "veles_lite": r"(input|output)/constant_\d+",
}
#: What PyTorch's exporters call the tensors that they have computed from parameters.
_OF_PYTORCH = re.compile(r"onnx::\w+|([a-z_]+_)?\d+")


class Weights:
    def __init__(self, graph: Graph, producer: str, told_apart: Collection[str]) -> None:
        self._told_apart = told_apart
        self._graph, self._literal = graph, re.compile(_LITERALS.get(producer, "(?!)"))
        #: For each that is one number throughout, whether it has been used.
        self._uniform: dict[Constant, bool] = {}
        #: The learned twins of the constants that turned out to be a layer's.
        self._promoted: dict[Constant, Constant] = {}

    def stored(self, array: np.ndarray, name: str, is_derived: bool) -> Tensor:
        """A tensor of the file, or one that is derived from weights."""
        if array.dtype.name not in _FLOATS or not array.size or self._literal.fullmatch(name):
            return self._graph.constant(array)
        least, most = array.min(), array.max()
        if not (np.isfinite(least) and np.isfinite(most)):
            return self._graph.constant(array)
        is_mask = (
            least != most and 0 in (least, most) and array.size > 2 and np.isin(array, (least, most)).all()
        )
        is_derived = is_derived or bool(_OF_PYTORCH.fullmatch(name))
        base = Constant(array, name, is_learned=array.size > 1 and not is_mask, is_derived=is_derived)
        if least == most and name not in self._told_apart:
            self._uniform[base] = False
        return dataclasses.replace(self._graph.constant(array), base=base)

    def used(self, x: Tensor, operator: str, place: int, is_bias: bool) -> Tensor:
        """`x` as the input at `place` of an operator that acts on the data."""
        is_layers_own = is_bias or _is_weight_of(operator, place)
        if not isinstance(base := x.base, Constant):
            return x
        if base.name is None:
            if is_layers_own and np.isnan(base.array.max(initial=0)):
                raise Unsupported("with a weight that is NaN")
            return x
        is_blank_state = operator in _RECURRENT and not is_layers_own and not known(x).any()
        if is_blank_state or operator in _COMPARISONS or not (base.is_learned or is_layers_own):
            return dataclasses.replace(x, base=Constant(base.array))
        twin = dataclasses.replace(base, is_learned=True)
        if base in self._uniform:  # Exporters merge equal tensors, such as all ones of fresh norms.
            twin.is_derived, self._uniform[base] = twin.is_derived or self._uniform[base], True
            return dataclasses.replace(x, base=twin)
        return x if base.is_learned else dataclasses.replace(x, base=self._promoted.setdefault(base, twin))


def is_named(x: Tensor | None) -> bool:
    return x is not None and isinstance(x.base, Constant) and x.base.name is not None


def _is_weight_of(operator: str, place: int) -> bool:
    return place in (1, 2, 3) if operator in _RECURRENT else place > 0 and operator in _LAYERS
