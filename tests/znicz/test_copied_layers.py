"""A built-in layer's module works as a user's own file, once its layer types have other names."""

import re
import runpy
from pathlib import Path
from unittest import mock

import numpy as np

from veles_lite.net import Net, registry
from veles_lite.znicz import batch_norm, conv, gd_conv


def net_of(prefix):
    window = {"n_kernels": 8, "kx": 3, "ky": 3, "padding": "same"}
    layers = [
        {"name": "first", "type": f"{prefix}conv_relu", **window},
        {"name": "norm", "type": f"{prefix}batch_norm", "activation": "relu"},
        {"name": "depthwise", "type": f"{prefix}conv", "groups": 8, **window},
        {"name": "last", "type": f"{prefix}batch_norm"},
    ]
    return Net.from_layers(layers, (5, 5, 3))


def test_copies_of_conv_and_batch_norm_are_folded_fused_and_computed_alike(tmp_path, rng):
    registry.layer_types()
    x, errors = rng.standard_normal((2, 5, 5, 3), np.float32), rng.standard_normal((2, 5, 5, 8), np.float32)
    with mock.patch.dict(registry._forwards), mock.patch.dict(registry._gradients):
        for module in (conv, gd_conv, batch_norm):
            source = Path(module.__file__)
            copy = tmp_path / source.name
            copy.write_text(
                re.sub(r'"(conv\w*|batch_norm)"', r'"own_\1"', source.read_text("utf-8")), "utf-8"
            )
            runpy.run_path(str(copy), run_name=f"own_{source.stem}")
        original, copied = net_of(""), net_of("own_")
        copied.load_state_dict(original.state_dict())
        assert not issubclass(copied["first"].unit_class, conv.Conv)
        assert original.plan(2, training=True).fusions
        assert len(original.plan(2).steps) < len(original.nodes)
        for training in (False, True):
            assert copied.plan(2, training=training) == original.plan(2, training=training)
        expected, actual = (net.gradients(x, err_output=errors, training=True) for net in (original, copied))
    np.testing.assert_equal(actual, expected)
