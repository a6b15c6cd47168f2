"""Compares one layer of any number of inputs with a function in PyTorch."""

import numpy as np
import pytest
import torch

from tests.support import assert_close
from veles_lite.net import Net

#: Runs a test on OpenCL only in the full suite. It is for sweeps, whose kernels other tests launch too.
on_opencl_in_full = pytest.mark.parametrize(
    "device",
    ["numpy", *(pytest.param(name, marks=pytest.mark.full) for name in ("cpu", "gpu"))],
    indirect=True,
)


def net_of(layer, *shapes, dtype=np.float32):
    """Return a net of one layer, for inputs of these `shapes`, which include the batch."""
    samples = {f"x{index}": shape[1:] for index, shape in enumerate(shapes)}
    return Net.from_layers([{"name": "layer", "inputs": list(samples), **layer}], samples, dtype=dtype)


def assert_computes(function, layer, device, *inputs, dtype=np.float32):
    """Assert that `layer` has the output and the gradients of ``function(*inputs, **parameters)``.

    An input may be given as a shape, and is then random.
    """
    rng = np.random.default_rng(0)
    inputs = [(x if isinstance(x, np.ndarray) else rng.standard_normal(x)).astype(dtype) for x in inputs]
    net = net_of(layer, *(x.shape for x in inputs), dtype=dtype)
    net.load_state_dict({key: rng.standard_normal(value.shape) for key, value in net.state_dict().items()})
    given = dict(zip(net.inputs, inputs, strict=True)) | net.state_dict()
    leaves = {key: torch.tensor(x, dtype=torch.float64, requires_grad=True) for key, x in given.items()}
    own = {key.removeprefix("layer/"): leaf for key, leaf in leaves.items() if key not in net.inputs}
    expected = function(*(leaves[name] for name in net.inputs), **own)
    errors = rng.standard_normal(expected.shape).astype(dtype)
    expected.backward(torch.tensor(errors, dtype=torch.float64))
    assert_close(net.run(*inputs, device=device), expected.detach())
    gradients = net._gradients(inputs, errors, device, False, of_inputs=True)
    assert gradients.keys() == leaves.keys()
    for key, gradient in gradients.items():
        assert_close(gradient, leaves[key].grad)
    return net
