"""Random formulas and random graphs have PyTorch's values and gradients, before and after every pass."""

import os
import random

import numpy as np
import pytest

from tests.net.oracle import FUNCTIONS, assert_like_torch
from veles_lite.net import Net, passes
from veles_lite.znicz.compute.formula import parsing

EXAMPLES = 3 * int(os.environ.get("SWEEP_EXAMPLES", "25"))
#: A template for a call of each function, which moves the arguments into that function's domain.
FORMS = {name: f"{name}({{}})" for name in FUNCTIONS} | {
    "log": "log(0.5 + abs({}))",
    "log1p": "log1p(abs({}))",
    "sqrt": "sqrt(0.5 + ({}) ** 2)",
    "exp": "exp(tanh({}))",
    "expm1": "expm1(sin({}))",
    **{name: f"{name}(0.9 * sin({{}}))" for name in ("tan", "asin", "acos", "atanh", "sinh", "cosh")},
    **{name: f"{name}(0.137 + {{}})" for name in ("floor", "ceil", "round", "trunc")},
    **{name: f"{name}(0.137 + {{}}, -1.5 + tanh({{}}))" for name in ("fmod", "mod")},
    "acosh": "acosh(1.5 + abs({}))",
    "detach": "detach(floor(0.137 + {}))",
    "float16": "float16(0.137 + floor(0.137 + {}))",
    "min": "min({}, {})",
    "max": "max({}, {})",
    "clip": "clip({}, -0.4, 0.2 + abs({}))",
    "leaky_relu": "leaky_relu({}, {})",
    "where": "where({} > 0.13, {}, {})",
    "+": "({} + {})",
    "-": "({} - {})",
    "*": "({} * {})",
    "/": "({} / (1.5 + cos({})))",
    "**": "(1.2 + sin({})) ** tanh({})",
    "cube": "(-tanh({})) ** 3",
    "compare": "({} <= 0.37) * ({} - pi)",
}


def formula(draw, names, depth):
    """A formula that uses all of `names`."""

    def part(depth):
        if depth == 0 or draw.random() < 0.15:
            return draw.choice([*names, *names, str(round(draw.uniform(0.2, 2), 2))])
        form = FORMS[draw.choice([*FORMS, *"+-*" * 3])]
        return form.format(*(part(depth - 1) for _ in range(form.count("{}"))))

    return " + ".join(f"{name} * {part(depth)}" for name in names)


def expression(draw, inputs, depth):
    parameters = {name: draw.uniform(-1, 1) for name in ("gain", "beta", "bias")[: draw.randint(0, 3)]}
    names = [*(f"x{index}" for index in range(len(inputs))), *parameters]
    return {
        "type": "expression",
        "inputs": inputs,
        "formula": formula(draw, names, depth),
        "parameters": parameters,
    }


def random_expression(seed):
    draw = random.Random(seed)
    height, width, channels = (draw.choice([2, 3, 5, 19]) for _ in range(3))
    others = [(height, width, channels), (channels,), (height, width), (1, width, 1), (height, 1, channels)]
    shapes = {"a": others[0]} | {name: draw.choice(others) for name in "bc"[: draw.randint(0, 2)]}
    return [expression(draw, draw.sample(list(shapes), len(shapes)), 3)], shapes


def random_graph(seed):
    """Forks, joins, frozen parts and up to two inputs. Each layer that no other reads is an output."""
    draw = random.Random(seed)
    shapes = {"a": (4, 3, 2)} | draw.choice([{}, {"b": (2,)}])
    inputs, layers = dict(shapes), []
    for number in range(draw.randint(3, 10)):
        source = draw.choice([*shapes, *[list(shapes)[-1]] * 2 * len(shapes)])
        shape = shapes[source]
        alike = [name for name in shapes if shapes[name] == shape]
        fitting = [name for name in shapes if shapes[name] in (shape, shape[-1:])]
        activation = {"activation": draw.choice(["linear", "linear", "relu", "tanh", "sigmoid"])}
        size, bias = draw.randint(2, 3), {"include_bias": draw.random() < 0.7}
        choices = [
            *[({"type": "batch_norm", **activation}, shape)] * 3,
            *[({"type": f"activation_{name}"}, shape) for name in ("relu", "tanh", "gelu")],
            ({"type": "dropout", "dropout_ratio": 0}, shape),
            ({"type": "all2all", "output_sample_shape": size, **activation, **bias}, (size,)),
            ({"type": "add", "inputs": [source, *draw.choices(alike, k=size - 1)], **activation}, shape),
            ({"type": "concat", "inputs": [source, draw.choice(alike)]}, (*shape[:-1], 2 * shape[-1])),
            (expression(draw, [source, draw.choice(fitting)], 1), shape),
        ]
        if len(shape) == 3:
            conv = {"type": "conv", "n_kernels": size, "kx": 3, "ky": 3, "padding": 1, **activation, **bias}
            choices += [(conv, (4, 3, size))] * 4 + [({"type": "global_avg_pooling"}, shape[-1:])]
            choices.append(({"type": "max_pooling", "kx": 3, "ky": 3, "sliding": 1, "padding": 1}, shape))
        if layers and layers[-1]["type"] in ("conv", "all2all") and draw.random() < 0.7:
            choices = choices[:5]  # What the passes may merge into it.
        layer, shapes[f"n{number}"] = draw.choice(choices)
        layers.append({"name": f"n{number}", "inputs": [source], "frozen": draw.random() < 0.25} | layer)
    read = {name for layer in layers for name in layer["inputs"]}
    outputs = [layer["name"] for layer in layers if layer["name"] not in read or draw.random() < 0.1]
    return layers, {name: inputs[name] for name in inputs if name in read}, outputs


