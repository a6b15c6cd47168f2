"""Names the samples that a net cannot take, before they reach it. A kernel could only give them NaN."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from veles_lite.backends import NumpyDevice
from veles_lite.engine.lengths import count_steps
from veles_lite.error import BadFormatError
from veles_lite.memory import Array
from veles_lite.net.layer import WholeNumbers
from veles_lite.net.lowering import Lowered, Plan, lower
from veles_lite.net.passes import drop_unused
from veles_lite.net.running import outputs_of

if TYPE_CHECKING:
    from veles_lite.net.net import Net


class Admission:
    """For the initialized `units` of `net`, which read the Arrays `inputs`."""

    def __init__(self, net: Net, units: Mapping[str, Any], inputs: Sequence[Array]) -> None:
        padded = [name for name, x in zip(net.inputs, inputs, strict=True) if x.lengths]
        #: The place of an input, a layer, and how many steps that leaves of each length.
        self._shortening = [
            (place, name, own.table.mem)
            for name, unit in units.items()
            if (own := getattr(getattr(unit, "output", None), "lengths", None)) and not own.table[1:].all()
            for place, x in enumerate(inputs)
            if x.lengths and x.lengths.counts is own.counts
        ]
        self._counted = [
            (layer, lower(Plan(front), len(inputs[0]), NumpyDevice(), padded=padded), numbers)
            for layer, front, numbers in _counted_inputs(net)
        ]
        self._lock = threading.Lock()

    def __bool__(self) -> bool:
        """Whether there is anything to check."""
        return bool(self._shortening or self._counted)

    def check(self, batches: Sequence[np.ndarray], name_of: Callable[[int], str]) -> None:
        """Padding is NaN in `batches`."""
        for place, layer, table in self._shortening:
            lengths = count_steps(batches[place])
            for index in np.flatnonzero(table[lengths] == 0)[:1].tolist():
                needed = max(np.flatnonzero(each == 0)[-1] + 1 for *_, each in self._shortening)
                raise BadFormatError(
                    f"The sequence of {name_of(index)} has the length {lengths[index]}, of which the layer "
                    f"{layer!r} leaves nothing. The net takes any from {needed} on."
                )
        for layer, front, (noun, allowed) in self._counted:
            with self._lock:  # A server checks several requests at once.
                (values,) = outputs_of(front, batches)
            is_wrong = (values < allowed.start) | (values >= allowed.stop) | (values != np.floor(values))
            for at in np.argwhere(is_wrong)[:1].tolist():
                raise BadFormatError(
                    f"The {noun} {values[tuple(at)]:.9g} in {name_of(at[0])} is not among those that the "
                    f"layer {layer!r} takes: the whole numbers from {allowed.start} to {allowed.stop - 1:,}."
                )


def admission_of(lowered: Lowered) -> Admission:
    if lowered.admission is None:
        lowered.admission = Admission(lowered.net, lowered.units, lowered.inputs)
    return lowered.admission


def _counted_inputs(net: Net) -> Iterator[tuple[str, Net, WholeNumbers]]:
    """Each layer that takes whole numbers, with the net up to those, unless that has anything to learn."""
    for node in (node for node in net.nodes if node.type and node.unit_class.TRAITS.takes_indices):
        for place, numbers in node.layer.integer_inputs(*map(net.value_of, node.inputs)).items():
            front = drop_unused(net.changed(outputs=[node.inputs[place]]))
            if all(each.type and not each.parameters and not each.partners for each in front.nodes):
                yield node.name, front, numbers
