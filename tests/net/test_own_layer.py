"""The manual's layers: the smallest one, and one with three parameters and running state."""

import json
import runpy
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from docutils import nodes
from docutils.core import publish_doctree

from tests.distributed.launching import PROJECT, launch
from tests.snapshots.support import images, new_run, trained
from tests.support import assert_close
from veles_lite import import_model, load_model
from veles_lite.backends import OpenCLDevice
from veles_lite.cli import main
from veles_lite.net import Net, registry
from veles_lite.snapshots import save_snapshot
from veles_lite.testing import check_layer

LAYERS = [
    {"type": "conv", "n_kernels": 4, "kx": 3, "ky": 3},
    {"type": "bend", "name": "b"},
    {"type": "softmax"},
]
RUN = f"""
from veles_lite.znicz.standard_workflow import StandardWorkflow

def run(load, main):
    load(StandardWorkflow, layers={LAYERS}, gd_config={{"optimizer": "adam"}},
         decision_config={{"max_epochs": 3}}, loader_config={{"data_path": "data.npz", "minibatch_size": 11}})
    main()
"""


@pytest.fixture
def block(tmp_path, monkeypatch):
    """Gives the manual's block of code that holds some text. What a test defines is undone after it."""
    monkeypatch.chdir(tmp_path)
    registry.layer_types()
    for table in ("_forwards", "_gradients"):
        monkeypatch.setattr(registry, table, dict(getattr(registry, table)))
    page = (PROJECT / "docs/own-units.rst").read_text(encoding="utf-8")
    tree = publish_doctree(page, settings_overrides={"syntax_highlight": "none"})
    texts = [each.astext() for each in tree.findall(nodes.literal_block)]
    return lambda part: next(text for text in texts if part in text)


@pytest.fixture
def softsign(block):
    """Defines the smallest layer, with some text replaced, and gives its forward class."""

    def define(old="", new=""):
        code, names = block("softsign.cl") + "\n" + block("class Softsign"), {"__name__": "mine"}
        assert old in code
        exec(code.replace(old, new), names)
        return names["Softsign"]

    return define


@pytest.fixture
def write(block):
    """Writes ``bend.py`` and ``bend.cl`` from the manual, with some text replaced, and defines the type."""
    kernels, forward, gradient = map(block, ('Path("bend.cl")', "class Bend", "class GDBend"))
    np.savez("data.npz", **images())

    def write(old="", new=""):
        assert old in kernels + forward + gradient
        exec(kernels.replace(old, new), {"Path": Path})
        Path("bend.py").write_text("\n".join([forward, gradient, RUN]).replace(old, new))
        return runpy.run_path("bend.py")["Bend"]

    return write


def results(folder):
    return json.loads(Path(folder, "results.json").read_text())


@pytest.mark.parametrize("backend", ["numpy", "ocl"])
def test_it_trains_resumes_predicts_and_exports_also_under_mpi(write, tmp_path, backend):
    write()
    assert main(["bend.py", "-a", backend, "--out", "alone"]) == 0
    state = import_model("alone").state_dict()
    for name, start in {"gain": 1, "slope": 0.25, "shift": 0, "mean": 0}.items():
        assert (state[f"b/{name}"] != start).all()

    for words in (["--out", "straight"], ["--out", "halted", "--epochs", 1], ["-w", "halted", "--epochs", 3]):
        done = launch(2, "-m", "veles_lite", "bend.py", "-a", backend, *words, folder=tmp_path)
        assert done.returncode == 0, done.stderr
    assert results("halted")["weights_sha256"] == results("straight")["weights_sha256"]
    for key, value in import_model("halted").state_dict().items():
        assert_close(value, state[key], 2e-3)

    samples = images()["x_test"]
    probabilities = load_model("halted", device=backend).predict(samples)
    loss = -np.log(probabilities[np.arange(10), np.arange(40, 50) % 3]).mean()
    assert loss == pytest.approx(results("halted")["test_loss"], 1e-3)
    del registry._forwards["bend"]
    assert main(["export", "halted", "net.onnx", "--workflow", "bend.py"]) == 0
    (outputs,) = onnxruntime.InferenceSession("net.onnx").run(None, {"samples": samples.astype(np.float32)})
    assert_close(outputs, probabilities)


def test_a_parameter_that_is_only_allocated_is_trained_and_saved_too(write, device, tmp_path):
    write('PARAMETERS = ("gain", "slope", "shift")', "")
    save_snapshot(workflow := trained(new_run(LAYERS), device), tmp_path / "net.safetensors")
    node = import_model(tmp_path / "net.safetensors")["b"]
    assert list(node.parameters) == ["gain", "slope", "shift"] and (node.state["slope"] != 0.25).all()
    np.testing.assert_array_equal(node.state["slope"], workflow["b"].slope)


def test_a_setting_that_the_layer_keeps_in_another_form_is_stored_as_given(write):
    constructor = """
    def __init__(self, workflow, *, momentum=0.1, **kwargs):
        super().__init__(workflow, momentum=momentum / 2, **kwargs)
    def shapes_for"""
    write("def shapes_for", constructor)
    workflow = trained(new_run([{"type": "bend", "momentum": 0.4}, LAYERS[-1]], 1))
    assert workflow.net.nodes[0].settings == {"momentum": 0.4}


