"""Classifiers that are convolutions: finding them, replacing them in kind, and choosing their classes."""

import numpy as np
import pytest

import veles_lite
from tests.importing.test_building import along, convolved, net_of, numbers, types
from tests.importing.test_heads import body, linear, weights
from tests.snapshots.support import new_run, trained
from tests.support import assert_close
from veles_lite.error import BadFormatError, ConfigError
from veles_lite.net import Net
from veles_lite.net.classifier import classifier_of
from veles_lite.net.heads import with_classes, with_new_head

SHAPE = (2, 6, 6)
X = numbers(24, *SHAPE) * 100
PLAIN = {"pipeline": [], "normalization_type": "none", "validation_ratio": 0}


def scores(graph, x, classes=7, name="scores"):
    return convolved(graph, body(graph, x), numbers(classes, 4, 1, 1), name)


def pooled(graph, x):
    return graph.node("GlobalAveragePool", x)


def enlarged(graph, x):
    return graph.node("Resize", x, None, None, [6, 6], axes=[2, 3], mode="linear")


def squeezenet(graph, x):
    return along(graph, pooled(graph, graph.node("Relu", scores(graph, x))), 1)


def named_so(graph, x):
    return pooled(graph, graph.node("Relu", scores(graph, x, name="classifier.1")))


def widening_backbone(graph, x):
    return pooled(graph, graph.node("Relu", scores(graph, x)))


def segmenting(graph, x):
    return along(graph, enlarged(graph, scores(graph, x)), 1)


def one_class(graph, x):
    return graph.node("Sigmoid", enlarged(graph, scores(graph, x, 1)))


def deciding(graph, x):
    return graph.node("ArgMax", enlarged(graph, scores(graph, x)), axis=1, keepdims=0)


def summed(graph, x):
    fine = convolved(graph, x, numbers(7, 2, 1, 1) / 100, "fine")
    return graph.node("Add", enlarged(graph, scores(graph, x)), fine)


def transposed(graph, x):
    return graph.node("ConvTranspose", body(graph, x), weights(graph, "up.weight", 4, 7, 3, 3))


def coarse(graph, x):
    return convolved(
        graph,
        graph.node("MaxPool", body(graph, x), kernel_shape=[2, 2], strides=[2, 2]),
        numbers(7, 4, 1, 1),
        "scores",
    )


def distilled(graph, x):
    features = graph.node("Flatten", pooled(graph, body(graph, x)))
    heads = (
        graph.node("Linear", features, weights(graph, name, 7, 4)) for name in ("one.weight", "two.weight")
    )
    return graph.formula("(x0 + x1) / 2", *heads)


def with_pooler(graph, x):
    return graph.node("Relu", linear(graph, x, 64))


def run_on(net, y, loss, x=X, **settings):
    arrays = {"x_train": np.moveaxis(x, 1, -1), "y_train": y}
    return trained(new_run(net, 1, arrays, PLAIN, loss_function=loss, **settings))


LABELS, MASKS = np.arange(24) % 3, np.arange(24 * 36).reshape(24, 6, 6) % 3


@pytest.mark.parametrize(
    ("model", "y", "end"),
    [
        (squeezenet, LABELS, ["conv", "global_avg_pooling"]),
        (named_so, LABELS, ["conv", "global_avg_pooling"]),
        (widening_backbone, LABELS, ["conv", "global_avg_pooling", "all2all"]),
        (segmenting, MASKS, ["conv", "resize"]),
        (one_class, MASKS, ["conv", "resize"]),
        (deciding, MASKS, ["conv", "resize"]),
        (summed, MASKS, ["conv", "conv", "resize", "add"]),
        (transposed, MASKS, ["deconv"]),
        (coarse, MASKS, ["max_pooling", "conv", "resize"]),
        (distilled, LABELS, ["global_avg_pooling", "all2all", "all2all", "add"]),
        (with_pooler, LABELS, ["all2all", "all2all"]),
        # The targets are of the other kind than the old classifier's.
        (segmenting, LABELS, ["global_avg_pooling", "all2all"]),
        (squeezenet, MASKS, ["dense", "resize"]),
        (linear, MASKS, ["dense", "resize"]),
        (body, MASKS, ["dense", "resize"]),
    ],
)
def test_a_classifier_is_replaced_in_kind_as_far_as_the_targets_allow(model, y, end, tmp_path):
    net = net_of(model, SHAPE).with_new_head().with_new_head()
    workflow = run_on(net, y, "softmax" if y is LABELS else "pixels", frozen_epochs=1)
    assert sorted(types(workflow.net)) == sorted(["conv", "expression", *end])
    assert workflow.net.nodes[-1].output.sample_shape == (*y.shape[1:], 3)
    before, after = net.state_dict(), workflow.net.state_dict()
    assert all(np.array_equal(values, after[name]) for name, values in before.items())
    veles_lite.save_model(workflow, tmp_path / "new.safetensors")
    stored = veles_lite.import_model(tmp_path / "new.safetensors")
    assert np.array_equal(stored.run(X, device="numpy"), workflow.net.run(X, device="numpy"))


