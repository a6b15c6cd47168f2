"""The whole ``mnist`` job as a process, with a warm kernel cache, against the same job in PyTorch."""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks import peer
from benchmarks.timing import Row
from veles_lite.backends import OpenCLDevice
from veles_lite.datasets import MNIST

_ROUNDS = 3
# A child starts with its parent's peak memory, so a small process stands between this one and the job.
_MEASURE = (
    "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True); "
    "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
)


class _Run(NamedTuple):
    seconds: float
    megabytes: float
    printed: list[str]


def rows(device: OpenCLDevice, data: str | None = None) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        source = str(Path(data).resolve() if data else _full_sized_data(Path(folder, "data")))
        ours = [
            "-m",
            "veles_lite",
            "mnist",
            "-d",
            device.spec,
            "--data",
            source,
            "--result-file",
            "result.json",
        ]
        theirs = [str(Path(__file__).with_name("mnist_pytorch.py")), source, peer.torch_device(device).type]
        _run([*ours, "--epochs", "1"], folder)
        mine, peers = zip(*[(_run(ours, folder), _run(theirs, folder)) for _ in range(_ROUNDS)], strict=True)
        accuracy = json.loads(Path(folder, "result.json").read_text())["test_accuracy"]
    peer.require_agreement("mnist, test accuracy", accuracy, float(peers[0].printed[-1]), tolerance=0.01)
    memory = "/".join(f"{max(run.megabytes for run in side):.0f}" for side in (mine, peers))
    seconds = [statistics.median(run.seconds for run in side) for side in (mine, peers)]
    ratios = [other.seconds / run.seconds for run, other in zip(mine, peers, strict=True)]
    yield Row(f"Whole mnist job ({memory} MB at peak)", seconds[0], "channels-last", seconds[1], ratios, 1.6)


def _run(arguments: list[str], folder: str) -> _Run:
    started = time.perf_counter()
    command = [sys.executable, "-c", _MEASURE, sys.executable, *arguments]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(done.stderr)
    *printed, peak = done.stdout.splitlines()
    return _Run(
        time.perf_counter() - started, int(peak) / (2**20 if sys.platform == "darwin" else 2**10), printed
    )


def _full_sized_data(folder: Path) -> Path:
    """Return the folder of the downloaded MNIST, or else of the bundled sample repeated to that size."""
    if MNIST.folder.is_dir():
        return MNIST.folder
    folder.mkdir()
    with np.load(MNIST) as sample:
        for part, stem, count in (("train", "train", 60000), ("test", "t10k", 10000)):
            for key, kind, shape in (("x", "images-idx3", (count, 28, 28)), ("y", "labels-idx1", (count,))):
                header = np.array([0x800 + len(shape), *shape], ">u4").tobytes()
                values = np.resize(sample[f"{key}_{part}"], shape).astype(np.uint8)
                (folder / f"{stem}-{kind}-ubyte").write_bytes(header + values.tobytes())
    return folder
