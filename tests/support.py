"""What tests of all parts share: devices, comparison, and running a layer forward and backward."""

import functools
import os
import shutil

import hypothesis
import numpy as np
import pytest

from veles_lite.backends import NumpyDevice, OpenCLDevice
from veles_lite.dummy import DummyWorkflow
from veles_lite.memory import Array
from veles_lite.znicz.layer_types import forward_class, gradient_class

BACKENDS = ("numpy", "cpu", "gpu")


@functools.cache
def device_for(backend, **options):
    return NumpyDevice() if backend == "numpy" else OpenCLDevice(profile=backend, **options)


MIRRORS = ("in_place", "mapped", "copied")


@functools.cache
def device_with_mirrors(kind):
    """Return a device for one of `MIRRORS`. A "mapped" one shares the host's memory, as an integrated GPU."""
    if kind != "mapped":
        return device_for("cpu", zero_copy=kind == "in_place")
    device = OpenCLDevice(profile="cpu", zero_copy=True)
    device.works_in_place = False
    return device


def few_unless_full(sweep):
    """Limit a Hypothesis test to 8 examples, or ``SWEEP_EXAMPLES``, since each one builds large kernels."""
    return hypothesis.settings(max_examples=int(os.environ.get("SWEEP_EXAMPLES", "8")))(sweep)


def lacking(what):
    """Skip a test for lack of `what`. In CI, which installs all that the tests need, fail it instead."""
    (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"This needs {what}; see .ci/run.")


def needs_program(name):
    return shutil.which(name) or lacking(name)


def assert_close(actual, expected, tolerance=None):
    """The error is within `tolerance` of the largest finite expected value. Infinities match; NaN fails."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert actual.shape == expected.shape
    if tolerance is None:
        tolerance = 1e-10 if actual.dtype == np.float64 else 1e-4
    is_infinite = np.isinf(expected)
    np.testing.assert_array_equal(actual[is_infinite], expected[is_infinite])
    actual, expected = actual[~is_infinite], expected[~is_infinite]
    error, largest = np.abs(actual - expected).max(initial=0), np.abs(expected).max(initial=0)
    assert error <= tolerance * largest, f"error {error:.3g} against a largest value of {largest:.3g}"


def poison(*arrays):
    """Fill outputs with NaN, so that a value which a unit fails to write shows."""
    for array in filter(None, arrays):
        array.assign(np.nan if array.dtype.kind == "f" else -1)


class Layer:
    """A layer type's forward and gradient unit on one input. `attributes` are set on the forward unit."""

    def __init__(self, layer_type, device, x, attributes=None, **settings):
        self.type, self.device, self.workflow = layer_type, device, DummyWorkflow()
        self.forward = forward_class(layer_type)(self.workflow, **settings)
        for name, value in {"input": x, **(attributes or {})}.items():
            setattr(self.forward, name, Array(value.copy()) if isinstance(value, np.ndarray) else value)
        assert not self.forward.initialize(device=device)
        self.gradient = None

    def run(self):
        poison(self.forward.output)
        self.forward.run()
        return np.array(self.forward.output)

    def backward(self, errors, **settings):
        """Run the gradient unit without an update, and return it."""
        gradient = self.gradient = gradient_class(self.type)(self.workflow, apply_gradient=False, **settings)
        gradient.link_forward(self.forward)
        gradient.err_output = Array(errors.copy())
        assert not gradient.initialize(device=self.device)
        poison(gradient.err_input, *gradient.arrays_to_sum())
        gradient.run()
        np.testing.assert_array_equal(gradient.err_output.mem, errors)
        return gradient


def check_gradients(layer, pairs=None, directions=3, step=1e-6):
    """Compare a float64 layer's gradients with central differences, under a random upstream gradient.

    `pairs(layer)` gives ``(value, gradient)`` Arrays; by default those of the input and the parameters.
    The forward unit's state is put back before each pass, so that random layers repeat their draws.
    """
    rng, forward = np.random.default_rng(1), layer.forward
    state = {name: value for name, value in forward.get_state().items() if name not in forward.PARAMETERS}

    def output():
        forward.set_state(state)
        return layer.run()

    errors = rng.standard_normal(output().shape)
    back = layer.backward(errors)
    default = [(forward.input, back.err_input)]
    default += [(getattr(forward, name), getattr(back, f"gradient_{name}")) for name in forward.PARAMETERS]
    checked = [
        (value, np.array(gradient)) for value, gradient in (pairs(layer) if pairs else default) if value
    ]
    assert checked
    for value, gradient in checked:
        origin = np.array(value)
        for _ in range(directions):
            direction = rng.standard_normal(origin.shape)
            losses = []
            for sign in (1, -1):
                value.assign(origin + sign * step * direction)
                losses.append((output() * errors).sum())
            slope = (losses[0] - losses[1]) / (2 * step)
            assert abs(slope - (gradient * direction).sum()) <= 1e-6 * np.linalg.norm(gradient)
        value.assign(origin)
