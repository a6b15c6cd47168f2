"""The reader of ``Einsum``, which becomes transposes, sums and matrix products."""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from veles_lite.importing.builder import Graph, Tensor, Unsupported, reads

_TERM = r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*"


class _Operand(NamedTuple):
    x: Tensor
    #: A label for each axis. The axes under an ellipsis are counted from the last: "-1", "-2" and so on.
    labels: list[str]

    @property
    def sizes(self) -> dict[str, int]:
        return dict(zip(self.labels, self.x.shape, strict=True))

    def arranged(self, *groups: Sequence[str]) -> Tensor:
        """Return the tensor with one axis for each group of labels."""
        order = [self.labels.index(label) for group in groups for label in group if label in self.labels]
        return self.x.transposed(order).reshaped([math.prod(self.sizes.get(n, 1) for n in g) for g in groups])


@reads("Einsum")
def _read_einsum(graph: Graph, *inputs: Tensor, equation: str) -> Tensor:
    terms, arrow, result = (text := "".join(equation.split())).partition("->")
    if not re.fullmatch(f"{_TERM}(,{_TERM}){{{len(inputs) - 1}}}(->{_TERM})?", text):
        raise Unsupported(f"with the equation {equation!r:.80} for {len(inputs)} inputs")
    operands = [
        _Operand(x, _labels(term, x.ndim - len(term.replace("...", ""))))
        for term, x in zip(terms.split(","), inputs, strict=True)
    ]
    all_labels = [label for operand in operands for label in operand.labels]
    if not arrow:  # The result then has the labels that occur once, in alphabetical order.
        result = "..." + "".join(sorted(n for n in all_labels if n.isalpha() and all_labels.count(n) == 1))
    result_labels = _labels(result, len({label for label in all_labels if not label.isalpha()}))
    fits = all(len(labels) == x.ndim for x, labels in operands)
    if not (fits and len(set(result_labels) & set(all_labels)) == len(result_labels)):
        raise Unsupported(f"with the equation {equation!r:.80} for {[x.ndim for x in inputs]} axes")
    total, *others = (_diagonal(graph, operand) for operand in operands)
    while others:
        total = _product(
            graph, total, others.pop(0), {*result_labels, *(n for x in others for n in x.labels)}
        )
    return _sum_others(graph, total, result_labels).arranged(*([label] for label in result_labels))


def _labels(term: str, ellipsis_axes: int) -> list[str]:
    """Return a label for each axis of `term`, in which an ellipsis stands for `ellipsis_axes` axes."""
    before, dots, after = term.partition("...")
    return [*before, *map(str, range(-ellipsis_axes if dots else 0, 0)), *after]


def _diagonal(graph: Graph, operand: _Operand) -> _Operand:
    """Return `operand` with each label only once, by taking the diagonal of repeated ones."""
    x, labels = operand
    label = next((label for label in labels if labels.count(label) > 1), None)
    if label is None:
        return operand
    first, second = [axis for axis, other in enumerate(labels) if other == label][:2]
    others = [other for axis, other in enumerate(labels) if axis not in (first, second)]
    x, size = x.moved(second, -1).moved(first, -2), x.shape[first]
    cells = graph.node("Gather", x.reshaped((*x.shape[:-2], size**2)), np.arange(size) * (size + 1), axis=-1)
    return _diagonal(graph, _Operand(cells, [*others, label]))


def _sum_others(graph: Graph, operand: _Operand, kept: Collection[str]) -> _Operand:
    """Sum `operand` over all labels but the `kept` ones."""
    x, labels = operand
    if axes := [axis for axis, label in enumerate(labels) if label not in kept]:
        is_trivial = all(x.shape[axis] == 1 and axis != x.batch_axis for axis in axes)
        x = graph.node("Squeeze", x, axes) if is_trivial else graph.node("ReduceSum", x, axes, keepdims=0)
    return _Operand(x, [label for label in labels if label in kept])


def _product(graph: Graph, a: _Operand, b: _Operand, kept: Collection[str]) -> _Operand:
    """Multiply two operands, and sum over all labels but the `kept` ones."""
    common = {n for n in a.labels if a.sizes[n] == b.sizes.get(n)}
    if any(min(a.sizes[n], b.sizes[n]) > 1 for n in {*a.labels} & {*b.labels} - common):
        raise Unsupported("of tensors whose sizes differ along one label")
    a, b = (_sum_others(graph, operand, {*kept, *common}) for operand in (a, b))
    # Arrange both as stacks of matrices, (leading..., rows, depth) and (leading..., depth, columns).
    batches = {operand.labels[axis] for operand in (a, b) if (axis := operand.x.batch_axis) is not None}
    labels = [label for label in dict.fromkeys(a.labels + b.labels) if label in kept]
    leading = [label for label in labels if label in batches or (label in a.labels and label in b.labels)]
    rows, columns = ([n for n in operand.labels if n in labels and n not in leading] for operand in (a, b))
    depth, stack = [label for label in a.labels if label not in kept], [[label] for label in leading]
    y = graph.node("MatMul", a.arranged(*stack, rows, depth), b.arranged(*stack, depth, columns))
    sizes = (*y.shape[:-2], *(a.sizes[n] for n in rows), *(b.sizes[n] for n in columns))
    return _Operand(y.reshaped(sizes), [*leading, *rows, *columns])
