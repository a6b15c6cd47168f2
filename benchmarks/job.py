"""The whole ``mnist`` job as a process, with a warm kernel cache, against the same job in PyTorch."""

import json
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks import peer
from benchmarks.processes import compare_processes, run_python
from benchmarks.timing import Row
from veles_lite.backends import OpenCLDevice
from veles_lite.datasets import MNIST

_ROUNDS = 3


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
        run_python([*ours, "--epochs", "1"], folder)
        rounds = [(run_python(ours, folder), run_python(theirs, folder)) for _ in range(_ROUNDS)]
        accuracy = json.loads(Path(folder, "result.json").read_text())["test_accuracy"]
    peer.require_agreement("mnist, test accuracy", accuracy, float(rounds[0][1].printed[-1]), tolerance=0.01)
    yield compare_processes("Whole mnist job", rounds, "channels-last", 1.6)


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
