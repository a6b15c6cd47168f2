"""On pip's PoCL, launches that follow each other are joined into one."""

import numpy as np
import pyopencl as cl
import pytest

from veles_lite.backends import OpenCLDevice
from veles_lite.kernels import Program
from veles_lite.memory import Array
from veles_lite.opencl import sources
from veles_lite.opencl.replay import Replay

FLOAT, SIZE = np.dtype(np.float32), 1024
LOCAL_MEMORY = cl.LocalMemory(4 * SIZE)
SOURCE = """
__kernel void turn(__global const float *x, __global float *y, __global const float *absent,
                   const float shift, const int2 steps, __local float *held, const int size) {
    for (int i = get_global_id(0); i < size; i += get_global_size(0)) {
        ((volatile __local float *)held)[i] = x[(i * steps.x + steps.y) % size];
        y[i] = absent ? 0 : ((volatile __local float *)held)[i] + shift;
    }
}
__kernel void declares_local(__global float *x, const int size) {
    volatile __local float held[64];
    held[get_global_id(0)] = 1;
    x[get_global_id(0)] += held[get_global_id(0)];
}
"""


@pytest.fixture
def program():
    device = OpenCLDevice(profile="cpu", zero_copy=True)
    if device.chain is None:
        pytest.skip("another runtime")
    source = sources.assemble({}, {"sizeof_dtype": 4}, FLOAT) + SOURCE
    return Program(device, device.build(source), FLOAT, [SIZE], "test", source)


def turned(values, shift):
    return values[(np.arange(SIZE) * 5 + shift) % SIZE] + shift


def launch(turn, x, y, shift):
    return turn(x, y, None, float(shift), np.array([5, shift], np.int32), LOCAL_MEMORY)


@pytest.mark.parametrize("is_replayed", [False, True])
def test_a_chain_computes_what_its_launches_do(program, is_replayed):
    expected = np.arange(SIZE, dtype=FLOAT)
    both = Array(np.tile(expected, 2))
    halves = both.view((SIZE,)), both.view((SIZE,), SIZE)
    turns = [program.kernel("turn").over([groups], [1]) for groups in (1, 2, 3, 16, 100, 5)]
    odd_one = program.kernel("declares_local").over([4], [1])

    def work():
        for index, turn in enumerate(turns):
            launch(turn, halves[index % 2], halves[1 - index % 2], index + offset)
            if index == 3:
                odd_one(halves[0])

    run = Replay(work, program.device) if is_replayed else work
    for count in range(300):  # Their records fill several blocks.
        offset = 0 if is_replayed else count % 3
        run()
        for index in range(len(turns)):
            expected = turned(expected, index + offset)
            expected[:4] += index == 3
    np.testing.assert_array_equal(halves[0].mem, expected)
    assert all(turn.record() for turn in turns) and odd_one.record() is None


def test_launches_are_joined_only_up_to_another_command(program):
    values, queue = np.arange(SIZE, dtype=FLOAT), program.device.queue
    x, y, turn = Array(values.copy()), Array(values.copy()), program.kernel("turn").over([4], [1])
    launch(turn, x, y, 0).wait()
    hold = cl.UserEvent(program.device.context)
    cl.enqueue_barrier(queue, wait_for=[hold])
    try:
        events = [launch(turn, x, y, 1), launch(turn, y, x, 2)]
        cl.enqueue_copy(queue, y.devmem, x.devmem)
        events.append(launch(turn, y, x, 3))
    finally:
        hold.set_status(cl.command_execution_status.COMPLETE)
    assert events[0] is events[1] is not events[2]
    np.testing.assert_array_equal(x.mem, turned(turned(turned(values, 1), 2), 3))
