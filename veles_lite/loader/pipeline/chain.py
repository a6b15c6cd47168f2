"""Completes a user's pipeline, for the loaders and for prediction.

`complete` fits the normalisers to the training data and adds the conversion to the net's type. `on_device`
then decides which operations run on the host and which as kernels.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from veles_lite.backends import Device, OpenCLDevice
from veles_lite.engine.lengths import Lengths, PaddingOps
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
from veles_lite.support.dtypes import INTEGER_TYPES, largest_exact_integer

if TYPE_CHECKING:
    from veles_lite.loader.base import Loader
    from veles_lite.loader.preprocessing import Preprocessing

#: A function that yields raw training samples with their indices, at most a batch at a time.
BatchSource = Callable[[], Iterable[tuple[np.ndarray, np.ndarray]]]


def split_tail(operations: Sequence[Operation]) -> tuple[list[Operation], list[Operation]]:
    """Split off the last operations that only serve a user who iterates over the loader, as for PyTorch.

    Those are `ToTensor`, and a `ToLayout` to channels first before it. The others fill the net's minibatch.
    """
    end = len(operations)
    while end and isinstance(operations[end - 1], ToTensor):
        end -= 1
    last = operations[end - 1] if end else None
    is_channels_first = isinstance(last, ToLayout) and last.layout in CHANNELS_LAST
    if is_channels_first:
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
    """Return the shape and the dtype with which `samples` enter the pipeline, in batches of `rows`.

    Bytes stay bytes, and anything else takes the net's type. But float64 is kept where the net's type would
    round away the differences within a channel before it is normalised, or those between tokens.
    """
    state = State(samples.shape[1:], np.dtype(np.uint8), rows, layout=form.layout if form else "NHWC")
    if samples.dtype == np.uint8:
        return state
    if n_tokens and n_tokens > largest_exact_integer(state.precision):
        return state.replace(dtype=np.float64)
    # Only tables and sequences are checked, since they may hold large numbers such as timestamps.
    is_table_or_sequence = len(state.shape) == 1 or form
    if is_normalized and is_table_or_sequence and not np.can_cast(samples.dtype, state.precision):
        values = spaced_rows(samples, np.arange(len(samples))).astype(np.float64)
        values = real_rows(form.steps_first(values)) if form else values
        with np.errstate(over="ignore", invalid="ignore"):
            if would_blur(values.mean(0), (values - values[0]).std(0), state.precision):
                return state.replace(dtype=np.float64)
    return state.replace(dtype=state.precision)


def complete(
    operations: Sequence[Operation],
    state: State,
    normalization: str,
    parameters: Mapping[str, Any],
    read: BatchSource,
    keeps_type: bool = False,
    drops_constants: bool = False,
    is_padded: bool = False,
) -> list[Operation]:
    """Return `operations` fitted to the data, then the normaliser, then a conversion to the net's type.

    `normalization` and `parameters` are the loader's ``normalization_type`` and its parameters. With
    ``"auto"``, bytes are scaled to [0, 1] and other values are left alone. `keeps_type` leaves the last
    conversion out. `fit` explains `drops_constants`. Padded sequences are fitted on their real steps only.
    """
    chain: list[Operation] = []

    def chunks() -> Iterator[np.ndarray]:
        """Yield the training samples as they leave the operations so far, with their channels last."""
        steps = plan(for_evaluation(chain), state)
        stages = HostStages(steps)
        is_channels_first = bool(steps) and steps[-1].result.layout in CHANNELS_LAST
        for raw, indices in read():
            batch = stages(raw, indices)
            if is_channels_first:
                batch = np.moveaxis(batch, 1, -1)
            yield real_rows(batch) if is_padded else batch

    for operation in operations:
        if isinstance(operation, Normalize) and operation.mean is None:
            fitted = fit("standard", {}, chunks(), drops_constants)
            operation = Normalize(fitted.mean, fitted.std, operation.dtype)
        chain.append(operation)
    if layout := CHANNELS_LAST.get(state_after(chain, state).layout):
        chain.append(ToLayout(layout))
    if normalization != "auto":
        if (normalizer := fit(normalization, parameters, chunks(), drops_constants)) is not None:
            chain.append(normalizer)
    elif parameters:
        raise ConfigError("normalization_parameters need a normalization_type.")
    elif state_after(chain, state).dtype == np.uint8 and not (keeps_type and _has_conversion(chain)):
        chain.append(Normalize(0, 255, state.precision))
    result = state_after(chain, state)
    if result.dtype != state.precision and not keeps_type:
        chain.append(Convert(state.precision))
    result, evaluated = state_after(chain, state), state_after(for_evaluation(chain), state)
    if (result.shape, result.dtype) != (evaluated.shape, evaluated.dtype):
        raise ConfigError(
            f"The pipeline gives {result.shape} {result.dtype} in training, "
            f"but {evaluated.shape} {evaluated.dtype} outside it."
        )
    return chain


def _has_conversion(operations: Iterable[Operation]) -> bool:
    return any(isinstance(operation, Convert) for operation in operations)


def with_final_type(operations: Sequence[Operation], state: State, dtype: np.dtype) -> list[Operation]:
    """Return `operations` with a last conversion to `dtype`, the type of the net's input, if needed."""
    operations = list(operations)
    last = operations[-1] if operations else None
    if dtype in (*INTEGER_TYPES, np.float64) and type(last) is Convert and np.dtype(last.dtype).kind == "f":
        operations.pop()  # A conversion to a narrower float would round large tokens before the last step.
    if dtype in INTEGER_TYPES:
        return [*operations, ToIndices(dtype)]
    return operations if state_after(operations, state).dtype == dtype else [*operations, Convert(dtype)]


