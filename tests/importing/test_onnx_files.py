"""What exporters write: their shape arithmetic, functions and layouts, and which tensors are weights."""

import numpy as np
import onnx
import pytest

from tests.importing.onnx_text import agreeing, function, model_of, saved
from tests.support import assert_close
from veles_lite import import_model
from veles_lite.error import BadFormatError

VECTORS = "(float[N, 4] x) => (float[N, 4] y)"


@pytest.fixture
def imported(tmp_path):
    return lambda *text, **tensors: agreeing(saved(tmp_path, model_of(*text, **tensors)))


@pytest.fixture
def refusal(tmp_path):
    def message(*text, example=None, **tensors):
        with pytest.raises(BadFormatError, match=r"model\.onnx cannot be imported") as caught:
            import_model(saved(tmp_path, model_of(*text, **tensors)), example)
        return str(caught.value)

    return message


def learned(net):
    x = np.ones((2, *next(iter(net.source.inputs.values())).shape), np.float32)
    gradients = net.gradients(x, err_output=np.ones_like(net.run(x, device="numpy")), device="numpy")
    return {name: gradient.shape for name, gradient in gradients.items()}


def types(net):
    return [node.type for node in net.nodes]


def test_shape_arithmetic_leaves_no_layer(imported):
    text = """(float[N, 2, 3] x) => (float[N, 4] y) {
        shape = Shape(x)  zero = Constant<value_ints = [0]>()  batch = Gather(shape, zero)
        size = Size(x)  rest = Div(size, batch)  flat = Concat<axis = 0>(batch, rest)
        rows = Reshape(x, flat)  y = Gemm<transB = 1>(rows, w, b) }"""
    net = imported(text, w=(4, 6), b=(4,))
    assert types(net) == ["all2all"] and learned(net) == {"w": (4, 6), "b": (4,)}


@pytest.mark.parametrize("batch", [1, 3])
def test_a_fixed_batch_is_freed(imported, batch):
    text = f"""(float[{batch}, 2, 6] x) => (float[{batch}, 12] y) {{
        rows = Reshape(x, folded)  product = MatMul(rows, w)  y = Reshape(product, flat) }}"""
    imported(text, folded=[batch * 4, 3], flat=[batch, 12], w=(3, 3))


def test_an_output_that_lost_its_batch_of_one_gets_it_back(tmp_path, caplog):
    net = import_model(saved(tmp_path, model_of("(float[1, 4] x) => (float[4] y) { y = Squeeze(x) }")))
    assert_close(net.run(np.eye(4), device="numpy"), np.eye(4))
    assert "'y' without a batch axis" in caplog.text


def test_nodes_in_any_order_and_initializers_among_the_inputs(imported):
    text = """(float[N, 4] x, float[4, 4] w) => (float[N, 4] y) {
        y = Relu(b)  unused = NonZero(x)  b = Add(a, x)  a = MatMul(x, w) }"""
    assert learned(imported(text, 9, w=(4, 4))) == {"w": (4, 4)}


def test_open_sizes_need_an_example(tmp_path, refusal):
    text = "(float[N, 3, H, W] x) => (float[N, 2, A, B] y) { y = Conv(x, w) }"
    assert "open sizes (N, 3, ?, ?). Give an example" in refusal(text, w=(2, 3, 2, 2))
    assert "(N, 3, ?, ?), and the example is float64 in the shape (1, 5, 5, 3)" in refusal(
        text, example=np.zeros((1, 5, 5, 3)), w=(2, 3, 2, 2)
    )
    assert "examples for ['x'], and was given 2" in refusal(text, example=(0, 0), w=(2, 3, 2, 2))
    agreeing(saved(tmp_path, model_of(text, w=(2, 3, 2, 2))), np.zeros((7, 3, 4, 5)))


def test_a_stale_output_shape_is_told(imported, caplog):
    imported("(float[N, 4] x) => (float[N, 9] y) { y = Relu(x) }")
    assert caplog.text.count("declares its output 'y' as (N, 9), but computes (N, 4)") == 1


