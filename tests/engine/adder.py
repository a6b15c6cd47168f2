"""A unit as a user would write it, with its kernel file beside it."""

from zope.interface import implementer

from veles_lite.accelerated_units import AcceleratedUnit, INumpyUnit, IOpenCLUnit
from veles_lite.memory import Array


@implementer(IOpenCLUnit, INumpyUnit)
class Adder(AcceleratedUnit):
    def __init__(self, workflow=None, *, amount=1.0, **kwargs):
        super().__init__(workflow, **kwargs)
        self.amount, self.output = amount, Array()
        self.demand("input")

    def init_unpickled(self):
        super().init_unpickled()
        self.sources_["engine_probes"] = {"FACTOR": 2.0}

    def initialize(self, device=None, **kwargs):
        if super().initialize(device=device, **kwargs):
            return True
        self.allocate("output", self.input.shape, self.input.dtype)

    def ocl_init(self):
        self.build_program(sizes={"COUNT": self.input.size}, elements=self.input.size)
        self.kernel_ = self.get_kernel("add").spread(self.input.size)

    def ocl_run(self):
        self.kernel_(self.input, self.output, self.amount)

    def numpy_run(self):
        self.output.map_invalidate()
        self.output.mem[...] = self.input.mem + self.amount


def adder(device, source, **settings):
    """Return an initialized Adder that reads the Array or ndarray `source`."""
    unit = Adder(**settings)
    unit.input = source if isinstance(source, Array) else Array(source)
    assert not unit.initialize(device=device)
    return unit
