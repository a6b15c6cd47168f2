"""Units with kernels: choosing the backend, finding and building kernel files, and mistakes with them."""

import os
import pickle
import re

import numpy as np
import pytest
from zope.interface import implementer

from tests.engine.adder import Adder, adder
from tests.support import device_for
from veles_lite.accelerated_units import AcceleratedUnit, AcceleratedWorkflow, INumpyUnit, IOpenCLUnit
from veles_lite.config import root
from veles_lite.error import BadFormatError, DeviceError, GraphError, KernelBuildError
from veles_lite.memory import Array
from veles_lite.opencl import sources
from veles_lite.support.files import bundled_folder

OWN_UNIT = """
class Own(Adder):
    def init_unpickled(self):
        super().init_unpickled()
        self.sources_ = {"own": {}}

    def ocl_init(self):
        self.build_program()
        self.assign_kernel("fill")
        self.set_args(self.output, 0, 0.25)

    def ocl_run(self):
        self.set_args(self.skip_args(), 3)
        self.execute_kernel([self.output.size])
"""
OWN_KERNEL = """#include "part.cl"
__kernel void fill(__global dtype *out, int whole, dtype part) {
    out[get_global_id(0)] = EXTRA + whole + part;
}
"""


@pytest.fixture
def cpu():
    return device_for("cpu")


@pytest.fixture
def own_unit(tmp_path):
    """A unit from a module in `tmp_path`, whose kernels are in ``ocl`` there."""
    (tmp_path / "ocl").mkdir()
    (tmp_path / "ocl" / "own.cl").write_text(OWN_KERNEL)
    (tmp_path / "ocl" / "part.cl").write_text("#define EXTRA 10\n")
    (module := tmp_path / "own.py").write_text(OWN_UNIT)
    exec(compile(OWN_UNIT, module, "exec"), namespace := {"Adder": Adder, "__name__": "own"})
    unit = namespace["Own"]()
    unit.input = Array(np.zeros(2, np.float32))
    return unit


@pytest.mark.kernels
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_one_unit_on_every_backend(device, dtype):
    x = np.arange(301, dtype=dtype)
    unit = adder(device, x.copy(), amount=0.1)
    unit.run()
    assert unit.output.dtype == dtype
    np.testing.assert_array_equal(unit.output.mem, x + 0.1)


def test_the_backend_interface_is_verified(cpu):
    @implementer(INumpyUnit)
    class HostOnly(AcceleratedUnit):
        def numpy_run(self):
            self.ran = True

    @implementer(INumpyUnit, IOpenCLUnit)
    class LacksOclRun(HostOnly):
        def ocl_init(self): ...

    with pytest.raises(NotImplementedError, match="HostOnly has no OpenCL form"):
        HostOnly(None).initialize(device=cpu)
    with pytest.raises(NotImplementedError, match="ocl_run"):
        LacksOclRun(None).initialize(device=cpu)
    unit = HostOnly(None, force_numpy=True)
    unit.initialize(device=cpu)
    unit.run()
    assert unit.ran


def test_a_workflow_shares_its_device_waits_for_arrays_and_runs_after_pickling(device):
    workflow = AcceleratedWorkflow()
    reader = Adder(workflow, name="reader").link_from(workflow.start_point)
    writer = Adder(workflow, name="writer").link_from(reader)
    workflow.end_point.link_from(writer)
    reader.link_attrs(writer, ("input", "output"))
    writer.input = Array()
    with pytest.raises(GraphError, match="'reader' waits for 'input' from Adder 'writer'"):
        workflow.initialize(device=device)
    writer.input.reset(np.ones(3, np.float32))
    workflow.initialize(device=device)
    workflow.run()
    twin = pickle.loads(pickle.dumps(workflow))
    twin.initialize(device=device)
    twin.run()
    assert twin["reader"].device is device
    assert (reader.output[0], twin["reader"].output[0]) == (1, 3)


def test_own_kernel_files_are_found_and_a_changed_include_is_seen(own_unit, cpu, tmp_path):
    own_unit.initialize(device=cpu)
    own_unit.run()
    assert own_unit.output.mem.tolist() == [13.25, 13.25]
    (part := tmp_path / "ocl" / "part.cl").write_text("#define EXTRA 20\n")
    os.utime(part, (1, 1))
    own_unit.initialize(device=cpu)
    own_unit.run()
    assert own_unit.output[0] == 23.25


def test_build_errors_name_the_file_and_line(own_unit, cpu, tmp_path):
    (tmp_path / "ocl" / "part.cl").write_text("\n\n")
    with pytest.raises(KernelBuildError, match=r"(?s)kernels of Own do not compile.*own\.cl:3.*EXTRA"):
        own_unit.initialize(device=cpu)
    (tmp_path / "ocl" / "own.cl").unlink()
    with pytest.raises(KernelBuildError, match=f"own.cl is in none of {re.escape(str(tmp_path))}"):
        own_unit.initialize(device=cpu)


def test_mistakes_with_kernels(cpu):
    unit = adder(cpu, np.zeros(4, np.float32))
    with pytest.raises(KernelBuildError, match="Did you mean 'add'"):
        unit.get_kernel("ad")
    with pytest.raises(TypeError, match="lacks the arguments 2"):
        unit.get_kernel("add").spread(4)(unit.input, unit.output)
    with pytest.raises(TypeError, match="takes 3 arguments"):
        unit.kernel_(unit.input, unit.output, 1.0, 2)
    unit.run()
    unit.input.reset(np.zeros(2, np.float32))
    with pytest.raises(BadFormatError, match="Initialize it again"):
        unit.run()


def test_small_shapes_share_a_build_and_specialised_ones_agree(cpu):
    small, other = (adder(cpu, np.zeros(size, np.float32)) for size in (5, 9))
    root.common.engine.specialise = "always"
    specialised = adder(cpu, np.zeros(5, np.float32))
    assert small.program_.handle is other.program_.handle is not specialised.program_.handle
    specialised.run()
    assert specialised.output.mem.tolist() == [1] * 5


def test_float64_is_refused_where_the_device_lacks_it(cpu, monkeypatch):
    monkeypatch.setattr(cpu, "has_float64", False)
    with pytest.raises(DeviceError, match="Adder was given float64"):
        adder(cpu, np.zeros(4))


def test_defines_are_float_literals_in_a_float_build():
    text = sources.assemble({}, {"A": 0.5, "B": -1e-9, "C": -np.inf, "D": True}, np.dtype(np.float32))
    assert re.findall(r"#define [A-D] (.*)", text) == ["0.5f", "(-1e-09f)", "(-INFINITY)", "1"]


def test_no_kernel_needs_double_in_a_float_build():
    only_for_float64 = re.compile(r"(?ms)^#if sizeof_dtype == 8$.*?^#(?:else|endif)")
    harmless = re.compile(r"(?s)/\*.*?\*/|//[^\n]*|REAL\([^()]*\)")
    double = re.compile(r"\bdouble\d*\b|(?<![\w.])(?:(?:\d+\.\d*|\.\d+)(?:e[-+]?\d+)?|\d+e[-+]?\d+)(?![\w.])")

    def doubles(text):
        return double.findall(harmless.sub("", only_for_float64.sub("", text)))

    assert doubles("double4 x = 0.5 * 1e-3 + 0.5f + 1e-3f + v.s0 + REAL(2.5);") == ["double4", "0.5", "1e-3"]
    files = [*bundled_folder("ocl").rglob("*.cl"), *bundled_folder("workflows").glob("*.cl")]
    assert files
    assert {file.name: found for file in files if (found := doubles(file.read_text()))} == {}
