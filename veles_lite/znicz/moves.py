"""Layers that only move values: reshape, transpose, slice, split, gather, pad and expand.

Axes count as in NumPy, on the whole batch: axis 0 is the batch, and is refused. Each layer but `Reshape`
describes its work as a `Move`, so they all share their kernels and one gradient unit. Integers stay integers.
There are two kinds of move. A `Copying` copies a strided block. A `Mixing` has a `Table` for some axes, which
says from which input positions each output position along that axis comes.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from veles_lite.backends import Device
from veles_lite.error import BadFormatError
from veles_lite.memory import Array
from veles_lite.net.layer import LAST_STEP, STEPWISE, WITHOUT_STEPS, Padding, Shapes, Traits
from veles_lite.net.onnx import Builder, Port, in_unit_layout
from veles_lite.net.value import Value
from veles_lite.settings import REQUIRED, Check, integer, integers, number, one_of, optional, setting
from veles_lite.workflow import Workflow
from veles_lite.znicz.compute.moves import Copying, Mixing, Move, Table, index_of
from veles_lite.znicz.forward_base import Forward
from veles_lite.znicz.gradient_base import GradientDescentBase

__all__ = [
    "Expand",
    "GDMover",
    "GDReshape",
    "Gather",
    "Mover",
    "Pad",
    "Reshape",
    "Slice",
    "Split",
    "Transpose",
]

#: In ONNX's Slice, any end this far back means "through the first value".
_BEFORE_THE_START = -(2**31)
#: For each axis of NHWC images, its position once they are channels-first.
NCHW_AXIS = (0, 2, 3, 1)

#: A setting's one number for all axes, or its number for each.
PerAxis = int | tuple[int, ...]
_Bounds = int | tuple[int | None, ...] | None


def per_axis(check: Check) -> Check:
    """Return the check of a setting that takes one value for all axes, or a sequence with one for each."""

    def convert(value: Any) -> Any:
        is_sequence = isinstance(value, list | tuple | range) or np.ndim(value) > 0
        return tuple(map(check.convert, value)) if is_sequence else check.convert(value)

    return Check(f"{check.wanted}, or a list of those", convert)


def sample_axes(layer: object, given: int | Sequence[int] | None, x: Value) -> tuple[int, ...]:
    """Return the `given` axes of `x` as positive numbers. None means all but the batch and the channels."""
    axes = range(1, len(x.axes.removesuffix("C"))) if given is None else integers()(given, "axes", layer)
    if not axes and (given is None or len(x.shape) > 1):
        raise BadFormatError(f"{layer} has no axis of {x} to work along: name one in 'axes'.")
    found = tuple(x.sample_axis(layer, axis) for axis in axes)
    if len(set(found)) < len(found):
        raise BadFormatError(f"{layer} names an axis of {x} twice in {tuple(axes)}.")
    return found


class Reshape(Forward):
    """Gives each sample another shape, like ``Tensor.view``. `output` shares the memory of `input`."""

    MAPPING = "reshape"
    TRAITS = Traits(static=True, backward_reads=(), integer_input="moved")

    shape: tuple[int, ...] = setting(REQUIRED, "The new shape of a sample; one size may be -1.", integers())
    layout: str | None = setting(
        None, "The names of the new axes, such as 'NHW'. By default the last axis is the channels."
    )

    def shapes_for(self, *inputs: Value) -> tuple[Value, Shapes]:
        x, sizes = inputs[0], self.checked_setting("shape")
        count, known = math.prod(x.sample_shape), [size for size in sizes if size != -1]
        if min(known, default=1) < 1 or len(sizes) - len(known) > 1:
            raise BadFormatError(f"'shape' of {self} takes sizes above 0 and one -1 at most, not {sizes}.")
        shape = [count // math.prod(known) if size == -1 else size for size in sizes]
        if math.prod(shape) != count:
            raise BadFormatError(
                f"{self} cannot give the shape {sizes} to the {count} values of each of {x}."
            )
        if self.layout is None:
            return x.channels_last(shape), {}
        return Value.of_samples(shape, x.dtype, self.layout).with_batch(x.shape[0]), {}

    def allocate_output(self, value: Value | None = None) -> Array:
        value = value or self.shapes_for(Value.of(self.input))[0]
        self._viewed_: Array = self.input
        self.output = self.input.view(value.shape)
        self.output.axes = value.axes
        return self.output

    def numpy_run(self) -> None:
        if self.input is not self._viewed_:  # A loader may alternate between several Arrays.
            self.allocate_output(Value.of(self.output))

    ocl_run = numpy_run

    def ocl_init(self) -> None:
        pass

    def work(self) -> tuple[int, int]:
        return 0, 0

    def over_padding(self) -> Padding | None:
        """Keep the lengths if the time axis stays as it is.

        An output with no time axis is allowed too, and the net must then mask the padding itself.
        """
        has_time = self.layout is None or "T" in self.layout
        if has_time and self.output.shape[1:2] == self.input.shape[1:2]:
            return STEPWISE
        return WITHOUT_STEPS if self.output.ndim <= 2 or not has_time else None

    def to_onnx(self, graph: Builder, x: Port) -> Port:
        return self.output_port(graph.node("Reshape", in_unit_layout(graph, x), [0, *self.output.shape[1:]]))


class GDReshape(GradientDescentBase):
    """The gradient unit of `Reshape`. `err_input` shares the memory of `err_output`."""

    MAPPING = "reshape"
    TRAITS = Traits(static=True)

    def initialize(self, device: Device | None = None, **kwargs: Any) -> bool | None:
        if isinstance(self.err_output, Array) and self.err_output and self.input:
            self._view_err_output()  # The base class then finds err_input in place, and allocates none.
        return super().initialize(device=device, **kwargs)

    def numpy_run(self) -> None:
        if self.err_output is not self._viewed_:
            self._view_err_output()

    ocl_run = numpy_run

    def ocl_init(self) -> None:
        pass

    def work(self) -> tuple[int, int]:
        return 0, 0

    def _view_err_output(self) -> None:
        self.require_size("err_output", self.input.shape)
        self._viewed_: Array = self.err_output
        self.err_input = self.err_output.view(self.input.shape)


class Mover(Forward):
    """The base of layers whose output is a move of their input. They define `shapes_for` and `move_for`."""

    TRAITS = Traits(static=True, backward_reads=(), integer_input="moved")

    #: The move for the present input, once the layer is initialized.
    move: Any = None

    def move_for(self, x: Value) -> Move:
        """Return the move that makes the output from an input like `x`."""
        raise NotImplementedError

    def moved_axes(self, x: Value) -> Collection[int]:
        """Return the axes along which values move. By default they are those of a `Mixing`."""
        return self.move.tables

    def allocate_arrays(self, shapes: Shapes) -> None:
        self.move = self.move_for(Value.of(self.input))

    def numpy_run(self) -> None:
        self.output.map_invalidate()
        self.move.apply(self.input.mem, self.output.mem)

    def ocl_init(self) -> None:
        self._launch_ = self.move.launcher(self, self.input.shape, self.output.shape)

    def ocl_run(self) -> None:
        self._launch_(self.input, self.output)

    def over_padding(self) -> Padding | None:
        moves_steps = 1 in self.moved_axes(Value.of(self.input))  # Axis 1 is the time axis.
        return None if moves_steps else STEPWISE

    def resized(self, x: Value, sizes: Mapping[int, int]) -> tuple[Value, Shapes]:
        """Return the result of `shapes_for` for an output like `x`, with other `sizes` along some axes."""
        return x.with_samples([sizes.get(axis, size) for axis, size in enumerate(x.shape)][1:], x.axes), {}

    def for_each_axis(self, name: str, axes: Sequence[int]) -> tuple[Any, ...]:
        """Return the value of the setting `name` for each of `axes`. A single value stands for all."""
        value = self.checked_setting(name)
        values = tuple(value) if isinstance(value, list | tuple | np.ndarray) else (value,) * len(axes)
        if len(values) != len(axes):
            raise BadFormatError(
                f"{name!r} of {self} must have a value for each of the axes {axes}, not {value!r:.80}."
            )
        return values


class GDMover(GradientDescentBase):
    """The gradient unit of every `Mover`. It runs the move in reverse, adding up the gradients of copies."""

    MAPPING = ("transpose", "slice", "split", "gather", "pad", "expand", "resize")
    TRAITS = Traits(static=True)

    move: Move

    def __init__(self, workflow: Workflow | None, **kwargs: Any) -> None:
        super().__init__(workflow, **kwargs)
        self.demand("move", "output")

    def numpy_init(self) -> None:
        self._reversed_ = self.move.reversed()

    def numpy_run(self) -> None:
        if self.need_err_input:
            self.err_input.map_invalidate()
            self._reversed_.apply(self.err_output.mem.reshape(self.output.shape), self.err_input.mem)

    def ocl_init(self) -> None:
        self._launch_ = self.move.reversed().launcher(self, self.output.shape, self.input.shape)

    def ocl_run(self) -> None:
        if self.need_err_input:
            self._launch_(self.err_output, self.err_input)


class Transpose(Mover):
    """Puts the axes of each sample in another order, like ``Tensor.permute``."""

    MAPPING = "transpose"

    axes: tuple[int, ...] = setting(
        REQUIRED, "All axes but the batch in their new order, such as (2, 1, 3).", integers()
    )

    def shapes_for(self, *inputs: Value) -> tuple[Value, Shapes]:
        x = inputs[0]
        return x.with_samples([x.shape[axis] for axis in self._order(x)[1:]], x.axes), {}

    def move_for(self, x: Value) -> Copying:
        return Copying(order=self._order(x))

    def moved_axes(self, x: Value) -> Collection[int]:
        return [axis for position, axis in enumerate(self._order(x)) if axis != position]

    def to_onnx(self, graph: Builder, x: Port) -> Port:
        x, order = _exported_axes(graph, x, self.move.order)
        return self.output_port(graph.node("Transpose", x.name, perm=order))

    def _order(self, x: Value) -> tuple[int, ...]:
        if len(self.axes) != len(x.sample_shape):
            raise BadFormatError(
                f"'axes' of {self} must name each axis of {x} but the batch, counted from 1, not {self.axes}."
            )
        return 0, *sample_axes(self, self.axes, x)


class _RangeMover(Mover):
    """The base of layers that keep a range of indices along some axes."""

    def _ranges(self, x: Value) -> dict[int, range]:
        """Return the indices that are kept, by axis."""
        raise NotImplementedError

    def shapes_for(self, *inputs: Value) -> tuple[Value, Shapes]:
        x, ranges = inputs[0], self._ranges(inputs[0])
        for axis, kept in ranges.items():
            if not kept:
                raise BadFormatError(f"{self} leaves nothing of the axis {axis} of {x}.")
        return self.resized(x, {axis: len(kept) for axis, kept in ranges.items()})

    def move_for(self, x: Value) -> Copying:
        return Copying(source_index=index_of(self._ranges(x)))

    def moved_axes(self, x: Value) -> Collection[int]:
        return self._ranges(x)

    def part_taken(self, x: Value) -> tuple[int, range] | None:
        first, *others = self._ranges(x).items()
        return None if others or self._takes_last_step(x) else first

    def to_onnx(self, graph: Builder, x: Port) -> Port:
        ranges = self._ranges(Value.of(self.input))
        x, axes = _exported_axes(graph, x, ranges)
        starts, steps = [kept.start for kept in ranges.values()], [kept.step for kept in ranges.values()]
        stops = [kept.stop if kept.stop >= 0 else _BEFORE_THE_START for kept in ranges.values()]
        return self.output_port(graph.node("Slice", x.name, starts, stops, axes, steps), x.is_planar)

    def _takes_last_step(self, x: Value) -> bool:
        """Whether only the last step is kept. For padded sequences, that means each one's own last step."""
        return self._ranges(x).get(1) == range(x.shape[1] - 1, x.shape[1])


