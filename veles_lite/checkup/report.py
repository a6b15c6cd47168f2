"""The lines of ``veles-lite devices --check``."""

from __future__ import annotations

import platform
from collections.abc import Callable

import numpy as np
import pyopencl as cl

from veles_lite import __version__
from veles_lite.backends import OpenCLDevice
from veles_lite.checkup import measuring
from veles_lite.error import DeviceError

_ROW = "{:<30}{:>9}{:>10}{:>9}{:>8}  {}"


def check(device: OpenCLDevice, show: Callable[[str], None]) -> bool:
    """Whether all is right. Lines are shown as they come, so that a crash leaves those before it."""
    handle = device.handle
    show(f"veles_lite {__version__}, Python {platform.python_version()}, {platform.platform()}")
    show(f"PyOpenCL {cl.VERSION_TEXT}, NumPy {np.__version__}")
    show(f"Platform: {handle.platform.name}, {handle.platform.version}")
    show(
        f"Device: {device.name} ({device.kind} {device.spec}), {handle.version}, driver "
        f"{handle.driver_version}"
    )
    show(
        f"Kernels: the {device.profile} profile, {device.cores} compute units, {device.memory / 2**30:.1f} "
        f"GiB, groups of {handle.max_work_group_size}, {'shared' if device.zero_copy else 'separate'} memory"
    )
    show("")
    show(_ROW.format("Forward and backward", "Error", "ms", "GFLOP/s", "GB/s", ""))
    wrong = [name for name, trial in measuring.trials(device) if not _shown(name, trial, show)]
    show("")
    if wrong:
        show(
            f"WRONG on this device: {'; '.join(wrong)}. Do not train with it, and please report all of the "
            "above."
        )
        return False
    queued, awaited = measuring.launch_seconds(device)
    show(f"A launch takes {queued * 1e6:.0f} microseconds, and {awaited * 1e6:.0f} with a wait for it.")
    show(f"All results agree with NumPy's, to {measuring.TOLERANCE:g} of the largest value.")
    return True


def _shown(name: str, trial: Callable[[], measuring.Finding], show: Callable[[str], None]) -> bool:
    try:
        found = trial()
    except (DeviceError, cl.Error) as error:
        show(_ROW.format(name, "", "", "", "", "FAILS"))
        for line in str(error).splitlines()[:12]:
            show(f"    {line}")
        return False
    rates = (
        f"{amount / found.seconds / 1e9:.1f}" if amount else "" for amount in (found.flops, found.bytes_moved)
    )
    time = f"{found.seconds * 1e3:.3f}" if found.seconds else ""
    show(_ROW.format(name, f"{found.error:.1e}", time, *rates, "" if found.is_right else "WRONG"))
    return found.is_right
