"""What an expression refuses, its spare rows, and the exactness of the functions that we write ourselves."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support import Layer, assert_close, device_for
from veles_lite.error import BadFormatError, ConfigError
from veles_lite.net import Net
from veles_lite.testing import check_layer
from veles_lite.znicz.activation_functions import Activation


def net_of(formula, shapes=(3,), **parameters):
    inputs = list(shapes) if isinstance(shapes, dict) else ["input"]
    layer = {
        "type": "expression",
        "name": "f",
        "inputs": inputs,
        "formula": formula,
        "parameters": parameters,
    }
    return Net.from_layers([layer], shapes)


@pytest.mark.parametrize(
    ("formula", "position", "cause"),
    [
        ("x * (1 + x", 5, "never closed"),
        ("x +", 4, "its end"),
        ("  x * * 2", 7, "invalid syntax"),
        ("x * sigmod(x)", 5, "no function 'sigmod'. Did you mean 'sigmoid'"),
        ("x *\n gian", 6, "'gian' is no input or parameter"),
        ("x + x1", 5, "'x1' is no input"),
        ("x * tanh", 5, r"as in tanh\(x\)"),
        ("1 + max(x)", 5, "max takes 2 arguments, not 1"),
        ("x ^ 2", 2, r"the operators are \+ - \* / \*\*"),
        ("x × 2", 3, "no such character"),
        ("x # + 1", 3, "no such character"),
        ("x * 1e999", 5, "too large"),
        ("0 < x < 1", 1, "only numbers, names"),
        ("x + __import__('os').getpid()", 5, "only numbers, names"),
        ("x + exp(x=x)", 5, "only numbers, names"),
        ("x + 'a'", 5, "only numbers, names"),
        ("x + True", 5, "only numbers, names"),
        ("sin(" * 70 + "x" + ")" * 70, 257, "nested more than 64 deep"),
        ("-" * 1900 + "x", r"\d+", "nested more than 64 deep"),
        ("(" * 900 + "x" + ")" * 900, r"\d+", "nested"),
        ("x" + " " * 10**6, 2001, "longer than 2,000 characters"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_fault_is_refused_with_its_position(formula, position, cause):
    with pytest.raises(ConfigError, match=f"Expression 'f' is wrong at character {position} .*{cause}"):
        net_of(formula)


@given(st.lists(st.sampled_from([*"x01.()+-*/<=!,e_[:'\\ \0", "**", "if", "else", "exp", "max", "lambda"])))
def test_any_text_runs_or_is_refused(words):
    try:
        net = net_of("x + " + "".join(words))
    except ConfigError:
        return
    assert net.run(np.ones((2, 3)), device="numpy").shape == (2, 3)


def test_functions_that_repeat_their_argument_nest_without_growing(rng):
    net, x = net_of("gelu(silu(" * 30 + "x" + "))" * 30), 100 + rng.random((2, 3))
    assert_close(net._gradients([x], x, "numpy", False, of_inputs=True)["input"], x, 1e-5)


@pytest.mark.parametrize(
    ("formula", "parameters", "message"),
    [
        (3, {}, "must be text"),
        ("x", {"gain": 1}, "does not use 'gain'"),
        ("2 * gain", {"gain": 1}, "does not use 'x0'"),
        *(
            (f"x * {name}", {name: 1}, "that name is taken")
            for name in ("output", "run", "learning_rate", "exp")
        ),
        *(("x", {name: 1}, "a name such as") for name in ("x1", "a b", "_a", "a_", "if", "gradient_a", "é")),
        *(("x * a", {"a": start}, "starts from a number") for start in ("1", math.nan, [[1]], None)),
        ("x * a", {"a": [1, 2]}, "2 values, for 3 channels"),
        ("x", {f"p{n}": 1 for n in range(32)}, "32 inputs and parameters at most"),
    ],
)
def test_bad_parameters(formula, parameters, message):
    with pytest.raises((ConfigError, BadFormatError), match=message):
        net_of(formula, **parameters)


def test_parameters_start_as_given():
    state = net_of("x * weights + b", weights=2, b=[1, 2, 3]).state_dict()
    assert {key: value.tolist() for key, value in state.items()} == {"f/weights": [2] * 3, "f/b": [1, 2, 3]}


def test_inputs_that_do_not_broadcast_are_named():
    with pytest.raises(
        BadFormatError, match=r"equal or 1, but 'a' gives \(N, 4, 4, 3\).* 'b' gives \(N, 4\)"
    ):
        net_of("x0 * x1", {"a": (4, 4, 3), "b": (4,)})


@pytest.mark.kernels
@pytest.mark.parametrize(
    "shapes", [[(3, 2, 3, 19), (3, 19), (3, 2, 3)], [(3, 5, 7), (3, 1, 7), (3, 5, 1)], [(1, 1)] * 3]
)
def test_broadcasts_and_their_sums(shapes):
    check_layer(
        {"type": "expression", "formula": "x0 * x1 * gain + x2 * x0", "parameters": {"gain": 1}}, shapes
    )


def test_spare_rows_stay_finite_whatever_the_formula(device):
    x = np.float32([[1] * 5, [2] * 5, [0] * 5, [np.nan] * 5])
    layer = Layer("expression", device, x, {"batch_size": 2}, formula="gain / x", parameters={"gain": 2})
    np.testing.assert_array_equal(layer.run()[:, 0], [2, 1, 0, 0])
    back = layer.backward(np.ones_like(x))
    np.testing.assert_array_equal(back.err_input.mem[:, -1], [-2, -0.5, 0, 0])
    np.testing.assert_array_equal(back.gradient_gain, [1.5] * 5)


@pytest.mark.parametrize(
    ("function", "reach", "ulps"), [("exp", 86, 3), ("tanh", 12, 8), ("erf", 5, 6), ("erfc", 3, 16)]
)
def test_our_own_vector_functions_are_good_to_a_few_last_places(function, reach, ulps):
    x = np.float32([np.linspace(-reach, reach, 20_000), np.geomspace(1e-20, reach, 20_000)])
    found = net_of(f"{function}(x)", (20_000,)).run(x, device=device_for("cpu"))
    np.testing.assert_allclose(found, np.vectorize(getattr(math, function))(x.astype(float)), ulps * 2.0**-23)


def test_the_ends_of_exp(ocl_device):
    x = np.float32([[-np.inf, -1e30, -200, 0, 88.7, 88.8, 1e30, np.inf, np.nan]])
    expected = [[0, 0, 0, 1, math.exp(x[0, 4]), np.inf, np.inf, np.inf, np.nan]]
    np.testing.assert_allclose(net_of("exp(x)", (9,)).run(x, device=ocl_device), expected, 1e-6)


def test_an_alias_fuses_too():
    assert Activation.fused("str") == Activation("relu")
