"""Finds OpenCL devices that work.

A broken runtime can abort the process that loads it, so ``probe.py`` first tries it in a child process.
A device is named by its spec, ``"PLATFORM:DEVICE"``, which holds the two indices.
"""

import contextlib
import hashlib
import importlib.util
import os
import platform
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from veles_lite.error import DeviceNotFoundError
from veles_lite.opencl.compiling import WITHOUT_HEADER, skips_header
from veles_lite.opencl.kernel_caches import cache_lock, cache_problem_clause
from veles_lite.support.files import bundled_folder, cache_folder

_PROBE_SECONDS = 120
#: The kinds of device, in order of preference.
_KINDS = ("GPU", "accelerator", "CPU")
#: Words in the names of emulated devices, which are far slower than a runtime for the CPU.
_EMULATED_DEVICE_NAMES = ("llvmpipe", "FPGA Emulation", "OpenCLOn12")
#: Files whose presence reveals a graphics card that OpenCL does not list, each with advice for the user.
_UNLISTED_GPU_SIGNS = {
    Path("/dev/nvidiactl"): "OpenCL does not list the NVIDIA card. In a container, set "
    "OCL_ICD_VENDORS=libnvidia-opencl.so.1 and give it the driver capability 'compute'",
    Path("/usr/lib/wsl/lib/libcuda.so.1"): "NVIDIA has no OpenCL driver for WSL2, so try the card from "
    "Windows itself",
}
_ADVICE = {
    "linux": "Install your GPU's OpenCL driver or, for the CPU, PoCL: 'pip install pocl-binary-distribution' "
    "(x86-64; it needs the system linker from binutils) or your distribution's pocl-opencl-icd.",
    "darwin": "macOS includes OpenCL for its GPU; for the CPU, install conda-forge's pocl package.",
    "win32": "Install the current driver of your GPU or, for the CPU, Intel's CPU Runtime for OpenCL.",
}
#: The devices that have failed a build in this process, by spec, with the cause. They are no longer chosen
#: unless they are asked for by name.
excluded: dict[str, str] = {}


@dataclass(frozen=True)
class Candidate:
    """A device that a platform reports. It may not work."""

    spec: str
    kind: str
    handle: Any

    @property
    def name(self) -> str:
        return self.handle.name.strip()

    @property
    def runtime(self) -> str:
        return f"{self.handle.platform.name.strip()} {self.handle.driver_version.strip()}"

    @property
    def is_emulated(self) -> bool:
        return any(word in f"{self.name} {self.handle.platform.name}" for word in _EMULATED_DEVICE_NAMES)

    def fault(self, retry: bool = False) -> str | None:
        """Return why the device cannot be used, or None. With `retry`, an earlier success is not trusted."""
        if self.handle.version.startswith(("OpenCL 1.0", "OpenCL 1.1")):
            return f"the kernels need OpenCL 1.2, and it has {self.handle.version.strip()}"
        options, files = "", ["probe.cl"]
        if skips_header(self.handle):
            options, files = " ".join(WITHOUT_HEADER), ["precision.cl", "builtins.cl", *files]
        paths = (str(bundled_folder("ocl") / "common" / file) for file in files)
        arguments = [*self.spec.split(":"), options, *paths]
        return _cached_probe(f"{self.spec} {self.name} {self.runtime}", arguments, retry)


def candidates(retry: bool = False) -> list[Candidate]:
    """Return all devices, the most preferred first. Raise `DeviceNotFoundError` if there is none."""
    if fault := _cached_probe("platforms", [], retry):
        raise _not_found_error(f"OpenCL does not start: {fault}")
    import pyopencl as cl

    found = []
    for platform_index, runtime in enumerate(cl.get_platforms()):
        with contextlib.suppress(cl.Error):  # A driver without its hardware.
            for index, handle in enumerate(runtime.get_devices()):
                is_gpu, is_cpu = handle.type & cl.device_type.GPU, handle.type & cl.device_type.CPU
                kind = "CPU" if is_cpu else "GPU" if is_gpu else "accelerator"
                found.append(Candidate(f"{platform_index}:{index}", kind, handle))
    if not found:
        raise _not_found_error(f"No OpenCL platform has a device{cache_problem_clause()}")
    # Of two GPUs, the one with memory of its own is a graphics card, and is likely to be faster.
    return sorted(found, key=lambda c: (c.is_emulated, _KINDS.index(c.kind), shares_host_memory(c.handle)))


