"""A StandardWorkflow owns one net, and its units are traced only if the user has rewired them."""

from unittest import mock

import numpy as np
import pytest

from tests.support import assert_close, device_for
from tests.training.nets import MLP, Probe, blobs, trained, workflow_of
from veles_lite.error import ConfigError
from veles_lite.net import Net
from veles_lite.znicz.training import live_net

NUMPY = device_for("numpy")
DENSE = {"type": "all2all_tanh", "output_sample_shape": 6}
AUTOENCODER = [
    {"type": "conv_relu", "name": "encode", "n_kernels": 2, "kx": 3, "ky": 3},
    {"type": "max_pooling", "name": "pool", "kx": 2, "ky": 2},
    {"type": "depooling", "tied_to": "pool"},
    {"type": "deconv", "tied_to": "encode"},
]


@pytest.fixture
def trace():
    with mock.patch.object(live_net, "_trace", wraps=live_net._trace) as spy:
        yield spy


def test_the_data_gives_the_net_its_shapes():
    workflow = workflow_of()
    assert [node.output for node in workflow.net_units.net.nodes] == [None, None]
    workflow.initialize(device=NUMPY)
    net = workflow.net_units.net
    assert [node.output.sample_shape for node in net.nodes] == [(8,), (3,)]
    assert net["softmax_2"].parameters == {"weights": (3, 8), "bias": (3,)}
    assert "softmax_2" in str(workflow.plan)


def test_settings_and_watching_units_need_no_tracing(trace):
    arrays = {"x_train": blobs((6, 6, 1))["x_train"]}
    workflow = workflow_of(AUTOENCODER, arrays, 1, loader={"targets": "input"})
    workflow["encode"].n_kernels = 3
    Probe(workflow, list).insert_after(workflow["pool"])
    net = trained(workflow, NUMPY).net
    assert not trace.called and net["encode"].settings["n_kernels"] == 3
    for unit in workflow.forwards:
        unit.stopped = False
        unit.run()
    size = workflow.loader.minibatch_size
    samples, expected = workflow.loader.minibatch_data[:size], workflow.forwards[-1].output[:size]
    assert_close(net.run(samples, device=NUMPY), expected)


def test_a_relinked_layer_is_traced(trace):
    workflow = workflow_of([DENSE | {"name": "a"}, DENSE | {"name": "b"}, MLP[-1] | {"name": "head"}])
    workflow["head"].link_attrs(workflow["a"], ("input", "output"))
    workflow.initialize(device=NUMPY)
    assert workflow.net["head"].inputs == ("a",) and trace.called


def test_a_gated_layer_is_opaque():
    workflow = workflow_of([DENSE | {"name": "a"}, MLP])
    workflow["a"].gate_skip = ~workflow.loader.training
    workflow.initialize(device=NUMPY)
    assert [node.type for node in workflow.net.nodes] == [None, "all2all_tanh", "softmax"]


def test_a_given_net_is_copied_and_survives_a_second_initialize(trace):
    given = Net.from_layers([DENSE, {"type": "all2all", "output_sample_shape": 3}], {"rows": (6,)})
    before = given.state_dict()
    workflow = trained(workflow_of(given), NUMPY)
    after = workflow.net.state_dict()
    workflow.initialize(device=NUMPY)
    np.testing.assert_equal(workflow.net.state_dict(), after)
    np.testing.assert_equal(given.state_dict(), before)
    assert not any(np.array_equal(before[name], after[name]) for name in before)
    assert workflow.layers[0]["inputs"] == ["input"] and not trace.called


def test_a_layer_of_a_given_net_cannot_take_the_name_of_the_data():
    with pytest.raises(ConfigError, match="cannot be called 'input'"):
        workflow_of(Net.from_layers([DENSE | {"name": "input"}], {"rows": (6,)}))


@pytest.mark.parametrize("is_watched", [False, True])
def test_tokens_are_integers_unless_another_unit_reads_them(device, is_watched):
    tokens = np.arange(40).reshape(10, 4) % 5
    layers = [{"type": "embedding", "n_tokens": 5, "output_sample_shape": 3}, MLP[-1]]
    arrays = {"x_train": tokens, "y_train": tokens[:, 0] % 2}
    workflow = workflow_of(layers, arrays, loader={"layout": "NT"})
    if is_watched:
        workflow.link_after_step(Probe(workflow, list)).link_attrs(workflow.loader, "minibatch_data")
    net = trained(workflow, device).net
    assert workflow.loader.minibatch_data.dtype == (np.float32 if is_watched else np.int32)
    assert net.dtype == np.float32 and net.run(tokens, device=NUMPY).shape == (10, 2)
