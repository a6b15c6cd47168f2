"""Recurrent nets and embeddings from PyTorch and ONNX, and back."""

import warnings

import numpy as np
import onnxruntime
import pytest
import torch
from onnx.numpy_helper import to_array
from safetensors.torch import save_file
from torch import nn

from tests.importing.onnx_text import agreeing, model_of, saved
from tests.importing.test_torch import Module
from tests.importing.zoo import as_tuple, assert_like_module, awake, tensors_of
from tests.sequences.oracle import scrambled_net
from tests.sequences.rhythms import LAYERS, LSTM, rhythms, run_on, stacked, turned
from tests.sequences.test_padding import CASES
from tests.snapshots.support import trained
from tests.support import assert_close, device_for
from veles_lite import import_model, load_model, save_model
from veles_lite.error import UserError
from veles_lite.export import export_onnx
from veles_lite.pretrained import load_pretrained

SIGNALS = torch.randn(3, 6, 4, generator=torch.Generator().manual_seed(0))
TOKENS = torch.randint(9, (3, 6), generator=torch.Generator().manual_seed(0))


def with_head(function, layer, units, **parts):
    return Module(lambda m, x: m.head(function(m, x)), rnn=layer, head=nn.Linear(units, 2), **parts)


def last_step(m, x):
    return m.rnn(x)[0][:, -1]


def with_zeros(m, x):
    first = torch.zeros(2, x.size(0), 5)
    return m.rnn(x, (first, first))[1][0][-1]


def with_learnt_state(m, x):
    return m.rnn(x, m.first.expand(-1, x.size(0), -1).contiguous())[1][0]


def both_ends(m, x):
    hidden = m.rnn(x)[1]
    return torch.cat((hidden[-2], hidden[-1]), 1)


#: Typical ways to write a recurrent module, each with the number of recurrent layers that it should become.
MODULES = {
    "last step": lambda: (with_head(last_step, nn.LSTM(4, 5, batch_first=True), 5), 1),
    "zeros": lambda: (with_head(with_zeros, nn.LSTM(4, 5, 2, batch_first=True, dropout=0.3), 5), 2),
    "both ends": lambda: (with_head(both_ends, nn.GRU(4, 5, 2, batch_first=True, bidirectional=True), 10), 2),
    "steps first": lambda: (
        with_head(lambda m, x: m.rnn(x.transpose(0, 1))[0].mean(0), nn.GRU(4, 5, bias=False), 5),
        1,
    ),
    "learnt state": lambda: (
        with_head(
            with_learnt_state, nn.GRU(4, 5, batch_first=True), 5, first=nn.Parameter(torch.ones(1, 1, 5))
        ),
        1,
    ),
    "after a convolution": lambda: (
        with_head(
            lambda m, x: last_step(m, m.conv(x).permute(0, 2, 1)),
            nn.LSTM(3, 5, batch_first=True),
            5,
            conv=nn.Conv1d(6, 3, 2),
        ),
        1,
    ),
    "tokens": lambda: (
        with_head(
            lambda m, x: last_step(m, m.table(x)),
            nn.LSTM(4, 5, batch_first=True),
            5,
            table=nn.Embedding(9, 4),
        ),
        1,
    ),
    "bare": lambda: (nn.LSTM(4, 5, batch_first=True, bidirectional=True), 2),
}
QUICK = ("bare", "both ends", "tokens")


def cases(quick):
    return [pytest.param(name, marks=() if name in quick else pytest.mark.full) for name in MODULES]


def make_module(name):
    torch.manual_seed(0)
    module, count = MODULES[name]()
    return awake(module).eval(), count, TOKENS if name == "tokens" else SIGNALS


def in_onnxruntime(path, x):
    session = onnxruntime.InferenceSession(path)
    (end,) = session.get_inputs()
    return session.run(
        None, {end.name: np.asarray(x, np.int64 if end.type == "tensor(int64)" else np.float32)}
    )


def assert_answers(found, module, x):
    for actual, expected_tensor in zip(found, tensors_of(module(x)), strict=True):
        assert_close(actual, expected_tensor.detach().numpy())


def recurrent_count(net):
    return sum(node.type in ("lstm", "gru") for node in net.nodes)


