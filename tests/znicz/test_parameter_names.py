"""An expression's parameters may have the names of the arguments of the functions that fuse it."""

import numpy as np
import pytest

from veles_lite.net import Net


@pytest.mark.parametrize("name", ["shape", "term", "owner", "cls"])
def test_a_fused_expression_takes_any_free_name(ocl_device, name):
    scale = {"type": "expression", "formula": f"x * {name}", "parameters": {name: 2.0}}
    net = Net.from_layers([{"type": "activation_relu"}, scale, {"type": "activation_relu"}], (16,))
    np.testing.assert_array_equal(net.run(np.ones((2, 16), np.float32), device=ocl_device), 2)
