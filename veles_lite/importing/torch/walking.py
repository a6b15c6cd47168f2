"""The pass over an exported PyTorch program that translates it node by node.

PyTorch itself computes the operators on constants. A constant becomes the builder's `Tensor` only once it
meets the data or a parameter.
"""

from __future__ import annotations

import operator
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch._decomp import decomposition_table
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.node import map_aggregate, map_arg
from torch.utils import _pytree as pytree

from veles_lite.importing.builder import Call, Graph, Tensor, Unsupported, known
from veles_lite.importing.builder.registry import UNKNOWN
from veles_lite.importing.torch import calls
from veles_lite.importing.torch.calls import (
    VIEWS,
    arguments_of,
    module_of,
    name_of,
    translator_of,
    uses_only_shapes,
)
from veles_lite.net.source import as_array

_HALF_FLOAT_TYPES = (torch.float16, torch.bfloat16)
_DEEPEST_DECOMPOSITION = 8


class State:
    """A module's parameters and buffers. One with several names is kept under the first."""

    def __init__(self, module: Any, dtype: Any) -> None:
        self.module, self.dtype = module, dtype
        self.tensors: dict[str, Any] = {}
        #: For each further name of a tensor, its first name.
        self.aliases: dict[str, str] = {}
        #: Each tensor's first name, by the tensor's id.
        self.names: dict[int, str] = {}
        for name, x in module.state_dict(keep_vars=True).items():
            if id(x) in self.names:
                self.aliases[name] = self.names[id(x)]
            elif torch.is_tensor(x):
                self.tensors[name], self.names[id(x)] = x, name
        #: The paths of the modules that have children. Their own layers get the operator's name appended.
        self.containers = {path for path, part in module.named_modules() if not path or any(part.children())}


def read_program(graph: Graph, program: Any, state: State) -> None:
    """Add an exported `program` to `graph`, with its inputs and outputs."""
    walk = _Walk(graph, state)
    specs = dict(
        zip(program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs, strict=True)
    )
    given = {node: walk.input(node) for node, spec in specs.items() if spec.kind.name == "USER_INPUT"}
    inputs = [
        given[node] if node in given else walk.module_tensor(node, spec, program)
        for node, spec in specs.items()
    ]
    results = zip(walk.run(program.graph_module, inputs), program.graph_signature.output_specs, strict=True)
    names = _output_names(program.call_spec.out_spec)
    for result, spec in results:
        if spec.kind.name == "USER_OUTPUT":
            with graph.reading("An output", name := next(names)):
                if isinstance(result, Tensor | torch.Tensor):
                    graph.output(name, walk.operand(result))
        elif spec.kind.name != "USER_INPUT_MUTATION":
            graph.unsupported["Changing the module's state in evaluation"].append(str(spec.target))


def _output_names(structure: Any) -> Iterator[str]:
    """Yield a name for each output, from its key or its position in what ``forward`` returns."""
    blank = pytree.tree_unflatten([0] * structure.num_leaves, structure)
    for path, _ in pytree.tree_flatten_with_path(blank)[0]:
        name = ".".join(re.findall(r"\w+", pytree.keystr(path)))
        yield name if name[:1].isalpha() else f"output.{name}".rstrip(".")


def _roles_of(parameter: Any) -> set[str]:
    """Return the kinds of operator that read `parameter`, counting those with the same layout as one."""
    users = (user for user in parameter.users if user.op == "call_function")
    names = {name_of(user.target) for user in users if not uses_only_shapes(user.target)}
    names = {"linear" if name == "embedding" else name for name in names}  # Both hold a row for each token.
    return {name.replace("_transpose", "") for name in names if not name.endswith("_as")}


