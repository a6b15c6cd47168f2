"""Reads the saved settings of an image processor of transformers, without importing that library.

A saved processor may leave out the defaults of its class, so only the classes that are listed here are read.
The result is an `Input`, which says how to resize and normalise images.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from veles_lite.signature import Input
from veles_lite.sizing import FILTERS, Fit, Size, Sizing

#: Pillow's numbers for its filters.
_LANCZOS, _BILINEAR, _BICUBIC = 1, 2, 3
_MEAN_AND_STD_05 = {"image_mean": 0.5, "image_std": 0.5}
_IMAGENET = {"image_mean": (0.485, 0.456, 0.406), "image_std": (0.229, 0.224, 0.225)}
_REVERSED_IMAGENET = {key: values[::-1] for key, values in _IMAGENET.items()}
_CLIP = {"image_mean": (0.48145466, 0.4578275, 0.40821073), "image_std": (0.26862954, 0.26130258, 0.27577711)}
#: The keys that every class has, with their defaults unless the class has its own.
_COMMON: dict[str, Any] = {
    **{"do_resize": True, "size": None, "default_to_square": True, "resample": _BILINEAR},
    **{"do_center_crop": False, "crop_size": None, "do_rescale": True, "rescale_factor": 1 / 255},
    **{"do_normalize": True, "image_mean": None, "image_std": None},
}
#: These keys are about labels, tensors or the file itself, and change no pixel of an image.
_IGNORED = (
    *("image_processor_type", "feature_extractor_type", "processor_class", "_processor_class"),
    *("_valid_processor_keys", "do_convert_rgb", "do_reduce_labels", "reduce_labels", "mask_size"),
    *("do_convert_annotations", "format", "device", "disable_grouping", "return_tensors", "image_seq_length"),
)
#: These keys change nothing as long as they have these values.
_NEUTRAL = {"data_format": "channels_first", "ensure_multiple_of": 1, "size_divisor": 1}
#: From this size on, ConvNeXt's processor stretches an image, and crops nothing.
_UNCROPPED_SIZE = 384
#: A larger size is taken for a count of pixels, which some processors store under the same keys.
_LARGEST_LIKELY_SIDE = 3000


class _Processor(NamedTuple):
    """What is known about one class of image processor."""

    defaults: dict[str, Any]
    #: The model types, separated by spaces, that get this class if the file names no processor.
    model_types: str
    #: Keys that its files hold, and that the class does not read.
    unread: tuple[str, ...] = ()


def _square(side: int, resample: int, statistics: dict[str, Any], **more: Any) -> dict[str, Any]:
    """Return the defaults of a processor that stretches images to `side` x `side`."""
    return {"size": {"height": side, "width": side}, "resample": resample, **statistics, **more}


def _cropped(edge: int, side: int, resample: int, statistics: dict[str, Any], **more: Any) -> dict[str, Any]:
    """Return the defaults of a processor that scales the shorter edge to `edge`, and crops to `side`."""
    sizes = {"size": {"shortest_edge": edge}, "default_to_square": False, "crop_size": side}
    return {**sizes, "do_center_crop": True, "resample": resample, **statistics, **more}


_CLASSES = {
    "Beit": _Processor(_square(224, _BICUBIC, _MEAN_AND_STD_05, crop_size=224), "beit data2vec-vision"),
    "Bit": _Processor(_cropped(224, 224, _BICUBIC, _CLIP), "bit dinov2 focalnet hiera pixio"),
    "Blip": _Processor(_square(384, _BICUBIC, _CLIP), "blip blip-2 instructblip"),
    "Chameleon": _Processor(
        _cropped(512, 512, _LANCZOS, {"image_mean": 1, "image_std": 1}, rescale_factor=0.0078), "chameleon"
    ),
    "ChineseCLIP": _Processor(_cropped(224, 224, _BICUBIC, _CLIP), "chinese_clip"),
    "CLIP": _Processor(
        _cropped(224, 224, _BICUBIC, _CLIP),
        "clip aimv2 aimv2_vision_model altclip git groupvit metaclip_2 mlcd",
    ),
    "ConvNext": _Processor(
        _cropped(384, 384, _BICUBIC, _MEAN_AND_STD_05, do_center_crop=False, crop_pct=224 / 256),
        "convnext convnextv2 cvt regnet resnet",
    ),
    "DeiT": _Processor(_square(256, _BICUBIC, _MEAN_AND_STD_05, do_center_crop=True, crop_size=224), "deit"),
    "DINOv3ViT": _Processor(_square(224, _BILINEAR, _IMAGENET), "dinov3_vit"),
    "DPT": _Processor(_square(384, _BICUBIC, _MEAN_AND_STD_05), "dpt depth_anything"),
    "EfficientNet": _Processor(
        _square(346, _BICUBIC, _MEAN_AND_STD_05, crop_size=289, rescale_offset=False, include_top=True),
        "efficientnet align",
    ),
    "Levit": _Processor(_cropped(224, 224, _BICUBIC, _IMAGENET), "levit"),
    "Llava": _Processor(_cropped(224, 224, _BICUBIC, _CLIP), "llava"),
    "MobileNetV1": _Processor(_cropped(256, 224, _BILINEAR, _MEAN_AND_STD_05), "mobilenet_v1"),
    "MobileNetV2": _Processor(_cropped(256, 224, _BILINEAR, _MEAN_AND_STD_05), "mobilenet_v2"),
    "MobileViT": _Processor(
        _cropped(224, 256, _BICUBIC, {}, do_normalize=False, do_flip_channel_order=True),
        "mobilevit mobilevitv2",
        unread=("do_normalize", "do_flip_channels"),
    ),
    "OwlViT": _Processor(_square(768, _BICUBIC, _CLIP, crop_size=768), "owlvit"),
    "PoolFormer": _Processor(_cropped(224, 224, _BICUBIC, _IMAGENET, crop_pct=0.9), "poolformer"),
    "PPChart2Table": _Processor(_square(1024, _BICUBIC, _CLIP), "pp_chart2table"),
    "PPLCNet": _Processor(
        _square(256, _BILINEAR, _REVERSED_IMAGENET, do_center_crop=True, crop_size=224, resize_short=256),
        "pp_lcnet",
    ),
    "Pvt": _Processor(_square(224, _BICUBIC, _IMAGENET), "pvt pvt_v2"),
    "RTDetr": _Processor(
        _square(640, _BILINEAR, _IMAGENET, default_to_square=False, do_normalize=False),
        "rt_detr",
        unread=("do_center_crop",),
    ),
    "Sam2": _Processor(_square(1024, _BILINEAR, _IMAGENET), "sam2"),
    "Sam3": _Processor(_square(1008, _BILINEAR, _MEAN_AND_STD_05), "sam3"),
    "Sapiens2": _Processor(
        {"size": {"height": 1024, "width": 768}, "crop_size": 224, **_IMAGENET},
        "sapiens2",
        unread=("keypoint_heatmap_downscale_factor", "keypoint_heatmap_sigma"),
    ),
    "Segformer": _Processor(
        _square(512, _BILINEAR, _IMAGENET), "segformer upernet", unread=("do_center_crop",)
    ),
    "Siglip": _Processor(_square(224, _BICUBIC, _MEAN_AND_STD_05, default_to_square=False), "siglip"),
    "Tipsv2": _Processor(_square(448, _BILINEAR, {}, do_normalize=False), "tipsv2"),
    "Tipsv2Dpt": _Processor(_square(448, _BILINEAR, {}, do_normalize=False), "tipsv2_dpt"),
    "ViT": _Processor(
        _square(224, _BILINEAR, _MEAN_AND_STD_05),
        "vit clipseg dinat ijepa swiftformer swin swinv2 vit_mae vit_msn",
    ),
}
#: A file that names neither a processor nor a model type gets no class's defaults.
_NO_CLASS = _Processor({}, "")


class UnsupportedPreprocessing(Exception):
    """The config asks for unsupported preprocessing. The message gives the keys and their values."""

    def __init__(self, settings: Mapping[str, Any], *keys: str) -> None:
        super().__init__(", ".join(f"{key!s:.60}={settings.get(key)!r:.80}" for key in keys))


def input_of(processor: Mapping[str, Any], model_type: Any, channels: int) -> Input:
    """Return how the image `processor`, given as its saved settings, prepares a model's input."""
    name = _class_name(processor, model_type)
    defaults, _, unread = _CLASSES.get(name, _NO_CLASS)
    given = {key: value for key, value in processor.items() if value is not None and key not in unread}
    known = _COMMON | defaults
    unknown = [
        key for key in given if key not in (*known, *_IGNORED) and given[key] != _NEUTRAL.get(key, False)
    ]
    if unknown:
        raise UnsupportedPreprocessing(given, *unknown)
    settings = known | given
    if name == "PPLCNet" and processor.get("resize_short", True) is None:  # None overrides the default.
        raise UnsupportedPreprocessing(processor, "resize_short")
    if name == "DINOv3ViT" and settings["resample"] != _BILINEAR:  # It scales floats, which may overshoot.
        raise UnsupportedPreprocessing(settings, "resample")
    is_reversed = settings.get("do_flip_channel_order") and channels > 1
    statistics = _statistics(settings, channels)
    if name == "PPLCNet":  # It always reverses the channels, and only after it has normalised them.
        is_reversed, statistics = True, {key: values[::-1] for key, values in statistics.items()}
    return Input(resize=_sizing(name, settings), channel_order="BGR" if is_reversed else "RGB", **statistics)


