"""A resumed run reads its data as the snapshot recorded, even where a new run would decide otherwise."""

import numpy as np
import pytest

from tests.loader.helpers import make, save
from tests.loader.test_accounting import mask, photo
from veles_lite.error import LoaderError
from veles_lite.loader import describe
from veles_lite.loader.formats.base import stored_reader
from veles_lite.loader.stored_run import StoredRun, resuming

IMAGES = {"kind": "images", "image_size": [24, 24], "channels": 3, "resize": "crop"}


def resuming_with(reader, lengths, names=None, targets="labels"):
    return resuming(StoredRun(stored_reader(reader), targets, lengths, names))


def test_deep_images_keep_the_scale_of_their_type(tmp_path):
    for name, value in (("a", 2570), ("b", 3855)):
        save(tmp_path / name / "0.png", np.full((24, 24), value, np.uint16))
    assert make(tmp_path).raw_samples([0, 1]).mean((1, 2, 3)).tolist() == [0, 255]
    with resuming_with(IMAGES | {"channels": 1}, [0, 0, 2]):
        assert make(tmp_path).raw_samples([0, 1]).mean((1, 2, 3)).tolist() == [10, 15]


def test_an_id_column_stays_an_input_and_an_unused_table_unused(tmp_path, rng):
    rows = [f"{n + 1},{rng.normal():.3f},{'ab'[n % 2]}\n" for n in range(50)]
    for name, own in (("train.csv", rows[:40]), ("eval.csv", rows[40:])):
        (tmp_path / name).write_text("id,size,kind\n" + "".join(own))
    assert make(tmp_path, validation_ratio=0.1).class_lengths == [0, 10, 40]
    reader = {"kind": "table", "all_columns": ["id", "size", "kind"], "columns": ["id", "size"]}
    reader |= {"categories": [None, None], "has_header": True, "label_column": "kind"}
    with resuming_with(reader | {"encoding": None, "decimal": None}, [0, 4, 36]):
        loader = make(tmp_path, validation_ratio=0.1)
    _, valid, train = loader.schedule_.members
    assert sorted(loader.raw_samples([*valid, *train])[:, 0]) == list(range(1, 41)) and len(valid) == 4


def test_files_that_were_passed_over_still_are(tmp_path, rng):
    for n in range(3):
        save(tmp_path / f"{n}.jpg", photo(rng))
        save(tmp_path / f"{n}_mask.png", mask(rng))
    (tmp_path / "boxes.json").write_text("{}")
    with pytest.raises(LoaderError, match=r"boxes\.json"):
        describe(tmp_path)
    with resuming_with(IMAGES, [0, 0, 6], targets="input"):
        summary = describe(tmp_path)
    assert (summary.targets, summary.class_lengths) == ("input", (0, 0, 6))
    assert "boxes.json" in summary.notes[0]


def test_folders_that_were_classes_still_are(tmp_path, rng):
    for name in ("training_set/a", "training_set/b", "test_set/a", "test_set/b"):
        save(tmp_path / name / "0.png", photo(rng))
    with resuming_with(IMAGES, [0, 0, 4], names := ["test_set", "training_set"]):
        assert make(tmp_path).class_names == names


@pytest.mark.parametrize(("suffix", "oversampling"), [("jpg", 1), ("png", 2)])
def test_masks_keep_their_classes(tmp_path, rng, suffix, oversampling):
    drawn = mask(rng, (0, 200, 255) if suffix == "jpg" else (0, 255), 96, oversampling)
    save(tmp_path / "images/0.png", photo(rng, (96, 96)))
    save(tmp_path / f"masks/0.{suffix}", drawn)
    values = [0, 255] if suffix == "jpg" else np.unique(drawn).tolist()
    assert len(make(tmp_path, targets="masks").class_names) != len(values)
    reader = IMAGES | {"image_size": [96, 96], "masks": {"values": values, "are_colours": False}}
    with resuming_with(reader, [0, 0, 1], targets="masks"):
        assert make(tmp_path, targets="masks").class_names == list(map(str, values))
