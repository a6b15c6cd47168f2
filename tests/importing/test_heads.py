"""Imported nets in a training loop: their heads, and the source's names afterwards."""

import numpy as np
import pytest

import veles_lite
from tests.importing.test_building import along, convolved, net_of, numbers, types
from tests.snapshots.support import new_run, trained
from tests.support import assert_close
from veles_lite.snapshots import save_snapshot


def weights(graph, name, *shape):
    return graph.constant(numbers(*shape) / 8, name, learned=True)


def body(graph, x):
    return graph.formula("tanh(x0 / 100)", convolved(graph, x, numbers(4, 2, 3, 3)))


def linear(graph, x, classes=7):
    flat = graph.node("Flatten", body(graph, x))
    return graph.node(
        "Linear", flat, weights(graph, "fc.weight", classes, 64), weights(graph, "fc.bias", classes)
    )


def transposed(graph, x):
    pooled = graph.node("Flatten", graph.node("GlobalAveragePool", body(graph, x)))
    return along(graph, graph.node("MatMul", pooled, weights(graph, "fc.weight", 4, 7)), -1)


def convolutional(graph, x):
    return convolved(graph, graph.node("GlobalAveragePool", body(graph, x)), numbers(7, 4, 1, 1), "fc")


def tokens(graph, x):
    sequence = body(graph, x).reshaped((-1, 4, 16)).transposed((0, 2, 1))
    return graph.node("Linear", sequence, weights(graph, "mlp.weight", 5, 4))


def pooled_too(graph, x):
    return body(graph, x), graph.node("GlobalAveragePool", body(graph, x))


@pytest.mark.parametrize(
    ("model", "end", "shapes"),
    [
        (linear, ["all2all"], {"fc.weight": (3, 64), "fc.bias": (3,)}),
        (transposed, ["all2all"], {"fc.weight": (4, 3)}),
        (convolutional, ["all2all"], {"fc.weight": (3, 4, 1, 1)}),
        (body, ["global_avg_pooling", "all2all"], {"head/weights": (3, 4), "head/bias": (3,)}),
        (
            tokens,
            ["dense", "reduce", "all2all"],
            {"mlp.weight": (5, 4), "head/weights": (3, 5), "head/bias": (3,)},
        ),
        (pooled_too, ["global_avg_pooling", "all2all"], {"head/weights": (3, 4), "head/bias": (3,)}),
    ],
)
def test_any_backbone_takes_a_new_head(model, end, shapes, tmp_path):
    net = net_of(model, (2, 6, 6)).with_new_head()
    assert types(net)[-len(end) :] == end
    workflow = trained(new_run(net.with_new_head(), epochs=1))
    save_snapshot(workflow, tmp_path / "run.safetensors")
    x = numbers(2, 2, 6, 6) * 100
    for result in (workflow.net, veles_lite.import_model(tmp_path / "run.safetensors")):
        state = {name: array.shape for name, array in result.state_dict().items()}
        assert list(state.values()) == [(4, 2, 3, 3), *shapes.values()] and set(shapes) < set(state)
        assert np.array_equal(result.run(x, device="numpy"), workflow.net.run(x, device="numpy"))


def test_a_new_heads_weights_are_in_the_sources_order():
    net, x = (
        trained(new_run(net_of(linear, (2, 6, 6)).with_new_head(), epochs=1)).net,
        numbers(2, 2, 6, 6) * 100,
    )
    source = net_of(lambda graph, x: linear(graph, x, 3), (2, 6, 6))
    source.load_state_dict(net.state_dict())
    assert_close(source.run(x, device="numpy"), net.run(x, device="numpy"))


def test_a_net_that_ends_in_a_softmax_gets_no_second_one():
    with_softmax = net_of(lambda graph, x: along(graph, linear(graph, x, 3), 1), (2, 6, 6))
    runs = [
        trained(new_run(net, epochs=1))
        for net in (with_softmax, net_of(lambda g, x: linear(g, x, 3), (2, 6, 6)))
    ]
    np.testing.assert_equal(*(run.net.state_dict() for run in runs))
    assert_close(runs[0].net.run(numbers(2, 2, 6, 6), device="numpy").sum(1), [1, 1])


def test_a_net_that_was_trained_on_larger_images_takes_those():
    workflow = trained(new_run(net_of(body, (2, 5, 5)).with_new_head(), epochs=1))
    x = numbers(2, 2, 6, 6) * 100
    listed = veles_lite.net.Net(workflow.net.inputs, workflow.net.nodes, workflow.net.outputs)
    assert np.array_equal(
        workflow.net.run(x, device="numpy"), listed.run(np.moveaxis(x, 1, -1), device="numpy")
    )