_BOUNDS = per_axis(optional(integer()))


class Slice(_RangeMover):
    """Takes ``start:stop:step`` along some axes, as Python's slices do."""

    MAPPING = "slice"

    axes: PerAxis = setting(REQUIRED, "The axis or axes to slice.", per_axis(integer()))
    starts: _Bounds = setting(
        None, "The first index on each axis; a negative one counts from the end.", _BOUNDS
    )
    stops: _Bounds = setting(None, "The index on each axis before which the slice ends.", _BOUNDS)
    steps: _Bounds = setting(None, "The step on each axis; a negative one goes backwards.", _BOUNDS)

    def over_padding(self) -> Padding | None:
        x = Value.of(self.input)
        if (part := self._slices(x).get(1)) is None:
            return STEPWISE
        if self._takes_last_step(x):
            return Padding(None, LAST_STEP)
        if (part.start or 0) < 0 or (part.step or 1) < 0:  # The start would depend on the length.
            return None
        return Padding(np.vectorize(lambda length: len(range(length)[part])))

    def _ranges(self, x: Value) -> dict[int, range]:
        return {axis: range(x.shape[axis])[part] for axis, part in self._slices(x).items()}

    def _slices(self, x: Value) -> dict[int, slice]:
        axes = sample_axes(self, self.axes, x)
        starts, stops, steps = (self.for_each_axis(name, axes) for name in ("starts", "stops", "steps"))
        if 0 in steps:
            raise BadFormatError(f"'steps' of {self} cannot be 0.")
        return dict(zip(axes, map(slice, starts, stops, steps), strict=True))


