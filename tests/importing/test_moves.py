"""The operators that move values, against onnxruntime, on tensors that lie in memory in any order."""

import numpy as np
import onnxruntime
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from onnx import helper, numpy_helper
from torch.nn import functional as F

from tests.importing.test_building import net_of, numbers, types
from tests.support import assert_close
from veles_lite.error import BadFormatError
from veles_lite.importing.builder import Graph, known
from veles_lite.znicz.resizing import COORDINATES, ROUNDINGS

SHAPE, BATCH, END = (8, 4, 6), 3, 2**63 - 1
X = object()
#: Each sweep runs for several modes or devices.
FEW = settings(max_examples=max(1, settings().max_examples // 5))


def floats(*values):
    return np.float32(values)


def by_onnxruntime(operator, inputs, attributes, opset):
    names = ["" if value is None else f"x{place}" for place, value in enumerate(inputs)]
    given = [
        numpy_helper.from_array(np.asarray(x), name) for x, name in zip(inputs, names, strict=True) if name
    ]
    count = attributes.get("num_outputs", 1)
    outputs = [helper.make_empty_tensor_value_info(f"y{place}") for place in range(count)]
    if opset < 18 or len(inputs) > 1:
        attributes = {key: value for key, value in attributes.items() if key != "num_outputs"}
    node = helper.make_node(operator, names, [y.name for y in outputs], **attributes)
    graph = helper.make_graph([node], "test", [], outputs, given)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, {})


def check(operator, inputs, attributes, opset=19, shape=SHAPE):
    """Compare with onnxruntime in each memory order, and return the net for an input that is not transposed.

    An input may be a function of the batch size.
    """

    def given(x, batch):
        return [x if each is X else each(batch) if callable(each) else each for each in inputs]

    def apply(graph, x):
        graph.opset = opset
        return graph.node(operator, *given(x, graph.batch_size), **attributes)

    def in_another_order(graph, x):
        return apply(graph, graph.formula("x0", x).moved(-1, 1))

    x = numbers(BATCH, *shape)
    expected = by_onnxruntime(operator, given(x, BATCH), attributes, opset)
    net, moved = net_of(apply, shape), np.moveaxis(x, 1, -1)
    graph = Graph(BATCH)
    folded = apply(graph, graph.constant(x))
    for found in (
        net.run(x, device="numpy"),
        net_of(in_another_order, moved.shape[1:]).run(moved, device="numpy"),
        tuple(map(known, folded)) if isinstance(folded, tuple) else known(folded),
    ):
        for ours, theirs in zip(found if isinstance(found, tuple) else [found], expected, strict=True):
            assert_close(ours, theirs, 1e-5)
    return net


def alike(indices):
    return lambda batch: np.broadcast_to(indices, (batch, *np.shape(indices))).copy()


@pytest.mark.parametrize(
    ("operator", "inputs", "attributes", "opset"),
    [
        ("Slice", [X], {"starts": [0, 1, -3], "ends": [END, 100, -1]}, 9),
        ("Slice", [X, [-1, -100, 0], [-END, -END, END], [-1, 2, 0], [-2, -1, 1]], {}, 13),
        ("Split", [X], {"axis": 1, "split": [1, 7], "num_outputs": 2}, 11),
        ("Split", [X], {"axis": -1, "num_outputs": 3}, 13),
        ("Split", [X, [3, 1]], {"axis": 2, "num_outputs": 2}, 18),
        ("Split", [X], {"axis": 1, "num_outputs": 3}, 18),
        ("Concat", [X, alike(numbers(8, 1, 6)), X], {"axis": -2}, 13),
        ("Concat", [lambda batch: np.zeros((batch, 0, 4, 6), np.float32), X, X], {"axis": 1}, 13),
        ("Gather", [X, -1], {"axis": 1}, 13),
        ("Gather", [X, [[5, 0, 0], [1, -2, 3]]], {"axis": 3}, 13),
        ("Gather", [X, [[6, 4], [2, 0]]], {"axis": 1}, 13),
        ("GatherElements", [X, alike(np.broadcast_to([[3], [-4]], (7, 2, 6)))], {"axis": 2}, 13),
        ("GatherElements", [X, alike(np.arange(90).reshape(5, 3, 6) % 7)], {"axis": 1}, 13),
        ("GatherND", [X, alike([[[7, 0], [1, -1]], [[1, 1], [2, 3]]])], {"batch_dims": 1}, 13),
        ("GatherND", [X, alike(np.arange(16).reshape(8, 2, 1) % 3)], {"batch_dims": 2}, 13),
        ("Expand", [X, [1, 1, 6]], {}, 13),
        ("Tile", [X, [1, 2, 1, 3]], {}, 13),
        ("Pad", [X], {"pads": [0, 0, 1, 2, 0, 3, 0, 1], "value": 1.5}, 9),
        ("Pad", [X, [0, 0, -1, 2, 0, 0, 2, -3], np.float32(-7)], {}, 13),
        *(
            ("Pad", [X, [1, 2, 3, -1], None, [-2, 1]], {"mode": mode}, 19)
            for mode in ("reflect", "edge", "wrap")
        ),
        ("CenterCropPad", [X, [5, 9, 3]], {"axes": [1, 2, 3]}, 18),
        *(("DepthToSpace", [X], {"blocksize": 2, "mode": mode}, 13) for mode in ("DCR", "CRD")),
        ("SpaceToDepth", [X], {"blocksize": 2}, 13),
        ("Trilu", [X, 1], {}, 14),
        ("Trilu", [X], {"upper": 0}, 14),
        *(("Upsample", [X, floats(1, 1, 2, 1.5)], {"mode": mode}, 9) for mode in ("nearest", "linear")),
        ("Upsample", [X], {"scales": [1.0, 1.0, 3.0, 2.0]}, 7),
        *(("Resize", [X, floats(1, 1, 2.5, 0.7)], {"mode": mode}, 10) for mode in ("nearest", "linear")),
        ("Resize", [X, floats(), floats(), lambda batch: [batch, 8, 7, 5]], {"mode": "linear"}, 11),
        ("Resize", [X, None, None, [9, 5]], {"axes": [3, 2], "keep_aspect_ratio_policy": "not_larger"}, 19),
        ("Resize", [X, None, None, [3, 5]], {"axes": [2, 3], "keep_aspect_ratio_policy": "not_smaller"}, 19),
        ("Resize", [X, None, floats(1, 1, 0.6, 0.4)], {"mode": "linear", "antialias": 1}, 19),
        ("Resize", [X, None, floats(1, 1, 0.8, 0.5)], {"mode": "cubic", "antialias": 1}, 19),
        (
            "Resize",
            [X, None, floats(1, 1, 2, 0.8)],
            {"mode": "cubic", "exclude_outside": 1, "cubic_coeff_a": -0.5},
            19,
        ),
    ],
)
def test_an_operator(operator, inputs, attributes, opset):
    check(operator, inputs, attributes, opset)


@pytest.mark.parametrize("coordinates", COORDINATES)
@FEW
@given(
    st.lists(st.integers(1, 30), min_size=4, max_size=4),
    st.sampled_from([None, None, 0.6, 1.5, 2, 2.3]),
    st.sampled_from(["linear", "cubic", *ROUNDINGS]),
)
def test_any_resizing(coordinates, sizes, scale, mode):
    *size, height, width = sizes
    attributes = {"mode": "nearest", "nearest_mode": mode} if mode in ROUNDINGS else {"mode": mode}
    attributes |= {"coordinate_transformation_mode": coordinates, "extrapolation_value": 2.0}
    roi = floats(0, 0, 0.25, -0.125, 1, 1, 0.75, 1.25) if "crop" in coordinates else floats()
    wanted = [floats(1, 1, scale, scale)] if scale else [floats(), lambda batch: [batch, 2, *size]]
    results = [int(np.float32(scale) * np.float32(side)) for side in (height, width)] if scale else size
    # onnxruntime copies an axis that keeps its size, whatever its coordinates.
    assume(min(results) > 0 and results[0] != height and results[1] != width)
    opset = 11 if coordinates == "tf_half_pixel_for_nn" else 19
    check("Resize", [X, roi, *wanted], attributes, opset, (2, height, width))


def test_a_regular_run_is_a_slice_and_a_whole_one_nothing():
    def layers(indices):
        return set(types(net_of(lambda graph, x: graph.node("Gather", x, indices, axis=1), (6,))))

    assert [layers(indices) for indices in ([5, 3, 1], [1, 0, 2])] == [{"slice"}, {"gather"}]
    assert layers(np.arange(6)) == {"expression"}


def test_queries_keys_and_values_take_one_copy_each():
    def parts(graph, x):
        heads = x.reshaped((graph.batch_size, 7, 3, 2, 4)).transposed((2, 0, 3, 1, 4))
        return tuple(graph.node("Gather", heads, part) for part in range(3))

    net, x = net_of(parts, (7, 24)), numbers(2, 7, 24)
    assert [kind for kind in types(net) if kind != "reshape"] == ["slice"] * 3
    assert_close(net.run(x, device="numpy"), x.reshape(2, 7, 3, 2, 4).transpose(2, 0, 3, 1, 4), 0)


@pytest.mark.parametrize("operator", ["Expand", "Tile"])
def test_a_class_token_and_a_resized_position_table_learn(operator):
    values = {"token": numbers(1, 1, 5), "table": numbers(1, 3, 3, 5, seed=1)}

    def embed(graph, x):
        token, table = (graph.constant(array, name, learned=True) for name, array in values.items())
        table = graph.node("Resize", table.moved(-1, 1), None, None, [1, 5, 2, 4], mode="cubic")
        x = graph.node("Add", x, table.moved(1, -1).reshaped((1, 8, 5)))
        return graph.node("Concat", graph.node(operator, token, [graph.batch_size, 1, 1]), x, axis=1)

    net, x, errors = net_of(embed, (8, 5)), numbers(4, 8, 5), numbers(4, 9, 5)
    token, table = (torch.tensor(array, requires_grad=True) for array in values.values())
    resized = F.interpolate(table.movedim(-1, 1), (2, 4), mode="bicubic").movedim(1, -1).reshape(1, 8, 5)
    expected = torch.cat([token.expand(4, 1, 5), torch.tensor(x) + resized], 1)
    expected.backward(torch.tensor(errors))
    assert_close(net.run(x, device="numpy"), expected.detach())
    gradients = net.gradients(x, err_output=errors, device="numpy")
    assert_close(gradients["token"], token.grad)
    assert_close(gradients["table"], table.grad)


def test_folding_keeps_large_whole_numbers():
    graph, large = Graph(1), np.array([END, 5, -END])
    assert known(graph.node("Tile", large, [2])).tolist() == [END, 5, -END] * 2
    assert known(graph.node("Pad", large, [1, -1])).tolist() == [0, END, 5]


@pytest.mark.parametrize(
    ("operator", "inputs", "attributes", "complaint"),
    [
        ("Slice", [X, [1], [END], [0]], {}, "mixes the samples"),
        ("Slice", [X, [0], [30], [0]], {}, "mixes the samples"),
        ("Slice", [X, [-1], [-END], [0], [-1]], {}, "mixes the samples"),
        ("Slice", [X, [0, 0], [1, 1], [1, -3]], {}, "an axis twice"),
        ("Split", [X], {"num_outputs": 2}, "mixes the samples"),
        ("Split", [X, [3, 3]], {"axis": 1}, "do not add up"),
        ("Split", [X], {"axis": 1, "num_outputs": 10**12}, "there may be from 1 to"),
        ("Concat", [X, X], {"axis": 0}, "mixes the samples"),
        ("Concat", [X, numbers(1, 8, 4, 6)], {"axis": 1}, "of the shapes"),
        ("Gather", [X, 0], {}, "mixes the samples"),
        ("Gather", [X, 8], {"axis": 1}, "out of range"),
        ("Gather", [X, X], {"axis": 1}, "with an index that is computed"),
        ("Pad", [X, [1, 0, 0, 0, 0, 0, 0, 0]], {}, "mixes the samples"),
        ("Pad", [X, [1, 1]], {}, "2 margins for 4 axes"),
        ("Pad", [X, [0, 10**12], None, [1]], {"mode": "edge"}, "268,435,456"),
        ("Tile", [X, [2, 1, 1, 1]], {}, "mixes the samples"),
        ("Tile", [[1.0, 2.0], [10**12]], {}, "268,435,456"),
        ("Resize", [X, None, floats(2, 1, 1, 1)], {}, "mixes the samples"),
        ("Resize", [X], {}, "without either a scale or a size"),
        ("Resize", [X, None, floats(1, 1, np.nan, 1)], {}, "not an integer"),
        ("Resize", [X, None, floats(1, 1, 1e6, 1e6)], {}, "268,435,456"),
        ("Resize", [X, None, floats(1, 1, 2, 2)], {"mode": "area"}, "'cubic', not 'area'"),
        ("DepthToSpace", [X], {"blocksize": 2, "mode": "RCD"}, "with the mode 'RCD'"),
    ],
)
def test_what_cannot_be_done_is_refused(operator, inputs, attributes, complaint):
    with pytest.raises(BadFormatError, match=complaint):
        net_of(
            lambda graph, x: graph.node(
                operator, *(x if each is X else each for each in inputs), **attributes
            ),
            SHAPE,
        )
