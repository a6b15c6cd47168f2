"""Reads the main loop of the product, as it is compiled for AMD's and NVIDIA's cards."""

import re

import numpy as np
import pytest

from tests.gpu import compilers, readout
from veles_lite.opencl import sources
from veles_lite.znicz.compute.product import index_maps, product_gpu
from veles_lite.znicz.compute.product.geometry import Axis, Geometry
from veles_lite.znicz.compute.product.spec import Choice

LAYER = Geometry(8, 128, 128, Axis(16, 3, 1, 1, 1, 1), Axis(16, 3, 1, 1, 1, 1))
MOST_REGISTERS = 128

pytestmark = [
    pytest.mark.parametrize("kind", ["forward", "transposed", "gradient"]),
    pytest.mark.parametrize(("rows", "columns", "depth"), [(8, 8, 8), (8, 4, 16)]),
]


def product_source(kind, rows, columns, depth):
    defines = product_gpu.defines(
        getattr(index_maps, kind)(LAYER), Choice("direct", 1, rows, columns, depth, side=16)
    )
    defines |= {"sizeof_dtype": 4, "GPU_PROFILE": True}
    return sources.assemble({sources.find("product_gpu.cl", []): {}}, defines, np.dtype("f4"))


def main_loop(text):
    """Return the compiled main loop, from its only barrier to its last store into local memory."""
    _, loop = re.split(r"s_barrier|bar\.sync", text)
    return loop[: list(re.finditer(r"ds_write|st\.shared", loop))[-1].end()]


def test_amd(kind, rows, columns, depth):
    text = compilers.amd(product_source(kind, rows, columns, depth))
    loop = main_loop(text)
    fetching = loop[loop.index("global_load") : loop.index("v_fma")]
    assert fetching.count("global_load_dwordx4") == (rows + columns) * depth // 64
    # The only other loads are two entries of the offset table. No instruction waits for a load (vmcnt)
    # before the multiplications begin.
    assert loop.count("global_load") <= fetching.count("global_load_dwordx4") + 2
    assert "vmcnt" not in fetching and "ds_read_b128" in loop
    assert int(re.search(r"\.vgpr_count: +(\d+)", text)[1]) <= MOST_REGISTERS
    assert re.search(r"\.vgpr_spill_count: +0\b", text) and re.search(
        r"\.private_segment_fixed_size: +0\b", text
    )


def test_nvidia(kind, rows, columns, depth):
    text, _ = compilers.nvidia(source := product_source(kind, rows, columns, depth))
    loop = main_loop(text)
    loads = re.findall(r"ld\.global(?:\.nc)?(\.v4)?\.f32", loop)
    assert loads == [".v4"] * ((rows + columns) * depth // 64)
    assert set(re.findall(r"ld\.shared\S*", loop)) == {"ld.shared.v4.f32"}
    assert ".local" not in text
    code = readout.kernels_of(source)["product_gpu"]
    assert code.spills == 0 and code.registers <= MOST_REGISTERS
