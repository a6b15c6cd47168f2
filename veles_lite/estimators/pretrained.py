"""Adapts a trained net to an estimator's data, so that training starts from the net's own predictions."""

from __future__ import annotations

import contextlib
import logging
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from veles_lite.backends import Device
from veles_lite.config import root
from veles_lite.error import ConfigError
from veles_lite.loader import TRAIN, FullBatchLoader
from veles_lite.loader.formats.sequence_samples import LAYOUTS
from veles_lite.loader.pipeline.normalization import Normalize
from veles_lite.net import Net
from veles_lite.net.classifier import is_vector
from veles_lite.net.heads import with_classes, with_new_head
from veles_lite.net.passes import drop_unused
from veles_lite.signature import Input, Output
from veles_lite.support.arithmetic import ceil_div
from veles_lite.znicz.training.signatures import Probe, indices_by_name

_log = logging.getLogger("veles_lite")
#: The net's numbers are compared with the targets of about this many training samples.
_SAMPLES_PROBED = 128


def trained_net(layers: Any) -> Net | None:
    """Return `layers` with only its main output if it is a net that has weights, and otherwise None."""
    if not isinstance(layers, Net) or not any(node.parameters and node.state for node in layers.nodes):
        return None
    if len(layers.outputs) == 1:
        return layers
    return drop_unused(layers.changed(outputs=[layers.signature.output.layer]))


@contextlib.contextmanager
def in_precision_of(layers: Any, device: Device) -> Iterator[None]:
    """Within this context, workflows compute in float64 if `layers` is a float64 net and the device can."""
    if not (isinstance(layers, Net) and layers.dtype == np.float64 and getattr(device, "has_float64", True)):
        yield
        return
    engine = root.common.engine
    before, engine.precision_type = engine.precision_type, "double"
    try:
        yield
    finally:
        engine.precision_type = before


def layout_for(expected: Input, samples: Any) -> str | None:
    """Return the loader's layout for `samples`, which may be in the source's layout or channels last."""
    shape = samples.shape[1:]
    if expected.layout in LAYOUTS and len(shape) == len(expected.shape):
        if len(shape) == 1 or shape == expected.shape:
            return expected.layout
        return "NCT" if shape[-1] != expected.channels == shape[0] else "NTC"
    if len(shape) != 3:
        return None
    if shape[0] == expected.channels == shape[-1]:
        return "NCHW" if expected.layout == "NCHW" else "NHWC"
    return "NCHW" if shape[0] == expected.channels else "NHWC"


def input_preparation(expected: Input, samples: Any) -> tuple[list[dict[str, Any]], str]:
    """Return the pipeline's last operations and the ``normalization_type`` that suit the net's input."""
    if not expected.takes_images or expected.raw_dtype != "uint8" or not isinstance(samples, np.ndarray):
        return expected.pipeline(), "none"
    if samples.dtype == np.uint8:
        return expected.pipeline(), "auto" if expected.mean is None else "none"
    # A source's mean and deviation apply to bytes. Any other values are taken to be normalised already.
    are_bytes = samples.min() >= 0 and 1 < samples.max() <= 255 and not (samples % 1).any()
    return expected.pipeline() if are_bytes else [], "none"


def _class_indices(labels: Sequence[Any], output: Output) -> list[int | None] | None:
    """Return each label's index among the output's classes, or None for a label that is new.

    The whole result is None if the labels have nothing to do with the net's classes.
    """
    names = output.class_names or ()
    count = max(output.channels, len(names))
    by_name = indices_by_name(list(map(str, labels)), names)
    if None not in by_name:
        return by_name
    are_text = any(isinstance(label, str) for label in labels)
    if len(labels) == count and not (are_text and names):
        return list(range(count))
    if any(index is not None for index in by_name):
        return by_name
    # Integers with gaps are taken for the net's own indices, some of which the data lacks. Consecutive
    # integers from 0 or 1 are taken for a new numbering.
    are_indices = not are_text and all(label in range(count) for label in labels)
    if are_indices and (labels[-1] - labels[0] >= len(labels) or labels[0] > 1):
        return list(map(int, labels))
    return None


def adapt_to_classes(net: Net, labels: Sequence[Any]) -> Net:
    """Return `net` with one output for each of `labels`, keeping what it has learnt about them."""
    output = net.signature.output
    is_head = output.shape is not None and output.meaning != "numbers" and is_vector(net, output.layer)
    indices = _class_indices(labels, output) if is_head else None
    if indices == list(range(output.channels)):
        return net
    if indices is not None and output.channels > 1:
        try:
            return with_classes(net.with_state(), indices)
        except ConfigError as error:
            _log.warning(
                "The net's classes do not come in the order of y's, so it gets a new head. %s", error
            )
    return with_new_head(net.with_state(), per_pixel=False)