def test_a_layer_without_a_shape_rule_is_asked_once(write):
    rule = "def shapes_for(self, x):"
    initialize = """
    def initialize(self, device=None, **kwargs):
        if super().initialize(device=device, **kwargs):
            return True
        self.allocate("output", self.input.shape, self.input.dtype)
        self.allocate_arrays({"gain": self.input.shape[-1:]})
    def unused(self, x):"""
    assert not write(rule, initialize).has_shape_rule()
    assert Net.from_layers(LAYERS, (6, 6, 2))["b"].parameters == dict.fromkeys(
        ("gain", "slope", "shift"), (4,)
    )


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        (
            "self.gradient_shift.assign(total)",
            "self.gradient_shift.assign(total * 1.001)",
            "NumPy's gradient of 'layer/shift'",
        ),
        ("dy * gain * np.where", "dy * np.where", "NumPy's gradient of 'input 0'"),
        ("d_slope[c] = gain[c] * below", "d_slope[c] = below", "'layer/slope', with the cpu kernels"),
        ("d_shift[c] = all", "d_shift[c] += all", "'layer/shift'.* not finite"),
        ("[:, : self.current_batch_size]", "", "NumPy on a batch with spare rows"),
        ("mean[c] += share", "mean[c] -= share", "The state 'mean'"),
        (
            "if self.need_gradient_weights:\n            terms",
            "if self.err_output.assign(dy * 2) is None:\n            terms",
            "changed its err_output",
        ),
        (
            "def export_onnx",
            "def get_state(self): return super().get_state() | {'mean': np.zeros(4)}\n    def export_onnx",
            "saved layer",
        ),
        ('"Sub"', '"Add"', "ONNX form"),
    ],
    ids=lambda text: text[:16],
)
def test_check_layer_finds_each_kind_of_mistake(write, old, new, complaint):
    with pytest.raises(AssertionError, match=complaint):
        check_layer(write(old, new), (5, 3, 4))


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ('backward_reads=("input",)', "backward_reads=()", "reads more than backward_reads"),
        ("self.kernel_(self.input, self.output)", "self.numpy_run()", "replayed launches"),
    ],
)
def test_check_layer_finds_a_broken_promise(softsign, old, new, complaint):
    with pytest.raises(AssertionError, match=complaint):
        check_layer(softsign(old, new), (5, 12))


DENSE = {"type": "all2all", "output_sample_shape": 64}
AROUND_SOFTSIGN = [DENSE, {"type": "softsign", "name": "soft"}, DENSE, DENSE, DENSE]
DECLARATION = 'TRAITS = Traits(static=True, backward_reads=("input",))'


@pytest.mark.parametrize("is_declared", [True, False])
def test_it_is_planned_and_replayed_only_by_what_it_declares(softsign, monkeypatch, rng, is_declared):
    cls = softsign() if is_declared else softsign(DECLARATION, "")
    net, x = Net.from_layers(AROUND_SOFTSIGN, (10,)), rng.standard_normal((4, 8, 10), np.float32)
    plan = net.plan(8, training=True)
    assert plan.step("soft").is_declared == plan.step("gd_soft").is_declared == is_declared
    if is_declared:
        assert plan.step("gd_soft").reads == ("gd_all2all_3.err_input", "all2all_1.output")

    runs, ocl_run, device = [], cls.ocl_run, OpenCLDevice()
    monkeypatch.setattr(cls, "ocl_run", lambda self: runs.append(ocl_run(self)))
    outputs = [net.run(batch, device=device) for batch in x]
    assert len(runs) == (2 if is_declared else 4)
    assert_close(outputs[-1], net.run(x[-1], device="numpy"))
    errors = rng.standard_normal((8, 64), np.float32)
    found, expected = (net.gradients(x[0], err_output=errors, device=each) for each in (device, "numpy"))
    for name in expected:
        assert_close(found[name], expected[name])


def test_it_teaches_the_importer_an_operator(block, softsign, rng):
    softsign()
    exec(block("@reads("), {})
    text = """<ir_version: 8, opset_import: ["": 17, "com.example": 1]>
        net (float[N, 3, 4, 5] x) => (float[N, 3, 4, 5] y) { y = com.example.Softsign(x) }"""
    onnx.save(onnx.parser.parse_model(text), "net.onnx")
    net, x = import_model("net.onnx"), rng.standard_normal((2, 3, 4, 5), np.float32)
    assert "softsign" in [node.type for node in net.nodes]
    assert_close(net.run(x, device="numpy"), x / (1 + abs(x)))


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        ("batch_norm", (4, 3, 3, 5)),
        ("dropout", (4, 9)),
        ({"type": "expression", "formula": "log(x)"}, np.linspace(0.5, 2, 12).reshape(3, 4)),
        ("concat", [(2, 3, 3, 2), (2, 3, 3)]),
        ({"type": "softmax", "output_sample_shape": 3}, (4, 5)),
        ({"type": "parameter", "shape": (2, 3)}, (4, 5)),
    ],
)
def test_check_layer_passes_built_in_layers(layer, shape):
    check_layer(layer, shape)
