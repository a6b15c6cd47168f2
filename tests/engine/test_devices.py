"""Choosing a device, and surviving runtimes that are missing, broken, forked or out of disk space."""

import ctypes
import os
import shutil
import subprocess
import sys
import uuid
from pathlib import Path
from types import SimpleNamespace

import filelock
import numpy as np
import pyopencl as cl
import pytest

from tests.engine.adder import adder
from veles_lite.backends import Device, NumpyDevice, OpenCLDevice, select_device
from veles_lite.config import root
from veles_lite.error import ConfigError, DeviceError, DeviceNotFoundError
from veles_lite.opencl import compiling, discovery, new_processors

PROJECT = Path(__file__).parents[2]
COMPUTE = """
import numpy as np
from tests.engine.adder import adder
from veles_lite.backends import OpenCLDevice, select_device
device = select_device()
unit = adder(device, np.ones(4, np.float32))
unit.run()
print(device.backend, unit.output.mem.sum(), device.reason)
"""


def start_python(script, **environment):
    environment = os.environ | {name: str(value) for name, value in environment.items()}
    return subprocess.Popen(
        [sys.executable, "-c", script], cwd=PROJECT, env=environment, stdout=subprocess.PIPE, text=True
    )


def output_of(process):
    output = process.communicate(timeout=600)[0]
    assert process.returncode == 0
    return output


