"""Normalisers: the operations, and how each ``normalization_type`` is fitted to training samples."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from veles_lite.accelerated_units import default_dtype
from veles_lite.error import BadFormatError, ConfigError, LoaderError
from veles_lite.loader.formats.npy import map_npy
from veles_lite.loader.pipeline.conversions import CHANNELS_LAST, Convert
from veles_lite.loader.pipeline.kernels import arithmetic_type, minibatch_kernel
from veles_lite.loader.pipeline.operation import (
    AllocationQuery,
    Code,
    Context,
    Operation,
    PortableOperation,
    State,
    call_checked,
    declare_buffer,
)
from veles_lite.memory import Array
from veles_lite.support.spelling import nearest_hint

#: A type is precise enough for some values if it resolves this fraction of their spread.
_RESOLUTION = 1e-3


class Normalize(Convert):
    """Computes ``(x - mean) / std``. Both are in the units of the samples, which for images are 0 to 255.

    Each is a number, or has a value per channel or per element. Given neither, the loader fits both
    to its training samples, per channel. Where the std is infinite, the result is 0.
    """

    IS_DETERMINISTIC = True

    def __init__(
        self, mean: ArrayLike | None = None, std: ArrayLike | None = None, dtype: DTypeLike | None = None
    ) -> None:
        super().__init__(default_dtype() if dtype is None else dtype)
        if np.dtype(self.dtype).kind != "f":
            raise ConfigError(f"Normalize gives floating-point values, not {self.dtype}.")
        self.mean: Any = None
        self.std: Any = None
        if mean is not None or std is not None:
            self.mean = np.array(0 if mean is None else mean, np.float64)
            self.std = np.array(1 if std is None else std, np.float64)
            if not (np.isfinite(self.mean).all() and not np.isnan(self.std).any() and self.std.all()):
                raise ConfigError("Normalize needs a finite mean, and a std that is not 0.")

    def normalize(self, data: ArrayLike) -> np.ndarray:
        """Return a normalised copy of `data`."""
        return (np.asarray(data) - self.mean) / self.std

    def denormalize(self, data: ArrayLike) -> np.ndarray:
        """Return normalised `data` in its original units."""
        return np.asarray(data) * self.std + self.mean

    def declare_state_and_memory(self, previous_state: State) -> tuple[State, AllocationQuery | None]:
        if self.mean is not None:
            for values in (self.mean, self.std):  # This refuses a shape that does not fit.
                self._broadcast(values, previous_state)
        return super().declare_state_and_memory(previous_state)

    def _broadcast(self, values: np.ndarray, state: State) -> np.ndarray:
        """Broadcast `values` to the shape of a sample."""
        if state.layout in CHANNELS_LAST and values.ndim == 1:  # The channels are a sample's first axis.
            aligned = values.reshape(-1, *[1] * (len(state.shape) - 1))
        else:
            aligned = values
        try:
            return np.broadcast_to(aligned, state.shape)
        except ValueError:
            raise BadFormatError(
                f"Normalize has values of the shape {values.shape}, unfit for samples of {state.shape}."
            ) from None

    def coefficients(self, dtype: DTypeLike) -> list[np.ndarray]:
        """Return the mean and ``1 / std`` for each element of a sample."""
        return [
            np.array(self._broadcast(part, self.state), dtype, order="C")
            for part in (self.mean, 1 / self.std)
        ]

    def kernel_tables(self) -> tuple[Array | None, Array | None]:
        mean, scale = map(Array, self.coefficients(arithmetic_type(self.state, self.dtype)))
        mean.initialize(self.state.device)
        scale.initialize(self.state.device)
        return mean, scale

    def _numpy_code(self) -> Code:
        # Samples in float64 have their mean subtracted before they are narrowed, which keeps their digits.
        is_narrowing = self.state.dtype == np.float64 and self.dtype != "float64"
        mean, scale = self.coefficients(np.float64 if is_narrowing else self.dtype)
        float64_buffer = np.empty((self.state.batch_size if is_narrowing else 0, *self.state.shape))

        def normalize(batch: np.ndarray, destination: np.ndarray, context: Context) -> np.ndarray:
            values = float64_buffer[: len(batch)] if is_narrowing else destination
            np.copyto(values, batch, casting="unsafe")
            values -= mean
            np.multiply(values, scale, out=destination, casting="unsafe")
            return destination

        return normalize


class _PerSample(PortableOperation):
    """The base of normalisers that depend on each whole sample, and so have no inverse."""

    def declare_state_and_memory(self, previous_state: State) -> tuple[State, AllocationQuery | None]:
        return declare_buffer(previous_state, dtype=previous_state.precision)

    def _launcher(self, name: str, *arguments: float) -> Code:
        kernel = minibatch_kernel(name, self.state, self.state.precision)
        kernel.spread(self.state.batch_size, self.state.size)
        return lambda batch, destination, context: kernel(batch, destination, *arguments)


class StretchEach(_PerSample):
    """Maps each sample's own extremes to the ends of `interval`, and a constant sample to its middle."""

    MAPPING = "linear"
    IS_DETERMINISTIC = True

    def __init__(self, interval: Sequence[float] = (-1, 1)) -> None:
        self.interval = _checked_interval(interval)

    def _numpy_code(self) -> Code:
        low, high = self.interval

        def stretch(batch: np.ndarray, destination: np.ndarray, context: Context) -> np.ndarray:
            destination[...] = batch
            rows = destination.reshape(len(batch), -1)
            least, most = rows.min(1, keepdims=True), rows.max(1, keepdims=True)
            rows -= (least + most) / 2
            rows *= (high - low) / np.where(most > least, most - least, 1)
            rows += (low + high) / 2
            return destination

        return stretch

    def _ocl_code(self) -> Code:
        return self._launcher("stretch_each", *self.interval)


