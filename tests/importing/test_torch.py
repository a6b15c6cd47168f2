"""What an imported module keeps: names, state, random layers and a free batch. And that it is left alone."""

import copy
import random
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tests.importing.zoo import assert_like_module, awake
from tests.support import assert_close
from veles_lite import import_model
from veles_lite.error import BadFormatError

IMAGES = torch.randn(3, 2, 6, 5, generator=torch.Generator().manual_seed(0))


class Module(nn.Module):
    """``function(self, *inputs)``, with `parts` as attributes."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x, y=None):
        return self.function(self, x) if y is None else self.function(self, x, y)


def small():
    stage = Module(
        lambda m, x: x + m.bn(m.conv(x)).relu(), conv=nn.Conv2d(2, 2, 1), bn=nn.BatchNorm2d(2, 1e-3, 0.3)
    )
    return awake(
        Module(
            lambda m, x: m.fc(m.drop(m.again(m.layer1(x) * m.gain[:1] - m.mean)).flatten(1)),
            **{"layer1": stage, "again": stage.conv, "drop": nn.Dropout(0.2), "fc": nn.Linear(60, 3)},
            **{"gain": nn.Parameter(torch.ones(2, 6, 5)), "mean": nn.Buffer(torch.ones(5) / 2)},
            unused=nn.Linear(2, 2),
        )
    )


def random_layers(net):
    settings = ("dropout_ratio", "per_sample", "scales")
    found = (
        (node.type, *(node.settings[key] for key in settings if key in node.settings)) for node in net.nodes
    )
    return [each for each in found if len(each) > 1]


def said(caplog):
    return " ".join(record.getMessage() for record in caplog.records if record.name == "veles_lite")


def test_importing_the_package_leaves_torch_alone():
    script = "import sys, veles_lite.importing; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\n"


def test_the_state_goes_both_ways():
    module, other = small(), awake(small(), seed=1)
    net = import_model(module, IMAGES[:1].numpy())
    assert_like_module(net, module, [IMAGES])
    assert_like_module(net, module, [IMAGES], training=True)
    net.load_state_dict(other.state_dict())
    assert_like_module(net, other, [IMAGES])
    module.load_state_dict({name: torch.from_numpy(x) for name, x in net.state_dict().items()}, strict=True)
    assert all(torch.equal(x, other.state_dict()[name]) for name, x in module.state_dict().items())
    assert net["layer1.bn"].settings["momentum"] == 0.3


def test_a_buffer_that_went_into_a_constant_cannot_be_changed():
    module = Module(lambda m, x: x * m.scale.exp(), scale=nn.Buffer(torch.ones(5)))
    with pytest.raises(BadFormatError, match="'scale' went into"):
        import_model(module, IMAGES).load_state_dict({"scale": torch.zeros(5)})


def test_layers_are_named_and_frozen_as_their_modules():
    module = small()
    learning = import_model(module, IMAGES).frozen("layer1.*")
    errors = np.ones((3, 3))
    assert set(learning.gradients(IMAGES, err_output=errors, device="numpy")) >= {"fc.weight", "gain"}
    assert learning["layer1.conv"].frozen and learning["layer1.bn"].frozen

    module.requires_grad_(False).fc.bias.requires_grad = True
    net = import_model(module, IMAGES)
    assert set(net.gradients(IMAGES, err_output=errors, device="numpy")) == {"fc.bias"}
    assert_like_module(net.unfrozen("layer1.*", "fc", "gain"), module.requires_grad_(), [IMAGES])


@pytest.mark.parametrize("training", [False, True])
def test_the_module_is_left_as_it_was(training):
    class Restless(Module):
        def train(self, mode=True):
            self.cache.clear()
            self.body.fc.requires_grad_(False)
            return super().train(mode)

    def forward(m, x):
        m.last = m.cache["last"] = random.random() + np.random.rand()
        return m.body(x.mul_(2))

    module = Restless(forward, body=small().train(training), cache={"a": 1})
    module.body.drop.train(not training)

    def facts():
        state = [(x.tolist(), x.requires_grad) for x in module.state_dict(keep_vars=True).values()]
        generators = torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1:][1]
        parts = [(part.training, set(vars(part))) for part in module.modules()]
        return state, generators, parts, dict(module.cache), IMAGES.tolist()

    before = facts()
    module.function = lambda m, x: m.body(x.mul_(2)) if not m.training else forward(m, x)
    with torch.inference_mode():
        assert random_layers(import_model(module, IMAGES)) == [("dropout", 0.2)]
    assert facts() == before


def by_floor(x):
    return x.div(0.75) * (0.75 + torch.rand((len(x), 1, 1, 1))).floor_()


def by_comparison(x):
    return x * (torch.rand(len(x)) > 0.25).to(x.dtype).view(-1, 1, 1, 1) / 0.75


def by_chances(x):
    return torch.bernoulli(torch.full((len(x), 1, 1, 1), 0.75)) * x


def in_training(function):
    return lambda: Module(lambda m, x: function(x) if m.training else x)


def of_libraries(path, *arguments, **settings):
    module, _, name = path.rpartition(".")
    return lambda: getattr(__import__(module, fromlist=[name]), name)(*arguments, **settings)


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda: nn.Dropout(0.25, inplace=True), [("dropout", 0.25)]),
        (lambda: nn.Dropout2d(0.25), [("channel_dropout", 0.25)]),
        (lambda: nn.Dropout(0), []),
        (lambda: Module(lambda m, x: F.dropout(x, 0.25, training=False)), []),
        (lambda: Module(lambda m, x: x + F.dropout(x, 0.25, m.training)), [("dropout", 0.25)]),
        (of_libraries("torchvision.ops.StochasticDepth", 0.1, "row"), [("drop_path", 0.1, True, True)]),
        (of_libraries("torchvision.ops.StochasticDepth", 0.1, "batch"), [("drop_path", 0.1, False, True)]),
        (of_libraries("timm.layers.DropPath", 0.1), [("drop_path", 0.1, True, True)]),
        (of_libraries("timm.layers.DropPath", 0.1, False), [("drop_path", 0.1, True, False)]),
        (in_training(by_floor), [("drop_path", 0.25, True, True)]),
        (in_training(by_comparison), [("drop_path", 0.25, True, True)]),
        (in_training(by_chances), [("drop_path", 0.25, True, False)]),
        (in_training(lambda x: x * (torch.rand_like(x) < 0.75) * (4 / 3)), [("dropout", 0.25)]),
        (
            in_training(lambda x: by_floor(F.dropout(x, 0.5))),
            [("dropout", 0.5), ("drop_path", 0.25, True, True)],
        ),
        (
            lambda: Module(lambda m, x: F.scaled_dot_product_attention(x, x, x, dropout_p=0.25 * m.training)),
            [("dropout", 0.25)],
        ),
    ],
)
def test_random_layers_are_kept(make, expected, caplog):
    module = Module(lambda m, x: x + m.drop(m.conv(x)), drop=make())
    module.conv = nn.Conv2d(2, 2, 1)
    net = import_model(module.eval(), IMAGES)
    assert random_layers(net) == expected and not said(caplog)
    assert_like_module(net, module, [IMAGES])


def test_a_random_layer_stays_in_its_place():
    def forward(m, x):
        y = x.exp()
        return y - m.drop(y), y.sin()

    net = import_model(Module(forward, drop=in_training(by_floor)()), IMAGES)
    x = torch.zeros(400, 2, 6, 5)
    difference, plain = net.run(x, device="numpy", training=True)
    assert_close(plain, np.full(x.shape, np.sin(1), np.float32))
    assert_close(np.unique(difference), np.float32([1 - 4 / 3, 1]))
    assert (np.ptp(difference, axis=(1, 2, 3)) == 0).all() and 0.18 < (difference == 1).mean() < 0.32


def test_what_only_training_has_is_left_out(caplog):
    def forward(m, x):
        extra = m.extra(x) if m.training else None
        y = m.drop(x.tanh() + 1 if m.training else x.tanh() + 2)
        return (y, extra) if m.training else y

    module = Module(forward, extra=nn.Sequential(nn.Linear(5, 2), nn.Dropout(0.7)), drop=nn.Dropout(0.1))
    net = import_model(module, IMAGES)
    assert (
        random_layers(net) == [("dropout", 0.1)] and "extra.0.bias" in net.state_dict() and not said(caplog)
    )
    assert_like_module(net, module, [IMAGES])


class Reversal(torch.autograd.Function):
    forward = staticmethod(lambda _, x: x * 1)
    backward = staticmethod(lambda _, error: -error)


@pytest.mark.parametrize(
    ("make", "message", "kept"),
    [
        (nn.AlphaDropout, "random in AlphaDropout", []),
        (in_training(lambda x: x + torch.randn_like(x)), "random in Module", []),
        (lambda: Module(lambda m, x: by_chances(x) if m.training else x * 0.75), "random in Module", []),
        (in_training(lambda x: x if random.random() < 0.5 else -x), "random numbers in Python", []),
        (in_training(lambda x: x if torch.rand([]) < 0.5 else -x), "only the dropout that shows", []),
        (lambda: Module(lambda m, x: F.dropout(x, 0.3)), "acts in evaluation too", [("dropout", 0.3)]),
        (lambda: nn.BatchNorm2d(2, momentum=None), "momentum=None", []),
        (lambda: Module(lambda m, x: Reversal.apply(x)), "own backward pass in Reversal", []),
    ],
)
def test_what_trains_otherwise_is_said(make, message, kept, caplog):
    net = import_model(nn.Sequential(nn.Conv2d(2, 2, 1), make(), nn.Tanh(), nn.Dropout(0.1)), IMAGES)
    assert message in said(caplog) and random_layers(net) == [*kept, ("dropout", 0.1)]


def test_several_inputs_and_outputs():
    def forward(m, x, y):
        return {"scores": m.fc(x.mean((2, 3))) + y, "more": (None, x.relu(), 3)}

    module, inputs = Module(forward, fc=nn.Linear(2, 4)), (IMAGES, torch.arange(12).view(3, 4))
    net = import_model(module, inputs)
    assert [end.name for end, _ in (*net.inputs_as_in_source(), *net.outputs_as_in_source())] == [
        *("x", "y", "scores", "more.1")
    ]
    assert_like_module(net, module, inputs)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_halves_become_float32(dtype):
    module = small().to(dtype)
    net = import_model(module, IMAGES.to(dtype))
    net.load_state_dict(module.state_dict())
    assert net.dtype == np.float32
    assert_like_module(net, copy.deepcopy(module).float(), [IMAGES])


def test_an_axis_as_long_as_a_trial_batch_is_not_taken_for_it():
    module = Module(lambda m, x: x * m.row.expand(29, 31) + m.row.T.expand(31, 31)[:29])
    module.row = nn.Parameter(torch.randn(1, 31))
    assert_like_module(import_model(module, x := torch.randn(2, 29, 31)), module, [x])


def test_the_config_stands_for_an_example():
    module = nn.Conv2d(2, 2, 1)
    with pytest.raises(BadFormatError, match="Give an example"):
        import_model(module)
    module.pretrained_cfg = {"input_size": (2, 6, 5), "mean": (0.5, 0.25), "std": (1, 1)}
    net = import_model(module)
    assert (net.signature.input.size, net.signature.input.mean) == ((6, 5), (127.5, 63.75))
    assert_like_module(net, module, [IMAGES])


@pytest.mark.parametrize(
    ("module", "example", "message"),
    [
        (nn.Conv2d(3, 2, 1), IMAGES, r"fails on \(29, 2, 6, 5\).*channel"),
        (nn.Linear(5, 2), (IMAGES, IMAGES), "fails on .* and "),
        (nn.Linear(5, 2), "image.png", "An example is an array"),
        (nn.Linear(5, 2), IMAGES[:0], "An example is an array"),
        (nn.LazyLinear(2), IMAGES, "without values"),
        (
            Module(lambda m, x: x * m.count.add_(1), count=nn.Buffer(torch.ones(()))),
            IMAGES,
            "state .* 'count'",
        ),
        (Module(lambda m, x: None), IMAGES, "no output"),
    ],
)
def test_mistakes(module, example, message):
    with pytest.raises(BadFormatError, match=message):
        import_model(module, example)
