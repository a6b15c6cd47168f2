import gzip
import io
import json
import struct
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest

from tests.loader.helpers import assert_same_batches, image_folder, images, make, one_epoch, serve
from veles_lite.error import LoaderError
from veles_lite.loader import RandomTranslate, describe, pack, schedule
from veles_lite.loader.formats import npy, open_dataset
from veles_lite.loader.formats.arrays import ArrayFormat
from veles_lite.loader.formats.options import Settings
from veles_lite.loader.stored_run import StoredRun, resuming

X, Y = images(12, (4, 5)).values()


def idx(array):
    return (
        struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.astype(np.uint8).tobytes()
    )


def write_idx(folder, suffix="", encode=bytes):
    for part, rows in (("train", slice(9)), ("t10k", slice(9, None))):
        (folder / f"{part}-images-idx3-ubyte{suffix}").write_bytes(encode(idx(X[rows])))
        (folder / f"{part}-labels-idx1-ubyte{suffix}").write_bytes(encode(idx(Y[rows])))
    return folder


def npy_claiming(shape):
    stream = io.BytesIO()
    np.lib.format.write_array_header_1_0(stream, {"descr": "|u1", "fortran_order": False, "shape": shape})
    return stream.getvalue() + bytes(64)


def assert_holds_the_digits(path):
    loader = make(path, normalization_type="none")
    data, labels = one_epoch(loader)
    assert loader.class_lengths == [3, 0, 9] and labels.tolist() == Y[:9].tolist()
    np.testing.assert_array_equal(data[..., 0], X[:9])
    np.testing.assert_array_equal(loader.raw_samples(range(3))[..., 0], X[9:])


@pytest.mark.parametrize(("suffix", "encode"), [("", bytes), (".gz", gzip.compress), (".gz", bytes)])
def test_idx_files_gzipped_or_not(tmp_path, suffix, encode):
    assert_holds_the_digits(write_idx(tmp_path, suffix, encode))
    assert_holds_the_digits(tmp_path / f"train-images-idx3-ubyte{suffix}")


def test_npz_and_npy_files(tmp_path):
    arrays = {
        "X_train": np.asfortranarray(X[:9]),
        "y_train": Y[:9, None],
        "x_test": X[9:],
        "y_test": Y[9:, None],
    }
    np.savez(tmp_path / "plain.npz", **arrays)
    np.savez_compressed(tmp_path / "small.npz", **arrays)
    (tmp_path / "wrapper/mapped").mkdir(parents=True)
    for name, array in arrays.items():
        np.save(tmp_path / "wrapper/mapped" / name, array)
    for path in ("plain.npz", "small.npz", "wrapper/mapped", "wrapper/mapped/X_train.npy", "wrapper"):
        assert_holds_the_digits(tmp_path / path)


def test_cifar_batches(tmp_path):
    x, y = images(6, (32, 32, 3)).values()
    records = np.column_stack([y, x.transpose(0, 3, 1, 2).reshape(6, -1)]).astype(np.uint8)
    for name, rows in zip(("test_batch", "data_batch_1", "data_batch_2"), np.split(records, 3), strict=True):
        rows.tofile(tmp_path / f"{name}.bin")
    (tmp_path / "batches.meta.txt").write_text("plane\ncar\nbird\n\n")
    loader = make(tmp_path)
    assert (loader.class_lengths, loader.class_names) == ([2, 0, 4], ["plane", "car", "bird"])
    np.testing.assert_array_equal(loader.raw_samples(range(6)), x)
    (tmp_path / "data_batch_2.bin").write_bytes(bytes(4000))
    with pytest.raises(LoaderError, match=r"data_batch_2\.bin is cut short"):
        make(tmp_path)


