"""Making shared weights one tensor again, where an exporter has stored them for each use."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from veles_lite.importing.onnx.programs import Body, Program, Step
from veles_lite.importing.onnx.untying import is_varied, listed

#: How many tables of one shape are compared with a layer's weights, so that the work stays linear.
_MOST_TABLES = 4


def tie(program: Program) -> Iterator[str]:
    """Change `program` so, and yield a remark if the file does not tell whether weights are shared."""
    if program.producer != "pytorch":
        return
    _tie_to_tables(program.main)
    if program.merges_equal_tensors:
        return
    program.told_apart.update(_of_one_module(program.main))
    if unknown := _tie_by_biases(program.main):
        yield (
            f"has copies of {listed(unknown)}, each of which learns on its own. Its exporter writes shared "
            "weights in that way too. Only the module itself tells which they are."
        )


def _tie_to_tables(body: Body) -> None:
    """A language model's last layer may have the weights of its embedding, which are stored transposed."""
    tables: dict[tuple[int, ...], list[Step]] = defaultdict(list)
    for step in body.steps:
        table = body.tensors.get(step.inputs[0]) if step.operator == "Gather" and step.inputs else None
        if table is not None and is_varied(table):
            tables[table.shape[::-1]].append(step)
    for step in [step for step in body.steps if step.operator == "MatMul" and len(step.inputs) == 2]:
        if (weights := body.tensors.get(step.inputs[1])) is None:
            continue
        for look_up in tables[weights.shape][:_MOST_TABLES]:
            ours, theirs = step.origin.parameters, look_up.origin.parameters
            are_two = bool(ours and theirs and ours.isdisjoint(theirs))
            table = body.tensors.get(look_up.inputs[0])
            if (
                not are_two
                and table is not None
                and table is not weights
                and np.array_equal(table.T, weights)
            ):
                del body.tensors[step.inputs[1]]
                body.steps.insert(0, Step("Transpose", look_up.inputs[:1], step.inputs[1:], {}, step.scope))
                break


def _tie_by_biases(body: Body) -> list[str]:
    """TorchScript's exporter copies transposed weights for each use, shared or not, but no shared bias.

    Returns the names of the copied weights that have no bias to tell by.
    """
    copies = {
        step.outputs[0]: step.inputs[0]
        for step in body.steps
        if step.operator == "Identity" and step.inputs and step.inputs[0].startswith("onnx::")
        if is_varied(body.tensors.get(step.inputs[0]))
    }
    stored = _stored(body)
    sums = (step.inputs for step in body.steps if step.operator == "Add" and len(step.inputs) == 2)
    biases = {y: bias for pair in sums for y, bias in (pair, pair[::-1]) if bias in stored}
    firsts: dict[tuple[str, str], str] = {}
    originals, told = set(copies.values()), set()
    for place, step in enumerate(body.steps):
        if step.operator == "MatMul" and len(step.inputs) == 2 and step.outputs[0] in biases:
            x, weights = step.inputs
            if (original := copies.get(weights, weights)) in originals:
                first = firsts.setdefault((original, biases[step.outputs[0]]), weights)
                body.steps[place] = step._replace(inputs=(x, first))
                told.add(weights)
    return [original for copy, original in copies.items() if copy not in told]


def _stored(body: Body) -> set[str]:
    """The names of the tensors, and of the copies that ``Identity`` makes."""
    return {*body.tensors, *(step.outputs[0] for step in body.steps if step.operator == "Identity")}


def _of_one_module(body: Body) -> list[str]:
    """The tensors that only calls of one module read. The exporter numbers those, as in ``norm_1``."""
    readers, stored = defaultdict(set), _stored(body)
    for step in body.steps:
        module = re.sub(r"_\d+(?=\.|$)", "", step.origin.module)
        for place, name in enumerate(step.inputs):
            if name in stored and step.operator != "Identity":
                readers[name].add((module, step.operator, place))
    return [name for name, uses in readers.items() if len(uses) == 1 and all(module for module, *_ in uses)]
