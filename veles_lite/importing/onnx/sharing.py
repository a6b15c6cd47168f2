"""Recovering which layers share their weights, which PyTorch's exporters obscure in two opposite ways.

The default exporter merges equal tensors, such as those of a fresh ``TransformerEncoder``, whose layers are
copies of one. It notes at each node which parameters were read, so `untie` can give each layer its own back.
Exporters also store shared weights once for each use, and `tie` joins those again.
"""

from __future__ import annotations

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from veles_lite.importing.onnx.programs import Body, Program, Step

#: The tensors that these operators read are weights, even where the exporter has noted no parameter.
_LAYERS = ("MatMul", "Gemm", "Conv", "ConvTranspose", "LSTM", "GRU")
#: Exporters rearrange weights in a few steps. Longer chains are not copied.
_LONGEST_CHAIN = 32
_LAYER_CALL = re.compile(r"(linear|conv\dd)(_\d+)?")
_SIGNATURE = "pkg.torch.export.ExportedProgram.graph_signature"

#: The names of the parameters that a step read in the source. It is empty if the file does not tell.
Owners = frozenset[str]


def untie(program: Program) -> Iterator[str]:
    """Give each layer its own weights back, where the exporter has merged equal tensors.

    It changes `program`, and yields a warning if the file does not tell whether weights are shared.
    """
    if program.merges_equal_tensors:
        untying = _Untying(program)
        if unknown := untying.run():
            yield (
                f"uses {listed(unknown)} in several layers, which therefore learn as one. Its exporter also "
                "merges weights that are only equal, such as those of copied layers before any training."
            )
        if calls := _lost_calls(program.main.steps, untying.has_found_copies):
            yield (
                f"lacks the layer {calls[0]!r:.100} of its source. Its exporter makes one layer of several "
                "that have equal weights and the same input, so they learn as one."
            )


def _lost_calls(steps: Sequence[Step], has_copies: bool) -> list[str]:
    """Return the source's layers whose results are read, but which have no node of their own."""
    calls = {step.origin.call for step in steps}
    # A layer that has taken in a batch norm may be noted as that, and so seem to read itself.
    readers = (step for step in steps if step.operator not in _LAYERS)
    expected = {name for step in readers for name in step.origin.arguments if _LAYER_CALL.fullmatch(name)}
    if has_copies:  # What read a merged layer may have been merged too, which leaves a gap in the numbers.
        count = sum(call.startswith("linear") for call in calls)
        expected.update(f"linear_{number}" for number in range(1, count))
    return sorted(expected - calls)


def _lacks_parameters(step: Step, of_module: Owners) -> bool:
    """Whether the step is a norm whose scale and shift exist only because ONNX requires them."""
    if not (step.operator.endswith("Normalization") and step.origin.call):
        return False
    is_of_groups = step.origin.call.startswith("group_norm") and step.operator == "InstanceNormalization"
    return is_of_groups or not (step.origin.parameters or of_module)


def listed(names: Sequence[str]) -> str:
    first, *others = dict.fromkeys(names)
    return f"the weights {first!r:.100}" + (f" and {len(others)} more" if others else "")


def _may_be_weights(array: np.ndarray) -> bool:
    return array.dtype.name.lstrip("b").startswith("float") and array.size > 1


def is_varied(array: np.ndarray | None) -> bool:
    """Whether `array` could be weights, and is not one number throughout."""
    return array is not None and _may_be_weights(array) and bool(array.min() != array.max())