class Split(_RangeMover):
    """Cuts an axis into parts and gives one of them, like ``torch.split(x, sizes, axis)[part]``."""

    MAPPING = "split"

    parts: PerAxis = setting(
        REQUIRED, "The number of equal parts, or a list with the size of each.", per_axis(integer())
    )
    part: int = setting(REQUIRED, "The part to give, counted from 0.", integer())
    axis: int = setting(-1, "The axis to cut.", integer())

    def _ranges(self, x: Value) -> dict[int, range]:
        axis, sizes = x.sample_axis(self, self.axis), self.checked_setting("parts")
        length = x.shape[axis]
        if isinstance(count := sizes, int):
            sizes = (length // count,) * count if 0 < count <= length else ()
        if min(sizes, default=0) < 1 or sum(sizes) != length:
            raise BadFormatError(
                f"{self} cannot cut the {length} values along the axis {axis} of {x} into {self.parts} parts."
            )
        if not -len(sizes) <= self.part < len(sizes):
            raise BadFormatError(
                f"{self} has {len(sizes)} parts, counted from 0, and so no part {self.part}."
            )
        start = sum(sizes[: self.part])
        return {axis: range(start, start + sizes[self.part])}


class Gather(Mover):
    """Takes fixed indices along an axis, in any order and with repeats, like ``torch.index_select``."""

    MAPPING = "gather"

    indices: tuple[int, ...] = setting(
        REQUIRED, "The indices to take; negative ones count from the end.", integers()
    )
    axis: int = setting(-1, "The axis to index.", integer())

    def shapes_for(self, *inputs: Value) -> tuple[Value, Shapes]:
        x = inputs[0]
        axis = x.sample_axis(self, self.axis)
        if not self.indices:
            raise BadFormatError(f"'indices' of {self} is empty.")
        for index in (min(self.indices), max(self.indices)):
            if not -x.shape[axis] <= index < x.shape[axis]:
                raise BadFormatError(f"{self} has the index {index}, beyond the axis {axis} of {x}.")
        return self.resized(x, {axis: len(self.indices)})

    def move_for(self, x: Value) -> Mixing:
        length = x.shape[self.axis]
        return Mixing({self.axis % len(x.shape): Table.picking(np.array(self.indices) % length, length)})

    def to_onnx(self, graph: Builder, x: Port) -> Port:
        x, (axis,) = _exported_axes(graph, x, self.move.tables)
        return self.output_port(graph.node("Gather", x.name, self.indices, axis=axis), x.is_planar)


class Pad(Mover):
    """Adds margins around some axes, as ``numpy.pad`` does. A negative margin crops."""

    MAPPING = "pad"

    pads: Any = setting(
        REQUIRED, "One margin for all sides, a pair (before, after), or a pair for each axis."
    )
    axes: PerAxis | None = setting(
        None, "The axes to pad; by default all but the batch and the channels.", per_axis(integer())
    )
    mode: str = setting(
        "constant", "What the margins hold, as in NumPy.", one_of("constant", "reflect", "edge", "wrap")
    )
    value: float = setting(0.0, "The value of the margins in the mode 'constant'.", number(finite=False))

    def shapes_for(self, *inputs: Value) -> tuple[Value, Shapes]:
        x, margins = inputs[0], self._margins(inputs[0])
        if x.is_integer and self.mode == "constant" and not float(self.value).is_integer():
            raise BadFormatError(f"{self} cannot pad integers with {self.value}.")
        for axis, pair in margins.items():
            kept = len(_kept_range(x.shape[axis], *pair))
            if x.shape[axis] + sum(pair) < 1 or (self.mode != "constant" and not kept):
                raise BadFormatError(f"{self} leaves nothing of the axis {axis} of {x}: its pads are {pair}.")
            if self.mode == "reflect" and min(pair) < 0 and max(pair) >= kept:
                raise BadFormatError(f"{self} would reflect what it crops from the axis {axis} of {x}.")
        return self.resized(x, {axis: x.shape[axis] + sum(pair) for axis, pair in margins.items()})

    def move_for(self, x: Value) -> Copying | Mixing:
        # For each axis, `taken` is the range that is read from the input, and `placed` where it goes in the
        # output.
        taken, placed, tables = {}, {}, {}
        for axis, (before, after) in self._margins(x).items():
            kept = taken[axis] = _kept_range(x.shape[axis], before, after)
            before, after = max(before, 0), max(after, 0)
            placed[axis] = range(before, before + len(kept))
            if self.mode != "constant":
                indices = np.pad(np.arange(kept.start, kept.stop), (before, after), self.mode)  # type: ignore[call-overload]
                tables[axis] = Table.picking(indices, x.shape[axis])
        return Mixing(tables) if tables else Copying(index_of(taken), index_of(placed), fill=self.value)

    def over_padding(self) -> Padding | None:
        if (margins := self._margins(Value.of(self.input)).get(1)) is None:
            return STEPWISE
        if self.mode in ("reflect", "wrap"):
            return None
        return Padding(
            lambda lengths: lengths + sum(margins), LAST_STEP if self.mode == "edge" else self.value
        )

    def to_onnx(self, graph: Builder, x: Port) -> Port:
        margins = self._margins(Value.of(self.input))
        fits_input = all(0 <= pad < self.input.shape[axis] for axis, pair in margins.items() for pad in pair)
        # Runtimes lack the mode "wrap", and repeat values only into margins narrower than the input.
        if self.mode == "wrap" or not (self.mode == "constant" or fits_input):
            return self.output_port(self.move.to_onnx(graph, in_unit_layout(graph, x), self.input.ndim))
        x, axes = _exported_axes(graph, x, margins)
        pads = np.zeros((self.input.ndim, 2), int)
        pads[axes] = list(margins.values())
        y = graph.node("Pad", x.name, pads.T.ravel(), self.value, mode=self.mode)
        return self.output_port(y, x.is_planar)

    def _margins(self, x: Value) -> dict[int, tuple[int, ...]]:
        """Return ``(before, after)`` for each padded axis."""
        axes = sample_axes(self, self.axes, x)
        try:
            pairs = np.broadcast_to(np.array(self.pads, object), (len(axes), 2))
        except ValueError:
            raise BadFormatError(
                f"'pads' of {self} must be a number, a pair (before, after), or a pair for each of the axes "
                f"{axes}, not {self.pads!r:.80}."
            ) from None
        return {axis: integers(2)(tuple(pair), "pads", self) for axis, pair in zip(axes, pairs, strict=True)}


class Expand(Mover):
    """Repeats axes of size 1, like ``Tensor.expand``, but into memory of its own."""

    MAPPING = "expand"

    size: PerAxis = setting(REQUIRED, "The new size of each axis.", per_axis(integer()))
    axes: PerAxis | None = setting(
        None, "The axes to repeat; by default all but the batch and the channels.", per_axis(integer())
    )

    def shapes_for(self, *inputs: Value) -> tuple[Value, Shapes]:
        return self.resized(inputs[0], self._sizes(inputs[0]))

    def move_for(self, x: Value) -> Mixing:
        repeated = {axis: size for axis, size in self._sizes(x).items() if x.shape[axis] == 1}
        return _Broadcasting({axis: Table.picking(np.zeros(size), 1) for axis, size in repeated.items()})

    def to_onnx(self, graph: Builder, x: Port) -> Port:
        return self.output_port(graph.node("Expand", in_unit_layout(graph, x), self.output.shape[1:]))

    def _sizes(self, x: Value) -> dict[int, int]:
        axes = sample_axes(self, self.axes, x)
        sizes = dict(zip(axes, self.for_each_axis("size", axes), strict=True))
        for axis, size in sizes.items():
            if size < 1 or x.shape[axis] not in (1, size):
                raise BadFormatError(
                    f"{self} repeats axes of size 1, and cannot give the axis {axis} of {x} the size {size}."
                )
        return sizes


class _Broadcasting(Mixing):
    """A move that runs forward as a plain broadcasting copy. Only its reverse needs the tables."""

    apply, launcher = Copying().apply, Copying().launcher


def _kept_range(length: int, before: int, after: int) -> range:
    """Return the indices of an axis that negative margins leave."""
    return range(max(-before, 0), max(length + min(after, 0), 0))


def _exported_axes(graph: Builder, x: Port, axes: Iterable[int]) -> tuple[Port, list[int]]:
    """Return `x` in the ONNX graph, and where its `axes` are there.

    Images that are channels-first in the graph keep that layout, which saves transposes.
    """
    if x.is_planar and len(x.shape) == 3:
        return x, [NCHW_AXIS[axis] for axis in axes]
    return Port(in_unit_layout(graph, x), x.shape), list(axes)
