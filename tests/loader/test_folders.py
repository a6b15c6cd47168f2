"""How a folder of images is read: its splits, its stray files, and the size and scale of its images."""

import subprocess
import sys

import numpy as np
import pytest
from PIL import Image, ImageFile

from tests.loader.helpers import images, make, save
from veles_lite.error import ConfigError, LoaderError
from veles_lite.loader import describe, pack, read_image
from veles_lite.loader.formats import image_decoding


@pytest.fixture
def folders(tmp_path, rng):
    """Return a function that makes the named folders, each with random images called 0.png and 1.png."""

    def fill(names):
        for name in names.split():
            for number in range(2):
                save(tmp_path / name / f"{number}.png", rng.integers(0, 256, (4, 4, 3), np.uint8))
        return tmp_path

    return fill


def pets(*splits):
    return " ".join(f"{split}/{pet}" for split in splits for pet in ("cats", "dogs"))


@pytest.mark.parametrize(
    ("names", "lengths", "warning"),
    [
        (pets("training_set", "test_set"), [4, 0, 4], None),
        (pets("seg_train", "seg_test", "seg_val"), [4, 4, 4], None),
        (pets("TrainData", "evalset"), [0, 4, 4], None),
        (pets("train2017", "val2017"), [0, 4, 4], None),
        ("cats/train cats/test dogs/train dogs/test", [4, 0, 4], None),
        (pets("train", "unseen"), [4, 0, 4], "unseen has the classes of train"),
        (pets("learn", "test"), [4, 0, 4], "is used for training"),
    ],
)
def test_splits_are_found_by_name_and_by_structure(folders, names, lengths, warning):
    loader = make(folder := folders(names))
    assert (loader.class_names, loader.class_lengths) == (["cats", "dogs"], lengths)
    assert [warning in note for note in describe(folder).notes] == ([True] if warning else [])


def test_folders_that_may_be_splits_or_classes_need_a_setting(folders):
    with pytest.raises(LoaderError, match=r"splits=\{'train': 'a', 'test': 'b'\}.*splits=False"):
        describe(folder := folders(pets("a", "b")))
    assert make(folder, splits=False).class_names == ["a", "b"]
    assert make(folder, splits={"train": "b", "valid": "a"}).class_lengths == [0, 4, 4]
    with pytest.raises(LoaderError, match="no folder 'c'"):
        describe(folder, splits={"train": "c"})
    with pytest.raises(ConfigError, match="splits is False, or"):
        describe(folder, splits={"test": "a"})


@pytest.mark.parametrize("names", ["bus car train", "test_tube train_station", "mask no_mask", "x y"])
def test_classes_may_be_named_like_splits_or_masks(folders, names):
    assert make(folder := folders(names)).class_names == names.split() and not describe(folder).notes


@pytest.mark.parametrize(
    "names",
    [
        "images masks",
        "img outlines",
        "cells masks",
        "train train_masks",
        "train/images train/labels test/images test/labels",
    ],
)
def test_images_and_their_masks_are_no_classes(folders, names):
    with pytest.raises(LoaderError, match="images and their masks"):
        describe(folders(names), targets="labels")


@pytest.mark.parametrize("names", ["drawings photos", "background target", "mask no_mask"])
def test_classes_may_sound_like_masks(folders, names):
    assert describe(folders(names)).targets == "labels"


def test_nothing_is_dropped_uncounted(folders):
    folder = folders(pets("train"))
    for name in ("j1", "j3.jpg_large"):
        save(folder / "train/cats" / name, Image.new("RGB", (4, 4), len(name) * 20), format="JPEG")
    (folder / "train/cats/Thumbs.db").touch()
    assert describe(folder).class_lengths == (0, 0, 6) and not describe(folder).notes
    assert "1 file (train/cats/Thumbs.db)" in " ".join(describe(folder).facts)
    (folder / "train/cats/clip.mp4").write_text("film")
    (folder / "train/emus").symlink_to("gone")
    (folder / "test").symlink_to("gone")
    save(
        folder / "train/dogs/stack.tiff",
        Image.new("L", (4, 4)),
        save_all=True,
        append_images=[Image.new("L", (4, 4), 9)],
    )
    with pytest.raises(LoaderError, match="2 files whose links lead nowhere: test, train/emus"):
        describe(folder)
    with pytest.raises(LoaderError, match=r"no place beside its images: train/cats/clip\.mp4"):
        describe(folder, ignore_files=["test", "emus"])
    (frames,) = describe(folder, ignore_files=["test", "emus", "*.mp4"]).notes
    assert "stack.tiff" in frames


def deep_folder(folder, dtype, suffix, **classes):
    for name, members in classes.items():
        for number, image in enumerate(members):
            save(folder / name / f"{number}.{suffix}", np.asarray(image, dtype))
    return folder


