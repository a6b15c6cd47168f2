"""Passes that merge an imported model's small operators into the layers that one would have written."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Collection

from veles_lite.error import ConfigError
from veles_lite.importing.builder.tensors import Tensor
from veles_lite.net import Net, Node
from veles_lite.net.passes import drop_unused, fuse_activations
from veles_lite.net.registry import forward_class
from veles_lite.znicz.compute.formula import terms
from veles_lite.znicz.compute.formula.parsing import OPERAND, parse

#: The source's tensors for each node, by the names of the layer's arrays.
Parameters = dict[str, dict[str, Tensor]]

#: Rectifiers are fused first. Smooth activations wait until formulas are merged, since they may be part of a
#: longer one, as the sigmoid is in ``x * sigmoid(x)``.
_RECTIFIERS = ("relu", "leaky_relu")
_SMOOTH = ("sigmoid", "softplus", "silu", "gelu")


def simplified(net: Net, parameters: Parameters) -> Net:
    """Return `net` with biases, activations and chains of formulas merged. It updates `parameters`."""
    net = _with_biases(drop_unused(net), parameters)
    net = fuse_activations(_with_dedicated_layers(net, _RECTIFIERS), trainable=True)
    net = _with_dedicated_layers(_with_chains_merged(net), _SMOOTH)
    return drop_unused(fuse_activations(net, trainable=True))


def _with_biases(net: Net, parameters: Parameters) -> Net:
    """Turn a stored vector that is added to the output of a layer without a bias into that layer's bias."""
    for name in [node.name for node in net.nodes if _is_sum(node) and node.inputs[0] != node.inputs[1]]:
        inputs = [net[source] for source in net[name].inputs if source in net]
        for layer, vector in zip(inputs, inputs[::-1], strict=True):  # The sum may have either order.
            if layer.settings.get("include_bias", True) or vector.type != "parameter":
                continue
            biased = layer.changed(settings={**layer.settings, "include_bias": True})
            output, shapes = biased.layer.shapes_for(*map(net.value_of, layer.inputs))
            shape = net.value_of(vector.name).sample_shape
            fits = shapes.get("bias") == shape[-1:] == (math.prod(shape),) and net[name].output == output
            is_linear = layer.settings.get("activation", "linear") == "linear"
            if fits and is_linear and layer.frozen == vector.frozen and _only_consumer(net, layer.name):
                parameters[layer.name]["bias"] = parameters[vector.name]["weights"]
                net = net.replace(biased.changed(parameters=shapes), net[name].changed(inputs=(layer.name,)))
                net = net.bypassing(name)
    return net


def _with_dedicated_layers(net: Net, activations: Collection[str]) -> Net:
    """Turn formulas into ``add`` layers and the given `activations`, where that is all they compute."""

    def with_type(node: Node, kind: str, **settings: float) -> Node:
        return node.changed(type=kind, unit_class=forward_class(kind), settings=settings)

    found = []
    for node in filter(_is_formula, net.nodes):
        if _is_sum(node) and len(set(map(net.value_of, node.inputs))) == 1:
            found.append(with_type(node, "add"))
        for function in activations if len(node.inputs) == 1 else ():
            slopes = [
                term.leaf
                for term in terms.topological_order([_term(node)])
                if term.is_number and term.leaf > 0
            ]
            alpha = {"alpha": slopes[0]} if function == "leaky_relu" and slopes else {}
            text = f"{function}(x0, {slopes[0]!r})" if alpha else f"{function}(x0)"
            with contextlib.suppress(ConfigError):  # A leaky_relu without a slope does not parse.
                if _term(node) is parse(text, ["x0"]):
                    found.append(with_type(node, f"activation_{function}", **alpha))
    return net.replace(*found)


def _with_chains_merged(net: Net) -> Net:
    """Merge each chain of formulas into one. Going backwards also merges branches that rejoin."""
    for name in [node.name for node in reversed(net.nodes) if _is_formula(node)]:
        consumer = _only_consumer(net, name)
        if consumer is not None and _is_formula(consumer) and consumer.output == net[name].output:
            with contextlib.suppress(ConfigError):  # The merged formula may be too long.
                merged = _merged(net[name], consumer)
                merged.layer.shapes_for(*map(net.value_of, merged.inputs))
                net = net.replace(merged).bypassing(name)
    return net


def _merged(first: Node, second: Node) -> Node:
    """Return the formula `second` with the formula `first` written into it."""
    inputs = list(dict.fromkeys((*first.inputs, *(name for name in second.inputs if name != first.name))))

    def formula_of(node: Node) -> str:
        operands = [
            f"({formula_of(first)})" if name == first.name else f"x{inputs.index(name)}"
            for name in node.inputs
        ]
        return OPERAND.sub(lambda match: operands[int(match[1])], node.settings["formula"])

    return second.changed(inputs=tuple(inputs), settings={"formula": formula_of(second)})


def _only_consumer(net: Net, name: str) -> Node | None:
    users = net.users(name)
    return users[0] if len(users) == 1 and name not in net.outputs else None


def _is_formula(node: Node) -> bool:
    return node.type == "expression" and set(node.settings) == {"formula"}


def _is_sum(node: Node) -> bool:
    return _is_formula(node) and _term(node) is parse("x0 + x1", ["x0", "x1"])


def _term(node: Node) -> terms.Term:
    """Return the parsed formula. Equal formulas give the same object, so ``is`` compares them."""
    return parse(node.settings["formula"], [f"x{index}" for index in range(len(node.inputs))])
