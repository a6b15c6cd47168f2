"""Pooling to a given size has PyTorch's windows."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

from tests.znicz.single_layer import assert_computes, net_of, on_opencl_in_full
from veles_lite.config import root
from veles_lite.error import UserError
from veles_lite.testing import check_layer

POOLS = {"adaptive_avg_pooling": F.adaptive_avg_pool2d, "adaptive_max_pooling": F.adaptive_max_pool2d}
SIZES = st.tuples(st.integers(1, 14), st.integers(1, 14))


def check(kind, device, shape, size):
    ties = np.random.default_rng(0).integers(-3, 4, shape)
    layer = {"type": kind, "size": size}
    assert_computes(lambda x: POOLS[kind](x.movedim(3, 1), size).movedim(1, 3), layer, device, ties)


@pytest.mark.kernels
@pytest.mark.parametrize("kind", POOLS)
def test_shrinking_and_growing(device, kind):
    check(kind, device, (2, 7, 3, 9), (3, 5))


@on_opencl_in_full
@pytest.mark.parametrize("kind", POOLS)
@given(image=SIZES, size=SIZES)
def test_sweep(device, kind, image, size):
    check(kind, device, (2, *image, 9), size)


@pytest.mark.full
@pytest.mark.parametrize("kind", POOLS)
@pytest.mark.parametrize(("image", "size"), [((13, 14), (6, 6)), ((1, 2), (7, 7)), ((12, 8), (3, 2))])
def test_with_the_sizes_compiled_in(ocl_device, kind, image, size):
    root.common.engine.specialise = "always"
    check(kind, ocl_device, (2, *image, 17), size)


@pytest.mark.parametrize("kind", POOLS)
@pytest.mark.parametrize("size", [(4, 7), 2], ids=["uneven", "even"])
def test_the_check_of_layers(kind, size):
    check_layer({"type": kind, "size": size}, (2, 10, 4, 9))


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({}, "lacks 'size'"),
        ({"size": 0}, "'size' .* at least 1"),
        ({"size": 2, "kx": 2}, "takes no keyword 'kx'"),
        ({"size": 10**12}, "is limited to"),
    ],
)
def test_refusals(settings, words):
    with pytest.raises(UserError, match=words):
        net_of({"type": "adaptive_avg_pooling", **settings}, (2, 5, 5, 3))
