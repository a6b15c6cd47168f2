"""The line kernels of ``depthwise_lines.cl``, for small windows on a CPU: depthwise, or in narrow groups.

A line kernel goes through the images one line of pixels at a time, and keeps the last few lines in a ring
buffer. A work-item takes a *band* of the channels over a *part* of the lines. The backward kernel computes
all gradients in one launch. Both kernels can be fused with neighbouring layers: they can compute an operand
from its formula, a `Producer`, instead of loading it, and can sum their result for a batch normalisation.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from veles_lite.memory import Array
from veles_lite.net.fusion import Fusion
from veles_lite.support.arithmetic import ceil_div, round_up
from veles_lite.znicz.compute.formula import terms
from veles_lite.znicz.compute.formula.producers import Argument, Producer, arguments_of
from veles_lite.znicz.compute.product.geometry import Axis, Geometry
from veles_lite.znicz.compute.product.spec import PassSpec
from veles_lite.znicz.compute.product.split_sums import SplitSum
from veles_lite.znicz.compute.product.stages import filter_panels_stage

#: The line kernels unroll their loops over the window, so they take sides and strides only up to these.
_MOST_TAPS, _MOST_STRIDE = 7, 2
#: A group of more vectors than this is quicker in the direct product.
_MOST_SPAN = 3
#: What a work-item of the line kernels keeps in the second-level cache, beside the lines that pass through.
_RING_BYTES = 192 * 1024
#: The channels are cut into bands until each core has this many work-items, which evens out the cores' load.
_ITEMS_PER_CORE = 4
#: A band is not made narrower than this to even out the load, so that it still reads several cache lines.
_LEAST_BAND_BYTES = 512
#: A line of the ring is rounded up to whole runs of pixels, which adds at most this many.
_MOST_SPARE_PIXELS = 16
#: Beside its filter's gradient, a channel has one sum for the bias and up to two for a neighbouring layer.
_EXTRA_SUMS = 3
#: The moments for a batch normalisation are two sums: the mean, and the sum of squared deviations.
_MOMENT_SUMS = 2

#: For each placeholder macro of ``depthwise_lines.cl``, the C variables that it sets, with their formulas.
_Placeholders = Mapping[str, Mapping[str, Producer]]


def image_sizes(g: Geometry) -> dict[str, int]:
    """Return the sizes of the images, by their names in both sets of depthwise kernels."""
    sizes = {"BATCH": g.batch, "CHANNELS": g.channels, "HEIGHT": g.y.size, "LENGTH": g.x.size}
    return sizes | {"OUT_HEIGHT": g.y.outputs, "OUT_LENGTH": g.x.outputs}


def has_line_kernels(spec: PassSpec) -> bool:
    """Whether the line kernels can compute the layer of `spec`.

    The planner asks this before any kernel is built, so it reads only the device's description.
    """
    g = spec.geometry
    is_deconvolution = getattr(spec.unit, "is_transposed", False)
    if spec.device.profile != "cpu" or spec.rounds_operands or is_deconvolution:
        return False
    if not (g.is_depthwise or _has_narrow_groups(spec)):
        return False
    # The narrowest band needs its own rings in local memory, and one for an overlapping last vector.
    ring_vectors = g.y.taps * (g.x.padded + _MOST_SPARE_PIXELS) + 2 * g.depth + _EXTRA_SUMS
    ring_bytes = ring_vectors * _vector_width(spec) * spec.dtype.itemsize
    fits = (_span(spec) + 1) * ring_bytes <= spec.device.local_memory
    return fits and _suits_line_kernels(g.y) and _suits_line_kernels(g.x)


def _has_narrow_groups(spec: PassSpec) -> bool:
    """Whether the groups are too narrow for the direct product, and line up with the vectors."""
    g, width = spec.geometry, _vector_width(spec)
    if g.groups == 1 or g.x.taps == 1 or g.filters != g.channels or g.group_channels > _MOST_SPAN * width:
        return False
    return g.channels % width == 0 and 0 in (width % g.group_channels, g.group_channels % width)


def _span(spec: PassSpec) -> int:
    """Return how many vectors a group spans. A band has whole groups."""
    return ceil_div(spec.geometry.group_channels, _vector_width(spec))


def can_inline(producer: Producer, shape: tuple[int, ...]) -> bool:
    """Whether the line kernels can compute a buffer of `shape` from `producer`, instead of loading it.

    The formula may read numbers, arrays of the same shape, and arrays with a value for each channel.
    """
    shapes = {argument.shape for argument in producer.arguments.values()}
    per_channel = (1, 1, 1, shape[-1])
    return producer.shape == shape and shapes <= {None, shape, per_channel}


class _Ring(NamedTuple):
    """The size of the ring buffer that a line kernel keeps in local memory for each vector of channels."""

    lines: int
    #: The pixels in a line, with its padding.
    length: int
    #: The number of vectors that follow the lines, for running sums and filters.
    spare: int


class _LineKernel:
    """The base of both line kernels. `fusion`, which the planner chooses, says what to fuse."""

    def __init__(self, spec: PassSpec, fusion: Fusion) -> None:
        self._spec, self._fusion = spec, fusion
        #: The Arrays of the present launch, by the names of the unit's attributes.
        self._operands: dict[str, Array] = {}

    def _operand(self, name: str, shape: tuple[int, ...]) -> Producer:
        """Return the formula for the unit's Array `name`: a fused neighbour's, or else a plain load."""
        load = Argument(functools.partial(self._operands.get, name), shape)
        inlined = self._fusion.inlined.get(getattr(self._spec.unit, name, None))  # type: ignore[arg-type]
        return inlined or Producer(terms.name(name), {name: load}, shape)

    def _build(
        self,
        name: str,
        placeholders: _Placeholders,
        result_shape: tuple[int, ...],
        ring: _Ring,
        defines: Mapping[str, Any],
    ) -> None:
        """Build the kernel `name`, divide its work, and allocate the sums that a neighbour needs from it."""
        import pyopencl as cl

        spec, g, width = self._spec, self._spec.geometry, _vector_width(self._spec)
        self._arguments = arguments_of(
            formula for formulas in placeholders.values() for formula in formulas.values()
        )
        batch, height, length, _ = result_shape
        lines = batch * height
        part_lines = _part_lines(lines, length)
        self._parts = ceil_div(lines, part_lines)
        ring_bytes = (ring.lines * ring.length + ring.spare) * width * spec.dtype.itemsize
        bands = self._band_count(ring_bytes)

        sizes = image_sizes(g) | {"TOP": g.y.before, "RING_LENGTH": ring.length}
        sizes |= {"PART_LINES": part_lines, "BANDS": bands}
        macros = _formula_macros(placeholders, self._arguments, g.channels)
        macros |= {"KY": g.y.taps, "KX": g.x.taps, "SLIDE_Y": g.y.stride, "SLIDE_X": g.x.stride}
        macros |= {"LEFT": g.x.before, "WIDTH": width, "RING_LINES": ring.lines, "SPARE": ring.spare}
        macros["GROUP"] = g.group_channels
        self._kernel = spec.kernel(
            name, {**macros, **defines, **spec.hot_defines}, "depthwise_lines", sizes=sizes
        )
        items = bands * self._parts
        self._kernel.spread(items, g.pixels * g.channels * g.y.taps * g.group_channels // items)
        # A band has one more ring, for the overlapping vector at the end of the channels.
        rings = round_up(ceil_div(g.channels // width, bands), _span(spec)) + 1
        self._kernel.bind_last(cl.LocalMemory(rings * ring_bytes))
        if (sums := self._fusion.sums_written) is not None:
            sums.parts = spec.scratch((self._parts, len(sums.factors) or _MOMENT_SUMS, g.channels))
            sums.part_rows = part_lines * length

    def _band_count(self, ring_bytes: int) -> int:
        """Return the number of bands of channels, such that a band fits the cache and no core idles."""
        device, channels = self._spec.device, self._spec.geometry.channels
        span = _span(self._spec)
        spans_that_fit = max(1, (min(_RING_BYTES, device.local_memory) // ring_bytes - 1) // span)
        for_cache = ceil_div(channels // _vector_width(self._spec) // span, spans_that_fit)
        for_cores = ceil_div(_ITEMS_PER_CORE * device.cores, self._parts)
        return max(for_cache, min(for_cores, channels * self._spec.dtype.itemsize // _LEAST_BAND_BYTES))

    def _launch(self, *arguments: Any) -> None:
        self._kernel(*(argument.get() for argument in self._arguments.values()), *arguments)

    def _wanted_sums(self) -> Array | None:
        """Return the Array for the channel sums that a neighbouring layer needs in this run, if it does."""
        sums = self._fusion.sums_written
        return sums.parts if sums is not None and sums.is_wanted() else None


class LinesForward(_LineKernel):
    """The forward pass. It can also compute the moments that a following batch normalisation needs."""

    def __init__(self, spec: PassSpec, fusion: Fusion) -> None:
        super().__init__(spec, fusion)
        g, x, width = spec.geometry, spec.geometry.x, _vector_width(spec)
        # Each vector of channels is a panel. The last one is moved back to end at the last channel.
        starts = np.minimum(np.arange(0, g.channels, width), g.channels - width)
        self._stage_weights = filter_panels_stage(spec, starts[:, None] + np.arange(width), width)
        self._images, run = self._operand("input", g.input_shape), _run_length(x.outputs)
        # A line of the ring holds the padded pixels, and all that the last run of outputs reads.
        length = max(x.before + x.size, (round_up(x.outputs, run) - 1) * x.stride + x.taps)
        self._build(
            "depthwise_lines",
            placeholders={"STAGE": {"const vec staged": self._images}},
            result_shape=g.output_shape,
            ring=_Ring(lines=g.y.taps, length=length, spare=_MOMENT_SUMS),
            defines={"BACKWARD": False, "RUN": run} | spec.activation.defines,
        )

    def __call__(self, images: Array, weights: Array, bias: Array | None, output: Array) -> None:
        self._operands["input"] = images
        moments = self._wanted_sums()
        # The moments must leave out the spare rows of a short batch.
        samples = self._images.samples if moments is None else self._spec.unit.current_batch_size  # type: ignore[attr-defined]
        self._launch(self._stage_weights(weights), bias, output, moments, samples)


class LinesBackward(_LineKernel):
    """Computes the gradients of a layer's input, filters and bias in one launch.

    It takes the errors at the layer's output, and multiplies them by the slope of the layer's activation.
    """

    def __init__(self, spec: PassSpec, fusion: Fusion) -> None:
        super().__init__(spec, fusion)
        g, y, x = spec.geometry, spec.geometry.y, spec.geometry.x
        errors, outputs = (self._operand(name, g.output_shape) for name in ("err_output", "output"))
        deltas = errors.times(outputs.slope(spec.activation, outputs))
        # The layer before may want the sums of this kernel's result times some factors; see `ChannelSums`.
        sums = self._fusion.sums_written
        factors: Sequence[Producer] = sums.factors if sums else ()
        at_input_pixel = {"images[i]": self._operand("input", g.input_shape)}
        at_input_pixel |= {f"factors[i][{index}]": factor for index, factor in enumerate(factors)}
        run = _run_length(x.size, x.stride)
        # The ring holds lines of deltas, with zeros on both sides for the windows that do not exist.
        padding = ceil_div(x.taps - 1 - x.before, x.stride)
        length = padding + max(x.outputs, (round_up(x.size, run) - 1 + x.before) // x.stride + 1)
        self._build(
            "depthwise_lines_back",
            placeholders={"STAGE": {"const vec staged": deltas}, "IMAGE": at_input_pixel},
            result_shape=g.input_shape,
            ring=_Ring(lines=ceil_div(y.taps, y.stride), length=length, spare=2 * g.depth + _EXTRA_SUMS),
            defines={"BACKWARD": True, "RUN": run, "PADDING": padding, "FACTORS": len(factors)},
        )
        self._weights_sum = SplitSum(spec, self._parts, g.channels * g.depth)
        self._bias_sum = SplitSum(spec, self._parts, g.channels, purpose="parts of a bias")

    def __call__(
        self,
        operands: Mapping[str, Array],
        samples: int,
        err_input: Array | None,
        gradient_weights: Array | None = None,
        gradient_bias: Array | None = None,
    ) -> None:
        """Launch on the unit's Arrays, given by name. A result that is None is not computed."""
        self._operands.update(operands)
        sums = [(self._weights_sum, gradient_weights), (self._bias_sum, gradient_bias)]
        targets = (result and total.target(result) for total, result in sums)
        self._launch(operands.get("weights"), err_input, *targets, self._wanted_sums(), samples)
        for total, result in sums:
            if result is not None:
                total.finish(result)


