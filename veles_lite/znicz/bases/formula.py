"""The bases of the units that compute an elementwise formula of their operands, and its gradients.

A formula is a `Term`, from which `veles_lite.znicz.compute.formula` derives the NumPy code, the kernels, the
derivatives and the ONNX operators. ``activation.py`` and ``expression.py`` have the layers.
"""

from __future__ import annotations

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from veles_lite.memory import Array
from veles_lite.net.fusion import Fusion
from veles_lite.net.layer import Accesses, inherited_traits
from veles_lite.net.onnx import Builder, Port, in_unit_layout, planar
from veles_lite.net.value import Value
from veles_lite.workflow import Workflow
from veles_lite.znicz.compute.formula.derivatives import gradients
from veles_lite.znicz.compute.formula.kernels import Map, Shape, Sum
from veles_lite.znicz.compute.formula.onnx import as_onnx
from veles_lite.znicz.compute.formula.producers import Argument, Elementwise, Producer
from veles_lite.znicz.compute.formula.terms import Term, evaluate, name, names_in, substituted
from veles_lite.znicz.forward_base import Forward, store_rows
from veles_lite.znicz.gradient_base import GradientDescentBase

#: What a derivative calls `err_output` and `output`. The brackets keep these names apart from a user's.
ERRORS, OUTPUT = "(errors)", "(output)"


class Operand(NamedTuple):
    """What a name of a formula stands for."""

    #: The operand itself, which is an Array or a number.
    value: Any
    #: The Array's shape, with the axes of the output and 1 where it is broadcast. It is None for a number.
    shape: Shape | None = None
    #: Whether the Array has a row for each sample.
    has_batch: bool = False


class _Formula(Elementwise):
    """What a formula's forward and gradient units share. Subclasses define `_term` and `_operands`."""

    input: Array
    output: Array
    current_batch_size: Any

    def _term(self) -> Term:
        """Return the layer's formula."""
        raise NotImplementedError

    def _operands(self) -> dict[str, Operand]:
        """Return what each name in the layer's formula stands for."""
        raise NotImplementedError

    def _rows_to_compute(self) -> int:
        """Return how many rows to compute.

        The spare rows of a short batch are cleared instead, since an infinity there would spoil gradients.
        """
        return self.current_batch_size

    def _all_operands(self) -> dict[str, Operand]:
        """Return the operands of the formula, and for a gradient unit those of its derivatives too."""
        return self._operands()

    def _as_producer(self, term: Term) -> Producer:
        """Return `term` in the form in which a fused neighbour can compute it."""

        def value_of(key: str) -> Any:
            return self._all_operands()[key].value

        arguments = {
            key: Argument(partial(value_of, key), operand.shape, operand.has_batch)
            for key, operand in self._all_operands().items()
        }
        return Producer.of(self, term, self.output.shape, **arguments).cleared_by(self)

    def _evaluate(self, results: list[Term], operands: dict[str, Operand]) -> list[np.ndarray]:
        """Compute `results` with NumPy, each broadcast to the output's shape, without the spare rows."""
        samples, values = self._rows_to_compute(), {}
        for key in names_in(results):
            value, shape, has_batch = operands[key]
            rows = slice(samples if has_batch else None)
            values[key] = value if shape is None else value.mem.reshape(shape)[rows]
        full = (samples, *self.output.shape[1:])
        return [np.broadcast_to(each, full) for each in evaluate(results, values, self.output.dtype)]


class FormulaForward(Forward, _Formula):
    """A layer whose output is an elementwise formula."""

    TRAITS = inherited_traits(static=True)

    def numpy_run(self) -> None:
        store_rows(self.output, *self._evaluate([self._term()], self._operands()))

    def ocl_init(self) -> None:
        if self.fusion_:  # The planner has fused the layer with a neighbour; see `veles_lite.net.fusion`.
            self.build_fused()
        else:
            self._map_ = Map(self, [self._term()], _shapes(self._operands()), self.output.shape)

    def ocl_run(self) -> None:
        if self.fusion_:
            self.write_fused()
        else:
            self._map_(_values(self._operands()), self.output, samples=self._rows_to_compute())

    def producers(self) -> dict[Array, Producer]:
        return {self.output: self._as_producer(self._term())}

    def recompute(self) -> None:
        self._backend_run_()

    def to_onnx(self, graph: Builder, *inputs: Port) -> Port:
        """Export the formula. The `inputs` stand, in order, for the operands that have a batch axis."""
        # If any input is channels-first ("planar") in the ONNX graph, all operands are brought into that
        # layout.
        is_planar = any(x.is_planar for x in inputs) and Value.of(self.output).axes in ("NHW", "NHWC")
        ports, values = iter(inputs), dict[str, Any]()
        for key, (value, shape, has_batch) in self._operands().items():
            if shape is None:
                values[key] = float(value)
            elif not has_batch:
                constant = value.mem.reshape(shape[1:])
                values[key] = np.atleast_3d(constant).transpose(2, 0, 1) if is_planar else constant
            elif (x := next(ports)).is_planar and is_planar:
                values[key] = x.name
            else:
                x = Port(in_unit_layout(graph, x, *shape[1:]), shape[1:])
                values[key] = planar(graph, x) if is_planar else x.name
        return Port(as_onnx(graph, self._term(), values), self.output.shape[1:], is_planar)


