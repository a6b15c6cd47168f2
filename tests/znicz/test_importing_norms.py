"""Imported operators that reduce or normalise give what onnxruntime gives."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import helper, numpy_helper
from torch.nn import functional as F

from tests.support import assert_close
from veles_lite.error import BadFormatError
from veles_lite.importing.builder.trials import TRIAL_BATCH_SIZES, build

IMAGE, TOKENS = (6, 5, 7), (5, 8)


def vector(*shape):
    return np.random.default_rng(shape).uniform(0.5, 1.5, shape).astype(np.float32)


class Writer:
    """Builds an ONNX model from the same calls that the importer's `Graph` takes."""

    def __init__(self):
        self.nodes, self.constants = [], []

    def constant(self, array, name=None, learned=False):
        self.constants.append(numpy_helper.from_array(np.asarray(array), f"c{len(self.constants)}"))
        return self.constants[-1].name

    def node(self, operator, *inputs, **attributes):
        names = [x if isinstance(x, str) else self.constant(x) for x in inputs]
        self.nodes.append(helper.make_node(operator, names, [f"y{len(self.nodes)}"], **attributes))
        return self.nodes[-1].output[0]

    def run(self, model, x, opset):
        y = self.node("Cast", model(self, "x"), to=onnx.TensorProto.FLOAT)
        ends = ([helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None)] for name in ("x", y))
        graph = helper.make_graph(self.nodes, "model", *ends, self.constants)
        made = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10)
        return onnxruntime.InferenceSession(made.SerializeToString()).run(None, {"x": x})[0]


def imported(model, shape, opset=23, batch_sizes=TRIAL_BATCH_SIZES):
    def read(graph):
        graph.opset = opset
        with graph.reading("Operator", "here"):
            graph.output("y", model(graph, graph.input("x", (graph.batch_size, *shape))))

    return build(read, {"x": shape}, batch_sizes)


def agree(model, shape, opset=23):
    """Compare the imported model with onnxruntime, and return the types of the layers that compute."""
    x, net = np.random.default_rng(0).standard_normal((3, *shape), np.float32), imported(model, shape, opset)
    expected = Writer().run(model, x, opset)
    for each in (net, imported(model, shape, opset, batch_sizes=[1])):
        assert_close(each.run(x, device="numpy"), expected, 1e-5)
    return [node.type for node in net.nodes if node.type not in ("reshape", "parameter")]


def one(operator, *constants, **attributes):
    """Return a model of one node, whose float constants are learned."""

    def model(graph, x):
        inputs = [
            graph.constant(c, f"p{n}", learned=True) if np.asarray(c).dtype == "f" else c
            for n, c in enumerate(constants)
        ]
        return graph.node(operator, x, *inputs, **attributes)

    return model


def on_windows(model):
    """Wrap `model` so that each sample of the net holds five of its samples."""
    return lambda g, x: g.node("Reshape", model(g, g.node("Reshape", x, [-1, 6, 7])), [-1, 5, 6, 7])


def time_first(model):
    return lambda g, x: g.node("Transpose", model(g, g.node("Transpose", x, perm=[1, 0, 2])), perm=[1, 0, 2])


@pytest.mark.parametrize("operator", ["Softmax", "LogSoftmax", "Hardmax"])
@pytest.mark.parametrize("opset", [11, 13])
@pytest.mark.parametrize("axis", [{}, {"axis": 1}, {"axis": -2}], ids=str)
def test_softmax(operator, opset, axis):
    types = agree(one(operator, **axis), IMAGE, opset)
    assert opset < 13 or "transpose" not in types


