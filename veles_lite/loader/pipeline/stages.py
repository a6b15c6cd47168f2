"""Plans a chain of operations, allocates its buffers, and runs it on the host or on a device."""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from veles_lite import prng
from veles_lite.error import BadFormatError, ConfigError
from veles_lite.loader.pipeline.kernels import minibatch_kernel
from veles_lite.loader.pipeline.operation import DRAWS, AllocationQuery, Context, Operation, State
from veles_lite.memory import Array, aligned_zeros, refuse_oversized


class Step(NamedTuple):
    """An operation in a chain, with its result, its request for memory, and the key of its random stream."""

    operation: Operation
    result: State
    query: AllocationQuery | None
    key: np.uint64


def plan(operations: Iterable[Operation], state: State) -> list[Step]:
    """Work out the shape and dtype after each operation, starting from `state`. No buffer is allocated.

    The steps hold copies of the operations, since planning stores each one's input state in it.
    """
    steps, seen = [], Counter[str]()
    for operation in map(copy.copy, operations):
        if state.device is not None and not operation.runs_on_device():
            raise ConfigError(f"{operation} has no kernel, so it must come before ToDevice in the pipeline.")
        operation.state = state
        state, query = operation.declare_state_and_memory(state)
        if query is not None:
            shape = (state.batch_size, *query.shape)
            refuse_oversized(f"The result of {operation}", shape, query.dtype, state.device)
        # The stream is named by the operation's type, so adding one of another type changes no draws.
        seen[operation.MAPPING] += 1
        key = prng.stream_key("pipeline", operation.MAPPING, seen[operation.MAPPING])
        steps.append(Step(operation, state, query, key))
    return steps


def state_after(operations: Iterable[Operation], state: State) -> State:
    """Return the state of the result of `operations`."""
    steps = plan(operations, state)
    return steps[-1].result if steps else state


def allocate(state: State, query: AllocationQuery | None = None) -> Any:
    """Return a buffer for one batch: an Array if `state` is on a device, and otherwise an ndarray."""
    shape, dtype = query or (state.shape, state.dtype)
    host = aligned_zeros((state.batch_size, *shape), dtype)
    if state.device is None:
        return host
    array = Array(host)
    array.initialize(state.device)
    return array


class HostStages:
    """Runs steps on ndarrays. Each thread needs its own instance, since the results live in its buffers."""

    def __init__(self, steps: Sequence[Step]) -> None:
        self._stages = []
        for step in steps:
            code = step.operation.generate_code()
            destination = None if step.query is None else allocate(step.result, step.query)
            self._stages.append((step, code, destination, Context(_host_draws(step))))

    def __call__(self, batch: Any, indices: np.ndarray, epoch: int = 0, training: bool = False) -> Any:
        count = len(indices)
        if not count:
            return batch
        for step, code, destination, context in self._stages:
            context.indices, context.epoch, context.training = indices, epoch, training
            batch = code(batch, None if destination is None else destination[:count], context)
            _check_result(step, batch, count)
        return batch


class DeviceStages:
    """Runs steps on Arrays, from `input` to `output`. Those are the same Array if all steps work in place."""

    def __init__(self, steps: Sequence[Step], state: State, output: Array, indices: Array) -> None:
        # The last step that asks for a buffer writes straight into `output`.
        last_writer = max((index for index, step in enumerate(steps) if step.query), default=None)
        self.input = output if last_writer is None else allocate(state)
        self._stages = []
        for index, step in enumerate(steps):
            if index == last_writer:
                destination: Array | None = output
            else:
                destination = None if step.query is None else allocate(step.result, step.query)
            context = Context(_device_draws(step))
            context.indices = indices
            self._stages.append((step.operation.generate_code(), destination, context))

    def __call__(self, epoch: int, training: bool) -> None:
        batch = self.input
        for code, destination, context in self._stages:
            context.epoch, context.training = epoch, training
            code(batch, destination, context)
            batch = batch if destination is None else destination


def regions_seen(steps: Sequence[Step], indices: np.ndarray, epoch: int = 0) -> np.ndarray:
    """Return the part of each raw image that the net sees: top, left, bottom and right, as fractions.

    Left exceeds right where the image is mirrored.
    """
    regions = np.tile([0.0, 0.0, 1.0, 1.0], (len(indices), 1))
    for step in steps:
        context = Context(_host_draws(step))
        context.indices, context.epoch = indices, epoch
        if (box := step.operation.source_box(context)) is not None:
            top, left, height, width = (np.broadcast_to(np.ravel(each), len(indices)) for each in box)
            size = step.operation.state.shape[:2]
            fractions = np.column_stack([top, left, top + height, left + width]) / (*size, *size)
            # The box is a part of what the earlier steps left, so it is mapped into that region.
            corner = np.tile(regions[:, :2], 2)
            regions = corner + fractions * (np.tile(regions[:, 2:], 2) - corner)
    return regions


def _check_result(step: Step, batch: Any, count: int) -> None:
    shape, dtype = (count, *step.result.shape), step.result.dtype
    if not hasattr(batch, "shape"):
        raise BadFormatError(f"The code of {step.operation} must return the batch that it made.")
    if isinstance(batch, np.ndarray) and (batch.shape, batch.dtype) != (shape, dtype):
        raise BadFormatError(
            f"{step.operation} declared a result of {shape} {dtype}, but gave {batch.shape} {batch.dtype}."
        )


def _host_draws(step: Step) -> Callable[[np.ndarray, int], np.ndarray]:
    """Return the function behind ``context.draws`` on the host.

    It gives each sample the same numbers as `prng.uniform` does, but reuses one generator and its buffers.
    One block of Philox has four 64-bit words, which make the sample's eight draws.
    """
    philox = np.random.Philox(key=int(step.key))
    generator_state = philox.state
    counter = generator_state["state"]["counter"]
    words = np.zeros((step.result.batch_size, DRAWS // 2), "<u8")
    draws = np.zeros((len(words), DRAWS), np.float32)

    def draw(indices: np.ndarray, epoch: int) -> np.ndarray:
        counter[1] = epoch
        for row, index in enumerate(indices):
            counter[0] = index
            philox.state = generator_state  # This moves the generator to the sample's block.
            words[row] = philox.random_raw(DRAWS // 2)
        bits = words.view("<u4")
        bits >>= 8  # A float32 holds 24 random bits.
        np.copyto(draws, bits, casting="unsafe")
        return np.multiply(draws, np.float32(2**-24), out=draws)[: len(indices)]

    return draw


def _device_draws(step: Step) -> Callable[[Array, int], Array]:
    """Return the function behind ``context.draws`` on a device."""
    # The kernel reads no samples, so their type is arbitrary.
    state = step.result.replace(shape=(DRAWS,), dtype=np.uint8)
    kernel = minibatch_kernel("draw", state, np.uint8).spread(state.batch_size)
    draws = allocate(state.replace(dtype=np.float32))

    def draw(indices: Array, epoch: int) -> Array:
        kernel(epoch, step.key, indices, draws)
        return draws

    return draw
