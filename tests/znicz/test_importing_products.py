"""Importing matrix products in all their spellings."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.znicz.importing_support import assert_imports, by_onnxruntime, fewer_examples, imported
from veles_lite.error import BadFormatError


def with_linear(operator, *inputs, **attributes):
    if operator != "Linear":
        return by_onnxruntime(operator, *inputs, **attributes)
    x, weight, *bias = inputs
    return x @ weight.T + sum(bias)


def doubled(node, x):
    """Return twice `x`, so that an operand is computed from a parameter instead of being one."""
    return node("Add", x, x)


@pytest.mark.parametrize(("shape", "kind"), [((5,), "all2all"), ((4, 5), "dense"), ((6, 7, 3), "dense")])
def test_constant_weights_make_a_dense_layer(shape, kind):
    def matmul(node, x, w, b):
        return node("Add", node("MatMul", x, w), b)

    def linear(node, x, w, b):
        return node("Linear", x, w, b)

    assert assert_imports(matmul, {"x": shape}, {"w": (shape[-1], 2), "b": (2,)}) == [kind]
    assert assert_imports(linear, {"x": shape}, {"w": (2, shape[-1]), "b": (2,)}, with_linear) == [kind]


def test_a_flattened_image_reorders_the_weights():
    def program(node, x, filters, w):
        return node("Gemm", node("Flatten", node("Conv", x, filters)), w, transB=1)

    types = assert_imports(program, {"x": (3, 5, 6)}, {"filters": (4, 3, 3, 3), "w": (2, 48)})
    assert types == ["conv", "all2all"]


def test_computed_weights_and_biases_still_learn():
    def of_bias(node, x, w, b):
        return node("Linear", x, w, doubled(node, b))

    def of_weights(node, x, w, b):
        return node("Linear", x, doubled(node, w), b)

    def of_factors(node, x, u, v):
        return node("Linear", x, node("MatMul", u, v))

    for shape in [(5,), (4, 5)]:
        assert "matmul" not in assert_imports(of_bias, {"x": shape}, {"w": (2, 5), "b": (2,)}, with_linear)
        assert "matmul" in assert_imports(of_weights, {"x": shape}, {"w": (2, 5), "b": (2,)}, with_linear)
        assert_imports(of_factors, {"x": shape}, {"u": (3, 2), "v": (2, 5)}, with_linear)


def test_a_fixed_part_does_not_learn_with_the_other():
    fixed = np.float32([[1, 2], [3, 4]])
    assert_imports(lambda node, x, w: node("Gemm", x, w, fixed[0]), {"x": (2,)}, {"w": (2, 2)})
    assert_imports(lambda node, x, b: node("Gemm", x, fixed, b), {"x": (2,)}, {"b": (2,)})


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ((4, 5), (5, 6)),
        ((2, 4, 5), (1, 5, 6)),
        ((1, 3, 4, 5), (2, 1, 5, 1)),
        ((1, 5), (5, 2)),
    ],
)
def test_two_inputs(a, b):
    assert "matmul" in assert_imports(lambda node, a, b: node("MatMul", a, b), {"a": a, "b": b})


@pytest.mark.parametrize(
    ("x", "w", "is_left"),
    [
        ((5,), (5,), False),
        ((4, 5), (5,), False),
        ((4, 5), (4,), True),
        ((4, 5), (2, 4), True),
        ((4, 5), (1, 5, 2), False),
        ((2, 4, 5), (2, 5, 3), False),
        ((1, 4, 5), (2, 3, 4), True),
    ],
)
def test_a_parameter_of_any_rank_on_either_side(x, w, is_left):
    assert_imports(lambda node, x, w: node("MatMul", *((w, x) if is_left else (x, w))), {"x": x}, {"w": w})


@pytest.mark.parametrize(("a", "b"), [((2, 4, 1), (1, 1, 3)), ((2, 1, 5), (2, 5, 1))], ids=["outer", "inner"])
def test_products_of_lines_are_elementwise(a, b):
    assert "matmul" not in assert_imports(lambda node, a, b: node("MatMul", a, b), {"a": a, "b": b})


def test_a_product_of_constants_is_one():
    u = np.arange(6, dtype=np.float32).reshape(3, 2)
    assert assert_imports(lambda node, x: node("MatMul", x, node("MatMul", u, u.T)), {"x": (3,)}) == [
        "all2all"
    ]


def test_a_batch_among_the_rows_or_the_columns():
    def rows(node, x, w):
        return node("Transpose", node("MatMul", x, w), perm=[1, 0, 2])

    def columns(node, x, w):
        return node("Transpose", node("MatMul", w, node("Transpose", x)))

    assert_imports(rows, {"x": (5,)}, {"w": (2, 5, 4)})
    assert_imports(columns, {"x": (5,)}, {"w": (2, 4, 5)})
    assert assert_imports(columns, {"x": (5,)}, {"w": (4, 5)}) == ["all2all"]


def test_a_transposed_operand_is_not_moved():
    def program(node, q, k):
        q, k = (node("Reshape", x, [-1, 4, 3]) for x in (q, k))  # Heads share an axis with the batch.
        return node("Reshape", node("MatMul", q, node("Transpose", k, perm=[0, 2, 1])), [-1, 6, 4, 4])

    assert assert_imports(program, {"q": (6, 4, 3), "k": (6, 4, 3)}) == ["matmul"]


@pytest.mark.parametrize("c", [None, (), (1,), (4,), (1, 4)])
@pytest.mark.parametrize("settings", [{}, {"transB": 1}, {"transA": 1, "alpha": 0.5, "beta": -2.0}], ids=str)
def test_gemm(c, settings):
    def program(node, x, w, **c):
        return node("Gemm", node("Transpose", x) if "transA" in settings else x, w, *c.values(), **settings)

    w = (4, 5) if "transB" in settings else (5, 4)
    assert_imports(program, {"x": (5,)}, {"w": w} | ({} if c is None else {"c": c}))


@pytest.mark.parametrize("c", [(1,), (4,)])
def test_gemm_adds_another_input(c):
    assert_imports(lambda node, x, c, w: node("Gemm", x, w, c), {"x": (5,), "c": c}, {"w": (5, 4)})


@pytest.mark.parametrize(
    ("equation", "inputs", "parameters"),
    [
        ("bhid,bhjd->bhij", [(2, 4, 3), (2, 5, 3)], []),
        ("b h i j, b j h d -> b i h d", [(2, 4, 5), (5, 2, 3)], []),
        ("bhwc,hkc->bhwk", [(2, 4, 3)], [(2, 5, 3)]),
        ("bchw,oc->bohw", [(3, 4, 5)], [(2, 3)]),
        ("...ij,...jk", [(2, 4, 3), (1, 3, 5)], []),
        ("...i,ij->...j", [(2, 3)], [(3, 4)]),
        ("bi,bj->bij", [(3,), (4,)], []),
        ("bi,bi->b", [(3,), (3,)], []),
        ("bij->bji", [(3, 4)], []),
        ("ajZ->aZ", [(3, 4)], []),
        ("acb", [(3, 4)], []),
        ("...ii->...i", [(3, 3)], []),
        ("bi,bj,oij->bo", [(3,), (4,)], [(2, 3, 4)]),
    ],
)
def test_einsum(equation, inputs, parameters):
    inputs, parameters = (
        {f"{n}{i}": s for i, s in enumerate(x)} for n, x in (("x", inputs), ("w", parameters))
    )
    assert_imports(lambda node, **all: node("Einsum", *all.values(), equation=equation), inputs, parameters)


@fewer_examples
@given(data=st.data(), is_parameter=st.booleans())
def test_einsum_sweep(data, is_parameter):
    def some(labels):
        return "".join(data.draw(st.lists(st.sampled_from(labels), unique=True, min_size=1, max_size=4)))

    first, second = some("ijkl"), some("ijkl")
    sizes = dict(zip("ijkl", data.draw(st.permutations([1, 2, 3, 4])), strict=True))
    equation = f"b{first},{'' if is_parameter else 'b'}{second}->b{some(first + second)}"
    a, b = (tuple(data.draw(st.sampled_from([sizes[n]] * 4 + [1])) for n in term) for term in (first, second))
    assert_imports(
        lambda node, a, b: node("Einsum", a, b, equation=equation),
        *(({"a": a}, {"b": b}) if is_parameter else ({"a": a, "b": b}, {})),
        oracle=lambda operator, *inputs, equation: np.einsum(equation, *inputs),
    )


@pytest.mark.parametrize(
    ("program", "words"),
    [
        (lambda node, x: node("Gemm", x, x, transB=1), "mixes the samples"),
        (lambda node, x: node("Gemm", x, x, transA=1), "mixes the samples"),
        (lambda node, x: node("MatMul", np.ones((2, x.shape[0])), x), "mixes the samples"),
        (lambda node, x: node("Einsum", x, x, equation="ai,bi->ab"), "mixes the samples"),
        (lambda node, x: node("Einsum", x, equation="bi->i"), "mixes the samples"),
        (lambda node, x: node("MatMul", x, np.ones((3, 2))), r"4\) and \(3, 2\)"),
        (lambda node, x: node("Linear", x, np.ones((2, 3))), "of 4 values by weights for 3"),
        (lambda node, x: node("Einsum", x, equation="bij->b"), r"'bij->b' for \[2\] axes"),
        (lambda node, x: node("Einsum", x, equation="bi->bj"), "'bi->bj'"),
        (lambda node, x: node("Einsum", x, equation="bi,bi->b"), "for 1 inputs"),
        (lambda node, x: node("Einsum", x, np.ones(3), equation="bi,i->b"), "sizes differ"),
    ],
)
def test_refusals(program, words):
    with pytest.raises(BadFormatError, match=words):
        imported(program, {"x": (4,)})


def test_gemm_of_a_stack():
    def oracle(operator, x, w, c, transA):
        return x.swapaxes(-1, -2) @ w + c

    shapes = {"w": (5, 2), "c": (2,)}
    assert_imports(lambda node, x, w, c: node("Gemm", x, w, c, transA=1), {"x": (5, 4)}, shapes, oracle)
