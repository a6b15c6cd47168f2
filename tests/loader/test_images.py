import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageCms

from tests.loader.helpers import image_folder, images, make, one_epoch, save
from veles_lite.error import LoaderError
from veles_lite.loader import describe, read_image

RED, WHITE = (255, 0, 0), (255, 255, 255)


def plain(colour=RED, size=(20, 12), mode="RGB"):
    return Image.new(mode, size, colour)


def palette():
    image = plain(1, mode="P")
    image.putpalette([0, 0, 0, *RED])
    return image


def profile_with_red_and_blue_swapped():
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    return profile.replace(b"rXYZ", b"????").replace(b"bXYZ", b"rXYZ").replace(b"????", b"bXYZ")


@pytest.mark.parametrize(
    ("name", "image", "options", "colour"),
    [
        *((f"a.{suffix}", plain(), {}, RED) for suffix in ("jpg", "png", "bmp", "tiff", "webp", "gif")),
        ("cmyk.jpg", plain((0, 255, 255, 0), mode="CMYK"), {}, RED),
        ("cmyk.tiff", plain((0, 255, 255, 0), mode="CMYK"), {}, RED),
        ("lab.tiff", plain().convert("LAB"), {}, RED),
        ("palette.png", palette(), {}, RED),
        ("clear palette.png", palette(), {"transparency": 1}, WHITE),
        ("colour key.png", plain(), {"transparency": RED}, WHITE),
        ("half.png", plain((*RED, 128), mode="RGBA"), {}, (255, 127, 127)),
        ("grey alpha.png", plain((0, 64), mode="LA"), {}, (191,) * 3),
        ("grey.png", plain(90, mode="L"), {}, (90,) * 3),
        ("bits.png", plain(1, mode="1"), {}, WHITE),
        ("deep.png", plain(100 * 257, mode="I;16"), {}, (100,) * 3),
        ("deep dark.png", plain(200, mode="I;16"), {}, (1,) * 3),
        ("deep clear.png", plain(500, mode="I;16"), {"transparency": 500}, WHITE),
        ("big end.tiff", plain(100 * 257, mode="I;16B"), {}, (100,) * 3),
        ("float.tiff", plain(0.4, mode="F"), {}, (102,) * 3),
        ("profile.png", plain((0, 0, 255)), {"icc_profile": profile_with_red_and_blue_swapped()}, RED),
        ("bad profile.jpg", plain(), {"icc_profile": b"nonsense"}, RED),
        ("bad exif.jpg", plain(), {"exif": b"Exif\0\0nonsense"}, RED),
        ("animated.webp", plain(), {"save_all": True, "append_images": [plain(WHITE)]}, RED),
        ("misnamed.jpg", plain(), {"format": "PNG"}, RED),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_every_mode_reads_as_a_viewer_shows_it(tmp_path, name, image, options, colour):
    path = save(tmp_path / name, image, **options)
    pixels, grey = read_image(path), read_image(path, channels=1, size=(3, 4))
    assert (pixels.shape, pixels.dtype, grey.shape) == ((12, 20, 3), np.uint8, (3, 4, 1))
    slack = 8 if name.startswith("lab") else 2
    assert np.abs(pixels - np.array(colour)).max() <= slack
    assert np.abs(grey - np.dot(colour, [0.299, 0.587, 0.114])).max() <= slack


@pytest.mark.parametrize("suffix", ["png", "tiff", "webp"])
@pytest.mark.parametrize(
    ("orientation", "turn"), [(3, lambda a: a[::-1, ::-1]), (6, lambda a: np.rot90(a, -1))]
)
def test_photos_are_turned_upright(tmp_path, suffix, orientation, turn):
    stored, exif = images(1)["x_train"][0], Image.Exif()
    exif[0x0112] = orientation
    path = save(tmp_path / f"cat/a.{suffix}", stored, exif=exif, lossless=True)
    np.testing.assert_array_equal(read_image(path), turn(stored))
    np.testing.assert_array_equal(make(tmp_path).raw_samples([0])[0], turn(stored))


def test_a_large_photo_is_cropped_or_stretched_while_decoding(tmp_path):
    photo = plain(WHITE, (1500, 500))
    photo.paste(RED, (450, 0, 1050, 500))
    path = save(tmp_path / "photo.jpg", photo)
    assert np.abs(read_image(path, size=10) - np.array(RED)).max() <= 8
    assert (read_image(path, size=(4, 10), resize="stretch")[0, [0, 5, 9], 1] > 128).tolist() == [1, 0, 1]


def test_four_channels_keep_alpha(tmp_path):
    path = save(tmp_path / "a.png", plain((*RED, 7), mode="RGBA"))
    assert read_image(path, 4)[0, 0].tolist() == [*RED, 7]


def test_mixed_modes_and_sizes_get_one_shape_and_red_stays_red(tmp_path):
    save(tmp_path / "red/a.png", plain(76, (9, 9), "L"))
    save(tmp_path / "red/b.jpg", plain((0, 255, 255, 0), (300, 200), "CMYK"))
    save(tmp_path / "red/c.png", palette())
    save(tmp_path / "red/d.png", plain((*RED, 255), (5, 70), "RGBA"))
    raw = make(tmp_path).raw_samples(range(4))
    assert raw.shape == (4, 64, 64, 3) and (raw[0] == 76).all() and np.abs(raw[1:] - np.array(RED)).max() <= 2


def test_small_grey_images_of_one_size_stay_as_they_are(tmp_path):
    arrays = images(6, (5, 7))
    raw = make(image_folder(tmp_path, arrays)).raw_samples(range(6))
    np.testing.assert_array_equal(raw[..., 0], arrays["x_train"][[0, 3, 1, 4, 2, 5]])


def test_hidden_and_system_files_are_neither_classes_nor_samples(tmp_path):
    for name in (
        "cat/a.jpg",
        "dog/B.JPG",
        ".ipynb_checkpoints/a.jpg",
        "__MACOSX/cat/a.jpg",
        "dog/more/c.png",
    ):
        save(tmp_path / name, plain())
    for name in ("cat/._a.jpg", "dog/Thumbs.db", ".DS_Store", "README.md", "LICENSE"):
        (tmp_path / name).write_bytes(b"\0\5\26\7")
    (tmp_path / "dog/more/loop").symlink_to(tmp_path / "dog")
    loader = make(tmp_path)
    assert loader.class_names == ["cat", "dog"] and one_epoch(loader)[1].tolist() == [0, 1, 1]


def test_train_val_and_test_folders_and_what_is_left_out(tmp_path):
    for name in ("Train/a/1", "Train/a/2", "Train/b/1", "val/b/1", "test/1", "Train/stray", "extra/c/1"):
        save(tmp_path / f"{name}.png", plain())
    with pytest.raises(LoaderError, match=r"in no train, val or test folder: extra/c/1\.png"):
        make(tmp_path)
    with pytest.raises(LoaderError, match=r"in no class folder.*=\['extra', 'Train/stray.png'\]"):
        make(tmp_path, ignore_files="extra")
    ignored = {"ignore_files": ["extra", "Train/stray.png"]}
    loader = make(tmp_path, validation_ratio=0.5, **ignored)
    assert loader.class_lengths == [0, 1, 3] and [y.tolist() for _, y in loader.batches(1)] == [[1]]
    assert "test is left out" in describe(tmp_path, **ignored).notes[0]
    save(tmp_path / "val/c/1.png", plain())
    with pytest.raises(LoaderError, match="No training sample has the class 'c'"):
        make(tmp_path, **ignored)


@pytest.mark.parametrize("name", ["half.jpg", "empty.png", "phone.heic"])
def test_a_damaged_file_is_named_before_training_or_skipped_on_request(tmp_path, device, name, caplog):
    image_folder(tmp_path, images(6))
    whole = save(tmp_path / ".whole.jpg", images(1, (64, 64, 3))["x_train"][0]).read_bytes()
    broken = tmp_path / "dog" / name
    broken.write_bytes(whole[: len(whole) // 2] if name == "half.jpg" else b"")
    with pytest.raises(LoaderError, match=rf"{name} .*skip_corrupt"):
        make(tmp_path, device, streaming=True)
    loader = make(tmp_path, device, skip_corrupt=True)
    assert loader.skipped_files == [str(broken)] and loader.total_samples == 6
    assert "Skipped 1 unreadable" in caplog.text


@pytest.mark.parametrize("side", [12_000, 2_000_000])
def test_an_image_that_claims_an_absurd_size_is_refused_from_its_header(tmp_path, side, recwarn):
    path = save(tmp_path / "a.png", plain())
    header = b"IHDR" + struct.pack(">2I5B", side, side, 8, 2, 0, 0, 0)
    path.write_bytes(
        path.read_bytes()[:12] + header + struct.pack(">I", zlib.crc32(header)) + path.read_bytes()[33:]
    )
    with pytest.raises(LoaderError, match=r"a\.png claims more than the limit"):
        read_image(path)
    assert not recwarn


def test_an_empty_folder_says_what_was_looked_for(tmp_path):
    with pytest.raises(LoaderError, match=r"holds no data files\. The loader looked for: images; "):
        make(tmp_path)