@pytest.mark.parametrize("name", cases(QUICK))
def test_from_pytorch_and_back(name, tmp_path):
    module, count, x = make_module(name)
    net = import_model(module, x[:2])
    assert recurrent_count(net) == count
    assert_like_module(net, module, [x])
    state = net.state_dict()
    assert set(state) == set(module.state_dict())
    for key, tensor in module.state_dict().items():
        np.testing.assert_array_equal(state[key], tensor)
    save_model(net, tmp_path / "net.safetensors")
    assert_answers(as_tuple(import_model(tmp_path / "net.safetensors").run(x, device="numpy")), module, x)
    save_model(net, tmp_path / "net.onnx")
    assert_answers(in_onnxruntime(tmp_path / "net.onnx", x), module, x)


#: The exporter's examples: how many, and whether their number is left free.
BATCHES = {"one": (1, False), "two": (2, False), "free": (2, True)}


def assert_imports_from_onnx(name, batch, dynamo, path):
    module, count, x = make_module(name)
    size, is_free = BATCHES[batch]
    free = {"dynamic_shapes": ({0: "N"},)} if dynamo else {"dynamic_axes": {"x": {0: "N"}}}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            module, (x[:size],), path, input_names=["x"], dynamo=dynamo, **(free if is_free else {})
        )
    net = import_model(path)
    assert recurrent_count(net) == count
    assert_answers(as_tuple(net.run(x, device="numpy")), module, x)
    stored, learned = sum(x.size for x in net.state_dict().values()), module.parameters()
    assert stored == sum(x.numel() for x in learned)


@pytest.mark.parametrize(
    ("name", "dynamo"), [*((name, False) for name in QUICK), ("last step", True), ("learnt state", True)]
)
def test_from_pytorchs_onnx(name, dynamo, tmp_path):
    assert_imports_from_onnx(name, "two", dynamo, tmp_path / "net.onnx")


@pytest.mark.full
@pytest.mark.parametrize("dynamo", [False, True])
@pytest.mark.parametrize("batch", BATCHES)
@pytest.mark.parametrize("name", MODULES)
def test_from_pytorchs_onnx_however_exported(name, batch, dynamo, tmp_path):
    assert_imports_from_onnx(name, batch, dynamo, tmp_path / "net.onnx")


def test_an_imported_net_learns_from_unequal_lengths():
    torch.manual_seed(0)  # The raw noise can saturate all gates of other weights.
    module = with_head(both_ends, nn.GRU(2, 5, batch_first=True, bidirectional=True), 10)
    arrays = rhythms()
    workflow = trained(run_on(arrays, import_model(module, torch.zeros(2, 11, 2)), normalization_type="none"))
    assert not np.array_equal(workflow.net.state_dict()["rnn.weight_hh_l0"], module.rnn.weight_hh_l0.detach())
    module.load_state_dict({key: torch.tensor(x) for key, x in workflow.net.state_dict().items()})
    expected = torch.cat([module(torch.tensor(x)[None]) for x in arrays["x_test"]]).softmax(1)
    assert_close(load_model(workflow, device="numpy").predict(arrays["x_test"]), expected.detach())


def test_a_module_that_takes_the_batch_for_steps_is_refused():
    with pytest.raises(UserError, match="batch_first"):
        import_model(Module(lambda m, x: m.rnn(x)[0], rnn=nn.LSTM(4, 5)), SIGNALS)


def operator(kind, attributes, further=""):
    rng, rows, count = np.random.default_rng(0), 3 * (4 if kind == "LSTM" else 3), 1 + ("bidi" in attributes)
    shapes = {"w": (count, rows, 2), "r": (count, rows, 3), "b": (count, 2 * rows), "p": (count, 9)}
    return model_of(
        f"""(float[N, 5, 2] x) => (float[N, 6, {count}, 3] y) {{
            steps = Transpose<perm = [1, 0, 2]>(x)
            every, last = {kind}<hidden_size = 3, {attributes}>(steps, w, r, b{further})
            zero = Constant<value_ints = [0]>()
            one_more = Unsqueeze(last, zero)
            both = Concat<axis = 0>(every, one_more)
            y = Transpose<perm = [2, 0, 1, 3]>(both)
        }}""",
        **{name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()},
    )


