"""Units that read one Array of weights share its packed copies."""

import gc

import numpy as np
import pytest

from tests.support import assert_close, device_for
from veles_lite.memory import Array
from veles_lite.znicz.compute.product.stages import packed_bytes
from veles_lite.znicz.conv import Conv

pytestmark = pytest.mark.kernels

LAYOUTS = {
    "tiles": {"algorithm": "direct"},
    "grouped tiles": {"algorithm": "direct", "groups": 2},
    "winograd": {"algorithm": "winograd"},
    "depthwise": {"groups": 8},
    "float16": {"input_precision": "float16"},
}


def conv_on(weights, x, device, settings):
    conv = Conv(None, n_kernels=len(weights), kx=3, ky=3, padding=1, include_bias=False, **settings)
    conv.input, conv.weights, conv.training = Array(x.copy()), weights, False
    conv.initialize(device=device)
    return conv


def launches_of(conv, monkeypatch):
    launched = []
    conv.input.assign(conv.input.mem.copy())  # Otherwise the input's float16 copy would be reused too.
    with monkeypatch.context() as patch:
        patch.setattr(conv.device, "on_launch", lambda kernel, event: launched.append(kernel.name))
        conv.run()
    return launched


@pytest.mark.parametrize("form", LAYOUTS)
def test_batch_sizes_share_one_copy_that_is_packed_once_for_each_change(form, rng, monkeypatch):
    settings, device = LAYOUTS[form], device_for("cpu", vector_width=4, cores=2)
    x = rng.standard_normal((3, 6, 6, 8), np.float32)
    weights = Array(rng.standard_normal((8, 72 // settings.get("groups", 1)), np.float32))
    large = conv_on(weights, x, device, settings)
    size = packed_bytes(weights)
    small = conv_on(weights, x[:2], device, settings)
    assert packed_bytes(weights) == size > 0
    for first, second in ((large, small), (small, large)):
        packing, later = launches_of(first, monkeypatch), launches_of(second, monkeypatch)
        assert len(packing) > len(later) == len(launches_of(first, monkeypatch))
        expected = conv_on(
            Array(weights.mem.copy()), x, device_for("numpy"), settings | {"algorithm": "auto"}
        )
        expected.run()
        assert_close(large.output, expected.output)
        assert_close(small.output, expected.output[:2])
        weights.assign(rng.standard_normal(weights.shape))


def test_cores_share_the_packed_tiles(rng):
    x, weights = np.zeros((8, 16, 16, 8), np.float32), Array(rng.standard_normal((8, 72), np.float32))
    units = [
        conv_on(weights, x, device_for("cpu", vector_width=4, cores=n), LAYOUTS["tiles"]) for n in (1, 16)
    ]
    assert packed_bytes(weights) == weights.nbytes
    del units
    gc.collect()
    assert packed_bytes(weights) == 0


@pytest.mark.parametrize(("algorithm", "side"), [("direct", 2), ("winograd", 14)])
def test_a_later_batch_size_adopts_the_panels_and_keeps_its_bits(algorithm, side, rng):
    settings, device = {"algorithm": algorithm}, device_for("cpu", vector_width=8, cores=2)
    x, values = (rng.standard_normal(shape, np.float32) for shape in ((15, side, side, 256), (256, 9 * 256)))
    weights = Array(values.copy())
    first = conv_on(weights, x, device, settings)
    size = packed_bytes(weights)
    later, alone = (conv_on(each, x[:1], device, settings) for each in (weights, Array(values)))
    columns = [conv.kernel_choices["forward"]["columns"] for conv in (first, later, alone)]
    assert columns[0] == columns[1] != columns[2] and packed_bytes(weights) == size
    later.run()
    alone.run()
    np.testing.assert_array_equal(later.output.mem, alone.output.mem)
