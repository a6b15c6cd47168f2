"""Depthwise convolution line by line, with its neighbours' work; see ``ocl/product/depthwise_lines.cl``."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from veles_lite.memory import Array
from veles_lite.net.fusion import Fusion
from veles_lite.znicz.compute.formula import terms
from veles_lite.znicz.compute.formula.producers import Argument, Producer, arguments_of
from veles_lite.znicz.compute.product.geometry import Axis
from veles_lite.znicz.compute.product.stages import SplitSum, Task, packed_filters

_MOST_TAPS = 7
#: What a work-item keeps in a core's second-level cache, beside the lines that pass through it.
_ROOM_BYTES = 192 * 1024
#: A band of channels is not cut below this for the sake of more items.
_LEAST_BAND_BYTES = 512
_ITEMS_PER_CORE = 4


def applies(task: Task) -> bool:
    """To a depthwise convolution."""
    g = task.geometry
    if task.device.profile != "cpu" or task.halves or getattr(task.unit, "is_transposed", False):
        return False
    vectors = min(g.y.taps, _MOST_TAPS) * (g.x.padded + 16) + g.taps + 3
    is_short = 2 * vectors * _width(task) * task.dtype.itemsize <= task.device.local_memory
    return is_short and all(map(_is_plain, (g.y, g.x)))


def can_compute(producer: Producer, shape: tuple[int, ...]) -> bool:
    """For `shape`, from numbers, arrays like the result, and a value for each channel."""
    shapes = {each.shape for each in producer.arguments.values()}
    return producer.shape == shape and shapes <= {None, shape, (1, 1, 1, shape[-1])}


class _Lines:
    """One kernel. Its formulas read what `fusion` says, and else the arrays that a launch is given."""

    def __init__(self, task: Task) -> None:
        self._task, self._given = task, dict[str, Array]()
        self._fusion: Fusion = getattr(task.unit, "fusion_", None) or Fusion()
        channels, width = task.geometry.channels, _width(task)
        starts = np.minimum(np.arange(0, channels, width), channels - width)
        self._filters = packed_filters(task, starts[:, None] + np.arange(width), width)

    def _source(self, name: str, shape: tuple[int, ...]) -> Producer:
        """The unit's array `name`, or what a launch gives in its place."""
        own: Any = getattr(self._task.unit, name, None)
        given = Argument(functools.partial(self._given.get, name), shape)
        return self._fusion.inlined.get(own) or Producer(terms.name(name), {name: given}, shape)

    def _build(self, name: str, holes: Mapping[str, Mapping[str, Producer]], **layout: int) -> None:
        """`holes` has the producer of each variable that their code sets."""
        import pyopencl as cl

        task, g, width = self._task, self._task.geometry, _width(self._task)
        self._arguments = arguments_of(x for hole in holes.values() for x in hole.values())
        arguments = {key: f"operand{place}" for place, key in enumerate(self._arguments)}
        kinds = ("const dtype" if each.shape is None else "READ" for each in self._arguments.values())
        defines: dict[str, Any] = {
            "PARAMETERS": ", ".join(map(" ".join, zip(kinds, arguments.values(), strict=True))),
            "ARGUMENTS": ", ".join(arguments.values()),
        }
        for hole, producers in holes.items():
            defines[hole], defines[f"FETCH_{hole}"] = _code(producers, arguments, g.channels)
        lines, length, ring_length = (layout.pop(key) for key in ("lines", "length", "ring_length"))
        self._part_lines = _part_lines(lines, length)
        self._parts = -(-lines // self._part_lines)
        vector_bytes = (layout["RING_LINES"] * ring_length + layout["SUMS"]) * width * task.dtype.itemsize
        bands = self._bands(vector_bytes)
        sizes = {"BATCH": g.batch, "CHANNELS": g.channels, "HEIGHT": g.y.size, "LENGTH": g.x.size}
        sizes |= {"OUT_HEIGHT": g.y.outputs, "OUT_LENGTH": g.x.outputs, "TOP": g.y.before}
        sizes |= {"RING_LENGTH": ring_length, "PART_LINES": self._part_lines, "BANDS": bands}
        defines |= {"KY": g.y.taps, "KX": g.x.taps, "SLIDE_Y": g.y.stride, "SLIDE_X": g.x.stride}
        defines |= {"LEFT": g.x.before, "WIDTH": width, **layout, **task.hot_defines}
        defines |= {} if layout["BACKWARD"] else task.activation.defines
        self._kernel = task.kernel(name, defines, "depthwise_lines", sizes=sizes)
        items = bands * self._parts
        self._kernel.spread(items, g.pixels * g.channels * g.y.taps // items)
        self._kernel.bind_last(cl.LocalMemory((-(-(g.channels // width) // bands) + 1) * vector_bytes))
        if (wanted := self._fusion.sums_written) is not None:
            wanted.parts, wanted.part_rows = (
                task.scratch((self._parts, len(wanted.factors) or 2, g.channels)),
                self._part_lines * length,
            )

    def _bands(self, vector_bytes: int) -> int:
        """As many as let a band fit its room, and keep all cores at work."""
        device, channels = self._task.device, self._task.geometry.channels
        vectors = channels // _width(self._task)
        fitting = max(1, min(_ROOM_BYTES, device.local_memory) // vector_bytes - 1)
        for_cores = -(-_ITEMS_PER_CORE * device.cores // self._parts)
        return max(
            -(-vectors // fitting), min(for_cores, channels * self._task.dtype.itemsize // _LEAST_BAND_BYTES)
        )

    def _launch(self, *arguments: Any) -> None:
        self._kernel(*(each.get() for each in self._arguments.values()), *arguments)

    def _sum_parts(self) -> Array | None:
        wanted = self._fusion.sums_written
        return wanted.parts if wanted is not None and wanted.is_wanted() else None


class Forward(_Lines):
    def __init__(self, task: Task) -> None:
        super().__init__(task)
        g, y, x = task.geometry, task.geometry.y, task.geometry.x
        self._images, run = self._source("input", g.input_shape), _run(x.outputs)
        self._build(
            "depthwise_lines",
            {"STAGE": {"const vec staged": self._images}},
            lines=g.batch * y.outputs,
            length=x.outputs,
            ring_length=max(x.before + x.size, (-(-x.outputs // run) * run - 1) * x.stride + x.taps),
            **{"BACKWARD": False, "RUN": run, "RING_LINES": y.taps, "SUMS": 2},
        )

    def __call__(self, images: Array, weights: Array, bias: Array | None, output: Array) -> None:
        self._given["input"], parts = images, self._sum_parts()
        samples = self._images.samples if parts is None else self._task.unit.current_batch_size  # type: ignore[attr-defined]
        self._launch(self._filters(weights), bias, output, parts, samples)


class Backward(_Lines):
    """All gradients of a layer, from the errors after the activation of `task`."""

    def __init__(self, task: Task) -> None:
        super().__init__(task)
        g, y, x = task.geometry, task.geometry.y, task.geometry.x
        errors, outputs = (self._source(name, g.output_shape) for name in ("err_output", "output"))
        deltas = errors.times(outputs.slope(task.activation, outputs))
        factors: Sequence[Producer] = wanted.factors if (wanted := self._fusion.sums_written) else ()
        at_pixel = {"images[i]": self._source("input", g.input_shape)}
        at_pixel |= {f"factors[i][{place}]": factor for place, factor in enumerate(factors)}
        run, padding = _run(x.size, x.stride), -(-(x.taps - 1 - x.before) // x.stride)
        self._build(
            "depthwise_lines_back",
            {"STAGE": {"const vec staged": deltas}, "IMAGE": at_pixel},
            lines=g.batch * y.size,
            length=x.size,
            ring_length=padding + max(x.outputs, (-(-x.size // run) * run - 1 + x.before) // x.stride + 1),
            **{"BACKWARD": True, "RUN": run, "RING_LINES": -(-y.taps // y.stride), "SUMS": g.taps + 3},
            **{"PADDING": padding, "TALLIES": len(factors)},
        )
        self._of_filters = SplitSum(task, self._parts, g.taps * g.channels, g.channels)
        self._of_bias = SplitSum(task, self._parts, g.channels, purpose="parts of a bias")

    def __call__(
        self,
        arrays: Mapping[str, Array | None],
        samples: int,
        err_input: Array | None,
        of_weights: Array | None,
        of_bias: Array | None = None,
    ) -> None:
        """`arrays` and the results go by the names of the unit's; None for those that are not needed."""
        self._given.update(arrays)  # type: ignore[arg-type]
        sums = [(self._of_filters, of_weights), (self._of_bias, of_bias)]
        filters = self._filters(arrays["weights"]) if err_input else None  # type: ignore[arg-type]
        targets = (result and total.target(result) for total, result in sums)
        self._launch(filters, err_input, *targets, self._sum_parts(), samples)
        for total, result in sums:
            if result is not None:
                total.finish(result)


def _code(producers: Mapping[str, Producer], arguments: Mapping[str, str], channels: int) -> tuple[str, str]:
    """Statements that set the variables at ``place``, and one that asks for their memory at ``at``."""
    sources, fetches = {}, []
    for producer in producers.values():
        for key, (_, shape, _, offset) in producer.arguments.items():
            argument = arguments[key] + (f" + {offset // channels} * CHANNELS" if offset else "")
            if shape == producer.shape:
                sources[key] = f"LOAD({argument} + place)"
                fetches.append(f"PREFETCH({argument} + at)")
            else:
                sources[key] = f"LOAD({argument} + channel)" if shape else argument
    code, variables = terms.as_code([producer.term for producer in producers.values()], sources)
    assignments = (f" {target} = {variable};" for target, variable in zip(producers, variables, strict=True))
    return code + "".join(assignments), f"({', '.join(dict.fromkeys(fetches)) or '(void)0'})"


def _is_plain(axis: Axis) -> bool:
    """Every window meets the image, and together they leave no gaps."""
    is_near = axis.dilation == 1 and max(axis.before, axis.after) < axis.taps <= _MOST_TAPS
    return is_near and axis.stride <= min(2, axis.taps)


def _width(task: Task) -> int:
    return task.device.vector_width(task.dtype, task.geometry.channels)


def _run(length: int, stride: int = 1) -> int:
    """The pixels whose sums stay in registers: what wastes least, and begins at a stride's first phase."""
    return min((run for run in (7, 8) if run % stride == 0), key=lambda run: -length % run)


def _part_lines(lines: int, length: int) -> int:
    """Sums within and across parts grow alike. Their order does not depend on the device."""
    parts = 2 ** max(1, round(math.log2(lines * length) / 2) - 3)
    return -(-lines // parts)