def test_functions_are_inlined_with_their_attributes(imported):
    inner = function("Leak <slope: float = 0.5> (a) => (b) { b = LeakyRelu<alpha: float = @slope>(a) }")
    outer = function("""Block <given> (a, w) => (c) {
        b = MatMul(a, w)  k = Constant<value_float: float = @given>()  scaled = Mul(b, k)
        leaked = own.Leak<slope: float = @given>(scaled)  c = own.Leak(leaked) }""")
    text = VECTORS + "{ h = own.Block<given = 0.3>(x, w)  y = own.Block<given = 2.0>(h, w) }"
    assert learned(imported(text + inner + outer, w=(4, 4))) == {"w": (4, 4)}


def test_an_operator_is_spelled_out_by_its_definition(imported):
    text = """(float[N, 5, 8] x) => (float[N, 5, 8] y) {
        k = MatMul(x, w)  y = Attention<q_num_heads = 2, kv_num_heads = 2, is_causal = 1>(x, k, x) }"""
    assert learned(imported(text, 23, w=(8, 8))) == {"w": (8, 8)}


@pytest.mark.parametrize("size", [4, 5])
def test_a_constant_condition_takes_one_branch(imported, size):
    text = """{ shape = Shape<start = 1>(x)  fits = Equal(shape, size)  y = If(fits) <
        then_branch = a () => (float[N, 4] p) { p = Mul(late, w) },
        else_branch = b () => (float[N, 4] q) { q = Neg(late) }>  late = Exp(x) }"""
    assert list(learned(imported(VECTORS + text, size=[size], w=(4,)))) == ["w"] * (size == 4)


def test_paddles_weights_are_constant_nodes_and_its_biases_are_reshaped(imported):
    text = """(float[N, 1, 5, 5] x) => (float[N, 2, 5, 5] y) {
        w = Constant<value = float[2, 1, 1, 1] {0.5, -2}>()  b = Constant<value = float[2] {1, 3}>()
        planes = Reshape(b, shape)  sums = Conv(x, w)  y = Add(sums, planes) }"""
    net = imported(text, 11, shape=[1, 2, 1, 1])
    assert types(net) == ["conv"] and learned(net) == {"w": (2, 1, 1, 1), "b": (2,)}


def test_tensorflows_transposes_vanish(imported):
    text = """(float[N, 6, 6, 3] x) => (float[N, 2] y) {
        a = Transpose<perm = [0, 3, 1, 2]>(x)  filters = Transpose<perm = [3, 2, 0, 1]>(w)
        b = Conv<auto_pad = "SAME_UPPER", strides = [2, 2]>(a, filters)  c = Transpose<perm = [0, 2, 3, 1]>(b)
        d = Add(c, bias)  e = Relu(d)  f = Transpose<perm = [0, 3, 1, 2]>(e)
        g = MaxPool<kernel_shape = [2, 2]>(f)  h = Transpose<perm = [0, 2, 3, 1]>(g)
        i = Reshape(h, flat)  y = MatMul(i, dense) }"""
    net = imported(text, 13, w=(3, 3, 3, 5), bias=(5,), flat=[-1, 20], dense=(20, 2))
    assert types(net) == ["conv", "max_pooling", "all2all"]
    assert learned(net) == {"w": (3, 3, 3, 5), "bias": (5,), "dense": (20, 2)}


def test_a_class_token_stays_one_parameter(imported):
    text = """(float[N, 2, 4] x) => (float[N, 3, 4] y) {
        batch = Shape<end = 1>(x)  shape = Concat<axis = 0>(batch, ones)  tokens = Expand(token, shape)
        y = Concat<axis = 1>(tokens, x) }"""
    assert learned(imported(text, ones=[1, 1], token=(1, 1, 4))) == {"token": (1, 1, 4)}


