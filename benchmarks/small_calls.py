"""`veles_lite.functional` on arrays so small that the call itself is the cost, against PyTorch."""

import functools
from collections.abc import Iterator

import numpy as np
import torch

from benchmarks.peer import require_agreement
from benchmarks.timing import Row, Work, compare
from veles_lite import functional
from veles_lite.backends import OpenCLDevice


def rows(device: OpenCLDevice) -> Iterator[Row]:
    random = np.random.default_rng(0)
    for shape in ((4, 12, 12), (8, 16, 32, 32)):
        images = random.standard_normal(shape, np.float32)
        weights = random.standard_normal((8, shape[-3], 3, 3), np.float32)
        for name, argument in (("max_pool2d", 2), ("avg_pool2d", 2), ("conv2d", weights)):
            ours = functools.partial(getattr(functional, name), images, argument, device=device)
            theirs = functools.partial(_in_pytorch, name, images, argument)
            require_agreement(name, ours(), theirs())
            yield compare(f"{name} of {' x '.join(map(str, shape))}", Work(ours), {"PyTorch": Work(theirs)})


def _in_pytorch(name: str, *arguments: object) -> np.ndarray:
    """Call PyTorch from ndarrays to an ndarray, as our side is called."""
    tensors = (torch.from_numpy(each) if isinstance(each, np.ndarray) else each for each in arguments)
    return getattr(torch.nn.functional, name)(*tensors).numpy()
