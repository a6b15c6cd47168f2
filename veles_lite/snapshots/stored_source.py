"""What a net remembers of the model that it was imported from, as the plain data of a snapshot."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from veles_lite.net import Net
from veles_lite.net.source import Arrangement, Source

_ARRANGED = ("inputs", "outputs", "arrays")


def describe_source(net: Net) -> dict[str, Any] | None:
    """Describe how an imported net maps to its source, for the layers that it still has."""
    if not (source := net.source).inputs:
        return None
    names = {*net.inputs, *(node.name for node in net.nodes)}
    arranged = {
        field: {
            key: x and _as_lists(x)
            for key, x in getattr(source, field).items()
            if key.partition("/")[0] in names
        }
        for field in _ARRANGED
    }
    return arranged | {"others": source.others, "built_in": list(source.built_in), "aliases": source.aliases}


def _as_lists(x: Arrangement) -> list[Any]:
    rare = [x.blocks, (x.batch_axis,)] if x.blocks or x.batch_axis else []
    return [x.name, *map(list, (x.shape, x.factors, x.order, *rare))]


def stored_source(stored: Mapping[str, Any] | None, net: Net) -> Source:
    """Raises `ValueError` or the like where it is not the source of `net`."""
    if stored is None:
        return Source()
    arrays = {f"{node.name}/{name}": x for node in net.nodes for name, x in (node.state or {}).items()}

    def arrangement(field: str, key: str, name: str, *numbers: list[int]) -> Arrangement:
        shape, factors, order, *rare = (tuple(map(int, each)) for each in numbers)
        blocks, (batch_axis,) = rare or ((), (0,))
        theirs = Arrangement(str(name), shape, factors, order, blocks, batch_axis)
        size = np.size(arrays[key]) if field == "arrays" else math.prod(net.value_of(key).sample_shape)
        whole, (count, *picks) = math.prod(theirs.shape), theirs.blocks or (1, 0)
        has_blocks = count > 0 and not whole % count and all(0 <= pick < count for pick in picks)
        fits = (
            has_blocks
            and theirs.size == size
            and math.prod(factors) == whole
            and 0 <= batch_axis <= len(shape)
        )
        if not fits or sorted(theirs.order) != list(range(len(theirs.factors))):
            raise ValueError(f"{key!r} does not fit {name!r} of its source")
        return theirs

    arranged: dict[str, Any] = {
        field: {key: x and arrangement(field, key, *x) for key, x in stored[field].items()}
        for field in _ARRANGED
    }
    others = {name: np.asarray(array) for name, array in stored["others"].items()}
    return Source(
        **arranged,
        others=others,
        built_in=tuple(name for name in stored["built_in"] if name in others),
        aliases={alias: str(name) for alias, name in stored["aliases"].items()},
    )