@pytest.mark.parametrize(
    ("model", "shape", "opset", "types"),
    [
        (one("LayerNormalization", vector(8), vector(8) - 1, epsilon=0.1), TOKENS, 17, "layer_norm"),
        (one("LayerNormalization", vector(*IMAGE), vector(*IMAGE), axis=1), IMAGE, 17, "layer_norm"),
        (one("LayerNormalization", vector(5, 7), axis=-2), IMAGE, 17, "layer_norm"),
        (one("LayerNormalization", vector(5, 8), vector(5, 8)), TOKENS, 17, "layer_norm expression"),
        (time_first(one("LayerNormalization", vector(8))), TOKENS, 17, "layer_norm"),
        (one("RMSNormalization", vector(8)), TOKENS, 23, "rms_norm"),
        (one("GroupNormalization", vector(6), vector(6), num_groups=2), IMAGE, 21, "group_norm"),
        (one("GroupNormalization", vector(6), vector(6), num_groups=3), (6,), 21, "group_norm"),
        (one("InstanceNormalization", vector(6), vector(6)), IMAGE, 22, "instance_norm"),
        (one("InstanceNormalization", vector(5), vector(5)), TOKENS, 22, "instance_norm"),
        (one("InstanceNormalization", vector(2), vector(2)), (2, 3, 4, 5), 22, "instance_norm"),
        (
            on_windows(one("InstanceNormalization", vector(6), vector(6))),
            (5, 6, 7),
            22,
            "layer_norm expression",
        ),
        (one("BatchNormalization", *[vector(6)] * 4), IMAGE, 15, "batch_norm"),
        (one("BatchNormalization", *[vector(6)] * 4, epsilon=0.0), IMAGE, 15, "expression"),
        (one("BatchNormalization", *[vector(5)] * 4), TOKENS, 9, "batch_norm"),
        (one("BatchNormalization", *[vector(5)] * 4), (5,), 15, "batch_norm"),
        (on_windows(one("BatchNormalization", *[vector(6)] * 4)), (5, 6, 7), 15, "transpose batch_norm"),
        (one("MeanVarianceNormalization", axes=[2, 3]), IMAGE, 13, None),
        (one("LpNormalization", p=1, axis=1), IMAGE, 22, None),
        (one("LpNormalization"), TOKENS, 22, None),
    ],
)
def test_normalisations(model, shape, opset, types):
    found = agree(model, shape, opset)
    assert types is None or found == types.split()


def test_a_scale_that_is_computed_stays_in_the_net():
    def model(graph, x):
        scale = graph.node("Softmax", graph.constant(vector(8), "logits", learned=True))
        return graph.node("LayerNormalization", x, scale, graph.constant(vector(8), "shift", learned=True))

    agree(model, TOKENS)
    x = vector(2, *TOKENS)
    assert set(imported(model, TOKENS).gradients(x, err_output=x, device="numpy")) == {"logits", "shift"}


def test_the_scale_of_a_group_norm_is_for_each_group_before_opset_21():
    x, scale, shift = vector(2, *IMAGE), vector(3), vector(3) - 1
    net = imported(one("GroupNormalization", scale, shift, num_groups=3), IMAGE, 18)
    expected = F.group_norm(torch.tensor(x), 3, *(torch.tensor(each.repeat(2)) for each in (scale, shift)))
    assert_close(net.run(x, device="numpy"), expected)


@pytest.mark.parametrize("scale", [1, 2])
def test_a_group_norm_as_pytorch_exports_it(scale):
    def model(graph, x):
        norm = one("InstanceNormalization", np.full(2, scale, np.float32), np.zeros(2, np.float32))
        return graph.node("Reshape", norm(graph, graph.node("Reshape", x, [0, 2, -1])), [0, *IMAGE])

    assert (agree(model, IMAGE) == ["group_norm"]) == (scale == 1)


@pytest.mark.parametrize("is_affine", [True, False])
def test_a_batch_norm_trains(rng, is_affine):
    def model(graph, x):
        affine = [graph.constant(vector(5), name, learned=True) if is_affine else None for name in "wb"]
        running = (graph.constant(vector(5), name) for name in "mv")
        return graph.node("BatchNormalization", x, *affine, *running, momentum=float(np.float32(0.99)))

    x, net = rng.standard_normal((4, *TOKENS), np.float32), imported(model, TOKENS)
    affine = [torch.tensor(vector(5))] * 2 if is_affine else []
    assert_close(
        net.run(x, device="numpy", training=True),
        F.batch_norm(torch.tensor(x), None, None, *affine, training=True),
    )
    assert [node.settings["momentum"] for node in net.nodes] == [0.01]
    assert set(net.state_dict()) == set("wbmv" if is_affine else "mv")


REDUCTIONS = ["Sum", "Mean", "Max", "Min", "Prod", "L1", "L2", "SumSquare", "LogSumExp"]


@pytest.mark.parametrize("name", REDUCTIONS)
@pytest.mark.parametrize(("axes", "keeps"), [([1], 1), ([-1, 2], 0), ([1, 3], 0)])
def test_reductions(name, axes, keeps):
    assert "transpose" not in agree(one(f"Reduce{name}", axes, keepdims=keeps), IMAGE, 18)


