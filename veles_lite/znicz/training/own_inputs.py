"""Gives an imported net the pixels and the classes that it knows, where a workflow leaves them open."""

from __future__ import annotations

import logging
from typing import Any

import numpy as np

from veles_lite.error import ConfigError
from veles_lite.loader import FullBatchLoader, Normalize, ReverseChannels
from veles_lite.net import Net
from veles_lite.net.heads import gives_maps, with_classes
from veles_lite.signature import Input
from veles_lite.znicz.training.probing import places_by_name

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
        loader._connect()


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
