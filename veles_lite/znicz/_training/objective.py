"""What a `StandardWorkflow`'s ``loss_function`` asks of the loader and of the net's end."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from veles_lite._support.spelling import nearest_hint
from veles_lite.error import ConfigError
from veles_lite.loader import Loader
from veles_lite.net import Net
from veles_lite.znicz import evaluator
from veles_lite.znicz._training import heads
from veles_lite.znicz._training.evaluator_base import EvaluatorBase

_EVALUATORS: dict[str, type[EvaluatorBase]] = {
    "softmax": evaluator.EvaluatorSoftmax,
    "binary": evaluator.EvaluatorBinary,
    "pixels": evaluator.EvaluatorPixels,
    "mse": evaluator.EvaluatorMSE,
    "l1": evaluator.EvaluatorL1,
    "huber": evaluator.EvaluatorHuber,
}
_LOSS_OF_TARGETS = {"labels": "softmax", "tags": "binary", "masks": "pixels"}


def likely_loss(targets: str | None, net: Net | None, layers: list[heads.Listed]) -> str:
    if targets is not None:
        return _LOSS_OF_TARGETS.get(targets, "mse")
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
    return cls.TARGETS if asked is None or (cls.TARGETS in ("tags", "masks") and asked != "input") else asked


def output_size(unit: EvaluatorBase, loader: Any) -> int | tuple[int, ...] | None:
    """Of a sample at the net's end; None if the loader cannot tell."""
    classifies = unit.TARGETS == "labels"
    size = loader.unique_labels_count if classifies else loader.targets_shape
    if not size and (classifies or size is None):
        wanted = 'labels: give it "targets": "labels"' if classifies else f'"targets": "{unit.TARGETS}"'
        wanted += ' or "input"' * (unit.TARGETS == "values")
        name = next((name for name, cls in _EVALUATORS.items() if isinstance(unit, cls)), type(unit).__name__)
        other = _LOSS_OF_TARGETS.get(getattr(loader, "targets", ""), "mse") if classifies else "softmax"
        raise ConfigError(f'The {name} loss needs a loader with {wanted}. Or give loss_function="{other}".')
    if classifies:
        if isinstance(loader, Loader):
            loader._require_classes()
        return size
    if unit.TARGETS == "masks":
        return (
            (*size[:-1], loader.unique_labels_count) if getattr(loader, "targets", None) == "masks" else None
        )
    return tuple(size) or 1


def require_logits(unit: EvaluatorBase, last: Any, size: Any) -> None:
    """A second sigmoid would go unnoticed, and so would a class that the net cannot give."""
    function = getattr(getattr(last, "activation", None), "name", getattr(last, "MAPPING", ""))
    if unit._activation and function in ("sigmoid", "activation_softmax"):
        raise ConfigError(
            f"{unit} takes logits, and prediction turns those into probabilities. End the net without the "
            f"{function.removeprefix('activation_')} of {last.name!r}."
        )
    if unit.TARGETS == "masks" and size is not None and last.output.shape[1:] != size:
        raise ConfigError(
            f"The masks are {' x '.join(map(str, size[:-1]))} and have {size[-1]} classes, so the net must "
            f"give {size} for each sample, and its last layer {last.name!r} gives {last.output.shape[1:]}."
        )
