"""The layers that slice, join, gather, pad and resize, against PyTorch."""

import pickle

import numpy as np
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch.nn import functional as F

from tests.snapshots.support import images, new_run, outcome, trained
from tests.support import Layer, assert_close, device_for
from tests.znicz.single_layer import assert_computes
from veles_lite import import_model, load_model, save_model
from veles_lite.error import UserError
from veles_lite.net import Net
from veles_lite.net.parameters import Parameters
from veles_lite.net.running import Mode, build_executable
from veles_lite.testing import check_layer

IMAGES = (2, 5, 7, 3)
CROP = {"coordinates": "tf_crop_and_resize", "region": ((0.1, 1.3), (-0.2, 0.8)), "value": 3.0}
#: Each sweep runs for several modes or devices.
FEW = settings(max_examples=max(1, settings().max_examples // 5))


def planar(function):
    return lambda x: function(x.movedim(-1, 1)).movedim(1, -1)


def resize(**keywords):
    return {"type": "resize", **keywords}


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        ({"type": "slice", "axes": (1, -1), "starts": (1, None), "steps": (2, -1)}, IMAGES),
        ({"type": "split", "parts": 3, "part": -1}, (2, 5, 27)),
        ({"type": "gather", "indices": (4, 0, 0, -1), "axis": 1}, IMAGES),
        ({"type": "expand", "size": (4, 9), "axes": (1, 3)}, (2, 1, 3, 1)),
        ({"type": "concat", "axis": 1}, [IMAGES, (2, 1, 7, 3)]),
        ({"type": "concat", "axis": -1}, [(2, 4, 3), (2, 4, 9), (2, 4, 1)]),
        ({"type": "pad", "pads": ((1, -2), (0, 3)), "value": -2.5}, IMAGES),
        ({"type": "pad", "pads": (2, 1), "mode": "edge"}, IMAGES),
        ({"type": "pad", "pads": (9, 1), "mode": "reflect"}, IMAGES),
        ({"type": "pad", "pads": (2, -1), "axes": (1, 3), "mode": "wrap"}, IMAGES),
        (resize(scale=2), IMAGES),
        (resize(size=(8, 3), mode="nearest-exact"), (2, 5, 7)),
        (resize(scale=1.7, mode="linear"), IMAGES),
        (resize(size=(9, 4), mode="cubic", coordinates="align_corners"), IMAGES),
        (resize(size=(9, 8), mode="cubic"), IMAGES),
        (resize(size=3, mode="cubic", antialias=True), IMAGES),
        (resize(size=(6, 5), mode="linear", **CROP), IMAGES),
        (resize(size=(6, 5), **CROP), IMAGES),
    ],
    ids=str,
)
def test_the_layers_are_right(layer, shape):
    check_layer(layer, shape)


@pytest.mark.kernels
@pytest.mark.parametrize("channels", [1, 5, 9, 43])
def test_sums_from_tables(device, channels):
    function = planar(lambda x: F.interpolate(x, (3, 2), mode="bilinear"))
    assert_computes(function, resize(size=(3, 2), mode="linear"), device, (2, 2, 3, channels))


@pytest.mark.kernels
def test_copies_that_fill_repeat_and_go_backwards(device):
    assert_computes(
        lambda x: F.pad(x, (9, -1, 1, 0), value=2),
        {"type": "pad", "pads": ((1, 0), (9, -1)), "value": 2},
        device,
        (2, 2, 10),
    )
    assert_computes(
        lambda x: x.expand(-1, 3, 11), {"type": "expand", "size": 11, "axes": 2}, device, (2, 3, 1)
    )
    assert_computes(
        lambda x: x.flip(1, 2)[..., ::2],
        {"type": "slice", "axes": (1, 2), "steps": (-1, -2)},
        device,
        (2, 3, 9),
    )


shapes = st.lists(st.integers(1, 12), min_size=1, max_size=4).map(lambda sizes: (2, *sizes))


def some_axes(data, shape):
    return data.draw(st.lists(st.integers(1, len(shape) - 1), min_size=1, unique=True))


