"""Layer, RMS, group and instance normalisation."""

import numpy as np
import pytest
from torch.nn import functional as F

from tests.snapshots.support import AtStep, new_run, outcome, trained
from tests.support import Layer, assert_close, device_for
from tests.znicz.single_layer import assert_computes, net_of
from veles_lite.error import BadFormatError, ConfigError
from veles_lite.net import Net
from veles_lite.snapshots import resume, save_snapshot
from veles_lite.testing import check_layer

LAYERS = [
    {"type": "layer_norm"},
    {"type": "rms_norm"},
    {"type": "group_norm", "groups": 4},
    {"type": "instance_norm"},
]
each_type = pytest.mark.parametrize("layer", LAYERS, ids=lambda layer: layer["type"])


def in_torch(layer):
    def function(x, weights=None, bias=None):
        kind, epsilon = layer["type"], layer.get("epsilon", 1e-5)
        last = x.shape[layer.get("axis", -1) :]
        if kind == "layer_norm":
            return F.layer_norm(x, last, weights, bias, epsilon)
        if kind == "rms_norm":
            return F.rms_norm(x, last, weights, epsilon) + (0 if bias is None else bias)
        y = x.movedim(-1, 1)
        y = (
            F.group_norm(y, layer["groups"], eps=epsilon)
            if "groups" in layer
            else F.instance_norm(y, eps=epsilon)
        )
        return y.movedim(1, -1) * (1 if weights is None else weights) + (0 if bias is None else bias)

    return function


def like_torch(layer, device, x, **options):
    return assert_computes(in_torch(layer), layer, device, x, **options)


@pytest.mark.kernels
@each_type
def test_like_torch(device, layer):
    like_torch(layer, device, (2, 3, 6, 36))


@each_type
@pytest.mark.parametrize("absent", [["weights"], ["bias"], ["weights", "bias"]], ids="-".join)
def test_without_scale_or_shift(device, layer, absent):
    included = {f"include_{name}": name not in absent for name in ("weights", "bias")}
    net = like_torch(layer | included | {"epsilon": 0.1}, device, (2, 5, 7, 36))
    assert set(net["layer"].parameters) == {"weights", "bias"} - {*absent}


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        ({"type": "layer_norm", "axis": 1}, (3, 40, 50, 5)),
        ({"type": "rms_norm", "axis": -2}, (3, 2, 5, 11)),
        ({"type": "layer_norm"}, (1, 192)),
        ({"type": "group_norm", "groups": 1}, (2, 40, 41, 17)),
        ({"type": "group_norm", "groups": 2}, (5, 18)),
    ],
)
def test_other_shapes(device, layer, shape):
    like_torch(layer, device, shape)


@pytest.mark.full
@each_type
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("channels", [4, 12, 20, 64, 100])
def test_any_number_of_channels(device, layer, dtype, channels):
    like_torch(layer, device, (3, 9, 11, channels), dtype=dtype)


@pytest.mark.parametrize("layer", LAYERS[2:], ids=lambda layer: layer["type"])
def test_sequences_have_channels_and_grey_images_one(rng, layer):
    x = rng.standard_normal((2, 5, 8)).astype(np.float32)
    found = Net.from_layers([layer], (5, 8), layout="NTC").run(x, device="numpy")
    assert_close(found, Net.from_layers([layer], (5, 1, 8)).run(x[:, :, None], device="numpy")[:, :, 0], 0)
    assert net_of({"type": "instance_norm"}, x.shape)["layer"].parameters["weights"] == (1,)


@pytest.mark.parametrize("layer", [LAYERS[0], {"type": "layer_norm", "axis": 1}, *LAYERS[2:]], ids=str)
def test_the_variance_survives_a_large_mean(device, rng, layer):
    """A float32 near 10,000 is a multiple of 0.001, and so is the mean that is taken away."""
    x = (rng.standard_normal((2, 20, 30, 96)) + 10_000).astype(np.float32)
    y = net_of(layer, x.shape).run(x, device=device)
    expected = net_of(layer, x.shape, dtype=np.float64).run(x, device="numpy")
    assert np.abs(y - expected).max() < 2e-3
    assert y.std() == pytest.approx(expected.std(), rel=1e-5)


def test_equal_values_give_the_bias(device):
    assert not Layer("layer_norm", device, np.full((2, 100), 0.1, np.float32)).run().any()


@each_type
def test_as_a_layer(layer):
    check_layer(layer, (3, 2, 3, 36))


@each_type
def test_spare_rows_that_are_not_finite_leave_the_gradients_alone(device, rng, layer):
    kind, settings = layer["type"], {key: layer[key] for key in layer if key != "type"}
    x, errors = rng.standard_normal((2, 3, 2, 3, 36), np.float32)
    x[2] = errors[2] = np.nan
    found = []
    for rows in (3, 2):
        pair = Layer(kind, device, x[:rows], {"batch_size": 2}, **settings)
        pair.run()
        found.append(pair.backward(errors[:rows], need_err_input=False).gradient_weights.mem.copy())
    assert_close(*found, 1e-6)


@each_type
def test_a_layer_on_numpy_takes_its_gradient_unit_along(ocl_device, layer):
    like_torch(layer | {"->": {"force_numpy": True}}, ocl_device, (2, 3, 2, 8))


@pytest.mark.parametrize(
    ("layer", "error", "complaint"),
    [
        ({"type": "group_norm", "groups": 4}, BadFormatError, "6 channels into 4 groups"),
        ({"type": "group_norm", "groups": 0}, ConfigError, "'groups'"),
        ({"type": "group_norm"}, ConfigError, "lacks 'groups'"),
        ({"type": "instance_norm"}, BadFormatError, "several pixels or steps"),
        ({"type": "layer_norm", "axis": 0}, BadFormatError, "the batch"),
        ({"type": "rms_norm", "epsilon": 0}, ConfigError, "'epsilon'"),
    ],
)
def test_mistakes(layer, error, complaint):
    with pytest.raises(error, match=complaint):
        net_of(layer, (2, 6))


@pytest.mark.parametrize("backend", ["numpy", pytest.param("cpu", marks=pytest.mark.full)])
def test_a_net_of_norms_and_shared_masks_resumes_to_the_bit(tmp_path, backend):
    layers = [
        {"type": "conv", "n_kernels": 4, "kx": 2, "ky": 2},
        *LAYERS,
        {"type": "channel_dropout", "dropout_ratio": 0.2},
        {"type": "activation_softmax", "axis": 1},
        {"type": "reduce", "operation": "max", "axes": 1},
        {"type": "drop_path", "dropout_ratio": 0.2},
        {"type": "softmax"},
    ]
    path, device, straight, resumed = (
        tmp_path / "run.safetensors",
        device_for(backend),
        new_run(layers),
        new_run(layers),
    )
    AtStep(straight, lambda step: step == 6 and save_snapshot(straight, path))
    expected = outcome(trained(straight, device))
    resume(resumed, path, device=device)
    resumed.run()
    assert outcome(resumed) == expected
    assert (straight["layer_norm_2"].weights.mem != 1).all()