def choose(spec: str | None) -> tuple[Candidate, str]:
    """Return the device `spec`, or else the best one that works, and the reason for the choice."""
    found = candidates()
    if spec is not None:
        named = [c for c in found if spec in (c.spec, c.spec.removesuffix(":0"))]
        if not named:
            listed = ", ".join(f"{c.spec} ({c.name})" for c in found)
            raise DeviceNotFoundError(
                f"There is no OpenCL device {spec!r}. PLATFORM:DEVICE is one of {listed}."
            )
        found = named
    faults: list[str] = []
    for candidate in found:
        if fault := (spec is None and excluded.get(candidate.spec)) or candidate.fault():
            faults.append(f"{candidate.name} ({candidate.spec}) does not work: {fault}")
        elif spec is not None:
            return candidate, "it was asked for"
        elif candidate.is_emulated:
            return candidate, "; ".join(faults) or "there is no other device"
        elif candidate.kind == "GPU":
            return candidate, "; ".join([*faults, "a GPU is preferred"])
        else:
            unlisted = [cause for sign, cause in _UNLISTED_GPU_SIGNS.items() if sign.exists()]
            return candidate, "; ".join(faults or unlisted) or "there is no GPU"
    raise _not_found_error("; ".join(faults))


def _not_found_error(cause: str) -> DeviceNotFoundError:
    """Return the error for a missing device, with advice for this operating system."""
    advice = _ADVICE.get(sys.platform, _ADVICE["linux"])
    return DeviceNotFoundError(f"{cause.rstrip('.')}. {advice} Then run 'veles-lite devices' to try again.")


def is_intel_gpu(handle: Any) -> bool:
    import pyopencl as cl

    return bool(handle.type & cl.device_type.GPU) and "Intel" in handle.platform.name


def shares_host_memory(handle: Any) -> bool:
    import pyopencl as cl

    try:
        return bool(handle.type & cl.device_type.CPU or handle.host_unified_memory)
    except cl.Error:  # The query is deprecated since OpenCL 2.0.
        return False


def _cached_probe(subject: str, arguments: list[str], retry: bool) -> str | None:
    """Return the fault that the probe finds, or None. Only a success is cached, as a fault may be brief."""
    digest = hashlib.sha256(repr((subject, _installation_fingerprint())).encode()).hexdigest()[:24]
    success_file = cache_folder() / "devices" / f"{digest}.works"

    def is_known() -> bool:
        # Unlike this function, Path.exists raises in a folder that may not be read.
        return not retry and os.path.exists(success_file)  # noqa: PTH110

    if is_known():
        return None
    with cache_lock(subject):  # Another process may have probed while this one waited.
        return None if is_known() else _probe(arguments, success_file)


def _probe(arguments: list[str], success_file: Path) -> str | None:
    """Run ``probe.py`` and return its fault, or None. `success_file` exists afterwards if it succeeded."""
    command = [sys.executable, "-P", str(Path(__file__).with_name("probe.py")), *arguments]
    try:
        done = subprocess.run(
            command,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_PROBE_SECONDS,
            env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},  # NumPy's idle threads would spin.
        )
    except subprocess.TimeoutExpired:
        return f"no answer within {_PROBE_SECONDS} s"
    fault = _fault_of(done)
    with contextlib.suppress(OSError):  # The cache may be read-only.
        success_file.parent.mkdir(parents=True, exist_ok=True)
        if fault:
            success_file.unlink(missing_ok=True)
        else:
            success_file.touch()
    return fault and f"{fault}{cache_problem_clause()}"


def _fault_of(done: subprocess.CompletedProcess[str]) -> str | None:
    if done.returncode == 0:
        return None
    if "PLATFORM_NOT_FOUND" in done.stderr:
        return "no OpenCL driver is installed"
    if done.returncode > 0:
        return main_error_line(done.stderr)
    linker = "; PoCL needs 'ld', which is not on the PATH" if not shutil.which("ld") else ""
    return f"it crashed with signal {-done.returncode} ({main_error_line(done.stderr)}){linker}"


def main_error_line(output: str) -> str:
    """Return the most telling line of `output`. A compiler's message says more than the exception does."""
    lines = [line.strip() for line in output.splitlines() if line.strip()]
    errors = [line for line in lines if "error:" in line.lower()]
    # Compilers write "error:" in lower case, whereas the names of exceptions end in "Error:".
    return max(errors or lines[-1:], key=lambda line: "error:" in line, default="no message")[:300]


def _installation_fingerprint() -> list[Any]:
    """Return what decides whether OpenCL works here, as far as it can be told without loading it."""
    settings = {
        k: v for k, v in os.environ.items() if k.startswith(("OCL", "OPENCL", "POCL_", "LD_", "CUDA_VIS"))
    }
    folders = [Path("/etc/OpenCL/vendors"), Path(sys.prefix, "etc/OpenCL/vendors")]
    folders += [
        Path(settings[name]) for name in ("OCL_ICD_VENDORS", "OPENCL_VENDOR_PATH") if name in settings
    ]
    if (package := importlib.util.find_spec("pyopencl")) and package.origin:
        folders.append(Path(package.origin).with_name(".libs"))
    files = sorted(file for folder in folders for file in folder.glob("*.icd") if file.exists())
    drivers = [(str(file), file.stat().st_mtime_ns) for file in files]
    # Taking these from the tuple of platform.uname would start a process.
    system = platform.system(), platform.node(), platform.release(), platform.version(), platform.machine()
    return [sys.prefix, system, shutil.which("ld"), sorted(settings.items()), drivers]