def likely_size(processor: Mapping[str, Any]) -> Size | None:
    """Guess the image size at which to import a model whose processor is not supported."""
    is_cropped = processor.get("crop_size") and processor.get("do_center_crop", True)
    size = _size_dict(processor.get("crop_size" if is_cropped else "size"), is_square=True)
    height, width = (size.get(side, size.get("shortest_edge", 0)) for side in ("height", "width"))
    return (height, width) if 0 < min(height, width) <= max(height, width) <= _LARGEST_LIKELY_SIDE else None


def _class_name(processor: Mapping[str, Any], model_type: Any) -> str:
    for key in ("image_processor_type", "feature_extractor_type"):
        if processor.get(key):
            name = re.sub(r"(ImageProcessor|FeatureExtractor)(Fast|Pil)?$", "", processor[key])
            if name not in _CLASSES:
                raise UnsupportedPreprocessing(processor, key)
            return name
    names = [name for name, each in _CLASSES.items() if model_type in each.model_types.split()]
    if model_type and not names:
        raise UnsupportedPreprocessing({"model_type": model_type}, "image_processor_type", "model_type")
    return names[0] if names else ""


def _size_dict(given: Any, is_square: bool) -> dict[str, int]:
    """Return a size as a dict. One number is the side of a square, or else the shorter edge."""
    if isinstance(given, Mapping):
        return {key: value for key, value in given.items() if value is not None}
    if isinstance(given, list | tuple):
        return dict(zip(("height", "width"), given, strict=True))
    if given is None:
        return {}
    return {"height": given, "width": given} if is_square else {"shortest_edge": given}


