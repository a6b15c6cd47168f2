"""What a `StandardWorkflow`'s ``loss_function`` asks of the loader and of the net's end."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from veles_lite.error import ConfigError
from veles_lite.loader import Loader
from veles_lite.loader.stored_run import stored_run
from veles_lite.net import Net
from veles_lite.net.classifier import kind_of
from veles_lite.net.heads import POOLING, gives_maps, is_subsampled, with_new_head
from veles_lite.net.layer import SIZE, Settings
from veles_lite.net.layer_list import resolve_layers
from veles_lite.net.registry import forward_class
from veles_lite.net.shapes import awaiting_size, last_dense, size_setting
from veles_lite.support.remedies import code, remedy, setting
from veles_lite.support.spelling import nearest_hint
from veles_lite.tasks import Classes, Numbers, Tags, Task, task_named
from veles_lite.znicz import evaluator
from veles_lite.znicz.compute.softmax import APPENDED
from veles_lite.znicz.training.evaluator_base import EvaluatorBase

_EVALUATORS: dict[str, type[EvaluatorBase]] = {
    "softmax": evaluator.EvaluatorSoftmax,
    "binary": evaluator.EvaluatorBinary,
    "pixels": evaluator.EvaluatorPixels,
    "mse": evaluator.EvaluatorMSE,
    "l1": evaluator.EvaluatorL1,
    "huber": evaluator.EvaluatorHuber,
}
#: The tasks of the nets whose outputs look like the logits of classes, and are said to be something else.
_TASKS_BY_MEANING: dict[str | None, type[Task]] = {"independent_logits": Tags, "numbers": Numbers}


def likely_loss(targets: str | None, net: Net | None, layers: list[Listed]) -> Any:
    if targets is not None:
        return task_named(targets).LOSS
    if net is not None and (task := _TASKS_BY_MEANING.get(net.signature.output.meaning)) is not None:
        return (task if (run := stored_run()) is None else task_named(run.targets)).LOSS
    if net is not None and may_give_logits(net):
        return "softmax"
    return "softmax" if not layers or is_softmax(layers[-1]) else "mse"


def evaluator_of(loss: Any) -> tuple[type[EvaluatorBase], dict[str, Any]]:
    """The class, and the keywords that `loss` holds for it."""
    if isinstance(loss, type) and issubclass(loss, EvaluatorBase):
        return loss, {}
    if isinstance(loss, Mapping) and "formula" in loss:
        return evaluator.EvaluatorFormula, dict(loss)
    if not isinstance(loss, str):
        raise ConfigError(
            f'loss_function is a name, {{"formula": ...}} or a subclass of Evaluator, not {loss!r:.100}.'
        )
    if loss not in _EVALUATORS:
        raise ConfigError(f"There is no loss_function {loss!r}. {nearest_hint(loss, _EVALUATORS)}")
    return _EVALUATORS[loss], {}


def targets_for(cls: type[EvaluatorBase], asked: str | None) -> str:
    """Yes and no, or masks, are labels to some users and values to others."""
    return cls.TARGETS if asked is None or asked in task_named(cls.TARGETS).ALSO_CALLED else asked


def output_size(unit: EvaluatorBase, loader: Any) -> int | tuple[int, ...] | None:
    """Of a sample at the net's end; None if the loader cannot tell."""
    task = unit.task_class
    if task.HAS_LABELS:
        if not loader.unique_labels_count:
            raise _unserved(unit, loader)
        if isinstance(loader, Loader):
            loader.require_classes()
        return math.prod(task.output_shape((), loader.unique_labels_count))
    if (shape := loader.targets_shape) is None:
        raise _unserved(unit, loader)
    served = _task_of(loader)
    if task.PER_PIXEL and not (served and served.PER_PIXEL):  # Then the classes are not known.
        return None
    return tuple(task.output_shape(tuple(shape), getattr(loader, "unique_labels_count", 0))) or 1


def _task_of(loader: Any) -> type[Task] | None:
    name = getattr(loader, "targets", None)
    return task_named(name) if isinstance(name, str) else None


def _unserved(unit: EvaluatorBase, loader: Any) -> ConfigError:
    name = next((name for name, cls in _EVALUATORS.items() if isinstance(unit, cls)), type(unit).__name__)
    served = _task_of(loader) or (Numbers if unit.task_class.HAS_LABELS else Classes)
    advice = remedy(" Set {}.", setting("targets", unit.TARGETS))
    if isinstance(served.LOSS, str) and name != served.LOSS:
        advice += remedy(" Or set {}.", setting("loss_function", served.LOSS))
    return ConfigError(f"The {name} loss needs a loader with {unit.TARGETS}.{advice}")


def require_logits(unit: EvaluatorBase, last: Any, size: Any) -> None:
    """A second sigmoid would go unnoticed, and so would a class that the net cannot give."""
    function = getattr(getattr(last, "activation", None), "name", getattr(last, "MAPPING", ""))
    if unit.output_activation and function in ("sigmoid", "activation_softmax"):
        raise ConfigError(
            f"{unit} takes logits, and prediction turns those into probabilities. End the net without the "
            f"{function.removeprefix('activation_')} of {last.name!r}."
        )
    if unit.task_class.PER_PIXEL and size is not None and last.output.shape[1:] != size:
        advice = ""
        if size[-1] == 2 and last.output.shape[1:] == (*size[:-1], 1):
            advice = remedy(" For one score of yes or no, set {}.", setting("loss_function", "binary"))
        raise ConfigError(
            f"The masks are {' x '.join(map(str, size[:-1]))} and have {size[-1]} classes, so the net must "
            f"give {size} for each sample, and its last layer {last.name!r} gives {last.output.shape[1:]}."
            f"{advice}"
        )


