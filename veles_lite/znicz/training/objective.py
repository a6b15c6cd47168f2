"""What a `StandardWorkflow`'s ``loss_function`` asks of the loader and of the net's end."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from veles_lite.error import ConfigError
from veles_lite.loader import Loader
from veles_lite.loader.stored_run import stored_run
from veles_lite.net import Net
from veles_lite.support.remedies import remedy, setting
from veles_lite.support.spelling import nearest_hint
from veles_lite.tasks import Classes, Numbers, Tags, Task, task_named
from veles_lite.znicz import evaluator
from veles_lite.znicz.training import heads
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


def likely_loss(targets: str | None, net: Net | None, layers: list[heads.Listed]) -> Any:
    if targets is not None:
        return task_named(targets).LOSS
    if net is not None and (task := _TASKS_BY_MEANING.get(net.signature.output.meaning)) is not None:
        return (task if (run := stored_run()) is None else task_named(run.targets)).LOSS
    if net is not None and heads.may_give_logits(net):
        return "softmax"
    return "softmax" if not layers or heads.is_softmax(layers[-1]) else "mse"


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
    task = unit._kind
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
    served = _task_of(loader) or (Numbers if unit._kind.HAS_LABELS else Classes)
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
    if unit._kind.PER_PIXEL and size is not None and last.output.shape[1:] != size:
        advice = ""
        if size[-1] == 2 and last.output.shape[1:] == (*size[:-1], 1):
            advice = remedy(" For one score of yes or no, set {}.", setting("loss_function", "binary"))
        raise ConfigError(
            f"The masks are {' x '.join(map(str, size[:-1]))} and have {size[-1]} classes, so the net must "
            f"give {size} for each sample, and its last layer {last.name!r} gives {last.output.shape[1:]}."
            f"{advice}"
        )
