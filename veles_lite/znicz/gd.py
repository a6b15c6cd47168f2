"""The gradient units of the dense layers in ``all2all.py``. ``bases/filters.py`` does their arithmetic."""

from collections.abc import Collection
from typing import ClassVar

from veles_lite.znicz.all2all import flat_geometry, last_axis_geometry
from veles_lite.znicz.bases.filters import FilterGradient
from veles_lite.znicz.compute.product.geometry import Geometry

__all__ = [
    "GDRELU",
    "GDDense",
    "GDSigmoid",
    "GDSoftmax",
    "GDSoftplus",
    "GDStrictRELU",
    "GDTanh",
    "GradientDescent",
]


class GradientDescent(FilterGradient):
    """The gradient unit of `All2All`."""

    MAPPING: ClassVar[str | Collection[str]] = ("all2all",)

    #: The default for a unit that is linked by hand. `link_forward` replaces it with the layer's setting.
    weights_transposed = False

    @property
    def is_transposed(self) -> bool:
        return self.weights_transposed

    def linked_geometry(self) -> Geometry:
        outputs = self.weights.size // self.input.sample_size
        return flat_geometry(self.input.shape, outputs, self.is_transposed)


class GDTanh(GradientDescent):
    """The gradient unit of `All2AllTanh`."""

    MAPPING, ACTIVATION = ("all2all_tanh",), "tanh"


class GDSigmoid(GradientDescent):
    """The gradient unit of `All2AllSigmoid`."""

    MAPPING, ACTIVATION = ("all2all_sigmoid",), "sigmoid"


class GDRELU(GradientDescent):
    """The gradient unit of `All2AllRELU`."""

    MAPPING, ACTIVATION = ("all2all_relu", "all2all_str"), "relu"


class GDSoftplus(GradientDescent):
    """The gradient unit of `All2AllSoftplus`."""

    MAPPING, ACTIVATION = ("all2all_softplus",), "softplus"


GDStrictRELU = GDRELU


class GDSoftmax(GradientDescent):
    """The gradient unit of `All2AllSoftmax`. Its `err_output` is the gradient at the logits.

    That is the gradient which the softmax evaluator gives.
    """

    MAPPING = ("softmax",)


class GDDense(FilterGradient):
    """The gradient unit of `Dense`."""

    MAPPING = "dense"

    def linked_geometry(self) -> Geometry:
        return last_axis_geometry(self.input.shape, len(self.weights))
