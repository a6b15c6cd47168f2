"""Helpers that prepare a PyTorch module for a test, and compare an imported net with it."""

import copy
import logging

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from tests.support import assert_close
from veles_lite.importing.hub.libraries import import_torchvision

import_torchvision()
# Or else pytest gives this logger a handler, for which PyTorch describes every tensor that it traces.
logging.getLogger("torch.__trace").propagate = True


def awake(module, seed=0):
    """Add noise to the parameters and statistics, since a fresh module's zeros can hide a wrong branch."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, tensor in module.state_dict(keep_vars=True).items():
            noise = torch.randn(tensor.shape, generator=generator)
            if name.endswith("running_var"):
                tensor.mul_(torch.exp(0.2 * noise))
            elif isinstance(tensor, torch.nn.Parameter) or name.endswith("running_mean"):
                is_vector = tensor.numel() <= max(tensor.shape, default=1)
                tensor.add_(noise * (0.1 if is_vector else 0.1 * max(float(tensor.std()), 0.02)))
    return module


def tensors_of(outputs):
    return [y for y in tree_leaves(outputs) if torch.is_tensor(y)]


def as_tuple(found):
    return found if isinstance(found, tuple) else (found,)


def assert_like_module(net, module, inputs, device="numpy", training=False, tolerance=None):
    """Compare the outputs and each parameter's gradient. `training` affects only batch norm, not dropout."""
    module = copy.deepcopy(module).eval()
    for part in module.modules():
        part.training = training and isinstance(part, torch.nn.modules.batchnorm._BatchNorm)
    if training:
        random = (node for node in net.nodes if "dropout_ratio" in node.settings)
        net = net.replace(*(node.changed(settings={**node.settings, "dropout_ratio": 0}) for node in random))
    expected = tensors_of(module(*(x.clone() for x in inputs)))
    found = as_tuple(net.run(*inputs, device=device, training=training))
    for from_net, from_module in zip(found, expected, strict=True):
        assert_close(from_net, from_module.detach().numpy().astype(from_net.dtype), tolerance)

    generator = torch.Generator().manual_seed(1)
    errors = tuple(torch.randn(y.shape, generator=generator, dtype=torch.float64) for y in expected)
    if not (total := sum((y * error).sum() for y, error in zip(expected, errors, strict=True))).requires_grad:
        return
    total.backward()
    wanted = {name: x.grad.numpy() for name, x in module.named_parameters() if x.grad is not None}
    wanted = {name: gradient for name, gradient in wanted.items() if gradient.size}
    gradients = net.gradients(*inputs, err_output=errors, device=device, training=training)
    assert {name for name in gradients if gradients[name].any()} <= set(wanted) <= set(gradients)
    # Some gradients, such as that of a bias before batch norm, are zero but for rounding.
    least_scale = 1e-3 * np.median([np.abs(gradient).max() for gradient in wanted.values()])
    for name, gradient in wanted.items():
        error, largest = np.abs(gradients[name] - gradient).max(), max(np.abs(gradient).max(), least_scale)
        limit = tolerance or (1e-8 if net.dtype == np.float64 else 1e-3)
        assert error <= limit * largest, f"{name}: error {error:.3g} against {largest:.3g}"