def positive_index(net: Net, labels: Sequence[Any]) -> int | None:
    """Return the index in `labels` of the class that the net scores, if it has one score for two classes."""
    output = net.signature.output
    if len(labels) != 2 or output.shape is None or math.prod(output.shape) > 1 or output.meaning == "numbers":
        return None
    names = output.class_names or ()
    indices = indices_by_name(list(map(str, labels)), names)
    # The score belongs to the net's last class name. If the names do not tell, it is the second label's.
    first_is_positive = indices[0] == len(names) - 1
    second_is_negative = len(names) == 2 and indices[1] == 0
    return 0 if first_is_positive or second_is_negative else 1


def adapt_to_numbers(net: Net, loader: FullBatchLoader, targets: np.ndarray, may_rescale: bool) -> Net:
    """Return `net` adapted to `targets`, and have `loader` serve them in the units of its outputs.

    Here *units* are units of measurement. They are given as a `Normalize`, whose ``denormalize`` turns the
    net's outputs into values of ``y``. With `may_rescale`, units that predict ``y`` badly are replaced.
    """
    output, standard = net.signature.output, loader.target_normalizer
    is_out_of_reach = output.is_probability and not 0 <= targets.min() <= targets.max() <= 1
    if output.shape is None or math.prod(output.shape) != targets[0].size or is_out_of_reach:
        return net.with_new_head()
    assert standard is not None
    units = Normalize(0, 1) if output.mean is None else Normalize(output.mean, output.std)
    if may_rescale and not output.is_probability:
        training = loader.schedule_.members[TRAIN]
        probed = training[:: ceil_div(len(training), _SAMPLES_PROBED)]
        outputs = Probe(net, output.layer, loader)(loader.raw_samples(probed))
        units = _choose_units(units, outputs, targets[probed], standard)
    if (standardised := _with_output_units(net, units, standard)) is not None:
        return standardised
    # The net cannot be rescaled, so the loader converts the targets to the net's units instead. Adding zeros
    # broadcasts the values to each column.
    mean, std = units.mean + 0 * standard.mean, units.std + 0 * standard.std
    loader.set_state(loader.get_state() | {"target_normalizer_mean": mean, "target_normalizer_std": std})
    return net


def _choose_units(
    declared: Normalize, outputs: np.ndarray, targets: np.ndarray, standard: Normalize
) -> Normalize:
    """Return the `declared` units, unless with those the net predicts worse than the targets' mean does.

    Such a net is untrained, or has learnt other units. Training would take long to move its outputs so far,
    so they are scaled to the targets' mean and spread instead.
    """
    outputs, targets = (each.reshape(-1, standard.mean.size) for each in (outputs, targets))
    mse = np.mean(np.square(declared.denormalize(outputs) - targets), 0)
    is_worse_than_mean = mse > np.square(standard.std)
    if is_worse_than_mean.any():
        _log.info("The net's outputs are not in the units of y, so they are scaled to its mean and spread.")
    std = standard.std / np.maximum(outputs.std(0), 1)
    mean = standard.mean - std * outputs.mean(0)
    return Normalize(
        np.where(is_worse_than_mean, mean, declared.mean), np.where(is_worse_than_mean, std, declared.std)
    )


def _with_output_units(net: Net, old: Normalize, new: Normalize) -> Net | None:
    """Rescale the last layer from the `old` units to the `new` ones. Return None unless it is linear.

    The default learning rate and weight decay suit standardised outputs, which a new net has too.
    """
    last = net[net.outputs[0]]
    is_linear = last.type in ("all2all", "dense") and last.settings.get("activation") in (None, "linear")
    if not is_linear or last.borrows_from or last.state is None or "bias" not in last.parameters:
        return None
    weights, bias = last.state["weights"], last.state["bias"]
    if bias.size != new.mean.size or net.users(last.name):
        return None
    factors = np.broadcast_to(old.std / new.std, bias.shape)
    state = {"weights": weights * factors[:, None], "bias": new.normalize(old.denormalize(bias))}
    return net.replace(
        last.changed(state={**last.state, **{k: x.astype(net.dtype) for k, x in state.items()}})
    )
