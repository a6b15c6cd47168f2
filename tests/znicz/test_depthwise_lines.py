"""Convolution in narrow groups line by line, over all ways to cut it into parts, bands and work-items."""

import os

import numpy as np
import pytest

from tests.support import Layer, assert_close, device_for
from veles_lite import kernels
from veles_lite.znicz.compute.product import depthwise_lines

CASES = 4 * int(os.environ.get("SWEEP_EXAMPLES", 10))


def run_both_passes(device, x, samples, settings):
    """Return the gradient unit, and a list of the output and all gradients."""
    layer = Layer("conv", device, x, {"batch_size": samples}, bias_stddev=1, **settings)
    output = layer.run()
    back = layer.backward(np.random.default_rng(0).random(output.shape, np.float32))
    return back, [
        output,
        *map(np.array, (back.err_input, back.gradient_weights, back.gradient_bias)),
    ]


@pytest.mark.parametrize(
    ("window", "sliding", "left", "width", "group"),
    [
        ((3, 3), (2, 2), 1, None, 1),
        ((3, 2), (2, 1), 1, 8, 4),
        ((3, 3), (1, 1), 1, 8, 16),
        pytest.param((3, 3), (1, 2), 0, 4, 12, marks=pytest.mark.full),
        pytest.param((3, 3), (2, 2), 1, 8, 8, marks=pytest.mark.full),
        pytest.param((2, 1), (1, 1), 1, 16, 2, marks=pytest.mark.full),
        pytest.param((3, 3), (1, 1), 1, 8, 1, marks=pytest.mark.full),
        pytest.param((7, 7), (1, 1), 3, None, 1, marks=pytest.mark.full),
        pytest.param((5, 4), (2, 1), 0, 8, 1, marks=pytest.mark.full),
        pytest.param((2, 5), (1, 2), 1, 4, 1, marks=pytest.mark.full),
    ],
)
def test_against_numpy(monkeypatch, rng, window, sliding, left, width, group):
    """The parameters are compiled into the kernels. All else is drawn at random, and needs no new build."""
    monkeypatch.setattr(kernels, "_CPU_TASK_ELEMENTS", 1)
    kx, ky = window
    for _ in range(CASES):
        monkeypatch.setattr(depthwise_lines, "_RING_BYTES", int(rng.choice([1, 20_000, 200_000])))
        batch, channels = rng.integers(1, 5), int(rng.choice([16, 19, 48, 83] if group == 1 else [48, 96]))
        top, right, bottom = (int(rng.integers(size)) for size in (ky, kx, ky))
        size = max(1, ky - top - bottom) + rng.integers(12), max(1, kx - left - right) + rng.integers(20)
        settings = {"kx": kx, "ky": ky, "sliding": sliding, "padding": (left, top, right, bottom)}
        settings |= {
            "n_kernels": channels,
            "groups": channels // group,
            "activation": "tanh",
            "name": "layer",
        }
        x, samples = rng.standard_normal((batch, *size, channels), np.float32), int(rng.integers(batch) + 1)
        device = device_for("cpu", vector_width=width, cores=int(rng.choice([1, 2, 16])))
        unit, computed = run_both_passes(device, x, samples, settings)
        _, expected = run_both_passes(device_for("numpy"), x, samples, settings)
        assert unit._lines_ is not None
        for actual, wanted in zip(computed, expected, strict=True):
            assert_close(actual, wanted)
