"""Operations that move pixels: resizing, cropping and the augmentations. Sizes are (height, width).

Each has NumPy code and a kernel in ``ocl/loader/augment.cl``. Both read a sample's random numbers from the
same columns of ``context.draws``, so they augment it alike.
"""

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
    declare_buffer,
)
from veles_lite.memory import Array
from veles_lite.settings import integer, number

#: Nearest-pixel resizing adds this to a coordinate, as ``augment.cl`` does. One on the border of two pixels
#: then goes to the later pixel, however it was rounded.
_TIE_BREAK = 2**-10
#: The limit on the aspect ratio of a random crop.
_WIDEST_RATIO = 1000


def _draw_integers(draws: np.ndarray, count: int) -> list[int]:
    """Turn each uniform draw into an integer from 0 to below `count`, rounding as the kernels do."""
    return (draws * np.float32(count)).astype(int).tolist()


def _checked_range(name: str, value: Any, most: float) -> tuple[float, float]:
    """Return the setting `name` as (low, high), or raise `ConfigError`."""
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
        self._adapt_to_size(*state.shape[:2])
        self._shape = (*(self._output_size or state.shape[:2]), state.shape[2])
        return declare_buffer(state, shape=self._shape)

    def _adapt_to_size(self, height: int, width: int) -> None:
        """Adapt to input images of this size, or raise `BadFormatError` if they are too small."""

    def _fill_colour(self) -> np.ndarray:
        return store_rounded(np.array(self.fill, float, ndmin=1), np.empty(self._shape[2], self.state.dtype))

    def line_of_colour(self) -> Array:
        """Return one row of pixels in the colour `fill`, on the device."""
        line = Array(np.tile(self._fill_colour(), self._shape[1]))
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

    def _adapt_to_size(self, height: int, width: int) -> None:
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
        # A crop is a shift that has no random part and never leaves the image.
        draws, fill, reach = None, None, 0
        arguments = (draws, fill, self._top, self._left, reach)
        return lambda batch, destination, context: kernel(batch, destination, *arguments)


