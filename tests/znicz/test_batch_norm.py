import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.net.oracle import assert_like_torch
from tests.support import Layer, assert_close, check_gradients, device_for
from veles_lite.distributable import Peers
from veles_lite.error import ConfigError
from veles_lite.net import Net
from veles_lite.testing import check_layer
from veles_lite.znicz.compute import batch_norm as kernels


def parameters(rng, channels, dtype=np.float64):
    values = rng.uniform(0.5, 1.5, (4, channels)).astype(dtype) * np.array([1, -0.3, 1, 1], dtype)[:, None]
    return dict(zip(("weights", "bias", "running_mean", "running_var"), values, strict=True))


def results(layer, errors):
    """Run one step, and return the output, the three gradients and the running statistics."""
    output, back = layer.run(), layer.backward(errors)
    arrays = back.err_input, back.gradient_weights, back.gradient_bias
    return [output, *map(np.array, (*arrays, layer.forward.running_mean, layer.forward.running_var))]


def by_torch(x, errors, values, training=True, relu=False, momentum=0.1, epsilon=1e-5):
    import torch

    x, errors, weights, bias, mean, var = (
        torch.tensor(array, dtype=torch.float64) for array in (x, errors, *values.values())
    )
    leaves = [tensor.requires_grad_() for tensor in (x, weights, bias)]
    rows = x.reshape(-1, len(weights))
    y = torch.nn.functional.batch_norm(rows, mean, var, weights, bias, training, momentum, epsilon).view_as(x)
    y = y.relu() if relu else y
    return [tensor.detach().numpy() for tensor in (y, *torch.autograd.grad(y, leaves, errors), mean, var)]


def assert_all_close(actual, expected, tolerance=None):
    for found, wanted in zip(actual, expected, strict=True):
        assert_close(found, wanted, tolerance)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((5, 7, 3, 19), np.float64),
        ((70, 40), np.float64),
        ((3, 9, 5), np.float64),
        ((5, 7, 3, 19), np.float32),
        ((9, 31, 33, 24), np.float32),
    ],
)
def test_against_pytorch(device, rng, shape, dtype, training):
    x, errors = rng.standard_normal((2, *shape), dtype)
    values = parameters(rng, 1 if len(shape) == 3 else shape[-1], dtype)
    settings = {"momentum": 0.3, "epsilon": 1e-3}
    layer = Layer("batch_norm", device, x, values | {"training": training}, activation="relu", **settings)
    expected = by_torch(x, errors, values, training, relu=True, **settings)
    assert_all_close(results(layer, errors), expected, 1e-5 if dtype == np.float32 else None)


@pytest.mark.parametrize("settings", [{}, {"activation": "tanh", "include_bias": False}])
def test_gradients(device, rng, settings):
    check_gradients(
        Layer("batch_norm", device, rng.standard_normal((4, 3, 5, 9)), parameters(rng, 9), **settings)
    )


@pytest.mark.kernels
@pytest.mark.parametrize("training", [True, False])
def test_spare_rows_touch_nothing(device, rng, training):
    x, errors = rng.standard_normal((2, 7, 3, 3, 19), np.float32)
    values = parameters(rng, 19, np.float32) | {"training": training}
    expected = results(Layer("batch_norm", device_for("numpy"), x[:4], values, activation="relu"), errors[:4])
    x[4:] = errors[4:] = np.nan
    actual = results(Layer("batch_norm", device, x, values | {"batch_size": 4}, activation="relu"), errors)
    for index in (0, 1):
        assert not actual[index][4:].any()
        actual[index] = actual[index][:4]
    assert_all_close(actual, expected, 1e-5)


def test_one_value_per_channel_uses_the_running_statistics(device, rng):
    x, errors = rng.standard_normal((2, 64, 10))
    values = parameters(rng, 10)
    output, err_input, *rest = results(Layer("batch_norm", device, x, values | {"batch_size": 1}), errors)
    assert_all_close([output[:1], err_input[:1], *rest], by_torch(x[:1], errors[:1], values, training=False))
    np.testing.assert_array_equal(rest[-2:], [values["running_mean"], values["running_var"]])


def test_a_frozen_layer_learns_nothing_but_passes_gradients(device, rng):
    x, errors = rng.standard_normal((2, 6, 10))
    values = parameters(rng, 10)
    layer = Layer("batch_norm", device, x, values, frozen=True)
    output, back = layer.run(), layer.backward(errors)
    assert_all_close([output, back.err_input], by_torch(x, errors, values, training=False)[:2])
    assert not back.gradient_weights and not back.gradient_bias
    np.testing.assert_array_equal(layer.forward.running_var, values["running_var"])


def test_a_first_layer_still_gets_its_own_gradients(device, rng):
    x, errors = rng.standard_normal((2, 6, 10))
    values = parameters(rng, 10)
    layer = Layer("batch_norm", device, x, values)
    layer.run()
    back = layer.backward(errors, need_err_input=False)
    assert_all_close([back.gradient_weights, back.gradient_bias], by_torch(x, errors, values)[2:4])


