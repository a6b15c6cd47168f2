"""Finding dropout and stochastic depth by what they do in training, and adding them to the net.

Each is replaced by one ``drop`` node in the training program, which is then copied into the evaluation
program. It goes in only between two operators that both programs have, so the result in evaluation does not
change.
"""

from __future__ import annotations

import collections
import math
from typing import Any

import torch
from torch.fx.node import map_arg

from veles_lite.error import BadFormatError
from veles_lite.importing.builder import Call, Tensor, translates
from veles_lite.importing.torch.calls import arguments_of, module_of, name_of, translator_of
from veles_lite.importing.torch.tracing import Tracer

_DROPOUTS = {"dropout": "value", "feature_dropout": "channel"}
_COPIES = ("clone", "contiguous", "alias", "to", "type_as")
_RESHAPES = ("view", "reshape", "unsqueeze", "expand", "expand_as")
_ATTENTION = "scaled_dot_product_attention"
#: The position of ``dropout_p`` among that operator's arguments.
_DROPOUT_ARGUMENT = 4
#: The batch size at which the training program is exported.
_BATCH_SIZE = 2
#: How many evenly spaced numbers from 0 to 1 stand for a uniform draw.
_PROBES = 10**6


@torch.library.custom_op("veles_lite::drop", mutates_args=())
def _drop(x: torch.Tensor, ratio: float, each: str, scales: bool) -> torch.Tensor:
    """Mark a random layer that draws once for `each` value, channel, sample or batch."""
    return x.clone()


_drop.register_fake(lambda x, *_: torch.empty_like(x))
_DROP = torch.ops.veles_lite.drop.default


@translates("veles_lite::drop")
def _read_drop(call: Call, x: Tensor, ratio: float, each: str, scales: bool) -> Any:
    if each == "value":
        return call.node("Dropout", x, ratio)
    if each == "channel":
        return call.node("ChannelDropout", x, ratio=ratio)
    return call.node("DropPath", x, ratio=ratio, scales=scales, per_sample=each == "sample")


def random_layers(tracer: Tracer) -> Any:
    """Return the module's graph in training, with one ``drop`` node for each random layer.

    The graph is empty if the module draws nothing, and None if it cannot be exported in training mode.
    """
    if not tracer.draws_in_training():
        return torch.fx.Graph()
    try:
        graph = tracer.program(_BATCH_SIZE, training=True).graph
    except BadFormatError as error:
        cause = str(error).partition(": ")[2]
        tracer.warn(f"keeps only the dropout that shows in evaluation, since in training {cause}")
        return None
    for node in _dropouts(graph):
        _mark_dropout(node, acts=node.args[2])
    for node in [node for node in graph.nodes if _is_random(node) and name_of(node.target) != _ATTENTION]:
        if _loses_dropout(node) if _is_recurrent(node) else not _mark_mask(node):
            _warn_of_lost_randomness(tracer, node)
    return graph


def add_random_layers(program: Any, training: Any, tracer: Tracer) -> None:
    """Copy the ``drop`` nodes of the graph `training` into the evaluation `program`."""
    for node in _dropouts(program.graph):
        if node.args[1] and node.args[2]:
            tracer.warn("has dropout that acts in evaluation too. In the net, it acts only in training.")
        _mark_dropout(node, acts=training is None)
    if training is None:
        return
    places = {place: node for node, place in _places(program.graph).items()}
    twins = {node: places[place] for node, place in _places(training).items() if place in places}
    for node in list(twins):
        if node.op == "call_function" and name_of(node.target) == _ATTENTION:
            twin, ratio = twins[node], arguments_of(node.target, node.args, node.kwargs)["dropout_p"]
            if len(twin.args) > _DROPOUT_ARGUMENT:
                twin.update_arg(_DROPOUT_ARGUMENT, ratio)
            else:
                twin.update_kwarg("dropout_p", ratio)
    for node in training.find_nodes(op="call_function", target=_DROP):
        _transfer(node, twins, tracer)


