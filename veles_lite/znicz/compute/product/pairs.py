"""The instructions that multiply pairs of 16-bit values, and which of them this processor has.

They serve ``input_precision="fast"`` and ``"bfloat16"``. ``pair_strips.cl`` explains the two arithmetics.
"""

from __future__ import annotations

import functools
import os
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np

from veles_lite.backends import OpenCLDevice
from veles_lite.znicz.compute.product.spec import Choice, PassSpec

#: The most steps that a tile may have. The kernels keep a strip of that many on the stack.
MOST_DEPTH = 512


class Instruction(NamedTuple):
    """An instruction that multiplies pairs in `arithmetic`, on vectors of `width` sums."""

    name: str
    arithmetic: str
    width: int
    #: The flag by which Linux says that the processor has it.
    flag: str
    #: Whether it has passed the tests on a real processor. If not, it is switched off.
    is_proven: bool = False


#: For each arithmetic and width, the quickest comes first.
INSTRUCTIONS = (
    Instruction("vdpbf16ps", "bfloat16", 16, "avx512_bf16"),
    Instruction("vpdpwssd", "int16", 16, "avx512_vnni"),
    Instruction("vpdpwssd", "int16", 8, "avx_vnni"),
    Instruction("vpmaddwd", "int16", 8, "avx2", is_proven=True),
)


def instructions(device: OpenCLDevice) -> list[Instruction]:
    """Return the instructions that kernels for `device` may use."""
    # Only PoCL is known to assemble them, and to run on the processor that Linux describes.
    if device.profile != "cpu" or device.kind != "CPU" or "PoCL" not in device.handle.platform.version:
        return []
    tries_all = os.environ.get("VELES_LITE_UNPROVEN_INSTRUCTIONS") == "1"
    return [
        each
        for each in INSTRUCTIONS
        if each.flag in processor_flags()
        and each.width <= device.vector_width(np.float32)
        and (each.is_proven or tries_all)
    ]


def forms(spec: PassSpec) -> list[tuple[str, int]]:
    """Return each arithmetic that the pass's precision allows and an instruction serves, with its width."""
    allowed = {"fast": ("int16", "bfloat16"), "bfloat16": ("bfloat16",)}.get(spec.precision, ())
    if not allowed or spec.dtype != np.float32:
        return []
    found = ((each.arithmetic, each.width) for each in instructions(spec.device))
    return list(dict.fromkeys(form for form in found if form[0] in allowed))


def defines(spec: PassSpec, choice: Choice) -> dict[str, int]:
    """Return the macros for the arithmetic of `choice`. Without an instruction, its portable twin runs."""
    if not choice.is_in_pairs:
        return {"IN_PAIRS": False}
    names = [each.name for each in instructions(spec.device) if (each.arithmetic, each.width) == choice.form]
    instruction = {f"USE_{names[0].upper()}": True} if names else {}
    return {
        "IN_PAIRS": True,
        "IS_INT16": choice.arithmetic == "int16",
        "MOST_DEPTH": MOST_DEPTH,
        **instruction,
    }


@functools.cache
def processor_flags() -> frozenset[str]:
    """Return the features that Linux lists for an x86 processor. Elsewhere there are none."""
    path = Path("/proc/cpuinfo")
    found = re.search(r"^flags\s*:(.*)", path.read_text() if path.exists() else "", re.MULTILINE)
    return frozenset(found[1].split() if found else ())
