"""Prediction against the faster of PyTorch and onnxruntime.

Ours is ``load_model(...).predict`` from uint8 pixels to probabilities. The peers get floats that lie ready.
"""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch.fx.experimental.optimization import fuse

import veles_lite
from benchmarks import peer
from benchmarks.nets import NETS, Trainer
from benchmarks.timing import Row, Work, compare
from veles_lite.backends import Device
from veles_lite.snapshots import save_snapshot

#: These targets are for one sample. For a batch the target is 1.
_TARGETED = {"lenet": 0.8, "vgg6": 1.0, "resnet18": 1.0}


def rows(device: Device, nets: list[str] | None = None, compiled: bool = True) -> Iterator[Row]:
    for name in nets or (*_TARGETED, "odd_vgg"):
        trainer = Trainer(NETS[name], device)
        trainer.work.seconds(3)  # A few steps give batch normalisation realistic statistics.
        for batch in (64, 1):
            with tempfile.TemporaryDirectory() as folder:
                yield _row(name, trainer, batch, Path(folder), compiled and batch > 1)


def _row(name: str, trainer: Trainer, batch: int, folder: Path, compiled: bool) -> Row:
    workflow, pixels = trainer.workflow, trainer.images[:batch]
    save_snapshot(workflow, folder / "net.safetensors")
    model = veles_lite.load_model(folder / "net.safetensors", device=workflow.device, batch_size=batch)
    where, peers = peer.torch_device(workflow.device), {}
    for layout in peer.LAYOUTS:
        module = fuse(peer.build(workflow, layout).eval()).to(where, memory_format=peer.LAYOUTS[layout])
        images = peer.images_for(pixels.astype("float32") / 255, layout, where)
        peers[layout] = _torch_work(module, images)
        if layout == "NCHW":
            peers["onnxruntime"] = peer.in_onnxruntime(module, images, folder / "net.onnx")
        elif compiled:
            torch.compiler.reset()
            peers["torch.compile"] = _torch_work(torch.compile(module, options={"freezing": True}), images)
    for mode, work in peers.items():
        expected = torch.as_tensor(work.step()).softmax(1)
        peer.require_agreement(f"{name}, probabilities in {mode}", model.predict(pixels), expected)
    flops = sum(unit.work()[0] for unit in workflow.forwards) * batch / NETS[name].batch
    target = 1.0 if name in _TARGETED and batch > 1 else _TARGETED.get(name)
    ours = Work(lambda: model.predict(pixels))
    return compare(f"Inference {name}, batch {batch}", ours, peers, target=target, flops=flops, rounds=9)


def _torch_work(module: Any, images: torch.Tensor) -> Work:
    return Work(torch.inference_mode()(lambda: module(images).cpu()))
