"""Behaviour that only a graphics card, Windows or a cluster would trigger, tested with stand-ins."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyopencl as cl
import pytest

from tests.cli.conftest import cli  # noqa: F401
from tests.snapshots.support import new_run, trained
from tests.support import device_for
from veles_lite import prng
from veles_lite.backends import OpenCLDevice
from veles_lite.distributed.placement import Binding, advice_on_binding
from veles_lite.memory import Array
from veles_lite.opencl import compiling
from veles_lite.profiler import Profiler
from veles_lite.support import files, text

SIMPLE = [{"type": "softmax"}]


@pytest.mark.parametrize("host_steps", [[], ["random_horizontal_flip", "to_device"]])
def test_uploads_use_a_second_queue_and_give_the_same_weights(monkeypatch, host_steps):
    device, queues, copy = device_for("gpu", zero_copy=False), set(), cl.enqueue_copy

    def recording_copy(queue, target, source, **options):
        if getattr(source, "shape", ())[1:] == (6, 6, 2) and source.dtype == np.uint8:
            queues.add(queue)
        return copy(queue, target, source, **options)

    loader = {"streaming": True, "minibatch_size": 5, "pipeline": host_steps}
    expected = trained(new_run(SIMPLE, loader=loader), device_for("gpu")).forwards[0].weights.mem
    monkeypatch.setattr(cl, "enqueue_copy", recording_copy)
    prng.seed(0)
    np.testing.assert_array_equal(
        trained(new_run(SIMPLE, loader=loader), device).forwards[0].weights, expected
    )
    assert queues and device.queue not in queues


def test_an_integrated_gpu_gets_host_memory_aligned_to_pages_and_cache_lines():
    device = OpenCLDevice(zero_copy=True)
    device.kind = "GPU"
    array = Array(np.arange(21, dtype="f4").reshape(3, 7))
    array.initialize(device)
    assert (array.mem.ctypes.data % 4096, array.devmem.size) == (0, 128)
    np.testing.assert_array_equal(array.mem.ravel(), np.arange(21))


def test_memory_that_runs_out_at_a_launch_is_explained(cli, monkeypatch):  # noqa: F811
    def exhausted(device, kernel, event):
        device.kind, device.memory = "GPU", device.requested_bytes * 0.9
        raise MemoryError("MEM_OBJECT_ALLOCATION_FAILURE")

    monkeypatch.setattr(OpenCLDevice, "note_launch", exhausted)
    done = cli("tiny.py", "-a", "ocl")
    assert done.code == 2
    assert re.search(
        r"The run asks for \S+ GiB, and .* has \S+ GiB. A minibatch of about \d+ should fit", done.err
    )


def test_a_damaged_cache_of_pyopencl_is_left_out(monkeypatch):
    build = cl.Program.build

    def failing(program, options, cache_dir=None):
        if cache_dir is None:
            raise KeyError("PYOPENCL_CACHE_FAILURE_FATAL")
        return build(program, options, cache_dir=cache_dir)

    monkeypatch.setattr(cl.Program, "build", failing)
    program = compiling.Compiler(OpenCLDevice().context).program("kernel void idle(global int *a) {}")
    assert program.result().kernel_names == "idle"


def test_a_kernel_cache_that_cannot_be_written_is_named(tmp_path):
    (tmp_path / "file").touch()
    environment = os.environ | {"POCL_CACHE_DIR": str(tmp_path / "file" / "pocl")}
    command = [sys.executable, "-m", "veles_lite", "devices"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert f"the kernel cache {tmp_path / 'file' / 'pocl'} cannot be written" in done.stdout


def test_ticks_that_are_not_nanoseconds_are_scaled(tmp_path):
    device, events = OpenCLDevice(profiling=True), []
    device.tick_nanoseconds = 125 / 3
    workflow = new_run(SIMPLE, 1)
    workflow.initialize(device=device)
    device.on_launch = lambda kernel, event: events.append(event)
    with Profiler(workflow) as profiler:
        workflow.run()
    ticks = sum(event.profile.end - event.profile.start for event in events)
    profiler.write_trace(tmp_path / "trace.json")
    trace = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    microseconds = sum(event["dur"] for event in trace if event["ph"] == "X" and event["tid"] == 2)
    assert microseconds == pytest.approx(ticks / 24, rel=1e-3)


def test_windows_waits_for_a_scanner_and_quotes_for_its_shell(monkeypatch, tmp_path):
    replace, refusals = Path.replace, [PermissionError()] * 2

    def replace_unless_locked(source, target):
        if refusals:
            raise refusals.pop()
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", replace_unless_locked)
    assert text.for_shell("run", Path("my net.py")) == "run 'my net.py'"
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "win32")
        files.write_json(tmp_path / "results.json", 1)
        assert text.for_shell("run", "C:\\my net.py") == 'run "C:\\my net.py"'
    assert (tmp_path / "results.json").read_text() == "1\n" and not refusals


def test_ranks_that_are_bound_to_one_core_each_are_told():
    bound = [Binding("a", (0, 1)), Binding("a", (2, 3)), Binding("b", (0, 1))]
    assert "2 of the processes to 4 of their host's 64 cores" in advice_on_binding(bound, 64)
    assert advice_on_binding(bound, 4) is None
    assert advice_on_binding([Binding("a", tuple(range(16)))] * 2, 64) is None
