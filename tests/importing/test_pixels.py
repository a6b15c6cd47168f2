"""Images are prepared as timm and transformers prepare them, or else the key is refused by name."""

import collections
import dataclasses
import json
import warnings

import numpy as np
import pytest
from PIL import Image, ImageCms

import tests.importing.zoo  # noqa: F401  It makes torchvision importable.
from veles_lite.error import BadFormatError, ConfigError
from veles_lite.importing.configs import read_config
from veles_lite.importing.processors import _CLASSES
from veles_lite.loader import Preprocessing, read_image
from veles_lite.loader.formats import image_decoding
from veles_lite.loader.formats.images import ImageFormat
from veles_lite.sizing import Sizing

#: In levels of 255. What scales with Pillow differs only by float32's rounding.
EXACT = 0.01
#: torchvision scales tensors with coarser weights. This is for the classes that have no twin on Pillow.
TORCHVISION = 2.01


def photo(height, width):
    """Smooth shapes with fine noise, in which any shift or other filter shows."""
    random = np.random.default_rng(height)
    coarse = Image.fromarray(random.integers(30, 226, (7, 9, 3), np.uint8)).resize((width, height))
    return Image.fromarray(
        (np.asarray(coarse) + random.integers(-30, 30, (height, width, 3))).clip(0, 255).astype("B")
    )


PHOTOS = [photo(*size) for size in ((97, 151), (333, 202), (482, 640))]


def levels_off(config, processor, prepare):
    """The largest difference from what `prepare` gives, in levels of 255. Raises any refusal."""
    stated = read_config(config, json.loads(json.dumps(processor)), "It")
    taken = dataclasses.replace(stated.input, shape=(3, *(stated.size or (1, 1))), layout="NCHW")
    settings, shape = taken.loader_settings(), (*taken.size, 3)
    preprocessing = Preprocessing(shape, "uint8", shape, ImageFormat(**settings), taken.pipeline())
    ours = preprocessing.transform([image_decoding.decode(each, preprocessing.reader) for each in PHOTOS])
    theirs = np.stack([np.moveaxis(np.asarray(prepare(each)), 0, -1) for each in PHOTOS])
    return (np.abs(ours - theirs) * taken.std).max() if ours.shape == theirs.shape else np.inf


def off_timm(stated):
    import timm

    transform = timm.data.create_transform(**timm.data.resolve_data_config(pretrained_cfg=stated))
    return levels_off({"architecture": "any", "pretrained_cfg": stated}, {}, transform)


def off_transformers(name, saved):
    """Return the largest pixel difference from each of the library's backends, keyed by its tolerance."""
    import transformers

    def off(cls):
        processor = cls.from_dict(saved)
        return levels_off({}, saved, lambda image: processor(image)["pixel_values"][0])

    saved = saved | {"image_processor_type": name}
    classes = {TORCHVISION: name, EXACT: f"{name}Pil"}
    return {key: off(getattr(transformers, x)) for key, x in classes.items() if hasattr(transformers, x)}


def is_the_librarys(offs):
    """Its two backends differ in their rounding, and in the side on which they pad an odd pixel."""
    return any(off < tolerance for tolerance, off in offs.items())


@pytest.mark.parametrize("mode", ["center", "squash", "border"])
@pytest.mark.parametrize("size", [(32, 32), (48, 21)])
@pytest.mark.parametrize(("fraction", "filter"), [(0.875, "bicubic"), (1.15, "bilinear"), (0.95, "lanczos")])
def test_timms_pixels(mode, size, fraction, filter):
    stated = {"input_size": (3, *size), "crop_mode": mode, "crop_pct": fraction, "interpolation": filter}
    assert off_timm(stated | {"mean": (0.2, 0.4, 0.6)}) < EXACT


@pytest.mark.parametrize(
    ("name", "saved"),
    [
        ("ConvNext", {"size": 48}),
        ("ConvNext", {}),
        ("MobileViT", {"size": 40, "crop_size": 48, "image_mean": [0.5] * 3, "do_normalize": True}),
        ("ViT", {"size": {"height": 24, "width": 40}, "do_rescale": False}),
        ("CLIP", {"size": 35, "crop_size": {"height": 24, "width": 30}}),
        ("EfficientNet", {"size": 24, "rescale_offset": True, "rescale_factor": 1 / 127.5}),
        ("PoolFormer", {"size": {"height": 32, "width": 32}, "crop_size": 32}),
    ],
)
def test_transformers_pixels(name, saved):
    assert is_the_librarys(off_transformers(f"{name}ImageProcessor", saved))


