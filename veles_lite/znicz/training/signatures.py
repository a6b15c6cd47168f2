"""From the preprocessing of a run to the signature of its net, and from a signature to a preprocessing."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np

from veles_lite.error import ConfigError
from veles_lite.loader import CenterCrop, Convert, Normalize, Preprocessing, Resize, ReverseChannels, ToLayout
from veles_lite.loader.formats.images import ImageFormat
from veles_lite.loader.pipeline.operation import as_operation
from veles_lite.loader.pipeline.stages import plan
from veles_lite.net import Net
from veles_lite.signature import Input, Meaning, Output, Signature
from veles_lite.sizing import Sizing
from veles_lite.tasks import Classes, Masks, Numbers, Tags, Takes, Task, task_named

#: What a net gives before and after each activation.
_MEANINGS: dict[str | None, tuple[Meaning, Meaning]] = {
    "softmax": ("logits", "probabilities"),
    "sigmoid": ("independent_logits", "independent_probabilities"),
    None: ("numbers", "numbers"),
}
_SIZING = (Resize.MAPPING, CenterCrop.MAPPING)


def as_trained(net: Net, preprocessing: Preprocessing | None) -> Net:
    """`net`, which has learnt with `preprocessing`, with the signature that follows from that."""
    signature = net.signature
    if preprocessing is None:  # Its own loader does not tell the classes, which may be other ones by now.
        return net.with_signature(signature.with_output(class_names=None))
    if statistics := _statistics(preprocessing, signature.input.takes_images):
        signature = signature.with_input(refusal=None, **statistics, **_decoding(preprocessing))
    else:  # A signature cannot tell all that was done to the images.
        signature = signature.with_input(resize=None)
    found, scale = signature.output, preprocessing.target_normalizer
    # A net that ends in its own softmax or sigmoid does so whatever it has learnt.
    meaning = found.meaning if found.is_probability else _meanings(preprocessing)[0]
    return net.with_signature(
        signature.with_output(
            meaning=meaning,
            class_names=preprocessing.class_names,
            threshold=preprocessing.threshold,
            mean=None if scale is None else scale.mean,
            std=None if scale is None else scale.std,
        )
    )


def as_exported(preprocessing: Preprocessing) -> Signature:
    """The signature of a graph that holds `preprocessing`, but for its resizing."""
    meaning = _meanings(preprocessing)[1]
    names = preprocessing.class_names and tuple(preprocessing.class_names)
    output = Output(meaning=meaning, class_names=names or None, threshold=preprocessing.threshold)
    return Signature(
        (Input(mean=0, std=1, raw_dtype=preprocessing.raw_dtype, **_decoding(preprocessing)),), (output,)
    )


def preprocessing_for(net: Net) -> Preprocessing | None:
    """What lets an imported net answer for image files, if its signature says enough about them."""
    signature = net.signature
    taken, given, x = signature.input, signature.output, next(iter(net.inputs.values()))
    if taken.size is None or taken.resize is None or taken.mean is None or taken.refusal:
        return None
    if len(net.inputs) > 1 or x.axes != "NHWC" or not taken.takes_images or taken.raw_dtype != "uint8":
        return None
    task, names, threshold = _task_of(given), None, given.threshold
    if task.ACTIVATION is not None:
        names = list(given.class_names or map(str, range(given.channels)))
    if task is Tags and threshold is None:
        threshold = 0.5
    return Preprocessing(
        x.sample_shape,
        "uint8",
        x.sample_shape,
        ImageFormat(taken.size, taken.channels, taken.resize, taken.value_range),
        taken.pipeline(),
        task.NAME,
        names,
        None if given.mean is None else Normalize(given.mean, given.std),
        net.dtype,
        given.activation,
        threshold,
    )


def _task_of(output: Output) -> type[Task]:
    if output.meaning in _MEANINGS["softmax"]:
        return Masks if output.is_map else Classes
    return Tags if output.meaning in _MEANINGS["sigmoid"] and not output.is_map else Numbers


def _meanings(preprocessing: Preprocessing) -> tuple[Meaning | None, Meaning | None]:
    try:
        task = task_named(preprocessing.targets)
    except ConfigError:  # It is a user's task, whose module need not be imported to use the net.
        return _MEANINGS[preprocessing.activation] if preprocessing.activation else (None, None)
    return (None, None) if task.TAKES is Takes.NOTHING else _MEANINGS[task.ACTIVATION]


def _statistics(preprocessing: Preprocessing, takes_images: bool) -> dict[str, Any]:
    """What the pipeline amounts to, unless it does more to samples than size and normalise them."""
    mean, std, order, is_normalized = np.zeros(()), np.ones(()), "RGB", False
    for step in preprocessing.pipeline:
        if (kind := step["type"]) == Normalize.MAPPING:
            # A column that is left out has an infinite deviation, and so no further offset.
            shift = np.where(np.isinf(std), 0, std) * np.array(step["mean"], float)
            mean, std, is_normalized = mean + shift, std * np.array(step["std"], float), True
        elif kind == ReverseChannels.MAPPING and not is_normalized and order == "RGB":
            order = "BGR"
        elif kind not in (*_SIZING, Convert.MAPPING) and (kind != ToLayout.MAPPING or is_normalized):
            return {}
    if takes_images and preprocessing.raw_dtype != "uint8" and not is_normalized:
        return {}  # The images came prepared, presumably as the net's source asks.
    return {"mean": mean, "std": std, "raw_dtype": preprocessing.raw_dtype, "channel_order": order}


def _decoding(preprocessing: Preprocessing) -> dict[str, Any]:
    """How image files come to the net's size, with any resizing and cropping in the pipeline."""
    if not isinstance(reader := preprocessing.reader, ImageFormat):
        return {}
    resize, (height, width) = reader.resize, preprocessing.raw_shape[:2]
    if isinstance(resize, Sizing):
        sizing = resize.at((height, width))
    else:
        sizing = Sizing((height, width), (height, width), "stretch" if resize == "stretch" else "cover")
    operations = [as_operation(step) for step in preprocessing.pipeline if step["type"] in _SIZING]
    for step in plan(operations, preprocessing.raw_state(1)):
        size = step.result.shape[0], step.result.shape[1]
        is_crop = isinstance(step.operation, CenterCrop)
        sizing = dataclasses.replace(sizing, size=size) if is_crop else sizing.at(size)
    is_plain = isinstance(resize, str) and sizing.size == sizing.scaled
    return {"resize": resize if is_plain else sizing, "value_range": reader.value_range}
