"""onnxruntime computes from an export what `predict` does, and `predict` what the training net does."""

import json
import re
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from PIL import Image

from tests.snapshots.support import forge, images, new_run, scrambled, trained
from tests.support import assert_close
from veles_lite import import_model, load_model
from veles_lite.config import root
from veles_lite.engine.finding import first_unit
from veles_lite.error import BadFormatError, MissingExtraError, UserError
from veles_lite.export import ExportError, export_onnx
from veles_lite.loader import Loader, Operation
from veles_lite.net.registry import is_built_in_type
from veles_lite.runs import Run
from veles_lite.runs.workflow_file import bundled_workflows
from veles_lite.snapshots import save_snapshot
from veles_lite.znicz.activation import ForwardRELU
from veles_lite.znicz.layer_types import layer_types
from veles_lite.znicz.standard_workflow import StandardWorkflow

HEAD = {"type": "softmax"}
CONV = {"type": "conv", "name": "conv", "n_kernels": 4, "kx": 3, "ky": 2}
#: Clipped at both edges of the 7x9 samples.
WINDOW = {"kx": 4, "ky": 2, "sliding": 2}
BUILT_IN = [name for name in layer_types() if is_built_in_type(name)]


def exported(model, path):
    export_onnx(model, file := path.with_suffix(".onnx"))
    onnx.checker.check_model(file, full_check=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(file, options)


def assert_export_agrees(path, samples, **options):
    model = load_model(path, device="numpy", batch_size=3, **options)
    session, predicted = exported(model, path), model.predict(samples)
    for count in (1, len(samples)):
        assert_close(
            session.run(None, {"samples": samples[:count].astype(np.float32)})[0], predicted[:count], 1e-4
        )
    again = import_model(path.with_suffix(".onnx"))
    assert_close(again.run(samples, device="numpy"), predicted, 1e-4)
    return predicted


def check_layers(path, layers, **options):
    """Compare the net's outputs, and then the head's inputs, where no weights can hide a wrong value."""
    samples, expected = scrambled(path, [*layers, HEAD], **options)
    assert_close(assert_export_agrees(path, samples), expected, 1e-5)
    without_head(path)
    assert_export_agrees(path, samples)


def without_head(path):
    def change(document, tensors):
        net = document["net"]
        net["layers"].pop()
        net["outputs"] = [net["layers"][-1]["name"]]
        net["output_shape"] = net["layers"][-1]["output_shape"]

    forge(path, change)


def smallest_net(kind):
    """Layers that end in one of this type. A new type that needs settings has to be given them here."""
    if kind == "softmax":
        return [{"type": "dropout"}]
    if kind.endswith("1d"):
        window = {"kx": 3, "sliding": 2} | ({"n_kernels": 3} if kind == "conv1d" else {})
        return [{"type": "all2all", "output_sample_shape": (8, 3)}, {"type": kind, **window}]
    if kind in ("lstm", "gru"):
        return [{"type": "all2all", "output_sample_shape": (8, 3)}, {"type": kind, "output_sample_shape": 4}]
    if kind == "embedding":
        tokens = {"type": "reduce", "operation": "argmax", "axes": 2}
        return [tokens, {"type": kind, "n_tokens": 9, "output_sample_shape": 2}]
    if kind == "matmul":
        return [{"type": "dropout", "name": "x"}, {"type": kind, "inputs": ["x", "x"], "transpose_a": True}]
    if kind == "depooling":
        return [{"type": "max_pooling", "name": "pool", **WINDOW}, {"type": kind, "tied_to": "pool"}]
    if kind in ("add", "concat"):
        return [{"type": "activation_gelu", "name": "other"}, {"type": kind, "inputs": ["input", "other"]}]
    needs = {
        "all2all": {"output_sample_shape": 5},
        "dense": {"output_sample_shape": 5},
        "adaptive": {"size": (3, 11)},
        "conv": {"n_kernels": 3, "kx": 3, "ky": 2},
        "global": {},
        "group_norm": {"groups": 2},
        "pool": WINDOW,
        "expression": {"formula": "x * sigmoid(gain * x) + erf(x) * (x > 0.1)", "parameters": {"gain": 0.7}},
        "parameter": {"shape": (2, 3, 2), "weights_stddev": 1},
        "cutter": {"padding": (1, 2, 0, 1)},
        "reshape": {"shape": (-1, 7)},
        "slice": {"axes": (1, 2), "starts": (1, None), "steps": (2, -3)},
        "split": {"parts": (3, 4), "part": 1, "axis": 1},
        "gather": {"indices": (1, -1, 1), "axis": 2},
        "pad": {"pads": ((1, 2), (3, 0)), "mode": "reflect"},
        "expand": {"size": 7, "axes": 1},
        "resize": {"scale": 2, "mode": "linear"},
        "transpose": {"axes": (3, 1, 2)},
    }
    return [{"type": kind, **next((needs[word] for word in needs if word in kind), {})}]


@pytest.mark.parametrize("kind", BUILT_IN)
@pytest.mark.parametrize(
    "before", [[], [CONV | {"kx": 1, "ky": 1, "activation": "mul", "alpha": 3}]], ids=len
)
def test_every_layer_type(path, kind, before):
    check_layers(path, [*before, *smallest_net(kind)])


@pytest.mark.parametrize("kind", ["batch_norm", "norm", "add", "concat", "activation_sincos"])
def test_flat_samples(path, kind):
    check_layers(path, smallest_net(kind), shape=(7,))


@pytest.mark.parametrize(
    "kind", ["conv", "max_pooling", "batch_norm", "norm", "cutter", "stochastic_pool_depool"]
)
def test_images_without_a_channel_axis(path, kind):
    check_layers(path, [{"type": "all2all", "output_sample_shape": (5, 6)}, *smallest_net(kind)])


@pytest.mark.parametrize(
    "layers",
    [
        [CONV | {"sliding": (2, 1), "dilation": (1, 2), "padding": (0, 1, 2, 3), "groups": 2}],
        [CONV | {"padding": "same", "sliding": 2, "include_bias": False}],
        [CONV | {"input_precision": "float16"}, {"type": "batch_norm"}],
        [CONV | {"type": "deconv", "sliding": (3, 2), "output_padding": (2, 1), "padding": 1, "groups": 2}],
        [CONV | {"type": "deconv", "sliding": 2, "padding": "same", "dilation": 2}],
        [CONV | {"sliding": 2}, {"type": "batch_norm"}, {"type": "deconv", "tied_to": "conv"}],
        [
            CONV,
            {"type": "all2all", "output_sample_shape": (2, 3, 2), "weights_transposed": True},
            {"type": "batch_norm"},
        ],
        [{"type": "norm", "n": 2, "alpha": 0.5, "beta": 0.6, "k": 1}],
        [{"type": "batch_norm", "include_bias": False, "activation": "leaky_relu", "alpha": 0.2}],
    ],
    ids=lambda layers: "-".join(layer["type"] for layer in layers),
)
def test_settings(path, layers):
    check_layers(path, layers)


POOLS = [kind for kind in BUILT_IN if "pool" in kind and not re.search("global|adaptive|1d|^depooling", kind)]


@pytest.mark.parametrize("kind", POOLS)
@given(data=st.data())
def test_pooling_sweep(tmp_path_factory, kind, data):
    def numbers(least, most, count):
        return data.draw(st.tuples(*[st.integers(least, most)] * count))

    kx, ky = numbers(1, 4, 2)
    pool = {"type": kind, "name": "pool", "kx": kx, "ky": ky, "sliding": numbers(1, 3, 2)}
    pool |= {"dilation": numbers(1, 2, 2), "ceil_mode": data.draw(st.booleans())}
    spans = [(size - 1) * gap + 1 for size, gap in zip((kx, ky), pool["dilation"], strict=True)]
    pool["padding"] = tuple(numbers(0, span - 1, 1)[0] for span in 2 * spans)
    layers = [pool]
    if kind == "avg_pooling":
        pool["count_include_pad"] = data.draw(st.booleans())
        pool["divisor_override"] = data.draw(st.sampled_from([None, None, 3]))
    elif "depool" not in kind and data.draw(st.booleans()):
        layers.append({"type": "depooling", "tied_to": "pool"})
    ties = np.random.default_rng(0).integers(-3, 4, (5, 7, 9, 2)).astype(np.float32)
    path = tmp_path_factory.mktemp("sweep") / "net.safetensors"
    try:
        scrambled(path, [*layers, HEAD], arrays={"x_train": ties, "y_train": np.arange(5) % 2})
    except BadFormatError:
        assume(False)
    without_head(path)
    assert_export_agrees(path, ties)


@pytest.mark.parametrize(
    "loader",
    [
        {},
        *({"normalization_type": name} for name in ("standard", "pointwise", "linear", "exp")),
        {
            "pipeline": [
                {"type": "to_layout", "layout": "NCHW"},
                {"type": "normalize", "mean": [9, 70], "std": [30, 50]},
            ]
        },
        {"pipeline": [{"type": "view", "shape": -1}]},
    ],
    ids=str,
)
def test_normalisation_and_class_names_are_inside(path, loader):
    samples, expected = scrambled(path, [HEAD], arrays=images(), **loader)
    assert_close(assert_export_agrees(path, samples), expected, 1e-5)
    metadata = exported(load_model(path, device="numpy"), path).get_modelmeta().custom_metadata_map
    assert json.loads(metadata["class_names"]) == ["ant", "bee", "cow"]


def test_samples_come_at_the_nets_input_size(path):
    samples, expected = scrambled(
        path, [HEAD], arrays=images(), pipeline=[{"type": "center_crop", "size": 4}]
    )
    assert_close(assert_export_agrees(path, samples[:, 1:5, 1:5]), expected, 1e-5)


def test_a_regression_answers_in_the_units_of_its_targets(cli, path, rng):
    x = rng.standard_normal((60, 2))
    np.savetxt(
        "prices.csv", np.c_[x, 5000 + 300 * x[:, 0] + 0.5], delimiter=",", header="a,b,price", comments=""
    )
    workflow = StandardWorkflow(
        layers=[{"type": "all2all", "learning_rate": 0.2}],
        loader_config={"data_path": "prices.csv", "minibatch_size": 8},
        decision_config={"max_epochs": 10},
    )
    save_snapshot(trained(workflow), path)
    assert_close(assert_export_agrees(path, x.astype(np.float32)), 5000 + 300 * x[:, :1], 0.01)


def test_a_float64_net_is_exported_in_float32(path):
    root.common.engine.precision_type = "double"
    samples, expected = scrambled(path, [CONV, HEAD])
    root.common.engine.precision_type = "float"
    predicted = assert_export_agrees(path, samples)
    assert predicted.dtype == np.float64 and root.common.engine.precision_type == "float"
    assert_close(predicted, expected)


@pytest.mark.parametrize("name", bundled_workflows())
def test_bundled_workflows(cli, path, rng, name):
    for number in range(4):
        Path("photos", str(number % 2)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(0, 256, (32, 32, 3), np.uint8)).save(f"photos/{number % 2}/{number}.png")
    options = {"backend": "numpy"}
    if name == "finetune":  # It would download its weights.
        options["overrides"] = {"root.finetune.weights": None, "root.finetune.image_size": 32}
    try:
        workflow = Run(name, **options).prepare()
    except UserError:  # It brings no data along.
        workflow = Run(name, data="photos", **options).prepare()
    save_snapshot(workflow, path)
    assert_export_agrees(
        path, rng.integers(0, 256, (4, *first_unit(workflow, Loader).sample_shape), np.uint8), workflow=name
    )


def test_a_hand_wired_net_with_a_unit_of_its_own(cli):
    assert cli("wired.py", "--out", "run").code == 0
    assert "wired by hand" in cli("export", "run", "net.onnx").refusal()
    assert cli("export", "run", "net.onnx", "--workflow", "wired.py").code == 0
    samples = images()["x_test"]
    (outputs,) = onnxruntime.InferenceSession("net.onnx").run(None, {"samples": samples.astype(np.float32)})
    assert_close(outputs, load_model("run", device="numpy", workflow="wired.py").predict(samples), 1e-4)


def test_a_subclass_exports_as_its_base_only_while_it_computes_the_same(path):
    class Renamed(ForwardRELU):
        MAPPING = "renamed_relu"

    class Capped(ForwardRELU):
        MAPPING = "capped_relu"

        def numpy_run(self):
            self.output.assign(self.input.mem.clip(0, 1))

    check_layers(path, [{"type": "renamed_relu"}])
    samples, _ = scrambled(path, [{"type": "capped_relu", "name": "cap"}, HEAD])
    with pytest.raises(ExportError, match="Capped 'cap' has no ONNX form"):
        assert_export_agrees(path, samples)
    Capped.export_onnx = lambda self, graph, x: graph.node("Clip", x, 0.0, 1.0)
    assert_export_agrees(path, samples)
    Capped.export_onnx = lambda self, graph, x: graph.node("NoSuchOperator", x)
    with pytest.raises(ExportError, match=r"checker.*NoSuchOperator"):
        assert_export_agrees(path, samples)


def test_an_operation_of_the_users_is_refused_by_name_until_it_has_the_method(path):
    class Negated(Operation):
        def generate_code(self):
            return lambda batch, destination, context: np.negative(batch, out=destination)

    samples, _ = scrambled(path, [HEAD], pipeline=[Negated()])
    with pytest.raises(ExportError, match="'negated'"):
        assert_export_agrees(path, samples)
    Negated.export_onnx = lambda self, graph, x: graph.node("Neg", x)
    assert_export_agrees(path, samples)


def test_mistakes(cli, path, monkeypatch):
    save_snapshot(trained(new_run(epochs=1)), path)
    assert ".onnx" in cli("export", path, path).refusal()
    assert "Cannot write" in cli("export", path, "data.npz/net.onnx").refusal()
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(MissingExtraError, match=r"pip install .*\[onnx\]"):
        export_onnx(load_model(path, device="numpy"), "net.onnx")
