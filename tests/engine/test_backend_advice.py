"""The warning and the error for a unit whose author has written only ``numpy_run``."""

import numpy as np
import pytest
from zope.interface import implementer

from tests.support import device_for
from veles_lite.accelerated_units import AcceleratedUnit, INumpyUnit
from veles_lite.memory import Array
from veles_lite.units import InterfaceError
from veles_lite.znicz.activation import ForwardRELU


class Capped(ForwardRELU):
    def numpy_run(self):
        self.output.assign(self.input.mem.clip(0, 1))


class WithKernel(Capped):
    def ocl_run(self):
        pass


@pytest.mark.parametrize(
    ("cls", "force_numpy", "warns"),
    [(Capped, False, True), (Capped, True, False), (WithKernel, False, False), (ForwardRELU, False, False)],
)
def test_a_numpy_run_that_opencl_would_ignore_draws_a_warning(caplog, cls, force_numpy, warns):
    unit = cls(None, force_numpy=force_numpy)
    unit.input = Array(np.ones((2, 3), np.float32))
    unit.initialize(device=device_for("cpu"))
    assert ("force_numpy=True" in caplog.text) == warns


def test_a_unit_without_kernels_is_told_of_force_numpy():
    @implementer(INumpyUnit)
    class OnHost(AcceleratedUnit):
        def numpy_run(self):
            pass

    with pytest.raises(InterfaceError, match=r"write its ocl_init and ocl_run.*force_numpy=True"):
        OnHost(None).initialize(device=device_for("cpu"))
