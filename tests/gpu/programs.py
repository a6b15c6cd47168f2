"""Collects the programs that the real host code builds for a device, and the launches that it asks for."""

import copy
import dataclasses
import re
from typing import NamedTuple

import numpy as np
import pyopencl as cl
import pytest

from veles_lite.config import root
from veles_lite.memory import Array
from veles_lite.support.files import bundled_folder

KERNEL_FILES = {path.name: path.read_text() for path in sorted(bundled_folder("ocl").rglob("*.cl"))}
#: The probe is built in a child process, where `collect` does not see it, so it is added by hand.
_PROBE = '#line 1 "probe.cl"\n' + KERNEL_FILES["probe.cl"]
_KERNEL = re.compile(r"^(?:__kernel\b[^{;]*?\bvoid\s+|(?:HOT|WALKING)_KERNEL\()(\w+)", re.MULTILINE)


class Operand(NamedTuple):
    """A buffer argument: the bytes `start` to `end` of `parent`, which may be the buffer itself."""

    buffer: int
    parent: int
    start: int
    end: int
    is_written: bool


class Launch(NamedTuple):
    source: str
    kernel: str
    owner: str
    global_size: tuple
    local_size: tuple
    argument_bytes: int
    local_bytes: int
    operands: tuple


@dataclasses.dataclass
class Collection:
    #: The names of the kernels in each source text.
    programs: dict = dataclasses.field(default_factory=dict)
    launches: list = dataclasses.field(default_factory=list)

    @property
    def files(self):
        return {file for source in self.programs for file in files_of(source)}

    @property
    def kernels(self):
        """The pairs of a file and a kernel's name that occur in one program. The file may not define it."""
        programs = self.programs.items()
        return {(file, name) for source, names in programs for file in files_of(source) for name in names}

    def sample(self):
        """Return a few programs that between them hold each kernel in each precision."""
        seen, chosen = set(), []
        for source, kernels in sorted(self.programs.items(), key=lambda item: -len(item[1])):
            if new_kernels := {(name, precision_of(source)) for name in kernels} - seen:
                seen |= new_kernels
                chosen.append(source)
        return chosen


def kernel_definitions():
    """Return the file and the name of each kernel in ``ocl/``."""
    return [(file, name) for file, text in KERNEL_FILES.items() for name in _KERNEL.findall(text)]


def files_of(source):
    return re.findall(r'^#line 1 "(.+)"$', source, re.MULTILINE)


def precision_of(source):
    if "#define HALF_OPERANDS 1\n" in source:
        return "float16"
    return "float64" if "#define sizeof_dtype 8\n" in source else "float32"


def collect(device, workloads):
    """Run `workloads`, and return their programs and launches. The programs are built, but no kernel runs."""
    collection, built, build = Collection(), {}, device.build

    def recording_build(source):
        built[source] = build(source)
        return built[source]

    with pytest.MonkeyPatch.context() as patch, np.errstate(all="ignore"):
        patch.setattr(cl, "enqueue_nd_range_kernel", lambda queue, *_: cl.enqueue_marker(queue))
        patch.setattr(device, "build", recording_build)
        patch.setattr(
            device, "on_launch", lambda kernel, event: collection.launches.append(launch_of(kernel))
        )
        for workload in workloads:
            engine = copy.deepcopy(root.common.engine.__content__)
            try:
                workload(device)
            finally:
                root.common.engine.update(engine)
    collection.programs = {
        source: program.result().kernel_names.split(";") for source, program in built.items()
    }
    collection.programs[_PROBE] = ["squares"]
    return collection


def launch_of(kernel):
    values = [*kernel._arguments, *kernel.program.sizes]
    buffers = [
        (value.devmem, is_written)
        for value, is_written in zip(kernel._arguments, kernel._writes, strict=True)
        if isinstance(value, Array) and value
    ]
    return Launch(
        kernel.program._source,
        kernel.name,
        kernel.owner,
        kernel.global_size,
        kernel.local_size,
        _argument_bytes(values, kernel.program.dtype),
        kernel.handle.get_work_group_info(cl.kernel_work_group_info.LOCAL_MEM_SIZE, kernel.device.handle),
        tuple(_operand(*each) for each in buffers),
    )


def _argument_bytes(values, dtype):
    """Return the bytes that kernel arguments take. Each is aligned to its own size, up to 8 bytes."""
    end = 0
    for value in values:
        if isinstance(value, bytes | np.generic | np.ndarray):
            size = memoryview(value).nbytes
        else:
            size = {int: 4, bool: 4, float: dtype.itemsize}.get(type(value), 8)
        end += -end % min(size, 8) + size
    return end


def _operand(buffer, is_written):
    parent = buffer.get_info(cl.mem_info.ASSOCIATED_MEMOBJECT) or buffer
    return Operand(buffer.int_ptr, parent.int_ptr, buffer.offset, buffer.offset + buffer.size, is_written)
