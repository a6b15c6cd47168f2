"""Messages that are assembled from parts read as sentences, and name the real fault."""

import json

import numpy as np
import pytest

from tests.loader.helpers import images, make, save
from tests.loader.test_accounting import mask, photo
from veles_lite.error import LoaderError
from veles_lite.loader import describe, pack


def refusal(data, **settings):
    with pytest.raises(LoaderError) as caught:
        describe(data, **settings)
    return str(caught.value)


@pytest.fixture
def npz(tmp_path):
    np.savez(tmp_path / "data.npz", **images())
    return tmp_path / "data.npz"


def test_a_folder_without_data_lists_its_files_if_it_has_any(tmp_path):
    folder = tmp_path / "unpacked.zip"
    folder.mkdir()
    assert refusal(folder).startswith(f"{folder} holds no data files. The loader looked for: ")
    (folder / "clip.mp4").touch()
    assert refusal(folder).startswith(f"{folder} holds no data that can be read. Its files are: clip.mp4. ")


@pytest.mark.parametrize("name", ["images", "masks", "cifar", "idx", "pack"])
def test_a_format_of_folders_refuses_a_file_and_arrays(npz, name):
    assert refusal(npz, format=name) == f"The format {name!r} needs a folder, and {npz} is not one."
    assert refusal(images(), format=name).endswith("needs a folder, and the given data is not one.")


def test_a_stray_file_in_a_pack(npz, tmp_path):
    pack(npz, tmp_path / "pack")
    (tmp_path / "pack/notes.txt").touch()
    assert "1 file with no place beside its packed data: notes.txt." in refusal(tmp_path / "pack")


def test_a_pack_keeps_the_warnings_of_its_source(tmp_path):
    np.savez(tmp_path / "data.npz", **images(6, (4, 9, 9)))
    (warning,) = pack(tmp_path / "data.npz", tmp_path / "pack").notes
    assert json.loads((tmp_path / "pack/pack.json").read_text())["findings"]["doubts"] == [warning]
    assert describe(tmp_path / "pack").notes == (warning,)


def test_one_image_without_a_class(tmp_path, rng):
    for name in ("train/a/1", "train/b/1", "test/1"):
        save(tmp_path / f"{name}.png", photo(rng))
    assert f"{tmp_path / 'test'} is left out: its 1 image is in no class folder." in describe(tmp_path).notes


def test_one_image_without_a_mask(tmp_path, rng):
    for number in range(3):
        save(tmp_path / f"train/images/{number}.png", photo(rng))
        save(tmp_path / f"train/masks/{number}.png", mask(rng))
    save(tmp_path / "test/images/9.png", photo(rng))
    assert describe(tmp_path).notes == ("The images for testing have no masks. Left out: 1 image.",)


def test_one_broken_link(tmp_path, rng):
    save(tmp_path / "a.png", photo(rng))
    (tmp_path / "more").symlink_to("gone")
    assert "holds 1 file whose link leads nowhere: more." in refusal(tmp_path)


@pytest.mark.parametrize(
    ("arrays", "settings", "message"),
    [
        ({"y_train": [1]}, {}, "the given data has no x_train."),
        ({"x_train": [1.0], "y_train": [1, 2]}, {}, "has 1 sample in x_train, but 2 labels in y_train."),
        ({"x_train": [[1, 2], [[1], [2], [3]]]}, {"layout": "NT"}, "must be numbers with 1 axis, not"),
    ],
)
def test_faulty_arrays(arrays, settings, message):
    assert message in refusal(arrays, **settings)


@pytest.mark.parametrize("value", [1e30, 0.5, np.inf, np.nan])
def test_a_mask_value_that_is_no_class_is_named(value):
    masks = np.zeros((2, 4, 4))
    masks[1, 0, 0] = value
    message = refusal({"x_train": np.zeros((2, 4, 4)), "y_train": masks}, targets="masks")
    assert message == f"The mask of sample 1 of x_train holds {value:g}, which is no class."


def test_an_earlier_run_is_not_blamed_for_samples_that_are_too_large_to_hash(monkeypatch, caplog):
    loader = make(images(), validation_ratio=0.2)
    loader.continue_after(loader.split_record() | {"class_names": loader.class_names})
    monkeypatch.setattr("veles_lite.loader.splitting.choosing._MAX_BYTES_EXAMINED", 0)
    loader.initialize(device=loader.device)
    assert "The samples cannot be compared with those of the earlier run" in caplog.text
