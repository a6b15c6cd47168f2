"""Keeps a net's `Signature` and a loader's preprocessing in agreement.

A trained net's signature records how its samples were prepared. In the other direction, an imported net's
signature tells the loader how to prepare samples, and in which order the net has its classes.
"""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
import functools
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from veles_lite.engine.lengths import count_steps
from veles_lite.error import ConfigError
from veles_lite.loader import (
    CenterCrop,
    Convert,
    FullBatchLoader,
    Loader,
    Normalize,
    Preprocessing,
    Resize,
    ReverseChannels,
    ToLayout,
)
from veles_lite.loader.formats.base import is_padded
from veles_lite.loader.formats.images import ImageFormat
from veles_lite.loader.pipeline.operation import as_operation
from veles_lite.loader.pipeline.stages import plan
from veles_lite.net import Net
from veles_lite.net.heads import gives_maps, with_classes
from veles_lite.net.passes import drop_unused
from veles_lite.net.shapes import with_shapes
from veles_lite.net.source import Source
from veles_lite.signature import Input, Meaning, Output, Signature
from veles_lite.sizing import Sizing
from veles_lite.tasks import Classes, Masks, Numbers, Tags, Takes, Task, task_named

_log = logging.getLogger("veles_lite")


class _Meanings(NamedTuple):
    """What a net's outputs mean before and after the final activation. None means that it is not known."""

    before: Meaning | None = None
    after: Meaning | None = None


_MEANINGS = {
    "softmax": _Meanings("logits", "probabilities"),
    "sigmoid": _Meanings("independent_logits", "independent_probabilities"),
    None: _Meanings("numbers", "numbers"),
}
#: The pipeline operations that only change an image's size.
_SIZING = (Resize.MAPPING, CenterCrop.MAPPING)


# From a run's preprocessing to a signature, and back


def with_trained_signature(net: Net, preprocessing: Preprocessing | None) -> Net:
    """Return `net` with the signature that follows from its having been trained with `preprocessing`."""
    signature = net.signature
    if preprocessing is None:  # A user's loader does not name its classes, so old names may be wrong.
        return net.with_signature(signature.with_output(class_names=None))
    if statistics := _normalization_fields(preprocessing, signature.input.takes_images):
        signature = signature.with_input(refusal=None, **statistics, **_resize_fields(preprocessing))
    else:  # The pipeline does more than a signature can describe.
        signature = signature.with_input(resize=None)
    output, scale = signature.output, preprocessing.target_normalizer
    # A net that ends in its own softmax or sigmoid gives probabilities, whatever its task was.
    meaning = output.meaning if output.is_probability else _meanings(preprocessing).before
    return net.with_signature(
        signature.with_output(
            meaning=meaning,
            class_names=preprocessing.class_names,
            threshold=preprocessing.threshold,
            mean=None if scale is None else scale.mean,
            std=None if scale is None else scale.std,
        )
    )


def exported_signature(preprocessing: Preprocessing) -> Signature:
    """Return the signature of an exported graph that does all of `preprocessing` but the resizing."""
    meaning = _meanings(preprocessing).after
    names = preprocessing.class_names and tuple(preprocessing.class_names)
    output = Output(meaning=meaning, class_names=names or None, threshold=preprocessing.threshold)
    return Signature(
        (Input(mean=0, std=1, raw_dtype=preprocessing.raw_dtype, **_resize_fields(preprocessing)),), (output,)
    )


def preprocessing_for(net: Net) -> Preprocessing | None:
    """Return the preprocessing of image files for an imported net, if its signature says enough."""
    signature = net.signature
    net_input, output, x = signature.input, signature.output, next(iter(net.inputs.values()))
    if net_input.size is None or net_input.resize is None or net_input.mean is None or net_input.refusal:
        return None
    takes_image_bytes = net_input.takes_images and net_input.raw_dtype == "uint8"
    if len(net.inputs) > 1 or x.axes != "NHWC" or not takes_image_bytes:
        return None
    task, names, threshold = _task_of(output), None, output.threshold
    if task.ACTIVATION is not None:
        names = list(output.class_names or map(str, range(output.channels)))
    if task is Tags and threshold is None:
        threshold = 0.5
    return Preprocessing(
        x.sample_shape,
        "uint8",
        x.sample_shape,
        ImageFormat(net_input.size, net_input.channels, net_input.resize, net_input.value_range),
        net_input.pipeline(),
        task.NAME,
        names,
        None if output.mean is None else Normalize(output.mean, output.std),
        net.dtype,
        output.activation,
        threshold,
    )


