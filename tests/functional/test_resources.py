"""Streams, and the memory that is kept between calls."""

import contextlib
import gc
import threading
import tracemalloc
import weakref

import numpy as np
import pyopencl as cl
import pytest

from tests.support import assert_close, device_for
from veles_lite import functional as F
from veles_lite.functional import calls
from veles_lite.memory import Array


@pytest.fixture(autouse=True)
def empty_caches():
    F.clear_cache()


@contextlib.contextmanager
def blocked(stream):
    """Nothing queued on `stream` runs until the block ends. Fails if the block waits for that."""
    gate = cl.UserEvent(stream.context)
    cl.enqueue_barrier(stream.queue, wait_for=[gate])
    watchdog = threading.Timer(120, gate.set_status, [cl.command_execution_status.COMPLETE])
    watchdog.start()
    try:
        yield
    finally:
        waited = not watchdog.is_alive()
        watchdog.cancel()
        if not waited:
            gate.set_status(cl.command_execution_status.COMPLETE)
    assert not waited


def kept_units():
    return [layer for layers in calls.layers._by_key.values() for layer in layers]


@pytest.mark.parametrize("zero_copy", [True, False])
def test_calls_return_at_once_and_another_stream_waits_for_their_results(zero_copy, rng):
    device = device_for("cpu", zero_copy=zero_copy)
    first, second = device.stream(), device.stream()
    x, weight = rng.standard_normal((2, 3, 8, 8), np.float32), rng.standard_normal((3, 3, 3, 3), np.float32)
    with blocked(first):
        features = F.conv2d(Array(x.copy()), Array(weight.copy()), stream=first)
        pooled = F.max_pool2d(features, 2, stream=second)
        means = F.global_avg_pool2d(pooled)
        assert means.device is second
        assert cl.enqueue_marker(second.queue).command_execution_status > 0
        assert F.avg_pool2d(x, 1, device=device).tolist() == x.tolist()
    expected = F.max_pool2d(F.conv2d(x, weight, device="numpy"), 2, device="numpy").mean(axis=(2, 3))
    assert_close(means, expected)


def test_queued_calls_may_share_temporaries(device):
    stream = device.stream()
    results = [F.max_pool2d(Array(np.full((2, 3, 8, 8), i, np.float32)), 2, stream=stream) for i in range(50)]
    assert [np.unique(result).tolist() for result in results] == [[i] for i in range(50)]


def test_a_repeated_call_builds_and_allocates_nothing(ocl_device, monkeypatch):
    x = np.ones((2, 3, 8, 8), np.float32)

    def both_passes():
        return F.max_pool2d_backward(F.max_pool2d(x, 2, device=ocl_device), x, 2, device=ocl_device)

    expected = both_passes()
    for maker in ("Buffer", "Kernel", "Program"):
        monkeypatch.setattr(cl, maker, None)
    np.testing.assert_array_equal(both_passes(), expected)


def test_inference_makes_no_gradient_unit_and_no_offsets(device):
    x = np.ones((2, 3, 8, 8), np.float32)
    F.max_pool2d(F.conv2d(x, np.ones((3, 3, 3, 3), np.float32), device=device), 2, device=device)
    assert {(layer.gradient, *layer.results) for layer in kept_units()} == {(None, "output")}


@pytest.mark.parametrize("backend", ["numpy", "cpu"])
def test_ten_thousand_calls_leave_memory_flat(backend):
    device, x = device_for(backend), np.ones((1, 8, 8, 3), np.float32)
    array, where = Array(x.copy()), {"layout": "NHWC", "device": device}

    def used_after(rounds):
        for _ in range(rounds):
            F.max_pool2d(x, 2, **where)
            F.avg_pool2d(array, 2, **where)
        device.sync()
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        settled = used_after(500)
        growth = used_after(5000) - settled
    finally:
        tracemalloc.stop()
    assert growth < 80_000  # A pointer for each call would be more.


def test_ever_new_shapes_do_not_fill_memory(monkeypatch):
    for width in range(2, 300):
        F.avg_pool2d(np.ones((1, 2, 2, width), np.float32), 2, device="ocl")
    assert (len(calls.layers), len(calls.temporaries)) == (calls.MAX_UNITS, calls.MAX_TEMPORARIES)
    monkeypatch.setattr(calls, "MAX_BYTES", 20_000)
    F.avg_pool2d(np.ones((1, 2, 2, 300), np.float32), 2, device="ocl")
    assert sum(layer.nbytes for layer in kept_units()) == calls.layers.nbytes <= 20_000
    assert calls.temporaries.nbytes <= 20_000


def test_clearing_the_cache_frees_operands_at_once(device):
    x, weight = Array(np.ones((2, 8, 8, 3), np.float32)), np.ones((3, 3, 3, 3), np.float32)
    y = F.conv2d(F.max_pool2d(x, 2, layout="NHWC", device=device), weight, layout="NHWC", device=device)
    references = [weakref.ref(x), weakref.ref(y)]
    gc.disable()
    try:
        del x, y
        F.clear_cache()
        assert [reference() for reference in references] == [None, None]
    finally:
        gc.enable()
