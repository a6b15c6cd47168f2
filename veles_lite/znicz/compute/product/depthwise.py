"""The passes of a depthwise convolution, which has one filter for each channel.

There are two sets of kernels. Those of ``depthwise.cl`` serve any window on any device. The *line kernels*
of ``depthwise_lines.cl`` serve the usual windows on a CPU. They go through the images line by line, compute
all gradients in one pass, and can do the work of neighbouring layers on the way.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from veles_lite.kernels import Kernel
from veles_lite.memory import Array
from veles_lite.net.fusion import UNFUSED, Fusion
from veles_lite.support.arithmetic import ceil_div, round_up
from veles_lite.znicz.compute.formula import terms
from veles_lite.znicz.compute.formula.producers import Argument, Producer, arguments_of
from veles_lite.znicz.compute.product.geometry import Axis, Geometry
from veles_lite.znicz.compute.product.task import Choice, Launcher, SplitSum, Task, packed_filters, staged

#: The number of neighbouring sums that a work-item of the general kernels keeps in registers, by profile.
_RUNS = {"cpu": 8, "gpu": 4}

#: The longest side of a window that the line kernels take.
_MOST_TAPS = 7
#: What a work-item of the line kernels keeps in the second-level cache, beside the lines that pass through.
_RING_BYTES = 192 * 1024
#: The channels are cut into bands until each core has this many work-items, or a band is this narrow.
_ITEMS_PER_CORE, _LEAST_BAND_BYTES = 4, 512
#: Beside its filter's gradient, a channel has one sum for the bias and up to two for a neighbouring layer.
_FURTHER_SUMS = 3


def build(task: Task, choice: Choice) -> Launcher:
    """Build the forward or the transposed pass."""
    g = task.geometry
    if task.kind == "forward" and has_line_kernels(task):
        return _LinesForward(task)
    source, result = g.input_shape, g.output_shape
    if task.kind == "transposed":
        source, result = result, source
    kernel, run = _general_kernel(task, choice, "depthwise_images"), _RUNS[task.device.profile]
    runs = math.prod(result[:2]) * ceil_div(result[2], run)
    kernel.spread(runs * (g.channels // choice.width), choice.width * g.taps * run)
    stage, filters = staged(task, source), packed_filters(task, np.arange(g.filters)[None], 1)

    def launch(images: Array, weights: Array, bias: Array | None, output: Array) -> None:
        kernel(stage(images), filters(weights), bias, output)

    return launch


def build_gradient(task: Task, choice: Choice) -> Launcher:
    """Build the filters' gradient."""
    g = task.geometry
    kernel = _general_kernel(task, choice, "depthwise_filters")
    runs = choice.splits * g.y.taps * ceil_div(g.x.taps, _RUNS[task.device.profile])
    kernel.spread(runs * (g.channels // choice.width), choice.width * g.pixels * g.taps // runs)
    stage_images, stage_errors = staged(task, g.input_shape), staged(task, g.output_shape)
    total = SplitSum(task, choice.splits, g.taps * g.channels, g.channels)

    def launch(images: Array, errors: Array, result: Array) -> None:
        kernel(stage_images(images), stage_errors(errors), total.target(result), choice.splits)
        total.finish(result)

    return launch


def _general_kernel(task: Task, choice: Choice, name: str) -> Kernel:
    g, y, x = task.geometry, task.geometry.y, task.geometry.x
    sizes = _image_sizes(g) | {"KY": y.taps, "KX": x.taps, "SLIDE_Y": y.stride, "SLIDE_X": x.stride}
    sizes |= {"DILATION_Y": y.dilation, "DILATION_X": x.dilation, "TOP": y.before, "LEFT": x.before}
    defines = {"WIDTH": choice.width, "RUN": _RUNS[task.device.profile]}
    defines |= {"TRANSPOSED": task.kind == "transposed"} | task.activation.defines | task.hot_defines
    return task.kernel(name, defines, "depthwise", sizes=sizes, elements=g.pixels * g.channels)


def _image_sizes(g: Geometry) -> dict[str, int]:
    sizes = {"BATCH": g.batch, "CHANNELS": g.channels, "HEIGHT": g.y.size, "LENGTH": g.x.size}
    return sizes | {"OUT_HEIGHT": g.y.outputs, "OUT_LENGTH": g.x.outputs}


def has_line_kernels(task: Task) -> bool:
    """Whether the line kernels can compute the layer of `task`. This needs only a described device."""
    g = task.geometry
    if task.device.profile != "cpu" or task.halves or getattr(task.unit, "is_transposed", False):
        return False
    # A ring of lines, each rounded up to whole runs of pixels, has to fit local memory twice over.
    vectors = g.y.taps * (g.x.padded + 16) + g.taps + _FURTHER_SUMS
    fits = 2 * vectors * _width(task) * task.dtype.itemsize <= task.device.local_memory
    return g.is_depthwise and fits and _is_usual(g.y) and _is_usual(g.x)


def can_inline(producer: Producer, shape: tuple[int, ...]) -> bool:
    """Whether the line kernels can compute a buffer of `shape` from `producer`, instead of loading it.

    The formula may read numbers, arrays of the same shape, and arrays with a value for each channel.
    """
    shapes = {argument.shape for argument in producer.arguments.values()}
    return producer.shape == shape and shapes <= {None, shape, (1, 1, 1, shape[-1])}


class _Ring(NamedTuple):
    """The recent lines and running sums that a kernel keeps in local memory for a vector of channels."""

    lines: int
    length: int
    sums: int


class _LineKernel:
    """A line kernel. It reads its operands from Arrays, or computes them as its unit's fusion says."""

    def __init__(self, task: Task) -> None:
        self._task = task
        self._fusion: Fusion = getattr(task.unit, "fusion_", None) or UNFUSED
        #: The Arrays of the present launch, by the names of the unit's attributes.
        self._operands: dict[str, Array] = {}
        channels, width = task.geometry.channels, _width(task)
        starts = np.minimum(np.arange(0, channels, width), channels - width)
        self._filters = packed_filters(task, starts[:, None] + np.arange(width), width)

    def _operand(self, name: str, shape: tuple[int, ...]) -> Producer:
        """Return the formula of the unit's buffer `name`: the inlined one, or else a plain load."""
        load = Argument(functools.partial(self._operands.get, name), shape)
        inlined = self._fusion.inlined.get(getattr(self._task.unit, name, None))  # type: ignore[arg-type]
        return inlined or Producer(terms.name(name), {name: load}, shape)

    def _build(
        self,
        name: str,
        holes: Mapping[str, Mapping[str, Producer]],
        result_shape: tuple[int, ...],
        ring: _Ring,
        defines: Mapping[str, Any],
    ) -> None:
        """Build the kernel. `holes` has the formulas for each of its open macros, by the variable to set."""
        import pyopencl as cl

        task, g, width = self._task, self._task.geometry, _width(self._task)
        self._arguments = arguments_of(formula for hole in holes.values() for formula in hole.values())
        lines, length = math.prod(result_shape[:2]), result_shape[2]
        part_lines = _part_lines(lines, length)
        self._parts = ceil_div(lines, part_lines)
        ring_bytes = (ring.lines * ring.length + ring.sums) * width * task.dtype.itemsize
        bands = self._band_count(ring_bytes)

        sizes = _image_sizes(g) | {"TOP": g.y.before, "RING_LENGTH": ring.length}
        sizes |= {"PART_LINES": part_lines, "BANDS": bands}
        macros = _formula_macros(holes, self._arguments, g.channels)
        macros |= {"KY": g.y.taps, "KX": g.x.taps, "SLIDE_Y": g.y.stride, "SLIDE_X": g.x.stride}
        macros |= {"LEFT": g.x.before, "WIDTH": width, "RING_LINES": ring.lines, "SUMS": ring.sums}
        self._kernel = task.kernel(
            name, {**macros, **defines, **task.hot_defines}, "depthwise_lines", sizes=sizes
        )
        items = bands * self._parts
        self._kernel.spread(items, g.pixels * g.channels * g.y.taps // items)
        # A band has one more ring, for the overlapping vector at the end of the channels.
        self._kernel.bind_last(cl.LocalMemory((ceil_div(g.channels // width, bands) + 1) * ring_bytes))
        if (sums := self._fusion.sums_written) is not None:
            sums.parts = task.scratch((self._parts, len(sums.factors) or 2, g.channels))
            sums.part_rows = part_lines * length

    def _band_count(self, ring_bytes: int) -> int:
        """Return the number of bands of channels, such that a band fits the cache and no core idles."""
        device, channels = self._task.device, self._task.geometry.channels
        fitting = max(1, min(_RING_BYTES, device.local_memory) // ring_bytes - 1)
        for_cache = ceil_div(channels // _width(self._task), fitting)
        for_cores = -(-_ITEMS_PER_CORE * device.cores // self._parts)
        return max(for_cache, min(for_cores, channels * self._task.dtype.itemsize // _LEAST_BAND_BYTES))

    def _launch(self, *arguments: Any) -> None:
        self._kernel(*(argument.get() for argument in self._arguments.values()), *arguments)

    def _wanted_sums(self) -> Array | None:
        """Return the Array for the channel sums that a neighbouring layer needs in this run, if it does."""
        sums = self._fusion.sums_written
        return sums.parts if sums is not None and sums.is_wanted() else None


class _LinesForward(_LineKernel):
    """The forward pass. It can also take the moments that a following batch normalisation needs."""

    def __init__(self, task: Task) -> None:
        super().__init__(task)
        g, x = task.geometry, task.geometry.x
        self._images, run = self._operand("input", g.input_shape), _run_length(x.outputs)
        length = max(x.before + x.size, (round_up(x.outputs, run) - 1) * x.stride + x.taps)
        self._build(
            "depthwise_lines",
            {"STAGE": {"const vec staged": self._images}},
            g.output_shape,
            _Ring(g.y.taps, length, sums=2),
            {"BACKWARD": False, "RUN": run} | task.activation.defines,
        )

    def __call__(self, images: Array, weights: Array, bias: Array | None, output: Array) -> None:
        self._operands["input"], moments = images, self._wanted_sums()
        samples = self._images.samples if moments is None else self._task.unit.current_batch_size  # type: ignore[attr-defined]
        self._launch(self._filters(weights), bias, output, moments, samples)


class LinesBackward(_LineKernel):
    """All gradients of a depthwise layer in one pass, from the errors after the activation of its task."""

    def __init__(self, task: Task) -> None:
        super().__init__(task)
        g, y, x = task.geometry, task.geometry.y, task.geometry.x
        errors, outputs = (self._operand(name, g.output_shape) for name in ("err_output", "output"))
        deltas = errors.times(outputs.slope(task.activation, outputs))
        factors: Sequence[Producer] = sums.factors if (sums := self._fusion.sums_written) else ()
        at_pixel = {"images[i]": self._operand("input", g.input_shape)}
        at_pixel |= {f"factors[i][{place}]": factor for place, factor in enumerate(factors)}
        run, padding = _run_length(x.size, x.stride), ceil_div(x.taps - 1 - x.before, x.stride)
        length = padding + max(x.outputs, (round_up(x.size, run) - 1 + x.before) // x.stride + 1)
        self._build(
            "depthwise_lines_back",
            {"STAGE": {"const vec staged": deltas}, "IMAGE": at_pixel},
            g.input_shape,
            _Ring(ceil_div(y.taps, y.stride), length, sums=g.taps + _FURTHER_SUMS),
            {"BACKWARD": True, "RUN": run, "PADDING": padding, "TALLIES": len(factors)},
        )
        self._weights_sum = SplitSum(task, self._parts, g.taps * g.channels, g.channels)
        self._bias_sum = SplitSum(task, self._parts, g.channels, purpose="parts of a bias")

    def __call__(
        self,
        operands: Mapping[str, Array],
        samples: int,
        err_input: Array | None,
        gradient_weights: Array | None,
        gradient_bias: Array | None,
    ) -> None:
        """Launch on the unit's Arrays, given by name. A result that is None is not computed."""
        self._operands.update(operands)
        sums = [(self._weights_sum, gradient_weights), (self._bias_sum, gradient_bias)]
        filters = self._filters(operands["weights"]) if err_input else None
        targets = (result and total.target(result) for total, result in sums)
        self._launch(filters, err_input, *targets, self._wanted_sums(), samples)
        for total, result in sums:
            if result is not None:
                total.finish(result)


def _formula_macros(
    holes: Mapping[str, Mapping[str, Producer]], arguments: Mapping[str, Argument], channels: int
) -> dict[str, Any]:
    """Return the macros that declare the formulas' arguments, compute the formulas, and prefetch for them."""
    names = {key: f"operand{place}" for place, key in enumerate(arguments)}
    types = {key: "const dtype" if argument.shape is None else "READ" for key, argument in arguments.items()}
    macros = {
        "PARAMETERS": ", ".join(f"{types[key]} {name}" for key, name in names.items()),
        "ARGUMENTS": ", ".join(names.values()),
    }
    for hole, formulas in holes.items():
        loads, prefetches = {}, []
        for formula in formulas.values():
            for key, (_, shape, _, offset) in formula.arguments.items():
                address = names[key] + (f" + {offset // channels} * CHANNELS" if offset else "")
                if shape == formula.shape:
                    loads[key] = f"LOAD({address} + place)"
                    prefetches.append(f"PREFETCH({address} + at)")
                else:
                    loads[key] = f"LOAD({address} + channel)" if shape else address
        code, results = terms.as_code([formula.term for formula in formulas.values()], loads)
        assignments = (f" {target} = {result};" for target, result in zip(formulas, results, strict=True))
        macros[hole] = code + "".join(assignments)
        macros[f"FETCH_{hole}"] = f"({', '.join(dict.fromkeys(prefetches)) or '(void)0'})"
    return macros


def _is_usual(axis: Axis) -> bool:
    """Whether the window is small and undilated, always meets the image, and skips no pixels."""
    is_near = axis.dilation == 1 and max(axis.before, axis.after) < axis.taps <= _MOST_TAPS
    return is_near and axis.stride <= min(2, axis.taps)


def _width(task: Task) -> int:
    return task.device.vector_width(task.dtype, task.geometry.channels)


def _run_length(length: int, stride: int = 1) -> int:
    """Return how many pixels' sums stay in registers: a multiple of `stride` that wastes least of a line."""
    return min((run for run in (7, 8) if run % stride == 0), key=lambda run: -length % run)


def _part_lines(lines: int, length: int) -> int:
    """Return the lines of one partial sum. It depends on the shape alone, and so does the order of sums.

    The number of parts grows as the square root of the pixels, so sums within and across parts grow alike.
    """
    parts = 2 ** max(1, round(math.log2(lines * length) / 2) - 3)
    return ceil_div(lines, parts)