@pytest.mark.parametrize("model", [segmenting, one_class])
def test_a_new_head_gives_its_map_in_the_sources_layout(model):
    net = run_on(net_of(model, SHAPE).with_new_head(), MASKS, "pixels").net
    assert net.run(X, device="numpy").shape == (24, 3, 6, 6)


def spelled_out(graph, x):
    powers = graph.node("Exp", linear(graph, x, 3))
    return graph.node("Div", powers, graph.node("ReduceSum", powers, [1]))


TAGS = (numbers(24, 3) > 0).astype(np.float32)
ENDS = {
    "softmax over a map of 1 x 1": (lambda g, x: along(g, pooled(g, scores(g, x, 3)), 1), LABELS, "softmax"),
    "softmax spelled out": (spelled_out, LABELS, "softmax"),
    "sigmoid": (lambda g, x: g.node("Sigmoid", linear(g, x, 3)), TAGS, "binary"),
    "tempered": (lambda g, x: g.formula("sigmoid(x0 / 2)", linear(g, x, 3)), TAGS, "binary"),
    "clamped": (lambda g, x: g.node("Clip", g.node("Sigmoid", linear(g, x, 3)), 1e-6, 0.999), TAGS, "binary"),
    "for each pixel": (lambda g, x: along(g, enlarged(g, scores(g, x, 3)), 1), MASKS, "pixels"),
    "one for each pixel": (one_class, MASKS[..., None] % 2.0, "binary"),
}


@pytest.mark.parametrize("name", ENDS)
def test_a_nets_own_softmax_or_sigmoid_is_applied_once(name, tmp_path):
    model, y, loss = ENDS[name]
    expected = (net := net_of(model, SHAPE)).run(X, device="numpy")
    workflow = run_on(net, y, loss, gd_config={"learning_rate": 0})
    found = veles_lite.load_model(workflow, device="numpy").predict(np.moveaxis(X, 1, -1))
    assert_close(found.reshape(24, -1), np.moveaxis(expected, 1, -1).reshape(24, -1))
    veles_lite.save_model(workflow, tmp_path / "run.safetensors")
    for same in (workflow.net, veles_lite.import_model(tmp_path / "run.safetensors")):
        assert np.array_equal(same.run(X, device="numpy"), expected)
        assert same.signature.output.meaning == net.signature.output.meaning


@pytest.mark.parametrize("name", ["softmax spelled out", "sigmoid"])
def test_a_net_of_probabilities_learns_as_its_logits_would(name):
    model, y, loss = ENDS[name]
    nets = net_of(model, SHAPE), net_of(lambda graph, x: linear(graph, x, 3), SHAPE)
    found, expected = (run_on(net, y, loss).net.state_dict() for net in nets)
    assert not np.array_equal(expected["fc.weight"], nets[1].state_dict()["fc.weight"])
    for key, values in expected.items():
        assert_close(found[key], values)


def test_chosen_classes_keep_their_names():
    net = net_of(linear, SHAPE)
    net = net.with_signature(net.signature.with_output(meaning="logits", class_names=tuple("abcdefg")))
    assert with_classes(net, [6, 5, 4, 3, 2, 1, 0]).signature.output.class_names == tuple("gfedcba")
    assert with_classes(net, [None, 1]).signature.output.class_names is None


def test_all_summed_classifiers_learn_while_the_body_waits():
    net = net_of(summed, SHAPE).with_new_head()
    still, moved = (
        run_on(net, MASKS, "pixels", frozen_epochs=1, gd_config={"learning_rate": rate}) for rate in (0, 0.01)
    )
    for name in ("scores", "fine"):
        assert not np.array_equal(*(run.net[name].state["weights"] for run in (still, moved)))


def test_a_head_for_each_sample_keeps_a_last_convolution_that_may_be_a_backbones():
    net = with_new_head(net_of(scores, SHAPE).with_state(), per_pixel=False)
    assert types(net) == ["conv", "expression", "conv", "global_avg_pooling", "all2all"]


