"""Each file of a data set is either read or refused, and masks are recognised by their names and pixels."""

import ast
import json
import re
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageDraw

from tests.loader.helpers import make, save
from veles_lite.error import ConfigError, LoaderError
from veles_lite.loader import describe
from veles_lite.loader.formats import mask_pairing
from veles_lite.loader.formats.tables import delimited


def photo(rng, size=(24, 24)):
    return rng.integers(0, 256, (*size, 3), np.uint8)


def mask(rng, values=(0, 255), side=24, oversampling=1, width=0):
    """Draw a disc, or with `width` a ring, for each value but the first. `oversampling` blurs the edges."""
    image = Image.new("L", (big := side * oversampling, big), values[0])
    for number, value in enumerate(values[1:]):
        x, y = (rng.random(2) * 0.1 + (number % 2 / 2, number // 2 / 2)) * big
        look = {"outline": value, "width": width * oversampling} if width else {"fill": value}
        ImageDraw.Draw(image).ellipse([x, y, x + 0.38 * big, y + 0.38 * big], **look)
    return np.array(image.resize((side, side), Image.Resampling.BOX))


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


ANNOTATIONS = {
    "COCO": ("annotations/instances.json", json.dumps({"images": [{"id": 1}] * 9000, "annotations": []})),
    "YOLO": ("labels/0.txt", "0 0.5 0.5 0.25 0.125\n"),
    "Pascal VOC": ("Annotations/0.xml", "<?xml version='1.0'?>\n<annotation><object/></annotation>"),
    "labelme": ("images/0.json", json.dumps({"version": "5", "shapes": [], "imagePath": "0.png"})),
}


@pytest.mark.parametrize("prefix", ["", "train/"])
@pytest.mark.parametrize("name", ANNOTATIONS)
def test_annotations_are_refused_by_their_formats_name(tmp_path, rng, name, prefix):
    for number in range(3):
        save(tmp_path / f"{prefix}images/{number}.png", photo(rng))
    write(tmp_path / prefix / ANNOTATIONS[name][0], ANNOTATIONS[name][1])
    for targets in (None, "input"):
        with pytest.raises(LoaderError, match=f"in the {name} format"):
            describe(tmp_path, targets=targets)


@pytest.mark.parametrize(
    ("image", "its_mask"),
    [
        ("{n}.jpg", "{n}_mask.png"),
        ("00{n}.bmp", "00{n}.png"),
        ("scan {n}.png", "scan {n} outline.png"),
        ("train/{n}7_sat.jpg", "train/{n}7_mask.png"),
        ("a{n}_raw.png", "a{n}_done.png"),
        ("images/{n}_sat.png", "masks/{n}_mask.png"),
        ("train/tp_{n}.png", "train_labels/tp_{n}_L.png"),
        ("imagesTr/lung_00{n}_0000.png", "labelsTr/lung_00{n}.png"),
        ("left8bit/train/ulm/ulm_{n}_19_left8bit.png", "gtFine/train/ulm/ulm_{n}_19_gtFine_labelIds.png"),
        ("images/2{n}_training.tif", "1st_manual/2{n}_manual1.gif"),
    ],
)
def test_masks_are_paired_by_what_their_names_share(tmp_path, rng, image, its_mask):
    masks = [mask(rng) for _ in range(4)]
    for n, values in enumerate(masks):
        save(tmp_path / image.format(n=n), photo(rng))
        save(tmp_path / its_mask.format(n=n), values)
    assert describe(tmp_path).targets == "masks"
    ((_, served),) = make(tmp_path, targets="masks", shuffle_limit=0)
    assert np.array_equal(served[..., 0], np.array(masks) > 0)


def test_one_of_several_masks_has_to_be_chosen(tmp_path, rng):
    for n in range(4):
        save(tmp_path / f"images/ulm_{n}_left.png", photo(rng))
        for kind in ("color", "labelIds"):
            save(tmp_path / f"gt/ulm_{n}_gt_{kind}.png", mask(rng))
    with pytest.raises(LoaderError, match="has several masks"):
        describe(tmp_path)
    assert describe(tmp_path, ignore_files="*_color.png").class_lengths == (0, 0, 4)


def test_drawings_that_are_numbered_like_photographs_need_the_format_setting(tmp_path, rng):
    for n in range(4):
        save(tmp_path / f"real/{n}.png", photo(rng))
        save(tmp_path / f"flat/{n}.png", mask(rng))
    with pytest.raises(LoaderError, match=r"format='masks'.*format='images'"):
        describe(tmp_path)
    assert [describe(tmp_path, format=name).targets for name in ("masks", "images")] == ["masks", "labels"]
    with pytest.raises(ConfigError, match="no format 'mask'"):
        describe(tmp_path, format="mask")


@pytest.mark.parametrize("names", ["{n}.png {n}_copy.png", "{n}.png {n}.jpg", "left_{n}.png right_{n}.png"])
def test_photographs_with_like_names_are_all_samples(tmp_path, rng, names):
    for name in (
        f"{pet}/{each.format(n=n)}" for pet in ("cat", "dog") for each in names.split() for n in (0, 1)
    ):
        save(tmp_path / name, photo(rng))
    assert (describe(tmp_path).targets, describe(tmp_path).class_lengths) == ("labels", (0, 0, 8))


@pytest.mark.parametrize("names", ["{n}.jpg {n}_depth.png", "00{n}.bmp 00{n}.png", "cat.{n}.jpg dog.{n}.jpg"])
def test_pairs_of_photographs_are_not_taken_for_unlabelled_samples(tmp_path, rng, names):
    for name in (each.format(n=n) for each in names.split() for n in range(4)):
        save(tmp_path / name, photo(rng))
    with pytest.raises(LoaderError, match=r"come in pairs.*targets='input'"):
        describe(tmp_path)
    assert describe(tmp_path, targets="input").class_lengths == (0, 0, 8)


def test_an_autoencoder_does_not_learn_from_the_masks(tmp_path, rng):
    clean_folder("masks", tmp_path, rng)
    assert make(tmp_path, targets="input").class_lengths == [0, 0, 4]


def test_masks_of_another_size_are_scaled(tmp_path, rng):
    small = mask(rng, side=12)
    save(tmp_path / "images/a.png", photo(rng))
    save(tmp_path / "masks/a.png", small)
    assert any("Scaled to the size of their images: 1 mask" in fact for fact in describe(tmp_path).facts)
    ((_, served),) = make(tmp_path, targets="masks")
    assert np.array_equal(served[0, ..., 0], small.repeat(2, 0).repeat(2, 1) > 0)


@pytest.mark.parametrize(
    ("values", "suffix", "drawing"),
    [
        ((0, 128, 255), "jpg", {}),
        ((0, 85, 170, 255), "jpg", {}),
        ((255, 0), "jpg", {}),
        ((0, 255), "jpg", {"width": 1}),
        ((0, 255), "png", {"oversampling": 4}),
        ((0, 255), "png", {"oversampling": 2}),
        ((0, 255), "png", {"oversampling": 4, "width": 1}),
        ((0, 100, 200), "png", {"oversampling": 4}),
        ((0, 40, 80, 120), "png", {"width": 1}),
    ],
)
def test_soft_edges_make_no_classes_and_lose_none(tmp_path, rng, values, suffix, drawing):
    for n in range(5):
        save(tmp_path / f"images/{n}.png", photo(rng, (96, 96)))
        save(tmp_path / f"masks/{n}.{suffix}", mask(rng, values, 96, **drawing))
    names = make(tmp_path, targets="masks").class_names
    assert np.allclose(list(map(int, names)), sorted(values), atol=1) and len(names) == len(values)


def test_class_numbers_in_jpeg_are_refused(tmp_path, rng):
    save(tmp_path / "images/0.png", photo(rng))
    save(tmp_path / "masks/0.jpg", mask(rng, (0, 1, 2)))
    with pytest.raises(LoaderError, match="Save them as PNG"):
        describe(tmp_path)


def clean_folder(kind, folder, rng):
    """Fill `folder` with a faultless data set of one of the `KINDS`, and return the paths of its images."""
    table = "size,town,sold\n" + "".join(f"{n * 7 % 11},{'ab'[n % 2]},{'yn'[n % 3 % 2]}\n" for n in range(12))
    names = {
        "classes": ["cat/{n}.jpg", "dog/{n}.jpg"],
        "named classes": ["cat/cat.{n}.jpg", "dog/dog.{n}.jpg"],
        "splits": ["train/cat/c{n}.png", "train/dog/d{n}.png", "test/cat/e{n}.png", "test/dog/f{n}.png"],
        "unlabelled": ["shot_{n}.jpg"],
        "masks": ["images/{n}.png"],
        "image table": ["files/p{n}.png"],
    }.get(kind, [])
    images = [save(folder / name.format(n=n), photo(rng)) for name in names for n in range(4)]
    if kind == "masks":
        for image in images:
            save(folder / "masks" / image.name, mask(rng))
    if kind == "image table":
        write(
            folder / "train.csv", "file,pet\n" + "".join(f"files/p{n}.png,{'cd'[n % 2]}\n" for n in range(4))
        )
    if kind == "tables":
        write(folder / "train.csv", table)
    if kind == "arrays":
        np.save(folder / "x_train.npy", rng.random((8, 3)))
        np.save(folder / "y_train.npy", np.arange(8) % 2)
    return images


KINDS = ["classes", "named classes", "splits", "unlabelled", "masks", "image table", "tables", "arrays"]
FOREIGN = [
    *(
        "{stem}.json",
        "{stem}.xml",
        "{stem}.txt",
        "_annotations.coco.json",
        "meta.yaml",
        "boxes.npy",
        "{stem}.mat",
    ),
    *("labels.csv", "extra.tsv", "train_extra.csv", "more.parquet", "README_labels.csv"),
    *("{stem}_mask.png", "{stem}_roi.png", "seg-{stem}.png", "{stem}.bmp"),
]


@settings(max_examples=150, derandomize=True, deadline=None)
@given(
    st.sampled_from(KINDS),
    st.lists(
        st.tuples(st.sampled_from(FOREIGN), st.sampled_from(["top", "beside", "own"]), st.integers(0, 15)),
        min_size=1,
        max_size=3,
    ),
    st.booleans(),
)
def test_a_foreign_file_is_read_or_refused_and_never_passed_over(kind, scattered, is_wrapped):
    rng = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as top:
        (folder := Path(top, "unpacked") if is_wrapped else Path(top)).mkdir(exist_ok=True)
        images = clean_folder(kind, folder, rng) or [folder / "a.png"]
        clean, added = describe(top), []
        for name, location, number in scattered:
            partner = images[number % len(images)]
            parent = {"top": folder, "beside": partner.parent, "own": folder / "more"}[location]
            added.append(path := parent / name.format(stem=partner.stem))
            save(path, mask(rng)) if path.suffix in (".png", ".bmp") else write(path, "id,kind\n1,a\n2,b\n")
        # No format can use these files. Even the masks are refused, since most images have none.
        with pytest.raises(LoaderError):
            describe(top)
        assert describe(top, ignore_files=[path.relative_to(top).as_posix() for path in added]) == clean


def test_the_list_that_a_refusal_proposes_leaves_out_just_those_files(tmp_path, rng):
    clean_folder("splits", tmp_path, rng)
    clean = describe(tmp_path)
    for name in ("train/cat/c0.json", "test/dog/f1.json", "drafts/a.txt", "drafts/b/c.doc", "odd [1].csv"):
        write(tmp_path / name, "text")
    with pytest.raises(LoaderError, match="5 files with no place") as refusal:
        describe(tmp_path)
    advised = ast.literal_eval(re.search(r"ignore_files=(.*)\.$", str(refusal.value))[1])
    assert advised == ["drafts", "*.csv", "*.json"] and describe(tmp_path, ignore_files=advised) == clean


def test_a_further_mask_of_an_image_is_not_taken_for_an_image(tmp_path, rng):
    for number in range(6):
        save(tmp_path / f"scan ({number}).png", photo(rng))
        save(tmp_path / f"scan ({number})_mask.png", mask(rng))
    save(tmp_path / "scan (4)_mask_1.png", mask(rng))
    with pytest.raises(LoaderError, match=r"masks without an image: scan \(4\)_mask_1"):
        describe(tmp_path)


def test_a_damaged_mask_is_skipped_with_its_image(tmp_path, rng):
    for number in range(6):
        save(tmp_path / f"images/{number}.png", photo(rng))
        save(tmp_path / f"masks/{number}.png", mask(rng))
    broken = write(tmp_path / "masks/2.png", "no image")
    loader = make(tmp_path, skip_corrupt=True, targets="masks")
    assert loader.class_lengths == [0, 0, 5] and list(loader.skipped_files) == [str(broken)]


def test_photographs_in_a_class_named_mask_are_refused_with_the_way_out(tmp_path, rng):
    for name in ("mask", "face"):
        for number in range(4):
            save(tmp_path / f"{name}/{number}.png", photo(rng))
    with pytest.raises(LoaderError, match="format='images'"):
        describe(tmp_path)
    assert describe(tmp_path, format="images").targets == "labels"


def test_masks_are_searched_for_once(tmp_path, rng):
    for number in range(4):
        save(tmp_path / "images" / f"{number}.png", photo(rng))
        save(tmp_path / "masks" / f"{number}.png", mask(rng))
    with mock.patch.object(mask_pairing, "_families", wraps=mask_pairing._families) as search:
        assert describe(tmp_path).targets == "masks"
    assert search.call_count == 1


def test_a_table_beside_its_images_is_read_once(tmp_path, rng):
    for number in range(4):
        save(tmp_path / f"{number}.png", photo(rng))
    (tmp_path / "labels.csv").write_text("file,label\n0.png,a\n1.png,b\n2.png,a\n3.png,b\n")
    with mock.patch.object(delimited, "read", wraps=delimited.read) as read:
        summary = describe(tmp_path)
    assert read.call_count == 1 and summary.targets == "labels"
    assert "labels.csv is divided by commas, and row 1 names its columns." in summary.facts
