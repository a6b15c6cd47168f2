"""``input_precision`` for whole nets: how it is given, that runs resume, and how exact real steps are."""

import numpy as np
import pytest

import veles_lite
from tests.support import assert_close, device_for
from tests.training.nets import Probe, state_of
from veles_lite.error import BadFormatError, ConfigError
from veles_lite.export import export_onnx
from veles_lite.net import Net
from veles_lite.net.parameters import Parameters
from veles_lite.net.running import Mode, build_executable
from veles_lite.znicz.bases.filters import FilterGradient, FilterLayer
from veles_lite.znicz.compute.product import pairs, passes
from veles_lite.znicz.compute.product.spec import rounded
from veles_lite.znicz.matmul import GDMatMul, MatMul
from veles_lite.znicz.standard_workflow import StandardWorkflow

SHAPE = (80, 64)
ATTENTION = [
    {"type": "dense", "name": "tokens", "output_sample_shape": 96},
    {"type": "matmul", "name": "scores", "inputs": ["tokens", "tokens"], "transpose_b": True},
    {"type": "global_avg_pooling"},
]


@pytest.fixture
def in_pairs(monkeypatch):
    """Has "fast" take int16 on a CPU whether or not that is quick there."""
    monkeypatch.setattr(pairs, "forms", lambda spec: [("int16", 8)] if spec.precision == "fast" else [])
    monkeypatch.setattr(
        passes, "_in_quickest_form", lambda spec, choices: sorted(choices, key=lambda c: not c.is_in_pairs)
    )
    return device_for("cpu", vector_width=8)


def precisions_of(net):
    return [node.settings.get("input_precision") for node in net.nodes]


def test_run_and_gradients_take_the_keyword(in_pairs, rng):
    net, x = Net.from_layers(ATTENTION, SHAPE), rng.standard_normal((3, *SHAPE), "f4")
    errors = rng.standard_normal((3, 80), "f4")

    def results(**keywords):
        gradients = net.gradients(x, err_output=errors, device=in_pairs, **keywords)
        return net.run(x, device=in_pairs, **keywords), gradients["tokens/weights"]

    for fast, exact, again in zip(results(input_precision="fast"), results(), results(), strict=True):
        assert_close(fast, exact, 1e-3)
        assert not np.array_equal(fast, exact) and np.array_equal(exact, again)
    with pytest.raises(ConfigError, match=r"input_precision.*'quick'"):
        net.run(x, input_precision="quick")


