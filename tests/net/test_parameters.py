"""Executables share a net's parameters, and never compute with stale ones."""

import gc
import weakref

import numpy as np
import pytest

from tests.support import assert_close
from veles_lite import load_model, save_model
from veles_lite.backends import NumpyDevice
from veles_lite.error import BadFormatError, GraphError
from veles_lite.net import Net, running
from veles_lite.net.parameters import Parameters
from veles_lite.net.running import Mode, Runner, build_executable
from veles_lite.net.shapes import with_shapes
from veles_lite.serving.batches import load_batches
from veles_lite.serving.inference import metadata
from veles_lite.snapshots.sources import snapshot_of

LAYERS = [
    {"type": "conv", "name": "conv", "n_kernels": 4, "kx": 3, "ky": 3},
    {"type": "batch_norm", "name": "norm", "activation": "relu"},
    {"type": "dropout"},
    {"type": "all2all", "name": "head", "output_sample_shape": 3},
]
TOKENS = [{"type": "embedding", "name": "table", "n_tokens": 7, "output_sample_shape": 4}]


@pytest.fixture
def net():
    return Net.from_layers(LAYERS, (5, 5, 2)).with_state()


@pytest.fixture
def x(rng):
    return rng.standard_normal((4, 5, 5, 2), np.float32)


@pytest.fixture
def builds(monkeypatch):
    """The modes of the executables that runners have built."""
    modes = []

    def build(parameters, mode):
        modes.append(mode)
        return build_executable(parameters, mode)

    monkeypatch.setattr(running, "build_executable", build)
    return modes


def results(net, x, device):
    errors = np.ones((len(x), 3), np.float32)
    found = {"short": net.run(x[:1], device=device), "run": net.run(x, device=device)}
    return found | net.gradients(x, err_output=errors, device=device, training=True)


def test_loading_rebuilds_nothing_and_leaves_nothing_stale(net, x, device, rng, builds):
    for _ in range(3):  # By now the weights are packed, and the launches are replayed.
        before = results(net, x, device)
    twin, state = net.replace(), {name: 0.5 + rng.random(v.shape) for name, v in net.state_dict().items()}
    net.load_state_dict(state)
    rounds = [results(net, x, device) for _ in range(3)]
    assert len(builds) == 3
    assert_close(twin.run(x, device="numpy"), before["run"])
    twin.load_state_dict(state)
    for name, expected in results(twin, x, "numpy").items():
        if name != "conv/bias":  # The normalisation makes its gradient zero, but for rounding.
            assert_close(rounds[0][name], expected, 1e-3)
        assert all(np.array_equal(rounds[0][name], later[name]) for later in rounds[1:])


@pytest.mark.parametrize("layer", ["conv", "norm", "head"])
def test_a_write_to_an_array_reaches_an_executable_that_is_in_use(net, x, device, layer):
    runner = Runner(net, device)
    executable = runner.acquire(Mode(len(x)))
    for _ in range(3):
        (before,) = executable.run([x])
    array = runner.parameters[layer]["weights"].array_on(device)
    array.assign(-2 * array.mem)
    (after,) = executable.run([x])
    assert np.abs(after - before).max() > 0.1
    assert_close(after, runner.parameters.read().run(x, device="numpy"))


def test_the_state_that_a_runner_has_taken_cannot_be_written(net, x):
    net.run(x, device="numpy")
    with pytest.raises(ValueError, match="read-only"):
        net["conv"].state["weights"][...] = 0


def test_modes_share_arrays_and_the_cache_is_bounded(net, device, builds):
    runner = Runner(net, device)
    with runner.executable(Mode(4)) as one, runner.executable(Mode(4, True, True)) as other:
        assert one.units["head"].weights is other.units["head"].weights
    runner, made = Runner(net, NumpyDevice()), []
    for size in range(1, 9):
        with runner.executable(Mode(size)) as executable:
            made.append(weakref.ref(executable))
    gc.collect()
    assert [each() is not None for each in made] == [False] * 4 + [True] * 4
    assert len({id(each().units["conv"].weights) for each in made[4:]}) == 1


def test_several_forward_passes_may_come_before_their_backward_passes(net, x, device, rng):
    runner, mode = Runner(net, device), Mode(len(x), training=True, backward=True)
    batches, errors = [x, 1 - x[::-1]], rng.standard_normal((2, len(x), 3), np.float32)
    executables = [runner.acquire(mode) for _ in batches]
    for executable, batch in zip(executables, batches, strict=True):
        executable.forward([batch])
    for executable, batch, error in zip(executables, batches, errors, strict=True):
        executable.backward([error])
        expected = net.gradients(batch, err_output=error, device=device, training=True)
        assert {name: array.mem.tolist() for name, array in executable.gradient_arrays} == {
            name: values.tolist() for name, values in expected.items()
        }
        with pytest.raises(GraphError, match="needs a forward pass"):
            executable.backward([error])


def test_other_lengths_share_the_parameters(rng):
    net = Net.from_layers([{"type": "lstm", "name": "lstm", "output_sample_shape": 3}], (4, 2), layout="NTC")
    longer = with_shapes(
        net.with_state().changed(inputs={"input": net.inputs["input"].with_samples((9, 2), "NTC")})
    )
    parameters, x = Parameters(net, NumpyDevice()), rng.standard_normal((2, 9, 2), np.float32)
    short, long = (build_executable(parameters, Mode(2), graph) for graph in (None, longer))
    assert short.units["lstm"].weights is long.units["lstm"].weights
    assert_close(long.run([x])[0], longer.run(x, device="numpy"))


def test_a_server_holds_its_weights_once(ocl_device, rng):
    net = Net.from_layers([{"type": "all2all", "name": "dense", "output_sample_shape": 512}], (1024,))
    weights = net.with_state()["dense"].state["weights"]
    size, x = weights.nbytes, rng.standard_normal((16, 1024), np.float32)
    expected, host_copy = net.replace().run(x, device="numpy"), weakref.ref(weights)
    members = [(snapshot_of(net), None)]
    del net, weights
    gc.collect()
    start = ocl_device.requested_bytes
    model = load_batches(members, ocl_device, 16).model
    gc.collect()
    assert host_copy() is None
    executables = model.trained.executables
    assert list(executables) == [16, 4, 1]
    assert len({id(each.units["dense"].weights) for each in executables.values()}) == 1
    # One copy as it is stored, and one that is packed for the kernels.
    assert ocl_device.requested_bytes - start < 2.5 * size
    for batch_size in executables:
        assert_close(model.answer(x, str, batch_size), expected)


def test_tokens_stay_integers(device, tmp_path):
    net, tokens = Net.from_layers(TOKENS, (3,), layout="NT"), np.array([[0, 6, 2], [5, 1, 1]])
    expected = net.state_dict()["table/weights"][tokens]
    model = load_model(net, device=device, batch_size=2)
    assert model.trained.input.dtype == np.int32
    assert metadata(model, "model")["inputs"][0]["datatype"] == "INT64"
    for compute in (model.predict, lambda given: net.run(given, device=device)):
        for given in (tokens, tokens.astype(np.float32)):
            assert np.array_equal(compute(given), expected)
        for wrong in (7, 1.5, 2**32 + 1):
            with pytest.raises(BadFormatError, match=f"The index {wrong} in sample 0"):
                compute(np.array([[wrong, 0, 0]]))
    save_model(net, tmp_path / "net.onnx")
    session = pytest.importorskip("onnxruntime").InferenceSession(tmp_path / "net.onnx")
    assert np.array_equal(session.run(None, {"samples": tokens})[0], expected)