def _task_of(output: Output) -> type[Task]:
    """Return the task that a net with this `output` solves."""
    if output.meaning in _MEANINGS["softmax"]:
        return Masks if output.is_map else Classes
    return Tags if output.meaning in _MEANINGS["sigmoid"] and not output.is_map else Numbers


def _meanings(preprocessing: Preprocessing) -> _Meanings:
    """Return what the net's outputs mean before and after the task's final activation."""
    try:
        task = task_named(preprocessing.targets)
    except ConfigError:  # This is a user's task. The net must be usable without importing its module.
        return _MEANINGS[preprocessing.activation] if preprocessing.activation else _Meanings()
    return _Meanings() if task.TAKES is Takes.NOTHING else _MEANINGS[task.ACTIVATION]


def _normalization_fields(preprocessing: Preprocessing, takes_images: bool) -> dict[str, Any]:
    """Return the mean and deviation that the pipeline amounts to, as fields of an `Input`.

    The result is empty if the pipeline does more to samples than resize and normalise them.
    """
    mean, std, order, is_normalized = np.zeros(()), np.ones(()), "RGB", False
    for step in preprocessing.pipeline:
        if (kind := step["type"]) == Normalize.MAPPING:
            # A constant column's deviation is stored as infinity, so that the column normalises to 0. That
            # must not turn the mean into NaN.
            shift = np.where(np.isinf(std), 0, std) * np.array(step["mean"], float)
            mean, std = mean + shift, std * np.array(step["std"], float)
            is_normalized = True
        elif kind == ReverseChannels.MAPPING and not is_normalized and order == "RGB":
            order = "BGR"
        elif kind not in (*_SIZING, Convert.MAPPING) and (kind != ToLayout.MAPPING or is_normalized):
            return {}
    if takes_images and preprocessing.raw_dtype != "uint8" and not is_normalized:
        return {}  # The images were normalised beforehand, presumably as the net's source asks.
    return {"mean": mean, "std": std, "raw_dtype": preprocessing.raw_dtype, "channel_order": order}


def _resize_fields(preprocessing: Preprocessing) -> dict[str, Any]:
    """Return how image files are brought to the net's size, as fields of an `Input`.

    That includes any resizing and cropping in the pipeline.
    """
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
    is_uncropped = isinstance(resize, str) and sizing.size == sizing.scaled
    return {"resize": resize if is_uncropped else sizing, "value_range": reader.value_range}


# From a signature to a loader


def loader_settings_for(net: Net) -> dict[str, Any]:
    """Return the loader's settings for reading image files as the net's source does.

    A net with an output for each pixel gets no such settings. They might crop the image, and that output has
    to cover the whole image.
    """
    net_input = _image_input(net)
    if net_input is None or net_input.resize is None or gives_maps(net):
        return {}
    return net_input.loader_settings()


def normalize_for(net: Net, loader: Any) -> None:
    """Have the initialized `loader` normalise images as `net` expects, unless the user has said how."""
    if not isinstance(loader, FullBatchLoader) or (net_input := _image_input(net)) is None:
        return
    is_unset = loader.normalization_type == loader.reader_.normalization == "auto"
    if not is_unset or any(isinstance(step, Normalize) for step in loader.pipeline):
        return
    if not loader.operations_ or not isinstance(last := loader.operations_[-1], Normalize):
        return
    if np.array(net_input.mean).size not in (1, loader.minibatch_data.shape[-1]):
        return  # The first layer will refuse such samples, and name their shape.
    normalizer = Normalize(net_input.mean, net_input.std, last.dtype)
    if net_input.channel_order == "BGR":  # Reversing runs on the host, so the loader is initialized anew.
        loader.pipeline += [ReverseChannels(), normalizer]
        loader.initialize(device=loader.device)
    else:
        loader.operations_[-1] = normalizer
        loader.rebuild_feeds()


