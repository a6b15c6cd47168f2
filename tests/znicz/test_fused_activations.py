"""Which layers apply an activation as they store: in training, and where there is no backward pass."""

import numpy as np
import pytest
import torch
from torch.nn import functional

from tests.support import assert_close
from tests.znicz.single_layer import assert_computes, net_of, on_opencl_in_full
from veles_lite.error import ConfigError
from veles_lite.importing.builder.trials import build
from veles_lite.net.passes import for_inference

FUNCTIONS = {
    "relu6": functional.relu6,
    "hardswish": functional.hardswish,
    "silu": functional.silu,
    "gelu": functional.gelu,
    "clip": lambda x: x.clamp(0, 6),
}
CONV = {"type": "conv", "n_kernels": 3, "kx": 1, "ky": 1}


@on_opencl_in_full
@pytest.mark.parametrize("name", FUNCTIONS)
def test_batch_norm_learns_through_any(device, rng, name):
    def expected(x, weights, bias, running_mean, running_var):
        return FUNCTIONS[name]((x - running_mean) / (running_var + 1e-5).sqrt() * weights + bias)

    x, errors = 5 * rng.standard_normal((2, 3, 4, 4, 19), np.float32)
    net = net_of({"type": "batch_norm", "activation": name}, x.shape)
    leaves = {
        key.removeprefix("layer/"): torch.tensor(x, requires_grad=True) for key, x in net.state_dict().items()
    }
    (y := expected(torch.tensor(x), **leaves)).backward(torch.tensor(errors))
    assert_close(net.run(x, device=device), y.detach())
    for key, gradient in net.gradients(x, err_output=errors, device=device).items():
        assert_close(gradient, leaves[key.removeprefix("layer/")].grad)


@on_opencl_in_full
def test_relu6_needs_only_the_output(device, rng):
    x = np.array([[-1, 0, 1, 5, 6, 7]])
    assert_computes(
        lambda x0, x1: functional.relu6(x0 + x1), {"type": "add", "activation": "relu6"}, device, x, 0 * x
    )


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize("has_norm", [False, True])
def test_import_fuses_what_can_learn_and_prediction_the_rest(rng, name, has_norm):
    weights, x = (
        rng.standard_normal((3, 2, 1, 1), np.float32),
        5 * rng.standard_normal((2, 2, 4, 4), np.float32),
    )

    def program(graph):
        y = graph.node("Conv", graph.input("x", (graph.batch_size, 2, 4, 4)), graph.constant(weights))
        if has_norm:
            vectors = (graph.constant(np.full(3, value, np.float32)) for value in (1, 0, 0, 1 - 1e-5))
            y = graph.node("BatchNormalization", y, *vectors)
        bounds = (graph.constant(np.float32(bound)) for bound in (0, 6))
        graph.output(
            "y", graph.node("Clip", y, *bounds) if name == "clip" else graph.formula(f"{name}(x0)", y)
        )

    net = build(program, {"x": (2, 4, 4)})
    assert len(net.nodes) == (1 if name == "relu6" and not has_norm else 2)
    assert [node.settings["activation"] for node in for_inference(net).nodes] == [name]
    expected = FUNCTIONS[name](functional.conv2d(torch.tensor(x), torch.tensor(weights)))
    assert_close(net.run(x, device="numpy"), expected)


@pytest.mark.parametrize(
    ("layer", "inputs", "remedy"),
    [
        (CONV | {"activation": "silu"}, 1, "activation_silu"),
        ({"type": "add", "activation": "clip"}, 2, "expression"),
    ],
)
def test_a_gradient_that_needs_the_argument_is_refused(layer, inputs, remedy):
    given = [np.ones((1, 2, 2, 3), np.float32)] * inputs
    net = net_of(layer, *(x.shape for x in given))
    with pytest.raises(ConfigError, match=f"cannot be fused.*{remedy}"):
        net._gradients(given, net.run(*given, device="numpy"), "numpy", False, of_inputs=True)