@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize(("kind", "more"), [("LSTM", ""), ("GRU", ""), ("GRU", ", linear_before_reset = 1")])
def test_the_operators(kind, more, direction, tmp_path):
    model = operator(kind, f'direction = "{direction}"{more}')
    state, stored = agreeing(saved(tmp_path, model)).state_dict(), model.graph.initializer
    np.testing.assert_equal(state, {x.name: to_array(x) for x in stored if x.name != "p"})


@pytest.mark.parametrize(
    ("kind", "attributes", "further", "message"),
    [
        ("LSTM", "clip = 1.0", "", "clip"),
        ("LSTM", "input_forget = 1", "", "input_forget"),
        ("LSTM", 'activations = ["Relu", "Tanh", "Tanh"]', "", "activations"),
        ("LSTM", "layout = 0", ", , , , p", "peepholes"),
    ],
)
def test_other_cells_are_refused(kind, attributes, further, message, tmp_path):
    with pytest.raises(UserError, match=message):
        import_model(saved(tmp_path, operator(kind, attributes, further)))


@pytest.mark.parametrize("kind", ["lstm", "gru"])
@pytest.mark.parametrize("settings", [{}, {"reverse": True}, {"bidirectional": True, "returns": "all"}])
def test_recurrent_layers_are_exported_and_imported_again(kind, settings, tmp_path):
    net = scrambled_net([{"type": kind, "output_sample_shape": 3, **settings}], (6, 4), np.float32)
    save_model(net, path := tmp_path / "net.onnx")
    expected = net.run(SIGNALS, device="numpy")
    assert_close(in_onnxruntime(path, SIGNALS)[0], expected)
    assert_close(import_model(path).run(SIGNALS, device="numpy"), expected)


def assert_exports(workflow, padded, folder):
    model = load_model(trained(workflow), device="numpy")
    export_onnx(model, folder / "net.onnx")
    assert_close(in_onnxruntime(folder / "net.onnx", padded)[0], model.predict(padded))


@pytest.mark.parametrize("layout", ["NTC", "NCT"])
def test_an_exported_model_leaves_out_the_padding(layout, tmp_path):
    arrays = turned(stacked(rhythms())) if layout == "NCT" else stacked(rhythms())
    assert_exports(run_on(arrays, LAYERS, layout=layout), arrays["x_test"], tmp_path)


@pytest.mark.parametrize("name", CASES)
def test_each_exported_layer_leaves_out_the_padding(name, tmp_path):
    arrays, front = (
        stacked(rhythms()),
        {"type": "dense", "name": "front", "output_sample_shape": 4, "bias_stddev": 1},
    )
    layers = [front, CASES[name][0], {"type": "softmax"}]
    assert_exports(run_on(arrays, layers, 1, {"learning_rate": 1e-6}), arrays["x_test"], tmp_path)


def test_exported_tokens(tmp_path):
    arrays = {
        "x_train": np.float32([[1, 2, 3], [4, np.nan, np.nan], [0, 2, np.nan]] * 9),
        "y_train": [0, 1, 1] * 9,
    }
    layers = [{"type": "embedding", "n_tokens": 5, "output_sample_shape": 2}, *LSTM]
    assert_exports(run_on(arrays, layers, layout="NT"), arrays["x_train"], tmp_path)


def test_pretrained_weights_of_one_layer(tmp_path):
    module = nn.ModuleDict({"table": nn.Embedding(5, 2), "lstm": nn.LSTM(2, 5, bidirectional=True)})
    save_file(module.state_dict(), tmp_path / "old.safetensors")
    layers = [{"type": "embedding", "name": "table", "n_tokens": 5, "output_sample_shape": 2}, *LSTM]
    workflow = run_on({"x_train": [[1, 2], [4]] * 9, "y_train": [0, 1] * 9}, layers, layout="NT")
    workflow.initialize(device=device_for("numpy"))
    load_pretrained(workflow, tmp_path / "old.safetensors", skip=["softmax*"])
    np.testing.assert_array_equal(workflow["table"].weights.mem, module.table.weight.detach())
    found, expected = workflow["lstm"].reverse_recurrent_weights, module.lstm.weight_hh_l0_reverse
    np.testing.assert_array_equal(found.mem, expected.detach())
