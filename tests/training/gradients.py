"""A gradient unit, written as a user would, whose gradients the test supplies."""

import numpy as np
from zope.interface import implementer

from veles_lite.accelerated_units import INumpyUnit, IOpenCLUnit
from veles_lite.dummy import DummyWorkflow
from veles_lite.memory import Array
from veles_lite.znicz.nn_units import GradientDescentBase

SHAPES = ((5, 19), (5,))


@implementer(IOpenCLUnit, INumpyUnit)
class GivenGradients(GradientDescentBase):
    def numpy_run(self):
        pass

    ocl_init = ocl_run = numpy_run


def given_gradients(workflow=None, name="first", dtype=np.float64, shapes=SHAPES, **settings):
    unit = GivenGradients(workflow or DummyWorkflow(), name=name, **settings)
    rng = np.random.default_rng(len(name))
    unit.input, unit.err_output = Array(np.zeros(1, dtype)), Array(np.zeros(1, dtype))
    unit.weights, unit.bias = (Array(rng.standard_normal(shape).astype(dtype)) for shape in shapes)
    return unit


def run_steps(units, count, updater=None, seed=0):
    """Run on random gradients. Returns, for each unit, those of its weights and of its bias by step."""
    rng = np.random.default_rng([seed, 99])
    drawn = [
        [
            rng.standard_normal((count, *array.shape)).astype(array.dtype)
            for array in (unit.weights, unit.bias)
        ]
        for unit in units
    ]
    for step in range(count):
        for unit, (for_weights, for_bias) in zip(units, drawn, strict=True):
            unit.gradient_weights.assign(for_weights[step])
            unit.gradient_bias.assign(for_bias[step])
            unit.run()
        if updater is not None:
            updater.run()
    return drawn