class _Walk:
    def __init__(self, graph: Graph, state: State) -> None:
        self._graph, self._state = graph, state
        self._named = {
            name: graph.constant(as_array(x), name, learned=x.requires_grad)
            for name, x in state.tensors.items()
        }
        graph.state = [x.base for x in self._named.values()]  # type: ignore[misc]
        #: Buffers are walked as copies, which PyTorch may compute on. This maps the id of a copy to the copy
        #: itself, which keeps the id in use, and to the named `Tensor` that stands for the buffer.
        self._buffers: dict[int, tuple[Any, Tensor]] = {}

    def input(self, node: Any) -> Any:
        x = node.meta.get("val")
        return self._graph.input(node.name, x.shape, _numpy_type(x.dtype)) if torch.is_tensor(x) else x

    def module_tensor(self, node: Any, spec: Any, program: Any) -> Any:
        """Return the value of a placeholder that is a parameter, a buffer or another tensor of the module."""
        x = program.constants.get(spec.target)
        if spec.kind.name == "PARAMETER" or spec.persistent:
            x = operator.attrgetter(spec.target)(self._state.module)
        if not torch.is_tensor(x):
            return x
        named = self._named.get(self._state.names.get(id(x), ""))
        if named is not None and isinstance(x, torch.nn.Parameter) and x.is_floating_point() and x.numel():
            # Layers can share an array only in one layout, so one with several roles gets its own layer.
            return self._graph.as_layer_output(named) if len(_roles_of(node)) > 1 else named
        if x.grad_fn is not None:
            self._graph.unsupported["A tensor that was computed from parameters in advance"].append(
                spec.target
            )
        own = x.detach().clone()
        if named is not None:
            self._buffers[id(own)] = own, named
        return own

    def operand(self, x: Any) -> Any:
        """Return a PyTorch tensor as a constant of the builder, and anything else as it is."""
        if not torch.is_tensor(x):
            return x
        return self._buffers[id(x)][1] if id(x) in self._buffers else self._graph.constant(as_array(x).copy())

    def run(self, module: Any, inputs: Sequence[Any], depth: int = 0) -> Any:
        """Translate a graph module, and return its outputs. `depth` counts nested decompositions.

        What is unsupported inside a decomposition is reported for the operator that was decomposed.
        """
        values = dict(zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True))
        for node in module.graph.nodes:
            args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
            if node.op == "output":
                return args[0]
            if node.op == "get_attr":
                values[node] = operator.attrgetter(node.target)(module)
            elif node.op == "call_function" and depth:
                values[node] = self._node_result(node, args, kwargs, depth)
            elif node.op == "call_function":
                path, name, values[node] = module_of(node), name_of(node.target), UNKNOWN
                if path in self._state.containers:
                    path = f"{path}.{name.rpartition('::')[2]}".lstrip(".")
                with self._graph.reading(name, path):
                    values[node] = self._node_result(node, args, kwargs, depth)

    def _node_result(self, node: Any, args: Any, kwargs: Any, depth: int) -> Any:
        target = node.target
        if target is operator.getitem:
            if args[0] is UNKNOWN or not node.users:
                return UNKNOWN
            if args[1] >= len(args[0]):
                raise Unsupported(f"of a further result of {name_of(node.args[0].target)}, such as indices")
            return args[0][args[1]]
        if isinstance(target, torch._ops.HigherOrderOperator):
            return self._translate_block(name_of(target), args, depth)
        is_operator = isinstance(target, torch._ops.OpOverload)
        if is_operator and uses_only_shapes(target) and not torch.is_tensor(args[0]):
            like = node.args[0].meta["val"]
            args = torch.zeros((), dtype=like.dtype, device=like.device).expand(_shape_of(like)), *args[1:]
        leaves = pytree.tree_leaves((args, kwargs))
        has_symbolic_input = any(isinstance(x, Tensor) or x is UNKNOWN for x in leaves)
        is_drop = getattr(target, "namespace", "") == "veles_lite"  # It is random even on a constant.
        if not has_symbolic_input and not is_drop:
            return self._fold(target, args, kwargs)
        if any(x is UNKNOWN for x in leaves):
            if is_operator and not depth and translator_of(target) is None and _decomposition(target) is None:
                raise Unsupported("")
            return UNKNOWN
        return self._translate(node, args, kwargs, depth)

    def _fold(self, target: Any, args: Any, kwargs: Any) -> Any:
        """Have PyTorch compute an operator on constants."""
        for x in pytree.tree_leaves((args, kwargs)):
            if id(x) in self._buffers:
                known(self._buffers[id(x)][1])  # This marks the buffer as copied into a constant.
        before = torch.get_rng_state()
        result = target(*args, **kwargs)
        if not torch.equal(before, torch.get_rng_state()):
            raise Unsupported("in evaluation, where it draws random numbers")
        return result

    def _translate_block(self, name: str, args: Any, depth: int) -> Any:
        """Translate the body of a ``with torch.no_grad()`` or of a disabled ``autocast``."""
        if name == "wrap_with_set_grad_enabled":
            is_enabled, body, *inputs = args
            results = self.run(body, inputs, depth)
            return results if is_enabled else map_aggregate(results, lambda x: self._detached(x, inputs))
        if name == "wrap_with_autocast":
            _device, _dtype, is_enabled, _is_cached, body, *inputs = args
            if not is_enabled:
                return self.run(body, inputs, depth)
        raise Unsupported("")

    def _detached(self, x: Any, given: Any) -> Any:
        """Stop the gradient at `x`, unless it is one of the block's inputs, passed through unchanged."""
        tensors = (each for each in given if isinstance(each, Tensor))
        if not isinstance(x, Tensor) or any((x.base, x.view) == (y.base, y.view) for y in tensors):
            return x
        return self._graph.formula("detach(x0)", x)

    def _translate(self, node: Any, args: Any, kwargs: Any, depth: int) -> Any:
        expected = pytree.tree_leaves(node.meta.get("val"))
        if not expected or not all(map(torch.is_tensor, expected)):
            raise Unsupported("that turns the data into a Python number")
        if expected[0].dtype in _HALF_FLOAT_TYPES and self._state.dtype not in _HALF_FLOAT_TYPES:
            raise Unsupported(f"in {expected[0].dtype}, within a module of {self._state.dtype}")
        call = Call(self._graph, _shape_of(expected[0]), _numpy_type(expected[0].dtype))
        operands = map_aggregate(arguments_of(node.target, args, kwargs), self.operand)
        tensors = [x for x in pytree.tree_leaves(operands) if isinstance(x, Tensor)]
        if all(x.is_fixed for x in tensors) and name_of(node.target) not in VIEWS:
            # The builder would fold a frozen parameter away, and it could never learn again.
            given = {id(x) for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, Tensor)}
            operands = map_aggregate(
                operands, lambda x: self._graph.as_layer_output(x) if id(x) in given else x
            )
        elif not any(x.view.has_batch for x in tensors) and torch.Tag.pointwise in node.target.tags:
            operands = map_aggregate(operands, _with_batch_found)
        if (result := calls.translate(call, node.target, operands)) is NotImplemented:
            return self._decompose(node, args, kwargs, depth)
        if isinstance(result, Tensor):
            return _checked_against_trace(result, expected[0])
        return [_checked_against_trace(*pair) for pair in zip(result, expected, strict=False)]

    def _decompose(self, node: Any, args: Any, kwargs: Any, depth: int) -> Any:
        """Translate PyTorch's decomposition of an operator that has no translator."""
        arguments, structure = pytree.tree_flatten((node.args, node.kwargs))
        values = pytree.tree_leaves((args, kwargs))
        traced = {
            at: x.meta["val"]
            for at, x in enumerate(arguments)
            if isinstance(values[at], Tensor | torch.Tensor)
        }

        def run(*tensors: Any) -> Any:
            own = dict(zip(traced, tensors, strict=True))
            args, kwargs = pytree.tree_unflatten([own.get(*pair) for pair in enumerate(values)], structure)
            return _decomposition(node.target)(*args, **kwargs)

        if depth > _DEEPEST_DECOMPOSITION:
            raise Unsupported("")
        try:
            tensors = [torch.empty(_shape_of(x), dtype=x.dtype) for x in traced.values()]
            parts = make_fx(torch.func.functionalize(run), tracing_mode="fake")(*tensors)
        except Exception:  # PyTorch has no decomposition that is independent of the values.
            raise Unsupported("") from None
        if any(part.target is node.target for part in parts.graph.nodes):
            raise Unsupported("")
        return self.run(parts, [values[at] for at in traced], depth + 1)


