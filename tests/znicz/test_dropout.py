import numpy as np
import pytest

from tests.support import Layer, assert_close, check_gradients, device_for
from veles_lite import prng
from veles_lite.error import ConfigError
from veles_lite.testing import check_layer


@pytest.mark.kernels
def test_the_mask_follows_the_stream_from_the_batch_offset(device, rng):
    x, errors = rng.standard_normal((2, 4, 13), np.float32)
    layer = Layer("dropout", device, x, {"batch_offset": 3}, name="drop", dropout_ratio=0.25)
    for step in range(2):
        mask = (prng.uniform(prng.stream_key("drop"), step, 0, 7 * 13).reshape(7, 13)[3:] >= 0.25) / 0.75
        assert_close(layer.run(), x * mask, 1e-6)
        assert_close(layer.backward(errors).err_input, errors * mask, 1e-6)


@pytest.mark.kernels
def test_outside_training_it_copies_and_draws_nothing(device, rng):
    x, errors = rng.standard_normal((2, 4, 13), np.float32)
    layer = Layer("dropout", device, x, {"training": False})
    np.testing.assert_array_equal(layer.run(), x)
    np.testing.assert_array_equal(layer.backward(errors).err_input, errors)
    assert layer.forward.step == 0


@pytest.mark.parametrize("ratio", [0, 0.3])
def test_the_share_dropped_and_the_mean_kept(device, ratio):
    y = Layer("dropout", device, np.ones((100, 1001), np.float32), dropout_ratio=ratio).run()
    assert (y == 0).mean() == pytest.approx(ratio, rel=0.02)
    assert y.mean() == pytest.approx(1, abs=0.01)


def test_a_resumed_layer_draws_on(device):
    first, resumed = (Layer("dropout", device, np.ones((4, 50), np.float32)) for _ in range(2))
    before = first.run()
    resumed.forward.set_state(first.forward.get_state())
    after = first.run()
    np.testing.assert_array_equal(resumed.run(), after)
    assert (before != after).any()


def test_gradients(device, rng):
    check_gradients(Layer("dropout", device, rng.standard_normal((3, 4, 5))))


@pytest.mark.parametrize("ratio", [1, -0.1, 50, "0.5", float("nan")])
def test_bad_ratios(ratio):
    with pytest.raises(ConfigError, match=r"'dropout_ratio' of .* at least 0 and below 1"):
        Layer("dropout", device_for("numpy"), np.ones((2, 2)), dropout_ratio=ratio)


@pytest.mark.kernels
@pytest.mark.parametrize(
    ("kind", "settings", "shape", "first", "factor"),
    [
        ("channel_dropout", {}, (4, 1, 1, 13), 3 * 13, 2),
        ("drop_path", {}, (4, 1, 1, 1), 3, 2),
        ("drop_path", {"per_sample": False, "scales": False}, (1, 1, 1, 1), 0, 1),
    ],
)
def test_shared_masks_follow_the_stream(device, rng, kind, settings, shape, first, factor):
    x, errors = rng.standard_normal((2, 4, 2, 2, 13), np.float32)
    layer, seen = Layer(kind, device, x, {"batch_offset": 3}, name="drop", **settings), set()
    for step in range(8):
        draws = prng.uniform(prng.stream_key("drop"), step, first, np.prod(shape)).reshape(shape)
        assert_close(layer.run(), x * (draws >= 0.5) * factor, 0)
        assert_close(layer.backward(errors).err_input, errors * (draws >= 0.5) * factor, 0)
        seen |= {*(draws >= 0.5).flat}
    assert seen == {False, True}
    layer.forward.training = False
    np.testing.assert_array_equal(layer.run(), x)
    np.testing.assert_array_equal(layer.backward(errors).err_input, errors)


@pytest.mark.parametrize("kind", ["channel_dropout", "drop_path"])
def test_shared_masks_as_layers(kind):
    check_layer({"type": kind, "dropout_ratio": 0.3}, (6, 2, 2, 13))
