"""Training real nets, imported from the module that PyTorch trains: time, memory and start."""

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

import torch

import veles_lite
from benchmarks import peer
from benchmarks.nets import BERT, real_module, real_samples
from benchmarks.timing import Row
from veles_lite.backends import OpenCLDevice


class Aims(NamedTuple):
    batch: int = 8
    speed: float | None = None
    #: The target with ``input_precision="fast"``.
    fast: float | None = None
    memory: float | None = None


REAL_NETS = {
    "resnet18": Aims(16, 2.3, None, 0.8),
    "resnet50": Aims(8, 1.7, 2.1, 0.8),
    "resnext50_32x4d": Aims(8, 1.4, 1.7, 1.0),
    "mobilenet_v2": Aims(16, 2.5, 2.8, 0.8),
    "efficientnet_b0": Aims(16, 2.7, 3.0, 0.8),
    "convnext_tiny": Aims(8, 1.5, 1.9, 1.0),
    "vit_tiny_patch16_224": Aims(16, 1.3, 1.7, 1.0),
    "swin_t": Aims(8, 1.3, 1.7, 1.0),
    BERT: Aims(16, 1.5, 1.9, 1.0),
}
_WARMING_ROUNDS, _ROUNDS = 2, 5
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
            net = veles_lite.import_model(module, torch.tensor(real_samples(name, 1)))
            veles_lite.save_model(net, folder / "net.safetensors")
            where = peer.torch_device(device).type
            modes = ["NCHW"] if name == BERT else list(peer.LAYOUTS)
            if compiled:
                modes.append("torch.compile")
            if where == "cpu" and peer.has_bfloat16():
                modes.append("autocast")
            yield from _training(name, aims, folder, (selector, where), modes, cold)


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
) -> Iterator[Row]:
    """Yield a row for each precision. `devices` are the two sides' names for the same hardware."""
    selector, where = devices
    arguments, caches = ("ours", str(folder), aims.batch, selector), {}
    if cold:
        caches = dict.fromkeys(
            ("XDG_CACHE_HOME", "POCL_CACHE_DIR", "VELES_LITE_CACHE"), str(folder / "cache")
        )
    with contextlib.ExitStack() as stack:
        first_start = _Side(stack, *arguments, "ieee", **caches).start
    tolerances = {"ieee": (peer.TOLERANCE["ieee"], peer.TOLERANCE["ieee"])}
    if where == "cpu":  # On a GPU, "fast" is float32.
        with contextlib.ExitStack() as stack:
            _Side(stack, *arguments, "fast")  # Compiling would count in its memory.
        with contextlib.ExitStack() as stack:
            in_bfloat16 = _Side(stack, *arguments, "bfloat16")
    with contextlib.ExitStack() as stack:
        ours = {"ieee": _Side(stack, *arguments, "ieee", **caches)}
        if where == "cpu":
            ours["fast"] = _Side(stack, *arguments, "fast")
        peers = {
            mode: _Side(stack, "theirs", str(folder), name, mode, torch.get_num_threads(), where)
            for mode in modes
        }
        if "fast" in ours:
            # An untrained deep net magnifies any rounding, so the measure is how far bfloat16 strays in it.
            tolerances["fast"] = _errors(in_bfloat16, peers["NCHW"])
        for precision, side in ours.items():
            _require_agreement(f"{name} in {precision}", side, peers, *tolerances[precision])
        for _ in range(_WARMING_ROUNDS + _ROUNDS):
            for side in (*ours.values(), *peers.values()):
                side.time_steps(1 if where == "cpu" else _GPU_STEPS)
    in_float32 = {mode: side for mode, side in peers.items() if mode != "autocast"}
    row = _row(f"Training {name}, batch {aims.batch}", ours["ieee"], in_float32, aims.speed, aims.memory)
    row.note += f"; first step after {ours['ieee'].start:.1f} s"
    if cold:
        row.note += f", and {first_start:.1f} s with no kernel cached"
    yield row
    if "fast" in ours:
        yield _row(f"{row.name}, fast", ours["fast"], peers, aims.fast, aims.memory)


def _gradient_norms(ours: _Side, theirs: _Side) -> tuple[list[float], list[float]]:
    expected = theirs.first["gradients"]
    return [ours.first["gradients"][key] for key in expected], list(expected.values())


def _errors(ours: _Side, theirs: _Side) -> tuple[float, float]:
    """Return how far the first step's logits and gradients are from the peer's."""
    logits = ours.first["logits"], theirs.first["logits"]
    return peer.relative_error(*logits), peer.relative_error(*_gradient_norms(ours, theirs))


def _require_agreement(
    what: str, ours: _Side, peers: dict[str, _Side], logits: float, gradients: float
) -> None:
    """Stop unless the first step agrees with the peers', to the tolerances `logits` and `gradients`."""
    for mode, side in peers.items():
        peer.require_agreement(
            f"{what}, logits in {mode}", ours.first["logits"], side.first["logits"], logits
        )
    # PyTorch's own modes differ by rounding, which deep gradients magnify. Its plainest one is the judge.
    peer.require_agreement(f"{what}, gradients", *_gradient_norms(ours, peers["NCHW"]), gradients)


def _row(name: str, ours: _Side, peers: dict[str, _Side], speed: float | None, memory: float | None) -> Row:
    times = {mode: side.times[_WARMING_ROUNDS:] for mode, side in {"": ours, **peers}.items()}
    medians = {mode: statistics.median(seconds) for mode, seconds in times.items()}
    best = min(peers, key=medians.__getitem__)
    ratios = [other / own for other, own in zip(times[best], times[""], strict=True)]
    least = min(side.peak for side in peers.values())  # Compiling takes memory that training does not need.
    note = f"peak memory {ours.peak / 1e9:.2f} GB over {least / 1e9:.2f} GB: {ours.peak / least:.2f}"
    if memory is not None:
        note += f", {memory} {'met' if ours.peak / least <= memory else 'MISSED'}"
    return Row(name, medians[""], best, medians[best], ratios, speed, note=note)
