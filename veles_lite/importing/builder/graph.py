"""The graph of layers that an import builds up."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from veles_lite.error import UserError
from veles_lite.importing.builder.frames import Frame
from veles_lite.importing.builder.registry import UNKNOWN, Unsupported, reader_of
from veles_lite.importing.builder.tensors import MIXES_SAMPLES, Constant, Tensor, known
from veles_lite.importing.builder.views import Shape, View
from veles_lite.net import Node, Value
from veles_lite.net.registry import forward_class
from veles_lite.net.source import Arrangement
from veles_lite.znicz.compute.formula import terms
from veles_lite.znicz.compute.formula.parsing import OPERAND, parse

#: The most numbers that one sample may have in one value.
LARGEST_VALUE = 2**28
#: The errors that a damaged or invalid model can cause in a reader.
_BAD_MODEL_ERRORS = (UserError, ValueError, TypeError, IndexError, ArithmeticError)


class Graph:
    """A net under construction, to which readers add layers.

    The source is read at one `batch_size`, but the finished net takes any. The inputs that `channels_first`
    names have their channels on axis 1 in the source, and on the last axis in the net.
    """

    def __init__(
        self, batch_size: int, dtype: Any = np.float32, channels_first: Collection[str] = ()
    ) -> None:
        self.batch_size, self.dtype, self._channels_first = batch_size, np.dtype(dtype), channels_first
        #: The version of ONNX whose meaning the operators have.
        self.opset = 23
        #: The module of the source that is being read. New layers are named after it.
        self.scope = ""
        #: The model's inputs and outputs, by their names in the source.
        self.inputs: dict[str, Tensor] = {}
        self.outputs: dict[str, Tensor] = {}
        #: The batch axis in the source, for the outputs that do not have it first.
        self.batch_axes: dict[str, int] = {}
        #: The source's whole state dict, unused tensors too, so that the net can give it back.
        self.state: list[Constant] = []
        #: Each input and layer has a running number as its key in these four dicts. `names` holds the name
        #: that it should get. Names are made unique at the end, when it is known which layers remain.
        self.nodes: dict[str, Node] = {}
        self.names: dict[str, str] = {}
        self.values: dict[str, Value] = {}
        self.parameters: dict[str, dict[str, Tensor]] = {}
        #: For each unsupported operator or setting, the scopes in which it occurs.
        self.unsupported: dict[str, list[str]] = defaultdict(list)
        #: The keys of the values that depend on an input. `View.has_batch` is not enough to tell, since a
        #: view can lose track of a batch of one.
        self._data_dependent: set[str] = set()
        #: The reshapes, transposes, parameter layers and parts of tensors so far, so that each is made once.
        self._cache: dict[Any, Tensor] = {}

    # For the importers

    def input(self, name: str, shape: Sequence[int], dtype: Any = np.float32) -> Tensor:
        """Add an input of the source, and return it. `shape` includes the batch."""
        if tuple(shape[:1]) != (self.batch_size,):
            raise Unsupported(f"of the shape {tuple(shape)}, whose first axis is not the batch")
        is_channels_first = name in self._channels_first
        sizes = (*shape[2:], shape[1]) if is_channels_first else shape[1:]
        key = self._add_value(name, Value((None,), self.dtype, "N").channels_last(tuple(map(int, sizes))))
        self._data_dependent.add(key)
        x = self._output_of(key, True, dtype)
        self.inputs[name] = x.moved(-1, 1) if is_channels_first else x
        return self.inputs[name]

    def output(self, name: str, x: Tensor) -> None:
        """Make `x` the output `name`, with the batch as its first axis."""
        if x is UNKNOWN:
            return
        if x.view.has_batch and x.shape[0] == 1:  # Any axis of size 1 can be taken for a batch of one.
            x = x.with_view(x.view.without_batch().with_batch(1, 0))
        if x.batch_axis and x.view.axes[x.batch_axis] == (0,):  # The batch has a later axis to itself.
            self.batch_axes[name], x = x.batch_axis, x.moved(x.batch_axis, 0)
        if x.view.has_batch and (x.batch_axis != 0 or x.shape[0] != self.batch_size):
            raise Unsupported("in which the batch has no axis of its own")
        if not x.view.has_batch:  # Find or add the batch axis of a constant, or of a batch of one.
            frame = Frame(x if x.shape[:1] in ((1,), (self.batch_size,)) else x.with_rank(x.ndim + 1))
            x = frame.restored(
                self._output_of(self._materialize(*frame.inputs), frame.inputs[0].view.has_batch, x.dtype)
            )
            if not x.view.has_batch and x.shape[0] > 1:
                raise Unsupported("that differs by a sample's place in the batch")
        # Samples such as (classes, 1, 1) are stored as vectors, which is how a loss takes class scores.
        if x.ndim > 1 and math.prod(x.shape[1:]) == max(x.shape[1:]):
            vector = self._materialize(x.reshaped((x.shape[0], -1)))
            x = self._output_of(vector, x.view.has_batch, x.dtype).reshaped(x.shape)
        # Each output needs a layer of its own, so an input or a repeated output goes through an identity.
        if x.base not in self.nodes or any(x.base == other.base for other in self.outputs.values()):
            x = self.layer("expression", self.as_stored(x), formula="x0").with_view(x.view)
        self.outputs[name] = x

    def constant(self, array: Any, name: str | None = None, *, learned: bool = False) -> Tensor:
        """Return `array` as a tensor. `name` is its name in the source's state dict, if it has one.

        A tensor that is `learned` becomes a parameter. Layers that use the same tensor share that parameter.
        """
        array = np.asarray(array)
        return Tensor(self, Constant(array, name, learned), View.of(array.shape), array.dtype)

    @contextlib.contextmanager
    def reading(self, operator: str, scope: str) -> Iterator[None]:
        """Wrap the import of one operator. A failure is only recorded, so that one error can list all."""
        self.scope = scope
        try:
            yield
        except Unsupported as cause:
            self.unsupported[f"{operator} {cause}".strip()].append(scope)
        except _BAD_MODEL_ERRORS as error:
            self.unsupported[f"{operator} ({str(error).rstrip('.'):.300})"].append(scope)

    def node(self, operator: str, /, *inputs: Any, **attributes: Any) -> Any:
        """Import an ONNX operator, and return its result. An input is a `Tensor`, an array or None."""
        reader = reader_of(operator, inputs, attributes)
        if any(x is UNKNOWN for x in inputs):
            return UNKNOWN
        tensors = (x if isinstance(x, Tensor | None) else self.constant(x) for x in inputs)
        return reader(self, *tensors, **attributes)

    # For readers

    def layer(
        self,
        layer_type: str,
        /,
        *inputs: Tensor,
        parameters: Mapping[str, Tensor | None] | None = None,
        frozen: bool | None = None,
        **settings: Any,
    ) -> Tensor:
        """Add a layer of `layer_type` with these `settings`, and return its output.

        The first axis of each input must be the batch, or have the size 1. `parameters` gives the layer's
        weights and running statistics by name, with their axes in the layer's own order. By default the layer
        is `frozen` if none of them is learned.
        """
        arrays = {name: x for name, x in (parameters or {}).items() if x is not None}
        if any(x.view.has_batch or x.base in self._data_dependent for x in arrays.values()):
            raise Unsupported("with weights that are computed from the data")
        sources = [self._materialize(x) for x in inputs]
        key = self._add_node(layer_type, sources, settings, arrays, self.scope)
        if frozen is not None:
            self.nodes[key] = self.nodes[key].changed(frozen=frozen)
        dtype = next((x.dtype for x in inputs if x.dtype.kind == "f"), inputs[0].dtype)
        return self._output_of(key, any(x.view.has_batch for x in inputs), dtype)

    def part_of(self, x: Tensor, count: int, picks: Sequence[int]) -> Tensor:
        """Cut a stored tensor into `count` equal blocks, and return the blocks `picks` as one vector.

        The result stays tied to the tensor, so ``state_dict`` can put it together again. Recurrent layers use
        this to reorder their gates.
        """
        if not isinstance(base := x.base, Constant):
            raise Unsupported("with weights that are computed as the net runs")
        flat = x.view.merged()
        arrangement = Arrangement(str(base.name), base.array.shape, flat.factors, flat.order, (count, *picks))
        if (base, arrangement) not in self._cache:
            part = self.constant(values := arrangement.from_source(base.array, (-1,)))
            own = dataclasses.replace(base, array=values, whole=(base, arrangement))
            self._cache[base, arrangement] = dataclasses.replace(part, base=own)
        return self._cache[base, arrangement]

    def formula(self, text: str, *operands: Any, dtype: Any = None) -> Tensor:
        """Add an elementwise expression in ``x0``, ``x1`` and so on, and return its result.

        The `operands` are tensors or numbers, which broadcast. Without `dtype`, the result has the type of
        the first floating-point operand, or else of the first operand.
        """
        given = [x if isinstance(x, Tensor) else self.constant(x) for x in operands]
        typed = [x for x in operands if isinstance(x, Tensor)] or given
        dtype = dtype or next((x.dtype for x in typed if x.dtype.kind == "f"), typed[0].dtype)
        names, shape = [f"x{index}" for index in range(len(given))], _broadcast_shape(given)
        if all(x.is_fixed for x in given):
            values = dict(zip(names, map(known, given), strict=True))
            (result,) = terms.evaluate([parse(text, names)], values, np.dtype(np.float64))
            return self.constant(np.broadcast_to(result, shape).astype(dtype))
        tensors: dict[Any, Tensor] = {}

        def replace_operand(match: re.Match[str]) -> str:
            """Write a fixed number into the formula, and number the distinct tensors from 0."""
            x = given[int(match[1])]
            if x.size == 1 and x.is_fixed:
                return _literal(float(known(x).item()))
            tensors.setdefault((x.base, x.view), x.with_rank(len(shape)))
            return f"x{list(tensors).index((x.base, x.view))}"

        text = OPERAND.sub(replace_operand, text)
        frame = Frame(*tensors.values())
        return frame.restored(self.layer("expression", *frame.inputs, formula=text)).as_type(dtype)

    # For tensors and frames

    def as_stored(self, x: Tensor) -> Tensor:
        """Return the layer's output of which `x` is a view, in that output's own shape."""
        return self._output_of(str(x.base), x.view.has_batch, x.dtype)

    def as_layer_output(self, x: Tensor, shape: Shape | None = None) -> Tensor:
        """Return `x` as a layer's output. A constant gets a ``parameter`` layer with samples of `shape`."""
        if not isinstance(x.base, Constant):
            return x
        if x.base not in self._cache:
            whole = x.with_view(View.of(x.base.array.shape))
            settings = _shape_settings(whole.shape if shape is None else shape)
            name = x.base.name or "constant"
            name = name if x.base.name and not x.base.is_derived else f"{self.scope}.{name}"
            first_input = next(iter(self.values))  # The layer reads only the batch size from it.
            key = self._add_node("parameter", [first_input], settings, {"weights": whole}, name)
            self._cache[x.base] = self._output_of(key, False, x.dtype)
        return self._cache[x.base].with_view(x.view).as_type(x.dtype)

    def as_constant(self, x: Tensor) -> Tensor:
        """Undo `as_layer_output`: return the constant behind a ``parameter`` layer's output, or else `x`."""
        if x.base in self.nodes and self.nodes[str(x.base)].type == "parameter":
            return x if x.view.has_batch else self.parameters[str(x.base)]["weights"].with_view(x.view)
        return x

    def contiguous(self, x: Tensor) -> Tensor:
        """Return `x` laid out in memory in the order of its axes, adding a transpose if it is not."""
        x = self.as_layer_output(x)
        sample, batch = x.view.without_batch(), x.view.has_batch
        if len((flat := sample.merged()).factors) > 1:
            source = self._layout_layer("reshape", str(x.base), _shape_settings(flat.factors))
            key = self._layout_layer("transpose", source, {"axes": tuple(1 + index for index in flat.order)})
            # Map each factor's old position in memory to its new one. A batch stays at 0, before the others.
            ranks = {0: 0} if batch else {}
            ranks |= {factor + batch: rank + batch for rank, factor in enumerate(sample.order)}
            axes = tuple(tuple(ranks[factor] for factor in axis) for axis in x.view.axes)
            return Tensor(self, key, View(tuple(x.view.factors[f] for f in ranks), axes, batch), x.dtype)
        return x

    def _materialize(self, x: Tensor) -> str:
        """Return the key of a node whose output is exactly `x`, adding reshapes and transposes as needed."""
        if not x.ndim or x.view.axes[0] != ((0,) if x.view.has_batch else ()):
            is_first = x.batch_axis in (0, None)
            raise Unsupported(
                "on a batch that shares its axis with something else" if is_first else MIXES_SAMPLES
            )
        if not x.size:
            raise Unsupported("on an empty tensor")
        if isinstance(x.base, Constant) and not (x.base.name or x.is_learned):
            x = self.constant(known(x))  # It is in no state dict, so it can be stored reordered.
        is_in_order = len(x.view.merged().factors) < 2
        x = self.contiguous(self.as_layer_output(x, x.shape[1:] if is_in_order else None))
        return self._layout_layer("reshape", str(x.base), _shape_settings(x.shape[1:]))

    def _layout_layer(self, layer_type: str, source: str, settings: dict[str, Any]) -> str:
        """Return the key of a reshape or transpose of `source`, reusing an equal one that exists."""
        if layer_type == "reshape":
            while self.values[source].sample_shape != settings["shape"] and self._is_reshape(source):
                source = self.nodes[source].inputs[0]
            if self.values[source].sample_shape == settings["shape"]:
                return source
        if (key := (source, *settings.values())) not in self._cache:
            made = self._add_node(layer_type, [source], settings, {}, f"{self.scope}.{layer_type}")
            self._cache[key] = self._output_of(made, False, self.dtype)
        return str(self._cache[key].base)

    def _is_reshape(self, key: str) -> bool:
        return key in self.nodes and self.nodes[key].type == "reshape"

    def _add_node(
        self, layer_type: str, sources: list[str], settings: Any, arrays: dict[str, Tensor], name: str
    ) -> str:
        """Add a layer's node, and return its key. Weights called ``fc.weight`` give it the name ``fc``."""
        key = str(len(self.values))
        settings = {setting: _python_value(value) for setting, value in settings.items()}
        node = Node(name, layer_type, forward_class(layer_type), tuple(sources), settings)
        output, shapes = node.layer.shapes_for(*(self.values[source] for source in sources))
        for array, shape in shapes.items():
            if array not in arrays or arrays[array].size != math.prod(shape):
                raise Unsupported(f"whose {array} do not fit an input of {self.values[sources[0]]}")
        weights = getattr(arrays.get("weights"), "base", None)
        owner = (weights.name or "") if isinstance(weights, Constant) and not weights.is_derived else ""
        self._add_value(owner.removesuffix(".weight") if owner.endswith(".weight") else name, output)
        frozen = bool(arrays) and not any(x.is_learned for x in arrays.values())
        self.nodes[key] = node.changed(name=key, output=output, parameters=shapes, frozen=frozen)
        self.parameters[key] = arrays
        if layer_type != "parameter" and not self._data_dependent.isdisjoint(sources):
            self._data_dependent.add(key)
        return key

    def _add_value(self, name: str, value: Value) -> str:
        if min(value.sample_shape, default=1) < 1 or math.prod(value.sample_shape) > LARGEST_VALUE:
            limit = f"from 1 to {LARGEST_VALUE:,} numbers"
            raise Unsupported(f"with samples of the shape {value.sample_shape}: each may have {limit}")
        key = str(len(self.values))
        self.names[key], self.values[key] = name, value
        return key

    def _output_of(self, key: str, has_batch: bool, dtype: Any) -> Tensor:
        shape = (self.batch_size if has_batch else 1, *self.values[key].sample_shape)
        return Tensor(self, key, View.of(shape, has_batch), np.dtype(dtype))


def _shape_settings(shape: Shape) -> dict[str, Any]:
    """Return the settings of a layer whose samples have `shape`. Two axes count as steps and channels."""
    return {"shape": shape, "layout": "NTC"} if len(shape) == 2 else {"shape": shape}


def _broadcast_shape(tensors: Sequence[Tensor]) -> Shape:
    try:
        return np.broadcast_shapes(*(x.shape for x in tensors))
    except ValueError:
        raise Unsupported(f"of the shapes {' and '.join(str(x.shape) for x in tensors)}") from None


def _literal(value: float) -> str:
    """Return `value` as a formula spells it. Formulas have no words for NaN and infinity."""
    if math.isfinite(value):
        return repr(value).removesuffix(".0") if math.copysign(1, value) > 0 else f"({value!r})"
    return "(0 / 0)" if math.isnan(value) else f"({math.copysign(1, value):g} / 0)"


def _python_value(value: Any) -> Any:
    """Return a setting as Python's own numbers and tuples, which a snapshot can store."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    return tuple(map(_python_value, value)) if isinstance(value, list | tuple) else value