class RandomTranslate(_ImageOperation):
    """Moves each image by up to `padding` pixels along each axis. Uncovered pixels get the colour `fill`."""

    training_only = True

    def __init__(self, padding: int, fill: ArrayLike = 0) -> None:
        self.padding, self.fill = integer(0)(padding, "padding"), fill

    def _adapt_to_size(self, height: int, width: int) -> None:
        if self.padding >= max(height, width):
            raise BadFormatError(f"{self} could move images of {height}x{width} out of sight.")

    def source_box(self, context: Context) -> Box:
        draws, reach = context.draws, self.padding
        top, left = (np.subtract(_draw_integers(draws[:, axis], 2 * reach + 1), reach) for axis in (0, 1))
        return top, left, self._shape[0], self._shape[1]

    def _numpy_code(self) -> Code:
        (height, width, channels), reach = self._shape, self.padding
        shape = (self.state.batch_size, height + 2 * reach, width + 2 * reach, channels)
        padded = np.empty(shape, self.state.dtype)
        padded[...] = self._fill_colour()

        def translate(batch: np.ndarray, destination: np.ndarray, context: Context) -> np.ndarray:
            padded[: len(batch), reach : reach + height, reach : reach + width] = batch
            draws = context.draws
            tops, lefts = (
                _draw_integers(draws[:, 0], 2 * reach + 1),
                _draw_integers(draws[:, 1], 2 * reach + 1),
            )
            # One slice for each image is several times quicker than one fancy index, and needs no temporary.
            for row, (top, left) in enumerate(zip(tops, lefts, strict=True)):
                destination[row] = padded[row, top : top + height, left : left + width]
            return destination

        return translate

    def _ocl_code(self) -> Code:
        kernel = self._kernel("shift", self._shape[0], math.prod(self._shape[1:]))
        top = left = 0
        arguments = (self.line_of_colour(), top, left, self.padding)
        return lambda batch, destination, context: kernel(batch, destination, context.draws, *arguments)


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
                # With the default mode, NumPy would write through a temporary copy.
                batch[row].take(mirrored, axis=1, out=destination[row], mode="clip")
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
        return previous_state, None  # The operation works in place, so it asks for no buffer.

    def _adapt_to_size(self, height: int, width: int) -> None:
        if self.crop_size[0] > height or self.crop_size[1] > width:
            raise BadFormatError(f"{self} is larger than the images, which are {height}x{width}.")

    def _numpy_code(self) -> Code:
        (height, width), colour = self.crop_size, self._fill_colour()

        def cut_out(batch: np.ndarray, destination: None, context: Context) -> np.ndarray:
            draws = context.draws
            tops = _draw_integers(draws[:, 0], self._shape[0] - height + 1)
            lefts = _draw_integers(draws[:, 1], self._shape[1] - width + 1)
            for image, top, left in zip(batch, tops, lefts, strict=True):
                image[top : top + height, left : left + width] = colour
            return batch

        return cut_out

    def _ocl_code(self) -> Code:
        kernel = self._kernel("cut_out", self.crop_size[0], self.crop_size[1] * self._shape[2])
        arguments = (self.line_of_colour(), *self.crop_size)
        return lambda batch, destination, context: kernel(batch, context.draws, *arguments)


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
        # Resizing is two matrix products for each image: `down` mixes its rows, and `across` its columns.
        batch_size, (in_height, in_width, channels) = self.state.batch_size, self.state.shape
        (out_height, out_width), real = self.size, arithmetic_type(self.state)
        weigh = _nearest_weights if self.takes_nearest else _bilinear_weights
        # A random crop needs matrices for each image. Otherwise all images share one pair.
        matrices = batch_size if self.training_only else 1
        down = np.empty((matrices, out_height, in_height), real)
        across = np.empty((matrices, out_width, in_width), real)
        source = np.empty((batch_size, *self.state.shape), real)
        halfway = np.empty((batch_size, out_height, in_width, channels), real)
        resized = np.empty((batch_size, *self._shape), real)

        def resample(batch: np.ndarray, destination: np.ndarray, context: Context) -> np.ndarray:
            count = len(batch)
            top, left, height, width = self.source_box(context)
            source[:count] = batch
            lines = source[:count].reshape(count, in_height, -1)
            mixed_lines = halfway[:count].reshape(count, out_height, -1)
            np.matmul(weigh(down[:count], top, height), lines, out=mixed_lines)
            np.matmul(weigh(across[:count], left, width)[:, None], halfway[:count], out=resized[:count])
            return store_rounded(resized[:count], destination)

        return resample

    def _ocl_code(self) -> Code:
        kernel = self._kernel("resample", *self.size).bind_last(self.takes_nearest)
        # Without draws, the kernel scales the whole image, and ignores the bounds of a random box.
        draws, bounds = None, (1.0, 1.0, 0.0, 0.0)
        return lambda batch, destination, context: kernel(batch, destination, draws, *bounds)


def _bilinear_weights(weights: np.ndarray, start: Any, extent: Any) -> np.ndarray:
    """Fill `weights`, images x outputs x inputs, with triangle filters that cover `extent` from `start`.

    A weight is ``max(0, 1 - distance / radius)``, normalised. When shrinking, the radius grows with the step
    between outputs, which prevents aliasing. The arithmetic is in place, so a batch allocates little.
    """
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


def _nearest_weights(weights: np.ndarray, start: Any, extent: Any) -> np.ndarray:
    """Fill `weights` like `_bilinear_weights`, but give all weight to the pixel under each centre."""
    outputs, inputs = weights.shape[1:]
    cells = np.floor(start + (np.arange(outputs) + 0.5) * np.atleast_2d(extent / outputs) + _TIE_BREAK)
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
        self.scale, self.ratio = (
            _checked_range("scale", scale, 1),
            _checked_range("ratio", ratio, _WIDEST_RATIO),
        )

    def for_evaluation(self) -> Operation:
        resize = Resize(self.size)
        resize.takes_nearest = self.takes_nearest
        return resize

    def source_box(self, context: Context) -> Box:
        in_height, in_width, _ = self.state.shape
        for_area, for_ratio, for_top, for_left = context.draws.T[:4, :, None].astype(float)
        area = np.interp(for_area, (0, 1), self.scale) * in_height * in_width
        ratio = np.exp(np.interp(for_ratio, (0, 1), np.log(self.ratio)))
        width = np.sqrt(area * ratio).clip(area / in_height, in_width)
        height = area / width
        return for_top * (in_height - height), for_left * (in_width - width), height, width

    def _ocl_code(self) -> Code:
        kernel = self._kernel("resample", *self.size).bind_last(self.takes_nearest)
        bounds = (*self.scale, *map(math.log, self.ratio))
        return lambda batch, destination, context: kernel(batch, destination, context.draws, *bounds)
