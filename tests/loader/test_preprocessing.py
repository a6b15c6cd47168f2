import dataclasses
import json
import shutil

import numpy as np
import pytest

from tests.loader.helpers import image_folder, images, make, one_epoch, save
from tests.support import assert_close
from veles_lite.config import root
from veles_lite.error import BadFormatError, ConfigError, LoaderError
from veles_lite.loader import (
    VALID,
    Normalize,
    Operation,
    Preprocessing,
    RandomHorizontalFlip,
    RandomResizedCrop,
    ToDevice,
)
from veles_lite.loader.formats.base import stored_reader


def stored_and_back(loader):
    plain, tensors = loader.preprocessing.to_stored()
    return Preprocessing.from_stored(json.loads(json.dumps(plain)), tensors)


class Dim(Operation):
    def __init__(self, by):
        self.by = by

    def generate_code(self):
        return lambda batch, destination, context: np.floor_divide(batch, self.by, out=destination)


def test_new_images_become_what_validation_saw(tmp_path, device):
    image_folder(tmp_path / "data/train", images())
    image_folder(tmp_path / "data/val", images(5, (20, 9, 3)))
    pipeline = [Dim(2), ToDevice(), RandomResizedCrop(4), RandomHorizontalFlip(), Normalize()]
    loader = make(tmp_path / "data", device, pipeline=pipeline, image_size=(6, 7), resize="stretch")
    (expected,) = (data.copy() for data, _ in loader.batches(VALID))
    preprocessing = stored_and_back(loader)
    shutil.rmtree(tmp_path / "data/train")
    names, samples = preprocessing.read([tmp_path / "data/val/cat/0000.png", tmp_path / "data/val"])
    assert [name[-8:-4] for name in names] == ["0000", "0000", "0003", "0001", "0004", "0002"]
    np.testing.assert_array_equal(preprocessing.transform(samples[1:], device), expected)
    assert preprocessing.class_names == ["cat", "dog", "emu"]


def test_new_tables_need_no_labels_and_targets_get_their_units_back(tmp_path):
    (tmp_path / "train.csv").write_text("id,price,colour,size\n7,10,red,1.5\n8,20,blue,2\n9,60,red,3\n")
    settings = {"label_column": "price", "ignore_columns": "id", "categorical_columns": "colour"}
    loader = make(tmp_path / "train.csv", targets="values", shuffle_limit=0, **settings)
    preprocessing, (data, _), new = stored_and_back(loader), one_epoch(loader), tmp_path / "new.csv"
    assert_close(preprocessing.restore_targets(loader.minibatch_targets), [[10], [20], [60]], 1e-6)
    for content in ("Offers\nsize;note;colour\n1,5;x;red\n", "7,red,1.5\n", "red,1.5\n", "7,,red,1.5\n"):
        new.write_text(content)
        names, samples = preprocessing.read(new)
        assert names == [f"{new}:{content.count(chr(10))}"]
        assert_close(preprocessing.transform(samples), data[:1])
    new.write_text("size,hue\n1,red\n")
    with pytest.raises(LoaderError, match="no column 'colour'"):
        preprocessing.read(new)
    with pytest.raises(LoaderError, match="not from images"):
        preprocessing.read(save(tmp_path / "a.png", images(1)["x_train"][0]))


def test_npy_files_hold_raw_samples_like_those_of_training(tmp_path):
    x = images(4, (5, 6))["x_train"]
    preprocessing = stored_and_back(make({"x_train": x, "y_train": [0, 1] * 2}))
    for given, expected in ((x, x), (x[..., None], x), (x[0], x[:1]), (x.astype(float), x)):
        np.save(tmp_path / "x.npy", given)
        samples = preprocessing.read(tmp_path / "x.npy")[1]
        assert samples.dtype == np.uint8 and samples[..., 0].tolist() == expected.tolist()
    for given, message in ((x / 255, "trained on bytes"), (x[:, :4], r"a sample has \(5, 6, 1\)")):
        with pytest.raises(BadFormatError, match=message):
            preprocessing.transform(given)


@pytest.mark.parametrize("normalization", ["standard", "linear", "exp"])
def test_the_precision_is_the_preprocessings_own(device, rng, normalization):
    x = 1 + 1e-9 * rng.normal(size=(6, 4, 4, 1))
    root.common.engine.precision_type = "double"
    settings = {"pipeline": [{"type": "resize", "size": 3}], "normalization_type": normalization}
    loader = make({"x_train": x, "y_train": [0, 1] * 3}, device, **settings)
    expected = loader.preprocessing.transform(x, device)
    root.common.engine.precision_type = "float"
    got = dataclasses.replace(stored_and_back(loader), dtype="float64").transform(x, device)
    assert got.dtype == np.float64 and got.std() > 0
    np.testing.assert_array_equal(got, expected)


def test_what_is_not_known_is_named():
    plain, tensors = make(images(), normalization_type="linear").preprocessing.to_stored()
    foreign = Preprocessing.from_stored(plain | {"pipeline": [{"type": "sharpen"}]}, tensors)
    with pytest.raises(ConfigError, match="no operation 'sharpen'"):
        foreign.transform(images()["x_train"])
    with pytest.raises(LoaderError, match="version 2"):
        Preprocessing.from_stored(plain | {"version": 2}, tensors)
    with pytest.raises(BadFormatError, match="damaged"):
        Preprocessing.from_stored({"version": 1}, tensors)


def test_a_stored_reader_of_arrays_keeps_how_it_reads_images():
    images = {"kind": "images", "image_size": [5, 6], "channels": 3, "resize": "stretch"}
    stored = {"kind": "arrays", "layout": "NHWC", "is_padded": False, "pictures": images}
    reader = stored_reader(stored)
    assert reader.images.resize == "stretch" and reader.to_stored() == stored
