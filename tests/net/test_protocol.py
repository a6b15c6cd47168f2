"""What subclasses and copies of built-in layers are trusted with."""

import inspect
import runpy
from pathlib import Path

import numpy as np
import pytest

from tests.support import assert_close
from veles_lite.backends import NumpyDevice
from veles_lite.dummy import DummyWorkflow
from veles_lite.error import ConfigError
from veles_lite.memory import Array
from veles_lite.net import Net, registry
from veles_lite.net.heads import with_classes
from veles_lite.net.layer import HasTraits, Layer, Scaling, Traits, inherited_traits
from veles_lite.net.passes import for_inference
from veles_lite.settings import setting
from veles_lite.units import InterfaceError
from veles_lite.znicz.all2all import All2AllSoftmax
from veles_lite.znicz.conv import Conv
from veles_lite.znicz.gd_conv import GradientDescentConv
from veles_lite.znicz.nn_units import Forward, GradientDescentBase


@pytest.fixture(autouse=True)
def own_types(monkeypatch):
    registry.layer_types()
    for table in ("_forwards", "_gradients"):
        monkeypatch.setattr(registry, table, dict(getattr(registry, table)))


def block(conv="conv", norm="batch_norm"):
    """Return a residual block. Its layers have the same names whatever their types are."""
    window = {"type": conv, "n_kernels": 16, "kx": 3, "ky": 3, "padding": 1, "include_bias": False}
    layers = [
        window | {"name": "a"},
        {"type": norm, "name": "a_norm", "activation": "relu"},
        window | {"name": "b"},
        {"type": norm, "name": "b_norm"},
        {"type": "add", "name": "sum", "inputs": ["a_norm", "b_norm"], "activation": "relu"},
        {"type": "global_avg_pooling", "name": "pool"},
    ]
    return Net.from_layers(layers, (8, 8, 16))


def define_conv(*bases, **body):
    type("GDMine", (GradientDescentConv,), {"MAPPING": "mine"})
    return type("Mine", (*bases, Conv), {"MAPPING": "mine", **body})


def plans(net):
    return [net.plan(4, training=training) for training in (False, True)]


def squared(self):
    Conv.numpy_run(self)
    self.output.assign(self.output.mem**2)


@pytest.mark.parametrize(
    "body",
    [
        {},
        {"note": setting("", "A setting that changes nothing.")},
        {"ocl_run": lambda self: Conv.ocl_run(self), "TRAITS": inherited_traits()},
    ],
    ids=["nothing", "a setting", "an override that declares"],
)
def test_a_subclass_of_conv_has_the_plan_of_conv(body):
    define_conv(**body)
    expected = plans(block())
    assert all(plan.fusions for plan in expected)
    assert plans(block("mine")) == expected


@pytest.mark.parametrize("is_mixin", [False, True])
def test_a_subclass_that_computes_something_else_loses_the_promises_and_stays_right(rng, is_mixin):
    body = {"numpy_run": squared}
    cls = define_conv(type("Squaring", (), body)) if is_mixin else define_conv(**body)
    assert not cls.TRAITS.static and cls.to_onnx is None
    assert not any(block("mine").plan(4, training=True).step(name).is_declared for name in ("a", "gd_a"))

    conv, x = {"name": "a", "n_kernels": 2, "kx": 3, "ky": 3}, rng.standard_normal((3, 5, 5, 2), np.float32)
    plain, net = (
        Net.from_layers([conv | {"type": kind}, {"type": "batch_norm", "name": "norm"}], (5, 5, 2))
        for kind in ("conv", "mine")
    )
    state = plain.state_dict() | {"norm/weights": np.full(2, 3, np.float32)}
    for each in (plain, net):
        each.load_state_dict(state)
    # Folding the scale into the weights, as is done for the plain layer, would square it too.
    assert "norm" in for_inference(net) and "norm" not in for_inference(plain)
    assert_close(net.run(x, device="numpy"), plain.run(x, device="numpy") ** 2 / 3)


def test_fresh_traits_do_not_bring_back_inherited_methods():
    cls = define_conv(numpy_run=squared, TRAITS=Traits(static=True))
    assert cls.with_scaling is Layer.with_scaling and cls.to_onnx is None
    below = type("Below", (cls,), {"TRAITS": inherited_traits()})
    assert below.TRAITS.static and below.with_scaling is Layer.with_scaling and below.to_onnx is None


def test_a_constructor_outdates_folding_but_not_the_onnx_form():
    cls = define_conv(__init__=lambda self, workflow, **kwargs: Conv.__init__(self, workflow, **kwargs))
    assert cls.with_scaling is Layer.with_scaling and cls.to_onnx is Conv.to_onnx


def test_an_override_keeps_the_traits_that_promise_nothing():
    cls = type("Mine", (All2AllSoftmax,), {"numpy_run": squared})
    assert cls.TRAITS.gives_probabilities and not cls.TRAITS.static


