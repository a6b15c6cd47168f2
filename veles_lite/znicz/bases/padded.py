"""Runs a layer on padded sequences as if each were alone, by the `Padding` that the layer declares.

Between units all padding is 0, in values and in errors. A layer that needs something else there gets it in
place, for as long as it runs.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from veles_lite.engine.lengths import Ends, Lengths
from veles_lite.error import BadFormatError
from veles_lite.memory import Array
from veles_lite.net.layer import LAST_STEP, Padding

_ENDS_HINT = (
    "Take the steps together first, with 'lstm', 'gru', global pooling or 'reduce', "
    "or cut all sequences to one length."
)


class PaddedForward:
    """Gives the output of an initialized `layer` its lengths, and then wraps each of its runs."""

    def __init__(self, layer: Any) -> None:
        inputs, output = layer.input_arrays(), layer.output
        rule: Padding | None = layer.over_padding()
        if rule is None:
            raise BadFormatError(
                f"{layer} cannot leave out the padding of sequences that differ in length. {_ENDS_HINT}"
            )
        self.rule, self.given = rule, _common_lengths(layer, inputs)
        self.lengths = output.lengths = self.given.mapped(rule.lengths) if rule.lengths else None
        self.inputs = {place: Ends(layer, x, x.lengths) for place, x in enumerate(inputs) if x.lengths}
        self._output = Ends(layer, output, self.lengths) if self.lengths else None
        self.factors = rule.factors and rule.factors(np.maximum(self.given.table.mem, 1))
        self._scaling = self.scaling_of(layer, output)

    def __call__(self, layer: Any, run: Callable[[], None]) -> None:
        inputs = layer.input_arrays()
        filled = [(ends, inputs[place]) for place, ends in self.inputs.items()]
        _run_filled(run, self.rule.fill, filled)
        if self._scaling is not None:
            self._scaling.scale_last(layer.output)
        if self._output is not None:
            self._output.fill(layer.output, 0)

    def scaling_of(self, unit: Any, output: Array) -> Ends | None:
        """An output without steps counts as one step."""
        if self.factors is None:
            return None
        rows = output.view((len(output), 1, output.sample_size)) if self.lengths is None else output
        ends = Ends(unit, rows, self.lengths or self.given.mapped(np.ones_like))
        ends.prepare_scaling(self.factors)
        return ends


class PaddedGradient:
    """The same for the gradient unit of that layer."""

    def __init__(self, unit: Any, layer: Any) -> None:
        forward: PaddedForward = layer.wrapper_
        inputs, self._fill = layer.input_arrays(), forward.rule.fill
        self._inputs = {place: Ends(unit, inputs[place], inputs[place].lengths) for place in forward.inputs}
        # A derivative may be taken from the output, which then has to be as it was computed.
        self._output = None
        if self._fill is LAST_STEP and forward.lengths:
            self._output = Ends(unit, layer.output, forward.lengths)
        self._scaling = forward.scaling_of(unit, layer.output)

    def __call__(self, unit: Any, run: Callable[[], None]) -> None:
        layer, traffic = unit.forward_unit, unit.accesses()
        inputs = layer.input_arrays()
        ends = [
            *((each, inputs[place]) for place, each in self._inputs.items()),
            (self._output, layer.output),
        ]
        # The memory of an array that it does not read may serve another by now.
        read = [(each, x) for each, x in ends if each and (traffic is None or x in traffic.reads)]
        if self._scaling is not None:
            self._scaling.scale_last(unit.err_output)
        _run_filled(run, self._fill, read)
        if self._scaling is not None:
            self._scaling.scale_last(unit.err_output, undoes=True)
        names = getattr(unit, "err_input_names", ["err_input"])
        for place, each in self._inputs.items() if unit.need_err_input else ():
            clear = each.fold_into_last if self._fill is LAST_STEP else functools.partial(each.fill, value=0)
            clear(getattr(unit, names[place]))


def _run_filled(run: Callable[[], None], fill: Any, arrays: list[tuple[Ends, Array]]) -> None:
    for ends, array in arrays if fill != 0 else ():
        ends.repeat_last(array) if fill is LAST_STEP else ends.fill(array, fill)
    run()
    for ends, array in arrays if fill != 0 else ():
        ends.fill(array, 0)


def _common_lengths(layer: Any, inputs: list[Array]) -> Lengths:
    """Those of the longest inputs. One of a single step is repeated."""
    padded = [x for x in inputs if x.lengths]
    first, *others = (x.lengths for x in padded if x.shape[1] == max(each.shape[1] for each in padded))
    if not all(map(first.equals, others)):
        raise BadFormatError(f"The inputs of {layer} are sequences whose lengths do not always agree.")
    return first
