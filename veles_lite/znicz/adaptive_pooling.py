"""Pooling to a given size, whatever that of the images."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar

from veles_lite.error import ConfigError
from veles_lite.net.layer import Settings, inherited_traits
from veles_lite.net.value import Value
from veles_lite.workflow import Workflow
from veles_lite.znicz.bases.pooling import PoolingBase, refuse_keywords
from veles_lite.znicz.compute.windows.windows import AdaptiveAxis, Axis, Windows
from veles_lite.znicz.forward_base import whole_numbers
from veles_lite.znicz.gd_pooling import GDAvgPooling, GDMaxPooling, GDPooling
from veles_lite.znicz.pooling import AvgPooling, MaxPooling, Pooling


class _Adaptive(PoolingBase):
    """As many windows as `size` says, which is (height, width)."""

    size: Any

    def _lay_windows(self, images: Value) -> Windows:
        batch, *sizes, channels = images.as_images(self)
        pairs = list(zip(sizes, whole_numbers(self, "size", self.size, 2, 1), strict=True))
        rows: Axis
        columns: Axis
        if any(size % count for size, count in pairs):
            rows, columns = (AdaptiveAxis(size, count) for size, count in pairs)
        else:  # Even windows have faster kernels, and an operator of ONNX.
            rows, columns = (
                Axis(size, size // count, size // count, 0, 0, 1, False) for size, count in pairs
            )
        windows = Windows(batch, rows, columns, channels)
        windows.verify(self)
        return windows


class _AdaptiveForward(_Adaptive, Pooling):
    TRAITS = inherited_traits()

    def __init__(
        self, workflow: Workflow | None, *, size: int | Sequence[int] | None = None, **kwargs: Any
    ) -> None:
        refuse_keywords(self, kwargs, GDAvgPooling.FORWARD_ATTRS, "its windows follow from 'size'")
        super().__init__(workflow, kx=1, ky=1, **kwargs)
        if size is None:
            raise ConfigError(f"{self} needs the height and width of its output: 'size'.")
        self.size = whole_numbers(self, "size", size, 2, 1)

    def attribute_settings(self) -> Settings:
        own = super().attribute_settings()
        return {key: value for key, value in own.items() if key not in GDAvgPooling.FORWARD_ATTRS}


class _AdaptiveGradient(_Adaptive, GDPooling):
    TRAITS = inherited_traits()

    def __init__(self, workflow: Workflow | None, **kwargs: Any) -> None:
        super().__init__(workflow, **kwargs)
        self.undemand("kx", "ky")
        self.demand("size")


class AdaptiveAvgPooling(_AdaptiveForward, AvgPooling):
    """The mean of each window."""

    MAPPING: ClassVar[str] = "adaptive_avg_pooling"
    TRAITS = inherited_traits()


class AdaptiveMaxPooling(_AdaptiveForward, MaxPooling):
    """The largest value of each window."""

    MAPPING: ClassVar[str] = "adaptive_max_pooling"
    TRAITS = inherited_traits()


class GDAdaptiveAvgPooling(_AdaptiveGradient, GDAvgPooling):
    MAPPING: ClassVar[str] = "adaptive_avg_pooling"
    TRAITS = inherited_traits()


class GDAdaptiveMaxPooling(_AdaptiveGradient, GDMaxPooling):
    MAPPING: ClassVar[tuple[str, ...]] = ("adaptive_max_pooling",)
    TRAITS = inherited_traits()
