"""Reading the configs of timm and transformers, for what they say about a model's inputs and outputs."""

from __future__ import annotations

import dataclasses
import importlib.util
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from veles_lite.error import BadFormatError
from veles_lite.importing import processors
from veles_lite.importing.processors import UnsupportedPreprocessing, per_channel
from veles_lite.signature import Input, Meaning
from veles_lite.sizing import FILTERS, Fit, Size, Sizing

_LARGEST_SIZE = 2**13
_PROBLEM_TYPES: dict[str, Meaning] = {
    "single_label_classification": "logits",
    "multi_label_classification": "independent_logits",
    "regression": "numbers",
}
#: The keys of timm's ``pretrained_cfg`` that we follow, with timm's defaults.
_TIMM_DEFAULTS = {
    "input_size": None,
    "interpolation": "bicubic",
    "crop_pct": 0.875,
    "crop_mode": "center",
    "mean": (0.485, 0.456, 0.406),
    "std": (0.229, 0.224, 0.225),
}
#: Its other keys, which describe the weights or an optional larger test size, and can be ignored.
_TIMM_IGNORED = (
    *("url", "file", "state_dict", "hf_hub_id", "hf_hub_filename", "source", "architecture", "tag"),
    *("custom_load", "test_input_size", "min_input_size", "fixed_input_size", "test_crop_pct", "num_classes"),
    *("label_offset", "label_names", "label_descriptions", "pool_size", "test_pool_size", "first_conv"),
    *("classifier", "license", "description", "origin_url", "paper_name", "paper_ids", "notes"),
)
#: The suffix of timm's list of classes for each subset of ImageNet, which its number of classes identifies.
_IMAGENET_LISTS = {
    1000: "",
    11221: "21k_miil",
    11821: "12k",
    21841: "22k",
    21842: "22k_ms",
    21843: "21k_goog",
}


@dataclasses.dataclass(frozen=True)
class ModelConfig:
    """What a model's config says about its input images and its outputs."""

    input: Input = dataclasses.field(default_factory=Input)
    size: Size | None = None
    channels: int = 3
    #: The meaning of the main output, if the model gives class scores.
    meaning: Meaning | None = None
    #: False for a backbone, and None where only the net can tell.
    has_head: bool | None = False
    class_count: int | None = None
    class_names: tuple[str, ...] | None = None

    def example(self) -> np.ndarray | None:
        """Return a batch of one blank image of the model's size, or None if the size is not given."""
        return None if self.size is None else np.zeros((1, self.channels, *self.size), np.float32)


def read_config(config: Mapping[str, Any], processor: Mapping[str, Any], label: str) -> ModelConfig:
    """Read a ``config.json`` and the settings of its image processor. `label` names the model in errors."""
    try:
        return (
            _read_timm_config(config, label)
            if "architecture" in config
            else _read_transformers_config(config, processor, label)
        )
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise BadFormatError(
            f"The config of {label} does not make sense of its images: {str(error).rstrip('.'):.200}."
        ) from None


def config_of_module(module: Any, label: str) -> ModelConfig:
    """Read the config that a module of timm or transformers carries. Other modules have none."""
    if isinstance(stated := getattr(module, "pretrained_cfg", None), dict):
        count = getattr(module, "num_classes", None)
        return read_config({"architecture": None, "num_classes": count, "pretrained_cfg": stated}, {}, label)
    config: Any = getattr(module, "config", None)
    if not getattr(config, "model_type", None):
        return ModelConfig()
    classes = [each.__name__ for each in type(module).__mro__]
    return read_config(config.to_dict() | {"architectures": classes}, {}, label)


def _read_timm_config(config: Mapping[str, Any], label: str) -> ModelConfig:
    stated = config.get("pretrained_cfg", config)
    channels, *sides = stated.get("input_size") or [3]
    size, count = _sizes(sides or None), config.get("num_classes", stated.get("num_classes"))
    try:
        if "pretrained_cfg" in config:  # Older files mix these keys with those of the architecture.
            _require_known(stated)
        taken = _timm_input(stated, size, _size(channels))
    except UnsupportedPreprocessing as keys:
        taken = _refused(keys, label)
    names = _class_names(config.get("label_names") or config.get("labels") or stated.get("label_names"))
    has_head = None if count is None else count > 0
    meaning: Meaning | None = None if count == 1 else "logits"
    return ModelConfig(taken, size, channels, meaning, has_head, count, names or _imagenet_names(count))


