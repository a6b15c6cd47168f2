"""Max and average pooling: use by hand, the edge rules, and what is refused."""

import pickle

import numpy as np
import pytest

from tests.support import Layer, assert_close, check_gradients, device_for
from tests.znicz.pooling_support import AWKWARD, image, plane
from veles_lite.backends import OpenCLDevice
from veles_lite.dummy import DummyUnit, DummyWorkflow
from veles_lite.error import BadFormatError, ConfigError, MissingAttributeError
from veles_lite.memory import Array
from veles_lite.znicz.gd_pooling import GDAvgPooling, GDMaxAbsPooling, GDMaxPooling, GDPooling
from veles_lite.znicz.pooling import MaxPooling


def test_a_pair_linked_by_hand(rng):
    images = rng.standard_normal((2, 4, 7, 3), np.float32)
    errors = rng.standard_normal((2, 3, 3, 3), np.float32)

    device, workflow = OpenCLDevice(), DummyWorkflow()
    pool = MaxPooling(workflow, kx=3, ky=2, sliding=(2, 1))
    pool.input = Array(images)
    pool.initialize(device=device)
    pool.run()

    back = GDMaxPooling(workflow)
    back.link_attrs(pool, "input", "input_offset")
    back.link_pool_attrs(pool)
    back.err_output = Array(errors)
    back.initialize(device=device)
    back.run()
    back.err_input.map_read()

    windows = np.lib.stride_tricks.sliding_window_view(images, (2, 3), axis=(1, 2))[:, :, ::2]
    np.testing.assert_array_equal(pool.output.mem, windows.max(axis=(4, 5)))
    np.testing.assert_array_equal(images.take(pool.input_offset.mem), pool.output.mem)
    expected = np.bincount(pool.input_offset.plain, errors.ravel(), images.size)
    assert_close(back.err_input.plain, expected)
    assert (pool.sx, pool.sy, pool.n_channels, pool.out_sx, pool.out_sy) == (7, 4, 3, 3, 3)
    assert (back.output_shape, back.output_size) == (errors.shape, errors.size)


@pytest.mark.kernels
@pytest.mark.parametrize("kind", ["max_pooling", "maxabs_pooling", "avg_pooling"])
def test_kernels_agree_with_numpy(ocl_device, kind, rng):
    x = rng.standard_normal((2, 4, 5, 5), np.float32)
    actual, reference = (Layer(kind, device, x, **AWKWARD) for device in (ocl_device, device_for("numpy")))
    assert_close(actual.run(), errors := reference.run())
    assert_close(actual.backward(errors).err_input, reference.backward(errors).err_input)


@pytest.mark.parametrize("kind", ["max_pooling", "maxabs_pooling", "avg_pooling"])
def test_gradients_match_differences(device, kind, rng):
    check_gradients(Layer(kind, device, rng.standard_normal((2, 5, 6, 3)), **AWKWARD))


def test_a_window_may_not_start_in_the_trailing_padding(device):
    settings = {"kx": 2, "ky": 1, "padding": (1, 0, 1, 0), "ceil_mode": True}
    assert plane(Layer("max_pooling", device, image([[1, 2, 3, 4, 5]]), **settings).run()) == [[1, 3, 5]]


@pytest.mark.parametrize(
    ("settings", "size"),
    [({}, 4), ({"ceil_mode": False}, 3), ({"padding": 1}, 4), ({"padding": 1, "ceil_mode": True}, 5)],
)
def test_only_units_without_padding_round_up_by_default(settings, size):
    x = np.zeros((1, 8, 8), np.float32)
    layer = Layer("max_pooling", device_for("numpy"), x, kx=3, ky=3, sliding=2, **settings)
    assert layer.run().shape == (1, size, size, 1)


def test_a_huge_window_is_clipped_when_rounding_up(device):
    layer = Layer("avg_pooling", device, image([[1, 2], [3, 6]]), kx=10**8, ky=10**8)
    assert plane(layer.run()) == [[3]]


@pytest.mark.parametrize(
    ("size", "settings", "message"),
    [
        (2, {"kx": 2, "ky": 2, "sliding": 1, "padding": 1, "dilation": 3}, "2x2.*only padding.*dilation 3"),
        (5, {"kx": 20, "ky": 20, "ceil_mode": False}, "max_pooling_1.*5x5.*larger.*window 20"),
        (5, {"kx": 2, "ky": 2, "padding": (0, 0, 10**8, 0)}, "only padding.*width"),
        (5, {"kx": 2, "ky": 2, "sliding": 2**40}, "limited"),
    ],
)
def test_impossible_geometry_is_refused(device, size, settings, message):
    with pytest.raises(BadFormatError, match=message):
        Layer("max_pooling", device, np.zeros((1, size, size, 1), np.float32), **settings)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"kx": 0}, "'kx'.*at least 1"),
        ({"padding": (1, 1)}, "'padding'"),
        ({"sliding": 1.5}, "'sliding'"),
    ],
)
def test_wrong_settings_are_refused(settings, message):
    with pytest.raises(ConfigError, match=message):
        MaxPooling(None, **{"kx": 2, "ky": 2} | settings)


