"""Turns a user's pipeline into the full chain of operations: fitted, converted, and placed on a device."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from veles_lite.backends import Device, OpenCLDevice
from veles_lite.engine.lengths import Ends, Lengths
from veles_lite.error import ConfigError
from veles_lite.loader.formats.dataset import Samples, spaced_rows
from veles_lite.loader.formats.sequence_samples import Form, real_rows
from veles_lite.loader.pipeline.conversions import (
    CHANNELS_LAST,
    Convert,
    ToDevice,
    ToIndices,
    ToLayout,
    ToTensor,
)
from veles_lite.loader.pipeline.geometry import CenterCrop, Resize
from veles_lite.loader.pipeline.kernels import C_TYPES
from veles_lite.loader.pipeline.normalization import Normalize, SoftmaxEach, StretchEach, fit, would_blur
from veles_lite.loader.pipeline.operation import Operation, State
from veles_lite.loader.pipeline.stages import HostStages, plan, state_after
from veles_lite.memory import Array
from veles_lite.support.dtypes import INTEGER_TYPES, most_exact_integer

if TYPE_CHECKING:
    from veles_lite.loader.base import Loader
    from veles_lite.loader.preprocessing import Preprocessing

#: A function that yields raw training samples with their indices, at most a batch at a time.
Reader = Callable[[], Iterable[tuple[np.ndarray, np.ndarray]]]


def split_tail(operations: Sequence[Operation]) -> tuple[list[Operation], list[Operation]]:
    """Split a pipeline into the operations that fill the minibatch, and the views for iterating over it."""
    end = len(operations)
    while end and isinstance(operations[end - 1], ToTensor):
        end -= 1
    last = operations[end - 1] if end else None
    if isinstance(last, ToLayout) and last.layout in CHANNELS_LAST:  # The net never takes channels first.
        end -= 1
    if any(isinstance(operation, ToTensor) for operation in operations[:end]):
        raise ConfigError("ToTensor must be the last operation of a pipeline.")
    return list(operations[:end]), list(operations[end:])


def for_evaluation(operations: Iterable[Operation]) -> list[Operation]:
    """Return the operations that run in validation, testing and prediction."""
    return [kept for operation in operations if (kept := operation.for_evaluation()) is not None]


def raw_state(
    samples: Samples, rows: int, is_normalized: bool, form: Form | None, n_tokens: int | None = None
) -> State:
    """Return the state in which `samples` enter the pipeline.

    Bytes stay bytes, and anything else takes the net's type. But float64 is kept where the net's type would
    round away the differences within a channel before it is normalised, or those between tokens.
    """
    state = State(samples.shape[1:], np.dtype(np.uint8), rows, layout=form.layout if form else "NHWC")
    if samples.dtype == np.uint8:
        return state
    if n_tokens and n_tokens > most_exact_integer(state.precision):
        return state.replace(dtype=np.float64)
    if is_normalized and (len(state.shape) == 1 or form) and not np.can_cast(samples.dtype, state.precision):
        values = spaced_rows(samples, np.arange(len(samples))).astype(np.float64)
        values = real_rows(form.turned(values)) if form else values
        with np.errstate(over="ignore", invalid="ignore"):
            if would_blur(values.mean(0), (values - values[0]).std(0), state.precision):
                return state.replace(dtype=np.float64)
    return state.replace(dtype=state.precision)


def complete(
    operations: Sequence[Operation],
    state: State,
    normalization: str,
    parameters: Mapping[str, Any],
    read: Reader,
    keeps_type: bool = False,
    drops_constants: bool = False,
    is_padded: bool = False,
) -> list[Operation]:
    """Return `operations` fitted to the data, then the normaliser, then a conversion to the net's type.

    `keeps_type` leaves that conversion out. Padded sequences are fitted on their real steps only.
    """
    done: list[Operation] = []

    def chunks() -> Iterator[np.ndarray]:
        steps = plan(for_evaluation(done), state)
        stages = HostStages(steps)
        planar = bool(steps) and steps[-1].result.layout in CHANNELS_LAST
        for raw, indices in read():
            batch = np.moveaxis(stages(raw, indices), 1, -1) if planar else stages(raw, indices)
            yield real_rows(batch) if is_padded else batch

    for operation in operations:
        if isinstance(operation, Normalize) and operation.mean is None:
            fitted = fit("standard", {}, chunks(), drops_constants)
            operation = Normalize(fitted.mean, fitted.std, operation.dtype)
        done.append(operation)
    if layout := CHANNELS_LAST.get(state_after(done, state).layout):
        done.append(ToLayout(layout))
    if normalization != "auto":
        done += filter(None, [fit(normalization, parameters, chunks(), drops_constants)])
    elif parameters:
        raise ConfigError("normalization_parameters need a normalization_type.")
    elif state_after(done, state).dtype == np.uint8 and not (keeps_type and _has_conversion(done)):
        done.append(Normalize(0, 255, state.precision))
    result = state_after(done, state)
    if result.dtype != state.precision and not keeps_type:
        done.append(Convert(state.precision))
    result, evaluated = state_after(done, state), state_after(for_evaluation(done), state)
    if (result.shape, result.dtype) != (evaluated.shape, evaluated.dtype):
        raise ConfigError(
            f"The pipeline gives {result.shape} {result.dtype} in training, "
            f"but {evaluated.shape} {evaluated.dtype} outside it."
        )
    return done


def _has_conversion(operations: Iterable[Operation]) -> bool:
    return any(isinstance(operation, Convert) for operation in operations)


def ending_in(operations: Sequence[Operation], state: State, dtype: np.dtype) -> list[Operation]:
    """Return `operations` with a last conversion to `dtype`, the type of the net's input, if needed."""
    operations = list(operations)
    last = operations[-1] if operations else None
    if dtype in (*INTEGER_TYPES, np.float64) and type(last) is Convert and np.dtype(last.dtype).kind == "f":
        operations.pop()  # It would round large tokens on their way.
    if dtype in INTEGER_TYPES:
        return [*operations, ToIndices(dtype)]
    return operations if state_after(operations, state).dtype == dtype else [*operations, Convert(dtype)]