@pytest.mark.parametrize(
    ("config", "processor", "key"),
    [
        ({}, {"image_processor_type": "DonutImageProcessor"}, "image_processor_type='DonutImageProcessor'"),
        ({}, {"feature_extractor_type": "DetrFeatureExtractor"}, "feature_extractor_type"),
        ({"model_type": "detr"}, {"size": 8}, "model_type='detr'"),
        ({"model_type": "vit"}, {"do_sharpen": True}, "do_sharpen=True"),
        ({"model_type": "vit"}, {"do_flip_channel_order": True}, "do_flip_channel_order"),
        ({"model_type": "vit"}, {"do_resize": False}, "do_resize=False"),
        ({"model_type": "vit"}, {"auto_map": {"AutoImageProcessor": "own.Processor"}}, "auto_map"),
        ({"model_type": "clip"}, {"do_center_crop": False}, "do_center_crop=False"),
        ({"model_type": "dpt"}, {"keep_aspect_ratio": True}, "keep_aspect_ratio"),
        ({"model_type": "llava"}, {"do_pad": True}, "do_pad"),
        (
            {"architecture": "a", "pretrained_cfg": {"input_size": [3, 8, 8], "crop_mode": "x"}},
            {},
            "crop_mode",
        ),
        ({"architecture": "a", "pretrained_cfg": {"crop_border_pixels": 4}}, {}, "crop_border_pixels=4"),
    ],
)
def test_what_is_not_carried_out_is_refused_by_its_key(config, processor, key):
    with pytest.raises(BadFormatError, match=key):
        read_config(config, processor, "It").input.pipeline()


def test_a_jpeg_is_read_at_full_size_and_without_its_colour_profile(tmp_path):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = profile.replace(b"rXYZ", b"....").replace(b"bXYZ", b"rXYZ").replace(b"....", b"bXYZ")
    PHOTOS[2].save(path := tmp_path / "photo.jpg", icc_profile=swapped)
    with Image.open(path) as image:
        expected = np.asarray(image.resize((20, 16), Image.Resampling.BILINEAR))
    assert np.array_equal(read_image(path, resize=Sizing((16, 20), (16, 20))), expected)
    assert not np.array_equal(read_image(path, size=(16, 20), resize="stretch"), expected)


@pytest.mark.parametrize("orientation", [1, 6])
def test_the_shortcuts_for_huge_and_for_thin_images_keep_the_pixels(orientation, tmp_path, monkeypatch):
    (exif := Image.Exif())[0x0112] = orientation
    PHOTOS[2].save(path := tmp_path / "photo.png", exif=exif)
    sizing = Sizing((12, 12), (15, 15), "shortest_edge", "bicubic")
    expected = read_image(path, resize=sizing).astype(int)
    for limit in (
        "veles_lite.sizing._MOST_SCALED_PIXELS",
        "veles_lite.loader.formats.image_decoding._LARGE_PIXELS",
    ):
        monkeypatch.setattr(limit, 50)
        assert np.abs(read_image(path, resize=sizing) - expected).max() <= 2
    assert read_image(Image.new("RGB", (2_000_000, 1)), resize=sizing.at((224, 224))).shape == (224, 224, 3)


@pytest.mark.parametrize("fit", ["stretch", "shortest_edge", "cover", "contain"])
def test_the_region_maps_the_result_back_to_the_image(fit):
    pixels = np.zeros((90, 200), np.uint8)
    pixels[30:50, 90:120] = 255
    sizing = Sizing((60, 80), (66, 88), fit)
    rows, columns = np.nonzero(np.asarray(sizing.apply(Image.fromarray(pixels))) > 127)
    top, left, bottom, right = sizing.region(pixels.shape)
    assert top + (rows.mean() + 0.5) * (bottom - top) / 60 == pytest.approx(40, abs=1.2)
    assert left + (columns.mean() + 0.5) * (right - left) / 80 == pytest.approx(105, abs=1.2)


@pytest.mark.parametrize("fields", [{"size": (0, 8)}, {"scaled": (8, 10**9)}, {"fit": "?"}, {"fill": (300,)}])
def test_an_impossible_sizing(fields):
    with pytest.raises(ConfigError, match=next(iter(fields))):
        Sizing(**{"size": (8, 8), "scaled": (8, 8)} | fields)


