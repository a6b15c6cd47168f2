"""The vendors' compilers, which ``make compilers`` unpacks. Each takes a source text, and needs no card."""

import functools
import itertools
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pyopencl as cl

from tests.support import lacking
from veles_lite.opencl.compiling import options_for

FOLDER = Path(sys.prefix, "compilers")
LIBRARIES = FOLDER / "usr/lib/x86_64-linux-gnu"
CLANG = FOLDER / "usr/lib/llvm-15/bin/clang"
STANDARD = "-cl-std=CL1.2"
#: What the host code passes to a card's driver.
OPTIONS = options_for(
    SimpleNamespace(
        name="A card",
        type=cl.device_type.GPU,
        single_fp_config=cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT,
    )
)

_SCALAR_TYPES = ("char", "uchar", "short", "ushort", "int", "uint", "long", "ulong", "float")
_WIDTHS, _ODD_WIDTHS = (2, 3, 4, 8, 16), (5, 6, 7, 9, 10, 11, 12, 13, 14, 15, 32)
#: The names of types that the OpenCL C specification reserves.
RESERVED = (
    *("quad", "ulonglong", "complex", "imaginary"),
    *(f"{scalar}{width}" for scalar in ("bool", "quad", "ulonglong") for width in _WIDTHS),
    *(f"{scalar}{width}" for scalar in (*_SCALAR_TYPES, "double", "half", "quad") for width in _ODD_WIDTHS),
    *(f"{scalar}{n}x{m}" for scalar in ("float", "double") for n, m in itertools.product(_WIDTHS, repeat=2)),
)
#: Apple's header takes the reserved names, and its vector types are macros.
LIKE_APPLE = "".join(
    [f"typedef struct reserved_{name} {name};\n" for name in RESERVED]
    + [f"typedef {t}{n} __{t}{n};\n#define {t}{n} __{t}{n}\n" for t in _SCALAR_TYPES for n in _WIDTHS]
)


class Refusal(Exception):
    """A compiler has rejected a program. The exception's text holds the compiler's messages."""


def _run(command, source, **options):
    if not CLANG.exists():
        lacking("the GPU vendors' compilers, which 'make compilers' fetches")
    environment = os.environ | {"LD_LIBRARY_PATH": f"{LIBRARIES}:{LIBRARIES / 'nvidia/current'}"}
    done = subprocess.run(
        command, input=source, env=environment, capture_output=True, text=True, timeout=900, **options
    )
    if done.returncode:
        raise Refusal(f"Exit code {done.returncode}\n{done.stdout[-1500:]}{done.stderr[:1500]}")
    return done


@functools.cache
def nvidia(source):
    """Compile for an H100, and return the PTX and the assembler's report on each kernel."""
    script = Path(__file__).with_name("nvidia_driver.py")
    done = _run([sys.executable, "-I", "-S", script, "-cl-nv-cstd=CL1.2", *OPTIONS], source)
    return done.stdout, done.stderr


def intel(source, device="dg2"):
    """Compile for an Arc card, or with the `device` ``tgllp`` for an Iris Xe."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "program.cl").write_text(source)
        command = [FOLDER / "usr/bin/ocloc", "compile", "-file", "program.cl", "-device", device]
        return _run([*command, "-options", " ".join([STANDARD, *OPTIONS])], "", cwd=folder).stdout


@functools.cache
def amd(source):
    """Compile for a Radeon RX 6800, with ROCm's library of builtins, and return the assembly."""
    target = (
        "-target",
        "amdgcn-amd-amdhsa",
        "-mcpu=gfx1030",
        f"--rocm-device-lib-path={LIBRARIES}/amdgcn/bitcode",
    )
    return _run([CLANG, "-x", "cl", STANDARD, *OPTIONS, *target, "-O3", "-S", "-o", "-", "-"], source).stdout


def strict(source, *options):
    """Check the syntax, allowing no extension, none of Apple's names, and no double in a float build."""
    doubles = ",+cl_khr_fp64" if "#define sizeof_dtype 8\n" in source else ""
    command = [CLANG, "-x", "cl", STANDARD, "-target", "spir64", "-Xclang", f"-cl-ext=-all{doubles}"]
    checks = "-fsyntax-only", "-pedantic-errors", "-Werror=implicit-function-declaration"
    _run([*command, *checks, *options, "-"], LIKE_APPLE + source)


def refusals(compiler, sources):
    """Compile `sources` on all cores, and return the messages for each source that `compiler` rejects."""

    def messages(source):
        try:
            compiler(source)
        except Refusal as refusal:
            return str(refusal)

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return {
            source: message
            for source, message in zip(sources, pool.map(messages, sources), strict=True)
            if message
        }
