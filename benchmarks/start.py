"""The first answer of a real net, from the start of a process, with empty caches and with filled ones."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

import veles_lite
from benchmarks import peer
from benchmarks.nets import real_module
from benchmarks.timing import Row
from veles_lite.backends import OpenCLDevice

_NETS = ("resnet18", "mobilenet_v2")
_CACHES = ("XDG_CACHE_HOME", "POCL_CACHE_DIR", "VELES_LITE_CACHE")
_ROUNDS = {"empty": 2, "filled": 5}
_OURS = """
import numpy as np, veles_lite
model = veles_lite.load_model("net.safetensors", device="ocl:{spec}", batch_size=1)
print(model.predict(np.load("images.npy").transpose(0, 2, 3, 1)).tolist())
"""
_THEIRS = """
import numpy as np, onnxruntime
print(onnxruntime.InferenceSession("net.onnx").run(None, {"images": np.load("images.npy")})[0].tolist())
"""


def rows(device: OpenCLDevice) -> Iterator[Row]:
    for name in _NETS:
        with tempfile.TemporaryDirectory() as temporary:
            yield from _rows_of(name, Path(temporary), _OURS.format(spec=device.spec))


def _rows_of(name: str, folder: Path, our_script: str) -> Iterator[Row]:
    module = real_module(name).eval()
    images = torch.randn((1, 3, 224, 224), generator=torch.Generator().manual_seed(0))
    veles_lite.save_model(veles_lite.import_model(module, images), folder / "net.safetensors")
    peer.in_onnxruntime(module, images, folder / "net.onnx")
    np.save(folder / "images.npy", images)
    for state, rounds in _ROUNDS.items():
        our_times, their_times = [], []
        for _ in range(rounds):
            if state == "empty":
                caches = dict.fromkeys(_CACHES, tempfile.mkdtemp(dir=folder))
            ours, our_seconds = _answer(our_script, folder, caches)
            theirs, their_seconds = _answer(_THEIRS, folder, {})
            peer.require_agreement(f"{name}, logits in onnxruntime", ours, theirs)
            our_times.append(our_seconds)
            their_times.append(their_seconds)
        yield Row(
            f"First answer {name}, {state} caches",
            statistics.median(our_times),
            "onnxruntime",
            statistics.median(their_times),
            [theirs / ours for theirs, ours in zip(their_times, our_times, strict=True)],
        )


def _answer(script: str, folder: Path, settings: dict[str, str]) -> tuple[Any, float]:
    """Return what a script prints, and the time that its process takes."""
    started = time.perf_counter()
    output = subprocess.check_output([sys.executable, "-c", script], cwd=folder, env=os.environ | settings)
    return json.loads(output), time.perf_counter() - started
