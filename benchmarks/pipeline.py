"""The data pipeline: against PyTorch's DataLoader, within a training step, and at ten times the samples.

``python -m benchmarks.pipeline`` prints all three; the first two are also rows of ``python -m benchmarks``.
"""

import itertools
import multiprocessing
import os
import random
import tempfile
from collections.abc import Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks import peer
from benchmarks.nets import NETS
from benchmarks.timing import Row, Work, compare
from veles_lite.backends import Device, OpenCLDevice
from veles_lite.loader import (
    FileLoader,
    Normalize,
    RandomHorizontalFlip,
    RandomTranslate,
    ToLayout,
    ToTensor,
    pack,
)
from veles_lite.znicz.standard_workflow import StandardWorkflow

_SHAPE, _BATCH, _SAMPLES, _PADDING = (32, 32, 3), 256, 12_800, 2
_MEAN, _STD = (125, 123, 114), (63, 62, 67)
_AUGMENT = [RandomTranslate(_PADDING), RandomHorizontalFlip()]


class _Augmented(torch.utils.data.Dataset):
    """The same work on arrays in memory. NumPy does it per sample faster than tensor operations do."""

    def __init__(self, images: np.ndarray) -> None:
        self.images = np.ascontiguousarray(images.transpose(0, 3, 1, 2))
        self.padded = np.zeros((3, _SHAPE[0] + 2 * _PADDING, _SHAPE[1] + 2 * _PADDING), np.uint8)
        self.mean, self.scale = np.float32(_MEAN)[:, None, None], 1 / np.float32(_STD)[:, None, None]

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        top, left = random.randint(0, 2 * _PADDING), random.randint(0, 2 * _PADDING)
        return self.moved(index, top, left, random.random() < 0.5), index % 10

    def moved(self, index: int, top: int, left: int, mirrored: bool) -> torch.Tensor:
        self.padded[:, _PADDING:-_PADDING, _PADDING:-_PADDING] = self.images[index]
        image = self.padded[:, top : top + _SHAPE[0], left : left + _SHAPE[1]]
        result = (image[..., ::-1] if mirrored else image).astype(np.float32)
        result -= self.mean
        result *= self.scale
        return torch.from_numpy(result)


def _write_pack(folder: Path, count: int) -> np.ndarray:
    images = np.random.default_rng(0).integers(0, 256, (count, *_SHAPE), np.uint8)
    (folder / "arrays").mkdir()
    np.save(folder / "arrays/x_train", images)
    np.save(folder / "arrays/y_train", np.arange(count) % 10)
    pack(folder / "arrays", folder / "pack")
    return images


def _loader(folder: Path, device: Device, streaming: bool | None = None) -> FileLoader:
    pipeline = [*_AUGMENT, Normalize(_MEAN, _STD), ToLayout("NCHW"), ToTensor()]
    loader = FileLoader(
        None,
        data_path=folder / "pack",
        pipeline=pipeline,
        minibatch_size=_BATCH,
        validation_ratio=0,
        streaming=streaming,
    )
    loader.initialize(device=device)
    return loader


def _epochs(batches: Iterable[Any]) -> Work:
    return Work(lambda: sum(len(labels) for _, labels in batches))


def _against_data_loader(device: Device) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        dataset = _Augmented(_write_pack(Path(folder), _SAMPLES))
        peers = {}
        for workers in sorted({0, 1, 2, min(8, os.cpu_count() or 1)}):
            batches = torch.utils.data.DataLoader(
                dataset, _BATCH, shuffle=True, num_workers=workers, persistent_workers=workers > 0
            )
            peers[f"{workers} workers"] = _epochs(batches)
        for how, streaming in (("packed", None), ("streamed", True)):
            loader = _loader(Path(folder), device, streaming)
            images, _ = next(iter(loader))
            for image, index in zip(images[:16], loader.minibatch_indices[:16], strict=True):
                moves = itertools.product(range(2 * _PADDING + 1), range(2 * _PADDING + 1), (False, True))
                nearest = min((dataset.moved(index, *move) for move in moves), key=image.dist)
                peer.require_agreement("An augmented image", image, nearest, 1e-6)
            row = compare(f"Loading {_SAMPLES:,} {how} images", _epochs(loader), peers, target=10, rounds=3)
            peers = {row.peer: peers[row.peer]}
            yield row


def _lenet_epochs(device: Device, pipeline: list[Any]) -> Work:
    net = NETS["lenet"]
    images = np.random.default_rng(0).integers(0, 256, (16 * net.batch, *net.sample_shape), np.uint8)
    arrays = {"x_train": images, "y_train": np.arange(len(images)) % 10}
    workflow = StandardWorkflow(
        layers=net.layers,
        loader_name="arrays",
        loader_config={
            "arrays": arrays,
            "minibatch_size": net.batch,
            "validation_ratio": 0,
            "pipeline": pipeline,
        },
        gd_config={"learning_rate": 0.001, "gradient_moment": 0.9},
        decision_config={"max_epochs": 1, "fail_iterations": None},
    )
    workflow.initialize(device=device)

    def epoch() -> None:
        done = len(workflow.decision.history)
        workflow.decision.max_epochs = done + 1
        workflow.run()
        assert len(workflow.decision.history) == done + 1

    return Work(epoch)


def _against_plain_epoch(device: Device) -> Row:
    augmented, plain = _lenet_epochs(device, [*_AUGMENT, Normalize()]), _lenet_epochs(device, [])
    return compare("An augmented lenet epoch", augmented, {"a plain one": plain}, target=0.91, rounds=9)


def rows(device: Device) -> Iterator[Row]:
    yield from _against_data_loader(device)
    yield _against_plain_epoch(device)


def _stream(folder: Path) -> tuple[float, float]:
    """Return the seconds of the quickest of five epochs, and the process's memory in MiB (on Linux)."""
    loader = _loader(folder, OpenCLDevice())
    seconds = min(_epochs(loader).seconds(1) for _ in range(5))
    status = Path("/proc/self/status")
    words = status.read_text().split() if status.exists() else ["RssAnon:", "nan"]
    return seconds, float(words[words.index("RssAnon:") + 1]) / 1024


def main() -> None:
    for row in rows(OpenCLDevice()):
        print(
            f"{row.name}: {row.seconds * 1e3:.1f} ms, against {row.peer_seconds * 1e3:.1f} ms for "
            f"{row.peer}; {row.ratio:.2f} times the speed ({min(row.ratios):.2f}-{max(row.ratios):.2f}), "
            f"target {row.target}",
            flush=True,
        )
    for count in (_SAMPLES, 10 * _SAMPLES):
        with tempfile.TemporaryDirectory() as folder:
            _write_pack(Path(folder), count)
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
                seconds, memory = fresh.submit(_stream, Path(folder)).result()
        print(f"{count:,} packed images: {seconds * 1e3:.0f} ms an epoch, {memory:.0f} MiB of own memory")


if __name__ == "__main__":
    main()