@pytest.mark.parametrize(
    ("nodes", "tensors", "expected"),
    [
        ("e = Exp(w)  y = Mul(x, e)", {"w": (4,)}, {"e": (4,)}),
        ("f = Cast<to = 1>(w)  y = Mul(x, f)", {"w": np.arange(4.0)}, {"w": (4,)}),
        ("w = DequantizeLinear(q, s)  y = Mul(x, w)", {"q": np.int8([1, 2, 3, 4]), "s": ()}, {"w": (4,)}),
        (
            "w = DequantizeLinear(q, s, z)  y = MatMul(x, w)",
            {"q": np.arange(16, dtype="u1").reshape(4, 4), "s": (4,), "z": np.uint8([1, 2, 3, 4])},
            {"w": (4, 4)},
        ),
        ("r = Range(a, b, a)  f = Cast<to = 1>(r)  y = Mul(x, f)", {"a": 1, "b": 5}, {}),
        ("y = Mul(x, s)", {"s": (1,)}, {}),
        ("m = Add(x, w)  y = Softmax(m)", {"w": np.float32([0, 1, 2, -np.inf])}, {}),
        ("m = Add(x, w)  y = Softmax(m)", {"w": np.float32([0, -100, 0, -100])}, {}),
        ("c = Less(x, w)  y = Cast<to = 1>(c)", {"w": (4,)}, {}),
        ("v = Unsqueeze(s, axis)  y = PRelu(x, v)", {"s": (1,), "axis": [0]}, {"s": (1,)}),
        ("h = Gemm(x, w, b)  y = Mul(x, h)", {"w": (4, 1), "b": (1,)}, {"w": (4, 1), "b": (1,)}),
        (
            "h = MatMul(x, w)  g = Add(h, b)  y = Mul(x, g)",
            {"w": (4, 1), "b": (1,)},
            {"w": (4, 1), "b": (1,)},
        ),
        ("h = Mul(x, w)  y = Add(h, w)", {"w": (4,)}, {"w": (4,)}),
        ("v = Identity(w)  h = Mul(x, w)  y = Add(h, v)", {"w": (4,)}, {"w": (4,), "v": (4,)}),
        (
            "y = BatchNormalization(x, ones, zeros, zeros, ones)",
            {"ones": np.ones(4, "f"), "zeros": np.zeros(4, "f")},
            {"ones": (4,), "zeros": (4,)},
        ),
        ("h = Mul(x, w)  y = Add(h, w)", {"w": np.ones(4, "f")}, {"w": (4,), "w_2": (4,)}),
    ],
)
def test_what_is_learned(imported, nodes, tensors, expected):
    assert learned(imported(f"{VECTORS} {{ {nodes} }}", **tensors)) == expected


def test_a_convolution_of_weights_stays_a_layer(imported):
    text = "(float[N, 2, 5, 5] x) => (float[N, 2, 5, 5] y) { places = Conv(table, w)  y = Add(x, places) }"
    assert learned(imported(text, table=(1, 3, 6, 6), w=(2, 3, 2, 2))).keys() == {"table", "w"}


def test_a_literal_in_pytorchs_code_is_not_learned(imported):
    text = (
        "{ Constant_2_output_0 = Constant<value = float[4] {1, 2, 3, 4}>()  y = Sub(x, Constant_2_output_0) }"
    )
    assert not learned(imported(VECTORS + text, 18, "pytorch"))


def test_both_of_pytorchs_exporters_give_the_names_of_its_modules(tmp_path):
    text = "{ a = MatMul(x, v)  b = Mul(a, val_7)  y = MatMul(b, w) }"
    model = model_of(VECTORS + text, v=(4, 4), val_7=(4,), w=(4, 4))
    first, second, third = model.graph.node
    first.name, second.name = "/layer1/layer1.0/fc/MatMul", "/layer1/layer1.0/Mul"
    third.metadata_props.add(key="pkg.torch.onnx.name_scopes", value="['', 'head', 'head.fc', 'linear_1']")
    net = agreeing(saved(tmp_path, model))
    assert [node.name for node in net.nodes] == [
        "layer1.0.fc",
        "layer1.0.Mul.val_7",
        "layer1.0.Mul",
        "head.fc",
    ]
    assert list(learned(net.frozen("layer1.*"))) == ["w"]


def test_a_model_of_halves_is_widened_and_says_so(tmp_path, caplog):
    text = (
        "(float[N, 4] x) => (float[N, 4] y) { a = Cast<to = 10>(x)  b = MatMul(a, w)  y = Cast<to = 1>(b) }"
    )
    w = np.float16(np.random.default_rng(0).standard_normal((4, 4)))
    net, x = (
        agreeing(saved(tmp_path, model_of(text, w=w)), tolerance=3e-3),
        np.float32([[0.1, 0.2, 0.3, 1e5]]),
    )
    assert_close(net.run(x, device="numpy"), x @ w.astype("f"), 1e-6)
    assert list(learned(net)) == ["w"] and "floats of 16 bits" in caplog.text


