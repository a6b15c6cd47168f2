"""Finding dropout and stochastic depth by what they do in training, and adding them to the net.

A hand-written version is recognised by its random draw, and by the mask that this gives. Each is replaced by
one ``drop`` node in the training program, which is then copied into the evaluation program. It is inserted
only between two operators that both programs have, so the result in evaluation does not change.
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
_OUTCOMES = 10**6


@torch.library.custom_op("veles_lite::drop", mutates_args=())
def _drop(x: torch.Tensor, ratio: float, each: str, scales: bool) -> torch.Tensor:
    """Mark a random layer that draws once for `each` value, channel, sample or batch.

    `ratio` is the probability of a zero. If it `scales`, the other values are divided by ``1 - ratio``.
    """
    return x.clone()


_drop.register_fake(lambda x, *_: torch.empty_like(x))
_DROP = torch.ops.veles_lite.drop.default


@translates("veles_lite::drop")
def _translate_drop(call: Call, x: Tensor, ratio: float, each: str, scales: bool) -> Any:
    if each == "value":
        return call.node("Dropout", x, ratio)
    if each == "channel":
        return call.node("ChannelDropout", x, ratio=ratio)
    return call.node("DropPath", x, ratio=ratio, scales=scales, per_sample=each == "sample")


def training_graph(tracer: Tracer) -> Any:
    """Return the module's graph in training, with one ``drop`` node for each random layer.

    The graph is empty if the module draws nothing, and None if it cannot be exported in training mode.
    """
    if not tracer.is_random_in_training():
        return torch.fx.Graph()
    try:
        graph = tracer.program(_BATCH_SIZE, training=True).graph
    except BadFormatError as error:
        cause = str(error).partition(": ")[2]
        tracer.warn(f"keeps only the dropout that shows in evaluation, since in training {cause}")
        return None
    for node in _dropouts(graph):
        _, _, is_training = node.args
        _mark_dropout(node, is_active=is_training)
    for node in [node for node in graph.nodes if _is_random(node) and name_of(node.target) != _ATTENTION]:
        is_lost = _loses_dropout(node) if _is_recurrent(node) else not _mark_mask(node)
        if is_lost:
            _warn_of_lost_randomness(tracer, node)
    return graph


def add_random_layers(program: Any, training: Any, tracer: Tracer) -> None:
    """Copy the ``drop`` nodes of the graph `training` into the evaluation `program`."""
    for node in _dropouts(program.graph):
        _, ratio, is_training = node.args
        if ratio and is_training:
            tracer.warn("has dropout that acts in evaluation too. In the net, it acts only in training.")
        # Without a training graph, the inactive dropouts of evaluation are all that is known.
        _mark_dropout(node, is_active=training is None)
    if training is None:
        return
    keys = {key: node for node, key in _node_keys(program.graph).items()}
    counterparts = {node: keys[key] for node, key in _node_keys(training).items() if key in keys}
    for node in list(counterparts):  # Attention has its dropout as an argument.
        if node.op == "call_function" and name_of(node.target) == _ATTENTION:
            counterpart = counterparts[node]
            ratio = arguments_of(node.target, node.args, node.kwargs)["dropout_p"]
            if len(counterpart.args) > _DROPOUT_ARGUMENT:
                counterpart.update_arg(_DROPOUT_ARGUMENT, ratio)
            else:
                counterpart.update_kwarg("dropout_p", ratio)
    for node in training.find_nodes(op="call_function", target=_DROP):
        _copy_drop(node, counterparts, tracer)


def _is_recurrent(node: Any) -> bool:
    return name_of(node.target) in ("lstm", "gru", "rnn_tanh", "rnn_relu")


def _loses_dropout(node: Any) -> bool:
    """Whether a recurrent operator has dropout between its layers that our translator will not keep."""
    given = arguments_of(node.target, node.args, node.kwargs)
    if not given["dropout"] or given["num_layers"] < 2:
        return False
    count = given["num_layers"] * (2 if given["bidirectional"] else 1) * (4 if given["has_biases"] else 2)
    is_plain = len(given["params"]) == count and all(each.op == "placeholder" for each in given["params"])
    return translator_of(node.target) is None or not is_plain


def _copy_drop(drop: Any, counterparts: dict[Any, Any], tracer: Tracer) -> None:
    """Copy one ``drop`` node. `counterparts` maps the nodes in training to the same nodes in evaluation."""
    source = drop.args[0]
    while source not in counterparts and source.op == "call_function" and name_of(source.target) in _COPIES:
        source = source.args[0]
    # The drop is in a branch that only training has. That matters only if the branch joins the others again.
    if source not in counterparts:
        if any(user in counterparts and user.op != "output" for user in drop.users):
            _warn_of_lost_randomness(tracer, drop)
        return
    plain = counterparts[source]
    counterparts[drop] = _insert_drop(plain, drop.meta, *drop.args[1:])
    while plain.target is _DROP:
        plain = plain.args[0]
    for user in (user for user in drop.users if user in counterparts):
        # Make the user's counterpart read the new drop in the same arguments in which the user reads it.
        # Outputs may differ between the modes, so there every use of the undropped value is replaced.
        arguments: list[Any] = []
        map_arg((user.args, user.kwargs), arguments.append)
        counterpart, new, is_output = counterparts[user], counterparts[drop], user.op == "output"
        reads_drop = iter(() if is_output else [x is drop for x in arguments])
        counterpart.args, counterpart.kwargs = map_arg(
            (counterpart.args, counterpart.kwargs),
            lambda x: new if next(reads_drop, is_output) and x is plain else x,  # noqa: B023
        )
    if not counterparts[drop].users and not any(user.target is _DROP for user in drop.users):
        _warn_of_lost_randomness(tracer, drop)


def _node_keys(graph: Any) -> dict[Any, Any]:
    """Return a key for each node that is the same in both programs: its module, its operator and a count."""
    counts: collections.Counter[Any] = collections.Counter()
    keys = {}
    for node in graph.nodes:
        if node.target is not _DROP:
            kind = module_of(node) if node.op == "call_function" else "", node.target
            counts[kind] += 1
            keys[node] = kind, counts[kind]
    return keys


def _dropouts(graph: Any) -> list[Any]:
    return [node for node in graph.nodes if _is_random(node) and name_of(node.target) in _DROPOUTS]


def _is_random(node: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


def _mark_dropout(node: Any, is_active: bool) -> None:
    """Replace one of PyTorch's dropout operators by a ``drop`` node, or remove it if it is not active."""
    x, ratio = node.args[:2]
    if is_active and ratio:
        x = _insert_drop(x, node.meta, ratio, _DROPOUTS[name_of(node.target)], True)
    node.replace_all_uses_with(x)
    node.graph.erase_node(node)