def _decomposition(target: Any) -> Any:
    """Return a function that computes the operator from simpler ones without writing in place, or None."""
    if target._schema.is_mutable:
        target = getattr(getattr(torch.ops.aten, name_of(target), None), target._overloadname, target)
    if torch._C._dispatch_has_kernel_for_dispatch_key(target.name(), "CompositeImplicitAutograd"):
        return target
    return decomposition_table.get(target)


def _with_batch_found(x: Any) -> Any:
    """Give a real batch axis to a constant that was repeated for each sample, such as Swin's masks."""
    if not isinstance(x, Tensor) or not x.is_constant or x.is_learned or not x.ndim:
        return x
    if x.shape[0] % (count := x.graph.batch_size):
        return x
    rows = known(x).reshape(count, x.shape[0] // count, *x.shape[1:])
    return (
        x.graph.constant(rows[:1]).expand_to_batch(rows.shape).reshaped(x.shape)
        if (rows == rows[0]).all()
        else x
    )


def _checked_against_trace(x: Tensor, expected: Any) -> Tensor:
    if x.shape != _shape_of(expected):
        raise Unsupported(f"with settings that give {tuple(expected.shape)} in PyTorch, but {x.shape} here")
    return x.as_type(_numpy_type(expected.dtype))


def _shape_of(x: Any) -> tuple[int, ...]:
    if not all(isinstance(size, int) for size in x.shape):
        raise Unsupported("with a shape that depends on the values in a tensor")
    return tuple(x.shape)


def _numpy_type(dtype: Any) -> np.dtype:
    if dtype.is_complex:
        raise Unsupported("of complex numbers")
    return np.dtype(np.float32) if dtype in _HALF_FLOAT_TYPES else torch.empty(0, dtype=dtype).numpy().dtype
