"""`Net` is a graph of layers with their weights: the counterpart of a ``torch.nn.Module``."""

from __future__ import annotations

import contextlib
import fnmatch
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from veles_lite import prng
from veles_lite.accelerated_units import default_dtype
from veles_lite.backends import Device, device_for_planning, device_from
from veles_lite.config import root
from veles_lite.error import ConfigError, GraphError
from veles_lite.net import heads
from veles_lite.net.input_checks import GivenLengths, checked_batches, checked_inputs, require_one_length
from veles_lite.net.integers import with_integer_inputs
from veles_lite.net.layer import INPUT_PRECISIONS, SIZE
from veles_lite.net.layer_list import INPUT, node_of, resolve_layers
from veles_lite.net.node import Node
from veles_lite.net.parameters import FoldedParameters, Parameters
from veles_lite.net.plan import Plan
from veles_lite.net.running import Executable, Mode, Runner, build_executable
from veles_lite.net.shapes import with_shapes, with_state
from veles_lite.net.signature import signature_of
from veles_lite.net.source import Arrangement, End, Source, state_dict, with_state_dict
from veles_lite.net.value import Value
from veles_lite.settings import integer, one_of
from veles_lite.signature import Signature
from veles_lite.support.spelling import nearest_hint
from veles_lite.support.text import table

#: Outside training, samples do not affect each other, so any number of them can run in batches of this size.
_EVALUATION_BATCH_SIZE = 64