def _sizing(name: str, settings: Mapping[str, Any]) -> Sizing | None:
    """Return how the processor class `name` scales and crops images, or None if it has no size."""
    if not settings["do_resize"]:
        raise UnsupportedPreprocessing(settings, "do_resize")
    if not (size := _size_dict(settings["size"], settings["default_to_square"])):
        return None
    if set(size) not in ({"shortest_edge"}, {"height", "width"}):
        raise UnsupportedPreprocessing(settings, "size")
    edge = size.get("shortest_edge")
    scaled = (edge, edge) if edge else (size["height"], size["width"])
    # `result` is the final size. It stays None while it depends on the image's proportions.
    keeps_proportions, result = bool(edge), None if edge else scaled
    if name == "ConvNext" and edge:
        keeps_proportions, result = edge < _UNCROPPED_SIZE, scaled
        scaled = (int(edge / settings["crop_pct"]),) * 2 if keeps_proportions else scaled
    elif name == "Levit" and edge:
        scaled = (int(256 / 224 * edge),) * 2
    elif name == "PoolFormer":
        scaled = int(scaled[0] / settings["crop_pct"]), int(scaled[1] / settings["crop_pct"])
        keeps_proportions = bool(edge) or size["height"] == size["width"]
        result = None if keeps_proportions else scaled
    elif name == "PPLCNet":
        scaled, keeps_proportions, result = (settings["resize_short"],) * 2, True, None
    if settings["do_center_crop"]:
        crop = _size_dict(settings["crop_size"], is_square=True)
        if set(crop) != {"height", "width"}:
            raise UnsupportedPreprocessing(settings, "crop_size")
        if name == "ConvNext" and result != (crop["height"], crop["width"]):  # That would be a second crop.
            raise UnsupportedPreprocessing(settings, "do_center_crop")
        result = crop["height"], crop["width"]
    if result is None:  # Each image would keep its own proportions, and a net has one size.
        raise UnsupportedPreprocessing(settings, "size", "do_center_crop")
    if settings["resample"] not in range(len(FILTERS)):
        raise UnsupportedPreprocessing(settings, "resample")
    fit: Fit = "cover" if name == "PPLCNet" else "shortest_edge"
    return Sizing(
        result,
        scaled=scaled,
        fit=fit if keeps_proportions else "stretch",
        filter=FILTERS[settings["resample"]],
    )


def _statistics(settings: Mapping[str, Any], channels: int) -> dict[str, Any]:
    """Return one mean and deviation, on the scale 0 to 255, that replace the rescaling and normalising."""
    mean, std = (settings["image_mean"], settings["image_std"]) if settings["do_normalize"] else (0, 1)
    if mean is None or std is None:
        return {}
    mean, std, scale = np.array(mean, float), np.array(std, float), 1
    if settings["do_rescale"]:
        scale = settings["rescale_factor"]
        if settings.get("rescale_offset"):  # It subtracts 1 after rescaling.
            mean = mean + 1
    if settings.get("include_top"):  # EfficientNet's processor divides a second time.
        std = std * settings["image_std"]
    return {"mean": per_channel(mean / scale, channels), "std": per_channel(std / scale, channels)}


def per_channel(values: np.ndarray, channels: int) -> np.ndarray:
    """Return a value for each channel, rounded to remove floating-point noise."""
    return np.broadcast_to(np.round(values, 10), channels)