@pytest.mark.parametrize(
    ("model", "y", "loss"),
    [
        (segmenting, TAGS, "mse"),
        (body, MASKS[..., None] % 2.0, "binary"),
        (linear, MASKS[..., None] / 2, "mse"),
    ],
)
def test_a_new_head_of_the_wrong_kind_for_tags_or_numbers_is_refused(model, y, loss):
    net, per_pixel = net_of(model, SHAPE), y.ndim > 2
    with pytest.raises(ConfigError, match=f"with_new_head.per_pixel={per_pixel}"):
        run_on(net.with_new_head(), y, loss)
    assert run_on(net.with_new_head(per_pixel), y, loss).net.nodes[-1].output.sample_shape == y.shape[1:]


def test_a_new_head_for_each_pixel_learns_yes_or_no():
    workflow = run_on(net_of(one_class, SHAPE).with_new_head(), MASKS[..., None] % 2.0, "binary")
    assert types(workflow.net)[-2:] == ["conv", "resize"]


def test_no_head_goes_behind_a_softmax():
    def tempered(graph, x):
        return along(graph, graph.formula("x0 * x1", linear(graph, x), weights(graph, "gain", 7)), 1)

    assert "activation_softmax" not in types(net_of(tempered, SHAPE).with_new_head())


def test_a_segmentation_net_of_layers_gets_a_head_for_each_pixel():
    layers = [{"type": kind, "n_kernels": 5, "kx": 1, "ky": 1} for kind in ("conv_tanh", "conv")]
    workflow = run_on(Net.from_layers(layers, (6, 6, 2)).with_new_head(), MASKS, "pixels")
    assert [node.output.sample_shape for node in workflow.net.nodes] == [(6, 6, 5), (6, 6, 3)]


@pytest.mark.parametrize("model", [linear, named_so, summed, transposed, squeezenet, segmenting])
@pytest.mark.parametrize("rows", [[6, 5, 4, 3, 2, 1, 0], [5, 2]])
def test_chosen_classes_keep_their_scores(model, rows):
    net = net_of(model, SHAPE)
    expected = net.run(X, device="numpy")[:, rows]
    if model in (squeezenet, segmenting):
        expected /= expected.sum(1, keepdims=True)
    assert_close(with_classes(net, rows).run(X, device="numpy"), expected)


def test_a_new_class_starts_with_the_mean_score():
    net = net_of(linear, SHAPE)
    old, new = (each.run(X, device="numpy") for each in (net, with_classes(net, [None, 1])))
    assert_close(new, np.stack([old.mean(1), old[:, 1]], 1))


def test_a_backbone_has_no_classes_to_choose():
    net = net_of(widening_backbone, SHAPE)
    assert classifier_of(net) is None
    with pytest.raises(ConfigError, match="no classifier"):
        with_classes(net, [1, 0])


def board(graph, x):
    flat = graph.node("Flatten", convolved(graph, x, numbers(2, 16, 2, 2) / 8))
    return graph.node("Linear", flat, weights(graph, "fc.weight", 3, 18))


def test_a_small_image_of_many_channels_is_taken_channels_last():
    net, x = net_of(board, (16, 4, 4)), numbers(24, 16, 4, 4)
    workflow = run_on(net, LABELS, "softmax", x, gd_config={"learning_rate": 0})
    found = veles_lite.load_model(workflow, device="numpy").predict(np.moveaxis(x, 1, -1))
    assert np.array_equal(found.argmax(1), net.run(x, device="numpy").argmax(1))


def flattening(graph, x):
    return graph.node(
        "Linear", graph.node("Flatten", x), weights(graph, "fc.weight", 3, x.size // x.shape[0])
    )


@pytest.mark.parametrize(
    ("model", "shape", "given", "advice"),
    [
        (flattening, (8, 6, 6), (8, 6, 6), "layout='NCHW'"),
        (flattening, (8, 6, 6), (288,), "in the net's shape"),
        (flattening, (2, 6, 5), (5, 6, 2), "in the net's shape"),
        (lambda graph, x: linear(graph, x, 3), (2, 4, 10), (10, 4, 2), "in the net's shape"),
    ],
)
def test_samples_of_another_shape_with_as_many_values_are_refused(model, shape, given, advice):
    run = new_run(
        net_of(model, shape), 1, {"x_train": numbers(24, *given), "y_train": np.arange(24) % 3}, PLAIN
    )
    with pytest.raises(BadFormatError, match=f"wrong order.*{advice}"):
        trained(run)