def _insert_drop(x: Any, like: dict[str, Any], *settings: Any) -> Any:
    """Insert a ``drop`` node that reads `x`, and has the metadata `like`. Nothing reads its result yet."""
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
    mask, last = _possible_outcomes(draw), draw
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


def _possible_outcomes(draw: Any) -> Any:
    """Return equally likely outcomes of a uniform or Bernoulli draw, or None for any other draw."""
    given = arguments_of(draw.target, draw.args, draw.kwargs)
    name, uniform = name_of(draw.target), (torch.arange(_OUTCOMES, dtype=torch.float64) + 0.5) / _OUTCOMES
    if name in ("rand", "rand_like", "uniform"):
        return given.get("from", 0) + uniform * (given.get("to", 1) - given.get("from", 0))
    chance = given.get("p", given.get("self")) if name == "bernoulli" else None
    if isinstance(chance, torch.fx.Node) and "full" in str(chance.target):
        chance = chance.args[-1]
    return (uniform < chance).double() if isinstance(chance, float | int) else None


def _mark_product(draw: Any, mask: Any, last: Any, product: Any, x: Any) -> bool:
    """Replace the `product` of `x` and a mask, with any rescaling next to it, by a ``drop`` node."""
    scale, ratio = float(mask.max()), float((mask == 0).sum()) / _OUTCOMES
    if (
        not scale
        or bool(((mask != 0) & (mask != scale)).any())
        or x.meta["val"].shape != product.meta["val"].shape
    ):
        return False

    def keeps_mean(scale: float) -> bool:
        return math.isclose(1 / scale, 1 - ratio, abs_tol=2 / _OUTCOMES) if scale else False

    # The division by 1 - ratio may be in the mask, or just before or just after the product.
    steps = [product]
    if not keeps_mean(scale) and len(x.users) == 1 and keeps_mean(scale * _constant_factor(x)):
        scale, steps, x = scale * _constant_factor(x), [x, product], x.all_input_nodes[0]
    after = next(iter(product.users), product)
    if not keeps_mean(scale) and len(product.users) == 1 and keeps_mean(scale * _constant_factor(after)):
        scale, steps = scale * _constant_factor(after), [product, after]
    each = _granularity(draw.meta["val"].numel(), last.meta["val"].shape, x.meta["val"].shape)
    if each is None or not (keeps_mean(scale) or (scale == 1 and each in ("sample", "batch"))):
        return False
    ratio = round(1 - 1 / scale, 14) if keeps_mean(scale) else ratio
    steps[-1].replace_all_uses_with(
        _insert_drop(x, product.meta, ratio, each, keeps_mean(scale)) if ratio else x
    )
    _erase(steps[-1])
    return True


def _constant_factor(node: Any) -> float:
    """Return the number by which `node` multiplies a tensor, or 0 if it does something else."""
    name = name_of(node.target) if node.op == "call_function" else ""
    if name not in ("mul", "div") or node.kwargs or not isinstance(number := node.args[1], float | int):
        return 0
    return number if name == "mul" or not number else 1 / number


def _granularity(draws: int, mask_shape: Any, shape: Any) -> str | None:
    """Return whether a mask is drawn for each value, channel, sample or batch, or None if for none."""
    mask_shape = (1,) * (len(shape) - len(mask_shape)) + tuple(mask_shape)
    for each, axes in (("batch", 0), ("sample", 1), ("value", len(shape)), ("channel", 2)):
        if mask_shape[:axes] == tuple(shape[:axes]) and draws == math.prod(shape[:axes]):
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
    stack = list((node.meta.get("nn_module_stack") or {}).values())  # Each entry is (path, class name).
    kind = stack[-1][1].rpartition(".")[2] if stack else "forward"
    tracer.warn(
        f"is random in {kind} during training, in a way that no layer supports. "
        "There the net computes what the module does in evaluation."
    )
