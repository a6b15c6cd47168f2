"""From the preprocessing of a run to the signature of its net, and from a signature to a preprocessing."""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
import functools
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any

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


_log = logging.getLogger("veles_lite")


def reading_for(net: Net) -> dict[str, Any]:
    """Return the loader's settings with which image files are read as the net's source reads them.

    A map has to cover its whole image, which the source may crop.
    """
    taken = _of_images(net)
    return {} if taken is None or taken.resize is None or gives_maps(net) else taken.loader_settings()


def normalize_for(net: Net, loader: Any) -> None:
    """Have the initialized `loader` prepare bytes as the net asks, if it would only divide them by 255."""
    if not isinstance(loader, FullBatchLoader) or (taken := _of_images(net)) is None:
        return
    is_open = loader.normalization_type == loader.reader_.normalization == "auto"
    if not is_open or any(isinstance(step, Normalize) for step in loader.pipeline):
        return
    if not loader.operations_ or not isinstance(last := loader.operations_[-1], Normalize):
        return
    if np.array(taken.mean).size not in (1, loader.minibatch_data.shape[-1]):
        return  # The first layer will refuse such samples, and name their shape.
    normalizer = Normalize(taken.mean, taken.std, last.dtype)
    if taken.channel_order == "BGR":  # That is work for the host, so the samples have to be placed anew.
        loader.pipeline += [ReverseChannels(), normalizer]
        loader.initialize(device=loader.device)
    else:
        loader.operations_[-1] = normalizer
        loader.rebuild_feeds()


def with_classes_in_order(net: Net, names: list[str] | None) -> Net:
    """Return the net whose classes come in the order of `names`, if it has the same ones in another."""
    known = net.signature.output.class_names or ()
    places = places_by_name(names or (), known)
    if len(places) != len(known) or None in places or places == list(range(len(known))):
        return net
    try:
        return with_classes(net, places)
    except ConfigError as error:
        _log.warning("The net has the data's classes in another order, which it has to learn anew. %s", error)
        return net


def _of_images(net: Net) -> Input | None:
    """Return the input of an imported net, if its source tells all that is done to an image's bytes."""
    if not net._source.inputs:
        return None
    taken = net.signature.input
    is_told = taken.mean is not None and (taken.resize is not None or taken.dtype == "uint8")
    return taken if is_told and taken.takes_images and taken.raw_dtype == "uint8" else None


class Probe:
    """Runs `net` up to `layer` on raw samples, which are prepared as the initialized `loader` would."""

    def __init__(self, net: Net, layer: str, loader: Loader) -> None:
        assert loader.preprocessing is not None
        self._preprocessing, self._device = loader.preprocessing, loader.device
        inputs = {name: x.with_samples(self._preprocessing.sample_shape) for name, x in net.inputs.items()}
        self._net = with_shapes(drop_unused(net.changed(Source(), inputs=inputs, outputs=[layer])))

    def __call__(self, raw: np.ndarray) -> np.ndarray:
        samples = self._preprocessing.transform(raw)
        lengths = count_steps(samples) if is_padded(self._preprocessing.reader) else None
        return self._net.run(samples, device=self._device, lengths=lengths)


def places_by_name(names: Sequence[str], known: Sequence[str]) -> list[int | None]:
    """Return the place of each class in `known`, or None. Capitals count only if they tell two apart."""
    for spell in (str.casefold, str):
        if all(len(set(map(spell, each))) == len(set(each)) for each in (names, known)):
            break
    places = {spell(name): place for place, name in reversed(list(enumerate(known)))}
    return [places.get(spell(name)) for name in names]


_reader = contextvars.ContextVar[Callable[[], Net] | None]("resumed_net", default=None)


@contextlib.contextmanager
def resuming_net(read: Callable[[], Net] | None) -> Iterator[None]:
    """Within this, a workflow that is given an imported net can `read` the one that its run has stored."""
    token = _reader.set(None if read is None else functools.cache(read))
    try:
        yield
    finally:
        _reader.reset(token)


def stored_net_for(net: Net) -> Net | None:
    """Return the net of the run that is being resumed, if both that and `net` were imported."""
    if (read := _reader.get()) is None or not net._source.inputs:
        return None
    return stored if (stored := read())._source.inputs else None


def have_same_layers(net: Net, other: Net) -> bool:
    own, theirs = ([(x.name, x.unit_class, x.shares) for x in each.nodes] for each in (net, other))
    return own == theirs


def with_stored_inputs(net: Net) -> Net:
    """Return `net` with what the resumed run knew of its inputs, so that its pixels stay the same."""
    if (stored := stored_net_for(net)) is None:
        return net
    return net.with_signature(dataclasses.replace(net.signature, inputs=stored.signature.inputs))