@FEW
@given(shapes, st.data())
def test_any_slice(device, shape, data):
    axes = some_axes(data, shape)
    parts = [data.draw(st.slices(shape[axis])) for axis in axes]
    assume(all(range(shape[axis])[part] for axis, part in zip(axes, parts, strict=True)))

    def function(x):
        for axis, part in zip(axes, parts, strict=True):
            x = x.index_select(axis, torch.tensor(range(shape[axis])[part]))
        return x

    bounds = {f"{name}s": [getattr(part, name) for part in parts] for name in ("start", "stop", "step")}
    assert_computes(function, {"type": "slice", "axes": axes, **bounds}, device, shape)


@FEW
@given(shapes, st.data())
def test_any_gather_concat_and_expand(device, shape, data):
    axis, *_ = axes = some_axes(data, shape)
    indices = data.draw(st.lists(st.integers(0, shape[axis] - 1), min_size=1, max_size=20))
    layer = {"type": "gather", "indices": indices, "axis": axis - len(shape)}
    assert_computes(lambda x: x.index_select(axis, torch.tensor(indices)), layer, device, shape)
    small = tuple(1 if each in axes else size for each, size in enumerate(shape))
    layer = {"type": "expand", "axes": axes, "size": [shape[each] for each in axes]}
    assert_computes(lambda x: x.expand(shape), layer, device, small, dtype=np.float64)
    other = (*shape[:axis], len(indices), *shape[axis + 1 :])
    assert_computes(
        lambda *x: torch.cat(x, axis), {"type": "concat", "axis": axis}, device, shape, other, shape
    )


@pytest.mark.parametrize(
    ("mode", "torch_mode"), [("constant",) * 2, ("reflect",) * 2, ("edge", "replicate"), ("wrap", "circular")]
)
@FEW
@given(
    st.lists(st.tuples(st.integers(-2, 2), st.integers(-2, 2)), min_size=1, max_size=3), st.integers(1, 10)
)
def test_any_padding(device, mode, torch_mode, pads, channels):
    function = planar(lambda x: F.pad(x, [pad for pair in pads[::-1] for pad in pair], torch_mode))
    layer = {"type": "pad", "pads": pads, "mode": mode, "axes": list(range(1, 1 + len(pads)))}
    assert_computes(function, layer, device, (2, *(5, 6, 7)[: len(pads)], channels))


INTERPOLATIONS = [
    ({"mode": "nearest"}, {"mode": "nearest"}),
    ({"mode": "nearest-exact"}, {"mode": "nearest-exact"}),
    ({"mode": "linear"}, {"mode": "bilinear"}),
    ({"mode": "cubic"}, {"mode": "bicubic"}),
    ({"mode": "linear", "coordinates": "align_corners"}, {"mode": "bilinear", "align_corners": True}),
    ({"mode": "cubic", "coordinates": "align_corners"}, {"mode": "bicubic", "align_corners": True}),
    ({"mode": "linear", "antialias": True}, {"mode": "bilinear", "antialias": True}),
    ({"mode": "cubic", "antialias": True}, {"mode": "bicubic", "antialias": True}),
]


@pytest.mark.parametrize(("keywords", "torch_keywords"), INTERPOLATIONS, ids=str)
@FEW
@given(st.lists(st.integers(1, 13), min_size=4, max_size=4), st.sampled_from([None, 0.5, 1.0625, 1.75, 2, 3]))
def test_any_interpolation(keywords, torch_keywords, sizes, scale):
    *size, height, width = sizes
    assume(scale is None or min(height, width) * scale >= 1)
    # Where a scale changes no size, PyTorch's other modes have a gradient that is not their output's.
    assume(scale != 1.0625 or keywords == {"mode": "linear"})
    keywords, torch_keywords = (
        (keywords | {"scale": scale}, torch_keywords | {"scale_factor": scale})
        if scale
        else (keywords | {"size": size}, torch_keywords | {"size": size})
    )
    function = planar(lambda x: F.interpolate(x, **torch_keywords))
    assert_computes(function, resize(**keywords), device_for("cpu"), (2, height, width, 3))


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact"])
def test_ties_between_neighbours_fall_as_in_pytorch(mode):
    for length, size in [(2, 82), (26, 22), (14, 46), (2, 47), (6, 37), (30, 58)]:
        x = np.arange(length, dtype=np.float32)[None, None]
        found = Layer("resize", device_for("numpy"), x, size=(1, size), mode=mode).run()
        np.testing.assert_array_equal(found, F.interpolate(torch.tensor(x)[None], (1, size), mode=mode)[0])


