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
_GRAPH_SIGNATURE_KEY = "pkg.torch.export.ExportedProgram.graph_signature"

#: The names of the parameters that a step read in PyTorch. Steps with a common owner share their weights.
#: The set is empty if the file does not tell.
Owners = frozenset[str]


def untie(program: Program) -> Iterator[str]:
    """Give each layer its own weights back, where the exporter has merged equal tensors.

    It changes `program`, and yields a warning if the file does not tell whether weights are shared.
    """
    if program.merges_equal_tensors:
        untying = _Untying(program)
        if unknown := untying.run():
            yield (
                f"uses {_describe_weights(unknown)} in several layers, which therefore learn as one. "
                "Its exporter also merges weights that are only equal, such as those of copied layers before "
                "any training."
            )
        if calls := _lost_calls(program.main.steps, untying.has_found_copies):
            yield (
                f"lacks the layer {calls[0]!r:.100} of its source. Its exporter makes one layer of several "
                "that have equal weights and the same input, so they learn as one."
            )


def _lost_calls(steps: Sequence[Step], has_copies: bool) -> list[str]:
    """Return the source's layers whose results are read, but which have no node of their own."""
    calls = {step.origin.call for step in steps}
    # A layer with a batch norm folded in may be noted as the norm's call, whose argument is the layer's
    # call. That call is not lost, so layers do not count as readers.
    readers = (step for step in steps if step.operator not in _LAYERS)
    expected = {name for step in readers for name in step.origin.arguments if _LAYER_CALL.fullmatch(name)}
    # The readers of a merged layer may have been merged too. Then only a gap in the numbering shows it.
    if has_copies:
        count = sum(call.startswith("linear") for call in calls)
        expected.update(f"linear_{number}" for number in range(1, count))
    return sorted(expected - calls)


def _lacks_parameters(step: Step, of_module: Owners) -> bool:
    """Whether the step is a norm whose scale and shift exist only because ONNX requires them."""
    if not (step.operator.endswith("Normalization") and step.origin.call):
        return False
    is_of_groups = step.origin.call.startswith("group_norm") and step.operator == "InstanceNormalization"
    return is_of_groups or not (step.origin.parameters or of_module)


def _describe_weights(names: Sequence[str]) -> str:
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
        self._body, self._distinct_tensors = program.main, program.distinct_tensors
        signature = program.graph_metadata.get(_GRAPH_SIGNATURE_KEY, "")
        #: Each parameter's name in the state dict, such as ``fc.weight``, by its name in the notes.
        self._targets = dict(re.findall(r"(p_\w+): PARAMETER target='([^']*)'", signature))
        self._names = {*self._body.inputs, *self._body.tensors}
        self._names.update(name for step in self._body.steps for name in step.outputs)
        self._numbers = itertools.count(2)
        #: The steps that compute on weights alone, by their outputs.
        self._producers: dict[str, Step] = {}
        #: The copies of each weight so far, as (owners, role, name of the copy). A role is an operator and
        #: the position of its input. It is None unless the tensor holds one number throughout.
        self._copies: dict[str, list[tuple[Owners, object, str]]] = defaultdict(list)
        self._steps: list[Step] = []
        #: The weights whose owners the file does not tell, and how many layers read each tensor.
        self._of_unknown_owner: dict[str, None] = {}
        self._layer_counts: Counter[str] = Counter()
        self._restored_biases: set[str] = set()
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
                    self._producers.update(dict.fromkeys(filter(None, step.outputs), step))
            else:
                inputs = self._inputs_of(step, of_modules[step.origin.module])
                step = self._with_bias(step._replace(inputs=tuple(inputs)))
            self._steps.append(step)
        self._body.steps = self._needed_steps()
        # A uniform tensor with a use of unknown owner may still be several parameters that were merged.
        self._distinct_tensors -= {name for name in self._of_unknown_owner if self._is_uniform(name)}
        return [
            name
            for name in self._of_unknown_owner
            if self._layer_counts[name] > 1 and not self._is_uniform(name)
        ]

    def _inputs_of(self, step: Step, of_module: Owners) -> Iterator[str]:
        """Yield the step's inputs, with each weight replaced by the copy that belongs to this layer."""
        for index, name in enumerate(step.inputs):
            is_scale_or_shift = index in (1, 2)
            if is_scale_or_shift and _lacks_parameters(step, of_module) and self._is_uniform(name):
                yield self._copy_as_literal(name)
                continue
            if not self._is_weights(name):
                yield name
                continue
            is_bias = step.operator == "Add" and np.ndim(self._body.tensors.get(name, 0)) == 1
            belongs_to_layer = is_bias or step.operator in _LAYERS
            if owners := step.origin.parameters or (of_module if belongs_to_layer else None):
                name = self._copy_for(name, owners, (step.operator, index))
            else:
                self._of_unknown_owner[name] = None
            if belongs_to_layer:
                self._layer_counts[name] += 1
            yield name

    def _copy_as_literal(self, name: str) -> str:
        """Copy a tensor to a name that `Weights` takes for a literal, so that it is not learned."""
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
            self._restored_biases.add(bias)
            self._distinct_tensors.add(bias)
        return step._replace(inputs=(*step.inputs, bias)) if bias in self._restored_biases else step

    def _is_weights(self, name: str) -> bool:
        tensors = self._body.tensors
        return name in self._producers or (name in tensors and _may_be_weights(tensors[name]))

    def _is_uniform(self, name: str) -> bool:
        """Whether the tensor holds one number throughout, as the ones and zeros of a fresh norm do."""
        array = self._body.tensors.get(name)
        return array is not None and (array.size == 1 or (_may_be_weights(array) and not is_varied(array)))

    def _copy_for(self, name: str, owners: Owners, role: object) -> str:
        """Return the name of the copy of the value `name` that belongs to `owners`."""
        # One tensor of zeros may stand for several arrays of the same layer, so each role gets a copy.
        key = role if self._is_uniform(name) else None
        for others, other_key, copy in self._copies[name]:
            if others & owners and other_key == key:
                return copy
        copy = (
            self._copy_step(name, owners, role)
            if name in self._producers
            else self._copy_tensor(name, owners)
        )
        self._copies[name].append((owners, key, copy))
        return copy

    def _copy_tensor(self, name: str, owners: Owners) -> str:
        """Return a copy's name, if possible the parameter's own. The first owner keeps the original."""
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
        self._distinct_tensors.add(copy)
        return copy

    def _copy_step(self, name: str, owners: Owners, role: object) -> str:
        step = self._producers[name]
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

    def _needed_steps(self) -> list[Step]:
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
    program.distinct_tensors.update(_read_by_one_module(program.main))
    if unknown := _tie_by_biases(program.main):
        yield (
            f"has copies of {_describe_weights(unknown)}, each of which learns on its own. Its exporter also "
            "writes shared weights as copies. Import the module itself to keep them shared."
        )