class FormulaGradient(GradientDescentBase, _Formula):
    """The gradient unit of a `FormulaForward`. It differentiates the layer's formula.

    The gradient of an operand of the output's size is elementwise too. That of a broadcast operand is summed
    over the axes along which it was broadcast.
    """

    TRAITS = inherited_traits(static=True)

    def __init__(self, workflow: Workflow | None, **kwargs: Any) -> None:
        super().__init__(workflow, **kwargs)
        self.demand("output")

    def numpy_init(self) -> None:
        self._terms_ = self._gradient_terms()

    def numpy_run(self) -> None:
        operands, targets = self._all_operands(), self._gradient_arrays()
        results = self._evaluate([self._terms_[key] for key in targets], operands)
        for (key, target), result in zip(targets.items(), results, strict=True):
            _, shape, has_batch = operands[key]
            axes = [axis for axis, size in enumerate(shape or ()) if size < self.output.shape[axis]]
            if not has_batch:  # A parameter's gradient is summed over the samples too.
                axes = sorted({0, *axes})
            store_rows(target, result.sum(tuple(axes), np.float64) if axes else result)

    def ocl_init(self) -> None:
        terms, operands, shape = self._gradient_terms(), self._all_operands(), self.output.shape
        shapes = _shapes(operands)
        self._full_size_, self._map_ = self._full_size_keys(), None
        if self.fusion_:
            self.build_fused()
        elif self._full_size_:
            self._map_ = Map(self, [terms[key] for key in self._full_size_], shapes, shape)
        self._sums_ = {
            key: Sum(self, terms[key], shapes, shape, shapes[key])
            for key in self._gradient_arrays()
            if key not in self._full_size_
        }

    def ocl_run(self) -> None:
        operands, targets, samples = self._all_operands(), self._gradient_arrays(), self._rows_to_compute()
        values = _values(operands)
        if self.fusion_:
            self.write_fused()
        elif self._map_ is not None and self.need_err_input:
            self._map_(values, *(targets[key] for key in self._full_size_), samples=samples)
        for key, add_up in self._sums_.items():
            if key in targets:
                add_up(values, targets[key], samples, operands[key].has_batch)

    def work(self) -> tuple[int, int]:
        # The estimate is that two buffers are read and one is written.
        return 0, 3 * self.err_output.nbytes

    def accesses(self) -> Accesses | None:
        """Declare only the buffers that the derivatives use, such as the inputs or the output."""
        if (access := super().accesses()) is None or not self.is_initialized:
            return access
        operands, terms = self._all_operands(), self._gradient_terms()
        needed = (operands[key] for key in names_in(terms[key] for key in self._gradient_arrays()))
        return access._replace(reads=[self.err_output, *(x.value for x in needed if x.has_batch)])

    def producers(self) -> dict[Array, Producer]:
        terms, targets = self._gradient_terms(), self._gradient_arrays()
        return {targets[key]: self._as_producer(terms[key]) for key in self._full_size_keys()}

    def can_inline(self, array: Array, producer: Producer, fusion: Fusion) -> bool:
        return not self._has_sums() and super().can_inline(array, producer, fusion)

    def in_place_inputs(self, array: Array, fusion: Fusion) -> list[Array]:
        return [] if self._has_sums() else super().in_place_inputs(array, fusion)

    def _full_size_keys(self) -> list[str]:
        """Return the names of the operands that need a gradient and are not broadcast."""
        operands, shape = self._all_operands(), self.output.shape
        return [
            key for key in self._gradient_arrays() if operands[key].has_batch and operands[key].shape == shape
        ]

    def _has_sums(self) -> bool:
        """Return whether any gradient is a sum.

        The kernels for sums run last and read their operands from memory, so no operand may be fused away or
        overwritten.
        """
        return len(self._full_size_keys()) < len(self._gradient_arrays())

    def _gradient_arrays(self) -> dict[str, Array]:
        """Return the Array that receives each operand's gradient, for those that are needed."""
        raise NotImplementedError

    def _gradient_terms(self) -> dict[str, Term]:
        """Return the formula of each operand's gradient. It loads the output instead of recomputing it."""
        term, keys = self._term(), list(self._operands())
        stored = {term: name(OUTPUT)} if term.arguments else {}
        found = gradients(term, keys, name(ERRORS))
        return {key: substituted(each, stored) for key, each in zip(keys, found, strict=True)}

    def _all_operands(self) -> dict[str, Operand]:
        shape = self.output.shape
        return self._operands() | {
            ERRORS: Operand(self.err_output, shape, has_batch=True),
            OUTPUT: Operand(self.output, shape, has_batch=True),
        }


def batch_operand(array: Array, output: Array) -> Operand:
    """Return the operand for an input, which is broadcast along the axes of `output` that it lacks."""
    return Operand(array, Value.of(array).sizes_along(Value.of(output).axes), has_batch=True)


def _shapes(operands: dict[str, Operand]) -> dict[str, Any]:
    return {key: operand.shape for key, operand in operands.items()}


def _values(operands: dict[str, Operand]) -> dict[str, Any]:
    return {key: operand.value for key, operand in operands.items()}
