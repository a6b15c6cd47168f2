"""Completes a user's pipeline: fits its normalisers, and adds what the net needs."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from veles_lite.backends import Device, OpenCLDevice
from veles_lite.error import ConfigError
from veles_lite.loader.formats.dataset import Samples, spaced_rows
from veles_lite.loader.formats.sequence_samples import Form, real_rows
from veles_lite.loader.pipeline.conversions import CHANNELS_LAST, Convert, ToDevice, ToLayout, ToTensor
from veles_lite.loader.pipeline.kernels import C_TYPES
from veles_lite.loader.pipeline.normalization import Normalize, fit, would_blur
from veles_lite.loader.pipeline.operation import Operation, State
from veles_lite.loader.pipeline.stages import HostStages, plan, state_after

#: Gives raw training samples and their indices, at most a batch at a time.
Reader = Callable[[], Iterable[tuple[np.ndarray, np.ndarray]]]


def split_tail(operations: Sequence[Operation]) -> tuple[list[Operation], list[Operation]]:
    """The operations that make the minibatch, and the closing views that only iteration applies."""
    end = len(operations)
    while end and isinstance(operations[end - 1], ToTensor):
        end -= 1
    last = operations[end - 1] if end else None
    end -= isinstance(last, ToLayout) and last.layout in CHANNELS_LAST
    if any(isinstance(operation, ToTensor) for operation in operations[:end]):
        raise ConfigError("ToTensor must be the last operation of a pipeline.")
    return list(operations[:end]), list(operations[end:])


def for_evaluation(operations: Iterable[Operation]) -> list[Operation]:
    return [kept for operation in operations if (kept := operation.for_evaluation()) is not None]


def raw_state(samples: Samples, rows: int, is_normalized: bool, form: Form | None) -> State:
    """Samples enter as bytes or in the net's type; or in float64, where that would blur a channel."""
    state = State(samples.shape[1:], np.dtype(np.uint8), rows, layout=form.layout if form else "NHWC")
    if samples.dtype == np.uint8:
        return state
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
    """`operations`, fitted, then the normaliser, then a conversion to the net's type if still needed.

    Padded sequences are fitted by their real steps, each as a sample.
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


def on_device(operations: Sequence[Operation], state: State, device: Device) -> list[Operation]:
    """`operations` with one `ToDevice`: where it was asked for, or else as early as kernels allow."""
    asked = [place for place, operation in enumerate(operations) if isinstance(operation, ToDevice)]
    if len(asked) > 1:
        raise ConfigError("A pipeline can hold only one ToDevice.")
    rest = [operation for operation in operations if not isinstance(operation, ToDevice)]
    earliest = max((place + 1 for place, step in enumerate(rest) if not step.runs_on_device()), default=0)
    border = asked[0] if asked else earliest
    if (
        not asked
        and state.dtype == np.float64
        and isinstance(device, OpenCLDevice)
        and not device.has_float64
    ):
        # The host normalises what the device could hold only blurred.
        border = max([border, *(n + 1 for n, step in enumerate(rest) if isinstance(step, Normalize))])
    if border < earliest:
        raise ConfigError(f"{rest[earliest - 1]} has no kernel, so it must come before ToDevice.")
    before, transfer = rest[:border], ToDevice()
    if isinstance(device, OpenCLDevice):
        transfer.device = device
        dtype = state_after(before, state).dtype
        if dtype not in C_TYPES or (dtype == np.float64 and not device.has_float64):
            before.append(Convert(state.precision))
    return [*before, transfer, *rest[border:]]