def test_variance_far_from_zero_and_after_an_outlier(device, rng):
    x = rng.standard_normal((9, 31, 33, 24), np.float32)
    x[..., :8] += 1e4
    x[0, 0, 0, 8:16] = 1e4
    x[..., 16] = 0.1
    layer = Layer("batch_norm", device, x, activation="relu", momentum=1)
    assert np.isfinite(layer.run()).all()
    exact = x.reshape(-1, 24).var(0, np.float64, ddof=1)
    np.testing.assert_allclose(layer.forward.running_var, exact, rtol=2e-4, atol=1e-12)


def test_state_carries_the_running_statistics(device, rng):
    x = rng.standard_normal((6, 10)) + 3
    trained, fresh = Layer("batch_norm", device, x), Layer("batch_norm", device, x, {"training": False})
    assert_close(fresh.run(), x / np.sqrt(1 + 1e-5))
    trained.run()
    fresh.forward.set_state(trained.forward.get_state())
    assert_close(fresh.run(), (x - 0.1 * x.mean(0)) / np.sqrt(0.9 + 0.1 * x.var(0, ddof=1) + 1e-5))


class ThreadPeers(Peers):
    """Stands in for the processes of a data-parallel run, with a thread for each."""

    def __init__(self, rank, slots, barrier):
        self.rank, self.size, self.slots, self.barrier = rank, len(slots), slots, barrier

    def gather(self, value):
        self.slots[self.rank] = value
        self.barrier.wait()
        values = list(self.slots)
        self.barrier.wait()
        return values

    def sum(self, values):
        values[...] = np.sum(self.gather(values.copy()), 0)


@pytest.mark.parametrize("shares", [(3, 2, 0), (1, 1, 1), (0, 1, 0)])
def test_processes_share_the_statistics_of_the_whole_minibatch(device, rng, shares):
    x, errors = rng.standard_normal((2, 3, 3, 10))
    values, slots, barrier = parameters(rng, 10), [None] * 3, threading.Barrier(3, timeout=200)
    layers = [
        Layer("batch_norm", device.stream(), x[i], values | {"batch_size": shares[i]}) for i in range(3)
    ]
    for rank, layer in enumerate(layers):
        layer.workflow.peers = ThreadPeers(rank, slots, barrier)
    with ThreadPoolExecutor(3) as pool:
        outputs, err_inputs, *gradients, means, variances = zip(
            *pool.map(results, layers, errors), strict=True
        )

    def whole(parts):
        return np.concatenate([part[:share] for part, share in zip(parts, shares, strict=True)])

    actual = [whole(outputs), whole(err_inputs), *np.sum(gradients, 1), means[0], variances[0]]
    assert_all_close(actual, by_torch(whole(x), whole(errors), values, training=sum(shares) > 1))
    assert not np.ptp([means, variances], axis=1).any()


@pytest.mark.parametrize("settings", [{"momentum": 1.5}, {"epsilon": 0}, {"momentum": None}])
def test_bad_settings_are_named(settings):
    with pytest.raises(ConfigError, match=f"'{next(iter(settings))}' of BatchNorm"):
        Layer("batch_norm", device_for("numpy"), np.ones((2, 2)), **settings)


@pytest.mark.kernels
@pytest.mark.parametrize("samples", [3, 2])
def test_many_rows_in_slabs_on_a_gpu(monkeypatch, rng, samples):
    monkeypatch.setattr(kernels, "_MOST_ROWS_IN_ONE_PART", 0)
    monkeypatch.setattr(kernels, "_ROWS_PER_WORK_ITEM", 2)
    x, errors = rng.standard_normal((2, 3, 7, 9, 20), np.float32)
    values = parameters(rng, 20, np.float32)
    layer = Layer("batch_norm", device_for("gpu"), x + 100, values | {"batch_size": samples})
    output, err_input, *others = results(layer, errors)
    assert len(layer.forward.parts_) == 3
    expected = by_torch(x[:samples] + 100, errors[:samples], values)
    assert_all_close([output[:samples], err_input[:samples], *others], expected, 1e-4)


def test_narrow_vectors_on_many_cores(rng):
    x, errors = rng.standard_normal((2, 9, 31, 33, 22), np.float32)
    values = parameters(rng, 22, np.float32)
    layer = Layer("batch_norm", device_for("cpu", vector_width=4, cores=64), x, values)
    assert_all_close(results(layer, errors), by_torch(x, errors, values), 1e-5)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(("shape", "layout"), [((7, 6), "NTC"), ((6,), None)])
def test_sequences_and_features_in_both_modes(device, training, shape, layout):
    assert_like_torch(
        [{"type": "batch_norm"}], shape, device, training=training, dtype=np.float32, layout=layout
    )


def test_without_a_scale():
    layer = {"type": "batch_norm", "name": "norm", "include_weights": False}
    assert list(Net.from_layers([layer], (6,))["norm"].parameters) == ["bias"]
    check_layer(layer, (5, 6))