class Net:
    """A graph of layers with their settings and parameters, apart from any device, batch size or data.

    `load_state_dict` changes a net in place. Methods such as `frozen` return a new one. Starting weights are
    drawn when they are first needed.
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
        #: The seed of the starting values and of the random layers.
        self.seed = prng.current_seed() if seed is None else seed
        #: The names and layouts that the net has in the model that it was imported from.
        self.source = Source()
        #: At most one entry: the `device` and `input_precision` of the last call, with the runner for them.
        self._runners: dict[tuple[Device | str, str | None], Runner] = {}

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
        """Return the net of a layer list. It takes the present seed, and by default the present precision.

        For several inputs, `sample_shape` and `layout` are dicts by their names. `layout` names the axes,
        such as ``"NTC"``, where their number would suggest others. `outputs` defaults to the last layer.
        """
        shapes = dict(sample_shape) if isinstance(sample_shape, Mapping) else {INPUT: sample_shape}
        layouts = layout if isinstance(layout, Mapping) else dict.fromkeys(shapes, layout)
        if not shapes or set(layouts) - set(shapes):
            raise ConfigError(f"A net needs a sample_shape for each input, and has {sample_shape!r}.")
        if (precision := np.dtype(default_dtype() if dtype is None else dtype)).char not in ("f", "d"):
            raise ConfigError(f"A net computes in float32 or float64, not in {precision}.")
        inputs = {name: Value.of_samples(shapes[name], precision, layouts.get(name)) for name in shapes}
        outputs = [outputs] if isinstance(outputs, str) else outputs
        resolved = resolve_layers(layers, list(inputs), outputs)
        net = cls(inputs, map(node_of, resolved), outputs or [resolved[-1]["name"]]).check()
        return with_integer_inputs(with_shapes(net))

    # Computing

    def run(
        self,
        *inputs: ArrayLike,
        device: Device | str | None = None,
        training: bool = False,
        lengths: GivenLengths = None,
        input_precision: str | None = None,
    ) -> Any:
        """Return the output for a batch of any size: an ndarray, or a tuple if the net has several outputs.

        `lengths` are the lengths of padded sequences: those of the first input, or a dict by input name.
        `input_precision` is as in `with_input_precision`.
        """
        batches, padded = checked_inputs(self, inputs, lengths)
        with self._executable(batches, device, training, input_precision, padded=padded) as executable:
            results = executable.run(batches)
        ends = zip(self.outputs_as_in_source(), results, strict=True)
        results = [end.to_source(result, has_batch=True) for (end, _), result in ends]
        return results[0] if len(results) == 1 else tuple(results)

    def gradients(
        self,
        *inputs: ArrayLike,
        err_output: Any,
        device: Device | str | None = None,
        training: bool = False,
        lengths: GivenLengths = None,
        input_precision: str | None = None,
    ) -> dict[str, np.ndarray]:
        """Return the gradient of each parameter that learns, summed over the batch.

        `err_output` is the gradient at the output, or a tuple of them if the net has several outputs.
        """
        options: dict[str, Any] = {"lengths": lengths, "input_precision": input_precision}
        return self._gradients(
            inputs, err_output, device, training, of_inputs=False, source=self.source, **options
        )

    def plan(self, batch_size: int, *, training: bool = False, device: Device | str | None = None) -> Plan:
        """Return the plan of `run` or, with `training`, of ``gradients(training=True)``. Nothing is compiled.

        `device` may also be a `Target`, which only describes one. None stands for a CPU with AVX2.
        """
        mode = Mode(integer(1)(batch_size, "batch_size"), training=training, backward=training)
        parameters = Parameters(self.require_complete(), device_for_planning(device))
        plan = build_executable(parameters if training else FoldedParameters(parameters), mode).plan
        assert plan is not None
        return plan

    # Parameters

    def state_dict(self) -> dict[str, np.ndarray]:
        """Return copies of the parameters and running statistics.

        An imported net uses the names and layouts of its source. Other names are like ``"conv/weights"``.
        """
        return state_dict(self.with_state())

    def load_state_dict(self, state: Mapping[str, ArrayLike]) -> None:
        """Load what `state_dict` gave. All names and shapes must match, or nothing changes."""
        loaded = with_state_dict(self.with_state(), state)
        self._nodes, self.source = {node.name: node for node in loaded.nodes}, loaded.source
        for runner in self._runners.values():
            with runner.lock:
                runner.parameters.load(self)

    def with_new_head(self, per_pixel: bool | None = None) -> Net:
        """Return the net with a fresh classifier, whose size a workflow's data will set.

        The classifier answers for each pixel or step if `per_pixel` is True, and for each sample if it is
        False. None keeps the kind of the old one.
        """
        return heads.with_new_head(self.with_state(), per_pixel)

    def frozen(self, *patterns: str) -> Net:
        """Return a net in which the named layers do not learn. ``*`` is a wildcard."""
        return self.replace(*(node.changed(frozen=True) for node in self.matching(patterns)))

    def unfrozen(self, *patterns: str) -> Net:
        """Return a net in which the named layers learn again."""
        return self.replace(*(node.changed(frozen=False) for node in self.matching(patterns)))

    def with_state(self) -> Net:
        """Draw the starting values of the layers that have none yet, and return this same net."""
        if any(node.state is None for node in self.nodes):
            self._nodes = {node.name: node for node in with_state(self).nodes}
        return self

    # Reading the graph

    @property
    def nodes(self) -> tuple[Node, ...]:
        """The layers, in running order."""
        return tuple(self._nodes.values())

    @property
    def dtype(self) -> np.dtype:
        """The floating-point type that the net computes in."""
        return next(iter(self.inputs.values())).precision

    @property
    def is_imported(self) -> bool:
        """Whether the net came from another library's model."""
        return bool(self.source.inputs)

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
        """Return the nodes that read a layer's output or an input, or that are tied to that layer."""
        return [node for node in self._nodes.values() if name in node.dependencies]

    def matching(self, patterns: Iterable[str]) -> list[Node]:
        """Return the nodes whose names match `patterns`. Each pattern must match at least one."""
        found = []
        for pattern in patterns:
            names = [name for name in self._nodes if name == pattern or fnmatch.fnmatchcase(name, pattern)]
            if not names:
                raise ConfigError(
                    f"No layer's name matches {pattern!r}. {nearest_hint(pattern, self._nodes)}"
                )
            found += [self[name] for name in names]
        return found

    def value_of(self, name: str) -> Value:
        """Return the shape and type of an input, or of a layer's output."""
        if (value := self.inputs[name] if name in self.inputs else self[name].output) is None:
            raise ConfigError(
                f"The layer {name!r} has no size yet. Train the net, so that the data sizes its head, "
                f"or give that an {SIZE!r}."
            )
        return value

    def operands_of(self, node: Node) -> tuple[str, ...]:
        """Return the names of a node's inputs. If it is tied to a layer, that layer's input comes last."""
        return node.inputs if node.tied_to is None else (*node.inputs, self[node.tied_to].inputs[0])

    def reached_from(self, name: str) -> set[str]:
        """Return `name` and the names of all layers that depend on it."""
        reached = {name}
        for node in self.nodes:
            if not reached.isdisjoint(node.dependencies):
                reached.add(node.name)
        return reached

    def inputs_as_in_source(self) -> list[End]:
        """Return each input's name and layout in the source, with its value in the net."""
        return [self._end_of(name, self.source.inputs) for name in self.inputs]

    def outputs_as_in_source(self, names: Iterable[str] | None = None) -> list[End]:
        """Return each output's name and layout in the source, with its value; or only those of `names`."""
        return [self._end_of(name, self.source.outputs) for name in names or self.outputs]

    def check(self) -> Net:
        """Raise `GraphError` unless each node comes after all that it needs, and the outputs exist."""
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

    def without_opaque_nodes(self) -> Net:
        """Return this net, or refuse it if it has a unit that only its own workflow can make."""
        if opaque := [node for node in self.nodes if node.type is None]:
            raise ConfigError(
                f"{opaque[0].unit_class.__name__} {opaque[0].name!r} was wired by hand, so only its workflow "
                "can make it. Use veles_lite.load_model(workflow)."
            )
        return self

    def require_complete(self) -> Net:
        """Return this net with its starting values, or refuse it if a node is opaque or has no size."""
        for node in self.without_opaque_nodes().with_state().nodes:
            self.value_of(node.name)
        return self

    # Making other nets

    def changed(self, source: Source | None = None, **fields: Any) -> Net:
        """Return a copy with another source, or with other arguments of the constructor."""
        own = {"inputs": self.inputs, "nodes": self.nodes, "outputs": self.outputs, "seed": self.seed}
        net = Net(**own | fields)  # type: ignore[arg-type]
        net.source = source or self.source
        return net

    def replace(self, *nodes: Node) -> Net:
        """Return a copy in which each of `nodes` replaces the node of its name."""
        return self.changed(nodes=(self._nodes | {self[node.name].name: node for node in nodes}).values())

    def bypassing(self, name: str) -> Net:
        """Return a copy without the layer `name`, whose users read that layer's input instead."""

        def rerouted(names: tuple[str, ...]) -> tuple[str, ...]:
            return tuple(self[name].inputs[0] if each == name else each for each in names)

        net = self.replace(*(user.changed(inputs=rerouted(user.inputs)) for user in self.users(name)))
        return net.changed(nodes=(n for n in net.nodes if n.name != name), outputs=rerouted(self.outputs))

    def with_input_precision(self, name: str | None, *, overrides: bool = True) -> Net:
        """Return a net whose matrix products have that ``input_precision``. None changes nothing.

        Without `overrides`, a layer that names a precision of its own keeps it.
        """
        if name is None:
            return self
        one_of(*INPUT_PRECISIONS)(name, "input_precision")
        given = {"input_precision": name}
        return self.replace(
            *(
                node.changed(settings={**node.settings, **given} if overrides else {**given, **node.settings})
                for node in self.nodes
                if name in getattr(node.unit_class, "INPUT_PRECISIONS", ())
            )
        )

    def with_signature(self, signature: Signature) -> Net:
        """Return a copy with another signature."""
        return self.changed(self.source.changed(signature=signature))

    def __str__(self) -> str:
        rows = [("Layer", "Unit", "Output", "Parameters")]
        for node in self.nodes:
            shape = "?" if node.output is None else " x ".join(map(str, node.output.sample_shape))
            count = f"{parameter_count(node):,}" if node.parameters else ""
            if count and node.frozen:
                count = f"frozen {count}"
            rows.append((node.name, node.unit_class.__name__, shape, count))
        return table([*rows, ("Total", "", "", f"{sum(map(parameter_count, self.nodes)):,}")], "<<>>")

    def __repr__(self) -> str:
        count = sum(map(parameter_count, self.nodes))
        return f"<Net of {len(self._nodes)} layers and {count:,} parameters>"

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_runners": {}}  # A runner holds device memory, which cannot be copied.

    def _end_of(self, name: str, arrangements: Mapping[str, Arrangement]) -> End:
        value = self.value_of(name)
        return arrangements.get(name) or Arrangement.same_order(name, value.sample_shape), value

    def _gradients(
        self,
        inputs: Sequence[ArrayLike],
        err_output: Any,
        device: Device | str | None,
        training: bool,
        of_inputs: bool,
        lengths: GivenLengths = None,
        source: Source | None = None,
        input_precision: str | None = None,
    ) -> dict[str, np.ndarray]:
        """Return gradients in the names and layouts of `source`, or else in the net's own.

        With `of_inputs`, the gradients at the net's inputs are among them.
        """
        batches, padded = checked_inputs(self, inputs, lengths)
        given = err_output if isinstance(err_output, tuple) or len(self.outputs) > 1 else [err_output]
        errors = checked_batches("an err_output", given, self.outputs_as_in_source())
        require_one_length([*batches, *errors])
        mode = {"backward": True, "of_inputs": of_inputs, "padded": padded}
        with self._executable(batches, device, training, input_precision, **mode) as executable:
            return (source or Source()).named(executable.gradients(batches, errors))

    @contextlib.contextmanager
    def _executable(
        self,
        batches: list[np.ndarray],
        device: Device | str | None,
        training: bool,
        input_precision: str | None,
        **mode: Any,
    ) -> Iterator[Executable]:
        """Yield a cached or new executable that suits `batches`, after checking their samples."""
        count = len(batches[0])
        size = max(1, count if training else min(count, _EVALUATION_BATCH_SIZE))
        key = device or root.common.engine.backend, input_precision
        if (runner := self._runners.get(key)) is None:
            runner = Runner(
                self.require_complete().with_input_precision(input_precision), device_from(device)
            )
            self._runners = {key: runner}
        with runner.executable(Mode(size, bool(training), **mode)) as executable:
            executable.input_checks.check(batches)
            yield executable


def parameter_count(node: Node) -> int:
    """Return how many values a layer learns. Tied and shared ones count for the layer that owns them."""
    return sum(map(math.prod, node.parameters.values()))
