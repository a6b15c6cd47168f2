"""Prediction holds a piece of its answers at a time, and maps masks back to their images."""

import json
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.support import assert_close, device_for
from veles_lite import load_model, save_model
from veles_lite.error import BadFormatError, ConfigError
from veles_lite.loader import Batch, Preprocessing
from veles_lite.loader.formats.images import ImageFormat
from veles_lite.net import Net
from veles_lite.prediction.pieces import frame_of, in_pieces
from veles_lite.prediction.results import _Names
from veles_lite.sizing import Sizing
from veles_lite.tasks import Frame
from veles_lite.tasks.masks import mask_at_image_size
from veles_lite.znicz.standard_workflow import StandardWorkflow


def untrained(arrays, layers, **loader):
    workflow = StandardWorkflow(
        layers=layers,
        loader_name="arrays",
        loader_config={"arrays": arrays, "validation_ratio": 0, "minibatch_size": 4, **loader},
    )
    workflow.initialize(device=device_for("numpy"))
    return workflow


def peak_memory_of(action):
    action()  # The first call may import modules, whose memory should not count.
    tracemalloc.start()
    try:
        action()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.fixture
def predict(cli, monkeypatch):
    monkeypatch.setattr("veles_lite.prediction.model._VALUES_PER_PIECE", 1)
    return lambda *words: cli("predict", *words, "-a", "numpy", "--batch-size", 4)


@pytest.fixture
def many_classes(predict, rng):
    """A model of 1,000 classes, and rows whose answers take 2.4 MB."""
    arrays = {"x_train": rng.normal(size=(1000, 3)), "y_train": [f"é{n}" for n in range(1000)]}
    save_model(untrained(arrays, [{"type": "softmax", "name": "head"}]), "wide.safetensors")
    np.save("rows.npy", rows := rng.normal(size=(601, 3)))
    np.save("few.npy", rows[:9])
    return load_model("wide.safetensors", device="numpy").predict(rows)


@pytest.fixture
def masks(predict, rng):
    """A model of 20 classes, and images whose answers take 3.3 MB."""
    x = rng.integers(0, 256, (40, 32, 32, 3), np.uint8)
    workflow = untrained({"x_train": x, "y_train": x[..., 0] % 20}, [{"type": "dense"}], targets="masks")
    save_model(workflow, "masks.safetensors")
    for folder, count in (("few", 8), ("many", 40)):
        Path(folder).mkdir()
        for n in range(count):
            Image.fromarray(x[n]).save(f"{folder}/{n:02}.png")
    return load_model("masks.safetensors", device="numpy").predict(x)


@pytest.mark.parametrize(
    "words", [(), ("-o", "a.csv"), ("-o", "a.npy"), ("--features", "head", "-o", "a.npy")]
)
def test_memory_does_not_grow_with_the_rows(predict, many_classes, words):
    few, many = (
        peak_memory_of(lambda x=x: predict("wide.safetensors", x, *words)) for x in ("few.npy", "rows.npy")
    )
    assert many - few < many_classes.nbytes / 4
    if "a.npy" in words:
        assert_close(np.load("a.npy"), many_classes, 1e-6)
    if "a.csv" in words:
        text = Path("a.csv").read_text(encoding="utf-8")
        assert text.startswith('\ufeff"input"') and text.count("\n") == 602


@pytest.mark.parametrize("output", ["found", "a.json"])
def test_memory_does_not_grow_with_the_masks(predict, masks, output):
    few, many = (
        peak_memory_of(lambda x=x: predict("masks.safetensors", x, "-o", output)) for x in ("few", "many")
    )
    assert many - few < masks.nbytes / 4
    if output == "found":
        assert (np.array(Image.open("found/39.png")) == masks[39].argmax(-1)).all()
    else:
        shares = json.loads(Path(output).read_text())[39]["shares"]
        assert (
            list(shares.values()) == (np.bincount(masks[39].argmax(-1).ravel(), minlength=20) / 1024).tolist()
        )


def test_predict_classes_holds_no_probabilities(masks, many_classes):
    both = load_model(["wide.safetensors"] * 2, device="numpy", batch_size=4)
    assert peak_memory_of(lambda: both.predict_classes(np.load("rows.npy"))) < many_classes.nbytes / 4
    assert (both.predict_classes(np.load("rows.npy")) == many_classes.argmax(1)).all()
    model = load_model("masks.safetensors", device="numpy", batch_size=1)
    assert peak_memory_of(lambda: model.predict_classes("many")) < masks.nbytes / 3
    assert (np.array(model.predict_classes("many")) == masks.argmax(-1)).all()


def test_blocks_on_the_terminal_share_one_heading(predict, many_classes, monkeypatch):
    monkeypatch.setattr("veles_lite.cli.commands.predict._MAX_ROWS_PER_BLOCK", 100)
    lines = predict("wide.safetensors", "rows.npy").out.splitlines()
    assert [line.split()[0] for line in lines] == ["input", *(f"rows.npy[{n}]" for n in range(601))]
    assert len({len(line) for line in lines[101:]}) == 1


@pytest.mark.parametrize("output", ["a.csv", "a.json", "a.npy"])
def test_a_late_fault_leaves_the_earlier_output(predict, many_classes, output):
    assert predict("wide.safetensors", "few.npy", "-o", output).code == 0
    np.save("odd.npy", np.ones((2, 7)))
    before, files = Path(output).read_bytes(), sorted(Path().iterdir())
    assert "odd.npy" in predict("wide.safetensors", "few.npy", "few.npy", "odd.npy", "-o", output).refusal()
    assert Path(output).read_bytes() == before and sorted(Path().iterdir()) == files