@pytest.mark.full
def test_every_preprocessing_of_timm():
    import timm

    keys = ("input_size", "interpolation", "crop_pct", "crop_mode", "mean", "std")
    configs = [timm.get_pretrained_cfg(name).to_dict() for name in timm.list_pretrained()]
    assert not any(
        read_config({"architecture": "a", "pretrained_cfg": x}, {}, "It").input.refusal for x in configs
    )
    distinct = {str([each[key] for key in keys]): each for each in configs}
    worst = max(map(off_timm, distinct.values()))
    print(f"{len(configs)} configs, {len(distinct)} distinct, at most {worst:.4f} levels off")
    assert len(distinct) > 50 and worst < EXACT


#: Each is tried alone on each class that is carried out.
VARIATIONS = [
    *(
        {"size": size}
        for size in (52, {"shortest_edge": 52}, {"height": 44, "width": 60}, {"height": 40, "width": 40})
    ),
    *({"size": 52, "do_center_crop": True, "crop_size": size} for size in (40, {"height": 30, "width": 45})),
    *({"resample": number} for number in range(4)),
    *(
        {key: value}
        for key in ("do_center_crop", "do_normalize", "do_rescale", "do_pad")
        for value in (True, False)
    ),
    {"image_mean": [0.1, 0.2, 0.3], "image_std": [0.3, 0.4, 0.5], "rescale_factor": 0.01},
]


@pytest.mark.full
def test_every_image_processor_of_transformers():
    import transformers

    counts, worst = collections.Counter(), collections.defaultdict(float)
    for name in (each for each in dir(transformers) if each.endswith("ImageProcessor")):
        try:
            with warnings.catch_warnings(action="ignore"):
                saved = json.loads(getattr(transformers, name)().to_json_string())
        except Exception:
            counts["not constructible"] += 1
            continue
        if refusal := read_config({}, saved, "It").input.refusal:
            assert f"image_processor_type='{saved['image_processor_type']}'" in refusal
            counts["refused"] += 1
            continue
        offs = off_transformers(name, saved)
        assert is_the_librarys(offs) and off_transformers(name, {}) == offs, name
        tolerance = min(key for key, off in offs.items() if off < key)
        counts[f"within {tolerance} levels"] += 1
        worst[tolerance] = max(worst[tolerance], offs[tolerance])
        worst["torchvision"] = max(worst["torchvision"], offs[TORCHVISION])
    print(dict(counts), dict(worst))
    assert counts.total() - counts["refused"] - counts["not constructible"] == len(_CLASSES)


@pytest.mark.full
@pytest.mark.parametrize("short_name", _CLASSES)
def test_every_key_of_the_processors_that_are_carried_out(short_name):
    import transformers
    from transformers.models.auto.image_processing_auto import IMAGE_PROCESSOR_MAPPING_NAMES

    name, faults = f"{short_name}ImageProcessor", []
    for model_type in _CLASSES[short_name].model_types.split():
        assert name in IMAGE_PROCESSOR_MAPPING_NAMES[model_type].values()
    for variation in VARIATIONS:
        if variation == {"resample": 0} and not hasattr(transformers, f"{name}Pil"):
            continue  # Where a pixel lies midway between two, Pillow and torchvision take different ones.
        try:
            getattr(transformers, name).from_dict(variation)(PHOTOS[0])
        except Exception:
            continue  # The library itself does not take it.
        if refusal := read_config({}, variation | {"image_processor_type": name}, "It").input.refusal:
            assert any(f"{key}=" in refusal for key in variation)
        elif not is_the_librarys(offs := off_transformers(name, variation)):
            faults.append((variation, offs))
    assert not faults


@pytest.mark.parametrize("orientation", [1, 3, 6])
@pytest.mark.parametrize(
    ("size", "side", "is_drafted"),
    [((480, 640), 30, True), ((480, 640), 120, True), ((480, 640), 121, False), ((481, 640), 30, False)],
)
def test_a_draft_keeps_each_pixel_in_its_place(size, side, is_drafted, orientation, tmp_path):
    (exif := Image.Exif())[0x0112] = orientation
    photo(*size).save(path := tmp_path / "photo.jpg", exif=exif, quality=95, subsampling=0)
    sizing = Sizing((side - 3, side - 4), (side, side), "shortest_edge", "bicubic")
    exact, drafted = (read_image(path, resize=dataclasses.replace(sizing, draft=x)) for x in (False, True))
    off = np.abs(drafted.astype(int) - exact)
    assert off.any() == is_drafted and off.mean() < 1 and off.max() < 8