def test_three_axes_at_once(device):
    function = planar(lambda x: F.interpolate(x, (5, 3, 7), mode="trilinear"))
    assert_computes(function, resize(size=(5, 3, 7), mode="linear"), device, (2, 3, 4, 5, 2))


@pytest.mark.kernels
@pytest.mark.parametrize("size", [(5, 7), (1, 2)])
def test_few_channels_and_many_more_or_fewer_rows(device, size):
    function = planar(lambda x: F.interpolate(x, size, mode="bilinear"))
    assert_computes(function, resize(size=size, mode="linear"), device, (2, 2, 3, 2))


def test_work_is_shared_among_cores(ocl_device):
    function = planar(lambda x: F.interpolate(x, (37, 41), mode="bicubic"))
    assert_computes(function, resize(size=(37, 41), mode="cubic"), ocl_device, (3, 16, 17, 40))


@pytest.mark.parametrize("layer", [{"type": "gather", "indices": (2, 0, 1, 3, 0)}, resize(scale=2, axes=1)])
def test_picking_keeps_every_bit(device, layer):
    x = np.float32([[-0.0, np.inf, -np.inf, 1]])
    expected = x[:, layer.get("indices", np.arange(8) // 2)]
    assert Net.from_layers([layer], 4).run(x, device=device).tobytes() == expected.tobytes()


@pytest.mark.parametrize(
    ("parts", "joiner"),
    [
        ([(4, 6, 1), (0, 2, 1), (2, 4, 1)], "Concat"),
        ([(0, 2, 1), (1, 3, 1), (4, 6, 1)], "Add"),
        ([(0, 2, 1), (2, 4, 1)], "Add"),
        ([(0, 3, 1), (5, 2, -1)], "Add"),
        ([(0, 6, 2), (1, 6, 2)], "Add"),
    ],
)
def test_the_gradients_of_parts_that_make_a_whole_are_joined_and_not_summed(device, rng, parts, joiner):
    layers = [{"type": "activation_mul", "factor": 2, "name": "whole"}]
    for index, (start, stop, step) in enumerate(parts):
        bounds = {"starts": start, "stops": stop, "steps": step}
        layers.append({"type": "slice", "name": f"p{index}", "inputs": ["whole"], "axes": 1, **bounds})
    net = Net.from_layers(
        [*layers, {"type": "concat", "inputs": [part["name"] for part in layers[1:]]}], (6, 1, 1)
    )
    x, errors = rng.random((2, 6, 1, 1)), rng.random((2, *net.nodes[-1].output.sample_shape), np.float32)
    expected = np.zeros((2, 6))
    for index, part in enumerate(parts):
        expected[:, slice(*part)] += 2 * errors[:, :, 0, index]
    assert_close(
        net._gradients([x], errors, device, False, of_inputs=True)["input"], expected.reshape(x.shape)
    )
    mode = Mode(2, backward=True, of_inputs=True)
    units = build_executable(Parameters(net, device), mode).gradient_units.units
    assert [type(unit).__name__ for unit in units if unit.name == "err_sum_whole"] == [joiner]
    assert [unit.need_err_input for unit in units if unit.name == "gd_p0"] == [joiner == "Add"]


#: A view of the loader's own minibatch, and each kind of move after it.
TRAINED = [
    {"type": "reshape", "shape": (6, 3, 4)},
    {"type": "pad", "pads": 1, "mode": "reflect"},
    {"type": "conv", "name": "conv", "n_kernels": 4, "kx": 1, "ky": 1},
    *({"type": "split", "name": f"p{part}", "inputs": ["conv"], "parts": 2, "part": part} for part in (0, 1)),
    {"type": "concat", "inputs": ["p1", "p0"], "axis": 2},
    resize(scale=(2, 0.5), mode="linear"),
    {"type": "transpose", "axes": (3, 1, 2)},
    {"type": "reshape", "shape": -1},
    {"type": "softmax", "output_sample_shape": 3},
]


@pytest.mark.parametrize(
    "zero_copy", [None, *(pytest.param(each, marks=pytest.mark.full) for each in (True, False))]
)
def test_a_net_of_moves_trains_and_predicts(tmp_path, zero_copy):
    device, arrays = (
        device_for("numpy") if zero_copy is None else device_for("cpu", zero_copy=zero_copy),
        images(),
    )
    listed, built = trained(new_run(TRAINED)), trained(new_run(Net.from_layers(TRAINED, (6, 6, 2))), device)
    assert_close(built["conv"].weights, listed["conv"].weights)
    assert outcome(built)["epochs"][-1]["train_loss"] < outcome(built)["epochs"][0]["train_loss"]

    (fresh := new_run(TRAINED)).initialize(device=device)
    twin = trained(pickle.loads(pickle.dumps(fresh)), device)
    assert_close(twin["conv"].weights, built["conv"].weights, 0)

    save_model(built, path := tmp_path / "net.safetensors")
    assert_close(
        load_model(path, device=device, batch_size=4).predict(arrays["x_test"]),
        load_model(listed, device="numpy").predict(arrays["x_test"]),
    )


def test_padding_with_infinity_is_saved(tmp_path):
    net = Net.from_layers([{"type": "pad", "pads": (1, -3), "axes": 1, "value": -np.inf}], 3)
    save_model(net, path := tmp_path / "net.safetensors")
    assert import_model(path).run(np.ones((1, 3)), device=device_for("cpu")).tolist() == [[-np.inf]]


@pytest.mark.parametrize(
    ("layer", "complaint"),
    [
        ({"type": "slice", "axes": 0, "stops": 1}, "which is the batch"),
        ({"type": "slice", "axes": 1, "starts": 5}, "leaves nothing of the axis 1"),
        ({"type": "slice", "axes": 1, "steps": 0}, "cannot be 0"),
        ({"type": "slice", "axes": (1, 2), "starts": (1,)}, "a value for each of the axes"),
        ({"type": "slice", "axes": 1, "starts": 0.5}, "'starts' .* a whole number"),
        ({"type": "split", "parts": 2, "part": 0}, "cannot cut the 3 values"),
        ({"type": "split", "parts": (1, 1), "part": 0}, "cannot cut the 3 values"),
        ({"type": "split", "parts": 3, "part": 3}, "no part 3"),
        ({"type": "gather", "indices": (0, 3)}, "the index 3, beyond the axis 3"),
        ({"type": "gather", "indices": ()}, "is empty"),
        ({"type": "gather", "indices": ((0, 1), (1, 0))}, "one whole number or several"),
        ({"type": "expand", "size": 9}, "repeats axes of size 1"),
        ({"type": "concat", "inputs": ["input"] * 2, "axis": -4}, "which is the batch"),
        ({"type": "pad", "pads": (1, 2, 3, 4)}, r"a pair \(before, after\)"),
        ({"type": "pad", "pads": -3}, "leaves nothing of the axis 1"),
        ({"type": "pad", "pads": 1, "mode": "reflected"}, "Did you mean 'reflect'"),
        ({"type": "pad", "pads": (3, -2), "mode": "reflect"}, "would reflect what it crops"),
        ({"type": "pad", "pads": 1, "value": "none"}, "must be a number"),
        (resize(), "needs a 'size' or a 'scale'"),
        (resize(scale=0.1), "leaves nothing"),
        (resize(scale=np.nan), "'scale' .* a number above 0"),
        (resize(scale=2, size=3), "where its scale gives 10"),
        (resize(scale=2, mode="bilinear"), "Did you mean 'linear'"),
        (resize(scale=2, antialias=True), "only in the modes"),
        (resize(scale=2, coordinates="tf_crop_and_resize"), "takes a 'region'"),
    ],
    ids=str,
)
def test_wrong_settings_are_named(layer, complaint):
    with pytest.raises(UserError, match=complaint):
        Net.from_layers([layer], IMAGES[1:])


def test_an_absurd_size_is_refused_before_its_tables_are_made():
    with pytest.raises(UserError, match="the limit is"):
        Net.from_layers([resize(size=10**10, mode="cubic")], IMAGES[1:]).run(np.ones(IMAGES), device="numpy")