def _formula_macros(
    placeholders: _Placeholders, arguments: Mapping[str, Argument], channels: int
) -> dict[str, Any]:
    """Return the macros that declare the formulas' arguments, compute the formulas, and prefetch for them."""
    names = {key: f"operand{index}" for index, key in enumerate(arguments)}
    types = {key: "const dtype" if argument.shape is None else "READ" for key, argument in arguments.items()}
    macros = {
        "PARAMETERS": ", ".join(f"{types[key]} {name}" for key, name in names.items()),
        "ARGUMENTS": ", ".join(names.values()),
    }
    for placeholder, formulas in placeholders.items():
        loads, prefetches = {}, []
        for formula in formulas.values():
            for key, argument in formula.arguments.items():
                address = names[key]
                if argument.offset:
                    address += f" + {argument.offset // channels} * CHANNELS"
                if argument.shape == formula.shape:
                    loads[key] = f"LOAD({address} + position)"
                    prefetches.append(f"PREFETCH({address} + upcoming)")
                elif argument.shape:  # The Array has a value for each channel.
                    loads[key] = f"LOAD({address} + channel)"
                else:  # The argument is a number.
                    loads[key] = address
        code, results = terms.as_code([formula.term for formula in formulas.values()], loads)
        assignments = (f" {target} = {result};" for target, result in zip(formulas, results, strict=True))
        macros[placeholder] = code + "".join(assignments)
        macros[f"FETCH_{placeholder}"] = f"({', '.join(dict.fromkeys(prefetches)) or '(void)0'})"
    return macros