def test_the_output_spares_the_files_of_an_input_folder(predict, many_classes):
    Path("rows").mkdir()
    Path("rows/a.csv").write_text(rows := "1,2,3\n4,5,6\n")
    assert "would overwrite the input" in predict("wide.safetensors", "rows", "-o", "rows/a.csv").refusal()
    assert Path("rows/a.csv").read_text() == rows


def test_one_file_takes_one_mask(predict, masks):
    assert "Give --output a folder" in predict("masks.safetensors", "few", "-o", "a.png").refusal()
    assert not Path("a.png").exists() and predict("masks.safetensors", "few/00.png", "-o", "a.png").code == 0


def test_no_name_of_a_sample_leaves_the_output_folder_or_replaces_another(tmp_path):
    names = _Names([tmp_path / "a/x.png", tmp_path / "a/x.jpg", tmp_path / "b/y.npy"])
    given = [f"{tmp_path}/a/x.png", f"{tmp_path}/b/y.npy[3]", "../../up.txt", "/other/UP.txt", "/", ".."]
    stems = list(map(names.new_stem, given))
    assert stems[:3] == ["a/x.png", "b/y.npy-3", "up"] and len({stem.casefold() for stem in stems}) == 6
    assert not any(Path(stem).is_absolute() or ".." in Path(stem).parts for stem in stems)


def test_pieces_fill_whole_batches_and_keep_the_order(rng):
    for _ in range(30):
        parts = np.split(np.arange(50), np.unique(rng.integers(1, 50, 6)))
        batches = [
            Batch(list(map(str, part)), part[:, None], list(part) if part[0] % 2 else None) for part in parts
        ]
        pieces = list(in_pieces(batches, 4, 2))
        assert [len(piece.samples) for piece in pieces] == [8] * 6 + [2]
        for piece in pieces:
            numbers = list(range(piece.start, piece.start + len(piece.samples)))
            assert piece.samples[:, 0].tolist() == list(map(int, piece.names)) == numbers
            assert all(image in (None, n) for image, n in zip(piece.images, numbers, strict=True))


@pytest.mark.parametrize("size", [(90, 200), (200, 90)])
@pytest.mark.parametrize("pipeline", [[], [{"type": "center_crop", "size": 40}]])
@pytest.mark.parametrize(
    "resize",
    ["crop", "stretch", Sizing((48, 48), (60, 60), "shortest_edge"), Sizing((48, 48), (48, 48), "contain")],
    ids=str,
)
def test_a_mask_lies_where_the_net_saw_it(resize, pipeline, size, tmp_path):
    image = np.zeros(size, np.uint8)
    image[size[0] // 2 - 25 :, size[1] // 2 - 5 :][:30, :28] = 255
    Image.fromarray(image).save(path := tmp_path / "a.png")
    shape = (40, 40, 1) if pipeline else (48, 48, 1)
    preprocessing = Preprocessing(
        (48, 48, 1), "uint8", shape, ImageFormat((48, 48), 1, resize), pipeline, "masks"
    )
    seen = preprocessing.transform(preprocessing.read(path)[1])[0] / 255
    mask = mask_at_image_size(np.dstack([1 - seen, seen]), frame_of(size, preprocessing))
    assert (mask != (image > 0)).sum() < 0.04 * 30 * 28


def test_strips_give_the_mask_of_the_whole(rng, monkeypatch):
    answer, frame = rng.random((9, 7, 4), np.float32), Frame((100, 60), (10, -5, 90, 65))
    whole = mask_at_image_size(answer, frame)
    monkeypatch.setattr("veles_lite.tasks.masks._STRIP_PIXELS", 400)
    assert (mask_at_image_size(answer, frame) == whole).all() and not whole[:10].any() and whole.any()


def test_lengths_say_where_sequences_end(rng):
    x, lengths = rng.normal(size=(9, 6, 2)), np.arange(9) % 5 + 2
    layers = [{"type": "lstm", "name": "lstm", "output_sample_shape": 4}, {"type": "softmax"}]
    arrays = {"x_train": x, "y_train": np.arange(9) % 2, "lengths_train": lengths}
    model = load_model(untrained(arrays, layers, layout="NTC"), device="numpy", batch_size=4)
    cut = [sequence[:length] for sequence, length in zip(x, lengths, strict=True)]
    for method in (model.predict, model.predict_classes, model.features):
        assert (method(x, lengths=lengths) == method(cut)).all()
    assert np.abs(model.predict(x, lengths=[6] * 9) - model.predict(cut)).max() > 1e-3
    with pytest.raises(BadFormatError, match="not for files"):
        model.predict("some.npy", lengths=lengths)


def test_a_huge_batch_is_refused_before_anything_is_allocated(monkeypatch):
    net = Net.from_layers([{"type": "conv", "n_kernels": 4096, "kx": 1, "ky": 1}], (32, 32, 1))
    monkeypatch.delattr("veles_lite.prediction.predictor.build_trained")
    for batch_size, message in ((10**8, "above the limit"), (10**6, "GiB")):
        with pytest.raises(ConfigError, match=f"{message}.* Lower batch_size"):
            load_model(net, device="numpy", batch_size=batch_size)