class _Untying:
    """Gives each layer its own copy of a merged tensor, and of the steps that rearrange that tensor."""

    def __init__(self, program: Program) -> None:
        self._body, self._distinct = program.main, program.distinct_tensors
        signature = program.graph_metadata.get(_SIGNATURE, "")
        self._targets = dict(re.findall(r"(p_\w+): PARAMETER target='([^']*)'", signature))
        self._names = {*self._body.inputs, *self._body.tensors}
        self._names.update(name for step in self._body.steps for name in step.outputs)
        self._numbers = itertools.count(2)
        #: The steps that compute on weights alone, by their outputs.
        self._makers: dict[str, Step] = {}
        #: For each value that is computed from weights alone: its owners so far, their role, and their copy.
        self._copies: dict[str, list[tuple[Owners, object, str]]] = defaultdict(list)
        self._steps: list[Step] = []
        #: The weights whose owners the file does not tell, and how many layers read each tensor.
        self._of_unknown_owner: dict[str, None] = {}
        self._layers: Counter[str] = Counter()
        self._restored: set[str] = set()
        self.has_found_copies = False

    def run(self) -> list[str]:
        """Rewrite the graph, and return the names of the weights that may or may not be shared."""
        constants, of_modules = {"", *self._body.tensors}, defaultdict[str, Owners](frozenset)
        depths: Counter[str] = Counter()
        for step in (step for step in self._body.steps if step.origin.module):
            of_modules[step.origin.module] |= step.origin.parameters
        for step in self._body.steps:
            if constants.issuperset(step.inputs) and not step.bodies:
                constants.update(step.outputs)
                depth = 1 + max((depths[name] for name in step.inputs), default=0)
                depths.update(dict.fromkeys(filter(None, step.outputs), depth))
                if depth <= _LONGEST_CHAIN and any(map(self._is_weights, step.inputs)):
                    self._makers.update(dict.fromkeys(filter(None, step.outputs), step))
            else:
                inputs = self._inputs_of(step, of_modules[step.origin.module])
                step = self._with_bias(step._replace(inputs=tuple(inputs)))
            self._steps.append(step)
        self._body.steps = self._needed()
        # Without its owner, a use of a uniform tensor must not share it with the first that had one.
        self._distinct -= {name for name in self._of_unknown_owner if self._is_uniform(name)}
        return [
            name for name in self._of_unknown_owner if self._layers[name] > 1 and not self._is_uniform(name)
        ]

    def _inputs_of(self, step: Step, of_module: Owners) -> Iterator[str]:
        for place, name in enumerate(step.inputs):
            if place in (1, 2) and _lacks_parameters(step, of_module) and self._is_uniform(name):
                yield self._literal(name)
                continue
            if not self._is_weights(name):
                yield name
                continue
            is_bias = step.operator == "Add" and np.ndim(self._body.tensors.get(name, 0)) == 1
            belongs_to_layer = is_bias or step.operator in _LAYERS
            if owners := step.origin.parameters or (of_module if belongs_to_layer else None):
                name = self._copy_for(name, owners, (step.operator, place))
            else:
                self._of_unknown_owner[name] = None
            self._layers[name] += belongs_to_layer
            yield name

    def _literal(self, name: str) -> str:
        literal = self._new_name("literal")
        self._body.tensors[literal] = self._body.tensors[name]
        return literal

    def _with_bias(self, step: Step) -> Step:
        """Return the step with the bias that the exporter left out for being zero, so that it learns."""
        targets = (self._targets.get(name, "") for name in step.origin.parameters)
        bias = next((name for name in targets if name.rpartition(".")[2] == "bias"), None)
        if bias is None or step.operator not in ("Gemm", "Conv") or len(step.inputs) != 2:
            return step
        if (weights := self._body.tensors.get(step.inputs[1])) is None or weights.ndim < 2:
            return step
        if bias not in self._names:
            axis = 0 if step.operator == "Conv" or step.attributes.get("transB") else 1
            self._body.tensors[bias] = np.zeros(weights.shape[axis], weights.dtype)
            self._names.add(bias)
            self._restored.add(bias)
            self._distinct.add(bias)
        return step._replace(inputs=(*step.inputs, bias)) if bias in self._restored else step

    def _is_weights(self, name: str) -> bool:
        tensors = self._body.tensors
        return name in self._makers or (name in tensors and _may_be_weights(tensors[name]))

    def _is_uniform(self, name: str) -> bool:
        array = self._body.tensors.get(name)
        return array is not None and (array.size == 1 or (_may_be_weights(array) and not is_varied(array)))

    def _copy_for(self, name: str, owners: Owners, role: object) -> str:
        """Return the name of the copy of the value `name` that belongs to `owners`."""
        # The zeros of a fresh layer stand for several of its arrays, so there the role counts too.
        key = role if self._is_uniform(name) else None
        for others, their_key, copy in self._copies[name]:
            if others & owners and their_key == key:
                return copy
        copy = self._copied_step(name, owners, role) if name in self._makers else self._copied(name, owners)
        self._copies[name].append((owners, key, copy))
        return copy

    def _copied(self, name: str, owners: Owners) -> str:
        if not self._copies[name]:
            copy = name
        else:
            ending = f".{name.rpartition('.')[2]}"
            targets = (self._targets.get(owner, "") for owner in sorted(owners))
            own = (target for target in targets if target.endswith(ending) and target not in self._names)
            copy = next(own, None) or self._new_name(name)
            self.has_found_copies |= not self._is_uniform(name)
            self._names.add(copy)
            self._body.tensors[copy] = self._body.tensors[name]
        self._distinct.add(copy)
        return copy

    def _copied_step(self, name: str, owners: Owners, role: object) -> str:
        step = self._makers[name]
        inputs = tuple(
            self._copy_for(each, owners, role) if self._is_weights(each) else each for each in step.inputs
        )
        if inputs == step.inputs:
            return name
        copy = self._new_name(name)
        outputs = tuple(copy if each == name else "" for each in step.outputs)
        self._steps.append(step._replace(inputs=inputs, outputs=outputs))
        return copy

    def _new_name(self, name: str) -> str:
        """Return an unused name like `name`. `Weights` recognises computed tensors by that pattern."""
        stem = re.sub(r"_\d+$", "", name)
        names = (f"{stem}_copy_{number}" for number in self._numbers)
        self._names.add(copy := next(each for each in names if each not in self._names))
        return copy

    def _needed(self) -> list[Step]:
        needed, steps = set(self._body.outputs), list[Step]()
        for step in reversed(self._steps):
            if needed.intersection(step.outputs):
                needed.update(step.needs)
                steps.append(step)
        return steps[::-1]


#: How many tables of one shape are compared with a layer's weights, so that the work stays linear.
_MOST_TABLES = 4


def tie(program: Program) -> Iterator[str]:
    """Make shared weights one tensor again, where the exporter has stored a copy for each use.

    It changes `program`, and yields a warning if the file does not tell whether weights are shared.
    """
    if program.producer != "pytorch":
        return
    _tie_to_tables(program.main)
    if program.merges_equal_tensors:
        return
    program.distinct_tensors.update(_of_one_module(program.main))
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
    """Tie the copies of weights whose layers share a bias, and return those that have no bias.

    TorchScript's exporter copies transposed weights for each use, shared or not, but never copies a shared
    bias.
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
    """Return the names of the stored tensors, and of the copies that ``Identity`` makes."""
    return {*body.tensors, *(step.outputs[0] for step in body.steps if step.operator == "Identity")}


def _of_one_module(body: Body) -> list[str]:
    """Return the tensors that only one module reads. Its calls are numbered, as in ``norm_1``."""
    readers, stored = defaultdict(set), _stored(body)
    for step in body.steps:
        module = re.sub(r"_\d+(?=\.|$)", "", step.origin.module)
        for place, name in enumerate(step.inputs):
            if name in stored and step.operator != "Identity":
                readers[name].add((module, step.operator, place))
    return [name for name, uses in readers.items() if len(uses) == 1 and all(module for module, *_ in uses)]
