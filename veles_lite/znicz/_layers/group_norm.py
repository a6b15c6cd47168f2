"""Group normalisation (Wu and He, 2018), and instance normalisation (Ulyanov et al., 2016)."""

from __future__ import annotations

import math
from typing import Any

from veles_lite._support.ranges import require_number
from veles_lite.error import BadFormatError
from veles_lite.kernels import Kernel
from veles_lite.memory import Array
from veles_lite.net._value import Value
from veles_lite.workflow import Workflow
from veles_lite.znicz._building import Frame, Graph, Tensor, Unsupported, known, reads
from veles_lite.znicz._common.affine import Affine, along_channels
from veles_lite.znicz._common.kernels import spread_rows
from veles_lite.znicz._common.sample_norm import GDSampleNorm, Grouping, SampleNorm

_LEAST_PART_ROWS = 16


class InstanceNorm(SampleNorm):
    """Standardises each channel of each sample. `weights` and `bias` have a value for each channel."""

    MAPPING = "instance_norm"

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
        self.merge_ = self._merging_kernel(channels, samples, self.device._lanes(self.input.dtype, channels))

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
    unit.build_program({"WIDTH": unit.device._lanes(dtype, channels)}, sources=["group_norm"], sizes=sizes)
    return [
        spread_rows(unit.get_kernel(over_parts), samples * parts, channels, part_rows),
        spread_rows(unit.get_kernel(over_channels), samples, channels, parts),
        unit.get_kernel(over_groups).spread(samples * groups, group),
        spread_rows(unit.get_kernel(over_pixels), samples * pixels, channels),
    ]


@reads("GroupNormalization")
def _read_group_norm(
    graph: Graph,
    x: Tensor,
    scale: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Tensor:
    if num_groups < 1 or x.shape[1] % num_groups:
        raise Unsupported(f"of {x.shape[1]} channels in {num_groups} groups")
    if graph.opset >= 21 or num_groups == x.shape[1]:
        return _normalised(graph, x, scale, bias, num_groups, epsilon)
    groups = _normalised(graph, x, None, None, num_groups, epsilon).reshaped((x.shape[0], num_groups, -1))
    return _scaled(graph, groups, scale, bias).reshaped(x.shape)


@reads("InstanceNormalization")
def _read_instance_norm(
    graph: Graph, x: Tensor, scale: Tensor | None = None, bias: Tensor | None = None, *, epsilon: float = 1e-5
) -> Tensor:
    if not _is_seen_in_groups(graph, x):
        return _normalised(graph, x, scale, bias, x.shape[1], epsilon)
    plain = Affine(None, None, None)
    y = plain.layer(graph, "group_norm", graph.as_stored(x), groups=x.shape[1], epsilon=epsilon).seen_as(
        x.view
    )
    pairs = ((scale, 1), (bias, 0))
    is_idle = all(each is None or (each.is_constant and (known(each) == idle).all()) for each, idle in pairs)
    return y if is_idle else _scaled(graph, y, scale, bias)


def _is_seen_in_groups(graph: Graph, x: Tensor) -> bool:
    """Whether axis 1 counts runs of the channels in memory. That is how PyTorch exports a group norm."""
    view = x.view
    if not view.has_batch or view.axes[0] != (0,) or len(view.axes[1]) != 1:
        return False
    stored, innermost = graph.as_stored(x), math.prod(view.factors[view.axes[1][0] :])
    return stored.shape[-1] == innermost > x.shape[1]


def _normalised(
    graph: Graph, x: Tensor, scale: Tensor | None, bias: Tensor | None, groups: int, epsilon: float
) -> Tensor:
    if x.view.axes[0] != (0,) or not x.view.has_batch:  # A sample of the net has several of the source's.
        y = graph.node("LayerNormalization", x.reshaped((x.shape[0], groups, -1)), epsilon=epsilon)
        return _scaled(graph, y.reshaped(x.shape), scale, bias)
    frame, affine = Frame(x, along=[1], last=True), Affine.of_channels(x, scale, bias)
    if groups == x.shape[1] and math.prod(x.shape[2:]) > 1:
        y = affine.layer(graph, "instance_norm", frame.inputs[0], epsilon=epsilon)
    else:
        y = affine.layer(graph, "group_norm", frame.inputs[0], groups=groups, epsilon=epsilon)
    return affine.finished(graph, frame.restored(y))


def _scaled(graph: Graph, y: Tensor, scale: Tensor | None, bias: Tensor | None) -> Tensor:
    return Affine(along_channels(y, scale), along_channels(y, bias), None).finished(graph, y)