def test_bfloat16_rounds_as_pytorch_does_and_is_exported_so(device, rng, tmp_path):
    import onnxruntime
    import torch

    net = Net.from_layers(ATTENTION, SHAPE).with_input_precision("bfloat16")
    # With few digits in the input and the weights, the first product is exact, and cannot round two ways.
    state = {name: np.round(values * 64) / 64 for name, values in net.state_dict().items()}
    net.load_state_dict(state)
    x, errors = rng.integers(-300, 300, (2, *SHAPE)).astype("f4"), rng.standard_normal((2, 80), "f4")
    weights, bias = (torch.tensor(state[f"tokens/{name}"]) for name in ("weights", "bias"))
    tokens = (torch.tensor(x).bfloat16().float() @ weights.T + bias).bfloat16().float()
    expected = (tokens @ tokens.mT).mean(1).numpy()
    assert_close(net.run(x, device=device), expected, 1e-5)
    assert np.abs(net.run(x, device=device, input_precision="ieee") - expected).max() > 1e-4 * expected.max()
    gradients = [net.gradients(x, err_output=errors, device=each) for each in (device, "numpy")]
    assert_close(*(each["tokens/weights"] for each in gradients), 1e-3)
    export_onnx(veles_lite.load_model(net, device=device), tmp_path / "net.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "net.onnx")
    assert_close(session.run(None, {session.get_inputs()[0].name: x})[0], expected, 1e-5)


def test_float64_stays_float64_when_fast_and_refuses_bfloat16(ocl_device, rng):
    net, x = Net.from_layers(ATTENTION, SHAPE, dtype="f8"), rng.standard_normal((2, *SHAPE))
    assert_close(net.run(x, device=ocl_device, input_precision="fast"), net.run(x, device="numpy"))
    with pytest.raises(BadFormatError, match=r"'bfloat16'.*needs float32"):
        net.run(x, device=ocl_device, input_precision="bfloat16")


def workflow_for(layers, **settings):
    rng = np.random.default_rng(0)
    arrays = {"x_train": rng.standard_normal((11, 5, 24, 64), "f4"), "y_train": np.arange(11) % 3}
    return StandardWorkflow(
        layers=layers,
        loader_name="arrays",
        loader_config={"arrays": arrays, "minibatch_size": 4, "validation_ratio": 0},
        decision_config={"max_epochs": 2},
        **settings,
    )


def test_a_listed_layer_keeps_its_own_precision_and_a_net_takes_the_workflows():
    layers = [*ATTENTION, {"type": "softmax", "input_precision": "ieee", "output_sample_shape": 3}]
    workflow = workflow_for(layers, input_precision="fast")
    assert precisions_of(workflow.net_units.net) == ["fast", "fast", None, "ieee"]
    workflow = workflow_for(Net.from_layers(layers, SHAPE), input_precision="float16")
    assert precisions_of(workflow.net_units.net) == ["float16", None, None, "float16"]


def test_a_fast_run_with_a_short_batch_resumes_to_the_bit(in_pairs):
    def initialized():
        workflow = workflow_for([*ATTENTION, {"type": "softmax"}], input_precision="fast")
        states = workflow.link_after_step(Probe(workflow, lambda: state_of(workflow))).seen
        workflow.initialize(device=in_pairs)
        return workflow, states

    straight, states = initialized()
    straight.run()
    assert straight.gds[0].kernel_choices["gradient"]["arithmetic"] == "int16"
    for state in states[:-1]:
        resumed, _ = initialized()
        for unit in resumed:
            unit.set_state(state[unit.name])
        resumed.run()
        np.testing.assert_array_equal(resumed["tokens"].weights.mem, straight["tokens"].weights.mem)


def products_of(unit):
    """Yield each of a unit's products: its result, the function that defines it, and that one's operands."""
    if isinstance(unit, FilterLayer):
        bias = unit.bias.mem if unit.bias else 0
        function = lambda x, w: unit.activation.value(unit.geometry_.numpy_pass("forward", x, w) + bias)  # noqa: E731
        yield unit.output, function, unit.input, unit.weights
    elif isinstance(unit, FilterGradient):
        g, deltas = unit.geometry_, unit.err_output.mem * unit.activation.slope(None, unit.output.mem)
        yield unit.gradient_weights, lambda x, e: g.numpy_pass("gradient", x, e), unit.input, deltas
        if unit.need_err_input:
            yield unit.err_input, lambda e, w: g.numpy_pass("transposed", e, w), deltas, unit.weights
    elif isinstance(unit, MatMul):
        yield unit.output, unit._product_.by_numpy, *unit.inputs
    elif isinstance(unit, GDMatMul):
        for product, left, right, result in unit._input_gradients():
            yield result, product.by_numpy, left, right


def pretrained(name):
    """Return a net from the hub, and a batch of two photos or sentences."""
    import torch

    from veles_lite.importing.hub.libraries import import_torchvision

    import_torchvision()
    import timm
    import transformers
    from sklearn.datasets import fetch_20newsgroups, load_sample_images

    if name.startswith("timm/"):
        module = timm.create_model(f"hf-hub:{name}", True)
    else:
        module = transformers.AutoModel.from_pretrained(name)
        forward = module.forward
        module.forward = lambda x: forward(x).last_hidden_state[:, 0]
    if "MiniLM" in name:
        tokens = transformers.AutoTokenizer.from_pretrained(name)(fetch_20newsgroups.__doc__).input_ids
        x = np.array([[*tokens[:127], tokens[-1]], [tokens[0], *tokens[-127:]]])
    else:
        x = (
            np.stack(load_sample_images().images)[:, 100:324, 200:424].transpose(0, 3, 1, 2) / np.float32(58)
            - 2
        )
    net = veles_lite.import_model(module, torch.tensor(x[:1]))
    return net, x if x.ndim == 2 else x.transpose(0, 2, 3, 1)


@pytest.mark.full
@pytest.mark.parametrize(
    "name", ["facebook/dinov2-small", "sentence-transformers/all-MiniLM-L6-v2", "timm/resnet50.a1_in1k"]
)
def test_every_product_of_a_real_step_is_as_exact_as_bfloat16(in_pairs, rng, name):
    try:
        net, x = pretrained(name)
    except OSError as error:
        pytest.skip(f"The hub cannot be reached for {name}: {error!r}")
    parameters = Parameters(net.with_input_precision("fast").require_complete(), in_pairs)
    step = build_executable(parameters, Mode(2, training=True, backward=True, shares_memory=False))
    step.gradients([x], [rng.standard_normal(step.outputs[0].shape, "f4")])
    ratios = []
    for unit in (*step.units.values(), *step.gradient_units.gds.values()):
        for result, function, *operands in products_of(unit):
            exact, coarse = (
                function(*(rounded(np.array(each), precision).astype(float) for each in operands)).ravel()
                for precision in ("ieee", "bfloat16")
            )
            ratios.append(np.linalg.norm(result.mem.ravel() - exact) / np.linalg.norm(coarse - exact))
    narrowed = [ratio for ratio in ratios if ratio > 0.01]
    print(f"{len(narrowed)} of {len(ratios)}: median {np.median(narrowed):.2f}, worst {max(ratios):.2f}")
    assert np.max(ratios) < 1 and len(narrowed) > len(ratios) / 2
