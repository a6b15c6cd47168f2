import pickle

import numpy as np
import pytest

from tests.support import assert_close, check_gradients, poison
from veles_lite.dummy import DummyUnit, DummyWorkflow
from veles_lite.error import BadFormatError, ConfigError
from veles_lite.memory import Array
from veles_lite.znicz.layer_types import forward_class, gradient_class


class Joined:
    """A layer with several inputs and its gradient unit, with the methods of `tests.support.Layer`."""

    def __init__(self, layer_type, device, inputs, **settings):
        self.device, workflow = device, DummyWorkflow()
        sources = [DummyUnit(name=f"branch{i}", output=Array(x.copy())) for i, x in enumerate(inputs)]
        self.forward = forward_class(layer_type)(workflow, name="join", **settings)
        self.forward.link_inputs(*((source, "output") for source in sources))
        assert not self.forward.initialize(device=device)
        self.gradient = gradient_class(layer_type)(workflow).link_forward(self.forward)

    def run(self):
        poison(self.forward.output)
        self.forward.run()
        return np.array(self.forward.output)

    def backward(self, errors):
        back = self.gradient
        back.err_output = Array(errors.copy())
        assert not back.initialize(device=self.device)
        poison(*(array for array in back.err_inputs if array is not back.err_output))
        back.run()
        np.testing.assert_array_equal(back.err_output, errors)
        return back

    def pairs(self):
        return zip(self.forward.inputs, self.gradient.err_inputs, strict=True)


@pytest.mark.kernels
@pytest.mark.parametrize("count", [2, 3, 4])
def test_add_with_relu(device, rng, count):
    *inputs, errors = rng.standard_normal((count + 1, 3, 5, 3, 7), np.float32)
    layer = Joined("add", device, inputs, activation="relu")
    total = np.sum(inputs, 0)
    assert_close(layer.run(), np.maximum(total, 0), 1e-6)
    gradients = layer.backward(errors).err_inputs
    assert len(gradients) == count
    for gradient in gradients:
        np.testing.assert_array_equal(gradient, errors * (total > 0))


def test_a_plain_add_passes_its_gradient_on_without_a_copy(device, rng):
    a, b, errors = rng.standard_normal((3, 4, 9), np.float32)
    layer = Joined("add", device, [a, b])
    below = DummyUnit().link_attrs(layer.gradient, ("err_output", layer.gradient.err_input_names[1]))
    np.testing.assert_array_equal(layer.run(), a + b)
    back = layer.backward(errors)
    assert back.err_inputs == [back.err_output] * 2
    assert below.err_output is back.err_output


@pytest.mark.kernels
@pytest.mark.parametrize("leading_shape", [(3,), (2, 3, 5)])
def test_concat(device, rng, leading_shape):
    inputs = [rng.standard_normal((*leading_shape, channels), np.float32) for channels in (19, 1, 32)]
    layer = Joined("concat", device, inputs)
    joined = layer.run()
    np.testing.assert_array_equal(joined, np.concatenate(inputs, -1))
    for gradient, x in zip(layer.backward(2 * joined).err_inputs, inputs, strict=True):
        np.testing.assert_array_equal(gradient, 2 * x)


def test_three_axes_are_one_channel(device, rng):
    grey, colour = rng.random((2, 4, 5), np.float32), rng.random((2, 4, 5, 1), np.float32)
    layer = Joined("concat", device, [grey, colour])
    joined = layer.run()
    np.testing.assert_array_equal(joined, np.concatenate([grey[..., None], colour], -1))
    np.testing.assert_array_equal(layer.backward(joined).err_input, grey)


@pytest.mark.parametrize(("kind", "settings"), [("add", {"activation": "tanh"}), ("concat", {})])
def test_gradients(device, rng, kind, settings):
    check_gradients(Joined(kind, device, rng.standard_normal((3, 2, 3, 11)), **settings), Joined.pairs)


@pytest.mark.parametrize(
    ("kind", "other"),
    [
        ("add", np.zeros((2, 4, 4, 5))),
        ("concat", np.zeros((2, 4, 5, 3))),
        ("concat", np.zeros((2, 48))),
        ("add", np.zeros((2, 4, 4, 3), np.float32)),
    ],
)
def test_a_mismatch_names_the_layers(device, kind, other):
    with pytest.raises(BadFormatError, match=r"'join'.*'branch0' gives \(2, 4, 4, 3\).*'branch1' gives"):
        Joined(kind, device, [np.zeros((2, 4, 4, 3)), other])


def test_one_input_is_refused(device):
    with pytest.raises(ConfigError, match="two inputs or more"):
        Joined("add", device, [np.zeros((2, 3))])


def test_a_join_waits_for_every_input(device):
    first, late = DummyUnit(output=Array(np.ones((2, 18), np.float32))), DummyUnit(output=Array())
    add = forward_class("add")(None).link_inputs((first, "output"), (late, "output"))
    assert add.initialize(device=device)
    late.output.reset(np.ones((2, 18), np.float32))
    assert not add.initialize(device=device)


def test_links_survive_pickling(device, rng):
    inputs = rng.standard_normal((3, 2, 18), np.float32)
    copy = pickle.loads(pickle.dumps(Joined("add", device, inputs).forward))
    copy.initialize(device=device)
    copy.run()
    assert_close(copy.output, inputs.sum(0), 1e-6)
