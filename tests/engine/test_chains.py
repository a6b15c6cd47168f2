"""A replay on pip's PoCL joins its launches into one."""

import numpy as np
import pyopencl as cl
import pytest

from veles_lite.backends import OpenCLDevice
from veles_lite.kernels import Program
from veles_lite.memory import Array
from veles_lite.opencl import sources
from veles_lite.opencl.chains import Chainer
from veles_lite.opencl.replay import Replay

FLOAT, SIZE = np.dtype(np.float32), 1024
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


@pytest.mark.parametrize("cores", [1, 2, 7])  # PoCL may have fewer threads than that.
def test_a_chain_computes_what_its_launches_do(cores, monkeypatch):
    device = OpenCLDevice(profile="cpu", zero_copy=True, cores=cores)
    if not Chainer.is_possible(device):
        pytest.skip("another runtime")
    source = sources.assemble({}, {"sizeof_dtype": 4}, FLOAT) + SOURCE
    program = Program(device, device.build(source), FLOAT, [SIZE], "test", source)
    expected = np.arange(SIZE, dtype=FLOAT)
    both = Array(np.tile(expected, 2))
    halves = both.view((SIZE,)), both.view((SIZE,), SIZE)
    turns = [program.kernel("turn").over([groups], [1]) for groups in (1, 2, 3, 16, 100, 5)]
    odd_one = program.kernel("declares_local").over([4], [1])

    def work():
        for index, turn in enumerate(turns):
            x, y = halves[index % 2], halves[1 - index % 2]
            turn(x, y, None, float(index), np.array([5, index], np.int32), cl.LocalMemory(4 * SIZE))
            if index == 3:
                odd_one(y)

    launched, enqueue = [], cl.enqueue_nd_range_kernel
    with monkeypatch.context() as patch:
        patch.setattr(cl, "enqueue_nd_range_kernel", lambda *a: launched.append(a[1]) or enqueue(*a))
        replay = Replay(work, device)
    for _ in range(200):
        launched.clear()
        replay()
        for index in range(len(turns)):
            expected = expected[(np.arange(SIZE) * 5 + index) % SIZE] + index
            expected[:4] += index == 3
    assert [each.function_name for each in launched] == ["run_chain", "declares_local", "run_chain"]
    del replay  # Its tables have to outlive the launches that are still queued.
    np.testing.assert_array_equal(halves[0].mem, expected)