def _is_recurrent(node: Any) -> bool:
    return name_of(node.target) in ("lstm", "gru", "rnn_tanh", "rnn_relu")


def _loses_dropout(node: Any) -> bool:
    """Whether a recurrent operator has dropout between its layers that our translator will not keep."""
    given = arguments_of(node.target, node.args, node.kwargs)
    if not given["dropout"] or given["num_layers"] < 2:
        return False
    count = given["num_layers"] * (1 + given["bidirectional"]) * (2 + 2 * given["has_biases"])
    is_plain = len(given["params"]) == count and all(each.op == "placeholder" for each in given["params"])
    return translator_of(node.target) is None or not is_plain


def _transfer(drop: Any, twins: dict[Any, Any], tracer: Tracer) -> None:
    """Copy one ``drop`` node. `twins` maps the nodes in training to the same nodes in evaluation."""
    source = drop.args[0]
    while source not in twins and source.op == "call_function" and name_of(source.target) in _COPIES:
        source = source.args[0]
    if source not in twins:  # It is in a branch that only training has, unless that leads back.
        if any(user in twins and user.op != "output" for user in drop.users):
            _warn_of_lost_randomness(tracer, drop)
        return
    plain = twins[source]
    twins[drop] = _inserted(plain, drop.meta, *drop.args[1:])
    while plain.target is _DROP:
        plain = plain.args[0]
    for user in (user for user in drop.users if user in twins):
        theirs: list[Any] = []
        map_arg((user.args, user.kwargs), theirs.append)
        reads = iter([x is drop for x in theirs] if user.op != "output" else ())
        twin, new, is_output = twins[user], twins[drop], user.op == "output"
        twin.args, twin.kwargs = map_arg(
            (twin.args, twin.kwargs),
            lambda x: new if next(reads, is_output) and x is plain else x,  # noqa: B023
        )
    if not twins[drop].users and not any(user.target is _DROP for user in drop.users):
        _warn_of_lost_randomness(tracer, drop)


def _places(graph: Any) -> dict[Any, Any]:
    """Return a key for each node that is the same in both programs: its module, its operator and a count."""
    counts: collections.Counter[Any] = collections.Counter()
    places = {}
    for node in graph.nodes:
        if node.target is not _DROP:
            kind = module_of(node) if node.op == "call_function" else "", node.target
            counts[kind] += 1
            places[node] = kind, counts[kind]
    return places


def _dropouts(graph: Any) -> list[Any]:
    return [node for node in graph.nodes if _is_random(node) and name_of(node.target) in _DROPOUTS]


