"""Text models, copied layers and tracked norms compute and learn as in PyTorch."""

import copy
import warnings

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torch import nn

import veles_lite
from tests.importing.test_torch import Module, random_layers, said
from tests.importing.zoo import assert_like_module, awake
from tests.snapshots.support import new_run, trained
from tests.support import assert_close
from veles_lite import import_model

TOKENS = torch.randint(1, 9, (3, 5), generator=torch.Generator().manual_seed(0))
MASK = torch.tensor([[1] * 5, [1, 1, 1, 0, 0], [1, 0, 0, 0, 0]])


def exported(module, inputs, folder, dynamo=True):
    with warnings.catch_warnings(action="ignore"):  # The exporter warns of its own future.
        torch.onnx.export(module.eval(), inputs, folder / "model.onnx", dynamo=dynamo, verbose=False)
    return folder / "model.onnx"


def size_of(net):
    return sum(values.size for values in net.state_dict().values())


def text_model():
    def forward(m, tokens, mask):
        rows, steps = torch.arange(tokens.shape[0])[:, None], torch.arange(5)[None]
        kinds = torch.gather(m.kind_at.expand(tokens.shape[0], -1), 1, mask.cumsum(1))
        x = m.words(tokens) + m.kinds(torch.zeros_like(tokens)) + m.kinds(kinds) + m.places(steps)
        return x * mask[rows, steps.flip(1)][..., None]

    tables = {"words": nn.Embedding(9, 4), "kinds": nn.Embedding(2, 4), "places": nn.Embedding(7, 4)}
    module = Module(forward, **tables)
    module.register_buffer("kind_at", torch.arange(6)[None] % 2, persistent=False)
    return module


def test_indices_that_are_written_out_for_each_sample():
    module = text_model()
    assert_like_module(import_model(module, (TOKENS, MASK)), module, (TOKENS, MASK))


@pytest.mark.full
@pytest.mark.parametrize("kind", ["bert", "roberta", "albert", "mpnet"])
def test_a_text_model_takes_its_tokens_and_its_mask(kind):
    import transformers

    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    config = transformers.AutoConfig.for_model(kind, vocab_size=9, **sizes)
    module = awake(transformers.AutoModelForSequenceClassification.from_config(config))
    assert_like_module(import_model(module, (TOKENS, MASK)), module, (TOKENS, MASK))


def copies_and_ties():
    """Of its four equal blocks, the third has the first one's parameters."""
    block = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.Tanh())
    module = nn.Sequential(*(copy.deepcopy(block) for _ in range(4)))
    for tied, owner in zip(module[2][:2], module[0], strict=False):
        tied.weight, tied.bias = owner.weight, owner.bias
    return module


def test_copied_layers_learn_apart_and_tied_ones_together(tmp_path, caplog):
    module, x = copies_and_ties(), torch.randn(2, 3, 4)
    net = import_model(path := exported(module, (x,), tmp_path))
    assert size_of(net) == sum(each.numel() for each in module.parameters()) and not said(caplog)
    errors = torch.randn(2, 3, 4)
    module(x).backward(errors)
    found = net.gradients(x, err_output=errors, device="numpy")
    assert_close(
        np.sort(np.concatenate([each.ravel() for each in found.values()])),
        np.sort(np.concatenate([each.grad.ravel() for each in module.parameters()])),
    )
    assert {"1.0.bias", "3.1.weight"} < set(found)

    model = onnx.load(path)
    for node in model.graph.node:
        del node.metadata_props[:]
    onnx.save(model, tmp_path / "stripped.onnx")
    assert size_of(import_model(tmp_path / "stripped.onnx")) < size_of(net)
    assert "learn as one" in said(caplog)


def assert_steps_alike(net, module, x):
    """A step of gradient descent changes the outputs of both alike, whatever their parameters are called."""
    errors = torch.randn_like(before := module(x))
    gradients = net.gradients(x, err_output=errors, device="numpy")
    state, firsts = net.state_dict(), net.source.aliases
    net.load_state_dict(
        {name: state[name] - 0.01 * gradients.get(firsts.get(name, name), 0) for name in state}
    )
    before.backward(errors)
    torch.optim.SGD(module.parameters(), 0.01).step()
    assert_close(net.run(x, device="numpy") - before.detach().numpy(), (module(x) - before).detach(), 1e-3)


def called_thrice():
    block = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.Tanh())
    nn.init.zeros_(block[0].bias)  # It then equals the norm's.
    return Module(lambda m, x: m.block(m.block(m.block(x))), block=block), torch.randn(2, 3, 4)


def language_model():
    words, scores = nn.Embedding(9, 4), nn.Linear(4, 9)
    scores.weight = words.weight
    return nn.Sequential(words, nn.Tanh(), scores), TOKENS


def by_its_table():
    return Module(lambda m, x: m.words(x).tanh() @ m.words.weight.T, words=nn.Embedding(9, 4)), TOKENS


def norms_without_parameters():
    layers = nn.Conv2d(2, 4, 1), nn.GroupNorm(1, 4), nn.InstanceNorm2d(4), nn.Conv2d(4, 2, 1)
    nn.init.zeros_(layers[-1].bias)
    return nn.Sequential(*layers, nn.Tanh()), torch.randn(2, 2, 5, 5)