def test_minus_infinity_picks_the_first_real_cell(device):
    layer = Layer("max_pooling", device, image([[-np.inf] * 2] * 2), kx=2, ky=2, sliding=1, padding=1)
    assert plane(layer.run()) == [[-np.inf] * 3] * 3
    assert plane(layer.forward.input_offset) == [[0, 0, 1], [0, 0, 1], [2, 2, 3]]
    assert plane(layer.backward(image([[1] * 3] * 3)).err_input) == [[4, 2], [2, 1]]


@pytest.mark.parametrize("kind", ["max_pooling", "maxabs_pooling", "stochastic_pooling"])
@pytest.mark.parametrize("index", range(4))
def test_nan_wins_in_any_cell(device, kind, index):
    x = image([[1, 2], [3, 4]])
    x.flat[index] = np.nan
    layer = Layer(kind, device, x, kx=2, ky=2)
    layer.forward.output.assign(0)
    layer.forward.run()
    assert np.isnan(layer.forward.output.mem).all()
    assert plane(layer.forward.input_offset) == [[index]]


def test_the_first_of_equals_wins(device):
    layer = Layer("max_pooling", device, image([[1, 1], [1, 1]]), kx=2, ky=2)
    assert plane(layer.backward(layer.run()).err_input) == [[1, 0], [0, 0]]
    assert plane(Layer("maxabs_pooling", device, image([[-2, 2]]), kx=2, ky=1).run()) == [[-2]]


def test_overlapping_windows_add_their_errors(device):
    x = image(np.arange(1, 25).reshape(4, 6))
    x[0, 1, 1] = 88
    layer = Layer("max_pooling", device, x, kx=3, ky=3, sliding=2, padding=1)
    expected = np.zeros((4, 6))
    expected[1, 1], expected[1, 5], expected[3, 5] = 4, 1, 1
    assert plane(layer.backward(np.ones_like(layer.run())).err_input) == expected.tolist()


@pytest.mark.parametrize("kind", ["max_pooling", "avg_pooling"])
def test_the_backward_pass_repeats_bit_for_bit(device, kind, rng):
    layer = Layer(kind, device, rng.standard_normal((8, 15, 15, 17), np.float32), kx=3, ky=3, sliding=1)
    back = layer.backward(rng.standard_normal(layer.run().shape, np.float32))
    results = set()
    for _ in range(100):
        back.run()
        results.add(back.err_input.mem.tobytes())
    assert len(results) == 1


@pytest.mark.parametrize("kind", ["max_pooling", "maxabs_pooling"])
def test_inference_can_drop_the_offsets(device, kind, rng):
    x = rng.standard_normal((2, 5, 6, 5), np.float32)
    lean = Layer(kind, device, x, keep_offsets=False, **AWKWARD)
    np.testing.assert_array_equal(errors := lean.run(), Layer(kind, device, x, **AWKWARD).run())
    assert not lean.forward.input_offset
    with pytest.raises(ConfigError, match="keep_offsets=False"):
        lean.backward(errors)


@pytest.mark.parametrize(
    ("unit", "wrong", "message"),
    [
        (GDAvgPooling, {"err_output": np.zeros(5, np.float32)}, r"'err_output'.*\(5,\).*\(1, 2, 2, 1\)"),
        (GDMaxPooling, {"err_output": np.zeros(3, np.float32)}, "'err_output'"),
        (GDMaxAbsPooling, {"input_offset": np.zeros(3, np.int32)}, r"'input_offset'.*\(3,\)"),
        (GDMaxPooling, {"input_offset": np.zeros(4, np.int64)}, "int32, not int64"),
    ],
)
def test_gradient_units_refuse_arrays_of_the_wrong_size(device, unit, wrong, message):
    back = unit(DummyWorkflow()).link_pool_attrs(DummyUnit(kx=2, ky=2, sliding=(2, 2)))
    assert isinstance(back, GDPooling)
    arrays = {"input": np.zeros((1, 4, 4), np.float32), "err_output": np.zeros(4, np.float32)}
    for name, values in (arrays | {"input_offset": np.zeros(4, np.int32)} | wrong).items():
        setattr(back, name, Array(values))
    with pytest.raises(BadFormatError, match=message):
        back.initialize(device=device)


def test_a_gradient_unit_without_geometry_says_so():
    back = GDAvgPooling(DummyWorkflow())
    back.input, back.err_output = Array(image([[1]])), Array(image([[1]]))
    with pytest.raises(MissingAttributeError, match="'kx', 'ky'"):
        back.initialize(device=device_for("numpy"))


def test_an_unwanted_gradient_is_skipped(device):
    layer = Layer("avg_pooling", device, image([[1, 2]]), kx=2, ky=1)
    assert not layer.backward(layer.run(), need_err_input=False).err_input


@pytest.mark.parametrize("kind", ["max_pooling", "avg_pooling", "stochastic_pool_depool"])
def test_a_pickled_pair_goes_on_alike(device, kind, rng):
    layer = Layer(kind, device, rng.standard_normal((2, 5, 6, 5), np.float32), **AWKWARD)
    original = layer.forward, layer.backward(layer.run())
    copied = pickle.loads(pickle.dumps(original))
    for unit in (*original, *copied):
        unit.initialize(device=device)
        unit.run()
    np.testing.assert_array_equal(copied[1].err_input, original[1].err_input)
