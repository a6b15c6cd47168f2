"""What goes into a call and comes out of it: Arrays, layouts, devices, objects and mistakes."""

import concurrent.futures

import numpy as np
import pytest

from tests.support import assert_close, device_for
from veles_lite import functional as F
from veles_lite.config import root
from veles_lite.error import BadFormatError, ConfigError, DeviceNotFoundError
from veles_lite.memory import Array

X = np.zeros((1, 2, 4, 4), np.float32)
W = np.zeros((3, 2, 3, 3), np.float32)


def blocks(x):
    """NCHW images as their 2 by 2 blocks, along the axes 3 and 5."""
    return x.reshape(*x.shape[:2], -1, 2, x.shape[3] // 2, 2)


@pytest.mark.kernels
@pytest.mark.parametrize("shape", [(2, 3, 4, 6), (1, 9, 6, 6), (1, 41, 2, 6)])
def test_layouts_and_indices(device, shape, rng):
    x = rng.standard_normal(shape, np.float32)
    values, indices = F.max_pool2d(x, (1, 2), return_indices=True, device=device)
    np.testing.assert_array_equal(values, np.maximum(x[..., ::2], x[..., 1::2]), strict=True)
    lefts = np.arange(0, shape[2] * shape[3], 2).reshape(shape[2], -1)
    np.testing.assert_array_equal(indices, lefts + (x[..., 1::2] > x[..., ::2]), strict=True)


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_arrays_stay_on_the_device_and_results_are_not_reused(device, layout, rng):
    xs = [rng.standard_normal((2, 4, 4, 4), np.float32) for _ in range(3)]
    arrays = [Array(x.copy()) for x in xs]
    for operands in (xs, arrays):
        results = [F.avg_pool2d(x, 1, layout=layout, device=device) for x in operands]
        for x, operand, result in zip(xs, operands, results, strict=True):
            assert type(result) is type(operand)
            np.testing.assert_array_equal(result, x)
            np.testing.assert_array_equal(operand, x)
    if device.backend == "ocl":
        assert F.max_pool2d(results[0], 2).device is device


def test_strided_and_read_only_input(device, rng):
    x = rng.standard_normal((6, 8, 3, 2), np.float32).T[:, ::-1, ::2]
    x.flags.writeable = False
    result = F.max_pool2d(x, 2, device=device)
    np.testing.assert_array_equal(result, blocks(x).max(axis=(3, 5)))
    assert result.flags.writeable and result.flags.c_contiguous


def test_padding_for_each_side(device, rng):
    x, weight = rng.standard_normal((2, 3, 5, 6), np.float32), rng.standard_normal((3, 3, 3, 3), np.float32)
    sides = (0, 2), (1, 0)
    padded = np.pad(x, ((0, 0), (0, 0), *sides))
    assert_close(F.avg_pool2d(x, 3, 1, sides, device=device), F.avg_pool2d(padded, 3, 1, device="numpy"))
    assert_close(F.conv2d(x, weight, padding=sides, device=device), F.conv2d(padded, weight, device="numpy"))


def test_dilated_averages(device, rng):
    x = rng.standard_normal((2, 3, 5, 6), np.float32)
    assert_close(F.avg_pool2d(x, (1, 2), 1, dilation=(1, 3), device=device), (x[..., :3] + x[..., 3:]) / 2)


def test_half_precision_operands(device, rng):
    operands = rng.standard_normal((2, 3, 5, 6), np.float32), rng.standard_normal((3, 3, 3, 3), np.float32)
    rounded = (operand.astype(np.float16).astype(np.float64) for operand in operands)
    result = F.conv2d(*operands, input_precision="float16", device=device)
    assert_close(result, F.conv2d(*rounded, device="numpy"), 1e-5)


@pytest.mark.parametrize(
    ("kind", "name", "settings"),
    [
        (F.MaxPool2D, "max_pool2d", {"kernel_size": 3, "stride": 2}),
        (F.AvgPool2D, "avg_pool2d", {"kernel_size": 3, "padding": 1}),
        (F.GlobalAvgPool2D, "global_avg_pool2d", {}),
        (F.Conv2D, "conv2d", {"padding": 1}),
    ],
)
def test_an_object_serves_many_inputs_and_remembers_the_last(device, kind, name, settings, rng):
    operation = kind(device=device, **settings)
    with pytest.raises(ConfigError, match="call forward first"):
        operation.backward(X)
    for height in (5, 5, 7):
        shapes = [(2, 3, height, 6), (3, 3, 3, 3), (3,)][: 3 if kind is F.Conv2D else 1]
        operands = [rng.standard_normal(shape, np.float32) for shape in shapes]
        output = operation.forward(*operands)
        assert_close(output, getattr(F, name)(*operands, device="numpy", **settings))
        gradients = operation.backward(output)
        expected = getattr(F, f"{name}_backward")(output, *operands, device="numpy", **settings)
        for found, wanted in zip(gradients, expected, strict=True):
            assert_close(found, wanted)


def test_a_changed_weight_is_seen(device, rng):
    x, weight = Array(rng.standard_normal((2, 3, 5, 6), np.float32)), Array(np.ones((3, 3, 3, 3), np.float32))
    first = F.conv2d(x, weight, device=device)
    weight.assign(2)
    assert_close(F.conv2d(x, weight, device=device), 2 * first.mem)


def test_devices_by_name():
    spec = device_for("cpu").spec
    assert F.max_pool2d(Array(X.copy()), 2, device="numpy").device is None
    for name in (None, "ocl", f"ocl:{spec}"):
        assert F.max_pool2d(Array(X.copy()), 2, device=name).device.spec == spec
    root.common.engine.backend = "numpy"
    assert F.max_pool2d(Array(X.copy()), 2).device is None


def test_threads_do_not_mix_their_operands(device):
    def total(value):
        return F.avg_pool2d(X + value, 2, device=device).mean()

    with concurrent.futures.ThreadPoolExecutor(4) as threads:
        assert list(threads.map(total, range(200))) == list(range(200))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: F.max_pool2d(X.astype(np.float16), 2), BadFormatError, "not float16"),
        (lambda: F.max_pool2d(Array(X.astype(np.uint8)), 2), BadFormatError, "not uint8"),
        (lambda: F.max_pool2d(X[0, 0], 2), BadFormatError, r"NCHW or CHW.*\(4, 4\)"),
        (lambda: F.max_pool2d(X[:0], 2), BadFormatError, r"empty.*\(0, 2, 4, 4\)"),
        (lambda: F.max_pool2d(Array(), 2), BadFormatError, "empty"),
        (lambda: F.max_pool2d(np.broadcast_to(X[0, 0, 0, 0], (2**11,) * 3), 2), BadFormatError, "limit"),
        (lambda: F.max_pool2d(X, 0), BadFormatError, "'kernel_size' of max_pool2d"),
        (lambda: F.max_pool2d(X, 2, stride=(1, 2, 3)), BadFormatError, "'stride'"),
        (lambda: F.max_pool2d(X, 2, padding=(1, -1)), BadFormatError, "'padding'"),
        (lambda: F.max_pool2d(X, 2, padding=2), BadFormatError, "only padding"),
        (lambda: F.max_pool2d(X, 2, layout="NWHC"), BadFormatError, "'NCHW' or 'NHWC'"),
        (lambda: F.avg_pool2d(X, 2, divisor_override=0), BadFormatError, "'divisor_override'"),
        (lambda: F.avg_pool2d_backward(X, X, 2), BadFormatError, r"\(1, 2, 4, 4\).*\(1, 2, 2, 2\)"),
        (lambda: F.max_pool2d_backward(X.astype(float), X, 1), BadFormatError, "a float64 grad_output"),
        (lambda: F.conv2d(X, W[:, :1]), BadFormatError, r"\(3, 1, 3, 3\) for 2 input channels"),
        (lambda: F.conv2d(X, W[:, :1], groups=2), BadFormatError, "groups"),
        (lambda: F.conv2d(X, W, W[0, 0, 0, :2]), BadFormatError, r"'bias'.*\(3,\), not \(2,\)"),
        (lambda: F.conv2d(X[..., :2, :2], W), BadFormatError, "conv2d"),
        (lambda: F.conv2d(X, W, padding="sane"), BadFormatError, "Did you mean 'same'"),
        (lambda: F.conv2d(X, W, input_precision="half"), ConfigError, "'input_precision'"),
        (lambda: F.Conv2D().backward(X, X), BadFormatError, "both"),
        (lambda: F.max_pool2d(X, 2, device="cuda"), ConfigError, "'cuda'"),
        (lambda: F.max_pool2d(X, 2, device=0), ConfigError, "A device is"),
        (lambda: F.max_pool2d(X, 2, device="ocl:9:9"), DeviceNotFoundError, "9:9"),
        (lambda: F.max_pool2d(X, 2, stream=1), ConfigError, r"device.stream\(\)"),
        (lambda: F.max_pool2d(X, 2, device="numpy", stream=device_for("cpu")), ConfigError, "belongs to"),
    ],
)
def test_mistakes_are_named_and_leave_no_harm(call, error, message):
    with pytest.raises(error, match=message):
        call()
    assert F.max_pool2d(X + 1, 2).tolist() == np.ones((1, 2, 2, 2)).tolist()
