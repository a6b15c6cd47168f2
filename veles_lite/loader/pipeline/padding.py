"""Tells the net that a loader's minibatch holds sequences, and how long they are."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from veles_lite.engine.lengths import Ends, Lengths
from veles_lite.error import ConfigError
from veles_lite.loader.formats.sequence_samples import Form
from veles_lite.loader.pipeline.normalization import SoftmaxEach, StretchEach
from veles_lite.loader.pipeline.operation import Operation, State
from veles_lite.loader.pipeline.stages import plan
from veles_lite.memory import Array


def describe_steps(
    loader: Any, batch: Array, form: Form | None, operations: Sequence[Operation], raw: State
) -> Ends | None:
    """Gives what measures the lengths in `batch`, where `operations` leave NaN for padding, if it has any."""
    if form is None:
        return None
    batch.axes, batch.lengths = form.axes, None
    if not form.is_padded:
        return None
    for operation, result, *_ in plan(operations, raw):
        keeps_steps = result.shape[-1 if result.layout == "NCT" else 0] == form.steps_of(raw.shape)
        if isinstance(operation, SoftmaxEach | StretchEach) or not keeps_steps or result.dtype.kind != "f":
            raise ConfigError(
                f"The operation {operation.MAPPING!r} cannot leave out the padding of sequences that differ "
                "in length. Operations must keep the steps apart, and give floats."
            )
    batch.lengths = Lengths.of_data(batch)
    return Ends(loader, batch, batch.lengths)
