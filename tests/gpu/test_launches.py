"""What the host code asks of a large card. Launches are counted and not run, so any device will do."""

import collections

import numpy as np
import pyopencl as cl
import pytest

from tests.gpu.cards import CARDS, device_like
from veles_lite.znicz.bases.filters import PassRunner
from veles_lite.znicz.blocks import resnet18
from veles_lite.znicz.standard_workflow import StandardWorkflow

COMPUTE_UNITS = CARDS["nvidia"].compute_units


@pytest.fixture(scope="module")
def step():
    """ResNet-18, and the kernels of one of its training steps at 128 px and batch 32."""
    device, launched = device_like(CARDS["nvidia"]), []
    device.on_launch = lambda kernel, event: launched.append(kernel)
    workflow = StandardWorkflow(
        layers=resnet18(1000),
        loader_name="arrays",
        loader_config={
            "arrays": {"x_train": np.zeros((96, 128, 128, 3), np.uint8), "y_train": np.arange(96) % 4},
            "minibatch_size": 32,
            "validation_ratio": 0,
        },
        keep="needed",
        decision_config={"max_epochs": 1},
        gd_config={"gradient_moment": 0.9, "weights_decay": 1e-4},
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cl, "enqueue_nd_range_kernel", lambda queue, *_: cl.enqueue_marker(queue))
        workflow.initialize(device=device)
        workflow.run()
    # Each of the three steps begins with the loader's gather. The second step is the one that is returned.
    _, start, end = (index for index, kernel in enumerate(launched) if kernel.name == "gather")
    return workflow, launched[start:end]


def test_a_step_takes_few_launches(step):
    _, launched = step
    counts = collections.Counter(kernel.name for kernel in launched)
    # Each of the 21 layers with weights has three products, except that the first needs no err_input.
    assert counts["product_gpu"] == 21 + 20 + 21
    assert counts["update"] == counts["find_nan"] == 1
    assert counts.total() <= 180, counts


def test_products_with_enough_work_fill_the_card_with_large_tiles(step):
    workflow, launched = step
    layers = [unit for unit in workflow if isinstance(unit, PassRunner) and unit.geometry_.flops > 10**8]
    assert len(layers) == 2 * 20
    for unit in layers:
        groups = [
            k.global_size[0] // k.local_size[0]
            for k in launched
            if k.owner == unit.name and k.name == "product_gpu"
        ]
        for choice in unit.kernel_choices.values():
            assert choice["side"] ** 2 * choice["rows"] * choice["columns"] >= 32 * 32, unit.name
        assert min(groups) >= 0.7 * COMPUTE_UNITS, unit.name
