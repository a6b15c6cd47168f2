"""Turns a workflow's ``loss_function`` into an evaluator, and fits the end of the net to it and the data."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from veles_lite.error import ConfigError
from veles_lite.loader import Loader
from veles_lite.loader.stored_run import stored_run
from veles_lite.net import Net, Node
from veles_lite.net.heads import POOLING, gives_maps, is_subsampled, with_appended, with_new_head
from veles_lite.net.layer import SIZE, Settings
from veles_lite.net.registry import forward_class
from veles_lite.net.shapes import awaiting_size, last_dense, size_setting
from veles_lite.support.remedies import code, keyword, remedy
from veles_lite.support.spelling import nearest_hint
from veles_lite.tasks import Classes, Numbers, Tags, Task, task_named
from veles_lite.znicz.evaluator import (
    EvaluatorBinary,
    EvaluatorFormula,
    EvaluatorHuber,
    EvaluatorL1,
    EvaluatorMSE,
    EvaluatorPixels,
    EvaluatorSoftmax,
)
from veles_lite.znicz.forward_base import Forward
from veles_lite.znicz.softmax import APPENDED
from veles_lite.znicz.training.evaluator_base import EvaluatorBase
from veles_lite.znicz.training.net_units import NetUnits

#: The size of one sample's output: a number of classes, or a shape.
Size = int | tuple[int, ...]

#: The name of the layer that turns a net's own probabilities back into logits for the loss.
LOGITS = "_logits"
#: The lower bound of 1e-30 keeps the gradient finite where a probability has been rounded to 0 or to 1.
_INVERSE_SOFTMAX = "log(max(x0, 1e-30))"
_INVERSE_SIGMOID = f"{_INVERSE_SOFTMAX} - log(max(1 - x0, 1e-30))"

_EVALUATORS: dict[str, type[EvaluatorBase]] = {
    "softmax": EvaluatorSoftmax,
    "binary": EvaluatorBinary,
    "pixels": EvaluatorPixels,
    "mse": EvaluatorMSE,
    "l1": EvaluatorL1,
    "huber": EvaluatorHuber,
}
#: A flat output is taken for class logits, unless the net's signature gives it one of these meanings.
_TASKS_BY_MEANING: dict[str | None, type[Task]] = {"independent_logits": Tags, "numbers": Numbers}


# Choosing the loss


def default_loss(targets: str | None, net_units: NetUnits | None) -> Any:
    """Return the loss that suits the loader's `targets`, or else the net's last layer, or else softmax."""
    if targets is not None:
        return task_named(targets).LOSS
    if net_units is None:
        return "softmax"
    net = net_units.net
    if not net_units.is_from_list:
        if (task := _TASKS_BY_MEANING.get(net.signature.output.meaning)) is not None:
            run = stored_run()  # A resumed run keeps the task that it began with.
            return (task if run is None else task_named(run.targets)).LOSS
        if _may_give_logits(net):
            return "softmax"
    return "softmax" if _is_softmax(net.nodes[-1]) else "mse"


def evaluator_for(loss: Any, targets: str | None) -> tuple[type[EvaluatorBase], dict[str, Any]]:
    """Return the evaluator class of `loss`, and the keywords that `loss` and the task `targets` imply."""
    keywords: dict[str, Any] = {}
    if isinstance(loss, type) and issubclass(loss, EvaluatorBase):
        cls = loss
    elif isinstance(loss, Mapping) and "formula" in loss:
        cls, keywords = EvaluatorFormula, dict(loss)
    elif not isinstance(loss, str):
        raise ConfigError(
            f'loss_function is a name, {{"formula": ...}} or a subclass of Evaluator, not {loss!r:.100}.'
        )
    elif loss not in _EVALUATORS:
        raise ConfigError(f"There is no loss_function {loss!r}. {nearest_hint(loss, _EVALUATORS)}")
    else:
        cls = _EVALUATORS[loss]
    if targets is not None and loss == (task := task_named(targets)).LOSS:
        keywords |= task.LOSS_SETTINGS
    return cls, keywords


def targets_for(cls: type[EvaluatorBase], asked: str | None) -> str:
    """Return the loader's ``targets`` for an evaluator class. Users may call tags or masks "labels"."""
    return cls.TARGETS if asked is None or asked in task_named(cls.TARGETS).ALSO_CALLED else asked


# Fitting the net to the loss


