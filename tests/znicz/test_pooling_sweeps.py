"""Pooling against plain loops, over geometries that PyTorch lacks. tests/functional compares with PyTorch."""

import numpy as np
import pytest
from hypothesis import given

from tests.support import Layer, assert_close, device_for
from tests.znicz.pooling_support import (
    AWKWARD,
    each_window,
    geometries,
    is_possible,
    pick_by_loop,
    pooled_shape,
    scatter_by_loop,
)
from veles_lite.config import root
from veles_lite.error import BadFormatError

SCORES = {"max_pooling": np.asarray, "maxabs_pooling": np.abs}


def noise(shape, dtype):
    return np.random.default_rng(2).standard_normal(shape).astype(dtype)


def check_max(kind, device, x, settings):
    layer = Layer(kind, device, x, **settings)
    offsets = pick_by_loop(x, settings, lambda values, _: SCORES[kind](values).argmax())
    np.testing.assert_array_equal(layer.run(), x.take(offsets), strict=True)
    np.testing.assert_array_equal(layer.forward.input_offset.mem, offsets, strict=True)
    errors = noise(offsets.shape, x.dtype)
    np.testing.assert_array_equal(layer.backward(errors).err_input, scatter_by_loop(errors, offsets, x.shape))


def check_average(device, x, settings, count_include_pad):
    layer = Layer("avg_pooling", device, x, count_include_pad=count_include_pad, **settings)
    errors = noise(pooled_shape(x.shape, settings), x.dtype)
    means, err_input = np.zeros(errors.shape), np.zeros(x.shape)
    for position, cells, padded_count in each_window(x.shape, settings):
        divisor = padded_count if count_include_pad else len(cells)
        for cell in cells:
            means[:, *position] += x[:, *cell] / divisor
            err_input[:, *cell] += errors[:, *position] / divisor
    assert_close(layer.run(), means)
    assert_close(layer.backward(errors).err_input, err_input)


@pytest.mark.parametrize("kind", SCORES)
@given(case=geometries())
def test_sweep_of_max_pooling(device, kind, case):
    check_max(kind, device, *case)


@pytest.mark.parametrize("count_include_pad", [False, True])
@given(case=geometries())
def test_sweep_of_average_pooling(device, count_include_pad, case):
    check_average(device, *case, count_include_pad)


@given(case=geometries(possible=False))
def test_sweep_of_any_geometry_is_right_or_refused(device, case):
    x, settings = case
    if is_possible(x.shape, settings):
        check_max("max_pooling", device, x, settings)
    else:
        with pytest.raises(BadFormatError, match=f"{x.shape[1]}x{x.shape[2]}"):
            Layer("max_pooling", device, x, **settings)


PLAIN = {"padding": (0, 0, 0, 0), "dilation": (1, 1), "ceil_mode": True}


@pytest.mark.parametrize(
    ("options", "shape", "dtype", "settings"),
    [
        ({"vector_width": 4}, (2, 7, 9, 7), np.float32, AWKWARD),
        ({"vector_width": 8}, (2, 8, 8, 20), np.float32, PLAIN | {"kx": 2, "ky": 2, "sliding": (2, 2)}),
        ({"vector_width": 16}, (2, 8, 10, 50), np.float32, PLAIN | {"kx": 3, "ky": 3, "sliding": (2, 2)}),
        ({"vector_width": 16}, (2, 9, 8, 3), np.float32, PLAIN | {"kx": 2, "ky": 3, "sliding": (3, 1)}),
        ({"vector_width": 16}, (2, 7, 9, 17), np.float64, AWKWARD | {"dilation": (1, 1)}),
        ({"cores": 64}, (40, 21, 20, 3), np.float32, PLAIN | {"kx": 3, "ky": 3, "sliding": (2, 2)}),
        (None, (2, 7, 9, 7), np.float32, AWKWARD),
    ],
)
def test_kernels_with_their_sizes_compiled_in(options, shape, dtype, settings):
    root.common.engine.specialise = "always"
    device, x = device_for("cpu", **options) if options else device_for("gpu"), noise(shape, dtype)
    check_max("max_pooling", device, x, settings)
    check_average(device, x, settings, count_include_pad=False)
