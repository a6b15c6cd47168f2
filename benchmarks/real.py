"""Real nets at 224 px, imported from the module that PyTorch trains: time, memory, start and prediction."""

import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

import veles_lite
from benchmarks import peer
from benchmarks.nets import real_module
from benchmarks.timing import Row, Work, compare
from veles_lite.backends import OpenCLDevice


class Aims(NamedTuple):
    batch: int = 8
    speed: float | None = None
    memory: float | None = None
    #: The target for predicting one sample, against onnxruntime.
    prediction: float | None = None


REAL_NETS = {
    "resnet18": Aims(16, 2.3, 0.8, 1.0),
    "resnet50": Aims(8, 1.6, 0.8, 1.0),
    "mobilenet_v2": Aims(16, 2.3, 0.8, 1.0),
    "efficientnet_b0": Aims(16, 2.3, 0.8),
    "convnext_tiny": Aims(8, 1.5, 1.0),
    "vit_tiny_patch16_224": Aims(16, 1.4, 1.0),
}
_SHAPE = (1, 3, 224, 224)
_ROUNDS = 5
_SETTLE_SECONDS = 0.1
#: One step on a card is too short to time.
_GPU_STEPS = 10


def rows(
    device: OpenCLDevice,
    nets: list[str] | None,
    compiled: bool,
    cold: bool,
    selector: str | None,
    batch: int | None,
) -> Iterator[Row]:
    for name in nets or REAL_NETS:
        aims, module = Aims(batch) if batch else REAL_NETS.get(name, Aims()), real_module(name)
        with tempfile.TemporaryDirectory() as temporary:
            folder = Path(temporary)
            veles_lite.save_model(
                veles_lite.import_model(module, torch.zeros(_SHAPE)), folder / "net.safetensors"
            )
            modes = [*peer.LAYOUTS, "torch.compile"] if compiled else list(peer.LAYOUTS)
            yield _training(name, aims, folder, (selector, peer.torch_device(device).type), modes, cold)
            if aims.prediction:
                yield _prediction(name, module.eval(), folder, device, aims.prediction)


class _Side:
    """A process of ``benchmarks.sides``."""

    def __init__(self, stack: contextlib.ExitStack, *arguments: Any, **environment: str) -> None:
        command, started = [sys.executable, "-m", "benchmarks.sides", json.dumps(arguments)], time.time()
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self._process = stack.enter_context(subprocess.Popen(command, env=os.environ | environment, **pipes))
        self.first = self._answer()
        self.start = self.first.get("at", started) - started
        self.times: list[float] = []

    def time_steps(self, count: int) -> None:
        time.sleep(_SETTLE_SECONDS)
        print(count, file=self._process.stdin, flush=True)
        answer = self._answer()
        self.times.append(answer["seconds"])
        self.peak = answer["peak"]

    def _answer(self) -> dict[str, Any]:
        if not (line := self._process.stdout.readline()):
            raise SystemExit(f"{self._process.args[-1]} has failed.")
        return json.loads(line)


def _training(
    name: str, aims: Aims, folder: Path, devices: tuple[Any, str], modes: list[str], cold: bool
) -> Row:
    """Return the row for a training step. `devices` are the two sides' names for the same hardware."""
    selector, where = devices
    arguments, caches = ("ours", str(folder), aims.batch, selector), {}
    if cold:
        caches = dict.fromkeys(
            ("XDG_CACHE_HOME", "POCL_CACHE_DIR", "VELES_LITE_CACHE"), str(folder / "cache")
        )
    with contextlib.ExitStack() as stack:
        first_start = _Side(stack, *arguments, **caches).start
    with contextlib.ExitStack() as stack:
        ours = _Side(stack, *arguments, **caches)
        peers = {
            mode: _Side(stack, "theirs", str(folder), name, mode, torch.get_num_threads(), where)
            for mode in modes
        }
        for mode, side in peers.items():
            peer.require_agreement(f"{name}, logits in {mode}", ours.first["logits"], side.first["logits"])
        # PyTorch's own modes differ by rounding, which deep gradients magnify. Its plainest one is the judge.
        theirs = peers["NCHW"].first["gradients"]
        mine = [ours.first["gradients"][key] for key in theirs]
        peer.require_agreement(f"{name}, gradients", mine, list(theirs.values()))
        for _ in range(2 + _ROUNDS):
            for side in (ours, *peers.values()):
                side.time_steps(1 if where == "cpu" else _GPU_STEPS)
    times = {side: side.times[2:] for side in (ours, *peers.values())}
    mode, best = min(peers.items(), key=lambda item: statistics.median(times[item[1]]))
    ratios = [other / own for other, own in zip(times[best], times[ours], strict=True)]
    # Compiling takes memory that training does not need.
    least = min(side.peak for side in peers.values())
    aim = (
        ""
        if aims.memory is None
        else f", {aims.memory} {'met' if ours.peak / least <= aims.memory else 'MISSED'}"
    )
    note = f"peak memory {ours.peak / 1e9:.2f} GB over {least / 1e9:.2f} GB: {ours.peak / least:.2f}{aim}; "
    note += f"first step after {ours.start:.1f} s"
    if cold:
        note += f", and {first_start:.1f} s with no kernel cached"
    medians = (statistics.median(times[side]) for side in (ours, best))
    return Row(
        f"Training {name}, batch {aims.batch}",
        next(medians),
        mode,
        next(medians),
        ratios,
        aims.speed,
        note=note,
    )


def _prediction(name: str, module: Any, folder: Path, device: OpenCLDevice, target: float) -> Row:
    model = veles_lite.load_model(folder / "net.safetensors", device=device, batch_size=1)
    images = torch.randn(_SHAPE, generator=torch.Generator().manual_seed(0))
    theirs = peer.in_onnxruntime(module, images, folder / "net.onnx")
    samples = np.ascontiguousarray(images.permute(0, 2, 3, 1))
    peer.require_agreement(f"{name}, logits in onnxruntime", model.predict(samples), theirs.step())
    ours = Work(lambda: model.predict(samples))
    return compare(f"Inference {name}, batch 1", ours, {"onnxruntime": theirs}, target=target, rounds=9)
