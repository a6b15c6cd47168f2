"""Other people's models, and holding an imported net to its module."""

import torch

from veles_lite._importing._hub.libraries import import_torchvision

import_torchvision()


def awake(module, seed=0):
    """With parameters and statistics moved off their starting values, at which branches may be zero."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, tensor in module.state_dict(keep_vars=True).items():
            noise = torch.randn(tensor.shape, generator=generator)
            if name.endswith("running_var"):
                tensor.mul_(torch.exp(0.2 * noise))
            elif isinstance(tensor, torch.nn.Parameter) or name.endswith("running_mean"):
                is_vector = tensor.numel() == max(tensor.shape, default=1)
                tensor.add_(noise * (0.1 if is_vector else 0.1 * max(float(tensor.std()), 0.02)))
    return module