def test_float_images_share_one_scale_which_prediction_and_packs_keep(tmp_path, caplog):
    first, second = np.full((2, 3, 3), 0.5)
    first[0, :2], second[0, :2] = (0, 1.0), (0, 1.05)
    loader = make(folder := deep_folder(tmp_path / "data", np.float32, "tiff", a=[first], b=[second]))
    assert loader.raw_samples([0, 1])[:, 1, 1, 0].tolist() == [121, 121]
    further = save(tmp_path / "new.tiff", np.full((3, 3), 0.5, np.float32))
    pack(folder, tmp_path / "pack")
    for each in (loader, make(tmp_path / "pack")):
        assert (each.preprocessing.read(further)[1] == 121).all()
    loader.preprocessing.read(save(tmp_path / "bytes.png", np.zeros((3, 3), np.uint8)))
    assert "float images, unlike" in caplog.text and "new.tiff" not in caplog.text
    assert make(folder, value_range=(0, 2)).raw_samples([0])[0, 1, 1, 0] == 64


@pytest.mark.parametrize(
    ("dtype", "suffix", "low", "high"),
    [
        (np.uint16, "png", 20, 119),
        (np.uint16, "tiff", 30000, 30099),
        (np.float32, "tiff", -20, -5),
        (np.int32, "tiff", -9, 90),
    ],
)
def test_the_scale_covers_the_datas_own_range(tmp_path, dtype, suffix, low, high):
    folder = deep_folder(tmp_path, dtype, suffix, a=[np.full((3, 3), low)], b=[np.full((3, 3), high)])
    assert make(folder).raw_samples([0, 1]).mean((1, 2, 3)).tolist() == [0, 255]
    assert f"values {low} to {high}" in " ".join(describe(folder).facts)


def test_a_hot_pixel_that_crushes_the_scale_draws_a_warning(tmp_path, rng):
    images = rng.integers(20, 120, (20, 3, 3))
    images[0, 0, 0] = 65535
    assert (
        "set value_range="
        in describe(deep_folder(tmp_path, np.uint16, "png", a=images[:10], b=images[10:])).notes[0]
    )


def test_the_share_that_the_crop_cuts_off_is_reported(tmp_path):
    for name in "ab":
        save(tmp_path / name / "0.png", images(1, (40, 160, 3))["x_train"][0])
    assert (
        "cuts off 75% of each on average. To keep all of them, set resize='stretch'"
        in describe(tmp_path).notes[0]
    )
    for reading in ({"resize": "stretch"}, {"image_size": (16, 64)}, {"resize": "crop"}):
        summary = describe(tmp_path, **reading)
        assert not summary.notes and ("75%" in summary.facts[-1]) == ("crop" in reading.values())


@pytest.mark.parametrize("skip_corrupt", [False, True])
def test_running_out_of_memory_is_not_the_images_fault(folders, monkeypatch, skip_corrupt):
    def exhausted(image):
        raise MemoryError

    folder = folders("a b")
    monkeypatch.setattr(ImageFile.ImageFile, "load", exhausted)
    with pytest.raises(LoaderError, match="memory ran out") as caught:
        make(folder, skip_corrupt=skip_corrupt)
    assert "skip_corrupt" not in str(caught.value)


@pytest.mark.parametrize("mode", ["RGBA", "P", "I;16", "F"])
def test_a_large_image_reads_in_strips_as_it_would_whole(tmp_path, monkeypatch, mode):
    ramp = np.add.outer(np.arange(400) / 4, np.arange(640) / 5)
    image = Image.fromarray(np.dstack([ramp, 255 - ramp, ramp[::-1], ramp]).astype(np.uint8))
    image = (
        image.convert(mode)
        if mode in ("RGBA", "P")
        else Image.fromarray((ramp * 200).astype("u2" if mode == "I;16" else "f4"))
    )
    (exif := Image.Exif())[0x0112] = 6
    path = save(tmp_path / f"a.{'tiff' if mode == 'F' else 'png'}", image, exif=exif)
    whole = read_image(path, size=(6, 4))
    monkeypatch.setattr(image_decoding, "_LARGE_PIXELS", 1000)
    monkeypatch.setattr(image_decoding, "_STRIP_PIXELS", 20_000)
    assert np.abs(read_image(path, size=(6, 4)).astype(int) - whole).max() <= 1 < np.ptp(whole)


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")
def test_large_images_take_about_one_decoded_copy_on_any_number_of_threads(tmp_path):
    path = save(tmp_path / "large.png", Image.new("RGBA", (5000, 5000), (9, 8, 7, 100)), compress_level=1)
    code = """
import re, sys, concurrent.futures, PIL.Image, veles_lite.loader as loader
peak = lambda: int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024
before = peak()
pool = concurrent.futures.ThreadPoolExecutor(3)
list(pool.map(lambda path: loader.read_image(path, size=64), sys.argv[1:]))
print(peak() - before)
"""
    done = subprocess.run(
        [sys.executable, "-c", code, *[path] * 3], capture_output=True, check=True, timeout=300
    )
    assert 1 <= int(done.stdout) / (5000 * 5000 * 4) < 2