#: An entry of a resolved layer list.
Listed = dict[str, Any]
#: The name of the layer that takes a net's own probabilities back to logits, so that none is applied twice.
LOGITS = "_logits"
#: The floor keeps the gradient finite where a probability has been rounded to 0 or to 1.
_LOGARITHM = "log(max(x0, 1e-30))"
_LOGIT = f"{_LOGARITHM} - log(max(1 - x0, 1e-30))"


def is_softmax(layer: Listed) -> bool:
    return forward_class(layer["type"]).TRAITS.gives_probabilities


def may_give_logits(net: Net) -> bool:
    output = net.nodes[-1].output
    return output is None or (output.axes == "NC" and output.channels > 1)


def fitted_to_loss(
    layers: list[Listed], net: Net, under_softmax: bool, activation: str | None
) -> list[Listed]:
    """The `layers` of `net` with the end that the loss needs.

    `activation` is the softmax or sigmoid that the loss applies itself, as prediction then does.
    """
    *body, last = layers
    if under_softmax and last["type"] == "activation_softmax" and may_give_logits(net):
        return [*body, last | {"type": APPENDED, "->": {}, "<-": {}}]  # A second softmax would blunt it.
    if is_softmax(last):
        is_needless = not under_softmax and last["type"] == "softmax" and net.nodes[-1].output is None
        return [*body, last | {"type": "all2all"}] if is_needless else layers
    added = []
    if under_softmax:
        activation = "softmax"
    if activation and net.outputs == (last["name"],) and net.signature.output.is_probability:
        formula = _LOGIT if activation == "sigmoid" else _LOGARITHM
        added.append({"type": "expression", "name": LOGITS, "formula": formula})
    if under_softmax:
        added.append({"type": APPENDED, "name": APPENDED})
    return resolve_layers([*layers, *added]) if added else layers


def without_softmax(net: Net) -> Net:
    """The net without the layers that `fitted_to_loss` has appended."""
    for name in (APPENDED, LOGITS):
        if net.nodes[-1].name == name:
            net = net.bypassing(name)
    return net


def with_head_for(net: Net, task: type[Task]) -> Net:
    """`net`, unless it has a new head for each sample and `task` classifies each pixel, or the reverse.

    Tags and numbers may be for either, which only the data tells.
    """
    if not ((task.HAS_LABELS or task.PER_PIXEL) and _has_new_head(net)):
        return net
    fits = gives_maps(net) == task.PER_PIXEL and not is_subsampled(net)
    return net if fits else with_new_head(net, task.PER_PIXEL)


def _has_new_head(net: Net) -> bool:
    """Whether `with_new_head` chose the head's kind. A dense layer in a user's list is the user's choice."""
    return bool(awaiting_size(net) and (net._source.inputs or POOLING in net or last_dense(net) is None))


def sizes_from_data(net: Net, size: int | tuple[int, ...]) -> dict[str, Settings]:
    """The settings, by layer name, that make `net` give samples of `size`.

    They are for a new head, and for a last dense layer that has not been trained.
    """
    last, sizes = net.nodes[-1], {}
    is_untrained = last is last_dense(net) and last.state is None
    for node in awaiting_size(net) or ([last] if is_untrained else []):
        setting = str(size_setting(node))
        is_whole = setting == SIZE and (node is last or kind_of(node) != "dense")
        sizes[node.name] = {setting: size if is_whole or isinstance(size, int) else size[-1]}
    return sizes


def require_fit(net: Net, size: int | tuple[int, ...]) -> None:
    """Refuse a trained head of another size than the data's, and a new one of another kind."""
    if _has_new_head(net):
        _require_kind(net, (size,) if isinstance(size, int) else size)
    last, needed = net.nodes[-1], size if isinstance(size, int) else math.prod(size)
    if last.output is None or (has := math.prod(last.output.sample_shape)) == needed:
        return
    if last_dense(net) is last or isinstance(size, int):
        advice = remedy(
            "Train {} instead.", code("net.with_new_head()"), otherwise="`veles-lite finetune` replaces it."
        )
        raise ConfigError(
            f"The net's last layer {last.name!r} gives {has:,} values, and the data needs {needed:,}. "
            f"{advice}"
        )


def _require_kind(net: Net, shape: tuple[int, ...]) -> None:
    if gives_maps(net):
        fits, has = len(shape) > 1, "pixel or step"
    else:
        (x,) = net.inputs.values()
        fits, has = x.axes != "NHWC" or shape[:2] != x.sample_shape[:2], "sample"
    if not fits:
        other = code(f"net.with_new_head(per_pixel={not gives_maps(net)})")
        advice = remedy("Train {} instead.", other, otherwise="Take a model of the other kind.")
        raise ConfigError(
            f"The net's new head gives values for each {has}, and a sample's targets have the shape {shape}. "
            f"{advice}"
        )
