"""Compares a net on padded sequences with PyTorch on the same sequences without padding."""

import numpy as np
import torch

from tests.support import assert_close
from veles_lite.net import Net


def scrambled_net(layers, shape, dtype=np.float64, layout="NTC"):
    """Return a net whose parameters are all moved from their starting values, so that no bias is 0."""
    net, rng = Net.from_layers(layers, shape, layout=layout, dtype=dtype), np.random.default_rng(1)
    state = {
        name: values + rng.uniform(0.1, 0.3, values.shape) * rng.choice([-1, 1], values.shape)
        for name, values in net.state_dict().items()
    }
    net.load_state_dict(state)
    return net


def padded(rows, steps):
    return torch.stack([torch.cat([row, row.new_zeros(steps - len(row), *row.shape[1:])]) for row in rows])


def assert_like(net, reference, lengths, device, x=None, training=False, tolerance=None):
    """Assert that `net` has the output and the gradients of ``reference(sequences, parameters)``.

    The reference gets no padding, and returns a batch or a list of sequences. The net gets huge inputs and
    non-zero errors in the padding, so that any leak shows.
    """
    rng, (value,) = np.random.default_rng(2), net.inputs.values()
    x = rng.standard_normal((len(lengths), *value.sample_shape)).astype(net.dtype) if x is None else x
    is_real = np.arange(x.shape[1]) < np.array(lengths)[:, None]
    given = {"device": device, "training": training, "lengths": None if is_real.all() else lengths}
    spoiled = np.where(is_real.reshape(is_real.shape + (1,) * (x.ndim - 2)), x, 1e6).astype(net.dtype)
    found = net.run(spoiled, **given)

    leaves = net.state_dict() | {"input": x}
    leaves = {name: torch.tensor(each, dtype=torch.float64).requires_grad_() for name, each in leaves.items()}
    expected = reference([row[:length] for row, length in zip(leaves["input"], lengths, strict=True)], leaves)
    expected = padded(expected, found.shape[1]) if isinstance(expected, list) else expected
    assert_close(found, expected.detach().numpy(), tolerance)

    errors = rng.standard_normal(found.shape).astype(net.dtype)
    expected.backward(torch.tensor(errors, dtype=torch.float64))
    gradients = net._gradients([spoiled], errors, of_inputs=True, **given)
    wanted = {name: leaf.grad.numpy() for name, leaf in leaves.items() if leaf.grad is not None}
    assert wanted and {name for name in gradients if gradients[name].any()} <= set(wanted)
    # Some gradients, such as that of a bias before a softmax, are zero but for rounding.
    floor = 1e-3 * max(np.abs(gradient).max() for gradient in wanted.values())
    for name, gradient in wanted.items():
        assert_close(np.append(gradients[name], net.dtype.type(floor)), np.append(gradient, floor), tolerance)