def _suits_line_kernels(axis: Axis) -> bool:
    """Whether the window is small and undilated, always meets the image, and skips no pixels."""
    is_small = axis.dilation == 1 and axis.taps <= _MOST_TAPS
    meets_image = max(axis.before, axis.after) < axis.taps
    return is_small and meets_image and axis.stride <= min(_MOST_STRIDE, axis.taps)


def _vector_width(spec: PassSpec) -> int:
    return spec.device.vector_width(spec.dtype, spec.geometry.channels)


def _run_length(length: int, stride: int = 1) -> int:
    """Return how many pixels' sums stay in registers: 7 or 8, whichever overshoots a line of `length` less.

    The run must be a multiple of `stride`. Runs of 7 fit the common image sizes 7, 14, 28, 56 and 112.
    """
    return min((run for run in (7, 8) if run % stride == 0), key=lambda run: round_up(length, run))


def _part_lines(lines: int, length: int) -> int:
    """Return the number of lines in one part.

    It depends only on the shape, so the sums have the same order on any number of cores.

    The number of parts is a power of two near an eighth of the square root of the pixels. So the sums
    within a part and the sum across the parts both stay short, which limits their rounding errors.
    """
    parts = 2 ** max(1, round(math.log2(lines * length) / 2) - 3)
    return ceil_div(lines, parts)
