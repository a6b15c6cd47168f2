"""Builds that skip the compiler's header, and builds that run in the background."""

from concurrent.futures import Future

import numpy as np
import pytest

from veles_lite.backends import OpenCLDevice
from veles_lite.error import KernelBuildError
from veles_lite.kernels import Program
from veles_lite.memory import Array
from veles_lite.opencl import sources
from veles_lite.support.files import bundled_folder


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("builtin", "is_declared"), [("sqrt", True), ("cbrt", False)])
def test_a_builtin_that_we_do_not_declare_takes_the_header(builtin, is_declared, dtype):
    import pyopencl as cl

    device, dtype = OpenCLDevice(), np.dtype(dtype)
    files = {bundled_folder("ocl") / "common" / name: {} for name in ("vector_math.cl", "random.cl")}
    source = sources.assemble(files, {"sizeof_dtype": dtype.itemsize, "WIDTH": 4}, dtype)
    source += f"__kernel void root(__global dtype *x) {{ x[0] = {builtin}(x[0]); }}"
    program, values = device.build(source).result(), Array(np.array([3], dtype))
    Program(device, program, dtype, [], "test").kernel("root").over([1], [1])(values)
    assert values[0] == pytest.approx(getattr(np, builtin)(3.0), rel=4 * float(np.finfo(dtype).eps), abs=0)
    options = program.get_build_info(device.handle, cl.program_build_info.OPTIONS)
    assert ("OWN_BUILTINS" in options) == (is_declared and "PoCL 3." in device.handle.platform.version)


def test_a_users_file_gets_the_header(tmp_path):
    (tmp_path / "mine.cl").write_text("")
    built_in, dtype = {bundled_folder("ocl") / "common" / "vector.cl": {}}, np.dtype(np.float32)
    assert sources.is_built_in(sources.assemble(built_in, {}, dtype))
    assert not sources.is_built_in(sources.assemble(built_in | {tmp_path / "mine.cl": {}}, {}, dtype))


def test_arguments_are_bound_before_the_build_has_ended():
    device, future_build, dtype = OpenCLDevice(), Future(), np.dtype(np.float32)
    program, values = Program(device, future_build, dtype, [7], "test"), Array(np.zeros(1, dtype))
    kernel, missing = program.kernel("fill").over([1], [1]).bind_last(2.0, 3.0), program.kernel("full")
    kernel.set_arg(1, 5.0)
    source = "__kernel void fill(__global float *x, float a, float b, int size) { *x = a * b + size; }"
    future_build.set_result(device.build(source).result())
    kernel(values)
    assert values[0] == 22
    with pytest.raises(KernelBuildError, match="no kernel 'full'"):
        missing()
