"""What a user calls with models and photos, each timed as a whole, against what they would call instead.

The commands run as processes with warm caches. Their rows give the peak memory, ours and then the peer's.
"""

import csv
import itertools
import json
import shutil
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

import veles_lite
from benchmarks import peer
from benchmarks.processes import compare_processes, run_python
from benchmarks.timing import Row, Work
from veles_lite.backends import OpenCLDevice
from veles_lite.importing.hub.libraries import import_torchvision
from veles_lite.snapshots import resume, save_snapshot
from veles_lite.znicz.blocks import resnet18
from veles_lite.znicz.standard_workflow import StandardWorkflow

_HERE = Path(__file__).resolve().parent
_COLOURS = {"red": (40, 0, 0), "green": (0, 40, 0), "blue": (0, 0, 40), "grey": (0, 0, 0)}
#: For each set of photos, their width and height, and how many there are to train on and to test with.
_PHOTOS = {"large": ((1600, 1200), 200, 20), "small": ((160, 120), 80, 20), "many": ((48, 48), 5000, 0)}
#: Timm's nets that are imported and exported: one of many small layers, and one of large ones.
_MODELS = ("mobilenetv3_small_100", "resnet50")
_ROUNDS, _SHORT_ROUNDS = 3, 5


def rows(device: OpenCLDevice) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        for name, (size, *counts) in _PHOTOS.items():
            _write_photos(folder / name, size, *counts)
        _write_model(folder, "resnet18")
        yield from _predicting(folder, device)
        yield _fine_tuning(folder, device, "small", side=64, epochs=2, count=2)
        yield _fine_tuning(folder, device, "large", side=128, epochs=3, count=1)
        yield _packing(folder, "many", side=32)
        yield _packing(folder, "large", side=224)
        for name in _MODELS:
            yield from _importing_and_exporting(folder, name, device)
        yield from _snapshots(folder, device, "a small net", [{"type": "softmax"}])
        yield from _snapshots(folder, device, "resnet18", resnet18())


def _write_photos(folder: Path, size: tuple[int, int], training: int, test: int) -> None:
    """Write JPEG files of smooth shapes with a camera's noise. Their tint is their class."""
    random = np.random.default_rng(0)
    noise = Image.fromarray(random.normal(16, 4, (*size[::-1], 3)).clip(0).astype(np.uint8))
    for part, count in (("train", training), ("test", test)):
        for number, (name, tint) in zip(range(count), itertools.cycle(_COLOURS.items())):
            shapes = Image.fromarray((random.integers(0, 200, (18, 24, 1)) + tint).astype(np.uint8))
            (folder / part / name).mkdir(parents=True, exist_ok=True)
            photo = Image.blend(shapes.resize(size, Image.Resampling.BILINEAR), noise, 0.5)
            photo.point(lambda level: 2 * level).save(folder / part / name / f"{number:04}.jpg", quality=90)


def _write_model(folder: Path, name: str) -> Any:
    """Write an untrained net of timm as a hub model's folder and as an .onnx file, and return its module."""
    import_torchvision()
    import timm

    torch.manual_seed(0)
    module = timm.create_model(name).eval()
    timm.models._hub.save_for_hf(module, folder / name, safe_serialization=True)  # noqa: SLF001
    _export(module, folder / f"{name}.onnx")
    return module


def _export(module: Any, path: Path) -> None:
    with warnings.catch_warnings(action="ignore"):  # The older exporter gives the same graph sooner.
        torch.onnx.export(module, (torch.zeros(1, 3, 224, 224),), path, input_names=["images"], dynamo=False)


def _predicting(folder: Path, device: OpenCLDevice) -> Iterator[Row]:
    veles_lite.save_model(folder / "resnet18", folder / "resnet18.safetensors")
    photos = sorted(map(str, folder.glob("large/train/*/*")))
    for title, model, files, options, target in (
        ("predict, 1 photo", "resnet18.safetensors", photos[:1], [], 0.6),
        ("predict, 1, hub's files", "resnet18", photos[:1], [], None),
        (f"predict, {len(photos)} photos", "resnet18.safetensors", photos, [], 1.7),
        (f"predict, {len(photos)} photos, --draft", "resnet18.safetensors", photos, ["--draft"], 1.7),
    ):
        ours = ["-m", "veles_lite", "predict", model, *files, *options, "-d", device.spec]
        theirs = [str(_HERE / "predict_onnxruntime.py"), "resnet18.onnx", *files]
        run_python([*ours, "--output", "answers.csv"], folder)
        count = _ROUNDS if len(files) > 1 else _SHORT_ROUNDS
        rounds = [(run_python(ours, folder), run_python(theirs, folder)) for _ in range(count)]
        with (folder / "answers.csv").open() as file:
            answers = [float(row["probability"]) for row in csv.DictReader(file)]
        expected = [float(line.split()[-1]) for line in rounds[0][1].printed]
        # The script decodes the photos at a smaller size than we do.
        peer.require_agreement(title, answers, expected, tolerance=0.01)
        yield compare_processes(title, rounds, "onnxruntime", target)


