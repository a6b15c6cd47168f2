"""The net: a graph of nodes, and what users do with one."""

from __future__ import annotations

import contextlib
import fnmatch
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from veles_lite import prng
from veles_lite.accelerated_units import default_dtype
from veles_lite.backends import Device, device_from
from veles_lite.config import root
from veles_lite.error import ConfigError, GraphError
from veles_lite.net import heads, running
from veles_lite.net import state_dict as _state_dict
from veles_lite.net import table as _table
from veles_lite.net.input_checks import admission_of
from veles_lite.net.layer import SIZE
from veles_lite.net.layer_list import INPUT, node_of, resolve_layers
from veles_lite.net.lowering import Lowered, Plan, lower
from veles_lite.net.node import Node
from veles_lite.net.passes import for_inference
from veles_lite.net.shapes import with_shapes, with_state
from veles_lite.net.signature import signature_of
from veles_lite.net.source import Arrangement, End, Source
from veles_lite.net.value import Value
from veles_lite.signature import Signature
from veles_lite.support.spelling import nearest_hint
from veles_lite.support.text import table


class Net:
    """A graph of layers with their settings and parameters, apart from any device, batch size or data.

    Only `load_state_dict` changes a net. The other methods that give one give a new one.
    """

    def __init__(
        self,
        inputs: Mapping[str, Any],
        nodes: Iterable[Node],
        outputs: Iterable[str],
        seed: int | None = None,
    ) -> None:
        #: The `Value` of each input, by name.
        self.inputs = dict(inputs)
        self._nodes = {node.name: node for node in nodes}
        #: The names of the layers whose outputs the net gives.
        self.outputs = tuple(outputs)
        #: The seed of its starting values and its random layers.
        self.seed = prng.current_seed() if seed is None else seed
        #: The names and layouts that the net has in the model that it was imported from.
        self.source = Source()
        #: The units of the last call, for a next one like it.
        self._idle: dict[Any, Lowered] = {}

    @classmethod
    def from_layers(
        cls,
        layers: Sequence[Any],
        sample_shape: Any,
        *,
        layout: str | Mapping[str, str] | None = None,
        outputs: Sequence[str] | None = None,
        dtype: DTypeLike | None = None,
    ) -> Net:
        """The net of a layer list, under the present seed, and the present precision unless given `dtype`.

        For several inputs, `sample_shape` and `layout` map their names. `layout` names the axes where the
        rank would suggest others, such as ``"NTC"``. `outputs` is by default the last layer.
        """
        shapes = dict(sample_shape) if isinstance(sample_shape, Mapping) else {INPUT: sample_shape}
        layouts = layout if isinstance(layout, Mapping) else dict.fromkeys(shapes, layout)
        if not shapes or set(layouts) - set(shapes):
            raise ConfigError(f"A net needs a sample_shape for each input, and has {sample_shape!r}.")
        if (real := np.dtype(default_dtype() if dtype is None else dtype)).char not in "fd":
            raise ConfigError(f"A net computes in float32 or float64, not in {real}.")
        inputs = {name: Value.of_samples(shapes[name], real, layouts.get(name)) for name in shapes}
        outputs = [outputs] if isinstance(outputs, str) else outputs
        resolved = resolve_layers(layers, list(inputs), outputs)
        return with_shapes(cls(inputs, map(node_of, resolved), outputs or [resolved[-1]["name"]]).check())

    # The graph

    @property
    def nodes(self) -> tuple[Node, ...]:
        """In running order."""
        return tuple(self._nodes.values())

    @property
    def dtype(self) -> np.dtype:
        return next(iter(self.inputs.values())).dtype

    @property
    def is_imported(self) -> bool:
        """Whether the net came from another library's model."""
        return bool(self.source.inputs)

    @property
    def _source(self) -> Source:
        return self.source

    @_source.setter
    def _source(self, source: Source) -> None:
        self.source = source

    @property
    def signature(self) -> Signature:
        """What the net takes, and what its outputs mean."""
        self.source = self.source.changed(signature=signature_of(self))
        return self.source.signature

    def __getitem__(self, name: str) -> Node:
        if name not in self._nodes:
            raise KeyError(f"The net has no layer {name!r}. {nearest_hint(name, self._nodes)}")
        return self._nodes[name]

    def __contains__(self, name: object) -> bool:
        return name in self._nodes

    def users(self, name: str) -> list[Node]:
        """The nodes that read the output of a layer or an input, or are tied to that layer."""
        return [node for node in self._nodes.values() if name in node.dependencies]

    def replace(self, *nodes: Node) -> Net:
        """The net with `nodes` in the places of those of their names."""
        return self.changed(nodes=(self._nodes | {self[node.name].name: node for node in nodes}).values())

    def check(self) -> Net:
        """Raise `GraphError` unless each node follows all that it needs, and the outputs exist."""
        known = set(self.inputs)
        for node in self.nodes:
            if missing := [name for name in node.dependencies if name not in known]:
                raise GraphError(f"The layer {node.name!r} needs {missing[0]!r}, which does not precede it.")
            known.add(node.name)
        if missing := [name for name in self.outputs if name not in known]:
            raise GraphError(
                f"The net's output {missing[0]!r} is no layer. {nearest_hint(missing[0], known)}"
            )
        return self

    # Computing

    def run(
        self,
        *inputs: ArrayLike,
        device: Device | str | None = None,
        training: bool = False,
        lengths: Any = None,
    ) -> Any:
        """The output for a batch of any size for each input: an ndarray, or a tuple if there are several.

        `lengths` are those of padded sequences: of the first input, or a dict of them by the inputs' names.
        """
        batches, padded = self._batches(inputs, lengths)

        def make(net: Net, size: int, place: Device) -> Lowered:
            plan = Plan(net if training else for_inference(net), shares_memory=True)
            return lower(plan, size, place, training=training, padded=padded)

        with self._lowered(("run", padded), make, batches, device, training) as lowered:
            results = running.outputs_of(lowered, batches)
        ends = zip(self.outputs_as_in_source(), results, strict=True)
        results = [end.to_theirs(result, has_batch=True) for (end, _), result in ends]
        return results[0] if len(results) == 1 else tuple(results)

    def gradients(
        self,
        *inputs: ArrayLike,
        err_output: Any,
        device: Device | str | None = None,
        training: bool = False,
        lengths: Any = None,
    ) -> dict[str, np.ndarray]:
        """The gradient of each parameter that learns, summed over the batch, given that at the output.

        For several outputs, `err_output` is a tuple.
        """
        return self.source.named(
            self._gradients(inputs, err_output, device, training, of_inputs=False, lengths=lengths)
        )

    # Parameters

    def state_dict(self) -> dict[str, np.ndarray]:
        """Copies of the parameters and running statistics.

        Their names and layouts are those of an imported net's source, or else such as ``"conv/weights"``.
        """
        return _state_dict.state_dict(self)

    def load_state_dict(self, state: Mapping[str, ArrayLike]) -> None:
        """Take back what `state_dict` gave. All names and shapes must match, or nothing changes."""
        loaded = _state_dict.loaded(self, state)
        self._nodes, self.source, self._idle = loaded._nodes, loaded.source, {}

    def with_new_head(self, per_pixel: bool | None = None) -> Net:
        """The net with its classifier made anew, or with one added, for a workflow's data to size.

        It answers for each pixel or step if `per_pixel`, and else for each sample. None keeps the old kind.
        """
        return heads.with_new_head(self.with_state(), per_pixel)

    def frozen(self, *patterns: str) -> Net:
        """The net in which the layers of these names, with ``*`` as a wildcard, do not learn."""
        return self.replace(*(node.changed(frozen=True) for node in self.matching(patterns)))

    def unfrozen(self, *patterns: str) -> Net:
        """The net in which the layers of these names learn again."""
        return self.replace(*(node.changed(frozen=False) for node in self.matching(patterns)))

    def __str__(self) -> str:
        return table(_table.table_rows(self), _table.ALIGNMENT)

    def __repr__(self) -> str:
        count = sum(map(_table.parameter_count, self.nodes))
        return f"<Net of {len(self._nodes)} layers and {count:,} parameters>"

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_idle": {}}

    def changed(self, source: Source | None = None, **fields: Any) -> Net:
        own = {"inputs": self.inputs, "nodes": self.nodes, "outputs": self.outputs, "seed": self.seed}
        net = Net(**own | fields)  # type: ignore[arg-type]
        net.source = source or self.source
        return net

    def with_signature(self, signature: Signature) -> Net:
        return self.changed(self.source.changed(signature=signature))

    def bypassing(self, name: str) -> Net:
        """Without the layer `name`, whose users read its input instead."""

        def rerouted(names: tuple[str, ...]) -> tuple[str, ...]:
            return tuple(self[name].inputs[0] if each == name else each for each in names)

        net = self.replace(*(user.changed(inputs=rerouted(user.inputs)) for user in self.users(name)))
        return net.changed(nodes=(n for n in net.nodes if n.name != name), outputs=rerouted(self.outputs))

    def value_of(self, name: str) -> Value:
        if (value := self.inputs[name] if name in self.inputs else self[name].output) is None:
            raise ConfigError(
                f"The layer {name!r} has no size yet. Train the net, so that the data sizes its head, "
                f"or give that an {SIZE!r}."
            )
        return value

    def inputs_as_in_source(self) -> list[End]:
        return self._ends(self.inputs, self.source.inputs)

    def outputs_as_in_source(self) -> list[End]:
        return self._ends(self.outputs, self.source.outputs)

    def _ends(self, names: Iterable[str], theirs: Mapping[str, Arrangement]) -> list[End]:
        values = ((name, self.value_of(name)) for name in names)
        return [(theirs.get(name) or Arrangement.alike(name, x.sample_shape), x) for name, x in values]

    def operands_of(self, node: Node) -> tuple[str, ...]:
        """Its inputs, and then that of the layer that it undoes."""
        return node.inputs if node.tied_to is None else (*node.inputs, self[node.tied_to].inputs[0])

    def reached_from(self, name: str) -> set[str]:
        reached = {name}
        for node in self.nodes:
            if not reached.isdisjoint(node.dependencies):
                reached.add(node.name)
        return reached

    def matching(self, patterns: Iterable[str]) -> list[Node]:
        found = []
        for pattern in patterns:
            names = [name for name in self._nodes if name == pattern or fnmatch.fnmatchcase(name, pattern)]
            if not names:
                raise ConfigError(
                    f"No layer's name matches {pattern!r}. {nearest_hint(pattern, self._nodes)}"
                )
            found += [self[name] for name in names]
        return found

    def with_state(self) -> Net:
        """This net, once it has drawn its starting values."""
        if any(node.state is None for node in self.nodes):
            self._nodes = with_state(self)._nodes
        return self

    def without_opaque_nodes(self) -> Net:
        """This net, if it has none."""
        if opaque := [node for node in self.nodes if node.type is None]:
            raise ConfigError(
                f"{opaque[0].unit_class.__name__} {opaque[0].name!r} was wired by hand, so only its workflow "
                "can make it. Use veles_lite.load_model(workflow)."
            )
        return self

    def _complete(self) -> Net:
        """This net, if units can be made of it alone."""
        for node in self.without_opaque_nodes().with_state().nodes:
            self.value_of(node.name)
        return self

    def _arrays(self) -> dict[str, np.ndarray]:
        states = ((node.name, node.state or {}) for node in self.with_state().nodes)
        items = ((f"{layer}/{name}", value) for layer, state in states for name, value in state.items())
        return {key: value for key, value in items if isinstance(value, np.ndarray)}

    def _batches(self, inputs: Sequence[Any], lengths: Any) -> tuple[list[np.ndarray], tuple[str, ...]]:
        return running.with_padding(
            self, running.checked("a batch", inputs, self.inputs_as_in_source()), lengths
        )

    def _gradients(
        self,
        inputs: Sequence[Any],
        err_output: Any,
        device: Any,
        training: bool,
        of_inputs: bool,
        lengths: Any = None,
    ) -> dict[str, np.ndarray]:
        batches, padded = self._batches(inputs, lengths)
        given = err_output if isinstance(err_output, tuple) or len(self.outputs) > 1 else [err_output]
        errors = running.checked("an err_output", given, self.outputs_as_in_source())
        running.require_one_length([*batches, *errors])
        make = functools.partial(
            running.lower_with_gradients, training=training, of_inputs=of_inputs, padded=padded
        )
        with self._lowered(("gradients", of_inputs, padded), make, batches, device, training) as lowered:
            return running.gradients_of(lowered, batches, errors)

    @contextlib.contextmanager
    def _lowered(
        self,
        purpose: Any,
        make: Callable[..., Lowered],
        batches: list[np.ndarray],
        device: Any,
        training: bool,
    ) -> Iterator[Lowered]:
        """Lends out units for `batches`. Those that train change their state, so are not kept."""
        count = len(batches[0])
        size = max(1, count if training else min(count, running.BATCH_SIZE))
        key = purpose, size, training, device or root.common.engine.backend
        lowered = self._idle.pop(key, None) or make(self._complete(), size, device_from(device))
        admission_of(lowered).check(batches, running.SAMPLE)
        yield lowered
        self._idle = {} if training else {key: lowered}
