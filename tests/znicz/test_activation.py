import pickle

import numpy as np
import pytest

from tests.support import Layer, assert_close, check_gradients, device_for
from veles_lite.error import ConfigError
from veles_lite.znicz import activation
from veles_lite.znicz.activation_functions import Activation
from veles_lite.znicz.layer_types import forward_class, layer_types

SETTINGS = {"leaky_relu": {"alpha": 0.2}, "mul": {"factor": -1.5}, "tanh": {"alpha": 1.2, "beta": 0.9}}
KINDS = [kind for kind in layer_types() if kind.startswith("activation_") and "softmax" not in kind]
NAMES = [kind.removeprefix("activation_") for kind in KINDS]


def by_torch(name, x, errors):
    import torch
    from torch.nn import functional

    def tanhlog(x):
        tail = x.sign() * 0.242528761112 * (305.459953195 * x.abs().clamp(min=1)).log()
        return torch.where(x.abs() > 3, tail, 1.7159 * (0.6666 * x).tanh())

    function = {
        "relu": torch.relu,
        "str": torch.relu,
        "leaky_relu": lambda x: functional.leaky_relu(x, 0.2),
        "tanh": lambda x: 1.2 * (0.9 * x).tanh(),
        "sigmoid": torch.sigmoid,
        "softplus": lambda x: functional.softplus(x, threshold=50),
        "gelu": functional.gelu,
        "silu": functional.silu,
        "log": torch.asinh,
        "tanhlog": tanhlog,
        "sincos": lambda x: torch.where(torch.arange(x.shape[1]) % 2 == 1, x.sin(), x.cos()),
        "mul": lambda x: -1.5 * x,
    }[name]
    x = torch.tensor(x, dtype=torch.float64, requires_grad=True)
    y = function(x)
    y.backward(torch.tensor(errors, dtype=torch.float64))
    return y.detach().numpy(), x.grad.numpy()


@pytest.mark.parametrize("name", NAMES)
def test_against_pytorch(device, rng, name):
    # Each pair of profile and type is a build, and the two profiles differ only in vector width.
    dtype = np.float32 if getattr(device, "profile", None) == "cpu" else np.float64
    x, errors = 3 * rng.standard_normal((2, 5, 37), dtype)
    x[0, :5] = 0, 1e3, -1e3, 100, -100
    layer = Layer(f"activation_{name}", device, x, **SETTINGS.get(name, {}))
    tolerance = 1e-5 if dtype == np.float32 else 1e-12
    actual = layer.run(), layer.backward(errors).err_input
    for found, expected in zip(actual, by_torch(name, x, errors), strict=True):
        np.testing.assert_allclose(found, expected, tolerance, tolerance, equal_nan=False)


@pytest.mark.parametrize("backend", ["numpy", "gpu"])
@pytest.mark.parametrize("name", NAMES)
def test_gradients(backend, rng, name):
    x = 3 * rng.standard_normal((2, 3, 3, 5))
    check_gradients(Layer(f"activation_{name}", device_for(backend), x, **SETTINGS.get(name, {})))


@pytest.mark.kernels
def test_relu_lets_nan_through(device):
    x = np.resize(np.array([-1, 0, 2, np.nan], np.float32), (3, 12))
    layer = Layer("activation_relu", device, x)
    np.testing.assert_array_equal(layer.run(), np.maximum(x, 0))
    np.testing.assert_array_equal(layer.backward(np.ones_like(x)).err_input, x > 0)


def test_mul_fits_its_factor_once_and_keeps_it(device):
    x = np.zeros((3, 9), np.float32)
    layer = Layer("activation_mul", device, x, {"batch_size": 2})
    assert not layer.run().any()
    assert layer.forward.factor is None
    x[1, 2], x[2, 0] = -3, 100
    for scale in (1, 2):
        layer.forward.input.assign(scale * x)
        assert_close(layer.run(), scale * x / 4)
    assert_close(layer.backward(x).err_input, x / 4)
    resumed = Layer("activation_mul", device, 8 * x)
    resumed.forward.set_state(layer.forward.get_state())
    assert_close(resumed.run(), 2 * x)


def test_generated_classes_have_their_names_and_pickle():
    assert forward_class("activation_str") is activation.ForwardStrictRELU is activation.ForwardRELU
    unit = pickle.loads(pickle.dumps(activation.ForwardTanh(None)))
    assert (type(unit), unit.name) == (activation.ForwardTanh, "activation_tanh_1")
    assert unit.activation == Activation("tanh", 1.7159, 0.6666)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("rellu",), "Did you mean 'relu'"),
        (("gelu",), "activation_gelu"),
        (("relu", 1), "no constant 'alpha'"),
        (("tanh", "1"), "is a number"),
        (("leaky_relu", -1), "cannot be -1"),
    ],
)
def test_bad_functions(arguments, message):
    with pytest.raises(ConfigError, match=message):
        Activation.fused(*arguments)
