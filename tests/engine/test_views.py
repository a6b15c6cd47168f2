"""Views: Arrays that use a part of another Array's memory."""

import pickle

import numpy as np
import pytest

from tests.gpu.cards import CARDS, device_like
from tests.support import MIRRORS, Layer, assert_close, device_for, device_with_mirrors
from veles_lite.error import BadFormatError
from veles_lite.memory import Array


@pytest.fixture(params=["numpy", *MIRRORS])
def device(request):
    """NumPy, and OpenCL with and without sharing the host's memory."""
    if request.param == "numpy":
        return device_for("numpy")
    return device_with_mirrors(request.param)


@pytest.mark.kernels
def test_kernels_and_the_host_see_one_memory_through_all_views(device):
    arena = Array(np.full(1024, 7, np.float32))
    source, target = arena.view((4, 5), 256), arena.view((512,), 256).view((4, 5), 256)
    layer = Layer("activation_relu", device, source, {"output": target})
    x = np.arange(20).reshape(4, 5) - 10
    source.assign(x)
    layer.forward.run()
    expected = np.full(1024, 7)
    expected[256:276], expected[512:532] = x.ravel(), x.clip(0).ravel()
    np.testing.assert_array_equal(arena, expected)
    arena.map_write()
    source.mem *= -1
    layer.forward.run()
    np.testing.assert_array_equal(arena.view((2, 10), 512), (-x).clip(0).reshape(2, 10))


def test_packed_filters_follow_a_write_through_the_owner_or_another_view(device, rng):
    owner, x = Array(np.zeros(60, np.float32)), rng.standard_normal((2, 3), np.float32)
    layer = Layer("all2all", device, x, {"weights": owner.view((20, 3))}, output_sample_shape=20)
    for writer in (owner, owner.view((6, 10))):
        layer.run()
        writer.assign(weights := rng.standard_normal(writer.shape))
        assert writer.version == layer.forward.weights.version
        assert_close(layer.run(), x @ weights.reshape(20, 3).T)


def test_each_part_of_a_buffer_is_one_sub_buffer_even_at_its_start():
    owner = Array(np.zeros(1024, np.float32))
    owner.initialize(device_for("cpu"))
    first = owner.view((4, 5)).devmem
    assert first != owner.devmem and (first.offset, first.size) == (0, 80)
    assert owner.view((20,)).devmem is first and owner.view((2, 512)).devmem is owner.devmem


def test_a_view_that_the_device_cannot_align_is_refused():
    owner = Array(np.zeros(2048, np.float32))
    owner.initialize(device_like(CARDS["apple"]))
    assert owner.view((4,), 1024).devmem.offset == 4096
    with pytest.raises(BadFormatError, match=r"starts at byte 1,024 .* multiple of 4,096 bytes"):
        _ = owner.view((4,), 256).devmem


def test_a_pickled_view_stays_a_view():
    owner = Array(np.arange(6.0))
    owner, view = pickle.loads(pickle.dumps((owner, owner.view((2, 3)))))
    owner.assign(1)
    assert view.mem.tolist() == [[1] * 3] * 2


@pytest.mark.parametrize(("shape", "offset"), [((301,), 0), ((50,), 256), ((2,), 3), ((0,), 0), ((2,), -256)])
def test_a_view_lies_within_its_owner(shape, offset):
    with pytest.raises(BadFormatError, match="has no view"):
        Array(np.zeros(300)).view(shape, offset)


def test_a_view_cannot_be_reset():
    with pytest.raises(ValueError, match="no memory of its own"):
        Array(np.zeros(4)).view((2, 2)).reset(np.ones(3))