def _require_known(stated: Mapping[str, Any]) -> None:
    if foreign := [key for key in stated if key not in (*_TIMM_DEFAULTS, *_TIMM_IGNORED) and stated[key]]:
        raise UnsupportedPreprocessing(stated, *foreign)


def _timm_input(stated: Mapping[str, Any], size: Size | None, channels: int) -> Input:
    if not any(map(stated.get, _TIMM_DEFAULTS)):
        return Input()
    settings: dict[str, Any] = {key: stated.get(key) or default for key, default in _TIMM_DEFAULTS.items()}
    # timm keeps the statistics of colour images when it adapts a model to other channels.
    if channels != 3 and 3 in (np.size(settings["mean"]), np.size(settings["std"])):
        return Input()
    mean, std = (per_channel(255 * np.array(settings[key], float), channels) for key in ("mean", "std"))
    if size is None:
        return Input(mean=tuple(mean), std=tuple(std))
    height, width = (math.floor(side / settings["crop_pct"]) for side in size)
    fits: dict[str, Fit] = {
        "center": "shortest_edge" if height == width else "cover",
        "squash": "stretch",
        "border": "contain",
    }
    for key, choices in (("crop_mode", fits), ("interpolation", FILTERS)):
        if settings[key] not in choices:
            raise UnsupportedPreprocessing(settings, key)
    fit = fits[settings["crop_mode"]]
    fill = tuple(round(255 * value) for value in settings["mean"]) if fit == "contain" else (0,)
    sizing = Sizing(size, (height, width), fit, settings["interpolation"], "round", fill)
    return Input(resize=sizing, mean=tuple(mean), std=tuple(std))


def _imagenet_names(count: Any) -> tuple[str, ...] | None:
    """Return ImageNet's class names from timm's data files. Importing timm would take seconds."""
    if count not in _IMAGENET_LISTS:
        return None
    try:
        spec = importlib.util.find_spec("timm")
        folder = Path(str(spec and spec.origin)).parent / "data" / "_info"
        lemmas = (folder / "imagenet_synset_to_lemma.txt").read_text("utf-8").splitlines()
        synsets = (folder / f"imagenet{_IMAGENET_LISTS[count]}_synsets.txt").read_text("utf-8").split()
        names = dict(line.split("\t") for line in lemmas)
        return tuple(names[synset] for synset in synsets)
    except (OSError, KeyError, ValueError):
        return None


def _read_transformers_config(
    config: Mapping[str, Any], processor: Mapping[str, Any], label: str
) -> ModelConfig:
    vision = config.get("vision_config") or config
    channels = _size(vision.get("num_channels", 3))
    try:
        taken = processors.input_of(processor, config.get("model_type"), channels) if processor else Input()
        size = taken.resize.size if isinstance(taken.resize, Sizing) else None
    except UnsupportedPreprocessing as keys:
        taken, size = _refused(keys, label), processors.likely_size(processor)
    size = _sizes(size or vision.get("image_size"))
    if size is not None and taken.mean is not None and taken.resize is None:
        taken = dataclasses.replace(taken, resize=Sizing(size, size))
    names, classes = _class_names(config.get("id2label")), " ".join(config.get("architectures") or ())
    count = len(names) if names else config.get("num_labels")
    has_head = bool(re.search("Classification|SemanticSegmentation", classes)) if classes else None
    # Where the config does not say, this is what the library's pipelines take the scores for.
    meaning = _PROBLEM_TYPES.get(
        config.get("problem_type") or "", "independent_logits" if count == 1 else "logits"
    )
    return ModelConfig(taken, size, channels, meaning, has_head, count, names)


def _refused(keys: UnsupportedPreprocessing, label: str) -> Input:
    return Input(
        refusal=f"{label} asks for a preprocessing that veles_lite does not carry out: {keys}. "
        "Prepare its inputs with the model's own library, and give the model those arrays."
    )


def _sizes(stated: Any) -> Size | None:
    if stated is None:
        return None
    height, width = stated if isinstance(stated, list | tuple) else (stated, stated)
    return _size(height), _size(width)


def _size(stated: Any) -> int:
    if not isinstance(stated, int) or not 0 < stated <= _LARGEST_SIZE:
        raise ValueError(f"a size is from 1 to {_LARGEST_SIZE}, not {stated!r}")
    return stated


def _class_names(stated: Any) -> tuple[str, ...] | None:
    """Return the names in the order of their classes, or None unless every class has one."""
    if isinstance(stated, Mapping):
        stated = [stated.get(str(number), stated.get(number)) for number in range(len(stated))]
    return tuple(map(str, stated)) if stated and None not in stated else None
