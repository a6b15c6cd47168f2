"""Folders of images and masks, as people save them."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.support import device_for
from tests.tasks.folders import COLOURS, SAVERS, write_masks
from veles_lite.error import LoaderError
from veles_lite.loader import TEST, TRAIN, ArrayLoader, FileLoader, describe, pack
from veles_lite.tasks.masks import class_colours


def loader_of(path, device=None, **settings):
    settings = {"targets": "masks", "validation_ratio": 0, "shuffle_limit": 0} | settings
    loader = FileLoader(None, data_path=path, **settings)
    loader.initialize(device=device or device_for("numpy"))
    return loader


def served(loader, part=TRAIN):
    return np.concatenate([masks[..., 0].copy() for _, masks in loader.batches(part)])


@pytest.mark.parametrize("kind", SAVERS)
def test_every_kind_of_mask_gives_the_same_classes(tmp_path, kind):
    masks = write_masks(tmp_path, kind)
    summary, got = describe(tmp_path), served(loader_of(tmp_path))
    assert summary.targets == "masks" and not summary.notes
    assert (got != masks).mean() <= (0.01 if kind == "jpeg" else 0)


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("images/{part}/{n}.png", "masks/{part}/{n}.png"),
        ("{part}/imgs/cell {n}.png", "{part}/Ground Truth/cell {n}_mask.png"),
        ("{part}/{n}.png", "{part}_masks/{n}.gif"),
        ("set/{part}_images/img_{n}.png", "set/{part}_labels/mask_{n}.tif"),
        ("JPEGImages/{part}/{n}.png", "SegmentationClass/{part}/{n}.png"),
    ],
)
def test_layouts(tmp_path, image, mask):
    train = write_masks(
        tmp_path, image=image.replace("{part}", "train"), mask=mask.replace("{part}", "train")
    )
    test = write_masks(
        tmp_path,
        count=3,
        seed=1,
        image=image.replace("{part}", "test"),
        mask=mask.replace("{part}", "test"),
    )
    loader = loader_of(tmp_path)
    assert np.array_equal(served(loader), train) and np.array_equal(served(loader, TEST), test)


def test_classes_with_mask_in_their_names_stay_classes(tmp_path):
    write_masks(tmp_path, image="with_mask/{n}.png", mask=".unused/{n}.png")
    write_masks(tmp_path, image="without_mask/{n}.png", mask=".unused/{n}.png")
    assert describe(tmp_path).targets == "labels"


def test_masks_resize_by_nearest_neighbour(tmp_path):
    masks = write_masks(tmp_path, "colour")
    expected = [np.asarray(Image.fromarray(mask).resize((9, 31), Image.Resampling.NEAREST)) for mask in masks]
    assert np.array_equal(served(loader_of(tmp_path, image_size=(31, 9))), expected)


def test_255_is_unlabelled_beside_class_numbers_unless_told(tmp_path):
    write_masks(tmp_path, "indexed")
    mask = np.array(Image.open(tmp_path / "masks/0.png"))
    mask[0] = 255
    Image.fromarray(mask).save(tmp_path / "masks/0.png")
    assert any("Pixels of 255 are unlabelled" in fact for fact in describe(tmp_path).facts)
    assert np.array_equal(served(loader := loader_of(tmp_path))[0], mask) and loader.class_names == [
        "0",
        "1",
        "2",
    ]
    assert loader_of(tmp_path, ignore_label=False).class_names == ["0", "1", "2", "255"]


def test_overlays_keep_the_colours_of_colour_masks(tmp_path):
    write_masks(tmp_path, "colour")
    names = loader_of(tmp_path).class_names
    assert np.array_equal(class_colours(names), COLOURS)
    assert len(np.unique(class_colours(["#000000", "cat", "dog"]), axis=0)) == 3


def test_a_colour_can_be_unlabelled(tmp_path):
    masks = write_masks(tmp_path, "colour")
    assert np.array_equal(
        served(loader_of(tmp_path, ignore_label=COLOURS[2].tolist())), np.where(masks == 2, 255, masks)
    )


def test_a_pack_serves_the_same_masks(tmp_path):
    masks = write_masks(tmp_path / "data", "palette")
    pack(tmp_path / "data", tmp_path / "pack")
    assert describe(tmp_path / "pack").targets == "masks"
    assert np.array_equal(served(loader_of(tmp_path / "pack")), masks)


@pytest.mark.kernels
@pytest.mark.parametrize(
    "pipeline",
    [
        [{"type": "random_translate", "padding": 3}, "random_horizontal_flip"],
        [{"type": "resize", "size": (32, 24)}, {"type": "center_crop", "size": 20}],
        [{"type": "random_resized_crop", "size": 24, "scale": (0.3, 0.9)}],
    ],
)
def test_masks_move_with_their_images_and_are_never_mixed(device, rng, pipeline):
    masks = rng.choice([0, 1, 3], (5, 2, 2)).repeat(8, 1).repeat(6, 2)
    arrays = {"x_train": (40 + 50 * masks).astype(np.uint8), "y_train": masks}
    loader = ArrayLoader(None, arrays=arrays, targets="masks", pipeline=pipeline, validation_ratio=0)
    loader.initialize(device=device)
    ((images, served),) = ((x.copy(), y.copy()) for x, y in loader)
    shown = np.where(images == 0, 255, (images * 255 - 40) / 50)
    is_pure = np.isin(shown.round(3), [0, 3, 255])
    assert set(np.unique(served)) <= {0, 1, 3, 255} and is_pure.mean() > 0.3
    assert np.array_equal(served[is_pure], shown[is_pure].round())
    assert np.abs(served - shown).max() <= 2.3  # Where four classes meet.


def resave(path, change):
    Image.fromarray(change(np.array(Image.open(path)))).save(path)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (Path.unlink, r"1 image has no mask: .*images.3\.png"),
        (
            lambda path: resave(path, lambda mask: mask[1:]),
            r"masks.3\.png is 15 x 20 pixels, and its image .* 16 x 20",
        ),
        (lambda path: path.write_bytes(b"junk"), r"masks.3\.png is damaged"),
        (lambda path: path.with_suffix(".bmp").write_bytes(path.read_bytes()), r"3\.png has several masks"),
        (lambda path: resave(path, lambda mask: mask // 255), r"of 0 and 1, as .*3\.png"),
        (
            lambda path: resave(
                path, lambda mask: np.random.default_rng(0).integers(0, 255, (*mask.shape, 3), np.uint8)
            ),
            r"masks.3\.png has 320 different values",
        ),
    ],
)
def test_a_bad_mask_is_named(tmp_path, spoil, cause):
    write_masks(tmp_path)
    spoil(tmp_path / "masks/3.png")
    with pytest.raises(LoaderError, match=cause):
        describe(tmp_path)


def test_what_is_left_out_is_said(tmp_path):
    masks = write_masks(tmp_path, image="train/images/{n}.png", mask="train/masks/{n}.png")
    write_masks(tmp_path, image="test/images/{n}.png", mask="train/masks/spare{n}.png", count=2)
    (tmp_path / "train/masks/0.png").write_bytes(b"junk")
    (tmp_path / "train/images/1.png").write_bytes(b"junk")
    with pytest.raises(LoaderError, match="2 files of masks without an image"):
        describe(tmp_path, skip_corrupt=True)
    settings = {"skip_corrupt": True, "ignore_files": "spare*"}
    notes = " ".join(describe(tmp_path, **settings).notes)
    assert all(text in notes for text in ("for testing have no masks", "0.png", "1.png"))
    assert np.array_equal(served(loader_of(tmp_path, **settings)), masks[2:])
