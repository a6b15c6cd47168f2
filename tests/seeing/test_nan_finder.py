"""By the time that the host sees a bad loss, every layer is bad. The message still names the first."""

import numpy as np
import pytest

from tests.support import device_for
from tests.training.nets import Probe, blobs, trained, workflow_of
from veles_lite.config import root
from veles_lite.znicz.evaluator import DivergenceError

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def net(depth=2, **settings):
    layers = [{"type": "all2all_tanh", "output_sample_shape": 8, "name": f"h{n}"} for n in range(depth)]
    return workflow_of([*layers, {"type": "softmax"}], batch=8, **settings)


def spoil(workflow, unit_name, array_name, index=3, run=2):
    """Put a NaN into a unit's array, just after one of its runs."""
    unit = workflow[unit_name]

    def look():
        if unit.run_calls == run:
            array = getattr(unit, array_name)
            array.map_write()
            array.plain[index] = np.nan

    probe = Probe(workflow, look)
    for successor in list(unit.links_to):
        successor.unlink_from(unit).link_from(probe)
    probe.link_from(unit)
    return workflow


def blame(workflow, device):
    with pytest.raises(DivergenceError) as caught:
        trained(workflow, device)
    return str(caught.value).partition("The first unit whose output went bad is ")[2]


@pytest.mark.kernels
def test_a_layer_in_the_middle_is_named(device):
    workflow = spoil(net(), "h1", "output")
    assert blame(workflow, device).startswith("All2AllTanh 'h1', whose input was still finite.")
    assert np.isnan(workflow["h0"].output.mem).all()


@pytest.mark.parametrize(
    ("unit", "array", "expected"),
    [
        ("loader", "minibatch_data", "ArrayLoader 'loader': its minibatch_data held NaN"),
        ("gd_h1", "err_input", "GDTanh 'gd_h1': its err_input, in the backward pass"),
        ("h1", "weights", "GDTanh 'gd_h1': its err_input"),
    ],
)
def test_other_origins(device, unit, array, expected):
    assert blame(spoil(net(), unit, array), device).startswith(expected)


def test_views_are_not_blamed():
    x = np.ones((32, 4), np.float32)
    dense, view = {"type": "all2all", "output_sample_shape": 4}, {"type": "reshape", "shape": 4}
    arrays = {"x_train": x, "y_train": x / 2}
    workflow = workflow_of([dense | {"name": "h0"}, view, dense, view], arrays, batch=8, loss_function="mse")
    assert blame(spoil(workflow, "h0", "output"), device_for("numpy")).startswith("All2All 'h0', whose input")


def test_weights_that_the_update_spoiled(device):
    workflow = net()
    workflow["gd_h1"].learning_rate = workflow["gd_h1"].weights_decay = 1e30
    assert "the weights of 'h1' had gone bad" in blame(workflow, device)


def test_a_net_with_more_arrays_than_one_launch_takes(ocl_device):
    assert blame(spoil(net(12), "h10", "output"), ocl_device).startswith("All2AllTanh 'h10'")


def test_spare_rows_are_not_blamed(device):
    workflow = spoil(net(arrays=blobs(train=12)), "h0", "output", index=-1)
    assert blame(spoil(workflow, "h1", "output"), device).startswith("All2AllTanh 'h1'")


def test_float64():
    root.common.engine.precision_type = "double"
    assert blame(spoil(net(), "h1", "output"), device_for("cpu")).startswith("All2AllTanh 'h1'")


def test_a_loss_that_overflows_by_itself(device):
    arrays = {key: value * 1e25 if key[0] == "y" else value for key, value in blobs().items()}
    workflow = workflow_of([{"type": "all2all"}], arrays, loader={"targets": "values"})
    assert blame(workflow, device).startswith("EvaluatorMSE 'evaluator'")
