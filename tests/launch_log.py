"""A pytest plugin for the run under Oclgrind. It logs the file, name, profile and device of each launch."""

import json
from pathlib import Path

from tests.gpu.programs import files_of
from veles_lite import kernels
from veles_lite.backends import OpenCLDevice

_launches = set()


def pytest_addoption(parser):
    parser.addoption("--launch-log", type=Path, required=True)


def pytest_configure():
    # Tiny shapes would go to a single work-item under the cpu profile, and could never race.
    assert kernels._CPU_TASK_ELEMENTS > 1
    kernels._CPU_TASK_ELEMENTS = 1
    build, original_note_launch, files = OpenCLDevice.build, OpenCLDevice.note_launch, {}

    def note_build(device, source):
        program = build(device, source)
        files[program.result().int_ptr] = files_of(source)
        return program

    def note_launch(device, kernel, event):
        program_files = files[kernel.handle.program.int_ptr]
        _launches.update((file, kernel.name, device.profile, device.name) for file in program_files)
        original_note_launch(device, kernel, event)

    OpenCLDevice.build, OpenCLDevice.note_launch = note_build, note_launch


def pytest_unconfigure(config):
    config.getoption("launch_log").write_text(json.dumps(sorted(_launches)))