def test_the_formulas_cover_every_function():
    assert sorted(FUNCTIONS) == parsing.FUNCTIONS


@pytest.mark.parametrize("seed", range(EXAMPLES))
def test_random_formulas(seed):
    assert_like_torch(*random_expression(seed), training=True)


@pytest.mark.parametrize("seed", range(EXAMPLES // 25))
def test_random_formulas_as_kernels(ocl_device, seed):
    assert_like_torch(
        *random_expression(seed), ocl_device, training=True, dtype=[np.float32, np.float64][seed % 2]
    )


def test_every_function_as_a_kernel(ocl_device):
    """Each has an input of its own, whose gradient shows its slope alone."""
    forms = list(FORMS.values())
    for some in (forms[::2], forms[1::2]):
        text = " + ".join(
            form.format(*[f"(2 * x{n})", f"(x{n} - 0.3)", f"-x{n}"]) for n, form in enumerate(some)
        )
        shapes = {f"in{n}": (37,) for n in range(len(some))}
        layer = {"type": "expression", "inputs": list(shapes), "formula": text}
        assert_like_torch([layer], shapes, ocl_device, training=True, dtype=np.float32)


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("seed", range(EXAMPLES))
def test_random_graphs(seed, training):
    layers, shapes, outputs = random_graph(seed)
    assert_like_torch(layers, shapes, training=training, outputs=outputs)


@pytest.mark.parametrize("seed", range(EXAMPLES // 35))
def test_random_graphs_as_kernels(ocl_device, seed):
    layers, shapes, outputs = random_graph(seed)
    assert_like_torch(layers, shapes, ocl_device, outputs=outputs, dtype=np.float32)


def test_the_random_graphs_give_the_passes_work():
    removed = dict.fromkeys(passes.PASSES[1:], 0)
    for seed in range(75):
        layers, shapes, outputs = random_graph(seed)
        net = Net.from_layers(layers, shapes, outputs=outputs).with_state()
        for simplify in removed:
            count, net = len(net.nodes), simplify(net)
            removed[simplify] += count - len(net.nodes)
    assert min(removed.values()) >= 5, removed


def test_the_comparison_can_fail(monkeypatch):
    monkeypatch.setitem(FUNCTIONS, "sin", lambda a: a.sin() + 1e-6 * (a - a.detach()))
    with pytest.raises(AssertionError, match="input"):
        assert_like_torch([{"type": "expression", "formula": "sin(x)"}], (3,))


CONV = {"type": "conv", "n_kernels": 3, "kx": 2, "ky": 2}


def test_a_chain_becomes_one_layer_that_no_longer_learns():
    layers = [CONV, {"type": "dropout"}, {"type": "batch_norm"}, {"type": "activation_relu"}]
    (node,) = assert_like_torch(layers, (4, 4, 2)).nodes
    assert (node.name, node.frozen, node.settings["activation"]) == ("conv_1", True, "relu")


def test_the_errors_of_a_softmax_are_those_at_its_probabilities():
    assert_like_torch([CONV, {"type": "softmax", "output_sample_shape": 4}], (4, 4, 2))


def test_more_samples_than_a_batch():
    assert_like_torch(
        [CONV, {"type": "expression", "formula": "x / gain", "parameters": {"gain": 2}}], (3, 3, 2), batch=131
    )


@pytest.mark.parametrize("training", [False, True])
def test_sequences_keep_their_channels_and_take_a_learned_table(device, training):
    layers = [
        {"type": "batch_norm", "name": "norm"},
        {"type": "parameter", "name": "places", "shape": (6, 4), "layout": "NTC"},
        {
            "type": "expression",
            "name": "sum",
            "inputs": ["norm", "places"],
            "formula": "x0 + g * x1",
            "parameters": {"g": 1},
        },
        {"type": "concat", "inputs": ["sum", "input"]},
    ]
    net = assert_like_torch(layers, (6, 4), device, training=training, dtype=np.float32, layout="NTC")
    assert (net.nodes[-1].output.shape, net.nodes[-1].output.axes) == ((None, 6, 8), "NTC")