@pytest.mark.parametrize("route", ["module", "torchscript", pytest.param("export", marks=pytest.mark.full)])
@pytest.mark.parametrize("make", [called_thrice, language_model, by_its_table, norms_without_parameters])
def test_a_step_is_pytorchs_by_any_route(make, route, tmp_path, caplog):
    torch.manual_seed(0)
    module, x = make()
    source = module if route == "module" else exported(module, (x,), tmp_path, dynamo=route == "export")
    assert_steps_alike(import_model(source, x), module, x)
    assert not said(caplog)


def test_the_older_exporter_tells_ties_only_by_their_biases(tmp_path, caplog):
    module, x = copies_and_ties(), torch.randn(2, 3, 4)
    net = import_model(exported(module, (x,), tmp_path, dynamo=False))
    assert sum(values.ndim == 2 for values in net.state_dict().values()) == 3 and not said(caplog)
    layer = nn.Linear(4, 4, bias=False)
    import_model(exported(nn.Sequential(layer, nn.Tanh(), layer), (x,), tmp_path, dynamo=False))
    assert "learns on its own" in said(caplog)


@pytest.mark.full
@pytest.mark.parametrize("width", [16, 128])  # The exporter folds the transposes of small weights only.
def test_a_fresh_transformer_has_all_its_parameters(width, tmp_path, caplog):
    layer = nn.TransformerEncoderLayer(width, 2, 2 * width, 0.0, batch_first=True)
    module, x = nn.TransformerEncoder(layer, 3, enable_nested_tensor=False), torch.randn(2, 5, width)
    net = import_model(exported(module, (x,), tmp_path))
    assert size_of(net) == sum(each.numel() for each in module.parameters()) and not said(caplog)
    assert_close(net.run(x, device="numpy"), module(x).detach())


def twin_heads():
    head = nn.Linear(16, 3)
    return Module(lambda m, x, y: m.one(x) * m.two(x) + y[..., :3], one=head, two=copy.deepcopy(head))


def decoder():
    return nn.TransformerDecoder(nn.TransformerDecoderLayer(16, 2, 32, 0.0, batch_first=True), 2)


@pytest.mark.parametrize("make", [twin_heads, pytest.param(decoder, marks=pytest.mark.full)])
def test_copied_layers_that_the_exporter_has_merged_give_a_warning(make, tmp_path, caplog):
    import_model(exported(make(), (torch.randn(2, 5, 16), torch.randn(2, 5, 16)), tmp_path))
    assert "lacks the layer 'linear_" in said(caplog)


@pytest.mark.kernels
@pytest.mark.parametrize("affine", [True, False])
def test_a_tracked_instance_norm_trains_as_in_pytorch(device, affine):
    torch.manual_seed(0)
    norm = nn.InstanceNorm2d(5, momentum=0.3, affine=affine, track_running_stats=True)
    module = awake(nn.Sequential(nn.Conv2d(2, 5, 2, bias=False), norm, nn.Tanh()))
    x, y = torch.randn(7, 2, 6, 5), torch.randn(7, 5, 5, 4)
    net = import_model(module, x)
    assert_like_module(net, module, [x], device)

    arrays = {"x_train": x.movedim(1, -1).numpy(), "y_train": y.movedim(1, -1).numpy()}
    loader = {"pipeline": [], "normalization_type": "none", "target_normalization_type": "none"}
    run = new_run(
        net, 2, arrays, loader | {"validation_ratio": 0}, gd_config={"learning_rate": 0.1}, loss_function="l1"
    )
    optimizer = torch.optim.SGD(module.train().parameters(), 0.1)
    for _ in range(2):
        optimizer.zero_grad()
        nn.functional.l1_loss(module(x), y).backward()
        optimizer.step()
    found = trained(run, device).net.state_dict()
    for name, values in module.state_dict().items():
        assert_close(found[name], values.numpy())


def test_a_tracked_instance_norm_is_exported_with_its_running_statistics(tmp_path):
    module, x = awake(nn.InstanceNorm1d(3, affine=True, track_running_stats=True)), torch.randn(2, 3, 6)
    veles_lite.save_model(import_model(module, x), tmp_path / "norm.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "norm.onnx")
    (found,) = session.run(None, {session.get_inputs()[0].name: x.numpy()})
    assert_close(found, module.eval()(x).detach())


@pytest.mark.parametrize(
    ("recurrent", "kept", "is_lost"),
    [
        (nn.LSTM(3, 3, 2, dropout=0.5, batch_first=True), [("dropout", 0.5)], False),
        (nn.GRU(3, 3, batch_first=True), [], False),
        (nn.RNN(3, 3, 2, dropout=0.5, batch_first=True), [], True),
    ],
    ids=["lstm", "gru", "rnn"],
)
def test_dropout_in_a_recurrent_stack_gives_a_warning_only_if_lost(recurrent, kept, is_lost, caplog):
    module = Module(lambda m, x: m.drop(m.stack(x)[0]), stack=recurrent, drop=nn.Dropout(0.1))
    assert random_layers(import_model(module, torch.randn(2, 2, 3))) == [*kept, ("dropout", 0.1)]
    assert bool(said(caplog)) == is_lost