@pytest.fixture
def fake_runtime(tmp_path, monkeypatch):
    """Return a function that writes a fake pyopencl module, which the probe's child process imports."""
    monkeypatch.setenv("VELES_LITE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    return (tmp_path / "pyopencl.py").write_text


@pytest.fixture
def fake_devices(monkeypatch):
    """Return a function that fakes one platform for each ``(name, type, shares_memory, fault)``."""

    def install(*devices):
        def platform(name, kind, unified, fault):
            handle = SimpleNamespace(name=name, type=kind, host_unified_memory=unified, fault=fault)
            handle.platform = SimpleNamespace(name=name)
            return SimpleNamespace(get_devices=lambda: [handle])

        monkeypatch.setattr(cl, "get_platforms", lambda: [platform(*device) for device in devices])
        monkeypatch.setattr(discovery, "_UNLISTED_GPU_SIGNS", {})
        monkeypatch.setattr(discovery, "_cached_probe", lambda *arguments: None)
        monkeypatch.setattr(discovery.Candidate, "fault", lambda self: self.handle.fault)

    return install


def test_there_is_a_working_opencl_device():
    device = Device()
    assert isinstance(device, OpenCLDevice), device.reason
    assert OpenCLDevice(device.spec).context is device.context


@pytest.mark.parametrize(
    ("build", "name", "floats", "expected"),
    [
        (new_processors._BUILD, "generic", 16, b"skylake-avx512"),
        (new_processors._BUILD, "generic", 8, b"haswell"),
        (new_processors._BUILD, "znver3", 16, b"znver3"),
        ("OpenCL 3.0 PoCL 3.1+debian", "generic", 16, b"generic"),
    ],
)
def test_a_generic_cpu_name_is_replaced_only_in_the_pocl_from_pip(build, name, floats, expected):
    struct, index = (ctypes.c_char_p * 128)(), new_processors._NAME_OFFSET // ctypes.sizeof(ctypes.c_char_p)
    struct[index] = name.encode()
    device = SimpleNamespace(
        platform=SimpleNamespace(version=build),
        version=f"OpenCL 3.0 PoCL HSTR: pthread-x86_64-unknown-linux-gnu-{name}",
        int_ptr=ctypes.addressof(struct),
        native_vector_width_float=floats,
    )
    new_processors.replace_generic_cpu_name(device)
    assert struct[index] == expected


def test_the_pip_pocl_keeps_its_processor_s_name_where_we_look():
    device = OpenCLDevice().handle
    if device.platform.version != new_processors._BUILD:
        pytest.skip("another runtime")
    name = ctypes.c_char_p.from_address(device.int_ptr + new_processors._NAME_OFFSET).value
    if device.version.endswith("generic"):
        assert name in new_processors._REPLACEMENT_NAMES.values()
    else:
        assert device.version.endswith(f"-gnu-{name.decode()}")


def test_pyopencl_generates_a_kernel_s_functions_only_when_they_are_called(monkeypatch):
    from pyopencl import invoker

    device, values = OpenCLDevice(), np.zeros(1, np.int32)
    program = device.build("kernel void fill(global int *a, int b) { *a = b; }").result()
    with monkeypatch.context() as patch:
        patch.setattr(invoker, "invoker_cache", None)
        kernel = cl.Kernel(program, "fill")
    buffer = cl.Buffer(device.context, cl.mem_flags.READ_WRITE, values.nbytes)
    kernel(device.queue, (1,), None, buffer, np.int32(7), wait_for=None)
    cl.enqueue_copy(device.queue, values, buffer)
    assert values[0] == 7


def test_the_backend_comes_from_the_config():
    root.common.engine.backend = "numpy"
    assert isinstance(select_device(), NumpyDevice)


def test_impossible_requests():
    with pytest.raises(ConfigError, match="Did you mean 'numpy'"):
        select_device("nunpy")
    with pytest.raises(ConfigError, match="but the backend is numpy"):
        select_device("numpy", "0:0")
    with pytest.raises(DeviceNotFoundError, match=r"no OpenCL device '9:9'.*one of \d:0"):
        select_device("auto", "9:9")


def test_the_environment_chooses_profile_and_zero_copy(monkeypatch):
    monkeypatch.setenv("VELES_LITE_KERNEL_PROFILE", "gpu")
    monkeypatch.setenv("VELES_LITE_ZERO_COPY", "0")
    device = OpenCLDevice()
    assert (device.profile, device.zero_copy, device.vector_width(np.float32)) == ("gpu", False, 1)
    monkeypatch.setenv("VELES_LITE_KERNEL_PROFILE", "fast")
    with pytest.raises(ConfigError, match="not 'fast'"):
        OpenCLDevice()


def test_a_graphics_card_comes_before_an_integrated_gpu_and_that_before_the_cpu(fake_devices):
    cpu, gpu = cl.device_type.CPU, cl.device_type.GPU

    def choice(card_fault, integrated_fault):
        fake_devices(
            ("cpu", cpu, True, None), ("igpu", gpu, True, integrated_fault), ("card", gpu, False, card_fault)
        )
        found, reason = discovery.choose(None)
        return found.name, reason

    assert choice(None, None) == ("card", "a GPU is preferred")
    assert choice("on fire", None) == ("igpu", "card (2:0) does not work: on fire; a GPU is preferred")
    assert choice("on fire", "wet") == (
        "cpu",
        "card (2:0) does not work: on fire; igpu (1:0) does not work: wet",
    )


@pytest.mark.parametrize(
    ("runtime", "reason"),
    [
        (
            "raise RuntimeError('clGetPlatformIDs failed: PLATFORM_NOT_FOUND_KHR')",
            "no OpenCL driver is installed",
        ),
        ("raise ImportError('libOpenCL.so.1: cannot open shared object file')", "libOpenCL.so.1"),
        ("import os; os.kill(os.getpid(), 9)", "crashed with signal 9"),
        ("raise RuntimeError('the build failed\\nerror: unknown target\\n(options)')", "unknown target"),
    ],
)
def test_a_missing_or_broken_runtime_leaves_numpy(fake_runtime, runtime, reason):
    fake_runtime(runtime)
    device = select_device("auto")
    assert isinstance(device, NumpyDevice) and reason in device.reason


@pytest.mark.parametrize(
    ("system", "advice"), [("linux", "pocl"), ("darwin", "macOS"), ("win32", "Intel's CPU")]
)
def test_asking_for_opencl_without_a_device_says_how_to_get_one(fake_devices, monkeypatch, system, advice):
    fake_devices()
    monkeypatch.setattr(sys, "platform", system)
    with pytest.raises(DeviceNotFoundError, match=advice):
        select_device("ocl")


def test_only_a_success_is_remembered(fake_runtime):
    fake_runtime("raise OSError('a full disk')")
    assert "a full disk" in select_device().reason
    fake_runtime("get_platforms = list")
    assert discovery.candidates()
    fake_runtime("raise OSError('later')")
    assert discovery.candidates()
    for retry in (True, False):
        with pytest.raises(DeviceNotFoundError, match="later"):
            discovery.candidates(retry)


def test_work_that_falls_back_to_numpy_says_so(fake_runtime, caplog):
    fake_runtime("raise OSError('a broken driver')")
    assert adder(None, np.ones(4, np.float32)).device.backend == "numpy"
    assert "Computing with NumPy" in caplog.text and "a broken driver" in caplog.text


@pytest.mark.parametrize("emulated", ["llvmpipe (LLVM 15)", "Intel(R) FPGA Emulation Device", "OpenCLOn12"])
def test_emulated_devices_come_last(fake_devices, emulated):
    fake_devices((emulated, cl.device_type.GPU, False, None), ("cpu", cl.device_type.CPU, True, None))
    assert [found.name for found in discovery.candidates()] == ["cpu", emulated]


def test_a_card_that_opencl_does_not_list_is_named(fake_devices, monkeypatch, tmp_path):
    advice = discovery._UNLISTED_GPU_SIGNS[Path("/dev/nvidiactl")]
    fake_devices(("cpu", cl.device_type.CPU, True, None))
    assert discovery.choose(None)[1] == "there is no GPU"
    monkeypatch.setattr(discovery, "_UNLISTED_GPU_SIGNS", {tmp_path: advice})
    assert "OCL_ICD_VENDORS=libnvidia-opencl.so.1" in discovery.choose(None)[1]


def test_opencl_1_1_is_too_old():
    old = discovery.Candidate("0:0", "GPU", SimpleNamespace(version="OpenCL 1.1 Mesa 22.3.6"))
    assert "need OpenCL 1.2" in old.fault()


def test_a_runtime_that_hangs_is_given_up(fake_runtime, monkeypatch):
    fake_runtime("import time; time.sleep(600)")
    monkeypatch.setattr(discovery, "_PROBE_SECONDS", 0.3)
    assert "no answer" in select_device().reason


def test_without_a_linker_the_process_lives_and_computes(tmp_path):
    assert shutil.which("ld")
    process = start_python(
        COMPUTE, PATH=tmp_path, POCL_CACHE_DIR=tmp_path / "pocl", VELES_LITE_CACHE=tmp_path / "own"
    )
    backend, total, reason = output_of(process).split(maxsplit=2)
    assert total == "8.0"
    assert backend == "ocl" or "'ld'" in reason  # A GPU's driver needs no linker.


def test_eight_processes_fill_one_empty_kernel_cache(tmp_path, monkeypatch):
    monkeypatch.delenv("POCL_CACHE_DIR", raising=False)
    select_device()  # With the probe's result cached, the processes reach the build at the same time.
    processes = [start_python(COMPUTE, XDG_CACHE_HOME=tmp_path) for _ in range(8)]
    assert [output_of(process).split()[:2] for process in processes] == [["ocl", "8.0"]] * 8
    assert any(path.is_file() for path in tmp_path.rglob("*"))


def test_pocl_builds_a_text_while_no_other_process_can(tmp_path, monkeypatch):
    context, build, found_locked = OpenCLDevice().context, cl.Program.build, []
    if "PoCL" not in context.devices[0].platform.version:
        pytest.skip("Only PoCL needs it.")

    def watched(program, options):
        for path in tmp_path.glob("*.lock"):
            with pytest.raises(filelock.Timeout):
                filelock.FileLock(path).acquire(blocking=False)
            found_locked.append(path)
        return build(program, options)

    monkeypatch.setenv("POCL_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(cl.Program, "build", watched)
    compiling.Compiler(context).program("kernel void idle(global int *a) {}").result()
    (path,) = found_locked
    with filelock.FileLock(path).acquire(blocking=False) as lock:
        assert lock.is_locked


def test_use_after_fork_is_a_clear_error():
    script = """
import os
unit.run()
if os.fork() == 0:
    for attempt in (unit.run, device.sync, unit.output.map_write, OpenCLDevice):
        try:
            attempt()
        except Exception as error:
            print(type(error).__name__, error, flush=True)
    os._exit(0)
os.wait()
unit.run()
print("parent", unit.output.mem.sum())
"""
    output = output_of(start_python(COMPUTE + script))
    assert output.count("DeviceError OpenCL cannot be used in a process forked") == 4
    assert "parent 8.0" in output


@pytest.mark.parametrize("stage", ["unit.initialize(device=device)", "unit.run()"])
def test_a_cache_that_stops_taking_writes_in_mid_run_is_an_error_and_no_abort(stage, tmp_path):
    """PoCL writes as it builds a program, and again at the first launch of each kernel."""
    script = f"""
import resource
from veles_lite.error import DeviceError
unit = adder(device, np.ones(5, np.float64))
unit.sources_["engine_probes"] = {{"FACTOR": 3.0}}
resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
try:
    {stage}
    device.sync()
except DeviceError as error:
    print(error)
"""
    if "PoCL" not in OpenCLDevice().handle.platform.version:
        pytest.skip("Only PoCL needs it.")
    output = output_of(start_python(COMPUTE + script, POCL_CACHE_DIR=tmp_path))
    assert f"the kernel cache {tmp_path} cannot be written (File too large)" in output
    assert "set POCL_CACHE_DIR" in output


def test_a_nearly_full_disk_is_found_before_pocl_writes(monkeypatch):
    device = OpenCLDevice()
    if "PoCL" not in device.handle.platform.version:
        pytest.skip("Only PoCL needs it.")
    unit = adder(device, np.ones(4, np.float32))
    unit.sources_["engine_probes"]["UNCACHED"] = uuid.uuid4().hex
    unit.initialize(device=device)
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(total=1 << 30, free=3 << 20))
        with pytest.raises(DeviceError, match="needs 16 MB free, and has 3 MB"):
            unit.run()
    unit.run()
    assert unit.output.mem.sum() == 8


@pytest.mark.parametrize(
    ("method", "dropped"), [("OpenCLDevice.retire", "unit"), ("cl.CommandQueue.finish", "unit, device")]
)
def test_ctrl_c_in_a_finalizer_still_stops_the_program(method, dropped):
    script = f"""
import gc, signal, time
import pyopencl as cl
original = {method}
def interrupted(*arguments):
    {method} = original
    signal.raise_signal(signal.SIGINT)
{method} = interrupted
try:
    del {dropped}
    gc.collect()
    for _ in range(1000):
        time.sleep(0.01)
except KeyboardInterrupt:
    print("stopped")
"""
    assert output_of(start_python(COMPUTE + script, VELES_LITE_ZERO_COPY=1)).endswith("stopped\n")


def test_memory_whose_finalizer_was_interrupted_stays_for_the_kernels_that_use_it():
    script = """
import signal, time, weakref
from veles_lite.memory import Array
array = Array(np.ones(4))
array.initialize(device)
memory = weakref.ref(array._host)
OpenCLDevice.retire = lambda *arguments: signal.raise_signal(signal.SIGINT)
try:
    del array
    for _ in range(1000):
        time.sleep(0.01)
except KeyboardInterrupt:
    OpenCLDevice.retire = lambda *arguments: None
    print(memory())
"""
    assert output_of(start_python(COMPUTE + script, VELES_LITE_ZERO_COPY=1)).endswith("[1. 1. 1. 1.]\n")
