"""An operator that works in place is read as its plain twin, unless a view would have seen the change."""

from __future__ import annotations

import operator
from collections import defaultdict
from typing import Any

from veles_lite.importing.torch.calls import name_of, uses_only_shapes
from veles_lite.importing.torch.tracing import Tracer


def without_writes_through_views(program: Any, tracer: Tracer) -> Any:
    """PyTorch's own rewriting takes several times as long as the export, so is the last resort."""
    parts = (part for part in program.graph_module.modules() if hasattr(part, "graph"))
    signature = program.graph_signature
    constants = {*signature.inputs_to_buffers, *signature.inputs_to_lifted_tensor_constants}
    if not any(_writes_through_views(part.graph, constants) for part in parts):
        return program
    with tracer.borrowed(training=False), tracer.exporting():
        program.graph_module.recompile()
        return program.run_decompositions({})


def _writes_through_views(graph: Any, constants: set[str]) -> bool:
    """Or to an input or the state. Constants are made by PyTorch itself, where views work as they should."""
    roots: dict[Any, Any] = {}
    views: dict[Any, list[Any]] = defaultdict(list)
    live = {node for node in graph.find_nodes(op="placeholder") if node.name not in constants}
    for node in graph.nodes:
        schema = getattr(node.target, "_schema", None)
        if live.intersection(node.all_input_nodes) and not (schema and uses_only_shapes(node.target)):
            live.add(node)
        is_alias = schema and schema.arguments and schema.arguments[0].alias_info and node.args
        roots[node] = roots.get(node.args[0], node) if is_alias or node.target is operator.getitem else node
        if schema and schema.is_mutable and name_of(node.target) != "detach":
            is_read_later = any(user > node for view in views[roots[node]] for user in view.users)
            if roots[node].op == "placeholder" or (node in live and (is_read_later or not is_alias)):
                return True
        views[roots[node]].append(node)
    return False