class SoftmaxEach(_PerSample):
    """Replaces each sample by its softmax."""

    MAPPING = "exp"
    IS_DETERMINISTIC = True

    def _numpy_code(self) -> Code:
        def softmax(batch: np.ndarray, destination: np.ndarray, context: Context) -> np.ndarray:
            destination[...] = batch
            rows = destination.reshape(len(batch), -1)
            rows -= rows.max(1, keepdims=True)
            np.exp(rows, out=rows)
            rows /= rows.sum(1, keepdims=True)
            return destination

        return softmax

    def _ocl_code(self) -> Code:
        return self._launcher("softmax_each")


class _Statistics(NamedTuple):
    """The statistics of each element of a sample, over the training set."""

    mean: np.ndarray
    variance: np.ndarray
    least: np.ndarray
    most: np.ndarray


#: A function that returns the statistics. It reads the data only when it is first called.
_Measure = Callable[[], _Statistics]


@np.errstate(over="ignore", invalid="ignore")  # What is not finite is refused at the end.
def _measure(chunks: Iterable[np.ndarray]) -> _Statistics:
    count, origin = 0, None
    total: Any = 0
    squares: Any = 0
    least: Any = np.inf
    most: Any = -np.inf
    for chunk in chunks:
        if origin is None:  # Measuring from the first sample keeps a large mean from swamping the variance.
            origin = chunk[0].astype(np.float64)
        shifted = chunk - origin
        count += len(chunk)
        total = total + shifted.sum(0)
        squares = squares + np.einsum("i...,i...->...", shifted, shifted)
        least = np.minimum(least, chunk.min(0), dtype=float)
        most = np.maximum(most, chunk.max(0), dtype=float)
    if origin is None or not np.isfinite(squares).all():
        raise LoaderError("A normaliser can only be fitted to training samples that are all finite numbers.")
    shifted_mean = total / count
    variance = (squares / count - shifted_mean**2).clip(0)
    return _Statistics(origin + shifted_mean, variance, least, most)


