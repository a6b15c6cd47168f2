"""Finding OpenCL devices that work, without letting a broken runtime abort the process."""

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

from veles_lite._support.files import bundled_folder, cache_folder, replacing
from veles_lite.error import DeviceNotFoundError

_PROBE_SECONDS = 120
_KINDS = ("GPU", "accelerator", "CPU")  # in order of preference
_ADVICE = {
    "linux": "Install your GPU's OpenCL driver or, for the CPU, PoCL: 'pip install pocl-binary-distribution' "
    "(x86-64; it needs the system linker from binutils) or your distribution's pocl-opencl-icd.",
    "darwin": "macOS includes OpenCL for its GPU; for the CPU, install conda-forge's pocl package.",
    "win32": "Install the current driver of your GPU or, for the CPU, Intel's CPU Runtime for OpenCL.",
}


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

    def fault(self, retry: bool = False) -> str | None:
        """Why the device cannot be used, or None."""
        arguments = [*self.spec.split(":"), str(bundled_folder("ocl") / "probe.cl")]
        return _verdict(f"{self.spec} {self.name} {self.runtime}", arguments, retry)


def candidates(retry: bool = False) -> list[Candidate]:
    """All devices, the most wanted first. Raises `DeviceNotFoundError` if there is none."""
    if fault := _verdict("platforms", [], retry):
        raise not_found(f"OpenCL does not start: {fault}")
    import pyopencl as cl

    found = []
    for platform_index, runtime in enumerate(cl.get_platforms()):
        with contextlib.suppress(cl.Error):  # A driver without its hardware.
            for index, handle in enumerate(runtime.get_devices()):
                is_gpu, is_cpu = handle.type & cl.device_type.GPU, handle.type & cl.device_type.CPU
                kind = "CPU" if is_cpu else "GPU" if is_gpu else "accelerator"
                found.append(Candidate(f"{platform_index}:{index}", kind, handle))
    if not found:
        raise not_found("No OpenCL platform has a device")
    return sorted(found, key=lambda c: (_KINDS.index(c.kind), shares_host_memory(c.handle)))


def choose(spec: str | None) -> tuple[Candidate, str]:
    """The device `spec`, or else the best one that works, and the reason for the choice."""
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
        if fault := candidate.fault():
            faults.append(f"{candidate.name} ({candidate.spec}) does not work: {fault}")
        elif spec is not None:
            return candidate, "it was asked for"
        elif candidate.kind == "GPU":
            return candidate, "; ".join([*faults, "a GPU is preferred"])
        else:
            return candidate, "; ".join(faults) or "there is no GPU"
    raise not_found("; ".join(faults))


def not_found(cause: str) -> DeviceNotFoundError:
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


def _verdict(subject: str, arguments: list[str], retry: bool) -> str | None:
    """Run the probe once for this subject and installation, and remember what came of it."""
    digest = hashlib.sha256(repr((subject, _installation())).encode()).hexdigest()[:24]
    record = cache_folder() / "devices" / digest
    if not retry:
        with contextlib.suppress(OSError, UnicodeError):
            return record.read_text(encoding="utf-8") or None
    command = [sys.executable, "-P", str(Path(__file__).with_name("probe.py")), *arguments]
    try:
        done = subprocess.run(
            command, capture_output=True, text=True, errors="replace", timeout=_PROBE_SECONDS
        )
    except subprocess.TimeoutExpired:  # Not remembered: the machine may only have been busy.
        return f"no answer within {_PROBE_SECONDS} s"
    fault = _fault_of(done)
    with contextlib.suppress(OSError), replacing(record) as temporary:  # The cache may be read-only.
        temporary.write_text(fault or "", encoding="utf-8")
    return fault


def _fault_of(done: subprocess.CompletedProcess[str]) -> str | None:
    if done.returncode == 0:
        return None
    lines = [line.strip() for line in done.stderr.splitlines() if line.strip()]
    if any("PLATFORM_NOT_FOUND" in line for line in lines):
        return "no OpenCL driver is installed"
    errors = [line for line in lines if "error:" in line.lower()]
    # A compiler's own message says more than the exception that carries it.
    detail = max(errors or lines[-1:], key=lambda line: "error:" in line, default="no message")
    if done.returncode > 0:
        return detail[:300]
    linker = "; PoCL needs 'ld', which is not on the PATH" if not shutil.which("ld") else ""
    return f"it crashed with signal {-done.returncode} ({detail[:300]}){linker}"


def _installation() -> list[Any]:
    """What decides whether OpenCL works here, as far as it can be told without loading it."""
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
    return [sys.prefix, platform.uname()[:5], shutil.which("ld"), sorted(settings.items()), drivers]
