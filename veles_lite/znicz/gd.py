"""The gradient units of dense layers."""

from collections.abc import Collection
from typing import ClassVar

from veles_lite.net.value import Value
from veles_lite.znicz.all2all import dense_geometry
from veles_lite.znicz.bases.filters import FilterGradient
from veles_lite.znicz.compute.product.geometry import Geometry

__all__ = ["GDRELU", "GDSigmoid", "GDSoftmax", "GDSoftplus", "GDStrictRELU", "GDTanh", "GradientDescent"]


class GradientDescent(FilterGradient):
    """Pairs with `All2All`."""

    MAPPING: ClassVar[str | Collection[str]] = ("all2all",)
    FORWARD_ATTRS = (*FilterGradient.FORWARD_ATTRS, "is_transposed")

    def _measure(self) -> Geometry:
        return dense_geometry(
            Value.of(self.input), self.weights.size // self.input.sample_size, self.is_transposed
        )


class GDTanh(GradientDescent):
    MAPPING, ACTIVATION = ("all2all_tanh",), "tanh"


class GDSigmoid(GradientDescent):
    MAPPING, ACTIVATION = ("all2all_sigmoid",), "sigmoid"


class GDRELU(GradientDescent):
    MAPPING, ACTIVATION = ("all2all_relu", "all2all_str"), "relu"


class GDSoftplus(GradientDescent):
    MAPPING, ACTIVATION = ("all2all_softplus",), "softplus"


GDStrictRELU = GDRELU


class GDSoftmax(GradientDescent):
    """Takes `err_output` as the gradient at the logits, which is what the softmax evaluator gives."""

    MAPPING = ("softmax",)
