"""With ``input_precision="float16"``, errors of any size keep the 11 bits of a float16."""

import numpy as np
import pytest

from tests.support import Layer, assert_close, device_for
from veles_lite.znicz.standard_workflow import StandardWorkflow

WINDOW = {"kx": 3, "ky": 3, "padding": 1}
LAYERS = {
    "conv": ("conv_tanh", {"n_kernels": 5, **WINDOW}),
    "depthwise": ("conv", {"n_kernels": 4, "groups": 4, **WINDOW}),
    "deconv": ("deconv", {"n_kernels": 3, **WINDOW}),
    "dense": ("all2all", {"output_sample_shape": 7}),
}


def gradients(kind, device, errors_scale, shape=(2, 6, 5, 4), last_error=None):
    rng, (layer_type, settings) = np.random.default_rng(0), LAYERS[kind]
    layer = Layer(
        layer_type, device, rng.standard_normal(shape, np.float32), input_precision="float16", **settings
    )
    layer.forward.weights.assign(rng.standard_normal(layer.forward.weights.shape) / 8)
    errors = rng.standard_normal(layer.run().shape, np.float32) * np.float32(errors_scale)
    if last_error is not None:
        errors.flat[-1] = last_error
    back = layer.backward(errors)
    return np.array(back.err_input), np.array(back.gradient_weights)


@pytest.mark.parametrize("kind", LAYERS)
def test_the_size_of_the_errors_changes_no_digit(device, kind):
    unscaled = gradients(kind, device, 1)
    for scale in (2.0**-40, 2.0**30):
        for scaled, expected in zip(gradients(kind, device, scale), unscaled, strict=True):
            assert expected.any() and np.array_equal(scaled / scale, expected)


@pytest.mark.kernels
def test_the_back_ends_agree_wherever_the_peak_is(ocl_device):
    # The errors fill more than one work-item's run, and the largest is in the last.
    case = {"errors_scale": 1e-9, "shape": (2, 24, 24, 4), "last_error": -1e-6}
    on_numpy = gradients("depthwise", device_for("numpy"), **case)
    for result, expected in zip(gradients("depthwise", ocl_device, **case), on_numpy, strict=True):
        assert_close(result * 1e9, expected * 1e9)


def test_zeros_stay_zeros_and_nan_stays_nan(device):
    assert not any(result.any() for result in gradients("dense", device, 0))
    assert all(np.isnan(result).any() for result in gradients("dense", device, 1, last_error=np.nan))


def first_gradient(device, precision):
    rng, conv = np.random.default_rng(0), {"n_kernels": 4, "input_precision": precision, **WINDOW}
    arrays = {"x_train": rng.standard_normal((64, 128, 128, 1), np.float32), "y_train": np.arange(64) % 10}
    layers = [{"type": "conv_relu", "->": conv}] * 2 + [{"type": "global_avg_pooling"}, {"type": "softmax"}]
    workflow = StandardWorkflow(
        layers=layers,
        loader_name="arrays",
        loader_config={"arrays": arrays, "minibatch_size": 64, "validation_ratio": 0},
        decision_config={"max_epochs": 1},
    )
    workflow.initialize(device=device)
    workflow.run()
    return np.array(workflow.gds[0].gradient_weights)


def test_the_first_gradient_under_global_pooling_of_large_images():
    rounded, exact = (first_gradient(device_for("numpy"), precision) for precision in ("float16", "ieee"))
    assert np.linalg.norm(rounded - exact) < 0.005 * np.linalg.norm(exact)