def on_device(operations: Sequence[Operation], state: State, device: Device) -> list[Operation]:
    """Return `operations` with one `ToDevice`: where the user put it, or else as early as kernels allow."""
    asked = [place for place, operation in enumerate(operations) if isinstance(operation, ToDevice)]
    if len(asked) > 1:
        raise ConfigError("A pipeline can hold only one ToDevice.")
    rest = [operation for operation in operations if not isinstance(operation, ToDevice)]
    earliest = max((place + 1 for place, step in enumerate(rest) if not step.runs_on_device()), default=0)
    border = asked[0] if asked else earliest
    lacks_float64 = isinstance(device, OpenCLDevice) and not device.has_float64
    if not asked and lacks_float64 and state.dtype == np.float64:
        # The steps that need the full precision have to run on the host.
        exact = (n + 1 for n, step in enumerate(rest) if isinstance(step, Normalize | ToIndices))
        border = max([border, *exact])
    if border < earliest:
        raise ConfigError(f"{rest[earliest - 1]} has no kernel, so it must come before ToDevice.")
    before, transfer = rest[:border], ToDevice()
    if isinstance(device, OpenCLDevice):
        transfer.device = device
        dtype = state_after(before, state).dtype
        are_indices = bool(before) and isinstance(before[-1], ToIndices)
        if (dtype not in C_TYPES and not are_indices) or (dtype == np.float64 and lacks_float64):
            before.append(Convert(state.precision))
    return [*before, transfer, *rest[border:]]


def describe_steps(
    loader: Loader, batch: Array, form: Form | None, operations: Sequence[Operation], raw: State
) -> Ends | None:
    """Mark `batch` as sequences, if it holds those. If they are padded, return what measures their lengths.

    The padding is NaN, so every operation has to pass it through untouched.
    """
    if form is None:
        return None
    batch.axes, batch.lengths = form.axes, None
    if not form.is_padded:
        return None
    for operation, result, *_ in plan(operations, raw):
        keeps_steps = result.shape[-1 if result.layout == "NCT" else 0] == form.steps_of(raw.shape)
        keeps_nan = result.dtype.kind == "f" or isinstance(operation, ToIndices)
        if isinstance(operation, SoftmaxEach | StretchEach) or not (keeps_steps and keeps_nan):
            raise ConfigError(
                f"The operation {operation.MAPPING!r} cannot leave out the padding of sequences that differ "
                "in length. Operations must keep the steps apart, and give floats."
            )
    batch.lengths = Lengths.of_data(batch)
    return Ends(loader, batch, batch.lengths)


def at_input_size(preprocessing: Preprocessing) -> Preprocessing:
    """Return `preprocessing` without resizing and cropping, for images that have the right size."""
    steps = plan(preprocessing.operations(), preprocessing.raw_state(1))
    sizing = [place for place, step in enumerate(steps) if type(step.operation) in (Resize, CenterCrop)]
    shape = steps[sizing[-1]].result.shape if sizing else preprocessing.raw_shape
    if shape == preprocessing.raw_shape and any(steps[place].result.shape != shape for place in sizing):
        return preprocessing  # The steps zoom in, so an image of this size is a raw one and needs them.
    rest = [settings for place, settings in enumerate(preprocessing.pipeline) if place not in sizing]
    return dataclasses.replace(preprocessing, raw_shape=shape, pipeline=rest)