def on_device(operations: Sequence[Operation], state: State, device: Device) -> list[Operation]:
    """Return `operations` with one `ToDevice`: where the user put it, or else as early as kernels allow."""
    requested = [index for index, operation in enumerate(operations) if isinstance(operation, ToDevice)]
    if len(requested) > 1:
        raise ConfigError("A pipeline can hold only one ToDevice.")
    rest = [operation for operation in operations if not isinstance(operation, ToDevice)]
    # The transfer has to follow the last operation that has no kernel.
    earliest = max((index + 1 for index, step in enumerate(rest) if not step.runs_on_device()), default=0)
    transfer_at = requested[0] if requested else earliest
    lacks_float64 = isinstance(device, OpenCLDevice) and not device.has_float64
    if not requested and lacks_float64 and state.dtype == np.float64:
        # The steps that need the full precision have to run on the host.
        after_exact = (n + 1 for n, step in enumerate(rest) if isinstance(step, Normalize | ToIndices))
        transfer_at = max([transfer_at, *after_exact])
    if transfer_at < earliest:
        raise ConfigError(f"{rest[earliest - 1]} has no kernel, so it must come before ToDevice.")
    before, transfer = rest[:transfer_at], ToDevice()
    if isinstance(device, OpenCLDevice):
        transfer.device = device
        dtype = state_after(before, state).dtype
        # Values of a type that the kernels cannot read are converted before the transfer.
        are_indices = bool(before) and isinstance(before[-1], ToIndices)
        if (dtype not in C_TYPES and not are_indices) or (dtype == np.float64 and lacks_float64):
            before.append(Convert(state.precision))
    return [*before, transfer, *rest[transfer_at:]]


def mark_sequences(
    loader: Loader, batch: Array, form: Form | None, operations: Sequence[Operation], raw: State
) -> PaddingOps | None:
    """Give `batch` the axes of sequences, if the data has a sequence `form`.

    For padded sequences, return the object that finds their lengths in each batch, and otherwise None. It
    finds them by the NaN in the padding, so operations that would lose or spread that NaN are refused.
    """
    if form is None:
        return None
    batch.axes, batch.lengths = form.axes, None
    if not form.is_padded:
        return None
    for step in plan(operations, raw):
        operation, result = step.operation, step.result
        time_axis = -1 if result.layout == "NCT" else 0
        keeps_steps = result.shape[time_axis] == form.steps_of(raw.shape)
        keeps_nan = result.dtype.kind == "f" or isinstance(operation, ToIndices)
        if isinstance(operation, SoftmaxEach | StretchEach) or not (keeps_steps and keeps_nan):
            raise ConfigError(
                f"The operation {operation.MAPPING!r} cannot leave out the padding of sequences that differ "
                "in length. Operations must keep the steps apart, and give floats."
            )
    batch.lengths = Lengths.of_data(batch)
    return PaddingOps(loader, batch, batch.lengths)


def at_input_size(preprocessing: Preprocessing) -> Preprocessing:
    """Return `preprocessing` without resizing and cropping, for images that have the net's input size."""
    steps = plan(preprocessing.operations(), preprocessing.raw_state(1))
    resizing = [index for index, step in enumerate(steps) if type(step.operation) in (Resize, CenterCrop)]
    shape = steps[resizing[-1]].result.shape if resizing else preprocessing.raw_shape
    if shape == preprocessing.raw_shape and any(steps[index].result.shape != shape for index in resizing):
        # The steps enlarge an image and crop it back to its size. Raw and prepared images then look alike,
        # so an image counts as raw.
        return preprocessing
    rest = [settings for index, settings in enumerate(preprocessing.pipeline) if index not in resizing]
    return dataclasses.replace(preprocessing, raw_shape=shape, pipeline=rest)