def test_planes_first_one_hot_labels_and_other_types_are_understood():
    x = images(6, (8, 8, 3))["x_train"].astype(np.int64)
    loader = make({"x_train": x.transpose(0, 3, 1, 2), "y_train": np.eye(3)[[0, 1, 2, 2, 1, 0]]})
    data, labels = one_epoch(loader)
    assert (data == x).all() and labels.tolist() == [0, 1, 2, 2, 1, 0]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("train-images-idx3-ubyte", idx(X[:9])[:-5], "train-images-idx3-ubyte is cut short"),
        ("train-images-idx3-ubyte", gzip.compress(idx(X[:9]))[:-30], "train-images-idx3-ubyte is cut short"),
        ("train-images-idx3-ubyte", b"<html>Not found</html>", "not an IDX file"),
        ("train-images-idx3-ubyte", b"", "cut short"),
        ("train-images-idx3-ubyte", b"\0\0\x08\x03" + b"\xff" * 12, "claims"),
        ("train-images-idx3-ubyte", gzip.compress(b"\0\0\x08\x03" + b"\x7f" * 12), "claims"),
        ("train-labels-idx1-ubyte", idx(Y[:8]), "9 images, but train-labels-idx1-ubyte has 8 labels"),
        ("t10k-labels-idx1-ubyte", idx(np.array([0, 1, 7])), "No training sample has the class 7"),
        ("t10k-labels-idx1-ubyte", None, "lacks the file t10k-labels-idx1-ubyte"),
    ],
    ids=range(9),
)
def test_faulty_idx_files_are_named(tmp_path, name, content, message):
    path = write_idx(tmp_path) / name
    path.unlink() if content is None else path.write_bytes(content)
    with pytest.raises(LoaderError, match=message):
        make(tmp_path)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"y_train": Y[:5]}, "12 samples in x_train, but 5 labels"),
        ({"x_test": X}, "x_test but no y_test"),
        ({"x_test": X[:, :3], "y_test": Y}, r"\(3, 5\) uint8 in x_test"),
        ({"x_test": X / 255, "y_test": Y}, "float64 in x_test"),
        ({"x_tset": X}, "'x_test'"),
        ({"y_train": Y + 0.5}, "targets='values'"),
        ({"y_train": None}, "no labels"),
        ({"x_train": np.where(np.arange(12) == 7, np.nan, 1)}, "sample 7 is not all finite"),
        ({"x_train": np.full(12, 1e60)}, "sample 0 is not all finite float32"),
        ({"x_train": X[:0], "y_train": Y[:0]}, "no training samples"),
        ({"x_train": ["a"] * 12}, "array of numbers"),
    ],
)
def test_faulty_arrays_are_named(arrays, message):
    with pytest.raises(LoaderError, match=message):
        make({"x_train": X, "y_train": Y} | arrays)


class Touch:
    def __reduce__(self):
        return Path.touch, (Path("unpickled"),)


