"""Reads what a config of timm or transformers says about a model's input images and its outputs.

The importers of hub models and of PyTorch modules call this, and put the result into the net's signature.
"""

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
#: The keys of timm's ``pretrained_cfg`` that describe the preprocessing, with timm's defaults.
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


def is_timm_config(config: Mapping[str, Any]) -> bool:
    """Whether timm builds the model. Its key is ``architecture``; transformers has ``architectures``."""
    return "architecture" in config


def read_config(config: Mapping[str, Any], processor: Mapping[str, Any], label: str) -> ModelConfig:
    """Read a ``config.json`` and the settings of its image processor. `label` names the model in errors."""
    try:
        if is_timm_config(config):
            return _read_timm_config(config, label)
        return _read_transformers_config(config, processor, label)
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        cause = str(error).rstrip(".")
        raise BadFormatError(f"The config of {label} has an invalid setting: {cause:.200}.") from None


def config_of_module(module: Any, label: str) -> ModelConfig:
    """Read the config that a module of timm or transformers carries. Other modules have none."""
    if isinstance(pretrained_cfg := getattr(module, "pretrained_cfg", None), dict):
        count = getattr(module, "num_classes", None)
        timm_config = {"architecture": None, "num_classes": count, "pretrained_cfg": pretrained_cfg}
        return read_config(timm_config, {}, label)
    config: Any = getattr(module, "config", None)
    if not getattr(config, "model_type", None):
        return ModelConfig()
    classes = [each.__name__ for each in type(module).__mro__]
    return read_config(config.to_dict() | {"architectures": classes}, {}, label)


def _read_timm_config(config: Mapping[str, Any], label: str) -> ModelConfig:
    pretrained_cfg = config.get("pretrained_cfg", config)
    channels, *sides = pretrained_cfg.get("input_size") or [3]
    size, count = _image_size(sides or None), config.get("num_classes", pretrained_cfg.get("num_classes"))
    try:
        if "pretrained_cfg" in config:  # Older files mix these keys with those of the architecture.
            _require_known_keys(pretrained_cfg)
        model_input = _timm_input(pretrained_cfg, size, _checked_size(channels))
    except UnsupportedPreprocessing as error:
        model_input = _refusing_input(error, label)
    names = config.get("label_names") or config.get("labels") or pretrained_cfg.get("label_names")
    return ModelConfig(
        input=model_input,
        size=size,
        channels=channels,
        meaning=None if count == 1 else "logits",  # A single output may be a logit or a predicted number.
        has_head=None if count is None else count > 0,
        class_count=count,
        class_names=_class_names(names) or _imagenet_names(count),
    )


def _require_known_keys(pretrained_cfg: Mapping[str, Any]) -> None:
    known = (*_TIMM_DEFAULTS, *_TIMM_IGNORED)
    if unknown := [key for key, value in pretrained_cfg.items() if value and key not in known]:
        raise UnsupportedPreprocessing(pretrained_cfg, *unknown)


def _timm_input(pretrained_cfg: Mapping[str, Any], size: Size | None, channels: int) -> Input:
    """Return the input as timm's evaluation transform prepares it: scaled, cropped and normalised."""
    if not any(map(pretrained_cfg.get, _TIMM_DEFAULTS)):
        return Input()
    settings: dict[str, Any] = {
        key: pretrained_cfg.get(key) or default for key, default in _TIMM_DEFAULTS.items()
    }
    # timm keeps the mean and std of RGB when it adapts a model to other channels, so they do not apply.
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
    sizing = Sizing(
        size,
        scaled=(height, width),
        fit=fit,
        filter=settings["interpolation"],
        centering="round",
        fill=fill,
    )
    return Input(resize=sizing, mean=tuple(mean), std=tuple(std))


def _imagenet_names(count: Any) -> tuple[str, ...] | None:
    """Return ImageNet's class names if timm is installed. Its files are read, since importing it is slow."""
    if count not in _IMAGENET_LISTS:
        return None
    try:
        spec = importlib.util.find_spec("timm")
        if spec is None or spec.origin is None:  # A mere folder called timm has no origin.
            return None
        folder = Path(spec.origin).parent / "data" / "_info"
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
    channels = _checked_size(vision.get("num_channels", 3))
    try:
        model_input = (
            processors.input_of(processor, config.get("model_type"), channels) if processor else Input()
        )
        size = model_input.resize.size if isinstance(model_input.resize, Sizing) else None
    except UnsupportedPreprocessing as error:
        model_input, size = _refusing_input(error, label), processors.likely_size(processor)
    size = _image_size(size or vision.get("image_size"))
    if size is not None and model_input.mean is not None and model_input.resize is None:
        model_input = dataclasses.replace(model_input, resize=Sizing(size, scaled=size))
    names = _class_names(config.get("id2label"))
    model_classes = " ".join(config.get("architectures") or ())
    count = len(names) if names else config.get("num_labels")
    has_head = (
        bool(re.search("Classification|SemanticSegmentation", model_classes)) if model_classes else None
    )
    # Without a problem_type, the library's pipelines apply a sigmoid to one score, and a softmax to several.
    default_meaning: Meaning = "independent_logits" if count == 1 else "logits"
    return ModelConfig(
        input=model_input,
        size=size,
        channels=channels,
        meaning=_PROBLEM_TYPES.get(config.get("problem_type") or "", default_meaning),
        has_head=has_head,
        class_count=count,
        class_names=names,
    )


def _refusing_input(error: UnsupportedPreprocessing, label: str) -> Input:
    """Return an input that refuses images because of `error`. The model still imports, and takes arrays."""
    return Input(
        refusal=f"{label} asks for preprocessing that veles_lite does not support: {error}. "
        "Prepare its inputs with the model's own library, and give the model those arrays."
    )


def _image_size(value: Any) -> Size | None:
    if value is None:
        return None
    height, width = value if isinstance(value, list | tuple) else (value, value)
    return _checked_size(height), _checked_size(width)


def _checked_size(value: Any) -> int:
    if not isinstance(value, int) or not 0 < value <= _LARGEST_SIZE:
        raise ValueError(f"a size must be an integer from 1 to {_LARGEST_SIZE}, not {value!r}")
    return value


def _class_names(value: Any) -> tuple[str, ...] | None:
    """Return the names in the order of their classes, or None unless every class has one."""
    if isinstance(value, Mapping):
        value = [value.get(str(number), value.get(number)) for number in range(len(value))]
    return tuple(map(str, value)) if value and None not in value else None