def test_the_other_spellings_of_reductions():
    agree(one("ReduceMax", axes=[1, 2, 3], keepdims=0), IMAGE, 11)
    agree(lambda g, x: g.node("ReduceLogSum", g.node("Softmax", x), [1]), TOKENS)
    agree(one("ReduceSum", np.zeros(0, np.int64), noop_with_empty_axes=1), TOKENS)
    agree(lambda g, x: g.node("ReduceSum", g.node("Flatten", x), [1]), IMAGE)
    agree(time_first(one("ReduceMean", [0])), TOKENS)
    agree(lambda g, x: g.node("Reshape", x, g.node("ReduceProd", [[0, 1], [5, 8]], [1], keepdims=0)), TOKENS)


@pytest.mark.parametrize("keeps", [0, 1])
def test_a_mean_over_the_pixels_is_global_pooling(keeps):
    assert agree(one("ReduceMean", [-1, -2], keepdims=keeps), IMAGE) == ["global_avg_pooling"]


@pytest.mark.parametrize("way", [{}, {"exclusive": 1}, {"exclusive": 1, "reverse": 1}], ids=str)
def test_cumulative_sums(way):
    assert agree(one("CumSum", -2, **way), IMAGE) == ["cumulative_sum"]
    agree(lambda g, x: g.node("Reshape", x, g.node("CumSum", [0, 40], 0)), TOKENS)


def test_norms_and_log_sum_exp_at_their_edges():
    x = np.float32([[0, 0], [3, 4]])
    net = imported(one("ReduceL2", [1]), (2,))
    assert_close(
        net._gradients([x], np.ones((2, 1)), "numpy", False, of_inputs=True)["x"], [[0, 0], [0.6, 0.8]]
    )
    x = np.float32([[1000, 1000], [-np.inf, -np.inf], [np.inf, 0]])
    found = imported(one("ReduceLogSumExp", [1], keepdims=0), (2,)).run(x, device="numpy")
    assert_close(found, [1000 + np.log(2), -np.inf, np.inf], 1e-7)


@pytest.mark.parametrize("operator", ["ArgMax", "ArgMin"])
@pytest.mark.parametrize("attributes", [{"axis": 1}, {"axis": -1, "keepdims": 0, "select_last_index": 1}])
def test_argmax_and_argmin(operator, attributes):
    agree(lambda g, x: g.node(operator, g.node("Hardmax", x, axis=2), **attributes), IMAGE)


@pytest.mark.parametrize(
    ("model", "kind", "shared"),
    [
        (one("Dropout", ratio=0.25), "dropout", ()),
        (lambda g, x: g.node("Dropout", x, np.float32(0.25), True), "dropout", ()),
        (one("ChannelDropout", ratio=0.25), "channel_dropout", (2, 3)),
        (one("DropPath", ratio=0.25), "drop_path", (1, 2, 3)),
    ],
)
def test_dropouts(model, kind, shared):
    net, x = imported(model, IMAGE), np.ones((200, *IMAGE), np.float32)
    assert [node.type for node in net.nodes] == [kind]
    assert (net.run(x, device="numpy") == 1).all()
    y = net.run(x, device="numpy", training=True)
    assert (y == y.max(shared, keepdims=True)).all()
    assert np.ptp(y, 0).any() and (np.ptp(y, 1).any() == (1 not in shared))
    assert (y == 0).mean() == pytest.approx(0.25, abs=0.08)


@pytest.mark.parametrize(
    ("model", "complaint"),
    [
        (one("Softmax", axis=0), "mixes the samples"),
        (one("ReduceSum"), "mixes the samples"),
        (one("ArgMax"), "mixes the samples"),
        (one("MeanVarianceNormalization"), "mixes the samples"),
        (one("LayerNormalization", axis=0), "mixes the samples"),
        (one("LpNormalization", p=3), "p = 3"),
        (one("GroupNormalization", num_groups=4), "6 channels in 4 groups"),
        (one("BatchNormalization", None, None, None, None), "without running statistics"),
        (one("BatchNormalization", *[vector(5)] * 4), r"statistics of the shapes \(5,\)"),
        (one("Dropout", 0.5, True, seed=1), "a seed of its own"),
        (lambda g, x: g.node("DropPath", x.reshaped((-1, 7)), ratio=0.1), "first axis is not the batch"),
        (lambda g, x: g.node("ReduceMean", g.node("ArgMax", x, axis=1), [2]), "of int64"),
    ],
)
def test_what_is_refused(model, complaint):
    with pytest.raises(BadFormatError, match=complaint):
        imported(model, IMAGE)