def test_nothing_is_unpickled_and_absurd_headers_are_refused(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("objects.npz", x_train=X[:1], y_train=np.array([Touch()]))
    np.save("objects.npy", np.array([Touch()]))
    np.savez("other.npz", images=X)
    Path("huge.npy").write_bytes(npy_claiming((10**9, 10**6)))
    Path("half.npz").write_bytes(Path("other.npz").read_bytes()[:200])
    Path("data.pkl").touch()
    with zipfile.ZipFile("huge.npz", "w") as archive:
        archive.writestr("x_train.npy", npy_claiming((10**6, 10**4)))
    for name, message in {
        "objects.npz": "y_train in objects.npz holds Python objects",
        "objects.npy": "holds Python objects",
        "other.npz": "no array x_train. It has: images",
        "huge.npy": "claims 1,000,000,000,000,000 bytes",
        "huge.npz": "claims 10,000,000,000 bytes",
        "half.npz": "half.npz is damaged",
        "data.pkl": "Pickles are never read",
        "othr.npz": "no file or folder othr.npz. Did you mean 'other.npz'",
    }.items():
        with pytest.raises(LoaderError, match=message):
            make(name)
    assert not Path("unpickled").exists()


def test_a_pack_streams_the_batches_of_its_source(tmp_path, device):
    source, heard = image_folder(tmp_path / "images", images(70)), []
    summary = pack(source, tmp_path / "pack", image_size=4, progress=lambda *counts: heard.append(counts))
    assert summary == describe(tmp_path / "pack")
    assert heard == [(done, 70) for done in (*range(8, 70, 8), 70)]
    assert (summary.kind, summary.sample_shape, summary.targets) == ("images", (4, 4, 3), "labels")
    settings = {"pipeline": [RandomTranslate(1)], "validation_ratio": 0.2}
    packed, direct = (
        make(tmp_path / "pack", device, **settings),
        make(source, device, image_size=4, **settings),
    )
    assert packed.class_names == ["cat", "dog", "emu"]
    assert packed.is_streaming != getattr(device, "zero_copy", False)  # Else the device holds it.
    expected = serve(direct, 12)
    assert_same_batches(serve(packed, 12), expected)
    assert_same_batches(serve(make(tmp_path / "pack", device, streaming=True, **settings), 12), expected)


def test_images_beyond_memory_are_decoded_into_a_temporary_file(tmp_path, monkeypatch):
    source = image_folder(tmp_path, images())
    expected = serve(make(source), 3)
    monkeypatch.setattr(npy, "memory_budget", lambda: 100)
    loader = make(source, streaming=True)
    assert loader.samples_.on_disk
    assert_same_batches(serve(loader, 3), expected)


def test_an_order_on_disk_mixes_well_and_keeps_few_blocks_open(tmp_path, monkeypatch):
    monkeypatch.setattr(schedule, "_BLOCK_BYTES", 10)
    monkeypatch.setattr(schedule, "_OPEN_BLOCKS", 20)
    np.save(tmp_path / "x_train", np.zeros((2000, 1), np.uint8))
    order = serve(make(tmp_path, targets="input", minibatch_size=2000), 1)[0][0]
    assert sorted(order) == list(range(2000))
    assert [len(set(window // 10)) for window in order.reshape(10, 200)] == [20] * 10
    assert np.ptp(order[:50]) > 1000 and (np.abs(np.diff(order)) == 1).mean() < 0.05


def test_a_killed_pack_is_refused_and_can_be_made_again(tmp_path):
    source, destination = image_folder(tmp_path / "images", images(70)), tmp_path / "pack"
    code = "import os, sys, veles_lite.loader as l; l.pack(*sys.argv[1:], progress=lambda *_: os._exit(9))"
    assert subprocess.run([sys.executable, "-c", code, source, destination], timeout=300).returncode == 9
    with pytest.raises(LoaderError, match="unfinished pack"):
        make(destination)
    pack(source, destination)
    assert sorted(path.name for path in destination.iterdir()) == ["answers.npy", "pack.json", "samples.npy"]
    assert make(destination).class_lengths == [0, 0, 70]


def test_a_failed_pack_leaves_nothing_and_none_overwrites(tmp_path):
    source, destination = image_folder(tmp_path / "images", images()), tmp_path / "pack"

    def interrupt(done, total):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        pack(source, destination, progress=interrupt)
    assert not destination.exists()
    pack(source, destination)
    for taken, message in ((destination, "a pack already"), (source, "not empty")):
        with pytest.raises(LoaderError, match=message):
            pack(source, taken)
    assert make(source).class_lengths == make(destination).class_lengths == [0, 0, 23]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "version 2"),
        ({"class_lengths": [0, 0, 5]}, "damaged"),
        ({"class_lengths": [0, 0, 23.0]}, "damaged"),
        ({"label_names": ["a"]}, "damaged"),
    ],
)
def test_a_pack_must_agree_with_its_manifest(tmp_path, change, message):
    pack(image_folder(tmp_path / "images", images()), tmp_path / "pack")
    manifest = tmp_path / "pack/pack.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | change))
    with pytest.raises(LoaderError, match=message):
        make(tmp_path / "pack")


@pytest.mark.parametrize(("one", "other"), [("x", "x_train"), ("images_train", "features_train")])
def test_two_names_for_one_array_are_an_error_except_in_a_resumed_run(one, other):
    arrays = {one: X // 2, other: X, "y_train": Y}
    with pytest.raises(LoaderError, match=f"both '{one}' and '{other}', which are two names for x_train"):
        describe(arrays)
    with resuming(StoredRun(ArrayFormat(), "labels", [0, 0, 12], None)):
        loader = make(arrays)
    assert np.array_equal(loader.raw_samples(range(12)).reshape(X.shape), X)
    assert f"goes on with '{other}'" in loader.findings_.warnings[0]


@pytest.mark.parametrize("is_file", [False, True])
def test_an_eval_set_is_for_validation_or_else_for_testing_with_all_its_arrays(tmp_path, is_file):
    def opened(arrays):
        np.savez(tmp_path / "data.npz", **arrays)
        return open_dataset(tmp_path / "data.npz" if is_file else arrays, Settings())

    arrays = {"x_train": X[:6], "y_train": Y[:6], "x_eval": X[6:9], "y_eval": Y[6:9], "groups_eval": [0] * 3}
    assert opened(arrays).class_lengths == [0, 3, 6]
    dataset = opened(arrays | {"x_val": X[9:], "y_val": Y[9:]})
    assert dataset.class_lengths == [3, 3, 6] and dataset.groups.tolist() == [0] * 3 + [-1] * 9


def test_misnamed_weights_are_pointed_to_their_name(tmp_path):
    arrays = {"x_train": X, "y_train": Y, "X_val": X, "y_val": Y, "w_val": np.ones(12)}
    with pytest.raises(LoaderError, match=r"unknown array 'w_val'\. Did you mean 'w_valid'"):
        describe(arrays)
    np.savez(tmp_path / "data.npz", **arrays)
    with pytest.raises(
        LoaderError, match="nor w_, lengths_ or groups_ followed by train, valid or test: w_val"
    ):
        describe(tmp_path / "data.npz")
