"""Values, indices and gradients against PyTorch, called with the same arguments."""

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from tests.support import assert_close
from veles_lite import functional
from veles_lite.error import BadFormatError

CHANNELS = st.sampled_from([1, 3, 7, 17, 50])
LAYOUTS = st.sampled_from(["NCHW", "NHWC"])
GENERATORS = st.integers(0, 2**32).map(np.random.default_rng)


def pair(rng, low, high):
    return tuple(map(int, rng.integers(low, np.add(high, 1), 2)))


def in_layout(array, layout):
    return np.moveaxis(array, -3, -1) if layout == "NHWC" and array.ndim > 2 else array


def by_torch(name, operands, settings):
    """The output, the indices if any, a random upstream gradient, and the operands' gradients."""
    import torch

    leaves = [torch.tensor(operand, requires_grad=True) for operand in operands]
    if name == "global_avg_pool2d":
        result = leaves[0].mean(dim=(-2, -1))
    else:
        result = getattr(torch.nn.functional, name)(*leaves, **settings)
    output, indices = (result[0], result[1].numpy()) if isinstance(result, tuple) else (result, None)
    errors = np.random.default_rng(3).standard_normal(output.shape).astype(operands[0].dtype)
    gradients = torch.autograd.grad(output, leaves, torch.tensor(errors))
    return output.detach().numpy(), indices, errors, [gradient.numpy() for gradient in gradients]


def assert_same(actual, expected):
    np.testing.assert_array_equal(actual, expected, strict=True)


def check(name, device, layout, x, *parameters, **settings):
    output, indices, errors, (dx, *others) = by_torch(name, (x, *parameters), settings)
    compare = assert_same if name == "max_pool2d" else assert_close
    operands = in_layout(x, layout), *parameters
    settings |= {"layout": layout, "device": device}

    result = getattr(functional, name)(*operands, **settings)
    if indices is not None:
        result, found_indices = result
        assert_same(found_indices, in_layout(indices, layout))
    assert result.dtype == x.dtype
    compare(result, in_layout(output, layout))

    gradients = getattr(functional, f"{name}_backward")(in_layout(errors, layout), *operands, **settings)
    expected = [in_layout(dx, layout), *others, None][: 3 if parameters else 1]
    for found, wanted in zip(gradients if parameters else [gradients], expected, strict=True):
        if wanted is None:
            assert found is None
        else:
            compare(found, wanted)


def random_pooling(rng, channels):
    kernel = pair(rng, 1, 5)
    settings = {
        "kernel_size": kernel,
        "stride": pair(rng, 1, 4),
        "padding": pair(rng, 0, np.array(kernel) // 2),
        "ceil_mode": bool(rng.integers(2)),
    }
    shape = (rng.integers(1, 4), channels, *pair(rng, kernel, 14))
    return (rng.integers(-40, 41, shape) / 7).astype(np.float32), settings


@given(rng=GENERATORS, channels=CHANNELS, layout=LAYOUTS)
def test_sweep_of_max_pool2d(device, rng, channels, layout):
    x, settings = random_pooling(rng, channels)
    dilation = pair(rng, 1, 3)
    assume(all(np.multiply(dilation, np.subtract(settings["kernel_size"], 1)) < x.shape[2:]))
    check("max_pool2d", device, layout, x, dilation=dilation, return_indices=True, **settings)


@given(rng=GENERATORS, channels=CHANNELS, layout=LAYOUTS)
def test_sweep_of_avg_pool2d(device, rng, channels, layout):
    x, settings = random_pooling(rng, channels)
    settings |= {"count_include_pad": bool(rng.integers(2)), "divisor_override": rng.choice([None] * 3 + [5])}
    check("avg_pool2d", device, layout, x, **settings)


@given(rng=GENERATORS, channels=CHANNELS, layout=LAYOUTS)
def test_sweep_of_global_avg_pool2d(device, rng, channels, layout):
    check("global_avg_pool2d", device, layout, random_pooling(rng, channels)[0])


@given(rng=GENERATORS, channels=CHANNELS, layout=LAYOUTS)
def test_sweep_of_conv2d(device, rng, channels, layout):
    kernel, dilation, groups = pair(rng, 1, 4), pair(rng, 1, 2), int(rng.choice([1, 1, channels]))
    size = pair(rng, np.multiply(kernel, dilation), 11)
    filters = groups * int(rng.integers(1, 3)) if groups > 1 else int(rng.choice([1, 3, 7, 17]))
    shapes = [(2, channels, *size), (filters, channels // groups, *kernel), (filters,)]
    operands = [rng.standard_normal(shape, np.float32) for shape in shapes[: rng.integers(2, 4)]]
    settings = {"stride": pair(rng, 1, 3), "padding": pair(rng, 0, 2), "dilation": dilation, "groups": groups}
    check("conv2d", device, layout, *operands, **settings)


@pytest.mark.parametrize(
    ("shape", "settings"),
    [
        ((4, 1, 28, 28), {"kernel_size": 5, "padding": 2, "stride": 1}),
        ((4, 1, 32, 17), {"kernel_size": 2, "padding": 0, "stride": 1}),
        ((4, 3, 32, 17), {"kernel_size": 6, "padding": (3, 1), "stride": (2, 3), "dilation": (2, 3)}),
        ((3, 9, 8), {"kernel_size": [3], "stride": []}),
    ],
)
@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_known_hard_cases_of_max_pool2d(device, shape, settings, layout, rng):
    x = rng.standard_normal(shape, np.float32)
    check("max_pool2d", device, layout, x, **settings)
    check("max_pool2d", device, layout, x, return_indices=True, **settings)


def test_nan_and_infinity_pick_the_same_indices(device, rng):
    x = rng.choice(np.array([np.nan, -np.inf, -np.inf, -np.inf, 1], np.float32), (2, 3, 9, 9))
    check("max_pool2d", device, "NCHW", x, kernel_size=2, stride=1, padding=1, return_indices=True)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("padding", ["same", "valid"])
def test_named_paddings_in_float64_without_a_batch_axis(device, padding, rng):
    x, weight = rng.standard_normal((6, 9, 8)), rng.standard_normal((4, 3, 2, 3))
    check("conv2d", device, "NCHW", x, weight, padding=padding, groups=2)


def test_both_refuse_a_window_larger_than_the_input(device):
    x = np.zeros((1, 1, 5, 5), np.float32)
    with pytest.raises(RuntimeError, match="too small"):
        by_torch("max_pool2d", [x], {"kernel_size": 20})
    with pytest.raises(BadFormatError, match=r"max_pool2d.*5x5.*20"):
        functional.max_pool2d(x, 20, device=device)
