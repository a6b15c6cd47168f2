"""What the configs of timm and of transformers say of a model's pictures."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from veles_lite.error import BadFormatError

#: By Pillow's numbers.
_INTERPOLATIONS = ("nearest", "lanczos", "bilinear", "bicubic", "box", "hamming")
#: From this size on, transformers' ConvNeXt processor, which its ResNets use too, crops nothing.
_UNCROPPED_SIZE = 384
_LARGEST_SIZE = 2**13


def pictures_of(
    config: Mapping[str, Any], processor: Mapping[str, Any], label: str
) -> tuple[dict[str, Any], int]:
    """`Source.pictures`, and the number of channels."""
    try:
        is_timm = "architecture" in config
        found, channels = _of_timm(config) if is_timm else _of_transformers(config, processor)
        found = {name: value for name, value in found.items() if value is not None}
        for name in {"mean", "std"} & set(found):
            found[name] = tuple(np.broadcast_to(np.array(found[name], float), _size(channels)).tolist())
        if not all(map(math.isfinite, found.get("mean", ()))) or not all(x > 0 for x in found.get("std", ())):
            raise ValueError("the mean or the deviation is impossible")
        return found, _size(channels)
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise BadFormatError(
            f"The config of {label} does not make sense of its pictures: {error!s:.200}."
        ) from None


def example_for(size: tuple[int, int] | None, channels: int) -> np.ndarray | None:
    return None if size is None else np.zeros((1, channels, *size), np.float32)


def _of_timm(config: Mapping[str, Any]) -> tuple[dict[str, Any], Any]:
    stated = config.get("pretrained_cfg", config)
    channels, *size = stated.get("input_size") or [3]
    names = config.get("label_names", config.get("labels"))
    return {
        "size": _sizes(size or None),
        "mean": stated.get("mean"),
        "std": stated.get("std"),
        "crop_fraction": stated.get("crop_pct") and float(stated["crop_pct"]),
        "interpolation": stated.get("interpolation") and str(stated["interpolation"]),
        "class_names": _class_names(names),
    }, channels


def _of_transformers(config: Mapping[str, Any], processor: Mapping[str, Any]) -> tuple[dict[str, Any], Any]:
    vision = config.get("vision_config") or config
    size, fraction = _sizes(processor.get("size")), processor.get("crop_pct")
    if processor.get("crop_size") and processor.get("do_center_crop", True):
        whole, size = size, _sizes(processor["crop_size"])
        fraction = min(size) / min(whole) if whole and size else None
    elif fraction and size and min(size) >= _UNCROPPED_SIZE:
        fraction = 1
    found = {
        "size": size or _sizes(vision.get("image_size")),
        "crop_fraction": fraction and float(fraction),
        "interpolation": _INTERPOLATIONS[processor["resample"]] if "resample" in processor else None,
        "class_names": _class_names(config.get("id2label")),
    }
    mean, std = processor.get("image_mean"), processor.get("image_std")
    if not processor.get("do_normalize", True):
        mean, std = 0, 1
    if mean is not None and std is not None:
        scale = 255 * (processor.get("rescale_factor", 1 / 255) if processor.get("do_rescale", True) else 1)
        mean, std = np.add(mean, bool(processor.get("rescale_offset"))), np.asarray(std)
        if processor.get("include_top") and processor.get("do_normalize", True):
            std = std * std  # EfficientNet's processor divides twice.
        found |= {"mean": np.round(mean / scale, 12), "std": np.round(std / scale, 12)}
    return found, vision.get("num_channels", 3)


def _sizes(stated: Any) -> tuple[int, int] | None:
    if isinstance(stated, Mapping):
        stated = (stated["height"], stated["width"]) if stated.get("height") else stated.get("shortest_edge")
    if stated is None:
        return None
    height, width = stated if isinstance(stated, list | tuple) else (stated, stated)
    return _size(height), _size(width)


def _size(stated: Any) -> int:
    if not isinstance(stated, int) or not 0 < stated <= _LARGEST_SIZE:
        raise ValueError(f"a size is from 1 to {_LARGEST_SIZE}, not {stated!r}")
    return stated


def _class_names(stated: Any) -> tuple[str, ...] | None:
    """None unless each class from 0 on has one."""
    if isinstance(stated, Mapping):
        stated = [stated.get(str(number), stated.get(number)) for number in range(len(stated))]
    return tuple(map(str, stated)) if stated and None not in stated else None