def would_blur(mean: ArrayLike, spread: ArrayLike, dtype: np.dtype) -> bool:
    """Return whether values within `spread` of `mean` lose their differences when cast to `dtype`."""
    limits, mean, spread = np.finfo(dtype), np.abs(mean), np.abs(spread)
    is_rounded_away = mean * float(limits.eps) > _RESOLUTION * spread
    is_too_small = spread * _RESOLUTION < float(limits.tiny)
    is_too_large = mean + spread > float(limits.max) * _RESOLUTION
    return bool(((spread > 0) & (is_rounded_away | is_too_small | is_too_large)).any())


def _checked_interval(interval: Any) -> tuple[float, float]:
    if np.shape(interval) != (2,) or not interval[0] < interval[1]:
        raise ConfigError(f"An interval is (low, high), not {interval!r}.")
    return float(interval[0]), float(interval[1])


def _nonzero_divisor(spread: np.ndarray) -> np.ndarray:
    """Return `spread` with 1 in place of 0, so that constant values can be divided by it."""
    return np.where(spread > 0, spread, 1)


def _standard(measure: _Measure) -> Operation:
    """Return the normaliser that gives each channel the mean 0 and the deviation 1."""
    mean, variance = (part.reshape(-1, part.shape[-1]) for part in (measure().mean, measure().variance))
    # A channel's variance is the mean variance of its pixels plus the variance of their means.
    return Normalize(mean.mean(0), _nonzero_divisor(np.sqrt(variance.mean(0) + mean.var(0))))


def _map_onto(least: Any, most: Any, interval: Any) -> Operation:
    """Return the normaliser that maps `least` and `most` to the ends of `interval`."""
    low, high = _checked_interval(interval)
    std = _nonzero_divisor((most - least) / (high - low))
    return Normalize((least + most) / 2 - (low + high) / 2 * std, std)


def _range_linear(measure: _Measure, interval: Sequence[float] = (-1, 1)) -> Operation:
    return _map_onto(measure().least.min(), measure().most.max(), interval)


def _external_mean(measure: _Measure, mean_source: Any, scale: float = 1) -> Operation:
    mean = map_npy(Path(mean_source)) if isinstance(mean_source, str | os.PathLike) else np.array(mean_source)
    # A mean with two axes is a grey image, which serves all channels.
    return Normalize(mean[..., None] if mean.ndim == 2 else mean, 1 / scale)


#: For each ``normalization_type``, a function of the statistics and of the user's parameters.
_FITTERS: dict[str, Callable[..., Operation | None]] = {
    "none": lambda measure: None,
    "standard": _standard,
    "linear": lambda measure, interval=(-1, 1): StretchEach(interval),
    "range_linear": _range_linear,
    "pointwise": lambda measure: _map_onto(measure().least, measure().most, (-1, 1)),
    "mean_disp": lambda measure: Normalize(
        measure().mean, _nonzero_divisor(measure().most - measure().least)
    ),
    "internal_mean": lambda measure, scale=1: Normalize(measure().mean, 1 / scale),
    "external_mean": _external_mean,
    "exp": lambda measure: SoftmaxEach(),
}


def check_type(name: str) -> str:
    """Return `name` if it is a ``normalization_type``, and otherwise raise `ConfigError`."""
    if name not in (valid := ["auto", *_FITTERS]):
        raise ConfigError(f"There is no normalization type {name!r}. {nearest_hint(name, valid)}")
    return name


def fit(
    name: str, parameters: Mapping[str, Any], chunks: Iterable[np.ndarray], drops_constants: bool = False
) -> Any:
    """Return the operation for a ``normalization_type``, or None. `chunks` are read only if it needs them.

    A net learns nothing about a column that is constant in training, so any other value there would reach it
    as noise. With `drops_constants`, a normaliser that scales each column turns such columns into zeros.
    """
    measure = functools.cache(lambda: _measure(chunks))
    operation = call_checked(_FITTERS[name], f"The normalization {name!r}", parameters, measure)
    is_per_column = isinstance(operation, Normalize) and operation.std.ndim == 1
    if drops_constants and is_per_column and measure().mean.ndim == 1:
        operation.std[measure().least == measure().most] = np.inf
    return operation
