"""The builder is compared with NumPy on small programs of views and formulas."""

import math
import os

import numpy as np
import onnxruntime
import pytest

import veles_lite
from tests.support import assert_close
from veles_lite.error import BadFormatError
from veles_lite.importing.builder import Frame, known
from veles_lite.importing.builder.trials import TRIAL_BATCH_SIZES, build
from veles_lite.importing.builder.views import View

PROGRAMS = 3 * int(os.environ.get("SWEEP_EXAMPLES", 50))
NO_AXIS = 99


def net_of(function, *shapes, batch_sizes=TRIAL_BATCH_SIZES):
    named = {f"x{place}": shape for place, shape in enumerate(shapes)}

    def read(graph):
        with graph.reading("Test", "step"):
            inputs = [graph.input(name, (graph.batch_size, *shape)) for name, shape in named.items()]
            outputs = function(graph, *inputs)
            for place, y in enumerate(outputs if isinstance(outputs, tuple) else [outputs]):
                graph.output(f"y{place}", y)

    return build(read, named, batch_sizes)


def types(net):
    return [node.type for node in net.nodes]


def numbers(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def random_shape(random, size):
    shape = []
    while size > 1 or random.random() < 0.2:
        shape.append(int(random.choice([n for n in range(1, size + 1) if size % n == 0])))
        size //= shape[-1]
    return shape


def softmax(x, axis):
    return np.exp(x) / np.exp(x).sum(axis, keepdims=True)


def along(graph, x, axis):
    frame = Frame(x, along=[axis])
    return frame.restored(graph.layer("activation_softmax", *frame.inputs, axis=frame.axes[0]))


@pytest.mark.parametrize("seed", range(3))
def test_a_view_sees_what_numpy_does(seed):
    random, memory, followed = np.random.default_rng(seed), np.arange(360), 0
    for _ in range(PROGRAMS):
        array = memory.reshape(random_shape(random, memory.size))
        view = View.of(array.shape)
        for _ in range(4):
            order, shape = random.permutation(array.ndim), random_shape(random, memory.size)
            if (view := view.transposed(order).reshaped(shape)) is None:
                break
            array, followed = array.transpose(order).reshape(shape), followed + 1
            assert np.array_equal(
                memory.reshape(view.factors).transpose(view.order).reshape(view.shape), array
            )
    assert followed > PROGRAMS / 2


def random_program(random):
    """Return a sample shape and steps. Each step moves the batch, may merge it with an axis, and undoes both.

    A step's axis is NO_AXIS if there is none to take a softmax along.
    """
    shape = first = [*random_shape(random, 72), 1][:5]
    steps = []
    for _ in range(3):
        shape = [*random_shape(random, math.prod(shape))[:4], -1]
        shape[-1] = math.prod(first) // math.prod(shape[:-1])
        order = random.permutation(len(shape) + 1).tolist()
        turned = [(-1, *shape)[axis] for axis in order]
        place = min(order.index(0) - random.integers(2) * (order[0] > 0), len(turned) - 2)
        merged = [*turned[:place], -1, *turned[place + 2 :]] if random.random() < 0.5 else turned
        table = numbers(
            *(size if size > 0 and random.random() < 0.7 else 1 for size in merged), seed=len(steps)
        )
        axis = int(random.choice([axis for axis, size in enumerate(merged) if size > 0] or [NO_AXIS]))
        back = [order.index(0), *(axis for axis in random.permutation(len(order)) if order[axis])]
        steps.append((shape, order, merged, table, axis, turned, back))
    return tuple(first), steps


@pytest.mark.parametrize("batch_sizes", [TRIAL_BATCH_SIZES, (1,), (4,)])
def test_random_programs_compute_what_numpy_does(batch_sizes):
    for seed in range(PROGRAMS // 3):
        first, steps = random_program(np.random.default_rng(seed))

        def program(graph, x, steps=steps):
            for number, (shape, order, merged, table, axis, turned, back) in enumerate(steps):
                x = x.reshaped((-1, *shape)).transposed(order).reshaped(merged)
                x = graph.formula("x0 * x1 + x0", x, graph.constant(table, f"table{number}", learned=True))
                x = (x if axis == NO_AXIS else along(graph, x, axis)).reshaped(turned).transposed(back)
            return x

        x = expected = numbers(3, *first)
        for shape, order, merged, table, axis, turned, back in steps:
            y = expected.reshape(-1, *shape).transpose(order).reshape(merged) * (table + 1)
            expected = (y if axis == NO_AXIS else softmax(y, axis)).reshape(turned).transpose(back)
        net = net_of(program, first, batch_sizes=batch_sizes)
        assert_close(net.run(x, device="numpy"), expected)
        tables = {f"table{number}": step[3] for number, step in enumerate(steps)}
        assert net.state_dict().keys() == tables.keys()
        assert all(np.array_equal(net.state_dict()[name], table) for name, table in tables.items())


def convolved(graph, x, weights, name="conv"):
    filters = (
        graph.constant(weights, f"{name}.weight", learned=True)
        if isinstance(weights, np.ndarray)
        else weights
    )
    window = {"n_kernels": filters.shape[0], "ky": filters.shape[2], "kx": filters.shape[3]}
    y = graph.layer(
        "conv", x.moved(1, -1), parameters={"weights": filters.moved(1, -1)}, include_bias=False, **window
    )
    return y.moved(-1, 1)


def small_operators(graph, x):
    bias = graph.constant(numbers(6, 1, 1, seed=1), "conv.bias", learned=True)
    y = graph.formula("relu(x0)", graph.formula("x0 + x1", convolved(graph, x, numbers(6, 3, 2, 2)), bias))
    half = graph.formula("x0 * x1", y, 0.5)
    return graph.formula("x0 * x1", half, graph.formula("x0 + x1", graph.formula("erf(x0)", y), 1))


def test_small_operators_become_the_layers_that_one_would_write():
    net = net_of(small_operators, (3, 7, 5))
    assert types(net) == ["conv", "expression"]
    assert (net["conv"].settings["activation"], net["conv"].parameters["bias"]) == ("relu", (6,))
    assert net.inputs["x0"].sample_shape == (7, 5, 3)
    assert {name: x.shape for name, x in net.state_dict().items()} == {
        "conv.weight": (6, 3, 2, 2),
        "conv.bias": (6, 1, 1),
    }
    x = numbers(2, 3, 7, 5)
    windows = np.lib.stride_tricks.sliding_window_view(x, (2, 2), (2, 3))
    y = np.maximum(np.einsum("nchwij,fcij->nfhw", windows, numbers(6, 3, 2, 2)) + numbers(6, 1, 1, seed=1), 0)
    assert_close(net.run(x, device="numpy"), y / 2 * (np.vectorize(math.erf)(y) + 1))


def test_names_and_layouts_survive_saving_and_export(tmp_path):
    def two_ends(graph, x, z):
        y = small_operators(graph, x)
        return y, graph.formula("x0 * 2", z).transposed((0, 2, 1)), y.reshaped((y.shape[0], -1))

    net, given = net_of(two_ends, (3, 7, 5), (4, 2)), (numbers(2, 3, 7, 5), numbers(2, 4, 2))
    expected = net.run(*given, device="numpy")
    assert [y.shape for y in expected] == [(2, 6, 6, 4), (2, 2, 4), (2, 144)]
    veles_lite.save_model(net, tmp_path / "net.safetensors")
    veles_lite.save_model(
        again := veles_lite.import_model(tmp_path / "net.safetensors"), tmp_path / "net.onnx"
    )
    assert again.state_dict().keys() == net.state_dict().keys()
    exported = onnxruntime.InferenceSession(tmp_path / "net.onnx").run(
        ["y0", "y1", "y2"], {"x0": given[0], "x1": given[1]}
    )
    for one, two, three in zip(expected, again.run(*given, device="numpy"), exported, strict=True):
        assert np.array_equal(one, two)
        assert_close(three, one)


def test_a_state_goes_back_in_the_sources_layout():
    net, other = net_of(small_operators, (3, 7, 5)), numbers(6, 3, 2, 2, seed=5)
    net.load_state_dict(net.state_dict() | {"conv.weight": other})
    assert np.array_equal(net["conv"].state["weights"], other.transpose(0, 2, 3, 1).reshape(6, -1))
    assert np.array_equal(net.state_dict()["conv.weight"], other)


def test_a_tensor_that_went_into_a_constant_cannot_be_loaded_anew():
    def scaled(graph, x):
        graph.state = [(gain := graph.constant(np.float32(2), "gain")).base, graph.constant(7, "count").base]
        return graph.formula("x0 * x1", x, gain)

    net = net_of(scaled, (3,))
    net.load_state_dict({"gain": 2, "count": 8})
    assert net.state_dict() == {"gain": 2, "count": 8}
    with pytest.raises(BadFormatError, match="'gain' went into the net's constants"):
        net.load_state_dict({"gain": 3, "count": 8})


def test_weights_that_are_used_twice_are_one_parameter():
    def twice(graph, x, shared=True):
        first, second = (graph.constant(numbers(3, 3, 1, 1), name, learned=True) for name in "ab")
        return convolved(
            graph, graph.formula("tanh(x0)", convolved(graph, x, first)), first if shared else second
        )

    x, errors = numbers(2, 3, 5, 5), numbers(2, 3, 5, 5, seed=1)
    shared, apart = (
        net_of(lambda graph, x, shared=shared: twice(graph, x, shared), (3, 5, 5)) for shared in (True, False)
    )
    one, two = (net.gradients(x, err_output=errors, device="numpy") for net in (shared, apart))
    assert list(one) == list(shared.state_dict()) == ["a"]
    assert_close(one["a"], two["a"] + two["b"])


def test_computed_filters_are_frozen_with_a_warning(caplog):
    def doubled(graph, x):
        raw = graph.constant(numbers(2, 3, 2, 2), "raw", learned=True)
        graph.state = [raw.base]
        return convolved(graph, x, graph.formula("2 * x0", raw))

    net, x = net_of(doubled, (3, 5, 5)), numbers(2, 3, 5, 5)
    plain = net_of(lambda graph, x: convolved(graph, x, 2 * numbers(2, 3, 2, 2)), (3, 5, 5))
    assert_close(net.run(x, device="numpy"), plain.run(x, device="numpy"))
    assert [node.frozen for node in net.nodes] == [True] and "those layers are frozen" in caplog.text
    assert list(net.state_dict()) == ["raw"]


def test_a_token_is_repeated_for_any_batch():
    def token(graph, x):
        table = graph.constant(numbers(1, 1, 4), "token", learned=True).expand_to_batch(
            (graph.batch_size, 1, 4)
        )
        return graph.formula("x0 + x1 + x2", x, table, np.ones((graph.batch_size, 2, 1), np.float32))

    x = numbers(5, 2, 4, seed=1)
    assert_close(net_of(token, (2, 4)).run(x, device="numpy"), x + numbers(1, 1, 4) + 1)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda graph, x: along(graph, x, 0), "mixes the samples"),
        (lambda graph, x: along(graph, x.reshaped((-1, 2)), 0), "mixes the samples"),
        (lambda graph, x: x.reshaped((6, -1)), "mixes the samples"),
        (lambda graph, x: graph.formula("x0 * x1", x.reshaped((-1, 1, 6)), x), "mixes the samples"),
        (lambda graph, x: graph.formula("x0 + x1", x, np.arange(x.shape[0])[:, None]), "place in the batch"),
        (lambda graph, x: graph.formula("x0 / x1", x, x.shape[0]), "depends on the size of the batch"),
        (lambda graph, x: graph.formula("x0 / x1", x, np.full(6, x.shape[0])), "depends on the size"),
        (lambda graph, x: x.reshaped((-1,)), "the batch has no axis of its own"),
        (lambda graph, x: known(x, "a shape"), "a shape that is computed as the net runs"),
        (lambda graph, x: graph.node("Transpose", x, order=[0, 1]), "with the attribute 'order'"),
    ],
)
def test_what_cannot_be_done_exactly_is_refused(function, message):
    with pytest.raises(BadFormatError, match=message):
        net_of(function, (6,))


def test_an_absurd_shape_is_refused():
    with pytest.raises(BadFormatError, match="each may have from 1 to 268,435,456 numbers"):
        net_of(lambda graph, x: x, (3, 100_000, 100_000))