def with_head_for(net: Net, task: type[Task]) -> Net:
    """Return `net` with the kind of head that `task` needs: one output for each pixel, or for each sample.

    Only a new head, which has no size yet, is replaced. Tags and numbers may be given for each pixel or for
    each sample, so for those tasks the head stays.
    """
    if not ((task.HAS_LABELS or task.PER_PIXEL) and _has_new_head(net)):
        return net
    fits = gives_maps(net) == task.PER_PIXEL and not is_subsampled(net)
    return net if fits else with_new_head(net, task.PER_PIXEL).with_state()


def with_loss_layers(net: Net, evaluator: EvaluatorBase) -> Net:
    """Return `net` with the last layers that `evaluator` needs, so that no activation is applied twice.

    The softmax loss reads a softmax layer, whose type and name are `APPENDED` if it is added here. The other
    classification losses read logits. A net's own softmax or sigmoid is undone by a logarithm.
    """
    last, needs_softmax = net.nodes[-1], isinstance(evaluator, EvaluatorSoftmax)
    if needs_softmax and last.type == "activation_softmax" and _may_give_logits(net):
        return net.replace(_with_type(last, APPENDED).changed(settings={}, gradient_settings={}))
    if _is_softmax(last):
        is_new_head = last.type == "softmax" and last.output is None
        return net.replace(_with_type(last, "all2all")) if is_new_head and not needs_softmax else net
    activation = "softmax" if needs_softmax else evaluator.output_activation
    if activation and net.signature.output.is_probability:
        formula = _INVERSE_SIGMOID if activation == "sigmoid" else _INVERSE_SOFTMAX
        net = with_appended(net, LOGITS, "expression", formula=formula)
    return with_appended(net, APPENDED, APPENDED) if needs_softmax else net


def without_softmax(net: Net) -> Net:
    """Return `net` without the layers that `with_loss_layers` has appended."""
    for name in (APPENDED, LOGITS):
        if net.nodes[-1].name == name:
            net = net.bypassing(name)
    return net


def check_softmax(net: Net, evaluator: EvaluatorBase) -> None:
    """Require a softmax layer at the end under the softmax loss, and refuse one anywhere else."""
    last, needs_softmax = net.nodes[-1], isinstance(evaluator, EvaluatorSoftmax)
    if needs_softmax and not _is_softmax(last):
        other = remedy(", or give {}", keyword("loss_function", "mse"))
        raise ConfigError(
            f"The softmax loss needs a last layer of the type 'softmax', but {last.name!r} is of "
            f'the type {last.type!r}. Add {{"type": "softmax"}}{other}.'
        )
    for node in filter(_is_softmax, net.nodes):
        if not needs_softmax or node is not last:
            raise ConfigError(
                f"{node.name!r} is a softmax layer, which learns only as the last layer and under "
                "the softmax loss. Use an 'all2all' layer there."
            )


# Fitting the net to the data


def output_size(evaluator: EvaluatorBase, loader: Any) -> Size | None:
    """Return the size that the net's output must have for one sample, or None if `loader` cannot tell."""
    task = evaluator.task_class
    if task.HAS_LABELS:
        if not loader.unique_labels_count:
            raise _wrong_targets_error(evaluator, loader)
        if isinstance(loader, Loader):
            loader.require_classes()
        return math.prod(task.output_shape((), loader.unique_labels_count))
    if (shape := loader.targets_shape) is None:
        raise _wrong_targets_error(evaluator, loader)
    served = _task_of(loader)
    if task.PER_PIXEL and not (served and served.PER_PIXEL):  # Then the number of classes is not known.
        return None
    # A scalar target has the shape (), and needs one output.
    return tuple(task.output_shape(tuple(shape), getattr(loader, "unique_labels_count", 0))) or 1


def head_settings(net: Net, size: Size) -> dict[str, Settings]:
    """Return the settings, by layer name, that make `net` give outputs of `size`.

    They are for a new head, or for a dense last layer that has not been trained.
    """
    last, settings = net.nodes[-1], {}
    is_untrained = last is last_dense(net) and last.state is None
    for node in awaiting_size(net) or ([last] if is_untrained else []):
        key = str(size_setting(node))  # This is the setting for the layer's size, such as "n_kernels".
        # A convolution, or a dense layer at each pixel or step, only sets the number of channels.
        takes_shape = key == SIZE and (node is last or node.type != "dense")
        settings[node.name] = {key: size if takes_shape or isinstance(size, int) else size[-1]}
    return settings


