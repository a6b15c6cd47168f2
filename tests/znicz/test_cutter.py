import numpy as np
import pytest

from tests.support import Layer, check_gradients, device_for
from veles_lite.error import BadFormatError, ConfigError


@pytest.mark.kernels
@pytest.mark.parametrize("shape", [(3, 8, 9, 5), (2, 7, 4)])
def test_crops_and_pads_back(device, rng, shape):
    x = rng.standard_normal(shape, np.float32)
    layer = Layer("cutter", device, x, padding=(1, 3, 2, 0))
    y = layer.run()
    np.testing.assert_array_equal(y, x[:, 3:, 1:-2])
    margins = [(0, 0), (3, 0), (1, 2), (0, 0)][: x.ndim]
    np.testing.assert_array_equal(layer.backward(y).err_input, np.pad(y, margins))


def test_gradients(device, rng):
    check_gradients(Layer("cutter", device, rng.standard_normal((2, 5, 6, 3)), padding=1))


@pytest.mark.parametrize(
    ("shape", "padding", "error", "message"),
    [
        ((1, 4, 6, 1), 2, BadFormatError, "leaves nothing of images 6 wide and 4 high"),
        ((1, 4, 6, 1), -1, ConfigError, "'padding' of"),
        ((1, 4, 6, 1), None, ConfigError, "'padding' of"),
        ((1, 24), 1, BadFormatError, "needs images"),
    ],
)
def test_bad_geometry(shape, padding, error, message):
    with pytest.raises(error, match=message):
        Layer("cutter", device_for("numpy"), np.ones(shape), padding=padding)
