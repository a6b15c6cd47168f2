import numpy as np
import pytest

from tests.support import Layer, assert_close, check_gradients, device_for
from veles_lite.error import UserError


@pytest.mark.parametrize(("channels", "n", "beta"), [(3, 5, 0.75), (19, 5, 0.6), (32, 3, 0.75), (1, 1, 1)])
def test_against_pytorch(device, rng, channels, n, beta):
    import torch

    x, errors = rng.standard_normal((2, 2, 3, 5, channels))
    layer = Layer("norm", device, x, alpha=0.3, beta=beta, k=1.5, n=n)
    leaf = torch.tensor(x, requires_grad=True)
    y = torch.nn.functional.local_response_norm(leaf.movedim(3, 1), n, 0.3 * n, beta, 1.5).movedim(1, 3)
    y.backward(torch.tensor(errors))
    assert_close(layer.run(), y.detach())
    assert_close(layer.backward(errors).err_input, leaf.grad)


@pytest.mark.kernels
def test_an_even_window_and_a_bad_neighbour(device, rng):
    x, errors = rng.standard_normal((2, 5, 7), np.float32)
    x[2] = np.nan
    expected = np.empty_like(x)
    for row, channel in np.ndindex(x.shape):
        window = x[row, max(0, channel - 2) : channel + 3]
        expected[row, channel] = x[row, channel] * (2 + 0.5 * (window**2).sum()) ** -0.75
    layer, plain = (Layer("norm", each, x, alpha=0.5, n=4) for each in (device, device_for("numpy")))
    np.testing.assert_allclose(layer.run(), expected, rtol=1e-5)
    plain.run()
    finite_rows = [0, 1, 3, 4]
    assert_close(layer.backward(errors).err_input[finite_rows], plain.backward(errors).err_input[finite_rows])


def test_gradients(device, rng):
    check_gradients(Layer("norm", device, rng.standard_normal((2, 3, 3, 7)), alpha=0.4, n=4))


@pytest.mark.parametrize("settings", [{"n": 0}, {"n": 2.5}, {"k": 0}, {"alpha": -1}, {"beta": None}])
def test_bad_settings_are_named(settings):
    with pytest.raises(UserError, match=f"'{next(iter(settings))}' of"):
        Layer("norm", device_for("numpy"), np.ones((2, 2)), **settings)
