"""Group normalisation (Wu and He, 2018), and instance normalisation (Ulyanov et al., 2016)."""

from __future__ import annotations

import math
from typing import Any

from veles_lite.error import BadFormatError
from veles_lite.kernels import Kernel
from veles_lite.memory import Array
from veles_lite.net.layer import inherited_traits
from veles_lite.net.value import Value
from veles_lite.support.ranges import require_number
from veles_lite.workflow import Workflow
from veles_lite.znicz.bases.sample_norm import GDSampleNorm, Grouping, SampleNorm
from veles_lite.znicz.compute.rows import spread_rows

_LEAST_PART_ROWS = 16


class InstanceNorm(SampleNorm):
    """Standardises each channel of each sample. `weights` and `bias` have a value for each channel."""

    MAPPING = "instance_norm"
    TRAITS = inherited_traits()

    parts_: Array

    def ocl_init(self) -> None:
        self.measure_, self.merge_channels_, self.merge_groups_, self.normalise_ = _kernels(
            self, "sample_part_moments", "channel_moments", "group_moments", "normalise_groups"
        )
        self.allocate("_statistics", (len(self.input), *self.parts_.shape[-2:]), self.input.dtype)

    def ocl_run(self) -> None:
        self.measure_(self.input, self.parts_)
        self.merge_channels_(self.parts_, self._statistics)
        self.merge_groups_(self._statistics, self.epsilon)
        self.normalise_(self.input, self._statistics, self.weights or None, self.bias or None, self.output)

    def work(self) -> tuple[int, int]:
        return 0, 3 * self.input.nbytes

    def _grouping_of(self, value: Value) -> Grouping:
        if math.prod(value.sample_shape) == value.channels:
            raise BadFormatError(f"{self} needs several pixels or steps in each channel, and has {value}.")
        return _in_groups(value, value.channels)


class GroupNorm(InstanceNorm):
    """The same for `groups` equal runs of channels."""

    MAPPING = "group_norm"
    TRAITS = inherited_traits()

    def __init__(self, workflow: Workflow | None, *, groups: int, **kwargs: Any) -> None:
        super().__init__(workflow, **kwargs)
        require_number(self, "groups", groups, 1, whole=True)
        self.groups = int(groups)

    def _grouping_of(self, value: Value) -> Grouping:
        if value.channels % self.groups:
            raise BadFormatError(f"{self} cannot split {value.channels} channels into {self.groups} groups.")
        return _in_groups(value, self.groups)


class GDGroupNorm(GDSampleNorm):
    """The gradients of either."""

    MAPPING = ("group_norm", "instance_norm")
    TRAITS = inherited_traits()

    parts_: Array
    sums_: Array
    slopes_: Array

    def ocl_init(self) -> None:
        self._require_findings(self._statistics)
        self.gather_, self.merge_channels_, self.fit_, self.propagate_ = _kernels(
            self, "sample_part_gradients", "channel_gradients", "group_slopes", "group_input_gradient"
        )
        samples, _, _, channels = self.parts_.shape
        for name in ("sums_", "slopes_"):
            self.allocate(name, (samples, 2, channels), self.input.dtype)
        self.merge_ = self._merging_kernel(channels, samples, self.device.lanes(self.input.dtype, channels))

    def ocl_run(self) -> None:
        x, weights = (self.input, self._statistics), self.weights or None
        self.gather_(*x, self.err_output, self.parts_)
        self.merge_channels_(self.parts_, self.sums_)
        if self._learns:
            gradients = self.gradient_weights or None, self.gradient_bias or None
            self.merge_(self.sums_, *gradients, self.current_batch_size)
        if self.need_err_input:
            self.fit_(self.sums_, weights, self.slopes_, int(self._is_measured))
            self.propagate_(*x, weights, self.err_output, self.slopes_, self.err_input)

    def work(self) -> tuple[int, int]:
        return 0, 2 * self.input.nbytes + 3 * self.err_input.nbytes


def _in_groups(value: Value, groups: int) -> Grouping:
    channels = value.channels
    return Grouping(
        (math.prod(value.sample_shape) // channels, groups, channels // groups), (-3, -1), (channels,)
    )


def _kernels(
    unit: InstanceNorm | GDGroupNorm, over_parts: str, over_channels: str, over_groups: str, over_pixels: str
) -> list[Kernel]:
    """Build the program, allocate `parts_`, and give the named kernels their work sizes."""
    samples, (pixels, groups, group), dtype = len(unit.input), unit._grouping.shape, unit.input.dtype
    channels, part_rows = groups * group, max(_LEAST_PART_ROWS, math.isqrt(pixels))
    parts = -(-pixels // part_rows)
    unit.allocate("parts_", (samples, parts, 2, channels), dtype)
    sizes = {
        "SAMPLES": samples,
        "PIXELS": pixels,
        "CHANNELS": channels,
        "GROUP": group,
        "PART_ROWS": part_rows,
    }
    unit.build_program({"WIDTH": unit.device.lanes(dtype, channels)}, sources=["group_norm"], sizes=sizes)
    return [
        spread_rows(unit.get_kernel(over_parts), samples * parts, channels, part_rows),
        spread_rows(unit.get_kernel(over_channels), samples, channels, parts),
        unit.get_kernel(over_groups).spread(samples * groups, group),
        spread_rows(unit.get_kernel(over_pixels), samples * pixels, channels),
    ]