def _fine_tuning(folder: Path, device: OpenCLDevice, photos: str, side: int, epochs: int, count: int) -> Row:
    settings = ["root.finetune.weights=resnet18", f"root.finetune.image_size={side}"]
    ours = ["-m", "veles_lite", "finetune", *settings, "--data", photos, "-d", device.spec]
    ours += ["--epochs", str(epochs), "--result-file", "result.json"]
    theirs = [str(_HERE / "finetune_pytorch.py"), photos, str(side), "local-dir:resnet18", str(epochs)]
    run_python(ours, folder)
    rounds = [(run_python(ours, folder), run_python(theirs, folder)) for _ in range(count)]
    shutil.rmtree(folder / "runs")
    title = f"finetune, {_PHOTOS[photos][1]} {photos}"
    accuracy = json.loads((folder / "result.json").read_text())["test_accuracy"]
    expected = float(rounds[0][1].printed[-1].split()[-1].rstrip("%")) / 100
    peer.require_agreement(f"{title}, test accuracy", accuracy, expected, tolerance=0.1)
    return compare_processes(title, rounds, "channels-last")


def _packing(folder: Path, photos: str, side: int) -> Row:
    ours = ["-m", "veles_lite", "pack", f"{photos}/train", "pack", "--size", str(side)]
    theirs = [str(_HERE / "pack_pillow.py"), photos, "pack.npz", str(side)]
    rounds = []
    for _ in range(_ROUNDS):
        shutil.rmtree(folder / "pack", ignore_errors=True)
        rounds.append((run_python(ours, folder), run_python(theirs, folder)))
    title = "pack, {1:,} of {0[0]} px".format(*_PHOTOS[photos])
    with np.load(folder / "pack.npz") as expected:  # The script decodes at a smaller size than we do.
        peer.require_agreement(title, np.load(folder / "pack/samples.npy"), expected["x"], tolerance=0.03)
    return compare_processes(title, rounds, "Pillow")


def _importing_and_exporting(folder: Path, name: str, device: OpenCLDevice) -> Iterator[Row]:
    import onnxruntime

    module, images = _write_model(folder, name), torch.randn(1, 3, 224, 224)
    theirs, ours, title = folder / f"{name}.onnx", folder / "exported.onnx", name.partition("_")[0]
    with torch.no_grad():
        expected = module(images)
    for what, source, peer_name, peer_step in (
        ("an .onnx file", theirs, "onnxruntime", lambda: onnxruntime.InferenceSession(theirs)),
        ("a module", module, "torch.export", lambda: torch.export.export(module, (images,))),
    ):
        importing = Work(lambda source=source: veles_lite.import_model(source, images))
        net = importing.step()
        peer.require_agreement(f"{name} from {what}", net.run(images.numpy(), device="numpy"), expected)
        yield _compare_calls(f"import_model, {title} from {what}", importing, peer_name, Work(peer_step))
    exporting = Work(lambda: veles_lite.save_model(net, ours))
    exporting.step()
    (answer,) = onnxruntime.InferenceSession(ours).run(None, {net.signature.input.name: images.numpy()})
    peer.require_agreement(f"{name}, exported", answer, expected)
    yield _compare_calls(f"export, {title}", exporting, "torch.onnx", Work(lambda: _export(module, theirs)))


def _snapshots(folder: Path, device: OpenCLDevice, name: str, layers: list[Any]) -> Iterator[Row]:
    """The peer saves the same arrays. Unlike ours, its file has no checksum and is not flushed to disk."""
    images = np.random.default_rng(0).integers(0, 256, (32, 32, 32, 3), np.uint8)
    workflow = StandardWorkflow(
        layers=layers,
        loader_name="arrays",
        loader_config={"arrays": {"x_train": images, "y_train": np.arange(32) % 4}, "minibatch_size": 8},
        gd_config={"optimizer": "adamw", "learning_rate": 0.001},
        decision_config={"max_epochs": 1},
    )
    workflow.initialize(device=device)
    workflow.run()
    ours, theirs = folder / "run.safetensors", folder / "run.pt"

    def state() -> list[torch.Tensor]:
        values = (value for unit in workflow.walk() for value in unit.get_state().values())
        return [torch.from_numpy(value) for value in values if isinstance(value, np.ndarray)]

    def load() -> None:
        for tensor, loaded in zip(tensors, torch.load(theirs), strict=True):
            tensor.copy_(loaded)

    tensors = state()
    saving, resuming = Work(lambda: save_snapshot(workflow, ours)), Work(lambda: resume(workflow, ours))
    saving.step()
    resuming.step()
    if not all(map(torch.equal, tensors, state())):
        raise SystemExit(f"The snapshot of {name} does not restore its state.")
    title = f"{name} ({ours.stat().st_size / 2**20:.1f} MB)"
    yield _compare_calls(f"Saving {title}", saving, "torch.save", Work(lambda: torch.save(tensors, theirs)))
    yield _compare_calls(f"Resuming {title}", resuming, "torch.load", Work(load))


def _compare_calls(title: str, ours: Work, peer_name: str, theirs: Work) -> Row:
    """Time single calls in turn. They are too long for the repetitions that `timing.compare` makes."""
    theirs.step()
    rounds = [(ours.seconds(1), theirs.seconds(1)) for _ in range(_ROUNDS)]
    seconds, peer_seconds = np.median(rounds, axis=0)
    return Row(title, seconds, peer_name, peer_seconds, [other / mine for mine, other in rounds])
