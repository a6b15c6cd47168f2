"""`reshape`, which copies nothing, and `transpose`."""

import copy
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support import Layer, assert_close, device_for
from veles_lite.error import UserError
from veles_lite.memory import Array
from veles_lite.net import Net
from veles_lite.testing import check_layer


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        ({"type": "reshape", "shape": (-1, 4)}, (3, 2, 3, 4)),
        ({"type": "reshape", "shape": ()}, (3, 1, 1)),
        ({"type": "reshape", "shape": (1, 1, 1)}, (3,)),
        ({"type": "transpose", "axes": (3, 1, 2)}, (3, 5, 4, 9)),
        ({"type": "transpose", "axes": (-1, 1)}, (3, 5, 4)),
    ],
)
def test_the_layers_are_right(layer, shape):
    check_layer(layer, shape)


def assert_transposes(device, shape, axes, dtype=np.float32):
    x = np.arange(np.prod(shape), dtype=dtype).reshape(shape)
    layer = Layer("transpose", device, x, axes=axes)
    np.testing.assert_array_equal(y := layer.run(), x.transpose(0, *axes))
    np.testing.assert_array_equal(layer.backward(y).err_input.mem, x)


@pytest.mark.kernels
@pytest.mark.parametrize("sides", [(17, 35), (2, 11), (4, 9), (3, 9), (9, 2, 10)])
def test_each_way_to_transpose(device, sides):
    assert_transposes(device, (2, *sides), (2, 1, 3)[: len(sides)])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("sides", [(300, 131), (2, 5001), (4, 2051), (3, 3000), (700, 3, 33), (2, 2, 9001)])
def test_many_tiles(ocl_device, sides, dtype):
    assert_transposes(ocl_device, (3, *sides), (2, 1, 3)[: len(sides)], dtype)


@given(st.data())
def test_any_order_of_any_rank(ocl_device, data):
    sizes = data.draw(st.lists(st.integers(1, 3), max_size=8)) + data.draw(
        st.lists(st.integers(1, 20), max_size=2)
    )
    sizes = data.draw(st.permutations(sizes))
    assert_transposes(ocl_device, (2, *sizes), data.draw(st.permutations(range(1, 1 + len(sizes)))))


def test_a_reshape_follows_its_input_without_running(device, rng):
    unit = Layer("reshape", device, np.zeros((2, 6)), shape=(2, 3)).forward
    unit.input.initialize(device)
    unit.input.assign(x := rng.random((2, 6)))
    assert_close(unit.output, x.reshape(2, 2, 3), 0)
    unit.input.reset(2 * x)
    assert_close(unit.output, 2 * x.reshape(2, 2, 3), 0)
    unit.input = Array(3 * x)
    unit.run()
    assert_close(unit.output, 3 * x.reshape(2, 2, 3), 0)
    unit.input.reset(x[:1])
    unit.initialize(device=device)
    assert_close(unit.output, x[:1].reshape(1, 2, 3), 0)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda unit: pickle.loads(pickle.dumps(unit))])
def test_a_copy_of_a_reshape_views_its_own_input(device, duplicate):
    unit = Layer("reshape", device, np.zeros((2, 6)), shape=(2, 3)).forward
    twin = duplicate(unit)
    twin.initialize(device=device)
    twin.input.assign(1)
    twin.run()
    assert (twin.output.min(), unit.output.max(), twin.output.axes) == (1, 0, "NTC")


@pytest.mark.parametrize("options", [{}, {"zero_copy": False}])
def test_a_view_keeps_its_buffer_from_being_reused(rng, options):
    double = {"type": "activation_mul", "factor": 2}
    layers = [
        double | {"name": "early"},
        {"type": "reshape", "shape": (3, 2)},
        {"type": "reshape", "shape": -1, "name": "view"},
        *(double | {"inputs": ["input"]}, double, double | {"name": "late"}),
        {"type": "add", "inputs": ["view", "late"]},
        {"type": "reshape", "shape": (2, 3)},
    ]
    net, x = Net.from_layers(layers, 6), rng.random((4, 6), np.float32)
    assert_close(net.run(x, device=device_for("cpu", **options)), 10 * x.reshape(4, 2, 3))


@pytest.mark.parametrize(
    ("layer", "complaint"),
    [
        ({"type": "reshape", "shape": (5, -1)}, r"cannot give the shape \(5, -1\) to the 24 values"),
        ({"type": "reshape", "shape": (-1, -1)}, "one -1 at most"),
        ({"type": "reshape", "shape": (0, -1)}, "sizes above 0"),
        ({"type": "reshape", "shape": (2.0, 12)}, "must be one whole number or several"),
        ({"type": "reshape", "shape": (2, 12), "layout": "NHWC"}, "NHW or NTC"),
        ({"type": "transpose", "axes": (0, 3, 1, 2)}, "but the batch, counted from 1"),
        ({"type": "transpose", "axes": (2, 0, 1)}, "which is the batch"),
        ({"type": "transpose", "axes": (1, 3, -1)}, "twice"),
        ({"type": "transpose", "axes": (1, 2, 4)}, "no axis 4"),
    ],
)
def test_wrong_settings_are_named(layer, complaint):
    with pytest.raises(UserError, match=complaint):
        Net.from_layers([layer], (2, 3, 4))
