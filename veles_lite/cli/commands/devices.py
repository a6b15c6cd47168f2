"""``veles-lite devices``, which lists the devices, or checks one."""

import argparse
import logging

from veles_lite.backends import OpenCLDevice, select_device
from veles_lite.cli.terminal import printable
from veles_lite.error import ConfigError, DeviceNotFoundError
from veles_lite.opencl import discovery
from veles_lite.support.text import table

HELP = "List the devices, try each one afresh, and say which is the default; or check one."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--check",
        action="store_true",
        help="run every family of kernels against NumPy, and time it; exit with 1 if a result is wrong",
    )
    parser.add_argument(
        "-d", "--device", metavar="PLATFORM:DEVICE", help="the one to check (default: the best)"
    )


def run(arguments: argparse.Namespace) -> int:
    if arguments.check:
        from veles_lite.checkup.report import check

        # The check trains small nets, whose log lines would interrupt its table.
        logging.getLogger("veles_lite").setLevel(logging.WARNING)
        is_right = check(
            OpenCLDevice(arguments.device), lambda line: print(printable(line).rstrip(), flush=True)
        )
        return 0 if is_right else 1
    if arguments.device is not None:
        raise ConfigError("-d chooses the device for --check; the list has all of them.")
    try:
        candidates = discovery.candidates(retry=True)
    except DeviceNotFoundError:  # The reason is printed with the default device, below.
        candidates = []
    rows = [("Choose with", "Kind", "Name", "Runtime", "Memory", "State")]
    for found in sorted(candidates, key=lambda candidate: candidate.spec):
        fault = found.fault(retry=True)
        memory = f"{found.handle.global_mem_size / 2**30:.1f} GiB"
        state = f"fails: {fault}" if fault else "works"
        rows.append((f"-d {found.spec}", found.kind, found.name, found.runtime, memory, state))
    rows.append(("-a numpy", "CPU", "NumPy", "", "", "works"))
    print(table(rows, "<<<<><"))
    device = select_device("auto")
    print(printable(f"\nThe default is {device}: {device.reason.rstrip('.')}."))
    return 0
