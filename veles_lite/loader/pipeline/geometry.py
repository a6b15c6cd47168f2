"""Operations that move pixels: resizing, cropping and the augmentations. Sizes are (height, width)."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from veles_lite.error import BadFormatError, ConfigError
from veles_lite.kernels import Kernel
from veles_lite.loader.formats.image_decoding import check_image_size
from veles_lite.loader.pipeline.conversions import store_rounded
from veles_lite.loader.pipeline.kernels import arithmetic_type, image_kernel, over_runs
from veles_lite.loader.pipeline.operation import (
    AllocationQuery,
    Box,
    Code,
    Context,
    Operation,
    PortableOperation,
    State,
    allocated,
)
from veles_lite.memory import Array
from veles_lite.settings import integer, number

#: This sends a coordinate on the border of two pixels to the later one, as ``augment.cl`` does.
_NUDGE = 2**-10
_WIDEST_RATIO = 1000


def _pick(draws: np.ndarray, count: int) -> list[int]:
    """Turn each uniform draw into an integer from 0 to below `count`, rounding as the kernels do."""
    return (draws * np.float32(count)).astype(int).tolist()


def _range(name: str, value: Any, most: float) -> tuple[float, float]:
    ends = np.asarray(value)
    if ends.shape != (2,) or ends.dtype.kind not in "uif" or not 0 < ends[0] <= ends[1] <= most:
        raise ConfigError(f"{name} is (low, high), above 0 and at most {most}, not {value!r}.")
    return float(value[0]), float(value[1])


class _ImageOperation(PortableOperation):
    """The base of operations on batches of NHWC images."""

    #: The size of the result, if it is not that of the input.
    _output_size: tuple[int, int] | None = None
    fill: Any = 0

    def declare_state_and_memory(self, previous_state: State) -> tuple[State, AllocationQuery | None]:
        state = previous_state
        if len(state.shape) != 3 or state.layout != "NHWC":
            raise BadFormatError(
                f"{self} needs NHWC images, but samples have the shape {state.shape} in {state.layout}."
            )
        if np.size(self.fill) not in (1, state.shape[2]):
            raise BadFormatError(f"The fill of {self} does not fit images of {state.shape[2]} channels.")
        self._check(*state.shape[:2])
        self._shape = (*(self._output_size or state.shape[:2]), state.shape[2])
        return allocated(state, shape=self._shape)

    def _check(self, height: int, width: int) -> None:
        """Raise `BadFormatError` if images of this size are too small."""

    def _colour(self) -> np.ndarray:
        return store_rounded(np.array(self.fill, float, ndmin=1), np.empty(self._shape[2], self.state.dtype))

    def line_of_colour(self) -> Array:
        """Return one row of pixels in the colour `fill`, on the device."""
        line = Array(np.tile(self._colour(), self._shape[1]))
        line.initialize(self.state.device)
        return line

    def _kernel(self, name: str, lines: int, length: int) -> Kernel:
        kernel = image_kernel(name, self.state, self.state.shape, self._shape[:2])
        return over_runs(kernel, self.state.batch_size * lines, length)


class CenterCrop(_ImageOperation):
    """Keeps the `size` pixels in the middle of each image."""

    IS_DETERMINISTIC = True

    def __init__(self, size: int | Sequence[int]) -> None:
        self.size = self._output_size = check_image_size(size, "size")

    def _check(self, height: int, width: int) -> None:
        if self.size[0] > height or self.size[1] > width:
            raise BadFormatError(f"{self} is larger than the images, which are {height}x{width}.")
        self._top, self._left = (height - self.size[0]) // 2, (width - self.size[1]) // 2

    def source_box(self, context: Context) -> Box:
        return self._top, self._left, *self.size

    def _numpy_code(self) -> Code:
        window = np.s_[:, self._top : self._top + self.size[0], self._left : self._left + self.size[1]]

        def crop(batch: np.ndarray, destination: np.ndarray, context: Context) -> np.ndarray:
            destination[...] = batch[window]
            return destination

        return crop

    def _ocl_code(self) -> Code:
        kernel = self._kernel("shift", self._shape[0], math.prod(self._shape[1:]))
        rest = (None, None, self._top, self._left, 0)
        return lambda batch, destination, context: kernel(batch, destination, *rest)


class RandomTranslate(_ImageOperation):
    """Moves each image by up to `padding` pixels along each axis. `fill` is the colour that comes in."""

    training_only = True

    def __init__(self, padding: int, fill: ArrayLike = 0) -> None:
        self.padding, self.fill = integer(0)(padding, "padding"), fill

    def _check(self, height: int, width: int) -> None:
        if self.padding >= max(height, width):
            raise BadFormatError(f"{self} could move images of {height}x{width} out of sight.")

    def source_box(self, context: Context) -> Box:
        draws, reach = context.draws, self.padding
        top, left = (np.subtract(_pick(draws[:, axis], 2 * reach + 1), reach) for axis in (0, 1))
        return top, left, self._shape[0], self._shape[1]

    def _numpy_code(self) -> Code:
        (height, width, channels), reach = self._shape, self.padding
        shape = (self.state.batch_size, height + 2 * reach, width + 2 * reach, channels)
        padded = np.empty(shape, self.state.dtype)
        padded[...] = self._colour()

        def translate(batch: np.ndarray, destination: np.ndarray, context: Context) -> np.ndarray:
            padded[: len(batch), reach : reach + height, reach : reach + width] = batch
            draws = context.draws
            tops, lefts = _pick(draws[:, 0], 2 * reach + 1), _pick(draws[:, 1], 2 * reach + 1)
            # One slice for each image is several times quicker than one fancy index, and needs no temporary.
            for row, (top, left) in enumerate(zip(tops, lefts, strict=True)):
                destination[row] = padded[row, top : top + height, left : left + width]
            return destination

        return translate

    def _ocl_code(self) -> Code:
        kernel = self._kernel("shift", self._shape[0], math.prod(self._shape[1:]))
        rest = (self.line_of_colour(), 0, 0, self.padding)
        return lambda batch, destination, context: kernel(batch, destination, context.draws, *rest)


class RandomHorizontalFlip(_ImageOperation):
    """Mirrors each image with the probability `flip_prob`."""

    training_only = True

    def __init__(self, flip_prob: float = 0.5) -> None:
        self.flip_prob = number(0, 1)(flip_prob, "flip_prob")

    def source_box(self, context: Context) -> Box:
        (height, width, _), is_mirrored = self._shape, context.draws[:, 0] < np.float32(self.flip_prob)
        return 0, np.where(is_mirrored, width, 0), height, np.where(is_mirrored, -width, width)

    def _numpy_code(self) -> Code:
        mirrored = np.arange(self._shape[1])[::-1].copy()

        def flip(batch: np.ndarray, destination: np.ndarray, context: Context) -> np.ndarray:
            destination[...] = batch
            for row in np.flatnonzero(context.draws[:, 0] < np.float32(self.flip_prob)):
                batch[row].take(mirrored, 1, destination[row], "clip")
            return destination

        return flip

    def _ocl_code(self) -> Code:
        kernel, probability = self._kernel("flip", *self._shape[:2]), np.float32(self.flip_prob)
        return lambda batch, destination, context: kernel(batch, destination, context.draws, probability)


class Cutout(_ImageOperation):
    """Paints a rectangle of `crop_size` pixels with `fill`, anywhere within each image."""

    training_only = True

    def __init__(self, crop_size: int | Sequence[int], fill: ArrayLike = 0) -> None:
        self.crop_size, self.fill = check_image_size(crop_size, "crop_size"), fill

    def declare_state_and_memory(self, previous_state: State) -> tuple[State, AllocationQuery | None]:
        super().declare_state_and_memory(previous_state)
        return previous_state, None

    def _check(self, height: int, width: int) -> None:
        if self.crop_size[0] > height or self.crop_size[1] > width:
            raise BadFormatError(f"{self} is larger than the images, which are {height}x{width}.")

    def _numpy_code(self) -> Code:
        (height, width), colour = self.crop_size, self._colour()

        def cut_out(batch: np.ndarray, destination: None, context: Context) -> np.ndarray:
            draws = context.draws
            tops = _pick(draws[:, 0], self._shape[0] - height + 1)
            lefts = _pick(draws[:, 1], self._shape[1] - width + 1)
            for image, top, left in zip(batch, tops, lefts, strict=True):
                image[top : top + height, left : left + width] = colour
            return batch

        return cut_out

    def _ocl_code(self) -> Code:
        kernel = self._kernel("cut_out", self.crop_size[0], self.crop_size[1] * self._shape[2])
        rest = (self.line_of_colour(), *self.crop_size)
        return lambda batch, destination, context: kernel(batch, context.draws, *rest)


class Resize(_ImageOperation):
    """Scales images to `size`, bilinearly and without aliasing, as Pillow does."""

    IS_DETERMINISTIC = True
    #: Whether to take the nearest pixel instead, as masks need, whose classes cannot be mixed.
    takes_nearest = False

    def __init__(self, size: int | Sequence[int]) -> None:
        self.size = self._output_size = check_image_size(size, "size")

    def source_box(self, context: Context) -> Box:
        return 0, 0, self.state.shape[0], self.state.shape[1]

    def _numpy_code(self) -> Code:
        rows, (in_height, in_width, channels) = self.state.batch_size, self.state.shape
        (out_height, out_width), real = self.size, arithmetic_type(self.state)
        filters, weigh = rows if self.training_only else 1, _nearest if self.takes_nearest else _filter
        down = np.empty((filters, out_height, in_height), real)
        across = np.empty((filters, out_width, in_width), real)
        source = np.empty((rows, *self.state.shape), real)
        half = np.empty((rows, out_height, in_width, channels), real)
        whole = np.empty((rows, *self._shape), real)

        def resample(batch: np.ndarray, destination: np.ndarray, context: Context) -> np.ndarray:
            count = len(batch)
            top, left, height, width = self.source_box(context)
            source[:count] = batch
            lines = source[:count].reshape(count, in_height, -1)
            np.matmul(weigh(down[:count], top, height), lines, half[:count].reshape(count, out_height, -1))
            np.matmul(weigh(across[:count], left, width)[:, None], half[:count], whole[:count])
            return store_rounded(whole[:count], destination)

        return resample

    def _ocl_code(self) -> Code:
        kernel = self._kernel("resample", *self.size).bind_last(self.takes_nearest)
        return lambda batch, destination, context: kernel(batch, destination, None, 1.0, 1.0, 0.0, 0.0)


def _filter(weights: np.ndarray, start: Any, extent: Any) -> np.ndarray:
    """Fill `weights`, images x outputs x inputs, with triangle filters that cover `extent` from `start`."""
    outputs, inputs = weights.shape[1:]
    step = np.atleast_2d(extent / outputs)
    centres = (start + (np.arange(outputs) + 0.5) * step - 0.5).astype(weights.dtype)
    np.subtract(np.arange(inputs, dtype=weights.dtype), centres[..., None], out=weights)
    np.abs(weights, out=weights)
    weights /= -np.maximum(step, 1).astype(weights.dtype)[..., None]
    weights += 1
    np.maximum(weights, 0, out=weights)
    weights /= weights.sum(2, keepdims=True)
    return weights


def _nearest(weights: np.ndarray, start: Any, extent: Any) -> np.ndarray:
    """Fill `weights` like `_filter`, but put all the weight on the pixel in which each centre lies."""
    outputs, inputs = weights.shape[1:]
    cells = np.floor(start + (np.arange(outputs) + 0.5) * np.atleast_2d(extent / outputs) + _NUDGE)
    return np.equal(np.arange(inputs), cells.clip(0, inputs - 1)[..., None], out=weights)


class RandomResizedCrop(Resize):
    """Crops a random box and scales it to `size`, like torchvision's transform of this name.

    `scale` bounds the box's share of the area, and `ratio` its width over its height. A box that would stick
    out keeps its area and changes its ratio. Outside training, the whole image is scaled.
    """

    training_only = True

    def __init__(
        self,
        size: int | Sequence[int],
        scale: Sequence[float] = (0.08, 1.0),
        ratio: Sequence[float] = (3 / 4, 4 / 3),
    ) -> None:
        super().__init__(size)
        self.scale, self.ratio = _range("scale", scale, 1), _range("ratio", ratio, _WIDEST_RATIO)

    def for_evaluation(self) -> Operation:
        whole = Resize(self.size)
        whole.takes_nearest = self.takes_nearest
        return whole

    def source_box(self, context: Context) -> Box:
        in_height, in_width, _ = self.state.shape
        draws = context.draws.T[..., None].astype(float)
        area = np.interp(draws[0], (0, 1), self.scale) * in_height * in_width
        ratio = np.exp(np.interp(draws[1], (0, 1), np.log(self.ratio)))
        width = np.sqrt(area * ratio).clip(area / in_height, in_width)
        height = area / width
        return draws[2] * (in_height - height), draws[3] * (in_width - width), height, width

    def _ocl_code(self) -> Code:
        kernel = self._kernel("resample", *self.size).bind_last(self.takes_nearest)
        bounds = (*self.scale, *map(math.log, self.ratio))
        return lambda batch, destination, context: kernel(batch, destination, context.draws, *bounds)
