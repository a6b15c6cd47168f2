"""``python -m benchmarks``: veles_lite against its peers, on the same hardware and number of threads."""

import argparse
import importlib

import torch

from benchmarks import machine
from benchmarks.nets import NETS
from benchmarks.timing import Row
from veles_lite.backends import OpenCLDevice

_PARTS = (
    "real",
    "training",
    "gradients",
    "sequences",
    "inference",
    "prediction",
    "serving",
    "products",
    "pooling",
    "formulas",
    "pipeline",
    "job",
    "commands",
    "start",
    "tables",
    "estimators",
    "serving_tables",
    "small_calls",
    "report",
)
_TITLES = (
    "Work",
    "Ours, ms",
    "Peer, ms",
    "Fastest peer",
    "Ratio",
    "(spread)",
    "Target",
    "Rate",
    "Peak",
    "Copy",
)
_LINE = "{:<50}{:>10}{:>10}  {:<15}{:>6} {:<13}{:>11}{:>14}{:>8}{:>8}"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=_PARTS, default=_PARTS, help="the parts to run")
    parser.add_argument("--nets", nargs="+", choices=NETS, help="the nets to train and to predict with")
    parser.add_argument("--models", nargs="+", help="the real nets, by their names in torchvision or timm")
    parser.add_argument("--batch", type=int, help="for the real nets, in place of their own")
    parser.add_argument("--no-cold", action="store_true", help="leave out the start with no kernel cached")
    parser.add_argument("-d", "--device", metavar="PLATFORM:DEVICE", help="on a GPU, PyTorch runs on CUDA")
    parser.add_argument(
        "--no-compile", action="store_true", help="leave out torch.compile, which starts slowly"
    )
    parser.add_argument("--data", help="the MNIST folder for the whole job (default: as 'veles-lite mnist')")
    arguments = parser.parse_args()

    device = OpenCLDevice(arguments.device)
    if device.kind == "CPU":
        torch.set_num_threads(device.cores)
    peak = machine.measure(device)
    print(f"{device}, {device.cores} compute units; PyTorch {torch.__version__}")
    print(f"Measured peak: {peak[0] / 1e9:.0f} GFLOP/s, and {peak[1] / 1e9:.0f} GB/s copying")
    print(_LINE.format(*_TITLES))
    nets = {"nets": arguments.nets, "compiled": not arguments.no_compile}
    options = {
        "real": nets
        | {"nets": arguments.models, "cold": not arguments.no_cold, "selector": arguments.device}
        | {"batch": arguments.batch},
        "training": nets,
        "inference": nets,
        "prediction": {"nets": arguments.models},
        "serving": {"nets": arguments.models, "selector": arguments.device},
        "pooling": {"compiled": nets["compiled"]},
        "formulas": {"compiled": nets["compiled"]},
        "job": {"data": arguments.data},
    }
    for part in arguments.only:
        for row in importlib.import_module(f"benchmarks.{part}").rows(device, **options.get(part, {})):
            print(_line(row, peak), flush=True)


def _line(row: Row, peak: machine.Peak) -> str:
    rate = share = target = ""
    for amount, unit, best in ((row.bytes_moved, "GB/s", peak[1]), (row.flops, "GFLOP/s", peak[0])):
        if amount:
            rate, share = f"{amount / row.seconds / 1e9:.0f} {unit}", f"{amount / row.seconds / best:.0%}"
    if row.target is not None:
        target = f"{row.target} {'met' if row.ratio >= row.target else 'MISSED'}"
    times = f"{row.seconds * 1e3:.3f}", f"{row.peer_seconds * 1e3:.3f}"
    spread = f"({min(row.ratios):.2f}-{max(row.ratios):.2f})"
    copy = "" if row.share_of_copy is None else f"{row.share_of_copy:.0%}"
    line = _LINE.format(row.name, *times, row.peer, f"{row.ratio:.2f}", spread, target, rate, share, copy)
    return f"{line}\n    {row.note}" if row.note else line


main()
