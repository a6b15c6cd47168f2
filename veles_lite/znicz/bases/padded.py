"""Wrappers that run a layer on a batch of padded sequences, so that padding changes no result.

A layer only declares a `Padding`, in ``over_padding``. Its base class then makes a wrapper, which is called
in place of each run. Between units all padding is 0, in values and in gradients. If a layer needs another
value there, the wrapper has `PaddingOps` write it into the input for as long as the layer runs.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from veles_lite.engine.lengths import Lengths, PaddingOps
from veles_lite.error import BadFormatError
from veles_lite.memory import Array
from veles_lite.net.layer import LAST_STEP, Padding

if TYPE_CHECKING:
    from veles_lite.accelerated_units import AcceleratedUnit
    from veles_lite.znicz.forward_base import Forward
    from veles_lite.znicz.gradient_base import GradientDescentBase

_REFUSAL_HINT = (
    "Take the steps together first, with 'lstm', 'gru', global pooling or 'reduce', "
    "or cut all sequences to one length."
)


class PaddedForward:
    """The wrapper of each run of an initialized `layer`. The constructor sets ``output.lengths``."""

    def __init__(self, layer: Forward) -> None:
        inputs, output = layer.input_arrays(), layer.output
        rule: Padding | None = layer.over_padding()
        if rule is None:
            raise BadFormatError(
                f"{layer} cannot leave out the padding of sequences that differ in length. {_REFUSAL_HINT}"
            )
        self.rule, self.input_lengths = rule, _common_lengths(layer, inputs)
        self.lengths = output.lengths = self.input_lengths.mapped(rule.lengths) if rule.lengths else None
        self.inputs = {index: PaddingOps(layer, x, x.lengths) for index, x in enumerate(inputs) if x.lengths}
        self._output = PaddingOps(layer, output, self.lengths) if self.lengths else None
        # A mean over padded steps divides by too many of them. These factors correct that afterwards.
        self.factors = rule.factors and rule.factors(np.maximum(self.input_lengths.table.mem, 1))
        self._scaling = self.scaling_of(layer, output)

    def __call__(self, layer: Forward, run: Callable[[], None]) -> None:
        inputs = layer.input_arrays()
        filled = [(ops, inputs[index]) for index, ops in self.inputs.items()]
        _run_with_fill(run, self.rule.fill, filled)
        if self._scaling is not None:
            self._scaling.scale_last(layer.output)
        if self._output is not None:
            self._output.fill(layer.output, 0)

    def scaling_of(self, unit: AcceleratedUnit, output: Array) -> PaddingOps | None:
        """Return the `PaddingOps` that scales the last steps of `output` by `factors`, if there are any.

        An output that has no steps is treated as a sequence of one step.
        """
        if self.factors is None:
            return None
        rows = output.view((len(output), 1, output.sample_size)) if self.lengths is None else output
        ops = PaddingOps(unit, rows, self.lengths or self.input_lengths.mapped(np.ones_like))
        ops.prepare_scaling(self.factors)
        return ops


class PaddedGradient:
    """The wrapper of each run of the gradient `unit` of a `layer` that reads padded sequences."""

    def __init__(self, unit: GradientDescentBase, layer: Forward) -> None:
        forward: PaddedForward = layer.wrapper_
        inputs, self._fill = layer.input_arrays(), forward.rule.fill
        self._inputs = {
            index: PaddingOps(unit, inputs[index], inputs[index].lengths) for index in forward.inputs
        }
        self._output = None
        # A derivative may be computed from the output, so the output's padding has to be filled too.
        if self._fill is LAST_STEP and forward.lengths:
            self._output = PaddingOps(unit, layer.output, forward.lengths)
        self._scaling = forward.scaling_of(unit, layer.output)

    def __call__(self, unit: GradientDescentBase, run: Callable[[], None]) -> None:
        layer, accesses = unit.forward_unit, unit.accesses()
        assert layer is not None
        inputs = layer.input_arrays()
        padded = [
            *((each, inputs[index]) for index, each in self._inputs.items()),
            (self._output, layer.output),
        ]
        # Only arrays that the unit reads are filled, since the others' memory may have been reused.
        read = [(each, x) for each, x in padded if each and (accesses is None or x in accesses.reads)]
        if self._scaling is not None:
            self._scaling.scale_last(unit.err_output)
        _run_with_fill(run, self._fill, read)
        if self._scaling is not None:
            self._scaling.scale_last(unit.err_output, undoes=True)
        if not unit.need_err_input:
            return
        names = getattr(unit, "err_input_names", ["err_input"])
        for index, each in self._inputs.items():
            if self._fill is LAST_STEP:  # The copies of the last step pass their gradients on to it.
                each.fold_into_last(getattr(unit, names[index]))
            else:
                each.fill(getattr(unit, names[index]), 0)


def _run_with_fill(run: Callable[[], None], fill: Any, arrays: list[tuple[PaddingOps, Array]]) -> None:
    """Call `run` while the padding of `arrays` holds `fill`, and clear the padding again afterwards."""
    if fill == 0:
        run()
        return
    for ops, array in arrays:
        if fill is LAST_STEP:
            ops.repeat_last(array)
        else:
            ops.fill(array, fill)
    run()
    for ops, array in arrays:
        ops.fill(array, 0)


def _common_lengths(layer: Forward, inputs: list[Array]) -> Lengths:
    """Return the lengths of the inputs with the most steps, which must agree. A single step is broadcast."""
    padded = [x for x in inputs if x.lengths]
    first, *others = (x.lengths for x in padded if x.shape[1] == max(each.shape[1] for each in padded))
    if not all(map(first.equals, others)):
        raise BadFormatError(f"The inputs of {layer} are sequences whose lengths do not always agree.")
    return first
