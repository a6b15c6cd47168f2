"""Pooling and convolution as plain functions, with the arguments of ``torch.nn.functional``.

They run the units of `veles_lite.znicz`. An ndarray in gives an ndarray out; an `Array` in gives an Array
that stays on the device, and the call does not wait for it.
"""

from veles_lite.functional.caches import clear_cache
from veles_lite.functional.conv import Conv2D, conv2d, conv2d_backward
from veles_lite.functional.pooling import (
    AvgPool2D,
    GlobalAvgPool2D,
    MaxPool2D,
    avg_pool2d,
    avg_pool2d_backward,
    global_avg_pool2d,
    global_avg_pool2d_backward,
    max_pool2d,
    max_pool2d_backward,
)

__all__ = [
    "AvgPool2D",
    "Conv2D",
    "GlobalAvgPool2D",
    "MaxPool2D",
    "avg_pool2d",
    "avg_pool2d_backward",
    "clear_cache",
    "conv2d",
    "conv2d_backward",
    "global_avg_pool2d",
    "global_avg_pool2d_backward",
    "max_pool2d",
    "max_pool2d_backward",
]