def _tie_to_tables(body: Body) -> None:
    """Tie weights that equal a transposed embedding table to it, as in a language model's last layer."""
    tables: dict[tuple[int, ...], list[Step]] = defaultdict(list)
    for step in body.steps:
        table = body.tensors.get(step.inputs[0]) if step.operator == "Gather" and step.inputs else None
        if table is not None and is_varied(table):
            tables[table.shape[::-1]].append(step)
    for step in [step for step in body.steps if step.operator == "MatMul" and len(step.inputs) == 2]:
        if (weights := body.tensors.get(step.inputs[1])) is None:
            continue
        for gather in tables[weights.shape][:_MOST_TABLES]:
            of_product, of_table = step.origin.parameters, gather.origin.parameters
            are_distinct = bool(of_product and of_table and of_product.isdisjoint(of_table))
            table = body.tensors.get(gather.inputs[0])
            if (
                not are_distinct
                and table is not None
                and table is not weights
                and np.array_equal(table.T, weights)
            ):
                del body.tensors[step.inputs[1]]
                body.steps.insert(0, Step("Transpose", gather.inputs[:1], step.inputs[1:], {}, step.scope))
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
    stored = _stored_names(body)
    sums = (step.inputs for step in body.steps if step.operator == "Add" and len(step.inputs) == 2)
    biases = {y: bias for pair in sums for y, bias in (pair, pair[::-1]) if bias in stored}
    firsts: dict[tuple[str, str], str] = {}
    originals, resolved = set(copies.values()), set()
    for index, step in enumerate(body.steps):
        if step.operator == "MatMul" and len(step.inputs) == 2 and step.outputs[0] in biases:
            x, weights = step.inputs
            if (original := copies.get(weights, weights)) in originals:
                first = firsts.setdefault((original, biases[step.outputs[0]]), weights)
                body.steps[index] = step._replace(inputs=(x, first))
                resolved.add(weights)
    return [original for copy, original in copies.items() if copy not in resolved]


def _stored_names(body: Body) -> set[str]:
    """Return the names of the stored tensors, and of the copies that ``Identity`` makes."""
    return {*body.tensors, *(step.outputs[0] for step in body.steps if step.operator == "Identity")}


def _read_by_one_module(body: Body) -> list[str]:
    """Return the tensors that only one module reads. Its calls are numbered, as in ``norm_1``."""
    readers, stored = defaultdict(set), _stored_names(body)
    for step in body.steps:
        module = re.sub(r"_\d+(?=\.|$)", "", step.origin.module)
        for index, name in enumerate(step.inputs):
            if name in stored and step.operator != "Identity":
                readers[name].add((module, step.operator, index))
    return [name for name, uses in readers.items() if len(uses) == 1 and all(module for module, *_ in uses)]
