"""Compiles the product for AMD and NVIDIA without a card, and reads what comes out.

Clang, and NVIDIA's assembler where it is installed, stand in for the drivers' compilers.
"""

import re
import shutil
import subprocess

import numpy as np
import pytest

from tests.support import needs_program
from veles_lite._ocl import sources
from veles_lite.znicz._convolution import index_maps, product_gpu
from veles_lite.znicz._convolution.geometry import Axis, Geometry
from veles_lite.znicz._convolution.stages import Choice

LAYER = Geometry(8, 128, 128, Axis(16, 3, 1, 1, 1, 1), Axis(16, 3, 1, 1, 1, 1))
MOST_REGISTERS = 128
#: What the drivers' libraries would define.
PRELUDES = {
    "amd": """
#define get_local_id(axis) __builtin_amdgcn_workitem_id_x()
#define get_group_id(axis) __builtin_amdgcn_workgroup_id_x()
#define FENCE(order) __builtin_amdgcn_fence(order, "workgroup")
#define barrier(flags) (FENCE(__ATOMIC_RELEASE), __builtin_amdgcn_s_barrier(), FENCE(__ATOMIC_ACQUIRE))
""",
    "nvidia": """
#define get_local_id(axis) __nvvm_read_ptx_sreg_tid_x()
#define get_group_id(axis) __nvvm_read_ptx_sreg_ctaid_x()
#define barrier(flags) __syncthreads()
""",
}
TARGETS = {
    "amd": ["-target", "amdgcn-amd-amdhsa", "-mcpu=gfx1030", "-nogpulib"],
    "nvidia": ["-target", "nvptx64-nvidia-cuda", "-march=sm_80", "-nogpulib"],
}

pytestmark = [
    pytest.mark.parametrize("kind", ["forward", "transposed", "gradient"]),
    pytest.mark.parametrize(("rows", "columns", "depth"), [(8, 8, 8), (8, 4, 16)]),
]


def assembly(vendor, kind, rows, columns, depth):
    defines = product_gpu.defines(
        getattr(index_maps, kind)(LAYER), Choice("direct", 1, rows, columns, depth, side=16)
    )
    defines |= {"sizeof_dtype": 4, "GPU_PROFILE": True}
    source = sources.assemble({sources.find("product_gpu.cl", []): {}}, defines, np.dtype("f4"))
    command = [
        needs_program("clang"),
        "-x",
        "cl",
        "-cl-std=CL1.2",
        "-O3",
        "-S",
        *TARGETS[vendor],
        "-o",
        "-",
        "-",
    ]
    done = subprocess.run(command, input=PRELUDES[vendor] + source, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def main_loop(text):
    """From the loop's one barrier to the last store of the next slice."""
    _, loop = re.split(r"s_barrier|bar\.sync", text)
    return loop[: list(re.finditer(r"ds_write|st\.shared", loop))[-1].end()]


def test_amd(kind, rows, columns, depth):
    text = assembly("amd", kind, rows, columns, depth)
    loop = main_loop(text)
    fetching = loop[loop.index("global_load") : loop.index("v_fma")]
    assert fetching.count("global_load_dwordx4") == (rows + columns) * depth // 64
    # The rest are the two entries of the table, and nothing waits for any of them until the slice is done.
    assert loop.count("global_load") <= fetching.count("global_load_dwordx4") + 2
    assert "vmcnt" not in fetching and "ds_read_b128" in loop
    assert int(re.search(r"\.vgpr_count: +(\d+)", text)[1]) <= MOST_REGISTERS
    assert re.search(r"\.vgpr_spill_count: +0\b", text) and re.search(
        r"\.private_segment_fixed_size: +0\b", text
    )


def test_nvidia(kind, rows, columns, depth, tmp_path):
    text = assembly("nvidia", kind, rows, columns, depth)
    loop = main_loop(text)
    loads = re.findall(r"ld\.global(?:\.nc)?(\.v4)?\.f32", loop)
    assert loads == [".v4"] * ((rows + columns) * depth // 64)
    assert set(re.findall(r"ld\.shared\S*", loop)) == {"ld.shared.v4.f32"}
    assert ".local" not in text
    if assembler := shutil.which("ptxas"):
        (tmp_path / "product.ptx").write_text(text)
        command = [assembler, "-v", "-arch=sm_90", "product.ptx"]
        report = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stderr
        assert " 0 bytes spill stores" in report
        assert int(re.search(r"Used (\d+) registers", report)[1]) <= MOST_REGISTERS