def _is_random(node: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


def _mark_dropout(node: Any, acts: bool) -> None:
    x, ratio = node.args[:2]
    if acts and ratio:
        x = _inserted(x, node.meta, ratio, _DROPOUTS[name_of(node.target)], True)
    node.replace_all_uses_with(x)
    node.graph.erase_node(node)


def _inserted(x: Any, like: dict[str, Any], *settings: Any) -> Any:
    last_input = x.graph.find_nodes(op="placeholder")[-1]
    with x.graph.inserting_after(max(x, last_input)):
        drop = x.graph.call_function(_DROP, (x, *settings))
    drop.meta = like | {"val": x.meta["val"]}
    return drop


def _mark_mask(draw: Any) -> bool:
    """Replace ``x * mask`` by a ``drop`` node, if the mask comes from `draw` and has zeros and one value.

    The operators after the draw are applied to all its possible outcomes, which shows the mask's
    distribution. The result says whether a node was made.
    """
    mask, last = _outcomes(draw), draw
    while mask is not None and len(last.users) == 1:
        (user,) = last.users
        name = name_of(user.target) if user.op == "call_function" else ""
        others = set(user.all_input_nodes) - {last}
        if name == "mul" and len(others) == 1:
            return _mark_product(draw, mask, last, user, *others)
        if name in (*_COPIES, *_RESHAPES) and user.args[0] is last:
            mask = mask.double()
        elif not others and torch.Tag.pointwise in getattr(user.target, "tags", ()):
            mask = user.target(*map_arg(user.args, lambda _: mask), **user.kwargs)  # noqa: B023
        else:
            break
        last = user
    return False


def _outcomes(draw: Any) -> Any:
    """Return equally likely outcomes of a uniform or Bernoulli draw, or None for any other draw."""
    given = arguments_of(draw.target, draw.args, draw.kwargs)
    name, uniform = name_of(draw.target), (torch.arange(_PROBES, dtype=torch.float64) + 0.5) / _PROBES
    if name in ("rand", "rand_like", "uniform"):
        return given.get("from", 0) + uniform * (given.get("to", 1) - given.get("from", 0))
    chance = given.get("p", given.get("self")) if name == "bernoulli" else None
    if isinstance(chance, torch.fx.Node) and "full" in str(chance.target):
        chance = chance.args[-1]
    return (uniform < chance).double() if isinstance(chance, float | int) else None


def _mark_product(draw: Any, mask: Any, last: Any, product: Any, x: Any) -> bool:
    """Replace the `product` of `x` and a mask, with any rescaling next to it, by a ``drop`` node."""
    scale, ratio = float(mask.max()), float((mask == 0).sum()) / _PROBES
    if (
        not scale
        or bool(((mask != 0) & (mask != scale)).any())
        or x.meta["val"].shape != product.meta["val"].shape
    ):
        return False

    def restores(scale: float) -> bool:
        return math.isclose(1 / scale, 1 - ratio, abs_tol=2 / _PROBES) if scale else False

    steps = [product]
    if not restores(scale) and len(x.users) == 1 and restores(scale * _factor(x)):
        scale, steps, x = scale * _factor(x), [x, product], x.all_input_nodes[0]
    after = next(iter(product.users), product)
    if not restores(scale) and len(product.users) == 1 and restores(scale * _factor(after)):
        scale, steps = scale * _factor(after), [product, after]
    each = _unit_of(draw.meta["val"].numel(), last.meta["val"].shape, x.meta["val"].shape)
    if each is None or not (restores(scale) or (scale == 1 and each in ("sample", "batch"))):
        return False
    ratio = round(1 - 1 / scale, 14) if restores(scale) else ratio
    steps[-1].replace_all_uses_with(_inserted(x, product.meta, ratio, each, restores(scale)) if ratio else x)
    _erase(steps[-1])
    return True


def _factor(node: Any) -> float:
    """Return the number by which `node` multiplies a tensor, or 0 if it does something else."""
    name = name_of(node.target) if node.op == "call_function" else ""
    if name not in ("mul", "div") or node.kwargs or not isinstance(number := node.args[1], float | int):
        return 0
    return number if name == "mul" or not number else 1 / number


def _unit_of(draws: int, of_mask: Any, shape: Any) -> str | None:
    """Return whether a mask is drawn for each value, channel, sample or batch, or None if for none."""
    of_mask = (1,) * (len(shape) - len(of_mask)) + tuple(of_mask)
    for each, axes in (("batch", 0), ("sample", 1), ("value", len(shape)), ("channel", 2)):
        if of_mask[:axes] == tuple(shape[:axes]) and draws == math.prod(shape[:axes]):
            return each if each != "sample" or draws == _BATCH_SIZE else None
    return None


def _erase(node: Any) -> None:
    """Remove `node`, and the nodes that only it used."""
    inputs = node.all_input_nodes
    node.graph.erase_node(node)
    for x in inputs:
        if not x.users and not x._erased and x.op == "call_function":
            _erase(x)


def _warn_of_lost_randomness(tracer: Tracer, node: Any) -> None:
    kind = [("", "forward"), *(node.meta.get("nn_module_stack") or {}).values()][-1][1].rpartition(".")[2]
    tracer.warn(
        f"is random in {kind} as it trains, in a way that no layer is. The net follows evaluation there."
    )
