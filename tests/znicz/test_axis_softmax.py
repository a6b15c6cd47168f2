import numpy as np
import pytest
import torch

from tests.support import Layer, assert_close, device_for
from tests.znicz.single_layer import assert_computes, net_of
from veles_lite.error import BadFormatError, ConfigError
from veles_lite.testing import check_layer

KINDS = {"activation_softmax": torch.softmax, "activation_log_softmax": torch.log_softmax}


def like_torch(kind, device, x, axis, **options):
    assert_computes(lambda x: KINDS[kind](x, axis), {"type": kind, "axis": axis}, device, x, **options)


@pytest.mark.kernels
@pytest.mark.parametrize(("kind", "axis"), [("activation_softmax", -1), ("activation_log_softmax", 1)])
def test_along_rows_and_across_them(device, kind, axis):
    like_torch(kind, device, (2, 3, 37), axis)


@pytest.mark.parametrize("shape", [(2, 3, 197), (3, 49), (2, 64), (1, 20001)])
def test_lengths_of_rows(device, shape):
    like_torch("activation_softmax", device, shape, -1)


@pytest.mark.full
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("axis", [1, 2, -1])
@pytest.mark.parametrize("shape", [(2, 3, 5, 2), (2, 40, 33, 1), (2, 300, 2, 19), (2, 2, 2, 9)])
def test_any_axis(device, kind, dtype, axis, shape):
    if shape[axis] > 1:
        like_torch(kind, device, shape, axis, dtype=dtype)


@pytest.mark.parametrize(("kind", "axis"), [("activation_softmax", -1), ("activation_log_softmax", 1)])
def test_large_values_masks_and_nan(device, rng, kind, axis):
    x = rng.standard_normal((4, 40, 40)).astype(np.float32)
    x[0] += 1e4
    x[1] *= 1e30
    x[2][np.triu_indices(40, 1)] = -np.inf
    x[3, 5, 7], x[3, 9], x[3, :, 9] = np.nan, -np.inf, -np.inf
    expected = KINDS[kind](torch.tensor(x, dtype=torch.float64), axis).numpy()
    found = Layer(kind, device, x, axis=axis).run()
    np.testing.assert_allclose(found, expected, 1e-5, 1e-6)
    assert np.isnan(found).sum() == 80


def test_a_confident_line_keeps_its_small_loss(device):
    x = np.zeros((1, 3, 37), np.float32)
    x[0, 1] = 40
    found = Layer("activation_log_softmax", device, x, axis=1).run()
    np.testing.assert_allclose(found[0, 1], -2 * np.exp(-40), 1e-5)


def test_masked_places_get_no_gradient(device, rng):
    x = np.where(np.tri(40), rng.standard_normal((2, 40, 40)), -np.inf)
    like_torch("activation_softmax", device, x, -1)
    assert_close(Layer("activation_softmax", device, x.astype(np.float32)).run()[0, 0], np.eye(40)[0], 0)


@pytest.mark.parametrize(
    "layer", [{"type": "activation_softmax"}, {"type": "activation_log_softmax", "axis": 1}]
)
def test_as_a_layer(layer):
    check_layer(layer, (3, 4, 35))


@pytest.mark.parametrize(("axis", "complaint"), [(0, "the batch"), (-3, "the batch"), (3, "no axis 3")])
def test_bad_axes(axis, complaint):
    with pytest.raises(BadFormatError, match=complaint):
        net_of({"type": "activation_softmax", "axis": axis}, (2, 3, 4))
    with pytest.raises(ConfigError, match="a whole number"):
        Layer("activation_softmax", device_for("numpy"), np.ones((2, 2)), axis=axis + 0.5)
