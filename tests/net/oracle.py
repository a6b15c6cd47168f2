"""Computes a net in PyTorch, so that `assert_like_torch` can compare it before and after every pass."""

import numpy as np
import torch
from torch.nn import functional as F

from tests.support import assert_close, device_for
from veles_lite.net import Net
from veles_lite.net.passes import PASSES

_AS_IN_TORCH = (
    "abs asinh cos elu erf erfc exp expm1 gelu hardswish log log1p mish relu relu6 sigmoid sign silu sin "
    "tan asin acos atan sinh cosh acosh atanh floor ceil round trunc fmod"
)
FUNCTIONS = {name: getattr(F, name, None) or getattr(torch, name) for name in _AS_IN_TORCH.split()} | {
    "sqrt": torch.sqrt,
    "tanh": torch.tanh,
    "softplus": lambda a: F.softplus(a, threshold=700),
    "hardsigmoid": lambda a: F.relu6(a + 3) / 6,  # PyTorch's own has a float32 sixth for its slope.
    "mod": torch.remainder,
    "detach": torch.detach,
    "float16": lambda a: a + (a.half().double() - a).detach(),
    "min": torch.minimum,
    "max": torch.maximum,
    "clip": lambda a, low, high: torch.where(a < low, low, torch.where(a > high, high, a)),
    "leaky_relu": lambda a, slope: torch.where(a > 0, a, slope * a),
    "where": lambda condition, a, b: torch.where(condition != 0, a, b),
}
ACTIVATIONS = FUNCTIONS | {"linear": lambda x: x, "tanh": lambda x: 1.7159 * (0.6666 * x).tanh()}


def _on_tensors(function):
    return lambda *arguments: function(*(torch.as_tensor(a, dtype=torch.float64) for a in arguments))


def _expression(settings, own, *inputs):
    rank = max(x.ndim for x in inputs)
    if rank == 4:  # Features are repeated over pixels, and grey images over channels.
        inputs = [x[:, None, None] if x.ndim == 2 else x[..., None] if x.ndim == 3 else x for x in inputs]
    names = {name: _on_tensors(function) for name, function in FUNCTIONS.items()}
    names |= {f"x{index}": x for index, x in enumerate(inputs)} | {"x": inputs[0], "pi": np.pi} | own
    torch.set_default_dtype(torch.float64)  # For a truth value times a number.
    try:
        return eval(settings["formula"], names).double()
    finally:
        torch.set_default_dtype(torch.float32)


def _conv(settings, own, x):
    weights = own["weights"].unflatten(1, (settings["ky"], settings["kx"], -1)).movedim(3, 1)
    return F.conv2d(x.movedim(3, 1), weights, own.get("bias"), padding=settings.get("padding", 0)).movedim(
        1, 3
    )


def _batch_norm(settings, own, x):
    statistics = own["running_mean"].detach().clone(), own["running_var"].detach().clone()
    return F.batch_norm(
        x.movedim(-1, 1), *statistics, own["weights"], own["bias"], settings["learns"]
    ).movedim(1, -1)


def _dense(settings, own, x):
    return F.linear(x.flatten(1), own["weights"], own.get("bias"))


_LAYERS = {
    "add": lambda settings, own, *inputs: sum(inputs),
    "all2all": _dense,
    "batch_norm": _batch_norm,
    "concat": lambda settings, own, *inputs: torch.cat(inputs, -1),
    "conv": _conv,
    "dropout": lambda settings, own, x: x,
    "expression": _expression,
    "global_avg_pooling": lambda settings, own, x: x.mean((1, 2)),
    "max_pooling": lambda settings, own, x: F.max_pool2d(x.movedim(3, 1), 3, 1, 1).movedim(1, 3),
    "parameter": lambda settings, own, x: own["weights"].expand(len(x), *own["weights"].shape),
    "softmax": lambda settings, own, x: _dense(settings, own, x).softmax(1),
}


def by_torch(net, inputs, errors, training):
    """The outputs, and the gradients of the inputs and of all parameters."""
    given = net.state_dict() | dict(zip(net.inputs, inputs, strict=True))
    leaves = {
        key: torch.tensor(value, dtype=torch.float64, requires_grad=True) for key, value in given.items()
    }
    values = {name: leaves[name] for name in net.inputs}
    for node in net.nodes:
        own = {key.partition("/")[2]: leaves[key] for key in leaves if key.startswith(f"{node.name}/")}
        operands = [values[name] for name in node.inputs]
        if node.type.startswith("activation_"):
            values[node.name] = ACTIVATIONS[node.type.removeprefix("activation_")](*operands)
        else:
            y = _LAYERS[node.type]({**node.settings, "learns": training and not node.frozen}, own, *operands)
            values[node.name] = ACTIVATIONS[node.settings.get("activation", "linear")](y)
    outputs = [values[name] for name in net.outputs]
    loss = sum((y * torch.tensor(error)).sum() for y, error in zip(outputs, errors, strict=True))
    (loss + sum(0 * leaf.sum() for leaf in leaves.values())).backward()
    return [y.detach().numpy() for y in outputs], {key: leaf.grad.numpy() for key, leaf in leaves.items()}


def perturbed(net, rng):
    """`net` with parameters and statistics away from 0 and 1, where mistakes would hide."""
    state = net.state_dict()
    moves = {key: rng.uniform(0.1, 0.5, value.shape) * (value.ndim != 2) for key, value in state.items()}
    net.load_state_dict({key: state[key] + moves[key] for key in state})
    return net


def assert_like_torch(layers, shape, device=None, *, training=False, dtype=np.float64, batch=5, **keywords):
    """Compare outputs and gradients, and return the net after the last pass. `training` skips the passes."""
    rng, device = np.random.default_rng(0), device or device_for("numpy")
    net = source = perturbed(Net.from_layers(layers, shape, dtype=dtype, **keywords), rng)
    inputs, errors = (
        [rng.standard_normal((batch, *value.sample_shape)).astype(dtype) for value in values]
        for values in (net.inputs.values(), map(net.value_of, net.outputs))
    )
    outputs, gradients = by_torch(source, inputs, errors, training)
    # One scale for all gradients: that of a bias before batch normalisation is rounding error alone.
    scale = max(np.abs(gradient).max() for gradient in gradients.values())
    tolerance = 1e-9 if dtype == np.float64 else 1e-4
    for simplify in (lambda net: net, *(() if training else PASSES)):
        net = simplify(net).check()
        results = net.run(*inputs, device=device, training=training)
        for found, expected in zip(results if len(outputs) > 1 else [results], outputs, strict=True):
            assert_close(found, expected, tolerance)
        found = net._gradients(inputs, tuple(errors), device, training, of_inputs=True)
        learned = {f"{node.name}/{name}" for node in net.nodes if not node.frozen for name in node.parameters}
        assert set(found) == {*learned, *net.inputs}
        for key, gradient in found.items():
            np.testing.assert_allclose(gradient, gradients[key], 0, tolerance * scale, False, key)
    return net
