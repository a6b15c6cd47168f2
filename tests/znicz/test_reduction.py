import itertools

import numpy as np
import pytest

from tests.support import BACKENDS, Layer, assert_close, device_for
from tests.znicz.single_layer import assert_computes, net_of
from veles_lite.error import BadFormatError, ConfigError
from veles_lite.testing import check_layer


def in_torch(operation, axes, ties=None):
    """Return the reduction in PyTorch. It merges the axes first, since not all reductions take several."""

    def function(x):
        lines = x.movedim(axes, tuple(range(-len(axes), 0))).flatten(-len(axes))
        lines = lines.flip(-1) if ties == "last" else lines
        if operation.startswith("arg"):
            indices = getattr(lines, operation)(-1)
            return (lines.shape[-1] - 1 - indices if ties == "last" else indices) + 0 * lines.sum(-1)
        if ties:
            return getattr(lines, operation)(-1).values
        return getattr(lines, {"product": "prod", "max": "amax", "min": "amin"}.get(operation, operation))(-1)

    return function


def like_torch(device, shape, operation, axes, ties=None, **options):
    """Compare with PyTorch on values that have many ties, and for products one zero or several."""
    rng = np.random.default_rng(1)
    x = rng.integers(-9, 9, shape) / 4
    if operation == "product":
        is_zero = rng.random(shape) < 1 / np.prod([shape[axis] for axis in axes])
        x = np.where(is_zero, 0, np.exp(x / 50) * rng.choice([-1, 1], shape))
    layer = {"type": "reduce", "operation": operation, "axes": axes, "ties": ties}
    assert_computes(in_torch(operation, axes, ties), layer, device, x, **options)


@pytest.mark.kernels
@pytest.mark.parametrize(
    ("shape", "operation", "axes", "ties"),
    [
        ((2, 3, 37), "mean", (2,), None),
        ((1, 67, 17), "max", (1,), None),
        ((2, 3, 2, 2, 17), "min", (1, 3), "first"),
    ],
)
def test_like_torch(device, shape, operation, axes, ties):
    like_torch(device, shape, operation, axes, ties)


#: Cases that each need their own build run on OpenCL only in the full suite.
ON_NUMPY_UNLESS_FULL = ["numpy", *(pytest.param(name, marks=pytest.mark.full) for name in BACKENDS[1:])]


@pytest.mark.parametrize("backend", ON_NUMPY_UNLESS_FULL)
@pytest.mark.parametrize(("operation", "ties"), [("product", None), ("argmax", "last"), ("argmin", None)])
def test_products_and_indices(backend, operation, ties):
    like_torch(device_for(backend), (4, 3, 17), operation, (1,), ties)


@pytest.mark.full
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("operation", "ties"),
    [("sum", None), ("product", None), ("max", None), ("min", "first"), ("max", "last"), ("argmin", None)],
)
def test_any_axes(device, dtype, operation, ties):
    for shape in ((2, 3, 67, 19), (1, 2, 2, 4101)):
        for count in (1,) if operation.startswith("arg") else (1, 2, 3):
            for axes in itertools.combinations((1, 2, 3), count):
                if operation != "product" or np.prod([shape[axis] for axis in axes]) < 5000:
                    like_torch(device, shape, operation, axes, ties, dtype=dtype)


@pytest.mark.parametrize("shape", [(1, 4_000_037), pytest.param((1, 200_003, 17), marks=pytest.mark.full)])
def test_large_sums_are_accurate(device, shape):
    x = np.full(shape, 0.1, np.float32)
    assert_close(Layer("reduce", device, x, axes=1).run(), x[:, 0], 2e-6)


@pytest.mark.parametrize(
    ("shape", "settings"),
    [
        pytest.param((3, 37), {"operation": "argmax", "ties": "last"}, marks=pytest.mark.full),
        ((3, 37, 17), {"operation": "max"}),
    ],
)
def test_nan_wins_and_infinities_count(device, shape, settings):
    x = np.zeros(shape, np.float32)
    x[0, 3], x[0, 30], x[1], x[2, 36] = np.nan, np.inf, -np.inf, np.inf
    found = Layer("reduce", device, x, axes=1, **settings).run().reshape(3, -1)[:, 0]
    np.testing.assert_array_equal(found, [3, 36, 36] if "ties" in settings else [np.nan, -np.inf, np.inf])


@pytest.mark.parametrize(
    ("settings", "output"),
    [
        ({}, "(N,)"),
        ({"axes": (1, -2)}, "(N, 5)"),
        ({"axes": 1}, "(N, 4, 5) as NTC"),
        ({"axes": [-1], "keep_axes": True}, "(N, 3, 4, 1)"),
    ],
)
def test_shapes(settings, output):
    assert str(net_of({"type": "reduce", **settings}, (2, 3, 4, 5))["layer"].output) == output


@pytest.mark.parametrize(
    "settings",
    [
        {"operation": "sum", "axes": -1},
        {"operation": "max", "axes": 1, "keep_axes": True},
        pytest.param({"operation": "product", "axes": 1}, marks=pytest.mark.full),
        pytest.param({"operation": "argmax", "axes": -1, "ties": "last"}, marks=pytest.mark.full),
    ],
    ids=str,
)
def test_as_a_layer(settings):
    check_layer({"type": "reduce", **settings}, (3, 4, 35))


@pytest.mark.parametrize(
    ("settings", "error", "complaint"),
    [
        ({"operation": "prod"}, ConfigError, "product"),
        ({"ties": "first"}, ConfigError, "None for mean"),
        ({"operation": "argmax", "ties": "share"}, ConfigError, "'first' or 'last'"),
        ({"operation": "argmax"}, BadFormatError, "one axis"),
        ({"axes": "1"}, ConfigError, "whole number or several"),
        ({"axes": ()}, BadFormatError, "one or more"),
        ({"axes": (2, -1)}, BadFormatError, "different axes"),
        ({"axes": (0, 1)}, BadFormatError, "the batch"),
        ({"operation": "max", "ties": "first"}, BadFormatError, "only 16,777,216 indices"),
    ],
)
def test_mistakes(settings, error, complaint):
    with pytest.raises(error, match=complaint):
        net_of({"type": "reduce", **settings}, (2, 5000, 5000))


@pytest.mark.kernels
def test_cumulative_sums(device):
    assert_computes(lambda x: x.cumsum(1), {"type": "cumulative_sum", "axis": 1}, device, (1, 131, 17))


def test_a_cumulative_sum_as_a_layer():
    check_layer({"type": "cumulative_sum", "axis": 1, "exclusive": True, "reverse": True}, (3, 4, 35))
