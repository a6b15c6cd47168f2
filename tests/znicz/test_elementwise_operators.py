"""Imported elementwise operators have PyTorch's values and gradients, even at their kinks."""

import ml_dtypes
import numpy as np
import pytest
import torch
from torch.nn import functional as F

from tests.support import assert_close
from veles_lite.error import BadFormatError
from veles_lite.importing.builder.trials import build

KINKS = np.float64([[-7.5, -3, -2.5, -1, -0.5, 0, 0.3, 0.5, 1, 1.5, 2.5, 3, 6]])


def net_of(read, *arrays, dtype=np.float64):
    def whole(graph):
        inputs = [
            graph.input(f"x{n}", (graph.batch_size, *x.shape[1:]), x.dtype) for n, x in enumerate(arrays)
        ]
        graph.output("y", read(graph, *inputs))

    return build(whole, {f"x{n}": x.shape[1:] for n, x in enumerate(arrays)}, dtype=dtype)


def assert_like(function, read, *arrays):
    net, leaves = net_of(read, *arrays), [torch.tensor(x, requires_grad=True) for x in arrays]
    expected = function(*leaves)
    assert_close(net.run(*arrays, device="numpy"), expected.detach(), 1e-7)
    found = net._gradients(arrays, np.ones(expected.shape), "numpy", False, of_inputs=True)
    for index, gradient in enumerate(torch.autograd.grad(expected.sum(), leaves)):
        assert_close(found[f"x{index}"], gradient, 1e-7)


@pytest.mark.parametrize(
    ("operator", "attributes", "function"),
    [
        *(
            (name, {}, getattr(torch, name.lower()))
            for name in ("Abs", "Sign", "Floor", "Ceil", "Round", "Tanh")
        ),
        *((name, {}, getattr(F, name.lower())) for name in ("Relu", "Selu", "HardSwish", "Softsign", "Gelu")),
        ("LeakyRelu", {}, F.leaky_relu),
        ("Elu", {"alpha": 0.3}, lambda x: F.elu(x, 0.3)),
        ("Celu", {"alpha": 2.0}, lambda x: F.celu(x, 2.0)),
        ("Gelu", {"approximate": "tanh"}, lambda x: F.gelu(x, approximate="tanh")),
        ("HardSigmoid", {"alpha": 1 / 6}, F.hardsigmoid),
        ("HardSigmoid", {"alpha": 0.5}, lambda x: F.hardtanh(x / 2 + 0.5, 0, 1)),
        ("Swish", {}, F.silu),
        ("ThresholdedRelu", {}, lambda x: F.threshold(x, 1, 0)),
        ("Shrink", {"bias": 0.5}, F.softshrink),
        ("Shrink", {}, F.hardshrink),
        ("Clip", {"min": -1.0, "max": 3.0}, lambda x: x.clamp(-1, 3)),
        ("Clip", {"min": 1.0, "max": -1.0}, lambda x: x.clamp(1, -1)),
        ("Clip", {"max": 0.0}, lambda x: x.clamp(max=0)),
    ],
)
def test_of_one_input(operator, attributes, function):
    assert_like(function, lambda graph, x: graph.node(operator, x, **attributes), KINKS)


@pytest.mark.parametrize(
    ("operator", "attributes", "function"),
    [
        ("Min", {}, torch.minimum),
        ("Max", {}, torch.maximum),
        ("Mean", {}, lambda a, b: (a + b) / 2),
        ("Mod", {}, torch.remainder),
        ("Mod", {"fmod": 1}, torch.fmod),
        ("PRelu", {}, lambda a, b: torch.where(a > 0, a, a * b)),
    ],
)
def test_of_two_inputs(operator, attributes, function):
    a, b = KINKS[:, :, None], KINKS[KINKS != 0][None, None]
    assert_like(function, lambda graph, *inputs: graph.node(operator, *inputs, **attributes), a, b)


def test_whole_numbers_are_divided_toward_zero(device):
    a, b = np.arange(-40, 41).reshape(1, -1, 1) * 3**7, np.array([[[-81, -7, 3, 41, 3**7]]])
    net = net_of(lambda graph, *inputs: graph.node("Div", *inputs), a, b, dtype=np.float32)
    np.testing.assert_array_equal(net.run(a, b, device=device), np.trunc(a / b))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_cast_to_float16_rounds_as_numpy_does(device, dtype):
    halves = np.arange(0x7C01, dtype=np.uint16).view(np.float16).astype(dtype)
    ties = (halves[1:] + halves[:-1]) / 2
    x = np.concatenate(
        [halves, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), [65519, 65520, 1e38]]
    )
    x = np.append(np.concatenate([x, -x]), np.nan).astype(dtype)[None]
    net = net_of(lambda graph, x: graph.node("Cast", x, to=np.float16), x, dtype=dtype)
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(net.run(x, device=device), x.astype(np.float16))


@pytest.mark.parametrize("to", [np.int64, bool])
def test_casts_to_whole_numbers_and_truths(to):
    net = net_of(lambda graph, x: graph.node("Cast", x, to=to), KINKS)
    np.testing.assert_array_equal(net.run(KINKS, device="numpy"), KINKS.astype(to))


@pytest.mark.parametrize(
    ("dtype", "operator", "others", "attributes", "message"),
    [
        ("u1", "Add", [np.uint8(1)], {}, "Add of uint8, which may wrap around"),
        ("i2", "Neg", [], {}, "Neg of int16"),
        ("i8", "Pow", [-1], {}, "Pow of int64, unless"),
        ("i8", "Erf", [], {}, "Erf of int64"),
        ("i8", "Cast", [], {"to": np.uint8}, "Cast from int64 to uint8"),
        ("f4", "Cast", [], {"to": ml_dtypes.float8_e5m2}, "Cast to float8_e5m2"),
        ("i8", "Mul", [2**31 - 1], {}, "Mul with the whole number 2147483647, near which"),
        ("f4", "Cast", [], {"to": np.complex64}, "Cast to complex64"),
        ("f4", "Gelu", [], {"approximate": "fast"}, "Gelu with approximate='fast'"),
        ("f4", "Elu", [], {"beta": 1.0}, "Elu with the attribute 'beta'"),
        ("f4", "Elu", [2.0], {}, "Elu .too many"),
    ],
)
def test_what_would_not_be_exact_is_refused(dtype, operator, others, attributes, message):
    def read(graph, x):
        with graph.reading(operator, "here"):
            return graph.node(operator, x, *others, **attributes)
        return x  # `reading` collects a refusal instead of raising it, and `build` reports it at the end.

    with pytest.raises(BadFormatError, match=message):
        net_of(read, np.ones((1, 3), dtype), dtype=np.float32)