def check_head(net: Net, size: Size) -> None:
    """Refuse a trained head of another size than the data needs, and a new head of the wrong kind."""
    if _has_new_head(net):
        _check_kind_of_head(net, (size,) if isinstance(size, int) else size)
    last, needed = net.nodes[-1], size if isinstance(size, int) else math.prod(size)
    if last.output is None or (given := math.prod(last.output.sample_shape)) == needed:
        return
    if last_dense(net) is last or isinstance(size, int):
        advice = remedy(
            "Train {} instead.", code("net.with_new_head()"), otherwise="`veles-lite finetune` replaces it."
        )
        raise ConfigError(
            f"The net's last layer {last.name!r} gives {given:,} values, and the data needs {needed:,}. "
            f"{advice}"
        )


def check_output(evaluator: EvaluatorBase, last: Forward, size: Size | None) -> None:
    """Refuse a `last` layer that gives probabilities where logits are due, or maps of a wrong shape.

    The layer must be initialized. Training would not fail on either fault, but would learn the wrong thing.
    """
    function = getattr(getattr(last, "activation", None), "name", last.MAPPING)
    if evaluator.output_activation and function in ("sigmoid", "activation_softmax"):
        raise ConfigError(
            f"{evaluator} takes logits, and prediction turns those into probabilities. End the net without "
            f"the {str(function).removeprefix('activation_')} of {last.name!r}."
        )
    shape = last.output.shape[1:]
    if evaluator.task_class.PER_PIXEL and isinstance(size, tuple) and shape != size:
        advice = ""
        if size[-1] == 2 and shape == (*size[:-1], 1):
            advice = remedy(" For one score of yes or no, set {}.", keyword("loss_function", "binary"))
        raise ConfigError(
            f"The masks are {' x '.join(map(str, size[:-1]))} and have {size[-1]} classes, so the net must "
            f"give {size} for each sample, and its last layer {last.name!r} gives {shape}.{advice}"
        )


def _is_softmax(node: Node) -> bool:
    return node.unit_class.TRAITS.gives_probabilities


def _may_give_logits(net: Net) -> bool:
    """Return whether the net ends in a vector of several values, or in a head that has no size yet."""
    output = net.nodes[-1].output
    return output is None or (output.axes == "NC" and output.channels > 1)


def _with_type(node: Node, kind: str) -> Node:
    return node.changed(type=kind, unit_class=forward_class(kind))


def _has_new_head(net: Net) -> bool:
    """Return whether the head is from `with_new_head`, and not a dense layer that the user left unsized."""
    return bool(awaiting_size(net) and (net.is_imported or POOLING in net or last_dense(net) is None))


def _check_kind_of_head(net: Net, shape: tuple[int, ...]) -> None:
    """Refuse a head for each pixel if the targets of `shape` are for whole samples, and the reverse."""
    if gives_maps(net):
        fits, scope = len(shape) > 1, "pixel or step"
    else:
        (x,) = net.inputs.values()
        fits, scope = x.axes != "NHWC" or shape[:2] != x.sample_shape[:2], "sample"
    if not fits:
        other = code(f"net.with_new_head(per_pixel={not gives_maps(net)})")
        advice = remedy("Train {} instead.", other, otherwise="Take a model of the other kind.")
        raise ConfigError(
            f"The net's new head gives values for each {scope}, and a sample's targets have the shape "
            f"{shape}. {advice}"
        )


def _task_of(loader: Loader) -> type[Task] | None:
    name = getattr(loader, "targets", None)
    return task_named(name) if isinstance(name, str) else None


def _wrong_targets_error(evaluator: EvaluatorBase, loader: Any) -> ConfigError:
    """Return the error for a loader that does not serve the targets that `evaluator` needs."""
    names = (name for name, cls in _EVALUATORS.items() if isinstance(evaluator, cls))
    name = next(names, type(evaluator).__name__)
    served = _task_of(loader) or (Numbers if evaluator.task_class.HAS_LABELS else Classes)
    advice = remedy(" Set {}.", keyword("targets", evaluator.TARGETS))
    if isinstance(served.LOSS, str) and name != served.LOSS:
        advice += remedy(" Or set {}.", keyword("loss_function", served.LOSS))
    return ConfigError(f"The {name} loss needs a loader with {evaluator.TARGETS}.{advice}")
