"""``veles-lite devices``."""

import argparse

from veles_lite._ocl import discovery
from veles_lite._support.text import table
from veles_lite.backends import select_device
from veles_lite.cli._terminal import printable
from veles_lite.error import DeviceNotFoundError

HELP = "List the devices, try each one afresh, and say which is the default."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    pass


def run(arguments: argparse.Namespace) -> int:
    try:
        candidates = discovery.candidates(retry=True)
    except DeviceNotFoundError:  # The choice below says why.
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