def test_a_cast_to_halves_in_another_model_rounds(tmp_path, caplog):
    net = import_model(saved(tmp_path, model_of(VECTORS + "{ a = Cast<to = 10>(x)  y = Cast<to = 1>(a) }")))
    assert (
        net.run(np.float32([[0.1] * 4]), device="numpy")[0, 0] == float(np.float16(0.1)) and not caplog.text
    )


def test_all_that_is_unsupported_is_listed_at_once(refusal):
    text = """{ a = Det(x)  shape = Shape(a)  ones = ConstantOfShape(shape)  b = Add(a, ones)
        c = com.microsoft.Gelu(b)  d = Relu<leak = 1>(c)  noise = RandomNormal<shape = [4]>()
        e = ReduceMean(x, first)  q = QuantizeLinear(w, s)  f = Linear(x, w)  g = Gelu(x)
        y = Sum(d, noise, e, q, f, g) }"""
    lines = refusal(VECTORS + text, first=[0], w=(4,), s=()).splitlines()[1:]
    assert [line.strip().partition(", at")[0] for line in lines] == [
        *("Det", "com.microsoft.Gelu", "Relu with the attribute 'leak'", "RandomNormal"),
        *(
            "ReduceMean where it mixes the samples of a batch",
            "QuantizeLinear",
            "Linear",
            "Gelu in the opset 18",
        ),
    ]


@pytest.mark.parametrize("scaled", ["x", "w"])
def test_what_depends_on_the_number_of_samples_is_refused(refusal, scaled):
    other = "w" if scaled == "x" else "x"
    text = (
        f"{{ n = Shape<end = 1>(x)  f = Cast<to = 1>(n)  part = Div({scaled}, f)  y = Mul(part, {other}) }}"
    )
    assert "depends on the size of the batch" in refusal(VECTORS + text, w=(4,))


@pytest.mark.parametrize("opset", [8, 99])
def test_other_opsets_are_refused(refusal, opset):
    assert f"the opset {opset}, and those from 9 to" in refusal(VECTORS + "{ y = Relu(x) }", opset)


def test_external_data_beside_the_model_and_in_the_hubs_cache(tmp_path):
    model = model_of(VECTORS + "{ a = MatMul(x, v)  y = MatMul(a, w) }", v=(4, 4), w=(4, 4))
    path = saved(tmp_path, model, save_as_external_data=True, location="model.data", size_threshold=0)
    state = agreeing(path).state_dict()
    (tmp_path / "blobs").mkdir()
    (folder := tmp_path / "snapshots" / "main").mkdir(parents=True)
    for blob, name in enumerate(("model.onnx", "model.data")):
        (tmp_path / name).rename(tmp_path / "blobs" / str(blob))
        (folder / name).symlink_to(f"../../blobs/{blob}")
    np.testing.assert_equal(import_model(folder / "model.onnx").state_dict(), state)


@pytest.mark.full
@pytest.mark.parametrize("name", ["bvlc_alexnet", "inception_v1", "inception_v2", "shufflenet", "squeezenet"])
def test_the_onnx_packages_models_of_opset_9(tmp_path, name):
    """Their weights are one number throughout, which would hide any mistake of layout."""
    model = onnx.load(f"{onnx.__path__[0]}/backend/test/data/light/light_{name}.onnx")
    shapes = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    rng = np.random.default_rng(0)
    for node in [node for node in model.graph.node if node.op_type == "ConstantOfShape"]:
        shape = shapes[node.input[0]]
        spread = np.sqrt(2 / shape[1:].prod()) * rng.standard_normal(shape, np.float32)
        values = spread if len(shape) > 1 else rng.uniform(0.2, 0.6, shape)
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(values), node.output[0]))
        model.graph.node.remove(node)
    model.ir_version = 4
    assert "transpose" not in types(agreeing(saved(tmp_path, model), tolerance=1e-3)) or name == "shufflenet"
