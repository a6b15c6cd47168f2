"""Prediction with real nets, against the faster of onnxruntime and OpenVINO. All sides get ready inputs."""

import functools
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch

import veles_lite
from benchmarks import peer
from benchmarks.nets import BERT, real_module, real_samples
from benchmarks.timing import Row, Work, compare
from veles_lite.backends import OpenCLDevice

_BATCHES = (1, 16)
#: For each net, the targets at those batch sizes, and the one with ``input_precision="fast"``.
_TARGETS: dict[str, tuple[float | None, ...]] = {
    "resnet18": (1.0, None, None),
    "resnet50": (1.0, None, None),
    "mobilenet_v2": (1.1, 1.6, None),
    "mobilenet_v3_small": (1.1, 1.6, None),
    "efficientnet_b0": (1.1, 1.6, None),
    "vit_tiny_patch16_224": (1.1, 1.15, 1.4),
    BERT: (1.1, 1.15, 1.4),
}


def rows(device: OpenCLDevice, nets: list[str] | None = None) -> Iterator[Row]:
    for name in nets or _TARGETS:
        *targets, fast_target = _TARGETS.get(name, (None, None, None))
        # The wrapper hides timm's preprocessing, so that our side takes the same floats as the peers.
        module = torch.nn.Sequential(real_module(name)).eval()
        net = veles_lite.import_model(module, torch.tensor(real_samples(name, 1)))
        for batch, target in zip(_BATCHES, targets, strict=True):
            inputs = real_samples(name, batch)
            with tempfile.TemporaryDirectory() as folder:
                path = Path(folder) / "net.onnx"
                peers = {"onnxruntime": peer.in_onnxruntime(module, torch.tensor(inputs), path)}
                if device.kind == "CPU":
                    peers["OpenVINO"] = peer.in_openvino(path, inputs)
            samples = inputs if name == BERT else np.ascontiguousarray(inputs.transpose(0, 2, 3, 1))
            for precision, aim in {"ieee": target, "fast": fast_target}.items():
                given = net.with_input_precision(precision)
                model = veles_lite.load_model(given, device=device, batch_size=batch)
                ours = Work(functools.partial(model.predict, samples))
                for library, work in peers.items():
                    what = f"{name} in {precision}, logits in {library}"
                    peer.require_agreement(what, ours.step(), work.step(), peer.TOLERANCE[precision])
                title = f"Predicting {name}, batch {batch}{', fast' if precision == 'fast' else ''}"
                yield compare(title, ours, peers, target=aim, rounds=5)