def with_classes_in_order(net: Net, names: list[str] | None) -> Net:
    """Return `net` with its classes in the order of `names`, if it has the same classes in another order."""
    known = net.signature.output.class_names or ()
    indices = indices_by_name(names or (), known)
    if len(indices) != len(known) or None in indices or indices == list(range(len(known))):
        return net
    try:
        return with_classes(net, indices)
    except ConfigError as error:
        _log.warning("The net has the data's classes in another order, which it has to learn anew. %s", error)
        return net


def _image_input(net: Net) -> Input | None:
    """Return the input of an imported net, if its source says exactly how an image's bytes are prepared."""
    if not net.is_imported:
        return None
    net_input = net.signature.input
    is_described = net_input.mean is not None and (net_input.resize is not None or net_input.dtype == "uint8")
    return net_input if is_described and net_input.takes_images and net_input.raw_dtype == "uint8" else None


class Probe:
    """Runs `net` up to `layer` on raw samples, which it prepares as the initialized `loader` would."""

    def __init__(self, net: Net, layer: str, loader: Loader) -> None:
        assert loader.preprocessing is not None
        self._preprocessing, self._device = loader.preprocessing, loader.device
        inputs = {name: x.with_samples(self._preprocessing.sample_shape) for name, x in net.inputs.items()}
        self._net = with_shapes(drop_unused(net.changed(Source(), inputs=inputs, outputs=[layer])))

    def __call__(self, raw: np.ndarray) -> np.ndarray:
        samples = self._preprocessing.transform(raw)
        lengths = count_steps(samples) if is_padded(self._preprocessing.reader) else None
        return self._net.run(samples, device=self._device, lengths=lengths)


def indices_by_name(names: Sequence[str], known: Sequence[str]) -> list[int | None]:
    """Return the index of each name in `known`, or None. Case is ignored unless it tells two names apart."""
    # `convert` ends up as the first of these two that keeps all different names different.
    for convert in (str.casefold, str):
        if all(len(set(map(convert, each))) == len(set(each)) for each in (names, known)):
            break
    indices = {convert(name): index for index, name in reversed(list(enumerate(known)))}
    return [indices.get(convert(name)) for name in names]


# Resumed runs
#
# A model may import differently today than when its run began, for example with a newer library. The resumed
# run then keeps the layers and the input preparation that its snapshot has.

_read_stored_net = contextvars.ContextVar[Callable[[], Net] | None]("resumed_net", default=None)


@contextlib.contextmanager
def resuming_net(read: Callable[[], Net] | None) -> Iterator[None]:
    """Within this context, a workflow with an imported net can call `read` to get its snapshot's net."""
    token = _read_stored_net.set(None if read is None else functools.cache(read))
    try:
        yield
    finally:
        _read_stored_net.reset(token)


def stored_net_if_different(net: Net) -> Net | None:
    """Return the net of the run that is being resumed, if it has other layers than the imported `net`."""
    if (stored := _stored_net_for(net)) is None:
        return None
    return None if _structure(net) == _structure(stored) else stored


def _structure(net: Net) -> list[tuple[object, ...]]:
    return [(node.name, node.unit_class, node.shares) for node in net.nodes]


def with_stored_inputs(net: Net) -> Net:
    """Return `net` with the input signature of the run that is being resumed, if there is one."""
    if (stored := _stored_net_for(net)) is None:
        return net
    return net.with_signature(dataclasses.replace(net.signature, inputs=stored.signature.inputs))


def _stored_net_for(net: Net) -> Net | None:
    """Return the net of the run that is being resumed, if both that and `net` were imported."""
    if (read := _read_stored_net.get()) is None or not net.is_imported:
        return None
    return stored if (stored := read()).is_imported else None