def test_a_gradient_unit_is_trusted_by_its_own_declaration():
    define_conv()
    type("GDMine", (GradientDescentConv,), {"MAPPING": "mine", "ocl_run": lambda self: None})
    plan = block("mine").plan(4, training=True)
    assert plan.step("b").is_declared and not plan.step("gd_b").is_declared


def test_a_built_in_module_works_unchanged_outside_the_package(tmp_path, device, rng):
    source = Path(inspect.getfile(registry.forward_class("batch_norm"))).read_text(encoding="utf-8")
    (path := tmp_path / "my_norm.py").write_text(source.replace('MAPPING = "batch_norm"', 'MAPPING = "mine"'))
    runpy.run_path(str(path))
    built_in, copied = block(), block(norm="mine")
    assert not copied["a_norm"].unit_class.__module__.startswith("veles_lite")
    assert plans(copied) == plans(built_in)

    copied.load_state_dict(built_in.state_dict())
    x, errors = (rng.standard_normal(shape, np.float32) for shape in ((4, 8, 8, 16), (4, 16)))
    np.testing.assert_array_equal(copied.run(x, device=device), built_in.run(x, device=device))
    found, expected = (
        net.gradients(x, err_output=errors, device=device, training=True) for net in (copied, built_in)
    )
    np.testing.assert_equal(found, expected)


def test_no_built_in_layer_has_lost_a_declaration():
    """Such a loss would be safe, and only make nets slower, so no other test would notice it."""
    for kind in filter(registry.is_built_in_type, registry.layer_types()):
        forward, gradient = registry.forward_class(kind), registry.gradient_class(kind)
        assert forward.has_shape_rule() and forward.to_onnx is not None, kind
        for cls in filter(None, (forward, gradient)):
            assert cls.TRAITS.static, cls
            interfaces = [base for base in cls.__mro__ if "PROMISES" in vars(base) and base is not HasTraits]
            for interface in interfaces:
                for name in interface.PROMISES:
                    owner = next(base for base in cls.__mro__ if name in vars(base))
                    assert owner is interface or vars(owner)[name] is not vars(interface)[name], (cls, name)


class Scale(Forward):
    factor = setting(2.0, "The number that multiplies the input.")

    def shapes_for(self, x):
        return x, {}

    def numpy_run(self):
        self.output.assign(self.factor * self.input.mem)


def test_a_layer_without_traits_is_folded_if_it_says_how(rng):
    class FoldedScale(Scale):
        MAPPING = "mine"

        def as_scaling(self, node):
            return Scaling(np.full(3, self.factor), np.zeros(3), {"activation": "linear"})

    dense = {"type": "all2all", "name": "dense", "output_sample_shape": 3}
    net = Net.from_layers([dense, {"type": "mine", "factor": 5}], (4,)).with_state()
    assert [node.name for node in for_inference(net).nodes] == ["dense"]
    x = rng.standard_normal((2, 4), np.float32)
    assert_close(net.run(x, device="numpy"), 5 * x @ net.state_dict()["dense/weights"].T)


def test_the_classes_of_a_classifier_with_unknown_weights_are_not_chosen():
    class Classifier(Forward):
        MAPPING, ACTIVATION = "mine", "linear"
        output_sample_shape = setting(3, "The number of classes.")

        def shapes_for(self, x):
            return x.with_samples((3,)), {"weights": (3, 4)}

        def allocate_arrays(self, shapes):
            self.allocate_parameter("weights", shapes["weights"], "uniform", 1)

        def numpy_run(self):
            self.output.assign(self.input.mem @ self.weights.mem.T)

    net = Net.from_layers([{"type": "mine", "output_sample_shape": 3}], (4,)).with_state()
    with pytest.raises(ConfigError, match="'mine_1' is no built-in dense or convolutional layer"):
        with_classes(net, [2, 0])


def test_a_gradient_unit_sees_the_settings_of_its_layer():
    layer = Scale(DummyWorkflow(), factor=3)
    gradient = GradientDescentBase(layer.workflow).link_forward(layer)
    layer.factor = 4
    assert gradient.factor == 4 and "weights_filling" not in gradient.data_links


def test_a_subclass_with_its_own_shape_rule_and_initialize_is_still_allocated_by_its_base():
    class Checked(Scale):
        def shapes_for(self, x):
            return super().shapes_for(x)

        def initialize(self, device=None, **kwargs):
            super().initialize(device=device, **kwargs)
            self.width = self.output.shape[1]

    layer = Checked(DummyWorkflow())
    layer.input = Array(np.zeros((2, 3), np.float32))
    layer.initialize(device=NumpyDevice())
    assert layer.width == 3


def test_a_layer_has_to_say_how_its_parameters_start():
    cls = type("Learner", (Scale,), {"shapes_for": lambda self, x: (x, {"weights": (3,)})})
    layer = cls(DummyWorkflow())
    layer.input = Array(np.zeros((2, 3), np.float32))
    with pytest.raises(InterfaceError, match="write allocate_arrays"):
        layer.initialize(device=NumpyDevice())
