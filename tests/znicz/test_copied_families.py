"""The module of a family of layers works as a user's own file, once its layer types have other names."""

import inspect
import re
import runpy
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from veles_lite.net import Net, registry


@pytest.mark.parametrize(
    "layer",
    [
        {"type": "max_pooling1d", "kx": 2},
        {"type": "global_avg_pooling"},
        {"type": "pad", "pads": 1, "mode": "edge"},
        {"type": "gru", "output_sample_shape": 3},
        {"type": "reduce", "axes": 1, "operation": "max"},
        {"type": "activation_softmax"},
        {"type": "dropout"},
    ],
    ids=lambda layer: layer["type"],
)
def test_a_copy_has_the_plan_and_the_gradients_of_the_original(tmp_path, rng, layer):
    def net_of(prefix):
        table = {"type": "embedding", "name": "table", "n_tokens": 5, "output_sample_shape": 4}
        layers = [each | {"type": prefix + each["type"]} for each in (table, layer | {"name": "layer"})]
        return Net.from_layers(layers, 6, layout="NT")

    original = net_of("")
    kinds = "|".join(registry.layer_types())
    classes = [
        get(node.type) for node in original.nodes for get in (registry.forward_class, registry.gradient_class)
    ]
    with mock.patch.dict(registry._forwards), mock.patch.dict(registry._gradients):
        for source in {Path(inspect.getfile(cls)) for cls in classes}:
            text = re.sub(
                r"MAPPING[^=\n]*= (\([^)]*\)|\S+)",
                lambda line: re.sub(f'"({kinds})"', r'"own_\1"', line[0]).replace("APPENDED", '"own"'),
                source.read_text("utf-8"),
            )
            (copy := tmp_path / source.name).write_text(text, "utf-8")
            runpy.run_path(str(copy), run_name=f"own_{source.stem}")
        copied = net_of("own_")
        assert not issubclass(copied["layer"].unit_class, original["layer"].unit_class)
        assert copied.inputs == original.inputs
        assert copied.plan(2, training=True) == original.plan(2, training=True)
        x, errors = (
            rng.integers(0, 5, (2, 6)),
            rng.standard_normal((2, *original["layer"].output.sample_shape)),
        )
        expected, actual = (
            net.gradients(x, err_output=errors, training=True, device="numpy") for net in (original, copied)
        )
    np.testing.assert_equal(actual, expected)
